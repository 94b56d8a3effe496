"""Ranks trials, jobs and output folders together, with the settings in which they differ."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grouphead.errors import InputError, suggest
from grouphead.spec.solver import goal_by_name
from grouphead_service import comparison
from grouphead_service.cli import output, sweeps
from grouphead_service.client import Client
from grouphead_service.errors import DeniedError
from grouphead_service.status import JobStatus
from grouphead_service.sweep_status import Goal, SweepStatus, is_sweep_id, standing, value_of

_TEST_COLUMNS = 4
_SETTING_COLUMNS = 8


@dataclass(frozen=True)
class Row:
    """A trial's `settings` are its parameters, until it is compared with other jobs."""

    job: JobStatus
    test: Mapping[str, float]
    settings: Mapping[str, Any] | None = None
    sweep: SweepStatus | None = None
    is_local: bool = False

    def as_json(self) -> dict[str, object]:
        return {
            "id": self.job.id,
            "name": self.job.name,
            "state": self.job.state,
            "settings": self.settings or {},
            "test": {name: x if math.isfinite(x) else None for name, x in self.test.items()},
        }


@dataclass(frozen=True)
class Ranking:
    rows: Sequence[Row]
    metric: str
    explanation: str

    def table(self) -> str:
        usual = Counter(name for row in self.rows for name in row.test)
        tests = sorted(usual, key=lambda name: (name != self.metric, -usual[name]))[:_TEST_COLUMNS]
        keys = [*dict.fromkeys(key for row in self.rows for key in row.settings or ())]
        # A net of another shape differs in hundreds of keys, which would bury the solver's.
        keys.sort(key=lambda key: key.startswith("net.layers."))
        shown = [key for key in keys if not self._is_stray(key)][:_SETTING_COLUMNS]
        if more := len(keys) - len(shown):
            output.say(f"{more} more setting(s) differ; --json shows them.")
        keys = shown
        cells = (
            (
                *(row.job.id, row.job.name, row.job.outcome, sweeps.steps(row.job)),
                *(sweeps.number(row.test.get(name)) for name in tests),
                *(sweeps.cell((row.settings or {}).get(key)) for key in keys),
            )
            for row in self.rows
        )
        results = (f"test:{'_'.join(name.split())}" for name in tests)
        return output.table(["ID", "NAME", "STATE", "STEP", *results, *keys], cells)

    def _is_stray(self, key: str) -> bool:
        """A variable that only one of several runs sets would make a wide column of dashes."""
        count = sum((row.settings or {}).get(key) is not None for row in self.rows)
        is_variable = key.startswith("environment.variables.")
        return is_variable and count == 1 and len(self.rows) > 2 and not self.rows[0].sweep


def require_ids(words: Sequence[str]) -> None:
    for word in words:
        if not (is_sweep_id(word) or re.fullmatch("[0-9a-f]+", word.strip().lower())):
            raise InputError(f'"{word}" is not a folder, nor the id of a job or a sweep')


def compare(
    words: Sequence[str], client: Client | None, metric: str | None, goal: Goal | None
) -> Ranking:
    """A word that names a folder is one, though it may look like an id."""
    found: dict[str, Row] = {}
    for row in (row for word in words for row in _rows(word, client)):
        key = str(Path(row.job.id).resolve()) if row.is_local else row.job.id
        if key not in found or row.sweep:
            found[key] = row
    rows = _with_differences(list(found.values()), client)
    names = Counter(name for row in rows for name in row.test)
    if metric is not None and names and metric not in names:
        raise InputError(f'no test result is called "{metric}"; {suggest(metric, names)}')
    metric = metric or _usual_metric(rows, names)
    goals = (row.sweep.goal for row in rows if row.sweep and row.sweep.metric == metric)
    goal = goal or next(goals, None) or _own_goal(list(found.values()), metric, client)
    explanation = f"Best first, by the {'lowest' if goal == 'min' else 'highest'} test {metric}."
    if not names:
        goal, explanation = "min", "There are no test results, so the order is by training loss."

    def place(row: Row) -> tuple[float, ...]:
        value = row.test.get(metric) if names else row.job.progress.loss
        return standing(row.job.state, row.job.progress, value, goal)

    kept = Counter(best.output for row in rows if (best := row.job.progress.best))
    for name, count in kept.items():
        explanation += (
            f"\nFor the {count} run(s) with keep_best, {name} is that of best.safetensors, and "
            "not the latest."
        )
    return Ranking(sorted(rows, key=place), metric, explanation)


