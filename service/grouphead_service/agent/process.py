"""One worker's process, which the agent holds through a keeper, and how it ended."""

import asyncio
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from grouphead.errors import SMALLER_SHARDS
from grouphead.host.limits import count_oom_kills, memory_limit
from grouphead_service.agent import fork_server, keeper
from grouphead_service.agent.fork_server import ForkServer
from grouphead_service.tasks import race

if TYPE_CHECKING:
    from grouphead_service.agent.isolation.sandbox import Sandbox

_KEEPER_SECONDS = 30.0
_FULL_SOCKET_SECONDS = 0.01
_TAIL_BYTES = 16 << 10
_TAIL_LINES = 40
_SIGKILLED = "was killed by SIGKILL; if nobody sent that, the host may have run out of memory"

_LOOK_SECONDS = 2.0
_DYING_SECONDS = 20.0
"""The count rises at the kill, and a large process then takes this long at most to go."""


@dataclass(frozen=True)
class ProcessSpec:
    """`descriptors` are inherited. `leftovers` matches the files to remove once it has ended.

    A `fork_server` has loaded what `command` would run. `variables` are the job's own, which its
    keeper must not be subject to.
    """

    command: Sequence[str]
    environment: Mapping[str, str]
    log: Path
    descriptors: Sequence[int] = ()
    leftovers: str = ""
    account: str = ""
    fork_server: ForkServer | None = None
    sandbox: "Sandbox | None" = None
    variables: Mapping[str, str] = field(default_factory=dict)

    @property
    def keepers_environment(self) -> Mapping[str, str]:
        packed = {keeper.VARIABLES: json.dumps(dict(self.variables))} if self.variables else {}
        return {**self.environment, **packed}


@dataclass(frozen=True)
class Exit:
    description: str
    log_tail: str = ""
    out_of_memory: bool = False
    bad_input: bool = False


@dataclass
class _ForkedKeeper:
    """As much of a process as is needed, for a keeper that is not our own child."""

    stdin: BinaryIO
    stdout: asyncio.StreamReader
    pid: int = 0
    returncode: int | None = None

    async def read_pid(self) -> None:
        self.pid = await _read_number(self.stdout) or 0

    async def wait(self) -> int:
        last = b""
        while more := await self.stdout.read(1024):
            last = more
        self.returncode = 0 if last.endswith(b".") else 1
        return self.returncode


async def run_process(
    spec: ProcessSpec, started: Callable[[int], object], kill: asyncio.Event
) -> Exit:
    """Returns once the process and all that it started are gone, and not sooner if cancelled."""
    with closing(OomWatch()) as memory:
        how = await _run(spec, started, kill)
        if how.description == _SIGKILLED and memory.has_just_killed and not kill.is_set():
            return Exit(_describe_oom_kill(), how.log_tail, True)
    return how


async def _run(spec: ProcessSpec, started: Callable[[int], object], kill: asyncio.Event) -> Exit:
    """The log stays open, since rank 0 may move it as it takes over an earlier run's folder."""
    with ExitStack() as stack:
        try:
            spec.log.parent.mkdir(exist_ok=True)
            log = stack.enter_context(spec.log.open("a+b"))
            log_start = log.tell()
            forked = await _fork_keeper(spec, log.fileno(), kill, stack)
            if forked is None and kill.is_set():
                return Exit("was not started")
            if forked is None and spec.sandbox is not None:
                return Exit("could not be started, since its sandbox has ended")
            process = forked or await _start_keeper(spec, log.fileno())
        except OSError as error:
            return Exit(f"could not be started: {error}")
        description = await _await_keeper(process, spec, started, kill)
        return Exit(description, _tail(log.fileno(), spec.log.name, log_start))


async def _await_keeper(
    process: asyncio.subprocess.Process | _ForkedKeeper,
    spec: ProcessSpec,
    started: Callable[[int], object],
    kill: asyncio.Event,
) -> str:
    assert process.stdin is not None
    assert process.stdout is not None
    lifeline = process.stdin
    order = asyncio.create_task(kill.wait())
    order.add_done_callback(lambda _: lifeline.close())
    try:
        pid = await _read_number(process.stdout)
        if pid and spec.sandbox is not None:
            pid = await asyncio.to_thread(spec.sandbox.host_pid, pid)
        if pid:
            started(pid)
        code = await _read_number(process.stdout)
    finally:
        order.cancel()
        # A worker that is stuck in a driver cannot be killed, and its keeper waits for it.
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), _KEEPER_SECONDS)
        # An id from within a sandbox means another process here. What is left ends with that.
        if process.returncode != 0 and spec.sandbox is None:
            _do_keepers_work(process.pid, spec.leftovers)
    return "lost its keeper process" if code is None else describe_exit(code)


