"""Rank 0's server. It admits the ranks, relays MPI's start-up, and tells all of the first failure.

It listens only until every rank has come, so a restarted rank never meets a group that has begun.
"""

import asyncio
import itertools
import logging
import secrets
import socket
from collections.abc import Sequence
from contextlib import closing, suppress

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
    Message,
    Refusal,
    Seat,
    is_proven,
    proof,
)
from grouphead_api.v1 import jobs_pb2

_LOG = logging.getLogger("grouphead")

_LONGEST_LINE = 1 << 20
_MOST_NAMED = 10


class Hub:
    """`own` is rank 0, whose job the others must have. It joins through a line as they do."""

    def __init__(self, own: Applicant, size: int, token: str) -> None:
        self.group = secrets.token_hex(8)
        self.all_have_left = asyncio.Event()
        self._own, self._size, self._token = own, size, token
        self._members: dict[int, tuple[Applicant, Line]] = {}
        self._keys: dict[int, dict[str, str]] = {}
        self._refusals: list[str] = []
        self._has_begun = self._has_ended = False

    async def listen(self, loopback: str | None, port: int) -> int:
        """On that address, or else on all. Gives the port."""
        if loopback is not None:
            family = socket.AF_INET6 if ":" in loopback else socket.AF_INET
            listener = socket.create_server((loopback, port), family=family)
        elif socket.has_dualstack_ipv6():
            listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        else:
            listener = socket.create_server(("", port))
        self._server = await asyncio.start_server(
            self._serve, sock=listener, limit=_LONGEST_LINE, backlog=socket.SOMAXCONN
        )
        return int(listener.getsockname()[1])

    def close(self) -> None:
        self._server.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Python 3.11 logs a handler that ends by being cancelled.
        with closing(writer), suppress(*LINE_ERRORS, asyncio.CancelledError):
            line, challenge = Line(reader, writer), secrets.token_hex(16)
            line.send(Greeting(group=self.group, challenge=challenge))
            hello = await asyncio.wait_for(line.expect(Hello), HANDSHAKE_SECONDS)
            if refusal := self._refusal(hello, challenge):
                line.send(refusal)
                self._note(f"a process at {line.peer} was turned away: {refusal.text}")
                return
            line.send(Admission(proof=proof(self._token, "hub", hello.challenge)))
            await self._attend(hello.applicant, line)

    def _refusal(self, hello: Hello, challenge: str) -> Refusal | None:
        new = hello.applicant
        if not is_proven(hello.proof, self._token, "rank", challenge):
            text = "its token is not rank 0's; give every rank the same GROUPHEAD_TOKEN, or none"
            return Refusal(cause="token", text=text)
        for name, ours in self._own.job.items():
            if (theirs := new.job.get(name, "")) != ours:
                text = (
                    f"its {name} is {theirs[:300]!r}, but rank 0's is {ours[:300]!r}; give all of "
                    "a job's ranks the same, and give each job a MASTER_PORT of its own"
                )
                return Refusal(cause="input", text=text)
        if not 0 <= new.rank < self._size:
            return Refusal(cause="input", text=f"its RANK is not below WORLD_SIZE {self._size}")
        if self._has_begun or self._has_ended:
            return Refusal(cause="for now", text="the group is no longer open")
        if new.rank in self._members:
            holder = self._members[new.rank][0]
            text = (
                f"a process on {holder.host_name[:300]!r} is rank {new.rank} already; give each "
                "process a RANK of its own, and each job a MASTER_PORT of its own"
            )
            # A holder elsewhere may be this rank's forerunner, on a host that has just gone.
            return Refusal(cause="input" if holder.host == new.host else "for now", text=text)
        return None

    def _note(self, text: str) -> None:
        if text not in self._refusals and len(self._refusals) < _MOST_NAMED:
            self._refusals.append(text)
            _LOG.warning(text)

    async def _attend(self, member: Applicant, line: Line) -> None:
        """A rank that goes before the group has begun leaves its place open for its restart."""
        self._members[member.rank] = member, line
        if len(self._members) == self._size:
            self._begin()
        try:
            while not isinstance(message := await line.receive(), Farewell):
                self._hear(member.rank, message)
        except LINE_ERRORS:
            if self._has_begun:
                self._end(lost(member.rank, member.host_name))
        finally:
            del self._members[member.rank]
            if self._has_begun and not self._members:
                self.all_have_left.set()

    def _begin(self) -> None:
        self._has_begun = True
        self._server.close()
        members, lines = zip(*(self._members[rank] for rank in range(self._size)), strict=True)
        addresses = [line.peer for line in lines]
        for rank, line in enumerate(lines):
            line.send(seat_of(rank, members, addresses, self.group))

    def _hear(self, rank: int, message: Message) -> None:
        match message:
            case Keys():
                self._keys[rank] = message.keys
                if len(self._keys) == self._size:
                    shared = dict(pair for each in self._keys.values() for pair in each.items())
                    self._keys.clear()
                    self._tell_all(Keys(keys=shared))
            case Absence() if not self._has_begun:
                absent = [str(each) for each in range(self._size) if each not in self._members]
                names = ", ".join(absent[:_MOST_NAMED]) + ", ..." * (len(absent) > _MOST_NAMED)
                self._end(Absence(text=f"rank(s) {names} of {self._size} did not come"))
            case Ending() if self._has_begun:
                self._end(message)

    def _end(self, message: Message) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._server.close()
            self._tell_all(message)

    def _tell_all(self, message: Message) -> None:
        # Rank 0 may exit as soon as it has heard.
        for rank in sorted(self._members, reverse=True):
            self._members[rank][1].send(message)


def lost(rank: int, host: str) -> Ending:
    failure = jobs_pb2.Failure(
        kind=jobs_pb2.FAILURE_KIND_LOST,
        rank=rank,
        device=host,
        message=f"it was killed or has crashed, or the link to {host} has broken",
    )
    return Ending(failure=failure.SerializeToString().hex())


def seat_of(rank: int, members: Sequence[Applicant], addresses: Sequence[str], group: str) -> Seat:
    own = members[rank]
    runs = [len(list(run)) for _, run in itertools.groupby(each.host for each in members)]
    neighbours = [each for each in members if each.host == own.host]
    elsewhere = (at for each, at in zip(members, addresses, strict=True) if each.host != own.host)
    return Seat(
        group=group,
        host_sizes=runs,
        host=sum(end <= rank for end in itertools.accumulate(runs)),
        local_rank=neighbours.index(own),
        local_size=len(neighbours),
        core_sharers=sum(each.cores == own.cores for each in neighbours),
        peers=list(dict.fromkeys(elsewhere)),
        agents=sorted({each.agent for each in members} - {""}),
        restarts=max(each.restarts for each in members),
    )
