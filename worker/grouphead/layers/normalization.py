"""Layers that normalise their bottom."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from numpy.typing import NDArray
from pydantic import Field, field_validator

from grouphead.ir import ops
from grouphead.ir.expressions import Expr, equal, power, sqrt, where
from grouphead.ir.ops import LocalResponse, LrnBackward, LrnForward
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import (
    DeclaredParameter,
    EngineOption,
    LayerType,
    Operands,
    Ops,
    ShapeError,
    around_axis,
    require_image,
)
from grouphead.layers.fillers import ONES, ZEROS
from grouphead.layers.registry import register
from grouphead.spec.base import PositiveCount, Upper
from grouphead.spec.net import Phase


@register
class BatchNorm(LayerType):
    """Zero mean and unit variance per channel; a Scale layer after it learns the rest.

    The parameters are decaying sums over the passes: of means, of unbiased variances, and of ones.
    """

    use_global_stats: bool | None = None
    moving_average_fraction: Annotated[float, Field(ge=0, le=1)] = 0.999
    eps: Annotated[float, Field(ge=0)] = 1e-5

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        channels = _with_channels(bottoms[0])[1]
        sizes = (channels, channels, 1)
        return [DeclaredParameter((size,), ZEROS, is_statistic=True) for size in sizes]

    def from_stored(self, blobs: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
        if len(blobs) == 5:
            raise ShapeError(
                "five blobs are stored for it, as by NVCaffe or DIGITS, with a scale and a bias; "
                "give the layer scale_bias: true",
                "type",
            )
        return blobs

    def retention(self, phase: Phase) -> float:
        return 1 if self._is_frozen(phase) else self.moving_average_fraction

    def mixes_samples(self, phase: Phase) -> bool:
        return not self._is_frozen(phase)

    def forward(self, io: Operands) -> Ops:
        x, y = _image(io.bottom[0]), _image(io.top[0])
        mean, variance = _moments(io)
        if self._is_frozen(io.phase):
            passes = io.param[2]
            for moment, total in zip((mean, variance), io.param, strict=False):
                yield ops.Map(moment, where(equal(passes, 0), 0, total / passes))
            yield ops.Map(y, (x - mean.per_channel(x)) / self._deviation(variance, x))
            return
        yield ops.Normalize(x, y, mean, variance, self.eps)
        count = x.size // max(mean.size, 1)
        unbiased = variance * (count / (count - 1) if count > 1 else 1)
        # A pass with no rows adds to none of the sums, which leaves their ratios as they were.
        terms: Sequence[Expr | float] = (mean, unbiased, 1) if count else (0, 0, 0)
        for total, term in zip(io.statistics, terms, strict=True):
            yield ops.Map(total, total * self.moving_average_fraction + term)

    def backward(self, io: Operands) -> Ops:
        if not io.bottom_diff[0]:
            return
        x, dy, dx = _image(io.bottom[0]), _image(io.top_diff[0]), _image(io.bottom_diff[0])
        mean, variance = _moments(io)
        if self._is_frozen(io.phase):
            yield ops.Map(dx, dy / self._deviation(variance, x))
        else:
            yield ops.NormalizeBackward(x, mean, variance, dy, dx, self.eps)

    def _is_frozen(self, phase: Phase) -> bool:
        return phase == Phase.TEST if self.use_global_stats is None else self.use_global_stats

    def _deviation(self, variance: Tensor, image: Tensor) -> Expr:
        return sqrt(variance.per_channel(image) + self.eps)


class Plain(NamedTuple):
    """What a layer comes to, for export. With no `moments`, it takes the batch's own."""

    scale: NDArray[Any]
    shift: NDArray[Any]
    moments: Sequence[NDArray[Any]]
    eps: float


class ScaledBatchNorm(LayerType):
    def plain(self, weights: Sequence[NDArray[Any]], phase: Phase) -> Plain:
        raise NotImplementedError


