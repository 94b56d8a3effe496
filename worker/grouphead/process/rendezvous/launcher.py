"""A rank that `srun` or `mpiexec` starts, with no coordinator or agent.

Each holds its own deadlines, and rank 0 does for the group what `grouphead run` would.
"""

import logging
import math
import os
import shlex
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from grouphead.errors import GroupheadError, InputError
from grouphead.formats.atomic import publish
from grouphead.host.devices import CPU
from grouphead.host.exiting import EarlyExitGuard, exit_now
from grouphead.process.rendezvous.base import (
    PEER_GRACE_SECONDS,
    Assignment,
    RankConsole,
    RankOptions,
    SharedFailure,
    log_to,
)
from grouphead.process.rendezvous.binding import (
    DeviceBinding,
    RankPlacement,
    network_settings,
    spare_plugin,
)
from grouphead.process.rendezvous.mpi_group import MpiGroup, RankDevice, check_devices, check_starts
from grouphead.process.rendezvous.stalls import StallWatch
from grouphead.process.reports import ProgressMeter, describe, presentable
from grouphead.runs.contents import FAILURE, LOGS
from grouphead.runs.locking import LOCK
from grouphead.runs.takeover import PendingStart
from grouphead.spec.files import expand_path
from grouphead.spec.job import JobSpec
from grouphead_api.v1 import jobs_pb2

if TYPE_CHECKING:
    from grouphead.comm.base import Communicator

_LOG = logging.getLogger("grouphead")

_LOOK_SECONDS = 0.1
_SHOW_SECONDS = 0.2
_YIELD_SECONDS = 20.0
_RELAY_SECONDS = 0.5


