"""The learning rate at each step."""

import math

import numpy as np

from grouphead.spec.solver import SolverSpec

_NOTICEABLE = 0.05
"""A smaller change in the rate is no jump."""


@np.errstate(all="ignore")
def learning_rate(solver: SolverSpec, step: int, plateaus: int = 0) -> float:
    """The rate of the step that follows `step` finished ones, by its policy and warm-up."""
    # The schema has checked that a policy's own fields are there.
    gamma, power = np.float64(solver.gamma or 0), np.float64(solver.power or 0)
    warmth = min(1, (step + 1) / max(solver.warmup_iter, 1))
    match solver.lr_policy:
        case "plateau":
            return float(max(solver.base_lr * gamma**plateaus, solver.min_lr) * warmth)
        case "fixed":
            factor = np.float64(1)
        case "step" | "multistep":
            factor = gamma ** rate_drops(solver, step)
        case "exp":
            factor = gamma**step
        case "inv":
            factor = (1 + gamma * step) ** -power
        case "poly":
            factor = max(0, 1 - step / max(solver.max_iter, 1)) ** power
        case "sigmoid":
            factor = 1 / (1 + np.exp(-gamma * (step - (solver.stepsize or 0))))
        case "cosine":
            length = max(solver.max_iter - solver.warmup_iter, 1)
            progress = np.clip((step - solver.warmup_iter) / length, 0, 1)
            factor = (1 + np.cos(np.pi * progress)) / 2
    rate = solver.min_lr + (solver.base_lr - solver.min_lr) * factor
    return float(rate * warmth)


def rate_drops(solver: SolverSpec, step: int) -> int:
    """How often a stepwise policy has multiplied by `gamma`, at the step that follows `step`."""
    if solver.lr_policy == "step":
        return step // (solver.stepsize or 1)
    if solver.lr_policy == "multistep":
        return sum(step >= value for value in solver.stepvalue or ())
    return 0


def describe_rate_jump(before: SolverSpec, after: SolverSpec, step: int) -> str | None:
    """For a run that resumes at `step` with another `max_iter`, on which its schedule depends."""
    is_stretched = before.max_iter != after.max_iter and before.lr_policy == after.lr_policy
    if not (is_stretched and after.lr_policy in ("cosine", "poly") and 0 < step < after.max_iter):
        return None
    planned, new = learning_rate(before, step), learning_rate(after, step)
    if math.isclose(planned, new, rel_tol=_NOTICEABLE):
        return None
    return (
        f"the learning rate will {'jump' if new > planned else 'drop'} from "
        f"{learning_rate(before, step - 1):.3g} to {new:.3g} after step {step}, since lr_policy "
        f'"{after.lr_policy}" now ends at step {after.max_iter} instead of {before.max_iter}; to '
        "choose the rate yourself, start a new run from this one's weights"
    )
