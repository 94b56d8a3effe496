"""Flips, warps and recolours images that have been cut to size, and moves their masks alike.

Each step is the call to Pillow that torchvision makes, so the same choice gives the same pixels.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps

from grouphead.data.randomness import SampleKey, change_uniforms
from grouphead.data.transform import UnfitSampleError
from grouphead.spec import augmentation as specs

_NUMBERS = 4 * specs.MOST_OPERATIONS
"""For each item and sample. No item draws more."""

_ORDERS = tuple(itertools.permutations(range(4)))

_Draw = Callable[[], float]
"""Gives the next number from 0 to 1."""


class _Move(NamedTuple):
    """`apply` also takes Pillow's `resample` and `fillcolor`, which differ for a mask."""

    apply: Callable[..., Image.Image]
    resample: Image.Resampling = Image.Resampling.NEAREST
    fill: int = 0


_Step = _Move | Callable[[Image.Image], Image.Image]


def augmented(
    blobs: Mapping[str, NDArray[Any]],
    changes: Mapping[str, specs.Change],
    fills: Mapping[str, int],
    key: SampleKey,
    channel_order: str,
) -> dict[str, NDArray[Any]]:
    """Uses up `blobs`. `fills` has the masks among them, and `key` is the first sample's."""
    changed = {blob: np.require(blobs[blob], requirements="W") for blob in ("data", *fills)}
    images = changed["data"][:, ::-1] if channel_order == "bgr" else changed["data"]
    _require_colours(images[0], changes)
    numbers = [change_uniforms(key, name, len(images), _NUMBERS).tolist() for name in changes]
    for row, image in enumerate(images):
        steps: list[_Step] = []
        for change, each in zip(changes.values(), numbers, strict=True):
            draw = iter(each[row]).__next__
            if draw() < change.probability:
                steps += _choose(change, draw, *image.shape[1:])
        if not steps:
            continue
        if len(image) == 3 and image.dtype == np.uint8:
            rgb = Image.merge("RGB", [*map(_picture, image)])
            for plane, band in zip(image, _applied(rgb, steps).split(), strict=True):
                plane[...] = np.asarray(band)
        else:
            _change_planes(image, steps)
        if moves := [step.apply for step in steps if isinstance(step, _Move)]:
            for blob, fill in fills.items():
                _change_planes(changed[blob][row], [_Move(each, fill=fill) for each in moves])
    return {**blobs, **changed}


def _require_colours(image: NDArray[Any], changes: Mapping[str, specs.Change]) -> None:
    for name in (name for name, change in changes.items() if change.recolours):
        if len(image) not in (1, 3):
            raise UnfitSampleError(
                f"has {len(image)} channels, but {name} needs a grey or a colour image; remove it "
                "from augment"
            )
        if image.dtype != np.uint8:
            raise UnfitSampleError(
                f"is not stored as bytes, which {name} needs; store pixels of 0 to 255 as uint8 "
                "and leave the mean and scale to the transform, or remove it from augment"
            )


def _picture(plane: NDArray[Any]) -> Image.Image:
    return Image.fromarray(np.ascontiguousarray(plane))


def _change_planes(planes: NDArray[Any], steps: Sequence[_Step]) -> None:
    for place in np.ndindex(planes.shape[:-2]):
        planes[place] = np.asarray(_applied(_picture(planes[place]), steps))


def _applied(image: Image.Image, steps: Sequence[_Step]) -> Image.Image:
    for step in steps:
        if isinstance(step, _Move):
            fill = (step.fill,) * 3 if image.mode == "RGB" else step.fill
            image = step.apply(image, resample=step.resample, fillcolor=fill)
        else:
            image = step(image)
    return image


def _choose(change: specs.Change, draw: _Draw, height: int, width: int) -> Iterator[_Step]:
    match change:
        case specs.VerticalFlip():
            yield _Move(lambda image, **_: ImageOps.flip(image))
        case specs.Rotation():
            yield _move(change, _rotation(_within(change.degrees, draw())))
        case specs.Affine():
            degrees, shear = _within(change.degrees, draw()), _within(change.shear, draw())
            scale = _within(change.scale, draw())
            right = round(_within(change.translate[:1], draw()) * width)
            down = round(_within(change.translate[-1:], draw()) * height)
            centre = (width / 2, height / 2)
            yield _move(change, _affine(centre, degrees, shear, scale, (right, down)))
        case specs.ColorJitter():
            yield from _jitter(change, draw)
        case specs.RandAugment():
            reach = _Reach(0.3, (150 / 331 * width, 150 / 331 * height), 30, 0.9, 4)
            for _ in range(change.num_ops):
                yield _operation(change, reach, change.magnitude, draw)
        case specs.TrivialAugment():
            level = int(draw() * (specs.LEVELS + 1))
            yield _operation(change, _Reach(0.99, (32, 32), 135, 0.99, 6), level, draw)


