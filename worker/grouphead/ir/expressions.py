"""Element-wise expressions, which NumPy evaluates and the other back ends turn into kernels.

Operands broadcast as in NumPy. Every result is a real number: a comparison gives 1 or 0.
Expressions share their parts, so whatever walks one must visit each part only once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from grouphead.ir.caching import cached
from grouphead.ir.shapes import Shape, broadcast_shapes
from grouphead.ir.symbols import computed


class Function(Enum):
    """What an `Apply` node computes. Each but `ERF` is NumPy's of that name, NaNs included."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    POWER = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    NEGATIVE = auto()
    ABSOLUTE = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    SQRT = auto()
    TANH = auto()
    ERF = auto()
    SIN = auto()
    COS = auto()
    TRUNC = auto()
    FLOOR = auto()
    GREATER = auto()
    GREATER_EQUAL = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    ISFINITE = auto()
    WHERE = auto()

    __hash__ = object.__hash__
    """An enum's own is written in Python, and expressions are hashed often."""

    def __call__(self, *operands: Expr | float) -> Apply:
        return Apply(self, tuple(map(as_expression, operands)))


class Expr:
    """A node of an expression. Arithmetic and ordering operators build larger ones."""

    def __add__(self, other: Expr | float) -> Expr:
        return Function.ADD(self, other)

    def __radd__(self, other: float) -> Expr:
        return Function.ADD(other, self)

    def __sub__(self, other: Expr | float) -> Expr:
        return Function.SUBTRACT(self, other)

    def __rsub__(self, other: float) -> Expr:
        return Function.SUBTRACT(other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        return self if other == 1 else Function.MULTIPLY(self, other)

    def __rmul__(self, other: float) -> Expr:
        return self * other

    def __truediv__(self, other: Expr | float) -> Expr:
        return Function.DIVIDE(self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return Function.DIVIDE(other, self)

    def __neg__(self) -> Expr:
        return Function.NEGATIVE(self)

    def __gt__(self, other: Expr | float) -> Expr:
        return Function.GREATER(self, other)

    def __ge__(self, other: Expr | float) -> Expr:
        return Function.GREATER_EQUAL(self, other)

    def __lt__(self, other: Expr | float) -> Expr:
        return Function.GREATER(other, self)

    def __le__(self, other: Expr | float) -> Expr:
        return Function.GREATER_EQUAL(other, self)


@dataclass(frozen=True)
class Constant(Expr):
    """One number, which may be infinite or NaN."""

    value: float

    def __eq__(self, other: object) -> bool:
        """Zero is not minus zero, since equal constants share one argument of a kernel."""
        if not isinstance(other, Constant):
            return False
        ours, theirs = self.value, other.value
        return ours is theirs or (ours == theirs and (ours != 0 or _sign(ours) == _sign(theirs)))

    def __hash__(self) -> int:
        """Here and in a position, a hash of the numbers would pin lengths; see symbols.py."""
        return 0


def _sign(number: float) -> float:
    return computed(math.copysign, 1, number)


@dataclass(frozen=True)
class Shaped(Expr):
    """A leaf with axes: a tensor, or a position."""

    shape: Shape


@dataclass(frozen=True)
class Position(Shaped):
    """Each element's row-major index in `shape`. With one long axis, the index along that axis."""

    def __hash__(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class Apply(Expr):
    """A function of other expressions."""

    function: Function
    operands: tuple[Expr, ...]

    # Passes ask for these again and again, and each would otherwise walk the whole tree.

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Apply) or self._hash != other._hash:
            return False
        if (self.function, self.operands) != (other.function, other.operands):
            return False
        # Tuples compare by identity first, so these two are never walked again.
        object.__setattr__(other, "operands", self.operands)
        return True

    def __hash__(self) -> int:
        return self._hash

    @cached
    def _hash(self) -> int:
        return hash((self.function, self.operands))

    @cached
    def leaves(self) -> tuple[Expr, ...]:
        return tuple(dict.fromkeys(leaf for operand in self.operands for leaf in leaves(operand)))

    @cached
    def broadcast_shape(self) -> Shape:
        return broadcast_shapes(*[leaf.shape for leaf in self.leaves if isinstance(leaf, Shaped)])


where = Function.WHERE
maximum = Function.MAXIMUM
equal = Function.EQUAL
not_equal = Function.NOT_EQUAL
exp = Function.EXP
expm1 = Function.EXPM1
log = Function.LOG
log1p = Function.LOG1P
sqrt = Function.SQRT
absolute = Function.ABSOLUTE
minimum = Function.MINIMUM
tanh = Function.TANH
erf = Function.ERF
sin = Function.SIN
cos = Function.COS
trunc = Function.TRUNC
floor = Function.FLOOR


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def softplus(x: Expr) -> Expr:
    """`log(1 + exp(x))`, in a form that cannot overflow."""
    return maximum(x, 0) + log1p(exp(-absolute(x)))


def sign(x: Expr) -> Expr:
    return where(x < 0, -1, x > 0)


def clamp(x: Expr, low: float, high: float) -> Expr:
    return maximum(minimum(x, high), low)


def power(x: Expr, exponent: float) -> Expr:
    """Common exponents avoid the general function, which is several times slower."""
    if exponent == 1:
        return x
    if exponent == 2:
        return x * x
    return sqrt(x) if exponent == 0.5 else Function.POWER(x, exponent)


def as_expression(operand: Expr | float) -> Expr:
    return operand if isinstance(operand, Expr) else Constant(computed(float, operand))


def leaves(expression: Expr) -> tuple[Expr, ...]:
    """The constants, tensors and positions of an expression, each once, left to right."""
    return expression.leaves if isinstance(expression, Apply) else (expression,)


def functions(expression: Expr) -> Iterator[Function]:
    """The function of each distinct `Apply` node."""
    return (node.function for node in nodes(expression) if isinstance(node, Apply))


_COSTS = {
    Function.DIVIDE: 4,
    Function.SQRT: 4,
    Function.EXP: 16,
    Function.EXPM1: 20,
    Function.TANH: 24,
    Function.LOG: 28,
    Function.LOG1P: 36,
    Function.ERF: 32,
    Function.POWER: 96,
    Function.SIN: 96,
    Function.COS: 96,
}


def cost(applied: Iterable[Function]) -> int:
    """Roughly how many additions take as long."""
    return sum(_COSTS.get(function, 1) for function in applied)


def nodes(expression: Expr) -> list[Expr]:
    """The expression and all those within it, each once."""
    found: dict[Expr, None] = {}
    unvisited = [expression]
    while unvisited:
        if (node := unvisited.pop()) not in found:
            found[node] = None
            unvisited += node.operands if isinstance(node, Apply) else ()
    return list(found)


def substitute(expression: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return _rebuild(expression, lambda leaf: leaf, dict(replacements))


def replace_leaves(expression: Expr, replace: Callable[[Expr], Expr]) -> Expr:
    return (
        _rebuild(expression, replace, {}) if isinstance(expression, Apply) else replace(expression)
    )


def _rebuild(node: Expr, replace: Callable[[Expr], Expr], done: dict[Expr, Expr]) -> Expr:
    if (new := done.get(node)) is None:
        if isinstance(node, Apply):
            operands = tuple([_rebuild(operand, replace, done) for operand in node.operands])
            new = done[node] = Apply(node.function, operands)
        else:
            new = replace(node)
    return new


def shape_of(expression: Expr) -> Shape:
    """The shape to which the leaves broadcast."""
    return (
        expression.broadcast_shape
        if isinstance(expression, Apply)
        else getattr(expression, "shape", ())
    )
