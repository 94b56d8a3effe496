"""Layers that copy one blob's elements, or some of them, into another shape or order."""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Annotated, ClassVar

from pydantic import Field

from grouphead.ir.ops import Map
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.symbols import computed
from grouphead.ir.tensors import Tensor
from grouphead.ir.views import permuted
from grouphead.layers.base import (
    ANY_NUMBER,
    BlobShape,
    LayerType,
    Operands,
    Ops,
    ShapeError,
    box,
    canonical_axis,
    with_length,
)
from grouphead.layers.registry import register
from grouphead.spec.base import Count, PositiveCount, Repeated, Spec

_COPY, _INFER = 0, -1


class _Copying(LayerType):
    """Copies the first bottom, or a part of it, to the top. Any other bottoms only lend shapes."""

    def _views(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The bottom and the top, seen so that equal places match.

        Where it can, the bottom keeps its own shape, so that it may stay in any layout.
        """
        return x, y.reshape(*x.shape)

    def is_differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def forward(self, io: Operands) -> Ops:
        source, target = self._views(io.bottom[0], io.top[0])
        yield Map(target, source)


class _Permuting(_Copying):
    def _order(self, shape: Shape) -> Shape:
        """For each axis of the top, the bottom's."""
        raise NotImplementedError

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        return [tuple(bottoms[0][axis] for axis in self._order(bottoms[0]))]

    def _views(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        order = self._order(x.shape)
        return x, permuted(y, tuple(map(order.index, range(len(order)))))


@register
class Flatten(_Copying):
    """Merges the axes from `axis` to `end_axis` into one."""

    axis: int = 1
    end_axis: int = -1

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        (shape,) = bottoms
        start = canonical_axis(self.axis, shape)
        stop = canonical_axis(self.end_axis, shape, "end_axis") + 1
        if stop < start:
            raise ShapeError(f"end_axis {self.end_axis} comes before axis {self.axis}", "end_axis")
        return [(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])]


@register
class Reshape(_Copying):
    """Puts `shape` in place of `num_axes` axes from `axis` on; -1 axes means all.

    In `shape`, 0 keeps the bottom's length on that axis, and one -1 takes what is left.
    """

    shape: BlobShape[Annotated[int, Field(ge=_INFER)]] = ()
    axis: int = 0
    num_axes: Annotated[int, Field(ge=-1)] = -1

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        (whole,) = bottoms
        start = self.axis if self.axis >= 0 else len(whole) + 1 + self.axis
        stop = len(whole) if self.num_axes < 0 else start + self.num_axes
        if not 0 <= start <= stop <= len(whole):
            raise ShapeError(
                f"axis {self.axis} and num_axes {self.num_axes} reach outside a bottom of "
                f"{describe(whole)}",
                "axis",
            )
        if self.shape.count(_INFER) > 1:
            raise ShapeError("only one length can be inferred; keep one -1 in shape", "shape")
        kept = {axis for axis, length in enumerate(self.shape, start) if length == _COPY}
        if max(kept, default=-1) >= len(whole):
            raise ShapeError(
                f"a 0 in shape copies axis {max(kept)}, which a bottom of {describe(whole)} lacks",
                "shape",
            )
        lengths = [whole[axis] if axis in kept else n for axis, n in enumerate(self.shape, start)]
        top = (*whole[:start], *lengths, *whole[stop:])
        if _INFER in top:
            top = with_length(top, top.index(_INFER), _missing_length(whole, top))
        if math.prod(top) != math.prod(whole):
            raise ShapeError(
                f"the {math.prod(whole):,} elements of a bottom of {describe(whole)} do not fill "
                f"the shape {list(self.shape)}",
                "shape",
            )
        return [top]


def _missing_length(whole: Shape, top: Shape) -> int:
    """Axes of no entries cancel, so that a blob of no rows keeps the size of a row."""
    if top.count(0) < whole.count(0):
        return 0
    return math.prod(n for n in whole if n) // math.prod(n for n in top if n > 0)


class Length(Spec):
    """The product of `times` and the lengths in `of`, each a bottom's index and an axis."""

    of: tuple[tuple[Count, int], ...] = ()
    times: Annotated[int, Field(ge=-1, lt=2**31)] = 1
    divided_by: PositiveCount = 1


@register
class ReshapeLike(_Copying):
    """Gives the first bottom the shape of the last, or a `shape` made of the bottoms' lengths.

    Each length is `{of: [[bottom, axis], ...], times: 1, divided_by: 1}`: the product of those
    axes' lengths, scaled. One length may be `{times: -1}`, which stands for whatever is left.
    """

    bottom_count: ClassVar = ANY_NUMBER
    shape: Repeated[Length] = ()

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        lengths = tuple(_evaluate(each, bottoms) for each in self.shape) or bottoms[-1]
        size, given = math.prod(bottoms[0]), math.prod(each for each in lengths if each >= 0)
        shape = tuple(size // max(given, 1) if each < 0 else each for each in lengths)
        if math.prod(shape) != size or sum(each < 0 for each in lengths) > 1:
            raise ShapeError(
                f"a bottom of {describe(bottoms[0])} cannot become {describe(lengths)}", "shape"
            )
        return [shape]


def _evaluate(length: Length, bottoms: Sequence[Shape]) -> int:
    product = length.times
    for index, axis in length.of:
        if index >= len(bottoms):
            raise ShapeError(f"there is no bottom {index}; count them from 0", "shape")
        product *= bottoms[index][canonical_axis(axis, bottoms[index])]
    return product // length.divided_by


@register
class Permute(_Permuting):
    """Reorders the axes: first those in `order`, then the others. From the SSD fork."""

    order: Repeated[Count] = ()

    def _order(self, shape: Shape) -> Shape:
        if len(set(self.order)) < len(self.order) or max(self.order, default=-1) >= len(shape):
            raise ShapeError(
                f"order {list(self.order)} must name axes of a bottom of {describe(shape)}, "
                "from 0 and each once",
                "order",
            )
        return (*self.order, *(axis for axis in range(len(shape)) if axis not in self.order))


@register
class ReverseAxes(_Permuting):
    """Puts the axes in reverse order, however many there are."""

    def _order(self, shape: Shape) -> Shape:
        return tuple(reversed(range(len(shape))))


@register
class Crop(_Copying):
    """Cuts the first bottom to the second's lengths on the axes from `axis` on.

    `offset` is one number for all of those axes, or one for each.
    """

    bottom_count: ClassVar = range(2, 3)
    axis: int = 2
    offset: Repeated[Count] = ()

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        whole, model = bottoms
        corner = self._corner(whole)
        axis = len(whole) - len(corner)
        lengths = model[axis : len(whole)]
        if len(lengths) < len(corner) or any(
            start + length > limit
            for start, length, limit in zip(corner, lengths, whole[axis:], strict=True)
        ):
            raise ShapeError(
                f"from axis {axis} on, {describe(model)} at offset {list(corner)} does not fit in "
                f"{describe(whole)}; give the blob to crop first, and check the offset"
            )
        return [(*whole[:axis], *lengths)]

    def _corner(self, shape: Shape) -> Shape:
        axes = len(shape) - canonical_axis(self.axis, shape)
        if len(self.offset) <= 1:
            return (self.offset or (0,)) * axes
        if len(self.offset) != axes:
            raise ShapeError(
                f"offset has {len(self.offset)} numbers for {axes} cropped axes; "
                "give one for all, or one for each",
                "offset",
            )
        return self.offset

    def _views(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        corner = self._corner(x.shape)
        return box(x, corner, y.shape[-len(corner) :]), y


@register
class Narrow(_Copying):
    """The entries from `start` up to `stop` along `axis`, counted as in a slice of Python's."""

    axis: int = 1
    start: int = 0
    stop: int | None = None

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        return [self._part(Tensor.new("bottom", bottoms[0])).shape]

    def _part(self, whole: Tensor) -> Tensor:
        axis = canonical_axis(self.axis, whole.shape)
        entries = computed(_entries, whole.shape[axis], self.start, self.stop)
        return whole.narrow(axis, computed(attrgetter("start"), entries), computed(len, entries))

    def _views(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self._part(x), y


def _entries(length: int, start: int, stop: int | None) -> range:
    return range(length)[start:stop]


@register
class Tile(LayerType):
    """Repeats the whole blob `tiles` times along `axis`."""

    tiles: PositiveCount
    axis: int = 1

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        (shape,) = bottoms
        axis = canonical_axis(self.axis, shape)
        return [with_length(shape, axis, shape[axis] * self.tiles)]

    def forward(self, io: Operands) -> Ops:
        yield Map(self._by_tile(io.top[0], self.tiles, io), self._by_tile(io.bottom[0], 1, io))

    def _by_tile(self, tensor: Tensor, tiles: int, io: Operands) -> Tensor:
        shape = io.bottom[0].shape
        return tensor.reshape(math.prod(shape[: self.axis]), tiles, math.prod(shape[self.axis :]))
