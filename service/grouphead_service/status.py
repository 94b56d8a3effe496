"""What is known of jobs, devices, tokens and users, to the coordinator and its clients alike."""

import math
import operator
import re
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from grouphead.errors import InputError, suggest
from grouphead.runs.curves import Curve
from grouphead_api.v1 import admin_pb2, jobs_pb2


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def has_ended(self) -> bool:
        return self not in (State.QUEUED, State.RUNNING)

    def to_message(self) -> jobs_pb2.JobState.ValueType:
        return jobs_pb2.JobState.Value(f"JOB_STATE_{self.name}")

    @classmethod
    def from_message(cls, number: jobs_pb2.JobState.ValueType) -> Self:
        """Raises KeyError or ValueError if the number is no state."""
        return cls[jobs_pb2.JobState.Name(number).removeprefix("JOB_STATE_")]


class FailureKind(StrEnum):
    INPUT = "input"
    ERROR = "error"
    LOST = "lost"
    TIMEOUT = "timeout"

    @property
    def may_pass(self) -> bool:
        """Whether another attempt could fare better."""
        return self in (FailureKind.LOST, FailureKind.TIMEOUT)


_FAILURE_KINDS = {
    jobs_pb2.FailureKind.Value(f"FAILURE_KIND_{kind.name}"): kind for kind in FailureKind
}


@dataclass(frozen=True)
class Failure:
    """The first cause of a failed job. `step` counts finished steps; None before training."""

    kind: FailureKind
    message: str
    detail: str = ""
    layer: str | None = None
    step: int | None = None
    rank: int = 0
    device: str = ""

    @property
    def headline(self) -> str:
        # Of a lost worker we know only the step that it last reported.
        after = "some time after" if self.kind is FailureKind.LOST else "after"
        when = "while starting" if self.step is None else f"{after} step {self.step}"
        return f"rank {self.rank} on {self.device} failed {when}: {self.message}"

    def __str__(self) -> str:
        return f"{self.headline}\n{self.detail}".rstrip()

    def to_message(self) -> jobs_pb2.Failure:
        fields: dict[str, Any] = vars(self) | {"kind": f"FAILURE_KIND_{self.kind.name}"}
        return jobs_pb2.Failure(**fields)

    @classmethod
    def from_message(cls, message: jobs_pb2.Failure) -> Self:
        return cls(
            _FAILURE_KINDS.get(message.kind, FailureKind.ERROR),
            message.message,
            message.detail,
            _optional(message, "layer"),
            _optional(message, "step"),
            message.rank,
            message.device,
        )


@dataclass(frozen=True)
class BestResult:
    """The best `value` so far of the test `output` that `keep_best` names, and its `step`."""

    output: str
    value: float
    step: int


@dataclass(frozen=True)
class Progress:
    """`step` counts finished steps. `test` is the latest evaluation.

    `data_summary` describes the job's sources for people. The coordinator does not store it.
    A job that counts in `epochs` tells the `max_iter` that its data makes of them.
    """

    step: int = 0
    loss: float | None = None
    images_per_second: float | None = None
    test: Mapping[str, float] = field(default_factory=dict)
    data_summary: str = ""
    epochs: float | None = None
    max_iter: int = 0
    best: BestResult | None = None

    def to_message(self) -> jobs_pb2.Progress:
        test = [jobs_pb2.Metric(name=name, value=value) for name, value in self.test.items()]
        return jobs_pb2.Progress(
            step=self.step,
            loss=self.loss,
            images_per_second=self.images_per_second,
            test=test,
            data_summary=self.data_summary,
            epochs=self.epochs,
            max_iter=self.max_iter,
            best=jobs_pb2.BestResult(**vars(self.best)) if self.best else None,
        )

    @classmethod
    def from_message(cls, message: jobs_pb2.Progress) -> Self:
        best = message.best
        return cls(
            message.step,
            _optional(message, "loss"),
            _optional(message, "images_per_second"),
            {metric.name: metric.value for metric in message.test},
            message.data_summary,
            _optional(message, "epochs"),
            message.max_iter,
            BestResult(best.output, best.value, best.step) if message.HasField("best") else None,
        )


@dataclass(frozen=True)
class WorkerStatus:
    rank: int
    host: str
    device: str
    pid: int | None


