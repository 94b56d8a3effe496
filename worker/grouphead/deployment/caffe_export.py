"""A deploy prototxt and its caffemodel."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from google.protobuf import text_format

from grouphead.compiler.graph import Graph, Node
from grouphead.deployment.caffe_rewrites import REWRITES, CaffeLayer
from grouphead.deployment.models import FrozenNet, refuse_layers
from grouphead.deployment.opencv_rewrites import for_opencv, opencv_notes
from grouphead.formats.caffe import messages as caffe_messages
from grouphead.formats.caffe.caffemodel import encode_caffemodel
from grouphead.formats.caffe.layer_types import option_messages, option_name
from grouphead.formats.protobuf_schema import is_repeated
from grouphead.ir.wiring import Value
from grouphead.layers.registry import find_type

_WITHOUT_OPTIONS = ("AbsVal", "Axpy", "BNLL", "BatchReindex", "LSTMUnit", "Split")
_FOR_TRAINING = {"engine", "filler", "weight_filler", "bias_filler"}
_IN_PLACE = ("batchnorm", "dropout", "elu", "prelu", "relu", "scale", "sigmoid", "tanh")


def caffe_files(frozen: FrozenNet) -> tuple[list[bytes], list[str]]:
    """Their contents, and notes on what OpenCV would misread."""
    kinds = {node: find_type(node.spec).__name__ for node in frozen.graph.nodes}
    refuse_layers(
        [
            (node.name, f"it has no {kind} layer, though ONNX has")
            for node, kind in kinds.items()
            if not option_messages(kind) and kind not in (*_WITHOUT_OPTIONS, *REWRITES)
        ],
        "Caffe",
    )
    layers = [
        rewritten
        for layer in _layers(frozen, kinds)
        for rewritten in (REWRITES[layer.type](layer) if layer.type in REWRITES else [layer])
    ]
    layers = for_opencv(layers)
    notes = list(opencv_notes(layers))
    net = caffe_messages.NetParameter(
        name=frozen.graph.spec.name or None, layer=map(_message, layers)
    )
    comments = "".join(f"# {' '.join(note.split())}\n" for note in (*frozen.notes, *notes))
    prototxt = comments + text_format.MessageToString(net, as_utf8=True)
    weights = {layer.name: layer.weights for layer in layers}
    return [prototxt.encode(), encode_caffemodel(weights, net)], notes


def _layers(frozen: FrozenNet, kinds: dict[Node, str]) -> Iterator[CaffeLayer]:
    blobs, namesakes = _blob_names(frozen.graph), Counter(node.name for node in kinds)
    for node, kind in kinds.items():
        weights = frozen.weights.get(node, ())
        is_clear = weights or namesakes[node.name] == 1
        yield CaffeLayer(
            name=node.name if is_clear else f"{node.name}/{kind}{node.position}",
            type=kind,
            bottom=[blobs[bottom] for bottom in node.bottoms],
            top=[blobs[top] for top in node.tops],
            options=node.layer.model_dump(exclude_unset=True, exclude=_FOR_TRAINING),
            weights=weights,
            phase=node.spec.phase,
            settings=node.layer,
            bottom_shape=frozen.shapes[node.bottoms[0]] if node.bottoms else (),
            top_shapes=[frozen.shapes[top] for top in node.tops],
        )


def _blob_names(graph: Graph) -> dict[Value, str]:
    """Any layer may work in place here. In Caffe only some may, as their bottom's one reader."""
    readers = Counter(bottom for node in graph.nodes for bottom in node.bottoms)
    inputs = {value: value.name for value in graph.inputs}
    names = {
        value: f"{name}_out" if name in inputs.values() else name
        for name, value in graph.named.items()
    } | inputs
    for node in reversed(graph.nodes):
        for top in node.tops:
            names.setdefault(top, f"{top.name}#{node.position}")
        if node.spec.type.lower() in _IN_PLACE and node.spec.bottom == node.spec.top:
            (bottom,), (top,) = node.bottoms, node.tops
            if readers[bottom] == 1:
                names.setdefault(bottom, names[top])
    return names


def _message(layer: CaffeLayer) -> Any:
    message_class, fields = caffe_messages.LayerParameter, {}
    for home in option_messages(layer.type):
        known = message_class.DESCRIPTOR.fields_by_name[home].message_type.fields_by_name
        given = {key: layer.options.get(option_name(home, key)) for key in known}
        fields[home] = {k: _spelt(known[k], v) for k, v in given.items() if v is not None} or None
    wiring = {"name": layer.name, "type": layer.type, "bottom": layer.bottom, "top": layer.top}
    return message_class(**wiring, phase=layer.phase and layer.phase.upper(), **fields)


def _spelt(field: Any, value: Any) -> Any:
    if field.message_type is None or field.message_type.name != "BlobShape":
        return value
    return [{"dim": each} for each in value] if is_repeated(field) else {"dim": value}
