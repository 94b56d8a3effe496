"""The pages that only read jobs, and so serve a cluster and local folders alike."""

import asyncio
import math
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from starlette.responses import Response

from grouphead.errors import InputError
from grouphead.spec.solver import goal_by_name
from grouphead_service import comparison, transfer
from grouphead_service.auth.tokens import Caller
from grouphead_service.errors import NotFoundError
from grouphead_service.status import JobStatus, State, unknown_results
from grouphead_service.sweep_status import SweepStatus
from grouphead_service.web import figures
from grouphead_service.web.downloads import Tail, read_tail, send_file, shown_as
from grouphead_service.web.runs import Runs, Search, without_defaults
from grouphead_service.web.visits import Page, Visit, go_to

_GLANCE_BYTES = 2 << 10
_LOG_BYTES = 128 << 10
_SEARCH_TERMS = 16
_SETTINGS_SHOWN = 300


class JobPages:
    """For the front page, `summary` gives a cluster's figures, and `sweeps` its new sweeps."""

    def __init__(
        self,
        runs: Runs,
        summary: Callable[[], Mapping[str, Any]] | None = None,
        sweeps: Callable[[Caller], Awaitable[Sequence[SweepStatus]]] | None = None,
    ) -> None:
        self._runs, self._summary, self._sweeps = runs, summary, sweeps

    def pages(self) -> list[Page]:
        return [
            Page("/", self._list),
            Page("/compare", self._compare),
            Page("/jobs/{job}", self._overview),
            Page("/jobs/{job}/logs", self._logs),
            Page("/jobs/{job}/net", self._net),
            Page("/jobs/{job}/settings", self._settings),
            Page("/jobs/{job}/files", self._files),
            Page("/jobs/{job}/files/{name:path}", self._file),
        ]

    async def _list(self, visit: Visit) -> Response:
        jobs: Sequence[JobStatus]
        query, state, jobs, after, problem = visit.query("q"), visit.query("state"), (), "", ""
        if re.fullmatch("s?[0-9a-f]{12}", query):
            return go_to(f"/{'sweeps' if query[0] == 's' else 'jobs'}/{query}")
        hints: list[str] = []
        try:
            search = _search(query, state, visit.query("after"))
            jobs, after = await self._runs.find(search)
            if search.where and not jobs:
                hints = unknown_results(search.where, (await self._runs.find(Search()))[0])
        except InputError as error:
            problem = str(error)
        is_front = not (query or state or visit.query("after"))
        return await visit.page(
            "jobs.html",
            400 if problem else 200,
            jobs=jobs,
            query=query,
            state=state,
            after=after,
            is_later=bool(visit.query("after")),
            problem=problem,
            hints=hints,
            summary=self._summary and self._summary(),
            sweeps=await self._sweeps(visit.caller) if is_front and self._sweeps else (),
        )

    async def _overview(self, visit: Visit) -> Response:
        job = await self._runs.status(visit.caller, visit.job_id)
        series = await self._runs.series(visit.caller, job.id)
        charts = await figures.job_figures(series, bool(visit.query("all")))
        log = await self._log(visit, job, 0, _GLANCE_BYTES) if visit.caller.owns(job) else None
        return await _tab(visit, "overview", job, charts=charts, log=log)

    async def _logs(self, visit: Visit) -> Response:
        job = await self._runs.status(visit.caller, visit.job_id)
        rank = transfer.log_rank(f"logs/rank-{visit.query('rank') or 0}.log")
        if rank is None:
            raise InputError("the rank must be a whole number")
        files = await self._runs.files(visit.caller, job.id)
        ranks = sorted(each for each in map(transfer.log_rank, files) if each is not None)
        log = await self._log(visit, job, rank, _LOG_BYTES)
        return await _tab(visit, "logs", job, log=log, rank=rank, ranks=ranks)

    async def _log(self, visit: Visit, job: JobStatus, rank: int, size: int) -> Tail:
        try:
            path = await self._runs.path(visit.caller, job.id, transfer.log_path(rank))
        except NotFoundError:
            return Tail()
        return await asyncio.to_thread(read_tail, path, size)

    async def _net(self, visit: Visit) -> Response:
        job = await self._runs.status(visit.caller, visit.job_id)
        settings = await self._runs.settings(visit.caller, job.id)
        net = await asyncio.to_thread(figures.net_picture, settings)
        return await _tab(visit, "net", job, net=net)

    async def _settings(self, visit: Visit) -> Response:
        job = await self._runs.status(visit.caller, visit.job_id)
        whole, groups = await self._runs.settings(visit.caller, job.id), dict[str, Any](solver={})
        whole = {key: each for key, each in whole.items() if key not in ("net", "format_version")}
        chosen, defaults = comparison.settings(without_defaults(whole)), {}
        for key, value in comparison.settings(whole).items():
            group, dot, name = key.partition(".")
            if key in chosen:
                groups.setdefault(group if dot else "job", {})[name or key] = value
            else:
                defaults[name] = value
        return await _tab(visit, "settings", job, groups=groups, defaults=defaults)

    async def _files(self, visit: Visit) -> Response:
        job = await self._runs.status(visit.caller, visit.job_id)
        files = await self._runs.files(visit.caller, job.id)
        return await _tab(visit, "files", job, files=files, shown_as=shown_as)

    async def _file(self, visit: Visit) -> Response:
        name = visit.request.path_params["name"]
        path = await self._runs.path(visit.caller, visit.job_id, name)
        return await send_file(path, name, wants_download=bool(visit.query("download")))

    async def _compare(self, visit: Visit) -> Response:
        caller, ids = visit.caller, dict.fromkeys(visit.request.query_params.getlist("id"))
        if len(ids) > figures.COLORS:
            raise InputError(f"that is {len(ids)} jobs; compare up to {figures.COLORS} at a time")
        found = [await self._runs.status(caller, each) for each in ids]
        jobs = list({job.id: job for job in found}.values())
        series = [
            (f"{job.name[:40]} {job.id[:4]}", await self._runs.series(caller, job.id))
            for job in jobs
        ]
        own = [job.id for job in jobs if visit.caller.owns(job)]
        values = [await self._runs.settings(caller, each) for each in own]
        differing = await asyncio.to_thread(comparison.differing_settings, values)
        # A net of another shape differs in hundreds of keys, which would bury the solver's.
        keys = sorted(differing[0] if own else (), key=lambda key: key.startswith("net.layers."))
        return await visit.page(
            "compare.html",
            jobs=jobs,
            charts=await figures.shared_figures(series, bool(visit.query("all"))),
            results=_best_results(jobs),
            settings=dict(zip(own, differing, strict=True)),
            keys=keys[:_SETTINGS_SHOWN],
            left_out=len(keys[_SETTINGS_SHOWN:]),
        )


