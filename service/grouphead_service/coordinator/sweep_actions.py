"""What users do to sweeps. A trial passes the same checks and limits as any job."""

import asyncio
import hashlib
import json
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from grouphead.errors import InputError
from grouphead.spec.base import Origin
from grouphead.spec.solver import goal_by_name
from grouphead.spec.sweep import MAX_TRIALS, HalvingSpec
from grouphead.spec.validation import validate
from grouphead_api.v1 import jobs_pb2, sweeps_pb2
from grouphead_service import limits
from grouphead_service.auth.tokens import Caller
from grouphead_service.coordinator.actions import UserActions, brief
from grouphead_service.errors import StateError, TakenError
from grouphead_service.jobs import admission, halving, lifecycle
from grouphead_service.jobs.sweeps import outcome
from grouphead_service.status import State, outcome_of
from grouphead_service.store.records import Job, Submission, Sweep, Trial
from grouphead_service.sweep_status import GOALS, Halving, SweepStatus, TrialStatus, standing
from grouphead_service.tasks import give_way

_PAGE_SWEEPS = 20
_PARAMETER_CHARACTERS = 16_384
_SECONDS_PER_TRIAL = 0.002
"""A watcher of a large sweep is told less often, since each telling is of all its trials."""


class SweepActions(UserActions):
    def sweep(self, caller: Caller, sweep_id: str) -> SweepStatus:
        return self._sweep_status(caller, self._coordinator.sweeps.find(sweep_id))

    async def sweep_page(
        self, caller: Caller, owner: str, token: str, size: int = _PAGE_SWEEPS
    ) -> tuple[list[SweepStatus], str]:
        """Newest first and each with only its best trial, with the token of the next page."""
        if token and not (token.isascii() and token.isdecimal() and len(token) < 19):
            raise InputError("the page's token is not one of ours")
        found = self._store.sweeps(owner, int(token or 2**62), size + 1)
        statuses = []
        for _, sweep in found[:size]:
            statuses.append(self._sweep_status(caller, sweep, most=1))
            await give_way()
        return statuses, str(found[size - 1][0]) if len(found) > size else ""

    async def follow_sweep(
        self, caller: Caller, sweep_id: str
    ) -> AsyncGenerator[SweepStatus, None]:
        sweep_id = self._coordinator.sweeps.find(sweep_id).id
        async with aclosing(self._coordinator.sweeps.changes.follow(sweep_id)) as changes:
            async for _ in changes:
                yield (status := self.sweep(caller, sweep_id))
                if status.state.has_ended:
                    return
                await asyncio.sleep(_SECONDS_PER_TRIAL * len(status.trials))

    async def submit_sweep(
        self, caller: Caller, request: sweeps_pb2.SubmitSweepRequest
    ) -> SweepStatus:
        self._files()
        sweep = await asyncio.to_thread(_admit, request, caller.name)
        trials, size = list[tuple[Job, Submission]](), 0
        for number, each in enumerate(request.trials, 1):
            job, submission, its_size = await self._admit_trial(caller, sweep, number, each)
            _check_bytes(size := size + its_size)
            trials.append((job, submission))
        inputs = list({file: None for _, submission in trials for file in submission.inputs})
        await self._require_inputs(caller, inputs)
        used = await self._disk_used(caller.name, inputs)
        if earlier := self._store.sweep_with_key(caller.name, request.key):
            if earlier.fingerprint != sweep.fingerprint:
                raise TakenError(f"that key is sweep {earlier.id}'s, which differs; use another")
            sweep = earlier
        else:
            self._require_room_in_queue(len(trials))
            self._require_disk(caller.name, used)
            allowed = self._coordinator.limits_of(caller.name)
            trials = [(admission.within_limits(job, allowed), rest) for job, rest in trials]
            self._jobs.add_sweep(replace(sweep, submit_time=time.time()), trials)
        await self._store.sync()
        return self.sweep(caller, sweep.id)

    async def cancel_sweep(self, caller: Caller, sweep_id: str, force: bool) -> SweepStatus:
        """Nothing yields until all are cancelled, so no trial starts on what another frees."""
        sweep = self._owned_sweep(caller, sweep_id, "cancel")
        jobs = self._coordinator.sweeps.trials(sweep)
        if not outcome(sweep, jobs)[0].has_ended:
            self._store.save_sweep(replace(sweep, is_cancelled=True))
            for job in sorted(jobs, key=lambda job: job.state is State.RUNNING):
                self._jobs.change(lifecycle.cancelled(job, force, caller.name))
            self._coordinator.sweeps.changes.announce(sweep.id)
        await self._store.sync()
        return self.sweep(caller, sweep.id)

    async def delete_sweep(self, caller: Caller, sweep_id: str) -> str:
        """The sweep goes last, so that a deletion which was cut short can be made again."""
        sweep = self._owned_sweep(caller, sweep_id, "delete")
        jobs = self._coordinator.sweeps.trials(sweep)
        if not (state := outcome(sweep, jobs)[0]).has_ended:
            raise StateError(f"sweep {sweep.id} is {state}; first cancel it")
        while left := self._store.trials(sweep):
            await self.delete(caller, left[-1])
        self._store.delete_sweep(sweep)
        await self._store.sync()
        return sweep.id

    def _owned_sweep(self, caller: Caller, sweep_id: str, verb: str) -> Sweep:
        caller.require_ownership(sweep := self._coordinator.sweeps.find(sweep_id), verb)
        return sweep

    def _sweep_status(self, caller: Caller, sweep: Sweep, most: int | None = None) -> SweepStatus:
        jobs = self._coordinator.sweeps.trials(sweep)
        state, error = outcome(sweep, jobs)
        values = {job.id: halving.score(sweep, job) for job in jobs}
        jobs.sort(key=lambda job: standing(job.state, job.progress, values[job.id], sweep.goal))
        trials = (
            TrialStatus(
                brief(self._coordinator.status(job)),
                json.loads(halving.trial_of(job).parameters) if caller.owns(sweep) else {},
                values[job.id],
            )
            for job in jobs[:most]
        )
        return SweepStatus(
            sweep.id,
            sweep.name,
            sweep.owner,
            state,
            sweep.metric,
            sweep.goal,
            sweep.halving,
            sweep.submit_time,
            Counter(outcome_of(job.state, job.is_halved, job.has_timed_out) for job in jobs),
            tuple(trials),
            error,
        )

    async def _admit_trial(
        self, caller: Caller, sweep: Sweep, number: int, trial: sweeps_pb2.TrialRequest
    ) -> tuple[Job, Submission, int]:
        """With its bytes when spelt out, which for a copy are far more than were sent."""
        request: jobs_pb2.SubmitJobRequest = trial.job
        try:
            if request.key or request.HasField("local_folder"):
                raise InputError("a trial has no key and no local folder of its own")
            parameters = _checked_parameters(trial.parameters or "{}")
            if request.yaml or request.copy_of or not request.spec:
                request = await self._spelt_out(caller, request)
            restarts = self._coordinator.settings.restarts
            job, rest = await asyncio.to_thread(
                admission.admit, request, caller.name, restarts, is_trial=True
            )
        except InputError as error:
            raise InputError(f"trial {number}: {error}") from None
        return replace(job, trial=Trial(sweep.id, parameters)), rest, request.ByteSize()


