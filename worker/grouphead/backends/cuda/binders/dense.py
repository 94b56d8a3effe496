"""Ops on plain matrices and flat buffers."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from grouphead.backends.base import Buffers, HostArray, Launch, in_order
from grouphead.backends.cuda.binders.loops import bind_loop
from grouphead.backends.cuda.cublas import Matrix
from grouphead.backends.cuda.gpu import Gpu, locate, pack_width
from grouphead.backends.cuda.launching import THREADS, Kernel, blocks, element_count
from grouphead.backends.scans import bind_steps
from grouphead.ir import ops
from grouphead.ir.products import for_blas
from grouphead.ir.tensors import Tensor

_TABLE_ALIGNMENT = 16
"""cuBLAS cannot see the addresses in a table when it picks a kernel, and may assume this much."""

_NUMBERS_PER_THREAD = 8

_PIECE = np.dtype([("start", "i8"), ("stop", "i8"), ("rate_multiplier", "f4"), ("decay", "f4")])
_PIECE_LENGTH = 16 * THREADS


def bind_matmul(gpu: Gpu, op: ops.MatMul, memory: Buffers) -> Launch:
    """One call: strided for one leading axis, and through tables of addresses for more."""
    stacks = for_blas(op)
    batch = stacks[0].shape[:-2]

    def bind(matrices: Sequence[Matrix], count: int) -> Launch:
        out, a, b = matrices
        tf32 = gpu.numerics.tf32
        return gpu.cublas.bind_product(out, a, b, op.accumulate, tf32=tf32, count=count)

    if len(batch) > 1:
        addresses = np.array([_addresses(each, memory) for each in stacks], np.uint64)
        if not (addresses % _TABLE_ALIGNMENT).any():
            tables = gpu.context.empty(addresses.size, np.uint64)
            gpu.transfers.upload(tables, addresses.reshape(-1))
            listed = zip(stacks, tables.reshape(addresses.shape), strict=True)
            return bind([_matrix(x, memory)._replace(table=t) for x, t in listed], math.prod(batch))
    if not batch:
        return bind([_matrix(each, memory) for each in stacks], 1)
    along = batch.index(max(batch))
    starts = np.ndindex(*batch[:along], 1, *batch[along + 1 :])
    return in_order(
        [bind([_strided(x, at, along, memory) for x in stacks], batch[along]) for at in starts]
    )


def bind_scan(gpu: Gpu, op: ops.Scan, memory: Buffers) -> Launch:
    prepare_cell = partial(bind_loop.prepare, gpu)
    return bind_steps(op, memory, lambda step: partial(bind_matmul, gpu, step), prepare_cell)


def _matrix(stack: Tensor, memory: Buffers) -> Matrix:
    (rows, columns), strides = stack.shape[-2:], stack.strides[-2:]
    return Matrix(locate(stack, memory), rows, columns, strides[1] != 1, max(strides))


def _strided(stack: Tensor, start: Sequence[int], along: int, memory: Buffers) -> Matrix:
    for axis, index in enumerate(start):
        if axis != along:
            stack = stack.narrow(axis, index, 1)
    return _matrix(stack, memory)._replace(stride=stack.strides[along])


def _addresses(stack: Tensor, memory: Buffers) -> HostArray:
    """Where each matrix starts."""
    buffer, batch = locate(stack, memory), stack.shape[:-2]
    offsets = np.dot(stack.strides[:-2], np.indices(batch).reshape(len(batch), -1))
    return np.asarray(buffer.data.ptr + offsets * buffer.itemsize)


def bind_uniform(gpu: Gpu, op: ops.Uniform, memory: Buffers) -> Launch:
    if op.at_least is not None:
        assert op.out.storage.is_integer
        return gpu.bind_kernel(
            Kernel("uniform.cu", "uniform_mask"),
            (blocks(op.out.size, THREADS * _NUMBERS_PER_THREAD),),
            locate(op.out, memory),
            element_count(op.out.size),
            locate(op.key, memory),
            np.uint64(op.stream),
            *map(np.uint32, (op.joined, op.out.storage.bits)),
            np.float32(op.at_least),
        )
    # A joined draw may begin anywhere among a thread's numbers.
    count = op.out.size + (_NUMBERS_PER_THREAD - 1 if op.joined else 0)
    return gpu.bind_kernel(
        Kernel("uniform.cu", "uniform"),
        (blocks(count, THREADS * _NUMBERS_PER_THREAD),),
        locate(op.out, memory),
        element_count(op.out.size),
        locate(op.key, memory),
        np.uint64(op.stream),
        np.uint32(op.joined),
    )


def bind_update(gpu: Gpu, op: ops.UpdateWeights, memory: Buffers) -> Launch:
    """One kernel for all the spans, with a block for each piece in a table on the device."""
    pieces = [
        (start, min(start + _PIECE_LENGTH, span.stop), span.rate_multiplier, span.decay)
        for span in op.spans
        for start in range(span.start, span.stop, _PIECE_LENGTH)
    ]
    if not pieces:
        return in_order([])
    table = gpu.context.empty(len(pieces) * _PIECE.itemsize, np.uint8)
    gpu.transfers.upload(table, np.array(pieces, _PIECE).view(np.uint8))
    # A rule with one history never touches the second pointer.
    flat = (op.weights, op.gradient, op.history, op.second_history or op.history.narrow(0, 0, 1))
    return gpu.bind_kernel(
        Kernel.of("update.cu", "update_weights", RULE=op.rule, HISTORIES=len(op.histories)),
        (len(pieces),),
        *(locate(tensor, memory) for tensor in (*flat, op.schedule, op.scale, op.halt)),
        table,
        *map(np.float32, (op.momentum, 1 - op.momentum, op.momentum2, 1 - op.momentum2)),
        np.int32(op.l1),
        np.int32(op.decoupled),
        np.int32(op.leaves_update),
        np.int32(pack_width(4, flat, memory) == 4),
    )
