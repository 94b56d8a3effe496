"""Resizing images."""

import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from grouphead.ir.expressions import Expr, Position, minimum, trunc
from grouphead.ir.ops import Gather, Map, Reduce
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.symbols import computed
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import LayerType, Operands, Ops, ShapeError, require_image
from grouphead.layers.registry import register
from grouphead.spec.base import PositiveCount, Upper

_HEIGHT, _WIDTH = 2, 3


class _Resampling(LayerType):
    """Resizes across and then down. Each new pixel is a weighted sum of the old ones near it."""

    def _neighbours(self, axis: int, old: int, new: int) -> list[tuple[Expr, Expr | float]]:
        """For each of a new pixel's sources along one axis: its place, and its share."""
        raise NotImplementedError

    def forward(self, io: Operands) -> Ops:
        wide = io.scratch("wide", _resized_across(io))
        for axis, x, y in ((_WIDTH, io.bottom[0], wide), (_HEIGHT, wide, io.top[0])):
            terms = []
            old, new = x.shape[axis], y.shape[axis]
            for side, (source, share) in enumerate(self._neighbours(axis, old, new)):
                places = io.scratch(f"side {side} along {axis}", (new,))
                values = io.scratch(f"values at {places.storage.name}", _along(y, axis).shape)
                yield Map(places, source)
                yield Gather(_along(x, axis), places, values)
                terms.append(values * share)
            yield Map(_along(y, axis), sum(terms[1:], terms[0]))


@register
class Interp(_Resampling):
    """Bilinear resizing that keeps the corner pixels in place. From the DeepLab and PSPNet forks.

    The size is a second bottom's, or `height` by `width`. Or else a length `n` shrinks to
    `(n - 1) // shrink_factor + 1`, and then zooms to `(n - 1) * zoom_factor + 1`. As in the
    forks, one factor overrides `height` and `width`. Negative pads crop the image first.
    """

    bottom_count: ClassVar = range(1, 3)
    height: PositiveCount | None = None
    width: PositiveCount | None = None
    zoom_factor: PositiveCount | None = None
    shrink_factor: PositiveCount | None = None
    pad_beg: Annotated[int, Field(le=0)] = 0
    pad_end: Annotated[int, Field(le=0)] = 0

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        shape, *models = map(require_image, bottoms)
        lengths = [length + self.pad_beg + self.pad_end for length in shape[2:]]
        if any(length < 1 for length in lengths):
            raise ShapeError(
                f"the pads leave nothing of an image of {describe(shape[2:])}", "pad_beg"
            )
        if models:
            return [(*shape[:2], *models[0][2:])]
        # The forks prefer one factor to a size, and a size to both factors.
        if self.height and self.width and bool(self.zoom_factor) == bool(self.shrink_factor):
            return [(*shape[:2], self.height, self.width)]
        if not (self.zoom_factor or self.shrink_factor):
            raise ShapeError(
                "the size is missing; give height and width, zoom_factor, shrink_factor or a "
                "second bottom",
                "height",
            )
        shrink, zoom = self.shrink_factor or 1, self.zoom_factor or 1
        return [(*shape[:2], *((length - 1) // shrink * zoom + 1 for length in lengths))]

    def is_differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def _neighbours(self, axis: int, old: int, new: int) -> list[tuple[Expr, Expr | float]]:
        inside = _bilinear(old + self.pad_beg + self.pad_end, new)
        return [(place - self.pad_beg, share) for place, share in inside]


_Factor = Annotated[float, Field(gt=0, lt=2**31)]


@register
class Resize(_Resampling):
    """Multiplies height and width by factors, and rounds them down.

    NEAREST takes the pixel at `index / scale`, rounded down. BILINEAR keeps the corners in place.
    """

    mode: Upper[Literal["NEAREST", "BILINEAR"]] = "NEAREST"
    height_scale: _Factor = 1
    width_scale: _Factor = 1

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        shape = require_image(bottoms[0])
        sides = zip(shape[2:], self._scales, strict=True)
        return [(*shape[:2], *(computed(_scaled, *side) for side in sides))]

    def forward(self, io: Operands) -> Ops:
        (x,), (y,) = io.bottom, io.top
        if self._repeats:
            yield Map(_blocks(y, x), _blocks(x, x))
        else:
            yield from super().forward(io)

    def backward(self, io: Operands) -> Ops:
        if self._repeats and (dx := io.bottom_diff[0]):
            yield Reduce(_blocks(dx, dx), _blocks(io.top_diff[0], dx))
        else:
            yield from super().backward(io)

    @property
    def _scales(self) -> tuple[float, float]:
        return self.height_scale, self.width_scale

    @property
    def _repeats(self) -> bool:
        return self.mode == "NEAREST" and all(each == int(each) for each in self._scales)

    def _neighbours(self, axis: int, old: int, new: int) -> list[tuple[Expr, Expr | float]]:
        if self.mode == "BILINEAR":
            return _bilinear(old, new)
        return [(minimum(trunc(Position((new,)) / self._scales[axis - _HEIGHT]), old - 1), 1)]


def _scaled(length: int, scale: float) -> int:
    """In float32, as Caffe2 computes it."""
    return int(np.float32(length) * np.float32(scale))


def _blocks(image: Tensor, small: Tensor) -> Tensor:
    """An image as one block of pixels for each pixel of `small`."""
    height, width = small.shape[2:]
    rows, columns = image.shape[2] // max(height, 1), image.shape[3] // max(width, 1)
    return image.reshape(math.prod(image.shape[:2]), height, rows, width, columns)


def _bilinear(old: int, new: int) -> list[tuple[Expr, Expr | float]]:
    """The old pixels on each side of a new one, where the first and last stay in place."""
    step = (old - 1) / (new - 1) if new > 1 else 0
    before = trunc(Position((new,)) * step)
    exact = Position((new, 1)) * step
    beyond = exact - trunc(exact)
    shares = enumerate((1 - beyond, beyond))
    return [(minimum(before + side, old - 1), share) for side, share in shares]


def _resized_across(io: Operands) -> Shape:
    return (*io.bottom[0].shape[:_WIDTH], io.top[0].shape[_WIDTH])


def _along(image: Tensor, axis: int) -> Tensor:
    shape = image.shape
    return image.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
