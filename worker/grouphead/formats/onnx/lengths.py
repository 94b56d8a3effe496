"""Lengths of axes that are known only once the net is fed, and arithmetic on them.

A length is a polynomial, so that the lengths of a reshape cancel. Its variables are the inputs'
free axes, and whatever else is computed from them and is no polynomial.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

_FUNCTIONS: Mapping[str, tuple[str, Callable[..., Any]]] = {
    "//": ("({} // {})", operator.floordiv),
    "/": ("({} / {})", lambda a, b: Fraction(a) / b),
    "==": ("({} == {})", operator.eq),
    "<": ("({} < {})", operator.lt),
    "min": ("minimum({}, {})", min),
    "max": ("maximum({}, {})", max),
    "floor": ("floor({})", math.floor),
    "trunc": ("trunc({})", math.trunc),
    "sqrt": ("sqrt({})", lambda a: exact(math.sqrt(a))),
    # Only ever the length of a blob's axis, and so never spelt out.
    "slice": ("", lambda length, *bounds: len(range(length)[slice(*bounds)])),
}
"""How each is written in a formula, and what it computes."""

_REAL = ("/", "sqrt")
_MOST_FACTORS, _LONGEST_SPELT = 2_000, 10_000
_TOO_INVOLVED = "its arithmetic on lengths is too involved; export fixed shapes"


class TooLargeError(ValueError):
    """A number, or the way to it, is more than a net can hold."""


@dataclass(frozen=True, eq=False)
class Variable:
    """A function of its `operands`. With none, it is the free axis of that name."""

    name: str
    operands: tuple[Number, ...] = ()
    rank: int = field(default_factory=itertools.count().__next__)

    @cached_property
    def is_real(self) -> bool:
        if self.name in ("min", "max"):
            return not all(map(is_whole, self.operands))
        return self.name in _REAL and bool(self.operands)


_Product = tuple[Variable, ...]
_Terms = Mapping[_Product, Fraction]
_VARIABLES: WeakValueDictionary[tuple[str, tuple[Number, ...]], Variable] = WeakValueDictionary()


@dataclass(frozen=True)
class Length:
    """It has at least one variable, since arithmetic gives a plain number where it can."""

    terms: frozenset[tuple[_Product, Fraction]]

    @staticmethod
    def free(name: str) -> Length:
        return _of(Variable(name))

    @property
    def variable(self) -> Variable | None:
        """The one that it is, if it is no more than that."""
        (product, factor), *others = self.terms
        return product[0] if not others and len(product) == 1 and factor == 1 else None

    def __add__(self, other: Number) -> Any:
        return _sum([*self.terms, *_terms(other).items()])

    def __mul__(self, other: Number) -> Any:
        pairs = itertools.product(self.terms, _terms(other).items())
        return _sum((_ordered(p + q), a * b) for (p, a), (q, b) in pairs)

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Number) -> Any:
        return self + -other

    def __rsub__(self, other: Number) -> Any:
        return -self + other

    def __floordiv__(self, other: Number) -> Any:
        return floor(divided(self, other))

    def __rfloordiv__(self, other: Number) -> Any:
        return floor(divided(other, self))

    def __mod__(self, other: Number) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Number) -> Any:
        return other - other // self * self

    def __str__(self) -> str:
        return self.variable.name if self.variable and not self.variable.operands else "?"

    __radd__, __rmul__ = __add__, __mul__


Number = int | Fraction | Length
Dims = tuple[Any, ...]
"""A shape, of whole numbers and Lengths."""


def exact(number: Any) -> Number:
    """A float32 is taken for the simple fraction that it stands for, such as 7/10."""
    if isinstance(number, Length | Fraction):
        return number
    if float(number).is_integer():
        return int(number)
    simple = Fraction(float(number)).limit_denominator(10_000)
    return simple if math.isclose(simple, number, rel_tol=1e-7) else Fraction(float(number))


def call(name: str, *operands: Number) -> Any:
    if not any(isinstance(each, Length) for each in operands):
        return _sum([((), Fraction(_FUNCTIONS[name][1](*operands)))])
    return _of(_VARIABLES.setdefault((name, operands), Variable(name, operands)))


def quotient(a: Number, b: Number) -> Any:
    """The polynomial that is `a / b`, or None if there is none that is plain to see."""
    if a == b:
        return 1
    if not (divisor := _terms(b)):
        raise ZeroDivisionError("a length is divided by zero")
    rest, found = a, []
    while terms := _terms(rest):
        top, bottom = _leading(terms), _leading(divisor)
        if Counter(bottom) - Counter(top):
            return None
        product = _ordered((Counter(top) - Counter(bottom)).elements())
        found.append((product, terms[top] / divisor[bottom]))
        rest = rest - _sum(found[-1:]) * b
    return _sum(found)


def divided(a: Number, b: Number) -> Any:
    return call("/", a, b) if (found := quotient(a, b)) is None else found


def is_whole(number: Number) -> bool:
    return all(
        factor.denominator == 1 and not any(each.is_real for each in product)
        for product, factor in _terms(number).items()
    )


def floor(number: Number) -> Any:
    if is_whole(number):
        return number
    denominator = math.lcm(*(factor.denominator for factor in _terms(number).values()))
    if is_whole(number * denominator):
        return call("//", number * denominator, denominator)
    return call("floor", number)


def trunc(number: Number) -> Any:
    if is_whole(number):
        return number
    is_positive = all(
        factor > 0 and not any(each.operands for each in product)
        for product, factor in _terms(number).items()
    )
    return floor(number) if is_positive else call("trunc", number)


def grows(number: Number) -> bool:
    """Whether it rises with its variables, as the length of an axis does."""
    return all(factor > 0 for product, factor in _terms(number).items() if product)


def longer(a: Length, b: Length) -> Any:
    """What two lengths broadcast to."""
    for first, second in ((a, b), (b, a)):
        if (inner := second.variable) and inner.name == "slice" and inner.operands[2] == first:
            return first
        if (outer := first.variable) and outer.name == "max" and second in outer.operands:
            return first
    return call("max", *sorted((a, b), key=lambda each: _ranks(_leading(_terms(each)))))


def substituted(number: Number, free: Length, value: int) -> Any:
    """With a value for one free axis, where that is not inside a function."""
    variable = free.variable
    return _sum(
        (tuple(v for v in product if v is not variable), factor * value ** product.count(variable))
        for product, factor in _terms(number).items()
    )


class Sizes:
    """The values of lengths, for one choice of the free axes."""

    def __init__(self, free: Callable[[Length], int]) -> None:
        self._free = free
        self._known: dict[Variable, Any] = {}

    def __call__(self, number: Number) -> Any:
        terms = _terms(number).items()
        return _sum(((), factor * math.prod(map(self._value, each))) for each, factor in terms)

    def _value(self, variable: Variable) -> Any:
        if variable not in self._known:
            self._known[variable] = (
                call(variable.name, *map(self, variable.operands))
                if variable.operands
                else self._free(_of(variable))
            )
        return self._known[variable]


def spelt(number: Number, lent: Callable[[Length], str | None]) -> str:
    """As a formula. `lent` names a blob's axis that has some length, if there is one."""
    if isinstance(number, Length) and (axis := lent(number)):
        return axis

    def variable(each: Variable) -> str:
        operands = (spelt(operand, lent) for operand in each.operands)
        return lent(_of(each)) or _FUNCTIONS[each.name][0].format(*operands)

    parts = []
    for product, factor in sorted(_terms(number).items(), key=lambda term: _ranks(term[0]))[::-1]:
        times = [str(factor.numerator)] * (factor.numerator != 1 or not product)
        below = f" / {factor.denominator}" * (factor.denominator != 1)
        parts.append(" * ".join([*map(variable, product), *times]) + below)
    text = " + ".join(parts).replace("+ -", "- ") or "0"
    if len(text) > _LONGEST_SPELT:
        raise TooLargeError(_TOO_INVOLVED)
    return f"({text})" if " " in text else text


def _of(variable: Variable) -> Length:
    return Length(frozenset({((variable,), Fraction(1))}))


def _terms(number: Number) -> _Terms:
    if isinstance(number, Length):
        return dict(number.terms)
    return {(): Fraction(number)} if number else {}


def _ordered(variables: Iterable[Variable]) -> _Product:
    return tuple(sorted(variables, key=lambda each: -each.rank))


def _ranks(product: _Product) -> tuple[int, ...]:
    return (len(product), *(each.rank for each in product))


def _leading(terms: _Terms) -> _Product:
    return max(terms, key=_ranks)


def _sum(terms: Iterable[tuple[_Product, Fraction]]) -> Any:
    totals: dict[_Product, Fraction] = defaultdict(Fraction)
    for product, factor in terms:
        totals[product] += factor
    if sum(map(len, totals)) > _MOST_FACTORS:
        raise TooLargeError(_TOO_INVOLVED)
    if any(product and factor for product, factor in totals.items()):
        return Length(frozenset(term for term in totals.items() if term[1]))
    return int(totals[()]) if totals[()].denominator == 1 else totals[()]