class LauncherRendezvous:
    _modules_may_differ = True

    def __init__(
        self,
        place: RankPlacement,
        options: RankOptions,
        console: RankConsole,
        stop: threading.Event,
        group: MpiGroup | None = None,
    ) -> None:
        self.has_peers = place.size > 1
        self._place, self._options, self._console, self._stop = place, options, console, stop
        self._group = group or MpiGroup(place.size)
        self._timer = _DeadlineTimer(self._time_out)
        restarts = os.environ.get("SLURM_RESTART_COUNT", "")
        self._status = jobs_pb2.Job(
            id=presentable(os.environ.get("SLURM_JOB_ID", "")),
            attempt=int(restarts) + 1 if restarts.isdecimal() else 1,
        )
        self._device = CPU
        self._begun = time.monotonic()
        self._folder: Path | None = None
        self._logs: Path | None = None
        self._log_file: os.stat_result | None = None
        self._meter: ProgressMeter | None = None
        self._stalls: StallWatch | None = None
        self._exit_guard = EarlyExitGuard(f"rank {place.rank}")
        self._held = ExitStack()
        self._failing = threading.Lock()
        if place.rank != 0:
            # Every rank has the same notices, and keeps them in its log.
            _LOG.handlers[:] = [logging.NullHandler()]

    def bind(self) -> None:
        settings = self._network_settings()
        self._binding: DeviceBinding | GroupheadError
        try:
            self._binding = DeviceBinding(self._place, self._options.device, self._options.gpus)
        except GroupheadError as error:
            self._binding = error  # It is told once the ranks can agree on which of them tells it.
        else:
            if self._binding.has_gpu and self._place.spans_hosts:
                notice = self._console.notice if self._place.rank == 0 else _LOG.info
                settings = spare_plugin(settings, os.environ, notice)
        os.environ.update(settings)

    def _network_settings(self) -> dict[str, str]:
        return network_settings(self._place, os.environ)

    def assignment(self) -> Assignment:
        """Every rank reads the job, and all then train rank 0's."""
        rank, size = self._place.rank, self._place.size
        self._expect("join", "form their group")
        self._group.form()
        self._exit_guard.arm()
        self._expect("start", "read the job and its data")
        with self._together():
            if isinstance(self._binding, GroupheadError):
                raise self._binding
            job = self._options.load_job(size)
            _check_left_to_launcher(job, self._console.notice)
            self._device = self._binding.device_for(job, self._console.notice)
        own = RankDevice(socket.gethostname(), self._device.name, self._device.uuid, os.getpid())
        ranks = [RankDevice(*each) for each in self._group.gather(astuple(own))]
        self._status.name = presentable(job.name)
        for number, each in enumerate(ranks):
            self._status.workers.add(rank=number, host=each.host, device=each.device, pid=each.pid)
        with self._together():
            check_devices(ranks, may_share=self._options.gpus is not None)
            opened = self._open_folder(job, ranks) if rank == 0 else None
        wire, name, logs = self._group.gather(opened)[0]
        folder, self._logs = Path(name), Path(logs)
        self._folder = folder
        job = self._job = JobSpec.from_wire(wire)
        self._status.max_iter, self._status.batch_size = job.solver.max_iter, job.batch_size
        log = self._logs / f"rank-{rank}.log"
        self._check_shared(self._logs)
        with _writing(log.parent):
            log_to(logging.FileHandler(log, encoding="utf-8", errors="backslashreplace"))
            self._log_file = log.stat()
        self._stalls = StallWatch(rank, ranks, [self._logs, folder / LOGS], self._console.notice)
        self._stalls.start()
        seconds = self._options.start_timeout
        late = f"took over {seconds:g} s to import user code and build the net"
        self._timer.expect(seconds, f"{late}; raise --start-timeout if that is too little")
        timing = self._options.checkpoint_seconds, self._options.checkpoints_kept
        device = "cuda:0" if self._device.uuid else "cpu"
        return Assignment(job, folder, device, rank, size, *timing, self._modules_may_differ)

    def agree(self, parameter_hash: str, step: int, new_id: Callable[[], bytes]) -> bytes:
        # The grace lets a rank that is late say so itself.
        self._expect("start", "build the net", PEER_GRACE_SECONDS)
        with self._together():
            check_starts(self._group.gather((parameter_hash, step)))
        self._expect("join", "finish their first all-reduce")
        return bytes.fromhex(self._group.gather(new_id().hex())[0])

    @contextmanager
    def training(self, meter: ProgressMeter) -> Iterator[Callable[[], bool]]:
        seconds, ended = self._options.stall_timeout, threading.Event()
        stalled = f"no step has ended for {seconds:g} s, so a rank is stuck or gone"
        self._timer.expect(
            seconds, f"{stalled}; raise --stall-timeout for slower steps", lambda: meter.step
        )
        assert self._stalls is not None
        self._meter = self._stalls.meter = meter

        def keep_showing() -> None:
            with self._console.progress(self._job) as show:
                while not ended.wait(_SHOW_SECONDS):
                    show(meter.read())
                show(meter.read())

        thread = threading.Thread(target=keep_showing, name="progress", daemon=True)
        if self._place.rank == 0:
            thread.start()
        try:
            yield self._should_stop
        finally:
            ended.set()
            if thread.is_alive():
                thread.join()
            meter.read()  # So that the speed takes in no time after the last step.
        # A launcher may end all ranks when one exits, so none does before rank 0 has saved.
        # The first rank to reach the time limit has stopped the others, whose clocks lag.
        self._status.timed_out = any(self._group.gather(self._status.timed_out))

    def _should_stop(self) -> bool:
        limit = self._job.resources.time_limit
        if limit is not None and time.monotonic() - self._begun >= limit:
            self._status.timed_out = True
        return self._status.timed_out or self._stop.is_set()

    def finish(self, outcome: bool | jobs_pb2.Failure) -> None:
        self._exit_guard.disarm()
        status = self._status
        if self._meter:
            status.progress.CopyFrom(self._meter.read())
        if isinstance(outcome, bool):
            status.state = jobs_pb2.JOB_STATE_SUCCEEDED if outcome else jobs_pb2.JOB_STATE_CANCELLED
        else:
            status.state = jobs_pb2.JOB_STATE_FAILED
            status.failure.CopyFrom(outcome)

    def leave(self, communicator: "Communicator | None") -> int:
        self._timer.expect(math.inf, "")
        code = self._conclude()
        backstop = threading.Timer(self._options.join_timeout, exit_now, [code])
        backstop.start()
        try:
            self._group.gather(None)
            self._group.leave(communicator)
        except (GroupheadError, RuntimeError) as error:  # MPI's own errors are of that kind.
            _LOG.info("could not leave the group", exc_info=error)
        finally:
            backstop.cancel()
            self._held.close()
        return code

    def fail(self, failure: jobs_pb2.Failure) -> NoReturn:
        self._failing.acquire()
        self.finish(self._signed(failure))
        code = self._exit_code()
        try:
            if not self._is_first(failure):
                time.sleep(_YIELD_SECONDS)  # The first rank ends this one meanwhile.
            self._tell()
            if len(self._status.workers) != 1:
                time.sleep(_RELAY_SECONDS)  # An aborting launcher drops what it has yet to relay.
        finally:
            self._group.abort(code)

    def _conclude(self) -> int:
        if self._place.rank == 0:
            self._tell()
        return self._exit_code()

    def _exit_code(self) -> int:
        return self._console.exit_code(self._status)

    def _tell(self) -> None:
        """A rank that fails aborts the group, so rank 0 may never get to close the run's plan."""
        pending = PendingStart(self._folder) if self._folder else None
        is_withdrawn = pending is not None and pending.withdraw()
        self._console.tell(self._status, self._folder, is_withdrawn)
        if pending is not None and is_withdrawn:
            self._console.tell_withdrawn(pending.folder, pending.move_logs_out())
            with suppress(OSError):
                (pending.folder / LOCK).unlink()

    def _open_folder(self, job: JobSpec, ranks: list[RankDevice]) -> tuple[str, str, str]:
        from grouphead.runs.plan import plan_run

        options = self._options
        if earlier := self._earlier_run():
            plan = plan_run(job, earlier, resume=True)
        else:
            how = options.resume, options.overwrite, options.resume_if_present
            plan = plan_run(job, options.out, *how)
        self._held.enter_context(plan.open())
        with _writing(plan.folder):
            logs = PendingStart(plan.folder).logs
            logs.mkdir(exist_ok=True)
            (logs / FAILURE).unlink(missing_ok=True)
            self._mark_as_own(logs)
        places = dict.fromkeys(f"{each.device} of {each.host}" for each in ranks)
        self._console.announce(plan, f"{len(ranks)} rank(s) on {', '.join(places)}")
        return plan.job.to_wire(), str(plan.folder), str(logs)

    def _earlier_run(self) -> Path | None:
        """The run that an earlier start of this batch job left.

        Slurm repeats a requeued job's command unchanged, `--overwrite` included. So each run notes
        the job and command that made it, and only a run with this job's note is resumed unasked.
        """
        out = self._options.out
        folders = sorted([expand_path(out)] if out else Path("runs").glob("*"), reverse=True)
        return next((folder for folder in folders if self._is_own_run(folder / LOGS)), None)

    def _is_own_run(self, logs: Path) -> bool:
        note, content = _slurm_note(logs, self._options)
        with suppress(OSError):
            return (
                os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and note.read_bytes() == content
            )
        return False

    def _mark_as_own(self, logs: Path) -> None:
        if "SLURM_JOB_ID" in os.environ:
            publish(*_slurm_note(logs, self._options))

    def _check_shared(self, logs: Path) -> None:
        """Here a rank finds out by itself, as it opens its log."""

    @contextmanager
    def _together(self) -> Iterator[None]:
        """Waits for all ranks, and raises on each the failure of the lowest that had one."""
        own = None
        try:
            yield
        except GroupheadError as error:
            own = self._signed(describe(error)).SerializeToString().hex()
        if first := next(filter(None, self._group.gather(own)), None):
            raise SharedFailure(jobs_pb2.Failure.FromString(bytes.fromhex(first)))

    def _expect(self, deadline: str, purpose: str, grace: float = 0.0) -> None:
        seconds = getattr(self._options, f"{deadline}_timeout")
        self._timer.expect(
            seconds + grace,
            f"the ranks took over {seconds:g} s to {purpose}; look for one that is stuck or gone, "
            f"or raise --{deadline}-timeout",
        )

    def _time_out(self, complaint: str) -> NoReturn:
        step = self._meter.step if self._meter else None
        if self._stalls and self._stalls.cause:
            complaint += f". At the last look, {self._stalls.cause}"
        self.fail(
            jobs_pb2.Failure(kind=jobs_pb2.FAILURE_KIND_TIMEOUT, message=complaint, step=step)
        )

    def _signed(self, failure: jobs_pb2.Failure) -> jobs_pb2.Failure:
        failure.rank, failure.device = self._place.rank, self._device.name
        return failure

    def _is_first(self, failure: jobs_pb2.Failure) -> bool:
        """Of the ranks that fail, the one that makes a file beside the logs speaks for all."""
        if self._folder is None or self._logs is None:
            return self._place.rank == 0
        logs, lasting = self._logs, self._folder / LOGS
        with suppress(OSError), (lasting / f"rank-{self._place.rank}.log").open("rb") as log:
            if self._log_file and os.path.samestat(self._log_file, os.fstat(log.fileno())):
                logs = lasting
        try:
            with (logs / FAILURE).open("x", errors="backslashreplace") as file:
                file.write(f"{self._console.failure_text(failure)}\n")
        except FileNotFoundError:
            return logs == lasting  # Or else the first has withdrawn the start, with its logs.
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True


