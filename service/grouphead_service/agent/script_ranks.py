"""Starts the ranks of `grouphead python`, and sees them all to one end.

Rank 0 has the terminal and the signals, as the script would under `python`. The others print to
files, of which the end is shown if they fail.
"""

import asyncio
import json
import os
import queue
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from grouphead.errors import TrainingError
from grouphead.host.devices import HostDevice
from grouphead.host.environment import worker_environment
from grouphead.host.links import mpi_settings
from grouphead.host.pmi import MpiWorld, PmiServer
from grouphead.host.scripts import ScriptPlace
from grouphead_service.agent import keeper
from grouphead_service.agent.process import describe_exit
from grouphead_service.agent.script_meetings import Arrival, Meetings

_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_GREETING_BYTES = 20
_TAIL_BYTES = 8 << 10
_TRACEBACK = "Traceback (most recent call last)"


def run_script(
    words: Sequence[str], devices: Sequence[HostDevice], notice: Callable[[str], object]
) -> int:
    """Runs `python WORDS` for each device, and gives rank 0's return code. Nothing outlives it."""
    keeper.adopt_orphans()
    # Each thread that starts from now on leaves these to the one that waits for them.
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    with tempfile.TemporaryDirectory(prefix="grouphead-script-") as folder:

        async def run() -> int:
            return await _Ranks(words, devices, Path(folder), notice).run()

        return asyncio.run(run())


