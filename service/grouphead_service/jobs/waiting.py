"""Where a queued job stands in the queue, and why it has not started."""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from grouphead.spec.units import format_size
from grouphead_service.jobs.scheduler import kind_for
from grouphead_service.jobs.shares import Shares, devices_of
from grouphead_service.status import DeviceState, DeviceStatus, Waiting
from grouphead_service.store.records import Job

_TURN = attrgetter("turn")

_NOUNS = {"cuda": "GPU(s)", "cpu": "CPU worker(s)"}
_OBSTACLES = {
    DeviceState.HELD: "held by jobs",
    DeviceState.BUSY: "in use outside the service",
    DeviceState.OFFLINE: "on hosts that are offline",
}


class DeviceCounts:
    """The cluster's devices at one moment, counted by kind and state."""

    def __init__(self, devices: Iterable[DeviceStatus]) -> None:
        self.counts = Counter((device.kind, device.state) for device in devices)
        self.capacity = Counter[str]()
        for (kind, _), count in self.counts.items():
            self.capacity[kind] += count


@dataclass
class _Backlog:
    """One user's jobs of one priority, which come after so many `before`.

    The user's `score` rises by `step` as each of them starts.
    """

    lines: list[Sequence[Job]] = field(default_factory=list)
    before: int = 0
    jobs: int = 0
    devices: int = 0
    oldest: tuple[float, int] = (math.inf, 0)
    score: float = 0.0
    step: float = 0.0

    def count_before(self, score: float, oldest: tuple[float, int]) -> int:
        """Of two users with one score, the one with the older job goes first."""
        wins_ties = self.oldest < oldest
        if not self.step:
            return self.jobs if self.score < score or (wins_ties and self.score == score) else 0
        # Only the nearest job can be on either side of the score.
        nearest = round((score - self.score) / self.step)
        its = self.score + nearest * self.step
        return min(max(nearest + (its < score or (wins_ties and its == score)), 0), self.jobs)


class QueueView:
    """The queue at one moment. Its answers take no longer for a long queue than for a short one.

    Places are a forecast: each start is taken to add its owner's average job to what they hold.
    """

    def __init__(
        self,
        lines: Iterable[Sequence[Job]],
        devices: DeviceCounts,
        shares: Shares,
        reclaiming: Collection[str],
    ) -> None:
        self._devices, self._shares, self._reclaiming = devices, shares, reclaiming
        self._lines = defaultdict[str | None, list[Sequence[Job]]](list)
        for line in lines:
            if self._obstacle(line[0]) is None:
                self._lines[kind_for(line[0].demand, devices.capacity)].append(line)
        self._levels: dict[tuple[str, int], dict[str, _Backlog]] = {}

    def waiting(self, job: Job) -> Waiting:
        devices, needed = self._devices, job.demand.counts[-1]
        if (kind := kind_for(job.demand, devices.capacity)) is None:
            wanted = " or ".join(f"{needed} {_NOUNS[each]}" for each in job.demand.kinds)
            there = " and ".join(f"{devices.capacity[k]} {noun}" for k, noun in _NOUNS.items())
            reason = (
                f"no known cluster could hold it: it needs {wanted}, and all the hosts that have "
                f"joined have {there}; add an agent, or cancel it and ask for less"
            )
            return Waiting(reason, is_too_large=True)
        if obstacle := self._obstacle(job):
            return Waiting(obstacle)
        ahead = self._ahead(job, kind)
        return Waiting(self._reason(job, kind, ahead), place=ahead + 1)

    def _obstacle(self, job: Job) -> str | None:
        """What keeps the job out of the running until somebody acts."""
        limits, needed = self._shares.limits_of(job.owner), job.demand.counts[-1]
        if limits.max_devices == 0:
            return f"an admin has paused {job.owner}'s queue, with a limit of 0 devices"
        if limits.max_devices is not None and needed > limits.max_devices:
            return (
                f"it needs {needed} device(s), and {job.owner} may hold {limits.max_devices}; "
                "ask an admin, or cancel it and ask for less"
            )
        if self._shares.bars(job) and limits.max_disk is not None:
            return (
                f"{job.owner}'s jobs have filled their {format_size(limits.max_disk)} of disk; "
                "make room with `grouphead delete ID`"
            )
        return None

    def _reason(self, job: Job, kind: str, ahead: int) -> str:
        if job.id in self._reclaiming:
            return "other jobs are checkpointing or ending, to make way for it"
        devices, needed = self._devices, job.demand.counts[-1]
        limit = self._shares.limits_of(job.owner).max_devices
        held = devices_of(job.owner, self._shares.held)
        if limit is not None and held + needed > limit:
            return f"it needs {needed} device(s), and {job.owner} holds {held} of {limit} allowed"
        free = devices.counts[kind, DeviceState.FREE]
        reason = f"it needs {needed} {_NOUNS[kind]}, with {free} of {devices.capacity[kind]} free"
        for state, words in _OBSTACLES.items():
            if count := devices.counts[kind, state]:
                reason += f", {count} {words}"
        if ahead:
            return f"{reason}; {ahead} job(s) are ahead of it in the queue"
        return "it is about to start" if free >= needed else reason

    def _ahead(self, job: Job, kind: str) -> int:
        if job.turn_time is not None:
            return _count_before(job.turn, self._lines[kind])
        level = self._level(kind, job.terms.priority)

        own = level[job.owner]
        score = own.score + (_count_before(job.turn, own.lines) - own.before) * own.step
        return sum(each.before + each.count_before(score, own.oldest) for each in level.values())

    def _level(self, kind: str, priority: int) -> dict[str, _Backlog]:
        if (kind, priority) not in self._levels:
            level = self._levels[kind, priority] = defaultdict(_Backlog)
            for line in self._lines[kind]:
                first = _place((-priority, math.inf), line)
                count = _place((1 - priority,), line) - first
                backlog = level[line[0].owner]
                backlog.lines.append(line)
                backlog.before += first
                backlog.jobs += count
                backlog.devices += count * line[0].demand.counts[-1]
                if count:
                    backlog.oldest = min(backlog.oldest, line[first].turn[2:])
            for owner, backlog in level.items():
                held, width = self._shares.held[owner, kind], backlog.devices / max(backlog.jobs, 1)
                backlog.score = self._shares.score((owner, kind), held)
                backlog.step = self._shares.score((owner, kind), held + width) - backlog.score
        return self._levels[kind, priority]


def _count_before(turn: tuple[float, ...], lines: Iterable[Sequence[Job]]) -> int:
    return sum(_place(turn, line) for line in lines)


def _place(turn: tuple[float, ...], line: Sequence[Job]) -> int:
    """Most lines are of one priority, so the answer is mostly at one end."""
    if turn <= line[0].turn:
        return 0
    return len(line) if turn > line[-1].turn else bisect.bisect_left(line, turn, key=_TURN)
