"""What a tensor's name stands for while a model is translated. Each has a shape and a dtype."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.formats.onnx.lengths import Dims, Length, Sizes
from grouphead.formats.translation.drafts import Computed

Array = NDArray[Any]
Dtype = np.dtype[Any]
BOOL, INT, FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float32)


@dataclass(frozen=True, eq=False)
class Blob(Computed):
    """`dtype` is the model's: the net holds every value as a float32.

    If an axis runs over the samples and over something else, `run` is how many entries in a row
    belong to one sample. A blob that only rearranges a `source` is a reshape of it, or has its axes
    in another `order`.
    """

    shape: Dims
    dtype: Dtype
    run: int = 1
    source: Blob | None = None
    order: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class Weight:
    """An initializer that trains, in any shape. All those of one `name` are one parameter.

    One that `is_doubtful` trains only as the weights or the bias of a layer that has such.
    """

    name: str
    stored: Array
    is_transposed: bool = False
    is_doubtful: bool = False

    @property
    def array(self) -> Array:
        return self.stored.T if self.is_transposed else self.stored

    @property
    def shape(self) -> Dims:
        return self.array.shape

    @property
    def dtype(self) -> Dtype:
        return self.stored.dtype


@dataclass(frozen=True, eq=False)
class Lengths:
    """A small tensor that follows from the inputs' shapes. `numbers` holds `Number`s."""

    numbers: Array
    dtype: Dtype

    @property
    def shape(self) -> Dims:
        return self.numbers.shape

    def at(self, sizes: Sizes) -> Array:
        return np.array([*map(sizes, self.numbers.flat)], self.dtype).reshape(self.shape)


Value = Blob | Weight | Lengths | Array
"""An array is a constant."""


def of_numbers(numbers: Any, dtype: Dtype = INT) -> Lengths | Array:
    array = np.array(numbers, object)
    is_open = any(isinstance(each, Length) for each in array.flat)
    return Lengths(array, dtype) if is_open else array.astype(dtype)


def is_static(shape: Dims) -> bool:
    return not any(isinstance(each, Length) for each in shape)


def is_integer(value: Value) -> bool:
    return value.dtype.kind in "iu"


def scalar(value: Value | None) -> float | None:
    """The value of a constant that has only one."""
    return shortest(value.item()) if isinstance(value, np.ndarray) and value.size == 1 else None


def shortest(number: float) -> float:
    """With the fewest digits that give the same float32: 0.1, and not 0.10000000149."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(number)))
