"""Follows a coordinator's orders for one host."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

import grpc

from grouphead.errors import InputError
from grouphead_api.connection import RETRY_SECONDS, Endpoint, bearer
from grouphead_api.v1 import cluster_pb2 as cluster
from grouphead_api.v1 import cluster_pb2_grpc
from grouphead_service.agent.attempt_client import AttemptClient
from grouphead_service.agent.host import AgentSettings
from grouphead_service.agent.supervisor import Supervisor
from grouphead_service.errors import DeniedError, TakenError
from grouphead_service.tasks import in_background, task_group, wait_at_most

_LOG = logging.getLogger("grouphead_service")

_ALIVE, _ATTACHED = "alive", "attached"
_MEASURE_SECONDS = 2.0
_HEARTBEAT_SECONDS = 1.0
_NAME_TAKEN_SECONDS = 30.0
"""By then the coordinator has given up a dead agent of the same name."""

_Key = tuple[str, int]


class Agent:
    """Its workers go on while the coordinator is away, and it tells all anew when that is back."""

    def __init__(
        self,
        endpoint: Endpoint,
        token: str,
        host: AgentSettings,
        private_paths: Sequence[bytes] = (),
    ) -> None:
        self._private_paths = private_paths
        self.attached = asyncio.Event()
        self._endpoint = endpoint
        self._token = token
        self._host = host
        self._instance = secrets.token_hex(8)
        self._supervisors: dict[_Key, Supervisor] = {}
        self._tasks: dict[_Key, asyncio.Task[None]] = {}
        self._ordered: set[_Key] = set()
        self._changed = asyncio.Event()
        self._is_leaving = False
        self._last_contact = time.monotonic()
        self._trouble: grpc.StatusCode | None = None
        self._use: Sequence[cluster.DeviceUse] = ()
        self._fault: Exception | None = None

    def leave(self) -> None:
        """Has `run` return once the host's jobs have checkpointed and gone back to the queue."""
        self._is_leaving = True
        self._changed.set()

    async def run(self) -> None:
        """However it ends, the workers are gone by then."""
        async with (
            self._endpoint.aio_channel() as channel,
            in_background(self._keep_measuring(), self._keep_showing_life()),
            task_group() as tasks,
        ):
            service = cluster_pb2_grpc.AgentServiceStub(channel)
            while True:
                call = service.Attach(self._reports(), metadata=bearer(self._token))
                try:
                    async for response in call:
                        self._note_contact()
                        self._obey(response.orders, service, tasks)
                except grpc.aio.AioRpcError as error:
                    self._note_trouble(error)
                except asyncio.CancelledError:
                    if self._fault is not None:
                        raise self._fault from None
                    raise
                else:
                    self._drop(set(self._ordered))
                finally:
                    call.cancel()
                if time.monotonic() - self._last_contact > self._host.patience:
                    for supervisor in self._supervisors.values():
                        supervisor.give_up()
                if self._is_leaving and all(task.done() for task in self._tasks.values()):
                    return
                await asyncio.sleep(RETRY_SECONDS)

    def _obey(
        self,
        orders: Sequence[cluster.Order],
        service: "cluster_pb2_grpc.AgentServiceAsyncStub",
        tasks: asyncio.TaskGroup,
    ) -> None:
        standing = {(each.attempt.job_id, each.attempt.number): each for each in orders}
        self._drop(self._ordered - standing.keys())
        self._ordered = set(standing)
        for key, order in standing.items():
            if key not in self._supervisors:
                client = AttemptClient(service, self._token, self._host.name, order.attempt)
                supervisor = Supervisor(client, self._endpoint, self._host, self._announce)
                self._supervisors[key] = supervisor
                self._tasks[key] = tasks.create_task(supervisor.run())
                self._tasks[key].add_done_callback(lambda _: self._announce())
            if order.kill:
                self._supervisors[key].kill.set()

    def _drop(self, keys: set[_Key]) -> None:
        """A dropped attempt is still reported until its processes are gone."""
        for key in keys:
            self._tasks[key].cancel()
        self._ordered -= keys
        self._announce()

    def _announce(self) -> None:
        self._changed.set()

    async def _reports(self) -> AsyncIterator[cluster.AttachRequest]:
        # Each stream has its own event, so that a broken one cannot take the next one's wake-up.
        changed = self._changed = asyncio.Event()
        while changed is self._changed:
            changed.clear()
            try:
                yield await self._report()
                if self.attached.is_set() and self._trouble is None:
                    self._touch(_ATTACHED)
            except Exception as error:
                # gRPC would only cancel the call, and drop the cause.
                self._fault = error
                raise
            await wait_at_most(_HEARTBEAT_SECONDS, changed.wait())

    async def _report(self) -> cluster.AttachRequest:
        for key in [key for key, task in self._tasks.items() if task.done()]:
            if key in self._ordered:
                self._supervisors[key].report.done = True
            else:
                del self._tasks[key], self._supervisors[key]
        request = cluster.AttachRequest(
            host=self._host.name,
            instance=self._instance,
            attempts=[supervisor.report for supervisor in self._supervisors.values()],
            leaving=self._is_leaving,
            use=self._use,
            private_paths=self._private_paths,
        )
        for device in self._host.devices:
            request.devices.add(name=device.name, uuid=device.uuid, description=device.description)
        if self._host.busy_with is not None:
            await asyncio.to_thread(self._mark_busy, request)
        return request

    async def _keep_measuring(self) -> None:
        """Apart from the reports, which a driver that is slow to answer must not hold up."""
        while self._host.measure is not None:
            processes = (p for each in self._supervisors.values() for p in each.report.processes)
            pids = {
                each.slot: each.pid for each in processes if each.pid and not each.HasField("exit")
            }
            self._use = await asyncio.to_thread(self._host.measure, pids)
            await asyncio.sleep(_MEASURE_SECONDS)

    def _mark_busy(self, request: cluster.AttachRequest) -> None:
        assert self._host.busy_with is not None
        devices = self._host.devices
        ours = {
            devices[process.slot].uuid
            for attempt in request.attempts
            for process in attempt.processes
            if not attempt.done
        }
        for device, offer in zip(devices, request.devices, strict=True):
            if device.uuid is not None and device.uuid not in ours:
                offer.busy_with = self._host.busy_with(device)

    async def _keep_showing_life(self) -> None:
        """With or without a coordinator, whose absence is no reason to kill an agent's jobs."""
        while self._host.work_folder:
            self._touch(_ALIVE)
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    def _touch(self, name: str) -> None:
        """An agent has no port, so a health check looks at the age of a file."""
        if self._host.work_folder:
            with suppress(OSError):
                (self._host.work_folder / name).touch()

    def _note_contact(self) -> None:
        if self._trouble or not self.attached.is_set():
            _LOG.info("attached to %s as %s", self._endpoint.address, self._host.name)
        self._trouble = None
        self.attached.set()

    def _note_trouble(self, error: grpc.aio.AioRpcError) -> None:
        code, reason = error.code(), str(error.details())
        if self._trouble is None:
            self._last_contact = time.monotonic()
        if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
            raise DeniedError(f"{reason}; get one with `grouphead token create NAME --role agent`")
        if code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNIMPLEMENTED):
            raise InputError(reason)
        is_overdue = time.monotonic() - self._last_contact > _NAME_TAKEN_SECONDS
        if code is grpc.StatusCode.ALREADY_EXISTS is self._trouble and is_overdue:
            raise TakenError(reason)
        if code is not self._trouble:
            _LOG.warning("cannot attach to %s, and will try on: %s", self._endpoint.address, reason)
        self._trouble = code
