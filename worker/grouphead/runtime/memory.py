"""A blob's numbers on the device, and on a GPU their mirror on the host.

Only this module keeps the two coherent. Other code says who is about to use some memories: the
device (`device_access`), a user's hook (`hook_access`), or the caller of a net (`refresh_held`).
"""

import itertools
import random
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from grouphead.backends.base import Array, Backend, Device, HostArray

hook_device: ContextVar[Device | None] = ContextVar("hook_device", default=None)
"""The device of the layer whose hook is running in this thread, if one is."""

_revisions = itertools.count()


@dataclass
class HostCopies:
    """How often some blobs were copied from a GPU to the host, and back."""

    to_host: int = 0
    to_device: int = 0


@dataclass
class _Mirror:
    """`shadow` is what the device had when the two last agreed, so a write to `values` shows.

    NumPy cannot tell a read from a write, and without the shadow every read would cost an upload.
    Only the first `current` elements are known to be as new as the device's.
    """

    values: HostArray
    shadow: HostArray
    current: int
    may_be_written: bool = False


@dataclass(eq=False)
class _DeviceLease:
    """Alive for as long as a device array that was lent, or any view of it, is."""

    buffer: Array


class SyncedMemory:
    """`size` reals, allocated on first use. Growing past the capacity loses the contents.

    Arrays that were handed out stay valid until then, and `is_held` says whether any is alive.
    `deferred` writes the contents into the buffer, and is called only if someone asks for them.
    A write to `whole`, of which the buffer may be a part, counts as a write to this memory.
    A new buffer is filled with `blank`. `on_lend` is called before user code gets an array.
    """

    last_event: ClassVar[int] = -1
    """While this stays the same, so would every `revision` that was asked for after it was read."""

    def __init__(
        self,
        backend: Backend,
        size: int,
        buffer: Array | None = None,
        whole: "SyncedMemory | None" = None,
    ) -> None:
        self.backend = backend
        self.size = self._capacity = size
        self.blank = 0.0
        self.on_lend: Callable[[SyncedMemory], None] | None = None
        self._copies = HostCopies()
        self.was_lent = False
        self.deferred: Callable[[Array], None] | None = None
        self._buffer = buffer
        self._whole, self._revision = whole, next(_revisions)
        self._is_watched = False
        self._is_gpu = backend.device.is_gpu
        self._mirror: _Mirror | None = None
        self._lease: weakref.ref[HostArray] | None = None
        self._device_lease: weakref.ref[_DeviceLease] | None = None
        self._device_was_lent = self._lent_since_hook = False

    @property
    def is_held(self) -> bool:
        # Nothing can tell when the last copy of a raw pointer is gone.
        return self._device_was_lent or self._leased() is not None

    def revision(self) -> int:
        """A number that is never the same at two calls if the contents may differ between them.

        Writes through an array over the buffer itself cannot be seen, so while user code holds one,
        each call gives a new number. Writes to a mirror are found by comparison.
        """
        whole = self._whole or self
        self._is_watched = whole._is_watched = True
        if self._mirror is not None:
            self._flush()
            if self._mirror.may_be_written:
                self._note_event()
        revision = max(self._revision, whole._revision)
        if self._device_was_lent or (self._lease and not self._is_gpu and self.is_held):
            self._revise()
        return revision

    def _revise(self) -> None:
        self._revision = next(_revisions)
        self._note_event()

    def _note_event(self) -> None:
        if self._is_watched:
            SyncedMemory.last_event = next(_revisions)

    def resize(self, size: int) -> None:
        if size == self.size:
            return
        if self.deferred is not None:
            self.buffer()
        if self._buffer is not None and size > self._buffer.size:
            self._buffer = self._mirror = self._lease = self._device_lease = None
        self._flush()
        self.size = size
        if size > self._capacity:
            self._capacity = size

    def buffer(self) -> Array:
        """The device's buffer, which may be longer than `size`, with the host's writes in it."""
        if self._buffer is None:
            with self.backend.activate():
                self._buffer = self.backend.allocate(max(self._capacity, 1))
                if self.blank:
                    self._buffer.fill(self.blank)
        if self.deferred is not None:
            with self.backend.activate():
                self.deferred(self._buffer)
            self.deferred = None
        if self._mirror is not None:
            self._flush()
        return self._buffer

    def values(self) -> Array:
        """The first `size` elements of `buffer`."""
        return self.buffer()[: self.size]

    def _mark_written(self) -> None:
        """Notes that the device's buffer has changed."""
        self._revise()
        if self._mirror is not None:
            self._mirror.current = 0

    def fill(self, value: float) -> None:
        self.deferred = None
        if self._buffer is None and value == self.blank:
            return
        if (mirror := self._mirror) is not None:
            mirror.values[: self.size] = mirror.shadow[: self.size] = value
            mirror.current = max(mirror.current, self.size)
        self.values().fill(value)
        self._revise()

    def assign(self, other: "SyncedMemory", *, add: bool = False, factor: float = 1) -> None:
        """Copies memory of the same size and device, or adds it, times `factor`."""
        values = self.values()
        if add:
            values += other.values() if factor == 1 else factor * other.values()
        else:
            values[...] = other.values()
        self._mark_written()

    def assign_sum(self, others: Sequence["SyncedMemory"]) -> None:
        if len(others) == 1:
            self.assign(others[0])
            return
        self.backend.xp.add(others[0].values(), others[1].values(), out=self.values())
        self._mark_written()
        for other in others[2:]:
            self.assign(other, add=True)

    def write(self, values: Array) -> None:
        """Takes the elements of an array on the host or on the device, without making a mirror."""
        if not isinstance(values, np.ndarray | np.generic):
            self.values()[...] = values.reshape(-1)
            self._mark_written()
            return
        flat = np.ascontiguousarray(values, self.backend.dtype).reshape(-1)
        if flat.size:
            with self.backend.activate():
                self.backend.upload(self.values(), flat)
        self._mark_written()

    def read(self) -> HostArray:
        """A copy on the host, without making a mirror."""
        if not self.size:
            return np.zeros(0, self.backend.dtype)
        with self.backend.activate():
            return self.backend.download(self.values())

    def lend_host(self, size: int | None = None) -> HostArray:
        """The elements as a flat NumPy array that user code may write to and keep.

        A blob that shares this memory may still have an earlier `size`.
        """
        if self.on_lend is not None:
            self.on_lend(self)
        self.was_lent = True
        whole = self._lent_mirror() if self._is_gpu else self.buffer()
        lease = self._leased()
        if lease is None:
            # Every view of an array over a memoryview refers to that array, and so keeps it alive.
            lease = np.asarray(whole.data)
            self._lease = weakref.ref(lease)
        if self._is_gpu:
            self._note_event()
        else:
            self._revise()
        return lease[: self.size if size is None else size]

    def lend_device(self, size: int | None = None) -> Array:
        """The elements as a flat array of the device's own kind, likewise."""
        if not self._is_gpu:
            return self.lend_host(size)
        if self.on_lend is not None:
            self.on_lend(self)
        self.was_lent = self._device_was_lent = self._lent_since_hook = True
        buffer, xp = self.buffer(), self.backend.xp
        lease = self._device_leased() or _DeviceLease(buffer)
        self._device_lease = weakref.ref(lease)
        self._mark_written()
        memory = xp.cuda.UnownedMemory(buffer.data.ptr, buffer.nbytes, lease, buffer.data.device_id)
        shape = (self.size if size is None else size,)
        return xp.ndarray(shape, buffer.dtype, xp.cuda.MemoryPointer(memory, 0))

    def _begin_hook(self) -> None:
        """Like `_refresh_held`, and forgets the loans that were made before the hook."""
        if self._lent_since_hook:
            self._settle()
        self._refresh_held()

    def _refresh_held(self) -> None:
        if self._mirror is not None and self._leased() is not None:
            self._current_mirror()

    def _settle(self) -> None:
        """Takes in what user code may have written through the arrays or pointers it holds."""
        self._flush()
        self._lent_since_hook = False
        if self._device_was_lent:
            self._mark_written()

    def _lent_mirror(self) -> HostArray:
        """Whoever has a device array may write to it between any two looks at the mirror.

        A hook that has taken none is trusted, or a NumPy layer would pay for its neighbours' loans.
        """
        if not self._device_leased() or (hook_device.get() and not self._lent_since_hook):
            return self._current_mirror().values
        self._flush()
        self._mark_written()
        values = self._current_mirror().values
        self._mark_written()
        return values

    def _leased(self) -> HostArray | None:
        return None if self._lease is None else self._lease()

    def _device_leased(self) -> _DeviceLease | None:
        return None if self._device_lease is None else self._device_lease()

    def _current_mirror(self) -> _Mirror:
        if self._mirror is None:
            is_zero = self._buffer is None and self.deferred is None and not self.blank
            zeros = np.zeros(self.buffer().size, self.backend.dtype)
            self._mirror = _Mirror(zeros, zeros.copy(), current=zeros.size if is_zero else 0)
        mirror = self._mirror
        if mirror.current < self.size:
            start = time.perf_counter()
            mirror.values[: self.size] = mirror.shadow[: self.size] = self.read()
            mirror.current = self.size
            self._copies.to_host += 1
            self.backend.mirror_seconds += time.perf_counter() - start
        mirror.may_be_written = True
        return mirror

    def _flush(self) -> None:
        mirror = self._mirror
        if mirror is None or self._buffer is None or not mirror.may_be_written:
            return
        start = time.perf_counter()
        mirror.may_be_written = self._leased() is not None
        values, shadow = mirror.values[: self.size], mirror.shadow[: self.size]
        if not np.array_equal(values.view(np.uint32), shadow.view(np.uint32)):
            with self.backend.activate():
                self.backend.upload(self._buffer[: self.size], values)
            shadow[...] = values
            self._revise()
            mirror.current = max(mirror.current, self.size)
            self._copies.to_device += 1
        self.backend.mirror_seconds += time.perf_counter() - start


