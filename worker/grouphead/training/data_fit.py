"""How a source suits the net that reads it: its layout, its transform, and the masks of its images.

The functions that find faults give the text of a notice for each. None reads a sample.
"""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
from pydantic import ValidationError

from grouphead.compiler.graph import Graph, Node
from grouphead.compiler.shapes import infer, infer_graph
from grouphead.data.batches import Epochs
from grouphead.data.masks import Masks
from grouphead.data.sources.base import Source
from grouphead.data.summary import describe_files
from grouphead.errors import InputError
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.wiring import Value
from grouphead.layers.activations import Power
from grouphead.layers.classification import Labelled
from grouphead.layers.images.convolution import Convolution, ConvolutionDepthwise, Deconvolution
from grouphead.layers.images.pooling import Pooling
from grouphead.runtime.input.sources import NetData
from grouphead.spec.augmentation import Warping
from grouphead.spec.data import Transform
from grouphead.spec.net import LayerSpec

_IMAGE_LAYERS = (Convolution, ConvolutionDepthwise, Deconvolution, Pooling)
_TRANSFORMING_TYPES = ("data", "hdf5data", "imagedata", "windowdata")
"""MemoryData has a transform too, which Caffe never applies."""

_MOVING_TYPES = frozenset(
    "concat crop flatten interp narrow permute pooling poolingnd reshape reshapelike resize "  # noqa: SIM905
    "reverseaxes slice split tile".split()
)
"""Layers through which an area of one label keeps its number."""

_PLACES = re.compile(
    r"(?i)(^|[^a-z])(b?box(es)?|rois?|keypoints?|landmarks?|joints|masks?)($|[^a-z])"
)
"""Names of blobs that say where things are in an image, whatever their shape."""


@dataclass(frozen=True, eq=False)
class NetSource:
    """A source, with the net that reads it. `name` is what the user knows it by."""

    name: str
    graph: Graph
    data: NetData

    @property
    def source(self) -> Source:
        return self.data.shards.source

    @property
    def is_layer(self) -> bool:
        return self.graph.fed.keys().isdisjoint(self.data.blobs)

    @property
    def classifiers(self) -> list[Node]:
        """The layers that take one of its blobs as class numbers."""
        labelled = (node for node in self.graph.nodes if isinstance(node.layer, Labelled))
        return [node for node in labelled if node.bottoms[1] in self.data.blobs]

    @property
    def read_blobs(self) -> dict[Value, str]:
        blobs = self.data.blobs.items()
        return {value: blob for value, blob in blobs if _readers(self.graph, value)}


def net_source(graph: Graph, data: NetData, role: str) -> NetSource:
    """`role` is the net's, such as "train" or "test1"."""
    node = graph.nodes[next(iter(data.blobs)).producer]
    name = f'layer "{node.name}" ({role})' if node.reads_files else f"data.{graph.phase}"
    return NetSource(name, graph, data)


def move_masks(source: Source, graph: Graph, is_pasted: bool = False) -> Graph:
    """Has the blobs of the image's height and width move with it, and gives the net for that.

    A net may have been written for such a blob at its stored size, as when it enlarges its result
    or reads a second image. Then the blob keeps that size. With cutmix, the image `is_pasted`.
    """
    if source.masks.cut:
        source.move_masks(Masks(_fills_for(graph, source.masks.cut), are_cut=True))
        return graph
    preprocessor, spec = source.preprocessor, source.preprocessor.spec
    size, crops = preprocessor.stored_shape[1:], bool(spec.pad or spec.crop_size)
    crops |= is_pasted or any(change.moves for change in preprocessor.changes.values())
    if not (crops or spec.mirror or spec.resize) or math.prod(size) == 1:
        return graph
    fills = {
        value.name: _padding(graph, value)[0]
        for value, shape in graph.fed.items()
        if value.name != "data" and shape[1:][-2:] == size
    }
    if not fills:
        return graph
    cut = Masks(fills, are_cut=True)
    shapes = source.shapes | cut.shapes(source.shapes, preprocessor)
    fed = {value: (shape[0], *shapes[value.name]) for value, shape in graph.fed.items()}
    changed = replace(graph, fed=fed)
    before, after = _parameter_shapes(graph), _parameter_shapes(changed)
    if after is not None and (before is None or (crops and before == after)):
        source.move_masks(cut)
        return changed
    if spec.mirror and not crops:
        source.move_masks(Masks(fills))
    return graph


