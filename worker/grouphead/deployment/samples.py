"""The samples that `predict` is given, in batches as the net takes them."""

import itertools
import logging
import math
import os
import tokenize
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from grouphead.data.notes import Notes
from grouphead.data.randomness import SampleKey
from grouphead.data.resizing import resize_image
from grouphead.data.sources.base import Batch, as_fed, first_non_finite, spread
from grouphead.data.sources.npz import read_npz
from grouphead.data.transform import Preprocessor, UnfitSampleError
from grouphead.deployment.inputs import ModelInput
from grouphead.deployment.models import Model
from grouphead.errors import InputError
from grouphead.host.limits import cores
from grouphead.ir.shapes import Shape, describe
from grouphead.spec.files import StrPath, expand_path, open_file

Inputs = StrPath | Sequence[StrPath] | NDArray[Any] | Mapping[str, Any]
"""An npz or npy file, images and folders of them, an array, or an array for each input."""

_EVALUATION = SampleKey(seed=0, step=None, place=0)
_SAMPLES_COMPARED = 8


class Samples(ABC):
    """`files` are all that are read, and `names` has one for each sample, if it has a file."""

    files: Sequence[Path] = ()
    names: Sequence[str] = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batches(self, size: int) -> Iterator[Batch]:
        """Transformed samples in order, with at most `size` in each batch."""

    @abstractmethod
    def whole_images(self) -> Iterator[tuple[NDArray[np.float32], Shape]]:
        """Each one as the transform leaves it without its crop, and its own height and width."""


def open_samples(inputs: Inputs, model: Model, channel_order: str | None) -> Samples:
    if isinstance(inputs, np.ndarray):
        return _Arrays({model.main_input: inputs}, "the input", model)
    if isinstance(inputs, Mapping):
        return _Arrays(inputs, "the input", model)
    paths = list(map(expand_path, [inputs] if isinstance(inputs, str | os.PathLike) else inputs))
    arrays = [each for each in map(_read_arrays, paths[:1]) if each is not None]
    if not arrays:
        return _Images(paths, model, channel_order)
    if len(paths) > 1:
        raise InputError(f'"{paths[0]}" holds arrays, and so must be the only input; join them')
    samples = _Arrays(arrays[0], f'"{paths[0]}"', model)
    samples.files = paths
    return samples


class _Arrays(Samples):
    """Arrays of different lengths, such as an image and its regions, make one batch together."""

    def __init__(self, arrays: Mapping[str, Any], label: str, model: Model) -> None:
        unlabelled = [name for name in arrays if name not in ("label", "labels")]
        if len(model.feeds) == len(unlabelled) == 1 and model.main_input not in arrays:
            arrays = {model.main_input: arrays[unlabelled[0]]}
        if missing := [name for name in model.feeds if name not in arrays]:
            raise InputError(
                f'{label} has no array "{missing[0]}"; give an npz file with an array for each of '
                f"the model's inputs: {', '.join(model.feeds)}"
            )
        self._label, self._arrays, self._preprocessors = label, {}, {}
        # Two short sequences may have as many values as one of the length that the net declares.
        has_any_length = model.net.made_from or any(x.type == "Embed" for x in model.net.layers)
        for name, feed in model.feeds.items():
            values = np.asarray(arrays[name])
            if not (has_any_length and 1 < values.ndim == len(feed.sample or ()) + 1 <= 3):
                values = _as_batch(values, feed.sample)
            if values.dtype.kind not in "biuf" or not values.size or not values.ndim:
                raise InputError(f'{label} must hold numbers for "{name}", a row for each sample')
            own, given = feed.sample or (), values.shape[1:]
            is_last = len(own) == 3 and own != given == (*own[1:], own[0])
            fix = "; put the channels first, as array.transpose(0, 3, 1, 2)" * is_last
            _compare_range(label, values[spread(len(values), _SAMPLES_COMPARED)], feed)
            self._arrays[name] = values
            try:
                self._preprocessors[name] = feed.preprocessor(given)
            except InputError as error:
                raise InputError(
                    f"{label} has samples of {describe(given)}, which the model's transform cannot "
                    f"take{fix or '; store them as its own data was'}\n{error}"
                ) from None
            if fix:
                logging.getLogger("grouphead").warning(
                    f"{label} has samples of {describe(given)}, but the model's are "
                    f"{describe(own)}{fix}"
                )
        self._count = len(self._arrays[model.main_input])
        self._name, self._feed = model.main_input, model.feeds[model.main_input]

    def __len__(self) -> int:
        return self._count

    def batches(self, size: int) -> Iterator[Batch]:
        if any(len(values) != self._count for values in self._arrays.values()):
            yield {name: self._rows(name, 0, None) for name in self._arrays}
            return
        for start in range(0, self._count, size):
            yield {name: self._rows(name, start, start + size) for name in self._arrays}

    def whole_images(self) -> Iterator[tuple[NDArray[np.float32], Shape]]:
        if len(self._arrays) > 1 or self._arrays[self._name].ndim != 4:
            raise InputError(f"{self._label} must hold just images, for masks; give --out FILE.npz")
        for image in self._arrays[self._name]:
            yield _uncropped(as_fed(image[np.newaxis]), self._feed), image.shape[1:]

    def _rows(self, name: str, start: int, stop: int | None) -> NDArray[np.float32]:
        values = as_fed(self._arrays[name][start:stop])
        if fault := first_non_finite(values):
            raise InputError(f"{self._label}: the sample at index {start + fault[0]} {fault[1]}")
        return _transformed(values, self._preprocessors[name])


