"""Times all-reduces among a job's own workers, for `doctor` and for a job that spans hosts."""

import logging
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from grouphead.backends.base import Array, Backend
from grouphead.comm import joined
from grouphead.comm.base import Communicator, all_gather
from grouphead.errors import DeviceError, InputError
from grouphead.runtime.blob import Blob, slot_of
from grouphead.runtime.python.layer import Layer
from grouphead.training.step import BUCKET_ELEMENTS

_REPEATS = 5
_NAMES_BYTES = 256


@dataclass(frozen=True)
class Rate:
    """`bytes` are those of the float32 buffer, however it travels."""

    bytes: int
    workers: int
    seconds: float

    @property
    def algorithm_bandwidth(self) -> float:
        return self.bytes / self.seconds

    @property
    def bus_bandwidth(self) -> float:
        """What each link of a ring carries, which can be compared with the link's own rate."""
        return self.algorithm_bandwidth * 2 * (self.workers - 1) / self.workers

    def __str__(self) -> str:
        return (
            f"{self.bytes >> 20} MiB among {self.workers} workers in {self.seconds * 1e3:.2f} ms, "
            f"{self.algorithm_bandwidth / 1e9:.3g} GB/s (bus {self.bus_bandwidth / 1e9:.3g} GB/s)"
        )


def measure(backend: Backend, communicator: Communicator, narrows: bool = False) -> Rate:
    """The median for a large bucket of gradients. All ranks call it."""
    all_reduce = communicator.all_reduce_bfloat16 if narrows else communicator.all_reduce
    seconds = statistics.median(_timed_sums(backend, communicator, all_reduce))
    return Rate(4 * BUCKET_ELEMENTS, communicator.size, seconds)


def all_transports(backend: Backend, group: joined.Group) -> list[str]:
    """Those that any rank has used. All ranks call it."""
    own = "\n".join(group.transports()).encode()[:_NAMES_BYTES].ljust(_NAMES_BYTES)
    texts = all_gather(own, group.communicator, backend)
    names = (text.decode(errors="replace").strip().splitlines() for text in texts)
    return sorted(set().union(*names))


def _timed_sums(
    backend: Backend, communicator: Communicator, all_reduce: Callable[[Array], None]
) -> Iterator[float]:
    """A wrong sum is raised last, so that no peer is left waiting."""
    rank, size = communicator.rank, communicator.size
    buffer, together = backend.allocate(BUCKET_ELEMENTS), backend.allocate(1)
    # The ranks take turns to give an element its value, so no partial sum needs rounding.
    places = np.arange(BUCKET_ELEMENTS)
    wanted = (places % 251 + 1).astype(backend.dtype)
    own, is_right = np.where(places % size == rank, wanted, 0), True
    for _ in range(_REPEATS):
        backend.upload(buffer, own)
        # A small one first, so that all ranks start together, and with their devices idle.
        communicator.all_reduce(together)
        communicator.wait()
        backend.download(together)
        start = time.perf_counter()
        all_reduce(buffer)
        communicator.wait()
        backend.download(buffer[:1])
        yield time.perf_counter() - start
        is_right &= np.array_equal(backend.download(buffer), wanted)
    if not is_right:
        fix = "try NCCL_P2P_DISABLE=1" if backend.device.is_gpu else "reinstall mpich and mpi4py"
        raise DeviceError(f"the sum over {size} workers is wrong; {fix}")


class AllReduceRate(Layer):
    """Tells the transports and the rates of its job's workers. Its top is the bus's GB/s."""

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        top[0].reshape(1)
        self._backend = slot_of(top[0]).data.backend

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        if (group := joined.group) is None:
            raise InputError("there is no network to measure; give --workers 2 or more")
        full, narrow = (measure(self._backend, group.communicator, each) for each in (False, True))
        found = ", ".join(all_transports(self._backend, group)) or joined.UNKNOWN
        top[0].data[...] = full.bus_bandwidth / 1e9
        if group.communicator.rank == 0:
            log = logging.getLogger("grouphead")
            log.warning(f"{group.library} connects the workers through {found}")
            log.warning(f"all-reduce in float32: {full}")
            log.warning(f"all-reduce in bfloat16: {narrow.seconds * 1e3:.2f} ms")
