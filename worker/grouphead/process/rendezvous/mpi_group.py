"""A launcher's ranks, and what they check of each other in a coordinator's stead.

MPI carries their few messages, on GPUs too.
"""

import itertools
import json
import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from grouphead.errors import InputError, TrainingError
from grouphead.host.exiting import exit_now

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from grouphead.comm.base import Communicator


class MpiGroup:
    """A rank that is alone never loads MPI."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._host: Communicator | None = None
        self._world: Intracomm | None = None

    def form(self) -> None:
        if self._size == 1:
            return
        from grouphead.comm import mpi

        self._host = mpi.world()
        from mpi4py import MPI

        self._world = MPI.COMM_WORLD
        if self._host.size != self._size:
            raise TrainingError(
                f"MPI found {self._host.size} rank(s), but the launcher started "
                f"{self._size}; use srun --mpi=pmi2, or the mpiexec beside grouphead"
            )
        self._world.Barrier()
        unlink_shared_memory()

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, by way of JSON."""
        text = json.dumps(value).encode()
        if self._world is None:
            return [json.loads(text)]
        lengths = array("q", [0] * self._size)
        self._world.Allgather(array("q", [len(text)]), lengths)
        texts = bytearray(sum(lengths))
        self._world.Allgatherv(text, (texts, lengths.tolist()))
        bounds = itertools.pairwise([0, *itertools.accumulate(lengths)])
        return [json.loads(texts[start:end]) for start, end in bounds]

    def leave(self, trained_with: "Communicator | None") -> None:
        """On CPUs the ranks train with the group's own communicator."""
        if trained_with is not None and trained_with is not self._host:
            trained_with.close()
        self._world = None
        if self._host is not None:
            self._host.close()

    def abort(self, code: int) -> NoReturn:
        """Has the launcher end every rank. Any thread may call it."""
        try:
            unlink_shared_memory()
            if self._world is not None:
                self._world.Abort(code)
        finally:
            exit_now(code)


def unlink_shared_memory() -> None:
    """MPICH's files need no name once all ranks have mapped them.

    A kill would strand them, and a requeued job, whose files have the same names, would hang.
    """
    with suppress(OSError):
        maps = Path("/proc/self/maps").read_text(errors="replace")
        for path in set(re.findall(r"/dev/shm/mpich_\S+$", maps, re.MULTILINE)):
            Path(path).unlink(missing_ok=True)


@dataclass(frozen=True)
class RankDevice:
    """Where a rank runs. `gpu` is a UUID."""

    host: str
    device: str
    gpu: str | None
    pid: int


def check_devices(ranks: Sequence[RankDevice], *, may_share: bool) -> None:
    holders: dict[str | None, int] = {}
    for rank, each in enumerate(ranks):
        if (each.gpu is None) != (ranks[0].gpu is None):
            raise InputError(
                f"rank 0 is on {ranks[0].device} of {ranks[0].host}, but rank {rank} is on "
                f"{each.device} of {each.host}; ask for a GPU for each rank, or use --device cpu"
            )
        holder = holders.setdefault(each.gpu, rank)
        if each.gpu and holder != rank and not may_share:
            raise InputError(
                f"ranks {holder} and {rank} would share {each.device} of {each.host}; ask for a "
                "GPU for each rank, start fewer ranks, or use --device cpu"
            )


def check_starts(starts: Sequence[tuple[str, int]]) -> None:
    """Each rank gives the hash of its parameter table, and the step of the checkpoint it read."""
    first_hash, first_step = starts[0]
    for rank, (parameter_hash, step) in enumerate(starts):
        if parameter_hash != first_hash:
            raise TrainingError(
                f"ranks 0 and {rank} built nets with different parameters; a layer must add the "
                "same blobs on every worker"
            )
        if step != first_step:
            raise InputError(
                f"rank 0 starts at step {first_step}, but rank {rank} at step {step}; put --out "
                "on a file system that all the hosts share"
            )
