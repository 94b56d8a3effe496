"""A coordinator behind a gRPC server."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import replace

import grpc

from grouphead_api.connection import COMMON_OPTIONS
from grouphead_api.v1 import (
    admin_pb2_grpc,
    cluster_pb2_grpc,
    jobs_pb2_grpc,
    nodes_pb2_grpc,
    sweeps_pb2_grpc,
)
from grouphead_service.addresses import Address
from grouphead_service.auth.guard import Guard
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.errors import ListenError
from grouphead_service.rpc.admin import AdminService
from grouphead_service.rpc.agents import AgentService
from grouphead_service.rpc.jobs import JobService
from grouphead_service.rpc.sweeps import SweepService
from grouphead_service.rpc.workers import WorkerService
from grouphead_service.status import Role
from grouphead_service.tasks import in_background

ANY_LOOPBACK_PORT = Address("127.0.0.1", 0)

_ROLES: dict[str, Collection[Role] | None] = {
    "grouphead_api.v1.JobService": (Role.USER, Role.ADMIN),
    "grouphead_api.v1.SweepService": (Role.USER, Role.ADMIN),
    "grouphead_api.v1.AdminService": (Role.ADMIN,),
    "grouphead_api.v1.AgentService": (Role.AGENT,),
    "grouphead_api.v1.WorkerService": (Role.WORKER,),
    "grpc.health.v1.Health": None,
    "grpc.reflection.v1alpha.ServerReflection": None,
}

_OPTIONS = (
    *COMMON_OPTIONS,
    # Otherwise a second server shares the port, and silently takes some of the calls.
    ("grpc.so_reuseport", 0),
    # Otherwise clients that send keepalives, as ours do, are thrown out for it.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
)


class Server:
    """It is given its ports and any further services, and then runs.

    Node 0 of a run answers `agents` in a way of its own, and also serves the other `nodes`.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        agents: AgentService | None = None,
        nodes: nodes_pb2_grpc.NodeServiceServicer | None = None,
    ) -> None:
        self._coordinator = coordinator
        roles = _ROLES | {"grouphead_api.v1.NodeService": (Role.AGENT,)}
        self.guard = Guard(coordinator.tokens, coordinator.settings.calls_per_second, roles)
        self._server = server = grpc.aio.server(interceptors=[self.guard], options=_OPTIONS)
        jobs_pb2_grpc.add_JobServiceServicer_to_server(JobService(coordinator), server)
        sweeps_pb2_grpc.add_SweepServiceServicer_to_server(SweepService(coordinator), server)
        admin_pb2_grpc.add_AdminServiceServicer_to_server(AdminService(coordinator), server)
        cluster_pb2_grpc.add_AgentServiceServicer_to_server(
            agents or AgentService(coordinator), server
        )
        cluster_pb2_grpc.add_WorkerServiceServicer_to_server(WorkerService(coordinator), server)
        if nodes is not None:
            nodes_pb2_grpc.add_NodeServiceServicer_to_server(nodes, server)

    def listen(
        self, address: Address = ANY_LOOPBACK_PORT, tls: grpc.ServerCredentials | None = None
    ) -> Address:
        """Gives the address with its port, of which 0 asks for a free one."""
        try:
            if tls is None:
                return replace(address, port=self._server.add_insecure_port(str(address)))
            return replace(address, port=self._server.add_secure_port(str(address), tls))
        except RuntimeError:
            raise ListenError(
                f"cannot listen on {address}; is the port in use, or the address not this host's?"
            ) from None

    async def add_health_and_reflection(self) -> None:
        from grpc_health.v1 import health, health_pb2, health_pb2_grpc
        from grpc_reflection.v1alpha import reflection

        servicer = health.aio.HealthServicer()
        for name in _ROLES:
            await servicer.set(name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(servicer, self._server)
        reflection.enable_server_reflection(list(_ROLES), self._server)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._server.start()
        try:
            async with in_background(self._coordinator.run()):
                yield
        finally:
            self.guard.close()
            await self._server.stop(grace=1.0)
