"""The derivative of an expression with respect to its tensors.

Where there is none, the rule is PyTorch's. Equal operands of `maximum` or `minimum` get half each.
`absolute` has slope 0 at 0. `x ** y` has slope 0 in x where y is 0, and in y where x is 0 and y is
not negative. Comparisons and roundings have slope 0 everywhere.

Unlike in PyTorch, an operand that `where`, `maximum` or `minimum` did not choose passes on exactly
0, even if its own slope is infinite or NaN.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from grouphead.ir.algebra import ZERO, folded, in_order, total
from grouphead.ir.expressions import (
    Apply,
    Constant,
    Expr,
    Function,
    absolute,
    cos,
    equal,
    exp,
    not_equal,
    sign,
    sin,
    softplus,
    where,
)
from grouphead.ir.tensors import Tensor

_Choice = tuple[Expr, bool]
"""A condition, and whether it holds."""


@dataclass(frozen=True)
class Gradient:
    """`value` where all the `choices` were made, and 0 elsewhere.

    If it is `masked`, earlier choices are already in the value, as zeros that must stay zeros.
    """

    value: Expr
    masked: bool = False
    choices: tuple[_Choice, ...] = ()

    def times(self, slope: Expr | float) -> "Gradient":
        return self._scaled(Function.MULTIPLY, slope)

    def over(self, divisor: Expr) -> "Gradient":
        return self._scaled(Function.DIVIDE, divisor)

    def negated(self) -> "Gradient":
        return Gradient(folded(Function.NEGATIVE, self.value), self.masked, self.choices)

    def only(self, condition: Expr, holds: bool = True) -> "Gradient":
        return Gradient(self.value, self.masked, (*self.choices, (condition, holds)))

    def _scaled(self, function: Function, factor: Expr | float) -> "Gradient":
        value = folded(function, self.value, factor)
        if self.masked and isinstance(factor, Expr) and not isinstance(factor, Constant):
            return Gradient(value, False, (*self.choices, (not_equal(self.value, 0), True)))
        return Gradient(value, self.masked, self.choices)


def differentiate(
    expression: Expr, seed: Gradient, is_wanted: Callable[[Tensor], bool]
) -> dict[Tensor, Gradient]:
    """For each wanted tensor that has a slope, that times `seed`. No `choices` are left in them."""
    order = in_order(expression)
    varying: set[Expr] = {each for each in order if isinstance(each, Tensor) and is_wanted(each)}
    for node in order:
        if isinstance(node, Apply) and not varying.isdisjoint(node.operands):
            varying.add(node)
    terms: dict[Expr, list[Gradient]] = defaultdict(list, {expression: [seed]})
    found = {}
    for node in reversed(order):
        if node not in varying or not terms[node]:
            continue
        if isinstance(node, Tensor):
            found[node] = _sum(terms[node], 0)
        elif isinstance(node, Apply):
            for operand, gradient in _chain(node, _sum(terms[node], _shared(terms[node]))):
                terms[operand].append(gradient)
    return found


def _shared(terms: Sequence[Gradient]) -> int:
    """How many of the first choices all the terms have in common."""
    columns = zip(*(each.choices for each in terms), strict=False)
    return len([*takewhile(lambda column: len(set(column)) == 1, columns)])


def _sum(terms: Sequence[Gradient], depth: int) -> Gradient:
    """The terms agree in their first `depth` choices. The later ones go into the value."""
    parts = [each for each in terms if len(each.choices) == depth]
    branches: dict[Expr, dict[bool, list[Gradient]]] = defaultdict(lambda: {True: [], False: []})
    for each in terms:
        if len(each.choices) > depth:
            condition, holds = each.choices[depth]
            branches[condition][holds].append(each)
    for condition, sides in branches.items():
        first, second = (
            _sum(side, depth + 1) if side else Gradient(ZERO, masked=True)
            for side in sides.values()
        )
        chosen = folded(Function.WHERE, condition, first.value, second.value)
        parts.append(Gradient(chosen, first.masked or second.masked))
    value = total(each.value for each in parts)
    return Gradient(value, all(each.masked for each in parts), terms[0].choices[:depth])


def _chain(y: Apply, dy: Gradient) -> Iterator[tuple[Expr, Gradient]]:
    """What each operand gets. A slope is written in terms of `y` where that saves work."""
    match y.function, y.operands:
        case Function.ADD, (Apply(Function.MAXIMUM, (a, _)), _) if y == softplus(a):
            # A sigmoid, from the exponential that the function takes anyway.
            small = exp(-absolute(a))
            yield a, dy.times(where(a > 0, 1, small) / (1 + small))
        case Function.ADD, (a, b):
            yield from ((a, dy), (b, dy))
        case Function.SUBTRACT, (a, b):
            yield from ((a, dy), (b, dy.negated()))
        case Function.NEGATIVE, (a,):
            yield a, dy.negated()
        case Function.MULTIPLY, (a, b) if a == b:
            yield a, dy.times(2).times(a)
        case Function.MULTIPLY, (a, b):
            yield from ((a, dy.times(b)), (b, dy.times(a)))
        case Function.DIVIDE, (a, b):
            yield from _quotient(y, a, b, dy)
        case Function.POWER, (a, b):
            yield from _power(y, a, b, dy)
        case Function.WHERE, (condition, a, b):
            yield from ((a, dy.only(condition)), (b, dy.only(condition, False)))
        case Function.MAXIMUM | Function.MINIMUM, (a, b):
            shared = dy.times(where(equal(a, b), 0.5, 1))
            low, high = (a, b) if y.function is Function.MAXIMUM else (b, a)
            yield from ((a, shared.only(low < high, False)), (b, shared.only(high < low, False)))
        case Function.LOG, (a,):
            yield a, dy.over(a)
        case Function.LOG1P, (a,):
            yield a, dy.over(1 + a)
        case Function.SQRT, (a,):
            yield a, dy.times(0.5).over(y)
        case function, (a,) if function in _SLOPES:
            yield a, dy.times(_SLOPES[function](a, y))
        case function, _ if function not in _FLAT:
            raise NotImplementedError(f"{function.name} has no derivative; add it to {__name__}")


_SLOPES: dict[Function, Callable[[Expr, Expr], Expr]] = {
    Function.ABSOLUTE: lambda x, y: sign(x),
    Function.EXP: lambda x, y: y,
    # `y + 1` would cancel to nothing where x is far below 0.
    Function.EXPM1: lambda x, y: exp(x),
    Function.TANH: lambda x, y: 1 - y * y,
    Function.ERF: lambda x, y: exp(-(x * x)) * (2 / math.sqrt(math.pi)),
    Function.SIN: lambda x, y: cos(x),
    Function.COS: lambda x, y: -sin(x),
}

_FLAT = {
    Function.TRUNC,
    Function.FLOOR,
    Function.GREATER,
    Function.GREATER_EQUAL,
    Function.EQUAL,
    Function.NOT_EQUAL,
    Function.ISFINITE,
}


def _quotient(y: Expr, a: Expr, b: Expr, dy: Gradient) -> Iterator[tuple[Expr, Gradient]]:
    yield a, dy.over(b)
    match b:
        case Apply(
            Function.ADD,
            (Constant(1), Apply(Function.EXP, (u,))) | (Apply(Function.EXP, (u,)), Constant(1)),
        ):
            # A sigmoid. Step by step, its slope would be 0 times infinity once `exp` overflows.
            yield u, dy.times(y * ((y if a == Constant(1) else 1 / b) - 1))
        case _:
            yield b, dy.over(b).times(y).negated()


def _power(y: Expr, a: Expr, b: Expr, dy: Gradient) -> Iterator[tuple[Expr, Gradient]]:
    lower = folded(Function.POWER, a, folded(Function.SUBTRACT, b, 1))
    yield a, dy.times(b).times(lower).only(folded(Function.NOT_EQUAL, b, 0))
    is_flat = folded(Function.WHERE, folded(Function.EQUAL, a, 0), b >= 0, 0)
    yield b, dy.times(y * folded(Function.LOG, a)).only(is_flat, False)
