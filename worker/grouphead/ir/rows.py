"""Maps and sums that work row by row, as a normalisation or a softmax does."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from grouphead.ir.expressions import Constant, Expr, Position, Shaped, leaves, replace_leaves
from grouphead.ir.frames import extent
from grouphead.ir.ops import Map, Reduce
from grouphead.ir.shapes import Shape, contiguous_strides
from grouphead.ir.tensors import Dtype, Tensor

RowRole = Literal["full", "row", "column", "scalar"]


@dataclass(frozen=True)
class RowFrame:
    """A dense block of memory, seen as `rows` of one `length` in the order of its addresses.

    Each tensor is *full* and lies exactly so, or has a number for each *row* or for each *column*,
    or is a *scalar*. A position counts the columns. Members need not have the same shape.
    """

    rows: int
    length: int
    roles: dict[Shaped, RowRole] = field(default_factory=dict)

    def including(self, op: Map | Reduce) -> "RowFrame | None":
        """The frame with the op's tensors too, if it fits.

        A map writes a full tensor, or else works on rows' numbers alone. A sum is over full terms,
        and either starts a number for each row or is a true sum for each column.
        """
        shape = extent(op)
        is_full = math.prod(shape) == self.rows * self.length
        if not is_full and (isinstance(op, Reduce) or math.prod(shape) != self.rows):
            return None
        patterns = _patterns(op, self.length if is_full else 1)
        roles = dict(self.roles)
        for leaf in (op.out, *leaves(op.expression)):
            if isinstance(leaf, Shaped):
                strides = _strides(leaf, shape)
                role = next((role for role, each in patterns if each == strides), None)
                if not role or not _may_be(leaf, role) or roles.setdefault(leaf, role) != role:
                    return None
        if isinstance(op, Map):
            fits = op.out.storage.dtype is not Dtype.BIT
        elif roles[op.out] == "row":
            fits = not op.accumulate
        else:
            fits = roles[op.out] == "column" and not op.maximum
        return RowFrame(self.rows, self.length, roles) if fits else None

    def on_matrices(self, op: Map | Reduce) -> Map | Reduce:
        """A member, with views of two axes: the rows and the columns."""

        def matrix(leaf: Expr) -> Expr:
            if not isinstance(leaf, Shaped):
                return leaf
            role = self.roles[leaf]
            rows = self.rows if role in ("full", "row") else 1
            length = self.length if role in ("full", "column") else 1
            if isinstance(leaf, Tensor):
                return replace(leaf, shape=(rows, length), strides=(length, 1))
            return Position((rows, length))

        return _with_leaves(op, matrix)


def rows_of(op: Reduce) -> RowFrame | None:
    """The frame in which the sum has a result for each row, if there are several of both."""
    rows, size = op.out.size, math.prod(extent(op))
    frame = RowFrame(rows, size // rows).including(op) if 1 < rows < size else None
    return frame if frame and frame.roles[op.out] == "row" else None


def row_frame(members: Sequence[Map | Reduce]) -> RowFrame | None:
    """The frame of the first sum over rows, if all the members share it."""
    frame = next(filter(None, (rows_of(op) for op in members if isinstance(op, Reduce))), None)
    for op in members:
        frame = frame and frame.including(op)
    return frame


_OUTLINE_SHAPES: dict[RowRole, Shape] = {
    "full": (2, 3),
    "row": (2, 1),
    "column": (1, 3),
    "scalar": (1, 1),
}
_OUTLINE_ROLES = {shape: role for role, shape in _OUTLINE_SHAPES.items()}


def outline(
    members: Sequence[Map | Reduce], frame: RowFrame
) -> tuple[tuple[Map | Reduce, ...], dict[Expr, Tensor | Constant]]:
    """The members with placeholders for their tensors and constants, and what each stands for.

    It is all that a kernel's text depends on, and is equal for loops that differ only in lengths
    and addresses. Views of the same elements have one placeholder.
    """
    placeholders: dict[Hashable, Expr] = {}
    actual: dict[Expr, Tensor | Constant] = {}

    def stand_in(leaf: Expr) -> Expr:
        if not isinstance(leaf, Tensor | Constant):
            return Position(_OUTLINE_SHAPES["column"])
        if isinstance(leaf, Tensor):
            key: Hashable = leaf.storage, leaf.offset, frame.roles[leaf]
            new: Expr = _placeholder(len(actual), frame.roles[leaf], leaf.storage.dtype)
        else:
            # Unlike the numbers themselves, their texts tell zero from minus zero and match a NaN.
            key, new = repr(leaf.value), Constant(len(actual))
        actual.setdefault(placeholders.setdefault(key, new), leaf)
        return placeholders[key]

    return tuple(_with_leaves(op, stand_in) for op in members), actual


def _with_leaves(op: Map | Reduce, change: Callable[[Expr], Expr]) -> Map | Reduce:
    out = change(op.out)
    assert isinstance(out, Tensor)
    return replace(op, out=out, expression=replace_leaves(op.expression, change))


@functools.cache
def _placeholder(number: int, role: RowRole, dtype: Dtype) -> Tensor:
    return Tensor.new(f"operand{number}", _OUTLINE_SHAPES[role], dtype)


def role_of(placeholder: Shaped) -> RowRole:
    return _OUTLINE_ROLES[placeholder.shape]


@dataclass(frozen=True)
class Traversal:
    """The maps of a row's own numbers that can run next, and then one pass along the row."""

    before: list[Map] = field(default_factory=list)
    along: list[Map | Reduce] = field(default_factory=list)


