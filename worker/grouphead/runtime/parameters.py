"""The memory of a net's parameters and of their gradients."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from grouphead.backends.base import Array, Backend, aligned
from grouphead.compiler.parameters import ParameterTable, ParameterUse, StoredParameter
from grouphead.errors import InputError
from grouphead.ir.shapes import MAX_ELEMENTS, describe
from grouphead.runtime.memory import SyncedMemory, device_access
from grouphead.runtime.slot import Slot


class FlatParameters:
    """One buffer for all of a net's parameters, and one of the same layout for their gradients.

    Running statistics come first, up to `statistics_end`; then the learned parameters in the order
    of their first use, up to `learned_end`; then the frozen ones, which need no exchange.
    """

    def __init__(self, table: ParameterTable, backend: Backend) -> None:
        self.offsets: dict[StoredParameter, int] = {}
        self.size = 0
        self.statistics_end = self._place(e for e in table.entries if e.retention is not None)
        self.learned_end = self._place(e for e in table.entries if e.is_learned)
        self._place(e for e in table.entries if e not in self.offsets)
        if self.size > MAX_ELEMENTS:
            raise InputError(f"the net is past the limit of {MAX_ELEMENTS:,} parameters")
        self.data = backend.allocate(max(self.size, 1))
        self.diff = backend.allocate(max(self.size, 1))

    def part(self, buffer: Array, entry: StoredParameter) -> Array:
        """An entry's stretch of any buffer, on the device or the host, that has this layout."""
        return buffer[self.offsets[entry] : self.offsets[entry] + entry.size]

    def _place(self, entries: Iterator[StoredParameter]) -> int:
        for entry in entries:
            self.offsets[entry] = self.size
            self.size += aligned(entry.size)
        return self.size


class Parameters:
    """A slot for each use of a parameter. Uses of one entry share their memories."""

    def __init__(self, table: ParameterTable, backend: Backend, flat: FlatParameters | None):
        self.table, self._is_gpu = table, backend.device.is_gpu
        self.slots: dict[ParameterUse, Slot] = {}
        self._slots_of: dict[StoredParameter, list[Slot]] = {entry: [] for entry in table.entries}
        self._flat_data = SyncedMemory(backend, flat.data.size, flat.data) if flat else None
        self._may_move = False
        self._homes = {
            entry: (flat.part(flat.data, entry), flat.part(flat.diff, entry))
            for entry in table.entries
            if flat
        }
        memories = {}
        for entry in table.entries:
            homes = self._homes.get(entry, (None, None))
            memories[entry] = (
                SyncedMemory(backend, entry.size, homes[0], self._flat_data),
                SyncedMemory(backend, entry.size, homes[1]),
            )
        for use in self._uses():
            data, diff = memories[use.entry]
            self.slots[use] = Slot(use.shape, data, diff, "its size is fixed by the layer")
            self._slots_of[use.entry].append(self.slots[use])

    def let_move(self) -> None:
        """From now on a script may resize a parameter, or take another net's in its place."""
        self._may_move = True
        for slot in self.slots.values():
            slot.fixed_because = ""

    def moved(self) -> list[tuple[Array, SyncedMemory]]:
        """The memories that have left the flat buffers, each with the stretch where it belongs."""
        found = []
        for entry, homes in self._homes.items() if self._may_move else ():
            slot = self.slot(entry)
            for home, memory in zip(homes, (slot.data, slot.diff), strict=True):
                if memory.size != entry.size:
                    raise entry.owner.spec.error(
                        f"parameter {entry.index} was resized, but the solver needs "
                        f"{describe(entry.shape)}; save the weights with net.save, and load them "
                        "into a solver whose layer has the new shape"
                    )
                if memory.buffer() is not home:
                    found.append((home, memory))
        return found

    def slot(self, entry: StoredParameter) -> Slot:
        """The slot of the entry's owner."""
        return self._slots_of[entry][0]

    def on_device(self, writes: bool = True) -> AbstractContextManager[None]:
        """Around work on the flat buffers, which goes past the parameters' own memories."""
        slots = self.slots.values() if self._is_gpu else ()
        memories = [memory for slot in slots for memory in (slot.data, slot.diff)]
        written = [*memories, self._flat_data] if self._flat_data else memories
        access = device_access(memories, written if writes else ())
        return _visiting(moved, access, writes) if (moved := self.moved()) else access

    def fill(self, entry: StoredParameter, seed: int) -> None:
        rng = np.random.default_rng([seed, zlib.crc32(entry.key.encode())])
        self.slot(entry).data.write(entry.filler.draw(entry.shape, rng))

    def load(self, values: Mapping[StoredParameter, NDArray[Any]]) -> None:
        for entry, array in values.items():
            self.slot(entry).data.write(array)

    def by_layer(self) -> dict[str, list[NDArray[Any]]]:
        """Copies on the host. A shared parameter appears under each layer that uses it."""
        return {
            node.name: [self.slots[use].get_data() for use in uses]
            for node, uses in self.table.uses.items()
        }

    def share_from(self, other: Self) -> set[StoredParameter]:
        """Uses the other net's memory for the layers and shared names that both nets have."""
        by_place = {(use.node.name, use.index): use for use in other._uses()}
        by_name = {use.entry.shared_name: use for use in other._uses() if use.entry.shared_name}
        shared = set()
        for use in self._uses():
            theirs = by_place.get((use.node.name, use.index)) or by_name.get(use.entry.shared_name)
            if theirs is None:
                continue
            if use.shape not in (theirs.shape, theirs.entry.shape):
                raise use.cannot_share(theirs.shape)
            for slot in self._slots_of[use.entry]:
                slot.data = other.slots[theirs].data
            shared.add(use.entry)
        return shared

    def _uses(self) -> Iterator[ParameterUse]:
        return (use for uses in self.table.uses.values() for use in uses)


@contextmanager
def _visiting(
    moved: Sequence[tuple[Array, SyncedMemory]], access: AbstractContextManager[None], writes: bool
) -> Iterator[None]:
    """Brings these into the flat buffers. What was there is put back, for nets that share it."""
    kept = [home.copy() for home, _ in moved]
    for home, memory in moved:
        home[...] = memory.values()
    try:
        with access:
            yield
    finally:
        results = [home.copy() for home, _ in moved if writes]
        for (home, _), values in zip(moved, kept, strict=True):
            home[...] = values
        for (_, memory), values in zip(moved, results, strict=False):
            memory.write(values)