def layout_faults(each: NetSource) -> Iterator[str]:
    """A layer that takes each row of an image for a channel trains without complaint."""
    for value, blob in each.data.blobs.items():
        shape = each.source.shapes[blob]
        lacks_channels = len(shape) == 2 and shape[0] == shape[1] >= 8
        if not (lacks_channels or _seems_channels_last(shape)):
            continue
        if (node := _image_reader(each.graph, value, (1, *shape))) is None:
            continue
        if lacks_channels:
            fix = "if it is a grey image, store it with a channel axis, as array[:, None]"
        else:
            axes = ", ".join(map(str, (0, len(shape), *range(1, len(shape)))))
            fix = f"if its channels are last, store them first, as array.transpose({axes})"
        yield (
            f'{each.name}: a sample of "{blob}" is {describe(shape)}, which layer "{node.name}" '
            f"takes as {shape[0]} channels of {describe(shape[1:])}; {fix}"
        )


@contextmanager
def explaining_layout(graph: Graph, data: NetData | None) -> Iterator[None]:
    """An error about shapes may be the effect of a layout, which is then named before it."""
    try:
        yield
    except InputError:
        for notice in layout_faults(net_source(graph, data, str(graph.phase))) if data else ():
            logging.getLogger("grouphead").warning(notice)
        if data and graph.spec.made_from and _is_grey_for_colours(graph, data):
            logging.getLogger("grouphead").warning(
                f"data.{graph.phase} is grey, but the model takes three colours; store "
                "array.repeat(3, axis=1), or read image files with is_color: true"
            )
        raise


def _is_grey_for_colours(graph: Graph, data: NetData) -> bool:
    """A pretrained model's first layer declares its inputs."""
    shape = data.shards.source.shapes.get("data", ())
    declared = graph.spec.layers[0].options.get("shape") or [[]]
    declared = declared if isinstance(declared[0], int) else declared[0]
    return len(shape) == 3 and shape[0] == 1 and len(declared) == 4 and declared[1] == 3


def skipped_images(each: NetSource) -> Iterator[str]:
    by_reason = defaultdict(list)
    for file in each.source.skipped:
        if file.is_image:
            by_reason[file.reason].append(file.path)
    for reason, files in by_reason.items():
        yield f"{each.name} skips {describe_files(files)}: {reason}"


def lost_transform(each: NetSource, layers: Sequence[LayerSpec]) -> Iterator[str]:
    """A job's data takes a data layer's place, and not its transform. `layers` are as written."""
    own, shape = each.source.preprocessor.spec, each.source.shapes.get("data", ())
    for layer in (layer for layer in layers if layer.type.lower() in _TRANSFORMING_TYPES):
        if layer in each.graph.spec.layers or (old := _transform_of(layer)) is None:
            continue
        has_mean = bool(own.mean_value or own.mean_file)
        is_sized = bool(own.resize or own.crop_size)
        is_lost = {
            "resize": old.resize and not is_sized and shape[1:] != old.resize,
            "pad": old.pad and not own.pad and each.graph.phase == "train",
            "crop_size": old.crop_size and not own.crop_size and shape[1:] != (old.crop_size,) * 2,
            "mirror": old.mirror and not own.mirror and each.graph.phase == "train",
            "mean_value": any(old.mean_value) and not has_mean,
            "mean_file": old.mean_file and not has_mean,
            "scale": set(old.scale) != {1} and set(own.scale) == {1},
        }
        if lost := [f"{key}: {_as_yaml(getattr(old, key))}" for key in is_lost if is_lost[key]]:
            yield (
                f'{each.name} replaces layer "{layer.name}", and that layer\'s transform '
                f"{{{', '.join(lost)}}} is not applied; add it to {each.name}.transform, or else "
                "remove it from the layer"
            )


def masks_left_behind(each: NetSource) -> Iterator[str]:
    """The blobs that seem to say where things are in an image that moves without them."""
    source = each.source
    if not (moves := _moves(source)):
        return
    size = source.preprocessor.stored_shape[1:]
    by_pixel = {node.bottoms[1] for node in each.classifiers}
    for value, blob in each.read_blobs.items():
        shape = source.shapes[blob]
        if blob in ("data", *source.masks.fills, *source.box_blobs):
            continue
        is_dense = value in by_pixel and math.prod(shape) > 1 and _has_pixels(each.graph, value)
        is_map = is_dense or _seems_a_map(shape, size)
        if not (is_map or (shape and _PLACES.search(blob))):
            continue
        if not is_map and "mask" not in blob.lower():
            fix = "boxes and points never do, so move both yourself in a Python source"
        elif shape[-2:] != size:
            fix = (
                f"a mask moves with it if it is stored with a height and width of {describe(size)}"
            )
        elif each.is_layer:
            fix = "read it through the job's data section, which moves masks with their images"
        else:
            fix = "it would, if the net could take it at the size of the crop"
        yield (
            f'{each.name} has {moves}, but "{blob}", of {describe(shape)}, does not move with the '
            f"image, so the two will not line up; {fix}, or remove {moves}"
        )


