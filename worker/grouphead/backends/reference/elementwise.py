"""Expressions, evaluated by NumPy's functions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from grouphead.backends.base import Buffers, HostArray, Launch, in_order, view
from grouphead.ir import ops
from grouphead.ir.expressions import Apply, Constant, Expr, Function, Position, leaves, shape_of
from grouphead.ir.tensors import Tensor

# These give booleans, which are cheaper than reals; arithmetic converts them as it reads them.
_PREDICATES = {
    Function.GREATER,
    Function.GREATER_EQUAL,
    Function.EQUAL,
    Function.NOT_EQUAL,
    Function.ISFINITE,
}


def bind_map(op: ops.Map, memory: Buffers) -> Launch:
    out = view(op.out, memory)
    return _compile(op.expression, memory, out.dtype, out)


def bind_reduce(op: ops.Reduce, memory: Buffers) -> Launch:
    shape = shape_of(op.expression)
    out = view(op.out, memory)
    axes = tuple(axis for axis in range(len(shape)) if not out.ndim or out.shape[axis] == 1)
    terms = _compile(op.expression, memory, out.dtype)

    if op.maximum:
        return lambda: np.copyto(out, np.max(terms(), axis=axes).reshape(out.shape))

    def launch() -> None:
        # NumPy sums pairwise along one axis only, so a float32 total would drift over the others.
        total = np.sum(terms(), axis=axes, dtype=np.float64).reshape(out.shape)
        out[...] = out + total if op.accumulate else total

    return launch


def bind_loop(op: ops.FusedLoop, memory: Buffers) -> Launch:
    return in_order(
        [
            bind_map(member, memory) if isinstance(member, ops.Map) else bind_reduce(member, memory)
            for member in op.members
        ]
    )


def _compile(
    expression: Expr, memory: Buffers, dtype: np.dtype[Any], out: HostArray | None = None
) -> Callable[[], Any]:
    """A function that gives the expression's value, or stores it in `out`."""
    if not isinstance(expression, Apply):
        leaf = _leaf(expression, memory, dtype)
        return (lambda: leaf) if out is None else (lambda: np.copyto(out, leaf))
    places = {leaf: place for place, leaf in enumerate(leaves(expression))}
    given = [_leaf(leaf, memory, dtype) for leaf in places]
    steps: list[tuple[Callable[..., Any], list[int]]] = []

    def place_of(node: Expr) -> int:
        if node not in places:
            assert isinstance(node, Apply)
            operands = [place_of(operand) for operand in node.operands]
            steps.append((_function(node, dtype, out if node is expression else None), operands))
            places[node] = len(places)
        return places[node]

    place_of(expression)
    last_steps = {place: step for step in steps for place in step[1]}
    program = [(*step, [k for k in step[1] if last_steps[k] is step]) for step in steps]

    def evaluate() -> Any:
        values = given.copy()
        for function, operands, finished in program:
            values.append(function(*[values[place] for place in operands]))
            for place in finished:
                values[place] = None
        return values[-1]

    return evaluate


def _function(node: Apply, dtype: np.dtype[Any], out: HostArray | None) -> Callable[..., Any]:
    if node.function in (Function.WHERE, Function.ERF):
        plain: Any = np.where if node.function is Function.WHERE else partial(_erf, dtype)
        return plain if out is None else lambda *operands: np.copyto(out, plain(*operands))
    options = {} if node.function in _PREDICATES else {"dtype": dtype}
    return partial(getattr(np, node.function.name.lower()), out=out, **options)


def _erf(dtype: np.dtype[Any], x: Any) -> Any:
    """NumPy has none."""
    return np.fromiter(map(math.erf, np.ravel(x).tolist()), dtype).reshape(np.shape(x))


def _leaf(leaf: Expr, memory: Buffers, dtype: np.dtype[Any]) -> Any:
    match leaf:
        case Tensor():
            return view(leaf, memory)
        case Position(shape):
            return np.arange(math.prod(shape)).astype(dtype).reshape(shape)
        case Constant(value):
            return dtype.type(value)
    raise TypeError(f"unknown leaf {leaf}")
