"""What happens to the flat buffers once a step's gradients are summed."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from grouphead.backends.base import Array, Backend
from grouphead.compiler.parameters import StoredParameter
from grouphead.ir import ops
from grouphead.ir.expressions import Constant, Expr, Function, equal, maximum, sqrt, where
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Storage, Tensor
from grouphead.runtime.parameters import FlatParameters
from grouphead.spec.patterns import matches
from grouphead.spec.solver import ADAM_TYPES, SolverSpec, SolverType
from grouphead.training.replica import Replica

_RULES: Mapping[SolverType, ops.Rule] = {
    "SGD": "sgd",
    "Nesterov": "nesterov",
    "AdaGrad": "adagrad",
    "RMSProp": "rmsprop",
    "AdaDelta": "adadelta",
    "Adam": "adam",
    "AdamW": "adam",
    "LARS": "sgd",
    "LAMB": "adam",
}


class Update:
    """Checks, clips and applies the mean gradient, commits the statistics, and moves the average.

    Once a loss or a gradient is not finite, `halt` is set on the device and stays so, and no update
    changes anything. So the host may learn of it late, and still find the last good weights.

    Under Caffe's rules, the passes have moved the statistics, every diff counts in the norm that is
    clipped, and each gradient is replaced with its update.
    """

    def __init__(self, replica: Replica, losses: Array, later_shards: int) -> None:
        flat, backend = replica.flat, replica.backend
        self._solver, self._flat, self._backend = replica.job.solver, flat, backend
        self._num_shards, self._history = replica.job.num_shards, replica.history
        self._history_size, self._average = replica.history_size, replica.average
        self._as_caffe = replica.net.settings.as_caffe
        limit = self._solver.clip_gradients
        self.clips = limit is not None and limit >= 0
        self._buffers: dict[Storage, Array] = {}
        self.halt = backend.allocate(1)
        self._schedule = backend.allocate(4)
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
        schedule = (rate, *_corrections(self._solver, step), _newest_share(self._solver, step))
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
            yield from self._learn(scale)
        if flat.statistics_end and not self._as_caffe:
            totals, updates = self._statistics(self._weights), self._statistics(self._gradient)
            decayed = totals * self._retention(self._num_shards)
            yield ops.Map(totals, where(equal(halt, 0), decayed + updates, totals))
        if self._average.size:
            average = self._tensor("average", self._average)
            share = self._tensor("schedule", self._schedule).narrow(0, 3, 1)
            nearer = average + share * (self._weights.narrow(0, 0, average.size) - average)
            yield ops.Map(average, where(equal(halt, 0), nearer, average))

    def _scale(self, squares: Tensor) -> Expr:
        """Turns the sum over the shards into their mean, clipped to the solver's norm."""
        mean, limit = 1 / self._num_shards, self._solver.clip_gradients or 0
        if not self.clips:
            return Constant(mean)
        return where(sqrt(squares) * mean > limit, limit / sqrt(squares), mean)

    def _learn(self, scale: Tensor) -> Iterator[ops.Op]:
        """As their authors do, LARS and LAMB leave what is exempt from decay to SGD and Adam."""
        solver, spans, adapted = self._solver, [], []
        for entry, start in self._flat.offsets.items():
            if entry.is_learned and entry.size:
                rate, decay = _multipliers(entry, solver)
                span = ops.Span(start, start + entry.size, rate, solver.weight_decay * decay)
                adapts = solver.type in ("LARS", "LAMB") and decay != 0
                if adapts:
                    adapted.append(span)
                spans.append((span, adapts))
        rule = self._rule(scale, tuple(adapted))
        if plain := _joined(spans, False):
            yield replace(rule, spans=plain)
        if adapted and solver.type == "LAMB":
            yield from _Layerwise(rule, self._scalar).lamb()
        elif adapted:
            yield from _Layerwise(rule, self._scalar).lars(solver.trust_coefficient)
            one = self._scalar("one")
            yield ops.Map(one, Constant(1))
            undecayed = tuple(replace(span, decay=0) for span in _joined(spans, True))
            yield replace(rule, scale=one, spans=undecayed)

    def _rule(self, scale: Tensor, spans: tuple[ops.Span, ...]) -> ops.UpdateWeights:
        solver, size = self._solver, self._history_size
        history = self._tensor("history", self._history)
        return ops.UpdateWeights(
            rule=_RULES[solver.type],
            weights=self._weights.narrow(0, 0, size),
            gradient=self._gradient.narrow(0, 0, size),
            history=history.narrow(0, 0, size),
            second_history=history.narrow(0, size, size) if solver.history_count == 2 else None,
            schedule=self._tensor("schedule", self._schedule).narrow(0, 0, 3),
            scale=scale,
            halt=self._halt,
            spans=spans,
            momentum=solver.rms_decay if solver.type == "RMSProp" else solver.momentum,
            momentum2=solver.momentum2,
            l1=solver.regularization_type == "L1",
            decoupled=solver.type in ("AdamW", "LAMB"),
            leaves_update=self._as_caffe,
        )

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


