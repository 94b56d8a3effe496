"""The files that come back from a running attempt, into its job's output folder."""

import asyncio

from grouphead.errors import InputError
from grouphead_api.v1 import jobs_pb2
from grouphead_service import limits, transfer
from grouphead_service.disk import write_at
from grouphead_service.errors import DeniedError
from grouphead_service.files.storage import JobFiles
from grouphead_service.jobs import lifecycle
from grouphead_service.jobs.attempts import Attempts
from grouphead_service.jobs.table import JobTable
from grouphead_service.store.database import Store
from grouphead_service.store.records import AttemptId, CheckpointRecord, Job
from grouphead_service.transfer import File

_NEVER_REFUSED = (
    transfer.JOB,
    transfer.WEIGHTS,
    transfer.BEST,
    transfer.METRICS,
    *transfer.RECORDS,
)


class OutputReceiver:
    """A host may send its own ranks' logs. All else comes from rank 0's."""

    def __init__(
        self, store: Store, jobs: JobTable, files: JobFiles, checkpoints_kept: int
    ) -> None:
        self._store = store
        self._jobs = jobs
        self._attempts = Attempts(jobs)
        self._files = files
        self._checkpoints_kept = checkpoints_kept

    async def upload(self, attempt: AttemptId, host: str, path: str, chunk: jobs_pb2.Chunk) -> int:
        job = await self._admit(attempt, host, path, chunk.size, is_start=chunk.offset == 0)
        received = await self._files.uploads.receive(
            self._files.output(job, path), chunk, lambda: self._attempts.running_on(attempt, host)
        )
        if received == chunk.size:
            self._jobs.changes.announce(job.id)
            if (step := transfer.checkpoint_step(path)) is not None:
                file = File(path, chunk.size, chunk.sha256)
                await self._record(attempt, CheckpointRecord(step, attempt.number, file))
        return received

    async def append(
        self, attempt: AttemptId, host: str, path: str, offset: int, data: bytes
    ) -> int:
        if offset < 0 or not transfer.only_grows(path):
            raise InputError(f"{path[:200]!r} cannot be added to at offset {offset}")
        job = await self._admit(attempt, host, path, offset + len(data), is_start=offset == 0)
        if offset > (size := self._files.size(job, path) or 0):
            return size
        self._files.uploads.require_room(len(data))
        target = self._files.output(job, path)
        target.parent.mkdir(parents=True, exist_ok=True)
        size = write_at(target, offset, data)
        self._jobs.changes.announce(job.id)
        return size

    async def _admit(
        self, attempt: AttemptId, host: str, path: str, size: int, is_start: bool
    ) -> Job:
        job, rank = self._attempts.running_on(attempt, host), transfer.log_rank(path)
        if (rank or 0) not in (worker.rank for worker in job.workers_on(host)):
            raise DeniedError(f"{path[:200]!r} is not that host's to write")
        limit = limits.OUTPUT_FILE_BYTES if rank is None else limits.LOG_BYTES
        limits.require_at_most(size, limit, "its size in bytes", "write less")
        is_usual = path in _NEVER_REFUSED or (rank, transfer.checkpoint_step(path)) != (None, None)
        if is_start and not is_usual and self._files.size(job, path) is None:
            count = len(await asyncio.to_thread(self._files.outputs, job)) + 1
            limits.require_at_most(count, limits.OUTPUT_FILES, "the job's files", "write fewer")
        return self._attempts.running_on(attempt, host)

    async def _record(self, attempt: AttemptId, checkpoint: CheckpointRecord) -> None:
        """The record is on disk before any older checkpoint is removed."""
        job, kept = self._attempts.running(attempt), self._checkpoints_kept
        job = self._jobs.change(lifecycle.checkpointed(job, checkpoint, kept))
        await self._store.sync()
        self._files.prune_checkpoints(self._jobs.job(job.id))
