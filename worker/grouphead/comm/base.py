"""What the solver asks of a communicator, that of a lone worker, and small messages over any."""

from typing import Protocol

import numpy as np

from grouphead.backends.base import Array, Backend

_GATHERED_AT_ONCE = 1 << 22
"""Elements on the device, which a net may have all but filled, however many ranks there are."""


class Communicator(Protocol):
    """Collectives on float32 buffers of one back end, called inside its `activate`.

    All ranks make the same calls in the same order. A collective follows the work that the back end
    was given before it, and runs beside later work: leave its buffer alone until `wait`.
    """

    rank: int
    size: int

    def all_reduce(self, buffer: Array) -> None:
        """Starts to replace the buffer with its sum over the ranks, the same bits on each."""

    def all_reduce_bfloat16(self, buffer: Array) -> None:
        """As `all_reduce`, but terms and sums are rounded to bfloat16 before they travel."""

    def broadcast(self, buffer: Array) -> None:
        """Starts to replace the buffer with rank 0's."""

    def wait(self) -> None:
        """Puts the back end's later work after every collective that was started."""

    def close(self) -> None:
        """Leaves the group after a clean run. A rank that fails just exits."""


class SingleCommunicator:
    """With one rank, every collective leaves its buffer as it is."""

    rank = 0
    size = 1

    def all_reduce(self, buffer: Array) -> None:
        pass

    def all_reduce_bfloat16(self, buffer: Array) -> None:
        pass

    def broadcast(self, buffer: Array) -> None:
        pass

    def wait(self) -> None:
        pass

    def close(self) -> None:
        pass


def all_gather(message: bytes, communicator: Communicator, backend: Backend) -> list[bytes]:
    """Each rank's message, by rank. All must have one length. It waits for the device.

    It is made of the one collective that every communicator has.
    """
    if communicator.size == 1 or not message:
        return [message] * communicator.size
    # Two bytes are exact as a float32, and so is their sum with the other ranks' zeros.
    own = np.frombuffer(message + bytes(len(message) % 2), np.uint16)
    gathered = np.empty((communicator.size, own.size), np.uint16)
    width = _GATHERED_AT_ONCE // communicator.size
    for start in range(0, own.size, width):
        piece = gathered[:, start : start + width]
        rows = np.zeros(piece.shape, backend.dtype)
        rows[communicator.rank] = own[start : start + width]
        buffer = backend.allocate(rows.size)
        backend.upload(buffer, rows.reshape(-1))
        communicator.all_reduce(buffer)
        communicator.wait()
        piece[...] = backend.download(buffer).reshape(rows.shape)
    return [row.tobytes()[: len(message)] for row in gathered]


def any_rank(flag: bool, communicator: Communicator, backend: Backend) -> bool:
    return b"\1" in all_gather(bytes([flag]), communicator, backend)
