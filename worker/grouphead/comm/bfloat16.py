"""Rounding to bfloat16 on the host. Its numbers are held as uint16, which NumPy and MPI know."""

from collections.abc import Iterator

import numpy as np

from grouphead.backends.base import HostArray

_BLOCK = 1 << 16
"""So many elements stay in a core's cache from one pass to the next."""

_NAN = 0x7FFF


def narrow(out: HostArray, reals: HostArray) -> None:
    """To the nearest, and in a tie to the even one."""
    for part in _blocks(reals.size):
        bits = reals[part].view(np.uint32)
        rounded = bits >> 16
        rounded &= 1
        rounded += 0x7FFF
        rounded += bits
        np.right_shift(rounded, 16, out=out[part], casting="unsafe")
        # The carry would turn some NaNs into zero, and others into infinity.
        np.copyto(out[part], _NAN, where=np.isnan(reals[part]))


def widen(out: HostArray, halves: HostArray) -> None:
    np.left_shift(halves, 16, out=out.view(np.uint32), dtype=np.uint32)


@np.errstate(all="ignore")
def add_rows(out: HostArray, rows: HostArray) -> None:
    """Adds them in float32, from the first to the last, and rounds once."""
    for part in _blocks(out.size):
        total, term = np.empty((2, out[part].size), np.float32)
        widen(total, rows[0, part])
        for row in rows[1:]:
            widen(term, row[part])
            total += term
        narrow(out[part], total)


def _blocks(size: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, size, _BLOCK))
