"""One worker's part in a training step, and the exchange of its gradient in buckets."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from grouphead.backends.base import Array
from grouphead.comm.base import Communicator
from grouphead.runtime.parameters import FlatParameters
from grouphead.runtime.segment import LayerProgress
from grouphead.spec.schedule import learning_rate
from grouphead.training.debugging import explain_halt, log_magnitudes
from grouphead.training.feed import own_shards
from grouphead.training.hooks import Hook
from grouphead.training.passes import plan_passes
from grouphead.training.replica import Replica
from grouphead.training.results import Outputs, Signal, StepResult
from grouphead.training.stopwatch import Observer
from grouphead.training.update import Update

_FIRST_ELEMENTS = 1 << 18
"""A small first bucket starts the exchange early."""

BUCKET_ELEMENTS = 1 << 22
"""Each later bucket is twice as large, up to this, to spread the cost of a call."""


_SIGNALS = tuple(Signal)


class Stepper:
    """Called inside the back end's `activate`. All ranks of the group make the same calls.

    `observer` times the steps, and `schedule` gives their rates. Either may be replaced.
    """

    def __init__(self, replica: Replica, communicator: Communicator) -> None:
        self.replica, self.communicator = replica, communicator
        self.observer, self.schedule = Observer(), replica.job.solver
        self._net, self._feed, self._spec = replica.net, replica.feed, replica.job.solver
        self.forward: Callable[[], None] = self._net.forward
        """A forward pass that is no part of a step."""
        self._backend, self._flat = replica.backend, replica.flat
        # A step that proves not to be finite is replayed, and data layers keep only the latest.
        self.steps_ahead = int(self._backend.device.is_gpu and not self._feed.data_layers)
        """How many steps it pays, and is safe, to queue behind one that has not been read."""
        self._total = replica.job.num_shards
        self._own = own_shards(self._total, communicator.rank, communicator.size)
        self._passes = plan_passes(replica, self._own, communicator)
        self._outputs = Outputs(self._net)
        # The sum over the shards of each output, and how many ranks have sent each signal.
        self._sums = self._backend.allocate(len(self._outputs.values) + len(_SIGNALS))
        self._exchange = GradientExchange(self._flat, communicator, replica.job.narrows_gradients)
        self._has_failed = self._has_sent_sums = False
        losses = self._sums[: len(self._net.losses)]
        self._update = Update(replica, losses, later_shards=self._total - self._own.stop)
        with self._net.parameters.on_device():
            for buffer in (self._flat.data, replica.history):
                communicator.broadcast(buffer)
            communicator.wait()

    @property
    def rate(self) -> float:
        """That of the next update."""
        return learning_rate(self.schedule, self.replica.step, self.replica.standing.drops)

    def step(
        self, hooks: Sequence[Hook] = (), signals: Collection[Signal] = ()
    ) -> Callable[[], StepResult]:
        """Queues one step. The result waits for it, and raises if it was not finite."""
        net, step, observer = self._net, self.replica.step, self.observer
        observer.begin_step()
        with net.parameters.on_device():
            self._clear(signals)
            for hook in hooks:
                hook.before_passes()
            observer.lap("update")
            observer.begin_shard()
            try:
                if not self._has_failed:
                    self._run_passes(step)
            except Exception as error:
                if not (self._exchange.is_open and any(hook.holds_back(error) for hook in hooks)):
                    raise
                self._has_failed = True
            if self._has_failed:
                self._abandon_passes()
            self.communicator.wait()
            observer.lap("all-reduce")
            for hook in hooks:
                hook.before_update()
            self._review(step)
            rate = self.rate
            self._update.apply(rate, step)
        observer.lap("update")
        return self._count_step(rate, hooks)

    def _review(self, step: int) -> None:
        self._feed.compare_early_steps(self.communicator, step + 1 == self._spec.max_iter)
        if self._spec.debug_info and (step == 0 or (step + 1) % (self._spec.display or 1) == 0):
            log_magnitudes(self._net, step + 1, self._total)

    def _run_passes(self, step: int) -> None:
        net, observer = self._net, self.observer
        for shard in self._passes.shards(step):
            observer.lap("data")
            self._passes.forward(shard, observer.forward())
            self._add_outputs()
            net.seed_losses()
            if shard != self._own[-1]:
                net.backward(progress=observer.backward())
                observer.begin_shard()
                continue
            self._update.weigh_statistics()
            self.communicator.all_reduce(self._sums)
            self._has_sent_sums = True
            net.backward(progress=observer.backward(self._exchange.progress))
            self._exchange.after_backward()

    def _abandon_passes(self) -> None:
        """Joins the step's remaining collectives, and sends a NaN, so that no rank updates."""
        self._passes.abandon()
        if not self._has_sent_sums:
            self.communicator.all_reduce(self._sums)
        self._exchange.abandon()

    def _clear(self, signals: Collection[Signal]) -> None:
        self._has_sent_sums = False
        self._passes.begin_step()
        self._flat.diff[: self._flat.learned_end].fill(0)
        self._sums.fill(0)
        for signal in signals:
            index = len(self._outputs.values) + signal
            self._sums[index : index + 1].fill(1)

    @np.errstate(all="ignore")
    def _add_outputs(self) -> None:
        for index, value in enumerate(self._outputs.values):
            total, values = self._sums[index : index + 1], self._net.slots[value].data.values()
            total += values if values.size == 1 else values.sum()

    def _count_step(self, rate: float, hooks: Sequence[Hook]) -> Callable[[], StepResult]:
        """Follows an update, and gives what waits for it."""
        step, count = self.replica.step, len(self._outputs.values)
        self.replica.step += 1
        sums = self._backend.download_later(self._sums)
        halt = self._backend.download_later(self._update.halt)

        def result() -> StepResult:
            if halt()[0]:
                self.replica.step = step
                self._update.halt.fill(0)
                for hook in hooks:
                    hook.on_halt()
                raise explain_halt(
                    self._net, self._feed, step, self._own, self._total, self.communicator
                )
            totals = sums().tolist()
            results = self._outputs.by_name([total / self._total for total in totals[:count]])
            signals = {signal for signal in _SIGNALS if totals[count + signal] > 0}
            return StepResult(step + 1, rate, results.get("loss", 0), results, signals)

        return result


