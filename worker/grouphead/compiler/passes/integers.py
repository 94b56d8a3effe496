"""Stores forward's decisions as integers: masks, random or not, and a pooling's choices."""

import math
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import replace

from grouphead.compiler.passes.indices import COMPARISONS
from grouphead.compiler.program import Listing, Program
from grouphead.ir.expressions import Apply, Constant, Expr, Function, leaves, nodes, substitute
from grouphead.ir.frames import covers, frame_of
from grouphead.ir.ops import Map, Op, PoolForward, Reduce, Uniform
from grouphead.ir.tensors import Dtype, Storage, Tensor

_LARGEST_WINDOW = 254
"""A byte also has to say that a window chose nothing, and that there is no window."""


def store_integers(program: Program) -> Program:
    return _keep_masks(_draw_masks(_choose_in_bytes(program)))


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


def _draw_masks(program: Program) -> Program:
    """Random numbers that are only compared with one constant are never stored, but the answers."""
    listing = Listing(program)
    for index, draw in enumerate(listing.ops):
        if not isinstance(draw, Uniform) or not listing.is_temporary(draw.out):
            continue
        uses = _uses_of_noise(listing, draw.out)
        thresholds = {each for use in uses.values() for each in use.values()} - {None}
        if len(thresholds) != 1 or not all(uses.values()):
            continue
        masks = {
            noise: replace(
                noise, dtype=_mask_type(listing, noise, is_drawn=noise is draw.out.storage)
            )
            for noise in uses
        }
        listing.ops[index] = _with_masks(replace(draw, at_least=thresholds.pop()), masks)
        for reader in {reader for use in uses.values() for reader in use}:
            listing.ops[reader] = _with_masks(listing.ops[reader], masks)
    return listing.rebuild({})


def _uses_of_noise(listing: Listing, noise: Tensor) -> dict[Storage, dict[int, float | None]]:
    """For the numbers and their copies in other layouts, the threshold that each reader has.

    A copy has none. If anything else is done with a storage, it is given no readers.
    """
    use: dict[int, float | None] = {}
    found = {noise.storage: use}
    for index in sorted(listing.readers[noise.storage]):
        op = listing.ops[index]
        views = [each for each in op.reads() if each.storage is noise.storage]
        if not isinstance(op, Map | Reduce) or not all(map(covers, views)):
            return {noise.storage: {}}
        if isinstance(op, Map) and op.expression in views and listing.sole_writer(op.out) == index:
            use[index] = None
            found |= _uses_of_noise(listing, op.out)
            continue
        tests = _tests(op.expression, {noise.storage})
        rest = substitute(op.expression, dict.fromkeys(tests, Constant(0)))
        if len(tests) != 1 or not set(views).isdisjoint(leaves(rest)):
            return {noise.storage: {}}
        [(_, use[index])] = tests.values()
    return found


def _tests(expression: Expr, noises: Container[Storage]) -> dict[Expr, tuple[Tensor, float]]:
    found: dict[Expr, tuple[Tensor, float]] = {}
    for node in nodes(expression):
        match node:
            case Apply(Function.GREATER_EQUAL, (Tensor() as noise, Constant(threshold))):
                if noise.storage in noises:
                    found[node] = noise, threshold
    return found


def _mask_type(listing: Listing, noise: Storage, is_drawn: bool) -> Dtype:
    """Only a pass over a whole frame reads bits."""

    def passes_over(op: Op) -> bool:
        assert isinstance(op, Map | Reduce)
        return (frame := frame_of([op])) is not None and frame.size == noise.size

    readers = (listing.ops[index] for index in listing.readers[noise])
    return Dtype.BIT if is_drawn and all(map(passes_over, readers)) else Dtype.UINT8


def _with_masks(op: Op, masks: Mapping[Storage, Storage]) -> Op:
    if isinstance(op, Map | Reduce):
        answers = {test: noise for test, (noise, _) in _tests(op.expression, masks).items()}
        op = replace(op, expression=substitute(op.expression, answers))
    return op.with_tensors(
        lambda each: replace(each, storage=masks.get(each.storage, each.storage))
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
        if isinstance(node, Apply) and node.function in COMPARISONS:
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
