"""`Solver`: the training loop, stepped from Python."""

import logging
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from grouphead.backends.base import Backend
from grouphead.backends.selection import open_backend
from grouphead.comm.base import Communicator, SingleCommunicator
from grouphead.compiler.segments import Keep
from grouphead.compiler.weights import Weights
from grouphead.errors import DeviceError, InputError
from grouphead.formats.caffe.solver_jobs import is_caffe_solver, load_caffe_solver
from grouphead.formats.job_files import load_job
from grouphead.formats.weights import write_weights
from grouphead.host.launchers import notice_copies
from grouphead.runs.caffe_log import CaffeLog
from grouphead.runs.caffe_snapshots import (
    model_beside,
    read_snapshot,
    snapshot_paths,
    write_snapshot,
)
from grouphead.runs.checkpoint import Checkpoint
from grouphead.runtime.access import Access
from grouphead.runtime.net import Net, net_over
from grouphead.runtime.versions import InPlaceVersions
from grouphead.spec.files import StrPath, expand_path
from grouphead.spec.job import JobSpec
from grouphead.training.control.checks import check_frozen, check_settings
from grouphead.training.control.validation import Best, Validator
from grouphead.training.hooks import FinishEarly, Hook
from grouphead.training.loop import Loop, is_test_due
from grouphead.training.replica import Replica
from grouphead.training.results import StepResult
from grouphead.training.step import Stepper

_log = logging.getLogger("grouphead")


class Solver:
    """Trains a job in this process, on one device, to the weights that any number of workers reach.

    `job` is a job file or a Caffe solver file. Inputs that its data does not feed keep what the
    caller puts into `net.blobs`. As Caffe's solver does, it tests before a step at each
    `test_interval` or epoch, into `test_results`, and writes snapshots if there is a
    `snapshot_prefix`. It writes no other files. `test_net` is the first of `test_nets`, or None.
    """

    _as_caffe = False
    _stepper_class = Stepper

    def __init__(
        self, job: StrPath | JobSpec, *, device: str | None = None, keep: Keep = "all"
    ) -> None:
        gpu = None
        if not isinstance(job, JobSpec) and is_caffe_solver(job):
            caffe = load_caffe_solver(job)
            job, gpu = caffe.job, caffe.gpu
        job = job if isinstance(job, JobSpec) else load_job(job)
        job.worker_counts()
        notice_copies(os.environ, "a Solver", _log.warning)
        backend = _open(job, gpu) if device is None else open_backend(device)
        self._access = Access(backend)
        check_settings(job)
        with self._access():
            self._replica = Replica(job, backend, keep, as_caffe=self._as_caffe)
            self._stepper = self._stepper_class(self._replica, self._connect())
        self._spec = self._replica.job.solver
        check_frozen(job, self._replica.net.parameters.table, None)
        self._best: tuple[Best, Weights] | None = None
        self._is_solving = False
        self._versions = InPlaceVersions(self._replica.net)
        self._log = CaffeLog(self._replica, _log.info)
        self._added_hooks: list[Hook] = []
        self.net, *self.test_nets = (
            net_over(net, self._access) for net in self._replica.nets.values()
        )
        self.test_net: Net | None = self.test_nets[0] if self.test_nets else None
        self.test_results: dict[str, float] = {}

    @property
    def iter(self) -> int:
        """The number of finished steps."""
        return self._replica.step

    @property
    def best(self) -> Best | None:
        """With `keep_best`: that `output`'s best `value` in this solver's tests, and its `step`."""
        return self._best[0] if self._best else None

    def step(self, count: int = 1) -> dict[str, float]:
        """Takes `count` steps, and gives the last one's `loss`, `lr` and scalar outputs.

        The loss is the mean over the last `average_loss` steps.
        """
        with self._loop() as loop, suppress(FinishEarly):
            loop.advance(until=self.iter + operator.index(count))
        last = loop.result
        return {} if last is None else {**last.results, "loss": loop.loss, "lr": last.rate}

    def solve(self) -> dict[str, float]:
        """Takes the steps that are left until `max_iter`, or until `patience` runs out.

        It makes one call of `step`.
        """
        spec, start = self._spec, self.iter
        with self._loop() as loop:
            loop.begin()
        self._is_solving = True
        try:
            results = self.step(spec.max_iter - start)
        finally:
            self._is_solving = False
        is_written = self.iter > start and spec.is_snapshot_due(self.iter)
        if spec.snapshot_prefix and spec.snapshot_after_train and not is_written:
            self.snapshot()
        with self._loop() as loop:
            if self.iter < spec.max_iter and spec.patience:
                loop.evaluated_step = self.iter
            loop.end(finished=True)
        return results

    def evaluate(self) -> dict[str, float]:
        """The test net's `loss` and scalar outputs. Those of a later net N begin with `netN/`."""
        if not any(evaluation.passes for evaluation in self._replica.evaluations):
            raise InputError(
                "the job has nothing to evaluate; give it data.test or solver.test_iter"
            )
        with self._loop() as loop:
            loop.evaluate()
        return self.test_results

    def save(self, path: StrPath, *, last: bool = False) -> None:
        """Writes the weights to use: the `best` ones if there are any, unless `last` is set.

        With an `ema` either are averages, whereas `net` holds the weights that are being trained.
        """
        if self._best and not last:
            write_weights(path, self._best[1], self._best[0].step)
            return
        with self._access():
            write_weights(path, self._replica.weights(), self.iter)

    def snapshot(self, path: StrPath | None = None) -> Path:
        """Writes a checkpoint, like those of a run, and gives the path that `restore` takes.

        With a path that ends in `.solverstate` or `.solverstate.h5`, it writes Caffe's pair of
        files instead. With no path, it writes them under `snapshot_prefix`.
        """
        if path is None and self._spec.snapshot_prefix is None:
            raise InputError("the job has no solver.snapshot_prefix; give snapshot a path")
        job = self._replica.job
        path = snapshot_paths(job, self.iter)[1] if path is None else expand_path(path)
        with self._access():
            checkpoint = Checkpoint.of(self._replica, borrow=True)
            if (model := model_beside(path)) is None:
                checkpoint.write(path)
            else:
                write_snapshot(self._replica, self._log, checkpoint, model, path)
        return path

    def restore(self, path: StrPath) -> None:
        """Goes on from a checkpoint, or from a solverstate and the caffemodel that it names."""
        checkpoint = read_snapshot(expand_path(path), self._replica.job)
        with self._access():
            checkpoint.restore(self._replica)
        self.test_results = {}

    def _keep_best(self, best: Best) -> None:
        self._best = best, self._replica.weights()

    def _connect(self) -> Communicator:
        return SingleCommunicator()

    @contextmanager
    def _loop(self) -> Iterator[Loop]:
        """Made for each call, since a hook that we kept would keep us and our memory alive."""
        hooks = [*self._added_hooks, self._log, _CaffesOrder(self)]
        if self._spec.watching:
            hooks.append(_Validator(self))
        with self._access():
            loop = Loop(self._stepper, hooks)
            # Each rank makes all of a test's passes, since its script may look at what they leave.
            loop.communicator = SingleCommunicator()
            yield loop


