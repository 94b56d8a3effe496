# ruff: noqa: N802 (gRPC finds a handler by the name of its RPC)
"""Node 0's answers to agents. Its own workers use the output folder, and the others get copies."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from grouphead.runs.takeover import PendingStart
from grouphead_api.v1 import cluster_pb2 as cluster
from grouphead_service import transfer
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.errors import DeniedError, NotFoundError
from grouphead_service.files.storage import read_chunks
from grouphead_service.nodes.placement import host_of
from grouphead_service.rpc.agents import AgentService
from grouphead_service.store.records import AttemptId, Job


@dataclass
class _Log:
    """It stays open, since rank 0 moves the logs of a pending start after its first step."""

    stream: BinaryIO
    received: int = 0


class NodeAgentService(AgentService):
    """Files are sent from where they lie. Only logs come back."""

    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__(coordinator)
        self._logs: dict[tuple[str, str], _Log] = {}

    def close(self) -> None:
        for log in self._logs.values():
            log.stream.close()

    async def ClaimWorkers(
        self, request: cluster.ClaimWorkersRequest, context: object
    ) -> cluster.ClaimWorkersResponse:
        claim = await super().ClaimWorkers(request, context)
        if request.host == host_of(0):
            return claim
        job = self._job_of(request)
        logs = PendingStart(_folder(job)).logs
        logs.mkdir(exist_ok=True)
        for path in (transfer.log_path(worker.rank) for worker in claim.workers):
            if (request.host, path) not in self._logs:
                self._logs[request.host, path] = _Log((logs / Path(path).name).open("ab", 0))
        claim.ClearField("local_folder")
        claim.continued.extend(_needed_to_start(job))
        return claim

    async def FetchFile(
        self, request: cluster.FetchFileRequest, context: object
    ) -> AsyncIterator[cluster.FetchFileResponse]:
        job = self._job_of(request)
        if request.output_path in _needed_to_start(job):
            path = _folder(job) / request.output_path
        elif self._coordinator.store.input_digest(job, request.input_path):
            path = Path("/", request.input_path)
        else:
            raise NotFoundError("the job has no such file")
        async for data, _ in read_chunks(path, request.offset, str(path)):
            yield cluster.FetchFileResponse(data=data)

    async def AppendOutput(
        self, request: cluster.AppendOutputRequest, context: object
    ) -> cluster.AppendOutputResponse:
        self._job_of(request)
        if (log := self._logs.get((request.host, request.path))) is None:
            raise DeniedError(f"{request.path[:200]!r} is not that node's to write")
        if 0 <= request.offset <= log.received:
            try:
                log.received += log.stream.write(request.data[log.received - request.offset :])
            except OSError:
                # As on node 0, a log that has no room is cut short, and holds nothing up.
                log.received = max(log.received, request.offset + len(request.data))
        return cluster.AppendOutputResponse(size=log.received)

    def _job_of(
        self,
        request: cluster.ClaimWorkersRequest
        | cluster.FetchFileRequest
        | cluster.AppendOutputRequest,
    ) -> Job:
        attempt = AttemptId(request.attempt.job_id, request.attempt.number)
        return self._attempts.running_on(attempt, request.host)


def _folder(job: Job) -> Path:
    assert job.local_folder is not None, "a coordinator that keeps no files takes no other job"
    return Path(job.local_folder)


def _needed_to_start(job: Job) -> list[str]:
    """All ranks must start from one checkpoint, and know alike whether the start is pending."""
    folder, step = _folder(job), job.progress.step
    stored = (str(each.relative_to(folder)) for each in folder.glob(f"{transfer.CHECKPOINTS}/*"))
    checkpoints = [path for path in stored if step and transfer.checkpoint_step(path) == step]
    return [*PendingStart(folder).markers, *checkpoints]
