"""A coordinator and its one agent on a thread of this process, speaking gRPC over loopback."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from grouphead.host.devices import HostDevice
from grouphead_api.connection import Endpoint
from grouphead_api.v1 import jobs_pb2
from grouphead_service.agent.agent import Agent
from grouphead_service.agent.fork_server import ForkServer
from grouphead_service.agent.host import AgentSettings, host_name
from grouphead_service.calls import RetryingChannel
from grouphead_service.client import Client
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.errors import UnreachableError
from grouphead_service.rpc.server import Server
from grouphead_service.settings import CoordinatorSettings, Deadlines
from grouphead_service.status import JobStatus, Role
from grouphead_service.store.database import Store
from grouphead_service.tasks import in_background

if TYPE_CHECKING:
    from grouphead.spec.job import JobSpec

_START_SECONDS = 60.0
_PATIENCE_SECONDS = 5.0


class EmbeddedClient(Client):
    """Its jobs train where their files lie, so nothing is uploaded or downloaded."""

    def __init__(self, endpoint: Endpoint, token: str) -> None:
        self._use(RetryingChannel(endpoint, token, _PATIENCE_SECONDS))

    def submit(  # type: ignore[override]
        self, job: "JobSpec", *, folder: Path, first_step: int = 0
    ) -> JobStatus:
        """Queues a job that trains in `folder`, whose newest checkpoint is of `first_step`."""
        place = jobs_pb2.LocalFolder(path=str(folder.absolute()), step=first_step)
        request = jobs_pb2.SubmitJobRequest(spec=job.to_wire(), local_folder=place)
        response = self._calls.unary(self._jobs.SubmitJob, request, repeatable=False)
        return JobStatus.from_message(response.job)


@contextmanager
def embedded_cluster(
    devices: Sequence[HostDevice],
    deadlines: Deadlines,
    checkpoint_seconds: float | None = None,
    checkpoints_kept: int = 1,
    fork_server: ForkServer | None = None,
) -> Iterator[EmbeddedClient]:
    """Gives a client of a cluster with these devices. On leaving, any workers are killed."""
    settings = CoordinatorSettings(deadlines, 0, checkpoint_seconds, checkpoints_kept)
    host = AgentSettings(host_name(), devices, fork_server=fork_server)
    ready: Future[tuple[Endpoint, str]] = Future()
    leave: Future[None] = Future()
    with ThreadPoolExecutor(1, "cluster") as thread:
        running = thread.submit(asyncio.run, _run(host, settings, ready.set_result, leave))
        try:
            wait([ready, running], _START_SECONDS, FIRST_COMPLETED)  # type: ignore[arg-type]
            if not ready.done():
                raise UnreachableError("the agent cannot reach the coordinator over loopback")
            with EmbeddedClient(*ready.result()) as client:
                yield client
        finally:
            leave.set_result(None)
            running.result()


async def _run(
    host: AgentSettings,
    settings: CoordinatorSettings,
    ready: Callable[[tuple[Endpoint, str]], None],
    leave: Future[None],
) -> None:
    # The store is in memory: the output folder is a run's record, and a killed run leaves no other.
    with closing(Store()) as store:
        coordinator = Coordinator(store, settings)
        server, issue = Server(coordinator), coordinator.tokens.create_for_this_process
        endpoint = Endpoint(str(server.listen()))
        agent = Agent(endpoint, issue("agent", Role.AGENT), host)

        async def announce() -> None:
            await agent.attached.wait()
            ready((endpoint, issue("local", Role.USER)))

        async with server.running(), in_background(agent.run(), announce()):
            await asyncio.shield(asyncio.wrap_future(leave))
