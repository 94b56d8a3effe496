"""Lists of images with a mask for each. A mask moves with its image, and is never interpolated."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.data.images import read_image
from grouphead.data.notes import Notes
from grouphead.data.randomness import Indices, SampleKey, layer_generator
from grouphead.data.resizing import Box, Image, mirrored, resize_image
from grouphead.data.sources.base import Source, Stored, spread
from grouphead.data.sources.image_files import FILES_CHECKED, catalogue_of_list, listed_file
from grouphead.data.transform import MAX_SAMPLE_VALUES, Preprocessor
from grouphead.errors import InputError, Location
from grouphead.formats.image_lists import path_prefix
from grouphead.formats.listings import find_start, listed_lines
from grouphead.ir.shapes import describe
from grouphead.spec.base import Origin
from grouphead.spec.files import open_file, require_file
from grouphead.spec.pairs import ImagePairsSource

_AS_STORED = SampleKey(seed=0, step=None, place=0)
_SAMPLES_DIGESTED, _BYTES_DIGESTED = 16, 2**20
_EDGE = 128


class ImagePairs(Source):
    """The catalogue is that of a list of images, in which any mask follows its image."""

    decodes = True

    def __init__(
        self, catalogue: Mapping[str, NDArray[Any]], spec: ImagePairsSource, where: Origin
    ) -> None:
        self._catalogue, self._spec, self._files_each = catalogue, spec, _files_each(spec)
        transform = spec.transform.model_copy(update={"resize": ()})
        self._mean = np.zeros(1, np.float32)
        if spec.pads:
            pixel = {"data": (3 if spec.is_color else 1, 1, 1)}
            self._mean = Preprocessor(transform, pixel, where.at("transform")).mean
        first = self._sample(0, _AS_STORED, None)
        super().__init__({blob: each.shape for blob, each in first.items()}, transform, where)

    def __len__(self) -> int:
        return len(self._catalogue["lines"]) // self._files_each

    @property
    def catalogue(self) -> Mapping[str, NDArray[Any]]:
        return self._catalogue

    def _gather(self, indices: Indices, key: SampleKey) -> Iterator[Stored]:
        for row, index in enumerate(indices.tolist()):
            sample = self._sample(index, key._replace(place=key.place + row), self.notes)
            yield {blob: values[np.newaxis] for blob, values in sample.items()}

    def _excerpts(self) -> Iterator[bytes | NDArray[Any]]:
        yield self._catalogue.get("label", b"")
        for index in spread(len(self), _SAMPLES_DIGESTED):
            for blob in ("data", "label"):
                with suppress(InputError), open_file(self._locate(index, blob)[0]) as stream:
                    yield stream.read(_BYTES_DIGESTED)

    def _fault(self, index: int, cause: str, blob: str) -> InputError:
        path, where = self._locate(index, blob)
        return InputError(f'the sample at index {index}: "{path}" {cause}', where)

    def _locate(self, index: int, blob: str) -> tuple[Path, Location]:
        file = index * self._files_each + (blob == "label" and self._files_each == 2)
        return listed_file(self._catalogue, file, self._spec.path)

    def _sample(self, index: int, key: SampleKey, notes: Notes | None) -> Stored:
        spec, image = self._spec, self._read(index, "data", notes)
        stored = image.shape[1:]
        size = spec.transform.resize or stored
        image, mask = resize_image(image, size, False), self._mask(index, size, notes)
        if key.step is None:
            draws, is_centred = [0] * 4, True
        else:
            generator = layer_generator(key.seed, key.stream, key.step, key.place)
            draws = generator.bit_generator.random_raw(4).tolist()
            is_centred = key.centred and spec.centres
        if spec.scale_factors and key.step is not None:
            factor = np.float32(spec.scale_factors[draws[2] % len(spec.scale_factors)])
            size = tuple(max(int(np.float32(side) * factor), 1) for side in size)
            self._require_room(index, (len(image), *size))
            image, mask = resize_image(image, size, False), _nearest(mask, size)
        if spec.crop:
            self._require_room(index, (len(image), *spec.crop))
            slacks = [side - wanted for side, wanted in zip(size, spec.crop, strict=True)]
            if min(slacks) < 0 and not spec.pads:
                cause = f"is {describe(size)}, too small for a crop of {describe(spec.crop)}"
                raise self._fault(index, f"{cause}; resize it, or crop less", "data")
            top, left = (
                max(slack, 0) // 2 if is_centred else draw % (max(slack, 0) + 1)
                for slack, draw in zip(slacks, draws, strict=False)
            )
            window = Box(top, left, *spec.crop)
            image, mask = image[:, *window.slices], mask[:, *window.slices]
            if spec.pads:
                image = _padded(image, spec.crop, self._mean)
                mask = _padded(mask, spec.crop, np.array([spec.ignore_label], np.uint8))
        if spec.mirror and draws[3] & 1:
            image, mask = mirrored(image), mirrored(mask)
        sample = {"data": image, "label": mask}
        if spec.gives_sizes:
            sample["data_dim"] = np.minimum([[stored]], image.shape[1:]).astype(np.float32)
        return sample

    def _mask(self, index: int, size: Sequence[int], notes: Notes | None) -> Image:
        spec = self._spec
        if self._files_each == 1:
            is_given = spec.labels == "number"
            label = self._catalogue["label"][index] if is_given else spec.ignore_label
            return np.full((1, *size), label, np.uint8)
        mask = self._read(index, "label", notes)
        wanted = tuple(side // spec.mask_divisor for side in size)
        if spec.transform.resize:
            mask = _nearest(mask, wanted)
        elif mask.shape[1:] != wanted:
            cause = f"is {describe(mask.shape[1:])}, but its image needs {describe(wanted)}"
            raise self._fault(index, f"{cause}; resize it, or check the list", "label")
        return (mask >= _EDGE).astype(np.uint8) if spec.labels == "edges" else mask

    def _read(self, index: int, blob: str, notes: Notes | None) -> Image:
        path, where = self._locate(index, blob)
        return read_image(
            path,
            is_color=blob == "data" and self._spec.is_color,
            channel_order=self._spec.channel_order,
            where=where,
            notes=notes,
            unchanged_since=int(self._catalogue["made"][0]),
            as_caffe=True,
        )

    def _require_room(self, index: int, shape: tuple[int, ...]) -> None:
        if np.prod(shape) > MAX_SAMPLE_VALUES:
            cause = f"would be {describe(shape)}, over the limit of {MAX_SAMPLE_VALUES:,} values"
            raise self._fault(index, f"{cause}; make it smaller", "data")


def open_image_pairs(spec: ImagePairsSource, where: Origin) -> ImagePairs:
    prefix, files_each = path_prefix(spec), _files_each(spec)
    names, lines, labels = [], [], []
    for line, text in listed_lines(spec.path, where.locate("path")):
        words = _words(text, spec, Location(spec.path, line))
        names += [prefix + word for word in words[:files_each]]
        lines += [line] * files_each
        labels += [float(words[1])] if spec.labels == "number" else []
    if not names:
        raise InputError(f'"{spec.path}" lists no images', where.locate("path"))
    catalogue = catalogue_of_list(names, labels, lines, find_start(spec.path, names[:8], True))
    for file in (*range(min(len(names), FILES_CHECKED)), len(names) - 1):
        require_file(*listed_file(catalogue, file, spec.path))
    return ImagePairs(catalogue, spec, where)


def _words(line: str, spec: ImagePairsSource, where: Location) -> list[str]:
    words = line.split()
    if '"' in line:
        with suppress(ValueError):
            words = [word.strip('"') for word in shlex.split(line, posix=False)]
    if spec.labels == "none":
        return words
    if spec.labels != "number" and len(words) != 2:
        raise InputError(
            f"the line has {len(words)} word(s); write an image's path and then its mask's, in "
            "double quotes if they have spaces",
            where,
        )
    is_number = len(words) == 2 and words[1].isdecimal() and float(words[1]) < 256
    if spec.labels == "number" and not is_number:
        raise InputError(
            "the line must have an image's path and a class from 0 to 255; if it names a mask, set "
            "label_type: PIXEL, and if it has no label, NONE",
            where,
        )
    return words


def _files_each(spec: ImagePairsSource) -> int:
    return 2 if spec.labels in ("classes", "edges") else 1


def _nearest(mask: Image, size: Sequence[int]) -> Image:
    """By OpenCV's rule, with its rounding: a new pixel takes the value at its top left corner."""
    for axis, new in enumerate(size, 1):
        places = np.arange(new) * (1 / (new / mask.shape[axis]))
        mask = mask.take(places.astype(np.intp), axis, mode="clip")
    return mask


def _padded(image: Image, size: Sequence[int], fill: NDArray[Any]) -> Image:
    """Below and to the right. It takes the type of `fill`, which has a value for each channel."""
    padded = np.empty((len(image), *size), fill.dtype)
    padded[...] = fill.reshape(-1, 1, 1)
    padded[:, : image.shape[1], : image.shape[2]] = image
    return padded
