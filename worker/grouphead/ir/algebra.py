"""Builds expressions with their constants folded, and without steps that change nothing."""

import math
from collections.abc import Callable, Collection, Iterable

import numpy as np

from grouphead.ir.expressions import Apply, Constant, Expr, Function, power, shape_of
from grouphead.ir.symbols import computed, is_symbolic

ZERO, ONE, _NAN = Constant(0), Constant(1), Constant(math.nan)

_DEEPEST_FACTOR = 6
"""A product may share its parts, and a search for factors visits each as often as it occurs."""


def constant(value: float) -> Constant:
    """Every NaN is one and the same node, since no two others would compare equal."""
    return (
        _NAN if not is_symbolic(value) and math.isnan(value) else Constant(computed(float, value))
    )


def folded(function: Function, *arguments: Expr | float) -> Expr:
    """`function(*arguments)`, or something simpler of the same value, NaNs included.

    The result may lack a leaf, and so have a smaller shape.
    """
    operands = tuple(each if isinstance(each, Expr) else constant(each) for each in arguments)
    values = [each.value for each in operands if isinstance(each, Constant)]
    if len(values) == len(operands):
        compute = math.erf if function is Function.ERF else getattr(np, function.name.lower())
        with np.errstate(all="ignore"):
            return constant(compute(*values))
    match function, operands:
        case Function.ADD, (Constant(0), x) | (x, Constant(0)):
            return x
        case Function.MULTIPLY, (Constant(1), x) | (x, Constant(1)):
            return x
        case (Function.SUBTRACT, (x, Constant(0))) | (Function.DIVIDE, (x, Constant(1))):
            return x
        case Function.NEGATIVE, (Apply(Function.NEGATIVE, (x,)),):
            return x
        case Function.ADD, (x, Apply(Function.NEGATIVE, (y,))):
            return x - y
        case Function.WHERE, (Constant(condition), x, y):
            return x if condition else y
        case Function.POWER, (x, Constant(exponent)):
            return _power(x, exponent)
    return Apply(function, operands)


def total(terms: Iterable[Expr]) -> Expr:
    result: Expr = ZERO
    for term in terms:
        result = folded(Function.ADD, result, term)
    return result


def factored(term: Expr, axes: Collection[int]) -> tuple[Expr, Callable[[Expr], Expr]]:
    """A product without its factors that are the same all along `axes`, and what puts those back.

    The axes count from the end, and the product varies along them.
    """
    steps: list[tuple[Function, tuple[Expr, ...]]] = []

    def is_level(node: Expr) -> bool:
        shape = shape_of(node)
        return all(shape[axis] == 1 for axis in axes if -axis <= len(shape))

    def strip(node: Expr, depth: int) -> Expr:
        match node:
            case _ if not depth:
                return node
            case Apply(Function.NEGATIVE, (x,)):
                steps.append((node.function, ()))
            case Apply(Function.MULTIPLY | Function.DIVIDE, (x, factor)) if is_level(factor):
                steps.append((node.function, (factor,)))
            case Apply(Function.MULTIPLY, (factor, x)) if is_level(factor):
                steps.append((node.function, (factor,)))
            case Apply(Function.MULTIPLY, (x, y)):
                return strip(x, depth - 1) * strip(y, depth - 1)
            case _:
                return node
        return strip(x, depth - 1)

    def finish(result: Expr) -> Expr:
        for function, factors in steps:
            result = folded(function, result, *factors)
        return result

    return strip(term, _DEEPEST_FACTOR), finish


def _power(x: Expr, exponent: float) -> Expr:
    if exponent == 0:
        return ONE
    if exponent in (-0.5, -1, -2):
        return 1 / power(x, -exponent)
    if exponent in (3, 4):
        return x * x * power(x, exponent - 2)
    return power(x, exponent)


def in_order(expression: Expr) -> list[Expr]:
    """Each distinct node once, after its operands."""
    done: dict[Expr, None] = {}
    waiting = [expression]
    while waiting:
        node = waiting[-1]
        operands = node.operands if isinstance(node, Apply) else ()
        if missing := [each for each in operands if each not in done]:
            waiting += reversed(missing)
        else:
            done[waiting.pop()] = None
    return list(done)
