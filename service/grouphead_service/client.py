"""The Python client of a coordinator."""

import json
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypeVar

import grouphead
from grouphead.errors import GroupheadError, InputError
from grouphead.spec.files import StrPath, expand_path, open_file
from grouphead.spec.units import parse_duration, parse_size
from grouphead_api.v1 import admin_pb2, admin_pb2_grpc, jobs_pb2, jobs_pb2_grpc
from grouphead_service import errors, transfer
from grouphead_service.addresses import find_endpoint, find_token
from grouphead_service.calls import (
    RetryingChannel,
    SubmitOptions,
    is_none,
    job_request,
    limit_or_zero,
    message,
    one_of,
)
from grouphead_service.status import (
    ROLE_NUMBERS,
    Condition,
    DeviceStatus,
    Event,
    JobStatus,
    MetricSeries,
    Role,
    State,
    TokenStatus,
    UserStatus,
)
from grouphead_service.sweep_client import Sweeps

if TYPE_CHECKING:
    from grouphead.spec.job import JobSpec

_Value = TypeVar("_Value")


class Client:
    """Does all that the command line does with a coordinator. Threads may share one.

    What is not given comes from the environment, as for the commands. Any start of a job's id will
    do. A call or stream that loses the coordinator goes on if it is back in `patience` seconds.
    `sweeps` does for sweeps what the methods here do for jobs.
    """

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        *,
        tls_ca: StrPath | None = None,
        insecure: bool = False,
        patience: float = 120.0,
    ) -> None:
        self._use(
            RetryingChannel(find_endpoint(address, tls_ca, insecure), find_token(token), patience)
        )

    def submit(
        self,
        job: "StrPath | JobSpec",
        *,
        priority: int = 0,
        key: str | None = None,
        include: Sequence[StrPath] = (),
        restarts: int | None = None,
        start_timeout: float | None = None,
        stall_timeout: float | None = None,
        check: bool = True,
    ) -> JobStatus:
        """Queues a job file, or what `grouphead.load_job` gave, with its code and weights.

        The same job with the same `key` is queued only once. `include` names further files and
        folders to upload. Without `check`, faults in the net and data show only when it runs.
        """
        from grouphead.runs.plan import plan_run
        from grouphead.spec.job import JobSpec
        from grouphead_service.files.bundle import gather

        spec = job if isinstance(job, JobSpec) else grouphead.load_job(job, live_code=True)
        spec = plan_run(spec).job if check else spec
        inputs = gather(spec, include)
        options = SubmitOptions(priority, restarts, start_timeout, stall_timeout)
        request = job_request(spec, inputs, options, key or secrets.token_hex(16))
        self._upload(inputs)
        return JobStatus.from_message(self._calls.unary(self._jobs.SubmitJob, request).job)

    def status(self, job_id: str) -> JobStatus:
        request = message(jobs_pb2.GetJobRequest, job_id=job_id)
        return JobStatus.from_message(self._calls.unary(self._jobs.GetJob, request).job)

    def settings(self, job_id: str) -> dict[str, Any]:
        """What the job.yaml of its output folder holds, even before it has run."""
        request = message(jobs_pb2.GetSettingsRequest, job_id=job_id)
        return dict(json.loads(self._calls.unary(self._jobs.GetSettings, request).settings))

    def jobs(
        self,
        *,
        states: Iterable[str] = (),
        owner: str | None = None,
        tags: Iterable[str] = (),
        where: Iterable[str] = (),
    ) -> Iterator[JobStatus]:
        """Newest first, without their notices and events. Pages are fetched as they are needed.

        A job must have all the `tags`, and its test results meet all of `where`: "accuracy>0.9".
        """
        choices = {state.value: state for state in State}
        choices |= dict.fromkeys(("halved", "timed out"), State.CANCELLED)
        wanted = {one_of(each.replace("-", " "), choices, "a job's state") for each in states}
        numbers = sorted({choices[each].to_message() for each in wanted})
        tags, where = _several(tags), _several(where)
        conditions = list(map(Condition.parse, where))
        request = message(
            jobs_pb2.ListJobsRequest, states=numbers, owner=owner, tags=tags, where=where
        )
        while True:
            page = self._calls.unary(self._jobs.ListJobs, request)
            for job in map(JobStatus.from_message, page.jobs):
                if wanted and not wanted & {job.state.value, job.outcome}:
                    continue
                # An older coordinator ignores these two filters.
                if {*tags} <= {*job.tags} and all(c.is_met(job.progress.test) for c in conditions):
                    yield job
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def watch(self, job_id: str, *, timeout: float | None = None) -> Iterator[JobStatus]:
        """The job as it is, then after each change, until it has ended or TimeoutError."""
        request = message(jobs_pb2.WatchJobRequest, job_id=job_id)
        events: tuple[Event, ...] = ()
        for response in self._calls.stream(self._jobs.WatchJob, request, timeout):
            status = JobStatus.from_message(response.job)
            events += status.events
            request.job_id, request.offset = status.id, events[-1].offset + 1 if events else 0
            yield replace(status, events=events)

    def wait(self, job_id: str, *, timeout: float | None = None) -> JobStatus:
        """The job once it has ended, be that well or not."""
        for status in self.watch(job_id, timeout=timeout):
            last = status
        return last

    def metrics(self, job_id: str, *, names: Iterable[str] = ()) -> dict[str, MetricSeries]:
        """All series so far, or those of `names`, under keys such as "test/accuracy"."""
        request = message(jobs_pb2.GetMetricsRequest, job_id=job_id, names=_several(names))
        found = self._calls.unary(self._jobs.GetMetrics, request).series
        return {f"{each.phase}/{each.name}": MetricSeries.from_message(each) for each in found}

    def losses(self, job_id: str) -> dict[int, float]:
        """The training loss by step. Past 400 rows, each is the mean of neighbouring rows."""
        request = message(jobs_pb2.GetLossCurveRequest, job_id=job_id)
        curve = self._calls.unary(self._jobs.GetLossCurve, request)
        return dict(zip(curve.steps, curve.losses, strict=True))

    def logs(
        self, job_id: str, *, rank: int = 0, offset: int = 0, follow: bool = False
    ) -> Iterator[bytes]:
        """What a rank printed in all attempts, from byte `offset`, and if followed, to the end."""
        status = self.status(job_id)
        try:
            for response in self._read(status.id, transfer.log_path(rank), offset, follow):
                if response.data:
                    yield response.data
        except errors.NotFoundError:
            # A rank that has yet to start, or never did, has printed nothing.
            status = self.status(status.id)
            if status.workers and not 0 <= rank < len(status.workers):
                raise errors.NotFoundError(f"job {status.id} has no rank {rank}") from None

    def cancel(self, job_id: str, *, force: bool = False) -> JobStatus:
        """Asks the job to checkpoint and stop, or with `force`, kills it. It does not wait."""
        request = message(jobs_pb2.CancelJobRequest, job_id=job_id, force=force)
        return JobStatus.from_message(self._calls.unary(self._jobs.CancelJob, request).job)

    def cancel_many(
        self,
        job_ids: Iterable[str],
        *,
        force: bool = False,
        on_error: Callable[[GroupheadError], None] | None = None,
    ) -> list[JobStatus]:
        """Cancels all that it can, and then raises the first error, unless `on_error` takes them.

        Queued jobs go first, so that none starts on the devices that the others free.
        """
        faults: list[GroupheadError] = []

        def for_each(call: Callable[[str], JobStatus], ids: Iterable[str]) -> dict[str, JobStatus]:
            answers = {}
            for job_id in ids:
                try:
                    answer = call(job_id)
                    answers[answer.id] = answer
                except (InputError, errors.NotFoundError, errors.DeniedError) as error:
                    (on_error or faults.append)(error)
            return answers

        found = for_each(self.status, _several(job_ids))
        order = sorted(found, key=lambda job_id: found[job_id].state is State.RUNNING)
        cancelled = for_each(lambda job_id: self.cancel(job_id, force=force), order)
        if faults:
            raise faults[0]
        return [cancelled[job_id] for job_id in found if job_id in cancelled]

    def set_priority(self, job_id: str, priority: int) -> JobStatus:
        """Of a job that has not ended."""
        request = message(jobs_pb2.SetJobPriorityRequest, job_id=job_id, priority=priority)
        return JobStatus.from_message(self._calls.unary(self._jobs.SetJobPriority, request).job)

    def resume(
        self,
        job_id: str,
        *,
        workers: int | None = None,
        device: str | None = None,
        max_iter: int | None = None,
        epochs: float | None = None,
        solver_patience: int | None = None,
        time_limit: float | str | None = None,
        host_memory: int | str | None = None,
    ) -> JobStatus:
        """Queues a job that has ended, to go on from its last checkpoint.

        Its time counts from nothing again. `time_limit` is seconds, as in "4h", or "none".
        `host_memory` is bytes, as in "16G", or "none".
        """
        changes = {
            "workers": workers,
            "device": device,
            "max_iter": max_iter,
            "epochs": epochs,
            "patience": solver_patience,
            "time_limit": limit_or_zero(parse_duration, time_limit),
            "host_memory": limit_or_zero(parse_size, host_memory),
        }
        request = message(jobs_pb2.ResumeJobRequest, job_id=job_id, **changes)
        response = self._calls.unary(self._jobs.ResumeJob, request, repeatable=False)
        return JobStatus.from_message(response.job)

    def download(self, job_id: str, folder: StrPath, *, overwrite: bool = False) -> list[str]:
        """Makes `folder` the job's output folder as it now is, and gives the paths within it."""
        from grouphead_service.files.downloads import download

        job_id = self.status(job_id).id
        listing = self._calls.unary(self._jobs.ListFiles, jobs_pb2.ListFilesRequest(job_id=job_id))
        if not (paths := sorted(listing.sizes)):
            raise errors.StateError(f"job {job_id} has no files, since it has not run")
        return download(
            paths, lambda path: self._read(job_id, path), expand_path(folder), overwrite
        )

    def delete(self, job_id: str) -> str:
        """Removes a job that has ended, with its files, and gives its whole id."""
        request = message(jobs_pb2.DeleteJobRequest, job_id=job_id)
        return self._calls.unary(self._jobs.DeleteJob, request, repeatable=False).job_id

    def devices(self) -> list[DeviceStatus]:
        hosts = self._calls.unary(self._jobs.ListHosts, jobs_pb2.ListHostsRequest()).hosts
        return [
            DeviceStatus.from_message(host.name, each) for host in hosts for each in host.devices
        ]

    def forget_host(self, name: str) -> None:
        """Stops counting on the return of a host that is offline."""
        request = message(admin_pb2.ForgetHostRequest, name=name)
        self._calls.unary(self._admin.ForgetHost, request, repeatable=False)

    def create_token(self, name: str, role: str = "user") -> tuple[TokenStatus, str]:
        """Gives the token with its secret, which cannot be had again."""
        number = ROLE_NUMBERS[Role(one_of(role, ROLE_NUMBERS, "a role"))]
        request = message(admin_pb2.CreateTokenRequest, name=name, role=number)
        response = self._calls.unary(self._admin.CreateToken, request, repeatable=False)
        return TokenStatus.from_message(response.token), response.secret

    def tokens(self) -> list[TokenStatus]:
        response = self._calls.unary(self._admin.ListTokens, admin_pb2.ListTokensRequest())
        return list(map(TokenStatus.from_message, response.tokens))

    def revoke_token(self, id_or_name: str) -> list[TokenStatus]:
        """Revokes one token, or all of a name, and gives them. Their jobs go on."""
        request = message(admin_pb2.RevokeTokenRequest, id_or_name=id_or_name)
        response = self._calls.unary(self._admin.RevokeToken, request, repeatable=False)
        return list(map(TokenStatus.from_message, response.tokens))

    def users(self) -> list[UserStatus]:
        """Each user's limits and use. Only an admin gets others than themselves."""
        response = self._calls.unary(self._jobs.ListUsers, jobs_pb2.ListUsersRequest())
        return list(map(UserStatus.from_message, response.users))

    def set_user(
        self,
        name: str,
        *,
        weight: float | None = None,
        max_devices: int | str | None = None,
        max_priority: int | str | None = None,
        max_disk: int | str | None = None,
    ) -> UserStatus:
        """Changes what is given. "none" lifts a limit, and `max_disk` is bytes or as in "50G"."""
        if max_disk is not None and not is_none(max_disk):
            max_disk = _parsed(parse_size, max_disk)
        given = {"max_devices": max_devices, "max_priority": max_priority, "max_disk": max_disk}
        clear = [key for key, value in given.items() if is_none(value)]
        kept = {key: value for key, value in given.items() if key not in clear}
        changes = message(jobs_pb2.UserLimits, weight=weight, **kept)
        request = message(admin_pb2.SetUserRequest, name=name, limits=changes, clear=clear)
        return UserStatus.from_message(self._calls.unary(self._admin.SetUser, request).user)

    def close(self) -> None:
        self._calls.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _use(self, calls: RetryingChannel) -> None:
        self._calls = calls
        self._jobs = jobs_pb2_grpc.JobServiceStub(calls.channel)
        self.sweeps = Sweeps(calls, self._upload)
        self._admin = admin_pb2_grpc.AdminServiceStub(calls.channel)

    def _upload(self, inputs: Sequence[transfer.File]) -> None:
        if not inputs:
            return
        files = {file.sha256: file for file in inputs}
        asked = jobs_pb2.FindMissingInputsRequest(sha256=files)
        for digest in self._calls.unary(self._jobs.FindMissingInputs, asked).sha256:
            file, received = files[digest], None
            with open_file(f"/{file.path}") as stream:
                while received != file.size:
                    request = jobs_pb2.UploadInputRequest(chunk=file.chunk(stream, received or 0))
                    send, seconds = self._jobs.UploadInput, file.chunk_seconds
                    received = self._calls.unary(send, request, seconds=seconds).received

    def _read(
        self, job_id: str, path: str, offset: int = 0, follow: bool = False
    ) -> Iterator[jobs_pb2.ReadFileResponse]:
        fields = {"job_id": job_id, "path": path, "offset": offset, "follow": follow}
        request = message(jobs_pb2.ReadFileRequest, **fields)
        for response in self._calls.stream(self._jobs.ReadFile, request):
            request.offset += len(response.data)
            yield response


def _several(texts: Iterable[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def _parsed(parse: Callable[[object], _Value], value: object) -> _Value:
    try:
        return parse(value)
    except ValueError as error:
        raise InputError(str(error)) from None
