"""How much of the cluster each user has had lately, and so whose turn it is, as pure functions."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from grouphead_service.jobs.lifecycle import is_ending
from grouphead_service.settings import Sharing
from grouphead_service.status import UserLimits
from grouphead_service.store.records import Job, Usage

Account = tuple[str, str]
"""A user and a kind of device. Time on CPUs does not count against a turn on GPUs."""

_NO_LIMITS = UserLimits()


def account_of(running: Job) -> Account:
    return running.owner, running.workers[0].slot.kind


def charged(usage: Usage, running: Job, until: float, half_life: float) -> Usage:
    """`usage` with the job's present attempt added, were that to end at `until`."""
    time = max(usage.time, until)
    spent = _spent(running, until, half_life) * _decay(time - until, half_life)
    seconds = usage.seconds * _decay(time - usage.time, half_life) + spent
    return Usage(usage.owner, usage.kind, seconds, time)


def _decay(age: float, half_life: float) -> float:
    return math.exp2(-max(age, 0.0) / half_life)


def _spent(running: Job, until: float, half_life: float) -> float:
    """The integral of the decay over the attempt, for all of its devices."""
    rate, length = math.log(2) / half_life, max(until - running.attempt.start_time, 0.0)
    return -math.expm1(-rate * length) / rate * len(running.workers)


@dataclass(frozen=True)
class Shares:
    """The users at one moment. `held` leaves out the devices of jobs that are `stopping`.

    Those who are `barred` have filled their disk, or may have.
    """

    now: float = 0.0
    rules: Sharing = field(default_factory=Sharing)
    limits: Mapping[str, UserLimits] = field(default_factory=dict)
    barred: Collection[str] = ()
    seconds: Mapping[Account, float] = field(default_factory=dict)
    held: Counter[Account] = field(default_factory=Counter)
    stopping: Counter[Account] = field(default_factory=Counter)

    def limits_of(self, owner: str) -> UserLimits:
        return self.limits.get(owner, _NO_LIMITS)

    def bars(self, job: Job) -> bool:
        """A job that was preempted or lost its host goes on, as it would have if left alone."""
        return job.owner in self.barred and not job.is_under_way

    def score(self, account: Account, devices: float) -> float:
        """The lower goes first, of users who hold so many `devices`.

        Those are charged one turn in advance. Otherwise the user who is behind by a second would
        take every free device.
        """
        seconds = self.seconds.get(account, 0.0) + devices * self.rules.turn_seconds
        return seconds / self.limits_of(account[0]).weight


def measure(
    now: float,
    rules: Sharing,
    usage: Iterable[Usage],
    running: Iterable[Job],
    limits: Mapping[str, UserLimits],
    barred: Collection[str] = (),
) -> Shares:
    seconds, held, stopping = (
        defaultdict[Account, float](float),
        Counter[Account](),
        Counter[Account](),
    )
    for each in usage:
        seconds[each.owner, each.kind] += each.seconds * _decay(now - each.time, rules.half_life)
    for job in running:
        account = account_of(job)
        seconds[account] += _spent(job, now, rules.half_life)
        (stopping if is_ending(job) else held)[account] += len(job.workers)
    return Shares(now, rules, limits, barred, dict(seconds), held, stopping)


def devices_of(owner: str, counts: Mapping[Account, int]) -> int:
    return counts.get((owner, "cuda"), 0) + counts.get((owner, "cpu"), 0)