def padding_faults(each: NetSource) -> Iterator[str]:
    source = each.source
    settings = padding_settings(source)
    for value, blob in each.read_blobs.items():
        if settings and blob in source.masks.fills and (node := _padding(each.graph, value)[1]):
            yield (
                f'{each.name} pads "{blob}" with 0 and not with the ignore_label, since layer '
                f'"{node.name}" may change its values on the way to the loss; unless 0 ends up '
                f"ignored, store the labels as the loss takes them, or remove {settings}"
            )


def padding_settings(source: Source) -> str:
    """Those that bring pixels from outside the image into its masks."""
    changes = source.preprocessor.changes
    names = ["pad"] * bool(source.preprocessor.spec.pad)
    names += [name for name, change in changes.items() if isinstance(change, Warping)]
    return " and ".join(names) if source.masks.are_cut else ""


def unpaired_layers(sources: Sequence[NetSource]) -> Iterator[str]:
    """Of one net's data layers, where one has the images and another has their masks.

    As in Caffe, each makes its own random choices.
    """
    if len(sources) < 2:
        return
    graph = sources[0].graph
    # For each value, the tops from which it comes, and those of them that passed no weights.
    roots = {value: {value} for each in sources for value in each.data.blobs}
    plain = dict(roots)
    owner = {value: each for each in sources for value in each.data.blobs}
    pairs: dict[tuple[Value, Value], None] = {}
    for node in (node for node in graph.nodes if node.bottoms):
        if node.layer.is_loss or any(node.loss_weights) or isinstance(node.layer, Labelled):
            images = sorted(roots.get(node.bottoms[0], ()), key=lambda value: value.name)
            targets = (root for bottom in node.bottoms[1:] for root in plain.get(bottom, ()))
            for target in sorted(targets, key=lambda value: value.name):
                if all(owner[image] is not owner[target] for image in images):
                    pairs |= {(image, target): None for image in images}
        learns = node.layer.has_parameters(len(node.bottoms))
        for top in node.tops:
            roots[top] = {root for bottom in node.bottoms for root in roots.get(bottom, ())}
            kept = () if learns else node.bottoms
            plain[top] = {root for bottom in kept for root in plain.get(bottom, ())}
    for image, target in pairs:
        first, second = owner[image], owner[target]
        shapes = first.source.shapes[first.data.blobs[image]]
        shape = second.source.shapes[second.data.blobs[target]]
        is_map = len(shapes) == 3 and _seems_a_map(shape, shapes[1:])
        choices = [_random_moves(each) for each in (first, second) if is_map]
        choices += ["shuffle" for each in (first, second) if _shuffles(each)]
        if choice := next(filter(None, choices), None):
            yield (
                f'"{image.name}" comes from {first.name} and "{target.name}" from {second.name}, '
                f"and each layer makes its own choices for {choice}, so the two will not line up; "
                f"remove {choice}, or put both in one source of the job's data section"
            )


def _readers(graph: Graph, value: Value) -> list[Node]:
    return [node for node in graph.nodes if value in node.bottoms]


def _fills_for(graph: Graph, fills: Mapping[str, int]) -> dict[str, int]:
    """Of a source's own masks. Only a user's loss may ignore a label without saying so."""
    return dict(fills) | {
        value.name: _padding(graph, value)[0]
        for value in graph.fed
        if value.name in fills
        and not any(node.is_python and any(node.loss_weights) for node in _readers(graph, value))
    }


def _padding(graph: Graph, mask: Value) -> tuple[int, Node | None]:
    """What to pad a mask with, so that the layer which takes it as labels ignores the padding.

    If a layer on the way makes that unknown, it is 0 and that layer.
    """
    # For each value that is made of the mask, the layers that may have changed its numbers.
    changes: dict[Value, list[Node]] = {mask: []}
    found = []
    for node in graph.nodes:
        if (ignored := getattr(node.layer, "ignore_label", None)) is not None:
            found += [(ignored, changes[each]) for each in node.bottoms[1:2] if each in changes]
        elif not (node.layer.is_loss or node.layer.has_parameters(len(node.bottoms))):
            kind = node.spec.type.lower()
            for bottom in node.bottoms[: 1 if kind in ("crop", "reshapelike") else None]:
                if bottom in changes:
                    way = changes[bottom] + [node] * (kind not in _MOVING_TYPES)
                    changes |= dict.fromkeys(node.tops, way)
    fill, way = min(found, key=lambda each: len(each[1]), default=(0, []))
    for node in reversed(way):
        line = node.layer
        if not (isinstance(line, Power) and line.power == line.scale == 1 and line.shift % 1 == 0):
            return 0, node
        fill -= int(line.shift)
    return fill, None


