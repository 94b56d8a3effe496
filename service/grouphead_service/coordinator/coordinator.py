"""The coordinator's parts, and the two things that it does unasked: keep time, and schedule."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from grouphead.errors import InputError
from grouphead_service.auth.tokens import Tokens
from grouphead_service.errors import BusyError
from grouphead_service.files.storage import JobFiles
from grouphead_service.hosts.table import HostTable
from grouphead_service.jobs import lifecycle
from grouphead_service.jobs.attempts import Attempts
from grouphead_service.jobs.scheduler import DeviceCounts, Start, kind_for, schedule, why_waiting
from grouphead_service.jobs.table import JobTable
from grouphead_service.jobs.watchdog import Clock, JobWatchdog
from grouphead_service.settings import CoordinatorSettings
from grouphead_service.status import DeviceState, DeviceStatus, JobStatus, State
from grouphead_service.store.database import Store
from grouphead_service.store.records import Job
from grouphead_service.tasks import race

if TYPE_CHECKING:
    from grouphead_service.files.series import SeriesReader

_LOG = logging.getLogger("grouphead_service")

_TICK_SECONDS = 0.2

# Calls wait while a pass runs, so passes are kept short and apart.
_DECISIONS_PER_PASS = 32
_REST_PER_PASS = 9


class Coordinator:
    """It lives on one event loop. With no `files`, jobs bring an output folder of their own."""

    def __init__(
        self, store: Store, settings: CoordinatorSettings, files: JobFiles | None = None
    ) -> None:
        self.store = store
        self.settings = settings
        self.files = files
        self.tokens = Tokens(store)
        self.jobs = JobTable(store)
        self.attempts = Attempts(self.jobs)
        self._clock = Clock()
        self.hosts = HostTable(store, self.jobs, self._clock, self.reschedule)
        self.watchdog = JobWatchdog(self._clock, settings.deadlines, self.jobs.running)
        self.on_pass: Callable[[float], None] = lambda seconds: None
        self._pass_wanted = asyncio.Event()
        self._counts = DeviceCounts(self.devices())
        self._reclaiming: set[str] = set()
        self.jobs.listeners += [self.watchdog.notice_change, self._notice_change]

    async def run(self) -> None:
        chores = [self.files.keep_tidy(self.store)] if self.files else []
        await race(self._keep_time(), self._keep_scheduling(), *chores)

    def require_files(self) -> JobFiles:
        if self.files is None:
            raise InputError("this coordinator keeps no files; see the job's output folder")
        return self.files

    @cached_property
    def series(self) -> "SeriesReader":
        from grouphead_service.files.series import SeriesReader  # Here, since it loads NumPy.

        return SeriesReader()

    def status(self, job: Job) -> JobStatus:
        if job.state is not State.QUEUED:
            return job.status()
        capacity = self._counts.capacity
        kind = kind_for(job.demand, capacity)
        ahead = self.jobs.queue.ahead_of(job, lambda other: kind_for(other, capacity) == kind)
        return job.status(why_waiting(job.demand, self._counts, ahead, job.id in self._reclaiming))

    def devices(self) -> list[DeviceStatus]:
        return [status for _, status in self.hosts.survey()]

    def reschedule(self) -> None:
        self._pass_wanted.set()

    def run_pass(self) -> None:
        """Starts the jobs that can start, and reclaims devices from those that overtook them."""
        running = list(self.jobs.running)
        survey, open_hosts = list(self.hosts.survey()), self.hosts.accepting_work()
        usable = [
            slot
            for slot, status in survey
            if slot.host in open_hosts and status.state is not DeviceState.BUSY
        ]
        self._counts = DeviceCounts(status for _, status in survey)
        plan = schedule(self.jobs.queue.lines(), running, usable, self._counts.capacity)
        self._reclaiming = set()
        for decision in list(itertools.islice(plan, _DECISIONS_PER_PASS)):
            if isinstance(decision, Start):
                self.jobs.change(lifecycle.placed(decision.job, decision.slots))
                continue
            self._reclaiming.add(decision.job.id)
            for job in decision.overtakers:
                reason = f"to make way for job {decision.job.id}, which it had overtaken"
                self.jobs.change(lifecycle.displaced(job, reason))
        for job_id in self.jobs.changes.topics():
            if (watched := self.jobs.live(job_id)) and watched.state is State.QUEUED:
                self.jobs.changes.announce(job_id)

    async def _keep_scheduling(self) -> None:
        while await self._pass_wanted.wait():
            self._pass_wanted.clear()
            begun = time.perf_counter()
            try:
                self.run_pass()
            except BusyError as error:
                _LOG.error("%s", error)
                await asyncio.sleep(self.settings.deadlines.host)
                self.reschedule()
                continue
            self.on_pass(seconds := time.perf_counter() - begun)
            await asyncio.sleep(min(seconds * _REST_PER_PASS, 1.0))

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._clock.tick()
            # What cannot be stored now is still overdue at the next tick.
            with suppress(BusyError):
                for member in self.hosts.silent_for(self.settings.deadlines.host):
                    self.hosts.give_up(member)
                    _LOG.warning("%s is silent, and was given up", member.host.name)
                for job in list(self.watchdog.expired(self.jobs.running)):
                    self.jobs.change(job)

    def _notice_change(self, before: Job | None, job: Job) -> None:
        if before is None or job.state is not before.state:
            self.reschedule()
        if before is not None and job.phase is not before.phase:
            for host in {worker.slot.host for worker in job.workers or before.workers}:
                self.hosts.orders.announce(host)
        if before is None or job.events is not before.events:
            known = before.events[-1].offset if before and before.events else -1
            for event in job.events:
                if event.offset > known:
                    _LOG.info("job %s: %s", job.id, event.text)
