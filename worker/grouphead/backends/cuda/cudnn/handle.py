"""cuDNN on one GPU: its handle, the plans in use, and the workspace that they share."""

import logging
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from grouphead.backends.base import Array, Launch
from grouphead.backends.cuda.context import Context
from grouphead.backends.cuda.cudnn import plans
from grouphead.backends.cuda.cudnn.attention import AttentionProblem
from grouphead.backends.cuda.cudnn.plan_cache import PlanCache
from grouphead.backends.cuda.cudnn.plans import ConvProblem, ExecutionPlan
from grouphead.backends.cuda.cudnn.tuning import Finish, PlanRequest, Tuner
from grouphead.errors import DeviceError

_CACHED_PLANS = 1024

_LEAST_WORKSPACE = 1 << 10

_LEAST_FIXED_LIMIT = 512 << 20

_log = logging.getLogger("grouphead")


class Workspace:
    """The memory that all of a handle's launches share, and the limit on it.

    `set_aside` is all else that the job will hold on the device, in bytes, if that is known.
    """

    def __init__(self, context: Context, card_bytes: int) -> None:
        self.set_aside: int | None = None
        self._context = context
        self._buffer = context.empty(0, np.uint8)
        self._wanted = _LEAST_WORKSPACE
        # Rounding down hides the little by which drivers differ on a card's size.
        self._fixed_limit = max(_LEAST_FIXED_LIMIT, 1 << (card_bytes.bit_length() - 1) >> 3)

    def limit(self, deterministic: bool) -> int:
        """The most bytes that a plan may ask for now.

        Engines round differently, so a deterministic choice may not depend on what is free.
        """
        if deterministic:
            return self._fixed_limit
        cupy = self._context.cupy
        pool, (free, _) = cupy.get_default_memory_pool(), cupy.cuda.runtime.memGetInfo()
        taken = max(pool.used_bytes(), (self.set_aside or 0) + self._buffer.size)
        spare = int(free + pool.total_bytes() - taken)
        return max(self._wanted, spare // (4 if self.set_aside is None else 2))

    def expect(self, size: int) -> None:
        """The next buffer will have at least this many bytes."""
        self._wanted = max(self._wanted, size)

    def request(self, plan: ExecutionPlan) -> Callable[[], Array]:
        """Gives the plan's workspace, the same each time, since graphs keep its address.

        Memory is taken at the first launch, which is never captured. By then a segment's plans are
        all known, so that one buffer serves them.
        """
        self.expect(plan.workspace_bytes)
        taken: list[Array] = []

        def workspace() -> Array:
            if not taken:
                taken.append(self._take(plan))
            return taken[0]

        return workspace

    def _take(self, plan: ExecutionPlan) -> Array:
        if self._buffer.size < max(plan.workspace_bytes, 1):
            # Older launches keep the older buffers, which doubling keeps few.
            self.expect(min(2 * self._buffer.size, self.limit(plan.problem.deterministic)))
            self._buffer = self._context.empty(self._wanted, np.uint8)
        return self._buffer


class Cudnn:
    """One handle, on the context's device and stream. `plans` are those lately asked for."""

    def __init__(self, cudnn: Any, context: Context) -> None:
        self._cudnn, self._context = cudnn, context
        with self._errors():
            self._handle = cudnn.create_handle()
            weakref.finalize(self, _destroy, cudnn, context, self._handle).atexit = False
            cudnn.set_stream(self._handle, context.stream.ptr)
        runtime = context.cupy.cuda.runtime
        card = runtime.getDeviceProperties(runtime.getDevice())
        self._architecture = 10 * card["major"] + card["minor"]
        cache = PlanCache(
            card=card["name"].decode(errors="replace"),
            processors=card["multiProcessorCount"],
            driver=runtime.driverGetVersion(),
            cuda=context.cupy.cuda.driver.get_build_version(),
            cudnn=cudnn.backend_version(),
            frontend=cudnn.__version__,
        )
        self.plans: OrderedDict[ConvProblem, ExecutionPlan | None] = OrderedDict()
        self.attention_plans: OrderedDict[AttentionProblem, ExecutionPlan | None] = OrderedDict()
        self._untimed: set[ConvProblem] = set()
        self.workspace = Workspace(context, card["totalGlobalMem"])
        self._tuner = Tuner(context, cache)

    def plan(
        self, problem: ConvProblem, finish: Finish | None = None, *, timed: bool = True
    ) -> ExecutionPlan | None:
        """None where cuDNN has no plan for us.

        For a problem with a bias or a ReLU the plan may be an unfused one, which needs `finish`.
        Unless `timed`, a new problem gets the heuristics' choice, which a later timing may replace.
        """
        if problem not in self.plans or (timed and problem in self._untimed):
            with self._errors():
                self.plans[problem] = self._tuner.choose(
                    PlanRequest(
                        problem,
                        self.workspace.limit(problem.deterministic),
                        self._build,
                        self._bind,
                        finish,
                        timed,
                    )
                )
            self._untimed.discard(problem)
            if self.plans[problem] and not timed:
                self._untimed.add(problem)
            if not self.plans[problem]:
                _log.warning(
                    f"cuDNN has no {problem.kind} plan for {problem.operands}; "
                    "using a slower kernel"
                )
            if len(self.plans) > _CACHED_PLANS:
                self._untimed.discard(self.plans.popitem(last=False)[0])
        self.plans.move_to_end(problem)
        return self.plans[problem]

    def attention_plan(self, problem: AttentionProblem) -> ExecutionPlan | None:
        """Its workspace has no limit, since doing without cuDNN takes more memory still."""
        known = self.attention_plans
        if problem not in known:
            with self._errors():
                known[problem] = plans.build_attention_plan(
                    self._cudnn, self._handle, self._architecture, problem
                )
            if len(known) > _CACHED_PLANS:
                known.popitem(last=False)
        known.move_to_end(problem)
        return known[problem]

    def bind(self, plan: ExecutionPlan, buffers: Sequence[Array]) -> Launch:
        """The launch overwrites the results' buffers. A scalar passed by value is NumPy's."""
        return self._bind(plan, buffers, self.workspace.request(plan))

    def _bind(
        self, plan: ExecutionPlan, buffers: Sequence[Array], workspace: Callable[[], Array]
    ) -> Launch:
        def launch() -> None:
            pointers = dict(zip(plan.uids, map(_address, buffers), strict=True))
            with self._errors():
                plan.graph.execute_plan_at_index(
                    pointers, workspace().data.ptr, plan.number, self._handle
                )

        return launch

    def _build(self, problem: ConvProblem, only: str | None) -> Iterator[ExecutionPlan]:
        return plans.build_plans(self._cudnn, self._handle, self._architecture, problem, only)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, self._cudnn.cudnnGraphNotSupportedError) as error:
            trouble = "is out of memory" if "ALLOCATION_FAILED" in str(error) else "failed"
            raise DeviceError(
                f'device "{self._context.name}" {trouble} in cuDNN: {error}'
            ) from error


def _address(buffer: Array) -> int:
    return int(buffer.ctypes.data if isinstance(buffer, np.ndarray) else buffer.data.ptr)


def _destroy(cudnn: Any, context: Context, handle: int) -> None:
    with context.on_device():
        cudnn.destroy_handle(handle)
