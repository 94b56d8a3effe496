"""Sliding windows: how Caffe spells them, how many fit, and their taps as a tensor."""

import math
from dataclasses import dataclass, replace
from operator import mul
from typing import Self

import numpy as np

from grouphead.ir.expressions import Constant
from grouphead.ir.ops import Map
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import Operands, Ops, ShapeError, box


def per_axis(
    option: str, values: Shape, pair: tuple[int | None, int | None], axes: int, default: int | None
) -> Shape:
    """One number for each spatial axis, from `option` itself or from its `_h` and `_w` pair."""
    stem = option.removesuffix("_size")
    if pair == (None, None):
        if not values and default is not None:
            return (default,) * axes
        if not values and axes:
            raise ShapeError(f"{option} is missing; give it, or {stem}_h and {stem}_w", option)
        if len(values) not in (1, axes):
            raise ShapeError(
                f"{option} has {len(values)} numbers for {axes} spatial axes; "
                "give one for all, or one for each",
                option,
            )
        return values * axes if len(values) == 1 else values
    if values:
        raise ShapeError(f"give either {option}, or {stem}_h and {stem}_w, but not both", option)
    if axes != 2:
        raise ShapeError(f"{stem}_h and {stem}_w need 2 spatial axes, not {axes}; use {option}")
    height, width = (default if each is None else each for each in pair)
    if height is None or width is None:
        raise ShapeError(f"give both {stem}_h and {stem}_w", f"{stem}_h")
    return height, width


def same_padding(length: int, kernel: int, stride: int) -> tuple[int, int]:
    """The margins that give a window one position for each stride. The later takes an odd entry."""
    total = (-(-length // stride) - 1) * stride + kernel - length
    return math.trunc(total / 2), total - math.trunc(total / 2)


@dataclass(frozen=True)
class Windows:
    """`count` windows along an axis of `length` entries. The first starts at `-pad`."""

    length: int
    kernel: int
    stride: int
    pad: int
    count: int

    @classmethod
    def fitted(
        cls,
        length: int,
        kernel: int,
        stride: int,
        pads: tuple[int, int],
        *,
        rounds_up: bool,
        drops_last: bool,
    ) -> Self:
        """As many as fit between the pads, which may be none.

        Rounding up can add a last window that starts past the image; `drops_last` leaves it out.
        """
        travel = length + sum(pads) - kernel
        count = (-(-travel // stride) if rounds_up else travel // stride) + 1
        count -= rounds_up and drops_last and (count - 1) * stride >= length + pads[0]
        return cls(length, kernel, stride, pads[0], count)

    @property
    def reach(self) -> int:
        """How far the last window reaches past the end."""
        return max(0, (self.count - 1) * self.stride - self.pad + self.kernel - self.length)


@dataclass(frozen=True)
class Patches:
    """Windows over the last axes of a blob. Taps outside the image read zeros."""

    blob: Shape
    kernel: Shape
    windows: Shape
    stride: Shape
    pad: Shape
    dilation: Shape

    @property
    def shape(self) -> Shape:
        return (*self._planes, *self.kernel, *self.windows)

    def copy_out(self, x: Tensor, patches: Tensor, io: Operands) -> Ops:
        padded = x
        if self._padded != self.blob:
            padded = io.scratch("padded", self._padded)
            yield Map(padded, Constant(0))
            yield Map(box(padded, self.pad, self._image), x)
        yield Map(patches, self._overlapping(padded))

    def add_up(self, patches: Tensor, x: Tensor, io: Operands) -> Ops:
        """Each element of `x` becomes the sum of the taps that lie on it."""
        padded = x if self._padded == self.blob else io.scratch("padded sum", self._padded)
        yield Map(padded, Constant(0))
        # The windows of one tap never meet on a pixel, and nor do the taps of one window.
        ones = (1,) * len(self.kernel)
        by_tap = math.prod(self.kernel) <= math.prod(self.windows)
        part = (*ones, *self.windows) if by_tap else (*self.kernel, *ones)
        for corner in np.ndindex((*self.kernel, *ones) if by_tap else (*ones, *self.windows)):
            pixels = box(self._overlapping(padded), corner, part)
            yield Map(pixels, pixels + box(patches, corner, part))
        if padded is not x:
            yield Map(x, box(padded, self.pad, self._image))

    @property
    def _planes(self) -> Shape:
        return self.blob[: len(self.blob) - len(self.kernel)]

    @property
    def _image(self) -> Shape:
        return self.blob[len(self._planes) :]

    @property
    def _padded(self) -> Shape:
        window = (self.kernel, self.windows, self.stride, self.pad, self.dilation)
        lengths = (
            max(pad + length, (count - 1) * stride + (taps - 1) * dilation + 1)
            for length, taps, count, stride, pad, dilation in zip(self._image, *window, strict=True)
        )
        return (*self._planes, *lengths)

    def _overlapping(self, padded: Tensor) -> Tensor:
        planes, pixels = padded.strides[: len(self._planes)], padded.strides[len(self._planes) :]
        strides = (*planes, *map(mul, pixels, self.dilation), *map(mul, pixels, self.stride))
        return replace(padded, shape=self.shape, strides=strides)
