"""A job's life, as pure functions from the job and an event to the job that follows.

Agents and workers repeat themselves after a break, so an event may come more than once.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from grouphead.spec.units import format_duration
from grouphead_service.status import Event, Failure, FailureKind, Progress, State
from grouphead_service.store.records import (
    Attempt,
    AttemptPhase,
    CheckpointRecord,
    Demand,
    DeviceSlot,
    Intent,
    Job,
    WorkerRecord,
    WorkerStage,
)

# What a record tells its readers is bounded.
_EVENTS = 200
_EVENT_CHARACTERS = 500
_NOTICES = 100
_NOTICE_CHARACTERS = 200_000


def placed(job: Job, slots: Sequence[DeviceSlot], is_backfill: bool = False) -> Job:
    """Later attempts keep to this kind of device, on which alone they would give the same bits."""
    workers = tuple(WorkerRecord(rank, slot) for rank, slot in enumerate(slots))
    attempt = Attempt(
        job.attempt.number + 1, AttemptPhase.STARTING, workers, is_backfill=is_backfill
    )
    demand = Demand((slots[0].kind,), job.demand.counts)
    hosts = ", ".join(dict.fromkeys(slot.host for slot in slots))
    return told(
        replace(job, state=State.RUNNING, attempt=attempt, demand=demand, turn_time=None),
        f"attempt {attempt.number} began at step {job.progress.step}, "
        f"with {len(slots)} {slots[0].kind} worker(s) on {hosts}",
    )


def installing(job: Job, host: str, is_installing: bool) -> Job:
    hosts = job.attempt.hosts_installing
    if is_installing == (host in hosts):
        return job
    if not is_installing:
        return _with_attempt(job, hosts_installing=tuple(each for each in hosts if each != host))
    job = _with_attempt(job, hosts_installing=(*hosts, host))
    return told(job, f"preparing its packages on {host}")


def started(job: Job, rank: int, pid: int) -> Job:
    return _with_worker(job, rank, pid=pid)


def built(job: Job, rank: int, parameter_hash: str, nccl_id: str = "") -> Job:
    """Nobody joins until all agree: collectives on buffers of unequal size hang or corrupt.

    A slash and the worker's protocol may follow its hash.
    """
    if job.phase is not AttemptPhase.STARTING:
        return job
    job = _with_worker(job, rank, stage=WorkerStage.BUILT, parameter_hash=parameter_hash)
    if rank == 0:
        job = _with_attempt(job, nccl_id=nccl_id)
    if any(worker.stage is WorkerStage.STARTING for worker in job.workers):
        return job
    protocols = [str(worker.parameter_hash).partition("/")[2] for worker in job.workers]
    for worker, protocol in zip(job.workers, protocols, strict=True):
        if protocol != protocols[0]:
            hosts = f'"{worker.slot.host}" and "{job.workers[0].slot.host}"'
            message = f"{hosts} have different versions of Grouphead; upgrade the older, and resume"
            return failed(job, worker.rank, Failure(FailureKind.ERROR, message))
        if worker.parameter_hash != job.workers[0].parameter_hash:
            message = (
                "its parameters differ from rank 0's in name or shape; "
                "a Python layer's setup must add the same blobs in every process"
            )
            return failed(job, worker.rank, Failure(FailureKind.ERROR, message))
    return _with_attempt(job, phase=AttemptPhase.JOINING)


def reached_barrier(job: Job, rank: int, number: int, keys: Mapping[str, str]) -> Job:
    job = _with_attempt(job, keys={**job.attempt.keys, **keys})
    return _with_worker(job, rank, rounds=max(number + 1, job.workers[rank].rounds))


def reported(job: Job, rank: int, progress: Progress | None, notices: Iterable[str]) -> Job:
    """A worker's first `progress` shows that it has joined. Rank 0's stands for the job."""
    job = noticed(job, notices)
    if progress is None or job.workers[rank].stage not in (WorkerStage.BUILT, WorkerStage.TRAINING):
        return job
    job = _with_worker(job, rank, stage=WorkerStage.TRAINING, step=progress.step)
    if rank == 0:
        # An attempt has no test results of its own until it has evaluated.
        progress = progress if progress.test else replace(progress, test=job.progress.test)
        if progress.loss is None and progress.step == job.progress.step:
            progress = replace(progress, loss=job.progress.loss)
        job = replace(job, progress=progress, max_iter=progress.max_iter or job.max_iter)
    if job.phase is AttemptPhase.JOINING and all(
        each.stage is not WorkerStage.BUILT for each in job.workers
    ):
        return _with_attempt(job, phase=AttemptPhase.TRAINING)
    return job


def checkpointed(job: Job, checkpoint: CheckpointRecord, kept: int) -> Job:
    """One that an earlier attempt left at a later step was passed over, and so is damaged."""
    others = [
        each
        for each in job.checkpoints
        if each.step < checkpoint.step
        or (each.step > checkpoint.step and each.attempt == checkpoint.attempt)
    ]
    newest_first = sorted([checkpoint, *others], key=lambda each: -each.step)
    return replace(job, checkpoints=tuple(newest_first[:kept]))


def finished(job: Job, rank: int, completed: bool) -> Job:
    if _is_settled(job):
        return job
    job = _with_worker(job, rank, stage=WorkerStage.COMPLETED if completed else WorkerStage.STOPPED)
    if all(worker.stage.is_final for worker in job.workers):
        return _with_attempt(job, phase=AttemptPhase.LEAVING)
    return job


def failed(job: Job, rank: int, failure: Failure) -> Job:
    """The first failure ends the group. Those after it are its effects, and are dropped."""
    if _is_settled(job) or job.workers[rank].stage.is_final:
        return job
    return _with_failure(job, rank, failure)


def killed(job: Job) -> Job:
    return job if _is_settled(job) else _with_attempt(job, phase=AttemptPhase.KILLING)


def exited(job: Job, rank: int, failure: Failure) -> Job:
    """`failure` is what the exit amounts to if nothing else was expected of the worker."""
    job = _with_worker(failed(job, rank, failure), rank, exited=True)
    if all(worker.exited for worker in job.workers):
        return _with_attempt(job, phase=AttemptPhase.COLLECTING)
    return job


def released(job: Job, host: str) -> Job:
    """The host has nothing more to do for the attempt, which ends when no host has."""
    for worker in job.workers_on(host):
        job = exited(job, worker.rank, Failure(FailureKind.LOST, "the worker was not started"))
        job = _with_worker(job, worker.rank, released=True)
    return _ended(job) if all(worker.released for worker in job.workers) else job


def host_lost(
    job: Job, host: str, with_coordinator: bool = False, was_leaving: bool = False
) -> Job:
    """The job is excused if the host went with the coordinator, on request, or before it began.

    Nobody knows when the first kind went, so the attempt is charged only for the work it saved.
    """
    if not (workers := job.workers_on(host)):
        return job
    if with_coordinator:
        job = _with_attempt(job, end_time=job.attempt.saved_time or job.attempt.start_time)
    is_blameless = was_leaving or all(each.pid is None for each in workers)
    if with_coordinator or (job.failure is None and is_blameless):
        job = _with_attempt(job, is_excused=True)
    failure = Failure(FailureKind.LOST, f'the worker was lost with the agent on "{host}"')
    for worker in workers:
        job = failed(job, worker.rank, failure)
    return released(_without_results(job, workers, failure), host)


def abandoned(job: Job, failure: Failure) -> Job:
    """Ends the attempt without waiting for its hosts. `failure` says why results are missing."""
    left = [worker for worker in job.workers if not worker.released]
    return _ended(_without_results(job, left, failure))


def cancelled(job: Job, force: bool, by: str) -> Job:
    if job.state is State.QUEUED:
        return told(replace(job, state=State.CANCELLED), f"cancelled by {by}")
    if job.state.has_ended:
        return job
    if job.attempt.intent is not Intent.CANCEL:
        job = told(_with_attempt(job, intent=Intent.CANCEL), f"{by} asked it to stop")
    if force and job.phase is AttemptPhase.COLLECTING and job.local_folder is None:
        return abandoned(job, Failure(FailureKind.LOST, "its files were given up"))
    return killed(job) if force else _asked_to_stop(job)


def displaced(job: Job, reason: str) -> Job:
    """The job is to checkpoint and go back to the queue, at no cost to its restarts."""
    if is_ending(job):
        return job
    job = _with_attempt(job, intent=Intent.REQUEUE, is_excused=True)
    return told(_asked_to_stop(job), f"asked to checkpoint and stop, {reason}")


def is_overdue(job: Job, now: float) -> bool:
    """Whether a running job has reached its time limit, and has yet to be told to end."""
    left = seconds_left(job, now)
    if left is None or job.attempt.intent in (Intent.CANCEL, Intent.TIME_LIMIT):
        return False
    has_finished = all(worker.stage is WorkerStage.COMPLETED for worker in job.workers)
    return not has_finished and left <= 0


def seconds_left(job: Job, now: float) -> float | None:
    """Until a running job's time limit, if it has one."""
    if (limit := job.terms.time_limit) is None:
        return None
    return limit - (job.run_seconds + (job.attempt.end_time or now) - job.attempt.start_time)