class _Images(Samples):
    def __init__(self, paths: Sequence[Path], model: Model, channel_order: str | None) -> None:
        from grouphead.data.images import find_images

        self._name, self._feed = model.main_input, model.feeds[model.main_input]
        self._order, self._notes = channel_order or self._feed.channel_order, Notes()
        self.files = [file for p in paths for file in (find_images(p) if p.is_dir() else [p])]
        self.names = list(map(str, self.files))
        if not self.files:
            places = ", ".join(f'"{path}"' for path in paths) or "the input"
            raise InputError(f"there is no image in {places}; give images, or an npz or npy file")
        if len(model.feeds) > 1:
            raise InputError(
                f"images feed one input, but the model has {', '.join(model.feeds)}; give an npz "
                "file with an array for each"
            )
        if self._feed.lacks_transform:
            logging.getLogger("grouphead").warning(
                "the model does not say how its images are prepared, so it gets pixels of 0 to "
                "255; give its mean_value, scale and sizes as --transform"
            )
        sample = self._feed.sample or ()
        self._is_color = len(sample) == 3 and sample[0] != 1 if sample[1:] else self._feed.is_color
        if len(sample) == 1:
            self._is_color = self._read(self.files[0], False).size != sample[0]
        self._size = (
            sample[-2:] if len(sample) in (2, 3) and not self._feed.transform.resize else ()
        )
        self._was_resized, self._only_crops = False, self._feed.is_only_cropped
        first = self._fitted(self.files[0])
        self._preprocessor = self._feed.preprocessor(first.shape[1:])
        _compare_range(f'"{self.files[0]}"', first, self._feed)

    def __len__(self) -> int:
        return len(self.files)

    def batches(self, size: int) -> Iterator[Batch]:
        with ThreadPoolExecutor(min(size, cores(logical=True))) as pool:
            for start in range(0, len(self.files), size):
                images = pool.map(self._sample, self.files[start : start + size])
                for _, alike in itertools.groupby(images, np.shape):
                    yield {self._name: np.concatenate(list(alike))}

    def whole_images(self) -> Iterator[tuple[NDArray[np.float32], Shape]]:
        for path in self.files:
            image = self._read(path, self._is_color)
            yield _uncropped(self._sized(image), self._feed), image.shape[1:]

    def _sample(self, path: Path) -> NDArray[np.float32]:
        try:
            return _transformed(self._fitted(path), self._preprocessor)
        except UnfitSampleError as error:
            raise InputError(f'"{path}" {error}') from None

    def _fitted(self, path: Path) -> NDArray[Any]:
        return self._sized(self._read(path, self._is_color))

    def _sized(self, image: NDArray[np.uint8]) -> NDArray[Any]:
        """A batch of one image, with the channels and size of the model's own samples."""
        spec = self._feed.transform
        can_crop = self._only_crops and min(image.shape[1:]) + 2 * spec.pad >= spec.crop_size
        if self._size and image.shape[1:] != self._size and not can_crop:
            if not self._was_resized:
                self._was_resized = True
                message = f"images are resized to the model's {describe(self._size)}"
                logging.getLogger("grouphead").warning(message)
            image = resize_image(image, self._size, spec.antialias, None, spec.interpolation)
        return _as_batch(image[np.newaxis], self._feed.sample)

    def _read(self, path: Path, is_color: bool) -> NDArray[np.uint8]:
        from grouphead.data.images import read_image

        return read_image(path, is_color=is_color, channel_order=self._order, notes=self._notes)


