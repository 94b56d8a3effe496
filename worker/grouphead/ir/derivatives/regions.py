"""Which elements of a storage some views take in, without listing the elements."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from grouphead.ir.frames import covers
from grouphead.ir.shapes import Shape, contiguous_strides
from grouphead.ir.symbols import computed
from grouphead.ir.tensors import Storage, Tensor

_Box = tuple[int, tuple[tuple[int, int], ...]]
"""An offset, and the stride and length of each axis that has several entries."""


@dataclass(frozen=True)
class Region:
    """A view that carries on from the last joins its box, so a row of slices stays one box.

    The boxes are worked out by `computed`, which leaves the lengths in the views open.
    """

    is_empty: bool = True
    is_all: bool = False
    boxes: tuple[_Box, ...] = ()

    def including(self, view: Tensor) -> "Region":
        if self.is_all or covers(view):
            return Region(is_empty=False, is_all=True)
        boxes = computed(_including, self.boxes, view.offset, view.strides, view.shape)
        return Region(is_empty=False, boxes=boxes)

    def meets(self, view: Tensor) -> bool:
        if self.is_empty or self.is_all:
            return self.is_all
        return bool(computed(_meets, self.boxes, view.offset, view.strides, view.shape))


def whole(storage: Storage) -> Tensor:
    return Tensor(storage.shape, storage, contiguous_strides(storage.shape))


def repeats_elements(tensor: Tensor) -> bool:
    """False only if no two of its positions are the same element."""
    return not tensor.is_contiguous and bool(computed(_repeats, tensor.strides, tensor.shape))


def _repeats(strides: Shape, shape: Shape) -> bool:
    reach = 0
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride <= reach:
            return True
        reach += stride * max(length - 1, 0)
    return False


def _box(offset: int, strides: Shape, shape: Shape) -> _Box:
    return offset, tuple(axis for axis in zip(strides, shape, strict=True) if axis[1] > 1)


def _including(
    boxes: tuple[_Box, ...], offset: int, strides: Shape, shape: Shape
) -> tuple[_Box, ...]:
    if 0 in shape:
        return boxes
    new = _box(offset, strides, shape)
    joined = _joined(*sorted([boxes[-1], new])) if boxes else None
    return (*boxes[:-1], joined) if joined else (*boxes, new)


def _joined(first: _Box, second: _Box) -> _Box | None:
    """The two as one, if the second carries on along some axis where the first ends."""
    gap, ours, theirs = second[0] - first[0], dict(first[1]), dict(second[1])
    if first == second:
        return first
    if len(ours) < len(first[1]) or len(theirs) < len(second[1]):
        return None
    for stride in (*ours, *theirs, gap):
        length, more = ours.get(stride, 1), theirs.get(stride, 1)
        if gap and length * stride == gap and ours | {stride: 0} == theirs | {stride: 0}:
            return first[0], tuple((ours | {stride: length + more}).items())
    return None


def _meets(boxes: tuple[_Box, ...], offset: int, strides: Shape, shape: Shape) -> bool:
    view = _addresses(_box(offset, strides, shape))
    return 0 not in shape and any(np.shares_memory(view, _addresses(box)) for box in boxes)


def _addresses(box: _Box) -> NDArray[np.uint8]:
    """An array that lies as the box does. There is no memory behind it, so it cannot be read."""
    strides, shape = zip((1, 1), *box[1], strict=True)
    layout = {"shape": shape, "strides": strides, "data": (1 + box[0], True), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=layout))
