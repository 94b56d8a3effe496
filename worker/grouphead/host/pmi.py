"""MPI's start-up with no mpiexec: a PMI-1 server for each rank, on a socket that it inherits."""

import asyncio
import itertools
import os
import secrets
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

from grouphead.host.links import LOOPBACK, mpi_settings

Exchange = Callable[[int, Mapping[str, str]], Awaitable[Mapping[str, str]]]
"""Given a barrier's number and one rank's new keys, waits for all ranks and returns theirs."""

_VALUE_BYTES = 1024
"""MPICH silently cuts a value off to fit this, with its closing zero."""


@dataclass(frozen=True)
class MpiWorld:
    """The ranks of an attempt as one host sees them: so many on each host, in order.

    The name is fresh each time: MPICH hangs if it meets the shared memory of a killed namesake.
    """

    host_sizes: Sequence[int]
    interface: str = LOOPBACK
    name: str = field(default_factory=lambda: f"grouphead-{secrets.token_hex(8)}")

    @property
    def size(self) -> int:
        return sum(self.host_sizes)

    @property
    def mapping(self) -> str:
        """Ranks on one host talk through shared memory, and the others through the network."""
        runs, host = [], 0
        for size, hosts in itertools.groupby(self.host_sizes):
            count = len(list(hosts))
            runs.append(f"({host},{count},{size})")
            host += count
        return f"(vector,{','.join(runs)})"

    def environment(self, rank: int, descriptor: int) -> dict[str, str]:
        """What a rank needs beyond the variables of this process."""
        place = {"PMI_FD": str(descriptor), "PMI_RANK": str(rank), "PMI_SIZE": str(self.size)}
        local = [size for size in self.host_sizes for _ in range(size)][rank]
        return mpi_settings(os.environ, local, self.size, self.interface) | place

    @property
    def shared_memory(self) -> str:
        """A pattern for the files that MPICH leaves if killed. They bear the name's FNV-1a hash."""
        code = 0x811C9DC5
        for byte in self.name.encode():
            code = (code ^ byte) * 0x01000193 & 0xFFFFFFFF
        return f"/dev/shm/mpich_*_{code:x}_*"


class PmiServer:
    """Answers one rank's lines of `cmd=NAME key=value ...`."""

    def __init__(self, world: MpiWorld, exchange: Exchange) -> None:
        self._world = world
        self._exchange = exchange
        # Without the mapping, the ranks find their neighbours by comparing host names.
        fits = len(world.mapping) < _VALUE_BYTES
        self._keys = {"PMI_process_mapping": world.mapping} if fits else {}
        self._unshared: dict[str, str] = {}
        self._barriers = itertools.count()

    async def serve(self, connection: socket.socket) -> None:
        """Returns when the rank hangs up, or aborts."""
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        with closing(writer), suppress(ConnectionError):
            async for line in reader:
                words = (word.partition("=") for word in line.decode(errors="replace").split())
                answer = await self._answer({key: value for key, _, value in words})
                if answer is None:
                    return
                writer.write(f"cmd={answer}\n".encode())

    async def _answer(self, request: Mapping[str, str]) -> str | None:
        match request:
            case {"cmd": "init"}:
                return "response_to_init pmi_version=1 pmi_subversion=1 rc=0"
            case {"cmd": "get_maxes"}:
                return f"maxes kvsname_max=256 keylen_max=64 vallen_max={_VALUE_BYTES} rc=0"
            case {"cmd": "get_appnum"}:
                return "appnum appnum=0 rc=0"
            case {"cmd": "get_universe_size"}:
                return f"universe_size size={self._world.size} rc=0"
            case {"cmd": "get_my_kvsname"}:
                return f"my_kvsname kvsname={self._world.name} rc=0"
            case {"cmd": "put", "key": key, "value": value}:
                self._keys[key] = self._unshared[key] = value
                return "put_result rc=0"
            case {"cmd": "get", "key": key} if key in self._keys:
                return f"get_result rc=0 value={self._keys[key]}"
            case {"cmd": "get"}:
                return "get_result rc=1 msg=key_not_found"
            case {"cmd": "barrier_in"}:
                unshared, self._unshared = self._unshared, {}
                self._keys.update(await self._exchange(next(self._barriers), unshared))
                return "barrier_out rc=0"
            case {"cmd": "finalize"}:
                return "finalize_ack rc=0"
            case _:
                return None