def _check_bytes(size: int) -> None:
    limits.require_at_most(size, limits.SWEEP_BYTES, "the trials' bytes", "split the sweep")


def _admit(request: sweeps_pb2.SubmitSweepRequest, owner: str) -> Sweep:
    limits.require_at_most(len(request.trials), MAX_TRIALS, "trials", "split the sweep")
    data = request.SerializeToString(deterministic=True)
    _check_bytes(len(data))
    for what in ("name", "metric", "key"):
        length = len(getattr(request, what))
        limits.require_at_most(length, limits.NAME_CHARACTERS, f"the {what}'s length", "cut it")
    if not (request.trials and request.metric):
        raise InputError("a sweep needs a metric, and at least one trial")
    rule = None
    if request.HasField("halving"):
        given = {field.name: value for field, value in request.halving.ListFields()}
        rule = Halving(**validate(HalvingSpec, given, Origin()).model_dump())
    goals = (goal for goal, number in GOALS.items() if number == request.goal)
    return Sweep(
        f"s{secrets.token_hex(6)}",
        request.name or "sweep",
        owner,
        request.metric,
        next(goals, goal_by_name(request.metric)),
        rule,
        request.key or None,
        hashlib.sha256(data).hexdigest(),
    )


def _checked_parameters(text: str) -> str:
    limits.require_at_most(len(text), _PARAMETER_CHARACTERS, "its parameters' length", "cut them")
    try:
        if isinstance(parameters := json.loads(text), dict) and _depth(parameters) <= 32:
            return json.dumps(parameters, allow_nan=False)
    except (ValueError, RecursionError):
        pass
    raise InputError("its parameters are not a JSON object")


def _depth(value: object) -> int:
    items: Sequence[object] = value if isinstance(value, list) else ()
    if isinstance(value, dict):
        items = list(value.values())
    return 1 + max(map(_depth, items), default=0)