async def _read_number(stream: asyncio.StreamReader) -> int | None:
    """A job can reach its keeper's pipe, and so anything may come."""
    with suppress(ValueError):
        return int(await stream.readline())
    return None


async def _fork_keeper(
    spec: ProcessSpec, log: int, kill: asyncio.Event, stack: ExitStack
) -> _ForkedKeeper | None:
    """A keeper that is forked after we have given up finds its stdin closed, and so ends."""
    if spec.sandbox is None and (spec.fork_server is None or spec.variables):
        return None
    with ExitStack() as theirs:
        their_stdin, stdin = _pipe(theirs, stack)
        stdout, their_stdout = _pipe(stack, theirs)
        descriptors = {0: their_stdin.fileno(), 1: their_stdout.fileno(), 2: log}
        descriptors |= {each: each for each in spec.descriptors}
        if not await _request_keeper(spec, descriptors, kill):
            return None
    forked = _ForkedKeeper(stdin, asyncio.StreamReader())
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(forked.stdout), stdout
    )
    stack.callback(transport.close)
    await race(forked.read_pid(), kill.wait())
    return forked if forked.pid else None


async def _request_keeper(
    spec: ProcessSpec, descriptors: Mapping[int, int], kill: asyncio.Event
) -> bool:
    if spec.sandbox is None:
        assert spec.fork_server is not None
        return spec.fork_server.request(spec.environment, spec.leftovers, descriptors)
    environment, connection = spec.keepers_environment, spec.sandbox.connection
    while not kill.is_set():
        with suppress(BlockingIOError):
            fork_server.send(connection, environment, ".", "", descriptors, spec.command)
            return True
        await asyncio.sleep(_FULL_SOCKET_SECONDS)
    return False


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[BinaryIO, BinaryIO]:
    """Each end is closed with its stack."""
    out, into = os.pipe()
    return reader.enter_context(os.fdopen(out, "rb", 0)), writer.enter_context(
        os.fdopen(into, "wb", 0)
    )


async def _start_keeper(spec: ProcessSpec, log: int) -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", keeper.__name__, spec.leftovers, spec.account),
        *spec.command,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=log,
        env=spec.keepers_environment,
        pass_fds=spec.descriptors,
        # Out of the terminal's reach: Ctrl-C is for `run`, which first asks for a checkpoint.
        start_new_session=True,
    )


def _do_keepers_work(group: int, leftovers: str) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    keeper.remove_leftovers(leftovers)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    if -code == signal.SIGKILL:
        return _SIGKILLED
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def _describe_oom_kill() -> str:
    if (limit := memory_limit()) is None:
        return "was killed because its host ran out of memory"
    return f"was killed because it ran out of memory: {limit}; raise that, or use {SMALLER_SHARDS}"


def _tail(log: int, name: str, start: int) -> str:
    try:
        tail = os.pread(log, _TAIL_BYTES, max(start, os.fstat(log).st_size - _TAIL_BYTES))
    except OSError:
        return ""
    lines = tail.decode(errors="replace").splitlines()
    return "\n".join([f"The end of {name}:", *lines[-_TAIL_LINES:]]) if lines else ""


class OomWatch:
    """Whether a SIGKILL came from the kernel, for want of memory. Only its count of those tells.

    It follows the count on the running loop, until it is closed.
    """

    def __init__(self) -> None:
        self._kills = count_oom_kills()
        self._last_kill: float | None = None
        self._following = asyncio.create_task(self._follow())

    @property
    def has_just_killed(self) -> bool:
        self._look()
        return self._last_kill is not None and time.monotonic() - self._last_kill < _DYING_SECONDS

    def close(self) -> None:
        self._following.cancel()

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            self._look()

    def _look(self) -> None:
        if (kills := count_oom_kills()) != self._kills:
            self._kills, self._last_kill = kills, time.monotonic()
