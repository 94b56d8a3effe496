"""What all losses share, and the losses between two blobs of real numbers."""

import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from grouphead.ir.expressions import (
    Expr,
    absolute,
    as_expression,
    clamp,
    maximum,
    not_equal,
    sigmoid,
    softplus,
    sqrt,
    trunc,
    where,
)
from grouphead.ir.ops import Map, Reduce
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import SUM, Divisor, LayerType, Operands, Ops, ShapeError
from grouphead.layers.registry import register
from grouphead.spec.base import Spec, Upper

Mode = Literal["FULL", "VALID", "BATCH_SIZE", "NONE"]


class Ignoring(Spec):
    """Labels equal to `ignore_label` do not count."""

    ignore_label: int | None = None

    def _label(self, io: Operands) -> Expr:
        """The second bottom as whole numbers, shaped to broadcast with the scores."""
        raise NotImplementedError

    def _counts(self, io: Operands) -> Expr:
        """One for each label that counts, and zero for one that is ignored."""
        ignored = math.nan if self.ignore_label is None else self.ignore_label
        return not_equal(self._label(io), ignored)

    def _unless_ignored(self, io: Operands, term: Expr) -> Expr:
        return term if self.ignore_label is None else where(self._counts(io), term, 0)


class Normalized(Ignoring):
    """The options of Caffe's LossParameter. `normalize` is the older way to choose a mode."""

    normalization: Upper[Mode] | None = None
    normalize: bool | None = None

    def _mode(self) -> Mode:
        return self.normalization or ("BATCH_SIZE" if self.normalize is False else "VALID")

    def _divisor(self, samples: Divisor) -> Divisor:
        valid = Divisor(1, ignored=self.ignore_label)
        return {"FULL": Divisor(1), "VALID": valid, "BATCH_SIZE": samples}.get(self._mode(), SUM)

    def _counts_labels(self) -> bool:
        return self.ignore_label is not None and self._mode() == "VALID"

    def _shares(self, io: Operands) -> Expr:
        """What each label adds to the VALID divisor."""
        return self._counts(io)

    def _normalize(self, io: Operands, samples: int) -> Ops:
        """Divides the summed loss."""
        loss = io.top[0]
        if self._counts_labels():
            yield Reduce(io.scratch("valid", ()), self._shares(io))
        yield Map(loss, loss / self._normalizer(io, samples))

    def _normalizer(self, io: Operands, samples: int) -> Expr:
        if self._counts_labels():
            valid = io.scratch("valid", ())
            return where(valid, valid, 1)
        count = {"BATCH_SIZE": samples, "NONE": 1}.get(self._mode(), io.bottom[1].size)
        return as_expression(max(count, 1))


_DISTANCE_FLOOR = 1e-4
"""Caffe adds this to a pair's distance before it divides by it."""

_SAMPLES = Divisor(1, axes=1)
"""Counted in the second bottom, which as a rule is known long before the first."""


class _MeanOverSamples(LayerType):
    is_loss: ClassVar = True

    def divisor(self) -> Divisor:
        return _SAMPLES


@register
class EuclideanLoss(_MeanOverSamples):
    """Half of the squared distance between the bottoms, averaged over the samples."""

    bottom_count: ClassVar = range(2, 3)

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        _require_same_sizes(bottoms)
        return [()]

    def forward(self, io: Operands) -> Ops:
        first, second = io.bottom
        gap = io.scratch("gap", first.shape)
        yield Map(gap, first - second.reshape(*first.shape))
        yield Reduce(io.top[0], gap * gap * (0.5 / max(first.shape[0], 1)))

    def backward(self, io: Operands) -> Ops:
        gap = io.scratch("gap", io.bottom[0].shape)
        yield from _pull_together(io, gap, gap.shape)


@register
class SmoothL1Loss(_MeanOverSamples):
    """Quadratic within `1 / sigma**2` of the target and linear beyond, averaged over the samples.

    A third bottom weighs the differences, and a fourth the losses. From the Fast R-CNN fork.
    """

    bottom_count: ClassVar = range(2, 5)
    sigma: Annotated[float, Field(ge=1e-15, le=1e15)] = 1

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        _require_same_sizes(bottoms)
        return [()]

    def is_differentiable(self, bottom: int) -> bool:
        return bottom < 2

    def forward(self, io: Operands) -> Ops:
        first, second, *weights = _like_first(io.bottom)
        gap, bend = io.scratch("gap", first.shape), self.sigma**-2
        yield Map(gap, math.prod(weights[:1], start=first - second))
        losses = where(absolute(gap) < bend, gap * gap * (0.5 / bend), absolute(gap) - 0.5 * bend)
        yield Reduce(io.top[0], math.prod(weights[1:], start=losses) / max(first.shape[0], 1))

    def backward(self, io: Operands) -> Ops:
        first, _, *weights = _like_first(io.bottom)
        slopes = clamp(io.scratch("gap", first.shape) * self.sigma**2, -1, 1)
        yield from _pull_together(io, math.prod(weights, start=slopes), first.shape)


