"""A net in one state: its included layers, checked and wired."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from grouphead.errors import InputError
from grouphead.ir.shapes import Shape
from grouphead.ir.wiring import UNNAMED, Value, wire
from grouphead.layers.base import LayerType
from grouphead.layers.data import DataLayer, FileData, HDF5Output
from grouphead.layers.external import Input, Python
from grouphead.layers.registry import as_meant, create_layers, layer_type_of
from grouphead.spec.net import LayerSpec, NetSpec, Phase
from grouphead.spec.patterns import is_selected

SOURCE_LAYER = "(data)"
"""The name of the Input layer that stands for a job's data source."""


@dataclass(frozen=True, eq=False)
class Node:
    """A layer in its place. `random_stream` sets its random numbers apart from other layers'.

    `state` is a blob with no name, in which the layer carries values from one pass to the next.
    `factor` is another, of one number, by which the first top is multiplied. With `spans_batch`,
    its random numbers in each shard carry on from those in the last.
    `step` is a third, which holds the number of steps so far.
    One that `is_frozen` learns nothing, and uses its running statistics without moving them.
    """

    position: int
    spec: LayerSpec
    layer: LayerType
    phase: Phase
    bottoms: tuple[Value, ...]
    tops: tuple[Value, ...]
    loss_weights: tuple[float, ...]
    random_stream: int
    state: Value | None = None
    factor: Value | None = None
    step: Value | None = None
    spans_batch: bool = False
    is_from_caffe: bool = False
    is_frozen: bool = False

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def is_input(self) -> bool:
        return isinstance(self.layer, Input)

    @property
    def is_python(self) -> bool:
        return isinstance(self.layer, Python)

    @property
    def is_traced(self) -> bool:
        """Whether it is a user's layer that has become ops; see `with_traced_layers`."""
        return self.spec.type.lower() == "python" and not self.is_python

    @property
    def is_data(self) -> bool:
        """Whether it is one of Caffe's layers that move samples into the net or out of it."""
        return isinstance(self.layer, DataLayer | HDF5Output)

    @property
    def reads_files(self) -> bool:
        """Whether its tops' shapes are known only once its data is open."""
        return isinstance(self.layer, FileData)

    @property
    def runs_alone(self) -> bool:
        """Whether the host runs it, between segments."""
        return self.is_python or self.is_data


@dataclass(frozen=True)
class Graph:
    """`named` holds each blob's last version, and `fed` the inputs that a data source fills.

    No segment holds layers from both sides of one of the `cuts`, which lie before those positions.
    """

    spec: NetSpec
    phase: Phase
    nodes: tuple[Node, ...]
    named: Mapping[str, Value]
    outputs: tuple[Value, ...]
    fed: Mapping[Value, Shape]
    cuts: frozenset[int] = frozenset()

    @property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(top for node in self.nodes if node.is_input for top in node.tops)

    @property
    def losses(self) -> Mapping[Value, float]:
        """The tops that count towards the loss, with their weights."""
        return {
            top: weight
            for node in self.nodes
            for top, weight in zip(node.tops, node.loss_weights, strict=True)
            if weight
        }


def build_graph(net: NetSpec, phase: Phase, source: Mapping[str, Shape] | None = None) -> Graph:
    """`source` gives the shapes of a data source's blobs, which need no Input layer."""
    state = net.state.model_copy(update={"phase": str(phase)})
    specs = [_with_loss_top(spec) for spec in _checked(net.layers) if spec.is_included(state)]
    if not specs:
        raise InputError(f"the net has no layer in the {phase} phase", net.origin.locate())
    source = source or {}
    specs = as_meant(_source_layer(specs, source) + specs, net.fork)
    layers = create_layers(specs)
    wiring = wire(specs)
    nodes = tuple(
        Node(
            position=position,
            spec=spec,
            layer=layer,
            phase=Phase.parse(spec.phase or phase),
            bottoms=wiring.bottoms[position],
            tops=wiring.tops[position],
            loss_weights=_loss_weights(spec, layer),
            random_stream=stream,
            state=Value(f"state of {spec.name}", position) if layer.carries_state() else None,
            step=Value(f"step of {spec.name}", position) if layer.reads_step() else None,
            is_from_caffe=net.is_from_caffe,
        )
        for position, (spec, layer, stream) in enumerate(
            zip(specs, layers, _random_streams(specs, phase), strict=True)
        )
    )
    nodes = tuple(_frozen(node) if is_selected(net.freeze, node.name) else node for node in nodes)
    inputs = [top for node in nodes if node.is_input for top in node.tops]
    fed = {value: source[value.name] for value in inputs if value.name in source}
    outputs = tuple(value for value in wiring.outputs if value not in fed)
    return Graph(net, phase, nodes, wiring.named, outputs, fed)


def with_traced_layers(graph: Graph) -> Graph:
    """Imports the Python layers' classes, and makes each `TracedLayer` a layer of ops.

    Until then it passes for any Python layer, whose shapes only a worker will know.
    """
    if not any(node.is_python for node in graph.nodes):
        return graph
    from grouphead.traced.layer_type import as_traced

    nodes = tuple(
        replace(node, layer=traced)
        if (traced := as_traced(node.layer, node.spec, node.phase, graph.spec.python_path))
        else node
        for node in graph.nodes
    )
    return graph if nodes == graph.nodes else replace(graph, nodes=nodes)


def _frozen(node: Node) -> Node:
    """A layer with running statistics runs as in a test. Dropout and the like stay as they are."""
    if type(node.layer).retention is LayerType.retention:
        return replace(node, is_frozen=True)
    spec, layer = node.spec, node.layer
    if "use_global_stats" in spec.options:
        stored = {"use_global_stats": True}
        spec = spec.model_copy(update={"options": spec.options | stored})
        layer = layer.model_copy(update=stored)
    return replace(node, spec=spec, layer=layer, phase=Phase.TEST, is_frozen=True)


def _checked(specs: Sequence[LayerSpec]) -> Iterator[LayerSpec]:
    for spec in specs:
        if spec.include and spec.exclude:
            raise spec.error("give include or exclude rules, but not both", "exclude")
        for key, counted in (("loss_weight", "top"), ("propagate_down", "bottom")):
            given, wanted = len(getattr(spec, key)), len(getattr(spec, counted))
            if given and wanted and given != wanted:
                message = f"{key} has {given} value(s) for {wanted} {counted}(s); give one for each"
                raise spec.error(message, key)
        yield spec


def _with_loss_top(spec: LayerSpec) -> LayerSpec:
    layer_type = layer_type_of(spec)
    if spec.top or not (layer_type and layer_type.is_loss):
        return spec
    return spec.model_copy(update={"top": (UNNAMED,)})


def _source_layer(specs: Sequence[LayerSpec], source: Mapping[str, Shape]) -> list[LayerSpec]:
    made = {name for spec in specs for name in spec.top if name not in spec.bottom}
    tops = tuple(name for name in source if name not in made)
    return [LayerSpec(name=SOURCE_LAYER, type="Input", top=tops)] if tops else []


def _loss_weights(spec: LayerSpec, layer: LayerType) -> tuple[float, ...]:
    given = spec.loss_weight or (1.0,) * layer.is_loss
    return (given + (0.0,) * len(spec.top))[: len(spec.top)]


def _random_streams(specs: Sequence[LayerSpec], phase: Phase) -> Iterator[int]:
    # Streams follow names, so that adding a layer leaves the others' random numbers as they were.
    seen: Counter[str] = Counter()
    for spec in specs:
        yield zlib.crc32(spec.name.encode()) | phase << 32 | seen[spec.name] << 33
        seen[spec.name] += 1
