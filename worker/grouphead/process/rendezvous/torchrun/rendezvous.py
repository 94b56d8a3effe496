"""A launched rank whose launcher neither starts MPI, nor ends the group when one rank fails."""

import json
import os
import secrets
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from grouphead.errors import FolderInUseError, InputError, LostRankError
from grouphead.formats.atomic import publish
from grouphead.host.exiting import exit_now
from grouphead.host.launchers import notice_separate_torchruns
from grouphead.host.limits import cores
from grouphead.host.links import mpi_settings, nccl_settings
from grouphead.host.pmi import MpiWorld
from grouphead.host.routes import interface_towards
from grouphead.process.rendezvous.base import RankConsole, RankOptions
from grouphead.process.rendezvous.binding import RankPlacement
from grouphead.process.rendezvous.launcher import LauncherRendezvous
from grouphead.process.rendezvous.mpi_group import MpiGroup, RankDevice, unlink_shared_memory
from grouphead.process.rendezvous.torchrun.hub import seat_of
from grouphead.process.rendezvous.torchrun.link import HubLink
from grouphead.process.rendezvous.torchrun.messages import Applicant, Seat
from grouphead.process.rendezvous.torchrun.variables import Torchrun, drop_forced_threads
from grouphead.process.reports import presentable
from grouphead.spec.files import expand_path, read_text
from grouphead.spec.job import JobSpec
from grouphead_api.v1 import jobs_pb2

if TYPE_CHECKING:
    from grouphead.comm.base import Communicator

_NOTE = "torchrun.json"
_OF_OTHER_LAUNCHERS = ("PMI_", "PMIX_", "MPI_LOCAL")


