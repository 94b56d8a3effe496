"""Groups maps and sums that pass over the same memory, so that it is read once."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from grouphead.compiler.program import Listing, Program
from grouphead.ir.expressions import substitute
from grouphead.ir.frames import extent, fit_one_loop, frame_of
from grouphead.ir.ops import FusedLoop, LoopWithEpilogue, Map, Op, Reduce
from grouphead.ir.symbols import distinct

_MOST_MEMBERS = 6
_FARTHEST_MOVE = 8

_MOST_MEMBERS_WIDE = 10
_FARTHEST_MOVE_WIDE = 48
"""Enough to bring together the two normalisations that feed one residual sum."""

_Groups = Mapping[int, Sequence[Map | Reduce]]


def fuse_loops(program: Program, *, wide: bool = False) -> Program:
    """An op only ever moves earlier, so a layer's gradients are still complete when it ends.

    It joins the nearest group that it can. If `wide`, groups are larger, and it looks further for
    the one that already passes over most of its bytes.
    """
    listing = Listing(program)
    most = _MOST_MEMBERS_WIDE if wide else _MOST_MEMBERS
    groups: dict[int, list[Map | Reduce]] = {}
    moved: dict[int, int] = {}
    for index, op in enumerate(listing.ops):
        if not isinstance(op, Map | Reduce) or not fit_one_loop([op]):
            continue
        reach = _FARTHEST_MOVE_WIDE if wide and _costs_no_memory(listing, index) else _FARTHEST_MOVE
        places = (
            place
            for place in _reachable(listing, groups, moved, index, reach)
            if len(groups[place]) < most and _can_join(listing, groups[place], op)
        )
        if wide:
            # Of equals the earliest, so that what depends on this op can move up behind it.
            best = max(sorted(places), key=lambda p: _shared_bytes(groups[p], op), default=None)
        else:
            best = next(places, None)
        if best is None:
            groups[index] = [op]
        else:
            groups[best].append(op)
            moved[index] = best
    numbered: dict[int, dict[int, Map | Reduce]] = {}
    for index, place in moved.items():
        members = numbered.setdefault(place, {place: groups[place][0]})
        members[index] = groups[place][len(members)]
    loops: dict[int, Sequence[Op]] = dict.fromkeys(moved, ())
    for place, members in numbered.items():
        left = without_temporaries(listing, members)
        loops[place] = [FusedLoop(left)] if len(left) > 1 else left
    return listing.rebuild(loops)


def without_temporaries(
    listing: Listing, group: Mapping[int, Map | Reduce]
) -> tuple[Map | Reduce, ...]:
    """A map that only the group reads is written into its readers, and never stored."""
    members = dict(group)
    for index in group:
        op = members[index]
        if not isinstance(op, Map) or listing.sole_writer(op.out) != index:
            continue
        readers = listing.readers[op.out.storage]
        if not readers or not readers <= members.keys() - {index} or op.out.storage.is_integer:
            continue
        inputs = set(map(listing.memory_of, op.reads()))
        if any(listing.memory_of(each.out) in inputs for n, each in members.items() if n > index):
            continue
        changed = {
            n: replace(
                members[n], expression=substitute(members[n].expression, {op.out: op.expression})
            )
            for n in readers
        }
        if all(
            extent(new) == extent(members[n])
            and all(tensor.storage is not op.out.storage for tensor in new.reads())
            for n, new in changed.items()
        ):
            members |= changed
            del members[index]
    return tuple(members.values())


def _reachable(
    listing: Listing, groups: _Groups, moved: Mapping[int, int], index: int, reach: int
) -> Iterator[int]:
    """The groups, nearest first, up to which the op can move."""
    start = listing.backward_start if index >= listing.backward_start else 0
    for place in reversed(range(max(start, index - reach), index)):
        if place in groups:
            yield place
        passed = groups.get(place, () if place in moved else [listing.ops[place]])
        if any(listing.depend(each, listing.ops[index]) for each in passed):
            return


def _costs_no_memory(listing: Listing, index: int) -> bool:
    """Whether running early keeps nothing large alive longer, or frees as much in exchange."""
    op = listing.ops[index]
    if not isinstance(op, Map):
        return True
    return any(
        listing.is_own(tensor)
        and tensor.storage.nbytes >= op.out.storage.nbytes
        and max(listing.readers[tensor.storage]) == index
        for tensor in op.reads()
    )


def _shared_bytes(group: Sequence[Map | Reduce], op: Map | Reduce) -> int:
    theirs = {tensor for member in group for _, tensor in member.operands()}
    size = math.prod(extent(op))
    return sum(size * x.storage.bits // 8 for x in theirs & set(op.reads()) if x.size == size)


def _can_join(listing: Listing, group: Sequence[Map | Reduce], op: Map | Reduce) -> bool:
    if extent(group[0]) != extent(op) or not fit_one_loop([*group, op]):
        return False
    theirs = {tensor for member in group for _, tensor in member.operands()}
    ours = {tensor for _, tensor in op.operands()}
    for member, others in (*((member, ours) for member in group), (op, theirs)):
        out = member.out
        touching = {each for each in others if listing.memory_of(each) == listing.memory_of(out)}
        if touching - ({out} if isinstance(member, Map) else set()):
            return False
    return any(tensor.size == math.prod(extent(op)) for tensor in ours & theirs)


_LONGEST_EPILOGUE = 8


def fuse_epilogues(program: Program) -> Program:
    """Joins to each sum the maps of vectors that follow it, where a launch costs more than they do.

    A BatchNorm's moments and running statistics then come from the kernel that sums its input.
    """
    listing = Listing(program)
    replaced: dict[int, Sequence[Op]] = {}
    for index, op in enumerate(listing.ops):
        body = _members(op)
        sums = distinct(member.out.size for member in body if isinstance(member, Reduce))
        frame = frame_of(body) if sums else None
        if frame is None or sums != [frame.channels]:
            continue
        epilogue: tuple[Map | Reduce, ...] = ()
        stop = listing.backward_start if index < listing.backward_start else len(listing.ops)
        for later in range(index + 1, stop):
            maps = _members(listing.ops[later])
            if not maps or not _can_follow(listing, body, epilogue + maps, frame.channels):
                break
            epilogue += maps
            replaced[index], replaced[later] = (
                [LoopWithEpilogue(body + epilogue, len(epilogue))],
                (),
            )
    return listing.rebuild(replaced)


def _members(op: Op) -> tuple[Map | Reduce, ...]:
    return (
        op.members if isinstance(op, FusedLoop) else (op,) if isinstance(op, Map | Reduce) else ()
    )


def _can_follow(
    listing: Listing, body: Sequence[Op], epilogue: Sequence[Map | Reduce], channels: int
) -> bool:
    if len(epilogue) > _LONGEST_EPILOGUE or not all(_is_small(op, channels) for op in epilogue):
        return False
    touched = {listing.memory_of(tensor) for op in body for _, tensor in op.operands()}
    if any(listing.memory_of(op.out) in touched for op in epilogue):
        return False
    written = [tensor for op in (*body, *epilogue) for tensor in op.writes()]
    return all(
        (tensor.storage, tensor.offset, tensor.size) == (out.storage, out.offset, out.size)
        and tensor.size == op.out.size
        for op in epilogue
        for _, tensor in op.operands()
        for out in written
        if listing.memory_of(tensor) == listing.memory_of(out)
    )


def _is_small(op: Map | Reduce, channels: int) -> bool:
    """Whether the op maps scalars, or vectors that each have one number for a channel."""
    if not isinstance(op, Map) or op.out.size not in (1, channels):
        return False
    if any(tensor.storage.is_integer for _, tensor in op.operands()):
        return False
    frame = frame_of([op])
    return frame is not None and frame.channels == 1