def _rows(word: str, client: Client | None) -> Iterator[Row]:
    if client is None or Path(word).is_dir():
        from grouphead_service.web.folders import FolderRuns  # Here, since it is slow to load.

        if not (runs := FolderRuns(Path(word)).everything()):
            raise InputError(f'"{word}" holds no run; give a folder that `--out` named')
        for path, job, settings in runs:
            job = replace(job, id=str(word / path), name=str(settings.get("name", job.name)))
            yield Row(job, _results(job), settings, is_local=True)
    elif is_sweep_id(word):
        sweep = client.sweeps.status(word)
        for trial in sweep.trials:
            value = {} if trial.value is None else {sweep.metric: trial.value}
            yield Row(trial.job, _results(trial.job) | value, trial.parameters, sweep)
    else:
        job = client.status(word)
        yield Row(job, _results(job))


def _results(job: JobStatus) -> dict[str, float]:
    best = job.progress.best
    names = [*job.progress.test, *([best.output] if best else ())]
    return {name: value for name in names if (value := value_of(job.progress, name)) is not None}


def _with_differences(rows: list[Row], client: Client | None) -> list[Row]:
    """One sweep's trials differ in its parameters, which a builder's layers would only obscure."""
    if len({row.sweep and row.sweep.id for row in rows}) == 1 and rows[0].sweep:
        own = [row.settings or {} for row in rows]
        keys = [key for key in own[0] if any(each.get(key) != own[0][key] for each in own)]
        wholes: list[Mapping[str, Any] | None] = [each or None for each in own]
        differing = iter([{key: each.get(key) for key in keys} for each in own if each])
    else:
        wholes = [_settings(row, client) for row in rows]
        known = [each for each in wholes if each is not None]
        differing = iter(comparison.differing_settings(known))
    if hidden := wholes.count(None):
        output.notice(f"{hidden} job(s) are another user's, whose settings you may not see")
    pairs = zip(rows, wholes, strict=True)
    return [replace(row, settings=None if each is None else next(differing)) for row, each in pairs]


def _settings(row: Row, client: Client | None) -> Mapping[str, Any] | None:
    try:
        return row.settings if row.is_local or client is None else client.settings(row.job.id)
    except DeniedError:
        return None


def _usual_metric(rows: Sequence[Row], names: Counter[str]) -> str:
    chosen = [row.sweep.metric for row in rows if row.sweep]
    chosen += [best.output for row in rows if (best := row.job.progress.best)]
    shared = [name for name, count in names.items() if count == max(names.values())]
    likely = [name for name in shared if name.endswith("mean_iou")]
    likely += [name for name in shared if name.endswith(("accuracy", "detection_eval"))]
    return next(iter([*chosen, *likely, *(x for x in shared if x == "loss"), *shared]), "loss")


def _own_goal(rows: Sequence[Row], metric: str, client: Client | None) -> Goal:
    """The way in which `keep_best` went for this output, or else what its name says."""
    kept = [
        (row, best) for row in rows if (best := row.job.progress.best) and best.output == metric
    ]
    for row, best in kept:
        if (
            math.isfinite(latest := row.job.progress.test.get(metric, math.nan))
            and latest != best.value
        ):
            return "min" if best.value < latest else "max"
    solver = (_settings(kept[0][0], client) or {}).get("solver") if kept else None
    if isinstance(solver, dict) and solver.get("goal") in ("min", "max"):
        return "min" if solver["goal"] == "min" else "max"
    return goal_by_name(metric)
