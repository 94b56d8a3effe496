"""The coordinator's parts, and the two things that it does unasked: keep time, and schedule."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from grouphead.errors import InputError
from grouphead_service.auth.tokens import Tokens
from grouphead_service.coordinator.halver import Halver
from grouphead_service.errors import BusyError
from grouphead_service.files.disk_use import DiskUse
from grouphead_service.files.storage import JobFiles
from grouphead_service.hosts.table import HostTable
from grouphead_service.jobs import lifecycle
from grouphead_service.jobs.attempts import Attempts
from grouphead_service.jobs.scheduler import Reclaim, carried_out, schedule
from grouphead_service.jobs.shares import Shares, measure
from grouphead_service.jobs.sweeps import SweepTable
from grouphead_service.jobs.table import JobTable
from grouphead_service.jobs.waiting import DeviceCounts, QueueView
from grouphead_service.jobs.watchdog import Clock, JobWatchdog
from grouphead_service.settings import CoordinatorSettings
from grouphead_service.status import DeviceState, DeviceStatus, JobStatus, State, UserLimits
from grouphead_service.store.database import Store
from grouphead_service.store.records import Job
from grouphead_service.tasks import race

if TYPE_CHECKING:
    from grouphead_service.files.series import SeriesReader

_LOG = logging.getLogger("grouphead_service")

_TICK_SECONDS = 0.2

_REVIEW_SECONDS = 5.0
"""Shares and folders grow with no event to tell of it, so the queue is looked at this often."""

# Calls wait while a pass runs, so passes are kept short and apart.
_DECISIONS_PER_PASS = 32
_REST_PER_PASS = 19


class Coordinator:
    """It lives on one event loop. With no `files`, jobs bring an output folder of their own."""

    def __init__(
        self, store: Store, settings: CoordinatorSettings, files: JobFiles | None = None
    ) -> None:
        self.store = store
        self.settings = settings
        self.files = files
        self.private_paths: set[bytes] = set()
        self.tokens = Tokens(store)
        self.jobs = JobTable(store, settings.sharing.half_life)
        self.sweeps = SweepTable(store, self.jobs)
        self.halver = files and Halver(store, self.jobs, self.sweeps, files, self.limits_of)
        self.limits = store.users()
        self.disk = DiskUse(store, self.jobs, files)
        self.attempts = Attempts(self.jobs)
        self._clock = Clock()
        self.hosts = HostTable(store, self.jobs, self._clock, self.reschedule)
        self.watchdog = JobWatchdog(self._clock, settings.deadlines, self.jobs.running)
        self.on_pass: Callable[[float], None] = lambda seconds: None
        self._pass_wanted = asyncio.Event()
        self._counts = DeviceCounts(self.devices())
        self._reclaiming: set[str] = set()
        self._full: set[str] = set()
        self._unreviewed = {name for name, each in self.limits.items() if each.max_disk is not None}
        self._shares = self.shares()
        self._view: QueueView | None = None
        self.jobs.listeners += [self.watchdog.notice_change, self._notice_change]

    async def run(self) -> None:
        chores = [self.files.keep_tidy(self.store)] if self.files else []
        chores += [self.halver.run()] if self.halver else []
        await race(self._keep_time(), self._keep_scheduling(), self._keep_reviewing(), *chores)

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
        if self._view is None:
            lines = self.jobs.queue.lines()
            self._view = QueueView(lines, self._counts, self._shares, self._reclaiming)
        return job.status(self._view.waiting(job))

    def shares(self) -> Shares:
        usage, rules = self.jobs.usage.values(), self.settings.sharing
        return measure(time.time(), rules, usage, self.jobs.running, self.limits, {*self._full})

    def limits_of(self, owner: str) -> UserLimits:
        return self._shares.limits_of(owner)

    def set_limits(self, owner: str, limits: UserLimits) -> None:
        self.store.save_user(owner, limits)
        self.limits[owner], self._view = limits, None
        self._full.discard(owner)
        self.review_disk(owner)

    def review_disk(self, owner: str) -> None:
        """Has the next pass begin by finding out whether the user is within their limit."""
        if self.limits_of(owner).max_disk is not None:
            self._unreviewed.add(owner)
        self.reschedule()

    def devices(self) -> list[DeviceStatus]:
        return [status for _, status in self.hosts.survey()]

    @property
    def device_counts(self) -> Mapping[tuple[str, DeviceState], int]:
        """By kind and state, as the last pass found them."""
        return self._counts.counts

    def reschedule(self) -> None:
        self._pass_wanted.set()

    def run_pass(self) -> None:
        """Starts the jobs that can start, and stops those that must make way for others."""
        running = list(self.jobs.running)
        survey, open_hosts = list(self.hosts.survey()), self.hosts.accepting_work()
        usable = [
            slot
            for slot, status in survey
            if slot.host in open_hosts and status.state is not DeviceState.BUSY
        ]
        self._counts = DeviceCounts(status for _, status in survey)
        shares = self.shares()
        shares = replace(shares, barred=self._full | self._unreviewed)
        plan = schedule(self.jobs.queue.lines(), running, usable, self._counts.capacity, shares)
        self._reclaiming, decisions = set(), []
        for decision in plan:
            if isinstance(decision, Reclaim):
                self._reclaiming.add(decision.job.id)
            if not isinstance(decision, Reclaim) or decision.victims:
                decisions.append(decision)
            if len(decisions) == _DECISIONS_PER_PASS:
                self.reschedule()
                break
        for decision in decisions:
            for job in carried_out(decision, time.time()):
                self.jobs.change(job)
        self._shares, self._view = self.shares(), None
        for job_id in self.jobs.changes.topics():
            if (watched := self.jobs.live(job_id)) and watched.state is State.QUEUED:
                self.jobs.changes.announce(job_id)

    async def _keep_scheduling(self) -> None:
        while await self._pass_wanted.wait():
            self._pass_wanted.clear()
            await self._review_disks()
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

    async def _review_disks(self) -> None:
        owners, self._unreviewed = self._unreviewed, set()
        for owner in owners:
            used, limit = await self.disk.of(owner), self.limits_of(owner).max_disk
            if limit is not None and used >= limit:
                self._full.add(owner)
            else:
                self._full.discard(owner)

    async def _keep_reviewing(self) -> None:
        while True:
            await asyncio.sleep(
                max(min(_REVIEW_SECONDS, self.settings.sharing.turn_seconds / 4), _TICK_SECONDS)
            )
            for owner in {line[0].owner for line in self.jobs.queue.lines()}:
                self.review_disk(owner)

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
                for job in self._overdue():
                    self.jobs.change(lifecycle.timed_out(job))

    def _overdue(self) -> list[Job]:
        """A job whose host has yet to return after a restart may have stopped long ago."""
        now = time.time()
        overdue = (job for job in self.jobs.running if lifecycle.is_overdue(job, now))
        hosts = ((job, [self.hosts.get(each.slot.host) for each in job.workers]) for job in overdue)
        return [job for job, its in hosts if not any(host and host.is_recalled for host in its)]

    def _notice_change(self, before: Job | None, job: Job) -> None:
        if job.state is State.QUEUED or (before is not None and before.state is State.QUEUED):
            self._view = None
        if before is not None and before.phase is not None and job.phase is None:
            self.review_disk(job.owner)
        if before is None or job.state is not before.state or job.terms is not before.terms:
            self.reschedule()
        if before is not None and job.phase is not before.phase:
            for host in {worker.slot.host for worker in job.workers or before.workers}:
                self.hosts.orders.announce(host)
        if before is None or job.events is not before.events:
            known = before.events[-1].offset if before and before.events else -1
            for event in job.events:
                if event.offset > known:
                    _LOG.info("job %s: %s", job.id, event.text)
