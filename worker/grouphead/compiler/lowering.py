"""From a segment's layers to their ops."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Literal

from grouphead.compiler.caffe_blobs import reads_of, rectifier_slope
from grouphead.compiler.gradients import GradientPlan, LayerGradients
from grouphead.compiler.graph import Node
from grouphead.compiler.parameters import ParameterTable, ParameterUse
from grouphead.compiler.passes.indices import MOST_PLACES, places_numbered
from grouphead.compiler.program import RANDOM_KEY, BlobRef, LayerOps, Program
from grouphead.compiler.shapes import infer
from grouphead.ir.expressions import Constant
from grouphead.ir.forms import recomputed
from grouphead.ir.ops import Map, Op
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.symbols import tape_of
from grouphead.ir.tensors import Storage, Tensor
from grouphead.ir.wiring import Value
from grouphead.layers.base import Operands

_Passes = tuple[tuple[Op, ...], tuple[Op, ...]]
_Diffs = tuple[tuple[Any, ...], ...]
"""Of the tops, the bottoms and the parameters, or nothing for a layer that runs no backward."""


@dataclass(frozen=True)
class LoweringContext:
    """All that is settled about a net whatever its shapes.

    With `defers_statistics`, updates to running statistics gather in their diffs for the solver.
    Only a net under Caffe's rules has `in_place`, the bottom whose memory each such top is.
    Layers whose `code_of` is in `plain` never see symbols. A replay lowers each of them again.
    """

    table: ParameterTable
    gradients: GradientPlan
    visible: frozenset[Value]
    defers_statistics: bool
    in_place: Mapping[Value, Value] | None = None
    plain: frozenset[Hashable] = frozenset()


def code_of(node: Node) -> Hashable:
    """Equal for layers that run the same code: those of one type, or of one class of a user's."""
    return node.spec.type, str(node.spec.options.get("layer"))


def lower(nodes: Sequence[Node], incoming: Mapping[Value, Shape], plan: LoweringContext) -> Program:
    lowering = _Lowering(plan, incoming)
    operands = {node: lowering.operands(node) for node in nodes}
    lowered = {node: lowering.passes(node, operands[node]) for node in nodes}
    if lowering.tape:
        lowering.tape.author = None
    forward = [LayerOps(node.position, lowered[node][0]) for node in nodes]
    backward = [
        LayerOps(node.position, lowered[node][1])
        for node in reversed(nodes)
        if node in plan.gradients.layers
    ]
    blob_refs = {
        tensor.storage: ref
        for ref, tensor in lowering.tensors.items()
        if isinstance(ref.blob, ParameterUse) or ref.blob in plan.visible
        if ref not in lowering.copies
    }
    tops = {top: lowering.shapes[top] for n in nodes for top in n.tops if top in plan.visible}
    tops |= {node.state: lowering.shapes[node.state] for node in nodes if node.state}
    editable = (storage for storage, ref in blob_refs.items() if ref.part == "data")
    volatile = frozenset(editable if plan.in_place is not None else ())
    return Program(tuple(forward), tuple(backward), blob_refs, tops, volatile=volatile)


