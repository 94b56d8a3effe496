"""Stores as integers what backward needs of forward's decisions: masks, and a pooling's choices."""

import math
from collections import defaultdict
from dataclasses import replace

from grouphead.compiler.program import Listing, Program
from grouphead.ir.expressions import Apply, Constant, Expr, Function, nodes, substitute
from grouphead.ir.frames import frame_of
from grouphead.ir.ops import Map, Op, PoolForward, Reduce
from grouphead.ir.tensors import Dtype, Storage, Tensor

_COMPARISONS = {Function.GREATER, Function.GREATER_EQUAL, Function.EQUAL, Function.NOT_EQUAL}

_LARGEST_WINDOW = 254
"""A byte also has to say that a window chose nothing, and that there is no window."""


def store_integers(program: Program) -> Program:
    return _keep_masks(_choose_in_bytes(program))


def _choose_in_bytes(program: Program) -> Program:
    listing = Listing(program)
    twins = {
        op.notes.storage: replace(op.notes.storage, dtype=Dtype.UINT8)
        for op in listing.ops
        if isinstance(op, PoolForward)
        and op.notes
        and math.prod(op.geometry.kernel) <= _LARGEST_WINDOW
    }

    def twin(tensor: Tensor) -> Tensor:
        return replace(tensor, storage=twins.get(tensor.storage, tensor.storage))

    return listing.rebuild(
        {
            index: [op.with_tensors(twin)]
            for index, op in enumerate(listing.ops)
            if any(tensor.storage in twins for _, tensor in op.operands())
        }
    )


def _keep_masks(program: Program) -> Program:
    """Where backward only compares a value with a constant, the value's map keeps the answers."""
    listing = Listing(program)
    masks: dict[Expr, Tensor] = {}
    added: dict[int, list[Op]] = defaultdict(list)
    for index in range(listing.backward_start, len(listing.ops)):
        for value, comparisons in _comparisons(listing.ops[index]).items():
            op, writer = listing.ops[index], listing.sole_writer(value)
            assert isinstance(op, Map | Reduce)
            if writer is None or not _can_keep_mask(listing.ops[writer], value):
                continue
            wanted = {each: masks.get(each) or _new_mask(value) for each in comparisons}
            op = replace(op, expression=substitute(op.expression, wanted))
            if all(tensor.storage is not value.storage for tensor in op.reads()):
                listing.change_inputs(index, op)
                added[writer] += [
                    Map(mask, each) for each, mask in wanted.items() if each not in masks
                ]
                masks |= wanted
    return listing.rebuild({index: [listing.ops[index], *maps] for index, maps in added.items()})


def _comparisons(op: Op) -> dict[Tensor, list[Expr]]:
    """For each full tensor of a map or a sum, its comparisons with constants."""
    found: dict[Tensor, list[Expr]] = defaultdict(list)
    if not isinstance(op, Map | Reduce) or (frame := frame_of([op])) is None:
        return found
    for node in nodes(op.expression):
        if isinstance(node, Apply) and node.function in _COMPARISONS:
            match node.operands:
                case (Tensor() as value, Constant()) | (Constant(), Tensor() as value):
                    if frame.role(value) == "full":
                        found[value].append(node)
    return found


def _can_keep_mask(writer: Op, value: Tensor) -> bool:
    """Whether the mask can come from the value's own pass over memory, a byte to a thread."""
    if not isinstance(writer, Map) or writer.out != value or (frame := frame_of([writer])) is None:
        return False
    return (frame.channels if frame.inner == 1 else frame.inner) % 8 == 0


def _new_mask(value: Tensor) -> Tensor:
    storage = Storage(f"{value.storage.name}, mask", value.storage.shape, Dtype.BIT)
    return replace(value, storage=storage)