def _parameter_shapes(graph: Graph) -> list[Shape] | None:
    """None if the net cannot take its inputs."""
    try:
        declared = infer_graph(graph).parameters
    except InputError:
        return None
    return [parameter.shape for parameters in declared.values() for parameter in parameters]


def _seems_channels_last(shape: Shape) -> bool:
    """A long signal is often stored as channels x length x 1, and is far from square."""
    if len(shape) not in (3, 4):
        return False
    *sides, last = shape
    if last <= 4:
        return min(sides) > 4 and max(sides[-2:]) <= 4 * min(sides[-2:])
    return len(set(sides)) == 1 and sides[0] > 2 * last


def _image_reader(graph: Graph, value: Value, shape: Shape) -> Node | None:
    """The first layer that slides a square window over `value`, as it is laid out."""
    alike = {value}
    for node in graph.nodes:
        if alike.isdisjoint(node.bottoms) or node.runs_alone:
            continue
        if isinstance(layer := node.layer, _IMAGE_LAYERS):
            is_square = layer.kernel_h == layer.kernel_w and np.unique(layer.kernel_size).size < 2
            if is_square and getattr(layer, "axis", 1) == 1:
                return node
            continue
        with suppress(InputError):
            tops, _ = infer(node, [shape] * len(node.bottoms))
            alike.update(top for top, new in zip(node.tops, tops, strict=True) if new == shape)
    return None


def _seems_a_map(shape: Shape, size: Shape) -> bool:
    """Whether a blob has a value for each pixel of an image of `size`, or for each block."""
    if math.prod(size) == 1:
        return False
    if shape[:2] == size or shape == (math.prod(size),):
        return True
    if len(shape) < 2 or min(shape[-2:]) < 4:
        return shape[-2:] == size
    # Within the one row or column that a stride may round off.
    return abs(shape[-2] * size[1] - shape[-1] * size[0]) <= max(size)


def _has_pixels(graph: Graph, labels: Value) -> bool:
    """Whether the scores for these labels are a map, and not a sequence."""
    with suppress(InputError):
        shapes = infer_graph(graph).shapes
        scores = (shapes.get(node.bottoms[0], ()) for node in _readers(graph, labels))
        return any(len(shape) == 4 and min(shape[2:]) > 1 for shape in scores)
    return False


def _moves(source: Source) -> str:
    """The settings by which a pixel of the net's input is not where it is in the whole image."""
    preprocessor, spec = source.preprocessor, source.preprocessor.spec
    is_cropped = bool(spec.crop_size) and source.shapes["data"] != preprocessor.resized_shape
    is_cropped |= bool(preprocessor.random_box)
    settings = {"pad": spec.pad, "crop_size": is_cropped, "mirror": spec.mirror}
    settings |= {name: change.moves for name, change in preprocessor.changes.items()}
    return " and ".join(key for key, is_on in settings.items() if is_on)


def _random_moves(each: NetSource) -> str:
    """A data layer of a test net crops the centre, but mirrors at random."""
    if each.graph.phase == "train":
        return _moves(each.source)
    return "mirror" if each.source.preprocessor.spec.mirror else ""


def _shuffles(each: NetSource) -> bool:
    return isinstance(each.data.shards, Epochs) and each.data.shards.shuffle


def _transform_of(layer: LayerSpec) -> Transform | None:
    """A layer that is replaced is never built, so its options may be anything."""
    options = layer.options
    given = {key: options[key] for key in Transform.model_fields if options.get(key)}
    if options.get("new_height"):
        given["resize"] = (options["new_height"], options.get("new_width"))
    try:
        return Transform.model_validate(given)
    except ValidationError:
        return None


def _as_yaml(value: object) -> str:
    if isinstance(value, tuple):
        numbers = ", ".join(f"{number:.8g}" for number in value)
        return numbers if len(value) == 1 else f"[{numbers}]"
    return "true" if value is True else str(value)
