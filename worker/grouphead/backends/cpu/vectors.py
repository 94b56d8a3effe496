"""Every function of an expression, as LLVM instructions on 16 float32 numbers.

The code has no branches, tables or calls, and no instruction of one processor's own. Each function
is within three units in the last place over all of float32, subnormal numbers included, and gives
what C's does at zeros, infinities and NaN.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from grouphead.ir.expressions import Function

LANES = 16
FLOATS, DOUBLES, INTEGERS, MASK = (f"<{LANES} x {x}>" for x in ("float", "double", "i32", "i1"))

_SUFFIXES = {FLOATS: f"v{LANES}f32", DOUBLES: f"v{LANES}f64"}
_ARITIES = {"sqrt": 1, "fabs": 1, "trunc": 1, "floor": 1, "rint": 1, "copysign": 2, "fmuladd": 3}
DECLARATIONS = "\n".join(
    f"declare {kind} @llvm.{name}.{suffix}({', '.join([kind] * arity)})"
    for kind, suffix in _SUFFIXES.items()
    for name, arity in _ARITIES.items()
)
"""What a module needs at its head."""


class VectorCode:
    """Appends instructions to `lines`, which its user may swap for another list."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def emit(self, instruction: str) -> str:
        """The name of the instruction's result."""
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def apply(self, function: Function, *operands: str) -> str:
        return _FUNCTIONS[function](*(_Vector(self, FLOATS, name) for name in operands)).name

    def splat(self, kind: str, number: str) -> str:
        """A vector with `number`, which is a type and a name, in every lane."""
        one = self.emit(f"insertelement {kind} poison, {number}, i32 0")
        return self.emit(f"shufflevector {kind} {one}, {kind} poison, {INTEGERS} zeroinitializer")


@dataclass(frozen=True)
class _Vector:
    """A value in the code. Its operators and methods each write one instruction."""

    code: VectorCode
    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def __add__(self, other: _Vector | float) -> _Vector:
        return self.combine("add" if self.kind == INTEGERS else "fadd", other)

    def __sub__(self, other: _Vector | float) -> _Vector:
        return self.combine("sub" if self.kind == INTEGERS else "fsub", other)

    def __mul__(self, other: _Vector | float) -> _Vector:
        return self.combine("fmul", other)

    def __truediv__(self, other: _Vector | float) -> _Vector:
        return self.combine("fdiv", other)

    def __and__(self, other: _Vector | int) -> _Vector:
        return self.combine("and", other)

    def __or__(self, other: _Vector) -> _Vector:
        return self.combine("or", other)

    def __lshift__(self, count: int) -> _Vector:
        return self.combine("shl", count)

    def __rshift__(self, count: int) -> _Vector:
        return self.combine("ashr", count)

    def __neg__(self) -> _Vector:
        return self._new(self.kind, f"fneg {self}")

    def __abs__(self) -> _Vector:
        return self.call("fabs")

    def combine(self, instruction: str, other: _Vector | float) -> _Vector:
        return self._new(self.kind, f"{instruction} {self}, {self.like(other).name}")

    def call(self, intrinsic: str, *others: _Vector | float) -> _Vector:
        arguments = ", ".join(str(self.like(each)) for each in (self, *others))
        callee = f"@llvm.{intrinsic}.{_SUFFIXES[self.kind]}"
        return self._new(self.kind, f"call {self.kind} {callee}({arguments})")

    def times_plus(self, factor: _Vector | float, term: _Vector | float) -> _Vector:
        """Rounded once on processors that can, and twice on others."""
        return self.call("fmuladd", factor, term)

    def test(self, relation: str, other: _Vector | float) -> _Vector:
        """With a NaN, relations that start with "o" are false, and those with "u" true."""
        compare = "icmp" if self.kind == INTEGERS else "fcmp"
        return self._new(MASK, f"{compare} {relation} {self}, {self.like(other).name}")

    def but(self, mask: _Vector, other: _Vector | float) -> _Vector:
        """`other` where the mask is set."""
        return self._new(self.kind, f"select {mask}, {self.like(other)}, {self}")

    def at_most(self, bound: float) -> _Vector:
        return self.but(self.test("ogt", bound), bound)

    def at_least(self, bound: float) -> _Vector:
        return self.but(self.test("olt", bound), bound)

    def cast(self, instruction: str, kind: str) -> _Vector:
        return self._new(kind, f"{instruction} {self} to {kind}")

    def like(self, value: _Vector | float) -> _Vector:
        """A number becomes a constant of this vector's type."""
        if isinstance(value, _Vector):
            return value
        if self.kind == INTEGERS:
            return _Vector(self.code, self.kind, f"splat (i32 {value})")
        kind, exact = ("float", np.float32(value)) if self.kind == FLOATS else ("double", value)
        return _Vector(self.code, self.kind, f"splat ({kind} 0x{struct.pack('>d', exact).hex()})")

    def _new(self, kind: str, instruction: str) -> _Vector:
        return _Vector(self.code, kind, self.code.emit(instruction))


