"""Finds where a net sums over its samples, so that its shards can stand for one whole batch.

The solver takes the mean over the shards. That is the batch's own mean only if every shard divides
by the same number. Other layers get a `factor`, by which they multiply their result and gradient.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import pairwise

from grouphead.compiler.graph import Graph, Node
from grouphead.ir.shapes import Shape
from grouphead.ir.wiring import Value
from grouphead.layers.activations import Power
from grouphead.layers.arithmetic import Arithmetic, Bias, Eltwise, Scale
from grouphead.layers.base import SUM, Divisor
from grouphead.layers.data import DummyData, FileData
from grouphead.layers.joining import Concat, Split
from grouphead.layers.lookup import Constant, Parameter
from grouphead.layers.reduction import ReduceAxes, Reduction
from grouphead.layers.reshaping import Flatten, Reshape


class Cause(Enum):
    """Why a layer makes the loss depend on the size of a shard, whatever the factors."""

    MIXES_SAMPLES = auto()
    PYTHON_LOSS = auto()
    PYTHON_DATA = auto()
    UNAVERAGED = auto()
    RANDOM = auto()


@dataclass
class SampleFlow:
    """What becomes of the samples on their way through a net.

    `uneven` are the layers whose divisor may differ between shards, or is missing. `means` holds
    each value that is a sum or mean over the samples, or linear in such, with the layers that took
    those. `constants` are the values that do not depend on single samples or on `means`.
    """

    uneven: dict[Node, Divisor] = field(default_factory=dict)
    means: dict[Value, frozenset[Node]] = field(default_factory=dict)
    constants: set[Value] = field(default_factory=set)
    dependent: dict[Node, Cause] = field(default_factory=dict)
    nonlinear: set[Node] = field(default_factory=set)
    """The layers whose sum or mean reaches the loss in a way that is not linear."""


def follow_samples(graph: Graph) -> SampleFlow:
    """It needs no shapes. It takes the first axis for that of the samples."""
    flow, varying = SampleFlow(), set[Value]()
    in_loss = ancestors(graph, graph.losses)
    for node in graph.nodes:
        if _may_change_shapes(node) or not varying.isdisjoint(node.bottoms):
            varying.update(node.tops)
        is_source = isinstance(node.layer, Constant | Parameter | DummyData)
        if flow.constants.issuperset(node.bottoms) and (node.bottoms or is_source):
            flow.constants.update(node.tops)
        elif any(bottom in flow.means for bottom in node.bottoms):
            _follow_means(graph, flow, node, node in in_loss)
        elif divisor := node.layer.divisor():
            flow.means[node.tops[0]] = frozenset([node])
            # Scores and labels have as many samples, so one of a fixed shape fixes the other's.
            if divisor == SUM or divisor.reads_values or varying >= {*node.bottoms[:2]}:
                flow.uneven[node] = divisor
            if node in in_loss and node.layer.mixes_samples(node.phase):
                flow.dependent[node] = Cause.MIXES_SAMPLES
        elif node in in_loss and node.layer.mixes_samples(node.phase):
            flow.dependent[node] = Cause.MIXES_SAMPLES
        elif node in in_loss and node.is_python and not node.bottoms:
            flow.dependent[node] = Cause.PYTHON_DATA
    for loss in graph.losses:
        if loss not in flow.means and loss not in flow.constants:
            python = _python_layers_behind(graph, flow, loss)
            flow.dependent |= dict.fromkeys(python, Cause.PYTHON_LOSS)
            if not python:
                flow.dependent.setdefault(graph.nodes[loss.producer], Cause.UNAVERAGED)
    return flow


def following_samples(graph: Graph, shapes: Mapping[Value, Shape], *, late: bool = False) -> Graph:
    """The graph, in which each traced layer with known shapes can tell what it does with samples.

    Once the net is built it is too `late` to give a sum its factor.
    """
    from grouphead.traced.layer_type import Traced

    read = {bottom for node in ancestors(graph, graph.losses) for bottom in node.bottoms}

    def followed(node: Node) -> Node:
        layer = node.layer
        if not isinstance(layer, Traced) or layer.use or not shapes.keys() >= {*node.bottoms}:
            return node
        bottoms = [shapes[bottom] for bottom in node.bottoms]
        passed_on = [at for at, top in enumerate(node.tops) if top in read]
        known = layer.following_samples(bottoms, has_factor=not late, passed_on=passed_on)
        return replace(node, layer=known)

    return replace(graph, nodes=tuple(map(followed, graph.nodes)))


def spanning_batch(graph: Graph, shards: int) -> Graph:
    """The train net, with a factor for each uneven layer.

    Its random layers draw for each shard its part of what they would for the whole batch. The
    layers that make what is counted get segments of their own, so that they can run ahead.
    """
    flow = follow_samples(graph)
    uneven = {node: each for node, each in flow.uneven.items() if node not in flow.nonlinear}
    counted = counted_values(uneven)
    nodes = tuple(
        replace(
            node,
            layer=node.layer.in_shards(shards),
            factor=Value(f"factor of {node.name}", node.position) if node in uneven else None,
            spans_batch=True,
        )
        for node in graph.nodes
    )
    cuts = cuts_around(graph, ancestors(graph, counted)) | {each.producer + 1 for each in counted}
    return replace(graph, nodes=nodes, cuts=cuts)


def combining_layers(graph: Graph) -> set[Node]:
    """Those that make an output from the results of uneven layers, as a sum of losses does."""
    flow, found = follow_samples(graph), set()
    ends = (*graph.outputs, *graph.losses)
    needed = {
        value for value in ends if not flow.uneven.keys().isdisjoint(flow.means.get(value, ()))
    }
    for node in reversed(graph.nodes):
        if any(
            top in flow.constants or node not in flow.means.get(top, [node])
            for top in needed.intersection(node.tops)
        ):
            found.add(node)
            needed.update(node.bottoms)
    return found


def counted_values(divisors: Mapping[Node, Divisor]) -> list[Value]:
    return [node.bottoms[each.bottom] for node, each in divisors.items() if each != SUM]


def ancestors(graph: Graph, values: Iterable[Value]) -> set[Node]:
    """The layers that must run to make these values."""
    needed, found = set(values), set()
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.tops):
            found.add(node)
            needed.update(node.bottoms)
    return found


def cuts_around(graph: Graph, apart: set[Node]) -> frozenset[int]:
    """The `Graph.cuts` with which these layers share no segment with the others."""
    nodes = [node for node in graph.nodes if not node.is_input]
    pairs = pairwise(nodes)
    return frozenset(node.position for last, node in pairs if (last in apart) != (node in apart))


def _follow_means(graph: Graph, flow: SampleFlow, node: Node, is_in_loss: bool) -> None:
    takers = frozenset[Node]().union(*(flow.means.get(bottom, ()) for bottom in node.bottoms))
    others = [
        each for each in node.bottoms if each not in flow.means and each not in flow.constants
    ]
    python = [_python_layers_behind(graph, flow, each) for each in others]
    if _is_linear(node, flow) and all(python):
        flow.means |= dict.fromkeys(node.tops, takers)
        if is_in_loss:
            flow.dependent |= {each: Cause.PYTHON_LOSS for found in python for each in found}
        return
    if is_in_loss:
        flow.dependent[node] = Cause.PYTHON_LOSS if node.is_python else Cause.MIXES_SAMPLES
        flow.nonlinear |= takers
    if not others:
        # One layer is enough to blame, so the later ones pass as if they read a constant.
        flow.constants.update(node.tops)


def _python_layers_behind(graph: Graph, flow: SampleFlow, value: Value) -> list[Node]:
    """Those that made the value, or terms of it."""
    found, waiting = [], {value}
    for node in reversed(graph.nodes[: value.producer + 1]):
        if waiting.isdisjoint(node.tops):
            continue
        if node.is_python and node.bottoms:
            found.append(node)
        elif _is_linear(node, flow):
            waiting |= set(node.bottoms) - flow.constants - flow.means.keys()
    return found


def _is_linear(node: Node, flow: SampleFlow) -> bool:
    """Whether the mean of its tops over the shards is its top for the mean of its bottoms."""
    varies = [bottom not in flow.constants for bottom in node.bottoms]
    match node.layer:
        case Split() | Concat() | Reshape() | Flatten() | Bias() | Power(power=1):
            return True
        case Eltwise(operation="SUM") | Arithmetic(operation="ADD" | "SUBTRACT"):
            return True
        case Reduction(operation="SUM" | "MEAN") | ReduceAxes(operation="SUM" | "MEAN"):
            return True
        case Scale() | Eltwise(operation="PROD") | Arithmetic(operation="MULTIPLY"):
            return sum(varies) == 1
        case Arithmetic(operation="DIVIDE"):
            return not varies[1]
    return False


def _may_change_shapes(node: Node) -> bool:
    """A data layer's batch of one has the size of its image."""
    return node.is_python or (isinstance(node.layer, FileData) and node.layer.batch_size == 1)
