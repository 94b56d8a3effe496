"""Collectives among GPUs, by NCCL."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from grouphead.backends.base import Array, Backend, Placer
from grouphead.backends.cuda.libraries import load_nccl
from grouphead.comm.nccl_log import nccl_log
from grouphead.errors import DeviceError
from grouphead.ir.ops import Map
from grouphead.ir.tensors import Dtype, Tensor

_HIGH_PRIORITY = -1
"""Every other rank waits for a collective, so its blocks go ahead of the backward pass's."""

_POLL_SECONDS = 0.1

OnBreak = Callable[[DeviceError], object]


def new_unique_id() -> bytes:
    """The token for one new group. This process must live until all the ranks have joined."""
    nccl = load_nccl()
    with _errors(nccl, "cannot start a group"):
        return bytes(nccl.get_unique_id())


class NcclCommunicator:
    """A `Communicator` with a stream of its own. Making one waits until every rank has come.

    A collective over a broken link never ends, and any CUDA call may block behind it, a user's too.
    So a thread polls for NCCL's errors. It passes the first to `on_break`, and if that returns,
    aborts the group, which frees the waiting host. `wait` and `close` then raise the error.

    An aborted kernel leaves garbage, and signals its peers as if it had sent its part, so they may
    go on with wrong sums and no error. While results matter, `on_break` must therefore report the
    failure and end the process, with every rank still blocked.
    """

    def __init__(
        self,
        backend: Backend,
        rank: int,
        size: int,
        unique_id: bytes,
        on_break: OnBreak = lambda _: None,
    ) -> None:
        self.rank = rank
        self.size = size
        self._backend = backend
        self._compute = backend.device.stream
        self._nccl = load_nccl()
        # The pool would reuse a dropped buffer in the order of the compute stream, not of ours.
        self._in_flight: list[Array] = []
        with backend.activate(), _errors(self._nccl, f"cannot join as rank {rank} of {size}"):
            self._stream = backend.xp.cuda.Stream(non_blocking=True, priority=_HIGH_PRIORITY)
            self._event = backend.xp.cuda.Event(disable_timing=True)
            self._group = self._nccl.NcclCommunicator(size, unique_id, rank)
            self._halves = backend.allocate(0)
        self._conversions: dict[Map, Placer] = {}
        self._failure: str | None = None
        self._closing = threading.Event()
        # An abort frees the group. NCCL allows polling beside another thread's call, but not that.
        self._calling = threading.Lock()
        self._watchdog = threading.Thread(
            target=self._watch, args=(on_break,), name="nccl", daemon=True
        )
        self._watchdog.start()

    def follow(self, backend: Backend) -> None:
        """Serves another back end of the same GPU from now on. No collective may be under way."""
        self._backend, self._compute = backend, backend.device.stream
        self._conversions.clear()

    def all_reduce(self, buffer: Array) -> None:
        self._start(self._group.allReduce, buffer, self._nccl.NCCL_SUM)

    def all_reduce_bfloat16(self, buffer: Array) -> None:
        """NCCL rounds each partial sum that it passes on.

        To sum in float32 a rank would need every other's term. With eight GPUs in a host, that
        would put eight times the bytes on the network that NCCL's rings do.
        """
        if not buffer.size:
            return
        narrowing, widening = _conversions(buffer.size)
        halves = narrowing.out.storage
        if self._halves.size < halves.reals:
            self._in_flight.append(self._halves)
            self._halves = self._backend.allocate(halves.reals)
        # One buffer serves all the buckets, since our stream takes them in turn.
        memory = {halves: self._halves, widening.out.storage: buffer}
        narrow, widen = (self._conversion(op)(memory) for op in (narrowing, widening))
        self._take_over(buffer)
        with self._stream:
            narrow()
            kind, add = self._nccl.NCCL_BFLOAT16, self._nccl.NCCL_SUM
            self._call(self._group.allReduce, self._halves, buffer.size, kind, add)
            widen()

    def broadcast(self, buffer: Array) -> None:
        self._start(self._group.broadcast, buffer, 0)

    def wait(self) -> None:
        self._compute.wait_event(self._stream.record(self._event))
        self._in_flight.clear()
        self._require_unbroken()

    def close(self) -> None:
        with self._backend.activate(), _errors(self._nccl, f"failed on rank {self.rank}"):
            self._stream.synchronize()
            self._in_flight.clear()
            self._closing.set()
            self._watchdog.join()
            self._require_unbroken()
            self._group.destroy()

    def _start(self, collective: Any, buffer: Array, operation_or_root: int) -> None:
        if buffer.size:
            self._take_over(buffer)
            self._call(collective, buffer, buffer.size, self._nccl.NCCL_FLOAT32, operation_or_root)

    def _take_over(self, buffer: Array) -> None:
        self._stream.wait_event(self._compute.record(self._event))
        self._in_flight.append(buffer)

    def _call(self, collective: Any, buffer: Array, *count_type_and_operation: int) -> None:
        pointer = buffer.data.ptr
        with self._calling, _errors(self._nccl, f"failed on rank {self.rank}"):
            self._require_unbroken()
            collective(pointer, pointer, *count_type_and_operation, self._stream.ptr)

    def _conversion(self, op: Map) -> Placer:
        if op not in self._conversions:
            self._conversions[op] = self._backend.prepare(op)
        return self._conversions[op]

    def _require_unbroken(self) -> None:
        if self._failure is not None:
            raise DeviceError(self._failure)

    def _watch(self, on_break: OnBreak) -> None:
        try:
            with _errors(self._nccl, f"failed on rank {self.rank}"):
                while not self._closing.wait(_POLL_SECONDS):
                    self._group.check_async_error()
        except DeviceError as error:
            self._failure = str(error)
            on_break(error)
            with self._calling:
                self._group.abort()


@cache
def _conversions(size: int) -> tuple[Map, Map]:
    """To bfloat16, and back."""
    reals, halves = Tensor.new("reals", (size,)), Tensor.new("halves", (size,), Dtype.BFLOAT16)
    return Map(halves, reals), Map(reals, halves)


@contextmanager
def _errors(nccl: Any, trouble: str) -> Iterator[None]:
    try:
        yield
    except nccl.NcclError as error:
        warning = nccl_log.last_warning()
        reason = f'it says "{warning}"' if warning else "run with NCCL_DEBUG=WARN to see its reason"
        raise DeviceError(f"NCCL {trouble} ({error}); {reason}") from error
