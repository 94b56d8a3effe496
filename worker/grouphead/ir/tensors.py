"""Symbolic memory: storages, and the strided views of them that ops read and write."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum

from grouphead.ir.caching import cached
from grouphead.ir.expressions import Shaped
from grouphead.ir.shapes import Shape, channels_last_strides, contiguous_strides


class Dtype(Enum):
    """How a storage holds its elements. The value is the size of one on a GPU, in bits."""

    FLOAT32 = 32
    """The back end's real numbers, which tests may make float64."""
    BFLOAT16 = 16
    UINT8 = 8
    BIT = 1


@dataclass(frozen=True, eq=False)
class Storage:
    """A block of elements of one type. It gets an address when its ops are bound.

    Only GPUs meet storages of bfloat16, and compute on them in float32. Maps, poolings and the
    terms of sums take any mixture. A convolution has them for all but its weights' and bias's
    gradients, or not at all, and its weights then lie as its images do. A matrix product has them
    for both operands, and perhaps for its output, or not at all. No other op has any.

    Bytes and bits are only for a back end that declares `stores_integers`.
    Every view of them is dense and covers all of the storage. Maps and sums that have a
    frame read and write either size, and a pooling's hidden choices may be bytes. Single bits fill
    whole bytes, lowest bit first. Their map, taken alone, has channels or planes of a multiple of
    eight elements, and tensors that start at such a multiple.
    """

    name: str
    shape: Shape
    dtype: Dtype = Dtype.FLOAT32

    @property
    def is_bfloat16(self) -> bool:
        return self.dtype is Dtype.BFLOAT16

    @property
    def is_integer(self) -> bool:
        return self.dtype not in (Dtype.FLOAT32, Dtype.BFLOAT16)

    @cached
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        """The size of an element on a GPU."""
        return self.dtype.value

    @property
    def itemsize(self) -> int:
        """The bytes that hold an element on a GPU."""
        return -(-self.bits // 8)

    @property
    def nbytes(self) -> int:
        return -(-self.size * self.bits // 8)

    @property
    def reals(self) -> int:
        """The length of the buffer that it needs."""
        return -(-self.nbytes // 4)


@dataclass(frozen=True)
class Tensor(Shaped):
    """A view of a storage. Strides and offset count elements."""

    storage: Storage
    strides: Shape
    offset: int = 0

    # The storage comes first, so that the lengths of unrelated tensors are never compared.

    def __hash__(self) -> int:
        return hash(self.storage)

    def __eq__(self, other: object) -> bool:
        return (
            type(other) is Tensor
            and self.storage is other.storage
            and self.offset == other.offset
            and self.shape == other.shape
            and self.strides == other.strides
        )

    @staticmethod
    def new(name: str, shape: Shape, dtype: Dtype = Dtype.FLOAT32) -> Tensor:
        """The whole of a fresh storage, in row-major order."""
        return Tensor(shape, Storage(name, shape, dtype), contiguous_strides(shape))

    @cached
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self._is_laid_out_as(contiguous_strides(self.shape))

    @property
    def is_whole(self) -> bool:
        """Whether the tensor is all of its storage, in row-major order."""
        return self.size == self.storage.size and self.is_contiguous

    @property
    def is_channels_last(self) -> bool:
        return len(self.shape) > 2 and self._is_laid_out_as(channels_last_strides(self.shape))

    def reshape(self, *shape: int) -> Tensor:
        if shape == self.shape:
            return self
        if math.prod(shape) != self.size or not self.is_contiguous:
            raise ValueError(f"{self} has no view of shape {shape}")
        return replace(self, shape=shape, strides=contiguous_strides(shape))

    def per_channel(self, image: Tensor) -> Tensor:
        """A view of a vector that broadcasts over an (N, C, ...) tensor."""
        return self.reshape(1, self.size, *[1] * (len(image.shape) - 2))

    def transpose(self) -> Tensor:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def narrow(self, axis: int, start: int, length: int) -> Tensor:
        """The `length` entries from `start` along one axis."""
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def _is_laid_out_as(self, strides: Shape) -> bool:
        axes = zip(self.shape, self.strides, strides, strict=True)
        return self.size == 0 or all(length == 1 or got == want for length, got, want in axes)
