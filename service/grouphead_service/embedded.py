"""A coordinator and its one agent on a thread of this process, speaking gRPC over loopback."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    asynccontextmanager,
    closing,
    contextmanager,
    suppress,
)
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from grouphead.host.devices import HostDevice
from grouphead_api.connection import Endpoint
from grouphead_api.v1 import jobs_pb2
from grouphead_service.agent.agent import Agent
from grouphead_service.agent.host import AgentSettings, host_name
from grouphead_service.calls import RetryingChannel, working_folder
from grouphead_service.client import Client
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.errors import UnreachableError
from grouphead_service.rpc.server import Server
from grouphead_service.settings import CoordinatorSettings, Deadlines
from grouphead_service.status import JobStatus, Role
from grouphead_service.store.database import Store
from grouphead_service.tasks import on_a_thread, race, wait_at_most
from grouphead_service.transfer import File

if TYPE_CHECKING:
    from grouphead.spec.job import JobSpec

_Value = TypeVar("_Value")

_START_SECONDS = 60.0
_PATIENCE_SECONDS = 5.0


class EmbeddedClient(Client):
    """Its jobs train where their files lie, so nothing is uploaded or downloaded."""

    def __init__(self, endpoint: Endpoint, token: str) -> None:
        self._use(RetryingChannel(endpoint, token, _PATIENCE_SECONDS))

    def submit(  # type: ignore[override]
        self, job: "JobSpec", *, folder: Path, first_step: int = 0, inputs: Iterable[File] = ()
    ) -> JobStatus:
        """Queues a job that trains in `folder`, whose newest checkpoint is of `first_step`.

        `inputs` are for other nodes, which fetch them from where they lie.
        """
        place = jobs_pb2.LocalFolder(path=str(folder.absolute()), step=first_step)
        request = jobs_pb2.SubmitJobRequest(
            spec=job.to_wire(),
            local_folder=place,
            inputs=[file.to_message() for file in inputs],
            working_folder=working_folder(),
        )
        response = self._calls.unary(self._jobs.SubmitJob, request, repeatable=False)
        return JobStatus.from_message(response.job)


class EmbeddedCoordinator:
    """It is made on the coordinator's thread, and used from another."""

    def __init__(self, coordinator: Coordinator, endpoint: Endpoint) -> None:
        self._endpoint, self._issue = endpoint, coordinator.tokens.create_for_this_process
        self._loop = asyncio.get_running_loop()
        self._agent: asyncio.Task[None] | None = None

    def call(self, work: Coroutine[Any, Any, _Value]) -> _Value:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    @contextmanager
    def attach(self, host: AgentSettings) -> Iterator[EmbeddedClient]:
        """Starts this host's agent. On leaving, any workers are killed."""
        try:
            with EmbeddedClient(self._endpoint, self.call(self._start_agent(host))) as client:
                yield client
        finally:
            self.call(self._end_agent())

    async def _start_agent(self, host: AgentSettings) -> str:
        """Gives a token for its client."""
        agent = Agent(self._endpoint, self._issue("agent", Role.AGENT), host)
        self._agent = running = asyncio.create_task(agent.run())
        await wait_at_most(_START_SECONDS, race(agent.attached.wait(), asyncio.wait([running])))
        if not agent.attached.is_set():
            raise UnreachableError("the agent cannot reach the coordinator over loopback")
        return self._issue("local", Role.USER)

    async def _end_agent(self) -> None:
        if self._agent is not None:
            self._agent.cancel()
            with suppress(asyncio.CancelledError):
                await self._agent


def embedded_coordinator(
    settings: CoordinatorSettings, make_server: Callable[[Coordinator], Server] = Server
) -> AbstractContextManager[EmbeddedCoordinator]:
    @asynccontextmanager
    async def running() -> AsyncIterator[EmbeddedCoordinator]:
        # The store is in memory: the output folder is the only record that a run leaves.
        with closing(Store()) as store:
            server = make_server(coordinator := Coordinator(store, settings))
            endpoint = Endpoint(str(server.listen()))
            async with server.running():
                yield EmbeddedCoordinator(coordinator, endpoint)

    return on_a_thread(running())


@contextmanager
def embedded_cluster(
    devices: Sequence[HostDevice],
    deadlines: Deadlines,
    checkpoint_seconds: float | None = None,
    checkpoints_kept: int = 1,
) -> Iterator[EmbeddedClient]:
    """Gives a client of a cluster with these devices. On leaving, any workers are killed."""
    settings = CoordinatorSettings(deadlines, 0, checkpoint_seconds, checkpoints_kept)
    host = AgentSettings(host_name(), devices)
    with embedded_coordinator(settings) as embedded, embedded.attach(host) as client:
        yield client
