"""How a job's progress and outcome are told, to people and to programs.

Progress goes to stderr: a bar on a terminal, and plain lines elsewhere.
"""

import functools
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from grouphead_api.v1 import jobs_pb2
from grouphead_service.cli import output
from grouphead_service.cli.exit_codes import ExitCode
from grouphead_service.status import Failure, FailureKind, JobStatus, Progress, State

if TYPE_CHECKING:
    from grouphead import front
    from grouphead.spec.job import JobSpec

ShowProgress = Callable[[Progress], None]

_LINE_SECONDS = 10.0


def exit_code(status: JobStatus) -> ExitCode:
    if status.failure is not None:
        return ExitCode.BAD_INPUT if status.failure.kind is FailureKind.INPUT else ExitCode.FAILED
    return ExitCode.CANCELLED if status.state is State.CANCELLED else ExitCode.SUCCESS


def exit_code_for_retries(status: JobStatus) -> ExitCode:
    """For a launcher that may repeat the command, and must know whether that can help."""
    if status.failure and status.failure.kind.may_pass:
        return ExitCode.UNREACHABLE
    is_at_limit = status.timed_out and status.state is State.CANCELLED
    return ExitCode.TIME_LIMIT if is_at_limit else exit_code(status)


def evaluation_lines(status: JobStatus) -> list[str]:
    """`name value`, with the loss first. A job with no test data gives its last training loss."""
    values = dict(status.progress.test)
    if not values and status.progress.loss is not None:
        values["loss"] = status.progress.loss
    names = sorted(values, key=lambda name: name != "loss")
    return [f"{' '.join(name.split())} {output.number(values[name])}" for name in names]


def best_lines(status: JobStatus) -> list[str]:
    best = status.progress.best
    return [f"{best.output} {output.number(best.value)} at step {best.step}"] if best else []


def as_json(status: JobStatus) -> dict[str, object]:
    progress, failure = status.progress, status.failure
    return {
        "id": status.id,
        "name": status.name,
        "state": status.state,
        "step": progress.step,
        "attempt": status.attempt,
        "loss": _finite(progress.loss),
        "test": {name: _finite(value) for name, value in progress.test.items()},
        "images_per_s": progress.images_per_second,
        "workers": [asdict(worker) for worker in status.workers],
        "error": str(failure) if failure else None,
        "failure": asdict(failure) if failure else None,
        "owner": status.owner,
        "priority": status.priority,
        "max_iter": progress.max_iter or status.max_iter,
        "epochs": progress.epochs,
        "best": asdict(progress.best) if progress.best else None,
        "checkpoint_step": status.checkpoint_step,
        "submit_time": status.submit_time,
        "end_time": status.end_time,
        "waiting": asdict(status.waiting) if status.waiting else None,
        "notices": list(status.notices),
        "events": [asdict(event) for event in status.events],
        "tags": list(status.tags),
        "time_limit": status.time_limit,
        "run_seconds": status.run_seconds,
        "start_time": status.start_time,
        "timed_out": status.timed_out,
        "sweep": status.sweep_id or None,
        "halved": status.halved,
    }


def print_outcome(status: JobStatus, wants_json: bool, **more: object) -> None:
    """The result of a job that has ended. `more` are further keys of the JSON."""
    if wants_json:
        output.print_json(as_json(status) | more)
    elif status.state is State.SUCCEEDED:
        for line in evaluation_lines(status):
            output.print_result(line)
        for line in best_lines(status):
            output.say(f"Best: {line}. Those weights are in best.safetensors.")


def tell_queued(status: JobStatus, wants_json: bool) -> None:
    """Only the id goes to stdout, so that a script can take it."""
    if status.waiting is not None:
        label = "warning" if status.waiting.is_too_large else "Queued"
        output.say(f"{label}: {status.waiting.reason}")
    if wants_json:
        output.print_json(as_json(status))
    else:
        output.print_result(status.id)


def how_stopped(status: JobStatus) -> str:
    return "Reached its time limit" if status.timed_out else "Stopped"


def tell_cancelled(status: JobStatus) -> None:
    step = status.checkpoint_step
    saved = "no checkpoint" if step is None else f"a checkpoint of step {step}"
    how = "reached its time limit" if status.timed_out else "was cancelled"
    how = "was stopped by its sweep" if status.halved else how
    output.say(f"Job {status.id} {how} at step {status.progress.step}, with {saved}.")
    output.say(f"To go on: grouphead resume {status.id}")


def _finite(value: float | None) -> float | None:
    """JSON has no NaN or infinity."""
    return value if value is not None and math.isfinite(value) else None


@contextmanager
def progress_display(last_step: int, batch_size: int) -> Iterator[ShowProgress]:
    """It begins with the summary of the data, which comes with the first report."""

    def text(progress: Progress) -> str:
        return describe_progress(progress, last_step, batch_size)

    is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    say_once = functools.cache(output.say)
    with _bar(text, last_step) if is_terminal else nullcontext(_Lines(text, last_step)) as draw:

        def show(progress: Progress) -> None:
            if progress.data_summary:
                say_once(progress.data_summary)
            draw(progress)

        yield show


