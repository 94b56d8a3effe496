"""Stores in bfloat16 what passes between products: convolutions and matrix multiplications.

A value is narrowed only if it both comes from one product and goes, element by element, into
another; or if products alone use it. So labels, indices, statistics and whatever leads only to a
loss stay float32, and so do all visible storages. A product gets a narrowed copy of an operand that
is not narrowed itself.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from grouphead.compiler.parameters import ParameterUse
from grouphead.compiler.passes.indices import holding_indices, values
from grouphead.compiler.program import Listing, Program
from grouphead.ir import ops
from grouphead.ir.frames import is_dense
from grouphead.ir.shapes import channels_last_strides
from grouphead.ir.tensors import Dtype, Storage, Tensor
from grouphead.ir.views import packed_strides

_CONVOLUTIONS = (ops.ConvForward, ops.ConvBackwardData, ops.ConvBackwardWeights)
_PRODUCTS = (*_CONVOLUTIONS, ops.MatMul)
_POOLINGS = (ops.PoolForward, ops.PoolBackward)

_LEAST_MATRIX_SIDE = 256
"""Below this a product waits for memory, and narrowing its operands costs more than it saves."""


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
    if isinstance(op, ops.MatMul) and min(*op.a.shape[-2:], op.b.shape[-1]) >= _LEAST_MATRIX_SIDE:
        return ("a", "b")
    return ()


def _allowed(op: ops.Op) -> tuple[str, ...]:
    """The other fields that may be, each whatever the rest are."""
    if isinstance(op, _POOLINGS):
        return tuple(name for name in op.images if name != "choices")
    if isinstance(op, ops.Map):
        return ("out", "expression")
    if isinstance(op, ops.Reduce):
        return ("expression",)
    return ("out",) if isinstance(op, ops.MatMul) and _needed(op) else ()


def _from_products(program: Program, listing: Listing) -> set[Storage]:
    """All of whose elements follow from a product or from a gradient, and not through a sum."""
    found = {storage for storage, ref in program.blob_refs.items() if ref.part == "diff"}
    mixed: set[Storage] = set()
    for op in listing.ops:
        read = values(op.expression) if isinstance(op, ops.Map) else op.reads()
        sources = {each.storage for each in read if isinstance(each, Tensor)}
        if isinstance(op, _PRODUCTS) or (sources & found and not isinstance(op, ops.Reduce)):
            found.update(tensor.storage for tensor in op.writes())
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
            if isinstance(op, _PRODUCTS):
                found.update(tensor.storage for tensor in op.reads())
            elif written & found:
                everywhere |= written & found
                if isinstance(op, _POOLINGS):
                    found.add((op.x if isinstance(op, ops.PoolForward) else op.dy).storage)
                elif isinstance(op, ops.Map):
                    found.update(each.storage for each in op.reads() if each.size == op.out.size)
            everywhere |= written & found
    return everywhere


class _Copies:
    """Narrowed copies, each good until its original changes."""

    def __init__(self, program: Program, listing: Listing) -> None:
        self._listing = listing
        self._blobs = [
            each
            for each, ref in program.blob_refs.items()
            if not isinstance(ref.blob, ParameterUse)
        ]
        self._made: dict[Hashable, dict[Hashable, Storage]] = defaultdict(dict)

    def around(self, index: int) -> list[ops.Op]:
        """The op, between the copies that it needs. Ops must come in order."""
        if index == self._listing.backward_start:
            # User code may write to blobs between the passes. Weights are narrowed just once.
            for storage in self._blobs:
                self._made.pop(storage, None)
        op = self._listing.ops[index]
        before: list[ops.Op] = []
        after: list[ops.Op] = []
        changes = {}
        for name, tensor in op.operands():
            if name not in _needed(op) or tensor.storage.is_bfloat16:
                continue
            if name in op.outputs:
                changes[name] = _twin(tensor)
                after.append(ops.Map(tensor, changes[name]))
            else:
                last = name == "weights" and isinstance(op, ops.ImageOp) and op.channels_last
                changes[name] = self._copy(tensor, last, before)
        for tensor in op.writes():
            self._made.pop(self._listing.memory_of(tensor), None)
        return [*before, replace(op, **changes), *after]

    def _copy(self, tensor: Tensor, channels_last: bool, copying: list[ops.Op]) -> Tensor:
        """One copy serves all views of the same elements, transposed or not."""
        twin = _twin(tensor)
        if channels_last:
            twin = replace(twin, strides=channels_last_strides(twin.shape))
        made = self._made[self._listing.memory_of(tensor)]
        extent = (
            tensor.size
            if is_dense(tensor)
            else tuple(sorted(zip(tensor.strides, tensor.shape, strict=True)))
        )
        key = (tensor.offset, extent, channels_last and tensor.shape)
        if key not in made:
            made[key] = twin.storage
            copying.append(ops.Map(twin, tensor))
        return replace(twin, storage=made[key])


def _twin(tensor: Tensor) -> Tensor:
    storage = Storage(f"{tensor.storage.name}, bfloat16", (tensor.size,), Dtype.BFLOAT16)
    strides = tensor.strides if is_dense(tensor) else packed_strides(tensor)
    return Tensor(tensor.shape, storage, strides)