@dataclass(frozen=True)
class Bucket:
    """Elements `start` to `stop`, complete once backward has done the layer at `ready_after`."""

    start: int
    stop: int
    ready_after: int


def plan_buckets(flat: FlatParameters) -> list[Bucket]:
    """In the order of their exchange. The last takes the running statistics along."""
    buckets = []
    stop, wanted = flat.learned_end, _FIRST_ELEMENTS
    for entry, start in reversed(flat.offsets.items()):
        if entry.is_learned and stop - start >= wanted:
            # The owner is a shared weight's first user, and so the last to add to its gradient.
            buckets.append(Bucket(start, stop, entry.owner.position))
            stop, wanted = start, min(2 * wanted, BUCKET_ELEMENTS)
    return [*buckets, Bucket(0, stop, -1)] if stop else buckets


class GradientExchange:
    """One step's all-reduces, each as soon as backward has finished with its bucket.

    Every rank starts the same ones in the same order. If it `narrows`, gradients travel as
    bfloat16. Running statistics never do, since each step's rounding would stay in them.
    """

    def __init__(
        self, flat: FlatParameters, communicator: Communicator, narrows: bool = False
    ) -> None:
        self._buckets: list[tuple[int, Callable[[Array], None], Array]] = []
        for each in plan_buckets(flat):
            middle = max(each.start, flat.statistics_end) if narrows else each.stop
            if each.start < middle:
                exact = flat.diff[each.start : middle]
                self._buckets.append((each.ready_after, communicator.all_reduce, exact))
            if middle < each.stop:
                rounded = flat.diff[middle : each.stop]
                self._buckets.append((each.ready_after, communicator.all_reduce_bfloat16, rounded))
        self._started = 0
        self.progress = LayerProgress(
            self.after_layer, frozenset(ready for ready, *_ in self._buckets)
        )

    def after_layer(self, position: int) -> None:
        while self._started < len(self._buckets) and self._buckets[self._started][0] >= position:
            _, all_reduce, buffer = self._buckets[self._started]
            all_reduce(buffer)
            self._started += 1

    def after_backward(self) -> None:
        self.after_layer(-1)
        self._started = 0

    @property
    def is_open(self) -> bool:
        """Whether a bucket has yet to be sent."""
        return self._started < len(self._buckets)

    def abandon(self) -> None:
        self._buckets[-1][-1].fill(np.nan)
        self.after_backward()