def _compare_range(label: str, values: NDArray[Any], feed: ModelInput) -> None:
    """Only pixels of 0 to 255 are told from those of about 0 to 1. Other data may vary widely."""
    if feed.stored_range is None or values.ndim < 3:
        return
    given = float(values.min()), float(values.max())
    for unit, byte in ((given, feed.stored_range), (feed.stored_range, given)):
        is_unit = -3 <= unit[0] < unit[1] <= 3 and (unit is not given or values.dtype.kind == "f")
        if is_unit and byte[0] >= 0 and 64 <= byte[1] <= 255:
            logging.getLogger("grouphead").warning(
                f"{label} has values {given[0]:.4g} to {given[1]:.4g}, but the model's data was "
                f"stored as {feed.stored_range[0]:.4g} to {feed.stored_range[1]:.4g}; store both "
                "alike, or make up for it with --transform"
            )


def _read_arrays(path: Path) -> Mapping[str, NDArray[Any]] | None:
    """The arrays of an npz or npy file, whatever it is called."""
    if path.is_dir():
        return None
    with open_file(path) as stream:
        start = stream.read(len(npy.MAGIC_PREFIX))
    if start != npy.MAGIC_PREFIX and (start.startswith(b"PK") or path.suffix.lower() == ".npz"):
        arrays = read_npz(str(path), None)
        usable = {name: array for name, array in arrays.items() if not array.flaw or name == "data"}
        return {name: array.numbers() for name, array in (usable or arrays).items()}
    if start != npy.MAGIC_PREFIX and path.suffix.lower() != ".npy":
        return None
    try:
        return {"": npy.open_memmap(path, "r")}
    except (OSError, OverflowError, SyntaxError, TypeError, ValueError, tokenize.TokenError):
        raise InputError(
            f'"{path}" is truncated or damaged, or is not an npy file of numbers; write it again'
        ) from None


def _as_batch(values: NDArray[Any], sample: Shape | None) -> NDArray[Any]:
    """Adds what people leave out: the axis of a lone sample, a lone channel, or an image's axes."""
    if sample is None or values.shape[1:] == sample:
        return values
    for shape in (values.shape[1:], values.shape):
        lengths, wanted = ([length for length in each if length != 1] for each in (shape, sample))
        is_flat = 1 in (len(shape), len(sample)) and math.prod(shape) == math.prod(sample)
        if values.size and (lengths == wanted or is_flat):
            return values.reshape(-1, *sample)
    return values


def _uncropped(values: NDArray[Any], feed: ModelInput) -> NDArray[np.float32]:
    whole = feed.transform.model_copy(update={"crop_size": 0, "pad": 0})
    return _transformed(values, Preprocessor(whole, {"data": values.shape[1:]}, feed.where))[0, ...]


def _transformed(values: NDArray[Any], preprocessor: Preprocessor) -> NDArray[np.float32]:
    cut, windows = preprocessor.cut(values, preprocessor.draw(_EVALUATION, len(values)), True)
    data = np.array(cut, np.float32, order="C")
    preprocessor.normalize(data, windows)
    return data