def _check_left_to_launcher(job: JobSpec, notice: Callable[[str], None]) -> None:
    if job.environment and (job.environment.variables or job.environment.packages):
        raise InputError(
            "a launcher has started this rank already, so it cannot be given an environment; set "
            "that up before the launcher runs, and add --set environment=null",
            job.origin.locate("environment"),
        )
    if job.resources.host_memory is not None:
        notice("under a launcher, resources.host_memory has no effect; use Slurm's --mem")


class _DeadlineTimer:
    """Calls `expire` with the complaint of a deadline that has passed.

    A thread holds the deadlines, because a blocked collective may never return.
    """

    def __init__(self, expire: Callable[[str], object]) -> None:
        self._expire = expire
        self.expect(math.inf, "")
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def expect(
        self, seconds: float, complaint: str, progress: Callable[[], int] = lambda: 0
    ) -> None:
        """Replaces the deadline. Each change in `progress` starts the seconds anew."""
        self._expected = seconds, complaint, progress

    def _watch(self) -> None:
        seen, since = None, 0.0
        while True:
            seconds, complaint, progress = expected = self._expected
            if (state := (expected, progress())) != seen:
                seen, since = state, time.monotonic()
            elif time.monotonic() - since > seconds:
                self._expire(complaint)
                return
            time.sleep(_LOOK_SECONDS)


def _slurm_note(logs: Path, options: RankOptions) -> tuple[Path, bytes]:
    path = logs / f"slurm-{os.environ.get('SLURM_JOB_ID')}.txt"
    return path, os.fsencode(shlex.join(options.command) + "\n")


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f'cannot write to "{folder}": {error.strerror}; put --out on a file system that all '
            "the hosts share, and that has room"
        ) from None