def traversals(members: Sequence[Map | Reduce]) -> list[Traversal]:
    """Each member of an outline runs as soon as the row's sums that it needs are complete."""
    found: list[Traversal] = []
    ready: dict[Hashable, int] = {}
    for op in members:
        index = max((ready.get(tensor.storage, 0) for tensor in op.reads()), default=0)
        found += [Traversal()] * (index == len(found))
        if isinstance(op, Map) and role_of(op.out) == "row":
            found[index].before.append(op)
        else:
            found[index].along.append(op)
        ready[op.out.storage] = index + isinstance(op, Reduce)
    return found


def _patterns(op: Map | Reduce, length: int) -> list[tuple[RowRole, Shape]]:
    """Each role's strides over the op's extent, if the fastest axes there make rows this long."""
    shape = extent(op)
    size = math.prod(shape)
    leader = next((tensor for _, tensor in op.operands() if tensor.size == size), None)
    given = _strides(leader, shape) if leader else contiguous_strides(shape)
    full, row, column = ([0] * len(shape) for _ in range(3))
    stride, is_past_row = 1, length == 1
    for axis in sorted((a for a, n in enumerate(shape) if n > 1), key=given.__getitem__):
        full[axis] = stride
        if is_past_row:
            row[axis] = stride // length
        else:
            column[axis] = stride
        stride *= shape[axis]
        is_past_row = is_past_row or stride == length
    if not is_past_row:
        return []
    # In rows of one number, a tensor that is full is taken for the rows' own.
    roles: tuple[RowRole, ...] = ("row", "full", "column", "scalar")
    patterns = [*zip(roles, map(tuple, (row, full, column, [0] * len(shape))), strict=True)]
    return patterns[::3] if length == 1 else patterns


def _strides(leaf: Shaped, shape: Shape) -> Shape:
    """Along each axis of a shape to which the leaf broadcasts."""
    own = leaf.strides if isinstance(leaf, Tensor) else contiguous_strides(leaf.shape)
    moving = (stride if n > 1 else 0 for n, stride in zip(leaf.shape, own, strict=True))
    return (*[0] * (len(shape) - len(leaf.shape)), *moving)


def _may_be(leaf: Shaped, role: RowRole) -> bool:
    if isinstance(leaf, Position):
        return role == "column"
    assert isinstance(leaf, Tensor)
    return role == "full" or leaf.storage.dtype is not Dtype.BIT
