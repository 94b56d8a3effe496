"""The order in which a generated loop visits its elements, as the numbers of fused_loop.ll.

A vector's lanes lie along the axis where most of the data is contiguous. The rounds of a unit go on
along that axis too, or else down a block of rows, so that each column's values and sums can stay in
registers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from grouphead.backends.axes import StridedAxis, count, in_memory_order, long_axes
from grouphead.backends.cpu.codegen import Access
from grouphead.backends.cpu.library import UnsupportedError
from grouphead.backends.cpu.vectors import LANES
from grouphead.ir.expressions import Shaped
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Tensor

_ELEMENTS_PER_BLOCK = 1 << 11
"""The units of a block stay in the first-level cache, and their float32 sums stay short."""

_FEWEST_ROWS = 8
_LONGEST_ROW = 1 << 12
"""Longer rows are far enough apart for the hardware to follow each as a stream."""

_ELEMENTS_AHEAD = 512


class SumLayout(NamedTuple):
    """Where a part keeps one sum's totals, and where they go in its output."""

    start: int
    shape: Shape
    strides: Shape
    out_strides: Shape


class _Counter(NamedTuple):
    """A start, and the steps: to the next lane, vector and row, and along the other axes."""

    start: int
    lane: int
    piece: int
    row: int
    others: Shape
    purpose: str = "offset"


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
        rows = _rows(lanes, axes, weights, sums)
        if rows in axes:
            axes.remove(rows)
        positions = [math.prod(x.shape) for x in operands if not isinstance(x, Tensor)]
        if max([*positions, *(abs(stride) * LANES for stride in lanes.strides)]) >= 1 << 31:
            raise UnsupportedError("positions, and offsets within a vector, have 32 bits")

        self.lanes, pieces = lanes.length, -(-lanes.length // LANES)
        self.rounds = rows.length if rows else pieces
        self.block = _ELEMENTS_PER_BLOCK // LANES
        if rows:
            fewest = LANES if _is_across(rows, weights) else _FEWEST_ROWS
            self.block = max(_ELEMENTS_PER_BLOCK // lanes.length, fewest)

        self.width = 0
        self.sum_layouts: list[SumLayout] = []
        strides = list(
            zip(*(axis.strides for axis in (lanes, rows or unit_axis, *axes)), strict=True)
        )
        for n in sums:
            strides[n] = self._lay_out_sum([lanes.length, 1, *(x.length for x in axes)], strides[n])

        others = (0,) * len(axes)
        counters = {
            _Counter(0, 1, LANES, 0, others, "lanes"): 0,
            _Counter(0, 0, 0 if rows else 1, 1, others, "rounds"): 1,
        }
        self.accesses: list[Access] = []
        for n, (lane, row, *further) in enumerate(strides):
            counter = _Counter(0, lane, lane * LANES, row, tuple(further))
            moves = bool(row if rows else lane)
            number, ahead = counters.setdefault(counter, len(counters)), None
            if moves and lane == 1 and weights[n]:
                ahead = counters.setdefault(self._ahead(counter, bool(rows)), len(counters))
            kind = "same" if lane == 0 else "adjacent" if lane == 1 else "apart"
            self.accesses.append(Access(kind, moves, number, ahead))
        self.counters = len(counters)

        starts, lane_steps, piece_steps, row_steps, further_steps, _ = zip(*counters, strict=True)
        round_steps = row_steps if rows else piece_steps
        outer = [
            StridedAxis(pieces if rows else 1, piece_steps),
            StridedAxis(-(-self.rounds // self.block), tuple(self.block * s for s in round_steps)),
            *(
                StridedAxis(axis.length, steps)
                for axis, steps in zip(axes, zip(*further_steps, strict=True), strict=True)
            ),
        ]
        outer = [axis for axis in outer if axis.length > 1] or outer[:1]
        self.units = count(outer)
        self.table = [*starts, *lane_steps, *round_steps]
        self.table += [number for axis in outer for number in (axis.length, *axis.strides)]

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

    def _ahead(self, counter: _Counter, by_rows: bool) -> _Counter:
        """The hardware cannot foresee a walk down rows, so each unit fetches for the next block."""
        if not by_rows or self.lanes > _LONGEST_ROW:
            return counter._replace(start=_ELEMENTS_AHEAD // (self.block if by_rows else 1))
        ahead = counter._replace(start=self.block * counter.row)
        if counter.row == self.lanes:
            return ahead._replace(piece=self.block * LANES, row=LANES)
        return ahead


def _contiguous(axis: StridedAxis, weights: Sequence[int]) -> int:
    return sum(w for w, stride in zip(weights, axis.strides, strict=True) if stride == 1)


def _is_across(rows: StridedAxis, weights: Sequence[int]) -> bool:
    """Whether a large operand is contiguous along the rows, so that its lanes are far apart."""
    return _contiguous(rows, weights) >= max(weights)


def _rows(
    lanes: StridedAxis, axes: Sequence[StridedAxis], weights: Sequence[int], sums: Sequence[int]
) -> StridedAxis | None:
    """The axis of a unit's rounds, if not that of the lanes. Every sum must be over it."""
    summed = [axis for axis in axes if not any(axis.strides[n] for n in sums)]
    rows = max(summed, key=lambda axis: _is_across(axis, weights), default=None)
    if any(lanes.strides[n] for n in sums):
        return rows or StridedAxis(1, (0,) * len(weights))
    if rows is None or lanes.length <= LANES or _is_across(rows, weights):
        return rows
    has_columns = any(a and not b for a, b in zip(lanes.strides, rows.strides, strict=True))
    return rows if has_columns and lanes.length <= _LONGEST_ROW else None