class _Validator(Validator):
    """Only `solve` stops early, and like a test, that comes as a step begins."""

    def __init__(self, solver: Solver) -> None:
        super().__init__(solver._replica, SingleCommunicator(), solver._keep_best, solver.best)
        self._may_stop = solver._is_solving

    def before_step(self, loop: Loop) -> None:
        self.stop_if_stale()

    def between_steps(self, loop: Loop, is_asked: bool) -> None:
        pass

    def stop_if_stale(self) -> None:
        if self._may_stop:
            super().stop_if_stale()


def add_hook(solver: Solver, hook: Hook) -> None:
    """For a front end, whose hooks come before the solver's own."""
    solver._added_hooks.append(hook)


def stepper_of(solver: Solver) -> Stepper:
    return solver._stepper


class _CaffesOrder(Hook):
    """Caffe's solver tests as a step begins, and writes a snapshot as one ends.

    So a script that takes one step at a time can change the net before it is tested.
    """

    def __init__(self, solver: Solver) -> None:
        self._solver, self._spec = solver, solver._spec

    def before_step(self, loop: Loop) -> None:
        if is_test_due(self._spec, loop.replica.step):
            loop.evaluate()

    def before_passes(self) -> None:
        # The caller fills an input by its name, which may stand for a later version of it.
        self._solver._versions.before_forward(range(len(self._solver._replica.net.graph.nodes)))

    def pauses_at(self, step: int) -> bool:
        return self._is_snapshot_due(step) or is_test_due(self._spec, step)

    def after_step(self, loop: Loop, result: StepResult) -> None:
        if self._is_snapshot_due(result.step):
            self._solver.snapshot()

    def after_evaluation(self, results: dict[str, float]) -> None:
        self._solver.test_results = results

    def after_training(self, loop: Loop, finished: bool) -> None:
        step = loop.replica.step
        is_wanted = is_test_due(self._spec, step) or self._spec.epochs or self._spec.watching
        if is_wanted and loop.evaluated_step != step:
            loop.evaluate()

    def _is_snapshot_due(self, step: int) -> bool:
        return bool(self._spec.snapshot_prefix) and self._spec.is_snapshot_due(step)


def _open(job: JobSpec, gpu: int | None) -> Backend:
    """A solver file's GPU is only a wish, since such files pass from machine to machine."""
    if gpu is None:
        return open_backend(job.resources.device)
    try:
        return open_backend(f"cuda:{gpu}")
    except (DeviceError, InputError) as error:
        backend = open_backend("auto")
        _log.warning(f"the solver asks for GPU {gpu}, but runs on {backend.device}: {error}")
        return backend