def timed_out(job: Job) -> Job:
    job = _asked_to_stop(_with_attempt(job, intent=Intent.TIME_LIMIT))
    return told(job, f"reached its time limit of {format_duration(job.terms.time_limit or 0)}")


def given_turn(job: Job, now: float) -> Job:
    return job if job.turn_time is not None else replace(job, turn_time=now)


def reprioritized(job: Job, priority: int, by: str) -> Job:
    if priority == job.terms.priority:
        return job
    changed = replace(job, terms=replace(job.terms, priority=priority), turn_time=None)
    return told(changed, f"{by} changed its priority from {job.terms.priority} to {priority}")


def resumed(job: Job, by: str) -> Job:
    progress = Progress(job.progress.step)
    afresh = replace(job, restarts_used=0, run_seconds=0.0, turn_time=None, progress=progress)
    return told(_requeued(afresh), f"resumed by {by}")


def is_ending(job: Job) -> bool:
    """Whether a running job will free its devices without being asked."""
    return job.phase not in (AttemptPhase.STARTING, AttemptPhase.JOINING, AttemptPhase.TRAINING)


def told(job: Job, text: str) -> Job:
    """The job with one more event, which has no time until it is `stamped`."""
    offset = job.events[-1].offset + 1 if job.events else 0
    event = Event(offset, 0.0, " ".join(text[:_EVENT_CHARACTERS].split()))
    return replace(job, events=(*job.events, event)[-_EVENTS:])


