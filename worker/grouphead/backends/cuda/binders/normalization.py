"""Softmax, batch normalisation and local response normalisation."""

import math

import numpy as np

from grouphead.backends.base import Buffers, Launch, in_order
from grouphead.backends.cuda.binders.elementwise import bind_map
from grouphead.backends.cuda.binders.strided import prepare_strided
from grouphead.backends.cuda.gpu import Gpu, locate, memory_of
from grouphead.backends.cuda.launching import (
    Kernel,
    ThreadTeams,
    blocks,
    divisor,
    element_count,
    structure,
)
from grouphead.ir import ops
from grouphead.ir.expressions import Expr, sqrt
from grouphead.ir.ops import LrnBackward, LrnForward
from grouphead.ir.tensors import Tensor


def bind_softmax(gpu: Gpu, op: ops.SoftmaxForward, memory: Buffers) -> Launch:
    outer, classes, inner = op.x.shape
    rows = outer * inner
    teams = ThreadTeams.plan(rows, classes, adjacent=inner == 1)
    return gpu.bind_kernel(
        Kernel("softmax.cu", "softmax"),
        (teams.blocks(rows),),
        locate(op.x, memory),
        locate(op.y, memory),
        *map(np.uint32, (rows, classes, inner)),
        structure(teams),
    )


def bind_normalize(gpu: Gpu, op: ops.Normalize, memory: Buffers) -> Launch:
    mean, variance = op.mean.per_channel(op.x), op.variance.per_channel(op.x)
    # The variance takes a pass of its own: the mean of squares cancels badly far from zero.
    centred = op.x - mean
    return in_order(
        [
            _bind_mean(gpu, mean, op.x, op.x, memory),
            _bind_mean(gpu, variance, centred * centred, op.x, memory),
            bind_map(gpu, ops.Map(op.y, centred / sqrt(variance + op.eps)), memory),
        ]
    )


def bind_normalize_backward(gpu: Gpu, op: ops.NormalizeBackward, memory: Buffers) -> Launch:
    mean, variance = op.mean.per_channel(op.x), op.variance.per_channel(op.x)
    mean_dy, covariance = Tensor.new("mean dy", mean.shape), Tensor.new("covariance", mean.shape)
    # The reductions use the scratch memory themselves, so their results cannot lie there.
    memory = memory_of(op, memory)
    memory |= {each.storage: gpu.context.empty(each.size) for each in (mean_dy, covariance)}
    centred, spread = op.x - mean, variance + op.eps
    dx = (op.dy - mean_dy - centred * covariance / spread) / sqrt(spread)
    return in_order(
        [
            _bind_mean(gpu, mean_dy, op.dy, op.x, memory),
            _bind_mean(gpu, covariance, op.dy * centred, op.x, memory),
            bind_map(gpu, ops.Map(op.dx, dx), memory),
        ]
    )


def _bind_mean(gpu: Gpu, out: Tensor, terms: Expr, image: Tensor, memory: Buffers) -> Launch:
    return prepare_strided(gpu, [ops.Reduce(out, terms)], image.size // out.size)(memory)


def bind_lrn_forward(gpu: Gpu, op: LrnForward, memory: Buffers) -> Launch:
    return _bind_lrn(gpu, op, "lrn_forward", memory, op.rule.weight, op.rule.beta, op.rule.k)


def bind_lrn_backward(gpu: Gpu, op: LrnBackward, memory: Buffers) -> Launch:
    return _bind_lrn(gpu, op, "lrn_backward", memory, op.rule.weight, op.rule.beta)


def _bind_lrn(
    gpu: Gpu, op: LrnForward | LrnBackward, name: str, memory: Buffers, *constants: float
) -> Launch:
    inner = 1 if op.channels_last else math.prod(op.x.shape[2:])
    return gpu.bind_kernel(
        Kernel("local_response.cu", name),
        (blocks(op.x.size),),
        *(locate(getattr(op, image), memory) for image in op.images),
        element_count(op.x.size),
        structure([*divisor(op.x.shape[1]), *divisor(inner), op.rule.reach]),
        *map(np.float32, constants),
    )
