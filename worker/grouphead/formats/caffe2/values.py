"""What a blob's name stands for while a net is translated."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.formats.translation.drafts import Computed, Unavailable

_MOST_AXES = 8


class Matrix(Computed):
    """It is known to have two axes."""


@dataclass(frozen=True)
class Length:
    """A product of the lengths of computed blobs' axes, which is known once the net is fed."""

    of: tuple[tuple[Computed, int], ...] = ()
    times: int = 1
    divided_by: int = 1

    def __mul__(self, other: Length | int) -> Length:
        other = other if isinstance(other, Length) else Length(times=int(other))
        divisor = self.divided_by * other.divided_by
        return Length(self.of + other.of, self.times * other.times, divisor)

    __rmul__ = __mul__

    def __floordiv__(self, other: int) -> Length:
        return replace(self, divided_by=self.divided_by * int(other))


@dataclass(frozen=True)
class ShapeOf:
    """A computed blob's shape, of which not even the number of axes is known."""

    blob: Computed

    def at(self, axes: Any) -> NDArray[Any]:
        lengths = [Length(((self.blob, int(axis)),)) for axis in np.ravel(axes)]
        return np.array(lengths, object).reshape(np.shape(axes))

    def padded(self) -> NDArray[Any]:
        """As if the blob had many axes. That serves the operators that fill in a Slice's bounds."""
        return self.at(range(_MOST_AXES))


# An array is a constant. One of objects holds whole numbers and Lengths.
Value = Computed | ShapeOf | Unavailable | NDArray[Any]
