"""What a rank's life asks of a rendezvous. It loads no library, since binding comes first."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from grouphead.comm.base import Communicator
    from grouphead.process.reports import ProgressMeter
    from grouphead.runs.plan import RunPlan
    from grouphead.spec.job import JobSpec
    from grouphead_api.v1.jobs_pb2 import Failure, Job, Progress

PEER_GRACE_SECONDS = 2.0
"""How long a rank holds back a complaint that a peer may be about to explain."""


@dataclass(frozen=True)
class Assignment:
    """`device` is named as this process sees it, with the other GPUs masked.

    On a cluster and under Slurm, where that always could be, `modules_may_differ` between hosts.
    """

    job: "JobSpec"
    folder: Path
    device: str
    rank: int
    size: int
    checkpoint_seconds: float
    checkpoints_kept: int
    modules_may_differ: bool


class SharedFailure(Exception):  # noqa: N818
    """All ranks know of this failure, so they can leave in good order."""

    def __init__(self, failure: "Failure") -> None:
        self.failure = failure


class Meeting(Protocol):
    """What a rank needs in order to join its group, whether for a job or for a script."""

    def bind(self) -> None:
        """Sets what libraries read as they load: the GPU, the thread counts and the network."""

    def agree(self, parameter_hash: str, step: int, new_id: Callable[[], bytes]) -> bytes:
        """Waits until all ranks have built the same net, and gives what rank 0's `new_id` made."""


class Rendezvous(Meeting, Protocol):
    """A job's rank calls `bind`, `assignment`, `agree` and the rest in order, and `fail` any time.

    The rendezvous holds the deadlines.
    """

    has_peers: bool
    """Whether an error here could now be the effect of another rank's."""

    def assignment(self) -> Assignment:
        """The job that all the ranks train, once its output folder is ready."""

    def training(self, meter: "ProgressMeter") -> AbstractContextManager[Callable[[], bool]]:
        """Reports progress meanwhile. It gives a function that says whether to stop."""

    def finish(self, outcome: "bool | Failure") -> None:
        """Records whether the job reached its last step, or else a shared failure."""

    def leave(self, communicator: "Communicator | None") -> int:
        """Closes the communicator, and gives the exit code. The outcome stands if that fails."""

    def fail(self, failure: "Failure") -> None:
        """Reports it with no help from the other ranks, on any thread. The process then exits."""


@dataclass(frozen=True)
class RankOptions:
    """What the command says to a rank that has no coordinator.

    `load_job` reads the job for so many ranks. `command` tells apart the runs of one batch script.
    """

    load_job: Callable[[int], "JobSpec"]
    command: Sequence[str]
    device: str | None
    gpus: Sequence[int] | None
    out: Path | None
    resume: bool
    overwrite: bool
    resume_if_present: bool
    start_timeout: float
    join_timeout: float
    stall_timeout: float
    checkpoint_seconds: float
    checkpoints_kept: int


class RankConsole(Protocol):
    """How that command words a run, from the same messages that a coordinator would send it."""

    def notice(self, text: str) -> None: ...

    def announce(self, plan: "RunPlan", workers: str) -> None: ...

    def progress(self, job: "JobSpec") -> AbstractContextManager[Callable[["Progress"], None]]: ...

    def failure_text(self, failure: "Failure") -> str: ...

    def tell_failure(self, failure: "Failure") -> None:
        """For a rank whose output is apart from that of the one that tells the outcome."""

    def exit_code(self, status: "Job") -> int: ...

    def exit_code_for_retries(self, status: "Job") -> int:
        """As under `run --nodes`: a lost rank and the time limit have codes of their own."""

    def tell(self, status: "Job", folder: Path | None, is_withdrawn: bool) -> None:
        """Prints the outcome. One rank does, once."""

    def tell_withdrawn(self, folder: Path, logs: Path | None) -> None:
        """Says that a start which failed has left the folder as it was."""


def log_to(handler: logging.Handler) -> None:
    """The root logger is left for users' layers to configure."""
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log = logging.getLogger("grouphead")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
