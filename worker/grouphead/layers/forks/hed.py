"""HED's loss, and the Crop that finds its own offset in HED and in the first FCN."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import ClassVar, NamedTuple

from grouphead.errors import InputError
from grouphead.ir.expressions import Expr, absolute, equal, maximum, sigmoid, softplus, where
from grouphead.ir.ops import Map, Reduce
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import Divisor, LayerType, Operands, Ops
from grouphead.layers.forks.notes import note
from grouphead.layers.losses import SigmoidCrossEntropyLoss
from grouphead.layers.registry import create_layer, decides, register
from grouphead.spec.forks import how_to_set
from grouphead.spec.net import LayerSpec

_WINDOWED = ("convolution", "deconvolution", "pooling")
_KEEPS_PLACES = """
    absval batchnorm bias bn bnll clip concat dropout eltwise elu exp log lrn mvn power prelu relu
    scale sigmoid slice softmax split swish tanh threshold
""".split()  # noqa: SIM905


@register
class BalancedSigmoidCrossEntropyLoss(LayerType):
    """What `SigmoidCrossEntropyLoss` means in HED. The sum is divided by the number of samples.

    In each sample, the ones count as much as the zeros' share of the targets, and the reverse. As
    in the fork, any other target adds nothing to the loss, and has its full gradient.
    """

    bottom_count: ClassVar = range(2, 3)
    is_loss: ClassVar = True

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        return SigmoidCrossEntropyLoss().top_shapes(bottoms, top_count)

    def is_differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def divisor(self) -> Divisor:
        return Divisor(1, axes=1)

    def forward(self, io: Operands) -> Ops:
        x, target = map(_rows, io.bottom)
        for value, count in enumerate(self._counts(io)):
            yield Reduce(count, equal(target, value))
        losses = x * ((x > 0) - target) + softplus(-absolute(x))
        yield Reduce(io.top[0], losses * self._weights(io, 0) / max(x.shape[0], 1))

    def backward(self, io: Operands) -> Ops:
        if dx := io.bottom_diff[0]:
            x, target = map(_rows, io.bottom)
            slopes = (sigmoid(x) - target) * self._weights(io, 1)
            yield Map(_rows(dx), slopes * (io.top_diff[0] / max(x.shape[0], 1)))

    @staticmethod
    def _counts(io: Operands) -> list[Tensor]:
        return [io.scratch(name, (io.bottom[0].shape[0], 1)) for name in ("zeros", "ones")]

    def _weights(self, io: Operands, of_others: float) -> Expr:
        target, (zeros, ones) = _rows(io.bottom[1]), self._counts(io)
        of_zero, of_one = (count / maximum(zeros + ones, 1) for count in (ones, zeros))
        return where(equal(target, 1), of_one, where(equal(target, 0), of_zero, of_others))


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[0], math.prod(tensor.shape[1:]))


@decides("SigmoidCrossEntropyLoss")
def _loss(spec: LayerSpec, fork: str | None, specs: Sequence[LayerSpec]) -> LayerSpec:
    if fork == "hed":
        return spec.model_copy(update={"type": BalancedSigmoidCrossEntropyLoss.__name__})
    if fork is None:
        _require_bvlc(spec, specs, "balances the two classes")
    return spec


@decides("Crop")
def _crop(spec: LayerSpec, fork: str | None, specs: Sequence[LayerSpec]) -> LayerSpec:
    if not _has_no_offset(spec):
        return spec
    if fork in ("hed", "fcn"):
        return _aligned_crop(spec, fork, specs)
    if fork is None:
        _require_bvlc(spec, specs, "finds its own offset")
        # Whatever is wrong with the net is reported when its layers are made.
        with suppress(InputError):
            _note_first_shift(spec, specs)
    return spec


@decides("AlignedCrop")
def _aligned_crop(spec: LayerSpec, _: str | None, specs: Sequence[LayerSpec]) -> LayerSpec:
    """The type of a `CROP` among the older `layers`, which BVLC Caffe never had."""
    offset = next((found for crop, found, _ in _offsets(specs) if crop is spec), None)
    if offset is None:
        raise spec.error(
            "its bottoms cannot be aligned: they must descend from one blob, through layers that "
            "keep places, to one scale and a whole offset from 0 up; give it an offset",
            "bottom",
        )
    return spec.model_copy(update={"type": "Crop", "options": spec.options | {"offset": offset}})


def _has_no_offset(spec: LayerSpec) -> bool:
    return not spec.options and len(spec.bottom) == 2


def _require_bvlc(spec: LayerSpec, specs: Sequence[LayerSpec], difference: str) -> None:
    if any(each.type.lower() == "imagelabelmapdata" for each in specs):
        raise spec.error(
            f"the net has HED's data layer, and in HED {spec.type} {difference}, unlike in BVLC "
            f"Caffe; {how_to_set('hed', 'bvlc')}",
            "type",
        )


def _note_first_shift(spec: LayerSpec, specs: Sequence[LayerSpec]) -> None:
    for crop, offset, is_enlarged in _offsets(specs):
        if is_enlarged and offset and any(offset):
            if crop is spec:
                note(
                    spec,
                    "it has no offset, so as in BVLC Caffe it cuts from the corner, and its top is "
                    f"{max(offset)} pixel(s) out of line. If the net is from HED or the first FCN, "
                    f"whose Crop aligns by itself, {how_to_set('hed', 'fcn')}; bvlc ends this note",
                )
            return


class _Grid(NamedTuple):
    """Along one axis, a blob's pixel `i` lies over the place `first + i * step` of its root."""

    first: Fraction = Fraction(0)
    step: Fraction = Fraction(1)


