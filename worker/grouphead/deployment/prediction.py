"""Runs a model on samples, a batch at a time."""

import io
import itertools
import logging
import os
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from grouphead.data.sources.base import Batch
from grouphead.deployment import net_cache
from grouphead.deployment.labels import (
    are_pixels,
    as_csv,
    choose_classes,
    class_scores,
    named_classes,
)
from grouphead.deployment.models import Model, SampleShapes, open_model, unwritable
from grouphead.deployment.samples import Inputs, Samples, open_samples
from grouphead.errors import InputError
from grouphead.formats.atomic import publish
from grouphead.ir.shapes import Shape, describe
from grouphead.runtime.net import Net, forget_passes
from grouphead.spec.files import StrPath, expand_path

_VALUES_PER_BATCH = 2**22
_MOST_SAMPLES = 256

_Tell = Callable[[int], None]
"""Is told how many samples are done."""


def predict(
    model: StrPath,
    inputs: Inputs,
    *,
    weights: StrPath | None = None,
    out: StrPath | None = None,
    labels: bool = False,
    blobs: Sequence[str] = (),
    device: str = "auto",
    batch_size: int | None = None,
    shape: SampleShapes | None = None,
    transform: Mapping[str, Any] | None = None,
    stage: str | Sequence[str] = (),
    level: int | None = None,
    channel_order: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> dict[str, NDArray[Any]]:
    """Each output blob for all the samples, which are transformed as the model's test data was.

    `model` is an output folder, a net file, a pretrained model, or a Caffe2 predict net whose init
    net is `weights`. `stage` adds to the net's stages, and `level` replaces its level.
    For images the result also has `files`, and `classes` if the model's have names. It is saved at
    `out` as npz. `progress` is told how many samples are done, and how many there are.

    With `labels`, or an `out` that ends in .csv, the blobs give way to each sample's `label`,
    `class` and `probability`. For a segmentation net, `out` may be a folder, which gets a PNG for
    each image. The result then lists those as `masks`. A new folder's name ends in "/", unless the
    model was trained on the format `image_mask`.

    The net is kept for later calls, until its files change or `clear_predict_cache` is called.
    """
    if batch_size is not None and batch_size < 1:
        raise InputError(f"batch_size is {batch_size}; use 1 or more")
    if channel_order not in (None, "bgr", "rgb"):
        raise InputError(f'unknown channel order "{channel_order}"; use "bgr" or "rgb"')
    paths = [expand_path(each) for each in (model, weights) if each is not None]
    choices = blobs, shape, transform, stage, level
    settings = _spelt_out(list(choices))
    key = (*map(os.path.abspath, paths), _current_folder(), device, os.getpid(), settings)
    load = partial(net_cache.load, key, paths, partial(open_model, model, weights, *choices))
    loaded = net_cache.take(key) or load()
    opened = loaded.model
    samples = open_samples(inputs, opened, channel_order)
    target = None if out is None else expand_path(out)
    ending = "" if target is None else target.suffix.lower()
    labels = labels or ending == ".csv"
    scores = class_scores(opened) if labels or ending == ".png" else opened.scores
    may_be_masks = out is not None and scores and not labels and _suits_masks(out, opened)
    if target is not None and not may_be_masks:
        opened.prepare_to_write([target], samples.files)
    batches = None
    if loaded.net is not None:
        with suppress(InputError):
            batches = _fitted(opened, samples, batch_size, partial(_restart, loaded.net))
        if batches is None:
            # Untrained weights take their shapes from the samples. Otherwise this gives the error.
            loaded = load()
    if batches is None:
        batches = _fitted(opened, samples, batch_size, partial(_build, loaded, device))
    assert loaded.net is not None
    net, feed = loaded.net, opened.feeds[opened.main_input]
    if target and scores and may_be_masks:
        batches = itertools.chain([first := next(batches)], batches)
        sample = net.forward(first, blobs=[scores.blob])[scores.blob]
        forget_passes(net)
        if not (may_be_masks := are_pixels(sample, scores)) and ending == ".png":
            raise InputError(
                f'"{scores.blob}" is {describe(sample.shape)}, and so no mask; give --out a .csv '
                "or an .npz file"
            )
        if not may_be_masks:
            opened.prepare_to_write([target], samples.files)
    tell = partial(_tell, progress, len(samples))
    if target and may_be_masks:
        results = _masks(net, opened, samples, target, tell)
    elif labels:
        results = _labels(net, opened, samples, batches, tell)
    else:
        results = _blobs(net, opened, samples, batches, tell)
    net_cache.keep(loaded)
    texts = {"files": samples.names, "classes": feed.classes}
    results |= {key: np.array(each) for key, each in texts.items() if each and key not in results}
    if target is not None and not may_be_masks:
        try:
            publish(target, as_csv(results) if ending == ".csv" else _as_npz(results))
        except OSError as error:
            raise unwritable(target, error) from None
    return results


def _suits_masks(out: StrPath, model: Model) -> bool:
    """For other models a bare name is that of an npz file, as it was in release 0.1.0."""
    path = expand_path(out)
    if path.is_dir() or path.suffix.lower() == ".png":
        return True
    is_folder = os.fspath(out).endswith("/") or (model.from_mask_files and not path.suffix)
    return is_folder and not path.exists()


def _tell(progress: Callable[[int, int], None] | None, total: int, done: int) -> None:
    if progress:
        progress(done, total)


def _blobs(
    net: Net, model: Model, samples: Samples, batches: Iterator[Batch], tell: _Tell
) -> dict[str, NDArray[Any]]:
    pieces: dict[str, list[NDArray[Any]]] = {name: [] for name in model.outputs}
    tables = {
        top
        for layer in model.net.layers
        for top in layer.top
        if layer.type.lower() == "detectionoutput" and top in pieces
    }
    done = 0
    for batch in batches:
        results = net.forward(batch, blobs=model.outputs)
        for name in pieces:
            pieces[name].append(_found(results[name], done) if name in tables else results[name])
        tell(done := done + len(batch[model.main_input]))
    results = {
        name: np.concatenate(each) if name in tables else _joined(name, each, len(samples))
        for name, each in pieces.items()
    }
    _report_nans(samples, results)
    return results


def _labels(
    net: Net, model: Model, samples: Samples, batches: Iterator[Batch], tell: _Tell
) -> dict[str, NDArray[Any]]:
    """The scores are let go after each batch, so any number of samples fits in memory."""
    scores, pieces, done = class_scores(model), [], 0
    for batch in batches:
        values, count = net.forward(batch, blobs=[scores.blob]), len(batch[model.main_input])
        pieces.append(choose_classes(values[scores.blob], count, scores))
        tell(done := done + count)
    results = named_classes(np.concatenate(pieces), model.feeds[model.main_input].classes)
    _report_nans(samples, {scores.blob: results["probability"]})
    return results


def _masks(
    net: Net, model: Model, samples: Samples, out: Path, tell: _Tell
) -> dict[str, NDArray[Any]]:
    from grouphead.deployment.masks import mask_of, mask_paths, write_mask

    scores, name = class_scores(model), model.main_input
    paths, window = (
        mask_paths(out, samples.names, len(samples)),
        model.feeds[name].transform.crop_size,
    )

    def run(batch: NDArray[np.float32]) -> NDArray[np.float32]:
        return net.forward({name: batch}, blobs=[scores.blob])[scores.blob]

    for done, (image, size) in enumerate(samples.whole_images()):
        write_mask(paths[done], mask_of(image, size, window, scores, run))
        tell(done + 1)
    return {"masks": np.array(list(map(str, paths)))}


def _spelt_out(settings: object) -> str:
    """All of it, where `repr` would shorten an array."""
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        return repr(settings)


def _current_folder() -> str | None:
    """Where a prototxt's paths start, unless it has been removed."""
    with suppress(OSError):
        return str(Path.cwd())
    return None


def _build(loaded: net_cache.Loaded, device: str, shapes: Mapping[str, Shape]) -> None:
    with net_cache.noting(loaded.notices):
        loaded.net = loaded.model.build(shapes, device, loaded.model.outputs)


def _restart(net: Net, shapes: Mapping[str, Shape]) -> None:
    """Leaves the net as if it had just been built for these shapes."""
    for name, shape in shapes.items():
        net.blobs[name].reshape(shape)
    net.reshape()
    forget_passes(net)


def _fitted(
    model: Model, samples: Samples, size: int | None, fit: Callable[[Mapping[str, Shape]], None]
) -> Iterator[Batch]:
    """Batches of a size that the net takes. Some have their declared one built into a Reshape."""
    sizes = [size or 1]
    if size is None and len(samples) > 1:
        values = next(samples.batches(1))[model.main_input].size
        fitting = min(max(_VALUES_PER_BATCH // max(values, 1), 1), _MOST_SAMPLES)
        sizes = [fitting, model.feeds[model.main_input].batch]
    errors = []
    for each in sizes:
        batches = samples.batches(each)
        batch = next(batches)
        try:
            fit({name: values.shape for name, values in batch.items()})
            return itertools.chain([batch], batches)
        except InputError as error:
            errors.append(error)
    first = batch[model.main_input]
    feed = model.feeds[model.main_input]
    own = None if feed.sample is None else feed.preprocessor(feed.sample).shapes["data"]
    if errors[0].layer is None or own == first.shape[1:]:
        raise errors[0]
    known = "" if own is None else f", and the model's own are {describe(own)}"
    raise InputError(
        f"the net cannot take samples of {describe(first.shape[1:])}{known}; give others, or for "
        f"images their --shape\n{errors[0]}"
    )


def _found(detections: NDArray[Any], first: int) -> NDArray[Any]:
    """A DetectionOutput's rows, each with its sample's number among all, and no placeholders."""
    rows: NDArray[Any] = detections[detections[..., 1] != -1]
    rows[:, 0] += first
    return rows


def _joined(name: str, pieces: Sequence[NDArray[Any]], count: int) -> NDArray[Any]:
    if len(pieces) == 1:
        return pieces[0]
    if len(shapes := {piece.shape[1:] for piece in pieces}) > 1:
        one, other, *_ = sorted(shapes)
        raise InputError(
            f'the rows of blob "{name}" are {describe(one)} for some samples and {describe(other)} '
            "for others; bring images to one size with --shape, or raise --batch-size"
        )
    joined = np.concatenate([np.atleast_1d(piece) for piece in pieces])
    if len(joined) != count:
        logging.getLogger("grouphead").warning(
            f'blob "{name}" has no row for each sample, so it holds the results of '
            f"{len(pieces)} batches, one after another"
        )
    return joined


def _report_nans(samples: Samples, results: Batch) -> None:
    warn = logging.getLogger("grouphead").warning
    for name, values in results.items():
        if (is_bad := ~np.isfinite(values)).any():
            which = ""
            if values.shape[:1] == (len(samples),):
                rows = np.flatnonzero(is_bad.reshape(len(values), -1).any(axis=1))
                first = f'"{samples.names[rows[0]]}"' if samples.names else f"number {rows[0]}"
                which = f" for {len(rows)} of {len(samples)} samples, of which the first is {first}"
            warn(f'blob "{name}" is NaN or infinite{which}; check the weights and the inputs')


def _as_npz(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    # numpy.savez would take a blob called "file" for its own argument.
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, values, allow_pickle=False)
    return content.getvalue()
