"""Which queued jobs start now and where, and which running ones make way, as a pure function.

Jobs are taken by priority, then by their owners' shares, and then by age. One that does not fit is
passed over, so no device idles. But it keeps its turn, and the jobs that overtake it only borrow
their devices: as soon as those would let it start, they checkpoint and go back to the queue. So it
waits no longer than if nothing had overtaken it, but for the time of that checkpoint, and nobody
needs to say how long a job will take. Preemption only adds to the jobs that must make way.
"""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from grouphead_service.jobs import lifecycle
from grouphead_service.jobs.shares import Account, Shares, account_of, devices_of
from grouphead_service.store.records import AttemptPhase, Demand, DeviceSlot, Job

_FAR_BELOW = 2.0
"""The ratio of scores at which one user preempts another. The gap keeps them from swapping back."""


class Cause(StrEnum):
    """Why a running job makes way for a queued one, as its history words it."""

    OVERTOOK = "which it had overtaken"
    PRIORITY = "which has a higher priority"
    SHARE = "whose owner is far below their share"


@dataclass(frozen=True)
class Start:
    job: Job
    slots: Sequence[DeviceSlot]
    is_backfill: bool = False


@dataclass(frozen=True)
class KeepTurn:
    """`job` is about to be passed over. It stays ahead, whatever becomes of its owner's share."""

    job: Job


@dataclass(frozen=True)
class Reclaim:
    """`job` will start once the `victims` have stopped, and the jobs that are stopping already."""

    job: Job
    victims: Sequence[tuple[Job, Cause]] = ()


Decision = Start | KeepTurn | Reclaim


def carried_out(decision: Decision, now: float) -> Iterator[Job]:
    """The jobs that it changes. One that others stop for keeps its turn, to get their devices."""
    if isinstance(decision, Start):
        yield lifecycle.placed(decision.job, decision.slots, decision.is_backfill)
        return
    yield lifecycle.given_turn(decision.job, now)
    for victim, cause in decision.victims if isinstance(decision, Reclaim) else ():
        yield lifecycle.displaced(victim, f"to make way for job {decision.job.id}, {cause}")


def kind_for(demand: Demand, capacity: Mapping[str, int]) -> str | None:
    """The best kind of device of which the cluster has enough, be they free or not."""
    return next((kind for kind in demand.kinds if capacity.get(kind, 0) >= demand.counts[-1]), None)


def schedule(
    lines: Iterable[Sequence[Job]],
    running: Sequence[Job],
    usable: Sequence[DeviceSlot],
    capacity: Mapping[str, int],
    shares: Shares,
) -> Iterator[Decision]:
    """Each of `lines` holds queued jobs of one owner and demand, in turn.

    `usable` slots may yet be held. When the first of a line does not fit, none behind it does, so
    the cost of a pass does not grow with the length of the queue. A caller may stop after any
    decision.
    """
    heads = defaultdict[Account, list[tuple[tuple[int, float, float, int], int, Sequence[Job]]]](
        list
    )
    for line in lines:
        if (kind := kind_for(line[0].demand, capacity)) and not shares.bars(line[0]):
            heapq.heappush(heads[line[0].owner, kind], (line[0].turn, 0, line))
    if not heads:
        return
    plan = _Plan(running, usable, shares, heads)

    def place_of(account: Account) -> tuple[int, float, float, float, int, Account]:
        rank, came, entered, number = heads[account][0][0]
        return rank, came, plan.score(account), entered, number, account

    accounts = sorted(map(place_of, heads))
    while accounts:
        account = heapq.heappop(accounts)[-1]
        _, index, line = heapq.heappop(heads[account])
        decisions = plan.decide(line[index], account[1])
        yield from decisions
        if decisions and index + 1 < len(line):
            heapq.heappush(heads[account], (line[index + 1].turn, index + 1, line))
        if heads[account]:
            heapq.heappush(accounts, place_of(account))


