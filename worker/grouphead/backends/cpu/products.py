"""Matrix products, on oneDNN's matmul primitive or its sgemm.

sgemm generates no code for a new shape, and is a little quicker on large matrices. But it takes one
product at a time, and first copies all of `b`, which few rows of `a` do not repay.
"""

import functools
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from grouphead.backends.base import Buffers, Launch, Packable, Placer, in_order, view
from grouphead.backends.cpu.engine import Attributes, Engine, views
from grouphead.backends.cpu.jit import OpenMpPool
from grouphead.backends.cpu.library import ArgumentRole, Dims, UnsupportedError
from grouphead.backends.cpu.loops import prepare_loop
from grouphead.backends.scans import bind_steps
from grouphead.ir import ops
from grouphead.ir.products import for_blas
from grouphead.ir.tensors import Tensor

_FEW_ROWS = range(2, 64)
"""For a single row, sgemm has a kernel that copies nothing."""

_PACKED_ROWS = range(2, 256)
"""With more, a packed copy of constant weights saves too little time to be worth its memory."""


def bind_matmul(engine: Engine, op: ops.MatMul, memory: Buffers) -> Launch:
    op = ops.MatMul(*for_blas(op), op.accumulate)
    if len(op.out.shape) > 2:
        return _bind_primitive(engine, op, memory)
    if isinstance(constant := memory[op.b.storage], Packable) and op.out.shape[0] in _PACKED_ROWS:
        with suppress(UnsupportedError):
            return _bind_packed(engine, op, memory, constant)
    if op.out.shape[0] in _FEW_ROWS:
        with suppress(UnsupportedError):
            return _bind_primitive(engine, op, memory)
    (rows, inner), columns = op.a.shape, op.b.shape[1]
    (flip_a, pitch_a), (flip_b, pitch_b) = _orientation(op.a), _orientation(op.b)
    out, a, b = (view(tensor, memory).ctypes for tensor in (op.out, op.a, op.b))
    product = (flip_a, flip_b, rows, columns, inner, 1.0, a, pitch_a, b, pitch_b, op.accumulate)
    return functools.partial(engine.library.dnnl_sgemm, *product, out, op.out.strides[0])


def _orientation(matrix: Tensor) -> tuple[bytes, int]:
    return (b"N" if matrix.strides[1] == 1 else b"T"), max(matrix.strides)


def _bind_primitive(engine: Engine, op: ops.MatMul, memory: Buffers) -> Launch:
    a, b = _unrepeated(op.a), _unrepeated(op.b)
    batches = zip(op.out.shape[:-2], a.shape, b.shape, strict=False)
    if len(op.out.shape) > len(Dims()) or any(length > max(given) for length, *given in batches):
        raise UnsupportedError("the batch has too many axes, or one that only the output has")
    if not all(map(_is_nested, (op.out, a, b))):
        raise UnsupportedError("oneDNN takes no axes that interleave")
    layouts = (engine.layout(a), engine.layout(b), None, engine.layout(op.out))
    plan = engine.plan("matmul", *layouts, attributes=Attributes(add=op.accumulate))
    tensors = {ArgumentRole.SRC: a, ArgumentRole.WEIGHTS: b, ArgumentRole.DST: op.out}
    return plan.bind(views(tensors, memory))


def _bind_packed(engine: Engine, op: ops.MatMul, memory: Buffers, constant: Packable) -> Launch:
    layouts = (engine.layout(op.a), engine.any_layout(op.b.shape), None, engine.layout(op.out))
    plan = engine.plan("matmul", *layouts, attributes=Attributes(add=op.accumulate))
    arrays = views({ArgumentRole.SRC: op.a, ArgumentRole.DST: op.out}, memory)
    return plan.bind({**arrays, ArgumentRole.WEIGHTS: plan.packed(op.b, constant)})


def bind_scan(engine: Engine, op: ops.Scan, memory: Buffers) -> Launch:
    """The weights are packed once for all the steps."""
    out, a, b = for_blas(replace(op.product, a=op.product.a.narrow(0, 0, 1)))
    layouts = (engine.layout(a), engine.any_layout(b.shape), None, engine.layout(out))
    plan = engine.plan("matmul", *layouts)
    packed = engine.staging.take(plan.size(ArgumentRole.WEIGHTS))
    reorder = engine.reorder(engine.layout(b), plan.layout(ArgumentRole.WEIGHTS))
    pack = reorder.bind({ArgumentRole.SRC: view(b, memory), ArgumentRole.DST: packed})

    def prepare_product(step: ops.MatMul) -> Placer:
        tensors = {ArgumentRole.SRC: step.a, ArgumentRole.DST: step.out}
        return lambda moved: plan.bind({**views(tensors, moved), ArgumentRole.WEIGHTS: packed})

    def prepare_cell(cell: ops.FusedLoop) -> Placer:
        return prepare_loop(OpenMpPool(engine.library), cell.members, fewest=1)

    return in_order([pack, bind_steps(op, memory, prepare_product, prepare_cell)])


def _is_nested(stack: Tensor) -> bool:
    axes = sorted(axis for axis in zip(stack.strides, stack.shape, strict=True) if axis[1] > 1)
    return all(stride * length <= outer for (stride, length), (outer, _) in pairwise(axes))


def _unrepeated(stack: Tensor) -> Tensor:
    """oneDNN broadcasts an axis of length 1, and not one of stride 0."""
    for axis, stride in enumerate(stack.strides):
        if not stride:
            stack = stack.narrow(axis, 0, 1)
    return stack
