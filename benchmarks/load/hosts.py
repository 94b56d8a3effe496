"""Simulated hosts. Their agents and workers make the calls that real ones do, and train nothing."""

import asyncio
import hashlib
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import grpc

from grouphead_api.connection import NO_ANSWER, RETRY_SECONDS, Endpoint, bearer
from grouphead_api.v1 import cluster_pb2 as cluster
from grouphead_api.v1 import cluster_pb2_grpc
from grouphead_service.limits import CHUNK_BYTES
from grouphead_service.tasks import wait_at_most

_LOG_SECONDS = 10.0
_ROW_SECONDS = 5.0
_RESULT = bytes(4096)
_EARLIER_ROWS = 400
"""A job starts with so many, as if it had run for long, so that its charts are full."""


def metric_rows(steps: range) -> bytes:
    """Lines of metrics.jsonl. Every 100th step has an evaluation."""
    rows = []
    for step in steps:
        values = f'"time": {1.8e9 + step / 7:.7f}, "lr": 0.05, "loss": {random.random():.16f}'
        rows.append(f'{{"step": {step}, "phase": "train", {values}}}\n')
        if step % 100 == 0:
            accuracy = f'"accuracy": {random.random():.4f}'
            rows.append(f'{{"step": {step}, "phase": "test", {values}, {accuracy}}}\n')
    return "".join(rows).encode()


class Host:
    """Its jobs last `job_seconds` on average. Those of `histories` send that file as metrics."""

    def __init__(
        self,
        channel: grpc.aio.Channel,
        token: str,
        name: str,
        devices: int,
        job_seconds: float,
        histories: Mapping[str, Path],
    ) -> None:
        self._histories = histories
        self._agent = cluster_pb2_grpc.AgentServiceStub(channel)
        self._worker = cluster_pb2_grpc.WorkerServiceStub(channel)
        self._metadata, self._name, self._job_seconds = bearer(token), name, job_seconds
        self._offers = [{"name": f"cuda:{i}", "uuid": f"GPU-{name}-{i}"} for i in range(devices)]
        self._attempts: dict[tuple[str, int], cluster.AttemptReport] = {}
        self._changed = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            async for response in self._agent.Attach(self._reports(), metadata=self._metadata):
                orders = {(each.attempt.job_id, each.attempt.number) for each in response.orders}
                for key in self._attempts.keys() - orders:
                    del self._attempts[key]
                for key in orders - self._attempts.keys():
                    attempt = cluster.AttemptId(job_id=key[0], number=key[1])
                    self._attempts[key] = cluster.AttemptReport(attempt=attempt)
                    tasks.create_task(self._run_attempt(self._attempts[key]))

    async def _reports(self) -> AsyncIterator[cluster.AttachRequest]:
        while True:
            self._changed.clear()
            yield cluster.AttachRequest(
                host=self._name,
                instance="simulated",
                devices=self._offers,
                attempts=self._attempts.values(),
            )
            await wait_at_most(1.0, self._changed.wait())

    async def _run_attempt(self, report: cluster.AttemptReport) -> None:
        where = {"attempt": report.attempt, "host": self._name}
        request = cluster.ClaimWorkersRequest(**where)
        claim = await _call(self._agent.ClaimWorkers, request, self._metadata)
        for worker in claim.workers:
            report.processes.add(rank=worker.rank, slot=worker.slot, pid=1000 + worker.slot)
        self._changed.set()
        # Each host of a job draws the same length for it.
        seconds = random.Random(report.attempt.job_id).expovariate(1 / self._job_seconds)
        await asyncio.gather(*(self._train(worker, where, seconds) for worker in claim.workers))
        if claim.workers[0].rank == 0:
            digest = hashlib.sha256(_RESULT).hexdigest()
            chunk = {"size": len(_RESULT), "sha256": digest, "data": _RESULT}
            upload = cluster.UploadOutputRequest(**where, path="weights.safetensors", chunk=chunk)
            await _call(self._agent.UploadOutput, upload, self._metadata)
        for process in report.processes:
            process.exit.description = "exited with status 0"
        report.done = True
        self._changed.set()

    async def _send_history(self, path: Path, where: dict) -> None:
        with path.open("rb") as stream:
            while data := stream.read(CHUNK_BYTES):
                fields = {
                    "path": "metrics.jsonl",
                    "offset": stream.tell() - len(data),
                    "data": data,
                }
                append = cluster.AppendOutputRequest(**where, **fields)
                await _call(self._agent.AppendOutput, append, self._metadata)

    async def _train(self, worker: cluster.WorkerLaunch, where: dict, seconds: float) -> None:
        metadata = bearer(worker.token)
        await _call(self._worker.GetAssignment, cluster.GetAssignmentRequest(), metadata)
        # Real workers take seconds to build their nets, and not all the same.
        await asyncio.sleep(random.uniform(1, 2))
        try:
            await _call(self._worker.Join, cluster.JoinRequest(parameter_hash="same"), metadata)
        except grpc.aio.AioRpcError as error:
            # The job has had to make way for one that it overtook.
            if error.code() is grpc.StatusCode.ABORTED:
                return
            raise
        history = self._histories.get(where["attempt"].job_id)
        if history and worker.rank == 0:
            await self._send_history(history, where)
        begun, step, logged = time.monotonic(), 0, worker.log_offset
        next_line, next_row, rows, sent = random.uniform(0, _LOG_SECONDS), 0.0, range(1), 0
        while (elapsed := time.monotonic() - begun) < seconds or not step:
            step += 1
            progress = {"step": step, "loss": 1 / step, "images_per_second": 1000}
            results = [{"name": "accuracy", "value": random.random()}]
            request = cluster.ReportProgressRequest(progress=progress | {"test": results})
            answer = await _call(self._worker.ReportProgress, request, metadata)
            if answer.stop:
                break
            if elapsed > next_line:
                path, line = f"logs/rank-{worker.rank}.log", b"step %d\n" % step
                append = cluster.AppendOutputRequest(**where, path=path, offset=logged, data=line)
                logged = (await _call(self._agent.AppendOutput, append, self._metadata)).size
                next_line += _LOG_SECONDS
            if worker.rank == 0 and elapsed >= next_row and not history:
                rows = range(rows.stop, rows.stop + (1 if sent else _EARLIER_ROWS))
                data = {"path": "metrics.jsonl", "offset": sent, "data": metric_rows(rows)}
                append = cluster.AppendOutputRequest(**where, **data)
                sent = (await _call(self._agent.AppendOutput, append, self._metadata)).size
                next_row = elapsed + _ROW_SECONDS * random.uniform(0.5, 1.5)
            await asyncio.sleep(min(answer.next_report_seconds, seconds - elapsed))
        finish = cluster.FinishRequest(completed=not answer.stop)
        await _call(self._worker.Finish, finish, metadata)


async def _call(method: Callable[..., Awaitable[Any]], request: object, metadata: object) -> Any:
    """Like the real ones, it tries again if the coordinator is too busy to take the call."""
    while True:
        try:
            return await method(request, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            if error.code() not in NO_ANSWER:
                raise
        await asyncio.sleep(RETRY_SECONDS)


def simulate(address: str, token: str, count: int, *settings: Any) -> None:
    """Runs until it is killed. Hosts attach over a second, so that their heartbeats are spread."""

    async def run_host(number: int) -> None:
        await asyncio.sleep(number / count)
        async with Endpoint(address).aio_channel() as channel:
            await Host(channel, token, f"host-{number}", *settings).run()

    async def run_all() -> None:
        await asyncio.gather(*map(run_host, range(count)))

    asyncio.run(run_all())
