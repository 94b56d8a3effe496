"""Follows trials' test results, and carries out what halving decides."""

import asyncio
import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from grouphead_service import transfer
from grouphead_service.errors import BusyError, NotFoundError
from grouphead_service.files.storage import JobFiles
from grouphead_service.jobs import admission, halving, lifecycle
from grouphead_service.jobs.sweeps import SweepTable
from grouphead_service.jobs.table import JobTable
from grouphead_service.status import UserLimits
from grouphead_service.store.database import Store
from grouphead_service.store.records import Job, Sweep

_PAUSE_SECONDS = 0.2
_LINE_BYTES = 1 << 20


@dataclass(frozen=True)
class _Place:
    """How far a metrics file has been read. Each attempt writes it anew."""

    attempt: int
    inode: int = 0
    offset: int = 0


class Halver:
    """It reads metrics.jsonl, since a worker's reports skip evaluations that come quickly.

    All that it decides is in the trials' records, so after a restart it only has to look again.
    """

    def __init__(
        self,
        store: Store,
        jobs: JobTable,
        sweeps: SweepTable,
        files: JobFiles,
        limits_of: Callable[[str], UserLimits],
    ) -> None:
        self._jobs, self._sweeps, self._files, self._limits_of = jobs, sweeps, files, limits_of
        self._places: dict[str, _Place] = {}
        self._changed = {sweep.id: set(store.trials(sweep)) for sweep in store.unsettled_sweeps()}
        self._is_wanted = asyncio.Event()
        jobs.listeners.append(self._notice_change)

    async def run(self) -> None:
        while True:
            self._is_wanted.clear()
            await self.review()
            await asyncio.sleep(_PAUSE_SECONDS)
            await self._is_wanted.wait()

    async def review(self) -> None:
        changed, self._changed = self._changed, {}
        for sweep_id, job_ids in changed.items():
            try:
                await self._review(self._sweeps.find(sweep_id), job_ids)
            except NotFoundError:
                pass  # It has been deleted.
            except BusyError:
                self._want(sweep_id, *job_ids)

    async def _review(self, sweep: Sweep, job_ids: set[str]) -> None:
        if sweep.halving is None:
            return
        for job_id in job_ids:
            with suppress(NotFoundError):
                await self._read(sweep, self._jobs.job(job_id))
        sweep = self._sweeps.find(sweep.id)
        jobs = self._sweeps.trials(sweep)
        for job in halving.halve(sweep, jobs):
            self._jobs.change(job)
        if successor := halving.successor(sweep, jobs):
            by = "its sweep, since the trials that beat it have failed"
            successor = admission.with_allowed_priority(successor, self._limits_of(sweep.owner))
            self._jobs.change(lifecycle.resumed(halving.spared(successor), by))

    async def _read(self, sweep: Sweep, job: Job) -> None:
        assert sweep.halving is not None
        place = self._places.pop(job.id, None)
        is_known = job.attempt.number and job.max_iter
        if not is_known or len(halving.trial_of(job).results) == sweep.halving.rounds:
            return
        if place is None or place.attempt != job.attempt.number:
            place = _Place(job.attempt.number)
        path = self._files.output(job, transfer.METRICS)
        found, place = await asyncio.to_thread(_read_on, path, place, sweep.metric)
        job = self._jobs.job(job.id)
        if (new := halving.evaluated(sweep.halving, job, found)) is not job:
            self._jobs.change(new)
        if job.phase is not None:
            self._places[job.id] = place

    def _notice_change(self, before: Job | None, job: Job) -> None:
        if before is not None and job.trial is not None:
            self._want(job.trial.sweep_id, job.id)

    def _want(self, sweep_id: str, *job_ids: str) -> None:
        self._changed.setdefault(sweep_id, set()).update(job_ids)
        self._is_wanted.set()


def _read_on(path: Path, place: _Place, metric: str) -> tuple[list[tuple[int, float]], _Place]:
    """The steps and values of the evaluations after `place`, and the place after them."""
    found: list[tuple[int, float]] = []
    with suppress(OSError), path.open("rb") as stream:
        inode = path.stat().st_ino
        offset = stream.seek(place.offset if inode == place.inode else 0)
        while (line := stream.readline(_LINE_BYTES)).endswith(b"\n") or len(line) == _LINE_BYTES:
            offset += len(line)
            found += _evaluation(line, metric) if b'"test"' in line else ()
        place = _Place(place.attempt, inode, offset)
    return found, place


def _evaluation(line: bytes, metric: str) -> Iterator[tuple[int, float]]:
    """A job's own code can write to the file, so a row may be anything. NaN is stored as null."""
    with suppress(ValueError, TypeError, KeyError, RecursionError, OverflowError):
        if (row := json.loads(line))["phase"] == "test":
            yield int(row["step"]), math.nan if row[metric] is None else float(row[metric])
