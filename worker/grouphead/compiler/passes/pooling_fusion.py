"""Joins a max pooling to the map before it, and its gradient to the loops that read that.

The pooling's input and that input's gradient, which are its large tensors, are then never stored.
"""

from collections.abc import Mapping, Sequence

from grouphead.compiler.passes.inlining import is_cheap
from grouphead.compiler.program import Listing, Program
from grouphead.ir.frames import frame_of
from grouphead.ir.ops import (
    LONGEST_SIDE,
    MOST_OVERLAP,
    FusedLoop,
    Map,
    Op,
    PoolBackward,
    PooledMap,
    PoolForward,
    Reduce,
    UnpooledLoop,
)
from grouphead.ir.tensors import Dtype, Tensor

_MOST_VECTORS = 5
"""A `PooledMap` reads its vectors again for each window, and keeps them in registers."""

_MOST_READERS = 2

_Replacements = Mapping[int, Sequence[Op]]


def fuse_poolings(program: Program) -> Program:
    listing = Listing(program)
    replaced: dict[int, Sequence[Op]] = {}
    for index, op in enumerate(listing.ops):
        changes: _Replacements = {}
        if isinstance(op, PoolForward) and _suits(op, op.x, op.y):
            changes = _forward(listing, index, op)
        elif isinstance(op, PoolBackward) and _suits(op, op.dx, op.dy):
            changes = _backward(listing, index, op)
        if replaced.keys().isdisjoint(changes):
            replaced.update(changes)
    return listing.rebuild(replaced)


def _suits(op: PoolForward | PoolBackward, large: Tensor, small: Tensor) -> bool:
    """Where the pooling shrinks nothing, the work done again costs more than the trips saved."""
    has_bytes = op.choices is not None and op.choices.storage.dtype is Dtype.UINT8
    return has_bytes and op.channels_last and 2 * small.size <= large.size


def _forward(listing: Listing, index: int, pool: PoolForward) -> _Replacements:
    place = listing.sole_writer(pool.x)
    if place is None or listing.readers[pool.x.storage] != {index}:
        return {}
    source = listing.ops[place]
    if not isinstance(source, Map) or source.out != pool.x or not (frame := frame_of([source])):
        return {}
    roles = [frame.role(tensor) for tensor in source.reads()]
    fits = (
        max(pool.geometry.kernel) <= LONGEST_SIDE
        and is_cheap(source)
        and roles.count("full") == 1
        and roles.count("channel") <= _MOST_VECTORS
        and (frame.channels, frame.inner) in ((1, frame.size), (pool.x.shape[1], 1))
        and not listing.changes(source.reads(), place, index)
    )
    return {place: (), index: [PooledMap(source, pool)]} if fits else {}


def _backward(listing: Listing, index: int, pool: PoolBackward) -> _Replacements:
    readers = listing.readers[pool.dx.storage]
    sides = zip(pool.geometry.kernel, pool.geometry.stride, strict=True)
    if (
        listing.sole_writer(pool.dx) is None
        or not 0 < len(readers) <= _MOST_READERS
        or any(kernel > MOST_OVERLAP * stride for kernel, stride in sides)
        or listing.changes(pool.reads(), index, max(readers))
    ):
        return {}
    changes: dict[int, Sequence[Op]] = {index: ()}
    for place in readers:
        reader = listing.ops[place]
        loop = FusedLoop((reader,)) if isinstance(reader, Map | Reduce) else reader
        if not isinstance(loop, FusedLoop) or not _can_gather(loop, pool.dx):
            return {}
        changes[place] = [UnpooledLoop(pool, loop)]
    return changes


def _can_gather(loop: FusedLoop, dx: Tensor) -> bool:
    frame = frame_of(loop.body)
    return (
        frame is not None
        and frame.shape == dx.shape
        and all(tensor == dx for tensor in loop.reads() if tensor.storage is dx.storage)
        and not any(tensor.storage.is_integer for tensor in loop.writes())
    )
