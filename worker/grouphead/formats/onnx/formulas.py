"""Writes values and lengths as the operands of an Expression layer's formula."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from grouphead.formats.onnx import lengths
from grouphead.formats.onnx.lengths import Length, TooLargeError
from grouphead.formats.onnx.values import Array, Blob, Lengths, Value, Weight, shortest

_MOST_WRITTEN = 16
"""A constant of more values is stored with the weights."""

LARGEST_INTEGER = 2**24


class Formula:
    """`bottoms` has the blobs that it reads, which are `read`, and then those that lend lengths."""

    def __init__(
        self,
        template: str,
        operands: Sequence[Any],
        blob_of: Callable[[Value], Blob],
        lenders: Mapping[Length, tuple[Blob, int]],
    ) -> None:
        self.bottoms: list[Blob] = []
        self._blob_of, self._lenders = blob_of, lenders
        operands = self._gathered(tuple(operands))
        self.read = list(self.bottoms)
        self.text = template.format(*map(self._spelt, operands))

    def _gathered(self, operand: Any) -> Any:
        if isinstance(operand, list | tuple):
            return type(operand)(map(self._gathered, operand))
        if isinstance(operand, np.ndarray) and (operand.size <= _MOST_WRITTEN or _is_flat(operand)):
            return operand
        if isinstance(operand, Blob | Weight | np.ndarray):
            self._name(operand := self._blob_of(operand))
        return operand

    def _name(self, blob: Blob) -> str:
        if blob not in self.bottoms:
            self.bottoms.append(blob)
        return f"x{self.bottoms.index(blob)}"

    def _lent(self, length: Length) -> str | None:
        near = ((each, each.shape.index(length)) for each in self.bottoms if length in each.shape)
        found = next(near, None) or self._lenders.get(length)
        return found and f"{self._name(found[0])}.shape[{found[1]}]"

    def _spelt(self, operand: Any) -> str:
        spelt = self._spelt
        match operand:
            case Blob():
                return self._name(operand)
            case list():
                return f"[{', '.join(map(spelt, operand))}]"
            case tuple():
                return f"({', '.join(map(spelt, operand))}{',' * (len(operand) == 1)})"
            case slice(start=start, stop=stop, step=step):
                bounds = [start, stop, *[step] * (step not in (None, 1))]
                return ":".join("" if each is None else spelt(each) for each in bounds)
            case Length() | Fraction():
                return lengths.spelt(operand, self._lent)
            case Lengths(numbers=numbers):
                return f"reshape(stack({spelt([*numbers.flat])}) * 1.0, {spelt(operand.shape)})"
            case np.ndarray():
                return _written(operand)
        return str(operand)


def require_exact(array: Array) -> None:
    if array.dtype.kind in "iu" and array.size:
        extreme = max(int(array.max()), int(array.min()), key=abs)
        if int(np.float32(extreme)) != extreme:
            raise TooLargeError(
                f"it computes with {extreme:,}, but a net's whole numbers are exact only up to "
                f"{LARGEST_INTEGER:,}"
            )


def _is_flat(array: Array) -> bool:
    return array.size <= 1 or bool((array == array.flat[0]).all())


def _written(array: Array) -> str:
    require_exact(array)
    if not _is_flat(array):
        return f"asarray({np.vectorize(shortest)(array).tolist()})"
    number = str(shortest(array.flat[0]) if array.size else 0.0)
    return f"full({array.shape}, {number})" if array.ndim else number
