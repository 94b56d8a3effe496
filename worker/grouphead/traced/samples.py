"""Finds out what a traced layer does with its samples, which decides how its shards add up.

To the user's code the number of samples is an integer like any other. So the layer is traced for
one number and for twice that, and the two programs are read side by side. An axis that doubles runs
over the samples, and a constant that halves divides by their number.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from grouphead.ir import ops
from grouphead.ir.expressions import Apply, Constant, Expr, Function, Position
from grouphead.ir.frames import extent
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Storage, Tensor
from grouphead.layers.base import SUM, Divisor
from grouphead.traced.tracer import TracedProgram

_SAMPLES = 37
"""Neither it nor its double is likely to be the length of another axis, which code may act on."""


@dataclass(frozen=True)
class SampleUse:
    """As `LayerType` asks it."""

    divisor: Divisor | None = None
    mixes: bool = False
    is_random: bool = False


class _Kind(IntEnum):
    FIXED = 0
    """It does not depend on the samples."""
    EACH = 1
    """Each element depends on one sample."""
    SUMMED = 2
    """It is linear in sums over the samples."""
    MIXED = 3


class _Flow(NamedTuple):
    """The values grow as the number of samples to the `power`. Zeros do so for any power."""

    kind: _Kind
    power: int | None = 0


_MIXED = _Flow(_Kind.MIXED)


def find_sample_use(
    trace: Callable[[Sequence[Shape]], TracedProgram],
    bottoms: Sequence[Shape],
    passed_on: Collection[int],
) -> SampleUse:
    """The bottoms with samples are those whose first axis is like the first one's that has axes.

    Beside a loss, only the tops that are `passed_on` towards a loss count as mixing samples. The
    others are only reported.
    """
    count = next((shape[:1] for shape in bottoms if shape), None)
    once, twice = (
        trace([(n, *shape[1:]) if shape[:1] == count else shape for shape in bottoms])
        for n in (_SAMPLES, 2 * _SAMPLES)
    )
    if [*map(type, once.ops)] != [*map(type, twice.ops)]:
        return SampleUse(mixes=True)
    reader = _Reader(
        {x.storage: _Flow(_Kind.EACH) for x in once.bottoms if x.shape[:1] == (_SAMPLES,)}
    )
    for pair in zip(once.ops, twice.ops, strict=True):
        reader.follow(*pair)
    flows = [reader.flow(*pair) for pair in zip(once.tops, twice.tops, strict=True)]
    divisors = {_Flow(_Kind.SUMMED, 0): Divisor(0, axes=1), _Flow(_Kind.SUMMED, 1): SUM}
    has_samples = bottoms[0][:1] == count
    mixing = {at for at, each in enumerate(flows) if each.kind > _Kind.EACH or each.power}
    if flows and has_samples and flows[0] in divisors:
        return SampleUse(divisors[flows[0]], mixes=not (mixing - {0}).isdisjoint(passed_on))
    return SampleUse(mixes=bool(mixing))


class _Reader:
    def __init__(self, flows: dict[Storage, _Flow]) -> None:
        self._flows = flows
        self._known: dict[tuple[Expr, Expr], _Flow] = {}

    def follow(self, once: ops.Op, twice: ops.Op) -> None:
        flow = self._result(once, twice)
        for small, large in zip(once.writes(), twice.writes(), strict=True):
            earlier = self._flows.get(small.storage, _Flow(_Kind.FIXED, None))
            is_pairwise = large.size > 2 * small.size
            self._flows[small.storage] = _MIXED if is_pairwise else _sum([earlier, flow])

    def flow(self, once: Expr, twice: Expr) -> _Flow:
        if (once, twice) not in self._known:
            self._known[once, twice] = self._flow(once, twice)
        return self._known[once, twice]

    def _result(self, once: ops.Op, twice: ops.Op) -> _Flow:
        match once, twice:
            case ops.Map(), ops.Map():
                return self.flow(once.expression, twice.expression)
            case ops.Reduce(), ops.Reduce():
                terms = self.flow(once.expression, twice.expression)
                few, many = (math.prod(extent(op)) // max(op.out.size, 1) for op in (once, twice))
                if once.maximum:
                    return _nonlinear([terms]) if few == many else _MIXED
                return _summed(terms, few, many, twice.out.size > once.out.size)
            case ops.MatMul(), ops.MatMul():
                terms = _product(self.flow(once.a, twice.a), self.flow(once.b, twice.b))
                grows = twice.out.size > once.out.size
                return _summed(terms, once.a.shape[-1], twice.a.shape[-1], grows)
            case ops.Uniform(), ops.Uniform():
                return _Flow(_Kind.EACH) if twice.out.size > once.out.size else _MIXED
            case ops.Load(), ops.Load() if once.table == twice.table:
                return _Flow(_Kind.FIXED)
            case ops.Gather() | ops.SoftmaxForward(), ops.Gather() | ops.SoftmaxForward():
                if once.x.shape[1] == twice.x.shape[1]:
                    return _nonlinear(map(self.flow, once.reads(), twice.reads()))
        return _MIXED

    def _flow(self, once: Expr, twice: Expr) -> _Flow:
        match once, twice:
            case Constant(small), Constant(large):
                powers = (p for p in (0, -1, 1, -2, 2) if math.isclose(large, small * 2.0**p))
                if not small or math.isnan(small):
                    return _Flow(_Kind.FIXED, None)
                return next((_Flow(_Kind.FIXED, power) for power in powers), _MIXED)
            case Position(), Position() if once == twice:
                return _Flow(_Kind.FIXED)
            case Tensor(), Tensor():
                flow = self._flows.get(once.storage, _Flow(_Kind.FIXED))
                has_all = twice.size == 2 * once.size and twice.offset == once.offset
                return flow if flow.kind is not _Kind.EACH or has_all else _MIXED
            case Apply(), Apply() if once.function is twice.function:
                return _applied(once.function, [*map(self.flow, once.operands, twice.operands)])
        return _MIXED


def _applied(function: Function, operands: Sequence[_Flow]) -> _Flow:
    match function, operands:
        case Function.ADD | Function.SUBTRACT | Function.NEGATIVE, _:
            return _sum(operands)
        case Function.MULTIPLY, (a, b):
            return _product(a, b)
        case Function.DIVIDE, (a, b) if b.kind < _Kind.SUMMED:
            return _product(a, _Flow(b.kind, -(b.power or 0)))
        case Function.WHERE, (condition, a, b):
            return _product(_nonlinear([condition]), _sum([a, b]))
    return _nonlinear(operands)


def _kind_of(flows: Sequence[_Flow]) -> _Kind:
    kinds = {each.kind for each in flows}
    return _Kind.MIXED if {_Kind.EACH, _Kind.SUMMED} <= kinds else max(kinds)


def _sum(terms: Sequence[_Flow]) -> _Flow:
    powers = {each.power for each in terms} - {None}
    return _MIXED if len(powers) > 1 else _Flow(_kind_of(terms), next(iter(powers), None))


def _product(a: _Flow, b: _Flow) -> _Flow:
    if a.kind is b.kind is _Kind.SUMMED:
        return _MIXED
    return _Flow(_kind_of([a, b]), (a.power or 0) + (b.power or 0))


def _nonlinear(operands: Iterable[_Flow]) -> _Flow:
    flows = list(operands)
    is_plain = all(each.kind < _Kind.SUMMED and not each.power for each in flows)
    return _Flow(_kind_of(flows)) if is_plain else _MIXED


def _summed(terms: _Flow, count: int, later_count: int, result_grows: bool) -> _Flow:
    if later_count == count:
        return terms
    if later_count != 2 * count or result_grows or terms.kind > _Kind.EACH:
        return _MIXED
    return _Flow(_Kind.SUMMED if terms.kind else _Kind.FIXED, (terms.power or 0) + 1)
