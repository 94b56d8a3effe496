"""For the scores of a language model, which are larger than all else and often of an odd width.

Their rows are padded, since tensor cores and vector accesses need each to start at a multiple of
16 bytes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from grouphead.compiler.passes.precision import (
    LEAST_MATRIX_SIDE,
    is_large_product,
)
from grouphead.compiler.program import Listing, Program
from grouphead.ir.expressions import (
    Constant,
    Expr,
    Position,
    Shaped,
    leaves,
    substitute,
    where,
)
from grouphead.ir.frames import extent
from grouphead.ir.ops import Map, MatMul, Op, Reduce
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Storage, Tensor

_ALIGNMENT = 8

_SIDES = ((("out", 0), ("a", 0)), (("out", 1), ("b", 1)), (("a", 1), ("b", 0)))
"""For each of a product's three lengths, the two operands that have it, and along which axis."""


def pad_rows(program: Program) -> Program:
    """Pads with zeros the rows that a large product makes, and all that is worked out from them."""
    listing = Listing(program)
    products = (op for op in listing.ops if isinstance(op, MatMul) and is_large_product(op))
    for rows in [op.out for op in products if op.out.shape[-1] % _ALIGNMENT]:
        if group := _group(listing, rows):
            padding = _Padding(listing, group, rows)
            users = sorted({index for each in group for index in listing.users(each)})
            program = listing.rebuild({index: [*padding.rewrite(index)] for index in users})
            listing = Listing(program)
    return program


def _group(listing: Listing, rows: Tensor) -> list[Storage]:
    """The storages that must be padded together, or none if an op could not take them so."""
    if len(rows.shape) != 2 or not listing.users(rows.storage):
        return []
    group = [rows.storage]
    for storage in group:
        for op in (listing.ops[index] for index in sorted(listing.users(storage))):
            if isinstance(op, MatMul) and all(len(x.shape) == 2 for _, x in op.operands()):
                views = [tensor for _, tensor in op.operands() if tensor.storage is storage]
                views = [each if each.is_contiguous else each.transpose() for each in views]
            elif isinstance(op, Map | Reduce) and _spans(op, rows):
                views = [tensor for _, tensor in op.operands() if tensor.size == rows.size]
            else:
                return []
            for view in views:
                is_whole = listing.is_own(view) and view.is_whole
                if not is_whole or view.shape[_last_axis(view.shape)] != rows.shape[1]:
                    return []
                group += [view.storage] * (view.storage not in group)
    return group


def _spans(op: Map | Reduce, rows: Tensor) -> bool:
    """Whether the op passes over all the rows, and all else that varies along them is a vector."""
    shape, length = extent(op), rows.shape[1]
    axis = _last_axis(shape)
    along = [x for x in (op.out, *leaves(op.expression)) if _runs_along(x, axis)]
    sizes = [(math.prod(x.shape), isinstance(x, Tensor)) for x in along if isinstance(x, Shaped)]
    return (
        math.prod(shape) == rows.size
        and shape[axis] == length
        and all(size == length or (is_tensor and size == rows.size) for size, is_tensor in sizes)
    )


def _last_axis(shape: Shape) -> int:
    """Of those longer than 1, counted from the end."""
    return next((-place for place in range(1, len(shape) + 1) if shape[-place] > 1), -1)


def _runs_along(leaf: Expr, axis: int) -> bool:
    return isinstance(leaf, Shaped) and len(leaf.shape) >= -axis and leaf.shape[axis] > 1


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], length, *shape[axis + 1 :])


def _first(tensor: Tensor, axis: int, length: int) -> Tensor:
    return tensor.narrow(axis % len(tensor.shape), 0, length)


