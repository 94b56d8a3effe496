"""Starts one attempt's workers on this host, and sees each to its end."""

import asyncio
import os
import socket
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from grouphead.errors import GroupheadError, InputError
from grouphead.host.environment import worker_environment
from grouphead.host.links import LOOPBACK
from grouphead.host.pmi import MpiWorld, PmiServer
from grouphead.host.routes import interface_towards
from grouphead.runs.takeover import PendingStart
from grouphead.spec.environment import Environment
from grouphead.spec.job import JobSpec
from grouphead.spec.units import format_size
from grouphead_api import connection
from grouphead_api.v1 import cluster_pb2 as cluster
from grouphead_service import transfer
from grouphead_service.addresses import Address
from grouphead_service.agent.attempt_client import AttemptClient
from grouphead_service.agent.host import AgentSettings, account_environment
from grouphead_service.agent.isolation.memory import MemoryLimit
from grouphead_service.agent.process import Exit, ProcessSpec, run_process
from grouphead_service.errors import StaleAttemptError
from grouphead_service.tasks import in_background, race, task_group

if TYPE_CHECKING:
    from grouphead_service.agent.attempt_folder import AttemptFolder
    from grouphead_service.agent.isolation.sandbox import Sandbox

# -P keeps the working folder off sys.path, where a user's `random.py` would shadow the library's.
# -u puts a layer's prints in the log even if the process is then killed.
_COMMAND = (sys.executable, "-P", "-u", "-m", "grouphead.process")

_NOTICES = 20
_COULD_NOT_RUN = "could not run the job"


def is_agent_fault(notice: str) -> bool:
    return notice.startswith("the agent on") and _COULD_NOT_RUN in notice