class _Pool:
    """Free slots, by kind and host."""

    def __init__(self, slots: Iterable[DeviceSlot]) -> None:
        self.counts = Counter[str]()
        self._slots: dict[str, dict[str, list[DeviceSlot]]] = {}
        for slot in slots:
            self.counts[slot.kind] += 1
            self._slots.setdefault(slot.kind, {}).setdefault(slot.host, []).append(slot)

    def take(self, kind: str, counts: Sequence[int]) -> list[DeviceSlot]:
        """The most that the job accepts, on as few hosts as can be, and host by host."""
        wanted = next((count for count in counts if count <= self.counts[kind]), 0)
        self.counts[kind] -= wanted
        taken: list[DeviceSlot] = []
        while missing := wanted - len(taken):
            hosts = self._slots[kind].values()
            # The tightest fit leaves large hosts to large jobs.
            roomy = [slots for slots in hosts if len(slots) >= missing]
            chosen = min(roomy, key=len) if roomy else max(hosts, key=len)
            taken += chosen[:missing]
            del chosen[:missing]
        return taken


class _Holder(NamedTuple):
    """A running job that is not stopping. `size` counts its slots that another job could have."""

    job: Job
    account: Account
    size: int


_Victim = tuple[_Holder, Cause]


class _Plan:
    """The cluster as it will be once the decisions so far have been carried out."""

    def __init__(
        self,
        running: Sequence[Job],
        usable: Sequence[DeviceSlot],
        shares: Shares,
        waiting: Iterable[Account],
    ) -> None:
        taken, open_slots = {worker.slot for job in running for worker in job.workers}, set(usable)
        self._shares = shares
        self._pool = _Pool(slot for slot in usable if slot not in taken)
        self._usable = Counter(slot.kind for slot in usable)
        self._coming = Counter[str]()  # Devices of stopping jobs, which nobody has booked.
        self._held, self._stopping = shares.held.copy(), shares.stopping.copy()
        self._blocked: dict[tuple[str, int], Job | None] = {}  # None once it keeps its turn.
        self._chosen: set[str] = set()
        self._weights = defaultdict[str, float](float)
        for owner, kind in {*waiting, *shares.held}:
            self._weights[kind] += shares.limits_of(owner).weight
        # In the order in which they make way: the lowest priority, and then the last to start.
        self._by_owner = defaultdict[str, list[_Holder]](list)
        self._levels = defaultdict[str, dict[int, list[_Holder]]](dict)
        for job in sorted(running, key=lambda j: (j.terms.priority, -j.attempt.start_time)):
            holder = _Holder(job, account_of(job), sum(w.slot in open_slots for w in job.workers))
            if lifecycle.is_ending(job):
                self._coming[holder.account[1]] += holder.size
            else:
                self._by_owner[job.owner].append(holder)
                self._levels[holder.account[1]].setdefault(job.terms.priority, []).append(holder)

    def score(self, account: Account, more_devices: int = 0) -> float:
        return self._shares.score(account, self._held[account] + more_devices)

    def decide(self, job: Job, kind: str) -> list[Decision]:
        """It gives nothing if the job must wait. Jobs come here in turn."""
        needed, level = job.demand.counts[-1], (kind, job.terms.priority)
        limit = self._shares.limits_of(job.owner).max_devices
        allowed = (
            job.demand.counts[0] if limit is None else limit - devices_of(job.owner, self._held)
        )
        allowed_now = allowed - (0 if limit is None else devices_of(job.owner, self._stopping))
        if slots := self._pool.take(kind, [n for n in job.demand.counts if n <= allowed_now]):
            self._held[job.owner, kind] += len(slots)
            return [*self._pass_over(kind), Start(job, slots, level in self._blocked)]
        own = _fewest(self._own_victims(job), needed - allowed, None)
        if own is None or needed > self._usable[kind]:
            return []
        missing = needed - self._pool.counts[kind] - self._coming[kind]
        missing -= sum(holder.size for holder, _ in own if holder.account[1] == kind)
        ids = {holder.job.id for holder, _ in own}
        others = (each for each in self._victims(job, kind) if each[0].job.id not in ids)
        if (victims := _fewest(others, missing, kind)) is None:
            self._blocked.setdefault(level, job if job.turn_time is None else None)
            return []
        self._book(job, kind, victims := own + victims)
        reclaim = Reclaim(job, [(holder.job, cause) for holder, cause in victims])
        return [*self._pass_over(kind), reclaim] if victims else [reclaim]

    def _pass_over(self, kind: str) -> Iterator[KeepTurn]:
        """Only the first of each priority keeps its turn, or users would alternate unweighted."""
        for level, job in self._blocked.items():
            if job is not None and level[0] == kind:
                self._blocked[level] = None
                yield KeepTurn(job)

    def _book(self, job: Job, kind: str, victims: Iterable[_Victim]) -> None:
        for holder, _ in victims:
            self._chosen.add(holder.job.id)
            self._coming[holder.account[1]] += holder.size
            self._held[holder.account] -= len(holder.job.workers)
            self._stopping[holder.account] += len(holder.job.workers)
        needed = job.demand.counts[-1]
        coming = min(needed, self._coming[kind])
        self._coming[kind] -= coming
        self._pool.take(kind, [needed - coming])
        self._held[job.owner, kind] += needed

    def _own_victims(self, job: Job) -> Iterator[_Victim]:
        for holder in self._by_owner[job.owner]:
            other = holder.job
            if other.id in self._chosen:
                continue
            if self._shares.rules.preempt and other.terms.priority < job.terms.priority:
                yield holder, Cause.PRIORITY
            elif other.attempt.start_time >= job.queue_time and _age(other) > _age(job):
                yield holder, Cause.OVERTOOK

    def _victims(self, job: Job, kind: str) -> Iterator[_Victim]:
        """All that would have to make way for the job, were they needed, best first."""
        rules, levels, priority = self._shares.rules, self._levels[kind], job.terms.priority

        def began_later(holders: Iterable[_Holder]) -> Iterator[_Holder]:
            return itertools.takewhile(
                lambda h: h.job.attempt.start_time >= job.queue_time, holders
            )

        def candidates() -> Iterator[_Victim]:
            for lower in itertools.takewhile(lambda each: each < priority, levels):
                if rules.preempt:
                    yield from ((each, Cause.PRIORITY) for each in levels[lower])
                else:
                    yield from ((each, Cause.OVERTOOK) for each in began_later(levels[lower]))
            if job.turn_time is not None:
                for each in began_later(levels.get(priority, ())):
                    if each.job.attempt.is_backfill and each.job.owner != job.owner:
                        yield each, Cause.OVERTOOK
            yield from self._own_victims(job)
            if rules.preempt and self._shares.now - job.queue_time >= rules.turn_seconds:
                yield from ((each, Cause.SHARE) for each in self._above_share(job, kind))

        seen = set[str]()
        for holder, cause in candidates():
            other = holder.job.id
            if holder.account[1] == kind and other not in self._chosen and other not in seen:
                seen.add(other)
                yield holder, cause

    def _above_share(self, job: Job, kind: str) -> Iterator[_Holder]:
        """A user takes devices by force only up to their share of them, and never from a job
        that has not had one whole turn.
        """
        shares, account = self._shares, (job.owner, kind)
        due = self._usable[kind] * shares.limits_of(job.owner).weight / self._weights[kind]
        if self._held[account] >= due:
            return
        bar = _FAR_BELOW * self.score(account, job.demand.counts[-1])
        scores = ((self.score((owner, kind)), owner) for owner in self._by_owner)
        for _, owner in sorted((each for each in scores if each[0] > bar), reverse=True):
            for holder in self._by_owner[owner]:
                other = holder.job
                if (
                    other.terms.priority == job.terms.priority
                    and other.phase is AttemptPhase.TRAINING
                    and shares.now - other.attempt.start_time >= shares.rules.turn_seconds
                ):
                    yield holder


def _age(job: Job) -> tuple[int, float, int]:
    return -job.terms.priority, job.entry_time, job.number


def _fewest(candidates: Iterable[_Victim], missing: int, kind: str | None) -> list[_Victim] | None:
    """The first that free so many devices, less any that can be spared. None if all would not.

    With no `kind`, what counts is their owner's limit, toward which every device does.
    """

    def size(victim: _Victim) -> int:
        return victim[0].size if kind else len(victim[0].job.workers)

    chosen, remaining = list[_Victim](), iter(candidates)
    while missing > 0:
        if (victim := next(remaining, None)) is None:
            return None
        chosen.append(victim)
        missing -= size(victim)
    for index in reversed(range(len(chosen))):
        if size(chosen[index]) <= -missing:
            missing += size(chosen.pop(index))
    return chosen
