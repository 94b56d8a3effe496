"""The coordinator's records of jobs and hosts. The store keeps them as JSON, by these names.

A new field needs a default, which is what the records that are already stored will have.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from grouphead_service.status import (
    Event,
    Failure,
    JobStatus,
    Progress,
    State,
    Waiting,
    WorkerStatus,
)
from grouphead_service.sweep_status import Goal, Halving
from grouphead_service.transfer import File


class AttemptPhase(StrEnum):
    """How far a running job's attempt has come. It only moves down this list."""

    STARTING = "starting"  # Workers import user code and build the net.
    JOINING = "joining"  # The nets agree; workers form the communicator.
    TRAINING = "training"
    STOPPING = "stopping"  # Workers were told to checkpoint and stop.
    LEAVING = "leaving"  # All have finished, and exit by themselves.
    KILLING = "killing"  # The outcome is settled; agents end what is left.
    COLLECTING = "collecting"  # All are gone; agents send the last of their files.

    @property
    def is_settled(self) -> bool:
        return self in (AttemptPhase.KILLING, AttemptPhase.COLLECTING)


class WorkerStage(StrEnum):
    """The last that a worker said of itself."""

    STARTING = "starting"
    BUILT = "built"
    TRAINING = "training"
    STOPPED = "stopped"
    COMPLETED = "completed"

    @property
    def is_final(self) -> bool:
        return self in (WorkerStage.STOPPED, WorkerStage.COMPLETED)


class Intent(StrEnum):
    """Why an attempt was asked to stop."""

    CANCEL = "cancel"
    REQUEUE = "requeue"
    TIME_LIMIT = "time_limit"


@dataclass(frozen=True)
class DeviceSlot:
    """Room for one worker: the device at `index` in its host's list."""

    host: str
    index: int
    device: str

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]


@dataclass(frozen=True)
class Demand:
    """The kinds of device and the numbers of workers that a job accepts, each best first."""

    kinds: tuple[str, ...]
    counts: tuple[int, ...]


@dataclass(frozen=True)
class WorkerRecord:
    """`rounds` counts the MPI barriers that it has reached. Once `released`, its host is done."""

    rank: int
    slot: DeviceSlot
    stage: WorkerStage = WorkerStage.STARTING
    pid: int | None = None
    parameter_hash: str | None = None
    rounds: int = 0
    step: int | None = None
    exited: bool = False
    released: bool = False


@dataclass(frozen=True)
class AttemptId:
    job_id: str
    number: int


@dataclass(frozen=True)
class Attempt:
    """One launch of a job. It holds the rendezvous too, which thus outlasts the coordinator.

    If it `is_excused`, its failure is not counted against the job's restarts. It `is_backfill` if
    it began while a job ahead of it, of its own priority, waited for more devices. It is charged
    from `start_time` to `end_time`. `saved_time` is when its newest checkpoint arrived.
    """

    number: int = 0
    phase: AttemptPhase | None = None
    workers: tuple[WorkerRecord, ...] = ()
    start_time: float = 0.0
    intent: Intent | None = None
    is_excused: bool = False
    nccl_id: str = ""
    keys: Mapping[str, str] = field(default_factory=dict)
    is_backfill: bool = False
    saved_time: float | None = None
    end_time: float | None = None
    hosts_installing: tuple[str, ...] = ()


@dataclass(frozen=True)
class CheckpointRecord:
    step: int
    attempt: int
    file: File


@dataclass(frozen=True)
class JobOptions:
    """What a job asks besides devices. A deadline that is None is the coordinator's."""

    priority: int = 0
    restarts: int = 0
    threads: int | None = None
    start_seconds: float | None = None
    stall_seconds: float | None = None
    time_limit: float | None = None


@dataclass(frozen=True)
class Sweep:
    """`fingerprint` tells a repeat of its request from another.

    Once it `is_final`, halving resumes none of its trials.
    """

    id: str
    name: str
    owner: str
    metric: str
    goal: Goal
    halving: Halving | None = None
    key: str | None = None
    fingerprint: str = ""
    submit_time: float = 0.0
    is_cancelled: bool = False
    is_final: bool = False


@dataclass(frozen=True)
class Trial:
    """A job's part in a sweep. `parameters` are JSON, and `results` are by round of halving.

    It was stopped in round `halved_in`, which counts from 1. Once resumed, it `is_spared`.
    """

    sweep_id: str
    parameters: str = "{}"
    results: tuple[float, ...] = ()
    halved_in: int | None = None
    is_spared: bool = False