class _Lowering:
    def __init__(self, plan: LoweringContext, incoming: Mapping[Value, Shape]) -> None:
        self.shapes = dict(incoming)
        self.tensors: dict[BlobRef, Tensor] = {}
        self._plan = plan
        # The layer takes these for a bottom's data and a top's diff, which it overwrites in place.
        self.copies = {
            ref
            for top, bottom in (plan.in_place or {}).items()
            if bottom in incoming
            for ref in (BlobRef(bottom, "data"), BlobRef(top, "diff"))
        }
        self.tape = tape_of(tuple(incoming.values()))

    def operands(self, node: Node) -> Operands:
        bottoms = [self.shapes[bottom] for bottom in node.bottoms]
        if self._enter(node):
            tops, parameters = recomputed(partial(_shapes, node), tuple(bottoms))
        else:
            tops, parameters = _shapes(node, bottoms)
        self.shapes.update(zip(node.tops, tops, strict=True))
        if node.state:
            self.shapes[node.state] = node.layer.state_shape(bottoms)
        self.shapes |= dict.fromkeys(filter(None, (node.factor, node.step)), ())
        uses = self._plan.table.uses.get(node, ())
        _check_parameters(node, bottoms, parameters, uses)
        gathered: Literal["data", "diff"] = "diff" if self._plan.defers_statistics else "data"
        return Operands(
            phase=node.phase,
            bottom=[self._tensor(bottom, "data") for bottom in node.bottoms],
            top=[self._tensor(top, "data") for top in node.tops],
            param=[self._tensor(use, "data") for use in uses],
            statistics=[
                self._tensor(use, gathered) for use in uses if use.entry.retention is not None
            ],
            random_key=RANDOM_KEY,
            random_stream=node.random_stream,
            spans_batch=node.spans_batch,
            state=self._tensor(node.state, "data") if node.state else None,
            step=self._tensor(node.step, "data") if node.step else None,
        )

    def passes(self, node: Node, io: Operands) -> _Passes:
        wanted = self._plan.gradients.layers.get(node)
        before, diffs, after = self._diffs(node, wanted) if wanted else ((), (), ())
        if self._enter(node):
            given = ((each.name, getattr(io, each.name)) for each in fields(io))
            filled = tuple(
                (k, tuple(v) if isinstance(v, list) else v)
                for k, v in given
                if not isinstance(v, dict | set)
            )
            forward, backward = recomputed(
                lambda tree: _both_passes(node, Operands(**dict(tree[0])), tree[1]), (filled, diffs)
            )
        else:
            forward, backward = _both_passes(node, io, diffs)
        passes = self._finish_forward(node, io, forward), (*before, *backward, *after)
        return passes if self._plan.in_place is None else self._as_in_caffe(node, io, *passes)

    def _as_in_caffe(
        self, node: Node, io: Operands, forward: tuple[Op, ...], backward: tuple[Op, ...]
    ) -> _Passes:
        """Backward reads a blob itself where Caffe's does, and else a copy that forward makes."""
        reads, in_place = reads_of(node), self._plan.in_place or {}
        overwritten = {top: in_place[top] for top in node.tops if top in in_place}
        first = io.top[:1] if overwritten else io.bottom[:1]
        if backward and first and io.top and (slope := rectifier_slope(node, first[0], io.top[0])):
            dx, dy = self._tensor(node.bottoms[0], "diff"), self._tensor(node.tops[0], "diff")
            backward, reads = (Map(dx, dy * slope),), replace(reads, top=True)
        intact = {*io.bottom[reads.bottoms], *io.top[: reads.top]}
        for top, bottom in overwritten.items():
            intact.add(copy := self._tensor(bottom, "data"))
            forward = _before_use(Map(copy, self._tensor(top, "data")), forward)
            if backward:
                backward = (Map(self._tensor(top, "diff"), self._tensor(bottom, "diff")), *backward)
        read = {tensor.storage for op in backward for tensor in op.reads()}
        copies: dict[Storage, Tensor] = {}
        for tensor in dict.fromkeys([*io.bottom, *io.top]):
            if tensor.storage in read and tensor not in intact:
                copies[tensor.storage] = Tensor.new(f"copy of {tensor.storage.name}", tensor.shape)
                forward = (*forward, Map(copies[tensor.storage], tensor))

        def moved(tensor: Tensor) -> Tensor:
            return replace(tensor, storage=copies.get(tensor.storage, tensor).storage)

        return forward, tuple(op.with_tensors(moved) for op in backward)

    def _enter(self, node: Node) -> bool:
        """Says whose code is about to run, and gives whether that must see plain lengths."""
        if self.tape is None:
            return False
        self.tape.author = code_of(node)
        return self.tape.author in self._plan.plain

    def _finish_forward(self, node: Node, io: Operands, ops: tuple[Op, ...]) -> tuple[Op, ...]:
        if node.factor:
            ops += (Map(io.top[0], io.top[0] * self._tensor(node.factor, "data")),)
        if (places := max(map(places_numbered, ops), default=0)) > MOST_PLACES:
            raise node.spec.error(
                f"it has to number {places:,} places, but ids and positions are float32, which is "
                f"exact only up to {MOST_PLACES:,}; split the work among several layers"
            )
        return ops

    def _diffs(
        self, node: Node, wanted: LayerGradients
    ) -> tuple[Sequence[Op], _Diffs, Sequence[Op]]:
        """Between the ops that come before the layer's backward pass, and those after it."""
        top_diffs = [self._tensor(top, "diff") for top in node.tops]
        before = [
            Map(diff, Constant(0))
            for top, diff in zip(node.tops, top_diffs, strict=True)
            if top not in self._plan.gradients.writers and top not in self._plan.visible
        ]
        if node.factor:
            weighted = Tensor.new(f"weighted diff of {node.name}", top_diffs[0].shape)
            before.append(Map(weighted, top_diffs[0] * self._tensor(node.factor, "data")))
            top_diffs[0] = weighted
        after = []
        bottom_diffs: list[Tensor | None] = []
        for index, bottom in enumerate(node.bottoms):
            diff = self._tensor(bottom, "diff") if wanted.propagate_down[index] else None
            if diff and wanted.adds[index]:
                total, diff = diff, Tensor.new(f"{bottom.name} diff from {node.name}", diff.shape)
                after.append(Map(total, total + diff))
            bottom_diffs.append(diff)
        uses = zip(self._plan.table.uses.get(node, ()), wanted.param_diffs, strict=True)
        param_diffs = [self._tensor(use, "diff") if learns else None for use, learns in uses]
        return before, (tuple(top_diffs), tuple(bottom_diffs), tuple(param_diffs)), after

    def _tensor(self, blob: Value | ParameterUse, part: Literal["data", "diff"]) -> Tensor:
        ref = BlobRef(blob, part)
        if ref not in self.tensors:
            if isinstance(blob, ParameterUse):
                self.tensors[ref] = Tensor.new(f"{blob.entry.key} {part}", blob.shape)
            else:
                self.tensors[ref] = Tensor.new(f"{blob.name} {part}", self.shapes[blob])
        return self.tensors[ref]


