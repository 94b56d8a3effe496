"""Several ops as one kernel. Layers never emit these: the compiler's passes make them.

`PooledMap` and `UnpooledLoop` join a max pooling to a neighbour, so that the large image between
them is never stored. Only some back ends have those two. Their pooling is channels-last, and its
choices are hidden and are bytes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from grouphead.ir.ops.core import Map, Op, Reduce
from grouphead.ir.ops.images import PoolBackward, PoolForward
from grouphead.ir.tensors import Tensor

LONGEST_SIDE = 3
"""Of a `PooledMap`'s window, all of which a thread holds at once."""

MOST_OVERLAP = 2
"""Along each axis, the windows of an `UnpooledLoop` that may cover one pixel."""


@dataclass(frozen=True)
class Loop(Op):
    """Its members' results, as if they ran in order, from one pass over memory."""

    members: tuple[Map | Reduce, ...]

    def operands(self) -> Iterator[tuple[str, Tensor]]:
        return (operand for member in self.members for operand in member.operands())

    def reads(self) -> Iterator[Tensor]:
        return (tensor for member in self.members for tensor in member.reads())

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, members=tuple(each.with_tensors(change) for each in self.members))


@dataclass(frozen=True)
class RowLoop(Loop):
    """A loop that finishes each row before the next, so that members may read the row's own sums.

    They share a frame of rows (see `rows.py`), unless it has only one row or column. No member
    writes what an earlier one touched. A member's output is read only as the same elements in the
    same role: by later members, unless it holds the columns' sums, and by itself if it is full.
    """

    outputs = ("out",)


@dataclass(frozen=True)
class FusedLoop(Loop):
    """A loop that finishes each element before the next.

    Its members fit one loop (see `frames.py`). None touches the output of a `Reduce` among them,
    and all that touch the output of a `Map` do so through the same view.
    """

    outputs = ("out",)

    @property
    def body(self) -> tuple[Map | Reduce, ...]:
        """The members that pass over the frame."""
        return self.members


@dataclass(frozen=True)
class LoopWithEpilogue(FusedLoop):
    """A loop with a frame, whose last `epilogue` members are maps that run after its sums.

    Every sum has one number for each channel of the frame, and so has every tensor of those
    maps that is not a scalar. They may read the sums and each other's outputs, through views
    of the same elements, but the loop itself touches none of their outputs. Where there are
    several channels, a scalar that one of them writes is touched only by maps of scalars.
    """

    epilogue: int

    @property
    def body(self) -> tuple[Map | Reduce, ...]:
        return self.members[: len(self.members) - self.epilogue]


@dataclass(frozen=True)
class PooledMap(Op):
    """The pooling's results, as if `source` had first written its `x`.

    The map has a frame, in which it reads one full tensor, and any vectors are of channels.
    """

    outputs = ("y", "choices")
    source: Map
    pool: PoolForward

    @property
    def members(self) -> tuple[Op, ...]:
        return self.source, self.pool

    @property
    def unstored(self) -> Tensor:
        return self.pool.x

    def operands(self) -> Iterator[tuple[str, Tensor]]:
        return _stored(self)

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(
            self, source=self.source.with_tensors(change), pool=self.pool.with_tensors(change)
        )


@dataclass(frozen=True)
class UnpooledLoop(Op):
    """The loop's results, as if `pool` had first written its `dx`, which the loop reads in full.

    The loop writes no bits, and nothing that the pooling touches.
    """

    outputs = ("out",)
    pool: PoolBackward
    loop: FusedLoop

    @property
    def members(self) -> tuple[PoolBackward | Map | Reduce, ...]:
        return self.pool, *self.loop.members

    @property
    def unstored(self) -> Tensor:
        return self.pool.dx

    def operands(self) -> Iterator[tuple[str, Tensor]]:
        return _stored(self)

    def reads(self) -> Iterator[Tensor]:
        read = (tensor for member in self.members for tensor in member.reads())
        return (tensor for tensor in read if tensor.storage is not self.unstored.storage)

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(
            self, pool=self.pool.with_tensors(change), loop=self.loop.with_tensors(change)
        )


def _stored(op: PooledMap | UnpooledLoop) -> Iterator[tuple[str, Tensor]]:
    operands = (operand for member in op.members for operand in member.operands())
    return (each for each in operands if each[1].storage is not op.unstored.storage)
