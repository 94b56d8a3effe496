"""Pooling, by our own kernels: cuDNN rounds the number of windows down, and Caffe up."""

import numpy as np

from grouphead.backends.base import Buffers, Launch
from grouphead.backends.cuda.binders.loop_code import LoopCode
from grouphead.backends.cuda.binders.loops import widest_pack
from grouphead.backends.cuda.binders.strided import prepare_strided
from grouphead.backends.cuda.binders.walks import pack_windows
from grouphead.backends.cuda.gpu import Gpu, arguments_for, locate
from grouphead.backends.cuda.launching import (
    Kernel,
    blocks,
    c_type,
    element_count,
)
from grouphead.ir import ops
from grouphead.ir.frames import frame_of
from grouphead.ir.ops import PooledMap
from grouphead.ir.tensors import Tensor

_Pool = ops.PoolForward | ops.PoolBackward

_REGISTERS_HELD = 48
"""For a thread's channels. A window's pixels take up to 36 more."""


def bind_forward(gpu: Gpu, op: ops.PoolForward, memory: Buffers) -> Launch:
    geometry = op.geometry
    is_global = geometry.kernel == op.x.shape[2:] and not any(geometry.pad)
    if is_global and geometry.method == "mean" and op.y.shape[2:] == (1, 1) and op.x.is_contiguous:
        # With a thread for each plane, neighbours would read far apart.
        return prepare_strided(gpu, [ops.Reduce(op.y, op.x)], op.x.size // op.y.size)(memory)
    return _bind(gpu, op, "forward", op.x, op.y, memory)


def bind_backward(gpu: Gpu, op: ops.PoolBackward, memory: Buffers) -> Launch:
    return _bind(gpu, op, "backward", op.dy, op.dx, memory)


def bind_pooled_map(gpu: Gpu, op: PooledMap, memory: Buffers) -> Launch:
    pool, frame = op.pool, frame_of([op.source])
    assert frame is not None
    assert pool.choices is not None
    element_count(frame.size)
    code = LoopCode(frame, [op.source], pool=pool)
    packed = [tensor for _, tensor in op.operands() if tensor.size > 1]
    width = widest_pack(pool.y.shape[1], packed, memory)
    rows, columns = pool.geometry.kernel
    while width > 1 and (width * code.held > _REGISTERS_HELD or code.loading(width) > 4):
        width //= 2
    macros = {"WIDTH": width, "LANES": width, "ROWS": rows, "COLUMNS": columns}
    types = {"OUT": c_type(pool.y), "CHOICE": c_type(pool.choices)}
    kernel = Kernel.of("pooling.cu", "max_of_map", code.definitions, **macros, **types)
    return gpu.bind_kernel(
        kernel.including("windows.cuh"),
        (blocks(pool.y.size // width),),
        *arguments_for(code.parameters, memory),
        locate(pool.y, memory),
        element_count(pool.y.size // width),
        pack_windows(pool, width),
        locate(pool.choices, memory),
    )


def _bind(gpu: Gpu, op: _Pool, way: str, source: Tensor, out: Tensor, memory: Buffers) -> Launch:
    depth = out.shape[1] if op.channels_last else 1
    width = widest_pack(depth, [tensor for _, tensor in op.operands()], memory)
    types = {"SOURCE": c_type(source), "OUT": c_type(out), "CHOICE": c_type(op.choices or out)}
    choices = () if op.choices is None else (locate(op.choices, memory), np.int32(op.exposed))
    kernel = Kernel.of("pooling.cu", f"{op.geometry.method}_{way}", WIDTH=width, **types)
    return gpu.bind_kernel(
        kernel.including("windows.cuh"),
        (blocks(out.size // width),),
        locate(source, memory),
        locate(out, memory),
        element_count(out.size // width),
        pack_windows(op, width),
        *choices,
    )
