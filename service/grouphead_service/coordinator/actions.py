"""What users do to jobs. A change is on disk before it is acknowledged."""

import asyncio
import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from typing import Any

from grouphead.errors import InputError, suggest
from grouphead.spec.job import JobSpec
from grouphead.spec.units import format_size
from grouphead_api.v1 import jobs_pb2
from grouphead_service import limits, transfer
from grouphead_service.auth.tokens import Caller
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.errors import BusyError, DeniedError, StateError, TakenError
from grouphead_service.jobs import admission, halving, lifecycle
from grouphead_service.jobs.shares import devices_of
from grouphead_service.status import (
    Condition,
    JobStatus,
    MetricSeries,
    Role,
    State,
    UserLimits,
    UserStatus,
)
from grouphead_service.store.records import Job
from grouphead_service.transfer import File

_LOG = logging.getLogger("grouphead_service")

_FILTERS = 32

_FEW_FILES = 16
"""Looking at so many takes less time than handing the work to a thread."""

_PARSER = ThreadPoolExecutor(1, "yaml")
"""The largest job takes seconds and 200 MB. Many at once must not use up the shared threads."""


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
        return status if caller.owns(job) else replace(brief(status), events=status.events)

    def page(
        self,
        states: Collection[State],
        owner: str,
        size: int,
        token: str,
        tags: Collection[str] = (),
        where: Collection[str] = (),
        words: Collection[str] = (),
    ) -> tuple[list[JobStatus], str]:
        """With the token of the next page. Jobs that come meanwhile shift nothing."""
        if size < 0 or (token and not (token.isascii() and token.isdecimal() and len(token) < 19)):
            raise InputError("the page's size is negative, or its token is not one of ours")
        size = min(size or limits.PAGE_JOBS, limits.PAGE_JOBS)
        limits.require_at_most(
            len(tags) + len(where), _FILTERS, "tags and conditions", "give fewer"
        )
        conditions = list(map(Condition.parse, where))
        matches = [
            job.number
            for job in (self._jobs.running if conditions else ())
            if all(each.is_met(job.progress.test) for each in conditions)
        ]
        before = int(token or 2**62)
        ids = self._store.ids(states, owner, before, size + 1, tags, conditions, matches, words)
        jobs = [self._jobs.job(job_id) for job_id in ids[:size]]
        statuses = [brief(self._coordinator.status(job)) for job in jobs]
        return statuses, str(jobs[-1].number) if len(ids) > size else ""

    async def series(self, caller: Caller, job_id: str) -> Sequence[MetricSeries]:
        """Others than the owner get those series whose latest values are in the job's status."""
        job = self._jobs.find(job_id)
        path = self._files().output(job, transfer.METRICS)
        found = await self._coordinator.series.read(path, job.batch_size)
        return found if caller.owns(job) else tuple(filter(_is_public, found))

    async def settings(self, caller: Caller, job_id: str) -> Mapping[str, Any]:
        """What its job.yaml holds, from the store, since a job that has not run has no files."""
        job = self.owned(caller, job_id, "read the settings of")
        return await asyncio.to_thread(_resolved, self._store.spec(job)[0])

    async def missing_inputs(self, caller: Caller, digests: Sequence[str]) -> list[str]:
        limits.require_at_most(len(digests), limits.INPUT_FILES, "files to upload", "upload fewer")
        sizes = await self._claim_inputs(caller, digests)
        return [digest for digest in digests if digest not in sizes]

    async def upload_input(self, caller: Caller, chunk: jobs_pb2.Chunk) -> int:
        limits.require_at_most(chunk.size, limits.INPUT_BYTES, "the file's bytes", "send less")
        target = self._files().input(caller.name, chunk.sha256)
        if target.exists() and target.stat().st_size == chunk.size:
            return chunk.size
        if chunk.offset == 0:
            upload = File("", chunk.size, chunk.sha256)
            self._require_disk(caller.name, await self._disk_used(caller.name, [upload]))
        return await self._files().uploads.receive(target, chunk)

    async def submit(self, caller: Caller, request: jobs_pb2.SubmitJobRequest) -> Job:
        if request.HasField("local_folder") != (self._coordinator.files is None):
            raise InputError("`run` must name a local folder, and a cluster's job must not")
        if request.yaml or request.copy_of or not request.spec:
            request = await self._spelt_out(caller, request)
        job, submission = admission.admit(request, caller.name, self._coordinator.settings.restarts)
        if submission.inputs and job.local_folder is None:
            await self._require_inputs(caller, submission.inputs)
        used = await self._disk_used(caller.name, submission.inputs)
        if earlier := self._store.job_with_key(caller.name, request.key):
            job_id, fingerprint = earlier
            if fingerprint != submission.fingerprint:
                raise TakenError(f"that key is job {job_id}'s, which differs; use another key")
        else:
            self._require_room_in_queue()
            self._require_disk(caller.name, used)
            job = admission.within_limits(job, self._coordinator.limits_of(caller.name))
            job_id = self._jobs.add(job, submission).id
        await self._store.sync()
        return self._jobs.job(job_id)

    async def cancel(self, caller: Caller, job_id: str, force: bool) -> Job:
        job = self.owned(caller, job_id, "cancel")
        job = self._jobs.change(lifecycle.cancelled(job, force, caller.name))
        await self._store.sync()
        return job

    async def set_priority(self, caller: Caller, job_id: str, priority: int) -> Job:
        """An admin may pass the limit of the job's owner."""
        job = self.owned(caller, job_id, "change")
        if job.state.has_ended:
            raise StateError(f"job {job.id} has ended, so its priority no longer matters")
        most = self._coordinator.limits_of(job.owner).max_priority
        admission.check_priority(priority, job.owner, None if caller.role is Role.ADMIN else most)
        job = self._jobs.change(lifecycle.reprioritized(job, priority, caller.name))
        await self._store.sync()
        return job

    async def users(self, caller: Caller) -> list[UserStatus]:
        """All to an admin, by name. Anyone else gets their own."""
        names = {caller.name}
        if caller.role is Role.ADMIN:
            names |= {t.name for t in self._coordinator.tokens.valid() if t.role is not Role.AGENT}
            names |= {*self._store.owners(), *self._coordinator.limits}
        return await self._user_statuses(sorted(names))

    async def set_user(self, caller: Caller, name: str, changes: Mapping[str, Any]) -> UserStatus:
        """`changes` are to fields of `UserLimits`, which None puts back to their defaults."""
        if caller.role is not Role.ADMIN:
            raise DeniedError("only an admin may change a user's limits")
        name, defaults = limits.checked_name(name, "a user's name"), vars(UserLimits())
        for key in changes.keys() - defaults.keys():
            raise InputError(f"a user has no limit {key[:100]!r}; {suggest(key[:100], defaults)}")
        given = {key: defaults[key] if value is None else value for key, value in changes.items()}
        admission.check_user_limits(new := replace(self._coordinator.limits_of(name), **given))
        self._coordinator.set_limits(name, new)
        if (most := changes.get("max_priority")) is not None:
            for job in self._jobs.live_of(name):
                if job.terms.priority > most:
                    self._jobs.change(lifecycle.reprioritized(job, most, caller.name))
        await self._store.sync()
        _LOG.info("%s changed %s: %s", caller.name, name, given)
        return (await self._user_statuses([name]))[0]

    async def resume(self, caller: Caller, request: jobs_pb2.ResumeJobRequest) -> Job:
        from grouphead.formats.weights import weights_step  # Here, since it loads NumPy.

        used = await self._disk_used(self.owned(caller, request.job_id, "resume").owner)
        job, files = self.owned(caller, request.job_id, "resume"), self._files()
        job, spec = admission.readmit(job, self._store.spec(job)[0], request)
        job = admission.within_limits(job, self._coordinator.limits_of(job.owner))
        self._require_disk(job.owner, used)
        self._require_room_in_queue()
        weights = files.output(job, transfer.WEIGHTS)
        if weights.exists() and not any(files.size(job, c.file.path) for c in job.checkpoints):
            raise StateError(
                f"job {job.id} has trained weights but no checkpoint, so a resume would start from "
                "nothing, and replace them; download them, and submit a job with --set weights=FILE"
            )
        job = self._jobs.change(lifecycle.resumed(halving.spared(job), caller.name), spec)
        if weights_step(weights) is None:
            # Release 0.1.0 noted no step, so its weights would pass for the newest.
            weights.unlink(missing_ok=True)
        await self._store.sync()
        return job

    async def delete(self, caller: Caller, job_id: str) -> Job:
        job, files = self.owned(caller, job_id, "delete"), self._files()
        if not job.state.has_ended:
            raise StateError(f"job {job.id} is {job.state}; first cancel it")

        def forget() -> None:
            self._coordinator.sweeps.before_deleting(job)
            self._store.delete_job(job)

        try:
            forget()
        except BusyError:
            # The disk is so full that the files must go first.
            files.remove_outputs(job.id)
            forget()
        await asyncio.to_thread(files.remove_outputs, job.id)
        self._coordinator.review_disk(job.owner)
        await self._store.sync()
        return job

    async def _spelt_out(
        self, caller: Caller, request: jobs_pb2.SubmitJobRequest
    ) -> jobs_pb2.SubmitJobRequest:
        """The request as a client would have made it: with a `spec`, and all of its `inputs`."""
        from grouphead.formats.job_text import parse_job  # Here, since `run` never needs it.

        if bool(request.spec) == bool(request.yaml.strip()):
            raise InputError("the job is empty, or is given twice; give its YAML or its spec")
        size = len(request.yaml.encode())
        limits.require_at_most(size, limits.YAML_BYTES, "the job's bytes", "use `grouphead submit`")
        whole = jobs_pb2.SubmitJobRequest()
        whole.CopyFrom(request)
        if request.copy_of:
            old, own = self.owned(caller, request.copy_of, "copy"), {f.path for f in request.inputs}
            inputs = [file for file in self._store.inputs(old) if file.path not in own]
            await asyncio.to_thread(self._files().share_inputs, inputs, old.owner, caller.name)
            whole.inputs.extend(file.to_message() for file in inputs)
        if not request.spec:
            uploads = {f"/{file.path}" for file in whole.inputs}
            whole.spec = await asyncio.get_running_loop().run_in_executor(
                _PARSER, lambda: parse_job(request.yaml, request.working_folder, uploads).to_wire()
            )
        return whole

    async def _user_statuses(self, names: Sequence[str]) -> list[UserStatus]:
        disks = {name: await self._coordinator.disk.of(name) for name in names}
        shares, queued = self._coordinator.shares(), Counter[str]()
        running = Counter(job.owner for job in self._jobs.running)
        for line in self._jobs.queue.lines():
            queued[line[0].owner] += len(line)
        return [
            UserStatus(
                name,
                shares.limits_of(name),
                running[name],
                queued[name],
                devices_of(name, shares.held) + devices_of(name, shares.stopping),
                disks[name],
                {kind: shares.seconds.get((name, kind), 0.0) for kind in ("cuda", "cpu")},
            )
            for name in names
        ]

    async def _disk_used(self, owner: str, inputs: Sequence[File] = ()) -> int | None:
        """With those inputs. It is not measured for a user who has no limit."""
        if self._coordinator.limits_of(owner).max_disk is None:
            return None
        return await self._coordinator.disk.of(owner, inputs)

    def _require_disk(self, owner: str, used: int | None) -> None:
        limit = self._coordinator.limits_of(owner).max_disk
        if used is not None and limit is not None and used >= limit:
            raise DeniedError(
                f"{owner}'s jobs would take {format_size(used)} of the coordinator's disk, and the "
                f"limit is {format_size(limit)}; make room with `grouphead delete ID`"
            )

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

    def _require_room_in_queue(self, jobs: int = 1) -> None:
        if len(self._jobs.queue) + jobs > limits.QUEUED_JOBS:
            raise BusyError(f"the queue is full, with {limits.QUEUED_JOBS:,} jobs; try later")


@lru_cache(32)
def _resolved(spec: str) -> Mapping[str, Any]:
    from grouphead.formats.job_files import resolved_job  # Here, since it loads NumPy.

    return resolved_job(JobSpec.from_wire(spec))


def _is_public(series: MetricSeries) -> bool:
    if series.phase == "test":
        return series.name != "lr"
    return series.name in ("loss", "images_per_second")


def brief(status: JobStatus) -> JobStatus:
    failure = status.failure and replace(status.failure, detail="")
    progress = replace(status.progress, data_summary="")
    return replace(status, progress=progress, notices=(), events=(), failure=failure)
