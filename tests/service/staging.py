"""A real coordinator over gRPC on a thread, with the test playing its agents and workers."""

import asyncio
import hashlib
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue

import grpc
import pytest

from grouphead_api.connection import Endpoint, bearer
from grouphead_api.v1 import cluster_pb2 as cluster
from grouphead_api.v1 import cluster_pb2_grpc, jobs_pb2, jobs_pb2_grpc
from grouphead_service import Client
from grouphead_service.addresses import Address
from grouphead_service.coordinator.state_folder import open_coordinator
from grouphead_service.rpc.server import Server
from grouphead_service.settings import CoordinatorSettings
from grouphead_service.status import Role
from tests.service.tiny_jobs import job_spec

SECONDS = 60

_NAMES = {"admin": Role.ADMIN, "ann": Role.USER, "bob": Role.USER, "agent": Role.AGENT}


class Staging:
    """`client` is the admin's. It keeps its state and its address if it is started again."""

    def __init__(self, folder):
        self.folder = folder
        self.address = "127.0.0.1:0"
        self.tokens = {}
        self._threads = ThreadPoolExecutor()
        self._stack = ExitStack()
        self._leave = None

    def start(self, **settings):
        ready, self._leave = Future(), Future()
        self._running = self._threads.submit(
            asyncio.run, self._run(CoordinatorSettings(**settings), ready)
        )
        self._running.add_done_callback(lambda _: ready.cancel())
        ready.result(SECONDS)
        self.channel = self._stack.enter_context(Endpoint(self.address).channel())
        grpc.channel_ready_future(self.channel).result(SECONDS)
        self.jobs = jobs_pb2_grpc.JobServiceStub(self.channel)
        self.client = self.client_of("admin")
        return self

    def stop(self):
        self._leave.set_result(None)
        self._running.result(SECONDS)

    def close(self):
        self._stack.close()
        if self._leave and not self._leave.done():
            self.stop()
        self._threads.shutdown()

    def client_of(self, name):
        return self._stack.enter_context(Client(self.address, self.tokens[name]))

    def submit(self, by="admin", priority=0, **resources):
        return self.client_of(by).submit(job_spec(**resources), priority=priority, check=False).id

    def reach(self, job_id, condition):
        return next(each for each in self.client.watch(job_id, timeout=SECONDS) if condition(each))

    def within(self, coroutine):
        """Runs it on the coordinator's loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(SECONDS)

    async def _run(self, settings, ready):
        with open_coordinator(self.folder, settings) as self.coordinator:
            create, self._loop = self.coordinator.tokens.create, asyncio.get_running_loop()
            self.tokens = self.tokens or {name: create(name, r)[1] for name, r in _NAMES.items()}
            server = Server(self.coordinator)
            self.guard = server.guard
            self.address = str(server.listen(Address.parse(self.address)))
            await server.add_health_and_reflection()
            async with server.running():
                ready.set_result(None)
                await asyncio.wrap_future(self._leave)


class Host:
    """An agent that says only what the test has it say."""

    def __init__(self, server, name="a", devices=("cpu", "cpu"), instance="first"):
        self._server, self.name = server, name
        self.metadata = bearer(server.tokens["agent"])
        offers = [{"name": each} if isinstance(each, str) else each for each in devices]
        self.state = cluster.AttachRequest(host=name, instance=instance, devices=offers)
        self.attach()

    def attach(self):
        self.agent = cluster_pb2_grpc.AgentServiceStub(self._server.channel)
        self.worker = cluster_pb2_grpc.WorkerServiceStub(self._server.channel)
        self._reports = reports = SimpleQueue()
        self.report()
        self.stream = self.agent.Attach(iter(reports.get, None), SECONDS, self.metadata)
        self.stream.add_done_callback(lambda _: reports.put(None))
        self.orders = next(self.stream).orders

    def report(self):
        self._reports.put(cluster.AttachRequest.FromString(self.state.SerializeToString()))

    def await_orders(self, condition):
        while not condition(self.orders):
            self.orders = next(self.stream).orders

    def claim(self, job_id, number=1):
        """Starts the attempt's workers, whose metadata is then in `ranks`."""
        self.attempt = cluster.AttemptId(job_id=job_id, number=number)
        self.await_orders(lambda orders: any(order.attempt == self.attempt for order in orders))
        request = cluster.ClaimWorkersRequest(attempt=self.attempt, host=self.name)
        claim = self.agent.ClaimWorkers(request, SECONDS, self.metadata)
        self.ranks = {worker.rank: bearer(worker.token) for worker in claim.workers}
        processes = [{"rank": w.rank, "slot": w.slot, "pid": 100 + w.rank} for w in claim.workers]
        self._attempt = self.state.attempts.add(attempt=self.attempt, processes=processes)
        self.report()
        self._server.reach(job_id, lambda job: all(job.workers[r].pid for r in self.ranks))
        return claim

    def join(self, rank, parameter_hash="h", **fields):
        request = cluster.JoinRequest(parameter_hash=parameter_hash, **fields)
        return self.worker.Join.future(request, SECONDS, self.ranks[rank])

    def train(self, **progress):
        for joining in [self.join(rank) for rank in self.ranks]:
            joining.result()
        return self.progress(**progress)

    def progress(self, **progress):
        """Gives whether the workers are to stop."""
        request = cluster.ReportProgressRequest(progress=progress)
        answers = [self.worker.ReportProgress(request, SECONDS, m) for m in self.ranks.values()]
        return all(answer.stop for answer in answers)

    def finish(self, **outcome):
        for metadata in self.ranks.values():
            self.worker.Finish(cluster.FinishRequest(**outcome), SECONDS, metadata)

    def exit(self, done=True, **how):
        for process in self._attempt.processes:
            process.exit.CopyFrom(cluster.ProcessExit(description="exited", **how))
        self._attempt.done = done
        self.report()
        if done:
            self.await_orders(lambda orders: all(order.attempt != self.attempt for order in orders))

    def upload(self, path, content, **fields):
        request = cluster.UploadOutputRequest(
            attempt=self.attempt, host=self.name, path=path, chunk=chunk(content, **fields)
        )
        return self.agent.UploadOutput(request, SECONDS, self.metadata).received

    def append(self, path, offset, data):
        request = cluster.AppendOutputRequest(
            attempt=self.attempt, host=self.name, path=path, offset=offset, data=data
        )
        return self.agent.AppendOutput(request, SECONDS, self.metadata).size


def chunk(content, start=0, end=None, **fields):
    whole = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    return jobs_pb2.Chunk(**whole | {"offset": start, "data": content[start:end]} | fields)


def refusal(call, *arguments, **options):
    """The name of the status code, and its details."""
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value.code().name, caught.value.details()
