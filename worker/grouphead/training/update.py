"""What happens to the flat buffers once a step's gradients are summed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from grouphead.backends.base import Array, Backend
from grouphead.ir import ops
from grouphead.ir.expressions import Constant, Expr, Function, equal, maximum, sqrt, where
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Storage, Tensor
from grouphead.runtime.parameters import FlatParameters
from grouphead.spec.solver import SolverSpec, SolverType
from grouphead.training.replica import Replica

_RULES: Mapping[SolverType, ops.Rule] = {
    "SGD": "sgd",
    "Nesterov": "nesterov",
    "AdaGrad": "adagrad",
    "RMSProp": "rmsprop",
    "AdaDelta": "adadelta",
    "Adam": "adam",
    "AdamW": "adam",
}


class Update:
    """Checks, clips and applies the mean gradient, and commits the running statistics.

    Once a loss or a gradient is not finite, `halt` is set on the device and stays so, and no update
    changes anything. So the host may learn of it late, and still find the last good weights.

    Under Caffe's rules, the passes have moved the statistics, every diff counts in the norm that is
    clipped, and each gradient is replaced with its update.
    """

    def __init__(self, replica: Replica, losses: Array, later_shards: int) -> None:
        flat, backend = replica.flat, replica.backend
        self._solver, self._flat, self._backend = replica.job.solver, flat, backend
        self._num_shards, self._history = replica.job.num_shards, replica.history
        self._as_caffe = replica.net.settings.as_caffe
        limit = self._solver.clip_gradients
        self.clips = limit is not None and limit >= 0
        self._buffers: dict[Storage, Array] = {}
        self.halt = backend.allocate(1)
        self._schedule = backend.allocate(3)
        self._weights = self._tensor("weights", flat.data)
        self._gradient = self._tensor("gradient", flat.diff)
        self._halt = self._tensor("halt", self.halt).reshape()
        weighing = list(self._weigh_statistics(later_shards))
        applying = [*self._prepare(replica), *self._apply(self._tensor("losses", losses))]
        self._weigh = backend.combine([backend.bind(op, self._buffers) for op in weighing])
        self._update = backend.combine([backend.bind(op, self._buffers) for op in applying])

    def weigh_statistics(self) -> None:
        """Decays this worker's updates to the statistics by the shards that follow its own."""
        self._weigh()

    def apply(self, rate: float, step: int) -> None:
        """Ends the step that follows `step` finished ones."""
        schedule = (rate, *_corrections(self._solver, step))
        with np.errstate(over="ignore"):
            self._backend.upload(self._schedule, np.array(schedule, self._backend.dtype))
        self._update()

    def _weigh_statistics(self, later_shards: int) -> Iterator[ops.Op]:
        if self._flat.statistics_end and later_shards:
            updates = self._statistics(self._gradient)
            yield ops.Map(updates, updates * self._retention(later_shards))

    def _prepare(self, replica: Replica) -> Iterator[ops.Op]:
        def scratch(shape: Shape) -> Tensor:
            return self._tensor("scratch", self._backend.allocate(math.prod(shape))).reshape(*shape)

        for node, uses in replica.net.parameters.table.uses.items():
            params = [
                self._weights.narrow(0, self._flat.offsets[use.entry], use.entry.size).reshape(
                    *use.shape
                )
                for use in uses
            ]
            yield from node.layer.before_update(params, scratch)

    def _apply(self, losses: Tensor) -> Iterator[ops.Op]:
        flat, halt = self._flat, self._halt
        squares, others, scale = (self._scalar(name) for name in ("squares", "others", "scale"))
        yield ops.Reduce(others, losses * 0)
        if flat.statistics_end:
            moved = self._statistics(self._weights if self._as_caffe else self._gradient)
            yield ops.Reduce(others, moved * 0, accumulate=True)
        if learned_size := flat.learned_end - flat.statistics_end:
            learned = self._gradient.narrow(0, flat.statistics_end, learned_size)
            counted = self._gradient if self._as_caffe and self.clips else learned
            yield ops.Reduce(squares, counted * counted)
        yield ops.Map(halt, maximum(halt, 1 - Function.ISFINITE(squares + others)))
        if learned_size:
            yield ops.Map(scale, self._scale(squares))
            yield self._rule(scale)
        if flat.statistics_end and not self._as_caffe:
            totals, updates = self._statistics(self._weights), self._statistics(self._gradient)
            decayed = totals * self._retention(self._num_shards)
            yield ops.Map(totals, where(equal(halt, 0), decayed + updates, totals))

    def _scale(self, squares: Tensor) -> Expr:
        """Turns the sum over the shards into their mean, clipped to the solver's norm."""
        mean, limit = 1 / self._num_shards, self._solver.clip_gradients or 0
        if not self.clips:
            return Constant(mean)
        return where(sqrt(squares) * mean > limit, limit / sqrt(squares), mean)

    def _rule(self, scale: Tensor) -> ops.Op:
        solver, size = self._solver, self._weights.size
        history = self._tensor("history", self._history)
        return ops.UpdateWeights(
            rule=_RULES[solver.type],
            weights=self._weights,
            gradient=self._gradient,
            history=history.narrow(0, 0, size),
            second_history=history.narrow(0, size, size) if solver.history_count == 2 else None,
            schedule=self._tensor("schedule", self._schedule),
            scale=scale,
            halt=self._halt,
            spans=self._spans(),
            momentum=solver.rms_decay if solver.type == "RMSProp" else solver.momentum,
            momentum2=solver.momentum2,
            l1=solver.regularization_type == "L1",
            decoupled=solver.type == "AdamW",
            leaves_update=self._as_caffe,
        )

    def _spans(self) -> tuple[ops.Span, ...]:
        """Neighbours that learn alike form one span. The padding between them stays zero."""
        spans: list[ops.Span] = []
        for entry, start in self._flat.offsets.items():
            if not (entry.is_learned and entry.size):
                continue
            decay = self._solver.weight_decay * entry.decay_mult
            if spans and (spans[-1].rate_multiplier, spans[-1].decay) == (entry.lr_mult, decay):
                spans[-1] = replace(spans[-1], stop=start + entry.size)
            else:
                spans.append(ops.Span(start, start + entry.size, entry.lr_mult, decay))
        return tuple(spans)

    def _retention(self, passes: int) -> Tensor:
        return self._tensor("retention", retained_shares(self._flat, self._backend, passes))

    def _statistics(self, flat: Tensor) -> Tensor:
        return flat.narrow(0, 0, self._flat.statistics_end)

    def _scalar(self, name: str) -> Tensor:
        return self._tensor(name, self._backend.allocate(1)).reshape()

    def _tensor(self, name: str, buffer: Array) -> Tensor:
        tensor = Tensor.new(name, (buffer.size,))
        self._buffers[tensor.storage] = buffer
        return tensor


def retained_shares(flat: FlatParameters, backend: Backend, passes: int) -> Array:
    """For each element of the statistics, the share of it that so many passes keep."""
    shares = np.zeros(flat.statistics_end, backend.dtype)
    for entry in flat.offsets:
        if entry.retention is not None:
            flat.part(shares, entry)[...] = math.pow(entry.retention, passes)
    buffer = backend.allocate(shares.size)
    if shares.size:
        backend.upload(buffer, shares)
    return buffer


def _corrections(solver: SolverSpec, step: int) -> tuple[float, float]:
    """Adam's factor for means that started at zero, and `delta`.

    Caffe adds `delta` to the root of the squares as they are, and AdamW's authors to the corrected.
    """
    if solver.type not in ("Adam", "AdamW"):
        return 1, solver.delta
    root = math.sqrt(1 - solver.momentum2 ** (step + 1))
    delta = solver.delta * root if solver.type == "AdamW" else solver.delta
    return root / (1 - solver.momentum ** (step + 1)), delta
