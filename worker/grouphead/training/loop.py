"""The one training loop, and the hooks with which a run evaluates and stops."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence

from grouphead.comm.base import any_rank
from grouphead.spec.solver import SolverSpec
from grouphead.training.hooks import FinishEarly, Hook, StopTraining
from grouphead.training.replica import Replica
from grouphead.training.results import Signal, StepResult
from grouphead.training.step import Stepper

PATIENCE_SECONDS = 2.0
"""Longer tests give way to a stop, which would otherwise miss its deadline and its checkpoint."""


class Loop:
    """Used inside the back end's `activate`. All ranks of the group make the same calls.

    `result` is that of the last step read, and `loss` the mean over the last `average_loss`.
    """

    def __init__(self, stepper: Stepper, hooks: Sequence[Hook]) -> None:
        self.stepper, self._hooks = stepper, hooks
        self.replica, self.communicator = stepper.replica, stepper.communicator
        self.signals: set[Signal] = set()
        self.result: StepResult | None = None
        self.loss = math.nan
        self.evaluated_step: int | None = None

    def train(self) -> bool:
        """A whole run. True if it has finished, and False if a hook stopped it."""
        try:
            self.begin()
            self.advance(until=self.replica.job.solver.max_iter)
            finished = True
        except StopTraining as stop:
            finished = isinstance(stop, FinishEarly)
        self.end(finished)
        return finished

    def begin(self) -> None:
        for hook in self._hooks:
            hook.begin(self)

    def end(self, finished: bool) -> None:
        for hook in self._hooks:
            hook.after_training(self, finished)
        for hook in self._hooks:
            hook.end(self, finished)

    def advance(self, until: int) -> None:
        """Takes steps until so many are finished."""
        while self.replica.step < until:
            is_asked = self._advance_to_pause(until)
            if self.replica.step < until:
                for hook in self._hooks:
                    hook.between_steps(self, is_asked)

    def _advance_to_pause(self, until: int) -> bool:
        """Leaves no step queued. True if a rank asked for the pause.

        On a GPU the next step is queued before this one is read, so the device never idles.
        """
        queued: deque[Callable[[], StepResult]] = deque()
        is_asked = False
        while not is_asked:
            queued.append(self._queue())
            step = self.replica.step
            if step == until or any(hook.pauses_at(step) for hook in self._hooks):
                break
            if len(queued) > self.stepper.steps_ahead:
                is_asked = self._read(queued.popleft())
        while queued:
            is_asked |= self._read(queued.popleft())
        return is_asked

    def _queue(self) -> Callable[[], StepResult]:
        self.signals.clear()
        for hook in self._hooks:
            hook.before_step(self)
        return self.stepper.step(self._hooks, self.signals)

    def _read(self, queued: Callable[[], StepResult]) -> bool:
        """True if a rank asks for a pause."""
        self.result = result = queued()
        self.loss = self.replica.smoothed(result.loss)
        for hook in self._hooks:
            hook.after_step(self, result)
        return Signal.PAUSE in result.signals

    def evaluate(self, should_stop: Callable[[], bool] = lambda: False) -> bool:
        """Runs the test nets. Hooks get the first one's results by name, net N's as `netN/name`.

        False if a wish to stop cut that short. A resumed job then evaluates again.
        """
        replica, hooks = self.replica, self._hooks
        patience_ends = time.monotonic() + (math.inf if _has_state(replica) else PATIENCE_SECONDS)

        def gives_up() -> bool:
            for hook in hooks:
                hook.before_test_pass()
            return time.monotonic() >= patience_ends and should_stop()

        def holds_back(error: Exception) -> bool:
            return any(hook.holds_back(error) for hook in hooks)

        results: dict[str, float] = {}
        by_class: dict[str, float] = {}
        for index, evaluation in enumerate(replica.evaluations):
            if not evaluation.passes:
                continue
            for hook in hooks:
                hook.before_test_net(index)
            # So a resumed job reads the batches that an unbroken one would.
            evaluation.position = max(evaluation.position, tests_before(replica))
            with replica.averaged(), replica.statistics_kept():
                scores = evaluation.run(replica.step, self.communicator, gives_up, holds_back)
            for hook in hooks:
                hook.after_test_net(scores)
            if scores is None:
                return False
            prefix = f"net{index}/" if index else ""
            results |= {prefix + name: value for name, value in scores.results.items()}
            by_class |= {prefix + name: value for name, value in scores.by_class.items()}
        self.evaluated_step = replica.step
        for hook in hooks:
            # Whatever has room for only some of the results takes the first.
            hook.after_evaluation(results | by_class)
        return True


class Evaluator(Hook):
    """Evaluates at each `test_interval` or epoch, and always after the last step.

    `is_evaluated` says that an earlier start of the run has done so at the present step.
    """

    def __init__(
        self, solver: SolverSpec, should_stop: Callable[[], bool], is_evaluated: bool
    ) -> None:
        self._spec, self._should_stop, self._is_evaluated = solver, should_stop, is_evaluated

    def begin(self, loop: Loop) -> None:
        is_evaluated = any_rank(self._is_evaluated, loop.communicator, loop.replica.backend)
        if loop.replica.step < self._spec.max_iter and not is_evaluated:
            self.between_steps(loop, is_asked=False)

    def pauses_at(self, step: int) -> bool:
        return is_test_due(self._spec, step)

    def between_steps(self, loop: Loop, is_asked: bool) -> None:
        if self.pauses_at(loop.replica.step) and not loop.evaluate(self._should_stop):
            raise StopTraining

    def after_training(self, loop: Loop, finished: bool) -> None:
        if finished and loop.evaluated_step != loop.replica.step:
            loop.evaluate()


class StopOnRequest(Hook):
    """Stops all ranks after the same step, once `should_stop` has been true on any."""

    def __init__(self, should_stop: Callable[[], bool]) -> None:
        self._should_stop, self._wants_stop = should_stop, False

    def before_step(self, loop: Loop) -> None:
        self._wants_stop = self._wants_stop or self._should_stop()
        if self._wants_stop:
            loop.signals.add(Signal.PAUSE)

    def between_steps(self, loop: Loop, is_asked: bool) -> None:
        if is_asked and any_rank(self._wants_stop, loop.communicator, loop.replica.backend):
            raise StopTraining


def is_test_due(solver: SolverSpec, step: int) -> bool:
    if step == 0:
        return solver.test_initialization
    return _tests_until(solver, step) > _tests_until(solver, step - 1)


def _tests_until(solver: SolverSpec, step: int) -> int:
    """Those that are due after steps 1 to `step`."""
    if solver.test_interval:
        return step // solver.test_interval
    if (epoch := solver.steps_per_epoch) and solver.tests_each_epoch:
        return min(step, step * epoch.denominator // epoch.numerator)
    return 0


def _has_state(replica: Replica) -> bool:
    """A test net's state from halfway would make the resumed tests inexact."""
    layers = (layer for each in replica.evaluations for layer in each.net.python_layers.values())
    return any(hasattr(layer.instance, "state_dict") for layer in layers)


def tests_before(replica: Replica) -> int:
    solver, step = replica.job.solver, replica.step
    if step == 0:
        return 0
    return solver.test_initialization + _tests_until(solver, step - 1)