def _within(bounds: Sequence[float], number: float, centre: float = 0) -> float:
    """One bound reaches to either side of `centre`. A factor, around 1, stays above zero."""
    if len(bounds) == 1:
        least = centre - bounds[0]
        bounds = (max(least, 0) if centre else least, centre + bounds[0])
    return bounds[0] + (bounds[1] - bounds[0]) * number


def _move(change: specs.Warping, apply: Callable[..., Image.Image]) -> _Move:
    return _Move(apply, Image.Resampling[change.interpolation.upper()], change.fill)


def _rotation(degrees: float) -> Callable[..., Image.Image]:
    return partial(Image.Image.rotate, angle=degrees)


def _transform(*inverse: float) -> Callable[..., Image.Image]:
    """`inverse` has two rows of three, and says where each new pixel comes from."""
    return lambda image, **how: image.transform(image.size, Image.Transform.AFFINE, inverse, **how)


def _affine(
    centre: tuple[float, float], degrees: float, shear: float, scale: float, shift: Sequence[int]
) -> Callable[..., Image.Image]:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    slant = math.tan(math.radians(shear))
    a, b, c, d = (each / scale for each in (cos - sin * slant, sin + cos * slant, -sin, cos))
    x, y = -centre[0] - shift[0], -centre[1] - shift[1]
    return _transform(a, b, a * x + b * y + centre[0], c, d, c * x + d * y + centre[1])


def _enhanced(kind: Callable[[Image.Image], Any], factor: float) -> _Step:
    return lambda image: kind(image).enhance(factor)


def _jitter(change: specs.ColorJitter, draw: _Draw) -> Iterator[_Step]:
    steps: list[tuple[Sequence[float], Callable[[float], _Step], int]] = [
        (change.brightness, partial(_enhanced, ImageEnhance.Brightness), 1),
        (change.contrast, partial(_enhanced, ImageEnhance.Contrast), 1),
        (change.saturation, partial(_enhanced, ImageEnhance.Color), 1),
        (change.hue, lambda turn: partial(_with_hue_turned, turn=turn), 0),
    ]
    for index in _ORDERS[int(draw() * len(_ORDERS))]:
        bounds, step, neutral = steps[index]
        if bounds not in ((0,), (neutral, neutral)):
            yield step(_within(bounds, draw(), neutral))


def _with_hue_turned(image: Image.Image, turn: float) -> Image.Image:
    if image.mode != "RGB":
        return image
    hue, *others = image.convert("HSV").split()
    turned = hue.point([(level + int(turn * 255)) % 256 for level in range(256)])
    return Image.merge("HSV", [turned, *others]).convert("RGB")


class _Reach(NamedTuple):
    """What the operations of RandAugment or TrivialAugment do at the greatest magnitude."""

    shear: float
    shift: tuple[float, float]
    degrees: float
    enhancement: float
    lost_bits: int


def _operation(change: specs.Warping, reach: _Reach, level: int, draw: _Draw) -> _Step:
    """One of the fourteen, at random."""
    share = level / specs.LEVELS
    sign = 1 if draw() < 0.5 else -1

    def amount(most: float) -> float:
        # It is rounded as in torch.linspace, since the last bit tips some pixels.
        most, step = float(np.float32(most)), float(np.float32(most) / specs.LEVELS)
        exact = step * level if 2 * level < specs.LEVELS else most - step * (specs.LEVELS - level)
        return sign * float(np.float32(exact))

    moves = [
        _transform(1, amount(reach.shear), 0, 0, 1, 0),
        _transform(1, 0, 0, amount(reach.shear), 1, 0),
        _transform(1, 0, int(amount(reach.shift[0])), 0, 1, 0),
        _transform(1, 0, 0, 0, 1, int(amount(reach.shift[1]))),
        _rotation(amount(reach.degrees)),
    ]
    kinds = (
        ImageEnhance.Brightness,
        ImageEnhance.Color,
        ImageEnhance.Contrast,
        ImageEnhance.Sharpness,
    )
    operations: list[_Step] = [
        lambda image: image,
        *(_move(change, each) for each in moves),
        *(_enhanced(kind, 1 + amount(reach.enhancement)) for kind in kinds),
        partial(ImageOps.posterize, bits=8 - round(share * reach.lost_bits)),
        partial(ImageOps.solarize, threshold=math.ceil(255 - 255 * level / specs.LEVELS)),
        ImageOps.autocontrast,
        ImageOps.equalize,
    ]
    return operations[int(draw() * len(operations))]
