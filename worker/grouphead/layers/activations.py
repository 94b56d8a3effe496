"""Layers that treat each element on its own."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from grouphead.ir.expressions import (
    Constant,
    Expr,
    Function,
    absolute,
    clamp,
    erf,
    exp,
    log,
    maximum,
    power,
    sigmoid,
    softplus,
    tanh,
    where,
)
from grouphead.ir.ops import Map
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import (
    DeclaredParameter,
    EngineOption,
    LayerType,
    Operands,
    Ops,
    ShapeError,
)
from grouphead.layers.fillers import Filler
from grouphead.layers.registry import register
from grouphead.spec.base import Lower
from grouphead.spec.net import Phase


class Pointwise(LayerType):
    """A function of one number."""

    def function(self, x: Expr) -> Expr:
        raise NotImplementedError

    def forward(self, io: Operands) -> Ops:
        yield Map(io.top[0], self.function(io.bottom[0]))


@register
class ReLU(Pointwise):
    """`x` where it is positive, and `negative_slope * x` elsewhere."""

    negative_slope: float = 0
    engine: EngineOption = "DEFAULT"

    def function(self, x: Expr) -> Expr:
        return where(x > 0, x, x * self.negative_slope) if self.negative_slope else maximum(x, 0)

    def backward(self, io: Operands) -> Ops:
        # Caffe's slope at 0 is that of the left side. Reading only the top frees the bottom.
        if dx := io.bottom_diff[0]:
            (x,), (y,), left = io.bottom, io.top, self.negative_slope
            yield Map(dx, io.top_diff[0] * (where(x > 0, 1, left) if left else y > 0))


@register
class PReLU(LayerType):
    """A ReLU that learns its negative slope: one for each channel, or one for all."""

    filler: Filler = Filler(value=0.25)
    channel_shared: bool = False

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        (shape,) = bottoms
        if len(shape) < 2:
            raise ShapeError(f"the bottom needs samples and channels, but is {describe(shape)}")
        return [DeclaredParameter(() if self.channel_shared else shape[1:2], self.filler)]

    def forward(self, io: Operands) -> Ops:
        (x,) = io.bottom
        yield Map(io.top[0], where(x > 0, x, x * io.param[0].per_channel(x)))


@register
class ELU(Pointwise):
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    alpha: float = 1

    def function(self, x: Expr) -> Expr:
        return where(x > 0, x, self.alpha * Function.EXPM1(x))


@register
class Sigmoid(Pointwise):
    """`1 / (1 + exp(-x))`."""

    engine: EngineOption = "DEFAULT"

    def function(self, x: Expr) -> Expr:
        return sigmoid(x)


@register
class TanH(Pointwise):
    """The hyperbolic tangent."""

    engine: EngineOption = "DEFAULT"

    def function(self, x: Expr) -> Expr:
        return tanh(x)


@register
class Swish(Pointwise):
    """`x * sigmoid(beta * x)`."""

    beta: float = 1

    def function(self, x: Expr) -> Expr:
        return x * sigmoid(x * self.beta)


_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
"""Twice the paper's factors, since `(1 + tanh(u)) / 2` is `sigmoid(2 * u)`."""


@register
class GELU(Pointwise):
    """`x` times the chance that a standard normal number is below `x`.

    `approximate: tanh` takes the form that GPT-2 was trained with.
    """

    approximate: Lower[Literal["none", "tanh"]] = "none"

    def function(self, x: Expr) -> Expr:
        return x * self._chance(x)

    def _chance(self, x: Expr) -> Expr:
        if self.approximate == "tanh":
            return sigmoid(x * (x * x * _GELU_CUBIC + _GELU_LINEAR))
        return erf(x * math.sqrt(0.5)) * 0.5 + 0.5


@register
class BNLL(Pointwise):
    """`log(1 + exp(x))`, also known as softplus."""

    def function(self, x: Expr) -> Expr:
        return softplus(x)


