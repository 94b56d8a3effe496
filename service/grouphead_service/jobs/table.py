"""All jobs: the queued and running ones in memory, and every change written to the store first."""

import bisect
import re
import time
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace
from operator import attrgetter

from grouphead.errors import InputError
from grouphead_service.errors import NotFoundError
from grouphead_service.jobs.lifecycle import stamped
from grouphead_service.jobs.shares import account_of, charged
from grouphead_service.settings import Sharing
from grouphead_service.status import State
from grouphead_service.store.database import Store
from grouphead_service.store.records import Demand, Job, Submission, Sweep, Usage
from grouphead_service.sweep_status import is_sweep_id
from grouphead_service.tasks import Changes

Listener = Callable[[Job | None, Job], None]
"""It is given a job as it was, or None if it is new, and as it is."""

_TURN = attrgetter("turn")
_LINE = attrgetter("owner", "demand", "is_under_way")


class JobQueue:
    """Lines of jobs in turn, in each of which no job can start unless the first can."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._lines: dict[tuple[str, Demand, bool], list[Job]] = {}
        for job in sorted(jobs, key=_TURN):
            self._lines.setdefault(_LINE(job), []).append(job)

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def lines(self) -> Collection[list[Job]]:
        return self._lines.values()

    def add(self, job: Job) -> None:
        bisect.insort(self._lines.setdefault(_LINE(job), []), job, key=_TURN)

    def remove(self, job: Job) -> None:
        line = self._lines[_LINE(job)]
        del line[bisect.bisect_left(line, job.turn, key=_TURN)]
        if not line:
            del self._lines[_LINE(job)]


class JobTable:
    """It lives on one event loop and never yields within a change, so it needs no locks."""

    def __init__(self, store: Store, half_life: float = Sharing.half_life) -> None:
        self._store = store
        self._half_life = half_life
        self.usage = {(each.owner, each.kind): each for each in store.usage()}
        self._last_number = store.last_number()
        self._live = {job.id: job for job in store.live_jobs()}
        self._running = {job.id: job for job in self._live.values() if job.state is State.RUNNING}
        self._by_host: dict[str, dict[str, None]] = {}
        for job in self._running.values():
            self._index_hosts(None, job)
        self.queue = JobQueue(job for job in self._live.values() if job.state is State.QUEUED)
        self.changes = Changes()
        self.listeners: list[Listener] = []

    @property
    def running(self) -> Collection[Job]:
        return self._running.values()

    def running_on(self, host: str) -> list[Job]:
        """The jobs for which a host still has something to do."""
        jobs = (self._running[job_id] for job_id in self._by_host.get(host, ()))
        return [job for job in jobs if job.workers_on(host)]

    def live_of(self, owner: str) -> list[Job]:
        return [job for job in self._live.values() if job.owner == owner]

    def live(self, job_id: str) -> Job | None:
        return self._live.get(job_id)

    def job(self, job_id: str) -> Job:
        if job := self._live.get(job_id) or self._store.job(job_id):
            return job
        raise NotFoundError(f'there is no job "{job_id}"')

    def find(self, text: str) -> Job:
        """The job whose id begins so."""
        start = text.strip().lower()
        if start in self._live:
            return self._live[start]
        if not start:
            raise InputError("the job's id is empty; `grouphead list` shows the ids")
        ids = self._store.ids_beginning(start, 4) if re.fullmatch("[0-9a-f]{,64}", start) else []
        if not ids and is_sweep_id(start) and self._store.sweeps_beginning(start, 1):
            raise InputError(
                f"{start} is a sweep, not a job; `grouphead status {start}` lists its jobs"
            )
        if not ids:
            raise NotFoundError(f'there is no job "{text[:64]}"; `grouphead list` shows the ids')
        if len(ids) > 1:
            raise InputError(f'"{start}" fits several jobs, such as {", ".join(ids)}; give more')
        return self.job(ids[0])

    async def follow(self, job_id: str) -> AsyncGenerator[Job, None]:
        """The job as it is, then after each change, until it has ended."""
        async with aclosing(self.changes.follow(job_id)) as changes:
            async for _ in changes:
                yield (job := self.job(job_id))
                if job.state.has_ended:
                    return

    def add(self, job: Job, submission: Submission) -> Job:
        job = stamped(None, replace(job, number=self._last_number + 1), time.time())
        self._store.add_job(job, submission)
        self._last_number = job.number
        return self._apply(None, job)

    def add_sweep(self, sweep: Sweep, trials: Sequence[tuple[Job, Submission]]) -> None:
        numbered = [
            (stamped(None, replace(job, number=number), sweep.submit_time), submission)
            for number, (job, submission) in enumerate(trials, self._last_number + 1)
        ]
        self._store.add_sweep(sweep, numbered)
        self._last_number += len(trials)
        for job, _ in numbered:
            self._apply(None, job)

    def change(self, job: Job, spec: str | None = None) -> Job:
        before = self.job(job.id)
        if job == before:
            return before
        job = stamped(before, job, time.time())
        if before.phase is None or (ended := job.attempt.end_time) is None or job.phase:
            self._store.save_job(job, spec)
        else:
            # An attempt is charged as it is ended, so a restart neither loses nor repeats that.
            account = account_of(before)
            usage = charged(
                self.usage.get(account) or Usage(*account), before, ended, self._half_life
            )
            self._store.save_job(job, spec, usage)
            self.usage[account] = usage
        return self._apply(before, job)

    def change_progress(self, job: Job) -> Job:
        """For a change that workers will report again, and that therefore need not be stored."""
        return self._apply(self._running[job.id], job)

    def _apply(self, before: Job | None, job: Job) -> Job:
        if before is not None and before.state is State.QUEUED:
            self.queue.remove(before)
        if job.state is State.QUEUED:
            self.queue.add(job)
        for jobs, belongs in (
            (self._live, not job.state.has_ended),
            (self._running, job.state is State.RUNNING),
        ):
            if belongs:
                jobs[job.id] = job
            else:
                jobs.pop(job.id, None)
        if before is None or job.state is not before.state:
            self._index_hosts(before, job)
        self.changes.announce(job.id)
        for listener in self.listeners:
            listener(before, job)
        return job

    def _index_hosts(self, before: Job | None, job: Job) -> None:
        for worker in before.workers if before else ():
            self._by_host.get(worker.slot.host, {}).pop(job.id, None)
        for worker in job.workers if job.state is State.RUNNING else ():
            self._by_host.setdefault(worker.slot.host, {})[job.id] = None
