"""From a sweep file to the checked job of each of its trials."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grouphead.data.sources.opening import runs_user_code
from grouphead.errors import InputError
from grouphead.formats.job_files import load_changed_job
from grouphead.formats.pretrained import reading_models_once
from grouphead.spec.base import Origin
from grouphead.spec.documents import Document, from_python
from grouphead.spec.files import StrPath, expand_path, read_text
from grouphead.spec.job import JobSpec
from grouphead.spec.net import Phase
from grouphead.spec.overrides import Override
from grouphead.spec.solver import Goal, goal_by_name
from grouphead.spec.sweep import HALVING_ENDS, HalvingSpec, SweepSpec, expand, read_sweep
from grouphead.spec.yaml_text import parse_yaml
from grouphead.training.control.checks import check_watched, goal_of
from grouphead.training.preparation import net_roles, preflight, prepare

_NUMBERS = (
    *("base_lr", "min_lr", "momentum", "momentum2", "rms_decay", "delta", "weight_decay"),
    *("gamma", "power", "clip_gradients", "trust_coefficient"),
)
"""Solver keys that are checked as the job is read, and have no bearing on its net or data."""


@dataclass(frozen=True)
class TrialPlan:
    """Trials of one `family` differ only in the solver's numbers, and so need the same files."""

    job: JobSpec
    parameters: Mapping[str, Any]
    family: str


@dataclass(frozen=True)
class SweepPlan:
    name: str
    metric: str
    goal: Goal
    halving: HalvingSpec | None
    trials: Sequence[TrialPlan]


def plan_sweep(source: StrPath | Mapping[str, Any], overrides: Sequence[str] = ()) -> SweepPlan:
    """`source` is a sweep file, or what one would hold. `overrides` change every trial."""
    if isinstance(source, Mapping):
        document, folder = from_python(source, Origin()), Path()
    else:
        file = expand_path(source)
        document, folder = parse_yaml(read_text(file), str(file)), file.parent
    spec = read_sweep(document)
    changes, path = expand(spec, document.at("parameters")), expand_path(spec.job, folder)
    if not os.path.isfile(path):  # noqa: PTH113 (it never raises)
        raise document.error(f'there is no job file "{path}"; check the path', "job")
    common = list(map(Override.parse, [overrides] if isinstance(overrides, str) else overrides))
    for key, change in changes[0].items():
        if any(each.path[: len(change.path)] == change.path for each in common):
            raise change.value.error(f"{key} is swept, so a flag cannot set it too; remove one")
    planner = _Planner(spec, document, path, common)
    with reading_models_once():
        trials = [planner.trial(number, each) for number, each in enumerate(changes, 1)]
    if spec.halving and not any(_evaluates_in_time(trial.job) for trial in trials):
        raise document.error(
            "halving compares test results early on, but the job evaluates only near its end; "
            "lower solver.test_interval to a ninth of its steps",
            "halving",
        )
    name, width = spec.name or trials[0].job.name[:200], len(str(len(trials)))
    named = [
        replace(trial, job=trial.job.model_copy(update={"name": f"{name}-{number:0{width}}"}))
        for number, trial in enumerate(trials, 1)
    ]
    return SweepPlan(name, spec.metric, spec.goal or planner.goal, spec.halving, named)


class _Planner:
    """It opens the data and builds the net once for each family of trials."""

    def __init__(
        self, spec: SweepSpec, document: Document, path: Path, common: Sequence[Override]
    ) -> None:
        self._spec, self._document, self._path, self._common = spec, document, path, common
        self._checked: dict[str, JobSpec] = {}
        self.goal = goal_by_name(spec.metric)

    def trial(self, number: int, changes: Mapping[str, Override]) -> TrialPlan:
        parameters = {key: change.value.value for key, change in changes.items()}
        numbers = {key: c.path[1] for key, c in changes.items() if _is_a_number(c)}
        family = repr([value for key, value in parameters.items() if key not in numbers])
        try:
            job = load_changed_job(self._path, [*self._common, *changes.values()])
            if is_new := family not in self._checked:
                self._checked[family] = self._with_evaluations(preflight(job).with_shards_settled())
        except InputError as error:
            listed = ", ".join(f"{key}={json.dumps(value)}" for key, value in parameters.items())
            error.args = (f"{error}\nThat is trial {number}, with {listed[:1000]}.",)
            raise
        checked = self._checked[family]
        if is_new:
            self.goal = self._check_metric(checked)
        own = {name: getattr(job.solver, name) for name in numbers.values()}
        solver = checked.solver.model_copy(update=own)
        return TrialPlan(checked.model_copy(update={"solver": solver}), parameters, family)

    def _with_evaluations(self, job: JobSpec) -> JobSpec:
        """Halving needs early results. The tests that `patience` counts are left as they are."""
        solver, halving = job.solver, self._spec.halving
        if halving is None or solver.test_interval or solver.watching or not solver.max_iter:
            return job
        if (solver.epochs or 0) >= halving.factor:
            return job
        interval = math.ceil(solver.max_iter / halving.factor**halving.rounds)
        solver = solver.model_copy(update={"test_interval": interval})
        return job.model_copy(update={"solver": solver})

    def _check_metric(self, job: JobSpec) -> Goal:
        """Gives its goal. Behind a Python source, only the workers can know the outputs."""
        metric, solver, source = self._spec.metric, job.solver, job.data.test_source
        if source is None and not any(solver.test_iter):
            raise self._document.error(
                "metric is a test result, but the job has nothing to evaluate; add data.test to "
                'it, such as "test: {split: 0.1}"',
                "metric",
            )
        goal = solver.goal if solver.watched == metric else None
        if source is not None and runs_user_code(source):
            return goal or goal_by_name(metric)
        tests = [prepare(job, *role).graph for role in net_roles(job) if role[0] == Phase.TEST]
        solver = solver.model_copy(update={"keep_best": metric, "goal": goal})
        following = job.model_copy(update={"solver": solver})
        try:
            check_watched(following, tests, {})
        except InputError as error:
            cause = error.cause.removeprefix("keep_best: ")
            raise self._document.error(f"metric: {cause}", "metric") from None
        return goal_of(following, tests)


def _is_a_number(change: Override) -> bool:
    return len(change.path) == 2 and change.path[0] == "solver" and change.path[1] in _NUMBERS


def _evaluates_in_time(job: JobSpec) -> bool:
    solver = job.solver
    first = solver.test_interval or solver.steps_per_epoch
    if first and solver.is_length_known:
        return first < HALVING_ENDS * solver.max_iter
    return bool(first) or solver.epochs is None or solver.epochs * HALVING_ENDS > 1
