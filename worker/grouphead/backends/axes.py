"""The axes over which a kernel passes, with the strides of its broadcast operands."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from grouphead.ir.expressions import Shaped
from grouphead.ir.shapes import Shape, contiguous_strides
from grouphead.ir.tensors import Tensor


class StridedAxis(NamedTuple):
    """An axis's length, and each operand's stride along it."""

    length: int
    strides: Shape


def long_axes(shape: Shape, operands: Sequence[Shaped]) -> list[StridedAxis]:
    """The axes of `shape` that are longer than 1. Operands broadcast to it."""
    strides = [_broadcast_strides(operand, len(shape)) for operand in operands]
    return [
        StridedAxis(n, tuple(along)) for n, *along in zip(shape, *strides, strict=True) if n > 1
    ]


def in_memory_order(axes: Iterable[StridedAxis], leader: int) -> list[StridedAxis]:
    """The axes, fastest first for operand `leader`. Those that all cross as one are joined."""
    joined: list[StridedAxis] = []
    for axis in sorted(axes, key=lambda axis: pace(axis, leader)):
        if joined and axis.strides == tuple(joined[-1].length * s for s in joined[-1].strides):
            joined[-1] = StridedAxis(joined[-1].length * axis.length, joined[-1].strides)
        else:
            joined.append(axis)
    return joined


def pace(axis: StridedAxis, operand: int) -> float:
    """How far apart an operand's elements are. An axis that it does not have comes last."""
    return abs(axis.strides[operand]) or math.inf


def count(axes: Iterable[StridedAxis]) -> int:
    return math.prod(axis.length for axis in axes)


def _broadcast_strides(operand: Shaped, rank: int) -> Shape:
    own = operand.strides if isinstance(operand, Tensor) else contiguous_strides(operand.shape)
    strides = [0 if n == 1 else stride for n, stride in zip(operand.shape, own, strict=True)]
    padded = [0] * rank + strides
    return tuple(padded[len(padded) - rank :])
