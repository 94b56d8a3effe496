"""A layer that is written as a formula, and one that checks shapes. Imported models need both."""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from pydantic import field_validator

from grouphead.ir.shapes import Shape, describe
from grouphead.layers.base import ANY_NUMBER, LayerType, ShapeError
from grouphead.layers.forks.formula import Formula
from grouphead.layers.registry import register
from grouphead.spec.base import Count
from grouphead.spec.net import Phase

_OPERATORS: Mapping[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_SYNTAX = (
    *_OPERATORS,
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call, ast.keyword, ast.Attribute),
    *(ast.Subscript, ast.Slice, ast.List, ast.Tuple, ast.Name, ast.Constant, ast.Load),
)
_LEFT_OUT = ("linspace", "repeat")
"""These would fill the host's memory before the size of their result is checked."""

_ATTRIBUTES = ("shape", "uniform", "normal", "vector_norm")
_ON_LENGTHS: Mapping[str, Callable[..., Any]] = {
    "minimum": min,
    "maximum": max,
    "floor": math.floor,
    "trunc": math.trunc,
    "sqrt": math.sqrt,
}
"""Of plain numbers these give plain numbers, which may be lengths."""

_BOTTOM = re.compile(r"x(0|[1-9]\d*)")
_LONGEST = 10_000


@register
class Expression(Formula):
    """The value of a `formula` such as `where(x1, x0, -inf)`, in which `x0` is the first bottom.

    It is written as in Python, with arithmetic, comparisons, slices, `.shape`, and the functions of
    a traced layer's `self.xp` by their bare names, except `linspace` and `repeat`.
    `a if training else b` depends on the phase. Set `across_samples` if one sample's result depends
    on the others.
    """

    bottom_count: ClassVar = range(ANY_NUMBER.stop)
    formula: str
    across_samples: bool = False

    @field_validator("formula")
    @classmethod
    def _is_a_formula(cls, formula: str) -> str:
        _parsed(formula)
        return formula

    def mixes_samples(self, phase: Phase) -> bool:
        return self.across_samples

    def is_random(self, phase: Phase) -> bool:
        return "random" in _names_read(_parsed(self.formula), phase)

    def is_differentiable(self, bottom: int) -> bool:
        return any(f"x{bottom}" in _names_read(_parsed(self.formula), each) for each in Phase)

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        try:
            phases = Phase if "training" in self.formula else [Phase.TEST]
            shapes = [self._trace(each, bottoms, 1).tops[0].shape for each in phases]
        except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
            given = " and ".join(map(describe, bottoms)) or "no bottom"
            raise ShapeError(f"{self.formula} fails for {given}: {error}", "formula") from None
        if shapes[0] != shapes[-1]:
            raise ShapeError("it has one shape in training, and another in tests", "formula")
        return shapes[:1]

    def compute(self, xp: Any, phase: Phase, bottoms: Sequence[Any], params: Sequence[Any]) -> Any:
        def named(name: str) -> Any:
            if _BOTTOM.fullmatch(name):
                if int(name[1:]) >= len(bottoms):
                    raise ValueError(f"there is no bottom {name}; count them from x0")
                return bottoms[int(name[1:])]
            if name.startswith(("_", *_LEFT_OUT)) or name not in {*vars(xp), "training"}:
                raise ValueError(f'there is no function "{name}"')
            return phase == Phase.TRAIN if name == "training" else getattr(xp, name)

        try:
            return xp.asarray(_evaluate(_parsed(self.formula), named))
        except AttributeError as error:
            raise ValueError(str(error)) from None


@functools.lru_cache(maxsize=4096)
def _parsed(formula: str) -> ast.expr:
    if len(formula) > _LONGEST:
        raise ValueError(f"it is longer than {_LONGEST:,} characters; split it over several layers")
    try:
        tree = ast.parse(formula.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"it cannot be read as a formula ({error})") from None
    for node in ast.walk(tree):
        match node:
            case ast.Constant(value) if isinstance(value, str | bytes | complex):
                fault = repr(value)
            case ast.Attribute(attr=name) if name not in _ATTRIBUTES:
                fault = f".{name}"
            case ast.Compare(ops=[_, _, *_]):
                fault = "chain of comparisons"
            case ast.Pow():
                fault = "**; call pow"
            case _ if not isinstance(node, _SYNTAX):
                fault = type(node).__name__
            case _:
                continue
        raise ValueError(f"a formula has no {fault}")
    return tree


def _evaluate(node: ast.expr | None, named: Callable[[str], Any]) -> Any:
    def value(part: ast.expr | None) -> Any:
        return _evaluate(part, named)

    match node:
        case ast.Constant(constant):
            return constant
        case ast.Name(name):
            return named(name)
        case ast.Attribute(owner, name):
            return getattr(value(owner), name)
        case ast.List(items):
            return [*map(value, items)]
        case ast.Tuple(items):
            return (*map(value, items),)
        case ast.Slice(start, stop, step):
            return slice(value(start), value(stop), value(step))
        case ast.Subscript(owner, key):
            return value(owner)[value(key)]
        case ast.IfExp(test, first, second):
            return value(first if value(test) else second)
        case ast.UnaryOp(function, operand):
            return _OPERATORS[type(function)](value(operand))
        case ast.BinOp(left, function, right) | ast.Compare(left, [function], [right]):
            operands = value(left), value(right)
            if any(isinstance(each, list | tuple) for each in operands):
                raise TypeError("a list takes no arithmetic; pass it to asarray first")
            return _OPERATORS[type(function)](*operands)
        case ast.Call(callee, given, keywords):
            arguments = [*map(value, given)]
            are_plain = all(isinstance(each, int | float) for each in arguments)
            if isinstance(callee, ast.Name) and callee.id in _ON_LENGTHS and are_plain:
                return _ON_LENGTHS[callee.id](*arguments)
            return value(callee)(*arguments, **{str(k.arg): value(k.value) for k in keywords})
    return None


def _names_read(node: ast.AST, phase: Phase) -> Iterator[str]:
    """Not the bottoms that only lend their shapes."""
    match node:
        case ast.Name(name):
            yield name
        case ast.IfExp(ast.Name("training"), first, second):
            yield from _names_read(first if phase == Phase.TRAIN else second, phase)
        case ast.Attribute(attr="shape"):
            return
        case _:
            for part in ast.iter_child_nodes(node):
                yield from _names_read(part, phase)


@register
class RequireShape(LayerType):
    """Refuses bottoms that differ from `shape`, which has a list for each, and gives its `reason`.

    A name in place of a length stands for any length, but for the same one wherever it appears.
    """

    bottom_count: ClassVar = ANY_NUMBER
    top_count: ClassVar = range(1)
    shape: tuple[tuple[Count | str, ...], ...]
    reason: str = ""

    def is_differentiable(self, bottom: int) -> bool:
        return False

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        if len(self.shape) != len(bottoms):
            raise ShapeError(f"give a shape for each of the {len(bottoms)} bottom(s)", "shape")
        named: dict[str, int] = {}
        if not all(
            len(given) == len(wanted)
            and all(
                length == (named.setdefault(each, length) if isinstance(each, str) else each)
                for length, each in zip(given, wanted, strict=True)
            )
            for given, wanted in zip(bottoms, self.shape, strict=True)
        ):
            needed = " and ".join(" x ".join(map(str, each)) or "a scalar" for each in self.shape)
            message = f"it needs {needed}, but is given {' and '.join(map(describe, bottoms))}"
            raise ShapeError("; ".join(filter(None, [message, self.reason])), "shape")
        return []
