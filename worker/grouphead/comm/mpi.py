"""Collectives between CPU workers, through MPI."""

import ctypes
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path

import mpi4py
import numpy as np

from grouphead.backends.base import Array
from grouphead.comm import bfloat16, libfabric
from grouphead.errors import TrainingError

# Otherwise a rank that fails, or a child that a layer forks, would wait for its peers at exit.
mpi4py.rc(initialize=False, finalize=False)

from mpi4py import MPI  # noqa: E402

Collective = Callable[[], None]

_SMALL_BYTES = 64 << 10
"""Up to this size, a collective takes about as long as handing it to another thread does."""

_LONGEST_NAP_SECONDS = 0.002
_MAPPED_FILE = re.compile(rb"/dev/shm/mpich_\w+$", re.MULTILINE)


class MpiCommunicator:
    """The ranks that the process's launcher describes, through PMI. A process has one, once.

    MPICH's non-blocking collectives advance only while they are polled, so large buffers go through
    blocking calls on a thread, which release the GIL. Small ones are put off until `wait`, or until
    a large one takes them along. Either way all run one at a time, in the order of the calls.
    """

    def __init__(self) -> None:
        libfabric.network()
        _call("MPI_Init_thread", None, None, MPI.THREAD_SERIALIZED, ctypes.byref(ctypes.c_int()))
        self._world = MPI.COMM_WORLD
        self._world.Set_errhandler(MPI.ERRORS_RETURN)
        self.rank = self._world.Get_rank()
        self.size = self._world.Get_size()
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="mpi")
        self._started: list[Future[None]] = []
        self._deferred: list[Collective] = []
        _run([_unlink_shared_memory])

    def all_reduce(self, buffer: Array) -> None:
        self._start(partial(self._world.Allreduce, MPI.IN_PLACE, buffer), buffer.nbytes)

    def all_reduce_bfloat16(self, buffer: Array) -> None:
        if buffer.size:
            self._start(lambda: self._narrow_sums.all_reduce(buffer), buffer.nbytes)

    def broadcast(self, buffer: Array) -> None:
        self._start(partial(self._world.Bcast, buffer), buffer.nbytes)

    def wait(self) -> None:
        started, self._started = self._started, []
        for future in started:
            future.result()
        _run(self._take_deferred())

    def close(self) -> None:
        self.wait()
        self._thread.shutdown()
        _call("MPI_Finalize")

    @cached_property
    def _narrow_sums(self) -> "_NarrowSums":
        """Making it is a collective, so the first that needs it does so in its turn."""
        return _NarrowSums(self._world)

    def _start(self, collective: Collective, size_in_bytes: int) -> None:
        self._deferred.append(collective)
        if size_in_bytes > _SMALL_BYTES:
            self._started.append(self._thread.submit(_run, self._take_deferred()))

    def _take_deferred(self) -> list[Collective]:
        deferred, self._deferred = self._deferred, []
        return deferred


class _NarrowSums:
    """Sums whose terms travel as bfloat16 and are added in float32.

    There is a round for each prime factor of the group's size. In each, so many ranks divide up
    what they have, and each adds up one piece. Neighbours come first, so that little is left to
    cross between hosts. The bits depend on the number of ranks, and not on where those run.
    """

    def __init__(self, world: MPI.Intracomm) -> None:
        self._size, self._memory = world.size, np.zeros((2, 0), np.uint16)
        self._rounds: list[MPI.Comm] = []
        stride = 1
        while (left := world.size // stride) > 1:
            factor = next(each for each in range(2, left + 1) if left % each == 0)
            first = world.rank - world.rank // stride % factor * stride
            self._rounds.append(world.Split(first, world.rank))
            stride *= factor

    def all_reduce(self, buffer: Array) -> None:
        padded = buffer.size + -buffer.size % self._size
        if self._memory.shape[1] < padded:
            self._memory = np.zeros((2, padded), np.uint16)
        halves = self._memory[0, : buffer.size]
        bfloat16.narrow(halves, buffer)
        self._sum(self._memory[0, :padded], self._rounds)
        bfloat16.widen(buffer, halves)

    def _sum(self, halves: Array, rounds: Sequence[MPI.Comm]) -> None:
        if rounds:
            group, terms = rounds[0], self._memory[1, : halves.size]
            group.Alltoall(halves, terms)
            own = halves.reshape(group.size, -1)[group.rank]
            bfloat16.add_rows(own, terms.reshape(group.size, -1))
            self._sum(own, rounds[1:])
            group.Allgather(MPI.IN_PLACE, halves)


@cache
def world() -> MpiCommunicator:
    """The process's one communicator, which a rendezvous may have made already."""
    return MpiCommunicator()


def _call(name: str, *arguments: object) -> None:
    """mpi4py keeps the GIL while MPI starts and ends, though both wait for the other ranks.

    That would halt the thread that holds the deadlines, and a PMI server in this process.
    """
    if code := ctypes.CDLL(MPI.__file__)[name](*arguments):
        raise TrainingError(f"{name} failed with MPI's error {code}")


def _run(collectives: Sequence[Collective]) -> None:
    try:
        if collectives:
            _await_peers()
        for collective in collectives:
            collective()
    except MPI.Exception as error:
        raise TrainingError(f"an MPI collective failed: {error}") from None


def _unlink_shared_memory() -> None:
    """Once every rank has mapped MPICH's files, no kill need leave them behind."""
    with suppress(OSError):
        for name in set(_MAPPED_FILE.findall(Path("/proc/self/maps").read_bytes())):
            Path(name.decode()).unlink(missing_ok=True)


def _await_peers() -> None:
    """MPICH waits by spinning, which would take a core from the very ranks that it waits for."""
    arrival, start = MPI.COMM_WORLD.Ibarrier(), time.monotonic()
    while not arrival.Test():
        time.sleep(min((time.monotonic() - start) / 16, _LONGEST_NAP_SECONDS))
