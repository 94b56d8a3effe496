"""Matrix products: with learned weights, which is the fully connected layer, or of two bottoms."""

import math
from collections.abc import Sequence
from typing import ClassVar

from grouphead.ir.ops import Map, MatMul, Reduce
from grouphead.ir.products import product
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.tensors import Tensor
from grouphead.ir.views import transposed, with_rank
from grouphead.layers.arithmetic import broadcast, mismatch
from grouphead.layers.base import (
    DeclaredParameter,
    LayerType,
    Operands,
    Ops,
    ShapeError,
    canonical_axis,
)
from grouphead.layers.fillers import ZEROS, Filler
from grouphead.layers.registry import register
from grouphead.spec.base import PositiveCount


@register
class InnerProduct(LayerType):
    """A learned matrix times the vector of the axes from `axis` on.

    `transpose` stores the weights as inputs x outputs.
    """

    num_output: PositiveCount
    axis: int = 1
    transpose: bool = False
    bias_term: bool = True
    weight_filler: Filler | None = None
    bias_filler: Filler = ZEROS

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        (shape,) = bottoms
        return [(*shape[: canonical_axis(self.axis, shape)], self.num_output)]

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        weights = (self.num_output, self._fold(bottoms[0])[1])
        bias = [DeclaredParameter((self.num_output,), self.bias_filler)] * self.bias_term
        return [
            DeclaredParameter(weights[::-1] if self.transpose else weights, self.weight_filler),
            *bias,
        ]

    def forward(self, io: Operands) -> Ops:
        x = io.bottom[0].reshape(*self._fold(io.bottom[0].shape))
        y = io.top[0].reshape(x.shape[0], self.num_output)
        yield MatMul(y, x, self._by_output(io.param[0]).transpose())
        if self.bias_term:
            # After the product, the bias can join the loop that reads the top.
            yield Map(io.top[0], io.top[0] + io.param[1])

    def backward(self, io: Operands) -> Ops:
        x = io.bottom[0].reshape(*self._fold(io.bottom[0].shape))
        dy = io.top_diff[0].reshape(x.shape[0], self.num_output)
        if dweights := io.param_diff[0]:
            left, right = (x, dy) if self.transpose else (dy, x)
            yield MatMul(dweights, left.transpose(), right, accumulate=True)
        if self.bias_term and (dbias := io.param_diff[1]):
            # In the top's own shape, the sum can join the loop that writes its terms.
            yield Reduce(with_rank(dbias, len(io.top[0].shape)), io.top_diff[0], accumulate=True)
        if dx := io.bottom_diff[0]:
            yield MatMul(dx.reshape(*x.shape), dy, self._by_output(io.param[0]))

    def _fold(self, shape: Shape) -> tuple[int, int]:
        axis = canonical_axis(self.axis, shape)
        return math.prod(shape[:axis]), math.prod(shape[axis:])

    def _by_output(self, weights: Tensor) -> Tensor:
        return weights.transpose() if self.transpose else weights


@register
class MatrixProduct(LayerType):
    """Multiplies the matrices in the last two axes of two bottoms. The other axes broadcast."""

    bottom_count: ClassVar = range(2, 3)
    transpose_a: bool = False
    transpose_b: bool = False

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        a, b = bottoms
        if min(len(a), len(b)) < 2:
            raise ShapeError(f"the bottoms need 2 axes, but are {describe(a)} and {describe(b)}")
        rows, inner = a[-2:][:: -1 if self.transpose_a else 1]
        other_inner, columns = b[-2:][:: -1 if self.transpose_b else 1]
        if inner != other_inner:
            raise mismatch(bottoms)
        return [(*broadcast([a[:-2], b[:-2]], bottoms), rows, columns)]

    def forward(self, io: Operands) -> Ops:
        yield from product(io.top[0], *self._factors(io.bottom))

    def backward(self, io: Operands) -> Ops:
        (a, b), (da, db), dy = self._factors(io.bottom), io.bottom_diff, io.top_diff[0]
        if da:
            yield from product(_turned(da, self.transpose_a), dy, transposed(b))
        if db:
            yield from product(_turned(db, self.transpose_b), transposed(a), dy)

    def _factors(self, bottoms: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return _turned(bottoms[0], self.transpose_a), _turned(bottoms[1], self.transpose_b)


def _turned(stack: Tensor, transpose: bool) -> Tensor:
    return transposed(stack) if transpose else stack