class _Placed(NamedTuple):
    """`root` is the earliest blob to which places can be followed, by way of first bottoms."""

    root: object
    grids: Sequence[_Grid] = (_Grid(), _Grid())
    is_enlarged: bool = False


def _offsets(specs: Sequence[LayerSpec]) -> Iterator[tuple[LayerSpec, Shape | None, bool]]:
    """Each Crop with no offset, the one that aligns it, and whether a Deconvolution feeds it."""
    blobs: dict[str, _Placed] = {}
    for spec in specs:
        kind, bottoms = spec.type.lower(), [blobs.get(name) for name in spec.bottom]
        placed = bottoms[0] if bottoms else None
        if kind in ("crop", "alignedcrop"):
            if _has_no_offset(spec):
                offset = _offset(*bottoms)
                yield spec, offset, bool(placed and placed.is_enlarged)
            else:
                offset = _given_offset(spec)
            placed = _cropped(placed, offset) if placed and offset else None
        elif kind in _WINDOWED:
            placed = placed and _windowed(placed, spec)
        elif kind not in _KEEPS_PLACES and spec.top != spec.bottom:
            placed = None
        blobs |= {top: placed or _Placed(object()) for top in spec.top}


def _offset(whole: _Placed | None, model: _Placed | None) -> Shape | None:
    if not (whole and model and whole.root is model.root):
        return None
    pairs = list(zip(whole.grids, model.grids, strict=True))
    offset = [(theirs.first - own.first) / own.step for own, theirs in pairs]
    is_whole = all(each >= 0 and each.denominator == 1 for each in offset)
    has_one_scale = all(own.step == theirs.step for own, theirs in pairs)
    return tuple(map(int, offset)) if is_whole and has_one_scale else None


def _given_offset(spec: LayerSpec) -> Shape:
    options = dict(create_layer(spec))
    given = options["offset"] or (0,)
    cropped = given * (4 - options["axis"] % 4) if len(given) == 1 else given
    return (0, *cropped)[-2:]


def _cropped(placed: _Placed, offset: Shape) -> _Placed:
    grids = zip(placed.grids, offset, strict=True)
    return placed._replace(grids=[_Grid(first + at * step, step) for (first, step), at in grids])


def _windowed(placed: _Placed, spec: LayerSpec) -> _Placed | None:
    options, enlarges = dict(create_layer(spec)), spec.type.lower() == "deconvolution"
    if options.get("global_pooling"):
        return None

    def along(axis: int, name: str, default: int) -> int:
        listed = options.get(name) or (default,)
        own = options.get(f"{name.removesuffix('_size')}_{'hw'[axis]}")
        return int(listed[-axis] if own is None else own)

    grids = []
    for axis, (first, step) in enumerate(placed.grids):
        reach = (along(axis, "kernel_size", 1) - 1) * along(axis, "dilation", 1)
        centre, stride = Fraction(reach, 2) - along(axis, "pad", 0), along(axis, "stride", 1)
        if enlarges:
            grids.append(_Grid(first - centre * step / stride, step / stride))
        else:
            grids.append(_Grid(first + centre * step, step * stride))
    return _Placed(placed.root, grids, placed.is_enlarged or enlarges)
