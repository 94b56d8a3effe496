"""Resizes, cuts and mirrors one image of channels x height x width, in bytes or float32.

Decoders give *interleaved* pixels, with a pixel's channels side by side, and the libraries work
fastest on those. Such an image keeps that order in memory, behind the same shape as any other.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Image = NDArray[Any]


class Box(NamedTuple):
    """A rectangle of pixels."""

    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


def is_interleaved(images: NDArray[Any]) -> bool:
    """Of one image, or of a batch of them."""
    return images.ndim in (3, 4) and images.shape[-3] > 1 and images.strides[-3] == images.itemsize


def resized_shape(size: Sequence[int], wanted: Sequence[int]) -> tuple[int, ...]:
    """`wanted` is a height and a width, or the length of the shorter side."""
    if len(wanted) == 2:
        return tuple(wanted)
    return tuple(side * wanted[0] // min(size) for side in size)


def resize_image(
    image: Image,
    size: Sequence[int],
    antialias: bool,
    window: Box | None = None,
    interpolation: str = "bilinear",
) -> Image:
    """The image resized, or only a window of that.

    With `antialias` the result is Pillow's. Without, it is OpenCV's, and so Caffe's.
    """
    window = window or Box(0, 0, *size)
    if image.shape[1:] == tuple(size):
        return image[:, *window.slices]
    resize = functools.partial(
        _with_pillow if antialias else _with_opencv, is_cubic=interpolation == "bicubic"
    )
    if _is_colour(image):
        return resize(image.transpose(1, 2, 0), size, window).transpose(2, 0, 1)
    return np.stack([resize(plane, size, window) for plane in image])


def mirrored(image: Image) -> Image:
    if _is_colour(image) and is_interleaved(image):
        # NumPy would copy three bytes at a time, and take thirty times as long.
        return np.asarray(_opencv().flip(image.transpose(1, 2, 0), 1)).transpose(2, 0, 1)
    return image[..., ::-1]


def _is_colour(image: Image) -> bool:
    return len(image) == 3 and image.dtype == np.uint8


def _with_pillow(pixels: Image, size: Sequence[int], window: Box, is_cubic: bool) -> Image:
    """Resizes only a band that holds the window.

    Pillow takes a window's edges as float32, which may tip the rounding of one of its two passes.
    So only one axis is cut short, and no pixel is more than one level from the whole image's.
    A cubic filter's overshoot would enlarge that error, so it gets the whole image.
    """
    from PIL import Image as Pillow

    image = Pillow.fromarray(np.ascontiguousarray(pixels))
    if is_cubic:
        return np.asarray(image.resize((size[1], size[0]), Pillow.Resampling.BICUBIC))[
            window.slices
        ]
    (height, width), band = pixels.shape[:2], Box(0, 0, *size)
    if window.height * band.width < window.width * band.height:
        band, window = band._replace(top=window.top, height=window.height), window._replace(top=0)
    else:
        band, window = band._replace(left=window.left, width=window.width), window._replace(left=0)
    edges = (
        band.left * width / size[1],
        band.top * height / size[0],
        (band.left + band.width) * width / size[1],
        (band.top + band.height) * height / size[0],
    )
    resized = image.resize((band.width, band.height), Pillow.Resampling.BILINEAR, edges)
    return np.asarray(resized)[window.slices]


def _with_opencv(pixels: Image, size: Sequence[int], window: Box, is_cubic: bool) -> Image:
    """Resizes the whole image. OpenCV's way to resize a window is coarser, and no faster."""
    cv2 = _opencv()
    method = cv2.INTER_CUBIC if is_cubic else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(pixels, (size[1], size[0]), interpolation=method))[window.slices]


def _opencv() -> Any:
    # It takes a sixth of a second to import, which most jobs are spared.
    import cv2

    return cv2
