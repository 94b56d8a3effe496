"""A training step as Caffe's solver makes it, for scripts that look at every part of one."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from grouphead.comm.base import Communicator
from grouphead.errors import TrainingError
from grouphead.spec.solver import SolverSpec
from grouphead.training.hooks import Hook
from grouphead.training.replica import Replica
from grouphead.training.results import Signal, StepResult
from grouphead.training.step import Stepper
from grouphead.training.update import Update, retained_shares


class ScriptStepper(Stepper):
    """Each forward pass moves the running statistics, and a parameter's diff ends as its update.

    `forward` and `backward` make the passes, and may be replaced. A script may change any diff
    until they are over, so only then do the ranks exchange their gradients.
    """

    def __init__(self, replica: Replica, communicator: Communicator) -> None:
        super().__init__(replica, communicator)
        self.backward: Callable[[], None] = self._net.backward
        flat, backend = self._flat, self._backend
        self._statistics = flat.data[: flat.statistics_end]
        self._earlier = backend.allocate(flat.statistics_end)
        self._loss = backend.allocate(1)
        own, later = len(self._own), self._total - self._own.stop
        self._kept_by_own, self._kept_by_later = (
            retained_shares(flat, backend, passes) for passes in (own, later)
        )

    def step(
        self, hooks: Sequence[Hook] = (), signals: Collection[Signal] = ()
    ) -> Callable[[], StepResult]:
        parameters, step = self._net.parameters, self.replica.step
        with parameters.on_device():
            self._clear(signals)
            self._flat.diff[self._flat.learned_end :].fill(0)
            self._loss.fill(0)
        for hook in hooks:
            hook.before_passes()
        if self._statistics.size:
            with parameters.on_device(writes=False):
                self._earlier[...] = self._statistics
        self._net.check_resized_parameters()
        self._run_passes(step)
        if self.communicator.size > 1:
            with parameters.on_device():
                self._weigh_statistics()
                for buffer in (self._sums, self._loss):
                    self.communicator.all_reduce(buffer)
                self._finish_exchange()
        for hook in hooks:
            hook.before_update()
        self._review(step)
        loss, rate = self._backend.download_later(self._loss), self._update_weights()
        counted = self._count_step(rate, hooks)

        def result() -> StepResult:
            try:
                return replace(counted(), loss=float(loss()[0]) / self._total)
            except TrainingError:
                with parameters.on_device():
                    self._statistics[...] = self._earlier
                raise

        return result

    def apply_update(self) -> None:
        """Ends a step whose passes the script has made. Ranks take the mean of their statistics."""
        self._sums.fill(0)
        if (size := self.communicator.size) > 1:
            with self._net.parameters.on_device():
                self._statistics *= 1 / size
                self._finish_exchange()
        self._count_step(self._update_weights(), hooks=())()

    def retune(self, solver: SolverSpec) -> None:
        """Takes other constants for its rule."""
        self.replica.job = self.replica.job.model_copy(update={"solver": solver})
        self.schedule = solver
        self._update = Update(self.replica, self._sums[: len(self._net.losses)], later_shards=0)

    def _run_passes(self, step: int) -> None:
        for shard in self._passes.shards(step):
            self.forward()
            self._feed.remember(shard)
            self._add_outputs()
            self._add_loss()
            self.backward()

    @np.errstate(all="ignore")
    def _add_loss(self) -> None:
        """A loss's weight is whatever its diff holds."""
        for slot in self._net.loss_slots.values():
            self._loss += (slot.data.values() * slot.diff.values()).sum()

    def _weigh_statistics(self) -> None:
        """Leaves this rank's term of what all the shards in turn would have made of them."""
        if self._statistics.size:
            if self.communicator.rank:
                self._statistics -= self._kept_by_own * self._earlier
            self._statistics *= self._kept_by_later

    def _finish_exchange(self) -> None:
        flat = self._flat
        for buffer in (
            self._statistics,
            flat.diff[: None if self._update.clips else flat.learned_end],
        ):
            if buffer.size:
                self.communicator.all_reduce(buffer)
        self.communicator.wait()

    def _update_weights(self) -> float:
        """Gives the rate that it used."""
        flat, rate = self._flat, self.rate
        with self._net.parameters.on_device():
            self._update.apply(rate, self.replica.step)
            flat.diff[: flat.statistics_end].fill(0)
            flat.diff[flat.learned_end :].fill(0)
        return rate
