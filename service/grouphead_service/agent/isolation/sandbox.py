"""One bubblewrap sandbox for all of a job's processes on a host.

NCCL and MPI take ranks for neighbours only if they share /dev/shm, and CUDA shares memory only
within one PID namespace. So the sandbox holds a fork server, which starts each rank's keeper.
"""

import asyncio
import hashlib
import logging
import os
import pwd
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from grouphead.errors import InputError
from grouphead.host.environment import SHARED_MEMORY, cache_folder, without_secrets
from grouphead_api.connection import WORKER_SANDBOX_VARIABLE
from grouphead_service.agent import fork_server
from grouphead_service.agent.isolation import private_paths
from grouphead_service.agent.isolation.mounts import Mounts, Policy, nearest_existing
from grouphead_service.tasks import in_background, wait_at_most

_LOG = logging.getLogger("grouphead_service")

_TEMPORARY = Path("/run/grouphead/tmp")
_CACHE = Path("/run/grouphead/cache")
_VARIABLES = {
    WORKER_SANDBOX_VARIABLE: "1",
    "TMPDIR": str(_TEMPORARY),
    "XDG_CACHE_HOME": str(_CACHE),
    "GROUPHEAD_CACHE_DIR": str(_CACHE / "grouphead"),
    "CUPY_CACHE_DIR": str(_CACHE / "cupy"),
    "CUDA_CACHE_PATH": str(_CACHE / "cuda"),
}
# NCCL asks NVML about every GPU of the host, so a job that has any gets the files of all.
_GPU_FILES = ("nvidia*", "gdrdrv", "dxg", "dri")
# MPI needs them as much as NCCL does. Both find them through /sys, which every job can read.
_RDMA_FILES = ("infiniband", "hfi1_*")
_DEVICES = Path("/dev")
# A service manager sends SIGTERM to every process, and the workers need time to checkpoint.
_DEAF_TO_SIGTERM = ("/bin/sh", "-c", 'trap "" TERM; exec "$@"', "sh")
_PROBE_SECONDS = 60.0
_LOOK_SECONDS = 0.01
_KEEPERS_SECONDS = 5.0
_END_SECONDS = 30.0


@dataclass(frozen=True)
class Request:
    """`own` are the attempt's files and folders. `folder` is where more of them can be made.

    `private` are the paths that the coordinator named, for itself and all its agents.
    """

    folder: Path
    own: Sequence[Path]
    owner: str = ""
    working_folder: str = ""
    snapshot_prefix: str | None = None
    has_gpus: bool = False
    private: Sequence[bytes] = ()


class Sandbox:
    """A running one. `variables` lead its processes to their own caches and temporary folder."""

    variables: Mapping[str, str] = _VARIABLES

    def __init__(self, pid: int, connection: socket.socket) -> None:
        self.pid, self.connection = pid, connection

    def processes(self) -> list[psutil.Process]:
        try:
            return psutil.Process(self.pid).children(recursive=True)
        except psutil.Error:
            return []

    def host_pid(self, inner: int) -> int | None:
        """The id by which the host knows a process of the sandbox, unless that has ended."""
        for process in self.processes():
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_bytes()
                if status.partition(b"\nNSpid:")[2].partition(b"\n")[0].endswith(b"\t%d" % inner):
                    return process.pid
        return None

    def shared_bytes(self) -> int:
        """What its /dev/shm holds, whether or not a process has that mapped."""
        with suppress(OSError, IndexError):
            first = Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()[0]
            return shutil.disk_usage(f"/proc/{first}/root{SHARED_MEMORY}").used
        return 0


