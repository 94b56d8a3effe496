"""R-CNN's window files: boxes in images, each with a class and its overlap with a true box."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from grouphead.data.batches import Shards, Turn
from grouphead.data.images import read_image
from grouphead.data.randomness import Indices, SampleKey, layer_generator
from grouphead.data.resizing import mirrored, resize_image
from grouphead.data.sources.base import Source, Stored
from grouphead.errors import InputError, Location
from grouphead.formats.listings import MAX_LIST_BYTES, find_start, listed_path
from grouphead.formats.mean_files import read_mean
from grouphead.ir.shapes import describe
from grouphead.layers.data import WindowData
from grouphead.spec.base import Origin
from grouphead.spec.data import Transform
from grouphead.spec.files import read_text, require_file

_FORM = (
    'write "# INDEX", the image\'s path, its channels, height and width, the number of windows, '
    'and then "CLASS OVERLAP X1 Y1 X2 Y2" for each'
)


class _Image(NamedTuple):
    name: str
    line: int
    windows: NDArray[np.float32]


class _Side(NamedTuple):
    """Along one axis, the image's pixels in `taken` become the sample's in `placed`."""

    taken: slice
    placed: slice


class WindowFiles(Source):
    """Sample `2 * i` is window `i`, and the next is its mirror image. They come normalised, since
    whatever part of one lies outside its image is zero after the mean is subtracted."""

    decodes = True

    def __init__(self, layer: WindowData, where: Origin) -> None:
        self._layer, place = layer, where.locate("path")
        self._images = list(_read_images(layer.source, place))
        if not self._images:
            raise InputError(f'"{layer.source}" lists no images; {_FORM}', place)
        root = layer.root_folder
        root += "/" if root and Path(root).is_dir() else ""
        self._names = [root + image.name for image in self._images]
        self._start = find_start(layer.source, self._names[:8], True)
        for image in (0, -1):
            require_file(*self._locate(image))
        counts = [len(image.windows) for image in self._images]
        self._image_of = np.repeat(np.arange(len(counts)), counts)
        table = np.concatenate([image.windows for image in self._images])
        is_object = table[:, 1] >= np.float32(layer.fg_threshold)
        is_background = ~is_object & (table[:, 1] < np.float32(layer.bg_threshold))
        self.kinds = np.flatnonzero(is_background), np.flatnonzero(is_object)
        self._labels, self._boxes = np.where(is_object, table[:, 0], 0), table[:, 2:]
        if (unnamed := np.flatnonzero(is_object & (self._labels < 1))).size:
            raise self._fault(2 * unnamed[0], "reaches fg_threshold, so its class must be above 0")
        rules = ("is below bg_threshold", "reaches fg_threshold")
        for windows, count, rule in zip(self.kinds, layer.counts, rules, strict=True):
            if count and not windows.size:
                raise InputError(f'no overlap in "{layer.source}" {rule}; change that', place)
        self._mean = _mean(layer, where)
        size = layer.crop_size
        super().__init__({"data": (3, size, size), "label": ()}, Transform(), where)
        self.threads = layer.threads

    def __len__(self) -> int:
        return 2 * len(self._labels)

    def known_labels(self, blob: str) -> NDArray[Any]:
        return np.repeat(self._labels, 2) if blob == "label" else np.empty(0)

    def _excerpts(self) -> Iterator[NDArray[Any]]:
        yield from (self._labels, self._boxes)

    def _locate(self, image: int) -> tuple[Path, Location]:
        where = Location(self._layer.source, self._images[image].line)
        return listed_path(self._names[image], self._start), where

    def _fault(self, index: int, cause: str, blob: str = "data") -> InputError:
        path, where = self._locate(self._image_of[index // 2])
        box = " ".join(f"{each:g}" for each in self._boxes[index // 2])
        return InputError(f'the window {box} of "{path}" {cause}', where)

    def _gather(self, indices: Indices, key: SampleKey) -> Iterator[Stored]:
        for index in indices.tolist():
            yield {"data": self._warped(index)[np.newaxis], "label": self._labels[[index // 2]]}

    def _warped(self, index: int) -> NDArray[np.float32]:
        layer, (window, is_mirrored) = self._layer, divmod(index, 2)
        path, where = self._locate(self._image_of[window])
        image = read_image(path, where=where, notes=self.notes)
        x1, y1, x2, y2 = self._boxes[window]
        halves = (y2 - y1 + 1) / 2, (x2 - x1 + 1) / 2
        reach = (max(halves),) * 2 if layer.crop_mode == "square" else halves
        rows = _side(layer, y1, halves[0], reach[0], image.shape[1], False)
        columns = _side(layer, x1, halves[1], reach[1], image.shape[2], bool(is_mirrored))
        if rows is None or columns is None:
            raise self._fault(index, f"is empty, or not within its {describe(image.shape[1:])}")
        sample = np.zeros(self.shapes["data"], np.float32)
        part = sample[:, rows.placed, columns.placed]
        pixels = resize_image(image[:, rows.taken, columns.taken], part.shape[1:], antialias=False)
        pixels = mirrored(pixels) if is_mirrored else pixels
        part[...] = (pixels - self._mean[:, rows.placed, columns.placed]) * layer.scale[0]
        return sample


@dataclass(frozen=True)
class WindowDraws(Shards):
    """Each shard has its background windows first, and then those of objects."""

    source: WindowFiles
    layer: WindowData
    stream: int

    def pick(self, turn: Turn) -> tuple[Indices, SampleKey]:
        generator = layer_generator(self.seed, self.stream, turn.step, turn.shard)
        drawn = map(generator.choice, self.source.kinds, self.layer.counts)
        sides = generator.integers(1 + self.layer.mirror, size=self.size)
        key = SampleKey(self.seed, turn.step, turn.shard * self.size, self.stream)
        return 2 * np.concatenate(list(drawn)) + sides, key


def _side(
    layer: WindowData, first: Any, half: Any, reach: Any, length: int, is_mirrored: bool
) -> _Side | None:
    """The numbers are float32, so that they round as in Caffe."""
    size = layer.crop_size
    if not half > 0:
        return None
    if not layer.context_pad and layer.crop_mode != "square":
        start, stop = int(first), int(first + 2 * half)
        return _Side(slice(start, stop), slice(0, size)) if start >= 0 and stop <= length else None
    reach = reach * (np.float32(size) / np.float32(size - 2 * layer.context_pad))
    start, stop = _rounded(first + half - reach), _rounded(first + half + reach) + 1
    scale = np.float32(size) / np.float32(stop - start)
    before, after = max(0, -start), max(0, stop - length)
    offset = _rounded(np.float32(after if is_mirrored else before) * scale)
    kept = min(_rounded(np.float32(stop - start - before - after) * scale), size - offset)
    taken = slice(start + before, stop - after)
    return _Side(taken, slice(offset, offset + kept)) if kept > 0 else None


def _rounded(value: Any) -> int:
    """Halves go away from zero, as in C."""
    return int(float(value) + np.copysign(0.5, value))


def _mean(layer: WindowData, where: Origin) -> NDArray[np.float32]:
    """For each value of a sample. Of a mean image, that is the middle."""
    size, key = layer.crop_size, "mean_file" if layer.mean_file else "mean_value"
    place = where.locate("transform", key)
    mean = read_mean(layer.mean_file, place) if layer.mean_file else np.array(layer.mean_value or 0)
    if mean.size in (1, 3):
        return np.broadcast_to(mean.astype(np.float32).reshape(-1, 1, 1), (3, size, size))
    start = (mean.shape[-1] - size) // 2
    middle = mean[..., start : start + size, start : start + size] if mean.ndim > 2 else mean[:0]
    if start < 0 or middle.size != 3 * size * size:
        raise InputError(
            f"{key} is {describe(mean.shape)}; give 3 channels, and if it is an image, at least "
            f"{size} x {size}",
            place,
        )
    return middle.reshape(3, size, size)


def _read_images(path: str, where: Location | None) -> Iterator[_Image]:
    """As in Caffe, any white space parts the words."""
    line = 0

    def each_word() -> Iterator[str]:
        nonlocal line
        for text in read_text(path, where, MAX_LIST_BYTES).split("\n"):
            line += 1
            yield from text.replace("#", "# ", text.startswith("#")).split()

    words, index = each_word(), -1
    for mark in words:
        index += 1
        try:
            if mark != "#" or int(next(words)) != index:
                raise InputError(f'expected "# {index}"; {_FORM}', Location(path, line))
            name, first = next(words), line
            *_, count = [int(next(words)) for _ in range(4)]
            values = [float(next(words)) for _ in range(6 * count)]
            if count < 0 or not (np.abs(values) < 2**24).all():
                raise ValueError(count)
        except InputError:
            raise
        except (StopIteration, ValueError):
            raise InputError(
                f"image {index} is cut short, or has a bad number; {_FORM}", Location(path, line)
            ) from None
        yield _Image(name, first, np.array(values, np.float32).reshape(-1, 6))
