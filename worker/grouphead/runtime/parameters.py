"""The memory of a net's parameters and of their gradients."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from grouphead.backends.base import Array, Backend, aligned
from grouphead.compiler.parameters import ParameterTable, ParameterUse, StoredParameter
from grouphead.errors import InputError
from grouphead.ir.shapes import MAX_ELEMENTS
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
        memories = {
            entry: (
                SyncedMemory(
                    backend, entry.size, flat and flat.part(flat.data, entry), self._flat_data
                ),
                SyncedMemory(backend, entry.size, flat and flat.part(flat.diff, entry)),
            )
            for entry in table.entries
        }
        self._in_flat = {entry: data for entry, (data, _) in memories.items()} if flat else {}
        self._borrowed: list[tuple[SyncedMemory, SyncedMemory]] = []
        for use in self._uses():
            data, diff = memories[use.entry]
            self.slots[use] = Slot(use.shape, data, diff, "its size is fixed by the layer")
            self._slots_of[use.entry].append(self.slots[use])

    @property
    def borrows(self) -> bool:
        """Whether the flat buffer holds some weights only inside `on_device`."""
        return bool(self._borrowed)

    def slot(self, entry: StoredParameter) -> Slot:
        """The slot of the entry's owner."""
        return self._slots_of[entry][0]

    def on_device(self, writes: bool = True) -> AbstractContextManager[None]:
        """Around work on the flat buffers, which goes past the parameters' own memories."""
        slots = self.slots.values() if self._is_gpu else ()
        memories = [memory for slot in slots for memory in (slot.data, slot.diff)]
        written = [*memories, self._flat_data] if self._flat_data else memories
        access = device_access(memories, written if writes else ())
        return self._with_borrowed(access, writes) if self._borrowed else access

    @contextmanager
    def _with_borrowed(self, access: AbstractContextManager[None], writes: bool) -> Iterator[None]:
        """Weights that lie in another net's memory visit the flat buffer.

        What it held is put back, since other nets may have shared that before.
        """
        kept = [own.values().copy() for own, _ in self._borrowed]
        for own, theirs in self._borrowed:
            own.assign(theirs)
        try:
            with access:
                yield
        finally:
            results = [own.values().copy() for own, _ in self._borrowed if writes]
            for (own, _), values in zip(self._borrowed, kept, strict=True):
                own.write(values)
            for (_, theirs), values in zip(self._borrowed, results, strict=False):
                theirs.write(values)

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
        pairs = ((own, self.slot(entry).data) for entry, own in self._in_flat.items())
        self._borrowed = [(own, theirs) for own, theirs in pairs if own is not theirs]
        return shared

    def _uses(self) -> Iterator[ParameterUse]:
        return (use for uses in self.table.uses.values() for use in uses)
