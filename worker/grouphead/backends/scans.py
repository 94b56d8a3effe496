"""Unrolls a `Scan` into launches. Its product and its cell are each planned once."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from grouphead.backends.base import Buffers, Launch, Placer, buffer_of, in_order
from grouphead.ir.ops import FusedLoop, MatMul, Op, Scan
from grouphead.ir.tensors import Tensor

_Op = TypeVar("_Op", bound=Op)


def bind_steps(
    op: Scan,
    memory: Buffers,
    prepare_product: Callable[[MatMul], Placer],
    prepare_cell: Callable[[FusedLoop], Placer],
) -> Launch:
    parts = [
        _by_step(op.product, memory, prepare_product),
        _by_step(FusedLoop(op.cell), memory, prepare_cell),
    ]
    direction = -1 if op.reverse else 1
    steps = range(op.steps)[::direction]
    return in_order([place(step) for step in steps for place in parts[::direction]])


def _by_step(op: _Op, memory: Buffers, prepare: Callable[[_Op], Placer]) -> Callable[[int], Launch]:
    """Plans the op on matrices that each have a storage, whose buffer then moves with the step."""
    matrices = {
        tensor: Tensor(tensor.shape[1:], replace(tensor.storage), tensor.strides[1:])
        for _, tensor in op.operands()
    }
    place = prepare(op.with_tensors(matrices.__getitem__))
    moving = [
        (matrix.storage, buffer_of(x, memory)[x.offset :], x.strides[0] * (x.shape[0] > 1))
        for x, matrix in matrices.items()
    ]
    return lambda step: place({key: buffer[step * stride :] for key, buffer, stride in moving})
