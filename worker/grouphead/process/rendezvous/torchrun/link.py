"""A rank's line to the hub, on a thread of its own: how it finds it, and what it then hears.

Where MASTER_PORT is free, rank 0 listens there. Where torchrun's agent has it, rank 0 takes any
port and leaves its number in the agent's store. One worked out from MASTER_PORT could be taken.
"""

import asyncio
import errno
import ipaddress
import os
import secrets
import socket
import threading
import time
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from typing import Any, TypeVar

from grouphead.errors import InputError, LostRankError, TokenError
from grouphead.host.pmi import MpiWorld, PmiServer
from grouphead.process.rendezvous.torchrun.agent_store import AgentStore
from grouphead.process.rendezvous.torchrun.hub import Hub, lost
from grouphead.process.rendezvous.torchrun.messages import (
    HANDSHAKE_SECONDS,
    LINE_ERRORS,
    Absence,
    Admission,
    Applicant,
    Ending,
    Farewell,
    Greeting,
    Hello,
    Keys,
    Line,
    Refusal,
    Seat,
    is_proven,
    proof,
)
from grouphead.process.rendezvous.torchrun.variables import Torchrun
from grouphead_api.v1 import jobs_pb2

_Result = TypeVar("_Result")

_LOOK_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 1.0
_ANSWER_SECONDS = 5.0
_LONGEST_LINE = 64 << 20


class _NotYet(Exception):  # noqa: N818
    """Why rank 0 cannot be joined now."""


