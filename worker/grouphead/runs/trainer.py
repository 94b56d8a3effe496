"""A whole run on one worker: the training loop, with the hooks that fill the output folder."""

import logging
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

from grouphead.backends.selection import open_backend
from grouphead.comm.base import Communicator, any_rank
from grouphead.compiler.weights import Weights
from grouphead.formats.kept_code import naming_kept_modules
from grouphead.formats.weights import FINISHED_EARLY, write_weights
from grouphead.runs.best import set_best_aside, sound_best, write_best
from grouphead.runs.caffe_log import CaffeLog
from grouphead.runs.caffe_snapshots import add_snapshot, snapshot_paths
from grouphead.runs.checkpoint import States, encode_states
from grouphead.runs.folder import OutputFolder
from grouphead.runs.metrics import MetricsWriter
from grouphead.runs.newest_weights import set_other_weights_aside
from grouphead.runs.record import Recorder
from grouphead.runs.rescue import Rescue
from grouphead.runs.saving import Saver
from grouphead.runs.takeover import PendingStart
from grouphead.spec.job import JobSpec
from grouphead.training.control.checks import check_frozen, check_reach, check_settings
from grouphead.training.control.standing import Standing
from grouphead.training.control.validation import Best, Validator
from grouphead.training.data_review import review_data
from grouphead.training.data_wait import DataWait
from grouphead.training.hooks import Hook, StopTraining
from grouphead.training.loop import Evaluator, Loop, StopOnRequest
from grouphead.training.memory_use import require_room
from grouphead.training.preparation import require_fed_inputs
from grouphead.training.replica import Replica
from grouphead.training.results import StepResult
from grouphead.training.same_start import check_same_start
from grouphead.training.step import Stepper
from grouphead.training.stopwatch import Stopwatch
from grouphead.training.totals.matrix import Matrix

_log = logging.getLogger("grouphead")


