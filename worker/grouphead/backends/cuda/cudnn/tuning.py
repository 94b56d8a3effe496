"""Chooses among cuDNN's plans: by its heuristics, by timing, or by an earlier timing."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from grouphead.backends.base import Array, Launch, in_order
from grouphead.backends.cuda.context import Context
from grouphead.backends.cuda.cudnn.plan_cache import CachedPlan, PlanCache
from grouphead.backends.cuda.cudnn.plans import ConvProblem, ExecutionPlan
from grouphead.backends.cuda.cudnn.timing import LaunchTime, borrow, borrow_random, compare
from grouphead.errors import SMALLER_SHARDS, DeviceError

_CANDIDATES = 10
"""How many of the heuristics' favourites are timed."""

_MOST_TIMED = 1024
"""A net with many shapes would otherwise go on timing, and filling the cache, for ever."""

_TIE = 1.02
"""Among plans that are this close to the fastest, the one with the least workspace wins."""

_NOISE = 1.1
"""A winner is in doubt if any single run beat its median by this factor."""

_DRIFT = 1.25
"""A winner that now beats its stored time by this factor was timed on a busy or throttled card."""

_log = logging.getLogger("grouphead")

Finish = Callable[[Sequence[Array]], Launch]
"""Binds our own bias and ReLU to the buffers of a result and of its bias, if it has one."""


@dataclass(frozen=True)
class PlanRequest:
    """A problem, the most bytes of workspace, and the means to build its plans and run them."""

    problem: ConvProblem
    limit: int
    build: Callable[[ConvProblem, str | None], Iterator[ExecutionPlan]]
    bind: Callable[[ExecutionPlan, Sequence[Array], Callable[[], Array]], Launch]
    finish: Finish | None
    timed: bool = True
    """If not, the heuristics choose, whatever an earlier timing found."""


class _Shortlist:
    """The first `count` plans that fit, and those before them that are `too_large`.

    If that rules out tensor cores, the search goes on for a plan that has them and fits.
    """

    def __init__(self, request: PlanRequest, problem: ConvProblem, count: int) -> None:
        self.plans: list[ExecutionPlan] = []
        self.too_large: list[ExecutionPlan] = []
        self.favourite: ExecutionPlan | None = None
        for plan in request.build(problem, None):
            self.favourite = self.favourite or plan
            (self.plans if plan.workspace_bytes <= request.limit else self.too_large).append(plan)
            if len(self.plans) >= count and _tensor_cores(self.plans) >= _tensor_cores(
                self.too_large
            ):
                break

    @property
    def best(self) -> ExecutionPlan | None:
        """As far as can be told without timing."""
        wanted = self.favourite is not None and self.favourite.tensor_cores
        return min(self.plans, key=lambda plan: plan.tensor_cores < wanted, default=None)


