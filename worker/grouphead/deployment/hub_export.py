"""Gives a fine-tuned hub model back in the layout that timm or transformers loads."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from grouphead.deployment.models import FrozenNet, Model
from grouphead.errors import InputError
from grouphead.formats.atomic import publish
from grouphead.formats.hub.repository import CONFIG, WEIGHTS, Repository
from grouphead.formats.hub.writing import Classifier, classifier_files, language_model_files
from grouphead.formats.tensor_files import Tensors, write_tensors

_SCORES, _UNTIED_HEAD = "scores", "lm_head.weight"


def original_part(model: Model) -> Model:
    """The model up to its scores. What a job added after them must have learnt nothing."""
    origin = model.net.made_from
    if origin is None or CONFIG not in origin.files:
        raise InputError(
            "only a run whose net.pretrained was a hub model can be exported to the hub's layout; "
            "use --to onnx"
        )
    layers = model.net.layers
    end = next((index + 1 for index, layer in enumerate(layers) if _SCORES in layer.top), 0)
    added = [
        layer.name
        for index, layer in enumerate(layers)
        if (model.weights or {}).get(layer.name) and (index >= end > 0 or not layer.param)
    ]
    if added:
        raise InputError(
            f'"{origin.source}" has no place for the weights of {", ".join(added)}, which the job '
            "added; use --to onnx"
        )
    if not end or (origin.head and origin.head not in (layer.name for layer in layers)):
        raise InputError(
            f'this net ends before the scores of "{origin.source}", and the library needs the '
            "whole model; use --to onnx"
        )
    net = model.net.model_copy(update={"layers": layers[:end]})
    return replace(model, net=net, outputs=(_SCORES,))


def hub_files(model: Model, frozen: FrozenNet, out: Path) -> dict[Path, Callable[[Path], None]]:
    """Each file, with what writes it."""
    origin = model.net.made_from
    assert origin is not None
    if out.is_dir() and Path(origin.source).is_dir() and out.samefile(origin.source):
        raise InputError(f'"{out}" holds the model that the run started from; choose another --out')
    original = Repository(origin.source, None, Path(origin.files[CONFIG]).parent)
    tensors = _tensors(frozen)
    if origin.task == "language":
        small = language_model_files(original, is_tied=_UNTIED_HEAD not in tensors)
    else:
        feed = model.feeds[model.main_input]
        if feed.from_images and feed.channel_order != "rgb":
            logging.getLogger("grouphead").warning(
                "the run took colours in the order BGR, but the library's preprocessing gives RGB; "
                "reverse the channels yourself"
            )
        classes = frozen.shapes[frozen.graph.named[_SCORES]][1]
        sample = frozen.shapes[frozen.graph.inputs[0]][1:]
        trained = Classifier(classes, frozen.classes[:classes], feed.transform, sample)
        small = classifier_files(original, trained)
    # The weights go first, since they are the likeliest to fill the disk.
    weights = partial(write_tensors, tensors=tensors, metadata={"format": "pt"})
    return {out / WEIGHTS: weights} | {
        out / name: writer_of(content) for name, content in small.items()
    }


def writer_of(content: bytes) -> Callable[[Path], None]:
    return lambda path: publish(path, content)


def _tensors(frozen: FrozenNet) -> Tensors:
    """The reader named each parameter by its key."""
    tensors: Tensors = {}
    for node, blobs in frozen.weights.items():
        tensors |= zip((param.name for param in node.spec.param), blobs, strict=True)
        if node.spec.type == "BatchNormalization":
            tensors[f"{node.name}.num_batches_tracked"] = np.zeros((), np.int64)
    return tensors
