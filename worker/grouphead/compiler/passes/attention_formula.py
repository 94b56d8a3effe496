"""Tells whether what lies between two products is attention's softmax, or its gradient.

That stretch is given as one expression over the scores. Forward is matched exactly, term by term.
Backward has no fixed form, since layers and derivatives each spell it their own way. It is linear
in the gradient that it is given, and is compared with the right one on a few rows of numbers.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from grouphead.backends.base import HostArray
from grouphead.ir.algebra import ZERO, folded
from grouphead.ir.expressions import Apply, Constant, Expr, Function, exp, leaves, where
from grouphead.ir.ops import Uniform


@dataclass(frozen=True)
class Given(Expr):
    """The result of a matrix product."""

    name: str


PRODUCT, GRADIENT = Given("the queries times the keys"), Given("the gradient of the weights")


@dataclass(frozen=True)
class Drawn(Expr):
    """The result of a draw."""

    op: Uniform


@dataclass(frozen=True)
class OverRow(Expr):
    """The sum or the largest of each row's terms."""

    terms: Expr
    maximum: bool = False


def softmax(scores: Expr) -> Expr:
    powers = exp(scores - OverRow(scores, maximum=True))
    return powers / OverRow(powers)


@dataclass(frozen=True)
class Formula:
    """The weights are the softmax of `scale * PRODUCT + bias`, after any dropout."""

    scale: float
    bias: Expr
    noise: Uniform | None = None
    dropout_ratio: float = 0

    def is_weights(self, value: Expr) -> bool:
        return _agree(value, self._softmax * self._dropout)

    def is_gradient(self, value: Expr, factor: float = 1) -> bool:
        """Whether it is `factor` times the gradient of the softmax's input."""
        given = GRADIENT * self._dropout
        return _agree(value, self._softmax * (given - OverRow(given * self._softmax)) * factor)

    @property
    def _softmax(self) -> Expr:
        return softmax(PRODUCT * self.scale + self.bias)

    @property
    def _dropout(self) -> Expr | float:
        if not self.noise:
            return 1
        return (Drawn(self.noise) >= self.dropout_ratio) / (1 - self.dropout_ratio)


def formula_of(weights: Expr) -> Formula | None:
    gain, above, below = _factors(weights)
    noise, ratio = None, 0.0
    for factor in above:
        match factor:
            case Apply(Function.GREATER_EQUAL, (Drawn(draw), Constant(least))):
                noise, ratio = draw, least
                above.remove(factor)
                break
    match above, below:
        case [Apply(Function.EXP, (scores,)) as powers], [OverRow(terms, False)] if terms == powers:
            match scores:
                case Apply(Function.SUBTRACT, (rest, OverRow(terms, True))) if rest == terms:
                    scores = rest
            line = _as_line(scores)
            if line and 0 < abs(line[0]) < math.inf and math.isclose(gain * (1 - ratio), 1):
                return Formula(*line, noise, ratio)
    return None


def _factors(value: Expr) -> tuple[float, list[Expr], list[Expr]]:
    """A number, what multiplies it, and what divides it."""
    match value:
        case Constant(number) if number:
            return number, [], []
        case Apply(Function.MULTIPLY, (left, right)):
            (a, a_above, a_below), (b, b_above, b_below) = _factors(left), _factors(right)
            return a * b, a_above + b_above, a_below + b_below
        case Apply(Function.DIVIDE, (left, right)):
            (a, a_above, a_below), (b, b_above, b_below) = _factors(left), _factors(right)
            return a / b, a_above + b_below, a_below + b_above
    return 1, [value], []


def _as_line(scores: Expr) -> tuple[float, Expr] | None:
    """The scale and the bias, if the scores are `scale * PRODUCT + bias`."""
    if scores == PRODUCT:
        return 1, ZERO
    if _is_outside(scores):
        return 0, scores
    if not isinstance(scores, Apply):
        return None
    match scores.function, scores.operands:
        case Function.ADD | Function.SUBTRACT as function, (left, right):
            if (a := _as_line(left)) and (b := _as_line(right)):
                scale = a[0] + b[0] if function is Function.ADD else a[0] - b[0]
                return scale, folded(function, a[1], b[1])
        case Function.MULTIPLY, (Constant(factor), rest) | (rest, Constant(factor)):
            if line := _as_line(rest):
                return line[0] * factor, folded(Function.MULTIPLY, line[1], factor)
        case Function.DIVIDE, (rest, Constant(divisor)) if divisor:
            if line := _as_line(rest):
                return line[0] / divisor, folded(Function.DIVIDE, line[1], divisor)
        # Only minus infinity acts alike whether it replaces a score or is added to it.
        case Function.WHERE, (condition, rest, Constant(fill)) if fill == -math.inf:
            if _is_outside(condition) and (line := _as_line(rest)):
                return line[0], where(condition, line[1], fill)
        case Function.WHERE, (condition, Constant(fill), rest) if fill == -math.inf:
            if _is_outside(condition) and (line := _as_line(rest)):
                return line[0], where(condition, fill, line[1])
    return None


def _is_outside(value: Expr) -> bool:
    return not any(isinstance(leaf, Given | Drawn | OverRow) for leaf in leaves(value))


_TRIAL = (32, 8)


def _agree(value: Expr, expected: Expr) -> bool:
    """Rows in which the trial's masks leave no key are left out, and most must remain."""
    generator = np.random.default_rng(0)
    known: dict[Expr, Any] = {}

    def evaluate(node: Expr) -> Any:
        if node not in known:
            known[node] = compute(node)
        return known[node]

    def compute(node: Expr) -> Any:
        match node:
            case Constant(number):
                return float(number)
            case Apply(Function.ERF):
                return math.nan
            case Apply(function, operands):
                return getattr(np, function.name.lower())(*map(evaluate, operands)) * 1.0
            case OverRow(terms, maximum):
                rows = np.broadcast_to(evaluate(terms), _TRIAL)
                return (np.max if maximum else np.sum)(rows, axis=1, keepdims=True)
            case Drawn():
                return generator.random(_TRIAL)
            case Given():
                return generator.normal(size=_TRIAL)
        # It may be a mask, a position or a bias.
        return generator.choice([0, 0, 1, 1, 1, 2], _TRIAL) * 1.0

    with np.errstate(all="ignore"):
        wanted: HostArray = evaluate(expected)
        got = np.broadcast_to(evaluate(value), _TRIAL)
    rows = np.isfinite(wanted).all(axis=1)
    is_telling = rows.mean() > 0.5 and wanted[rows].any()
    tolerance = 1e-9 * abs(wanted[rows]).max(initial=0)
    return bool(is_telling and np.allclose(got[rows], wanted[rows], 1e-6, tolerance))