@contextmanager
def device_access(
    reads: Iterable[SyncedMemory] = (), writes: Iterable[SyncedMemory] = ()
) -> Iterator[None]:
    """Around work on the device's buffers. It finds the host's writes in those that it `reads`."""
    for memory in reads:
        memory.buffer()
    try:
        yield
    finally:
        for memory in writes:
            memory._mark_written()


@contextmanager
def hook_access(
    memories: Callable[[], Collection[SyncedMemory]], copies: HostCopies
) -> Iterator[None]:
    """Around a user's hooks, which may change which `memories` they have. It adds to `copies`."""

    def count(sign: int, those: Collection[SyncedMemory]) -> None:
        copies.to_host += sign * sum(memory._copies.to_host for memory in those)
        copies.to_device += sign * sum(memory._copies.to_device for memory in those)

    count(-1, before := memories())
    try:
        for memory in before:
            memory._begin_hook()
        yield
        for memory in memories():
            memory._settle()
    finally:
        count(1, memories())


def refresh_held(memories: Iterable[SyncedMemory]) -> None:
    """Comes before a return to user code, which may have kept their host arrays."""
    for memory in memories:
        memory._refresh_held()


def hook_seed() -> int | None:
    """Inside a hook, a number that follows from the job's seed, the step, shard and layer."""
    return random.getrandbits(63) if hook_device.get() else None