@dataclass(frozen=True)
class _Layerwise:
    """LARS and LAMB scale each parameter's step by the ratio of its norm to its update's.

    `plain` is the update that SGD or Adam would make, with a span for each parameter.
    """

    plain: ops.UpdateWeights
    new_scalar: Callable[[str], Tensor]

    def lars(self, trust: float) -> Iterator[ops.Op]:
        """You, Gitman and Ginsburg (2017). It leaves gradients for SGD to apply as they are."""
        op = self.plain
        for span in op.spans:
            weights, gradient = _cut(op.weights, span), _cut(op.gradient, span)
            size, pull = yield from self._norms(weights, gradient)
            pull = pull * op.scale
            ratio = where(size * pull > 0, trust * size / (pull + span.decay * size), 1)
            yield ops.Map(gradient, ratio * (op.scale * gradient + span.decay * weights))

    def lamb(self) -> Iterator[ops.Op]:
        """You and others (2019), with Adam's corrections."""
        op = self.plain
        assert op.second_history is not None
        rate, correction, delta = (op.schedule.narrow(0, index, 1) for index in range(3))
        goes_on = equal(op.halt, 0)
        for span in op.spans:
            weights, gradient, mean, squares = (
                _cut(each, span) for each in (op.weights, op.gradient, *op.histories)
            )
            g = op.scale * gradient
            for history, kept, new in ((mean, op.momentum, g), (squares, op.momentum2, g * g)):
                yield ops.Map(history, where(goes_on, kept * history + (1 - kept) * new, history))
            yield ops.Map(
                gradient, correction * mean / (sqrt(squares) + delta) + span.decay * weights
            )
            size, pull = yield from self._norms(weights, gradient)
            step = rate * span.rate_multiplier * where(size * pull > 0, size / pull, 1)
            yield ops.Map(weights, where(goes_on, weights - step * gradient, weights))

    def _norms(self, first: Tensor, second: Tensor) -> Generator[ops.Op, None, tuple[Expr, Expr]]:
        one, other = self.new_scalar("squares"), self.new_scalar("squares")
        yield ops.Reduce(one, first * first)
        yield ops.Reduce(other, second * second)
        return sqrt(one), sqrt(other)


def _cut(flat: Tensor, span: ops.Span) -> Tensor:
    return flat.narrow(0, span.start, span.stop - span.start)


def _multipliers(entry: StoredParameter, solver: SolverSpec) -> tuple[float, float]:
    """Of the rate and of the decay: the layer's own, times that of the last pattern to match."""
    rate, decay = (
        next((given[p] for p in reversed(given) if matches(p, entry.owner.name)), 1)
        for given in (solver.lr_mult, solver.decay_mult)
    )
    if not solver.decay_biases_and_norms and _is_bias_or_norm(entry):
        decay = 0
    return entry.lr_mult * rate, entry.decay_mult * decay


def _is_bias_or_norm(entry: StoredParameter) -> bool:
    kind = type(entry.owner.layer).__name__
    return len(entry.shape) <= 1 or kind == "Bias" or kind.endswith(("Norm", "BN"))


def _joined(spans: Sequence[tuple[ops.Span, bool]], wanted: bool) -> tuple[ops.Span, ...]:
    """Of the `wanted` kind, neighbours that learn alike form one. Padding between stays zero."""
    runs = groupby(spans, lambda each: (each[1], each[0].rate_multiplier, each[0].decay))
    listed = ([span for span, _ in run] for (kind, *_), run in runs if kind == wanted)
    return tuple(replace(run[0], stop=run[-1].stop) for run in listed)


def _newest_share(solver: SolverSpec, step: int) -> float:
    """The average's decay rises to `ema`, so that a short run is not held at its first weights."""
    return 1 - min(solver.ema or 0, (1 + step) / (10 + step)) if step else 1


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
    if solver.type not in ADAM_TYPES:
        return 1, solver.delta
    root = math.sqrt(1 - solver.momentum2 ** (step + 1))
    delta = solver.delta if solver.type == "Adam" else solver.delta * root
    return root / (1 - solver.momentum ** (step + 1)), delta
