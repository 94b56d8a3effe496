"""Spells out a job that starts from a pretrained model.

The model's layers and a loss become the job's net, its weights a file of ours, and its
preprocessing the data's transform. From there on it is a job like any other, so that neither the
hosts nor the output folder need the model's own files.
"""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from grouphead.errors import InputError
from grouphead.formats.data_paths import resolve_data
from grouphead.formats.label_tables import moved_class
from grouphead.formats.net_files import SearchPath, net_document
from grouphead.formats.pretrained import (
    once,
    open_pretrained,
    with_classes,
    with_layers,
    with_settings,
)
from grouphead.formats.pretrained_model import Pretrained
from grouphead.formats.weights import Weights, write_weights
from grouphead.host.data_cache import remove_unused
from grouphead.host.environment import cache_folder
from grouphead.spec.base import Origin
from grouphead.spec.data import IGNORE_LABEL, DataSpec, TextSource, Transform
from grouphead.spec.documents import Document, from_python
from grouphead.spec.validation import validate

_CACHE = "pretrained-v1"
_WITH_COLOURS = ("image_folder", "image_list", "image_mask", "leveldb", "lmdb", "tar")


def spell_out(job: Document, net: Document, search: SearchPath) -> Document:
    """`net` is the job's, as a mapping with `pretrained`."""
    spec, model = open_pretrained(net, search.folder)
    if isinstance(job.value.get("data"), dict):
        job = job.with_item("data", _with_model_defaults(job.at("data"), model, spec.preprocess))
    origin = job.origin.at("data")
    data = validate(DataSpec, job.value.get("data") or {}, origin)
    if model.has_positions:
        _require_its_size(model, data, origin)
    train = resolve_data(data, origin, search).train
    has_masks, classes = train is not None and train.format == "image_mask", spec.classes
    # A last convolution may as well give a picture, so only masks tell that it gives classes.
    scores_classes = model.task == "classify" or (has_masks and spec.layers is None)
    if classes is None and model.head and scores_classes:
        classes = len(getattr(train, "classes", ()) or getattr(train, "mask_values", ())) or None
    if classes is not None:
        model = with_classes(model, classes, net.origin.locate("classes"))
    moved = moved_class(model.class_names, getattr(train, "classes", ()))
    if moved and not job.value.get("weights"):
        logging.getLogger("grouphead").warning(f"the model was trained on other classes: {moved}")
    _note_surprises(model, data)
    if spec.layers is None:
        layers = from_python(_loss_layers(model, has_masks, net), net.origin.at("pretrained"))
    else:
        layers = net.at("layers")
    model = with_layers(model, layers)
    job = job.with_item("net", net_document(with_settings(model.net, spec, net.origin)))
    return _with_weights(job, model.weights, net.origin.at("pretrained"))


def _note_surprises(model: Pretrained, data: DataSpec) -> None:
    warn = logging.getLogger("grouphead").warning
    if model.fixed_scalars:
        names = ", ".join(f'"{name}"' for name in model.fixed_scalars[:3])
        warn(
            f"the model's weights of a single value do not train ({names}"
            f"{', ...' * bool(model.fixed_scalars[3:])}); if they should, give each a value for "
            "every channel before you export it"
        )
    for source in (data.train, data.test_source) if model.normalizes else ():
        given = source.transform if source else Transform()
        if any(given.mean_value) or given.mean_file or given.scale != Transform().scale:
            warn(
                "the model has its run's mean and scale inside, so the data is normalised twice; "
                "remove them from the transform"
            )
            break


def _require_its_size(model: Pretrained, data: DataSpec, origin: Origin) -> None:
    """The layer that adds the positions would object too, but cannot say what to change."""
    own = tuple(model.net.layers[0].options["shape"])
    for phase, source in (("train", data.train), ("test", data.test_source)):
        if isinstance(source, TextSource) and source.length > own[-1]:
            raise InputError(
                f"length is {source.length}, but the model has only {own[-1]} positions; "
                "give that many or fewer",
                origin.locate(phase, "length"),
            )
        if source is not None and len(own) == 4:
            crop, resize = source.transform.crop_size, source.transform.resize
            size = (crop, crop) if crop else resize
            if len(size) == 2 and size != own[2:]:
                raise InputError(
                    f"the transform gives images of {size[0]} x {size[1]}, but this model takes "
                    f"only {own[2]} x {own[3]}; remove its resize and crop_size",
                    origin.locate(phase, "transform"),
                )


def _loss_layers(model: Pretrained, has_masks: bool, net: Document) -> list[dict[str, Any]]:
    makers = {top: layer for layer in model.net.layers for top in layer.top}
    # The loss takes a softmax itself. Our own exports give the scores both before and after one.
    scores, *others = dict.fromkeys(
        makers[name].bottom[0] if makers[name].type in ("Softmax", "Split") else name
        for name in model.outputs
    )
    if others:
        raise net.error(
            f"the model has several outputs ({', '.join(model.outputs)}), so it is not clear what "
            "to train; add a loss under layers",
            "pretrained",
        )
    last = makers[scores]
    if last.type == "Sigmoid" or last.options.get("num_output") == 1:
        raise net.error(
            f"the model {'ends in a sigmoid' if last.type == 'Sigmoid' else 'gives a single score'}"
            ", which a softmax loss does not suit; add a loss under layers, such as "
            + (
                f'SigmoidCrossEntropyLoss on the blob "{last.bottom[0]}"'
                if last.type == "Sigmoid"
                else "SigmoidCrossEntropyLoss or EuclideanLoss"
            ),
            "pretrained",
        )
    scores = "scores" if model.outputs == ("scores",) else scores
    common: dict[str, Any] = {"bottom": [scores, "label"]}
    common |= {"axis": 2} if model.task == "language" else {}
    common |= {"ignore_label": IGNORE_LABEL} if has_masks else {}
    score = {"name": "confusion", "type": "Confusion"} if has_masks else {}
    return [
        {"name": "loss", "type": "SoftmaxWithLoss"} | common,
        {"name": "accuracy", "type": "Accuracy", "phase": "test"} | score | common,
    ]


