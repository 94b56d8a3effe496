"""Lays a program's own storages out in one arena, where each holds bytes only while it lives."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from grouphead.backends.base import aligned
from grouphead.compiler.program import Listing, Program
from grouphead.ir.expressions import Constant
from grouphead.ir.ops import Map
from grouphead.ir.tensors import Storage, Tensor

Reuse = Literal["none", "repeatable", "full"]
"""With "repeatable", what forward saved outlives backward, which can then run a second time."""


@dataclass(frozen=True)
class MemoryPlan:
    """`offsets` and `size` count the back end's reals."""

    offsets: Mapping[Storage, int]
    size: int


def plan_memory(program: Program, reuse: Reuse) -> MemoryPlan:
    storages, events = allocations(program, reuse)
    offsets, size = lay_out(events, [storage.reals for storage in storages])
    return MemoryPlan(dict(zip(storages, offsets, strict=True)), size)


def allocations(program: Program, reuse: Reuse) -> tuple[list[Storage], list[int]]:
    """The program's own storages, and the order in which they are taken (n) and freed (~n)."""
    spans = lifetimes(program, reuse)
    events = [(first, False, n) for n, (first, _) in enumerate(spans.values())]
    events += [(last, True, n) for n, (_, last) in enumerate(spans.values())]
    return list(spans), [~n if frees else n for _, frees, n in sorted(events)]


def lay_out(events: Sequence[int], sizes: Sequence[int]) -> tuple[list[int], int]:
    """Each storage's offset, and the arena's size. It is all of the plan that depends on shapes."""
    arena, offsets, sizes = _Arena(), [0] * len(sizes), list(map(aligned, sizes))
    for n in events:
        if n >= 0:
            offsets[n] = arena.take(sizes[n])
        else:
            arena.give_back(offsets[~n], sizes[~n])
    return offsets, arena.size


def lifetimes(program: Program, reuse: Reuse) -> dict[Storage, tuple[int, int]]:
    """The first and the last op, as a listing numbers them, for which each storage is held."""
    listing, own = Listing(program), set(program.own_storages())
    spans: dict[Storage, tuple[int, int]] = {}
    for index, op in enumerate(listing.ops):
        for _, tensor in op.operands():
            if tensor.storage in own:
                first, _ = spans.get(tensor.storage, (index, index))
                is_saved = first < listing.backward_start <= index
                stays = reuse == "none" or (reuse == "repeatable" and is_saved)
                spans[tensor.storage] = first, len(listing.ops) if stays else index
    return spans


def poison_freed(program: Program, reuse: Reuse) -> Program:
    """Fills each storage with NaN as it dies, so that tests see any use of it after that.

    Integers get all their bits set.
    """
    listing = Listing(program)
    replaced = {index: [op] for index, op in enumerate(listing.ops)}
    for storage, (_, last) in lifetimes(program, reuse).items():
        if last in replaced:
            poison = Constant(2**storage.bits - 1 if storage.is_integer else math.nan)
            replaced[last].append(Map(Tensor((storage.size,), storage, (1,)), poison))
    return listing.rebuild(replaced)


class _Arena:
    """Gives out the smallest gap that fits, and grows only if none does."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        fitting = [
            (stop - start, start, stop) for start, stop in self._gaps if stop - start >= size
        ]
        if not fitting:
            at_end = self._gaps and self._gaps[-1][1] == self.size
            start = self._gaps.pop()[0] if at_end else self.size
            self.size = start + size
            return start
        _, start, stop = min(fitting)
        place = bisect_left(self._gaps, (start, stop))
        self._gaps[place : place + 1] = [(start + size, stop)] if start + size < stop else []
        return start

    def give_back(self, start: int, size: int) -> None:
        stop = start + size
        place = bisect_left(self._gaps, (start, stop))
        if place < len(self._gaps) and self._gaps[place][0] == stop:
            stop = self._gaps.pop(place)[1]
        if place and self._gaps[place - 1][1] == start:
            place -= 1
            start = self._gaps.pop(place)[0]
        self._gaps.insert(place, (start, stop))