class Supervisor:
    """It decides nothing: the coordinator reads its `report`, and orders the `kill`."""

    def __init__(
        self,
        client: AttemptClient,
        endpoint: connection.Endpoint,
        host: AgentSettings,
        changed: Callable[[], None],
    ) -> None:
        self.kill = asyncio.Event()
        self.report = cluster.AttemptReport(attempt=client.attempt)
        self._client = client
        self._endpoint = endpoint
        self._host = host
        self._changed = changed
        self._environment = Environment()
        self._memory: MemoryLimit | None = None
        self._snapshot_prefix: str | None = None

    def give_up(self) -> None:
        """Frees the devices of a host that has long had no coordinator. The files still wait."""
        if not self.kill.is_set():
            self._notice(f'"{self._host.name}" killed its workers, having lost the coordinator')
        self.kill.set()

    async def run(self) -> None:
        """Even if it is cancelled, it returns only once the workers are gone."""
        try:
            claim = await self._client.claim()
            if claim.spec:
                self._take_in(await asyncio.to_thread(JobSpec.from_wire, claim.spec))
            if claim.local_folder:
                await self._run_in_place(claim)
            else:
                await self._run_in_attempt_folder(claim)
        except StaleAttemptError:
            pass
        except (GroupheadError, OSError) as error:
            self._notice(f'the agent on "{self._host.name}" {_COULD_NOT_RUN}: {error}')
        self.report.done = True
        self._changed()

    def _take_in(self, job: JobSpec) -> None:
        self._environment = job.environment or self._environment
        self._snapshot_prefix = job.solver.snapshot_prefix
        if job.resources.host_memory is not None:
            self._memory = MemoryLimit(job.resources.host_memory)

    async def _run_in_place(self, claim: cluster.ClaimWorkersResponse) -> None:
        if self._host.work_folder is not None:
            raise InputError("it writes only within its own folder")
        variables = {
            connection.WORKER_OUTPUT_VARIABLE: claim.local_folder,
            connection.WORKER_KEPT_VARIABLE: str(claim.checkpoints_kept),
        }
        await self._run_workers(claim, PendingStart(Path(claim.local_folder)).logs, variables)

    async def _run_in_attempt_folder(self, claim: cluster.ClaimWorkersResponse) -> None:
        # `run` starts sooner without these.
        from grouphead_service.agent.attempt_folder import AttemptFolder
        from grouphead_service.agent.outputs import OutputSender

        assert self._host.work_folder is not None, "only `run` has none, and it names a folder"
        folder, workers_gone = AttemptFolder.within(self._host.work_folder), asyncio.Event()
        variables = {
            connection.WORKER_OUTPUT_VARIABLE: str(folder.output),
            connection.WORKER_INPUTS_VARIABLE: str(folder.inputs),
            **account_environment(self._host.account),
        }
        if self._endpoint.ca_file:
            variables[connection.WORKER_CA_VARIABLE] = str(folder.ca_file)
        try:
            await race(folder.fill(self._client, claim, self._notice), self.kill.wait())
            if self.kill.is_set():
                return
            await asyncio.to_thread(folder.hand_over, self._host.account, self._endpoint.ca_file)
            sender = OutputSender(self._client, folder, claim, self._notice)
            async with task_group() as tasks:
                tasks.create_task(sender.run(workers_gone))
                logs = folder.path / transfer.LOGS
                async with AsyncExitStack() as stack:
                    sandbox = await self._enter_sandbox(stack, claim, folder)
                    await self._run_workers(claim, logs, variables, folder.path.name, sandbox)
                workers_gone.set()
        finally:
            await asyncio.to_thread(folder.remove)

    async def _enter_sandbox(
        self, stack: AsyncExitStack, claim: cluster.ClaimWorkersResponse, folder: "AttemptFolder"
    ) -> "Sandbox | None":
        from grouphead_service.agent.isolation.sandbox import Request

        if self._host.sandboxes is None:
            return None
        request = Request(
            folder.path,
            [folder.inputs, folder.output, *([folder.ca_file] if self._endpoint.ca_file else [])],
            claim.owner,
            claim.working_folder,
            self._snapshot_prefix,
            has_gpus=any(self._host.devices[each.slot].uuid for each in claim.workers),
            private=claim.private_paths,
        )
        running = self._host.sandboxes.running(request, self.kill, self._notice)
        return await stack.enter_async_context(running)

    async def _run_workers(
        self,
        claim: cluster.ClaimWorkersResponse,
        log_folder: Path,
        variables: dict[str, str],
        world_name: str | None = None,
        sandbox: "Sandbox | None" = None,
    ) -> None:
        devices, interface = self._host.devices, await self._interface(claim)
        world = MpiWorld(claim.host_sizes, interface or LOOPBACK)
        world = replace(world, name=world_name or world.name)
        specs = []
        for worker in claim.workers:
            environment = worker_environment(
                os.environ, devices, worker.slot, claim.threads or None, interface
            )
            environment |= {**variables, **(sandbox.variables if sandbox else {})}
            environment[connection.ADDRESS_VARIABLE] = self._endpoint.address
            specs.append(
                ProcessSpec(
                    _COMMAND,
                    environment,
                    log_folder / Path(transfer.log_path(worker.rank)).name,
                    account=self._host.account,
                    fork_server=self._host.fork_server,
                    sandbox=sandbox,
                    variables=self._environment.variables,
                )
            )
        async with AsyncExitStack() as stack:
            if self._memory is not None:
                await stack.enter_async_context(in_background(self._memory.enforce(sandbox)))
            paths = await self._install(specs[0], claim.owner, stack)
            if isinstance(paths, Exit):
                for worker in claim.workers:
                    self._note_exit(self._listed(worker), paths)
                return
            async with task_group() as tasks:
                for worker, spec in zip(claim.workers, specs, strict=True):
                    token = {connection.WORKER_TOKEN_VARIABLE: worker.token}
                    own = replace(
                        spec,
                        environment={**spec.environment, **token},
                        variables={**spec.variables, **paths},
                    )
                    uses_mpi = world.size > 1 and devices[worker.slot].uuid is None
                    tasks.create_task(self._supervise(worker, own, world if uses_mpi else None))

    async def _install(
        self, spec: ProcessSpec, owner: str, stack: AsyncExitStack
    ) -> dict[str, str] | Exit:
        """Gives the variables that lead to the job's packages, which last as long as `stack`."""
        if not self._environment.packages:
            return {}
        from grouphead_service.agent.isolation.installing import install

        self.report.installing = True
        self._changed()
        try:
            owner = owner if self._host.work_folder else ""
            packages = self._environment.packages
            return await install(packages, owner, spec, self._watch, self.kill, stack)
        finally:
            self.report.installing = False
            self._changed()

    async def _interface(self, claim: cluster.ClaimWorkersResponse) -> str | None:
        if len(claim.host_sizes) == 1:
            return None
        places = [Address.parse(self._endpoint.address).host, *claim.peer_addresses]
        return self._host.interface or await asyncio.to_thread(interface_towards, places)

    async def _supervise(
        self, worker: cluster.WorkerLaunch, spec: ProcessSpec, world: MpiWorld | None
    ) -> None:
        process = self._listed(worker)

        def started(pid: int) -> None:
            self._watch(pid)
            process.pid = pid
            self._changed()

        if self.kill.is_set():
            how = Exit("was not started")
        elif world is None:
            how = await run_process(spec, started, self.kill)
        else:
            how = await self._run_in_world(worker.rank, spec, world, started)
        self._note_exit(process, how)

    def _listed(self, worker: cluster.WorkerLaunch) -> cluster.Process:
        return self.report.processes.add(rank=worker.rank, slot=worker.slot)

    def _watch(self, pid: int) -> None:
        if self._memory is not None:
            self._memory.add(pid)

    def _note_exit(self, process: cluster.Process, how: Exit) -> None:
        if self._memory is not None and (used := self._memory.excess) is not None:
            description = (
                f"was killed, since the job held {format_size(used)} of memory on "
                f'"{self._host.name}" and resources.host_memory is '
                f"{format_size(self._memory.limit)}; raise that, or use fewer loaders or workers"
            )
            how = Exit(description, how.log_tail, out_of_memory=True)
        process.exit.CopyFrom(cluster.ProcessExit(**vars(how)))
        self._changed()

    async def _run_in_world(
        self, rank: int, spec: ProcessSpec, world: MpiWorld, started: Callable[[int], None]
    ) -> Exit:
        ours, theirs = socket.socketpair()
        spec = replace(
            spec,
            environment={**spec.environment, **world.environment(rank, theirs.fileno())},
            descriptors=[theirs.fileno()],
            leftovers=world.shared_memory,
        )
        with ours, theirs:
            async with in_background(self._serve_pmi(rank, world, ours)):
                return await run_process(spec, started, self.kill)

    async def _serve_pmi(self, rank: int, world: MpiWorld, connection: socket.socket) -> None:
        # A barrier is refused only when the attempt is being ended, so its cause is known.
        with suppress(GroupheadError, ValueError):
            await PmiServer(world, partial(self._client.exchange_keys, rank)).serve(connection)

    def _notice(self, text: str) -> None:
        text = text.encode(errors="backslashreplace").decode()
        if text not in self.report.notices and len(self.report.notices) < _NOTICES:
            self.report.notices.append(text)
            self._changed()
