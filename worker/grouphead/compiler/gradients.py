"""Decides which gradients a backward pass computes, and who writes each first."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from grouphead.compiler.graph import Graph, Node
from grouphead.compiler.parameters import ParameterTable
from grouphead.ir.wiring import Value


@dataclass(frozen=True)
class LayerGradients:
    """One layer's part. A bottom's diff that `adds` already holds a later layer's gradient."""

    propagate_down: tuple[bool, ...]
    adds: tuple[bool, ...]
    param_diffs: tuple[bool, ...]


@dataclass(frozen=True)
class GradientPlan:
    """`writers` gives, from last to first, the positions of the layers that write each diff.

    Under Caffe's rules, the diffs of the `summed` values are sums of their readers' own.
    """

    layers: Mapping[Node, LayerGradients] = field(default_factory=dict)
    writers: Mapping[Value, list[int]] = field(default_factory=dict)
    summed: frozenset[Value] = frozenset()


def plan_gradients(graph: Graph, table: ParameterTable) -> GradientPlan:
    """A layer runs backward if a gradient reaches it, and something at or below it needs one."""
    wanted = _wanted_by_layer(graph, table)
    layers = {}
    writers: dict[Value, list[int]] = {}
    reached = set(graph.losses)
    if graph.spec.force_backward:
        reached |= {value for value in graph.named.values() if not _is_switched_off(graph, value)}
    losses = graph.losses
    for node in reversed(graph.nodes):
        propagate_down, param_diffs = wanted[node]
        if reached.isdisjoint(node.tops) or not any(propagate_down + param_diffs):
            continue
        adds = []
        for bottom, propagates in zip(node.bottoms, propagate_down, strict=True):
            adds.append(bottom in writers or bottom in losses)
            if propagates:
                writers.setdefault(bottom, []).append(node.position)
                reached.add(bottom)
        layers[node] = LayerGradients(propagate_down, tuple(adds), param_diffs)
    return GradientPlan(layers, writers)


def _wanted_by_layer(
    graph: Graph, table: ParameterTable
) -> dict[Node, tuple[tuple[bool, ...], tuple[bool, ...]]]:
    """For each layer, the bottoms and the parameters whose gradient is of use."""
    force = graph.spec.force_backward
    wanted = {}
    learning: set[Value] = set()
    for node in graph.nodes:
        asked = node.spec.propagate_down or [bottom in learning for bottom in node.bottoms]
        bottoms = tuple(
            (force or each) and node.layer.is_differentiable(index)
            for index, each in enumerate(asked[: len(node.bottoms)])
        )
        params = tuple(
            use.entry.is_learned or (force and use.entry.retention is None)
            for use in table.uses.get(node, ())
        )
        if any(bottoms + params):
            learning.update(node.tops)
        wanted[node] = bottoms, params
    return wanted


def _is_switched_off(graph: Graph, value: Value) -> bool:
    """A loss of weight zero must not run: a Python one may ignore its weight."""
    given = graph.nodes[value.producer].spec.loss_weight
    return bool(given) and not any(given)
