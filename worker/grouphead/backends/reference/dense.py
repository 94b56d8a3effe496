"""Ops on plain matrices and flat buffers, among them the solvers' update rules."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from grouphead.backends.base import Buffers, HostArray, Launch, view
from grouphead.backends.reference.elementwise import bind_loop
from grouphead.backends.scans import bind_steps
from grouphead.ir import ops


def bind_matmul(op: ops.MatMul, memory: Buffers) -> Launch:
    out, a, b = (view(tensor, memory) for tensor in (op.out, op.a, op.b))
    if op.accumulate:
        return lambda: np.add(out, a @ b, out=out)
    return lambda: np.matmul(a, b, out=out)


def bind_scan(op: ops.Scan, memory: Buffers) -> Launch:
    return bind_steps(
        op, memory, lambda step: partial(bind_matmul, step), lambda cell: partial(bind_loop, cell)
    )


def bind_uniform(op: ops.Uniform, memory: Buffers) -> Launch:
    out, key = view(op.out, memory).reshape(-1), view(op.key, memory)

    def launch() -> None:
        seed, step, shard = key.tolist()
        # Each value of the counter gives eight words.
        blocks, skipped = divmod(shard * out.size, 8) if op.joined else (0, 0)
        generator = np.random.Philox(
            key=np.array([seed, op.stream], np.uint64),
            counter=np.array([blocks, 0, 0 if op.joined else shard, step], np.uint64),
        )
        words = generator.random_raw((skipped + out.size + 1) // 2).view(np.uint32)
        words = words[skipped : skipped + out.size]
        np.multiply(words >> 8, 2.0**-24, out=out, dtype=out.dtype)
        if op.at_least is not None:
            np.greater_equal(out, op.at_least, out=out)

    return launch


_CHUNK = 1 << 15
"""Elements updated at a time, so that a rule's several passes stay in the cache."""


class _Settings(NamedTuple):
    rate: float
    correction: float
    delta: float
    momentum: float
    momentum2: float


def bind_update(op: ops.UpdateWeights, memory: Buffers) -> Launch:
    flat = [view(tensor, memory) for tensor in (op.weights, op.gradient, *op.histories)]
    schedule, scale, halt = (view(tensor, memory) for tensor in (op.schedule, op.scale, op.halt))
    rule = _RULES[op.rule]
    chunks = [
        (span, [buffer[start : min(start + _CHUNK, span.stop)] for buffer in flat])
        for span in op.spans
        for start in range(span.start, span.stop, _CHUNK)
    ]

    def launch() -> None:
        if halt.item() != 0:
            return
        rate, correction, delta = schedule.tolist()
        for span, (weights, gradient, *histories) in chunks:
            local_rate = rate * span.rate_multiplier
            g = scale.item() * gradient
            if span.decay:
                penalty = span.decay * (np.sign(weights) if op.l1 else weights)
                if op.decoupled:
                    weights -= local_rate * penalty
                else:
                    g += penalty
            settings = _Settings(local_rate, correction, delta, op.momentum, op.momentum2)
            update = rule(settings, g, *histories)
            weights -= update
            if op.leaves_update:
                gradient[...] = update

    return launch


def _add_to_mean(mean: HostArray, kept: float, value: HostArray) -> HostArray:
    mean *= kept
    mean += (1 - kept) * value
    return mean


def _sgd(s: _Settings, g: HostArray, velocity: HostArray) -> HostArray:
    velocity *= s.momentum
    velocity += s.rate * g
    return velocity


def _nesterov(s: _Settings, g: HostArray, velocity: HostArray) -> HostArray:
    return s.momentum * _sgd(s, g, velocity) + s.rate * g


def _adagrad(s: _Settings, g: HostArray, squares: HostArray) -> HostArray:
    squares += g * g
    return s.rate * g / (np.sqrt(squares) + s.delta)


def _rmsprop(s: _Settings, g: HostArray, squares: HostArray) -> HostArray:
    return s.rate * g / (np.sqrt(_add_to_mean(squares, s.momentum, g * g)) + s.delta)


def _adadelta(s: _Settings, g: HostArray, squares: HostArray, moves: HostArray) -> HostArray:
    move = g * np.sqrt((moves + s.delta) / (_add_to_mean(squares, s.momentum, g * g) + s.delta))
    _add_to_mean(moves, s.momentum, move * move)
    return np.asarray(s.rate * move)


def _adam(s: _Settings, g: HostArray, mean: HostArray, squares: HostArray) -> HostArray:
    _add_to_mean(mean, s.momentum, g)
    _add_to_mean(squares, s.momentum2, g * g)
    return s.rate * s.correction * mean / (np.sqrt(squares) + s.delta)


_RULES: Mapping[ops.Rule, Callable[..., HostArray]] = {
    "sgd": _sgd,
    "nesterov": _nesterov,
    "adagrad": _adagrad,
    "rmsprop": _rmsprop,
    "adadelta": _adadelta,
    "adam": _adam,
}
