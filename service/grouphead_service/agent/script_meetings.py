"""Keeps the ranks of a script in step, and finds the one cause if they part.

Whatever the ranks must do together is a meeting, and so is a process's end. They are on one path
for as long as their meetings match. It knows nothing of processes or sockets.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_GRACE_SECONDS = 5.0
"""How long the others have to fail in the same way, which is then the script's own affair."""

_NOTICE_SECONDS = 120.0


@dataclass
class Arrival:
    """`doing` follows "worker N". A rank that has failed gives a `report`."""

    doing: str
    value: Any = None
    begins: bool = False
    report: str | None = None
    answer: "asyncio.Future[list[Any]]" = field(default_factory=asyncio.Future)


class Meetings:
    """`failure` gets the first cause for which all ranks must end."""

    def __init__(self, size: int, notice: Callable[[str], object]) -> None:
        self.failure: asyncio.Future[str] = asyncio.Future()
        self._notice = notice
        self._waiting: list[deque[Arrival]] = [deque() for _ in range(size)]
        self._is_inside = [False] * size
        self._saves: list[Counter[str]] = [Counter() for _ in range(size)]
        self._leader_moved = asyncio.Event()
        self._timers: list[asyncio.TimerHandle] = []

    def fail(self, cause: str) -> None:
        if not self.failure.done():
            self.failure.set_result(cause.rstrip())

    def arrive(self, rank: int, arrival: Arrival) -> None:
        self._waiting[rank].append(arrival)
        self._is_inside[rank] = False
        if rank == 0:
            self._leader_moved.set()
        later = asyncio.get_running_loop().call_later
        if arrival.report is not None:
            timer = later(_GRACE_SECONDS, self.fail, _reported(rank, arrival))
            arrival.answer.add_done_callback(lambda _: timer.cancel())
        if arrival.begins and not self._timers:
            self._timers.append(later(_NOTICE_SECONDS, self._tell_of_wait, rank, arrival))
        while all(self._waiting):
            self._meet([each.popleft() for each in self._waiting])

    def leave(self, rank: int, arrival: Arrival) -> None:
        """A process has ended. In the middle of a step, the others would wait for ever."""
        if self._is_inside[rank]:
            self.fail(
                f"worker {rank} {arrival.doing} in the middle of a solver's work\n"
                + (arrival.report or "")
            )
        self.arrive(rank, arrival)

    async def saved(self, rank: int, path: str) -> None:
        """Returns once rank 0 has saved this path as often, or has gone on to a meeting."""
        self._saves[rank][path] += 1
        if rank == 0:
            self._leader_moved.set()
        while self._saves[0][path] < self._saves[rank][path] and not self._waiting[0]:
            self._leader_moved.clear()
            await self._leader_moved.wait()

    def _meet(self, arrivals: list[Arrival]) -> None:
        while self._timers:
            self._timers.pop().cancel()
        first = arrivals[0]
        if odd := [rank for rank, each in enumerate(arrivals) if each.doing != first.doing]:
            reports = [_reported(*each) for each in enumerate(arrivals) if each[1].report]
            self.fail(
                reports[0]
                if reports
                else f"the workers have taken different paths: worker 0 {first.doing}, but worker "
                f"{odd[0]} {arrivals[odd[0]].doing}; the script must make the same calls of its "
                "solvers on each, so it cannot decide them by the clock, by a file that it writes "
                "or by a blob inside the net"
            )
            return
        self._is_inside = [first.begins] * len(arrivals)
        for counts in self._saves:
            counts.clear()
        for each in arrivals:
            each.answer.set_result([other.value for other in arrivals])

    def _tell_of_wait(self, rank: int, arrival: Arrival) -> None:
        late = next(other for other, waiting in enumerate(self._waiting) if not waiting)
        self._notice(
            f"worker {rank} {arrival.doing}, and has waited {_NOTICE_SECONDS:g} s for worker "
            f"{late} to get there. It keeps waiting."
        )


def _reported(rank: int, arrival: Arrival) -> str:
    return f"worker {rank} {arrival.doing}\n{arrival.report}"
