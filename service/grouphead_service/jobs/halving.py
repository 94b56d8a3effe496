"""Asynchronous successive halving, as pure functions of a sweep and its trials' records.

No trial waits for another. Each is compared with all that have come as far, whenever that was.
A round falls at a part of a trial's own steps, so trials of any length or batch size compare.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from grouphead.spec.sweep import HALVING_ENDS
from grouphead_service.jobs import lifecycle
from grouphead_service.status import State
from grouphead_service.store.records import AttemptPhase, Intent, Job, Sweep, Trial
from grouphead_service.sweep_status import Halving, cost_of, value_of


def trial_of(job: Job) -> Trial:
    assert job.trial is not None, "it is a sweep's job"
    return job.trial


def score(sweep: Sweep, job: Job) -> float | None:
    """A job that was restarted may have lost its progress, but not its results in the rounds."""
    value, results = value_of(job.progress, sweep.metric), trial_of(job).results
    return results[-1] if value is None and results else value


def evaluated(halving: Halving, job: Job, evaluations: Iterable[tuple[int, float]]) -> Job:
    """A round's result is the first evaluation at or after it. Each is a step and a value."""
    results = trial_of(job).results
    for step, value in evaluations:
        rounds = range(len(results), halving.rounds)
        reached = (step * halving.factor ** (halving.rounds - i) >= job.max_iter for i in rounds)
        results += (value,) * sum(reached)
    if len(results) == len(trial_of(job).results):
        return job
    return replace(job, trial=replace(trial_of(job), results=results))


def halve(sweep: Sweep, jobs: Sequence[Job]) -> list[Job]:
    """The trials that are to stop, as they then are.

    A trial goes on while it is among the best 1/`factor` of its latest round, ties included, or
    has the best value in the sweep. So one that came early may be stopped as others catch up.
    """
    if (halving := sweep.halving) is None:
        return []
    rivals = [job for job in jobs if not _has_dropped_out(job)]
    costs = {job.id: _costs(sweep, halving, job) for job in rivals}
    rounds = [
        sorted(each[index] for each in costs.values() if len(each) > index)
        for index in range(halving.rounds)
    ]
    lead = min((cost_of(score(sweep, job), sweep.goal) for job in rivals), default=math.inf)
    stopped = []
    for job in filter(_may_be_stopped, rivals):
        index, cost = len(costs[job.id]) - 1, costs[job.id][-1]
        field = rounds[index]
        kept = math.ceil(len(field) / halving.factor)
        is_behind = cost > field[kept - 1] or field[0] < cost == math.inf
        if is_behind and cost_of(score(sweep, job), sweep.goal) > lead:
            reason = (
                f"its {sweep.metric} of {trial_of(job).results[-1]:.4g} is not among the best "
                f"{kept} of {len(field)} in round {index + 1}"
            )
            marked = replace(job, trial=replace(trial_of(job), halved_in=index + 1))
            stopped.append(lifecycle.cancelled(lifecycle.told(marked, reason), False, "its sweep"))
    return stopped


def spared(job: Job) -> Job:
    """For a job that is resumed, which halving then leaves alone."""
    return replace(job, trial=job.trial and replace(job.trial, halved_in=None, is_spared=True))


def successor(sweep: Sweep, jobs: Sequence[Job]) -> Job | None:
    """The stopped trial that is to go on after all, since those that beat it have failed."""
    states = {job.state for job in jobs}
    if sweep.is_cancelled or sweep.is_final or states != {State.FAILED, State.CANCELLED}:
        return None
    # One that used up its time has finished. And whoever cancels the last one wants no other.
    rest = [job for job in jobs if not job.is_halved]
    last = max(rest, key=lambda job: job.end_time or 0)
    if last.state is not State.FAILED or not all(map(_has_dropped_out, rest)):
        return None
    costs = {
        job.id: (-(trial_of(job).halved_in or 0), cost)
        for job in jobs
        if job.is_halved and (cost := cost_of(score(sweep, job), sweep.goal)) < math.inf
    }
    return min((job for job in jobs if job.id in costs), key=lambda j: costs[j.id], default=None)


def _has_dropped_out(job: Job) -> bool:
    """Otherwise a rate that leads early and then diverges would stop all the sound ones."""
    was_cut_short = job.is_halved or job.attempt.intent is Intent.TIME_LIMIT
    return job.state is State.FAILED or (job.state is State.CANCELLED and not was_cut_short)


def _costs(sweep: Sweep, halving: Halving, job: Job) -> list[float]:
    """By round. A trial that ran out of patience stands in later rounds with what it achieved."""
    trial = trial_of(job)
    results: list[float | None] = [*trial.results]
    if job.state is State.SUCCEEDED and job.progress.step < job.max_iter:
        results += [score(sweep, job)] * (halving.rounds - len(results))
    elif job.state is not State.SUCCEEDED:
        # What it did while it was stopping must not push out the trial that beat it.
        results = results[: trial.halved_in]
    return [cost_of(each, sweep.goal) for each in results]


def _may_be_stopped(job: Job) -> bool:
    """Only where that leaves a checkpoint."""
    trial = trial_of(job)
    is_training = job.phase is AttemptPhase.TRAINING and job.attempt.intent is None
    is_saved = job.state is State.QUEUED and bool(job.checkpoints)
    is_early = job.progress.step < HALVING_ENDS * job.max_iter
    return bool(trial.results) and not trial.is_spared and is_early and (is_training or is_saved)
