"""The forks' batch normalisations, each of which learns its own scale and shift."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from grouphead.ir.expressions import Expr, equal, sqrt, where
from grouphead.ir.ops import Map, Normalize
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
from grouphead.layers.fillers import ONES, ZEROS, Filler
from grouphead.layers.normalization import Plain, ScaledBatchNorm
from grouphead.layers.registry import decides, register
from grouphead.spec.base import Upper
from grouphead.spec.forks import how_to_set
from grouphead.spec.net import LayerSpec, ParamSpec, Phase

_Share = Annotated[float, Field(ge=0, le=1)]
_Eps = Annotated[float, Field(ge=0)]
_FIXED = {"lr_mult": 0, "decay_mult": 0}
_CUDNN_LEAST_EPS = 1e-5


@register
class SegNetBN(ScaledBatchNorm):
    """What `BN` means in SegNet and ENet. Its parameters are a scale and a shift.

    LEARN normalises by the batch's statistics in both phases, and can give them as a second and
    a third top. INFERENCE only scales and shifts.
    """

    top_count: ClassVar = range(1, 4)
    eps: ClassVar = 1e-9
    bn_mode: Upper[Literal["LEARN", "INFERENCE"]] = "LEARN"
    scale_filler: Filler = ZEROS
    shift_filler: Filler = ZEROS

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        (shape,) = bottoms
        if top_count > 1 and self.bn_mode != "LEARN":
            raise ShapeError("only bn_mode LEARN gives the mean and the variance", "top")
        return [shape + (1,) * (4 - len(shape)), *[(1, _channels(shape), 1, 1)] * 2]

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        shape = (1, _channels(bottoms[0]), 1, 1)
        return [DeclaredParameter(shape, each) for each in (self.scale_filler, self.shift_filler)]

    def mixes_samples(self, phase: Phase) -> bool:
        return self.bn_mode == "LEARN"

    def plain(self, weights: Sequence[NDArray[Any]], phase: Phase) -> Plain:
        scale, shift = (each.reshape(-1) for each in weights)
        if self.bn_mode == "LEARN":
            return Plain(scale, shift, (), self.eps)
        return Plain(scale, shift, (np.zeros_like(scale), np.ones_like(scale)), 0.0)

    def forward(self, io: Operands) -> Ops:
        (x,) = io.bottom
        if self.bn_mode == "LEARN":
            x, *moments = _normalized(io)
            yield Normalize(io.bottom[0], x, moments[0], moments[1], self.eps)
            for top, moment in zip(io.top[1:], moments, strict=False):
                yield Map(top.reshape(top.size), moment)
        yield _scaled(x, io, *io.param)


@register
class PSPNetBN(ScaledBatchNorm):
    """What `BN` means in PSPNet: a scale, a shift, and moving averages of the mean and variance.

    The averages normalise in the test phase. If it is `frozen` they always do, and nothing learns.
    """

    slope_filler: Filler = ZEROS
    bias_filler: Filler = ZEROS
    momentum: _Share = 0.9
    eps: _Eps = 1e-5
    frozen: bool = False
    engine: EngineOption = "DEFAULT"

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        shape = (1, _channels(bottoms[0]), 1, 1)
        return [
            DeclaredParameter(shape, self.slope_filler),
            DeclaredParameter(shape, self.bias_filler),
            DeclaredParameter(shape, ZEROS, is_statistic=True),
            DeclaredParameter(shape, ONES if self.frozen else ZEROS, is_statistic=True),
        ]

    def retention(self, phase: Phase) -> float:
        return self.momentum if self.mixes_samples(phase) else 1

    def mixes_samples(self, phase: Phase) -> bool:
        return phase == Phase.TRAIN and not self.frozen

    def plain(self, weights: Sequence[NDArray[Any]], phase: Phase) -> Plain:
        scale, shift, *moments = (each.reshape(-1) for each in weights)
        return Plain(scale, shift, () if self.mixes_samples(phase) else moments, float(self.eps))

    def forward(self, io: Operands) -> Ops:
        (x,), (scale, shift, *averages) = io.bottom, io.param
        if not self.mixes_samples(io.phase):
            mean, variance = (_per_channel(each, x) for each in averages)
            yield _scaled((x - mean) / sqrt(variance + self.eps), io, scale, shift)
            return
        normalized, *moments = _normalized(io)
        yield Normalize(x, normalized, moments[0], moments[1], self.eps)
        for total, stored, moment in zip(io.statistics, averages, moments, strict=True):
            # A pass with no rows has no statistics, and leaves the averages as they were.
            term = moment.reshape(*total.shape) if x.size else stored
            yield Map(total, total * self.momentum + term * (1 - self.momentum))
        yield _scaled(normalized, io, scale, shift)


@register
class NVCaffeBatchNorm(ScaledBatchNorm):
    """What `BatchNorm` means in NVCaffe and DIGITS. With `scale_bias` or a filler, it also scales.

    The parameters are moving averages of the mean and the unbiased variance, their weight, and
    then any scale and bias. As in the fork, the phase decides and `use_global_stats` does not.
    """

    scale_bias: bool = False
    scale_filler: Filler | None = None
    bias_filler: Filler | None = None
    use_global_stats: bool = False
    moving_average_fraction: _Share = 0.999
    eps: _Eps = 1e-5
    engine: EngineOption = "DEFAULT"

    @property
    def scales(self) -> bool:
        return bool(self.scale_bias or self.scale_filler or self.bias_filler)

    @property
    def least_variance(self) -> float:
        return max(self.eps, _CUDNN_LEAST_EPS)

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        shape = (_channels(bottoms[0]),)
        sums = [DeclaredParameter(each, ZEROS, is_statistic=True) for each in (shape, shape, (1,))]
        fillers = (self.scale_filler or ONES, self.bias_filler or ZEROS) if self.scales else ()
        return [*sums, *(DeclaredParameter(shape, each) for each in fillers)]

    def from_stored(self, blobs: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
        if len(blobs) != 5:
            return blobs
        # Up to NVCaffe 0.15 the scale and the bias came first, and had four axes.
        if blobs[4].size == 1 and (blobs[2].size > 1 or blobs[0].ndim == 4):
            blobs = [*blobs[2:4], np.zeros(1, np.float32), *blobs[:2]]
        # The fork does not read the weight, so its files need not hold one.
        weight = blobs[2] if blobs[2].any() else np.full_like(blobs[2], blobs[1].any())
        return [each.reshape(-1) for each in (*blobs[:2], weight, *blobs[3:])]

    def retention(self, phase: Phase) -> float:
        return self.moving_average_fraction if phase == Phase.TRAIN else 1

    def mixes_samples(self, phase: Phase) -> bool:
        return phase == Phase.TRAIN

    def plain(self, weights: Sequence[NDArray[Any]], phase: Phase) -> Plain:
        (*sums, weight), learned = weights[:3], weights[3:]
        scale, shift = learned or (np.ones_like(sums[0]), np.zeros_like(sums[0]))
        moments = [each / weight if weight.any() else each * 0 for each in sums]
        return Plain(scale, shift, moments if phase == Phase.TEST else (), self.least_variance)

    def forward(self, io: Operands) -> Ops:
        (x,), weight = io.bottom, io.param[2]
        normalized, mean, variance = _normalized(io)
        result: Expr = normalized
        if io.phase == Phase.TEST:
            for moment, total in zip((mean, variance), io.param, strict=False):
                yield Map(moment, where(equal(weight, 0), 0, total / weight))
            deviation = sqrt(_per_channel(variance, x) + self.least_variance)
            result = (x - _per_channel(mean, x)) / deviation
        else:
            yield Normalize(x, normalized, mean, variance, self.least_variance)
            count, kept = x.size // max(mean.size, 1), self.moving_average_fraction
            unbiased = variance * (count / (count - 1) if count > 1 else 1)
            # The first statistics are taken whole. If a step has several shards they all are, and
            # the weight then says how many that was.
            share = where(equal(weight, 0), 1, 1 - kept)
            terms: Sequence[Expr | float] = (mean, unbiased, 1) if count else (0, 0, 0)
            for total, term in zip(io.statistics, terms, strict=True):
                yield Map(total, total * kept + share * term)
        yield _scaled(result, io, *io.param[3:]) if self.scales else Map(io.top[0], result)


@decides("BN")
def _bn(spec: LayerSpec, fork: str | None, specs: Sequence[LayerSpec]) -> LayerSpec:
    """Its own options tell first, then the setting, and then the net's other BN layers."""
    named = {"segnet": SegNetBN, "enet": SegNetBN, "pspnet": PSPNetBN}.get(fork or "")
    others = (_bn_as_written(each) for each in specs if each.type.lower() == "bn")
    meant = _bn_as_written(spec) or named or next(filter(None, others), None)
    if meant is None:
        raise spec.error(
            '"BN" has one meaning in SegNet and ENet, and another in PSPNet; '
            + how_to_set("segnet", "enet", "pspnet"),
            "type",
        )
    spec = spec.model_copy(update={"type": meant.__name__})
    if meant is SegNetBN:
        return spec
    scale = _FIXED if spec.options.get("frozen") is True else {}
    return _with_rates(spec, [scale, scale, _FIXED, _FIXED])


