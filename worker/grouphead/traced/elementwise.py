"""The array API's element-wise functions, from those of the IR.

A smooth function is never spelt with `abs` or `sign`, whose slope at 0 would then be its own.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from grouphead.ir import expressions as ir
from grouphead.ir.algebra import folded
from grouphead.ir.expressions import Expr, Function, absolute, equal, log, log1p, not_equal, sqrt
from grouphead.traced.arrays import (
    BOOL,
    FLOAT,
    FUNCTIONS,
    INT,
    LARGEST_INTEGER,
    Array,
    Dtype,
    as_dtype,
    asarray,
    combined,
    offered,
    promoted,
)

_Formula = Callable[..., Expr]
_where = partial(folded, Function.WHERE)

_HUGE = 1e9
"""Past this, `x * x + 1` is `x * x` even in float64, and the square may overflow."""


def _is_negative(x: Expr) -> Expr:
    """Minus zero is too."""
    if isinstance(x, ir.Constant):
        return ir.Constant(float(math.copysign(1, x.value) < 0))
    return _where(equal(x, 0), 1 / x, x) < 0


def _side(x: Expr) -> Expr:
    return _where(_is_negative(x), -1, 1)


def _round(x: Expr) -> Expr:
    below = ir.floor(x)
    is_odd = not_equal(ir.floor(below * 0.5) * 2, below)
    return below + _where(equal(x - below, 0.5), is_odd, x - below > 0.5)


def _remainder(x: Expr, y: Expr) -> Expr:
    rest = x - ir.floor(x / y) * y
    return _where(rest * y < 0, rest + y, rest)


def _asinh(x: Expr) -> Expr:
    size = x * _side(x)
    small = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return _side(x) * _where(size > _HUGE, log(size) + math.log(2), small)


def _acosh(x: Expr) -> Expr:
    return _where(x > _HUGE, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


def _atan2(y: Expr, x: Expr) -> Expr:
    is_steep = absolute(y) > absolute(x)
    slope = _where(is_steep, x, y) / _where(is_steep, y, x)
    # Two zeros or two infinities have an angle, but no quotient.
    is_odd = equal(absolute(y), absolute(x)) * equal(x + x, x)
    slope = _where(is_odd, _side(y) * _side(x) * not_equal(x, 0), slope)
    # With the angle halved twice, eight terms of the series are exact to 1e-13.
    for _ in range(2):
        slope = slope / (1 + sqrt(1 + slope * slope))
    series: Expr = ir.Constant(4 / 15)
    for power in range(13, 0, -2):
        series = 4 / power - slope * slope * series
    angle, half_turn = slope * series, _side(y) * math.pi
    return _where(is_steep, half_turn * 0.5 - angle, angle + half_turn * _is_negative(x))


def _hypot(x: Expr, y: Expr) -> Expr:
    large, small = ir.maximum(absolute(x), absolute(y)), ir.minimum(absolute(x), absolute(y))
    ratio = small / large
    return _where(equal(large + large, large), large, large * sqrt(1 + ratio * ratio))


def _logaddexp(x: Expr, y: Expr) -> Expr:
    gap = _where(equal(x, y), 0, absolute(x - y))
    return ir.maximum(x, y) + log1p(ir.exp(-gap))


def _direct(function: Function) -> _Formula:
    return partial(folded, function)


_REAL: dict[str, _Formula] = {
    "acos": lambda x: _atan2(sqrt((1 - x) * (1 + x)), x),
    "acosh": _acosh,
    "asin": lambda x: _atan2(x, sqrt((1 - x) * (1 + x))),
    "asinh": _asinh,
    "atan": lambda x: _atan2(x, ir.Constant(1)),
    "atan2": _atan2,
    "atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
    "copysign": lambda x, y: absolute(x) * _side(y),
    "cos": lambda x: ir.cos(x),
    "cosh": lambda x: (ir.exp(x) + ir.exp(-x)) * 0.5,
    "divide": lambda x, y: folded(Function.DIVIDE, x, y),
    "erf": lambda x: ir.erf(x),
    "exp": lambda x: ir.exp(x),
    "expm1": lambda x: ir.expm1(x),
    "hypot": _hypot,
    "log": lambda x: log(x),
    "log10": lambda x: log(x) / math.log(10),
    "log1p": lambda x: log1p(x),
    "log2": lambda x: log(x) / math.log(2),
    "logaddexp": _logaddexp,
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: _where(x <= 0, 0, x),
    "sigmoid": ir.sigmoid,
    "sin": lambda x: ir.sin(x),
    "sinh": lambda x: (ir.expm1(x) - ir.expm1(-x)) * 0.5,
    "softplus": ir.softplus,
    "sqrt": lambda x: sqrt(x),
    "tan": lambda x: ir.sin(x) / ir.cos(x),
    "tanh": lambda x: ir.tanh(x),
}
"""Their results are floats."""

_ARITHMETIC: dict[str, _Formula] = {
    "abs": lambda x: absolute(x),
    "add": lambda x, y: folded(Function.ADD, x, y),
    "ceil": lambda x: -ir.floor(-x),
    "conj": lambda x: x,
    "floor": lambda x: ir.floor(x),
    "floor_divide": lambda x, y: ir.floor(x / y),
    "maximum": lambda x, y: ir.maximum(x, y),
    "minimum": lambda x, y: ir.minimum(x, y),
    "multiply": lambda x, y: folded(Function.MULTIPLY, x, y),
    "negative": lambda x: folded(Function.NEGATIVE, x),
    "positive": lambda x: x,
    "real": lambda x: x,
    "remainder": _remainder,
    "round": _round,
    "sign": lambda x: _where(not_equal(x, x), math.nan, ir.sign(x)),
    "square": lambda x: x * x,
    "subtract": lambda x, y: folded(Function.SUBTRACT, x, y),
    "trunc": lambda x: ir.trunc(x),
}
"""Their results have the widest dtype of their arguments."""

_TESTS: dict[str, _Formula] = {
    "equal": lambda x, y: equal(x, y),
    "greater": lambda x, y: x > y,
    "greater_equal": lambda x, y: x >= y,
    "isfinite": lambda x: Function.ISFINITE(x),
    "isinf": lambda x: equal(absolute(x), math.inf),
    "isnan": lambda x: not_equal(x, x),
    "less": lambda x, y: x < y,
    "less_equal": lambda x, y: x <= y,
    "logical_and": lambda x, y: not_equal(x, 0) * not_equal(y, 0),
    "logical_not": lambda x: equal(x, 0),
    "logical_or": lambda x, y: ir.maximum(not_equal(x, 0), not_equal(y, 0)),
    "logical_xor": lambda x, y: not_equal(equal(x, 0), equal(y, 0)),
    "not_equal": lambda x, y: not_equal(x, y),
    "signbit": _is_negative,
}
"""Their results are booleans."""


def _offer(name: str, formula: _Formula, dtype: Dtype | None) -> None:
    def function(*arguments: Any) -> Array:
        if len(arguments) != (count := formula.__code__.co_argcount):
            raise TypeError(f"{name} takes {count} array(s), but was given {len(arguments)}")
        arrays = [asarray(each) for each in arguments]
        widest = promoted(*(each.dtype for each in arrays))
        if widest == BOOL and name in ("add", "subtract", "negative"):
            raise TypeError(f"{name} is not for booleans; use &, | and ~, or astype first")
        return combined(formula, widest if dtype is None else dtype, *arrays)

    function.__name__ = name
    offered(function)


for _table, _dtype in ((_REAL, FLOAT), (_ARITHMETIC, None), (_TESTS, BOOL)):
    for _name, _formula in _table.items():
        _offer(_name, _formula, _dtype)


@offered
def pow_(x1: Any, x2: Any, /) -> Array:
    base, exponent = asarray(x1), asarray(x2)
    dtype = promoted(base.dtype, exponent.dtype)
    if dtype == FLOAT:
        return combined(_direct(Function.POWER), FLOAT, base, exponent)
    if isinstance(x2, int) and x2 < 0:
        raise ValueError("integers have no negative powers; use astype first")
    return combined(lambda x, y: _round(folded(Function.POWER, x, y)), dtype, base, exponent)


@offered
def where(condition: Any, x1: Any, x2: Any, /) -> Array:
    first, second = asarray(x1), asarray(x2)
    return combined(_where, promoted(first.dtype, second.dtype), asarray(condition), first, second)


@offered
def clip(x: Any, /, min: Any = None, max: Any = None) -> Array:
    """As in PyTorch, a value that equals a bound gets the whole gradient."""
    array = asarray(x).copy()
    if min is not None:
        array = where(array < min, min, array)
    return array if max is None else where(array > max, max, array)


@offered
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    array, wanted = asarray(x), as_dtype(dtype)
    if wanted == array.dtype:
        return array.copy() if copy else array
    if wanted == BOOL:
        return combined(lambda x: not_equal(x, 0), BOOL, array)
    is_cut = wanted != FLOAT == array.dtype
    return combined(_direct(Function.TRUNC) if is_cut else lambda x: x, wanted, array)


def _whole_numbers(*arguments: Any) -> tuple[list[Array], Dtype]:
    arrays = [asarray(each) for each in arguments]
    dtype = promoted(*(each.dtype for each in arrays))
    if dtype == FLOAT:
        raise TypeError(
            "&, |, ^, ~, << and >> take booleans and integers; put each comparison in brackets, "
            "or use astype"
        )
    return arrays, dtype


def _bitwise(formula: _Formula, x1: Any, x2: Any) -> Array:
    """Integers go bit by bit along a new axis, whose last entry is the sign."""
    arrays, dtype = _whole_numbers(x1, x2)
    if dtype == BOOL:
        return combined(formula, BOOL, *arrays)
    values = [2.0**bit for bit in range(LARGEST_INTEGER.bit_length())]
    bits = combined(formula, INT, *(each[..., None] // values % 2 for each in arrays))
    return astype((bits * [*values[:-1], -values[-1]]).sum(axis=-1), dtype)


@offered
def bitwise_and(x1: Any, x2: Any, /) -> Array:
    return _bitwise(lambda x, y: x * y, x1, x2)


@offered
def bitwise_or(x1: Any, x2: Any, /) -> Array:
    return _bitwise(ir.maximum, x1, x2)


@offered
def bitwise_xor(x1: Any, x2: Any, /) -> Array:
    return _bitwise(not_equal, x1, x2)


@offered
def bitwise_invert(x: Any, /) -> Array:
    arrays, dtype = _whole_numbers(x)
    return combined(lambda x: equal(x, 0) if dtype == BOOL else -1 - x, dtype, *arrays)


@offered
def bitwise_left_shift(x1: Any, x2: Any, /) -> Array:
    (x, bits), _ = _whole_numbers(x1, x2)
    shifted: Array = x * pow_(2, bits)
    return shifted


@offered
def bitwise_right_shift(x1: Any, x2: Any, /) -> Array:
    (x, bits), _ = _whole_numbers(x1, x2)
    shifted: Array = x // pow_(2, bits)
    return shifted


FUNCTIONS["power"] = pow_
