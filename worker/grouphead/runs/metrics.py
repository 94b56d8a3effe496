"""Records a run's numbers: in its log, metrics.jsonl and event files, and at last its report."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from grouphead.runs.event_files import EventFile
from grouphead.runs.folder import OutputFolder
from grouphead.runs.report.page import write_report
from grouphead.spec.schedule import learning_rate
from grouphead.training.hooks import Hook
from grouphead.training.loop import Loop
from grouphead.training.replica import Replica
from grouphead.training.results import Scores, StepResult
from grouphead.training.totals.matrix import Matrix


class MetricsWriter(Hook):
    """Every rank logs. The one that `writes` holds its rows back until `start_writing`."""

    def __init__(self, replica: Replica, folder: OutputFolder, writes: bool) -> None:
        self._replica, self._spec = replica, replica.job.solver
        self._folder, self._writes = folder, writes
        self._events = EventFile(folder.tensorboard, replica.step)
        self._first_step = step = replica.step
        self._is_evaluated = writes and step > 0 and folder.has_test_row(step)
        self._held: list[dict[str, Any]] | None = []
        self.matrix: Matrix | None = None
        self._matrix_step = 0

    @property
    def has_test_row(self) -> bool:
        """Whether an earlier start of the run left one for the present step."""
        return self._is_evaluated and self._replica.step == self._first_step

    def start_writing(self) -> None:
        """Once the folder is this run's. It first drops the rows that a resume makes again."""
        held, self._held = self._held or [], None
        with self._folder.writing():
            self._folder.rewind_metrics(self._first_step or -1)
        for row in held:
            self._write(row)

    def after_step(self, loop: Loop, result: StepResult) -> None:
        if self._spec.display > 0 and result.step % self._spec.display == 0:
            self._add(result.step, "train", result.rate, result.results | {"loss": loop.loss})

    def after_test_net(self, scores: Scores | None) -> None:
        if self._writes and scores and scores.matrix:
            self.matrix, self._matrix_step = scores.matrix, self._replica.step

    def after_evaluation(self, results: dict[str, float]) -> None:
        if results and not self.has_test_row:
            step, drops = self._replica.step, self._replica.standing.drops
            self._add(step, "test", learning_rate(self._spec, max(step - 1, 0), drops), results)

    def end(self, loop: Loop, finished: bool) -> None:
        self.write_report(loop.communicator.size)

    def write_report(self, workers: int) -> None:
        if not self._writes or self._held is not None:
            return
        replica, on_gpus = self._replica, self._replica.backend.device.is_gpu
        with self._folder.writing():
            self._events.flush()
            latest = self.matrix, self._matrix_step
            write_report(self._folder, replica.job, replica.step, workers, on_gpus, *latest)

    def _add(self, step: int, phase: str, rate: float, results: Mapping[str, float]) -> None:
        listed = ", ".join(f"{name} {value:g}" for name, value in results.items())
        logging.getLogger("grouphead").info(f"step {step}, {phase}: {listed}")
        if self._writes:
            self._write({"step": step, "phase": phase, "time": time.time(), "lr": rate, **results})

    def _write(self, row: dict[str, Any]) -> None:
        if self._held is not None:
            self._held.append(row)
            return
        with self._folder.writing():
            self._folder.append_metrics(row)
            self._events.add(row)
