"""pycaffe's solvers."""

import logging
import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from grouphead.comm.base import Communicator
from grouphead.errors import InputError
from grouphead.formats.caffe.prototxt import read_solver
from grouphead.pycaffe import defaults
from grouphead.pycaffe.nccl import NCCL
from grouphead.pycaffe.net import Net
from grouphead.pycaffe.teams import Team, new_team
from grouphead.runs import solver as engine
from grouphead.runs.caffe_snapshots import snapshot_paths
from grouphead.runtime import net as engine_net
from grouphead.spec.files import StrPath
from grouphead.spec.job import JobSpec
from grouphead.spec.solver import SolverSpec, SolverType
from grouphead.spec.validation import validate
from grouphead.training.hooks import Hook
from grouphead.training.step import Stepper

StepCallback = Callable[[], object]


class _Callbacks(Hook):
    """Calls a script's functions within each step."""

    def __init__(self, net: engine_net.Net) -> None:
        self._net = net
        self.on_start: list[StepCallback] = []
        self.on_gradients_ready: list[StepCallback] = []

    def before_passes(self) -> None:
        self._call(self.on_start)

    def before_update(self) -> None:
        self._call(self.on_gradients_ready)

    def pauses_at(self, step: int) -> bool:
        """A script's callbacks look at each step as it is made."""
        return True

    def _call(self, callbacks: Iterable[StepCallback]) -> None:
        for callback in callbacks:
            # The step has gone past the parameters' host arrays. Leaving these two brings those
            # that the script holds up to date.
            with engine_net.entered(self._net) as net, net.parameters.on_device():
                pass
            with net.backend.user_code():
                callback()
            # Entering takes in what the script wrote to them.
            with net.parameters.on_device(writes=False):
                pass


class SolverParameter:
    """The fields of the solver's file. Only `base_lr` may be set."""

    def __init__(self, message: Any, stepper: Stepper) -> None:
        vars(self).update(_message=message, _stepper=stepper)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_message"), name)

    def __setattr__(self, name: str, value: float) -> None:
        if name != "base_lr":
            raise AttributeError(f"only base_lr can change; set {name} in the solver's file")
        if not 0 <= value < math.inf:
            raise InputError(f"base_lr cannot be {value}; give a finite rate from 0 up")
        self._message.base_lr = value
        self._stepper.schedule = self._stepper.schedule.model_copy(update={"base_lr": float(value)})


class _EngineSolver(engine.Solver):
    _as_caffe = True

    def __init__(self, job: JobSpec, team: Team) -> None:
        self._team = team
        super().__init__(job, device=defaults.device_name())
        engine.add_hook(self, team)

    def _connect(self) -> Communicator:
        return self._team.connect(self._replica)

    def snapshot(self, path: StrPath | None = None) -> Path:
        state = Path(path or snapshot_paths(self._replica.job, self.iter)[1])
        self._team.save(state, partial(super().snapshot, path))
        return state


class Solver:
    """Trains on the default device. As in pycaffe, the file's `solver_mode` has no say."""

    _rule: ClassVar[SolverType | None] = None

    def __init__(self, filename: StrPath) -> None:
        defaults.show_log_by_default()
        self._team = new_team()
        message, job = read_solver(filename).message, self._team.load(filename)
        message.iter_size *= self._team.repeats
        if message.random_seed < 0:
            job = job.model_copy(update={"seed": defaults.next_seed()})
        with self._team.building(self._with_own_rule(job)) as job:
            self._solver = _EngineSolver(job, self._team)
        self._stepper = engine.stepper_of(self._solver)
        self._callbacks = _Callbacks(self._solver.net)
        engine.add_hook(self._solver, self._callbacks)
        self.net = Net._over(self._solver.net)
        self.test_nets = [Net._over(net) for net in self._solver.test_nets]
        self.param = SolverParameter(message, self._stepper)

    @property
    def iter(self) -> int:
        return self._solver.iter

    @property
    def lr(self) -> float:
        """The learning rate of the next step."""
        return self._stepper.rate

    def step(self, iters: int) -> None:
        self._refuse_layer_callbacks()
        with self._team.stepping(f"step({iters})", self.lr):
            self._solver.step(iters)

    def solve(self, resume_file: StrPath | None = None) -> None:
        self._refuse_layer_callbacks()
        if resume_file is not None:
            self.restore(resume_file)
        with self._team.stepping("solve()", self.lr):
            self._solver.solve()

    def apply_update(self) -> None:
        """Updates the weights from the parameters' diffs as they are, and counts a step."""
        with self._team.updating(self.lr), engine_net.entered(self._solver.net):
            self._stepper.apply_update()

    def snapshot(self) -> None:
        self._solver.snapshot()

    def restore(self, resume_file: StrPath) -> None:
        self._solver.restore(resume_file)

    def share_weights(self, net: Net) -> None:
        net.share_with(self.net)

    def add_callback(
        self, on_start: StepCallback | NCCL, on_gradients_ready: StepCallback | None = None
    ) -> None:
        """Each step calls the first before its passes, and the second before its update."""
        if isinstance(on_start, NCCL):
            return
        if on_gradients_ready is None:
            raise InputError("add_callback takes two functions, or a caffe.NCCL")
        self._callbacks.on_start.append(on_start)
        self._callbacks.on_gradients_ready.append(on_gradients_ready)

    def _with_own_rule(self, job: JobSpec) -> JobSpec:
        written = job.solver.type
        if self._rule in (None, written):
            return job
        if written != "SGD":
            logging.getLogger("grouphead").warning(
                f"{job.origin.locate()}: the type is {written}, but {type(self).__name__} trains "
                f"with {self._rule}, as in Caffe; use caffe.get_solver to follow the file"
            )
        solver = validate(SolverSpec, dict(job.solver) | {"type": self._rule}, job.origin)
        return job.model_copy(update={"solver": solver})

    def _refuse_layer_callbacks(self) -> None:
        if self.net._has_callbacks:
            raise InputError(
                "the solver's own passes call no before_ or after_ callbacks of its net; use "
                "add_callback, or step with net.forward, net.backward and apply_update"
            )


class SGDSolver(Solver):
    _rule: ClassVar[SolverType | None] = "SGD"


class NesterovSolver(SGDSolver):
    _rule = "Nesterov"


class AdaGradSolver(SGDSolver):
    _rule = "AdaGrad"


class RMSPropSolver(SGDSolver):
    _rule = "RMSProp"


class AdaDeltaSolver(SGDSolver):
    _rule = "AdaDelta"


class AdamSolver(SGDSolver):
    _rule = "Adam"


_BY_TYPE = {str(each._rule).lower(): each for each in SGDSolver.__subclasses__()}


def get_solver(filename: StrPath) -> Solver:
    """The solver of the `type` that the file names."""
    rule = read_solver(filename).message.type.lower()
    return _BY_TYPE.get(rule, SGDSolver if rule == "sgd" else Solver)(filename)