@dataclass(frozen=True)
class Sandboxes:
    """How this host makes them. Jobs cannot read what is `secret`, or change what is `trusted`."""

    work_folder: Path
    account: str = ""
    secret: Sequence[Path] = ()
    trusted: Sequence[Path] = ()
    _told: set[Path] = field(default_factory=set, init=False)

    def problem(self) -> str | None:
        """Why there can be none here, found by starting one."""
        if sys.platform != "linux":
            return "bubblewrap needs Linux"
        if shutil.which("bwrap") is None:
            return "bubblewrap is not installed; install the system's package of that name"
        try:
            with ExitStack() as stack:
                folder = Path(
                    stack.enter_context(tempfile.TemporaryDirectory(dir=self.work_folder))
                )
                command, writable = self._command(Request(folder, ()), stack, lambda _: None)
                result = subprocess.run(
                    [*command, "--", sys.executable, "-I", "-S", "-c", ""],
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    pass_fds=[*writable.values()],
                    timeout=_PROBE_SECONDS,
                )
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"bubblewrap could not be tried: {error}"
        if result.returncode == 0:
            return None
        said = " ".join(result.stderr.decode(errors="replace").split())
        fix = "update it" if "Unknown option" in said else "let this account make namespaces"
        return f'bubblewrap says "{said}"; {fix}'

    @asynccontextmanager
    async def running(
        self, request: Request, kill: asyncio.Event, notice: Callable[[str], None]
    ) -> AsyncIterator[Sandbox]:
        """On leaving, every process in it is gone."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.setblocking(False)
        go_on, blocking = socket.socketpair()
        with ours, theirs, go_on, blocking, tempfile.TemporaryFile(dir=request.folder) as errors:
            with ExitStack() as stack:
                notices: list[str] = []
                command, writable = await asyncio.to_thread(
                    self._command, request, stack, notices.append
                )
                for text in notices:
                    notice(text)
                process = await asyncio.create_subprocess_exec(
                    *_DEAF_TO_SIGTERM,
                    *command,
                    *("--block-fd", str(blocking.fileno()), "--"),
                    *fork_server.sandboxed_command(theirs.fileno(), self.account),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=errors,
                    # None of the job's own variables, since these programs have the agent's rights.
                    env=without_secrets(os.environ),
                    pass_fds=[theirs.fileno(), blocking.fileno(), *writable.values()],
                    start_new_session=True,
                )
            theirs.close()
            try:
                await _require_mounted(process, writable)
                go_on.send(b".")
                if not await asyncio.get_running_loop().sock_recv(ours, 1):
                    await process.wait()
                    said = os.pread(errors.fileno(), 2000, 0).decode(errors="replace").strip()
                    raise InputError(f"its sandbox did not start: {said}")
                async with in_background(_end_after(kill, process)):
                    yield Sandbox(process.pid, ours)
            finally:
                await _end(process)

    def _command(
        self, request: Request, stack: ExitStack, notice: Callable[[str], None]
    ) -> tuple[list[str], Mapping[Path, int]]:
        own = {real: real for real in map(Path.resolve, request.own)}
        own[_TEMPORARY] = self._made(request.folder / "tmp")
        name = hashlib.sha256(request.owner.encode()).hexdigest()[:32]
        caches = self._caches()
        own[_CACHE] = self._made(caches / name if request.owner else request.folder / "cache")
        home = Path(os.path.expanduser(f"~{self.account}"))  # noqa: PTH111 (it never raises)
        homes = [home, Path(os.path.expanduser("~"))]  # noqa: PTH111
        secret = [self.work_folder, caches, *self.secret, *private_paths.of_all_services()]
        secret += self._learn(request.private)
        trusted = [*self.trusted]
        with suppress(RuntimeError):
            trusted.append(cache_folder(""))
        policy = Policy.of_host(secret, trusted, homes)
        mounts = Mounts(policy, stack)
        if request.working_folder.startswith("/"):
            mounts.open(Path(request.working_folder))
        folder = _snapshot_folder(request.snapshot_prefix, home, policy)
        if folder and not mounts.open(nearest_existing(folder)):
            notice(f'jobs cannot write to "{folder}" in the sandbox; change snapshot_prefix')
        command = [shutil.which("bwrap") or "bwrap", "--unshare-pid", "--unshare-ipc"]
        command += ["--die-with-parent", "--cap-drop", "ALL"]
        if os.geteuid() == 0:
            # The fork server changes to the account. Root's jobs keep their access to data.
            for capability in ("SETUID", "SETGID") if self.account else ("DAC_OVERRIDE",):
                command += ["--cap-add", f"CAP_{capability}"]
        command += mounts.arguments(own, _device_files(request.has_gpus))
        return command, mounts.writable

    def _learn(self, private: Iterable[bytes]) -> set[Path]:
        """Nothing is forgotten, since a restarted coordinator knows only the agents now back."""
        for path in sorted(private_paths.found_here(private) - self._told - {*self.secret}):
            self._told.add(path)
            _LOG.info('the sandbox also hides "%s", which the coordinator named', path)
        return self._told.copy()

    def _caches(self) -> Path:
        """Each user has their own, since what is in a cache gets run."""
        is_chosen = os.environ.get("GROUPHEAD_CACHE_DIR")
        caches = cache_folder("users").absolute() if is_chosen else self.work_folder / "caches"
        caches.mkdir(0o700, parents=True, exist_ok=True)
        return caches

    def _made(self, folder: Path) -> Path:
        folder.mkdir(0o700, exist_ok=True)
        if self.account:
            entry = pwd.getpwnam(self.account)
            os.chown(folder, entry.pw_uid, entry.pw_gid)
        return folder


def what_is_open(problem: str, account: str = "") -> str:
    if account:
        risks = "read and change other jobs' files, read their tokens, and signal their processes"
    else:
        risks = (
            "read tokens, TLS keys and the state folder, read and change other jobs' files, and "
            "signal their processes and the service's"
        )
    return f"jobs have no sandbox, so any job can {risks}: {problem}"


def what_is_closed(account: str = "", secret: Iterable[Path] = ()) -> str:
    """It names paths, since which others are the service's is known only when a job starts."""
    named = ", ".join(f'"{each}"' for each in dict.fromkeys(secret))
    closed = f"jobs run in a sandbox, which hides other jobs{' and ' * bool(named)}{named}"
    if account or os.geteuid() != 0:
        return closed
    return f"{closed}; as root they can read all other files, unless you give --run-as"


