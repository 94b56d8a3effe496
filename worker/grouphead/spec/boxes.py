"""How images with boxes are sampled and changed, under the names of Caffe's SSD fork."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from grouphead.spec.base import Count, Repeated, Spec, Upper
from grouphead.spec.data import LmdbSource, Side

BOXES = "boxes"
"""A source's blob with each sample's boxes, padded to one length."""

_Chance = Annotated[float, Field(ge=0)]
_Amount = Annotated[float, Field(ge=0)]
_Scale = Annotated[float, Field(gt=0, le=1)]
_Ratio = Annotated[float, Field(gt=0)]


def _require_order(spec: Spec, *pairs: tuple[str, str]) -> None:
    for low, high in pairs:
        if getattr(spec, low) > getattr(spec, high):
            raise ValueError(f"{low} is above {high}; lower it")


class Sampler(Spec):
    """Draws a window. Its area is the square of a scale, as a share of the image's."""

    min_scale: _Scale = 1
    max_scale: _Scale = 1
    min_aspect_ratio: _Ratio = 1
    max_aspect_ratio: _Ratio = 1

    @model_validator(mode="after")
    def _rises(self) -> Self:
        _require_order(self, ("min_scale", "max_scale"), ("min_aspect_ratio", "max_aspect_ratio"))
        return self


class SampleConstraint(Spec):
    """What a window must share with at least one box."""

    min_jaccard_overlap: float | None = None
    max_jaccard_overlap: float | None = None
    min_sample_coverage: float | None = None
    max_sample_coverage: float | None = None
    min_object_coverage: float | None = None
    max_object_coverage: float | None = None


class BatchSampler(Spec):
    """Offers the first `max_sample` of `max_trials` windows that meet the constraint."""

    use_original_image: bool = True
    sampler: Sampler = Field(default_factory=Sampler)
    sample_constraint: SampleConstraint = Field(default_factory=SampleConstraint)
    max_sample: Count | None = None
    max_trials: Annotated[int, Field(ge=0, le=10_000)] = 100


class EmitConstraint(Spec):
    """Keeps a box whose centre is in the window, or more than `emit_overlap` of its area."""

    emit_type: Upper[Literal["CENTER", "MIN_OVERLAP"]] = "CENTER"
    emit_overlap: float = 0


class Warp(Spec):
    """Resizes by one of `interp_mode`, chosen at random. The fork's WARP reads no other field."""

    height: Annotated[Side, Field(ge=1)]
    width: Annotated[Side, Field(ge=1)]
    interp_mode: Repeated[Upper[Literal["LINEAR", "AREA", "NEAREST", "CUBIC", "LANCZOS4"]]] = ()
    resize_mode: Upper[Literal["WARP"]] = "WARP"
    prob: float = 1
    pad_mode: Upper[Literal["CONSTANT", "MIRRORED", "REPEAT_NEAREST"]] = "CONSTANT"
    pad_value: Repeated[float] = ()
    height_scale: Count = 0
    width_scale: Count = 0


class Distortion(Spec):
    """Changes of colour, each with its own chance. A full turn of hue is 180."""

    brightness_prob: _Chance = 0
    brightness_delta: _Amount = 0
    contrast_prob: _Chance = 0
    contrast_lower: _Amount = 0
    contrast_upper: _Amount = 0
    hue_prob: _Chance = 0
    hue_delta: _Amount = 0
    saturation_prob: _Chance = 0
    saturation_lower: _Amount = 0
    saturation_upper: _Amount = 0
    random_order_prob: _Chance = 0

    @model_validator(mode="after")
    def _rises(self) -> Self:
        _require_order(
            self, ("contrast_lower", "contrast_upper"), ("saturation_lower", "saturation_upper")
        )
        return self


class Expansion(Spec):
    """Puts the image on a canvas of the mean colour, up to so many times as high and wide."""

    prob: _Chance = 1
    max_expand_ratio: Annotated[float, Field(ge=1, le=16)] = 1


class BoxAugmentation(Spec):
    """What is done to an image and its boxes, in this order, before the usual transform."""

    distort_param: Distortion | None = None
    expand_param: Expansion | None = None
    batch_sampler: Repeated[BatchSampler] = ()
    emit_constraint: EmitConstraint | None = None
    resize_param: Warp | None = None


class AnnotatedSource(LmdbSource):
    """A database of AnnotatedDatum messages. Only a data layer describes one."""

    boxes: BoxAugmentation
