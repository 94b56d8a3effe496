# ruff: noqa: N802 (gRPC finds a handler by the name of its RPC)

import time

from grouphead_api.v1 import cluster_pb2 as cluster
from grouphead_api.v1 import cluster_pb2_grpc
from grouphead_service.auth.guard import CALLER
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.jobs import lifecycle
from grouphead_service.jobs.attempts import clipped
from grouphead_service.status import Failure, Progress
from grouphead_service.store.records import AttemptId, AttemptPhase, Job

# Reports thin out as the cluster fills. Rank 0's stand for the job, so they come as often as a
# dashboard refreshes, and stay under a second apart while a client watches.
_REPORTS_PER_SECOND = 100
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0
_LONGEST_PAUSE_OF_RANK_0, _LONGEST_WATCHED_PAUSE = 2.0, 0.8


class WorkerService(cluster_pb2_grpc.WorkerServiceServicer):
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._attempts = coordinator.attempts

    async def GetAssignment(
        self, request: cluster.GetAssignmentRequest, context: object
    ) -> cluster.GetAssignmentResponse:
        attempt, rank = _calling_worker()
        job = self._attempts.running(attempt, rank)
        spec, working_folder = self._coordinator.store.spec(job)
        return cluster.GetAssignmentResponse(
            spec=spec,
            working_folder=working_folder,
            rank=rank,
            size=len(job.workers),
            device="cuda:0" if job.workers[rank].slot.kind == "cuda" else "cpu",
            checkpoint_seconds=self._coordinator.settings.checkpoint_seconds,
            seconds_left=lifecycle.seconds_left(job, time.time()),
            is_local=job.local_folder is not None,
        )

    async def Join(self, request: cluster.JoinRequest, context: object) -> cluster.JoinResponse:
        built = request.parameter_hash + (f"/{request.protocol}" if request.protocol else "")
        nccl_id = await self._attempts.join(*_calling_worker(), built, request.nccl_id)
        return cluster.JoinResponse(nccl_id=nccl_id)

    async def ReportProgress(
        self, request: cluster.ReportProgressRequest, context: object
    ) -> cluster.ReportProgressResponse:
        job, rank = self._report(request), CALLER.get().rank
        reporters = len(self._coordinator.jobs.running) * len(job.workers)
        longest = _LONGEST_PAUSE if rank else _LONGEST_PAUSE_OF_RANK_0
        if rank == 0 and self._coordinator.jobs.changes.is_followed(job.id):
            longest = _LONGEST_WATCHED_PAUSE
        pause = min(max(reporters / _REPORTS_PER_SECOND, _SHORTEST_PAUSE), longest)
        stop = job.phase is AttemptPhase.STOPPING
        return cluster.ReportProgressResponse(stop=stop, next_report_seconds=pause)

    async def Finish(
        self, request: cluster.FinishRequest, context: object
    ) -> cluster.FinishResponse:
        job = self._report(request.last_report)
        if not request.completed and lifecycle.is_overdue(job, time.time()):
            # The worker stopped by its own clock, and must not be queued again.
            self._coordinator.jobs.change(lifecycle.timed_out(job))
        failure = Failure.from_message(request.failure) if request.HasField("failure") else None
        self._attempts.finish(*_calling_worker(), failure or request.completed)
        return cluster.FinishResponse()

    def _report(self, report: cluster.ReportProgressRequest) -> Job:
        attempt, rank = _calling_worker()
        progress = Progress.from_message(report.progress) if report.HasField("progress") else None
        job = self._attempts.report(attempt, rank, progress, list(report.notices))
        seen = report.whereabouts
        self._coordinator.watchdog.notice_report(job, rank, clipped(seen.stack), seen.is_waiting)
        return job


def _calling_worker() -> tuple[AttemptId, int]:
    caller = CALLER.get()
    assert caller.attempt is not None, "the guard admits only workers, whose tokens name one"
    return caller.attempt, caller.rank
