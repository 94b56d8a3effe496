"""pycaffe's solvers."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np

from grouphead.comm.base import Communicator
from grouphead.errors import InputError
from grouphead.formats.caffe.prototxt import read_solver
from grouphead.pycaffe import defaults
from grouphead.pycaffe.nccl import NCCL
from grouphead.pycaffe.net import Net
from grouphead.pycaffe.stepping import ScriptStepper
from grouphead.pycaffe.teams import Team, new_team
from grouphead.runs import solver as engine
from grouphead.runs.caffe_snapshots import snapshot_paths
from grouphead.runtime import net as engine_net
from grouphead.runtime.access import Access
from grouphead.spec.base import Origin
from grouphead.spec.files import StrPath
from grouphead.spec.job import JobSpec
from grouphead.spec.solver import SolverSpec, SolverType
from grouphead.spec.validation import validate
from grouphead.training.hooks import Hook
from grouphead.training.loop import tests_before

StepCallback = Callable[[], object]

_OF_SCHEDULE = ("base_lr", "lr_policy", "gamma", "power", "stepsize")
_OF_UPDATE = ("momentum", "momentum2", "rms_decay", "delta", "weight_decay", "clip_gradients")


class _Callbacks(Hook):
    """Calls a script's functions within each step."""

    def __init__(self, net: engine_net.Net, test_nets: Sequence[engine_net.Net]) -> None:
        self._net, self._test_nets = net, test_nets
        self.on_start: list[StepCallback] = []
        self.on_gradients_ready: list[StepCallback] = []

    def before_passes(self) -> None:
        self._call(self.on_start)

    def before_update(self) -> None:
        self._call(self.on_gradients_ready)

    def before_test_net(self, index: int) -> None:
        """Since the last test, either net may have come to share with another."""
        self._test_nets[index].share_with(self._net)

    def pauses_at(self, step: int) -> bool:
        """A script's callbacks look at each step as it is made."""
        return True

    def _call(self, callbacks: Iterable[StepCallback]) -> None:
        for callback in callbacks:
            engine_net.call_script(self._net, callback)


class SolverParameter:
    """The fields of the solver's file. Those of the schedule and of the update may be set."""

    def __init__(self, message: Any, stepper: ScriptStepper) -> None:
        vars(self).update(_message=message, _stepper=stepper)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_message"), name)

    def __setattr__(self, name: str, given: Any) -> None:
        if name not in _OF_SCHEDULE + _OF_UPDATE:
            raise AttributeError(
                f"{name} cannot change, so set it in the solver's file; these can: "
                + ", ".join(_OF_SCHEDULE + _OF_UPDATE)
            )
        stepper, value = self._stepper, given.item() if isinstance(given, np.generic) else given
        if name == "base_lr" and not 0 <= value < math.inf:
            raise InputError(f"base_lr cannot be {value}; give a finite rate from 0 up")
        # Caffe clips the sum over iter_size, and the update the mean.
        own = value / self._message.iter_size if name == "clip_gradients" else value
        solver = validate(SolverSpec, dict(stepper.schedule) | {name: own}, Origin())
        setattr(self._message, name, value)
        if name in _OF_SCHEDULE:
            stepper.schedule = solver
            return
        with Access(stepper.replica.backend)():
            stepper.retune(solver)


class _EngineSolver(engine.Solver):
    _as_caffe = True
    _stepper_class = ScriptStepper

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
        self._stepper = cast(ScriptStepper, engine.stepper_of(self._solver))
        self._callbacks = _Callbacks(self._solver.net, self._solver.test_nets)
        engine.add_hook(self._solver, self._callbacks)
        self.net = Net._over(self._solver.net)
        self.test_nets = [Net._over(net) for net in self._solver.test_nets]
        self._join_nets()
        self.param = SolverParameter(message, self._stepper)

    @property
    def iter(self) -> int:
        return self._solver.iter

    @property
    def lr(self) -> float:
        """The learning rate of the next step."""
        return self._stepper.rate

    def step(self, iters: int) -> None:
        self._note_end_of_schedule(iters)
        self._stepper.replica.recent_losses.clear()
        with self._team.stepping(f"step({iters})", self.lr):
            self._solver.step(iters)

    def _note_end_of_schedule(self, iters: int) -> None:
        spec = self._stepper.replica.job.solver
        if spec.lr_policy == "poly" and self.iter <= spec.max_iter + 1 < self.iter + iters:
            logging.getLogger("grouphead").warning(
                f'lr_policy "poly" ends at max_iter {spec.max_iter}, so later steps have a '
                "learning rate of 0, where Caffe's is meaningless; raise max_iter"
            )

    def solve(self, resume_file: StrPath | None = None) -> None:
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
        """Data layers that read files go on from where an unbroken run would be."""
        self._solver.restore(resume_file)
        replica = self._stepper.replica
        tests = tests_before(replica)
        counts = [self.iter * replica.job.num_shards]
        counts += [tests * evaluation.passes for evaluation in replica.evaluations]
        for net, count in zip((self.net, *self.test_nets), counts, strict=True):
            for node in net._graph.nodes:
                if node.reads_files:
                    net._passes.batches[node.position] = count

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

    def _join_nets(self) -> None:
        """The solver's passes and the script's have one set of callbacks, and one place in data."""
        stepper, replica = self._stepper, self._stepper.replica
        stepper.forward, stepper.backward = self.net._solver_forward, self.net._solver_backward
        replica.feed.batches = self.net._passes.batches
        for evaluation, net in zip(replica.evaluations, self.test_nets, strict=True):
            evaluation.forward, evaluation.feed.batches = net._solver_forward, net._passes.batches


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
