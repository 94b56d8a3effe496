"""The forks' data layers that read a list of images, each with a mask."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from grouphead.layers.data import ImageData
from grouphead.layers.registry import register
from grouphead.spec.base import PositiveCount, Repeated, Upper
from grouphead.spec.data import Side, SourceSpec
from grouphead.spec.pairs import ImagePairsSource


class _PairData(ImageData):
    crop_height: Side = 0
    crop_width: Side = 0

    @model_validator(mode="after")
    def _has_one_crop(self) -> Self:
        if bool(self.crop_height) != bool(self.crop_width):
            raise ValueError("give both crop_height and crop_width, or neither")
        if self.crop_height and self.crop_size:
            raise ValueError("it has both crop_height and crop_size; keep one")
        if self.pad or self.resize:
            raise ValueError("pad and resize do not apply to masks; use new_height and new_width")
        return self

    def describe_source(self, tops: Sequence[str]) -> tuple[SourceSpec, Sequence[str]]:
        resize = (self.new_height, self.new_width) if self.new_height else ()
        crop = (self.crop_height or self.crop_size, self.crop_width or self.crop_size)
        spec = ImagePairsSource(
            format="image_pairs",
            root_folder=self.root_folder or None,
            is_color=self.is_color,
            channel_order=self.channel_order,
            crop=crop if any(crop) else None,
            mirror=self.mirror,
            **self._own_settings(),
            **self._shared_settings(resize=resize, antialias=False, crop_size=0, mirror=False),
        )
        return spec, ("data", "label", "data_dim")[: len(tops)]

    def _own_settings(self) -> dict[str, Any]:
        raise NotImplementedError


@register
class DenseImageData(_PairData):
    """Reads a list with an image and its mask on each line. From SegNet and ENet.

    The mask is the second top, and `label_divide_factor` makes it that many times smaller.
    """

    label_divide_factor: PositiveCount = 1

    @model_validator(mode="after")
    def _crops_whole_masks(self) -> Self:
        if self.label_divide_factor > 1 and (self.crop_size or self.crop_height):
            raise ValueError("a crop cannot be combined with label_divide_factor; remove one")
        if 0 < min(self.new_height, self.new_width) < self.label_divide_factor:
            raise ValueError("label_divide_factor leaves nothing of the mask; lower it")
        return self

    def _own_settings(self) -> dict[str, Any]:
        return {"mask_divisor": self.label_divide_factor}


@register
class ImageSegData(_PairData):
    """Reads a list of images, each with a label for all of its pixels. From DeepLab and PSPNet.

    By `label_type`, a line goes on with a mask (PIXEL), one class (IMAGE), or nothing. Each image
    is scaled by one of `scale_factors`, and padded to the crop's size with the mean and with
    `ignore_label`. A third top has each image's height and width, up to the crop's.
    """

    top_count: ClassVar = range(1, 4)
    label_type: Upper[Literal["NONE", "IMAGE", "PIXEL"]] = "IMAGE"
    ignore_label: Annotated[int, Field(ge=0, le=255)] = 255
    scale_factors: Repeated[Annotated[float, Field(gt=0, le=16)]] = ()

    @model_validator(mode="after")
    def _has_no_mean_file(self) -> Self:
        if self.mean_file:
            raise ValueError("it takes no mean_file; use mean_value")
        return self

    def _own_settings(self) -> dict[str, Any]:
        return {
            "labels": {"NONE": "none", "IMAGE": "number", "PIXEL": "classes"}[self.label_type],
            "ignore_label": self.ignore_label,
            "scale_factors": self.scale_factors,
            "pads": True,
            "centres": True,
            "gives_sizes": True,
        }


@register
class ImageLabelmapData(_PairData):
    """Reads a list with an image and its edge map on each line. From HED.

    The second top is 1 where the map is 128 or more, and 0 elsewhere.
    """

    @model_validator(mode="after")
    def _has_no_moving_mean(self) -> Self:
        if self.mean_file and (self.mirror or self.crop_size or self.crop_height):
            raise ValueError("a mean_file cannot be cropped or mirrored here; use mean_value")
        return self

    def _own_settings(self) -> dict[str, Any]:
        return {"labels": "edges"}
