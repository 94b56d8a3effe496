"""Layers that give values as they stand: a learned blob, or rows picked by their numbers.

A number that names no row gives a row of NaN.
"""

import math
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator

from grouphead.ir import expressions
from grouphead.ir.ops import Gather, Load, Map
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import BlobShape, DeclaredParameter, LayerType, Operands, Ops, ShapeError
from grouphead.layers.fillers import ZEROS, Filler
from grouphead.layers.registry import register
from grouphead.spec.base import PositiveCount, Repeated
from grouphead.spec.net import Phase


@register
class Embed(LayerType):
    """A learned vector for each id from 0 to below `input_dim`; any other id gives NaN.

    An id's fraction is dropped, as in Caffe.
    """

    num_output: PositiveCount
    input_dim: PositiveCount
    bias_term: bool = True
    weight_filler: Filler | None = None
    bias_filler: Filler = ZEROS

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        return [(*bottoms[0], self.num_output)]

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        bias = [DeclaredParameter((self.num_output,), self.bias_filler)] * self.bias_term
        return [DeclaredParameter((self.input_dim, self.num_output), self.weight_filler), *bias]

    def is_differentiable(self, bottom: int) -> bool:
        return False

    def forward(self, io: Operands) -> Ops:
        (words,), (y,) = io.bottom, io.top
        yield Gather(_rows(io.param[0]), words.reshape(words.size), self._vectors(y))
        if self.bias_term:
            yield Map(y, y + io.param[1])

    def _vectors(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(1, tensor.size // self.num_output, self.num_output)


@register
class BatchReindex(LayerType):
    """The first bottom's samples at the indices in the second; a bad index gives NaN."""

    bottom_count: ClassVar = range(2, 3)

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        samples, indices = bottoms
        if not samples or len(indices) != 1:
            raise ShapeError(
                "the bottoms must be samples and then a list of indices, but are "
                f"{describe(samples)} and {describe(indices)}"
            )
        return [(*indices, *samples[1:])]

    def is_differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def mixes_samples(self, phase: Phase) -> bool:
        return True

    def forward(self, io: Operands) -> Ops:
        yield Gather(_rows(io.bottom[0]), io.bottom[1], _rows(io.top[0]))


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(1, tensor.shape[0], math.prod(tensor.shape[1:]))


@register
class Parameter(LayerType):
    """A learned blob of the given shape. It starts as the net's default for weights."""

    bottom_count: ClassVar = range(1)
    shape: BlobShape[PositiveCount] = ()

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        return [self.shape]

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        return [DeclaredParameter(self.shape, None)]

    def forward(self, io: Operands) -> Ops:
        yield Map(io.top[0], io.param[0])


@register
class Constant(LayerType):
    """A blob of fixed `values`: one for all its elements, or one for each, in row-major order.

    With `learn` it is a parameter instead, which starts from `filler`, or else as zeros. If it
    names a `bottom`, the top has a new first axis with a copy for each of that blob's samples, as a
    class token needs. Without `shape`, the values make a vector, or a scalar if there is only one.
    """

    bottom_count: ClassVar = range(2)
    shape: BlobShape[PositiveCount] | None = None
    values: Repeated[float] = ()
    learn: bool = False
    filler: Filler | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.learn and self.values:
            raise ValueError("a learned blob starts from a filler; give that in place of values")
        if self.filler and not self.learn:
            raise ValueError("only a learned blob has a filler; add learn: true, or give values")
        if not (self.learn or self.values):
            raise ValueError("give its values, or learn: true")
        if len(self.values) not in (0, 1, size := math.prod(self.own_shape)):
            raise ValueError(
                f"a shape of {describe(self.own_shape)} needs {size:,} value(s), or one for all, "
                f"but there are {len(self.values):,}"
            )
        return self

    @property
    def own_shape(self) -> Shape:
        if self.shape is not None:
            return self.shape
        return (len(self.values),) if len(self.values) > 1 else ()

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        if bottoms and not bottoms[0]:
            raise ShapeError("the bottom is a scalar; give one with a row for each sample")
        return [(bottoms[0][0], *self.own_shape) if bottoms else self.own_shape]

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        return [DeclaredParameter(self.own_shape, self.filler or ZEROS)] * self.learn

    def has_parameters(self, bottom_count: int) -> bool:
        return self.learn

    def is_differentiable(self, bottom: int) -> bool:
        return False

    def forward(self, io: Operands) -> Ops:
        if len(self.values) == 1:
            yield Map(io.top[0], expressions.Constant(self.values[0]))
            return
        blob = io.param[0] if self.learn else io.scratch("values", self.own_shape)
        if not self.learn:
            yield Load(blob, np.array(self.values, np.float32).tobytes())
        yield Map(io.top[0], blob)