@register
class ContrastiveLoss(_MeanOverSamples):
    """Draws pairs together where the third bottom is 1, and `margin` apart where it is 0.

    With `legacy_version`, the margin applies to the squared distance.
    """

    bottom_count: ClassVar = range(3, 4)
    margin: float = 1
    legacy_version: bool = False

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        _require_same_sizes(bottoms[:2])
        if math.prod(bottoms[2]) != bottoms[0][0]:
            raise ShapeError(
                f"the third bottom needs one number for each of the {bottoms[0][0]} pair(s), "
                f"but is {describe(bottoms[2])}"
            )
        return [()]

    def is_differentiable(self, bottom: int) -> bool:
        return bottom < 2

    def forward(self, io: Operands) -> Ops:
        gap, square, is_similar = self._pairs(io)
        yield Map(gap, io.bottom[0].reshape(*gap.shape) - io.bottom[1].reshape(*gap.shape))
        yield Reduce(square, gap * gap)
        shortfall = self._shortfall(square)
        apart = shortfall if self.legacy_version else shortfall * shortfall
        yield Reduce(io.top[0], where(is_similar, square, apart) * (0.5 / max(gap.shape[0], 1)))

    def backward(self, io: Operands) -> Ops:
        gap, square, is_similar = self._pairs(io)
        shortfall = self._shortfall(square)
        push = (
            shortfall > 0 if self.legacy_version else shortfall / (sqrt(square) + _DISTANCE_FLOOR)
        )
        yield from _pull_together(io, gap * where(is_similar, 1, 0 - push), gap.shape)

    def _shortfall(self, square: Tensor) -> Expr:
        return maximum(self.margin - (square if self.legacy_version else sqrt(square)), 0)

    @staticmethod
    def _pairs(io: Operands) -> tuple[Tensor, Tensor, Expr]:
        count, *rest = io.bottom[0].shape
        gap, square = io.scratch("gap", (count, math.prod(rest))), io.scratch("square", (count, 1))
        return gap, square, trunc(io.bottom[2].reshape(count, 1))


@register
class SigmoidCrossEntropyLoss(Normalized, LayerType):
    """The cross-entropy of each score's sigmoid against a target from 0 to 1.

    The default `normalization` is BATCH_SIZE.
    """

    bottom_count: ClassVar = range(2, 3)
    is_loss: ClassVar = True

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        _require_same_sizes(bottoms)
        return [()]

    def is_differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def divisor(self) -> Divisor:
        return self._divisor(_SAMPLES)

    def forward(self, io: Operands) -> Ops:
        x, target = _like_first(io.bottom)
        # Taking x * target from softplus(x) would lose a small loss to rounding.
        losses = x * ((x > 0) - target) + softplus(-absolute(x))
        yield Reduce(io.top[0], self._unless_ignored(io, losses))
        yield from self._normalize(io, x.shape[0])

    def backward(self, io: Operands) -> Ops:
        if dx := io.bottom_diff[0]:
            x, target = _like_first(io.bottom)
            weight = io.top_diff[0] / self._normalizer(io, x.shape[0])
            yield Map(dx, self._unless_ignored(io, sigmoid(x) - target) * weight)

    def _mode(self) -> Mode:
        return self.normalization or ("VALID" if self.normalize else "BATCH_SIZE")

    def _label(self, io: Operands) -> Expr:
        return trunc(_like_first(io.bottom)[1])


def _require_same_sizes(bottoms: Sequence[Shape]) -> None:
    first, *others = bottoms
    for other in others:
        if not first or first[:1] != other[:1] or math.prod(first) != math.prod(other):
            raise ShapeError(
                "the bottoms must have as many samples, of as many numbers, but one is "
                f"{describe(first)} and another {describe(other)}"
            )


def _like_first(bottoms: Sequence[Tensor]) -> list[Tensor]:
    return [bottom.reshape(*bottoms[0].shape) for bottom in bottoms]


def _pull_together(io: Operands, slopes: Expr, shape: Shape) -> Ops:
    """The diffs of the first two bottoms, given a sample's derivative by their difference."""
    for sign, dx in zip((1, -1), io.bottom_diff, strict=False):
        if dx:
            yield Map(dx.reshape(*shape), slopes * (io.top_diff[0] * (sign / max(shape[0], 1))))
