"""Follows one test output: for the best weights, the plateau schedule and early stopping."""

import logging
import struct
from collections.abc import Callable
from dataclasses import dataclass

from grouphead.comm.base import Communicator, all_gather
from grouphead.spec.schedule import learning_rate
from grouphead.spec.solver import Goal
from grouphead.training.control.checks import check_watched, goal_of, unknown_output
from grouphead.training.control.standing import is_better
from grouphead.training.hooks import FinishEarly, Hook
from grouphead.training.loop import Loop, is_test_due
from grouphead.training.replica import Replica

_log = logging.getLogger("grouphead")


@dataclass(frozen=True)
class Best:
    """The test `output` had this `value` after `step` steps."""

    output: str
    value: float
    step: int
    goal: Goal


class Validator(Hook):
    """For a job whose solver is `watching` an output. It comes after the hook that evaluates.

    With `keep_best`, `keep` is called while the replica holds weights that are better than `best`.
    """

    def __init__(
        self,
        replica: Replica,
        communicator: Communicator,
        keep: Callable[[Best], None],
        best: Best | None = None,
    ) -> None:
        self._replica, self._communicator, self._keep = replica, communicator, keep
        self._spec = replica.job.solver
        self._output = self._spec.watched
        tests = [each.graph for each in replica.prepared[1:]]
        # Behind a Python source this is the first chance, and an epoch may be long.
        check_watched(replica.job, tests, {})
        self._goal = goal_of(replica.job, tests)
        way = "lower" if self._goal == "min" else "higher"
        _log.info(f"following the test {self._output}, where {way} is better")
        replica.standing = replica.standing.watching(self._output, self._goal)
        is_comparable = best and (best.output, best.goal) == (self._output, self._goal)
        self.best = best if is_comparable else None

    @property
    def has_counted(self) -> bool:
        """Whether an evaluation of the present step is in the standing."""
        return self._replica.standing.step >= self._replica.step

    def begin(self, loop: Loop) -> None:
        self.stop_if_stale()

    def between_steps(self, loop: Loop, is_asked: bool) -> None:
        self.stop_if_stale()

    def after_evaluation(self, results: dict[str, float]) -> None:
        replica, step = self._replica, self._replica.step
        if self._output not in results:
            raise unknown_output(replica.job, results)
        value = self._agreed(results[self._output])
        bar = self.best.value if self.best else None
        if self._spec.keep_best and is_better(value, bar, self._goal):
            self.best = Best(self._output, value, step, self._goal)
            self._keep(self.best)
        if self.has_counted or not is_test_due(self._spec, step):
            return
        before = learning_rate(self._spec, step, replica.standing.drops)
        replica.standing = replica.standing.after(value, step, self._spec)
        if (rate := learning_rate(self._spec, step, replica.standing.drops)) != before:
            _log.info(f"step {step}: {self._output} is on a plateau, so the rate is now {rate:g}")

    def stop_if_stale(self) -> None:
        spec, standing, step = self._spec, self._replica.standing, self._replica.step
        if spec.patience is None or standing.stale < spec.patience or step >= spec.max_iter:
            return
        if standing.best is None:
            news = "has not been a finite number"
        else:
            moved = "fallen below" if self._goal == "min" else "risen above"
            news = f"has not {moved} {standing.best:.4g} (at step {standing.best_step})"
        _log.warning(
            f"stopped early at step {step} of {spec.max_iter}: {self._output} {news} in "
            f"{standing.stale} evaluation(s); to train on, resume with a higher solver.patience"
        )
        raise FinishEarly

    def _agreed(self, value: float) -> float:
        """Rank 0's, since ranks that differed in the last bit might part ways."""
        gathered = all_gather(struct.pack("d", value), self._communicator, self._replica.backend)
        return float(struct.unpack("d", gathered[0])[0])
