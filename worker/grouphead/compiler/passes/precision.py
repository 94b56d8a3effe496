"""Stores in bfloat16 what passes between products: convolutions, matrix products and attention.

A value is narrowed only if it both comes from one product and goes, element by element, into
another; or if products alone use it. So labels, indices, statistics and whatever leads only to a
loss stay float32, and so do running totals and all visible storages. A product gets a narrowed copy
of an operand that is not narrowed itself. The scores of a very wide softmax are narrowed too.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from grouphead.compiler.parameters import ParameterUse
from grouphead.compiler.passes.indices import holding_indices, index_operands, values
from grouphead.compiler.program import Listing, Program
from grouphead.ir import ops
from grouphead.ir.expressions import Apply, Expr, Function, leaves
from grouphead.ir.frames import extent, is_dense
from grouphead.ir.shapes import channels_last_strides
from grouphead.ir.tensors import Dtype, Storage, Tensor
from grouphead.ir.views import packed_strides

_CONVOLUTIONS = (ops.ConvForward, ops.ConvBackwardData, ops.ConvBackwardWeights)
_PRODUCTS = (*_CONVOLUTIONS, ops.MatMul, ops.AttentionOp)
_POOLINGS = (ops.PoolForward, ops.PoolBackward)

LEAST_MATRIX_SIDE = 256
"""Below this a product waits for memory, and narrowing its operands costs more than it saves."""

_MOST_CLASSES_EXACT = 1024
"""The scores of a softmax over more than this are narrowed."""


def use_bfloat16(program: Program) -> Program:
    listing = Listing(program)
    twins = {each: replace(each, dtype=Dtype.BFLOAT16) for each in _narrowed(program, listing)}
    listing.ops = [
        op.with_tensors(lambda each: replace(each, storage=twins.get(each.storage, each.storage)))
        for op in listing.ops
    ]
    copies = _Copies(program, listing)
    return listing.rebuild({index: copies.around(index) for index in range(len(listing.ops))})


def _narrowed(program: Program, listing: Listing) -> set[Storage]:
    between = _from_products(program, listing) & _into_products(listing)
    wanted, barred, used_otherwise = set(), holding_indices(listing.ops), set()
    barred |= _residual_streams(listing)
    for op in listing.ops:
        needed, allowed = _needed(op), _allowed(op)
        for name, tensor in op.operands():
            if name in needed:
                wanted.add(tensor.storage)
            elif name not in allowed:
                barred.add(tensor.storage)
            elif name not in op.outputs:
                used_otherwise.add(tensor.storage)
        if isinstance(op, _CONVOLUTIONS):
            between.update(tensor.storage for tensor in op.writes())
        # A running total would lose its small terms.
        barred |= {each.storage for each in op.writes()} & {each.storage for each in op.reads()}
    return ((between | (wanted - used_otherwise)) - barred) & set(program.own_storages())


def _needed(op: ops.Op) -> tuple[str, ...]:
    """The fields that must all be bfloat16 for the op to run at that precision."""
    if isinstance(op, _CONVOLUTIONS):
        return (*op.images, "weights", "bias")
    if isinstance(op, ops.AttentionOp):
        return op.heads
    return ("a", "b") if is_large_product(op) else ()


def is_large_product(op: ops.Op) -> bool:
    if not isinstance(op, ops.MatMul):
        return False
    return all(side >= LEAST_MATRIX_SIDE for side in (*op.a.shape[-2:], op.b.shape[-1]))


def _allowed(op: ops.Op) -> tuple[str, ...]:
    """The other fields that may be, each whatever the rest are."""
    if isinstance(op, _POOLINGS):
        return tuple(name for name in op.images if name != "choices")
    if isinstance(op, ops.Map):
        return ("out", "expression")
    if isinstance(op, ops.Reduce):
        return ("expression",)
    return ("out",) if isinstance(op, ops.MatMul) and _needed(op) else ()


def _residual_streams(listing: Listing) -> set[Storage]:
    """Forward's sums of branches that are added to in turn, and that no product reads.

    Each rounding of such a sum would stay in all the later ones. Where a product reads it, as in a
    convolutional net, float32 would cost a second copy of it.
    """
    sums: set[Storage] = set()
    terms: set[Storage] = set()
    for op in listing.ops[: listing.backward_start]:
        if isinstance(op, ops.Map):
            full = [each for each in _terms(op.expression) if _is_full(each, op.out.size)]
            if len(full) > 1:
                sums.add(op.out.storage)
                terms.update(each.storage for each in full if isinstance(each, Tensor))
    multiplied = (op for op in listing.ops if isinstance(op, _PRODUCTS))
    return (sums & terms) - {tensor.storage for op in multiplied for tensor in op.reads()}


def _terms(expression: Expr) -> list[Expr]:
    found: dict[Expr, bool] = {}
    unvisited = [expression]
    while unvisited:
        if (node := unvisited.pop()) not in found:
            found[node] = isinstance(node, Apply) and node.function is Function.ADD
            unvisited += node.operands if isinstance(node, Apply) and found[node] else ()
    return [node for node, is_sum in found.items() if not is_sum]


def _is_full(expression: Expr, size: int) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.size == size for leaf in leaves(expression))


def _from_products(program: Program, listing: Listing) -> set[Storage]:
    """All of whose elements follow from a product or from a gradient, and not through a sum."""
    found = {storage for storage, ref in program.blob_refs.items() if ref.part == "diff"}
    mixed: set[Storage] = set()
    for op in listing.ops:
        read = values(op.expression) if isinstance(op, ops.Map) else op.reads()
        sources = {each.storage for each in read if isinstance(each, Tensor)}
        if isinstance(op, _PRODUCTS) or (sources & found and not isinstance(op, ops.Reduce)):
            found |= {tensor.storage for tensor in op.writes()}.difference(index_operands(op))
        elif sources:
            mixed.update(tensor.storage for tensor in op.writes())
    return found - mixed


def _into_products(listing: Listing) -> set[Storage]:
    """What reaches a product of its own direction through maps and poolings, unbroadcast."""
    everywhere: set[Storage] = set()
    for direction in (listing.ops[: listing.backward_start], listing.ops[listing.backward_start :]):
        found: set[Storage] = set()
        for op in reversed(direction):
            written = {tensor.storage for tensor in op.writes()}
            if isinstance(op, _PRODUCTS) or _starts_wide_softmax(op):
                found.update(tensor.storage for tensor in op.reads())
            elif written & found:
                everywhere |= written & found
                if isinstance(op, _POOLINGS):
                    found.add((op.x if isinstance(op, ops.PoolForward) else op.dy).storage)
                elif isinstance(op, ops.Map):
                    found.update(each.storage for each in op.reads() if each.size == op.out.size)
            everywhere |= written & found
    return everywhere


def _starts_wide_softmax(op: ops.Op) -> bool:
    if not isinstance(op, ops.Reduce) or not op.maximum:
        return False
    return math.prod(extent(op)) > _MOST_CLASSES_EXACT * op.out.size


class _Copies:
    """Narrowed copies, each good until its original changes."""

    def __init__(self, program: Program, listing: Listing) -> None:
        self._listing = listing
        self._blobs = [
            each
            for each, ref in program.blob_refs.items()
            if not isinstance(ref.blob, ParameterUse)
        ]
        self._made: dict[Hashable, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def around(self, index: int) -> list[ops.Op]:
        """The op, between the copies that it needs. Ops must come in order."""
        if index == self._listing.backward_start:
            # User code may write to blobs between the passes. Weights are narrowed just once.
            for storage in self._blobs:
                self._made.pop(storage, None)
        op = self._listing.ops[index]
        before: list[ops.Op] = []
        results: dict[Tensor, Tensor] = {}
        changes = {}
        for name, tensor in op.operands():
            if name not in _needed(op) or tensor.storage.is_bfloat16:
                continue
            if name in op.outputs:
                changes[name] = results[tensor] = _twin(tensor)
            else:
                last = name == "weights" and isinstance(op, ops.ImageOp) and op.channels_last
                changes[name] = self._copy(tensor, last, before)
        for tensor in op.writes():
            self._made.pop(self._listing.memory_of(tensor), None)
        for tensor, twin in results.items():
            self._made[self._listing.memory_of(tensor)].append((tensor, twin))
        return [*before, replace(op, **changes), *map(ops.Map, results, results.values())]

    def _copy(self, tensor: Tensor, channels_last: bool, copying: list[ops.Op]) -> Tensor:
        twin = _twin(tensor)
        if channels_last:
            twin = replace(twin, strides=channels_last_strides(twin.shape))
        made = self._made[self._listing.memory_of(tensor)]
        for earlier, copy in made:
            if _serves(earlier, copy, tensor, twin):
                return replace(twin, storage=copy.storage)
        made.append((tensor, twin))
        copying.append(ops.Map(twin, tensor))
        return twin


def _twin(tensor: Tensor) -> Tensor:
    storage = Storage(f"{tensor.storage.name}, bfloat16", (tensor.size,), Dtype.BFLOAT16)
    strides = tensor.strides if is_dense(tensor) else packed_strides(tensor)
    return Tensor(tensor.shape, storage, strides)


def _serves(earlier: Tensor, copy: Tensor, tensor: Tensor, twin: Tensor) -> bool:
    """A copy that lies as its original does serves all dense views of that, transposed or not."""
    if earlier.offset != tensor.offset or earlier.size != tensor.size:
        return False
    if earlier.strides == copy.strides and tensor.strides == twin.strides:
        return True
    is_same_view = earlier.shape == tensor.shape and earlier.strides == tensor.strides
    return is_same_view and copy.strides == twin.strides
