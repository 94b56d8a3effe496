"""The order in which a generated loop visits its elements, as the numbers of fused_loop.ll.

A vector's lanes lie along the axis where most of the data is contiguous. A unit's rounds go on
along that axis, which reads memory in order, and a line's units are then rows. Where a row is only
one vector long, or the loop transposes, the rounds go down the rows instead.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from grouphead.backends.axes import StridedAxis, count, in_memory_order, long_axes
from grouphead.backends.cpu.codegen import MOST_TERMS, Access, Varies
from grouphead.backends.cpu.library import UnsupportedError
from grouphead.backends.cpu.vectors import LANES
from grouphead.ir.expressions import Shaped
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Tensor


class SumLayout(NamedTuple):
    """Where a part keeps one sum's totals, and where they go in its output."""

    start: int
    shape: Shape
    strides: Shape
    out_strides: Shape


class Tiling:
    """Has most of codegen's `SIZES`, and in `table` the rows that follow the operands.

    `sums` says which of the operands are the outputs of sums.
    """

    def __init__(self, shape: Shape, operands: Sequence[Shaped], sums: Sequence[int]) -> None:
        weights = [x.size if isinstance(x, Tensor) else 0 for x in operands]
        leader = weights.index(max(weights))
        unit_axis = StridedAxis(1, (0,) * len(operands))
        axes = in_memory_order(long_axes(shape, operands), leader) or [unit_axis]
        lanes = max(axes, key=lambda axis: _contiguous(axis, weights))
        axes.remove(lanes)
        positions = [math.prod(x.shape) for x in operands if not isinstance(x, Tensor)]
        if max([*positions, *(abs(stride) * LANES for stride in lanes.strides)]) >= 1 << 31:
            raise UnsupportedError("positions, and offsets within a vector, have 32 bits")
        rows, downwards = _rows(lanes, axes, weights, sums)
        if rows in axes:
            axes.remove(rows)
        axes = [lanes, rows or unit_axis, *axes]
        strides = list(zip(*(axis.strides for axis in axes), strict=True))
        self.width = 0
        self.sum_layouts: list[SumLayout] = []
        for n in sums:
            strides[n] = self._lay_out_sum([axis.length for axis in axes], strides[n])

        # Operands that lie alike share a counter.
        offsets = {each: k for k, each in enumerate(dict.fromkeys(strides), 2)}
        self.counters = 2 + len(offsets)
        self.accesses = [_access(each, offsets[each], rows, downwards) for each in strides]
        lane_steps, row_steps, *other_steps = zip(*offsets, strict=True)
        along = StridedAxis(
            -(-lanes.length // LANES), (LANES, int(not downwards), *(LANES * s for s in lane_steps))
        )
        down = StridedAxis(axes[1].length, (0, int(downwards), *row_steps))
        inner, middle = (down, along) if downwards else (along, down)
        blocks = StridedAxis(
            -(-inner.length // MOST_TERMS), tuple(MOST_TERMS * s for s in inner.strides)
        )
        outer = [middle] * bool(rows) + [blocks] * (blocks.length > 1)
        outer += [
            StridedAxis(x.length, (0, 0, *s)) for x, s in zip(axes[2:], other_steps, strict=True)
        ]
        self.lanes, self.rounds, self.units = lanes.length, inner.length, count(outer)
        self.table = [1, 0, *lane_steps, *inner.strides]
        self.table += [n for axis in outer or [blocks] for n in (axis.length, *axis.strides)]

    def _lay_out_sum(self, lengths: Sequence[int], out_strides: Shape) -> Shape:
        """The strides of a sum's totals. Whole vectors are added to them, so they are padded."""
        strides, size = [], 1
        for axis, (length, out_stride) in enumerate(zip(lengths, out_strides, strict=True)):
            strides.append(size if out_stride else 0)
            size *= 1 if not out_stride else length if axis else length + -length % LANES
        shape = tuple(n if kept else 1 for n, kept in zip(lengths, strides, strict=True))
        self.sum_layouts.append(SumLayout(self.width, shape, tuple(strides), out_strides))
        self.width += size
        return tuple(strides)


def _access(strides: Shape, counter: int, rows: StridedAxis | None, downwards: bool) -> Access:
    lane, row = strides[:2]
    by_round = row if downwards else lane
    by_unit = row if rows and lane and not downwards else any(strides)
    varies = Varies(Varies.BY_ROUND * bool(by_round) | Varies.BY_UNIT * bool(by_unit))
    return Access("same" if lane == 0 else "adjacent" if lane == 1 else "apart", varies, counter)


def _contiguous(axis: StridedAxis, weights: Sequence[int]) -> int:
    return sum(w for w, stride in zip(weights, axis.strides, strict=True) if stride == 1)


def _is_across(rows: StridedAxis, weights: Sequence[int]) -> bool:
    """Whether a large operand is contiguous along the rows, so that its lanes are far apart."""
    return _contiguous(rows, weights) >= max(weights)


def _rows(
    lanes: StridedAxis, axes: Sequence[StridedAxis], weights: Sequence[int], sums: Sequence[int]
) -> tuple[StridedAxis | None, bool]:
    """The axis that the loop follows after the lanes', and whether the rounds go down it."""
    summed = [axis for axis in axes if not any(axis.strides[n] for n in sums)]
    if across := [axis for axis in summed if _is_across(axis, weights)]:
        return across[0], True
    if summed and lanes.length <= LANES:
        return summed[0], True
    if column_sums := [n for n in sums if lanes.strides[n]]:
        summed = [axis for axis in axes if not any(axis.strides[n] for n in column_sums)]
        return summed[0] if summed else StridedAxis(1, (0,) * len(weights)), False
    return axes[0] if axes and lanes.length <= MOST_TERMS * LANES else None, False