def _snapshot_folder(prefix: str | None, home: Path, policy: Policy) -> Path | None:
    """None if it lies in the output folder. The job could not itself make one in its home."""
    if not prefix or not prefix.startswith(("/", "~")) or "\0" in prefix:
        return None
    text = f"{home}{prefix[1:]}" if prefix.startswith("~/") else os.path.expanduser(prefix)  # noqa: PTH111
    folder = Path(os.path.realpath(Path(f"{text}_iter").parent))
    nearest = nearest_existing(folder)
    if nearest != folder and nearest == Path(os.path.realpath(home)):
        first = nearest / folder.relative_to(nearest).parts[0]
        if policy.may_write(first) and first.name != "bin":
            with suppress(OSError):
                first.mkdir()
                os.lchown(first, nearest.stat().st_uid, nearest.stat().st_gid)
    return folder


def _device_files(has_gpus: bool) -> list[Path]:
    """CUDA makes nvidia-uvm on first use with a setuid program, which a sandbox does not allow."""
    lacks_file = has_gpus and not (_DEVICES / "nvidia-uvm").exists()
    if lacks_file and (program := shutil.which("nvidia-modprobe")):
        subprocess.run([program, "-u", "-c=0"], capture_output=True)
    patterns = _RDMA_FILES + _GPU_FILES * has_gpus
    return [path for pattern in patterns for path in _DEVICES.glob(pattern)]


async def _require_mounted(process: asyncio.subprocess.Process, folders: Iterable[Path]) -> None:
    """Bubblewrap follows links on the way to a destination, and a running job can make one.

    Its folder could then cover the service's code. So nothing runs until each is seen in place.
    """
    end = time.monotonic() + _PROBE_SECONDS
    while _TEMPORARY not in await asyncio.to_thread(_mount_points, process.pid):
        if process.returncode is not None:
            return
        if time.monotonic() > end:
            raise InputError("its sandbox's mounts did not show in /proc; a file system may hang")
        await asyncio.sleep(_LOOK_SECONDS)
    # The last look may have begun before bubblewrap changed its root.
    for folder in {*folders} - await asyncio.to_thread(_mount_points, process.pid):
        raise InputError(f'"{folder}" was moved or replaced while its sandbox was being made')


def _mount_points(bubblewrap: int) -> set[Path]:
    with suppress(psutil.Error, OSError, IndexError):
        first = psutil.Process(bubblewrap).children()[0]
        lines = Path(f"/proc/{first.pid}/mountinfo").read_bytes().split(b"\n")[:-1]
        escaped = (os.fsdecode(line.split(b" ")[4]) for line in lines)
        return {Path(re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), x)) for x in escaped}
    return set()


async def _end_after(kill: asyncio.Event, process: asyncio.subprocess.Process) -> None:
    """A job can suspend its keepers, which lie in the sandbox with it."""
    await kill.wait()
    await asyncio.sleep(_KEEPERS_SECONDS)
    await _end(process)


async def _end(process: asyncio.subprocess.Process) -> None:
    """The kernel ends a namespace's processes with its first, and bubblewrap waits for that."""
    if process.returncode is None:
        with suppress(psutil.Error):
            for first in psutil.Process(process.pid).children() or [psutil.Process(process.pid)]:
                first.send_signal(signal.SIGKILL)
        await wait_at_most(_END_SECONDS, process.wait())
