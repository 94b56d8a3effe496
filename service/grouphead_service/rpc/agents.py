# ruff: noqa: N802 (gRPC finds a handler by the name of its RPC)

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing, closing, suppress
from urllib.parse import unquote

import grpc

from grouphead.errors import InputError
from grouphead_api.v1 import cluster_pb2 as cluster
from grouphead_api.v1 import cluster_pb2_grpc
from grouphead_service import transfer
from grouphead_service.auth.guard import Context
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.errors import NotFoundError
from grouphead_service.files.outputs import OutputReceiver
from grouphead_service.files.storage import read_chunks
from grouphead_service.hosts.agent_stream import AgentStream
from grouphead_service.store.records import AttemptId, AttemptPhase, Job

_UNREAD_BYTES = 4 << 20
_PRIVATE_PATHS = 8


class AgentService(cluster_pb2_grpc.AgentServiceServicer):
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._attempts = coordinator.attempts

    async def Attach(
        self, request_iterator: AsyncIterator[cluster.AttachRequest], context: Context
    ) -> AsyncIterator[cluster.AttachResponse]:
        if (first := await anext(request_iterator, None)) is None:
            raise InputError("the stream ended before it named a host")
        hosts, jobs = self._coordinator.hosts, self._coordinator.jobs
        with closing(AgentStream(hosts, jobs, first, _ip_of(context))) as stream:
            self._coordinator.private_paths.update(first.private_paths[:_PRIVATE_PATHS])
            listening = asyncio.create_task(_listen(request_iterator, stream))
            try:
                async with aclosing(stream.orders()) as states:
                    async for running in states:
                        yield cluster.AttachResponse(orders=map(_order, running))
            finally:
                listening.cancel()

    async def ClaimWorkers(
        self, request: cluster.ClaimWorkersRequest, context: object
    ) -> cluster.ClaimWorkersResponse:
        coordinator, files = self._coordinator, self._coordinator.files
        job = self._attempts.running_on(_attempt(request.attempt), request.host)
        held = await asyncio.to_thread(files.outputs, job) if files else {}
        job = self._attempts.running_on(job.attempt_id, request.host)
        sizes = Counter(worker.slot.host for worker in job.workers)
        peers = (coordinator.hosts.get(host) for host in sizes if host != request.host)
        spec, working_folder = coordinator.store.spec(job)
        response = cluster.ClaimWorkersResponse(
            spec=spec,
            working_folder=working_folder,
            owner=job.owner,
            host_sizes=sizes.values(),
            peer_addresses=[peer.address for peer in peers if peer and peer.address],
            threads=job.terms.threads,
            local_folder=job.local_folder or "",
            inputs=[file.to_message() for file in coordinator.store.inputs(job)],
            checkpoints=[each.file.to_message() for each in job.checkpoints],
            checkpoints_kept=coordinator.settings.checkpoints_kept,
            private_paths=coordinator.private_paths,
        )
        for worker in job.workers_on(request.host):
            response.workers.add(
                rank=worker.rank,
                slot=worker.slot.index,
                token=coordinator.tokens.create_for_worker(job.attempt_id, worker.rank),
                log_offset=held.get(transfer.log_path(worker.rank), 0),
            )
        if job.workers[0].slot.host == request.host:
            growing = filter(transfer.only_grows, held)
            response.continued.extend(path for path in growing if transfer.log_rank(path) is None)
            # Rank 0 compares its data, code and results with those of the attempts before.
            earlier = (*transfer.RECORDS, transfer.BEST)
            response.continued.extend(path for path in earlier if path in held)
        return response

    async def ExchangeKeys(
        self, request: cluster.ExchangeKeysRequest, context: object
    ) -> cluster.ExchangeKeysResponse:
        keys = await self._attempts.exchange_keys(
            _attempt(request.attempt), request.rank, request.round, request.keys
        )
        return cluster.ExchangeKeysResponse(keys=keys)

    async def FetchFile(
        self, request: cluster.FetchFileRequest, context: object
    ) -> AsyncIterator[cluster.FetchFileResponse]:
        job = self._attempts.running_on(_attempt(request.attempt), request.host)
        files = self._coordinator.require_files()
        if request.HasField("output_path"):
            name, path = request.output_path, files.output(job, request.output_path)
        elif digest := self._coordinator.store.input_digest(job, request.input_path):
            name, path = request.input_path, files.input(job.owner, digest)
        else:
            raise NotFoundError("the job has no such input")
        async for data, _ in read_chunks(path, request.offset, name):
            yield cluster.FetchFileResponse(data=data)

    async def UploadOutput(
        self, request: cluster.UploadOutputRequest, context: object
    ) -> cluster.UploadOutputResponse:
        received = await self._receiver().upload(
            _attempt(request.attempt), request.host, request.path, request.chunk
        )
        return cluster.UploadOutputResponse(received=received)

    async def AppendOutput(
        self, request: cluster.AppendOutputRequest, context: object
    ) -> cluster.AppendOutputResponse:
        size = await self._receiver().append(
            _attempt(request.attempt), request.host, request.path, request.offset, request.data
        )
        has_grown = size // _UNREAD_BYTES > request.offset // _UNREAD_BYTES
        if has_grown and request.path == transfer.METRICS:
            # Rows are read as they come, so the first to open a long job's charts need not wait.
            coordinator = self._coordinator
            job = coordinator.jobs.job(request.attempt.job_id)
            path = coordinator.require_files().output(job, transfer.METRICS)
            await coordinator.series.read(path, job.batch_size)
        return cluster.AppendOutputResponse(size=size)

    def _receiver(self) -> OutputReceiver:
        coordinator, kept = self._coordinator, self._coordinator.settings.checkpoints_kept
        return OutputReceiver(
            coordinator.store, coordinator.jobs, coordinator.require_files(), kept
        )


async def _listen(reports: AsyncIterator[cluster.AttachRequest], stream: AgentStream) -> None:
    with closing(stream), suppress(grpc.aio.BaseError):
        async for report in reports:
            stream.hear(report)


def _ip_of(context: Context) -> str:
    """A peer is given as in "ipv4:10.0.0.2:5000" or "ipv6:%5B::1%5D:5000"."""
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")


def _attempt(message: cluster.AttemptId) -> AttemptId:
    return AttemptId(message.job_id, message.number)


def _order(job: Job) -> cluster.Order:
    attempt = cluster.AttemptId(job_id=job.id, number=job.attempt.number)
    return cluster.Order(attempt=attempt, kill=job.phase is AttemptPhase.KILLING)
