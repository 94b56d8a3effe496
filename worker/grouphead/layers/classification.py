"""Layers that compare class scores with labels."""

import functools
import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from grouphead.errors import InputError
from grouphead.formats.mean_files import read_mean
from grouphead.ir import ops
from grouphead.ir.expressions import (
    Expr,
    Function,
    Position,
    equal,
    exp,
    log,
    maximum,
    minimum,
    where,
)
from grouphead.ir.ops import Gather, Load
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.tensors import Tensor
from grouphead.ir.views import permuted
from grouphead.layers.base import (
    Divisor,
    EngineOption,
    LayerType,
    Operands,
    Ops,
    ShapeError,
    around_axis,
)
from grouphead.layers.losses import Ignoring, Normalized
from grouphead.layers.registry import register
from grouphead.spec.base import PositiveCount, Repeated, Upper

_SMALLEST_PROBABILITY = float(np.finfo(np.float32).tiny)
_LOG_THRESHOLD = 1e-20
"""The smallest probability in Caffe's older losses."""

_MOST_CLASSES_STORED = 1024
"""With more, as for a vocabulary, storing the probabilities costs more than a second `exp`."""


class Labelled(Ignoring, LayerType):
    """The bottoms are class scores, and one label per set of scores.

    A label that is neither a class nor `ignore_label` makes the result NaN, which stops a solver.
    """

    bottom_count: ClassVar = range(2, 3)

    def classes(self, bottoms: Sequence[Shape]) -> int:
        outer, classes, inner = self._folded(bottoms[0])
        if math.prod(bottoms[1]) != outer * inner:
            raise ShapeError(
                f"scores of {describe(bottoms[0])} need {outer * inner} label(s), but the second "
                f"bottom is {describe(bottoms[1])}; give the scores first and then class numbers"
            )
        return classes

    def divisor(self) -> Divisor:
        return Divisor(1, ignored=self.ignore_label)

    def is_differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def _folded(self, scores: Shape) -> tuple[int, int, int]:
        """The scores' shape as (outer, classes, inner)."""
        raise NotImplementedError

    def _scores(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(*self._folded(tensor.shape))

    def _label(self, io: Operands) -> Expr:
        outer, _, inner = self._folded(io.bottom[0].shape)
        return Function.TRUNC(io.bottom[1].reshape(outer, 1, inner))

    def _is_labelled_class(self, io: Operands) -> Expr:
        return equal(Position((1, self._scores(io.bottom[0]).shape[1], 1)), self._label(io))

    def _per_set(self, name: str, io: Operands) -> Tensor:
        """Memory for a number for each set of scores."""
        outer, _, inner = self._folded(io.bottom[0].shape)
        return io.scratch(name, (outer, 1, inner))

    def _pick(self, io: Operands, scores: Tensor) -> tuple[ops.Op, Tensor]:
        picked = self._per_set("picked", io)
        return ops.Reduce(picked, where(self._is_labelled_class(io), scores, 0)), picked

    def _per_label(self, io: Operands, term: Expr) -> Expr:
        label, classes = self._label(io), self._scores(io.bottom[0]).shape[1]
        return self._unless_ignored(io, where((label >= 0) * (label < classes), term, math.nan))


class _AlongAxis(Labelled):
    top_count: ClassVar = range(1, 3)
    axis: int = 1

    def _folded(self, scores: Shape) -> tuple[int, int, int]:
        return around_axis(scores, self.axis)


class _OfSoftmax(Normalized, _AlongAxis):
    """A loss on the scores' softmax. A second top gives the probabilities."""

    is_loss: ClassVar = True

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        self.classes(bottoms)
        return [(), bottoms[0]]

    def divisor(self) -> Divisor:
        return self._divisor(Divisor(0, axes=self.axis))

    def forward(self, io: Operands) -> Ops:
        yield from self._sum_losses(io)
        yield from self._normalize(io, self._scores(io.bottom[0]).shape[0])

    def backward(self, io: Operands) -> Ops:
        if dx := io.bottom_diff[0]:
            weight = io.top_diff[0] / self._normalizer(io, self._scores(dx).shape[0])
            yield ops.Map(self._scores(dx), self._unless_ignored(io, self._error(io)) * weight)

    def _sum_losses(self, io: Operands) -> Ops:
        raise NotImplementedError

    def _error(self, io: Operands) -> Expr:
        """The derivative of each label's loss by its scores."""
        raise NotImplementedError

    def _probabilities(self, io: Operands) -> Tensor:
        if len(io.top) > 1:
            return self._scores(io.top[1])
        return self._scores(io.scratch("probabilities", io.bottom[0].shape))


@register
class SoftmaxWithLoss(_OfSoftmax):
    """The cross-entropy of the scores' softmax. A second top gives the probabilities.

    `label_smoothing` is the share of the target that is spread evenly over all classes. The default
    `normalization` is VALID. `class_weight` lists a weight for each class. As in PyTorch, VALID
    then divides by the sum of the labels' weights; the other modes divide as they do without it.
    """

    label_smoothing: Annotated[float, Field(ge=0, le=1)] = 0
    class_weight: Repeated[Annotated[float, Field(ge=0, allow_inf_nan=False)]] = ()
    engine: EngineOption = "DEFAULT"

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        if len(self.class_weight) not in (0, classes := self.classes(bottoms)):
            raise ShapeError(
                f"the scores have {classes:,} classes, but class_weight lists "
                f"{len(self.class_weight):,}; give one weight for each class",
                "class_weight",
            )
        return super().top_shapes(bottoms, top_count)

    def divisor(self) -> Divisor:
        divisor = super().divisor()
        return replace(divisor, weights=self.class_weight) if self._weights_divide() else divisor

    def _weights_divide(self) -> bool:
        """Whether the sum is divided by the labels' weights, and not by their number."""
        return bool(self.class_weight) and self._mode() == "VALID"

    def _counts_labels(self) -> bool:
        return super()._counts_labels() or self._weights_divide()

    def _shares(self, io: Operands) -> Expr:
        if not self._weights_divide():
            return super()._shares(io)
        return self._unless_ignored(io, self._weights(io)[1])

    def _sum_losses(self, io: Operands) -> Ops:
        if self.class_weight:
            table, weights = self._weights(io)
            yield Load(table, np.array(self.class_weight, np.float32).tobytes())
            labels = io.bottom[1].reshape(weights.size)
            yield Gather(table, labels, weights.reshape(1, weights.size, 1))
        at_label, at_each = yield from self._surprises(io)
        of_label, of_each = self._targets(io)
        loss = at_label * of_label
        if self.label_smoothing:
            total = self._per_set("total surprise", io)
            yield ops.Reduce(total, at_each * of_each)
            loss = loss + total
        yield ops.Reduce(io.top[0], self._per_label(io, loss))

    def _surprises(self, io: Operands) -> Generator[ops.Op, None, tuple[Expr, Expr]]:
        """`-log` of the probability of each label, and of each class."""
        scores = self._scores(io.bottom[0])
        if self._stores_probabilities(io):
            probabilities = self._probabilities(io)
            pick, picked = self._pick(io, probabilities)
            yield from (ops.SoftmaxForward(scores, probabilities), pick)
            least = _SMALLEST_PROBABILITY
            return _surprise(picked, least), _surprise(probabilities, least)
        largest, total = self._per_set("largest", io), self._per_set("total", io)
        pick, picked = self._pick(io, scores)
        yield from (ops.Reduce(largest, scores, maximum=True), pick)
        yield ops.Reduce(total, exp(scores - largest))
        most = -math.log(_SMALLEST_PROBABILITY)
        at_label, at_each = (minimum(largest - x + log(total), most) for x in (picked, scores))
        return at_label, at_each

    def _error(self, io: Operands) -> Expr:
        probabilities: Expr
        if self._stores_probabilities(io):
            probabilities = self._probabilities(io)
        else:
            powers = exp(self._scores(io.bottom[0]) - self._per_set("largest", io))
            probabilities = powers * (1 / self._per_set("total", io))
        of_label, of_each = self._targets(io)
        target = self._is_labelled_class(io) * of_label
        if self.label_smoothing:
            target = target + of_each
        if not self.class_weight:
            return probabilities - target
        spread = self.label_smoothing * sum(self.class_weight) / len(self.class_weight)
        return probabilities * (of_label + spread) - target

    def _stores_probabilities(self, io: Operands) -> bool:
        _, classes, inner = self._folded(io.bottom[0].shape)
        return len(io.top) > 1 or classes <= _MOST_CLASSES_STORED or inner > 1

    def _targets(self, io: Operands) -> tuple[Expr | float, Expr | float]:
        """What the surprise at the label's class counts for, and that at each class."""
        kept = 1 - self.label_smoothing
        spread = self.label_smoothing / max(self._scores(io.bottom[0]).shape[1], 1)
        if not self.class_weight:
            return kept, spread
        table, weights = self._weights(io)
        return weights * kept, table * spread

    def _weights(self, io: Operands) -> tuple[Tensor, Tensor]:
        """Of each class, and of each label."""
        return io.scratch("table", (1, len(self.class_weight), 1)), self._per_set("weights", io)


@register
class InfogainLoss(_OfSoftmax):
    """The cross-entropy of the scores' softmax against the label's row of a square matrix.

    The matrix is a third bottom, or the binaryproto or npy file `source`.
    """

    bottom_count: ClassVar = range(2, 4)
    source: str = ""

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        classes = self.classes(bottoms)
        size = math.prod(bottoms[2]) if bottoms[2:] else self._matrix.size
        if size != classes**2:
            raise ShapeError(
                f"{classes} classes need a matrix of {classes**2:,} numbers, not {size:,}",
                "bottom" if bottoms[2:] else "source",
            )
        return super().top_shapes(bottoms, top_count)

    @functools.cached_property
    def _matrix(self) -> NDArray[np.float32]:
        if not self.source:
            raise ShapeError("the matrix is missing; give a source, or a third bottom", "source")
        try:
            return read_mean(self.source)
        except InputError as error:
            raise ShapeError(str(error), "source") from None

    def _sum_losses(self, io: Operands) -> Ops:
        probabilities = self._probabilities(io)
        yield ops.SoftmaxForward(self._scores(io.bottom[0]), probabilities)
        outer, classes, inner = probabilities.shape
        matrix = io.bottom[2] if io.bottom[2:] else io.scratch("matrix", (classes, classes))
        if not io.bottom[2:]:
            yield Load(matrix, self._matrix.tobytes())
        rows = io.scratch("rows", (1, outer * inner, classes))
        yield Gather(matrix.reshape(1, classes, classes), io.bottom[1].reshape(outer * inner), rows)
        gains, total = self._gains(io)
        yield ops.Reduce(total, gains)
        losses = gains * _surprise(probabilities, _LOG_THRESHOLD)
        yield ops.Reduce(io.top[0], self._unless_ignored(io, losses))

    def _error(self, io: Operands) -> Expr:
        gains, total = self._gains(io)
        return self._probabilities(io) * total - gains

    def _gains(self, io: Operands) -> tuple[Tensor, Tensor]:
        """Each label's row, in the order of the scores, and the row's sum."""
        outer, classes, inner = self._folded(io.bottom[0].shape)
        rows = io.scratch("rows", (1, outer * inner, classes)).reshape(outer, inner, classes)
        return permuted(rows, (0, 2, 1)), io.scratch("row sums", (outer, 1, inner))


class _OnePerSample(Labelled):
    """A loss on one label for each sample, averaged over the samples."""

    is_loss: ClassVar = True

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        self.classes(bottoms)
        return [()]

    def divisor(self) -> Divisor:
        return Divisor(1)

    def _folded(self, scores: Shape) -> tuple[int, int, int]:
        return math.prod(scores[:1]), math.prod(scores[1:]), 1

    def _mean(self, io: Operands, terms: Expr) -> Expr:
        return terms * (1 / max(io.bottom[1].size, 1))

    def _propagate(self, io: Operands, slopes: Expr) -> Ops:
        if dx := io.bottom_diff[0]:
            weight = self._mean(io, io.top_diff[0])
            yield ops.Map(self._scores(dx), self._unless_ignored(io, slopes) * weight)


@register
class MultinomialLogisticLoss(_OnePerSample):
    """The mean of `-log` of each label's probability, which the first bottom gives."""

    def forward(self, io: Operands) -> Ops:
        pick, picked = self._pick(io, self._scores(io.bottom[0]))
        yield pick
        losses = self._per_label(io, _surprise(picked, _LOG_THRESHOLD))
        yield ops.Reduce(io.top[0], self._mean(io, losses))

    def backward(self, io: Operands) -> Ops:
        slopes = -1 / maximum(self._scores(io.bottom[0]), _LOG_THRESHOLD)
        yield from self._propagate(io, where(self._is_labelled_class(io), slopes, 0))


@register
class HingeLoss(_OnePerSample):
    """One against all: by how much the label's score is below 1, and the others are above -1."""

    norm: Upper[Literal["L1", "L2"]] = "L1"

    def forward(self, io: Operands) -> Ops:
        shortfall = io.scratch("shortfall", self._folded(io.bottom[0].shape))
        yield ops.Map(shortfall, maximum(1 + self._sides(io) * self._scores(io.bottom[0]), 0))
        losses = shortfall if self.norm == "L1" else shortfall * shortfall
        yield ops.Reduce(io.top[0], self._mean(io, self._per_label(io, losses)))

    def backward(self, io: Operands) -> Ops:
        shortfall = io.scratch("shortfall", self._folded(io.bottom[0].shape))
        slopes = shortfall > 0 if self.norm == "L1" else shortfall * 2
        yield from self._propagate(io, slopes * self._sides(io))

    def _sides(self, io: Operands) -> Expr:
        return where(self._is_labelled_class(io), -1, 1)


@register
class Accuracy(_AlongAxis):
    """The share of labels in the `top_k` scores; a tie counts against. A second top is by class."""

    top_k: PositiveCount = 1

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        classes = self.classes(bottoms)
        if self.top_k > classes:
            raise ShapeError(f"top_k {self.top_k} is more than the {classes} classes", "top_k")
        return [(), (classes,)]

    def is_differentiable(self, bottom: int) -> bool:
        return False

    def forward(self, io: Operands) -> Ops:
        hits = yield from self._hits(io)
        yield from self._share(io, io.top[0], self._per_label(io, hits), self._counts(io))
        if len(io.top) > 1:
            members = self._is_labelled_class(io) * self._counts(io)
            by_class = io.top[1].reshape(1, io.top[1].size, 1)
            yield from self._share(io, by_class, members * hits, members)

    def _hits(self, io: Operands) -> Generator[ops.Op, None, Expr]:
        scores = self._scores(io.bottom[0])
        pick, picked = self._pick(io, scores)
        yield pick
        place = io.scratch("place", picked.shape)
        yield ops.Reduce(place, scores >= picked)
        # A NaN score has no place at all, and is not a hit.
        return (place >= 1) * (place <= self.top_k)

    @staticmethod
    def _share(io: Operands, out: Tensor, hits: Expr, tries: Expr) -> Ops:
        count = io.scratch(f"tries of {out.shape}", out.shape)
        yield ops.Reduce(out, hits)
        yield ops.Reduce(count, tries)
        yield ops.Map(out, out / maximum(count, 1))


def _surprise(probability: Expr, least: float) -> Expr:
    return -log(maximum(probability, least))
