"""What the ranks and their hub say to each other, in lines of JSON that are checked on arrival."""

import asyncio
import hmac
import os
import socket
import weakref
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, Field, TypeAdapter

HANDSHAKE_SECONDS = 10.0

LINE_ERRORS = (OSError, EOFError, ValueError)
"""A line has broken or timed out, or the other end is not one of ours."""

# A host that loses its power or its cable closes no socket. These give it up after 30 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}


class Greeting(BaseModel):
    """`group` is new each time that rank 0 starts."""

    kind: Literal["grouphead-hub-1"] = "grouphead-hub-1"
    group: str = Field(pattern=r"^[0-9a-f]{16}$")
    challenge: str


class Applicant(BaseModel):
    """`job` has what all ranks must have been given alike, by the name that the user knows.

    Ranks with one `host` can share memory, and those that also have the same `cores` share those.
    """

    rank: int
    job: dict[str, str]
    host_name: str
    host: str
    cores: str
    agent: str
    restarts: int


class Hello(BaseModel):
    kind: Literal["hello"] = "hello"
    applicant: Applicant
    challenge: str
    proof: str


class Admission(BaseModel):
    kind: Literal["admission"] = "admission"
    proof: str


class Refusal(BaseModel):
    kind: Literal["refusal"] = "refusal"
    cause: Literal["token", "input", "for now"]
    text: str


class Seat(BaseModel):
    """A rank's place, once all have come.

    `host_sizes` counts the neighbours in each unbroken run of ranks, and this rank is in number
    `host`. `peers` are addresses of other hosts. `restarts` is the most that any rank has had.
    """

    kind: Literal["seat"] = "seat"
    group: str = Field(pattern=r"^[0-9a-f]{16}$")
    host_sizes: list[int] = [1]
    host: int = 0
    local_rank: int = 0
    local_size: int = 1
    core_sharers: int = 1
    peers: list[str] = []
    agents: list[str]
    restarts: int


class Absence(BaseModel):
    """A rank has waited long enough, and the hub then tells every rank who has not come."""

    kind: Literal["absence"] = "absence"
    text: str = ""


class Keys(BaseModel):
    """One of PMI's barriers: a rank's new keys, and in answer those of all."""

    kind: Literal["keys"] = "keys"
    keys: dict[str, str]


class Ending(BaseModel):
    """A rank's `Failure` message, in hex. The hub passes the first on to every rank."""

    kind: Literal["ending"] = "ending"
    failure: str = Field(pattern=r"^([0-9a-f]{2})*$")


class Farewell(BaseModel):
    kind: Literal["farewell"] = "farewell"


Message = Greeting | Hello | Admission | Refusal | Seat | Absence | Keys | Ending | Farewell

_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])
_Expected = TypeVar("_Expected", bound=Message)

_sockets: weakref.WeakSet[asyncio.BaseTransport] = weakref.WeakSet()


class Line:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.peer = str((writer.get_extra_info("peername") or [""])[0]).removeprefix("::ffff:")
        _sockets.add(writer.transport)
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(message.model_dump_json().encode() + b"\n")

    async def receive(self) -> Message:
        if not (line := await self._reader.readline()):
            raise EOFError
        return _MESSAGE.validate_json(line)

    async def expect(self, kind: type[_Expected]) -> _Expected:
        if not isinstance(message := await self.receive(), kind):
            raise ValueError(f"expected {kind.__name__}")
        return message

    def close(self) -> None:
        self._writer.close()


def proof(token: str, role: Literal["hub", "rank"], challenge: str) -> str:
    """Shows the token to be known without giving it away. The role keeps it from being echoed."""
    return hmac.new(os.fsencode(token), f"{role} {challenge}".encode(), "sha256").hexdigest()


def is_proven(given: str, token: str, role: Literal["hub", "rank"], challenge: str) -> bool:
    return hmac.compare_digest(given.encode(), proof(token, role, challenge).encode())


def _hang_up_in_child() -> None:
    """A child that a layer forks would keep a dead rank's lines open, and so hide its death."""
    for transport in _sockets:
        if (descriptor := transport.get_extra_info("socket").fileno()) >= 0:
            with open(os.devnull) as nothing:  # noqa: PTH123
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _sockets.clear()


os.register_at_fork(after_in_child=_hang_up_in_child)