class _Padding:
    """Rewrites the ops of one group, which must come in order."""

    def __init__(self, listing: Listing, group: Sequence[Storage], rows: Tensor) -> None:
        self._listing = listing
        count, self._length = rows.shape
        self._padded = self._length + -self._length % _ALIGNMENT
        self._twins = {each: replace(each, shape=(count, self._padded)) for each in group}
        self._copies: list[tuple[int, Tensor, int, Tensor]] = []

    def rewrite(self, index: int) -> Iterator[Op]:
        op = self._listing.ops[index]
        assert isinstance(op, Map | Reduce | MatMul)
        return self._product(index, op) if isinstance(op, MatMul) else self._loop(index, op)

    def _loop(self, index: int, op: Map | Reduce) -> Iterator[Op]:
        shape = extent(op)
        axis = _last_axis(shape)
        changes: dict[Expr, Expr] = {}
        for leaf in leaves(op.expression):
            if isinstance(leaf, Position) and _runs_along(leaf, axis):
                changes[leaf] = Position(_with_length(leaf.shape, axis, self._padded))
            elif isinstance(leaf, Tensor) and leaf.storage in self._twins:
                changes[leaf] = self._twin(leaf)
            elif isinstance(leaf, Tensor) and _runs_along(leaf, axis):
                changes[leaf], copying = self._copy(index, leaf, axis)
                yield from copying
        is_inside = Position((self._padded, *[1] * (-axis - 1))) < self._length
        filler = -math.inf if isinstance(op, Reduce) and op.maximum else 0
        op = replace(op, expression=where(is_inside, substitute(op.expression, changes), filler))
        if op.out.storage in self._twins:
            yield replace(op, out=self._twin(op.out))
        elif isinstance(op, Reduce) and _runs_along(op.out, axis):
            sums = Tensor.new("padded sums", _with_length(op.out.shape, axis, self._padded))
            yield replace(op, out=sums, accumulate=False)
            sums = _first(sums, axis, self._length)
            yield Map(op.out, op.out + sums if op.accumulate else sums)
        else:
            yield op

    def _product(self, index: int, op: MatMul) -> Iterator[Op]:
        given = {"out": op.out, "a": op.a, "b": op.b}
        ours = {
            name: 1 if x.is_contiguous else 0
            for name, x in given.items()
            if x.storage in self._twins
        }
        for name, axis in ours.items():
            given[name] = (
                self._twin(given[name]) if axis else self._twin(given[name].transpose()).transpose()
            )
        parts = [given]
        for side in _SIDES:
            others = [(name, axis) for name, axis in side if ours.get(name) != axis]
            if len(others) != 1:
                continue
            [(name, axis)] = others
            if name == "out":
                # A weight's gradient is not padded. So its odd end gets a product of its own, of
                # the least size that is still done in bfloat16.
                body = (self._length - LEAST_MATRIX_SIDE) // _ALIGNMENT * _ALIGNMENT
                cuts = [0, *[body] * (body >= LEAST_MATRIX_SIDE), self._length]
                parts = [
                    part
                    | {each: part[each].narrow(along, start, stop - start) for each, along in side}
                    for part in parts
                    for start, stop in pairwise(cuts)
                ]
            else:
                for part in parts:
                    part[name], copying = self._copy(index, part[name], axis - 2)
                    yield from copying
        for part in parts:
            yield replace(op, out=part["out"], a=part["a"], b=part["b"])

    def _twin(self, tensor: Tensor) -> Tensor:
        shape = _with_length(tensor.shape, _last_axis(tensor.shape), self._padded)
        return replace(Tensor.new("", shape), storage=self._twins[tensor.storage])

    def _copy(self, index: int, tensor: Tensor, axis: int) -> tuple[Tensor, list[Op]]:
        """The tensor padded along an axis, and the ops that make that if none has yet."""
        if len(tensor.shape) == 2 and not tensor.is_contiguous and tensor.transpose().is_contiguous:
            copy, copying = self._copy(index, tensor.transpose(), -3 - axis)
            return copy.transpose(), copying
        for made, original, along, copy in self._copies:
            if (original, along) == (tensor, axis) and self._is_intact(tensor, made, index):
                return copy, []
        shape = _with_length(tensor.shape, axis, self._padded)
        copy = Tensor.new(f"{tensor.storage.name}, padded", shape)
        self._copies.append((index, tensor, axis, copy))
        rest = copy.narrow(axis % len(shape), self._length, self._padded - self._length)
        return copy, [Map(_first(copy, axis, self._length), tensor), Map(rest, Constant(0))]

    def _is_intact(self, tensor: Tensor, since: int, until: int) -> bool:
        """User code may write to a blob between the passes, but not to weights."""
        listing = self._listing
        is_blob = not listing.is_own(tensor) and listing.memory_of(tensor) is tensor.storage
        is_exposed = is_blob and since < listing.backward_start <= until
        return not is_exposed and not listing.changes([tensor], since, until)