def noticed(job: Job, notices: Iterable[str]) -> Job:
    kept = job.notices
    for notice in notices:
        fits = sum(map(len, kept)) + len(notice) <= _NOTICE_CHARACTERS
        if fits and len(kept) < _NOTICES and notice not in kept:
            kept += (notice,)
    return job if kept is job.notices else replace(job, notices=kept)


def stamped(before: Job | None, job: Job, now: float) -> Job:
    """Dates all that has happened since `before`, so that the life cycle needs no clock."""
    if job.events and not job.events[-1].time:
        events = (event if event.time else replace(event, time=now) for event in job.events)
        job = replace(job, events=tuple(events))
    if before is None:
        return replace(job, submit_time=now, entry_time=now, queue_time=now)
    if job.checkpoints != before.checkpoints:
        job = _with_attempt(job, saved_time=now)
    if job.state is before.state:
        # What began before a job's priority was raised has not overtaken it.
        return replace(job, queue_time=now) if job.terms.priority > before.terms.priority else job
    if before.state is State.RUNNING:
        ended = now if job.attempt.end_time is None else job.attempt.end_time
        seconds = job.run_seconds + max(ended - before.attempt.start_time, 0.0)
        job = replace(_with_attempt(job, end_time=ended), run_seconds=seconds)
    if job.state is State.RUNNING:
        return replace(job, attempt=replace(job.attempt, start_time=now))
    if job.state is State.QUEUED:
        entry_time = now if before.state.has_ended else job.entry_time
        return replace(job, entry_time=entry_time, queue_time=now, end_time=None)
    return replace(job, end_time=now)


