"""Expressions, evaluated by NumPy's functions."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from grouphead.backends.base import Buffers, HostArray, Launch, Placer, Staged, in_order, view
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

_Functions = dict[Function, Callable[..., Any]]


@Staged
def bind_map(op: ops.Map) -> Placer:
    formula = _Formula(op.expression)

    def place(memory: Buffers) -> Launch:
        out = view(op.out, memory)
        return formula.bind(memory, out.dtype, out)

    return place


@Staged
def bind_reduce(op: ops.Reduce) -> Placer:
    formula, rank, kept = _Formula(op.expression), len(shape_of(op.expression)), op.out.shape
    axes = tuple(axis for axis in range(rank) if not kept or kept[axis] == 1)

    def place(memory: Buffers) -> Launch:
        out = view(op.out, memory)
        terms = formula.bind(memory, out.dtype)
        if op.maximum:
            return lambda: np.copyto(out, np.max(terms(), axis=axes).reshape(out.shape))

        def launch() -> None:
            # NumPy sums pairwise along one axis only, so a float32 total would drift over others.
            total = np.sum(terms(), axis=axes, dtype=np.float64).reshape(out.shape)
            out[...] = out + total if op.accumulate else total

        return launch

    return place


def bind_loop(op: ops.Loop, memory: Buffers) -> Launch:
    return in_order(
        [
            bind_map(member, memory) if isinstance(member, ops.Map) else bind_reduce(member, memory)
            for member in op.members
        ]
    )


class _Formula:
    """An expression as steps over a list that starts with its leaves.

    Each step has its function, its operands, and those of them that no later step needs.
    """

    def __init__(self, expression: Expr) -> None:
        self._leaves = leaves(expression)
        self._places = {leaf: place for place, leaf in enumerate(self._leaves)}
        self._steps: list[tuple[Function, list[int], list[int]]] = []
        self._add(expression)
        last_steps = {place: step for step in self._steps for place in step[1]}
        for place, step in last_steps.items():
            step[2].append(place)

    def bind(
        self, memory: Buffers, dtype: np.dtype[Any], out: HostArray | None = None
    ) -> Callable[[], Any]:
        """A function that gives the expression's value, or stores it in `out`."""
        given = [_leaf(leaf, memory, dtype) for leaf in self._leaves]
        if not self._steps:
            return (lambda: given[0]) if out is None else partial(np.copyto, out, given[0])
        return partial(self._evaluate, _functions(dtype), given, out)

    def _add(self, node: Expr) -> int:
        if (place := self._places.get(node)) is None:
            assert isinstance(node, Apply)
            self._steps.append((node.function, list(map(self._add, node.operands)), []))
            place = self._places[node] = len(self._places)
        return place

    def _evaluate(self, functions: _Functions, given: list[Any], out: HostArray | None) -> Any:
        values = given.copy()
        for function, operands, finished in self._steps[:-1]:
            values.append(functions[function](*[values[place] for place in operands]))
            for place in finished:
                values[place] = None
        function, operands, _ = self._steps[-1]
        return functions[function](*[values[place] for place in operands], out=out)


@cache
def _functions(dtype: np.dtype[Any]) -> _Functions:
    functions: _Functions = {
        Function.WHERE: partial(_storing, np.where),
        Function.ERF: partial(_storing, partial(_erf, dtype)),
    }
    for each in set(Function) - functions.keys():
        ufunc = getattr(np, each.name.lower())
        functions[each] = ufunc if each in _PREDICATES else partial(ufunc, dtype=dtype)
    return functions


def _storing(function: Callable[..., Any], *operands: Any, out: HostArray | None = None) -> Any:
    return function(*operands) if out is None else np.copyto(out, function(*operands))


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
