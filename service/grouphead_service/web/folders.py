"""Output folders on this machine, shown as jobs. Nothing outside the top folder is read."""

import asyncio
import hashlib
import itertools
import json
import math
import os
import re
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import psutil

from grouphead.errors import InputError
from grouphead.formats.kept_code import RECORD
from grouphead.formats.tensor_files import glance_at
from grouphead.formats.weights import FINISHED_EARLY
from grouphead.runs.locking import LOCK
from grouphead.spec.files import read_text
from grouphead.spec.yaml_text import parse_yaml
from grouphead_service import limits, transfer
from grouphead_service.auth.tokens import Caller
from grouphead_service.errors import NotFoundError
from grouphead_service.files.series import SeriesReader
from grouphead_service.status import (
    BestResult,
    Condition,
    Failure,
    FailureKind,
    JobStatus,
    MetricSeries,
    Progress,
    State,
)
from grouphead_service.web.downloads import read_tail
from grouphead_service.web.runs import PAGE_JOBS, Runs, Search

_DEPTH = 4
_FOLDERS = 20_000
_TAIL_BYTES = 64 << 10
_METRICS_BYTES = 1 << 20
_NO_RESULTS = ("step", "time", "lr")
_RAISED = re.compile(r"^(?:grouphead\.[\w.]+: )?(\S.*)", re.MULTILINE)
_FAILURE = f"{transfer.LOGS}/failure.txt"
_QUIET_SECONDS = 1800
"""A run on another host that has written nothing for so long is taken to have been killed."""


