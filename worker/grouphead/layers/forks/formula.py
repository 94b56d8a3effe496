"""Built-in layers that are written as users write a traced layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from grouphead.ir.shapes import Shape
from grouphead.layers.base import LayerType, Operands, Ops
from grouphead.spec.net import Phase

if TYPE_CHECKING:
    from grouphead.traced.tracer import TracedProgram


class Formula(LayerType):
    """Its shapes, its gradients and its ONNX form all follow from `compute`."""

    def compute(self, xp: Any, phase: Phase, bottoms: Sequence[Any], params: Sequence[Any]) -> Any:
        """The top, or a tuple of as many tops as there can be. It may raise `ShapeError`.

        For a layer that `reads_step`, the step follows the parameters.
        """
        raise NotImplementedError

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        return [top.shape for top in self._trace(Phase.TEST, bottoms, top_count).tops]

    def forward(self, io: Operands) -> Ops:
        shapes, step = [each.shape for each in io.bottom], [io.step] if io.step else []
        program = self._trace(io.phase, shapes, len(io.top), has_step=bool(step))
        return program.ops_on(replace(io, param=[*io.param, *step]))

    def _trace(
        self, phase: Phase, bottoms: Sequence[Shape], top_count: int, *, has_step: bool = False
    ) -> "TracedProgram":
        # Every job imports every layer, and few of them need the tracer.
        from grouphead.traced.tracer import trace_function

        def tops(xp: Any, arrays: Sequence[Any], params: Sequence[Any]) -> Sequence[Any]:
            if self.reads_step() and not has_step:
                params = [*params, xp.zeros(())]
            result = self.compute(xp, phase, arrays, params)
            return result[:top_count] if isinstance(result, tuple) else [result]

        shapes = [each.shape for each in self.parameters(bottoms)]
        return trace_function(tops, bottoms, shapes + [()] * has_step)
