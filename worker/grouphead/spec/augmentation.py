"""The items of a source's `augment`. Their settings and defaults are torchvision's."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from grouphead.spec.base import Lower, Repeated, Spec

LEVELS = 30
"""The greatest magnitude of RandAugment and TrivialAugment."""

MOST_OPERATIONS = 8

_Number = TypeVar("_Number")
_Kind = TypeVar("_Kind")


def _rising(bounds: tuple[float, ...]) -> tuple[float, ...]:
    if bounds[0] > bounds[-1]:
        raise ValueError("the first number is above the second; write the least first")
    return bounds


def _reaching(bounds: tuple[float, ...]) -> tuple[float, ...]:
    if len(bounds) == 1 and bounds[0] < 0:
        raise ValueError("one number reaches both ways; drop its sign, or give a least and a most")
    return _rising(bounds)


_Bounds = Annotated[tuple[_Number, ...], Field(min_length=2, max_length=2), AfterValidator(_rising)]
_OneOrTwo = Annotated[Repeated[_Number], Field(min_length=1, max_length=2)]
_Reach = Annotated[_OneOrTwo[_Number], AfterValidator(_reaching)]
"""How far a setting may go to either side, or its least and greatest value."""

_Share = Annotated[float, Field(ge=0, le=1)]
_Area = Annotated[float, Field(gt=0, le=1)]
_Ratio = Annotated[float, Field(ge=0.01, le=100)]
_Degrees = Annotated[float, Field(ge=-360, le=360)]
_Factor = Annotated[float, Field(ge=0, le=100)]
_Float32 = Annotated[float, Field(gt=-3.4e38, lt=3.4e38)]


class _Item(Spec):
    """A number or a range in place of the settings gives those in `short`, and a word `usual`."""

    short: ClassVar[tuple[str, ...]] = ("probability",)
    usual: ClassVar[dict[str, Any]] = {}

    @classmethod
    def _spelt_out(cls, value: Any) -> dict[str, Any]:
        return dict.fromkeys(cls.short, value)

    @model_validator(mode="before")
    @classmethod
    def _from_short_form(cls, given: Any) -> Any:
        if given is True:
            return cls.usual
        return given if isinstance(given, dict | Spec) else cls._spelt_out(given)


class RandomResizedCrop(_Item):
    """Cuts a box at random, and resizes it to `crop_size`.

    `scale` bounds the box's share of the image's area, and `ratio` its width over its height.
    """

    scale: _Bounds[_Area] = (0.08, 1)
    ratio: _Bounds[_Ratio] = (3 / 4, 4 / 3)

    @classmethod
    def _spelt_out(cls, value: Any) -> dict[str, Any]:
        return {"scale": value if isinstance(value, list | tuple) else (value, 1)}


class Change(_Item):
    """A random change to an image's own pixels. Masks follow one that `moves` them."""

    moves: ClassVar[bool] = True
    recolours: ClassVar[bool] = False

    probability: _Share = 1


class VerticalFlip(Change):
    probability: _Share = 0.5


class Warping(Change):
    """`fill` is the pixel value of the corners that come into view."""

    interpolation: Lower[Literal["nearest", "bilinear", "bicubic"]] = "nearest"
    fill: Annotated[int, Field(ge=0, le=255)] = 0


class Rotation(Warping):
    """Turns the image anticlockwise."""

    short = ("degrees",)

    degrees: _Reach[_Degrees] = (15,)


class Affine(Warping):
    """Turns the image clockwise, shears and scales it about its centre, and shifts it."""

    short = ("degrees",)
    usual: ClassVar = {"degrees": 15, "translate": 0.1, "scale": (0.9, 1.1)}

    degrees: _Reach[_Degrees] = (0,)
    translate: _OneOrTwo[_Share] = (0,)
    scale: _Bounds[_Ratio] = (1, 1)
    shear: _Reach[Annotated[float, Field(gt=-90, lt=90)]] = (0,)


class ColorJitter(Change):
    short = ("brightness", "contrast", "saturation")
    usual: ClassVar = dict.fromkeys(short, 0.4)
    moves, recolours = False, True

    brightness: _Reach[_Factor] = (0,)
    contrast: _Reach[_Factor] = (0,)
    saturation: _Reach[_Factor] = (0,)
    hue: _Reach[Annotated[float, Field(ge=-0.5, le=0.5)]] = (0,)


class RandAugment(Warping):
    short = ("magnitude",)
    recolours = True

    magnitude: Annotated[int, Field(ge=0, le=LEVELS)] = 9
    num_ops: Annotated[int, Field(ge=1, le=MOST_OPERATIONS)] = 2


class TrivialAugment(Warping):
    recolours = True


class Erasing(_Item):
    """Sets a box to `value`, after the mean and the scale. `ratio` is its height over its width."""

    probability: _Share = 0.5
    scale: _Bounds[_Area] = (0.02, 0.33)
    ratio: _Bounds[_Ratio] = (0.3, 3.3)
    value: _Float32 = 0


class Mix(_Item):
    """Each batch draws a sample's own share from Beta(`alpha`, `alpha`). An `alpha` of 0 is off."""

    short = ("alpha",)

    alpha: Annotated[float, Field(ge=0, le=1e6)] = 1
    probability: _Share = 1


_Optional = Annotated[
    _Kind | None, BeforeValidator(lambda given: None if given is False else given)
]


class Augmentation(Spec):
    """An item of `augment`: a name, or a name with one number or with its settings."""

    random_resized_crop: _Optional[RandomResizedCrop] = None
    mirror: bool = False
    vertical_flip: _Optional[VerticalFlip] = None
    rotation: _Optional[Rotation] = None
    affine: _Optional[Affine] = None
    color_jitter: _Optional[ColorJitter] = None
    rand_augment: _Optional[RandAugment] = None
    trivial_augment: _Optional[TrivialAugment] = None
    erasing: _Optional[Erasing] = None
    mixup: _Optional[Mix] = None
    cutmix: _Optional[Mix] = None

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, given: Any) -> Any:
        given = {given: None} if isinstance(given, str) else given
        # An item that was stored whole has a value for mirror, and null for what it lacks.
        if not isinstance(given, dict) or isinstance(given.get("mirror"), bool):
            return given
        if "horizontal_flip" in given:
            raise ValueError("a horizontal flip is called mirror; write that")
        return {name: True if value is None else value for name, value in given.items()}


def in_effect(augment: Sequence[Augmentation], kind: type[_Kind]) -> dict[str, _Kind]:
    """The items of one kind by name, in the order written, less those that never act."""
    return {
        name: item
        for each in augment
        for name, item in each
        if isinstance(item, kind)
        and 0 not in (vars(item).get("probability"), vars(item).get("alpha"))
    }
