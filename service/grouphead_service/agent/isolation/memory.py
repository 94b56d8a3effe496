"""Holds a job to its `host_memory`, by watching all of its processes on this host."""

import asyncio
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from grouphead_service.agent.isolation.sandbox import Sandbox

_FASTEST_GROWTH = 8 << 30
"""Bytes in a second. The next look comes before a job that grows so fast could pass its limit."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
_FIELD = re.compile(rb"^(\w+):\s+(\d+) kB$", re.MULTILINE)


class MemoryLimit:
    """`excess` is what the job held when it was killed, and None until then."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.excess: int | None = None
        self._roots: list[psutil.Process] = []
        self._processes: list[psutil.Process] = []
        self._listed = 0.0

    def add(self, pid: int) -> None:
        """The process's keeper adopts its orphans, and so has all that it starts below itself."""
        with suppress(psutil.Error):
            if keeper := psutil.Process(pid).parent():
                self._roots.append(keeper)
                self._listed = 0.0

    async def enforce(self, sandbox: "Sandbox | None") -> None:
        """Returns once it has killed the job."""
        listed = sandbox.processes if sandbox else self._descendants
        shared_bytes = sandbox.shared_bytes if sandbox else lambda: 0
        while True:
            began = time.monotonic()
            used = await asyncio.to_thread(self._measure, listed, shared_bytes)
            if used > self.limit:
                break
            pause = min(max((self.limit - used) / _FASTEST_GROWTH, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            await asyncio.sleep(max(pause, time.monotonic() - began))
        self.excess = used
        for process in listed():
            with suppress(psutil.Error):
                process.kill()

    def _descendants(self) -> list[psutil.Process]:
        found = []
        for root in self._roots[:]:
            with suppress(psutil.Error):
                found += root.children(recursive=True)
        return found

    def _measure(
        self, listed: Callable[[], list[psutil.Process]], shared: Callable[[], int]
    ) -> int:
        if (now := time.monotonic()) - self._listed >= _LONGEST_PAUSE:
            self._listed = now
            self._processes = listed()
        return memory_in_use([each.pid for each in self._processes], shared(), self.limit)


def memory_in_use(pids: Sequence[int], shared_bytes: int = 0, enough: int = 0) -> int:
    """Without pages of files, which the kernel can drop. A page that several share counts once.

    That takes a walk of their page tables, which is spared if a cruder sum is `enough` or less.
    """
    if sys.platform != "linux":
        return sum(map(_resident, pids))
    crude = {
        pid: _read(pid, "status", b"RssAnon", b"VmSwap", b"RssShmem") or (0, 0) for pid in pids
    }
    if (most := _total(crude.values(), shared_bytes)) <= enough:
        return most
    # A process can forbid the walk, and then counts in full.
    exact = [
        _read(pid, "smaps_rollup", b"Pss_Anon", b"SwapPss", b"Pss_Shmem") or crude[pid]
        for pid in pids
    ]
    return _total(exact, shared_bytes)


def _total(uses: Iterable[tuple[int, int]], shared_bytes: int) -> int:
    uses = list(uses)
    return sum(own for own, _ in uses) + max(sum(shared for _, shared in uses), shared_bytes)


def _read(pid: int, file: str, own: bytes, swapped: bytes, shared: bytes) -> tuple[int, int] | None:
    """A process's own bytes and its shared ones, or None if the kernel does not say."""
    try:
        text = Path(f"/proc/{pid}/{file}").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return 0, 0
    except OSError:
        return None
    sizes = {name: int(size) << 10 for name, size in _FIELD.findall(text)}
    return (sizes[own] + sizes.get(swapped, 0), sizes.get(shared, 0)) if own in sizes else None


def _resident(pid: int) -> int:
    with suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0