def describe_progress(progress: Progress, last_step: int, batch_size: int) -> str:
    """A job whose workers must count its epochs has no `last_step` until they report."""
    last_step = progress.max_iter or last_step
    parts = [f"step {progress.step}/{last_step}"]
    if progress.epochs and last_step:
        # Rounded down, so that only the last step shows the whole number.
        tenths = math.floor(10 * progress.epochs * progress.step / last_step)
        done = progress.epochs if progress.step == last_step else tenths / 10
        parts.append(f"epoch {done:g}/{progress.epochs:g}")
    if progress.loss is not None:
        parts.append(f"loss {output.number(progress.loss)}")
    if speed := progress.images_per_second:
        parts.append(f"{speed:.{0 if speed >= 100 else 1}f} samples/s")
        seconds = (last_step - progress.step) * batch_size / speed
        if 0 < seconds < timedelta.max.total_seconds() / 2:
            parts.append(f"{timedelta(seconds=math.ceil(seconds))} left")
    return "  ".join(parts)


class _Lines:
    """One at the first report of a step, one every few seconds, and one at the last step."""

    def __init__(self, text: Callable[[Progress], str], last_step: int) -> None:
        self._text = text
        self._last_step = last_step
        self._shown_step: int | None = None
        self._due = 0.0

    def __call__(self, progress: Progress) -> None:
        if progress.images_per_second is None or progress.step == self._shown_step:
            return
        if time.monotonic() >= self._due or progress.step == (progress.max_iter or self._last_step):
            output.say(self._text(progress))
            self._shown_step, self._due = progress.step, time.monotonic() + _LINE_SECONDS


@contextmanager
def _bar(text: Callable[[Progress], str], last_step: int) -> Iterator[ShowProgress]:
    from rich import console, progress

    columns = progress.BarColumn(24), progress.TextColumn("{task.description}", markup=False)
    # While the bar is live, rich takes what is written to stderr and prints it above the bar.
    terminal = console.Console(stderr=True, markup=False, emoji=False, soft_wrap=True)
    with progress.Progress(
        *columns, console=terminal, refresh_per_second=5, redirect_stdout=False
    ) as bar:
        task = bar.add_task("starting", total=last_step)
        yield lambda now: bar.update(
            task, total=now.max_iter or last_step, completed=now.step, description=text(now)
        )


def announce(plan: "front.RunPlan", workers: str) -> None:
    job = plan.job
    start = f"Resuming {job.name} from step {plan.step}" if plan.step else f"Training {job.name}"
    output.say(f"{start}: {workers}")
    output.say(f"batch_size {job.batch_size}, shard_size {job.samples_per_shard}")
    output.say(f"Output folder: {plan.folder}")


def tell_logs(plan: "front.RunPlan") -> None:
    """After a failure."""
    if plan.is_withdrawn:
        tell_withdrawn(plan.folder, plan.logs)
    else:
        output.say(f"Each worker's log is in {plan.logs}")


def tell_withdrawn(folder: Path, logs: Path | None) -> None:
    output.say(f"Nothing in {folder} was changed.")
    if logs is not None:
        output.say(f"Each worker's log is in {logs}")


class WorkerConsole:
    """The words of `grouphead worker`. Until the outcome is told, all prints go to stderr."""

    notice, announce = staticmethod(output.notice), staticmethod(announce)
    tell_withdrawn = staticmethod(tell_withdrawn)

    def __init__(self, as_json: bool) -> None:
        self._as_json, self._diversion = as_json, ExitStack()
        self._diversion.enter_context(output.prints_to_stderr())

    @contextmanager
    def progress(self, job: "JobSpec") -> Iterator[Callable[[jobs_pb2.Progress], None]]:
        with progress_display(job.solver.max_iter, job.batch_size) as show:
            yield lambda message: show(Progress.from_message(message))

    def failure_text(self, failure: jobs_pb2.Failure) -> str:
        return str(Failure.from_message(failure))

    def tell_failure(self, failure: jobs_pb2.Failure) -> None:
        output.say(f"error: {self.failure_text(failure)}")

    def exit_code(self, status: jobs_pb2.Job) -> int:
        return exit_code(JobStatus.from_message(status))

    def exit_code_for_retries(self, status: jobs_pb2.Job) -> int:
        return exit_code_for_retries(JobStatus.from_message(status))

    def tell(self, status: jobs_pb2.Job, folder: Path | None, is_withdrawn: bool) -> None:
        self._diversion.close()
        ended = JobStatus.from_message(status)
        if ended.failure is not None:
            output.say(f"error: {ended.failure}")
        elif is_withdrawn:
            output.say(f"{how_stopped(ended)} before the first step.")
        elif ended.state is State.CANCELLED:
            output.say(
                f"{how_stopped(ended)} at step {ended.progress.step}, with a checkpoint. "
                f"A requeue goes on from there, and so does --resume with --out {folder}"
            )
        print_outcome(ended, self._as_json, folder=folder and str(folder))
