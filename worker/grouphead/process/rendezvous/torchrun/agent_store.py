"""The little of PyTorch's TCPStore protocol that it takes to leave one value and read it.

torchrun's agent keeps such a store on MASTER_PORT. See torch/csrc/distributed/c10d/TCPStore.cpp.
"""

import asyncio
import struct

_VALIDATE, _SET, _GET, _CHECK = b"\0", b"\1", b"\3", b"\5"
_MAGIC = struct.pack("=I", 0x3C85F7CE)
_READY = b"\0"
_LENGTH = struct.Struct("=Q")
_LONGEST_VALUE = 1024


class AgentStore:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        writer.write(_VALIDATE + _MAGIC)

    async def set(self, key: bytes, value: bytes) -> None:
        """The store does not answer this, so the value is read back."""
        self._writer.write(_SET + _sized(key) + _sized(value))
        if await self.get(key) != value:
            raise ValueError("the store has not kept the value")

    async def get(self, key: bytes) -> bytes | None:
        self._writer.write(_CHECK + _LENGTH.pack(1) + _sized(key))
        if await self._reader.readexactly(1) != _READY:
            return None
        self._writer.write(_GET + _sized(key))
        (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
        if length > _LONGEST_VALUE:
            raise ValueError("the store's value is too long")
        return await self._reader.readexactly(length)


def _sized(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data