class FolderRuns(Runs):
    """A run's id is made from its path, and its name is that path."""

    def __init__(self, top: Path) -> None:
        self._top = top.resolve()
        self._folders: dict[str, Path] = {}
        self._series = SeriesReader()

    async def find(self, search: Search) -> tuple[Sequence[JobStatus], str]:
        return await asyncio.to_thread(self._find, search)

    async def status(self, caller: Caller, job_id: str) -> JobStatus:
        return await asyncio.to_thread(self._status, job_id, await self._folder(job_id))

    async def series(self, caller: Caller, job_id: str) -> Sequence[MetricSeries]:
        path = self._file(await self._folder(job_id), transfer.METRICS)
        batch_size = _whole((await self.settings(caller, job_id)).get("batch_size"))
        return await self._series.read(path, batch_size) if path else ()

    async def settings(self, caller: Caller, job_id: str) -> Mapping[str, Any]:
        return await asyncio.to_thread(self._settings, await self._folder(job_id))

    async def files(self, caller: Caller, job_id: str) -> Mapping[str, int]:
        listing = itertools.islice(self._files(await self._folder(job_id)), limits.OUTPUT_FILES)
        return dict(await asyncio.to_thread(sorted, listing))

    async def path(self, caller: Caller, job_id: str, name: str) -> Path:
        path = self._file(await self._folder(job_id), transfer.checked_path(name))
        if path is None or any(part.startswith(".") for part in name.split("/")):
            raise NotFoundError(f'the run has no file "{name}"')
        return path

    def everything(self) -> list[tuple[Path, JobStatus, Mapping[str, Any]]]:
        """Each run's path from the top folder, its status and its settings."""
        return [
            (folder.relative_to(self._top), self._status(job_id, folder), self._settings(folder))
            for job_id, folder in self._scan().items()
        ]

    async def _folder(self, job_id: str) -> Path:
        if job_id not in self._folders or not self._folders[job_id].is_dir():
            await asyncio.to_thread(self._scan)
        if job_id not in self._folders:
            raise NotFoundError(f'there is no run "{job_id[:64]}"; has its folder been moved?')
        return self._folders[job_id]

    def _file(self, folder: Path, name: str) -> Path | None:
        """Only a regular file, and only if no link leads out of the top folder."""
        path = Path(os.path.realpath(folder / name))
        return path if path.is_relative_to(self._top) and os.path.isfile(path) else None  # noqa: PTH113 (it never raises)

    def _scan(self) -> dict[str, Path]:
        found = {}
        for place, folders, files in itertools.islice(os.walk(self._top), _FOLDERS):
            folder = Path(place)
            path = folder.relative_to(self._top)
            has_log = transfer.LOGS in folders and self._file(folder, transfer.log_path(0))
            if transfer.JOB in files and (transfer.METRICS in files or has_log):
                found[hashlib.sha256(os.fsencode(path)).hexdigest()[:12]] = folder
            is_deep = len(path.parts) >= _DEPTH
            folders[:] = [] if is_deep else sorted(each for each in folders if each[0] != ".")
        self._folders = found
        return found

    def _find(self, search: Search) -> tuple[list[JobStatus], str]:
        if not re.fullmatch("[0-9]{,9}", search.after):
            raise InputError("the page's token is not one of ours")
        conditions = list(map(Condition.parse, search.where))
        jobs = [
            job
            for job in itertools.starmap(self._status, self._scan().items())
            if (job.state in search.states or not search.states)
            and set(search.tags) <= set(job.tags)
            and all(w in job.tags or w.casefold() in job.name.casefold() for w in search.words)
            and all(each.is_met(job.progress.test) for each in conditions)
        ]
        jobs.sort(key=lambda job: job.submit_time, reverse=True)
        end = int(search.after or 0) + PAGE_JOBS
        return jobs[end - PAGE_JOBS : end], str(end) if len(jobs) > end else ""

    def _files(self, folder: Path) -> Iterator[tuple[str, int]]:
        for place, folders, files in os.walk(folder):
            folders[:] = [each for each in folders if each[0] != "."]
            for name in (str(Path(place, each).relative_to(folder)) for each in files):
                with suppress(OSError, InputError):
                    path = self._file(folder, transfer.checked_path(name))
                    if path and Path(name).name[0] != ".":
                        yield name, path.stat().st_size

    def _settings(self, folder: Path) -> Mapping[str, Any]:
        path = self._file(folder, transfer.JOB)
        return _read_job(path, _modified(path)) if path else {}

    def _status(self, job_id: str, folder: Path) -> JobStatus:
        job, metrics = self._settings(folder), self._file(folder, transfer.METRICS)
        solver, tags, batch_size = job.get("solver"), job.get("tags"), _whole(job.get("batch_size"))
        max_iter = _whole(solver.get("max_iter")) if isinstance(solver, dict) else 0
        max_iter = max_iter or self._counted_steps(folder)
        progress = _progress(metrics, _modified(metrics), batch_size) if metrics else Progress()
        if isinstance(solver, dict) and solver.get("keep_best"):
            progress = replace(progress, best=self._best(folder))
        log = self._file(folder, transfer.log_path(0))
        written, state, failure = max(_modified(metrics), _modified(log)), State.CANCELLED, None
        if _is_running(self._file(folder, LOCK), written):
            state = State.RUNNING
        elif self._has_finished(folder, max_iter):
            state = State.SUCCEEDED
        elif failure := self._failure(folder):
            state = State.FAILED
        if state is not State.RUNNING:
            progress = replace(progress, step=max(progress.step, self._last_step(folder)))
        return JobStatus(
            job_id,
            str(folder.relative_to(self._top.parent if folder == self._top else self._top)),
            state,
            0,
            (),
            progress,
            (),
            failure,
            False,
            max_iter=max_iter,
            batch_size=batch_size,
            submit_time=_modified(self._file(folder, transfer.JOB)),
            end_time=written if state.has_ended else None,
            tags=tuple(map(str, tags)) if isinstance(tags, list) else (),
        )

    def _best(self, folder: Path) -> BestResult | None:
        with suppress(ValueError, KeyError, OSError):
            if path := self._file(folder, transfer.BEST):
                with glance_at(path) as file:
                    said = file.metadata() or {}
                return BestResult(said["best_output"], float(said["best_value"]), int(said["step"]))
        return None

    def _last_step(self, folder: Path) -> int:
        """A run that is stopped between two rows of metrics leaves its step in its weights."""
        with suppress(ValueError, KeyError, OSError):
            if weights := self._file(folder, transfer.WEIGHTS):
                with glance_at(weights) as file:
                    return _whole(int((file.metadata() or {})["step"]))
        return 0

    def _counted_steps(self, folder: Path) -> int:
        """Of a job that counts in epochs."""
        with suppress(ValueError, AttributeError, RecursionError):
            if path := self._file(folder, RECORD):
                return _whole(json.loads(read_text(path)).get("max_iter"))
        return 0

    def _has_finished(self, folder: Path, max_iter: int) -> bool:
        """A run that was stopped writes weights too, but of an earlier step."""
        with suppress(ValueError):
            if weights := self._file(folder, transfer.WEIGHTS):
                with glance_at(weights) as file:
                    said = file.metadata() or {}
                return FINISHED_EARLY in said or int(said.get("step", max_iter)) >= max_iter
        return False

    def _failure(self, folder: Path) -> Failure | None:
        """That which ends a rank's log. Only `worker` writes a file of it."""
        if path := self._file(folder, _FAILURE):
            message, _, detail = read_tail(path, _TAIL_BYTES).text.strip().partition("\n")
            return Failure(FailureKind.ERROR, message, detail)
        logs = (self._file(folder, transfer.log_path(rank)) for rank in itertools.count())
        for log in filter(None, itertools.takewhile(bool, logs)):
            _, failed, detail = read_tail(log, _TAIL_BYTES).text.rpartition(" INFO failed\n")
            if failed and " INFO rank " not in detail:
                said = _RAISED.search(detail.rpartition("Traceback (most recent call last):")[2])
                return Failure(FailureKind.ERROR, said[1] if said else "it failed", detail)
        return None


