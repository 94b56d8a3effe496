"""How a run's evaluations have gone so far, which decides its plateaus and when it gives up."""

import math
from typing import Self

from grouphead.spec.base import Count, Spec
from grouphead.spec.solver import Goal, SolverSpec


def is_better(value: float, best: float | None, goal: Goal, margin: float = 0) -> bool:
    """NaN and infinity never are."""
    if best is None or not math.isfinite(value):
        return math.isfinite(value)
    return value < best - margin if goal == "min" else value > best + margin


class Standing(Spec):
    """It counts only evaluations that were due, and not the extra one at the end of a run.

    So a run that is given more steps goes on as one that had them from the start. `step` is that
    of the last evaluation counted. `stale` counts those since `best`, and `flat` those since
    `best` or the last of the rate's `drops`.
    """

    output: str = ""
    goal: Goal = "min"
    step: int = -1
    best: float | None = None
    best_step: Count = 0
    stale: Count = 0
    flat: Count = 0
    drops: Count = 0

    def watching(self, output: str, goal: Goal) -> Self:
        """A resume may watch another output, of which nothing is known yet."""
        if (output, goal) == (self.output, self.goal):
            return self
        return type(self)(output=output, goal=goal, drops=self.drops)

    def after(self, value: float, step: int, solver: SolverSpec) -> Self:
        if is_better(value, self.best, self.goal, solver.min_delta):
            fresh = {"best": value, "best_step": step, "stale": 0, "flat": 0}
            return self.model_copy(update={"step": step, **fresh})
        flat, drops = self.flat, self.drops
        if solver.lr_policy == "plateau" and step >= solver.warmup_iter:
            flat += 1
            if flat >= solver.plateau_patience:
                flat, drops = 0, drops + 1
        changes = {"step": step, "stale": self.stale + 1, "flat": flat, "drops": drops}
        return self.model_copy(update=changes)
