"""Finds where Caffe's sharing of memory makes a net compute other than what its layers say.

pycaffe's nets then do as Caffe does. Jobs keep each version of a blob, and so do not.
"""

from collections import Counter
from collections.abc import Iterator

from grouphead.compiler.caffe_blobs import (
    IGNORE_PROPAGATE_DOWN,
    forked_values,
    is_view,
    reads_of,
    type_of,
)
from grouphead.compiler.gradients import GradientPlan
from grouphead.compiler.graph import Graph, Node
from grouphead.ir.wiring import Value

_OWN_TOP = "give it a top of its own"


def describe_quirk(graph: Graph, gradients: GradientPlan, *, as_caffe: bool) -> str | None:
    """The first one, if there is any, since a net's blocks tend to repeat it."""
    for node, fault, fix in _quirks(graph, gradients):
        if as_caffe:
            return f'layer "{node.name}": as in Caffe, it {fault}; {fix}'
        return f'layer "{node.name}": in Caffe it {fault}, so results there differ; {fix}'
    return None


def _quirks(graph: Graph, gradients: GradientPlan) -> Iterator[tuple[Node, str, str]]:
    forked, losses = forked_values(graph), graph.losses
    readers = Counter(bottom for node in graph.nodes for bottom in node.bottoms)
    # For each value, those whose memory it takes over, and then itself.
    lineage: dict[Value, list[Value]] = {}
    for node in graph.nodes:
        for top in node.tops:
            earlier = [each for each in node.bottoms if each.name == top.name or is_view(node)]
            lineage[top] = [*(lineage[earlier[0]] if earlier else ()), top]
            # Caffe refuses to work in place on a blob that has other readers.
            if not earlier or is_view(node) or earlier[0] in forked:
                continue
            if top in losses and top not in forked and node in gradients.layers:
                yield node, "overwrites its loss weight with a gradient", _OWN_TOP
            for value in lineage[top][:-1]:
                maker = graph.nodes[value.producer]
                if readers[value] > 1 or (is_view(maker) and maker.tops[1:]):
                    yield node, f'overwrites blob "{value.name}" for its other readers', _OWN_TOP
                if maker in gradients.layers and _spoils(node, maker):
                    yield node, f'overwrites what the gradient of "{maker.name}" needs', _OWN_TOP
        if type_of(node) in IGNORE_PROPAGATE_DOWN and not all(node.spec.propagate_down):
            # Only another reader's gradient makes the layers below run backward.
            others = set(gradients.writers.get(node.bottoms[0], ())) - {node.position}
            if others:
                yield node, "ignores propagate_down: false", "set that on the layers that read it"
        for bottom in node.bottoms:
            maker = graph.nodes[bottom.producer]
            is_weighted = bottom in losses and not maker.spec.loss_weight
            if is_weighted and node.position in gradients.writers.get(bottom, ()):
                fault = f'replaces the loss weight of "{maker.name}" with its own gradient'
                yield node, fault, "give that layer loss_weight 0"


def _spoils(later: Node, node: Node) -> bool:
    """Whether Caffe's gradient of `node` is wrong once `later` has overwritten its top."""
    over = type_of(later)
    if over == "Dropout" and not later.layer.is_random(later.phase):
        return False
    if type_of(node) == "ReLU":
        return node.spec.top == node.spec.bottom and over not in ("Dropout", "ReLU", "Python")
    # A plain ReLU passes no gradient where it changes a value.
    is_masked = over == "ReLU" and not getattr(later.layer, "negative_slope", 0)
    return reads_of(node).top and not is_masked
