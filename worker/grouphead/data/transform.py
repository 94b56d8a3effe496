"""Resizes, pads, crops, mirrors and normalises the blob named `data`, a batch at a time."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from grouphead.data.randomness import SampleKey, box_bits, window_bits
from grouphead.data.resizing import Box, Image, mirrored, resize_image, resized_shape
from grouphead.errors import InputError
from grouphead.ir.shapes import Shape, describe
from grouphead.spec.augmentation import RandomResizedCrop
from grouphead.spec.base import Origin
from grouphead.spec.data import AugmentedTransform, Transform

MAX_SAMPLE_VALUES = 2**28

_Windows = NDArray[np.int32]

_TOP, _LEFT, _MIRROR, _IS_RANDOM, _BOX = range(5)
"""The columns of a sample's draw. Those from `_BOX` on are there for a random resized crop."""

_BOX_TRIES = 10


class UnfitSampleError(Exception):
    """The message goes on from a sample's name, which only the source knows."""


class Cut(NamedTuple):
    """What becomes of one image: `box` is resized to `size`, and `window` is taken from that.

    A window may reach past the edges, where the padding's zeros lie.
    """

    box: Box
    size: Shape
    window: Box
    is_mirrored: bool


class Preprocessor:
    """`cut` works on the samples' own type, so that a GPU can be sent bytes and normalise them.

    `mean` and `scale` have a value for each channel. `mean_image` is padded like the samples, and
    each sample has the same window of it subtracted as was cut from the sample, as in Caffe.
    `stored_shape` and `resized_shape` are the first sample's. In training, the source makes the
    `changes` between `cut` and `normalize`.
    """

    def __init__(self, spec: Transform, shapes: Mapping[str, Shape], where: Origin) -> None:
        self.spec, self._where = spec, where
        augmented = spec if isinstance(spec, AugmentedTransform) else None
        self.random_box = augmented.random_resized_crop if augmented else None
        self.changes = augmented.changes if augmented else {}
        self.antialias = spec.antialias
        if "data" not in shapes and spec != Transform():
            raise InputError(
                f'a transform applies to the blob "data", but this source has {", ".join(shapes)}; '
                "rename one, or remove the transform",
                where.locate(),
            )
        self.stored_shape = shapes.get("data", ())
        self._moves = bool(spec.pad or spec.crop_size or spec.mirror)
        self.resizes = bool(spec.resize)
        if self._moves or self.resizes:
            self.require_images("resize, pad, crop_size and mirror need")
        try:
            self.resized_shape = self._resized(self.stored_shape)
            self._cropped = self._crop(self.resized_shape)
        except UnfitSampleError as error:
            raise InputError(f"the first sample {error}", where.locate()) from None
        self.shapes = {"data": self._cropped} if "data" in shapes else {}
        self.scale = self._per_channel("scale", spec.scale)
        self.mean = self._per_channel("mean_value", spec.mean_value or (0,))
        self.mean_image: NDArray[np.float32] | None = None
        if spec.mean_file is not None:
            self._read_mean(spec.mean_file)

    def draw(self, key: SampleKey, count: int) -> NDArray[np.uint64]:
        """What `cut` needs to know of each of `count` samples."""
        if key.step is None or not self._moves:
            return np.zeros((count, 4), np.uint64)
        draws = window_bits(key, count)
        draws[:, _IS_RANDOM] = not key.centred
        if self.random_box:
            return np.hstack([draws, box_bits(key, count, 2 * _BOX_TRIES)])
        return draws

    def cut(
        self, data: NDArray[Any], draws: NDArray[np.uint64], may_vary: bool
    ) -> tuple[NDArray[Any], _Windows]:
        """Samples of one shape, and their windows. `may_vary` lets it differ from the first's."""
        if self.resizes or (self._moves and len(data) == 1):
            cuts = [self.choose(data.shape[1:], draw, may_vary) for draw in draws.tolist()]
            images = [self._apply(cut, image) for cut, image in zip(cuts, data, strict=True)]
            pad = self.spec.pad
            rows = [(cut.window.top + pad, cut.window.left + pad, cut.is_mirrored) for cut in cuts]
            return np.stack(images), np.array(rows, np.int32)
        cropped = self._fit(data.shape[1:], may_vary)[1]
        windows = np.zeros((len(data), 3), np.int32)
        if not self._moves:
            return data, windows
        # Small samples of one size, such as CIFAR's, are cut far faster all at once.
        data = _padded(data, self.spec.pad)
        slack = np.subtract(data.shape[2:], cropped[1:]).astype(np.uint64)
        centre = np.array([self.spec.central_offset(int(each)) for each in slack], np.uint64)
        windows[:, :2] = np.where(draws[:, [_IS_RANDOM]], draws[:, :2] % (slack + 1), centre)
        windows[:, _MIRROR] = draws[:, _MIRROR] & int(self.spec.mirror)
        return windows_of(data, windows, cropped[1:]), windows

    def choose(self, shape: Shape, draw: Sequence[int], may_vary: bool = False) -> Cut:
        """The cut of an image of this shape. It needs no pixels, so it can precede decoding."""
        is_mirrored = self.spec.mirror and bool(draw[_MIRROR] & 1)
        if self.random_box and draw[_IS_RANDOM]:
            self._require_channels(shape)
            box, size = _random_box(self.random_box, shape[1:], draw), self._cropped[1:]
            return Cut(box, size, Box(0, 0, *size), is_mirrored)
        (whole, cropped), pad = self._fit(shape, may_vary), self.spec.pad
        slacks = (whole[1] + 2 * pad - cropped[1], whole[2] + 2 * pad - cropped[2])
        top, left = (
            (word % (slack + 1) if draw[_IS_RANDOM] else self.spec.central_offset(slack)) - pad
            for word, slack in zip(draw, slacks, strict=False)
        )
        return Cut(Box(0, 0, *shape[1:]), whole[1:], Box(top, left, *cropped[1:]), is_mirrored)

    def normalize(self, data: NDArray[np.float32], windows: _Windows) -> None:
        channels = (-1, *(1 for _ in data.shape[2:]))
        if self.mean_image is None:
            if self.spec.mean_value or self.spec.mean_file:
                data -= self.mean.reshape(channels)
        elif self._moves:
            images = np.broadcast_to(self.mean_image, (len(data), *self.mean_image.shape))
            data -= windows_of(images, windows, data.shape[2:])
        else:
            data -= self.mean_image
        if self.spec.scale != (1,):
            data *= self.scale.reshape(channels)

    def require_images(self, who_needs: str) -> None:
        shape = self.stored_shape
        if len(shape) != 3 or shape[2] <= 4 < min(shape[:2]):
            raise InputError(
                f"{who_needs} samples of channels x height x width, but these are "
                f"{describe(shape)}; store them with the channels first",
                self._where.locate(),
            )

    def _apply(self, cut: Cut, image: Image) -> Image:
        image, window = image[:, *cut.box.slices], cut.window
        method = self.spec.interpolation
        if pad := self.spec.pad:
            whole = resize_image(image, cut.size, self.antialias, interpolation=method)
            padded = _padded(whole[np.newaxis], pad)[0]
            image = padded[:, *window._replace(top=window.top + pad, left=window.left + pad).slices]
        else:
            image = resize_image(image, cut.size, self.antialias, window, method)
        return mirrored(image) if cut.is_mirrored else image

    def _resized(self, shape: Shape) -> Shape:
        resized = shape
        if self.resizes:
            resized = (shape[0], *resized_shape(shape[1:], self.spec.resize))
            _require_room(resized, "resized")
        if pad := self.spec.pad:
            _require_room((shape[0], resized[1] + 2 * pad, resized[2] + 2 * pad), "padded")
        return resized

    def _crop(self, whole: Shape) -> Shape:
        size = self.spec.crop_size
        if size and size > min(whole[1:]) + 2 * self.spec.pad:
            raise UnfitSampleError(
                f"is {describe(whole)}, too small for crop_size {size}; resize it, or crop less"
            )
        return (whole[0], size, size) if size else whole

    def _require_channels(self, shape: Shape) -> None:
        if shape[:1] != self.resized_shape[:1]:
            raise UnfitSampleError(
                f"has {shape[0]} channel(s), but the first has {self.resized_shape[0]}; store all "
                "alike, or for encoded images set force_color (in a job's data, is_color)"
            )

    def _fit(self, shape: Shape, may_vary: bool) -> tuple[Shape, Shape]:
        """A sample's shape once it is resized, and once it is cropped."""
        whole = self._resized(shape)
        cropped = self._crop(whole)
        self._require_channels(shape)
        if self.mean_image is not None and whole != self.resized_shape:
            raise UnfitSampleError(
                f"is {describe(whole)}, but the mean_file is {describe(self.resized_shape)}; "
                "resize the samples to that, or use mean_value"
            )
        if cropped != self._cropped and not may_vary:
            raise UnfitSampleError(
                f"is {describe(cropped)}, but the first is {describe(self._cropped)}; "
                "resize or crop them to one size"
            )
        return whole, cropped

    def _per_channel(self, key: str, values: tuple[float, ...]) -> NDArray[np.float32]:
        channels = self.resized_shape[0] if self.resized_shape else 1
        if len(values) not in (1, channels):
            fix = "give one value, or one for each channel"
            if self.resized_shape[2:] == (len(values),):
                fix = "its channels seem to be last, so store it with the channels first"
            elif (channels, len(values)) == (1, 3):
                fix += (
                    ". A net that takes colours, as pretrained ones do, needs grey three times: "
                    "store array.repeat(3, axis=1), or read image files with is_color: true"
                )
            raise InputError(
                f"{key} has {len(values)} values, but a sample of shape {self.resized_shape} has "
                f"{channels} channel(s); {fix}",
                self._where.locate(key),
            )
        return np.full(channels, values, np.float32)

    def _read_mean(self, path: str) -> None:
        from grouphead.formats.mean_files import read_mean

        mean = read_mean(path, self._where.locate("mean_file"))
        lengths = [length for length in mean.shape if length != 1]
        if self.random_box and len(lengths) > 1:
            raise InputError(
                "a mean image has no pixels that match a random_resized_crop; use mean_value",
                self._where.locate("mean_file"),
            )
        if lengths == [length for length in self.resized_shape if length != 1]:
            self.mean_image = _padded(mean.reshape(1, *self.resized_shape), self.spec.pad)[0]
        elif len(lengths) <= 1 and mean.size == self.mean.size:
            self.mean = mean.reshape(-1)
        else:
            raise InputError(
                f'the mean in "{path}" is {describe(mean.shape)}, but a sample is '
                f"{describe(self.resized_shape)} before cropping; use this data's own mean, "
                "or mean_value",
                self._where.locate("mean_file"),
            )