class Trainer(Hook):
    """Other threads may read its progress and `test_results`. Only rank 0 writes files.

    It writes none before `_start_writing`. Over an earlier run, that comes after the first step.
    """

    def __init__(
        self,
        job: JobSpec,
        folder: Path,
        *,
        device: str,
        rank: int,
        size: int,
        checkpoint_seconds: float = math.inf,
        checkpoints_kept: int = 1,
        modules_may_differ: bool = False,
    ) -> None:
        self._modules_may_differ = modules_may_differ
        self._folder, self._writes = OutputFolder(folder), rank == 0
        self._pending = PendingStart(folder)
        self._replaces = self._pending.replaces
        self._awaits_takeover = self._pending.exists
        self._held_lines: list[str] = []
        self._held_best: tuple[Best, Weights, Matrix | None] | None = None
        self._lost_best = ""
        self.best: Best | None = None
        check_settings(job)  # A job that came through the API may have had no check.
        self.backend, code = open_backend(device), ""
        with self.backend.activate(), naming_kept_modules(folder):
            self._replica = Replica(job, self.backend, reviews="samples")
            self.solver = self._replica.job.solver
            for prepared in self._replica.prepared:
                require_fed_inputs(prepared)
            if not self._replaces and (checkpoint := self._folder.newest_checkpoint()):
                checkpoint.restore(self._replica)
                code = checkpoint.code
                check_reach(self._replica.job, checkpoint.step)
            else:
                net = self._replica.net
                check_frozen(job, net.parameters.table, net.weight_report)
                if job.weights:
                    self._report_weights(", ".join(job.weight_files))
            # State that cannot be stored should fail now, and not at the end of a long run.
            encode_states(self._replica, {})
            require_room(self._replica)
            self._stopwatch = Stopwatch(self._replica.net) if job.trace else None
        summaries = review_data(self._replica) if rank == 0 else []
        self.data_summary = "\n".join(map(str, summaries))
        if self.data_summary:
            _log.info(f"the data:\n{self.data_summary}")
        self._recorder = Recorder(self._replica, folder, summaries, code) if self._writes else None
        self.parameter_hash = self._replica.net.parameters.table.digest()
        self.step = self._first_step = self._replica.step
        self.test_passes = 0
        self.loss: float | None = None
        self.test_results: dict[str, float] = {}
        # Every rank makes the log's last forward pass, so that their layers stay alike.
        write = self._add_to_caffe_log if self._writes else lambda _: None
        self._caffe_log = CaffeLog(self._replica, write)
        snapshot = partial(add_snapshot, self._replica, self._folder, self._caffe_log)
        self._saver = Saver(
            self._replica,
            self._folder,
            self._writes,
            snapshot,
            checkpoint_seconds,
            checkpoints_kept,
        )
        self._saver.code = code
        _log.info(f"rank {rank} of {size} built the net on {self.backend.device}")

    def run(
        self,
        communicator: Communicator,
        should_stop: Callable[[], bool],
        give_up: Callable[[Exception], None] = lambda _: None,
    ) -> bool:
        """True once the job is finished, and False if it was checkpointed and stopped.

        `give_up` gets, on another thread, an error that has waited too long for the other ranks.
        """
        replica, self._should_stop = self._replica, should_stop
        with self.backend.activate():
            check_same_start(replica, communicator, self._modules_may_differ)
            metrics = self._metrics = MetricsWriter(replica, self._folder, self._writes)
            validators = [self._validator(communicator)] if self.solver.watching else []
            is_evaluated = metrics.has_test_row and all(each.has_counted for each in validators)
            if self._writes and not self._awaits_takeover:
                self._start_writing()
            rescue = Rescue(
                replica, communicator, partial(self._save_before_failing, communicator), give_up
            )
            hooks = [
                # The results are saved first, so that a last test that fails cannot cost them.
                self,
                self._caffe_log,
                DataWait(replica),
                metrics,
                # At a pause, a checkpoint comes last: it holds the state of the test nets too.
                Evaluator(replica.job.solver, should_stop, is_evaluated),
                *validators,
                StopOnRequest(should_stop),
                self._saver,
                rescue,
            ]
            try:
                with rescue.saving_on_failure():
                    return Loop(Stepper(replica, communicator), hooks).train()
            except BaseException:
                self.await_checkpoint()
                raise

    def await_checkpoint(self) -> None:
        """Comes before a failure is told, on any thread, so that it cuts no write short."""
        self._saver.settle()

    def before_step(self, loop: Loop) -> None:
        job = self._replica.job
        if self._stopwatch and job.solver.max_iter - self._replica.step <= job.trace:
            loop.stepper.observer = self._stopwatch

    def after_step(self, loop: Loop, result: StepResult) -> None:
        would_replace = self._awaits_takeover and self._replaces
        if would_replace and any_rank(self._should_stop(), loop.communicator, self.backend):
            raise StopTraining
        self._take_over()
        if self._recorder is not None and self.step == self._first_step:
            with self._folder.writing():
                self._recorder.add_late_imports()
        self.loss, self.step = loop.loss, result.step

    def before_test_pass(self) -> None:
        self.test_passes += 1

    def after_evaluation(self, results: dict[str, float]) -> None:
        self.test_results = results

    def after_training(self, loop: Loop, finished: bool) -> None:
        if self._awaits_takeover and not finished:
            return  # It was stopped by its first step, and has nothing worth the folder's run.
        self._take_over()
        self._saver.save(loop.communicator, ends=True)
        if self._recorder is None:
            return
        with self._folder.writing():
            step = self._replica.step
            notes = {FINISHED_EARLY: "true"} if finished and step < self.solver.max_iter else {}
            write_weights(self._folder.weights, self._replica.weights(), step, notes=notes)
            self._recorder.add_weights(self._folder.weights, self._saver.code)
            if finished and self._stopwatch:
                self._folder.save_trace(self._stopwatch.trace())

    def _validator(self, communicator: Communicator) -> Validator:
        continues = self._writes and self.solver.keep_best and not self._replaces
        is_other_test = self._recorder is not None and self._recorder.has_other_test_data
        if any_rank(is_other_test, communicator, self.backend):
            self._replica.standing = Standing(drops=self._replica.standing.drops)
        stored = sound_best(self._folder) if continues and not is_other_test else None
        validator = Validator(self._replica, communicator, self._keep_best, stored)
        self.best, standing = validator.best, self._replica.standing
        if continues and self.best is None:
            self._lost_best = "was chosen on other test data" if is_other_test else "is damaged"
            if stored:
                way = "lowest" if stored.goal == "min" else "highest"
                self._lost_best = f"was chosen for the {way} {stored.output}"
        if self._lost_best and standing.best is not None and not self._folder.best.exists():
            _log.warning(
                f"the folder has no {self._folder.best.name}, so that will have the best weights "
                f"from step {self._first_step} on; {standing.output} was {standing.best:.4g} at "
                f"step {standing.best_step}"
            )
        return validator

    def _keep_best(self, best: Best) -> None:
        self.best = best
        if self._writes:
            self._held_best = best, self._replica.weights(), self._metrics.matrix
            if not self._awaits_takeover:
                self._write_best()

    def _write_best(self) -> None:
        if self._held_best is not None:
            with self._folder.writing():
                write_best(self._folder, *self._held_best)
                if self._recorder is not None:
                    self._recorder.add_weights(self._folder.best, self._saver.code)
            self._held_best = None

    def _save_before_failing(self, communicator: Communicator, states: States) -> None:
        self._saver.save(communicator, ends=True, earlier=states)
        self._metrics.write_report(communicator.size)

    def _take_over(self) -> None:
        """A step has shown that the run is sound, or there is none to take."""
        if not self._awaits_takeover:
            return
        self._awaits_takeover = False
        if self._writes:
            with self._folder.writing():
                self._pending.take_over(replaces=self._replaces)
            self._start_writing()

    def _start_writing(self) -> None:
        """The folder is this run's from now on."""
        self._metrics.start_writing()
        snapshots = snapshot_paths(self._replica.job, 0, self._folder.path)[0].parent
        # Elsewhere, other runs may be writing snapshots too.
        is_own = snapshots.resolve().is_relative_to(self._folder.path.resolve())
        with self._folder.writing():
            set_other_weights_aside(self._folder, self._first_step)
            if self._lost_best:
                set_best_aside(self._folder, self._lost_best)
            self._folder.remove_unfinished(*[snapshots] if is_own else [])
            if self._recorder is not None:
                self._saver.code = self._recorder.write()
        self._write_best()
        for line in self._held_lines:
            self._folder.append_caffe_log(line)

    def _add_to_caffe_log(self, line: str) -> None:
        if self._awaits_takeover:
            self._held_lines.append(line)
        else:
            self._folder.append_caffe_log(line)

    def _report_weights(self, path: str) -> None:
        report = self._replica.net.weight_report
        # A pretrained model's new head is meant to be fresh.
        is_odd = report.unused or (report.fresh and self._replica.job.net.made_from is None)
        level = logging.WARNING if is_odd else logging.INFO
        _log.log(level, f"weights from {path}, by layer:\n{report}")
