"""How long a running job may stay as it is, and what follows when that time is up."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from grouphead_service.jobs import lifecycle
from grouphead_service.settings import Deadlines
from grouphead_service.status import Failure, FailureKind
from grouphead_service.store.records import AttemptPhase, Job, WorkerRecord, WorkerStage

_LONGEST_TICK_SECONDS = 1.0

_STALL_NOTICE_SECONDS = 30.0
_STALL_NOTICES = 10
"""For each attempt, so that they leave room for other notices."""

_WAITS_ON = "The job keeps waiting, for as long as"

_TIMEOUT_FLAGS = {
    AttemptPhase.STARTING: "--start-timeout",
    AttemptPhase.JOINING: "--join-timeout",
    AttemptPhase.TRAINING: "--stall-timeout",
    AttemptPhase.STOPPING: "--stop-timeout",
}


class Clock:
    """Seconds for which the coordinator has been listening.

    It stands still while the process is suspended or starved, when nobody could have been heard.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._ticked = time.monotonic()

    def now(self) -> float:
        return self._seconds + min(time.monotonic() - self._ticked, _LONGEST_TICK_SECONDS)

    def tick(self) -> None:
        self._seconds, self._ticked = self.now(), time.monotonic()


@dataclass(frozen=True)
class LastReport:
    """A worker's last report: when it came, and where the worker had been since it last `moved`."""

    time: float
    stack: str = ""
    is_waiting: bool = False
    moved: float = 0.0


@dataclass
class _Timer:
    """`named` and `longest_standstill` are of the present step or phase."""

    since: float
    reports: dict[int, LastReport] = field(default_factory=dict)
    named: set[int] = field(default_factory=set)
    longest_standstill: float = 0.0
    usual_standstill: float = 0.0
    notices: int = 0

    def restart(self, now: float, after_a_step: bool) -> None:
        self.usual_standstill = self.longest_standstill if after_a_step else 0.0
        self.since, self.longest_standstill = now, 0.0
        self.named.clear()


class JobWatchdog:
    def __init__(self, clock: Clock, deadlines: Deadlines, running: Iterable[Job]) -> None:
        self._clock = clock
        self._deadlines = deadlines
        self._timers = {job.id: _Timer(clock.now()) for job in running}

    def notice_change(self, before: Job | None, job: Job) -> None:
        if before is None or job.phase is None:
            self._timers.pop(job.id, None)
        elif before.phase is None:
            self._timers[job.id] = _Timer(self._clock.now())
        elif job.phase is not before.phase or (
            job.phase is AttemptPhase.TRAINING and job.progress.step != before.progress.step
        ):
            self._timers[job.id].restart(self._clock.now(), job.phase is before.phase)
        elif job.phase is AttemptPhase.STARTING:
            if before.attempt.hosts_installing and not job.attempt.hosts_installing:
                self._timers[job.id].restart(self._clock.now(), after_a_step=False)
            # A worker's silence counts from its start, which may follow a long download.
            for worker in job.workers:
                if worker.pid is not None and worker.rank not in self._timers[job.id].reports:
                    self.notice_report(job, worker.rank, "", False)

    def notice_report(self, job: Job, rank: int, stack: str, is_waiting: bool) -> None:
        """A worker gives a `stack` only if it has got no further since its last report."""
        timer, now = self._timers[job.id], self._clock.now()
        moved = timer.reports[rank].moved if stack and rank in timer.reports else now
        timer.reports[rank] = LastReport(now, stack, is_waiting, moved)
        timer.longest_standstill = max(timer.longest_standstill, now - max(moved, timer.since))

    def expired(self, running: Iterable[Job]) -> Iterator[Job]:
        """What follows for each job whose deadline has passed, or that has newly stalled."""
        now = self._clock.now()
        for job in running:
            # The agent has a deadline of its own for that.
            if job.phase is AttemptPhase.STARTING and job.attempt.hosts_installing:
                continue
            timer, seconds = self._timers[job.id], time_allowed(job, self._deadlines)
            if now - timer.since >= seconds:
                yield expired(job, seconds, timer.reports)
            elif now - timer.since >= _STALL_NOTICE_SECONDS and job.phase in _TIMEOUT_FLAGS:
                stalls = _stalls(job, timer, now)
                if stalls and timer.notices < _STALL_NOTICES:
                    timer.named.update(stalls)
                    timer.notices += 1
                    yield lifecycle.noticed(job, [_stall_notice(job, stalls)])


def is_stall_notice(notice: str) -> bool:
    return _WAITS_ON in notice


