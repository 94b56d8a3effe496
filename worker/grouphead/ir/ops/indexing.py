"""Ops that choose elements by their position.

An index is a real number, less its fraction, and chooses among at most 2**24 places. Tensors of
three axes are (outer, entries, inner).
"""

from dataclasses import dataclass, field
from typing import ClassVar

from grouphead.ir.ops.core import Op
from grouphead.ir.tensors import Tensor


@dataclass(frozen=True)
class Gather(Op):
    """`y[:, j] = x[:, indices[j]]`, or NaN where that is no entry of `x`."""

    outputs = ("y",)
    x: Tensor
    indices: Tensor
    y: Tensor


@dataclass(frozen=True)
class ScatterAdd(Op):
    """`y[:, indices[j]] += x[:, j]` for each j whose index is an entry of `y`.

    The result is the same on every run: no atomics.
    """

    accumulate: ClassVar[bool] = True
    outputs = ("y",)
    x: Tensor
    indices: Tensor
    y: Tensor


@dataclass(frozen=True)
class TopK(Op):
    """The largest entries of `x` in falling order, as many as the outputs hold, and their indices.

    Of equal entries the later comes first. A NaN ranks as an infinity.
    """

    outputs = ("values", "indices")
    x: Tensor
    values: Tensor
    indices: Tensor


@dataclass(frozen=True)
class Load(Op):
    """Fills `out` with a table that is known when the net is built: float32, in native order."""

    outputs = ("out",)
    out: Tensor
    table: bytes = field(repr=False)


@dataclass(frozen=True)
class RegionMax(Op):
    """From (N, C, H, W) to (regions, C, bins down, bins across), by maxima over bins.

    Region r lies in sample `images[r]`. Its bin (i, j) covers the rows from `rows[r, i, 0]` up to
    `rows[r, i, 1]`, and likewise `columns[r, j]`. Edges are whole numbers within the image, and
    never fall from one bin to the next; a bin with a NaN for an edge is empty.

    Each choice is `row * W + column` of the bin's first NaN, or else of its first maximum. An empty
    bin gives 0, and a region of no sample NaN; their choices are -1.
    """

    outputs = ("y", "choices")
    x: Tensor
    images: Tensor
    rows: Tensor
    columns: Tensor
    y: Tensor
    choices: Tensor


@dataclass(frozen=True)
class RegionMaxBackward(Op):
    """Each element of `dx` is the sum of `dy` over the bins that chose it."""

    outputs = ("dx",)
    dy: Tensor
    images: Tensor
    rows: Tensor
    columns: Tensor
    choices: Tensor
    dx: Tensor
