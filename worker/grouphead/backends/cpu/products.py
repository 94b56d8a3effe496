"""Matrix products, on oneDNN."""

import functools

from grouphead.backends.base import Buffers, Launch, view
from grouphead.backends.cpu.engine import Engine
from grouphead.backends.cpu.library import UnsupportedError
from grouphead.ir import ops
from grouphead.ir.products import for_blas
from grouphead.ir.tensors import Tensor


def bind_matmul(engine: Engine, op: ops.MatMul, memory: Buffers) -> Launch:
    out, a, b = for_blas(op)
    if len(out.shape) == 2:
        (rows, inner), columns = a.shape, b.shape[1]
        (flip_a, pitch_a), (flip_b, pitch_b) = _orientation(a), _orientation(b)
        c, x, y = (view(tensor, memory).ctypes for tensor in (out, a, b))
        product = (flip_a, flip_b, rows, columns, inner, 1.0, x, pitch_a, y, pitch_b)
        sgemm = engine.library.dnnl_sgemm
        return functools.partial(sgemm, *product, op.accumulate, c, out.strides[0])
    raise UnsupportedError("sgemm takes one matrix at a time")


def _orientation(matrix: Tensor) -> tuple[bytes, int]:
    return (b"N" if matrix.strides[-1] == 1 else b"T"), max(matrix.strides[-2:])
