"""What is known of a sweep, to the coordinator and its clients alike, and how jobs are ranked."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from grouphead_api.v1 import sweeps_pb2
from grouphead_service.status import JobStatus, Progress, State

Goal = Literal["min", "max"]

GOALS: dict[Goal, sweeps_pb2.Goal.ValueType] = {
    "min": sweeps_pb2.GOAL_MIN,
    "max": sweeps_pb2.GOAL_MAX,
}

OUTCOMES = ("running", "queued", "succeeded", "timed out", "halved", "failed", "cancelled")


def is_sweep_id(text: str) -> bool:
    """Or the start of one. A job's id is hexadecimal, so no start fits both."""
    return bool(re.fullmatch("s[0-9a-f]{,64}", text.strip().lower()))


def value_of(progress: Progress, metric: str) -> float | None:
    """The best if `keep_best` follows that test output, and otherwise the latest."""
    best = progress.best
    return best.value if best and best.output == metric else progress.test.get(metric)


def cost_of(value: float | None, goal: Goal) -> float:
    """Lower is better, and what is missing or not finite is the worst."""
    if value is None or not math.isfinite(value):
        return math.inf
    return value if goal == "min" else -value


def standing(
    state: State, progress: Progress, value: float | None, goal: Goal
) -> tuple[float, ...]:
    """Sorts the best first, with ties won by a job that finished, and then by the test loss."""
    cost, loss = cost_of(value, goal), cost_of(progress.test.get("loss"), "min")
    return cost == math.inf, state is State.FAILED, cost, state is not State.SUCCEEDED, loss


@dataclass(frozen=True)
class Halving:
    """The last of the `rounds` comes after 1/`factor` of a trial's steps."""

    factor: int
    rounds: int


@dataclass(frozen=True)
class TrialStatus:
    """`value` is of the sweep's metric. Only the owner and admins get the `parameters`."""

    job: JobStatus
    parameters: Mapping[str, Any]
    value: float | None


@dataclass(frozen=True)
class SweepStatus:
    """`trials` come best first, and `counts` are by their jobs' `outcome`."""

    id: str
    name: str
    owner: str
    state: State
    metric: str
    goal: Goal
    halving: Halving | None
    submit_time: float
    counts: Mapping[str, int]
    trials: tuple[TrialStatus, ...]
    error: str = ""

    @property
    def best(self) -> TrialStatus | None:
        """None until a trial has a finite value."""
        has_one = self.trials and cost_of(self.trials[0].value, self.goal) < math.inf
        return self.trials[0] if has_one else None

    @property
    def summary(self) -> str:
        """Such as "2 running, 5 halved"."""
        return ", ".join(f"{self.counts[each]} {each}" for each in OUTCOMES if each in self.counts)

    def to_message(self) -> sweeps_pb2.Sweep:
        trials = [
            sweeps_pb2.Trial(
                job=each.job.to_message(), parameters=json.dumps(each.parameters), value=each.value
            )
            for each in self.trials
        ]
        converted: dict[str, Any] = {
            "state": self.state.to_message(),
            "goal": GOALS[self.goal],
            "halving": self.halving and vars(self.halving),
            "trials": trials,
        }
        return sweeps_pb2.Sweep(**vars(self) | converted)

    @classmethod
    def from_message(cls, message: sweeps_pb2.Sweep) -> Self:
        trials = (
            TrialStatus(
                JobStatus.from_message(each.job),
                json.loads(each.parameters),
                each.value if each.HasField("value") else None,
            )
            for each in message.trials
        )
        halving = Halving(message.halving.factor, message.halving.rounds)
        return cls(
            message.id,
            message.name,
            message.owner,
            State.from_message(message.state),
            message.metric,
            "min" if message.goal == GOALS["min"] else "max",
            halving if message.HasField("halving") else None,
            message.submit_time,
            dict(message.counts),
            tuple(trials),
            message.error,
        )
