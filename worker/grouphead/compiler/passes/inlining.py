"""Computes a map's value where it is read: to move fewer bytes, or to keep fewer for backward."""

from collections import defaultdict
from dataclasses import replace

from grouphead.compiler.program import Listing, Program
from grouphead.ir.expressions import Apply, cost, functions, nodes, replace_leaves
from grouphead.ir.frames import extent, fit_one_loop, frame_of
from grouphead.ir.ops import Map, Op, Reduce, Uniform
from grouphead.ir.tensors import Storage, Tensor

_MOST_FUNCTIONS = 48
_MOST_TENSORS = 16
"""These two keep a kernel within its registers, and each op's share of the build time bounded."""

_MOST_READERS = 8

_COST_OF_A_PASS = 16
"""Reading or writing a tensor takes a CPU as long as this many additions, and a GPU longer."""


def inline_maps(program: Program) -> Program:
    """Computes a map where it is read, wherever that moves fewer bytes than storing it."""
    listing = Listing(program)
    dropped: dict[int, tuple[()]] = {}
    for index in range(len(listing.ops)):
        if (op := listing.definition(index)) is None:
            continue
        for reader, changed in _rewritten_readers(listing, index, op).items():
            listing.change_inputs(reader, changed)
        if not listing.readers[op.out.storage]:
            listing.forget_reads(index)
            dropped[index] = ()
    return listing.rebuild(dropped)


def is_cheap(op: Map) -> bool:
    """Whether computing the map again costs no more than the memory that it passes over."""
    return not _cost_again(op)


def _cost_again(op: Map, *readers: Op) -> int:
    """Of the map's transcendental functions, those that the readers do not compute anyway."""
    costly = {
        node
        for node in nodes(op.expression)
        if isinstance(node, Apply) and cost([node.function]) >= _COST_OF_A_PASS
    }
    for reader in readers if costly else ():
        assert isinstance(reader, Map | Reduce)
        costly.difference_update(nodes(reader.expression))
    return cost(node.function for node in costly)


def full_inputs(op: Op, size: int) -> set[Storage]:
    return {tensor.storage for tensor in op.reads() if tensor.size == size}


def _rewritten_readers(listing: Listing, index: int, op: Map) -> dict[int, Op]:
    readers = listing.readers[op.out.storage]
    intact = [each for each in readers if not listing.changes(op.reads(), index, each)]
    source = op.expression
    if isinstance(source, Tensor) and source.is_whole and source.shape == op.out.shape:
        return {each: redirected(listing.ops[each], op.out, source) for each in intact}
    if len(readers) > _MOST_READERS or not fit_one_loop([op]):
        return {}
    is_one_direction = len({each < listing.backward_start for each in (index, *readers)}) == 1
    is_moved = is_one_direction and len(readers) == 1
    changed = {each: new for each in intact if (new := inlined(listing.ops[each], op, is_moved))}
    costs = {each: _cost_again(op, listing.ops[each]) for each in changed}
    inputs = full_inputs(op, op.out.size)
    if len(changed) == len(readers):
        read_anyway = set().union(*(full_inputs(listing.ops[r], op.out.size) for r in readers))
        # This saves the map's write, and a read.
        is_quicker = sum(costs.values()) - _cost_again(op) < 2 * _COST_OF_A_PASS
        more_inputs = inputs - read_anyway if is_one_direction else inputs
        if is_moved or (is_quicker and len(more_inputs) <= 1):
            return changed
    # The value must be stored. But backward can do without it, if it reads the one input anyway.
    start = listing.backward_start
    if index < start and len(inputs) == 1 and listing.is_read_in_backward(inputs.pop()):
        return {each: new for each, new in changed.items() if each >= start and not costs[each]}
    return {}


def redirected(reader: Op, copy: Tensor, source: Tensor) -> Op:
    """The reader, with the source's storage in place of that of its copy."""

    def redirect(tensor: Tensor) -> Tensor:
        return replace(tensor, storage=source.storage) if tensor.storage is copy.storage else tensor

    return reader.with_tensors(redirect)


def inlined(reader: Op, op: Map, may_lose_frame: bool = False) -> Op | None:
    """The reader with the map's expression in place of its output, if one kernel can take that.

    A GPU has more ways to speed up an op with a frame, so only a sure saving is worth its loss.
    """
    if not isinstance(reader, Map | Reduce) or extent(reader) != op.out.shape:
        return None
    expression = replace_leaves(reader.expression, lambda x: op.expression if x == op.out else x)
    new = replace(reader, expression=expression)
    tensors = set(new.reads())
    is_small = len(tensors) <= _MOST_TENSORS and len([*functions(expression)]) <= _MOST_FUNCTIONS
    is_complete = all(tensor.storage is not op.out.storage for tensor in tensors)
    # A sum over a constant would lose the shape that it is summed over.
    keeps_shape = extent(new) == op.out.shape
    if not (is_small and is_complete and keeps_shape and fit_one_loop([new])):
        return None
    return new if may_lose_frame or frame_of([new]) or not frame_of([reader]) else None


def recompute_activations(program: Program) -> Program:
    """Computes cheap activations again in backward, so that forward need not keep them.

    Each is computed once, just before it is first needed. A chain of sums comes all at once.
    """
    listing = Listing(program)
    definitions = _recomputable(listing)
    copies: dict[Storage, Storage] = {}

    def copy_of(tensor: Tensor) -> Tensor:
        return replace(tensor, storage=copies.get(tensor.storage, tensor.storage))

    replaced: dict[int, list[Op]] = defaultdict(list)
    for index in range(listing.backward_start, len(listing.ops)):
        needed, unvisited = [], [listing.ops[index]]
        while unvisited:
            for storage in {tensor.storage for tensor in unvisited.pop().reads()}:
                if storage in definitions and storage not in copies:
                    copies[storage] = replace(storage, name=f"{storage.name}, again")
                    needed.append(definitions[storage])
                    unvisited.append(listing.ops[definitions[storage]])
        replaced[index] = [listing.ops[i].with_tensors(copy_of) for i in (*sorted(needed), index)]
    return listing.rebuild(replaced)


def _recomputable(listing: Listing) -> dict[Storage, int]:
    """Random draws, and maps that need nothing large but what backward has, or can compute."""
    found: dict[Storage, int] = {}
    for index in range(listing.backward_start):
        draw = listing.ops[index]
        if isinstance(draw, Uniform) and listing.is_temporary(draw.out):
            found[draw.out.storage] = index
        op = listing.definition(index)
        if op is None or not is_cheap(op) or not _is_activation(op):
            continue
        large = full_inputs(op, op.out.size)
        own = {tensor.storage for tensor in op.reads() if listing.is_own(tensor)} & large
        is_free = all(storage in found or listing.is_read_in_backward(storage) for storage in own)
        if is_free and not listing.changes(op.reads(), index, len(listing.ops)):
            found[op.out.storage] = index
    return found


def _is_activation(op: Map) -> bool:
    """Statistics and other vectors take next to no memory."""
    return op.out.size > max(op.out.shape, default=1)