def _bn_as_written(spec: LayerSpec) -> type[LayerType] | None:
    if spec.options.keys() & SegNetBN.model_fields or len(spec.top) > 1:
        return SegNetBN
    return PSPNetBN if spec.options.keys() & PSPNetBN.model_fields or spec.param[2:] else None


@decides("BatchNorm")
def _batch_norm(spec: LayerSpec, fork: str | None, _: Sequence[LayerSpec]) -> LayerSpec:
    options = spec.options
    scales = options.get("scale_bias") or options.keys() & {"scale_filler", "bias_filler"}
    if not (fork == "nvcaffe" or scales or "scale_bias" in options):
        # Several forks have an engine, and mean BVLC's layer.
        rest = {key: value for key, value in options.items() if key != "engine"}
        return spec.model_copy(update={"options": rest}) if "engine" in options else spec
    learned = [{"lr_mult": 1, "decay_mult": 1}] * (2 if scales else 0)
    spec = spec.model_copy(update={"type": NVCaffeBatchNorm.__name__})
    return _with_rates(spec, [_FIXED] * 3 + learned)


def _with_rates(spec: LayerSpec, rates: Sequence[dict[str, int]]) -> LayerSpec:
    """The forks overrule what a prototxt says of these."""
    given = (*spec.param, *[ParamSpec()] * (len(rates) - len(spec.param)))
    ruled = (each.model_copy(update=rate) for each, rate in zip(given, rates, strict=False))
    return spec.model_copy(update={"param": (*ruled, *given[len(rates) :])})


def _channels(shape: Shape) -> int:
    if len(shape) < 2:
        raise ShapeError(f"the bottom must have samples and channels, but is {describe(shape)}")
    return shape[1]


def _normalized(io: Operands) -> tuple[Tensor, Tensor, Tensor]:
    """Memory for the normalised bottom, and for its mean and variance."""
    shape = io.bottom[0].shape
    mean, variance = (io.scratch(name, shape[1:2]) for name in ("mean", "variance"))
    return io.scratch("normalized", shape), mean, variance


def _per_channel(values: Tensor, image: Tensor) -> Tensor:
    return values.reshape(values.size).per_channel(image)


def _scaled(values: Expr, io: Operands, scale: Tensor, shift: Tensor) -> Map:
    (x,) = io.bottom
    y = io.top[0].reshape(*x.shape)
    return Map(y, values * _per_channel(scale, x) + _per_channel(shift, x))
