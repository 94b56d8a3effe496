"""The commonest pattern among maps and sums, for which the back ends have their fastest code."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from grouphead.ir.expressions import Position, leaves, shape_of
from grouphead.ir.ops import Map, Reduce
from grouphead.ir.shapes import Shape, contiguous_strides
from grouphead.ir.symbols import cached_by_shape, distinct
from grouphead.ir.tensors import Tensor

OperandRole = Literal["full", "channel", "scalar"]


@dataclass(frozen=True)
class LoopFrame:
    """A dense block of memory, seen as (outer, channels, inner) in the order of its addresses.

    Each tensor in a frame is *full* and lies exactly so, or is a vector with one number for each
    *channel*, or is a *scalar*. A map's output is full, and a sum's is not. With no vector among
    them, `outer` and `channels` are 1.
    """

    shape: Shape
    outer: int
    channels: int
    inner: int

    @property
    def size(self) -> int:
        return self.outer * self.channels * self.inner

    def role(self, tensor: Tensor) -> OperandRole:
        return "full" if tensor.size == self.size else "scalar" if tensor.size == 1 else "channel"


def extent(op: Map | Reduce) -> Shape:
    """The shape over which the op evaluates its expression."""
    return op.out.shape if isinstance(op, Map) else shape_of(op.expression)


def frame_of(members: Sequence[Map | Reduce]) -> LoopFrame | None:
    shape = extent(members[0])
    size = math.prod(shape)
    for op in members:
        has_position = any(isinstance(leaf, Position) for leaf in leaves(op.expression))
        is_no_sum = isinstance(op, Reduce) and (op.maximum or op.out.size == size)
        if has_position or is_no_sum or extent(op) != shape:
            return None
    tensors = {tensor for op in members for _, tensor in op.operands()}
    layouts = distinct([_long_axes(tensor) for tensor in tensors if tensor.size == size])
    vectors = distinct([_long_axes(tensor) for tensor in tensors if 1 < tensor.size < size])
    if len(layouts) != 1 or len(vectors) > 1 or not _is_dense(layout := layouts.pop()):
        return None
    if not vectors:
        return LoopFrame(shape, 1, 1, size)
    (stride, channels, axis), *others = vectors.pop()
    if others or stride != 1:
        return None
    inner = next(stride for stride, _, each in layout if each == axis)
    return LoopFrame(shape, size // (channels * inner), channels, inner)


def fit_one_loop(members: Sequence[Map | Reduce]) -> bool:
    """Whether one kernel can take them well: with a frame, or else with any broadcast and gaps.

    Without a frame the sums have one shape, nothing is an integer, and nothing is transposed.
    """
    if frame_of(members):
        return True
    shape = extent(members[0])
    sums = [op for op in members if isinstance(op, Reduce)]
    tensors = [tensor for op in members for _, tensor in op.operands()]
    size = math.prod(shape)
    orders = {tuple(axis for _, _, axis in _long_axes(x)) for x in tensors if x.size == size}
    return (
        len(orders) <= 1
        and all(extent(op) == shape for op in members)
        and all(op.out.shape == sums[0].out.shape and not op.maximum for op in sums)
        and not any(tensor.storage.is_integer for tensor in tensors)
    )


def is_dense(tensor: Tensor) -> bool:
    """Whether some order of the axes makes the tensor contiguous."""
    return _is_dense(_long_axes(tensor))


def covers(tensor: Tensor) -> bool:
    """Whether the tensor is all of its storage, in any order."""
    return tensor.size == tensor.storage.size and is_dense(tensor)


_Axes = tuple[tuple[int, int, int], ...]


def _long_axes(tensor: Tensor) -> _Axes:
    """Of each axis with more than one entry: its stride, its length, and its place from the end."""
    return _sorted_axes(tensor.strides + tensor.shape)


@cached_by_shape
def _sorted_axes(strides_and_shape: Shape) -> _Axes:
    rank = len(strides_and_shape) // 2
    axes = zip(strides_and_shape[:rank], strides_and_shape[rank:], range(-rank, 0), strict=True)
    return tuple(sorted((axis for axis in axes if axis[1] > 1), reverse=True))


def _is_dense(axes: _Axes) -> bool:
    lengths = tuple(length for _, length, _ in axes)
    return tuple(stride for stride, _, _ in axes) == contiguous_strides(lengths)
