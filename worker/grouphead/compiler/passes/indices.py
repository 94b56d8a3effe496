"""Keeps ids, labels, indices and positions exact.

Expressions compute in float32, which holds every whole number up to 2**24, and bfloat16 only those
up to 256.
"""

import math
from collections.abc import Iterator, Sequence

from grouphead.ir import ops
from grouphead.ir.expressions import Apply, Constant, Expr, Function, Position, leaves, nodes
from grouphead.ir.tensors import Storage, Tensor

MOST_PLACES = 2**24
"""A larger index rounds to this or more, and so never to that of a wrong place."""

COMPARISONS = {Function.GREATER, Function.GREATER_EQUAL, Function.EQUAL, Function.NOT_EQUAL}

_CUTS = (Function.TRUNC, Function.FLOOR)

_INDEX_FIELDS = {"indices", "choices", "images", "rows", "columns", "labels"}


def places_numbered(op: ops.Op) -> int:
    """Among how many places the op's indices or positions must choose."""
    match op:
        case ops.Map() | ops.Reduce():
            positions = (each for each in leaves(op.expression) if isinstance(each, Position))
            return max((math.prod(each.shape) for each in positions), default=0)
        case ops.Gather() | ops.TopK():
            return op.x.shape[1]
        case ops.ScatterAdd():
            return op.y.shape[1]
        case ops.RegionMax() | ops.PoolForward(exposed=True):
            return math.prod(op.x.shape[2:])
    return 0


def holding_indices(listed: Sequence[ops.Op]) -> set[Storage]:
    """The storages whose values come from an index or a position, or go on to be used as one."""
    made: set[Storage] = set()
    for op in listed:
        made.update(index_operands(op))
        # What is weighted by positions, as an interpolation is, is no position.
        sources = [each for each in _passed_on(op) if not isinstance(each, Constant)]
        if sources and all(isinstance(x, Position) or _is_in(x, made) for x in sources):
            made.update(tensor.storage for tensor in op.writes())
    used: set[Storage] = set()
    for op in reversed(listed):
        used.update(index_operands(op))
        sources = [*_matched(op)]
        # A pooling's choices are positions, and are not made of its input.
        if used.intersection(tensor.storage for tensor in op.writes()).difference(
            index_operands(op)
        ):
            sources += _passed_on(op)
        used.update(each.storage for each in sources if isinstance(each, Tensor))
    return made | used


def values(expression: Expr) -> Iterator[Expr]:
    """The leaves whose sizes reach the result, unlike those that are only compared or tested."""
    seen, unvisited = set(), [expression]
    while unvisited:
        if not isinstance(node := unvisited.pop(), Apply):
            yield node
        elif node.function not in COMPARISONS and node not in seen:
            seen.add(node)
            unvisited += node.operands[node.function is Function.WHERE :]


def _is_in(leaf: Expr, storages: set[Storage]) -> bool:
    return isinstance(leaf, Tensor) and leaf.storage in storages


def index_operands(op: ops.Op) -> Iterator[Storage]:
    """Those that the op reads or writes as indices, which it says by the names of their fields."""
    return (tensor.storage for name, tensor in op.operands() if name in _INDEX_FIELDS)


def _passed_on(op: ops.Op) -> Iterator[Expr]:
    """What the op's outputs may be made of. No index survives a product."""
    if isinstance(op, ops.Map | ops.Reduce):
        yield from values(op.expression)
    elif isinstance(op, ops.Gather | ops.ScatterAdd | ops.PoolForward | ops.TopK):
        yield op.x


def _matched(op: ops.Op) -> Iterator[Expr]:
    """What the op cuts to a whole number, or tests for equality. Rounding keeps a zero."""
    for node in nodes(op.expression) if isinstance(op, ops.Map | ops.Reduce) else ():
        if not isinstance(node, Apply):
            continue
        is_test = node.function in (Function.EQUAL, Function.NOT_EQUAL)
        if node.function in _CUTS or (is_test and Constant(0) not in node.operands):
            for operand in node.operands:
                yield from values(operand)