class Tuner:
    """Warns once if the limit rules out a best engine, and once if it rules out tensor cores."""

    def __init__(self, context: Context, cache: PlanCache) -> None:
        self._context, self._cache = context, cache
        self._timed = 0
        self._losses_told: set[str] = set()

    def choose(self, request: PlanRequest) -> ExecutionPlan | None:
        """A plan for the problem, or else for the same without its bias and ReLU."""
        problem = request.problem
        entry, known = self._remembered(request) if request.timed else (None, None)
        may_time = request.timed and not problem.deterministic and self._timed < _MOST_TIMED
        self._timed += may_time
        fits = known is not None and known.workspace_bytes <= request.limit
        if entry and known and fits and (not may_time or self._holds(request, entry, known)):
            return known
        forms = dict.fromkeys([problem, problem.unfused])
        lists = [_Shortlist(request, each, _CANDIDATES if may_time else 1) for each in forms]
        too_large = [plan for each in lists for plan in each.too_large]
        plans = {_identity(plan): plan for each in lists for plan in each.plans}
        # A fused plan saves a pass over the result, which is worth less than tensor cores are.
        bests = filter(None, (each.best for each in lists))
        chosen = max(bests, key=lambda plan: plan.tensor_cores, default=None)
        if known and fits:
            chosen = plans[_identity(known)] = known
        has_choice = any(len(each.plans) > 1 for each in lists)
        if may_time and has_choice and (result := self._race(request, [*plans.values()])):
            chosen, time = result
            # A winner that merely does not fit this job is still the best for the next.
            if fits or not known:
                trusted = None if too_large else time
                self._cache.put(
                    problem, CachedPlan(chosen.name, chosen.problem != problem, trusted)
                )
        best = known or next(filter(None, (each.favourite for each in lists)), None)
        self._tell_loss(request, [*plans.values()], too_large, best)
        return chosen

    def _remembered(self, request: PlanRequest) -> tuple[CachedPlan | None, ExecutionPlan | None]:
        problem = request.problem
        if problem.deterministic or not (entry := self._cache.get(problem)):
            return None, None
        plans = request.build(problem.unfused if entry.unfused else problem, entry.plan)
        return entry, next(plans, None)

    def _holds(self, request: PlanRequest, entry: CachedPlan, plan: ExecutionPlan) -> bool:
        """Whether the entry left no doubt, and its plan still runs and is no faster than it was."""
        if entry.milliseconds is None:
            return False
        times = self._time(request, [plan])
        return times is None or (0 in times and entry.milliseconds <= _DRIFT * times[0].median)

    def _race(
        self, request: PlanRequest, plans: Sequence[ExecutionPlan]
    ) -> tuple[ExecutionPlan, float | None] | None:
        """The winner and, unless noise leaves it in doubt, its time."""
        if not (times := self._time(request, plans)):
            return None
        fastest = min(time.median for time in times.values())
        tied = [number for number, time in times.items() if time.median <= _TIE * fastest]
        winner = min(tied, key=lambda number: plans[number].workspace_bytes)
        is_clear = fastest <= _NOISE * min(time.least for time in times.values())
        return plans[winner], times[winner].median if is_clear else None

    def _time(
        self, request: PlanRequest, plans: Sequence[ExecutionPlan]
    ) -> dict[int, LaunchTime] | None:
        """By place in `plans`, or None if there is no room to time them."""
        context, problem = self._context, request.problem
        try:
            buffers = [
                borrow_random(context, math.prod(shape), problem.precision == "bfloat16")
                for shape in problem.tensor_shapes
            ]
            workspace = borrow(context, max(plan.workspace_bytes for plan in plans))
        except DeviceError:
            return None
        launches = {}
        for number, plan in enumerate(plans):
            launch = request.bind(plan, buffers[: len(plan.uids)], lambda: workspace)
            if plan.problem != problem:
                assert request.finish is not None
                launch = in_order([launch, request.finish(buffers[2:])])
            launches[number] = launch
        with suppress(DeviceError):
            return compare(context, launches)
        return {}

    def _tell_loss(
        self,
        request: PlanRequest,
        plans: Sequence[ExecutionPlan],
        too_large: Sequence[ExecutionPlan],
        best: ExecutionPlan | None,
    ) -> None:
        if _tensor_cores(too_large) > _tensor_cores(plans):
            loss = "tensor cores"
            needed = min(plan.workspace_bytes for plan in too_large if plan.tensor_cores)
        elif best and best.workspace_bytes > request.limit:
            loss, needed = "cuDNN's best engine", best.workspace_bytes
        else:
            return
        if self._losses_told & {loss, "tensor cores"}:
            return
        self._losses_told.add(loss)
        problem = request.problem
        fix = "turn deterministic off" if problem.deterministic else "free memory on the card"
        _log.warning(
            f"the {problem.kind} convolution of {problem.operands} runs without {loss}, and so "
            f"more slowly: that takes a workspace of {math.ceil(needed / 2**20):,} MiB, and device "
            f'"{self._context.name}" allows {request.limit >> 20:,} MiB; use '
            f"{SMALLER_SHARDS}, or {fix}"
        )


def _tensor_cores(plans: Sequence[ExecutionPlan]) -> bool:
    return any(plan.tensor_cores for plan in plans)


def _identity(plan: ExecutionPlan) -> tuple[object, str]:
    return plan.problem, plan.name
