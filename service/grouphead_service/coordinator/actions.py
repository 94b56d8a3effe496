"""What users do to jobs. A change is on disk before it is acknowledged."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from grouphead.errors import InputError
from grouphead_api.v1 import jobs_pb2
from grouphead_service import limits, transfer
from grouphead_service.auth.tokens import Caller
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.errors import BusyError, StateError, TakenError
from grouphead_service.jobs import admission, lifecycle
from grouphead_service.status import JobStatus, State
from grouphead_service.store.records import Job
from grouphead_service.transfer import File

if TYPE_CHECKING:
    from grouphead_service.files.series import MetricSeries

_FEW_FILES = 16
"""Looking at so many takes less time than handing the work to a thread."""


class UserActions:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._jobs = coordinator.jobs
        self._store = coordinator.store
        self._files = coordinator.require_files

    def owned(self, caller: Caller, job_id: str, verb: str) -> Job:
        job = self._jobs.find(job_id)
        caller.require_ownership(job, verb)
        return job

    def status(self, caller: Caller, job: Job) -> JobStatus:
        """Only the owner sees what may quote the job's code and logs."""
        status = self._coordinator.status(job)
        return status if caller.owns(job) else replace(_brief(status), events=status.events)

    def page(
        self, states: Collection[State], owner: str, size: int, token: str
    ) -> tuple[list[JobStatus], str]:
        """With the token of the next page. Jobs that come meanwhile shift nothing."""
        if size < 0 or (token and not (token.isascii() and token.isdecimal() and len(token) < 19)):
            raise InputError("the page's size is negative, or its token is not one of ours")
        size = min(size or limits.PAGE_JOBS, limits.PAGE_JOBS)
        ids = self._store.ids(states, owner, int(token or 2**62), size + 1)
        jobs = [self._jobs.job(job_id) for job_id in ids[:size]]
        statuses = [_brief(self._coordinator.status(job)) for job in jobs]
        return statuses, str(jobs[-1].number) if len(ids) > size else ""

    async def series(self, caller: Caller, job_id: str) -> Sequence["MetricSeries"]:
        """Others than the owner get those series whose latest values are in the job's status."""
        job = self._jobs.find(job_id)
        path = self._files().output(job, transfer.METRICS)
        found = await self._coordinator.series.read(path, job.batch_size)
        return found if caller.owns(job) else tuple(filter(_is_public, found))

    async def missing_inputs(self, caller: Caller, digests: Sequence[str]) -> list[str]:
        limits.require_at_most(len(digests), limits.INPUT_FILES, "files to upload", "upload fewer")
        sizes = await self._claim_inputs(caller, digests)
        return [digest for digest in digests if digest not in sizes]

    async def upload_input(self, caller: Caller, chunk: jobs_pb2.Chunk) -> int:
        limits.require_at_most(chunk.size, limits.INPUT_BYTES, "the file's bytes", "send less")
        target = self._files().input(caller.name, chunk.sha256)
        if target.exists() and target.stat().st_size == chunk.size:
            return chunk.size
        return await self._files().uploads.receive(target, chunk)

    async def submit(self, caller: Caller, request: jobs_pb2.SubmitJobRequest) -> Job:
        if request.HasField("local_folder") != (self._coordinator.files is None):
            raise InputError("`run` must name a local folder, and a cluster's job must not")
        job, submission = admission.admit(request, caller.name, self._coordinator.settings.restarts)
        if submission.inputs:
            await self._require_inputs(caller, submission.inputs)
        if earlier := self._store.job_with_key(caller.name, request.key):
            job_id, fingerprint = earlier
            if fingerprint != submission.fingerprint:
                raise TakenError(f"that key is job {job_id}'s, which differs; use another key")
        else:
            self._require_room_in_queue()
            job_id = self._jobs.add(job, submission).id
        await self._store.sync()
        return self._jobs.job(job_id)

    async def cancel(self, caller: Caller, job_id: str, force: bool) -> Job:
        job = self.owned(caller, job_id, "cancel")
        job = self._jobs.change(lifecycle.cancelled(job, force, caller.name))
        await self._store.sync()
        return job

    async def resume(self, caller: Caller, request: jobs_pb2.ResumeJobRequest) -> Job:
        from grouphead.formats.weights import weights_step  # Here, since it loads NumPy.

        job, files = self.owned(caller, request.job_id, "resume"), self._files()
        job, spec = admission.readmit(job, self._store.spec(job)[0], request)
        self._require_room_in_queue()
        weights = files.output(job, transfer.WEIGHTS)
        if weights.exists() and not any(files.size(job, c.file.path) for c in job.checkpoints):
            raise StateError(
                f"job {job.id} has trained weights but no checkpoint, so a resume would start from "
                "nothing, and replace them; download them, and submit a job with --set weights=FILE"
            )
        job = self._jobs.change(lifecycle.resumed(job, caller.name), spec)
        if weights_step(weights) is None:
            # Release 0.1.0 noted no step, so its weights would pass for the newest.
            weights.unlink(missing_ok=True)
        await self._store.sync()
        return job

    async def delete(self, caller: Caller, job_id: str) -> Job:
        job, files = self.owned(caller, job_id, "delete"), self._files()
        if not job.state.has_ended:
            raise StateError(f"job {job.id} is {job.state}; first cancel it")
        try:
            self._store.delete_job(job)
        except BusyError:
            # The disk is so full that the files must go first.
            files.remove_outputs(job.id)
            self._store.delete_job(job)
        await asyncio.to_thread(files.remove_outputs, job.id)
        await self._store.sync()
        return job

    async def _require_inputs(self, caller: Caller, inputs: Sequence[File]) -> None:
        digests = [file.sha256 for file in inputs]
        sizes = await self._claim_inputs(caller, digests)
        for file in inputs:
            if sizes.get(file.sha256) != file.size:
                raise StateError(f'"{file.path}" has not been uploaded; send it with UploadInput')

    async def _claim_inputs(self, caller: Caller, digests: Sequence[str]) -> dict[str, int]:
        if len(digests) <= _FEW_FILES:
            return self._files().claim_inputs(caller.name, digests)
        return await asyncio.to_thread(self._files().claim_inputs, caller.name, digests)

    def _require_room_in_queue(self) -> None:
        if len(self._jobs.queue) >= limits.QUEUED_JOBS:
            raise BusyError(f"the queue is full, with {limits.QUEUED_JOBS:,} jobs; try later")


def _is_public(series: "MetricSeries") -> bool:
    if series.phase == "test":
        return series.name != "lr"
    return series.name in ("loss", "images_per_second")


def _brief(status: JobStatus) -> JobStatus:
    failure = status.failure and replace(status.failure, detail="")
    progress = replace(status.progress, data_summary="")
    return replace(status, progress=progress, notices=(), events=(), failure=failure)
