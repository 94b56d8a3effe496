"""Caffe's rules for blobs: which share memory, which layers run backward, and what those read.

A net that a pycaffe script drives follows them, since the script can see and change every blob.
Other nets compute only what the weights' gradients need; see `gradients.py`.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from grouphead.compiler.gradients import GradientPlan, LayerGradients
from grouphead.compiler.graph import Graph, Node
from grouphead.compiler.parameters import ParameterTable
from grouphead.ir.expressions import Expr, where
from grouphead.ir.wiring import Value
from grouphead.layers.activations import ELU, ReLU

IGNORE_PROPAGATE_DOWN = {"BatchNorm", "Flatten", "Im2col", "LRN", "MVN", "Softmax"}


@dataclass(frozen=True)
class Reads:
    """The blobs whose data a backward pass takes as it then is. It has its own copy of others.

    A layer that works in place has its own copy of the bottom too.
    """

    bottoms: slice
    top: bool = False


_ALL, _LABELS, _NONE = slice(None), slice(1, None), slice(0)
_READS = {
    **dict.fromkeys(("ELU", "LRN", "MVN"), Reads(_ALL, top=True)),
    **dict.fromkeys(("Exp", "Sigmoid", "Softmax", "TanH"), Reads(_NONE, top=True)),
    **dict.fromkeys(("SigmoidCrossEntropyLoss", "SoftmaxWithLoss", "HingeLoss"), Reads(_LABELS)),
    **dict.fromkeys(("BatchNorm", "EuclideanLoss", "Pooling"), Reads(_NONE)),
    "ContrastiveLoss": Reads(slice(2, None)),
}


def type_of(node: Node) -> str:
    return "Python" if node.is_traced else type(node.layer).__name__


def reads_of(node: Node) -> Reads:
    if getattr(node.layer, "operation", None) == "MAX":
        return Reads(_NONE)
    return _READS.get(type_of(node), Reads(_ALL))


def rectifier_slope(node: Node, bottom: Expr, top: Expr) -> Expr | None:
    """That of a ReLU or an ELU, by Caffe's formula, which holds if the bottom is the top."""
    if type(node.layer) is ReLU:
        return where(bottom > 0, 1, node.layer.negative_slope)
    if type(node.layer) is ELU:
        return where(bottom > 0, 1, top + node.layer.alpha)
    return None


def is_view(node: Node) -> bool:
    """Whether its tops are its bottom's data itself, under other names."""
    kind, is_single = type_of(node), len(node.bottoms) == len(node.tops) == 1
    return kind in ("Flatten", "Reshape", "Split") or (kind in ("Concat", "Slice") and is_single)


def forked_values(graph: Graph) -> frozenset[Value]:
    """Those after which Caffe puts a Split layer. A written loss weight counts as a reader."""
    readers = Counter(bottom for node in graph.nodes for bottom in node.bottoms)
    for node in graph.nodes:
        readers.update(top for top, w in zip(node.tops, node.spec.loss_weight, strict=False) if w)
    return frozenset(value for value, count in readers.items() if count > 1)


@dataclass(eq=False)
class _Step:
    """A layer, or the Split after a forked value. A blob is the same key in all its versions."""

    subject: Node | Value
    bottoms: list[Hashable]
    tops: list[Hashable]
    has_loss: bool
    learns: bool = False
    asked: tuple[bool, ...] = ()
    runs: bool = False
    propagates: tuple[bool, ...] = ()


def plan_caffe_gradients(
    graph: Graph, table: ParameterTable, in_place: Mapping[Value, Value]
) -> GradientPlan:
    """`in_place` gives the bottom whose memory each such top is."""
    steps, force = list(_steps(graph, table, in_place)), graph.spec.force_backward
    _mark_needed(steps)
    layers: dict[Node, LayerGradients] = {}
    writers: dict[Value, list[int]] = {}
    summed = set()
    for step in reversed(steps):
        node = step.subject
        if not (step.runs or force):
            continue
        if isinstance(node, Value):
            if force or step.propagates[0]:
                summed.add(node)
            continue
        always = force or type_of(node) in IGNORE_PROPAGATE_DOWN
        down = tuple(
            (always or each) and node.layer.is_differentiable(index)
            for index, each in enumerate(step.propagates)
        )
        params = tuple(
            use.entry.retention is None and (force or node.is_python or _learns(node, use.index))
            for use in table.uses.get(node, ())
        )
        written = [
            bottom if each else None for bottom, each in zip(node.bottoms, down, strict=True)
        ]
        adds = tuple(bottom in written[:index] for index, bottom in enumerate(node.bottoms))
        for bottom in filter(None, written):
            writers.setdefault(bottom, []).append(node.position)
        if node.is_python or any(down + params):
            layers[node] = LayerGradients(down, adds, params)
    return GradientPlan(layers, writers, frozenset(summed))


def _learns(node: Node, index: int) -> bool:
    """By the layer's own `param`, even if another layer shares the parameter."""
    return not any(spec.lr_mult == 0 for spec in node.spec.param[index : index + 1])


def _steps(graph: Graph, table: ParameterTable, in_place: Mapping[Value, Value]) -> Iterator[_Step]:
    forked, losses = forked_values(graph), graph.losses
    branches: dict[Value, list[Hashable]] = {value: [] for value in forked}
    blob: dict[Value, Hashable] = {}
    for node in graph.nodes:
        bottoms: list[Hashable] = []
        for index, bottom in enumerate(node.bottoms):
            bottoms.append((node, index) if bottom in forked else blob[bottom])
            branches.get(bottom, []).append(bottoms[-1])
        blob.update((top, blob[in_place[top]] if top in in_place else top) for top in node.tops)
        yield _Step(
            node,
            bottoms,
            [blob[top] for top in node.tops],
            has_loss=any(top in losses for top in node.tops),
            learns=any(_learns(node, use.index) for use in table.uses.get(node, ())),
            asked=tuple(node.spec.propagate_down[: len(bottoms)]),
        )
        for top in node.tops:
            if top in forked:
                branches[top] += [(top, "weight")] * (top in losses)
                yield _Step(top, [blob[top]], branches[top], has_loss=top in losses)


def _mark_needed(steps: list[_Step]) -> None:
    """A layer runs if something at or below it learns, and a loss above it asks for a gradient."""
    learning: set[Hashable] = set()
    for step in steps:
        inherited = tuple(bottom in learning for bottom in step.bottoms)
        step.runs, step.propagates = step.learns or any(inherited), step.asked or inherited
        learning.update(step.tops if step.runs else ())
    under_loss: set[Hashable] = set()
    skipped: set[Hashable] = set()
    for step in reversed(steps):
        counts = step.has_loss or not under_loss.isdisjoint(step.tops)
        if not counts or (step.runs and skipped.issuperset(step.tops)):
            step.runs, step.propagates = False, (False,) * len(step.bottoms)
        under_loss.update(step.bottoms if counts else ())
        skipped.update(b for b, each in zip(step.bottoms, step.propagates, strict=True) if not each)
