"""What asyncio lacks: tasks that last as long as a block of code, and waiting for a change."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Coroutine, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

_Value = TypeVar("_Value")

_GIVE_WAY_SECONDS = 0.003
_IDLE_TURNS, _IDLE_TURN_SECONDS = 4, 0.0001


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """As `asyncio.TaskGroup`, but it raises its first error bare, so that callers can catch it."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__


@asynccontextmanager
async def in_background(*coroutines: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Runs them until the block is left. An error in one ends the block."""
    async with task_group() as tasks:
        running = [tasks.create_task(coroutine) for coroutine in coroutines]
        yield
        for task in running:
            task.cancel()


@contextmanager
def on_a_thread(block: AbstractAsyncContextManager[_Value]) -> Iterator[_Value]:
    """Stays inside it on an event loop of its own, for code that has none."""
    entered, leave = Future[Any](), Future[None]()

    async def stay() -> None:
        async with block as value:
            entered.set_result(value)
            await asyncio.shield(asyncio.wrap_future(leave))

    with ThreadPoolExecutor(1, "cluster") as thread:
        running = thread.submit(asyncio.run, stay())
        try:
            wait([entered, running], return_when=FIRST_COMPLETED)
            yield entered.result(timeout=0)
        finally:
            leave.set_result(None)
            running.result()


async def race(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Runs them until the first has ended."""
    async with task_group() as tasks:
        running = [tasks.create_task(coroutine) for coroutine in coroutines]
        await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        for task in running:
            task.cancel()


async def wait_at_most(seconds: float, awaitable: Awaitable[object]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await awaitable


async def give_way() -> None:
    """For long work, between its slices: waits a little for the loop to have nothing else to do.

    gRPC takes in a call only every few turns of the loop. With a slice in every turn, calls would
    come faster than they are taken.
    """
    now, idle_turns = time.perf_counter(), 0
    end = now + _GIVE_WAY_SECONDS
    while idle_turns < _IDLE_TURNS and now < end:
        await asyncio.sleep(0)
        before, now = now, time.perf_counter()
        idle_turns = idle_turns + 1 if now - before < _IDLE_TURN_SECONDS else 0


class Changes:
    """Wakes those who follow a topic. Changes that come while one is busy count as one."""

    def __init__(self) -> None:
        self._followers: dict[str, set[asyncio.Event]] = {}

    def is_followed(self, topic: str) -> bool:
        return topic in self._followers

    def topics(self) -> list[str]:
        return list(self._followers)

    def announce(self, topic: str) -> None:
        for changed in self._followers.get(topic, ()):
            changed.set()

    async def follow(self, topic: str) -> AsyncGenerator[None, None]:
        """Yields at once, and after each change."""
        changed = asyncio.Event()
        followers = self._followers.setdefault(topic, set())
        followers.add(changed)
        try:
            while True:
                yield
                await changed.wait()
                changed.clear()
        finally:
            followers.remove(changed)
            if not followers:
                del self._followers[topic]
