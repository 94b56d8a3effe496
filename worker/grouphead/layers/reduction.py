"""Layers that reduce axes to a few numbers."""

import math
from collections.abc import Sequence
from typing import Literal

from grouphead.ir.expressions import Expr, absolute, equal, sign, sqrt, where
from grouphead.ir.ops import Map, PoolForward, PoolGeometry, Reduce, TopK
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Tensor
from grouphead.ir.views import permuted
from grouphead.layers.base import (
    SUM,
    Divisor,
    LayerType,
    Operands,
    Ops,
    ShapeError,
    around_axis,
    canonical_axis,
    with_length,
)
from grouphead.layers.registry import register
from grouphead.spec.base import PositiveCount, Repeated, Upper
from grouphead.spec.net import Phase


class _Reducing(LayerType):
    """Sums a term for each element over the axes that a subclass chooses, and finishes the sums."""

    operation: str

    def reduced(self, shape: Shape) -> list[int]:
        raise NotImplementedError

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        (shape,), reduced = bottoms, self.reduced(bottoms[0])
        return [tuple(length for axis, length in enumerate(shape) if axis not in reduced)]

    def forward(self, io: Operands) -> Ops:
        (x,), y = io.bottom, self._spread(io.top[0], io)
        terms = {"ASUM": absolute(x), "L1": absolute(x), "SUMSQ": x * x, "L2": x * x}
        yield Reduce(y, terms.get(self.operation, x))
        if (result := self._finished(y, x.shape)) is not y:
            yield Map(y, result)

    def backward(self, io: Operands) -> Ops:
        if dx := io.bottom_diff[0]:
            (x,), y, dy = io.bottom, self._spread(io.top[0], io), self._spread(io.top_diff[0], io)
            slopes = {
                **dict.fromkeys(("ASUM", "L1"), sign(x)),
                **dict.fromkeys(("MAX", "MIN"), equal(x, y)),
                "SUMSQ": x * 2,
                "L2": x / where(y > 0, y, 1),
            }
            yield Map(dx, dy * self._factor(x.shape) * slopes.get(self.operation, 1))

    def _finished(self, sums: Tensor, shape: Shape) -> Expr:
        raise NotImplementedError

    def _factor(self, shape: Shape) -> float:
        return 1 / max(self._count(shape), 1) if self.operation == "MEAN" else 1

    def _spread(self, top: Tensor, io: Operands) -> Tensor:
        return top.reshape(*self._kept(io.bottom[0].shape))

    def _kept(self, shape: Shape) -> Shape:
        reduced = self.reduced(shape)
        return tuple(1 if axis in reduced else length for axis, length in enumerate(shape))

    def _count(self, shape: Shape) -> int:
        return math.prod(shape[axis] for axis in self.reduced(shape))


@register
class Reduction(_Reducing):
    """`coeff` times a sum or mean over all the axes from `axis` on.

    ASUM sums absolute values, and SUMSQ squares.
    """

    operation: Upper[Literal["SUM", "ASUM", "SUMSQ", "MEAN"]] = "SUM"
    axis: int = 0
    coeff: float = 1

    def reduced(self, shape: Shape) -> list[int]:
        return list(range(canonical_axis(self.axis, shape), len(shape)))

    def divisor(self) -> Divisor | None:
        if self.axis:
            return None
        return Divisor(0) if self.operation == "MEAN" else SUM

    def _finished(self, sums: Tensor, shape: Shape) -> Expr:
        return sums * self._factor(shape)

    def _factor(self, shape: Shape) -> float:
        return self.coeff * super()._factor(shape)


