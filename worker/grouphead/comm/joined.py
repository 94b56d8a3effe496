"""The group that this process has joined, for the layers that examine it."""

from collections.abc import Callable
from dataclasses import dataclass

from grouphead.comm.base import Communicator

UNKNOWN = "what its own log names, with NCCL_DEBUG=INFO"


@dataclass(frozen=True)
class Group:
    """`transports` gives those that this rank has used so far, or none if they are not known."""

    communicator: Communicator
    library: str
    transports: Callable[[], list[str]]

    def describe(self) -> str:
        rank, size = self.communicator.rank, self.communicator.size
        found = ", ".join(self.transports()) or UNKNOWN
        return f"{self.library} connects rank {rank} of {size} through {found}"


group: Group | None = None
