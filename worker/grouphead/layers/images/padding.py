"""Adding borders to a blob."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import Field

from grouphead.ir.expressions import Constant
from grouphead.ir.ops import Map
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import LayerType, Operands, Ops, ShapeError
from grouphead.layers.images.windows import same_padding
from grouphead.layers.registry import register
from grouphead.spec.base import PositiveCount, Repeated, Upper

Margin = Annotated[int, Field(gt=-(2**31), lt=2**31)]


@register
class Pad(LayerType):
    """Adds `before` and `after` entries to the last axes, one number for each axis.

    A border holds `value`, repeats the edge, or mirrors the blob about it. With CONSTANT, a
    negative number crops. `same_kernel` and `same_stride`, in place of `before` and `after`, pad so
    that such a window has one position for each stride, as TensorFlow's SAME does.
    """

    before: Repeated[Margin] = ()
    after: Repeated[Margin] = ()
    same_kernel: Repeated[PositiveCount] = ()
    same_stride: Repeated[PositiveCount] = ()
    mode: Upper[Literal["CONSTANT", "EDGE", "REFLECT"]] = "CONSTANT"
    value: float = 0

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        (shape,) = bottoms
        margins = self.margins(shape)
        for length, pair in zip(shape, margins, strict=True):
            if length + sum(min(each, 0) for each in pair) < 0:
                raise ShapeError(f"this crops more than a bottom of {describe(shape)} has")
            if self.mode != "CONSTANT" and any(pair) and (min(pair) < 0 or not length):
                raise ShapeError(f"{self.mode} can neither crop nor pad an empty axis", "mode")
            if self.mode == "REFLECT" and max(pair) >= max(length, 1):
                raise ShapeError(
                    f"a bottom of {describe(shape)} is too small to mirror {max(pair)} entries"
                )
        return [tuple(length + sum(pair) for length, pair in zip(shape, margins, strict=True))]

    def margins(self, shape: Shape) -> list[tuple[int, int]]:
        """The entries added before and after each axis."""
        if self.same_kernel and (self.before or self.after):
            raise ShapeError("give before and after, or same_kernel, but not both", "same_kernel")
        if len(self.before) != len(self.after) or len(self.same_kernel) != len(self.same_stride):
            raise ShapeError("give before and after, or same_kernel and same_stride, in pairs")
        plain = len(shape) - len(self.before or self.same_kernel)
        if plain < 0:
            raise ShapeError(f"a bottom of {describe(shape)} has too few axes for this padding")
        same = map(same_padding, shape[plain:], self.same_kernel, self.same_stride)
        return [*[(0, 0)] * plain, *zip(self.before, self.after, strict=True), *same]

    def forward(self, io: Operands) -> Ops:
        (x,), (y,) = io.bottom, io.top
        if self.mode != "CONSTANT":
            for source, target in self._copies(self._stages(x, y, io)):
                yield Map(target, source)
            return
        source, target = self._overlap(x, y)
        if target.size < y.size:
            yield Map(y, Constant(self.value))
        yield Map(target, source)

    def _overlap(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        for axis, (before, after) in enumerate(self.margins(x.shape)):
            length = x.shape[axis] + min(before, 0) + min(after, 0)
            x, y = x.narrow(axis, max(-before, 0), length), y.narrow(axis, max(before, 0), length)
        return x, y

    def _stages(self, x: Tensor, y: Tensor, io: Operands) -> list[Tensor]:
        """From `x` to `y`, growing along one axis at a time."""
        grown = [axis for axis, length in enumerate(x.shape) if length != y.shape[axis]]
        between = (io.scratch(f"values {a}", y.shape[:a] + x.shape[a:]) for a in grown[1:])
        return [x, *between, y]

    def _copies(self, stages: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Sources and their targets. A source of one entry fills a longer target."""
        margins = [
            (axis, pair) for axis, pair in enumerate(self.margins(stages[0].shape)) if any(pair)
        ]
        if not margins:
            yield stages[0], stages[-1]
        for (axis, (before, after)), x, y in zip(margins, stages, stages[1:], strict=False):
            last = x.shape[axis] - 1
            yield x, y.narrow(axis, before, last + 1)
            if self.mode == "EDGE":
                borders = [(0, 0, before), (last, before + last + 1, after)]
            else:
                borders = [(step, before - step, 1) for step in range(1, before + 1)]
                borders += [(last - step, before + last + step, 1) for step in range(1, after + 1)]
            for source, target, length in borders:
                yield x.narrow(axis, source, 1), y.narrow(axis, target, length)
