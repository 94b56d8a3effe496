"""The layers with which SegNet, ENet and DeepLab label pixels, and score those labels."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from grouphead.ir.expressions import (
    Expr,
    Position,
    as_expression,
    equal,
    maximum,
    not_equal,
    trunc,
    where,
)
from grouphead.ir.ops import Gather, Map, Reduce, ScatterAdd, TopK
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import (
    Divisor,
    LayerType,
    Operands,
    Ops,
    ShapeError,
    box,
    require_image,
    require_same_shapes,
)
from grouphead.layers.classification import Accuracy, SoftmaxWithLoss
from grouphead.layers.forks.notes import note
from grouphead.layers.images.pooling import Pooling
from grouphead.layers.registry import create_layer, decides, register
from grouphead.spec.base import PositiveCount, Repeated
from grouphead.spec.net import LayerSpec

_MOST_PLACES = 2**24
"""Among which an index can choose."""


@register
class Upsample(LayerType):
    """Undoes a MAX Pooling: each value goes where the second bottom, the pooling's mask, says.

    The size is `upsample_h` by `upsample_w`. Or else it is the bottom's times `scale`, less one
    with `pad_out_h` or `pad_out_w`. A place outside that gives NaN. From SegNet.
    """

    bottom_count: ClassVar = range(2, 3)
    scale: PositiveCount = 2
    scale_h: PositiveCount | None = None
    scale_w: PositiveCount | None = None
    pad_out_h: bool = False
    pad_out_w: bool = False
    upsample_h: PositiveCount | None = None
    upsample_w: PositiveCount | None = None

    @model_validator(mode="after")
    def _has_pairs(self) -> Self:
        for name in ("scale", "upsample"):
            if bool(getattr(self, f"{name}_h")) != bool(getattr(self, f"{name}_w")):
                raise ValueError(f"give both {name}_h and {name}_w, or neither")
        return self

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        require_same_shapes(bottoms)
        *planes, height, width = require_image(bottoms[0])
        height = self.upsample_h or height * (self.scale_h or self.scale) - self.pad_out_h
        width = self.upsample_w or width * (self.scale_w or self.scale) - self.pad_out_w
        if not 0 < height * width <= _MOST_PLACES:
            raise ShapeError(
                f"the top would be {height} x {width}, but a mask can name from 1 to "
                f"{_MOST_PLACES:,} pixels"
            )
        return [(*planes, height, width)]

    def is_differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def forward(self, io: Operands) -> Ops:
        (x, mask), (y,) = io.bottom, io.top
        values = io.scratch("values", x.shape)
        yield Map(values, where(self._is_inside(io), x, math.nan))
        # Windows that overlap may have chosen one pixel, and the last of them then wins.
        height, width = x.shape[2:]
        for down, across in ((0, 1), (1, -1), (1, 0), (1, 1)):
            shape = (max(height - down, 0), max(width - abs(across), 0))
            own, later = (0, max(-across, 0)), (down, max(across, 0))
            is_lost = equal(box(mask, own, shape), box(mask, later, shape))
            yield Map(box(values, own, shape), where(is_lost, 0, box(values, own, shape)))
        yield Map(y, as_expression(0))
        for name, small, large in self._runs(values, y):
            places = io.scratch(name, (small.size,))
            yield self._places(io, small, places)
            yield ScatterAdd(small, places, large)

    def backward(self, io: Operands) -> Ops:
        if dx := io.bottom_diff[0]:
            for name, small, large in self._runs(dx, io.top_diff[0]):
                yield Gather(large, io.scratch(name, (small.size,)), small)

    @staticmethod
    def _is_inside(io: Operands, mask: Tensor | None = None) -> Expr:
        mask = mask or io.bottom[1]
        return (mask >= 0) * (mask < math.prod(io.top[0].shape[2:]))

    def _places(self, io: Operands, run: Tensor, out: Tensor) -> Map:
        """Where each value of a run goes, counted from the start of the run's first plane."""
        mask, pixels = io.bottom[1], math.prod(io.bottom[1].shape[2:])
        shape = (run.size // pixels, pixels)
        own = mask.reshape(mask.size).narrow(0, run.offset, run.size).reshape(*shape)
        starts = Position((shape[0], 1)) * math.prod(io.top[0].shape[2:])
        return Map(out.reshape(*shape), starts + where(self._is_inside(io, own), trunc(own), 0))

    @staticmethod
    def _runs(small: Tensor, large: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Both, flat, in runs of as many planes as one index can reach."""
        planes, most = math.prod(small.shape[:2]), _MOST_PLACES // math.prod(large.shape[2:])
        for first in range(0, planes if small.size else 0, most):
            count = min(most, planes - first)
            yield (
                f"places from {first}",
                _planes(small, first, count),
                _planes(large, first, count),
            )


def _planes(image: Tensor, first: int, count: int) -> Tensor:
    pixels = math.prod(image.shape[2:])
    return image.reshape(1, image.size, 1).narrow(1, first * pixels, count * pixels)


@decides("Upsample")
def _upsample(spec: LayerSpec, _: str | None, specs: Sequence[LayerSpec]) -> LayerSpec:
    for other in specs:
        if other.type.lower() == "pooling" and other.top[1:] and other.top[1:] == spec.bottom[1:]:
            pooling = create_layer(other)
            assert isinstance(pooling, Pooling)
            kernel = max([*pooling.kernel_size, pooling.kernel_h or 0, pooling.kernel_w or 0])
            strides = [*pooling.stride, *filter(None, (pooling.stride_h, pooling.stride_w))]
            if kernel > 2 * min(strides, default=1):
                raise spec.error(
                    f'its mask comes from "{other.name}", whose kernel is over twice its stride; '
                    "such a pooling cannot be undone",
                    "bottom",
                )
    return spec


@register
class SegNetSoftmaxWithLoss(SoftmaxWithLoss):
    """What `SoftmaxWithLoss` means with `weight_by_label_freqs`, in SegNet and ENet.

    Each label's loss counts as much as `class_weighting` says of its class. The weights do not
    change what the sum is divided by.
    """

    weight_by_label_freqs: Literal[True] = True
    class_weighting: Repeated[Annotated[float, Field(ge=0, allow_inf_nan=False)]] = ()

    @model_validator(mode="before")
    @classmethod
    def _weighs_classes(cls, options: dict[str, Any]) -> dict[str, Any]:
        weights = options.get("class_weighting", ())
        if options.get("class_weight", weights) != weights:
            raise ValueError("it has both class_weight and weight_by_label_freqs; keep one")
        return options | {"class_weight": weights}

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        if len(self.class_weighting) != (classes := self.classes(bottoms)):
            raise ShapeError(
                f"the scores have {classes:,} classes, but class_weighting lists "
                f"{len(self.class_weighting):,}; give one weight for each class",
                "class_weighting",
            )
        return super().top_shapes(bottoms, top_count)

    def _weights_divide(self) -> bool:
        return False


@decides("SoftmaxWithLoss")
def _softmax_with_loss(spec: LayerSpec, _: str | None, __: Sequence[LayerSpec]) -> LayerSpec:
    rest = dict(spec.options)
    if rest.pop("weight_by_label_freqs", False):
        return spec.model_copy(update={"type": SegNetSoftmaxWithLoss.__name__})
    if rest.pop("class_weighting", None):
        note(spec, "class_weighting does nothing without weight_by_label_freqs: true, as in SegNet")
    return spec if rest == spec.options else spec.model_copy(update={"options": rest})


@register
class SegNetAccuracy(Accuracy):
    """An Accuracy that counts each `ignore_label` as a miss.

    That is what SegNet's and ENet's nets report, in which only the loss ignores unlabelled pixels.
    """

    def divisor(self) -> Divisor:
        return Divisor(1)

    def _counts(self, io: Operands) -> Expr:
        return not_equal(self._label(io), math.nan)

    def _unless_ignored(self, io: Operands, term: Expr) -> Expr:
        return where(super()._counts(io), term, 0)


@decides("Accuracy")
def _accuracy(spec: LayerSpec, _: str | None, specs: Sequence[LayerSpec]) -> LayerSpec:
    labels = spec.bottom[1:]
    is_dense = any(
        each.type.lower() == "denseimagedata" and each.top[1:] == labels for each in specs
    )
    if "ignore_label" in spec.options or not is_dense:
        return spec
    for other in specs:
        if other.bottom[1:] == labels and isinstance(
            void := other.options.get("ignore_label"), int
        ):
            options = spec.options | {"ignore_label": void}
            return spec.model_copy(update={"type": SegNetAccuracy.__name__, "options": options})
    return spec


@register
class SegAccuracy(LayerType):
    """Three numbers: the share of pixels that are right, the mean recall, and the mean IoU.

    An evaluation reports them over all of its pixels. The top has those of the last pass, or
    without `reset` of all passes. `metric` has no effect, as in DeepLab, from which this comes.
    """

    bottom_count: ClassVar = range(2, 3)
    metrics: ClassVar = ("pixel_accuracy", "mean_recall", "mean_iou")
    ignore_label: Repeated[int] = ()
    reset: bool = True
    metric: Literal["PixelAccuracy", "ClassAccuracy", "PixelIOU"] = "PixelAccuracy"

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        (samples, _, *image), labels = require_image(bottoms[0]), bottoms[1]
        if labels not in ((samples, 1, *image), (samples, *image)):
            raise ShapeError(
                f"scores of {describe(bottoms[0])} need labels of "
                f"{describe((samples, 1, *image))}, but the second bottom is {describe(labels)}"
            )
        return [(1, 1, 1, 3)]

    def is_differentiable(self, bottom: int) -> bool:
        return False

    def carries_state(self) -> bool:
        return True

    def state_shape(self, bottoms: Sequence[Shape]) -> Shape:
        """For the last pass and for all: each class's hits, labels and predictions."""
        return (2, 3, bottoms[0][1])

    @staticmethod
    def of_counts(counts: NDArray[Any]) -> list[float]:
        """The three numbers, from the counts of any passes."""
        hits, labels, predictions = counts
        unions = labels + predictions - hits
        recall = (hits / np.maximum(labels, 1)).sum() / max(np.count_nonzero(labels), 1)
        # The fork counts a class that never occurs, and is never predicted, as wholly right.
        overlaps = np.where(unions == 0, 1, hits / np.maximum(unions, 1))
        return [float(hits.sum() / max(labels.sum(), 1)), float(recall), float(overlaps.mean())]

    def forward(self, io: Operands) -> Ops:
        assert io.state is not None
        classes = io.bottom[0].shape[1]
        last, every = (io.state.narrow(0, row, 1).reshape(3, classes) for row in range(2))
        yield from self._count(io, last)
        yield Map(every, last if self.reset else every + last)
        hits, labels, predictions = (every.narrow(0, row, 1) for row in range(3))
        unions = labels + predictions - hits
        fractions = (
            (hits, labels),
            (hits / maximum(labels, 1), labels > 0),
            (where(equal(unions, 0), 1, hits / maximum(unions, 1)), not_equal(unions, math.nan)),
        )
        for place, (above, below) in enumerate(fractions):
            total, count = (io.scratch(f"{name} {place}", ()) for name in ("total", "count"))
            yield from (Reduce(total, above), Reduce(count, below))
            yield Map(io.top[0].reshape(3).narrow(0, place, 1), total / maximum(count, 1))

    def _count(self, io: Operands, counts: Tensor) -> Ops:
        samples, classes, height, width = io.bottom[0].shape
        flat = (samples, 1, height * width)
        label, choice = trunc(io.bottom[1].reshape(*flat)), io.scratch("choice", flat)
        scores = io.bottom[0].reshape(samples, classes, height * width)
        yield TopK(scores, io.scratch("best", flat), choice)
        counted = where((label >= 0) * (label < classes), 1, math.nan)
        for ignored in self.ignore_label:
            counted = where(equal(label, ignored), 0, counted)
        is_label, is_choice = (equal(Position((1, classes, 1)), each) for each in (label, choice))
        for row, members in enumerate((is_label * is_choice, is_label, is_choice)):
            total = io.scratch(f"counts {row}", (1, classes, 1))
            yield Reduce(total, members * counted)
            yield Map(counts.narrow(0, row, 1), total.reshape(1, classes))
