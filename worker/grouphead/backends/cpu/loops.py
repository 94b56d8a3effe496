"""Maps, sums and updates, each group of them as one generated kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from grouphead.backends.base import Buffers, HostArray, Launch, Placer, view
from grouphead.backends.cpu.codegen import SIZES, Access, generate
from grouphead.backends.cpu.jit import OpenMpPool, compile_kernel, float_bits
from grouphead.backends.cpu.library import UnsupportedError
from grouphead.backends.cpu.tiling import SumLayout, Tiling
from grouphead.backends.steps import LoopSteps, Step
from grouphead.ir.expressions import Expr, Function, cost, sqrt
from grouphead.ir.frames import extent, is_dense
from grouphead.ir.ops import Map, Reduce, Span, UpdateWeights
from grouphead.ir.tensors import Tensor

FEWEST_ELEMENTS = 1 << 14
"""Below this NumPy does one cheap function nearly as quickly, and has nothing to compile."""

_MANY_FUNCTIONS, _FEWEST_IF_LONG = 12, 128
"""NumPy takes a microsecond for each function, however few the elements, as over a loss's rows."""

_WORK_PER_THREAD = 1 << 18
_MEMORY_COST = 8
"""Of an element's reads and writes, in the units of `cost`."""

_FEWEST_TERMS = 8
"""For each part of a sum, so that the parts' totals stay small beside the terms."""


def bind_loop(
    threads: OpenMpPool,
    members: Sequence[Map | Reduce],
    memory: Buffers,
    fewest: int = FEWEST_ELEMENTS,
) -> Launch:
    return prepare_loop(threads, members, fewest)(memory)


def prepare_loop(
    threads: OpenMpPool, members: Sequence[Map | Reduce], fewest: int = FEWEST_ELEMENTS
) -> Placer:
    """Does all that needs no address. The members have one extent, and any strides."""
    shape, body = extent(members[0]), LoopSteps(members)
    if any(op.maximum for op in body.reductions):
        raise UnsupportedError("only loops over rows take maxima")
    size = math.prod(shape)
    functions = [step.action for step in body.steps if isinstance(step.action, Function)]
    work, is_long = cost(functions), len(functions) >= _MANY_FUNCTIONS and size >= _FEWEST_IF_LONG
    if size * max(1, work // 4) < fewest and not is_long:
        raise UnsupportedError("there is little to do")
    tiling = Tiling(shape, list(body.operands), body.sums)
    if _is_change_of_layout(members) and any(x.lanes == "apart" for x in tiling.accesses):
        raise UnsupportedError("oneDNN transposes in registers")
    kernel = _kernel(tuple(body.steps), tuple(tiling.accesses), tiling.counters)
    most = [threads.count, tiling.units, size * (work + _MEMORY_COST) // _WORK_PER_THREAD]
    parts = max(1, min(most + [size // op.out.size // _FEWEST_TERMS for op in body.reductions]))
    sizes = vars(tiling) | {"parts": parts}
    head = [0, *(sizes[name] for name in SIZES), *[0] * len(body.operands)]
    blank = np.array(
        [*head, *(float_bits(x.value) for x in body.constants), *tiling.table], np.int64
    )
    first = 1 + len(SIZES)
    tensors = [
        (first + n, x)
        for x, n in body.operands.items()
        if isinstance(x, Tensor) and n not in body.sums
    ]
    places = np.array([place for place, _ in tensors], np.intp)
    # Launches run one at a time, so they can share the sums.
    sums, results = np.zeros((parts, tiling.width)), []
    for op, n, layout in zip(body.reductions, body.sums, tiling.sum_layouts, strict=True):
        blank[first + n] = sums.ctypes.data + layout.start * sums.itemsize
        results.append(_prepare_result(op, layout, sums))

    def place(memory: Buffers) -> Launch:
        arguments = blank.copy()
        held = [view(tensor, memory) for _, tensor in tensors]
        arguments[places] = [array.ctypes.data for array in held]
        after = [result(memory) for result in results]
        run = threads.bind(kernel, arguments, shared=parts > 1)
        vars(run)["buffers"] = held  # The arguments hold only their addresses.

        def launch() -> None:
            arguments[0] = 0
            if after:
                sums.fill(0)
            run()
            for each in after:
                each()

        return launch

    return place


@functools.lru_cache(maxsize=256)
def _kernel(
    steps: tuple[Step, ...], accesses: tuple[Access, ...], counters: int
) -> Callable[[Any], None]:
    return compile_kernel(generate(steps, accesses, counters))


def _is_change_of_layout(members: Sequence[Map | Reduce]) -> bool:
    match members:
        case [Map(out, Tensor() as source)]:
            return source.shape == out.shape and is_dense(source) and is_dense(out)
    return False


def _prepare_result(op: Reduce, layout: SumLayout, sums: HostArray) -> Placer:
    """Adds up the parts."""
    target = Tensor(layout.shape, op.out.storage, layout.out_strides, op.out.offset)
    strides = (sums.strides[0], *(stride * sums.itemsize for stride in layout.strides))
    start = layout.start * sums.itemsize
    parts = np.ndarray((len(sums), *layout.shape), sums.dtype, sums, start, strides)
    only = parts[0, ...]

    def store(out: HostArray) -> None:
        total = only if len(parts) == 1 else parts.sum(axis=0)
        out[...] = out + total if op.accumulate else total

    return lambda memory: functools.partial(store, view(target, memory))


def bind_update(threads: OpenMpPool, op: UpdateWeights, memory: Buffers) -> Launch:
    """Each rule is one pass over a span."""
    if op.weights.size < FEWEST_ELEMENTS:
        raise UnsupportedError("there are few weights")
    spans = [span for span in op.spans if span.stop > span.start]
    passes = [bind_loop(threads, _as_maps(op, span), memory, fewest=1) for span in spans]
    halt = view(op.halt, memory)

    def launch() -> None:
        if halt.item() == 0:
            for each in passes:
                each()

    return launch


def _as_maps(op: UpdateWeights, span: Span) -> list[Map]:
    weights, gradient, h, *second = (
        tensor.narrow(0, span.start, span.stop - span.start)
        for tensor in (op.weights, op.gradient, *op.histories)
    )
    base_rate, correction, delta = (op.schedule.narrow(0, index, 1) for index in range(3))
    rate = base_rate * span.rate_multiplier
    penalty = span.decay * ((weights > 0) - (weights < 0) if op.l1 else weights)
    g = op.scale * gradient if op.decoupled else op.scale * gradient + penalty
    match op.rule:
        case "sgd" | "nesterov":
            maps = [Map(h, op.momentum * h + rate * g)]
            move = h if op.rule == "sgd" else op.momentum * h + rate * g
        case "adagrad" | "rmsprop":
            maps = [Map(h, h + g * g if op.rule == "adagrad" else _mean(h, op.momentum, g * g))]
            move = rate * g / (sqrt(h) + delta)
        case "adam":
            (h2,) = second
            maps = [Map(h, _mean(h, op.momentum, g)), Map(h2, _mean(h2, op.momentum2, g * g))]
            move = rate * correction * h / (sqrt(h2) + delta)
        case _:
            raise UnsupportedError("the weights and the history each need the other's old value")
    if op.leaves_update:
        maps, move = [*maps, Map(gradient, move)], gradient
    return [*maps, Map(weights, weights - (move + rate * penalty if op.decoupled else move))]


def _mean(history: Expr, kept: float, new: Expr) -> Expr:
    return kept * history + (1 - kept) * new