def _random_box(spec: RandomResizedCrop, size: Shape, draw: Sequence[int]) -> Box:
    """Inception's rule, as torchvision has it: the first of ten tries that fits, or the centre."""
    height, width = size
    (least, most), (narrowest, widest) = spec.scale, spec.ratio
    for first, second in zip(draw[_BOX::2], draw[_BOX + 1 :: 2], strict=True):
        area = height * width * (least + (most - least) * first / 2**64)
        ratio = narrowest * (widest / narrowest) ** (second / 2**64)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = draw[_TOP] % (height - rows + 1), draw[_LEFT] % (width - columns + 1)
            return Box(top, left, rows, columns)
    rows = min(height, max(round(width / narrowest), 1))
    columns = min(width, max(round(height * widest), 1))
    return Box((height - rows) // 2, (width - columns) // 2, rows, columns)


def _require_room(shape: Shape, verb: str) -> None:
    if math.prod(shape) > MAX_SAMPLE_VALUES:
        raise UnfitSampleError(
            f"would be {verb} to {describe(shape)}, over the limit of {MAX_SAMPLE_VALUES:,} "
            "values; make it smaller"
        )


def _padded(images: NDArray[Any], pad: int) -> NDArray[Any]:
    if not pad:
        return images
    count, channels, height, width = images.shape
    padded = np.zeros_like(images, shape=(count, channels, height + 2 * pad, width + 2 * pad))
    padded[:, :, pad:-pad, pad:-pad] = images
    return padded


def windows_of(images: NDArray[Any], windows: _Windows, size: Shape) -> NDArray[Any]:
    """A new array of each image's window."""
    every_window = sliding_window_view(images, size, axis=(2, 3))
    cut: NDArray[Any] = every_window[np.arange(len(images)), :, windows[:, _TOP], windows[:, _LEFT]]
    flipped = np.flatnonzero(windows[:, _MIRROR])
    cut[flipped] = cut[flipped][..., ::-1]
    return cut
