"""A rank that an agent starts: its calls to the coordinator, which holds its deadlines."""

import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

import grpc

from grouphead.process.activity import ActivityProbe
from grouphead.process.folders import WorkerFolders
from grouphead.process.rendezvous.base import Assignment, log_to
from grouphead.process.reports import ProgressMeter, presentable
from grouphead.process.signals import on_sigterm
from grouphead.spec.job import JobSpec
from grouphead_api.connection import (
    ADDRESS_VARIABLE,
    CALL_SECONDS,
    NO_ANSWER,
    RETRY_SECONDS,
    WORKER_CA_VARIABLE,
    WORKER_KEPT_VARIABLE,
    WORKER_TOKEN_VARIABLE,
    Endpoint,
    bearer,
)
from grouphead_api.v1 import cluster_pb2, cluster_pb2_grpc, jobs_pb2

if TYPE_CHECKING:
    from grouphead.comm.base import Communicator

_LOG = logging.getLogger("grouphead")

_Response = TypeVar("_Response")

_PROTOCOL = 1
"""Raise it with any change to the collectives that a job makes."""

_REPORT_SECONDS = 5.0
_FIRST_PAUSE_SECONDS = 0.2
_MAX_UNSENT_NOTICES = 100


class CoordinatorRendezvous:
    def __init__(self) -> None:
        self.has_peers = False
        self._deadline = math.inf
        self._client = WorkerClient.from_environment()
        self._reporter = Reporter(self._client)
        log_to(logging.StreamHandler(sys.stderr))
        _LOG.addHandler(self._reporter)
        # Batch systems and service managers send it to every process of a job, and not just `run`.
        on_sigterm(lambda: setattr(self._reporter, "should_stop", True))

    def bind(self) -> None:
        """The agent has done it, in the environment with which it started this process."""

    def assignment(self) -> Assignment:
        given = self._given = self._client.assignment()
        if given.HasField("seconds_left"):
            self._deadline = time.monotonic() + given.seconds_left
        rank, size, device = given.rank, given.size, given.device
        _LOG.info("rank %d of %d starts on %s, as process %d", rank, size, device, os.getpid())
        folders = WorkerFolders.from_environment()
        job = folders.relocate(JobSpec.from_wire(given.spec), given.working_folder, rank)
        # On a cluster there is no count, since the agent prunes what it has sent.
        kept = int(os.environ.pop(WORKER_KEPT_VARIABLE, sys.maxsize))
        timing = given.checkpoint_seconds or math.inf, kept
        return Assignment(job, folders.output.path, device, rank, size, *timing, not given.is_local)

    def agree(self, parameter_hash: str, step: int, new_id: Callable[[], bytes]) -> bytes:
        """The steps need no check, since the coordinator gave every rank one checkpoint."""
        self.has_peers = self._given.size > 1
        return self._client.join(parameter_hash, new_id())

    @contextmanager
    def training(self, meter: ProgressMeter) -> Iterator[Callable[[], bool]]:
        self._reporter.begin(meter)
        yield lambda: self._reporter.should_stop or time.monotonic() >= self._deadline

    def finish(self, outcome: bool | jobs_pb2.Failure) -> None:
        self._reporter.finish(outcome)

    def leave(self, communicator: "Communicator | None") -> int:
        try:
            if communicator is not None:
                communicator.close()
        except Exception as error:
            _LOG.info("could not leave the group", exc_info=error)
            os._exit(1)
        return 0

    def fail(self, failure: jobs_pb2.Failure) -> None:
        self._reporter.finish(failure)


