"""Has a 1 x 1 convolution add its input's gradient to the one that another branch has left.

Channels-last, such a convolution is a matrix product, and a product can add to its output. That
alone would only move a read from a map into the product. So it is done where the map that took the
sum then has one large input, and need not be stored: its readers compute it. In a chain of residual
blocks that is every second one, because the next product needs a stored gradient to add to.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from grouphead.compiler.passes.inlining import full_inputs, inlined, is_cheap, redirected
from grouphead.compiler.program import Listing, Program
from grouphead.ir.expressions import Apply, Expr, Function, leaves, nodes, substitute
from grouphead.ir.ops import ConvBackwardData, Map, MatMul, Op
from grouphead.ir.tensors import Storage, Tensor


def accumulate_gradients(program: Program) -> Program:
    listing = Listing(program)
    replaced: dict[int, Sequence[Op]] = {}
    # The listing does not know of the new writes.
    added_at: dict[Storage, int] = {}
    for index in range(listing.backward_start, len(listing.ops)):
        op = listing.ops[index]
        if not isinstance(op, Map) or listing.sole_writer(op.out) is None or not is_cheap(op):
            continue
        for node, total, place in _candidates(listing, index, op):
            convolution = listing.ops[place]
            assert isinstance(convolution, ConvBackwardData)
            if any(added_at.get(each.storage, 0) > place for _, each in convolution.operands()):
                continue
            rest = replace(op, expression=substitute(op.expression, {node: total}))
            if readers := _readers_without(listing, index, rest):
                for reader, changed in readers.items():
                    listing.change_inputs(reader, changed)
                listing.forget_reads(index)
                replaced[place], replaced[index] = (), [_as_product(convolution, total)]
                added_at[total.storage] = index
                break
    return listing.rebuild(replaced)


def _candidates(listing: Listing, index: int, op: Map) -> Iterator[tuple[Expr, Tensor, int]]:
    """Each sum of two gradients that die here: the one to add to, and who writes the other."""
    for node in nodes(op.expression):
        match node:
            case Apply(Function.ADD, (Tensor() as first, Tensor() as second)):
                others = leaves(substitute(op.expression, {node: op.out}))
                elsewhere = {each.storage for each in others if isinstance(each, Tensor)}
                if first.storage is second.storage or elsewhere & {first.storage, second.storage}:
                    continue
                for total, term in ((first, second), (second, first)):
                    place = listing.sole_writer(term)
                    if (
                        place is not None
                        and _is_product(listing.ops[place], term)
                        and listing.readers[term.storage] == {index}
                        and not listing.changes(listing.ops[place].reads(), place, index)
                        and _is_like(total, term)
                        and _can_overwrite(listing, total, index)
                    ):
                        yield node, total, place


def _is_product(op: Op, dx: Tensor) -> bool:
    if not isinstance(op, ConvBackwardData) or op.dx != dx or not op.channels_last:
        return False
    steps = (*op.weights.shape[2:], *op.geometry.stride, op.geometry.groups)
    return max(steps) == 1 and not any(op.geometry.pad)


def _is_like(first: Tensor, second: Tensor) -> bool:
    is_same_view = replace(first, storage=second.storage) == second
    return is_same_view and first.storage.bits == second.storage.bits


def _can_overwrite(listing: Listing, tensor: Tensor, index: int) -> bool:
    """What forward saved may be needed by a second backward pass."""
    writer = listing.sole_writer(tensor)
    is_of_backward = writer is not None and writer >= listing.backward_start
    return is_of_backward and max(listing.readers[tensor.storage]) == index


def _readers_without(listing: Listing, index: int, op: Map) -> dict[int, Op]:
    """All the readers of the map, changed to do without it. Empty if that cannot be, or costs."""
    readers = {each: listing.ops[each] for each in listing.readers[op.out.storage]}
    if not readers or listing.changes(op.reads(), index, max(readers)):
        return {}
    source = op.expression
    if isinstance(source, Tensor) and _is_like(source, op.out):
        return {each: redirected(reader, op.out, source) for each, reader in readers.items()}
    if sum(not storage.is_integer for storage in full_inputs(op, op.out.size)) > 1:
        return {}
    changed = {each: new for each, reader in readers.items() if (new := inlined(reader, op))}
    return changed if len(changed) == len(readers) else {}


def _as_product(op: ConvBackwardData, total: Tensor) -> MatMul:
    def by_pixel(image: Tensor) -> Tensor:
        channels = image.shape[1]
        return replace(image, shape=(image.size // channels, channels), strides=(channels, 1))

    weights = op.weights.reshape(op.weights.shape[0], math.prod(op.weights.shape[1:]))
    return MatMul(by_pixel(total), by_pixel(op.dy), weights, accumulate=True)