@register
class BatchNormalization(ScaledBatchNorm):
    """PyTorch's BatchNorm: a weight, a bias, and moving averages of the mean and the variance.

    Each training pass moves the averages `momentum` of the way to its own mean and unbiased
    variance. In a job with no `shard_size`, the workers' passes move them that far together. They
    normalise in the test phase, or as `use_global_stats` says.
    """

    use_global_stats: bool | None = None
    momentum: Annotated[float, Field(ge=0, le=1)] = 0.1
    eps: Annotated[float, Field(ge=0)] = 1e-5

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        shape = _with_channels(bottoms[0])[1:2]
        averages = (DeclaredParameter(shape, each, is_statistic=True) for each in (ZEROS, ONES))
        return [DeclaredParameter(shape, ONES), DeclaredParameter(shape, ZEROS), *averages]

    def retention(self, phase: Phase) -> float:
        return 1 - self.momentum if self.mixes_samples(phase) else 1

    def in_shards(self, count: int) -> Self:
        return self.model_copy(update={"momentum": 1 - (1 - self.momentum) ** (1 / count)})

    def mixes_samples(self, phase: Phase) -> bool:
        return phase == Phase.TRAIN if self.use_global_stats is None else not self.use_global_stats

    def plain(self, weights: Sequence[NDArray[Any]], phase: Phase) -> Plain:
        weight, bias, *averages = weights
        return Plain(weight, bias, () if self.mixes_samples(phase) else averages, self.eps)

    def forward(self, io: Operands) -> Ops:
        x, y = _image(io.bottom[0]), _image(io.top[0])
        weight, bias, *averages = (each.per_channel(x) for each in io.param)
        if not self.mixes_samples(io.phase):
            yield ops.Map(y, (x - averages[0]) / sqrt(averages[1] + self.eps) * weight + bias)
            return
        normalized = io.scratch("normalized", x.shape)
        mean, variance = _moments(io)
        yield ops.Normalize(x, normalized, mean, variance, self.eps)
        count = x.size // max(mean.size, 1)
        unbiased = variance * (count / (count - 1) if count > 1 else 1)
        # A pass with no rows has no statistics, and leaves the averages as they were.
        terms: Sequence[Expr] = (mean, unbiased) if count else io.param[2:]
        for total, term in zip(io.statistics, terms, strict=True):
            yield ops.Map(total, total * (1 - self.momentum) + term * self.momentum)
        yield ops.Map(y, normalized * weight + bias)


def _moments(io: Operands) -> tuple[Tensor, Tensor]:
    return io.scratch("mean", io.param[0].shape), io.scratch("variance", io.param[0].shape)


def _with_channels(shape: Shape) -> Shape:
    return (*shape, 1, 1)[: max(len(shape), 2)]


def _image(tensor: Tensor) -> Tensor:
    return tensor.reshape(*_with_channels(tensor.shape))


@register
class Softmax(LayerType):
    """Turns the scores along `axis` into probabilities."""

    axis: int = 1
    engine: EngineOption = "DEFAULT"

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        around_axis(bottoms[0], self.axis)
        return bottoms

    def mixes_samples(self, phase: Phase) -> bool:
        return self.axis == 0

    def forward(self, io: Operands) -> Ops:
        folded = around_axis(io.bottom[0].shape, self.axis)
        yield ops.SoftmaxForward(io.bottom[0].reshape(*folded), io.top[0].reshape(*folded))

    def backward(self, io: Operands) -> Ops:
        if dx := io.bottom_diff[0]:
            outer, _, inner = folded = around_axis(dx.shape, self.axis)
            y, dy = io.top[0].reshape(*folded), io.top_diff[0].reshape(*folded)
            overlap = io.scratch("overlap", (outer, 1, inner))
            yield ops.Reduce(overlap, dy * y)
            yield ops.Map(dx.reshape(*folded), (dy - overlap) * y)


