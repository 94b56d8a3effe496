"""Layers that normalise each sample by its own statistics, in training and in tests alike.

They are written as plain maps and sums. The compiler makes one pass over the rows of those.
"""

import math
from collections.abc import Generator, Sequence
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from grouphead.ir.expressions import Expr, Function, maximum, sqrt
from grouphead.ir.ops import Map, Op, Reduce
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import (
    DeclaredParameter,
    LayerType,
    Operands,
    Ops,
    ShapeError,
    canonical_axis,
)
from grouphead.layers.fillers import ONES, ZEROS
from grouphead.layers.registry import register
from grouphead.spec.base import PositiveCount
from grouphead.spec.net import Phase

_Epsilon = Annotated[float, Field(ge=0)]


class _Normalizing(LayerType):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, with as many parameters as it has."""

    subtracts_mean: ClassVar = True
    eps: _Epsilon = 1e-5

    def axes(self, shape: Shape) -> range:
        """Those that the statistics are summed over."""
        raise NotImplementedError

    def parameter_axes(self, shape: Shape) -> range:
        return self.axes(shape)

    def parameter_view(self, shape: Shape) -> Shape:
        """The shape in which a parameter broadcasts over the bottom."""
        axes = self.parameter_axes(shape)
        return tuple(length if axis in axes else 1 for axis, length in enumerate(shape))

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        self.axes(bottoms[0])
        return bottoms

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        shape = tuple(bottoms[0][axis] for axis in self.parameter_axes(bottoms[0]))
        return [DeclaredParameter(shape, each) for each in (ONES, ZEROS)[: self._parameter_count()]]

    def has_parameters(self, bottom_count: int) -> bool:
        return self._parameter_count() > 0

    def forward(self, io: Operands) -> Ops:
        (x,) = io.bottom
        if self.subtracts_mean:
            # A large mean is rounded by much. What is left of it is measured and taken off too.
            shifted = x - (yield from self._take_mean("mean", x, io))
            rest = yield from self._take_mean("rest", shifted, io)
            square = yield from self._take_mean("square", shifted * shifted, io)
            variance: Expr = maximum(square - rest * rest, 0)
        else:
            variance = yield from self._take_mean("square", x * x, io)
        yield Map(self._statistic("factor", io), 1 / sqrt(variance + self.eps))
        y = self._standardized(io)
        for function, parameter in zip((Function.MULTIPLY, Function.ADD), io.param, strict=False):
            y = function(y, self._spread(parameter, io))
        yield Map(io.top[0], y)

    def backward(self, io: Operands) -> Ops:
        (dy,), y = io.top_diff, self._standardized(io)
        if dx := io.bottom_diff[0]:
            slope: Expr = dy * self._spread(io.param[0], io) if io.param else dy
            overlap = yield from self._take_mean("overlap", slope * y, io)
            if self.subtracts_mean:
                slope = slope - (yield from self._take_mean("mean diff", slope, io))
        for diff, terms in zip(io.param_diff, (dy * y, dy), strict=False):
            if diff:
                yield Reduce(self._spread(diff, io), terms, accumulate=True)
        if dx:
            yield Map(dx, (slope - y * overlap) * self._statistic("factor", io))

    def _parameter_count(self) -> int:
        return 0

    def _standardized(self, io: Operands) -> Expr:
        x: Expr = io.bottom[0]
        if self.subtracts_mean:
            x = x - self._mean("mean", io) - self._mean("rest", io)
        return x * self._statistic("factor", io)

    def _take_mean(self, name: str, terms: Expr, io: Operands) -> Generator[Op, None, Expr]:
        yield Reduce(self._statistic(name, io), terms)
        return self._mean(name, io)

    def _mean(self, name: str, io: Operands) -> Expr:
        return self._statistic(name, io) * (1 / max(self._count(io.bottom[0].shape), 1))

    def _count(self, shape: Shape) -> int:
        return math.prod(shape[axis] for axis in self.axes(shape))

    def _statistic(self, name: str, io: Operands) -> Tensor:
        shape = io.bottom[0].shape
        axes = self.axes(shape)
        return io.scratch(name, tuple(1 if axis in axes else n for axis, n in enumerate(shape)))

    def _spread(self, parameter: Tensor, io: Operands) -> Tensor:
        return parameter.reshape(*self.parameter_view(io.bottom[0].shape))


class _FromAxis(_Normalizing):
    axis: int = -1

    def axes(self, shape: Shape) -> range:
        return range(canonical_axis(self.axis, shape), len(shape))

    def mixes_samples(self, phase: Phase) -> bool:
        return self.axis == 0


@register
class Standardize(_FromAxis):
    """`(x - mean) / sqrt(variance + eps)` over the axes from `axis` on.

    With a Scale layer after it, this is instance normalisation for axis 2, and layer normalisation
    for axis 1.
    """

    axis: int = 2


class _Learned(_FromAxis):
    num_axes: Annotated[int, Field(ge=-1)] = -1
    affine: bool = True

    def axes(self, shape: Shape) -> range:
        rest = super().axes(shape)
        if self.num_axes == 0 or self.num_axes > len(rest):
            raise ShapeError(
                f"num_axes is {self.num_axes}, but a bottom of {describe(shape)} has {len(rest)} "
                f"from axis {self.axis} on; give 1 to {len(rest)}, or -1 for all of them",
                "num_axes",
            )
        return rest if self.num_axes < 0 else rest[: self.num_axes]


@register
class LayerNorm(_Learned):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over `num_axes` axes from `axis` on.

    The default is the last axis. `axis: 1` with `num_axes: 1` normalises the channels of each
    pixel, as ConvNeXt does. The weight and the bias have the shape of those axes, and start as
    ones and zeros. Without `affine` there are no parameters.
    """

    bias_term: bool = True

    def _parameter_count(self) -> int:
        return self.affine * (1 + self.bias_term)


@register
class RMSNorm(_Learned):
    """`x / sqrt(mean of the squares + eps) * weight`, with axes and a weight as for LayerNorm."""

    subtracts_mean: ClassVar = False
    eps: _Epsilon = float(np.finfo(np.float32).eps)

    def _parameter_count(self) -> int:
        return int(self.affine)


@register
class GroupNorm(_Normalizing):
    """Zero mean and unit variance in each of a sample's `groups` groups of neighbouring channels.

    With `affine` it then learns a weight and a bias for each channel, from ones and zeros.
    """

    groups: PositiveCount
    affine: bool = True

    def axes(self, shape: Shape) -> range:
        if len(shape) < 2:
            raise ShapeError(f"the bottom needs samples and channels, but is {describe(shape)}")
        if shape[1] % self.groups:
            raise ShapeError(
                f"{shape[1]} channels do not make {self.groups} equal groups", "groups"
            )
        return range(2, len(shape))

    def parameter_axes(self, shape: Shape) -> range:
        return range(1, 2)

    def _parameter_count(self) -> int:
        return 2 * self.affine

    def _take_mean(self, name: str, terms: Expr, io: Operands) -> Generator[Op, None, Expr]:
        """Goes through each channel's sum, so that the image may keep any layout."""
        samples, channels = io.bottom[0].shape[:2]
        grouped = samples, self.groups, channels // self.groups
        by_channel = self._statistic(f"{name} by channel", io)
        by_group = io.scratch(f"{name} by group", (samples, self.groups, 1))
        yield Reduce(by_channel, terms)
        yield Reduce(by_group, by_channel.reshape(*grouped))
        yield Map(self._statistic(name, io).reshape(*grouped), by_group)
        return self._mean(name, io)

    def _count(self, shape: Shape) -> int:
        return math.prod(shape[1:]) // self.groups
