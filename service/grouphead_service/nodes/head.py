# ruff: noqa: N802 (gRPC finds a handler by the name of its RPC)
"""Node 0: it waits for the others, gives each its share, and tells them how the job ended."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress

import grpc

from grouphead.errors import InputError
from grouphead_api.v1 import nodes_pb2_grpc
from grouphead_api.v1.nodes_pb2 import AttendRequest, AttendResponse, Node, NodeEnding, NodeShare
from grouphead_service.addresses import Address, Certificate
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.embedded import EmbeddedCoordinator, embedded_coordinator
from grouphead_service.errors import TakenError, UnreachableError
from grouphead_service.jobs import lifecycle
from grouphead_service.jobs.attempts import clipped
from grouphead_service.nodes.files import NodeAgentService
from grouphead_service.nodes.member import BEGUN
from grouphead_service.nodes.placement import host_of, title
from grouphead_service.rpc.server import Server
from grouphead_service.settings import CoordinatorSettings
from grouphead_service.status import Role, State
from grouphead_service.tasks import Changes, wait_at_most

_ALL = "all"
_LOOK_SECONDS = 0.02
_MOST_NAMED = 10

LATE_SECONDS = 10.0
"""Nodes that were started with node 0 have come by then, and so can be told of an early end."""

_REDIAL_SECONDS = 2.0
"""By then a node that was waiting already has dialled again."""


class Head(nodes_pb2_grpc.NodeServiceServicer):
    """It lives on the coordinator's loop. The nodes stop as a group, and none comes back.

    `interruption` says what a node other than this one has done to end the job.
    """

    def __init__(self, coordinator: Coordinator, own: Node) -> None:
        self.interruption = ""
        self._coordinator, self._own = coordinator, own
        self._begun = time.monotonic()
        self._present = {0: own}
        self._told = {0}
        self._clash = ""
        self._shares: dict[int, NodeShare] = {}
        self._ending: NodeEnding | None = None
        self._job_id: str | None = None
        self._changes = Changes()

    async def Attend(
        self, request_iterator: AsyncIterator[AttendRequest], context: object
    ) -> AsyncIterator[AttendResponse]:
        node = (await anext(request_iterator, AttendRequest())).node
        self._admit(node)
        listening = asyncio.create_task(self._listen(node, request_iterator))
        try:
            async with aclosing(self._changes.follow(_ALL)) as changes:
                async for _ in changes:
                    ending = self._ending
                    yield AttendResponse(share=self._shares.get(node.rank), ending=ending)
                    if ending is not None:
                        self._told.add(node.rank)
                        return
        finally:
            listening.cancel()
            self._depart(node)

    async def gather(self, seconds: float) -> list[Node]:
        """All the nodes, by rank."""
        await wait_at_most(seconds, self._until(lambda: bool(self._clash) or not self.absent()))
        if self._clash:
            raise InputError(self._clash)
        if absent := self.absent():
            raise UnreachableError(
                f"{absent} did not come within {seconds:g} s; look at the output there, check that "
                "it can reach --head, or raise --node-timeout"
            )
        return [self._present[rank] for rank in range(self._own.nodes)]

    def absent(self) -> str:
        ranks = [str(rank) for rank in range(self._own.nodes) if rank not in self._present]
        more = f" and {len(ranks) - _MOST_NAMED} more" * (len(ranks) > _MOST_NAMED)
        return f"node{'s' * (len(ranks) > 1)} {', '.join(ranks[:_MOST_NAMED])}{more}" * bool(ranks)

    async def deal(self, shares: Sequence[NodeShare]) -> None:
        """Returns once each node's agent has attached. Node 0's has, and so will have rank 0."""
        # The token is new, so that no agent of an earlier start can attach.
        token = self._coordinator.tokens.create_for_this_process("nodes' agents", Role.AGENT)
        for rank, share in enumerate(shares):
            self._shares[rank], share.agent_token = share, token
        self._changes.announce(_ALL)
        end = time.monotonic() + (seconds := self._coordinator.settings.deadlines.join)
        while len(attached := self._coordinator.hosts.accepting_work()) < len(shares):
            if absent := self.absent():
                raise UnreachableError(self.interruption or f"{absent} was lost")
            if time.monotonic() > end:
                late = next(n for n in self._present.values() if host_of(n.rank) not in attached)
                raise UnreachableError(f"{title(late)} did not start its agent in {seconds:g} s")
            await asyncio.sleep(_LOOK_SECONDS)

    async def watch_over(self, job_id: str) -> None:
        self._job_id = job_id
        if self.interruption:
            self._cancel(force=True)

    async def end(self, exit_code: int, message: str, awaits_absent: bool) -> None:
        self._ending = NodeEnding(
            exit_code=exit_code, message=clipped(message).encode(errors="backslashreplace").decode()
        )
        self._changes.announce(_ALL)
        if self._shares or not awaits_absent:
            self._told |= set(range(self._own.nodes)) - self._present.keys()
        seconds = max(self._begun + LATE_SECONDS - time.monotonic(), _REDIAL_SECONDS)
        await wait_at_most(seconds, self._until(lambda: self._told >= {*range(self._own.nodes)}))

    def _admit(self, node: Node) -> None:
        # One that has been told of this job's end comes for the next.
        if self._shares or node.rank in self._told - {0}:
            raise UnreachableError(BEGUN)
        if clash := _clash(node, self._own):
            self._clash = f"{title(node)} has {clash}; give all the nodes the same"
            self._told.add(node.rank)
            self._changes.announce(_ALL)
            raise InputError(self._clash)
        if twin := self._present.get(node.rank):
            raise TakenError(f"{title(twin)} has come already; give each node its own --node-rank")
        self._present[node.rank] = node
        self._changes.announce(_ALL)

    async def _listen(self, node: Node, requests: AsyncIterator[AttendRequest]) -> None:
        with suppress(grpc.aio.BaseError):
            async for request in requests:
                self.interruption = self.interruption or f"{title(node)} was told to stop"
                self._cancel(force=request.stop)

    def _depart(self, node: Node) -> None:
        del self._present[node.rank]
        self._changes.announce(_ALL)
        if not self._shares or self._ending is not None:
            return
        self.interruption = self.interruption or f"{title(node)} was lost"
        if host := self._coordinator.hosts.get(host_of(node.rank)):
            self._coordinator.hosts.give_up(host)
        if self._job_id and self._coordinator.jobs.job(self._job_id).state is State.QUEUED:
            self._cancel(force=True)

    def _cancel(self, force: bool) -> None:
        if self._job_id:
            jobs = self._coordinator.jobs
            jobs.change(lifecycle.cancelled(jobs.job(self._job_id), force, "another node"))

    async def _until(self, is_so: Callable[[], bool]) -> None:
        async with aclosing(self._changes.follow(_ALL)) as changes:
            async for _ in changes:
                if is_so():
                    return


def _clash(node: Node, own: Node) -> str:
    """A node may leave flags out. With others, it was meant for another job."""
    if node.version != own.version:
        return f"Grouphead {node.version}, but node 0 has {own.version}"
    if node.nodes != own.nodes or not 0 < node.rank < node.nodes:
        return f"--nodes {node.nodes}, but node 0 has --nodes {own.nodes}"
    return next((f"{w}, but node 0 does not" for w in node.words if w not in own.words), "")


@contextmanager
def open_head(
    own: Node,
    settings: CoordinatorSettings,
    address: Address | None,
    certificate: Certificate | None,
    token: str | None,
) -> Iterator[tuple[EmbeddedCoordinator, Head]]:
    """A job of one node has no `address` or `token`."""
    parts: list[tuple[Head, NodeAgentService]] = []

    def make_server(coordinator: Coordinator) -> Server:
        head, agents = Head(coordinator, own), NodeAgentService(coordinator)
        parts.append((head, agents))
        server = Server(coordinator, agents, head)
        if address is not None:
            coordinator.tokens.create_for_this_process("nodes", Role.AGENT, token)
            server.listen(address, certificate.credentials() if certificate else None)
        return server

    with embedded_coordinator(settings, make_server) as embedded:
        [(head, agents)] = parts
        try:
            yield embedded, head
        finally:
            agents.close()