class _Ranks:
    def __init__(
        self,
        words: Sequence[str],
        devices: Sequence[HostDevice],
        folder: Path,
        notice: Callable[[str], object],
    ) -> None:
        self._words, self._devices, self._folder = words, devices, folder
        self._meetings = Meetings(len(devices), notice)
        self._loop = asyncio.get_running_loop()
        self._outcome: asyncio.Future[int] = asyncio.Future()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._codes: dict[int, int] = {}
        # A socket's path may have only about 100 bytes, however long TMPDIR is.
        self._address = f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_RDONLY)}/socket"
        self._seed = secrets.randbits(62)
        self._stdin = _SharedInput(len(devices))
        self._has_terminal = _has_terminal()
        self._is_interrupted = False
        self._worlds: list[MpiWorld] = []
        self._joins = [0] * len(devices)
        self._barriers: dict[tuple[int, int], tuple[dict[str, str], asyncio.Barrier]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> int:
        failure = self._meetings.failure
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._address)
            listener.listen()
            listener.setblocking(False)
            self._tasks.add(asyncio.create_task(self._accept(listener)))
            try:
                self._start(0)
                threading.Thread(target=self._pass_signals_on, daemon=True).start()
                ends: list[asyncio.Future[Any]] = [self._outcome, failure]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for process in self._processes:
                    process.kill()
                keeper.end_descendants()
                for world in self._worlds:
                    keeper.remove_leftovers(world.shared_memory)
        if failure.done():
            raise TrainingError(failure.result())
        return self._outcome.result()

    def _start(self, rank: int) -> None:
        scratch = self._folder / f"tmp-{rank}"
        place = ScriptPlace(
            rank=rank,
            size=len(self._devices),
            gpu=self._devices[rank].uuid or "",
            address=self._address,
            seed=self._seed,
            scratch=str(scratch),
            command_pid=os.getpid(),
        )
        environment = worker_environment(os.environ, self._devices, rank, None)
        environment |= place.variables() | mpi_settings(os.environ, place.size, place.size)
        # So that a set of strings has one order on all ranks.
        if environment.get("PYTHONHASHSEED", "random") == "random":
            environment["PYTHONHASHSEED"] = str(self._seed % 2**32)
        if rank:
            scratch.mkdir()
            environment["TMPDIR"] = str(scratch)
        with self._log(rank).open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, *self._words],
                env=environment,
                stdin=self._stdin.kind(rank),
                stdout=subprocess.DEVNULL if rank else None,
                stderr=log if rank else None,
                process_group=None if rank == 0 and self._has_terminal else 0,
                preexec_fn=_in_rank,
            )
        self._processes.append(process)
        if process.stdin is not None:
            self._stdin.feed(rank, process.stdin)

        def wait() -> None:
            code = process.wait()
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._exited, rank, code)

        threading.Thread(target=wait, daemon=True).start()

    def _start_others(self) -> None:
        """They come second, and so find the folders and caches that the script makes at first."""
        for rank in range(len(self._processes), len(self._devices)):
            self._start(rank)

    def _exited(self, rank: int, code: int) -> None:
        if self._outcome.done():
            return
        self._codes[rank] = code
        if rank == 0 and (code or self._is_interrupted):
            self._outcome.set_result(code)
            return
        tail = self._tail(rank)
        has_crashed = code < 0 or (code > 0 and _TRACEBACK in tail)
        arrival = Arrival(describe_exit(code), report=tail if has_crashed else None)
        if self._is_interrupted and code == -signal.SIGINT:
            arrival.report = None  # Rank 0 may take its time to save its work.
        self._meetings.leave(rank, arrival)
        self._start_others()
        if len(self._codes) == len(self._devices):
            self._outcome.set_result(0)

    def _pass_signals_on(self) -> None:
        while True:
            received = signal.sigwaitinfo(_SIGNALS)
            self._is_interrupted |= received.si_signo in (signal.SIGINT, signal.SIGTERM)
            # What the terminal sends reaches rank 0 by itself.
            if received.si_pid or not self._has_terminal:
                self._processes[0].send_signal(received.si_signo)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            connection, _ = await self._loop.sock_accept(listener)
            task = asyncio.create_task(self._serve(connection))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(ConnectionError):
            if not (greeting := await self._loop.sock_recv(connection, _GREETING_BYTES)):
                return
            purpose, rank, is_child = greeting.split()
            self._start_others()
            if purpose == b"pmi":
                await self._serve_pmi(int(rank), connection)
            else:
                await self._serve_meetings(int(rank), connection, is_child == b"1")

    async def _serve_meetings(self, rank: int, connection: socket.socket, is_child: bool) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=connection, limit=1 << 26)
        meetings, has_met = self._meetings, False
        with closing(writer), suppress(ConnectionError):
            async for line in reader:
                message, answer = json.loads(line), None
                if "fail" in message:
                    meetings.fail(f"worker {rank} failed in a solver's work\n{message['fail']}")
                    await self._outcome
                elif "saved" in message:
                    await meetings.saved(rank, message["saved"])
                else:
                    arrival, has_met = Arrival(message.pop("meet"), **message), True
                    meetings.arrive(rank, arrival)
                    answer = await arrival.answer
                writer.write(json.dumps(answer).encode() + b"\n")
        if is_child and has_met:
            tail = self._tail(rank)
            report = tail if _TRACEBACK in tail else None
            meetings.leave(rank, Arrival("ended the process that had its solver", report=report))

    async def _serve_pmi(self, rank: int, connection: socket.socket) -> None:
        """Each process that makes solvers forms a world of its own, with its like on the others."""
        number, self._joins[rank] = self._joins[rank], self._joins[rank] + 1
        if number == len(self._worlds):
            self._worlds.append(MpiWorld([len(self._devices)]))
        await PmiServer(self._worlds[number], partial(self._exchange, number)).serve(connection)

    async def _exchange(self, world: int, barrier: int, keys: Mapping[str, str]) -> dict[str, str]:
        shared, everyone = self._barriers.setdefault(
            (world, barrier), ({}, asyncio.Barrier(len(self._devices)))
        )
        shared.update(keys)
        await everyone.wait()
        return shared

    def _log(self, rank: int) -> Path:
        return self._folder / f"rank-{rank}.log"

    def _tail(self, rank: int) -> str:
        """From the last traceback on, if there is one."""
        with self._log(rank).open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            text = log.read().decode(errors="replace")
        text = text[max(text.rfind(_TRACEBACK), 0) :]
        if "\nFileExistsError" in text:
            text += "Every worker runs the script; make files only if caffe.solver_rank() == 0"
        return text


class _SharedInput:
    """Gives every rank a copy of stdin. A terminal is left to rank 0."""

    def __init__(self, size: int) -> None:
        self._is_terminal = os.isatty(0)
        self._queues: list[queue.Queue[bytes]] = [
            queue.Queue(maxsize=0 if rank else 1) for rank in range(size)
        ]
        if not self._is_terminal:
            threading.Thread(target=self._read, daemon=True).start()

    def kind(self, rank: int) -> int | None:
        if self._is_terminal:
            return subprocess.DEVNULL if rank else None
        return subprocess.PIPE

    def feed(self, rank: int, pipe: IO[bytes]) -> None:
        def write() -> None:
            with suppress(OSError), pipe:
                while piece := self._queues[rank].get():
                    pipe.write(piece)
                    pipe.flush()

        threading.Thread(target=write, daemon=True).start()

    def _read(self) -> None:
        piece = b"-"
        while piece:
            try:
                piece = os.read(0, 1 << 16)
            except OSError:  # As under nohup.
                piece = b""
            for each in self._queues:
                each.put(piece)


def _in_rank() -> None:
    keeper.die_with_parent()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True