def _with_model_defaults(data: Document, model: Pretrained, preprocess: bool) -> Document:
    order = model.own_channel_order or "rgb"
    for phase in ("train", "test"):
        written = data.value.get(phase)
        if not isinstance(written, dict):
            continue
        source, kind = data.at(phase), str(written.get("format")).lower()
        if kind == "text":
            if "tokenizer" not in written:
                tokenizer = Document(_tokenizer(model, source), source.origin.with_parts({}))
                source = source.with_item("tokenizer", tokenizer)
        elif "split" not in written or "transform" in written:
            if kind in _WITH_COLOURS and "channel_order" not in written:
                source = source.with_item("channel_order", Document(order))
            if preprocess and model.preprocessing:
                if written.get("is_color") is False and len(model.preprocessing.mean_value) == 3:
                    raise source.error(
                        "the model takes colour pictures; remove is_color, and grey ones are read "
                        "as such too",
                        "is_color",
                    )
                source = _with_preprocessing(source, model.preprocessing, data)
        data = data.with_item(phase, source)
    return data


def _tokenizer(model: Pretrained, source: Document) -> str:
    if "tokenizer.json" not in model.files:
        raise source.error(
            "the model has no tokenizer.json, and bytes are not what it learnt from; name its "
            "tokenizer.json as tokenizer"
        )
    assert model.net.made_from is not None
    return model.net.made_from.files["tokenizer.json"]


def _with_preprocessing(source: Document, own: Transform, data: Document) -> Document:
    """Test data that names no transform is seen as the training data is."""
    written = source.at("transform") if source.value.get("transform") is not None else None
    train = data.value.get("train")
    if written is None and isinstance(train, dict) and train.get("transform") is not None:
        written = data.at("train").at("transform")
    written = written or Document({}, source.origin.with_parts({}))
    given = validate(Transform, written.value, written.origin)
    defaults = own.model_dump(mode="json", exclude_defaults=True) | _sizes(own, given)
    if given.mean_file:
        defaults.pop("mean_value", None)
    return source.with_item("transform", Document(defaults | written.value, written.origin))


def _sizes(own: Transform, given: Transform) -> dict[str, Any]:
    """One size that the job gives changes the other in proportion. A height and width are final."""
    sides = set(own.resize)
    # Even a model that sees the whole picture needs a size for random crops.
    crop = own.crop_size or (own.resize[0] if len(sides) == 1 else 0)
    if "resize" in given.model_fields_set:
        if len(given.resize) == 2 and len(set(given.resize)) == 1:
            # It cuts nothing off, and gives random crops their size.
            return {"crop_size": given.resize[0]}
        if len(given.resize) != 1 or len(sides) != 1:
            return {"crop_size": crop if not given.resize else 0}
        return {"crop_size": round(given.resize[0] * crop / own.resize[0])}
    if given.crop_size and crop:
        return {"resize": [round(side * given.crop_size / crop) for side in own.resize]}
    return {"crop_size": crop}


def _with_weights(job: Document, weights: Weights, origin: Origin) -> Document:
    """The job's own `weights` come later, and so replace the model's."""
    if not weights:
        return job
    # The model is remembered for as long as this key, so its arrays keep their ids.
    key = tuple((name, *map(id, blobs)) for name, blobs in weights.items())
    files = [Document(str(once(key, lambda: _cached(weights, origin))), origin)]
    if (given := job.value.get("weights")) is not None:
        own = job.at("weights")
        files += [own.at(i) for i in range(len(given))] if isinstance(given, list) else [own]
    origins = {str(index): each.origin for index, each in enumerate(files)}
    listed = Document([each.value for each in files], origin.with_parts(origins))
    return job.with_item("weights", listed)


def _cached(weights: Weights, origin: Origin) -> Path:
    """The file is named by its content, so the same model is stored and uploaded as the same."""
    digest = hashlib.sha256()
    for name, blobs in weights.items():
        digest.update(ascii((name, [blob.shape for blob in blobs])).encode())
        for blob in blobs:
            digest.update(np.ascontiguousarray(blob, np.float32).reshape(-1).data)
    try:
        path = cache_folder(_CACHE) / f"{digest.hexdigest()[:32]}.safetensors"
        if path.exists():
            with suppress(OSError):
                os.utime(path)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            remove_unused(path.parent)
            write_weights(path, weights)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"cannot store the model's weights: {error}; set GROUPHEAD_CACHE_DIR to a folder that "
            "has room",
            origin.locate(),
        ) from None
    return path.absolute()