@dataclass(frozen=True)
class Waiting:
    """`is_too_large` says that all the known hosts, were they idle, could not hold the job.

    `place` counts from 1, among the jobs that wait for the same kind of device.
    """

    reason: str
    is_too_large: bool = False
    place: int = 0


@dataclass(frozen=True)
class Event:
    """A line of a job's history. `offset` counts those before it."""

    offset: int
    time: float
    text: str


@dataclass(frozen=True)
class JobStatus:
    """`checkpointed` says that the workers stopped early, at a checkpoint of `progress.step`.

    `checkpoint_step` is of the newest that the coordinator holds. Times are in Unix seconds.
    `run_seconds` count toward `time_limit`, as does the running attempt, from its `start_time`.
    A job that has `timed_out` was cancelled at that limit, and one that is `halved` by its sweep.
    """

    id: str
    name: str
    state: State
    attempt: int
    workers: tuple[WorkerStatus, ...]
    progress: Progress
    notices: tuple[str, ...]
    failure: Failure | None
    checkpointed: bool
    owner: str = ""
    priority: int = 0
    max_iter: int = 0
    batch_size: int = 0
    checkpoint_step: int | None = None
    submit_time: float = 0.0
    end_time: float | None = None
    waiting: Waiting | None = None
    events: tuple[Event, ...] = ()
    tags: tuple[str, ...] = ()
    time_limit: float | None = None
    run_seconds: float = 0.0
    start_time: float | None = None
    timed_out: bool = False
    sweep_id: str = ""
    halved: bool = False

    @property
    def outcome(self) -> str:
        """The state, or "halved" or "timed out"."""
        return outcome_of(self.state, self.halved, self.timed_out)

    def to_message(self) -> jobs_pb2.Job:
        converted: dict[str, Any] = {
            "state": self.state.to_message(),
            "workers": [vars(worker) for worker in self.workers],
            "progress": self.progress.to_message(),
            "failure": self.failure and self.failure.to_message(),
            "waiting": self.waiting and vars(self.waiting),
            "events": [vars(event) for event in self.events],
        }
        return jobs_pb2.Job(**vars(self) | converted)

    @classmethod
    def from_message(cls, message: jobs_pb2.Job) -> Self:
        failure, waiting = _optional(message, "failure"), _optional(message, "waiting")
        return cls(
            message.id,
            message.name,
            State.from_message(message.state),
            message.attempt,
            tuple(
                WorkerStatus(worker.rank, worker.host, worker.device, _optional(worker, "pid"))
                for worker in message.workers
            ),
            Progress.from_message(message.progress),
            tuple(message.notices),
            failure and Failure.from_message(failure),
            message.checkpointed,
            message.owner,
            message.priority,
            message.max_iter,
            message.batch_size,
            _optional(message, "checkpoint_step"),
            message.submit_time,
            _optional(message, "end_time"),
            waiting and Waiting(waiting.reason, waiting.is_too_large, waiting.place),
            tuple(Event(event.offset, event.time, event.text) for event in message.events),
            tuple(message.tags),
            _optional(message, "time_limit"),
            message.run_seconds,
            _optional(message, "start_time"),
            message.timed_out,
            message.sweep_id,
            message.halved,
        )


_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Condition:
    """A bound on a test result. A job that lacks the result, or has NaN, does not meet it."""

    name: str
    comparison: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([^<>]{1,300})([<>]=?)([^<>]{1,40})", text)
        try:
            if match and match[1].strip() and not math.isnan(bound := float(match[3])):
                return cls(match[1].strip().removeprefix("test:"), match[2], bound)
        except ValueError:
            pass
        raise InputError(
            f"{text[:100]!r} is not a condition; give a test result, one of < <= > >=, and a "
            "number, such as 'accuracy>=0.9', which a shell needs in quotes"
        )

    def is_met(self, test: Mapping[str, float]) -> bool:
        return bool(_COMPARISONS[self.comparison](test.get(self.name, math.nan), self.bound))


def unknown_results(where: Iterable[str], newest: Iterable[JobStatus]) -> list[str]:
    """Why a search found nothing, for each condition whose result these jobs all lack."""
    known = sorted({name for job in newest for name in job.progress.test})
    return [
        f'no recent job has a test result "{name}"; {suggest(name, known)}'
        for name in (Condition.parse(each).name for each in where)
        if known and name not in known
    ]


