"""Pooling, where oneDNN's rules and Caffe's agree. A maximum's workspace lives in `choices`."""

import math
from collections.abc import Callable

import numpy as np

from grouphead.backends.base import Buffers, Launch, view
from grouphead.backends.cpu.engine import Engine, PrimitiveDescriptor, views
from grouphead.backends.cpu.jit import OpenMpPool
from grouphead.backends.cpu.library import ArgumentRole, Dims, Enumerator, UnsupportedError
from grouphead.backends.cpu.loops import bind_loop
from grouphead.backends.reference.pooling import spread_nans
from grouphead.ir import ops
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Tensor


def bind_forward(engine: Engine, op: ops.PoolForward, memory: Buffers) -> Launch:
    plan, _ = _plans(engine, op, op.x, op.y)
    tensors = {ArgumentRole.SRC: op.x, ArgumentRole.DST: op.y, ArgumentRole.WORKSPACE: op.choices}
    pool = plan.bind(views(tensors, memory))
    if op.geometry.method == "mean":
        return pool
    x, y, add_up = view(op.x, memory), view(op.y, memory), _bind_total(engine, op.x, memory)

    def maximum() -> None:
        pool()
        # oneDNN passes over a NaN.
        if math.isnan(add_up()):
            spread_nans(op.geometry, x, y)

    return maximum


def bind_backward(engine: Engine, op: ops.PoolBackward, memory: Buffers) -> Launch:
    _, plan = _plans(engine, op, op.dx, op.dy)
    tensors = {
        ArgumentRole.DIFF_SRC: op.dx,
        ArgumentRole.DIFF_DST: op.dy,
        ArgumentRole.WORKSPACE: op.choices,
    }
    return plan.bind(views(tensors, memory))


def _bind_total(engine: Engine, x: Tensor, memory: Buffers) -> Callable[[], float]:
    """A sum, on all threads if the tensor is large."""
    total, value = Tensor.new("total", ()), np.zeros(1, np.float32)
    buffers = {x.storage: memory[x.storage], total.storage: value}
    try:
        add = bind_loop(OpenMpPool(engine.library), [ops.Reduce(total, x)], buffers)
    except UnsupportedError:
        return view(x, memory).sum

    def add_up() -> float:
        add()
        return value.item()

    return add_up


def _plans(
    engine: Engine, op: ops.PoolForward | ops.PoolBackward, x: Tensor, y: Tensor
) -> tuple[PrimitiveDescriptor, PrimitiveDescriptor]:
    """Both passes or neither, since NumPy and oneDNN cannot read each other's choices."""
    if op.exposed:
        raise UnsupportedError("oneDNN does not number its choices as Caffe does")
    geometry = op.geometry
    far_pad = _far_pad(geometry, x.shape, y.shape)
    window = (geometry.stride, geometry.kernel, (), geometry.pad, far_pad)
    problem = (
        _algorithm(geometry, far_pad),
        engine.layout(x),
        engine.layout(y),
        *(Dims(*values) for values in window),
    )
    forward = engine.plan("pooling_forward", Enumerator.FORWARD_TRAINING, *problem)
    if forward.size(ArgumentRole.WORKSPACE) > y.size:
        raise UnsupportedError("oneDNN's workspace does not fit in the choices")
    return forward, engine.plan("pooling_backward", *problem, forward.handle)


def _far_pad(geometry: ops.PoolGeometry, x: Shape, y: Shape) -> Shape:
    """How far the last window reaches below the image, and to the right of it."""
    reaches = []
    axes = zip(geometry.kernel, geometry.stride, geometry.pad, x[2:], y[2:], strict=True)
    for kernel, stride, pad, length, count in axes:
        last = (count - 1) * stride - pad
        if pad >= kernel or last >= length:
            raise UnsupportedError("oneDNN has no empty windows")
        if last + stride + kernel <= length:
            raise UnsupportedError("oneDNN leaves out no window that fits")
        reaches.append(max(0, last + kernel - length))
    return tuple(reaches)


def _algorithm(geometry: ops.PoolGeometry, far_pad: Shape) -> Enumerator:
    if geometry.method == "max":
        return Enumerator.POOLING_MAX
    if not any(geometry.pad):
        return Enumerator.POOLING_AVG_EXCLUDE_PADDING
    if all(far <= pad for far, pad in zip(far_pad, geometry.pad, strict=True)):
        return Enumerator.POOLING_AVG_INCLUDE_PADDING
    raise UnsupportedError("Caffe's mean counts the padding but not the overhang")