@dataclass(frozen=True)
class Job:
    """All of a job but its spec and inputs, which are large.

    Its age in the queue runs from `entry_time`, which a resume resets and a restart does not.
    `queue_time` is when it last began to wait. `checkpoints` come newest first. A queued job has
    a `turn_time` once its turn has come, which it keeps until it starts. `run_seconds` is the time
    of the attempts that have ended since `entry_time`.
    """

    id: str
    name: str
    owner: str
    demand: Demand
    terms: JobOptions = field(default_factory=JobOptions)
    max_iter: int = 0
    batch_size: int = 0
    local_folder: str | None = None
    number: int = 0
    submit_time: float = 0.0
    entry_time: float = 0.0
    queue_time: float = 0.0
    end_time: float | None = None
    state: State = State.QUEUED
    attempt: Attempt = field(default_factory=Attempt)
    restarts_used: int = 0
    progress: Progress = field(default_factory=Progress)
    checkpoints: tuple[CheckpointRecord, ...] = ()
    notices: tuple[str, ...] = ()
    events: tuple[Event, ...] = ()
    failure: Failure | None = None
    tags: tuple[str, ...] = ()
    turn_time: float | None = None
    run_seconds: float = 0.0
    trial: Trial | None = None

    @property
    def is_halved(self) -> bool:
        return self.state is State.CANCELLED and bool(self.trial and self.trial.halved_in)

    @property
    def has_timed_out(self) -> bool:
        return self.state is State.CANCELLED and self.attempt.intent is Intent.TIME_LIMIT

    @property
    def is_under_way(self) -> bool:
        """Whether an attempt has ended since it was submitted or resumed."""
        return self.run_seconds > 0

    @property
    def attempt_id(self) -> AttemptId:
        return AttemptId(self.id, self.attempt.number)

    @property
    def phase(self) -> AttemptPhase | None:
        """It is set while the job runs."""
        return self.attempt.phase

    @property
    def workers(self) -> tuple[WorkerRecord, ...]:
        return self.attempt.workers

    @property
    def turn(self) -> tuple[int, float, float, int]:
        """The job's place among its owner's queued jobs: the lower goes first."""
        came = math.inf if self.turn_time is None else self.turn_time
        return -self.terms.priority, came, self.entry_time, self.number

    @property
    def checkpoint_step(self) -> int | None:
        return self.checkpoints[0].step if self.checkpoints else None

    def workers_on(self, host: str) -> list[WorkerRecord]:
        """The workers for which a host still has something to do."""
        return [each for each in self.workers if each.slot.host == host and not each.released]

    def status(self, waiting: Waiting | None = None) -> JobStatus:
        workers = tuple(
            WorkerStatus(each.rank, each.slot.host, each.slot.device, each.pid)
            for each in self.workers
        )
        # Rank 0 writes the checkpoints.
        stopped = bool(self.workers) and self.workers[0].stage is WorkerStage.STOPPED
        is_held = self.local_folder is not None or self.checkpoint_step == self.progress.step
        return JobStatus(
            self.id,
            self.name,
            self.state,
            self.attempt.number,
            workers,
            self.progress,
            self.notices,
            self.failure if self.state is State.FAILED else None,
            stopped and is_held,
            self.owner,
            self.terms.priority,
            self.max_iter,
            self.batch_size,
            self.checkpoint_step,
            self.submit_time,
            self.end_time,
            waiting,
            self.events,
            self.tags,
            self.terms.time_limit,
            self.run_seconds,
            self.attempt.start_time if self.phase else None,
            self.has_timed_out,
            self.trial.sweep_id if self.trial else "",
            self.is_halved,
        )


@dataclass(frozen=True)
class Submission:
    """The large part of a job. `fingerprint` tells a repeat of its request from another."""

    spec: str
    working_folder: str = ""
    inputs: tuple[File, ...] = ()
    key: str | None = None
    fingerprint: str = ""


@dataclass(frozen=True)
class Usage:
    """The decayed device time of a user's ended attempts on one kind of device, as of `time`."""

    owner: str
    kind: str
    seconds: float = 0.0
    time: float = 0.0


@dataclass(frozen=True)
class OfferedDevice:
    name: str
    uuid: str = ""
    description: str = ""


@dataclass(frozen=True)
class HostRecord:
    """`instance` is new at each start of its agent."""

    name: str
    instance: str
    devices: tuple[OfferedDevice, ...]
