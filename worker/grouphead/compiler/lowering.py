"""From a segment's layers to their ops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from grouphead.compiler.gradients import GradientPlan, LayerGradients
from grouphead.compiler.graph import Node
from grouphead.compiler.parameters import ParameterTable, ParameterUse
from grouphead.compiler.passes.indices import MOST_PLACES, places_numbered
from grouphead.compiler.program import RANDOM_KEY, BlobRef, LayerOps, Program
from grouphead.compiler.shapes import infer
from grouphead.ir.expressions import Constant
from grouphead.ir.ops import Map, Op
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.tensors import Tensor
from grouphead.ir.wiring import Value
from grouphead.layers.base import DeclaredParameter, Operands


@dataclass(frozen=True)
class LoweringContext:
    """All that is settled about a net whatever its shapes.

    With `defers_statistics`, updates to running statistics gather in their diffs for the solver.
    """

    table: ParameterTable
    gradients: GradientPlan
    visible: frozenset[Value]
    defers_statistics: bool


def lower(nodes: Sequence[Node], incoming: Mapping[Value, Shape], plan: LoweringContext) -> Program:
    lowering = _Lowering(plan, incoming)
    operands = {node: lowering.operands(node) for node in nodes}
    forward = [LayerOps(node.position, lowering.forward(node, operands[node])) for node in nodes]
    backward = [
        LayerOps(
            node.position, lowering.backward(node, operands[node], plan.gradients.layers[node])
        )
        for node in reversed(nodes)
        if node in plan.gradients.layers
    ]
    blob_refs = {
        tensor.storage: ref
        for ref, tensor in lowering.tensors.items()
        if isinstance(ref.blob, ParameterUse) or ref.blob in plan.visible
    }
    tops = {top: lowering.shapes[top] for n in nodes for top in n.tops if top in plan.visible}
    tops |= {node.state: lowering.shapes[node.state] for node in nodes if node.state}
    return Program(tuple(forward), tuple(backward), blob_refs, tops)


class _Lowering:
    def __init__(self, plan: LoweringContext, incoming: Mapping[Value, Shape]) -> None:
        self.shapes = dict(incoming)
        self.tensors: dict[BlobRef, Tensor] = {}
        self._plan = plan

    def operands(self, node: Node) -> Operands:
        bottoms = [self.shapes[bottom] for bottom in node.bottoms]
        tops, parameters = infer(node, bottoms)
        self.shapes.update(zip(node.tops, tops, strict=True))
        if node.state:
            self.shapes[node.state] = node.layer.state_shape(bottoms)
        if node.factor:
            self.shapes[node.factor] = ()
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
        )

    def forward(self, node: Node, io: Operands) -> tuple[Op, ...]:
        ops = tuple(node.layer.forward(io))
        if node.factor:
            ops += (Map(io.top[0], io.top[0] * self._tensor(node.factor, "data")),)
        if (places := max(map(places_numbered, ops), default=0)) > MOST_PLACES:
            raise node.spec.error(
                f"it has to number {places:,} places, but ids and positions are float32, which is "
                f"exact only up to {MOST_PLACES:,}; split the work among several layers"
            )
        return ops

    def backward(self, node: Node, io: Operands, wanted: LayerGradients) -> tuple[Op, ...]:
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
        io = replace(io, top_diff=top_diffs, bottom_diff=bottom_diffs, param_diff=param_diffs)
        return (*before, *node.layer.backward(io), *after)

    def _tensor(self, blob: Value | ParameterUse, part: Literal["data", "diff"]) -> Tensor:
        ref = BlobRef(blob, part)
        if ref not in self.tensors:
            if isinstance(blob, ParameterUse):
                self.tensors[ref] = Tensor.new(f"{blob.entry.key} {part}", blob.shape)
            else:
                self.tensors[ref] = Tensor.new(f"{blob.name} {part}", self.shapes[blob])
        return self.tensors[ref]


def _check_parameters(
    node: Node,
    bottoms: Sequence[Shape],
    needed: Sequence[DeclaredParameter],
    uses: Sequence[ParameterUse],
) -> None:
    for parameter, use in zip(needed, uses, strict=True):
        if parameter.shape != use.shape:
            raise node.spec.error(
                f"a bottom of {describe(bottoms[0])} needs weights of {describe(parameter.shape)}, "
                f"but the layer was built with {describe(use.shape)}; keep the size of a sample"
            )