class HubLink:
    """Rank 0's runs the hub too. `verdict` gets the failure that ends the group, if one does."""

    def __init__(self, given: Torchrun, own: Applicant, token: str) -> None:
        self.verdict: Future[jobs_pb2.Failure] = Future()
        self.hub_address = ""
        self._given, self._own, self._token = given, own, token
        self._master = given.loopback or given.address
        # It has no count of restarts in it, since each node's agent keeps a count of its own.
        self._key = os.fsencode(f"/grouphead/{given.run_id}/hub")
        self._hub: Hub | None = None
        self._port = given.port
        self._line: Line | None = None
        self._obstacle = "nothing has answered"
        self._keys: asyncio.Queue[Keys] = asyncio.Queue()
        self._tasks: list[Future[None]] = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="hub", daemon=True)
        self._thread.start()

    def join(self, seconds: float, stop: threading.Event) -> Seat:
        """Waits until every rank has come. Nothing is worth saving yet, so a stop is immediate."""
        joining, deadline = self._start(self._join()), time.monotonic() + seconds
        while not wait([joining], _LOOK_SECONDS).done and time.monotonic() < deadline:
            if stop.is_set():
                joining.cancel()
                raise KeyboardInterrupt
        if not joining.done() and self._give_up():
            wait([joining], _ANSWER_SECONDS)
        if joining.cancel():
            raise LostRankError(
                f"rank {self._given.rank} could not join rank 0 by way of {self._place} within "
                f"{seconds:g} s: {self._obstacle}; check MASTER_ADDR, MASTER_PORT and rank 0's "
                "output, or raise --join-timeout"
            )
        seat = joining.result()
        self._tasks.append(self._start(self._listen()))
        return seat

    def serve_pmi(self, world: MpiWorld) -> int:
        """Gives the descriptor through which MPI is to start."""
        ours, theirs = socket.socketpair()
        self._pmi = os.dup(ours.fileno())
        self._tasks.append(self._start(PmiServer(world, self._exchange).serve(ours)))
        return theirs.detach()

    def report(self, failure: jobs_pb2.Failure) -> jobs_pb2.Failure | None:
        """Gives the group's first failure, or None if the hub does not answer."""
        assert self._line is not None
        ending = Ending(failure=failure.SerializeToString().hex())
        self._loop.call_soon_threadsafe(self._line.send, ending)
        return self.verdict.result() if wait([self.verdict], _ANSWER_SECONDS).done else None

    def leave(self) -> None:
        """Rank 0 stays until the others have gone, since MPI's ending needs the hub."""
        self._tasks[0].cancel()
        self._start(self._leave()).result()
        self.close()
        # MPICH takes leave of PMI as the process exits, when no thread of Python's runs any more.
        os.write(self._pmi, b"cmd=finalize_ack rc=0\n")

    def close(self) -> None:
        """Ends the thread. A rank that fails just exits."""

        async def cancel_all() -> None:
            if self._hub is not None:
                self._hub.close()
            if self._line is not None:
                self._line.close()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        self._start(cancel_all()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _give_up(self) -> bool:
        """True if there is a hub to tell, which then answers."""
        if line := self._line:
            self._loop.call_soon_threadsafe(line.send, Absence())
        return line is not None

    @property
    def _place(self) -> str:
        return f"port {self._given.port} of {self._given.address}"

    def _start(self, work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _join(self) -> Seat:
        if self._given.rank == 0:
            await self._open_hub()
        pause = _LOOK_SECONDS / 2
        while True:
            try:
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    self._line = await self._apply(*await self._find_hub())
                self._obstacle = "it has stopped answering"
                return await self._await_seat(self._line)
            except (_NotYet, *LINE_ERRORS) as error:
                if isinstance(error, InputError):
                    raise
                self._obstacle = _in_words(error)
            self._line = None
            await asyncio.sleep(pause := min(1.2 * pause, _LONGEST_PAUSE_SECONDS))

    async def _open_hub(self) -> None:
        given, hub = self._given, Hub(self._own, self._given.size, self._token)
        try:
            port = 0 if given.agent_holds_port else given.port
            self._port, self._hub = await hub.listen(given.loopback, port), hub
        except OSError as error:
            fix = "give each job a MASTER_PORT of its own"
            fix = fix if error.errno == errno.EADDRINUSE else "check MASTER_ADDR and MASTER_PORT"
            raise InputError(
                f"rank 0 cannot listen on {self._place}: {_in_words(error)}; {fix}"
            ) from None

    async def _find_hub(self) -> tuple[str, int, str | None]:
        """Its host and port, and the name of its group if that is known."""
        own_hub = self._hub and (self._given.loopback or "127.0.0.1", self._port, self._hub.group)
        if not self._given.agent_holds_port:
            return own_hub or (self._master, self._port, None)
        reader, writer = await asyncio.open_connection(self._master, self._given.port)
        with closing(writer):
            store = AgentStore(reader, writer)
            if own_hub:
                # MASTER_ADDR may pass on only that one port, as a Kubernetes Service does.
                host = writer.get_extra_info("sockname")[0]
                await store.set(self._key, f"{host} {self._port} {own_hub[2]}".encode())
                return own_hub
            if (found := await store.get(self._key)) is None:
                raise _NotYet("torchrun is there, but rank 0 has not started")
        host, port, group = found.decode().split()
        is_usable = not (self._given.loopback or ipaddress.ip_address(host).is_loopback)
        return host if is_usable else self._master, int(port) & 0xFFFF, group

    async def _apply(self, host: str, port: int, group: str | None) -> Line:
        line = Line(*await asyncio.open_connection(host, port, limit=_LONGEST_LINE))
        try:
            greeting, challenge = await line.expect(Greeting), secrets.token_hex(16)
            if group not in (None, greeting.group):
                raise _NotYet("rank 0 has not started again")
            shown = proof(self._token, "rank", greeting.challenge)
            line.send(Hello(applicant=self._own, challenge=challenge, proof=shown))
            self._check(await line.receive(), challenge)
        except BaseException:
            line.close()
            raise
        self.hub_address = line.peer
        return line

    def _check(self, answer: object, challenge: str) -> None:
        match answer:
            case Admission() if is_proven(answer.proof, self._token, "hub", challenge):
                return
            case Refusal(cause="for now"):
                raise _NotYet(answer.text)
            case Refusal():
                raise (TokenError if answer.cause == "token" else InputError)(
                    f"rank {self._given.rank} was turned away at {self._place}: {answer.text}"
                )
        raise TokenError(f"whatever listens at {self._place} does not have this rank's token")

    async def _await_seat(self, line: Line) -> Seat:
        try:
            match message := await line.receive():
                case Seat():
                    return message
                case Absence():
                    raise LostRankError(
                        f"{message.text} to {self._place} in time; see their output, or raise "
                        "--join-timeout"
                    )
            raise ValueError("expected a seat")
        except BaseException:
            line.close()
            raise

    async def _listen(self) -> None:
        assert self._line is not None
        try:
            while not isinstance(message := await self._line.receive(), Ending):
                if isinstance(message, Keys):
                    self._keys.put_nowait(message)
        except LINE_ERRORS:
            message = lost(0, self._given.address)
        self.verdict.set_result(jobs_pb2.Failure.FromString(bytes.fromhex(message.failure)))

    async def _exchange(self, barrier: int, keys: Mapping[str, str]) -> dict[str, str]:
        assert self._line is not None
        self._line.send(Keys(keys=dict(keys)))
        return (await self._keys.get()).keys

    async def _leave(self) -> None:
        assert self._line is not None
        self._line.send(Farewell())
        if self._hub is not None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._hub.all_have_left.wait(), _ANSWER_SECONDS)


def _in_words(error: Exception) -> str:
    match error:
        case _NotYet():
            return str(error)
        case socket.gaierror():
            return "that name is not known"
        case OSError(errno=int(number)):
            return os.strerror(number).lower()
        case TimeoutError():
            return "there is no answer, or none from a rank"
        case OSError() | EOFError():
            return "the connection was refused or closed"
    return "another program answers there"
