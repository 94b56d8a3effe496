"""A job on an embedded coordinator: planning it, staying with it, and letting signals stop it."""

import signal
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Protocol

from grouphead import front
from grouphead.host.devices import HostDevice
from grouphead.spec.job import JobSpec
from grouphead_service.cli import options, output, results
from grouphead_service.client import Client
from grouphead_service.embedded import embedded_cluster
from grouphead_service.errors import ServiceError
from grouphead_service.jobs.watchdog import is_stall_notice
from grouphead_service.settings import Deadlines
from grouphead_service.status import Failure, JobStatus, State

_SignalQueue = SimpleQueue[int | None]
"""The number of each signal, then None when the job has ended."""


class _Cancel(Protocol):
    def __call__(self, *, force: bool) -> object: ...


def load_job(arguments: Namespace) -> JobSpec:
    may_resume = arguments.resume or arguments.resume_if_present
    return front.load_job_to_train(arguments.job, options.job_changes(arguments), may_resume)


def plan_from(arguments: Namespace, job: JobSpec) -> "front.RunPlan":
    choices = arguments.resume, arguments.overwrite, arguments.resume_if_present
    return front.plan_run(job, arguments.out, *choices)


def follow(client: Client, job_id: str, job: JobSpec) -> tuple[JobStatus, bool]:
    """Shows progress and notices. Gives the last status, and whether a signal asked for a stop."""
    if job.environment and job.environment.packages:
        output.say(f"Preparing {', '.join(job.environment.packages)}; pip writes to the log.")
    display = results.progress_display(job.solver.max_iter, job.batch_size)
    with cancel_on_signal(partial(client.cancel, job_id)) as signalled, display as show:
        for status in client.watch(job_id):
            for notice in status.notices:
                output.notice(notice)
            show(status.progress)
    return status, signalled.is_set()


def tidy_up(plan: "front.RunPlan", status: JobStatus, on_gpus: bool) -> None:
    if status.state is not State.SUCCEEDED:
        plan.tidy_up(status.progress.step, len(status.workers), on_gpus)


def tell_outcome(status: JobStatus, plan: "front.RunPlan", wants_json: bool, again: str) -> None:
    """`again` says how to go on with a job that was stopped."""
    folder, how = plan.folder, results.how_stopped(status)
    if status.failure is not None:
        output.say(f"error: {status.failure}")
        results.tell_logs(plan)
    elif plan.is_withdrawn:
        output.say(f"{how} before the first step.")
        results.tell_withdrawn(folder, plan.logs)
    elif status.state is State.CANCELLED:
        saved = "with a checkpoint" if status.checkpointed else "without a new checkpoint"
        output.say(f"{how} at step {status.progress.step}, {saved}. To go on:")
        output.say(f"  {again}")
    results.print_outcome(status, wants_json, folder=str(folder))


def train_quietly(
    job: JobSpec, folder: Path, devices: Sequence[HostDevice], seconds: float | None
) -> Failure | None:
    """Runs a short job with which a command tries something out. It may run out of `seconds`."""
    resources = job.resources.model_copy(update={"time_limit": None})
    plan = front.plan_run(job.model_copy(update={"resources": resources}), folder)
    with plan.open():
        return run_as_is(plan.job, plan.folder, devices, seconds, is_stall_notice)


def run_as_is(
    job: JobSpec,
    folder: Path,
    devices: Sequence[HostDevice],
    seconds: float | None,
    is_shown: Callable[[str], bool] = bool,
) -> Failure | None:
    """With no checks first, in a folder that exists. `is_shown` picks the notices to show."""
    with embedded_cluster(devices, Deadlines()) as client:
        job_id = client.submit(job, folder=folder).id
        with (
            cancel_on_signal(partial(client.cancel, job_id)),
            _killed_after(seconds, client, job_id) as expired,
        ):
            for status in client.watch(job_id):
                for notice in filter(is_shown, status.notices):
                    output.notice(notice)
    if status.state is State.CANCELLED:
        raise TimeoutError if expired.is_set() else KeyboardInterrupt
    return status.failure


@contextmanager
def _killed_after(seconds: float | None, client: Client, job_id: str) -> Iterator[threading.Event]:
    ended, expired = threading.Event(), threading.Event()

    def watch() -> None:
        if not ended.wait(seconds and min(seconds, threading.TIMEOUT_MAX)):
            expired.set()
            client.cancel(job_id, force=True)

    thread = threading.Thread(target=watch, name="deadline")
    thread.start()
    try:
        yield expired
    finally:
        ended.set()
        thread.join()


@contextmanager
def cancel_on_signal(cancel: _Cancel) -> Iterator[threading.Event]:
    """The first signal sets the event and asks for a checkpoint, and the next kills.

    A handler may run in the midst of a gRPC call or a write, so a thread does the work.
    """
    signals, signalled = _SignalQueue(), threading.Event()
    thread = threading.Thread(target=_cancel, args=(cancel, signals, signalled), name="interrupts")
    with _handled_by(lambda number, _: signals.put(number)):
        thread.start()
        try:
            yield signalled
        finally:
            signals.put(None)
            thread.join()


@contextmanager
def _handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def _cancel(cancel: _Cancel, signals: _SignalQueue, signalled: threading.Event) -> None:
    if signals.get() is None:
        return
    signalled.set()
    # If the coordinator is gone, whoever watches the job finds that out too.
    with suppress(ServiceError):
        cancel(force=False)
        # Tools such as `timeout` send one request twice: to the process, and to its group.
        while not signals.empty():
            if signals.get() is None:
                return
        output.say("Stopping at a checkpoint. Press Ctrl-C again to stop at once, without one.")
        for number in iter(signals.get, None):
            # Both the shell and the kernel may tell of one closed terminal.
            if number != signal.SIGHUP:
                cancel(force=True)