def _asked_to_stop(job: Job) -> Job:
    # Until the nets agree no step can have been taken, so there is nothing to save.
    if job.phase is AttemptPhase.STARTING:
        return killed(job)
    return job if is_ending(job) else _with_attempt(job, phase=AttemptPhase.STOPPING)


def _without_results(job: Job, unreleased: Sequence[WorkerRecord], failure: Failure) -> Job:
    """Rank 0's work counts only once the coordinator has its files."""
    first = job.workers[0]
    if first in unreleased and first.stage.is_final and not (job.local_folder or job.failure):
        return _with_failure(job, 0, failure)
    return job


def _ended(job: Job) -> Job:
    job = _with_attempt(job, phase=None, nccl_id="", keys={})
    intent, failure, is_local = job.attempt.intent, job.failure, job.local_folder is not None
    if failure is None and all(worker.stage is WorkerStage.COMPLETED for worker in job.workers):
        return told(replace(job, state=State.SUCCEEDED), "succeeded")
    if failure is not None:
        job = told(job, f"attempt {job.attempt.number}: {failure.headline}")
        if is_local or not failure.kind.may_pass:
            return told(replace(job, state=State.FAILED), "failed")
    # Workers stop unasked at a SIGTERM. In a cluster, that comes from a host that is shutting down.
    if intent in (Intent.CANCEL, Intent.TIME_LIMIT) or (intent is None and is_local):
        return told(replace(job, state=State.CANCELLED, failure=None), "cancelled")
    if failure is None or job.attempt.is_excused:
        return told(_requeued(job), "queued again")
    used, allowed = job.restarts_used, job.terms.restarts
    if used >= allowed:
        return told(replace(job, state=State.FAILED), f"failed, after {used} restart(s)")
    job = replace(job, restarts_used=used + 1)
    return told(_requeued(job), f"queued again, for restart {used + 1} of {allowed}")


def _requeued(job: Job) -> Job:
    """If it lost no step, its results stand, for it may be halved or cancelled as it waits."""
    step = job.progress.step if job.local_folder else job.checkpoint_step or 0
    attempt = Attempt(job.attempt.number, end_time=job.attempt.end_time)
    kept = job.progress if step == job.progress.step else Progress(step)
    progress = Progress(step, kept.loss, test=kept.test, best=kept.best)
    return replace(job, state=State.QUEUED, attempt=attempt, progress=progress, failure=None)


def _is_settled(job: Job) -> bool:
    return job.phase is None or job.phase.is_settled


def _with_failure(job: Job, rank: int, failure: Failure) -> Job:
    worker = job.workers[rank]
    step = worker.step if failure.step is None else failure.step
    failure = replace(failure, rank=rank, device=worker.slot.device, step=step)
    return killed(replace(job, failure=failure))


def _with_attempt(job: Job, **changes: Any) -> Job:
    return replace(job, attempt=replace(job.attempt, **changes))


def _with_worker(job: Job, rank: int, **changes: Any) -> Job:
    workers = list(job.workers)
    workers[rank] = replace(workers[rank], **changes)
    return _with_attempt(job, workers=tuple(workers))
