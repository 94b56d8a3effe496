"""A model's JSON files, brought up to date with its new head and with how it was trained."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grouphead.formats.hub.configs import (
    ImageProcessor,
    TimmConfig,
    TimmImages,
    processor_transform,
)
from grouphead.formats.hub.repository import CONFIG, PREPROCESSOR, Repository
from grouphead.spec.data import Transform

_Json = dict[str, Any]

_VALUES = {"mean_value", "scale"}
_GEOMETRY = Transform.model_fields.keys() - _VALUES - {"mirror", "centering"}
_LABEL_KEYS = ("label_names", "label_descriptions", "label_offset", "labels")


@dataclass(frozen=True)
class Classifier:
    """`names` may be fewer than `classes`. `sample` is the shape that `transform` gives."""

    classes: int
    names: Sequence[str]
    transform: Transform
    sample: Sequence[int]

    def all_names(self) -> list[str]:
        return [*self.names, *(f"LABEL_{i}" for i in range(len(self.names), self.classes))]


def classifier_files(original: Repository, model: Classifier) -> dict[str, bytes]:
    config = original.read_json(CONFIG)
    if "architecture" in config:
        return _encoded(original, {CONFIG: _timm_config(config, model)})
    names = config.get("id2label") or {}
    if model.names or len(names) != model.classes:
        names = dict(enumerate(model.all_names()))
    config = _without(config, ("num_labels", "_num_labels"))
    config |= {"id2label": names, "label2id": {name: int(i) for i, name in names.items()}}
    changed = {CONFIG: _with_head(config, "ForImageClassification")}
    if not _is_same(processor_transform(original), model):
        changed[PREPROCESSOR] = written = _processor(model)
        _note_difference(ImageProcessor.model_validate(written).transform(original), model)
    return _encoded(original, changed)


def language_model_files(original: Repository, is_tied: bool) -> dict[str, bytes]:
    config = original.read_json(CONFIG) | ({} if is_tied else {"tie_word_embeddings": False})
    return _encoded(original, {CONFIG: _with_head(config, "LMHeadModel")})


def _with_head(config: _Json, ending: str) -> _Json:
    """The model may have been saved with no head, or in half precision."""
    classes = [
        name if ending in name else name.removesuffix("Model") + ending
        for name in config.get("architectures") or ()
    ]
    types = {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    return config | types | ({"architectures": classes} if classes else {})


def _timm_config(config: _Json, model: Classifier) -> _Json:
    parsed = TimmConfig.model_validate(_without(config, ["model_args"]))
    if "pretrained_cfg" not in config:
        config = {"architecture": parsed.architecture, "pretrained_cfg": config}
    images, count = config["pretrained_cfg"], {"num_classes": model.classes}
    if model.names or model.classes != config.get("num_classes", images.get("num_classes")):
        config, images = _without(config, _LABEL_KEYS), _without(images, _LABEL_KEYS)
        config |= {"label_names": model.all_names()} if model.names else {}
    if not _is_same(parsed.pretrained_cfg.transform(), model):
        images = _without(images, ("test_input_size", "test_crop_pct")) | _timm_images(model)
        _note_difference(TimmImages.model_validate(images).transform(), model)
    if "num_classes" in (config.get("model_args") or ()):
        config |= {"model_args": config["model_args"] | count}
    return config | count | {"pretrained_cfg": images | count}


def _timm_images(model: Classifier) -> _Json:
    spec = model.transform
    mean, std = _statistics(model)
    return {
        "input_size": list(model.sample),
        "interpolation": spec.interpolation,
        "crop_pct": _crop_share(spec),
        "crop_mode": "center" if len(spec.resize) == 1 else "squash",
        "mean": mean,
        "std": std,
    }


def _processor(model: Classifier) -> _Json:
    """Whichever of transformers' image processors resizes as the run did."""
    spec, (mean, std) = model.transform, _statistics(model)
    sample = dict(zip(("height", "width"), model.sample[1:], strict=True))
    whole = dict(zip(sample, spec.resize, strict=True)) if len(spec.resize) == 2 else sample
    settings: _Json
    if len(spec.resize) == 1:
        kind = "ConvNext"
        settings = {"size": {"shortest_edge": sample["height"]}, "crop_pct": _crop_share(spec)}
    elif whole == sample:
        kind, settings = "ViT", {"size": sample}
    else:
        kind, settings = "DeiT", {"size": whole, "crop_size": sample}
    return settings | {
        "image_processor_type": f"{kind}ImageProcessor",
        "resample": 3 if spec.interpolation == "bicubic" else 2,
        "image_mean": mean,
        "image_std": std,
    }


def _crop_share(spec: Transform) -> float:
    """Both libraries divide the crop's size by it, and round down."""
    if not (spec.resize and spec.crop_size):
        return 1.0
    share = min(max(spec.crop_size / spec.resize[0], 0.1), 2)
    return share if spec.crop_size / share >= spec.resize[0] else math.nextafter(share, 0)


def _statistics(model: Classifier) -> tuple[list[float], list[float]]:
    """The mean and the deviation of each channel, for values from 0 to 1."""
    mean, scale = _per_channel(model.transform, model.sample[0])
    return (mean / 255).round(9).tolist(), (1 / (255 * scale)).round(9).tolist()


def _per_channel(spec: Transform, channels: int) -> Any:
    return np.array([np.resize(each, channels) for each in (spec.mean_value or 0, spec.scale)])


def _is_same(stated: Transform | None, model: Classifier) -> bool:
    if stated is None:
        return False
    both = (stated, model.transform)
    sizes = [each.model_dump(include=_GEOMETRY) for each in both]
    if not model.transform.resize:
        # Images of the model's own size come through either unchanged.
        is_whole = set(stated.resize) == set(model.sample[1:]) and not model.transform.crop_size
        sizes[0] |= sizes[1] | {"mean_file": None, "pad": 0} if is_whole else {}
    numbers = [_per_channel(each, model.sample[0]) for each in both]
    return sizes[0] == sizes[1] and np.allclose(numbers[0], numbers[1], rtol=1e-5, atol=0)


def _note_difference(written: Transform, model: Classifier) -> None:
    if not _is_same(written, model):
        used = model.transform.model_dump(
            mode="json", exclude_defaults=True, include=_GEOMETRY | _VALUES
        )
        logging.getLogger("grouphead").warning(
            "the library's own preprocessing cannot do what the run's transform did, so prepare "
            f"images yourself: {json.dumps(used)}"
        )


def _without(config: _Json, keys: Sequence[str]) -> _Json:
    return {key: value for key, value in config.items() if key not in keys}


def _encoded(original: Repository, changed: dict[str, _Json]) -> dict[str, bytes]:
    files = {name: path.read_bytes() for name, path in original.small_files().items()}
    return files | {name: f"{json.dumps(v, indent=2)}\n".encode() for name, v in changed.items()}
