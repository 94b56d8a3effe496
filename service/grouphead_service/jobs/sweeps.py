"""All sweeps. A sweep's state follows from its trials, so the two can never disagree."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from grouphead.errors import InputError, suggest
from grouphead_service.errors import NotFoundError
from grouphead_service.jobs import halving
from grouphead_service.jobs.table import JobTable
from grouphead_service.status import State
from grouphead_service.store.database import Store
from grouphead_service.store.records import Job, Sweep
from grouphead_service.sweep_status import cost_of, is_sweep_id
from grouphead_service.tasks import Changes

_REMEMBERED = 20_000


class SweepTable:
    """`changes` announces a sweep whenever one of its trials changes its state."""

    def __init__(self, store: Store, jobs: JobTable) -> None:
        self._store, self._jobs = store, jobs
        self._ended: dict[str, Job] = {}
        self.changes = Changes()
        jobs.listeners.append(self._notice_change)

    def find(self, text: str) -> Sweep:
        """The sweep whose id begins so."""
        start = text.strip().lower()
        found = self._store.sweeps_beginning(start, 4) if is_sweep_id(start) else []
        if not found:
            raise NotFoundError(
                f'there is no sweep "{text[:64]}"; `grouphead list --sweeps` shows the ids'
            )
        if len(found) > 1:
            ids = ", ".join(each.id for each in found)
            raise InputError(f'"{start}" fits several sweeps, such as {ids}; give more')
        return found[0]

    def trials(self, sweep: Sweep) -> list[Job]:
        """In the order in which they were queued, less any that were deleted."""
        return [self._jobs.live(each) or self._recall(each) for each in self._store.trials(sweep)]

    def before_deleting(self, job: Job) -> None:
        """With the trials that succeeded gone, halving would take up a sweep that had ended."""
        if job.trial is None or (sweep := self.find(job.trial.sweep_id)).is_final:
            return
        if outcome(sweep, self.trials(sweep))[0].has_ended:
            self._store.save_sweep(replace(sweep, is_final=True))

    def _recall(self, job_id: str) -> Job:
        """Decoding a thousand records at each look would hold up all other calls."""
        if job_id not in self._ended:
            if len(self._ended) >= _REMEMBERED:
                del self._ended[next(iter(self._ended))]
            self._ended[job_id] = self._jobs.job(job_id)
        return self._ended[job_id]

    def _notice_change(self, before: Job | None, job: Job) -> None:
        if job.trial is not None:
            self._ended.pop(job.id, None)
            if before is None or before.state is not job.state:
                self.changes.announce(job.trial.sweep_id)


def outcome(sweep: Sweep, jobs: Sequence[Job]) -> tuple[State, str]:
    """The sweep's state, and why if it has failed."""
    states = Counter(job.state for job in jobs)
    if states[State.RUNNING] or states[State.QUEUED] or halving.successor(sweep, jobs):
        return State.RUNNING if any(job.attempt.number for job in jobs) else State.QUEUED, ""
    if sweep.is_cancelled and any(j.state is State.CANCELLED and not j.is_halved for j in jobs):
        return State.CANCELLED, ""
    timed_out = [job for job in jobs if job.has_timed_out and not job.is_halved]
    finished = [job for job in jobs if job.state is State.SUCCEEDED]
    finished += [job for job in timed_out if job.progress.test]
    values = [halving.score(sweep, job) for job in finished]
    if any(cost_of(value, sweep.goal) < math.inf for value in values):
        return State.SUCCEEDED, ""
    if any(value is not None for value in values):
        return State.FAILED, f"no trial ended with a finite {sweep.metric}"
    if finished:
        advice = suggest(sweep.metric, finished[0].progress.test)
        return State.FAILED, f'the trials\' test results have no "{sweep.metric}"; {advice}'
    if timed_out:
        return State.FAILED, (
            "no trial was evaluated within its time limit; raise that, or lower test_interval"
        )
    for job in jobs:
        if job.state is State.FAILED and job.failure:
            return State.FAILED, f"no trial succeeded; in job {job.id}, {job.failure.headline}"
    return State.CANCELLED, ""