def _before_use(copy: Map, ops: tuple[Op, ...]) -> tuple[Op, ...]:
    """As late as the copy can come, so that it fuses with the op that needs it."""
    storages = {tensor.storage for _, tensor in copy.operands()}
    uses = (n for n, op in enumerate(ops) for _, each in op.operands() if each.storage in storages)
    first = next(uses, 0)
    return (*ops[:first], copy, *ops[first:])


def _both_passes(node: Node, io: Operands, diffs: _Diffs) -> _Passes:
    forward = tuple(node.layer.forward(io))
    if not diffs:
        return forward, ()
    top, bottom, param = map(list, diffs)
    io = replace(io, top_diff=top, bottom_diff=bottom, param_diff=param)
    return forward, tuple(node.layer.backward(io))


def _shapes(node: Node, bottoms: Sequence[Shape]) -> tuple[tuple[Shape, ...], tuple[Shape, ...]]:
    """Those of the tops, and those of the parameters."""
    tops, parameters = infer(node, list(bottoms))
    return tuple(tops), tuple(each.shape for each in parameters)


def _check_parameters(
    node: Node,
    bottoms: Sequence[Shape],
    needed: Sequence[Shape],
    uses: Sequence[ParameterUse],
) -> None:
    for shape, use in zip(needed, uses, strict=True):
        if shape != use.shape:
            raise node.spec.error(
                f"a bottom of {describe(bottoms[0])} needs weights of {describe(shape)}, "
                f"but the layer was built with {describe(use.shape)}; keep the size of a sample"
            )
