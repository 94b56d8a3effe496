"""What a model's JSON files say, apart from the architectures' own settings."""

import logging
import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from grouphead.formats.hub.repository import CONFIG, PREPROCESSOR, Repository
from grouphead.spec.data import Transform

Size = Annotated[int, Field(ge=1, le=2**16)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Epsilon = Annotated[float, Field(ge=0)]

_Share = Annotated[float, Field(ge=0.1, le=2)]
_Deviation = Annotated[float, Field(ge=1e-6)]
_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_USUAL_PROCESSORS = {"resnet": "ConvNext", "convnext": "ConvNext", "vit": "ViT", "deit": "DeiT"}
_USUAL_PROCESSORS |= {"efficientnet": "EfficientNet"}
_USUAL_SIDES = {
    "ConvNext": (384, 384),
    "ViT": (224, 224),
    "DeiT": (256, 224),
    "EfficientNet": (346, 289),
}
"""Each image processor's `size` and `crop_size`, by how its name begins."""


class Config(BaseModel):
    """The keys that decide what a model computes. A Literal lists the values that are built."""

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, defer_build=True, protected_namespaces=()
    )

    @classmethod
    def read(cls, repository: Repository, name: str = CONFIG) -> Self:
        try:
            return cls.model_validate(repository.read_json(name))
        except ValidationError as error:
            fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "missing":
            raise repository.error(f'{name} has no "{key}"; copy it again')
        given = f'"{key}" is {fault["input"]!r:.60} in {name}'
        if fault["type"] in ("literal_error", "extra_forbidden"):
            raise repository.unsupported(f"{given}, which Grouphead does not build")
        raise repository.error(f"{given}; {fault['msg'][:1].lower()}{fault['msg'][1:]}")


class TimmImages(Config):
    input_size: tuple[Size, Size, Size] = (3, 224, 224)
    interpolation: Literal["bilinear", "bicubic"] = "bicubic"
    crop_pct: _Share | None = None
    crop_mode: Literal["center", "squash"] | None = None
    mean: tuple[float, ...] = _IMAGENET[0]
    std: tuple[_Deviation, ...] = _IMAGENET[1]

    def transform(self) -> Transform:
        _, height, width = self.input_size
        resize = [math.floor(side / (self.crop_pct or 0.875)) for side in (height, width)]
        if height != width:
            # A Transform's crop is square.
            resize = [height, width]
        elif self.crop_mode != "squash":
            resize = resize[:1]
        crop = height if height == width else 0
        transform = _transform(resize, crop, self.interpolation, 1 / 255, self.mean, self.std)
        return transform.model_copy(update={"centering": "even"})


class TimmArguments(Config):
    """What was given to `timm.create_model`. Those that only change shapes need no reading."""

    model_config = ConfigDict(extra="forbid")

    num_classes: Any = None
    in_chans: Any = None
    global_pool: str | None = None
    drop_rate: Rate = 0
    drop_path_rate: Rate = 0