@dataclass(frozen=True)
class _Polynomial:
    """Agrees with `target` at Chebyshev's nodes, which is nearly the best fit of its degree."""

    target: Callable[[float], float]
    low: float
    high: float
    degree: int

    @functools.cached_property
    def _coefficients(self) -> list[float]:
        angles = (np.arange(self.degree + 1) + 0.5) * math.pi / (self.degree + 1)
        nodes = self.low + (self.high - self.low) * (1 + np.cos(angles)) / 2
        return list(np.linalg.solve(np.vander(nodes), [self.target(x) for x in nodes]))

    def __call__(self, x: _Vector) -> _Vector:
        highest, *others = self._coefficients
        return functools.reduce(lambda y, each: y.times_plus(x, each), others, x.like(highest))


def _of_square(target: Callable[[float], float], high: float, degree: int) -> _Polynomial:
    """For an even function, a polynomial in the square of its argument."""
    return _Polynomial(lambda square: target(math.sqrt(square)), 0, high * high, degree)


_ERF_SEAM, _ERF_END = 1.0, 4.0

# Each is what is left of a function without its first terms, which the code adds exactly.
_EXP = _Polynomial(lambda r: (math.expm1(r) - r) / r**2, -0.347, 0.348, 4)
_LOG = _Polynomial(lambda f: (math.log1p(f) - f) / f**2, -0.293, 0.415, 8)
_ATANH = _of_square(lambda s: (math.atanh(s) - s) / s**3, 0.172, 3)
_ERF = _of_square(lambda x: math.erf(x) / x - 1, _ERF_SEAM, 6)
_LOG_ERFC = _Polynomial(lambda x: math.log(math.erfc(x + _ERF_SEAM)), 0, _ERF_END - _ERF_SEAM, 8)
_SIN = _of_square(lambda r: (math.sin(r) - r) / r**3, 0.786, 2)
_COS = _of_square(lambda r: (math.cos(r) - 1) / r**2, 0.786, 3)

_LN2_HIGH = round(math.log(2) * 2**15) / 2**15
_LN2_LOW = math.log(2) - _LN2_HIGH
"""The first has so few bits that its product with any exponent is exact."""

_MANTISSA_BITS, _BIAS = 23, 127
_ROUNDER = 1.5 * 2**_MANTISSA_BITS
"""A sum with this is rounded to a whole number, which its lowest bits then hold."""


def _split_exp(x: _Vector, bias: int, extra: _Vector | None = None) -> tuple[_Vector, _Vector]:
    """`m`, and an integer that ends in `n + bias`, where `exp(x + extra) = (1 + m) * 2**n`."""
    rounded = x.times_plus(1 / math.log(2), _ROUNDER + bias)
    n = rounded - (_ROUNDER + bias)
    r = n.times_plus(-_LN2_LOW, n.times_plus(-_LN2_HIGH, x))
    r = r + extra if extra else r
    return (r * r).times_plus(_EXP(r), r), rounded.cast("bitcast", INTEGERS)


def _power_of_two(biased: _Vector) -> _Vector:
    return (biased << _MANTISSA_BITS).cast("bitcast", FLOATS)


def _exp(x: _Vector, extra: _Vector | None = None) -> _Vector:
    """Scales in two steps, so that the result overflows and underflows just where it should."""
    m, biased = _split_exp(x.at_least(-170).at_most(170), 2 * _BIAS, extra)
    half = biased >> 1
    scale = _power_of_two(half)
    return m.times_plus(scale, scale) * _power_of_two(biased - half)


def _expm1(x: _Vector) -> _Vector:
    m, biased = _split_exp(x.at_least(-20).at_most(89), _BIAS - 1)
    half = _power_of_two(biased)
    return (m.times_plus(half, half - 0.5) * 2).but(abs(x).test("olt", 2**-25), x)


def _tanh(x: _Vector) -> _Vector:
    m, biased = _split_exp(abs(x).at_most(10) * 2, _BIAS)
    scale = _power_of_two(biased)
    grown = m.times_plus(scale, scale - 1)
    return (grown / (grown + 2)).call("copysign", x)


def _erf(x: _Vector) -> _Vector:
    size = abs(x).at_most(_ERF_END)
    m, biased = _split_exp(_LOG_ERFC(size - _ERF_SEAM), _BIAS)
    scale = _power_of_two(biased)
    far = x.like(1) - m.times_plus(scale, scale)
    near = size.times_plus(_ERF(size * size), size)
    return far.but(size.test("ult", _ERF_SEAM), near).call("copysign", x)


def _split_log(x: _Vector) -> tuple[_Vector, _Vector]:
    """`f` near 0, and `n`, where `x = (1 + f) * 2**n`. A logarithm that is not finite is `n`."""
    is_subnormal = x.test("olt", 2.0 ** (1 - _BIAS))
    bits = x.but(is_subnormal, x * 2**_MANTISSA_BITS).cast("bitcast", INTEGERS)
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> _MANTISSA_BITS
    f = (bits - (exponent << _MANTISSA_BITS)).cast("bitcast", FLOATS) - 1
    n = exponent.cast("sitofp", FLOATS)
    n = n.but(is_subnormal, n - _MANTISSA_BITS).but(x.test("oeq", math.inf), math.inf)
    return f, n.but(x.test("oeq", 0), -math.inf).but(x.test("ult", 0), math.nan)


