"""The part of the Python client that is for sweeps."""

import json
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grouphead.spec.files import StrPath
from grouphead_api.connection import CALL_SECONDS
from grouphead_api.v1 import sweeps_pb2, sweeps_pb2_grpc
from grouphead_service import limits
from grouphead_service.calls import RetryingChannel, SubmitOptions, job_request, message, one_of
from grouphead_service.status import State
from grouphead_service.sweep_status import GOALS, SweepStatus
from grouphead_service.transfer import File

if TYPE_CHECKING:
    from grouphead.runs.sweep_plan import SweepPlan

_WHOLE_SWEEP_SECONDS = 10 * CALL_SECONDS
"""The deadline of a call that does some work for each trial."""


def plan(sweep: StrPath | Mapping[str, Any], overrides: Sequence[str] = ()) -> "SweepPlan":
    from grouphead.runs.sweep_plan import plan_sweep  # Here, since it loads the engine.

    return plan_sweep(sweep, overrides)


class Sweeps:
    """A client's `sweeps`. Any start of a sweep's id will do."""

    def __init__(self, calls: RetryingChannel, upload: Callable[[Sequence[File]], None]) -> None:
        self._calls, self._upload = calls, upload
        self._stub = sweeps_pb2_grpc.SweepServiceStub(calls.channel)

    def submit(
        self,
        sweep: StrPath | Mapping[str, Any],
        overrides: Sequence[str] = (),
        *,
        priority: int = 0,
        key: str | None = None,
        include: Sequence[StrPath] = (),
        restarts: int | None = None,
        start_timeout: float | None = None,
        stall_timeout: float | None = None,
    ) -> SweepStatus:
        """Checks every trial of a sweep file, or of a dict like one, and queues all or none.

        `overrides`, such as "solver.epochs=3", change every trial. The rest is as for a job.
        """
        from grouphead_service.files.bundle import gather

        planned = plan(sweep, overrides)
        options = SubmitOptions(priority, restarts, start_timeout, stall_timeout)
        request = message(
            sweeps_pb2.SubmitSweepRequest,
            name=planned.name,
            metric=planned.metric,
            goal=GOALS[planned.goal],
            halving=planned.halving and planned.halving.model_dump(),
            key=key or secrets.token_hex(16),
        )
        files: dict[Path, File] = {}
        inputs: dict[str, list[File]] = {}
        for trial in planned.trials:
            if trial.family not in inputs:
                inputs[trial.family] = gather(trial.job, include, files)
            job = job_request(trial.job, inputs[trial.family], options)
            request.trials.add(job=job, parameters=json.dumps(trial.parameters))
        size = request.ByteSize()
        fix = f"run at most {len(request.trials) * limits.SWEEP_BYTES // size} trials in one sweep"
        limits.require_at_most(size, limits.SWEEP_BYTES, "the bytes of the trials' jobs", fix)
        self._upload(list(files.values()))
        response = self._calls.unary(self._stub.SubmitSweep, request, seconds=_WHOLE_SWEEP_SECONDS)
        return SweepStatus.from_message(response.sweep)

    def status(self, sweep_id: str) -> SweepStatus:
        request = message(sweeps_pb2.GetSweepRequest, sweep_id=sweep_id)
        return SweepStatus.from_message(self._calls.unary(self._stub.GetSweep, request).sweep)

    def watch(self, sweep_id: str, *, timeout: float | None = None) -> Iterator[SweepStatus]:
        """The sweep as it is, then as trials change state, until it has ended or TimeoutError."""
        request = message(sweeps_pb2.WatchSweepRequest, sweep_id=sweep_id)
        for response in self._calls.stream(self._stub.WatchSweep, request, timeout):
            request.sweep_id = response.sweep.id
            yield SweepStatus.from_message(response.sweep)

    def wait(self, sweep_id: str, *, timeout: float | None = None) -> SweepStatus:
        """The sweep once it has ended, be that well or not."""
        for status in self.watch(sweep_id, timeout=timeout):
            last = status
        return last

    def cancel(self, sweep_id: str, *, force: bool = False) -> SweepStatus:
        """Cancels every trial that has not ended. It does not wait."""
        request = message(sweeps_pb2.CancelSweepRequest, sweep_id=sweep_id, force=force)
        return SweepStatus.from_message(self._calls.unary(self._stub.CancelSweep, request).sweep)

    def delete(self, sweep_id: str) -> str:
        """Removes a sweep that has ended, with its trials' files, and gives its whole id."""
        request = message(sweeps_pb2.DeleteSweepRequest, sweep_id=sweep_id)
        call, seconds = self._stub.DeleteSweep, _WHOLE_SWEEP_SECONDS
        return self._calls.unary(call, request, seconds=seconds, repeatable=False).sweep_id

    def list(
        self, *, states: Iterable[str] = (), owner: str | None = None
    ) -> Iterator[SweepStatus]:
        """Newest first, each with only its best trial. Pages are fetched as they are needed."""
        wanted = {State(one_of(state, State, "a sweep's state")) for state in states} or set(State)
        request = message(sweeps_pb2.ListSweepsRequest, owner=owner)
        while True:
            page = self._calls.unary(self._stub.ListSweeps, request)
            yield from (x for x in map(SweepStatus.from_message, page.sweeps) if x.state in wanted)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token
