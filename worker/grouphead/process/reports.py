"""What a rank says of itself: its failure and its progress."""

import errno
import os
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol

from grouphead.errors import GroupheadError, InputError, LostRankError
from grouphead.host.shortage import describe_shortage
from grouphead_api.connection import WORKER_SANDBOX_VARIABLE
from grouphead_api.v1 import jobs_pb2

if TYPE_CHECKING:
    from grouphead.spec.solver import SolverSpec
    from grouphead.training.control.validation import Best

_MAX_CHARACTERS = 20_000
_WINDOW_SECONDS = 10.0

_SANDBOX_ADVICE = (
    "the likely cause is the cluster's sandbox, in which a job can write to its working folder "
    "(but not a home folder itself), the folder of snapshot_prefix, $TMPDIR and $XDG_CACHE_HOME"
)


def describe(error: BaseException) -> jobs_pb2.Failure:
    """Only an error that we did not foresee shows our own frames, since it is a fault of ours."""
    failure = jobs_pb2.Failure(kind=jobs_pb2.FAILURE_KIND_ERROR)
    if isinstance(error, InputError):
        failure.kind = jobs_pb2.FAILURE_KIND_INPUT
    elif isinstance(error, LostRankError) or (
        isinstance(error, GroupheadError) and _arose_in_a_collective(error)
    ):
        failure.kind = jobs_pb2.FAILURE_KIND_LOST
    if isinstance(error, GroupheadError):
        message, detail = str(error), getattr(error, "user_traceback", "")
        if error.layer is not None:
            failure.layer = presentable(error.layer)
    elif shortage := describe_shortage(error):
        message, detail = shortage, ""
    else:
        message = f"{type(error).__name__}: {error}"
        detail = "".join(traceback.format_exception(error))
    # By its words, since a loader's or a C library's error comes with no number.
    if WORKER_SANDBOX_VARIABLE in os.environ and os.strerror(errno.EROFS) in message + detail:
        message = f"{message}; {_SANDBOX_ADVICE}"
    failure.message, failure.detail = presentable(message), presentable(detail)
    return failure


def _arose_in_a_collective(error: BaseException) -> bool:
    """Then a peer or a link has gone, and another attempt may do better."""
    modules = [
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    return bool(modules) and str(modules[-1]).startswith("grouphead.comm.")


def presentable(text: str) -> str:
    """Valid UTF-8, which protobuf insists on, and of a bounded length that keeps both ends."""
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[: _MAX_CHARACTERS // 2]} [...] {text[-_MAX_CHARACTERS // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


class Observable(Protocol):
    @property
    def step(self) -> int: ...
    @property
    def test_passes(self) -> int: ...
    @property
    def loss(self) -> float | None: ...
    @property
    def test_results(self) -> Mapping[str, float]: ...
    @property
    def data_summary(self) -> str: ...
    @property
    def solver(self) -> "SolverSpec": ...
    @property
    def best(self) -> "Best | None": ...
    def await_checkpoint(self) -> None: ...


class ProgressMeter:
    """Reads a trainer from outside its thread. It is made as training begins.

    Its speed is that of the last few seconds, over all workers.
    """

    def __init__(
        self, trainer: Observable, batch_size: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._trainer = trainer
        self._batch_size = batch_size
        self._clock = clock
        self._readings = deque([(clock(), trainer.step)])

    @property
    def step(self) -> int:
        return self._trainer.step

    @property
    def work_done(self) -> tuple[int, int]:
        """It changes with each step, and with each batch of an evaluation."""
        return self._trainer.step, self._trainer.test_passes

    def await_checkpoint(self) -> None:
        """Comes before the process is ended from outside, so that no write is cut short."""
        self._trainer.await_checkpoint()

    def read(self) -> jobs_pb2.Progress:
        step, results = self._trainer.step, self._trainer.test_results
        solver, best = self._trainer.solver, self._trainer.best
        progress = jobs_pb2.Progress(
            step=step,
            loss=self._trainer.loss,
            images_per_second=self._speed(step),
            test=[jobs_pb2.Metric(name=name, value=value) for name, value in results.items()],
            data_summary=presentable(self._trainer.data_summary),
            epochs=solver.epochs,
            max_iter=solver.max_iter if solver.epochs else 0,
        )
        if best is not None:
            progress.best.output = presentable(best.output)
            progress.best.value, progress.best.step = best.value, best.step
        return progress

    def _speed(self, step: int) -> float | None:
        # Only readings at which the step moved count, so that slow steps give a steady figure.
        readings = self._readings
        if step != readings[-1][1]:
            readings.append((self._clock(), step))
        while len(readings) > 2 and readings[-1][0] - readings[1][0] >= _WINDOW_SECONDS:
            readings.popleft()
        (begun, first_step), (ended, last_step) = readings[0], readings[-1]
        if ended == begun:
            return None
        return (last_step - first_step) * self._batch_size / (ended - begun)
