"""Shapes, and the strides of the two dense layouts."""

import math

from grouphead.ir.symbols import cached_by_shape

Shape = tuple[int, ...]

MAX_ELEMENTS = 2**31 - 1
"""The most elements in one blob, as in Caffe. Kernels rely on it to index with 32 bits."""

MAX_AXES = 32

PADDED_CHANNELS = 8
"""The bfloat16 values in the 16 bytes that tensor cores read at once."""


@cached_by_shape
def contiguous_strides(shape: Shape) -> Shape:
    """Row-major strides, in elements."""
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * max(shape[axis + 1], 1)
    return tuple(strides)


@cached_by_shape
def channels_last_strides(shape: Shape) -> Shape:
    """The strides of an (N, C, ...) tensor that is stored as (N, ..., C)."""
    batch, *spatial, channel = contiguous_strides((shape[0], *shape[2:], shape[1]))
    return (batch, channel, *spatial)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """As `numpy.broadcast_shapes`, which would pin the lengths."""
    result: Shape = ()
    for shape in shapes:
        if len(shape) > len(result):
            result, shape = shape, result
        if shape != result:
            extra = len(result) - len(shape)
            result = (*result[:extra], *map(_broadcast_length, result[extra:], shape))
    return result


def _broadcast_length(a: int, b: int) -> int:
    if b == 1 or a == 1 or a == b:
        return a if b == 1 else b
    raise ValueError(f"lengths {a} and {b} do not broadcast")


def padded_shape(shape: Shape) -> Shape | None:
    """That of images whose few channels are padded. None for any others, or if it is too large."""
    if len(shape) < 4 or not 0 < shape[1] < PADDED_CHANNELS:
        return None
    padded = (shape[0], PADDED_CHANNELS, *shape[2:])
    return padded if math.prod(padded) <= MAX_ELEMENTS else None


def describe(shape: Shape) -> str:
    """A shape as messages show it."""
    return " x ".join(map(str, shape)) or "a scalar"