class TimmConfig(Config):
    """The architecture is given only by its name."""

    architecture: str
    global_pool: str | None = None
    label_names: list[str] | dict[int, str] = []
    pretrained_cfg: TimmImages
    model_args: TimmArguments = Field(default_factory=TimmArguments)

    @model_validator(mode="before")
    @classmethod
    def _from_any_release(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The first releases wrote all the keys side by side."""
        images = given.get("pretrained_cfg", given)
        inner = images if isinstance(images, dict) else {}
        names = inner.get("label_names") or inner.get("labels") or []
        stated = {key: value for key, value in given.items() if value is not None}
        return {"label_names": names, "pretrained_cfg": images} | stated

    def require_pool(self, built: str, repository: Repository) -> None:
        for pool in {self.global_pool, self.model_args.global_pool} - {built, None}:
            raise repository.unsupported(
                f'"global_pool" is {pool!r} in {CONFIG}, but Grouphead builds {built!r}'
            )

    def class_names(self) -> tuple[str, ...]:
        names = self.label_names
        return tuple(names) if isinstance(names, list) else _in_order(names)


class TransformersConfig(Config):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id2label: dict[int, str] | None = None

    def class_names(self) -> tuple[str, ...]:
        names = _in_order(self.id2label or {})
        return () if all(name == f"LABEL_{i}" for i, name in enumerate(names)) else names


class _Sides(Config):
    shortest_edge: Size | None = None
    height: Size | None = None
    width: Size | None = None


class ImageProcessor(Config):
    """transformers' image processors. What the file leaves out depends on their class."""

    image_processor_type: str | None = None
    feature_extractor_type: str | None = None
    do_resize: bool = True
    size: Size | _Sides | None = None
    resample: Literal[0, 2, 3] | None = None
    crop_pct: _Share | None = None
    do_center_crop: bool | None = None
    crop_size: Size | _Sides | None = None
    do_rescale: bool = True
    rescale_factor: Annotated[float, Field(gt=0)] = 1 / 255
    rescale_offset: Literal[False] = False
    include_top: bool = True
    do_normalize: bool = True
    image_mean: tuple[float, ...] | float = 0.5
    image_std: tuple[_Deviation, ...] | _Deviation = 0.5

    def transform(self, repository: Repository) -> Transform:
        model_type = repository.read_json(CONFIG).get("model_type")
        usual = _USUAL_PROCESSORS.get(str(model_type), "")
        kind = self.image_processor_type or self.feature_extractor_type or usual
        usual_sides = next((v for start, v in _USUAL_SIDES.items() if kind.startswith(start)), None)
        if usual_sides is None:
            raise repository.unsupported(f'Grouphead does not know the image processor "{kind}"')
        resize = _sides(self.size, usual_sides[0])
        if kind.startswith("ConvNext"):
            crop, crops = [resize[0]] * 2, False
            resize = [int(crop[0] / (self.crop_pct or 0.875))] if crop[0] < 384 else crop
        else:
            crops = kind.startswith("DeiT") if self.do_center_crop is None else self.do_center_crop
            crop = _sides(self.crop_size, usual_sides[1]) if crops else resize
        if crops and crop[0] != crop[1]:
            raise repository.unsupported(f"the crop in {PREPROCESSOR} is not square")
        resample = (2 if kind.startswith("ViT") else 3) if self.resample is None else self.resample
        if resample == 0:
            logging.getLogger("grouphead").warning(
                f'model "{repository.source}" resizes by the nearest pixel, for which Grouphead '
                "has only the bilinear filter; its scores for an image will differ a little"
            )
        mean, std = (np.atleast_1d(each) for each in (self.image_mean, self.image_std))
        # EfficientNet's divides by the deviation once more.
        top = std if kind.startswith("EfficientNet") and self.include_top else 1
        return _transform(
            resize if self.do_resize else [],
            crop[0] if crop[0] == crop[1] and (self.do_resize or crops) else 0,
            "bicubic" if resample == 3 else "bilinear",
            self.rescale_factor if self.do_rescale else 1,
            mean if self.do_normalize else [0],
            (std if self.do_normalize else np.ones(1)) * top,
        )


def processor_transform(repository: Repository) -> Transform | None:
    """What preprocessor_config.json does to an image, if there is one."""
    if not (repository.folder / PREPROCESSOR).exists():
        return None
    return ImageProcessor.read(repository, PREPROCESSOR).transform(repository)


def _sides(size: int | _Sides | None, default: int) -> list[int]:
    if not isinstance(size, _Sides):
        return [size or default] * 2
    return [each or size.shortest_edge or default for each in (size.height, size.width)]


def _transform(
    resize: list[int],
    crop: int,
    interpolation: str,
    rescale: float,
    mean: Iterable[float],
    std: Iterable[float],
) -> Transform:
    return Transform.model_validate(
        {
            "resize": resize,
            "crop_size": crop,
            "interpolation": interpolation,
            "mean_value": [float(each / rescale) for each in mean],
            "scale": [float(rescale / each) for each in std] or [1],
        }
    )


def _in_order(names: dict[int, str]) -> tuple[str, ...]:
    return tuple(names.get(index, str(index)) for index in range(len(names)))
