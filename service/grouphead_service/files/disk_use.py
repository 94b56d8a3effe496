"""How much of the coordinator's disk each user's jobs take."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from grouphead_service.errors import BusyError
from grouphead_service.files.storage import JobFiles
from grouphead_service.jobs.table import JobTable
from grouphead_service.store.database import Store
from grouphead_service.store.records import Job
from grouphead_service.tasks import give_way
from grouphead_service.transfer import File

_FEW_JOBS = 16
"""Measuring so many takes less time than handing the work to a thread."""


class DiskUse:
    """A job's folder is measured once after each attempt, and anew each time while it runs."""

    def __init__(self, store: Store, jobs: JobTable, files: JobFiles | None) -> None:
        self._store, self._jobs, self._files = store, jobs, files
        self._idle: dict[object, set[str]] = {}
        jobs.listeners.append(self._notice_change)

    async def of(self, owner: str, more_inputs: Iterable[File] = ()) -> int:
        """In bytes. An upload that several jobs name is stored, and counted, once."""
        await give_way()
        known, others = self._store.output_sizes(owner)
        inputs = self._store.input_sizes(owner) | {each.sha256: each.size for each in more_inputs}
        # A long queue is mostly of jobs that have never run, and so have no folder.
        started = [id_ for id_ in others if not (job := self._jobs.live(id_)) or job.attempt.number]
        return known + await self._measure(started) + sum(inputs.values())

    async def _measure(self, job_ids: list[str]) -> int:
        if (files := self._files) is None or not job_ids:
            return 0
        idle = self._idle[call := object()] = {*job_ids} - {job.id for job in self._jobs.running}

        def measure() -> dict[str, int]:
            return {each: files.bytes_of(each) for each in job_ids}

        try:
            sizes = measure() if len(job_ids) <= _FEW_JOBS else await asyncio.to_thread(measure)
        finally:
            del self._idle[call]
        with suppress(BusyError):
            if idle:
                self._store.save_output_sizes({each: sizes[each] for each in idle})
        return sum(sizes.values())

    def _notice_change(self, before: Job | None, job: Job) -> None:
        """A job that runs while it is being measured may outgrow the result."""
        for idle in self._idle.values():
            idle.discard(job.id)
