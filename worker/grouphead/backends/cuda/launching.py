"""Kernels' sources, and the Python side of the structures in kernels/common.cuh."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import resources
from typing import NamedTuple

import numpy as np

from grouphead.backends.base import HostArray
from grouphead.errors import SMALLER_SHARDS, DeviceError
from grouphead.ir.shapes import MAX_ELEMENTS
from grouphead.ir.tensors import Tensor

THREADS = 256
"""The threads in every block."""

_WARP = 32

_FULL_GRID = 2048
"""Blocks that fill the largest card about twice. It is the same on all, and so is each sum."""

_LEAST_TERMS = 16
"""The terms for each thread that make it worth sharing a sum among more blocks."""


@dataclass(frozen=True)
class Kernel:
    """A `__global__` function in a file of kernels/, and the macros that the file expects."""

    file: str
    name: str
    definitions: str = ""
    headers: tuple[str, ...] = ()

    @staticmethod
    def of(file: str, name: str, generated: str = "", /, **macros: object) -> "Kernel":
        lines = (f"#define {macro} {value}\n" for macro, value in macros.items())
        return Kernel(file, name, generated + "".join(lines))

    def including(self, *headers: str) -> "Kernel":
        return replace(self, headers=headers)

    @property
    def source(self) -> str:
        head = f"#define THREADS {THREADS}\n{self.definitions}\n"
        return head + "".join(map(_read, ("common.cuh", "numbers.cuh", *self.headers, self.file)))


@functools.cache
def _read(file: str) -> str:
    return (resources.files(__package__) / "kernels" / file).read_text(encoding="utf-8")


def c_type(tensor: Tensor) -> str:
    """Bits are reached through the bytes that hold them."""
    if tensor.storage.is_integer:
        return "byte"
    return "bfloat16" if tensor.storage.is_bfloat16 else "float"


def blocks(count: int, per_block: int = THREADS) -> int:
    return -(-count // per_block)


def element_count(count: int) -> np.uint32:
    """A count as kernels take it."""
    if count > MAX_ELEMENTS:
        raise DeviceError(
            f"a GPU kernel covers at most {MAX_ELEMENTS:,} elements, not {count:,}; "
            f"use {SMALLER_SHARDS} or net"
        )
    return np.uint32(count)


def structure(words: Iterable[int]) -> HostArray:
    """A C structure of 32-bit integers, as the array of one element that CuPy passes by value."""
    flat = np.array([word & 0xFFFF_FFFF for word in words], np.uint32)
    return flat.view([("words", np.uint32, flat.shape)])


def divisor(value: int) -> tuple[int, int, int]:
    """The fields of a `Divisor`, by Granlund and Montgomery's method."""
    shift = (value - 1).bit_length()
    return value, (((1 << shift) - value) << 32) // value + 1, shift


class ThreadTeams(NamedTuple):
    """As in common.cuh: how a block's threads share out results that each have many terms."""

    size: int
    adjacent: bool

    @staticmethod
    def plan(results: int, terms: int, *, adjacent: bool) -> "ThreadTeams":
        """`adjacent` says that a result's terms are neighbours in memory, and results are not."""
        if adjacent:
            return ThreadTeams(min(power_of_two(blocks(terms, 4)), THREADS), True)
        side_by_side = min(power_of_two(results), _WARP)
        return ThreadTeams(
            min(power_of_two(blocks(terms, _LEAST_TERMS)), THREADS // side_by_side), False
        )

    def blocks(self, results: int) -> int:
        return blocks(results, THREADS // self.size)

    def parts(self, results: int, terms: int) -> int:
        """Into how many parts to cut each result, so that a few long sums fill the card."""
        return max(1, min(_FULL_GRID // self.blocks(results), terms // (self.size * _LEAST_TERMS)))


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