@register
class ReduceAxes(_Reducing):
    """Reduces `axes`, or else all axes. ARGMAX and ARGMIN give the index of the first extreme."""

    operation: Upper[Literal["SUM", "MEAN", "L1", "L2", "MAX", "MIN", "ARGMAX", "ARGMIN"]] = "SUM"
    axes: Repeated[int] = ()
    keep_dims: bool = True

    def reduced(self, shape: Shape) -> list[int]:
        return sorted({canonical_axis(a, shape, "axes") for a in self.axes} or range(len(shape)))

    def divisor(self) -> Divisor | None:
        if self.axes and 0 not in self.axes:
            return None
        return {"MEAN": Divisor(0), "SUM": SUM, "L1": SUM}.get(self.operation)

    def mixes_samples(self, phase: Phase) -> bool:
        return (not self.axes or 0 in self.axes) and self.divisor() is None

    def is_differentiable(self, bottom: int) -> bool:
        return not self.operation.startswith("ARG")

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        return [self._kept(bottoms[0])] if self.keep_dims else super().top_shapes(bottoms, 1)

    def forward(self, io: Operands) -> Ops:
        if self.operation.endswith(("MAX", "MIN")):
            return self._extreme(io.bottom[0], self._spread(io.top[0], io), io)
        return super().forward(io)

    def _finished(self, sums: Tensor, shape: Shape) -> Expr:
        return {"MEAN": sums / self._count(shape), "L2": sqrt(sums)}.get(self.operation, sums)

    def _extreme(self, x: Tensor, y: Tensor, io: Operands) -> Ops:
        """A pooling over rows that each hold one output's candidates."""
        reduced, count = self.reduced(x.shape), self._count(x.shape)
        order = [axis for axis in range(len(x.shape)) if axis not in reduced] + reduced
        ordered, factor = permuted(x, tuple(order)), -1 if self.operation.endswith("MIN") else 1
        rows = io.scratch("rows", ordered.shape)
        yield Map(rows, ordered * factor)
        best, index = (io.scratch(name, (1, y.size, 1, 1)) for name in ("best", "index"))
        geometry = PoolGeometry("max", kernel=(1, count), stride=(1, 1), pad=(0, 0))
        wants_index = self.operation.startswith("ARG")
        yield PoolForward(geometry, rows.reshape(1, y.size, 1, count), best, index, wants_index)
        yield Map(y.reshape(*best.shape), index if wants_index else best * factor)


@register
class ArgMax(LayerType):
    """Where the `top_k` largest values are; of equal ones, the last comes first.

    With `axis`, they lie along that axis, and `out_max_val` gives the values instead. Without, each
    sample is searched whole, and `out_max_val` adds the values as a second channel.
    """

    top_k: PositiveCount = 1
    axis: int | None = None
    out_max_val: bool = False

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        (shape,) = bottoms
        if self.top_k > (choices := self._folded(shape)[1]):
            raise ShapeError(f"top_k {self.top_k} is more than the {choices} values", "top_k")
        if self.axis is None:
            return [(shape[0], 1 + self.out_max_val, self.top_k, *[1] * (len(shape) - 3))]
        return [with_length(shape, canonical_axis(self.axis, shape), self.top_k)]

    def is_differentiable(self, bottom: int) -> bool:
        return False

    def forward(self, io: Operands) -> Ops:
        x, (y,) = io.bottom[0].reshape(*self._folded(io.bottom[0].shape)), io.top
        found = with_length(x.shape, 1, self.top_k)
        places, values = io.scratch("places", found), io.scratch("values", found)
        if not self.out_max_val:
            yield TopK(x, values, y.reshape(*found))
        elif self.axis is not None:
            yield TopK(x, y.reshape(*found), places)
        else:
            yield TopK(x, values, places)
            both = y.reshape(*with_length(found, 1, 2 * self.top_k))
            yield Map(both.narrow(1, 0, self.top_k), places)
            yield Map(both.narrow(1, self.top_k, self.top_k), values)

    def _folded(self, shape: Shape) -> tuple[int, int, int]:
        if self.axis is not None:
            return around_axis(shape, self.axis)
        if not shape:
            raise ShapeError("the bottom is a scalar; give one with a row for each sample")
        return shape[0], math.prod(shape[1:]), 1
