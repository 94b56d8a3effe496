"""Stays with a job on an embedded coordinator until it ends, and lets signals stop it."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

from grouphead import front
from grouphead.host.devices import HostDevice
from grouphead.spec.job import JobSpec
from grouphead_service.cli import output
from grouphead_service.cli.results import progress_display
from grouphead_service.client import Client
from grouphead_service.embedded import embedded_cluster
from grouphead_service.errors import ServiceError
from grouphead_service.jobs.watchdog import is_stall_notice
from grouphead_service.settings import Deadlines
from grouphead_service.status import Failure, JobStatus, State

_SignalQueue = SimpleQueue[int | None]
"""The number of each signal, then None when the job has ended."""


def follow(client: Client, job_id: str, job: JobSpec) -> JobStatus:
    """Shows progress and notices, lets Ctrl-C cancel the job, and returns its last status."""
    display = progress_display(job.solver.max_iter, job.batch_size)
    with cancel_on_signal(client, job_id), display as show:
        for status in client.watch(job_id):
            for notice in status.notices:
                output.notice(notice)
            show(status.progress)
    return status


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
        with cancel_on_signal(client, job_id), _killed_after(seconds, client, job_id) as expired:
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
def cancel_on_signal(client: Client, job_id: str) -> Iterator[None]:
    """The first signal asks for a checkpoint, and the next kills.

    A handler may run in the midst of a gRPC call or a write, so a thread does the work.
    """
    signals = _SignalQueue()
    thread = threading.Thread(target=_cancel, args=(client, job_id, signals), name="interrupts")
    with _handled_by(lambda number, _: signals.put(number)):
        thread.start()
        try:
            yield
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


def _cancel(client: Client, job_id: str, signals: _SignalQueue) -> None:
    if signals.get() is None:
        return
    # If the coordinator is gone, whoever watches the job finds that out too.
    with suppress(ServiceError):
        client.cancel(job_id)
        # Tools such as `timeout` send one request twice: to the process, and to its group.
        while not signals.empty():
            if signals.get() is None:
                return
        output.say("Stopping at a checkpoint. Press Ctrl-C again to stop at once, without one.")
        for number in iter(signals.get, None):
            # Both the shell and the kernel may tell of one closed terminal.
            if number != signal.SIGHUP:
                client.cancel(job_id, force=True)