def _whole(value: Any) -> int:
    return value if type(value) is int and 0 <= value < 2**63 else 0


def _modified(path: Path | None) -> float:
    with suppress(OSError):
        return path.stat().st_mtime if path else 0.0
    return 0.0


def _is_running(lock: Path | None, written: float) -> bool:
    """Trying the lock would make a run that starts at that moment fail."""
    holder = lock and re.fullmatch(r"process ([0-9]{1,9}) on (.*)", read_tail(lock, 300).text)
    if holder and holder[2] == socket.gethostname():
        return psutil.pid_exists(int(holder[1]))
    return bool(holder) and time.time() - max(written, _modified(lock)) < _QUIET_SECONDS


@lru_cache(4096)
def _read_job(path: Path, modified: float) -> Mapping[str, Any]:
    """It is JSON's values or nothing, whatever the file holds."""
    with suppress(InputError):
        if isinstance(values := parse_yaml(read_text(path), str(path)).value, dict):
            return values
    return {}


@lru_cache(4096)
def _progress(metrics: Path, modified: float, batch_size: int) -> Progress:
    """From the end of the file alone, so that a list of long runs is quick."""
    with suppress(OSError), metrics.open("rb") as stream:
        stream.seek(max(0, os.fstat(stream.fileno()).st_size - _METRICS_BYTES))
        end = stream.read(_METRICS_BYTES)
        train, test = (list(_last_rows(end, phase)) for phase in ("train", "test"))
        step, speed = max((int(row["step"]) for row in train + test), default=0), None
        if len(train) > 1 and (seconds := train[0].get("time", 0) - train[1].get("time", 0)) > 0:
            speed = (train[0]["step"] - train[1]["step"]) * batch_size / seconds
        results = {k: v for row in test[:1] for k, v in row.items() if k not in _NO_RESULTS}
        return Progress(step, train[0].get("loss") if train else None, speed, results)
    return Progress()


def _last_rows(lines: bytes, phase: str) -> Iterator[dict[str, float]]:
    """The last two, newest first, less any that is damaged."""
    end = lines.rfind(b"\n")
    for _ in range(2):
        if (found := lines.rfind(f'"phase": "{phase}"'.encode(), 0, max(end, 0))) < 0:
            return
        end = lines.rfind(b"\n", 0, found)
        with suppress(ValueError, TypeError, KeyError, RecursionError, OverflowError):
            row = dict(json.loads(lines[end + 1 : lines.find(b"\n", found)]))
            if _whole(row["step"]) == row["step"] and row.pop("phase"):
                yield {name: math.nan if v is None else float(v) for name, v in row.items()}
