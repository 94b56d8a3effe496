"""Drops the copies that only rearrange a value for ops which take strides, such as products.

Readers look through a copy at its source, and writers put their result where it would be copied to.
So Slice, Reshape and Permute cost nothing around the products of an attention block.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from grouphead.compiler.program import Listing, Program
from grouphead.ir.frames import covers
from grouphead.ir.ops import Map, Op
from grouphead.ir.tensors import Storage, Tensor
from grouphead.ir.views import seen_through


def use_views(program: Program) -> Program:
    return _write_in_place(_read_in_place(program))


def _read_in_place(program: Program) -> Program:
    listing = Listing(program)
    dropped: dict[int, tuple[()]] = {}
    # From the last copy back, so that a chain of them goes link by link.
    for index, (out, source) in reversed(_copies(listing).items()):
        readers = listing.readers[out.storage]
        if not readers or listing.sole_writer(out) != index:
            continue
        if listing.changes([source], index, max(readers)):
            continue
        if changed := _moved(listing, readers, out, source):
            for reader, op in changed.items():
                listing.change_inputs(reader, op)
            listing.forget_reads(index)
            dropped[index] = ()
    return listing.rebuild(dropped)


def _write_in_place(program: Program) -> Program:
    listing = Listing(program)
    users: dict[Storage, set[int]] = defaultdict(set)
    written: dict[Storage, list[Tensor]] = defaultdict(list)
    for index, op in enumerate(listing.ops):
        for _, tensor in op.operands():
            users[tensor.storage].add(index)
        for tensor in op.writes():
            written[tensor.storage].append(tensor)
    dropped: dict[int, tuple[()]] = {}
    for index, (out, source) in _copies(listing).items():
        if not (covers(source) and listing.is_own(source) and listing.is_own(out)):
            continue
        if listing.changes([source], index, len(listing.ops)) or not _tile(written[out.storage]):
            continue
        if changed := _moved(listing, users[source.storage] - {index}, source, out):
            for user, op in changed.items():
                listing.ops[user] = op
            users[out.storage] = (users[out.storage] - {index}) | changed.keys()
            dropped[index] = ()
    return listing.rebuild(dropped)


def _copies(listing: Listing) -> dict[int, tuple[Tensor, Tensor]]:
    """The output and the source of each map that only moves elements to another storage."""
    return {
        index: (op.out, source)
        for index, op in enumerate(listing.ops)
        if isinstance(op, Map) and isinstance(source := op.expression, Tensor)
        if source.shape == op.out.shape and source.storage.dtype is op.out.storage.dtype
        if source.storage is not op.out.storage
    }


def _tile(pieces: list[Tensor]) -> bool:
    """Whether these writes to a storage reach each element once, as a Concat's do."""
    first, *others = pieces
    if not others:
        return True
    for axis, stride in enumerate(first.strides):
        end = 0
        for piece in sorted(pieces, key=lambda piece: piece.offset):
            if piece.strides != first.strides or piece.offset != end * stride:
                break
            if piece.narrow(axis, 0, 1).shape != first.narrow(axis, 0, 1).shape:
                break
            end += piece.shape[axis]
        else:
            if covers(first.narrow(axis, 0, end)):
                return True
    return False


def _moved(listing: Listing, users: Iterable[int], old: Tensor, new: Tensor) -> dict[int, Op]:
    """The ops, with `new` standing for all of `old`'s storage. None at all unless each can."""
    changed = {}
    for index in users:
        op, views = listing.ops[index], {}
        for name, tensor in op.operands():
            if tensor.storage is old.storage:
                # An op that refuses even the tensor that it has takes no views: skip the search.
                view = op.takes_view(name, tensor) and seen_through(tensor, old, new)
                if not view or not op.takes_view(name, view):
                    return {}
                views[tensor] = view
        changed[index] = _with_views(op, views)
    return changed


def _with_views(op: Op, views: Mapping[Tensor, Tensor]) -> Op:
    return op.with_tensors(lambda tensor: views.get(tensor, tensor))
