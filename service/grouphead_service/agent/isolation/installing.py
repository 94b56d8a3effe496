"""The agent's side of installing a job's packages. It never touches the environment itself."""

import asyncio
import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path

from grouphead.spec.units import format_duration
from grouphead_service.agent.isolation import packages as program
from grouphead_service.agent.process import Exit, ProcessSpec, run_process
from grouphead_service.tasks import in_background, wait_at_most

_SECONDS = 3600.0
_LONGEST_PATH = 4096
_ERRORS_SHOWN = 3


async def install(
    packages: Sequence[str],
    owner: str,
    worker: ProcessSpec,
    started: Callable[[int], None],
    kill: asyncio.Event,
    stack: AsyncExitStack,
) -> dict[str, str] | Exit:
    """Gives the variables that lead to the packages, or else what to report of each worker."""
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    ours.setblocking(False)
    command = [sys.executable, "-P", "-u", "-m", program.__name__, str(theirs.fileno()), owner]
    spec = replace(
        worker, command=[*command, *packages], descriptors=[theirs.fileno()], fork_server=None
    )
    end = asyncio.Event()

    async def end_in_time() -> None:
        await wait_at_most(_SECONDS, kill.wait())
        end.set()

    with ours, theirs:
        async with in_background(end_in_time()):
            how = await run_process(spec, started, end)
        with suppress(BlockingIOError):
            folder, locks, _, _ = socket.recv_fds(ours, _LONGEST_PATH, 1)
            for lock in locks:
                stack.callback(os.close, lock)
            found = Path(os.fsdecode(folder.partition(b"\0")[0]))
            return program.search_paths(found, {**worker.environment, **worker.variables})
    if kill.is_set():
        return Exit("was not started")
    failed = "was not started, since environment.packages could not be installed"
    if end.is_set():
        return Exit(f"{failed} in {format_duration(_SECONDS)}", how.log_tail, bad_input=True)
    errors = [
        line.partition(":")[2].strip()
        for line in how.log_tail.splitlines()
        if line.lower().startswith("error:")
    ]
    cause = "; ".join(errors[-_ERRORS_SHOWN:]) or f"the installer {how.description}"
    # Whatever killed it may not come again.
    is_refused = how.description.startswith("exited")
    return Exit(f"{failed}: {cause}", how.log_tail, how.out_of_memory, bad_input=is_refused)