def _log(x: _Vector) -> _Vector:
    f, n = _split_log(x)
    return n.times_plus(math.log(2), (f * f).times_plus(_LOG(f), f))


def _log1p(x: _Vector) -> _Vector:
    total = x + 1
    lost = (x - (total - 1)) / total
    return (_log(total) + lost.but(lost.test("uno", 0), 0)).but(x.test("oeq", 0), x)


def _power(x: _Vector, y: _Vector) -> _Vector:
    """`exp` magnifies the error of its argument, so that is worked out in float64."""
    f, n = (each.cast("fpext", DOUBLES) for each in _split_log(abs(x)))
    s = f / (f + 2)
    square = s * s
    logarithm = n.times_plus(math.log(2), (s * square).times_plus(_ATANH(square), s) * 2)
    product = y.cast("fpext", DOUBLES) * logarithm
    high = product.cast("fptrunc", FLOATS)
    low = (product - high.cast("fpext", DOUBLES)).cast("fptrunc", FLOATS)
    result = _exp(high, low.but(abs(high).test("ugt", 128), 0))
    is_one = y.test("oeq", 0) | x.test("oeq", 1) | (x.test("oeq", -1) & y.test("ord", 0))
    result, whole, half = result.but(is_one, 1), y.call("trunc"), y * 0.5
    is_odd = whole.test("oeq", y) & half.call("trunc").test("one", half)
    is_complex = x.test("olt", 0) & x.test("ogt", -math.inf) & whole.test("one", y)
    return result.but(is_odd, result.call("copysign", x)).but(is_complex, math.nan)


_TURNS_PER_RADIAN = "28be60d b939105 4a7f09d 5f47d4d 377036d 8a5664f 10e4107"
"""The hexadecimal places of 1 / (2 pi), in pieces whose products with a float32 fit a float64."""


def _sine(x: _Vector, quarters_ahead: int) -> _Vector:
    """Whole turns are dropped from each exact product, so the largest angles are right too."""
    wide = x.cast("fpext", DOUBLES)
    turns = wide.like(0)
    for place, digits in enumerate(_TURNS_PER_RADIAN.split(), 1):
        product = wide * (int(digits, 16) / 16 ** (len(digits) * place))
        turns += product - product.call("rint")
    quarters = (turns * 4).call("rint")
    r = (quarters.times_plus(-0.25, turns) * math.tau).cast("fptrunc", FLOATS)
    square = r * r
    rounded = quarters.cast("fptrunc", FLOATS) + (_ROUNDER + quarters_ahead)
    quadrant = rounded.cast("bitcast", INTEGERS)
    sine, cosine = (r * square).times_plus(_SIN(square), r), square.times_plus(_COS(square), 1)
    result = sine.but((quadrant & 1).test("ne", 0), cosine)
    return result.but((quadrant & 2).test("ne", 0), -result)


def _comparison(relation: str) -> Callable[..., _Vector]:
    return lambda a, b: a.like(0).but(a.test(relation, b), 1)


def _extreme(relation: str) -> Callable[..., _Vector]:
    """The first choice passes on a NaN in `b`, and the second one in `a`."""
    return lambda a, b: b.but(a.test(relation, b), a).but(a.test("uno", 0), a)


_FUNCTIONS: dict[Function, Callable[..., _Vector]] = {
    Function.ADD: _Vector.__add__,
    Function.SUBTRACT: _Vector.__sub__,
    Function.MULTIPLY: _Vector.__mul__,
    Function.DIVIDE: _Vector.__truediv__,
    Function.POWER: _power,
    Function.MAXIMUM: _extreme("ogt"),
    Function.MINIMUM: _extreme("olt"),
    Function.NEGATIVE: _Vector.__neg__,
    Function.ABSOLUTE: abs,
    Function.EXP: _exp,
    Function.EXPM1: _expm1,
    Function.LOG: _log,
    Function.LOG1P: _log1p,
    Function.SQRT: lambda x: x.call("sqrt"),
    Function.TANH: _tanh,
    Function.ERF: _erf,
    Function.SIN: lambda x: _sine(x, 0).but(x.test("oeq", 0), x),
    Function.COS: lambda x: _sine(x, 1),
    Function.TRUNC: lambda x: x.call("trunc"),
    Function.FLOOR: lambda x: x.call("floor"),
    Function.GREATER: _comparison("ogt"),
    Function.GREATER_EQUAL: _comparison("oge"),
    Function.EQUAL: _comparison("oeq"),
    Function.NOT_EQUAL: _comparison("une"),
    Function.ISFINITE: lambda x: _comparison("olt")(abs(x), math.inf),
    Function.WHERE: lambda condition, a, b: b.but(condition.test("une", 0), a),
}
