"""Joins the maps and sums of a normalisation, or of a softmax, into one pass over its rows."""

from collections.abc import Sequence

from grouphead.compiler.passes.loop_fusion import without_temporaries
from grouphead.compiler.program import Listing, Program
from grouphead.ir.ops import Map, Op, Reduce, RowLoop
from grouphead.ir.rows import RowFrame, rows_of

_MOST_MEMBERS = 24
_MOST_FULL_TENSORS = 8
_MOST_COLUMN_SUMS = 3
"""These keep a row within a GPU's registers."""

_MOST_PASSED = 8
_LONGEST_LEAD = 3

_WIDEST_SHAPE = 1024
"""The length of the rows over their number. Threads do not share a row, so fewer would idle."""


def fuse_rows(program: Program) -> Program:
    """As in `fuse_loops`, an op only ever moves earlier."""
    listing = Listing(program)
    replaced: dict[int, Sequence[Op]] = {}
    for index, op in enumerate(listing.ops):
        if index in replaced or not isinstance(op, Reduce):
            continue
        frame = rows_of(op)
        if frame is None or frame.length > _WIDEST_SHAPE * frame.rows:
            continue
        # What makes the rows just before, such as a residual sum, may lead the group.
        for first in range(max(index - _LONGEST_LEAD, 0), index + 1):
            group = _group(listing, replaced, first, index, frame)
            if group:
                break
        if len(group) > 1 or (group and op.maximum):
            members = without_temporaries(listing, group)
            replaced |= dict.fromkeys(group, ()) | {first: [RowLoop(members)]}
    return listing.rebuild(replaced)


def _group(
    listing: Listing, replaced: dict[int, Sequence[Op]], first: int, seed: int, frame: RowFrame
) -> dict[int, Map | Reduce]:
    """The op at `first` and those that can move up to it. They must take in that at `seed`."""
    stop = listing.backward_start if first < listing.backward_start else len(listing.ops)
    group: dict[int, Map | Reduce] = {}
    passed: list[Op] = []
    for index in range(first, stop):
        op = listing.ops[index]
        if (
            index not in replaced
            and isinstance(op, Map | Reduce)
            and (wider := frame.including(op))
            and _can_join(listing, [*group.values()], op, wider)
            and not any(listing.depend(each, op) for each in passed)
        ):
            group[index], frame = op, wider
        elif index in (first, seed):
            return {}
        else:
            passed += replaced.get(index, [op])
        if len(passed) > _MOST_PASSED or len(group) == _MOST_MEMBERS:
            break
    return {index: frame.on_matrices(op) for index, op in group.items()} if seed in group else {}


def _can_join(
    listing: Listing, group: Sequence[Map | Reduce], op: Map | Reduce, frame: RowFrame
) -> bool:
    """Whether `RowLoop`'s rules still hold with the op, and it has something to gain there."""
    theirs = [tensor for member in group for _, tensor in member.operands()]
    if listing.memory_of(op.out) in map(listing.memory_of, theirs):
        return False
    for member in (*group, op):
        out, role = member.out, frame.roles[member.out]
        may_read = role == "full" or (role == "row" and member is not op)
        for name, tensor in op.operands():
            is_same = (tensor.storage, tensor.offset, frame.roles[tensor]) == (
                (out.storage, out.offset, role)
            )
            overlaps = name != "out" and listing.memory_of(tensor) == listing.memory_of(out)
            if overlaps and not (may_read and is_same):
                return False
    outputs = [frame.roles[member.out] for member in (*group, op)]
    full = {x.storage for x in (*theirs, *op.reads(), op.out) if frame.roles[x] == "full"}
    shared = {x.storage for x in theirs if frame.roles[x] in ("full", "row")}
    # Sums of rows that share nothing may all be needed by one map, which can then join them.
    are_only_sums = isinstance(op, Reduce) and set(outputs) == {"row"}
    return (
        (not group or are_only_sums or any(tensor.storage in shared for tensor in op.reads()))
        and outputs.count("column") <= _MOST_COLUMN_SUMS
        and len(full) <= _MOST_FULL_TENSORS
    )