@register
class LRN(LayerType):
    """Local response normalisation: `x / (k + alpha * mean of the squares nearby) ** beta`.

    Nearby are `local_size` channels, or a square of that side. As in Caffe, WITHIN_CHANNEL takes 1
    for `k`.
    """

    local_size: PositiveCount = 5
    alpha: float = 1
    beta: float = 0.75
    k: float = 1
    norm_region: Upper[Literal["ACROSS_CHANNELS", "WITHIN_CHANNEL"]] = "ACROSS_CHANNELS"
    engine: EngineOption = "DEFAULT"

    @field_validator("local_size")
    @classmethod
    def _has_a_centre(cls, size: int) -> int:
        if size % 2 == 0:
            raise ValueError(f"{size} has no centre; use an odd number")
        return size

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        return [require_image(bottoms[0])]

    def forward(self, io: Operands) -> Ops:
        (x,), (y,) = io.bottom, io.top
        scale = io.scratch("scale", x.shape)
        if self.norm_region == "ACROSS_CHANNELS":
            yield LrnForward(self._across(), x, scale, y)
            return
        squares = io.scratch("squares", x.shape)
        yield ops.Map(squares, x * x)
        yield ops.PoolForward(self._within(), squares, scale)
        yield ops.Map(scale, scale * self.alpha + 1)
        yield ops.Map(y, x * power(scale, -self.beta))

    def backward(self, io: Operands) -> Ops:
        (x,), (y,), (dy,), (dx,) = io.bottom, io.top, io.top_diff, io.bottom_diff
        scale = io.scratch("scale", x.shape)
        if dx and self.norm_region == "ACROSS_CHANNELS":
            yield LrnBackward(self._across(), x, scale, y, dy, dx)
        elif dx:
            ratios = io.scratch("ratios", x.shape)
            yield ops.Map(ratios, dy * y / scale)
            # The window is symmetric, so its mean is its own transpose.
            yield ops.PoolForward(self._within(), ratios, dx)
            yield ops.Map(dx, dy * power(scale, -self.beta) - dx * x * (2 * self.alpha * self.beta))

    def _across(self) -> LocalResponse:
        return LocalResponse(self.local_size // 2, self.alpha / self.local_size, self.beta, self.k)

    def _within(self) -> ops.PoolGeometry:
        return ops.PoolGeometry("mean", (self.local_size,) * 2, (1, 1), (self.local_size // 2,) * 2)


@register
class MVN(LayerType):
    """Zero mean and unit variance in each channel of each sample, or in each whole sample.

    `eps` is added to the standard deviation. As in Caffe, the top has at least four axes, and the
    gradient is exact only while `eps` is small beside that deviation.
    """

    normalize_variance: bool = True
    across_channels: bool = False
    eps: Annotated[float, Field(ge=0)] = 1e-9

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        (shape,) = bottoms
        return [shape + (1,) * (4 - len(shape))]

    def forward(self, io: Operands) -> Ops:
        x, y = self._rows(io.bottom[0]), self._rows(io.top[0])
        mean, deviation = _per_row("mean", x, io), _per_row("deviation", x, io)
        yield from _mean(mean, x, x.shape[1])
        yield ops.Map(y, x - mean)
        if self.normalize_variance:
            yield from _mean(deviation, y * y, x.shape[1])
            yield ops.Map(deviation, sqrt(deviation) + self.eps)
            yield ops.Map(y, y / deviation)

    def backward(self, io: Operands) -> Ops:
        if not io.bottom_diff[0]:
            return
        y, dy, dx = map(self._rows, (io.top[0], io.top_diff[0], io.bottom_diff[0]))
        mean, overlap = _per_row("mean diff", y, io), _per_row("overlap", y, io)
        yield from _mean(mean, dy, y.shape[1])
        if self.normalize_variance:
            yield from _mean(overlap, dy * y, y.shape[1])
            yield ops.Map(dx, (dy - mean - y * overlap) / _per_row("deviation", y, io))
        else:
            yield ops.Map(dx, dy - mean)

    def _rows(self, tensor: Tensor) -> Tensor:
        axis = 1 if self.across_channels else 2
        return tensor.reshape(math.prod(tensor.shape[:axis]), math.prod(tensor.shape[axis:]))


def _per_row(name: str, matrix: Tensor, io: Operands) -> Tensor:
    return io.scratch(name, (matrix.shape[0], 1))


def _mean(out: Tensor, terms: Expr, count: int) -> Ops:
    yield ops.Reduce(out, terms)
    yield ops.Map(out, out / max(count, 1))