def _best_results(jobs: Sequence[JobStatus]) -> dict[str, float | None]:
    """For each test output, its best value. None if there is nothing to choose between."""
    values: dict[str, set[float]] = {}
    for name, value in (each for job in jobs for each in job.progress.test.items()):
        values.setdefault(name, set()).update(filter(math.isfinite, [value]))
    return {
        name: (min if goal_by_name(name) == "min" else max)(each) if len(each) > 1 else None
        for name, each in values.items()
    }


async def _tab(visit: Visit, name: str, job: JobStatus, **values: Any) -> Response:
    """`owns` decides only what a page offers. The actions check for themselves."""
    owns = visit.caller.owns(job)
    return await visit.page(f"job_{name}.html", job=job, tab=name, owns=owns, **values)


def _search(query: str, state: str, after: str) -> Search:
    if state and state not in set(State):
        raise InputError(f"the state must be one of {', '.join(State)}")
    terms = re.sub(r"\s*([<>]=?)\s*", r"\1", query[:1000]).split()
    if len(terms) > _SEARCH_TERMS:
        raise InputError(f"a search takes up to {_SEARCH_TERMS} terms")
    owner, tags, where, words = "", [], [], []
    for term in terms:
        if term.startswith("owner:"):
            owner = term.removeprefix("owner:")
        elif re.search("[<>]", term):
            where.append(term)
        elif term.startswith("tag:"):
            tags.append(term.removeprefix("tag:"))
        else:
            words.append(term)
    return Search([State(state)] if state else [], owner, tags, where, after, words)
