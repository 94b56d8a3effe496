"""What the pages of jobs show, whether it comes from a coordinator or from local folders."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from grouphead.spec.solver import SolverSpec
from grouphead_service.auth.tokens import Caller
from grouphead_service.coordinator.actions import UserActions
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.status import JobStatus, MetricSeries, State
from grouphead_service.tasks import give_way

PAGE_JOBS = 50

_JOBS_AT_A_TIME = 10
_LONG_QUEUE = 500
_DECISIVE = ("type", "base_lr", "max_iter", "epochs")


@dataclass(frozen=True)
class Search:
    """Which jobs to list. `after` is the token of a later page.

    Each of `words` is a tag, or a part of the name in either case.
    """

    states: Sequence[State] = ()
    owner: str = ""
    tags: Sequence[str] = ()
    where: Sequence[str] = ()
    after: str = ""
    words: Sequence[str] = ()


class Runs(Protocol):
    """Each method raises DeniedError for what the caller may not see."""

    async def find(self, search: Search) -> tuple[Sequence[JobStatus], str]:
        """Newest first, with the token of the next page."""

    async def status(self, caller: Caller, job_id: str) -> JobStatus: ...

    async def series(self, caller: Caller, job_id: str) -> Sequence[MetricSeries]: ...

    async def settings(self, caller: Caller, job_id: str) -> Mapping[str, Any]:
        """What its job.yaml holds."""

    async def files(self, caller: Caller, job_id: str) -> Mapping[str, int]:
        """Sizes by path."""

    async def path(self, caller: Caller, job_id: str, name: str) -> Path:
        """Where one of those files is, or would be."""


class ClusterRuns:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._actions = UserActions(coordinator)
        self._front: tuple[Sequence[JobStatus], str] = (), ""
        self._front_until, self._front_lock = 0.0, asyncio.Lock()

    async def find(self, search: Search) -> tuple[Sequence[JobStatus], str]:
        """On a crowded cluster, all who ask for the front page within a second get one answer."""
        if any(vars(search).values()) or len(self._coordinator.jobs.queue) < _LONG_QUEUE:
            return await self._find(search)
        async with self._front_lock:
            if time.monotonic() > self._front_until:
                self._front = await self._find(search)
                self._front_until = time.monotonic() + 1
            return self._front

    async def _find(self, search: Search) -> tuple[Sequence[JobStatus], str]:
        """A few at a time, since working out a queued job's place takes a while."""
        jobs, after = list[JobStatus](), search.after
        while len(jobs) < PAGE_JOBS and (after or not jobs):
            page = min(_JOBS_AT_A_TIME, PAGE_JOBS - len(jobs)), after
            found, after = self._actions.page(
                search.states, search.owner, *page, search.tags, search.where, search.words
            )
            if not found:
                break
            jobs += found
            await give_way()
        return jobs, after

    async def status(self, caller: Caller, job_id: str) -> JobStatus:
        return self._actions.status(caller, self._coordinator.jobs.find(job_id))

    async def series(self, caller: Caller, job_id: str) -> Sequence[MetricSeries]:
        return await self._actions.series(caller, job_id)

    async def settings(self, caller: Caller, job_id: str) -> Mapping[str, Any]:
        return await self._actions.settings(caller, job_id)

    async def files(self, caller: Caller, job_id: str) -> Mapping[str, int]:
        job = self._actions.owned(caller, job_id, "download from")
        return await asyncio.to_thread(self._coordinator.require_files().outputs, job)

    async def path(self, caller: Caller, job_id: str, name: str) -> Path:
        job = self._actions.owned(caller, job_id, "download from")
        return self._coordinator.require_files().output(job, name)


def without_defaults(job: Mapping[str, Any]) -> dict[str, Any]:
    """The same job, less the dozens of solver settings that need not be written."""
    if not isinstance(solver := job.get("solver"), Mapping):
        return dict(job)
    try:
        # Some defaults follow from the solver's type.
        least = {key: solver[key] for key in _DECISIVE if key in solver}
        defaults = SolverSpec.model_validate(least).model_dump(mode="json", exclude_none=True)
    except ValueError:
        return dict(job)
    kept = {k: v for k, v in solver.items() if k in least or v != defaults.get(k)}
    return {**job, "solver": kept}
