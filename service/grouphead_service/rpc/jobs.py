# ruff: noqa: N802 (gRPC finds a handler by the name of its RPC)

import asyncio
import json
import math
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace

from grouphead.errors import InputError
from grouphead_api.v1 import jobs_pb2 as jobs
from grouphead_api.v1 import jobs_pb2_grpc
from grouphead_service.auth.guard import CALLER
from grouphead_service.coordinator.actions import UserActions
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.files.storage import read_chunks
from grouphead_service.status import State
from grouphead_service.store.records import Job


class JobService(jobs_pb2_grpc.JobServiceServicer):
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._jobs = coordinator.jobs
        self._actions = UserActions(coordinator)

    async def FindMissingInputs(
        self, request: jobs.FindMissingInputsRequest, context: object
    ) -> jobs.FindMissingInputsResponse:
        missing = await self._actions.missing_inputs(CALLER.get(), request.sha256)
        return jobs.FindMissingInputsResponse(sha256=missing)

    async def UploadInput(
        self, request: jobs.UploadInputRequest, context: object
    ) -> jobs.UploadInputResponse:
        received = await self._actions.upload_input(CALLER.get(), request.chunk)
        return jobs.UploadInputResponse(received=received)

    async def SubmitJob(
        self, request: jobs.SubmitJobRequest, context: object
    ) -> jobs.SubmitJobResponse:
        job = await self._actions.submit(CALLER.get(), request)
        return jobs.SubmitJobResponse(job=self._message(job))

    async def GetJob(self, request: jobs.GetJobRequest, context: object) -> jobs.GetJobResponse:
        return jobs.GetJobResponse(job=self._message(self._jobs.find(request.job_id)))

    async def GetSettings(
        self, request: jobs.GetSettingsRequest, context: object
    ) -> jobs.GetSettingsResponse:
        settings = await self._actions.settings(CALLER.get(), request.job_id)
        return jobs.GetSettingsResponse(settings=await asyncio.to_thread(json.dumps, settings))

    async def ListJobs(
        self, request: jobs.ListJobsRequest, context: object
    ) -> jobs.ListJobsResponse:
        try:
            states = set(map(State.from_message, request.states))
        except (KeyError, ValueError):
            raise InputError("one of the states asked for is not a job's state") from None
        page = request.page_size, request.page_token, request.tags, request.where
        statuses, token = self._actions.page(states, request.owner, *page)
        return jobs.ListJobsResponse(jobs=[s.to_message() for s in statuses], next_page_token=token)

    async def WatchJob(
        self, request: jobs.WatchJobRequest, context: object
    ) -> AsyncIterator[jobs.WatchJobResponse]:
        offset, sent = request.offset, None
        async with aclosing(self._jobs.follow(self._jobs.find(request.job_id).id)) as states:
            async for job in states:
                status = self._actions.status(CALLER.get(), job)
                if status != sent:
                    events = tuple(event for event in status.events if event.offset >= offset)
                    yield jobs.WatchJobResponse(job=replace(status, events=events).to_message())
                    offset, sent = events[-1].offset + 1 if events else offset, status

    async def GetMetrics(
        self, request: jobs.GetMetricsRequest, context: object
    ) -> jobs.GetMetricsResponse:
        found, names = await self._actions.series(CALLER.get(), request.job_id), {*request.names}
        chosen = (each for each in found if each.name in names or not names)
        return jobs.GetMetricsResponse(series=[each.to_message() for each in chosen])

    async def GetLossCurve(
        self, request: jobs.GetLossCurveRequest, context: object
    ) -> jobs.GetLossCurveResponse:
        losses = {
            round(step): loss
            for each in await self._actions.series(CALLER.get(), request.job_id)
            if (each.name, each.phase) == ("loss", "train")
            for step, loss in sorted(zip(each.curve.steps, each.curve.mean, strict=True))
            if math.isfinite(loss)
        }
        return jobs.GetLossCurveResponse(steps=losses.keys(), losses=losses.values())

    async def CancelJob(
        self, request: jobs.CancelJobRequest, context: object
    ) -> jobs.CancelJobResponse:
        job = await self._actions.cancel(CALLER.get(), request.job_id, request.force)
        return jobs.CancelJobResponse(job=self._message(job))

    async def ResumeJob(
        self, request: jobs.ResumeJobRequest, context: object
    ) -> jobs.ResumeJobResponse:
        job = await self._actions.resume(CALLER.get(), request)
        return jobs.ResumeJobResponse(job=self._message(job))

    async def SetJobPriority(
        self, request: jobs.SetJobPriorityRequest, context: object
    ) -> jobs.SetJobPriorityResponse:
        job = await self._actions.set_priority(CALLER.get(), request.job_id, request.priority)
        return jobs.SetJobPriorityResponse(job=self._message(job))

    async def DeleteJob(
        self, request: jobs.DeleteJobRequest, context: object
    ) -> jobs.DeleteJobResponse:
        job = await self._actions.delete(CALLER.get(), request.job_id)
        return jobs.DeleteJobResponse(job_id=job.id)

    async def ListFiles(
        self, request: jobs.ListFilesRequest, context: object
    ) -> jobs.ListFilesResponse:
        job = self._actions.owned(CALLER.get(), request.job_id, "download from")
        sizes = await asyncio.to_thread(self._coordinator.require_files().outputs, job)
        return jobs.ListFilesResponse(sizes=sizes)

    async def ReadFile(
        self, request: jobs.ReadFileRequest, context: object
    ) -> AsyncIterator[jobs.ReadFileResponse]:
        job = self._actions.owned(CALLER.get(), request.job_id, "download from")
        files, name, offset = self._coordinator.require_files(), request.path, request.offset
        async with aclosing(self._jobs.follow(job.id)) as states:
            async for job in states:
                is_last = job.state.has_ended or not request.follow
                if is_last or (files.size(job, name) or 0) > offset:
                    async for data, version in read_chunks(files.output(job, name), offset, name):
                        yield jobs.ReadFileResponse(data=data, version=version)
                        offset += len(data)
                if is_last:
                    return

    async def ListHosts(
        self, request: jobs.ListHostsRequest, context: object
    ) -> jobs.ListHostsResponse:
        members = {each.host.name: each for each in self._coordinator.hosts}
        hosts = {name: jobs.Host(name=name) for name in members}
        for slot, status in self._coordinator.hosts.survey():
            device = jobs.Device(**vars(members[slot.host].use_of(slot)))
            device.MergeFrom(status.to_message())
            hosts[slot.host].devices.append(device)
        return jobs.ListHostsResponse(hosts=[hosts[name] for name in sorted(hosts)])

    async def ListUsers(
        self, request: jobs.ListUsersRequest, context: object
    ) -> jobs.ListUsersResponse:
        users = await self._actions.users(CALLER.get())
        return jobs.ListUsersResponse(users=[user.to_message() for user in users])

    def _message(self, job: Job) -> jobs.Job:
        return self._actions.status(CALLER.get(), job).to_message()