class HubGroup(MpiGroup):
    """MPI starts through the hub. Making one waits until every rank has come."""

    def __init__(self, given: Torchrun, options: RankOptions, stop: threading.Event) -> None:
        super().__init__(given.size)
        self.given, own = given, _applicant(given, options)
        self.link: HubLink | None = None
        if given.size == 1:
            self.seat: Seat = seat_of(0, [own], [""], secrets.token_hex(8))
            return
        self.link = HubLink(given, own, _token())
        try:
            self.seat = self.link.join(options.join_timeout, stop)
        except BaseException:
            self.link.close()
            raise

    def network_settings(self) -> dict[str, str]:
        """MPI and NCCL take the interface over which the ranks have met."""
        size, interface = self.given.size, None
        if self.link is not None and self.seat.peers:
            interface = interface_towards([self.link.hub_address, *self.seat.peers])
        for_mpi = mpi_settings(os.environ, self.seat.local_size, size, interface)
        return for_mpi | nccl_settings(os.environ, interface)

    @property
    def place(self) -> RankPlacement:
        given, seat = self.given, self.seat
        local_rank = seat.local_rank if given.local_rank is None else given.local_rank
        local_size = given.local_size or max(seat.local_size, local_rank + 1)
        share = None
        if (granted := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
            # Where the task is torchrun, its ranks share what Slurm has granted it.
            share = max(1, int(granted) // (1 if given.run_id is None else local_size))
        elif seat.core_sharers != local_size:
            share = max(1, cores() // seat.core_sharers)
        return RankPlacement(given.rank, given.size, local_rank, local_size, share)

    def form(self) -> None:
        if self.link is None:
            return
        # Those of an srun or mpiexec that has started torchrun.
        for name in [name for name in os.environ if name.startswith(_OF_OTHER_LAUNCHERS)]:
            del os.environ[name]
        # MPICH names its shared memory after the world, and two hosts may have one /dev/shm.
        name = f"grouphead-{self.seat.group}-{self.seat.host}"
        descriptor = self.link.serve_pmi(MpiWorld(self.seat.host_sizes, name=name))
        rank, size = str(self.given.rank), str(self.given.size)
        os.environ.update(PMI_FD=str(descriptor), PMI_RANK=rank, PMI_SIZE=size)
        super().form()

    def leave(self, trained_with: "Communicator | None") -> None:
        super().leave(trained_with)
        if self.link is not None:
            self.link.leave()

    def abort(self, code: int) -> NoReturn:
        """The hub has told the others."""
        try:
            unlink_shared_memory()
        finally:
            exit_now(code)


class TorchrunRendezvous(LauncherRendezvous):
    _group: HubGroup
    _modules_may_differ = False

    def __init__(
        self, group: HubGroup, options: RankOptions, console: RankConsole, stop: threading.Event
    ) -> None:
        super().__init__(group.place, options, console, stop, group)
        self._given, self._seat, self._link = group.given, group.seat, group.link
        self._status.attempt += group.seat.restarts
        self._code: int | None = None
        # One torchrun's ranks print to one stream, where the cause should stand once.
        self._speaks = self._given.run_id is None or self._place.local_rank == 0
        if self._link is not None:
            threading.Thread(target=self._await_verdict, name="verdict", daemon=True).start()

    def bind(self) -> None:
        drop_forced_threads()
        if self._place.rank == 0:
            notice_separate_torchruns(os.environ, self._console.notice)
        super().bind()

    def _network_settings(self) -> dict[str, str]:
        return super()._network_settings() | self._group.network_settings()

    def fail(self, failure: jobs_pb2.Failure) -> NoReturn:
        self._failing.acquire()
        verdict = self._link.report(self._signed(failure)) if self._link else None
        self._end(verdict or self._signed(failure), speaks=self._speaks or verdict is None)

    def _await_verdict(self) -> NoReturn:
        assert self._link is not None
        failure = self._link.verdict.result()
        self._failing.acquire()
        if self._code is not None:
            self._group.abort(self._code)  # The outcome stands, and only the leaving is cut short.
        self._end(failure, self._speaks)

    def _end(self, failure: jobs_pb2.Failure, speaks: bool) -> NoReturn:
        if failure.rank in range(len(self._status.workers)):
            failure.device = self._status.workers[failure.rank].device
        if self._meter and failure.kind == jobs_pb2.FAILURE_KIND_LOST:
            failure.step = failure.step or self._meter.step
        self.finish(failure)
        try:
            if self._place.rank == 0:
                if self._meter:
                    self._meter.await_checkpoint()
                self._is_first(failure)  # It is, and this puts the cause beside the logs.
                self._tell()
            elif speaks:
                self._console.tell_failure(failure)
        finally:
            self._group.abort(self._exit_code())

    def _conclude(self) -> int:
        with self._failing:
            self._code = super()._conclude()
            if self._place.rank != 0 and self._speaks and self._status.HasField("failure"):
                self._console.tell_failure(self._status.failure)
        return self._code

    def _exit_code(self) -> int:
        return self._console.exit_code_for_retries(self._status)

    def _open_folder(self, job: JobSpec, ranks: list[RankDevice]) -> tuple[str, str, str]:
        try:
            return super()._open_folder(job, ranks)
        except FolderInUseError as error:
            if self._options.resume_if_present or self._seat.restarts:
                raise LostRankError(str(error)) from None  # An earlier try is about to end.
            raise

    def _is_own_run(self, logs: Path) -> bool:
        """torchrun repeats its command unchanged, and does not count a restart for a new node.

        So a run notes the agents that made it. A count will do only where they have no names, since
        it cannot tell this launch's run from that of an earlier one with the same command.
        """
        note, seat = _read_note(logs), self._seat
        if seat.agents:
            is_restart = any(agent in note.get("agents", "").split("/") for agent in seat.agents)
        else:
            is_restart = seat.restarts > 0
        is_same = note.get("command") == self._note["command"]
        return (is_restart and is_same) or super()._is_own_run(logs)

    def _mark_as_own(self, logs: Path) -> None:
        super()._mark_as_own(logs)
        publish(logs / _NOTE, json.dumps({"format_version": 1} | self._note).encode())

    def _check_shared(self, logs: Path) -> None:
        with self._together():
            if _read_note(logs).get("group") != self._seat.group:
                raise InputError(
                    f"{socket.gethostname()} does not see what rank 0 has written to "
                    f'"{self._folder}"; put --out on a file system that all the hosts share, or '
                    "use `grouphead run --nodes`, which needs none"
                )

    @property
    def _note(self) -> dict[str, str]:
        command = json.dumps([self._given.run_id, *self._options.command])
        return {
            "command": command,
            "agents": "/".join(self._seat.agents),
            "group": self._seat.group,
        }


def _read_note(logs: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, AttributeError):
        return {key: str(value) for key, value in json.loads((logs / _NOTE).read_bytes()).items()}
    return {}


def _applicant(given: Torchrun, options: RankOptions) -> Applicant:
    job_file, *changes = options.command
    job = {
        "WORLD_SIZE": str(given.size),
        "--rdzv-id": given.run_id or "",
        "job file": os.path.abspath(expand_path(job_file)),  # noqa: PTH100
        "--set": " ".join(changes),
        "--out": os.path.abspath(expand_path(options.out)) if options.out else "",  # noqa: PTH100
    }
    own_cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return Applicant(
        rank=given.rank,
        job={name: presentable(value) for name, value in job.items()},
        host_name=presentable(socket.gethostname()),
        host=presentable(_host_identity()),
        cores=str(own_cores),
        agent=presentable(given.agent),
        restarts=given.restarts,
    )


def _host_identity() -> str:
    """Containers may have one name and yet share neither memory nor loopback."""
    facts: list[object] = [socket.gethostname()]
    with suppress(OSError):
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    for path in "/dev/shm", "/proc/self/ns/net":
        with suppress(OSError):
            found = Path(path).stat()
            facts.append((found.st_dev, found.st_ino))
    return repr(facts)


def _token() -> str:
    if token := os.environ.get("GROUPHEAD_TOKEN", "").strip():
        return token
    if not (path := os.environ.get("GROUPHEAD_TOKEN_FILE")):
        return ""
    if not (token := read_text(path).strip()):
        raise InputError(
            f'GROUPHEAD_TOKEN_FILE names "{path}", which is empty; put the token in it'
        )
    return token