@register
class Clip(Pointwise):
    """`x`, kept between `min` and `max`."""

    min: float
    max: float

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min {self.min:g} is above max {self.max:g}; swap them")
        return self

    def function(self, x: Expr) -> Expr:
        return clamp(x, self.min, self.max)

    def backward(self, io: Operands) -> Ops:
        # As in Caffe, the whole gradient passes at either bound.
        if dx := io.bottom_diff[0]:
            (x,) = io.bottom
            yield Map(dx, io.top_diff[0] * ((x >= self.min) * (x <= self.max)))


@register
class Threshold(Pointwise):
    """1 where `x` is above `threshold`, and 0 elsewhere. It has no gradient."""

    threshold: float = 0

    def is_differentiable(self, bottom: int) -> bool:
        return False

    def function(self, x: Expr) -> Expr:
        return x > self.threshold


@register
class Dropout(LayerType):
    """Zeroes elements at random in training and scales up the rest; a copy in the test phase.

    Without the Fast R-CNN fork's `scale_train`, the test phase scales down instead. With SegNet's
    `sample_weights_test`, the test phase is like training.
    """

    dropout_ratio: Annotated[float, Field(ge=0, lt=1)] = 0.5
    scale_train: bool = True
    sample_weights_test: bool = False

    def is_random(self, phase: Phase) -> bool:
        return self._drops(phase) and self.dropout_ratio > 0

    def _drops(self, phase: Phase) -> bool:
        return phase == Phase.TRAIN or self.sample_weights_test

    def forward(self, io: Operands) -> Ops:
        if self._drops(io.phase):
            yield io.draw_uniform(self._noise(io))
        yield Map(io.top[0], self._masked(io.bottom[0], io))

    def backward(self, io: Operands) -> Ops:
        if dx := io.bottom_diff[0]:
            yield Map(dx, self._masked(io.top_diff[0], io))

    def _masked(self, values: Expr, io: Operands) -> Expr:
        if not self._drops(io.phase):
            return values if self.scale_train else values * (1 - self.dropout_ratio)
        kept = values * (self._noise(io) >= self.dropout_ratio)
        return kept * (1 / (1 - self.dropout_ratio)) if self.scale_train else kept

    def _noise(self, io: Operands) -> Tensor:
        return io.scratch("noise", io.top[0].shape)


@register
class DropPath(Dropout):
    """A Dropout of whole samples. At the end of a residual branch, this is stochastic depth."""

    dropout_ratio: Annotated[float, Field(ge=0, lt=1)] = 0.1

    def _noise(self, io: Operands) -> Tensor:
        shape = io.top[0].shape
        return io.scratch("noise", shape[:1] + (1,) * (len(shape) - 1))


_NATURAL = -1


def _check_base(base: float) -> float:
    if base <= 0 and base != _NATURAL:
        raise ValueError(f"{base:g} is no base; use a positive number, or -1 for e")
    return base


def _check_logarithm_base(base: float) -> float:
    if base == 1:
        raise ValueError("there is no logarithm to base 1; use another, or -1 for e")
    return _check_base(base)


def _log_of(base: float) -> float:
    return 1 if base == _NATURAL else math.log(base)


@register
class AbsVal(Pointwise):
    """The absolute value."""

    def function(self, x: Expr) -> Expr:
        return absolute(x)


class _OfLine(Pointwise):
    scale: float = 1
    shift: float = 0

    def _line(self, x: Expr) -> Expr:
        return x * self.scale + self.shift if self.shift else x * self.scale


@register
class Power(_OfLine):
    """`(scale * x + shift) ** power`."""

    power: float = 1

    def function(self, x: Expr) -> Expr:
        return power(self._line(x) if self.scale else Constant(self.shift), self.power)


@register
class Exp(_OfLine):
    """`base ** (scale * x + shift)`. A base of -1 means e."""

    base: Annotated[float, AfterValidator(_check_base)] = _NATURAL

    def function(self, x: Expr) -> Expr:
        return exp(self._line(x) * _log_of(self.base))


@register
class Log(_OfLine):
    """The logarithm of `scale * x + shift`. A base of -1 means e."""

    base: Annotated[float, AfterValidator(_check_logarithm_base)] = _NATURAL

    def function(self, x: Expr) -> Expr:
        return log(self._line(x)) * (1 / _log_of(self.base))