def outcome_of(state: State, halved: bool, timed_out: bool) -> str:
    return "halved" if halved else "timed out" if timed_out else state.value


def _optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


@dataclass(frozen=True, eq=False)
class MetricSeries:
    """Each point of `curve` has the mean, lowest and highest of its rows, so no spike is lost."""

    name: str
    phase: str
    curve: Curve
    rows: int
    not_finite: int
    last_step: int
    last_value: float

    def to_message(self) -> jobs_pb2.MetricSeries:
        fields = vars(self) | vars(self.curve)
        del fields["curve"]
        return jobs_pb2.MetricSeries(**fields)

    @classmethod
    def from_message(cls, message: jobs_pb2.MetricSeries) -> Self:
        columns = message.steps, message.mean, message.low, message.high
        curve = Curve(*(array("d", each) for each in columns))
        totals = message.rows, message.not_finite, message.last_step, message.last_value
        return cls(message.name, message.phase, curve, *totals)


class DeviceState(StrEnum):
    FREE = "free"
    HELD = "held"
    BUSY = "busy"
    OFFLINE = "offline"


@dataclass(frozen=True)
class DeviceStatus:
    """Room for one worker. A held one has a `job_id` and its `owner`, and a busy one a `reason`."""

    host: str
    device: str
    description: str
    state: DeviceState
    job_id: str | None = None
    owner: str | None = None
    reason: str | None = None

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]

    def to_message(self) -> jobs_pb2.Device:
        return jobs_pb2.Device(
            name=self.device,
            description=self.description,
            state=jobs_pb2.DeviceState.Value(f"DEVICE_STATE_{self.state.name}"),
            reason=self.reason or "",
            job_id=self.job_id or "",
            owner=self.owner or "",
        )

    @classmethod
    def from_message(cls, host: str, message: jobs_pb2.Device) -> Self:
        return cls(
            host,
            message.name,
            message.description,
            DeviceState[jobs_pb2.DeviceState.Name(message.state).removeprefix("DEVICE_STATE_")],
            message.job_id or None,
            message.owner or None,
            message.reason or None,
        )


class Role(StrEnum):
    USER = "user"
    ADMIN = "admin"
    AGENT = "agent"
    WORKER = "worker"


ROLE_NUMBERS = {
    Role.USER: admin_pb2.ROLE_USER,
    Role.ADMIN: admin_pb2.ROLE_ADMIN,
    Role.AGENT: admin_pb2.ROLE_AGENT,
}
"""The roles that an admin may give. Workers get theirs with their attempt."""

ROLES_BY_NUMBER = {number: role for role, number in ROLE_NUMBERS.items()}


@dataclass(frozen=True)
class TokenStatus:
    """All of a token but its secret. Jobs belong to its `name`."""

    id: str
    name: str
    role: Role
    create_time: float

    def to_message(self) -> admin_pb2.Token:
        role = ROLE_NUMBERS[self.role]
        return admin_pb2.Token(id=self.id, name=self.name, role=role, create_time=self.create_time)

    @classmethod
    def from_message(cls, message: admin_pb2.Token) -> Self:
        return cls(message.id, message.name, ROLES_BY_NUMBER[message.role], message.create_time)


@dataclass(frozen=True)
class UserLimits:
    """What an admin has set for a user. None is no limit, and `max_disk` is in bytes."""

    weight: float = 1.0
    max_devices: int | None = None
    max_priority: int | None = None
    max_disk: int | None = None


@dataclass(frozen=True)
class UserStatus:
    """`running` and `queued` count jobs, `devices` are held now, and `disk` is in bytes.

    `device_seconds` is recent use by kind of device, in which a second counts for less as it ages.
    """

    name: str
    limits: UserLimits
    running: int
    queued: int
    devices: int
    disk: int
    device_seconds: Mapping[str, float]

    def to_message(self) -> jobs_pb2.User:
        fields: dict[str, Any] = vars(self) | {"limits": vars(self.limits)}
        return jobs_pb2.User(**fields)

    @classmethod
    def from_message(cls, message: jobs_pb2.User) -> Self:
        limits = UserLimits(**{each.name: value for each, value in message.limits.ListFields()})
        counts = message.running, message.queued, message.devices, message.disk
        return cls(message.name, limits, *counts, dict(message.device_seconds))
