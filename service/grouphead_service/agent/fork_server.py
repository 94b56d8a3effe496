"""A process that imports a worker's libraries while `run` checks its job, and then forks them.

    python -m grouphead_service.agent.fork_server DESCRIPTOR MODULE

It is a new interpreter that imports MODULE and nothing else, so it has no threads, no device and
none of a user's code. For each request on the socket DESCRIPTOR it forks a keeper, which prints its
own id and forks the worker. That calls `MODULE.run()`. The keeper prints a full stop as it ends.
Without this process, or wherever it fails, the agent starts keepers in the ordinary way.

    python -m grouphead_service.agent.fork_server DESCRIPTOR --as ACCOUNT

A sandbox holds this second kind, which imports nothing, and runs the command in each request.
"""

import errno
import fcntl
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from grouphead_service.agent import keeper

_MODULE = "grouphead.process.preloaded"

# A library that started its threads here would lack them after the fork.
_SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "GRPC_ENABLE_FORK_SUPPORT": "0",
}
_READ_AT_START = ("PYTHON", "LD_")
_LONGEST_REQUEST = 1 << 17
_MOST_DESCRIPTORS = 8
_SECONDS_TO_END = 1.0


class ForkServer:
    """The side of the process that started the server."""

    def __init__(self, connection: socket.socket, environment: Mapping[str, str]) -> None:
        self._connection, self._fixed = connection, _read_at_start(environment)
        self.is_used = False

    def request(
        self, environment: Mapping[str, str], leftovers: str, descriptors: Mapping[int, int]
    ) -> bool:
        """Whether it was sent. `descriptors` has ours by their numbers in the keeper."""
        if _read_at_start(environment) != self._fixed:
            return False
        with suppress(OSError):
            send(self._connection, environment, os.getcwd(), leftovers, descriptors)  # noqa: PTH109
            self.is_used = True
            return True
        return False


def send(
    connection: socket.socket,
    environment: Mapping[str, str],
    folder: str,
    leftovers: str,
    descriptors: Mapping[int, int],
    command: Sequence[str] = (),
) -> None:
    request = json.dumps([dict(environment), folder, leftovers, list(descriptors), command])
    if len(request) > _LONGEST_REQUEST:
        raise OSError(errno.E2BIG, "its environment is too large")
    socket.send_fds(connection, [request.encode()], list(descriptors.values()))


def sandboxed_command(descriptor: int, account: str) -> list[str]:
    """This server sends one byte when it is ready."""
    return [sys.executable, "-P", "-m", __name__, str(descriptor), "--as", account]


@contextmanager
def running_fork_server() -> Iterator[ForkServer | None]:
    """Only Linux's libraries bear a fork that no exec follows."""
    if sys.platform != "linux":
        yield None
        return
    environment = {k: v for k, v in os.environ.items() if k != "GROUPHEAD_TOKEN"} | _SETTINGS
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        process = None
        with theirs, suppress(OSError):
            process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(theirs.fileno()), _MODULE],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        if process is None:
            yield None
            return
        ours.setblocking(False)
        server = ForkServer(ours, environment)
        try:
            yield server
        finally:
            ours.shutdown(socket.SHUT_RDWR)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_END if server.is_used else 0)
            process.kill()
            process.wait()


def _read_at_start(environment: Mapping[str, str]) -> dict[str, str]:
    """What no running interpreter can take in. A net's builder may have changed it."""
    return {key: value for key, value in environment.items() if key.startswith(_READ_AT_START)}


def _serve(connection: socket.socket) -> None:
    """Returns only in a worker."""
    # A SIGTERM to every process of the job is for the workers to act on.
    signal.signal(signal.SIGTERM, lambda *_: None)
    while True:
        request, received, _, _ = socket.recv_fds(connection, _LONGEST_REQUEST, _MOST_DESCRIPTORS)
        if not request:
            break
        # A lock that another thread held would stay locked for ever in the child.
        if len(os.listdir("/proc/self/task")) == 1 and os.fork() == 0:  # noqa: PTH208
            connection.close()
            _fork_worker(request, received)
            return
        for descriptor in received:
            os.close(descriptor)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)


def _fork_worker(request: bytes, received: list[int]) -> None:
    environment, folder, leftovers, numbers, command = json.loads(request)
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    _renumber(dict(zip(numbers, received, strict=True)))
    keeper.adopt_orphans()
    keeper.tell(os.getpid())
    if pid := os.fork():
        keeper.watch(pid, leftovers)
        with suppress(BrokenPipeError):
            os.write(1, b".")
        os._exit(0)
    keeper.die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _renumber({0: os.open(os.devnull, os.O_RDONLY), 1: os.dup(2)})
    if command:
        os.execve(command[0], command, keeper.unpacked(environment))


def _renumber(descriptors: Mapping[int, int]) -> None:
    """One may have the number that another is to get, so all are first moved out of the way."""
    above = max(descriptors) + 1
    moved = {new: fcntl.fcntl(old, fcntl.F_DUPFD, above) for new, old in descriptors.items()}
    for old in descriptors.values():
        os.close(old)
    for new, old in moved.items():
        os.dup2(old, new)
        os.close(old)


def _serve_sandbox(descriptor: int, account: str) -> None:
    # One that led to a folder outside would be a way round every mount.
    os.closerange(3, descriptor)
    os.closerange(descriptor + 1, os.sysconf("SC_OPEN_MAX"))
    if identity := keeper.as_account(account):
        os.setgroups(identity["extra_groups"])
        os.setgid(identity["group"])
        os.setuid(identity["user"])
    connection = socket.socket(fileno=descriptor)
    connection.send(b".")
    _serve(connection)


def _main(descriptor: str, name: str, account: str = "") -> None:
    if name == "--as":
        _serve_sandbox(int(descriptor), account)
    # Imports make little garbage, and a collector that never visits them leaves their pages shared.
    gc.disable()
    module = importlib.import_module(name)
    gc.freeze()
    gc.enable()
    _serve(socket.socket(fileno=int(descriptor)))
    module.run()


if __name__ == "__main__":
    _main(*sys.argv[1:])