def _stalls(job: Job, timer: _Timer, now: float) -> dict[int, str]:
    """What is wrong with each rank that holds the job up, and has not been named for it yet."""
    # Where every step is slow, only the first is worth a notice.
    patience = max(_STALL_NOTICE_SECONDS, 2 * timer.usual_standstill)
    active = [each for each in job.workers if each.pid is not None and not each.stage.is_final]
    culprits, waiting = {}, {}
    for worker in active:
        seen = timer.reports.get(worker.rank, LastReport(timer.since))
        if now - seen.time >= _STALL_NOTICE_SECONDS:
            culprits[worker.rank] = (
                f"has not answered for {now - seen.time:.0f} s. It is suspended, or is in a call "
                "that holds Python's GIL."
            )
        elif seen.stack and (still := seen.time - seen.moved) >= patience:
            if seen.is_waiting:
                waiting[worker.rank] = (
                    f"has waited {still:.0f} s for its device or its peers, at:\n{seen.stack}"
                )
            else:
                culprits[worker.rank] = f"has spent {still:.0f} s in one call, at:\n{seen.stack}"
    if len(waiting) == len(job.workers) and not timer.named:
        return waiting
    return {rank: text for rank, text in culprits.items() if rank not in timer.named}


def _stall_notice(job: Job, stalls: Mapping[int, str]) -> str:
    assert job.phase is not None
    first, *others = stalls
    worker = job.workers[first]
    when = "while starting" if worker.step is None else f"after step {worker.step}"
    lines = [
        f"{when}, rank {first} (process {worker.pid}, on {worker.slot.device} of "
        f"{worker.slot.host}) {stalls[first]}"
    ]
    if others:
        lines.append(f"Also stuck: {', '.join(f'rank {rank}' for rank in others)}.")
    return "\n".join([*lines, f"{_WAITS_ON} {_TIMEOUT_FLAGS[job.phase]} allows."])


def time_allowed(job: Job, deadlines: Deadlines) -> float:
    """While a job trains, it is the time from one step to the next."""
    match job.phase:
        case AttemptPhase.TRAINING:
            return job.terms.stall_seconds or deadlines.stall
        case AttemptPhase.STARTING:
            return job.terms.start_seconds or deadlines.start
        case AttemptPhase.JOINING:
            return deadlines.join
        case AttemptPhase.STOPPING:
            return deadlines.stop
        case AttemptPhase.LEAVING:
            return deadlines.leave
        case AttemptPhase.KILLING:
            return deadlines.kill
        case _:
            return deadlines.collect


def expired(job: Job, seconds: float, reports: Mapping[int, LastReport]) -> Job:
    def timed_out(stages: Sequence[WorkerStage], problem: str, fix: str) -> Job:
        late = [worker for worker in job.workers if worker.stage in stages]
        rank = _likeliest(late, reports, seconds).rank
        stack = reports[rank].stack if rank in reports else ""
        detail = f"It was last seen at:\n{stack}" if stack else ""
        failure = Failure(FailureKind.TIMEOUT, f"{problem} within {seconds:g} s; {fix}", detail)
        return lifecycle.failed(job, rank, failure)

    match job.phase:
        case AttemptPhase.STARTING:
            fix = "if it is just slow, raise --start-timeout"
            return timed_out([WorkerStage.STARTING], "it did not build its net", fix)
        case AttemptPhase.JOINING:
            problem = "it could not exchange a value with its peers"
            return timed_out([WorkerStage.BUILT], problem, "see its log")
        case AttemptPhase.TRAINING:
            fix = "if a step or an evaluation is just slow, raise --stall-timeout"
            return timed_out([WorkerStage.TRAINING], "it did not finish a step", fix)
        case AttemptPhase.STOPPING:
            notice = f"the workers did not stop within {seconds:g} s, so they were killed"
            return lifecycle.killed(lifecycle.noticed(job, [notice]))
        case AttemptPhase.LEAVING:
            return lifecycle.killed(job)
        case AttemptPhase.KILLING:
            notice = f"a worker was still there {seconds:g} s after the order to kill it"
            return lifecycle.abandoned(
                lifecycle.noticed(job, [notice]), Failure(FailureKind.LOST, notice)
            )
        case _:
            notice = f"its files did not reach the coordinator within {seconds:g} s"
            return lifecycle.abandoned(
                lifecycle.noticed(job, [notice]), Failure(FailureKind.ERROR, notice)
            )


def _likeliest(
    late: Sequence[WorkerRecord], reports: Mapping[int, LastReport], seconds: float
) -> WorkerRecord:
    """The others wait for the culprit: it has fallen silent, or is the one that is not waiting."""
    latest = max((each.time for each in reports.values()), default=0.0)

    def innocence(worker: WorkerRecord) -> tuple[bool, bool]:
        seen = reports.get(worker.rank)
        if seen is None:
            return False, False
        return latest - seen.time < seconds / 2, seen.is_waiting

    return min(late, key=innocence)
