"""A net's sources of samples: a job's data, and the files behind its own data layers.

Opening them needs no device, and runs no user code unless the job's data is a Python source.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from grouphead.compiler.graph import Graph, Node
from grouphead.compiler.shapes import KnownShapes, check_size, infer_graph
from grouphead.data.batches import Epochs, Shards
from grouphead.data.mixing import WithPartner
from grouphead.data.notes import Note
from grouphead.data.randomness import layer_generator
from grouphead.data.sources.opening import open_source
from grouphead.formats.caffe.paths import find_layer_files
from grouphead.ir.shapes import Shape
from grouphead.ir.wiring import Value
from grouphead.layers.classification import Labelled
from grouphead.layers.data import FileData, ImageData, WindowData
from grouphead.spec.augmentation import Erasing, Mix
from grouphead.spec.base import Origin
from grouphead.spec.boxes import BOXES, AnnotatedSource
from grouphead.spec.net import LayerSpec, Phase

_KEEPING_GAPS = {"concat", "crop", "eltwise", "flatten", "reshape", "slice", "split", "tile"}


@dataclass(frozen=True)
class NetData:
    """A source, cut into shards, and for each value that it feeds the name of its blob."""

    shards: Shards
    blobs: Mapping[Value, str]

    @property
    def shapes(self) -> dict[Value, Shape]:
        source, size = self.shards.source, self.shards.size
        return {value: (size, *source.shapes[blob]) for value, blob in self.blobs.items()}

    @property
    def reading(self) -> Shards:
        """What is read to make the shards."""
        return self.shards


class BoxData(NetData):
    """The boxes of all a shard's samples are one table, which has a new length in each pass."""

    @property
    def shapes(self) -> dict[Value, Shape]:
        return super().shapes | {v: (1, 1, 1, 8) for v, blob in self.blobs.items() if blob == BOXES}


@dataclass(frozen=True)
class MixedData(NetData):
    """Training data that is erased or mixed. `MixedGraph` explains `partners` and `blended`."""

    erasing: Erasing | None
    mixes: Mapping[str, Mix]
    partners: Mapping[Value, tuple[Value, Value]]
    blended: Collection[Value]

    @property
    def reading(self) -> Shards:
        shards = self.shards
        assert isinstance(shards, Epochs)
        with_partner = WithPartner(shards.source, shards.seed, shards.size + 1, shards)
        return with_partner if self.mixes else shards

    @property
    def arriving_values(self) -> int:
        """How many the device holds of a shard before it is mixed."""
        return sum(map(math.prod, NetData(self.reading, self.blobs).shapes.values()))

    @property
    def shapes(self) -> dict[Value, Shape]:
        shapes = super().shapes
        for labels, (partners, share) in self.partners.items():
            shapes |= {partners: shapes[labels], share: (self.shards.size,)}
        return shapes


def open_layer_data(node: Node, seed: int = 0) -> NetData:
    layer = _with_files_found(node)
    spec, blobs = layer.describe_source(node.spec.top)
    if isinstance(layer, WindowData):
        from grouphead.data.sources.windows import WindowDraws, WindowFiles

        windows = WindowFiles(layer, source_origin(node))
        draws = WindowDraws(windows, seed, layer.batch_size, layer, node.random_stream)
        data = NetData(draws, dict(zip(node.tops, blobs, strict=True)))
        check_size(node, data.shapes.values())
        return data
    source = open_source(spec, source_origin(node), in_layer=True, as_caffe=node.is_from_caffe)
    # Caffe gives a batch the size of its first image, so a batch of one may have any size.
    source.sizes_may_vary = layer.batch_size == 1
    if not set(blobs) <= set(source.shapes):
        raise node.spec.error(f'"{layer.source}" has no labels; add them, or drop a top', "top")
    if len(blobs) > 1 and not getattr(source, "has_own_labels", True):
        doubt = (
            f'"{layer.source}" has no labels, so as in Caffe each is 0, or the number that begins '
            "its line; add them, or drop the second top"
        )
        source.notes.add(Note(doubt, doubt))
    skip = 0
    if isinstance(layer, ImageData) and layer.rand_skip:
        skip = int(layer_generator(seed, node.random_stream).integers(layer.rand_skip))
    shards = Epochs(
        source,
        seed,
        layer.batch_size,
        layer.shuffle,
        skip=skip,
        stream=node.random_stream,
        centred=node.phase == Phase.TEST,
    )
    kind = BoxData if isinstance(spec, AnnotatedSource) else NetData
    data = kind(shards, dict(zip(node.tops, blobs, strict=True)))
    check_size(node, data.shapes.values())
    return data


def source_origin(node: Node) -> Origin:
    """Where a data layer says what a job's source would."""
    origin = node.spec.origin
    return origin.with_parts({"path": origin.at("source"), "transform": origin})


def infer_with_data(graph: Graph, fed: NetData | None = None) -> KnownShapes:
    """As `infer_graph`, but it opens the data layers' files, and checks all labels too."""
    opened = {node: open_layer_data(node) for node in graph.nodes if node.reads_files}
    known = infer_graph(graph, {node: list(data.shapes.values()) for node, data in opened.items()})
    check_labels(graph, known.shapes, [*opened.values(), *filter(None, [fed])])
    return known


def blobs_with_gaps(layers: Sequence[LayerSpec]) -> set[str]:
    """Those in which NaN may mark a missing value, since they reach a user's layer as they are."""
    names: set[str] = set()
    for layer in reversed(layers):
        kind = layer.type.lower()
        if kind == "python" or (kind in _KEEPING_GAPS and not names.isdisjoint(layer.top)):
            names.update(layer.bottom)
    return names


def allow_gaps(graph: Graph, sources: Iterable[NetData]) -> None:
    names = blobs_with_gaps([node.spec for node in graph.nodes])
    for data in sources:
        data.shards.source.allow_gaps([b for v, b in data.blobs.items() if v.name in names])


def check_labels(graph: Graph, shapes: Mapping[Value, Shape], sources: Iterable[NetData]) -> None:
    """Those that go from a source straight to a layer whose shapes are known."""
    source_of = {value: data for data in sources for value in data.blobs}
    for node in graph.nodes:
        if isinstance(node.layer, Labelled) and all(each in shapes for each in node.bottoms[:2]):
            classes = node.layer.classes([shapes[each] for each in node.bottoms[:2]])
            if data := source_of.get(labels := node.bottoms[1]):
                source = data.shards.source
                source.check_labels(data.blobs[labels], classes, node.layer.ignore_label)


def _with_files_found(node: Node) -> FileData:
    """Files may have been made since the net was read."""
    layer, file = node.layer, node.spec.origin.file
    assert isinstance(layer, FileData)
    found = find_layer_files(node.spec, [Path(), *([Path(file).parent] if file else [])])
    return layer.model_copy(update=found)
