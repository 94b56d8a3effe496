"""Pictures of a `NetParameter`, with its layers and blobs. It need not be a net that we can run."""

from collections.abc import Iterator
from typing import Any

from grouphead.errors import InputError
from grouphead.formats import graphviz
from grouphead.formats.atomic import publish
from grouphead.formats.caffe.nets import upgrade_net
from grouphead.formats.caffe.prototxt import Parsed, plain_fields
from grouphead.spec.base import Origin
from grouphead.spec.files import StrPath, expand_path

_DIRECTIONS = ("LR", "RL", "TB", "BT")
_SHOWN_FIELDS = ("num_output", "pool", "kernel_size", "kernel_h", "kernel_w", "stride", "pad")
_COLOURS = {
    "Convolution": "#cfe2f7",
    "Deconvolution": "#cfe2f7",
    "InnerProduct": "#dcd3f2",
    "Pooling": "#d5ecd0",
    "Python": "#ffe9a8",
}


def draw_net(
    caffe_net: Any,
    rankdir: str,
    ext: str = "png",
    phase: int | None = None,
    display_lrm: bool = False,
) -> bytes:
    """In any format that Graphviz writes. With "raw" it is the text that Graphviz reads."""
    source = _source(caffe_net, rankdir, True, phase, display_lrm).encode(errors="replace")
    if ext.lower() == "raw":
        return source
    return graphviz.lay_out(source, ext.lower(), 'write the graph as text, in the format "raw"')


def draw_net_to_file(
    caffe_net: Any,
    filename: StrPath,
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    """The file's suffix is its format."""
    path = expand_path(filename)
    publish(path, draw_net(caffe_net, rankdir, path.suffix[1:], phase, display_lrm))


def get_pydot_graph(
    caffe_net: Any,
    rankdir: str,
    label_edges: bool = True,
    phase: int | None = None,
    display_lrm: bool = False,
) -> Any:
    """This alone needs pydot, as does the script that goes on to use the graph."""
    import pydot  # type: ignore[import-not-found, unused-ignore]

    source = _source(caffe_net, rankdir, label_edges, phase, display_lrm)
    return (pydot.graph_from_dot_data(source) or [None])[0]


def _source(net: Any, rankdir: str, label_edges: bool, phase: int | None, rates: bool) -> str:
    if rankdir.upper() not in _DIRECTIONS:
        raise InputError(f'rankdir cannot be "{rankdir}"; use one of {", ".join(_DIRECTIONS)}')
    layers = upgrade_net(Parsed(net, Origin())).message.layer
    statements = _statements([each for each in layers if _is_in(each, phase)], label_edges, rates)
    heading = ["digraph net {", f"  rankdir={rankdir.upper()}", graphviz.STYLE]
    return "\n".join([*heading, *statements, "}", ""])


def _is_in(layer: Any, phase: int | None) -> bool:
    """Rules about stages and levels are taken to hold for an include, and not for an exclude."""
    if phase is None:
        return True
    if layer.include:
        return any(not rule.HasField("phase") or rule.phase == phase for rule in layer.include)
    return not any(rule.HasField("phase") and rule.phase == phase for rule in layer.exclude)


def _statements(layers: list[Any], label_edges: bool, rates: bool) -> Iterator[str]:
    blobs: dict[str, str] = {}
    for name in (name for layer in layers for name in (*layer.bottom, *layer.top)):
        if name not in blobs:
            blobs[name] = f"blob{len(blobs)}"
            label = graphviz.quoted([name])
            yield f'  {blobs[name]} [label={label}, shape=ellipse, fillcolor="#ffffff"]'
    for index, layer in enumerate(layers):
        options = _options(layer)
        width = options.pop("num_output", None)
        details = ", ".join(f"{name} {value}" for name, value in options.items())
        lines = [layer.name, layer.type, *filter(None, [details])]
        if rates and layer.param:
            lines.append("lr_mult " + ", ".join(f"{each.lr_mult:g}" for each in layer.param))
        colour = _COLOURS.get(layer.type, "#f2f2f2")
        yield f'  layer{index} [label={graphviz.quoted(lines)}, fillcolor="{colour}"]'
        edge = f' [label="{width}"]' if label_edges and width else ""
        yield from (f"  {blobs[name]} -> layer{index}" for name in layer.bottom)
        yield from (f"  layer{index} -> {blobs[name]}{edge}" for name in layer.top)


def _options(layer: Any) -> dict[str, str]:
    groups = [each for name, each in plain_fields(layer).items() if name.endswith("_param")]
    fields = {name: value for each in groups for name, value in each.items()}
    return {
        name: " x ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        for name in _SHOWN_FIELDS
        if (value := fields.get(name)) is not None
    }