class WorkerClient:
    """A call is repeated while the coordinator is away. If that is for good, the agent kills us."""

    def __init__(self, endpoint: Endpoint, token: str) -> None:
        self._service = cluster_pb2_grpc.WorkerServiceStub(endpoint.channel())
        self._metadata = bearer(token)

    @classmethod
    def from_environment(cls) -> Self:
        """Takes the token out of the environment, so that programs which layers run lack it."""
        if ADDRESS_VARIABLE not in os.environ or WORKER_TOKEN_VARIABLE not in os.environ:
            raise SystemExit("a worker is started by an agent; use `grouphead run JOB`")
        ca_file = os.environ.pop(WORKER_CA_VARIABLE, None)
        endpoint = Endpoint(os.environ[ADDRESS_VARIABLE], Path(ca_file) if ca_file else None)
        return cls(endpoint, os.environ.pop(WORKER_TOKEN_VARIABLE))

    def assignment(self) -> cluster_pb2.GetAssignmentResponse:
        request = cluster_pb2.GetAssignmentRequest()
        return _persist(lambda: self._service.GetAssignment(request, CALL_SECONDS, self._metadata))

    def join(self, parameter_hash: str, nccl_id: bytes) -> bytes:
        """Waits until every rank has built the same net, and returns rank 0's NCCL id."""
        request = cluster_pb2.JoinRequest(
            parameter_hash=parameter_hash, nccl_id=nccl_id, protocol=_PROTOCOL
        )
        return _persist(lambda: self._service.Join(request, CALL_SECONDS, self._metadata)).nccl_id

    def report(
        self, report: cluster_pb2.ReportProgressRequest
    ) -> cluster_pb2.ReportProgressResponse:
        """It is tried once."""
        return self._service.ReportProgress(report, _REPORT_SECONDS, self._metadata)

    def finish(self, request: cluster_pb2.FinishRequest) -> None:
        _persist(lambda: self._service.Finish(request, CALL_SECONDS, self._metadata))


def _persist(call: Callable[[], _Response]) -> _Response:
    while True:
        try:
            return call()
        except grpc.RpcError as error:
            if error.code() not in (*NO_ANSWER, grpc.StatusCode.RESOURCE_EXHAUSTED):
                raise
        time.sleep(RETRY_SECONDS)


class Reporter(logging.Handler):
    """As a log handler it collects warnings. Its thread sends them, with the meter's reading."""

    def __init__(self, client: WorkerClient) -> None:
        super().__init__(logging.WARNING)
        self.should_stop = False
        self._client = client
        self._meter: ProgressMeter | None = None
        self._unsent: list[str] = []
        self._pause = _FIRST_PAUSE_SECONDS
        self._probe = ActivityProbe(threading.main_thread())
        self._sending = threading.Lock()
        self._finished = threading.Event()
        threading.Thread(target=self._keep_reporting, name="reporter", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        notice = presentable(record.getMessage())
        if notice not in self._unsent and len(self._unsent) < _MAX_UNSENT_NOTICES:
            self._unsent.append(notice)

    def begin(self, meter: ProgressMeter) -> None:
        """Says at once that the worker has joined its group."""
        self._meter = meter
        self._send()

    def finish(self, outcome: bool | jobs_pb2.Failure) -> None:
        """Sends the last report, with a failure or with whether the job reached its last step."""
        self._finished.set()
        with self._sending:
            request = cluster_pb2.FinishRequest(last_report=self._report())
            if isinstance(outcome, bool):
                request.completed = outcome
            else:
                request.failure.CopyFrom(outcome)
            self._client.finish(request)

    def _keep_reporting(self) -> None:
        while not self._finished.wait(self._pause):
            self._send()

    def _send(self) -> None:
        with self._sending:
            report = self._report()
            if place := self._probe.look(self._meter and self._meter.work_done):
                report.whereabouts.CopyFrom(place)
            try:
                answer = self._client.report(report)
            except grpc.RpcError as error:
                if error.code() is grpc.StatusCode.UNAUTHENTICATED:
                    # The attempt has been given up, and an agent that has not killed us is stuck.
                    os._exit(1)
                # Training outlasts a coordinator that is away. The next report tries again.
                return
            self.should_stop = self.should_stop or answer.stop
            self._pause = answer.next_report_seconds or self._pause
            del self._unsent[: len(report.notices)]

    def _report(self) -> cluster_pb2.ReportProgressRequest:
        progress = self._meter.read() if self._meter else None
        return cluster_pb2.ReportProgressRequest(progress=progress, notices=self._unsent[:])
