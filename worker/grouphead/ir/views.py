"""Other ways to see a strided tensor, none of which copies it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from grouphead.ir.shapes import Shape, contiguous_strides
from grouphead.ir.tensors import Tensor


def permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    shape, strides = (tuple(each[i] for i in order) for each in (tensor.shape, tensor.strides))
    return replace(tensor, shape=shape, strides=strides)


def transposed(stack: Tensor) -> Tensor:
    """The tensor with its last two axes swapped."""
    rank = len(stack.shape)
    return permuted(stack, (*range(rank - 2), rank - 1, rank - 2))


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """The tensor behind as many axes of length 1 as broadcasting to that rank implies."""
    added = rank - len(tensor.shape)
    shape, strides = (1,) * added + tensor.shape, (0,) * added + tensor.strides
    return replace(tensor, shape=shape, strides=strides) if added else tensor


def expanded(tensor: Tensor, shape: Shape) -> Tensor:
    """The tensor broadcast to a shape, with a stride of 0 along each axis that it repeats."""
    tensor = with_rank(tensor, len(shape))
    axes = zip(tensor.shape, shape, tensor.strides, strict=True)
    strides = tuple(stride if length == wanted else 0 for length, wanted, stride in axes)
    return replace(tensor, shape=shape, strides=strides)


def reshaped(tensor: Tensor, shape: Shape) -> Tensor | None:
    """The same elements in row-major order, in a shape of the same size, if strides can say so."""
    if tensor.is_contiguous:
        return tensor.reshape(*shape)
    runs: list[tuple[int, int]] = []
    for length, stride in zip(tensor.shape, tensor.strides, strict=True):
        if runs and length > 1 and runs[-1][1] == length * stride:
            runs[-1] = (runs[-1][0] * length, stride)
        elif length > 1:
            runs.append((length, stride))
    strides: list[int] = []
    left, stride = 1, 1
    for length in reversed(shape):
        if left == 1 and length > 1:
            left, stride = runs.pop()
        if left % length:
            return None
        strides.append(stride)
        left, stride = left // length, stride * length
    return replace(tensor, shape=shape, strides=tuple(reversed(strides)))


def seen_through(tensor: Tensor, copy: Tensor, source: Tensor) -> Tensor | None:
    """The tensor's elements in `source`, if strides reach them there.

    `copy` holds the values of `source`, and is all of the tensor's storage.
    """
    outermost_first = sorted(range(len(copy.shape)), key=lambda axis: -copy.strides[axis])
    axes = [axis for axis, length in enumerate(tensor.shape) if length > 1 and tensor.strides[axis]]
    axes.sort(key=lambda axis: -tensor.strides[axis])
    # The tensor must be a box within the storage, cut into axes at the tensor's own strides.
    steps = [copy.size, *(tensor.strides[axis] for axis in axes), 1]
    if any(step < 0 or outer % step for outer, step in pairwise(steps)):
        return None
    lengths = tuple(outer // step for outer, step in pairwise(steps))
    whole = reshaped(permuted(source, outermost_first), lengths)
    corner = [tensor.offset % outer // step for outer, step in pairwise(steps)]
    ends = (start + tensor.shape[axis] for start, axis in zip(corner, axes, strict=False))
    if whole is None or any(end > length for end, length in zip(ends, lengths, strict=False)):
        return None
    found = dict(zip(axes, whole.strides, strict=False))
    strides = tuple(found.get(axis, stride) for axis, stride in enumerate(tensor.strides))
    offset = sum(start * stride for start, stride in zip(corner, whole.strides, strict=True))
    return Tensor(tensor.shape, source.storage, strides, source.offset + offset)


def row_pitch(stack: Tensor) -> int | None:
    """The leading dimension of the matrices in the last two axes, if they lie row by row."""
    (rows, columns), (pitch, step) = stack.shape[-2:], stack.strides[-2:]
    pitch = pitch if rows > 1 else columns
    return pitch if (step == 1 or columns == 1) and pitch >= columns else None


def is_matrix(stack: Tensor) -> bool:
    """Whether `MatMul` takes the tensor as it lies."""
    is_forwards = min(stack.strides) >= 0
    return is_forwards and (row_pitch(stack) or row_pitch(transposed(stack))) is not None


def packed_strides(tensor: Tensor) -> Shape:
    """Strides that leave no gaps, and keep the axes in the order in which they lie."""
    # An axis that repeats goes outside, so that each matrix still lies by rows or by columns.
    reaches = [abs(stride) or math.inf for stride in tensor.strides]
    order = sorted(range(len(reaches)), key=lambda axis: -reaches[axis])
    lengths = tuple(tensor.shape[axis] for axis in order)
    packed = dict(zip(order, contiguous_strides(lengths), strict=True))
    return tuple(packed[axis] for axis in range(len(order)))


def merged_axes(tensors: Sequence[Tensor], count: int) -> list[Tensor]:
    """Tensors that agree in their first `count` axes, with as few of those as strides allow."""
    order = sorted(range(count), key=lambda axis: -abs(tensors[0].strides[axis]))
    axes: list[tuple[int, Shape]] = []
    for axis in order:
        length, strides = tensors[0].shape[axis], tuple(each.strides[axis] for each in tensors)
        if length > 1 and axes and axes[-1][1] == tuple(length * each for each in strides):
            axes[-1] = (axes[-1][0] * length, strides)
        elif length > 1:
            axes.append((length, strides))
    return [
        replace(
            tensor,
            shape=(*(length for length, _ in axes), *tensor.shape[count:]),
            strides=(*(strides[index] for _, strides in axes), *tensor.strides[count:]),
        )
        for index, tensor in enumerate(tensors)
    ]
