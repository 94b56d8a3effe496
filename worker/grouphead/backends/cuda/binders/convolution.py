"""Convolution: the pass itself, and the biases, sums and layouts that cuDNN leaves to us."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from grouphead.backends.base import (
    Array,
    Buffers,
    HostArray,
    Launch,
    Packable,
    Placer,
    Staged,
    in_order,
    place_in_order,
)
from grouphead.backends.cuda.binders.elementwise import bind_map, bind_reduce
from grouphead.backends.cuda.cudnn.plans import POINTER_ALIGNMENT, ConvProblem, ExecutionPlan
from grouphead.backends.cuda.cudnn.tuning import Finish
from grouphead.backends.cuda.gpu import Gpu, locator, memory_of
from grouphead.backends.cuda.launching import Kernel, ThreadTeams, blocks, divisor, structure
from grouphead.ir import ops
from grouphead.ir.expressions import clamp, maximum
from grouphead.ir.shapes import Shape, channels_last_strides, contiguous_strides
from grouphead.ir.tensors import Storage, Tensor

_Convolution = ops.ConvForward | ops.ConvBackwardData | ops.ConvBackwardWeights


@Staged
def bind_forward(gpu: Gpu, op: ops.ConvForward) -> Placer:
    if op.accumulate or op.ceiling is not None:
        return partial(_bind_with_map, gpu, op)
    return _with_arranged_weights(gpu, op, op.x, op.y, *filter(None, [op.bias]))


@Staged
def bind_backward_data(gpu: Gpu, op: ops.ConvBackwardData) -> Placer:
    return _with_arranged_weights(gpu, op, op.dy, op.dx)


@Staged
def bind_backward_weights(gpu: Gpu, op: ops.ConvBackwardWeights) -> Placer:
    # cuDNN can only overwrite its result, and gives it the type of the images.
    term, scratch = _in_scratch(gpu, op, _problem(gpu, op).shapes[2], op.dy)
    unpadded = term.narrow(1, 0, op.dweights.shape[1])
    steps = [
        _prepare_pass(gpu, op, (op.x, op.dy, term)),
        bind_map.prepare(gpu, ops.Map(op.dweights, op.dweights + unpadded)),
    ]
    if op.dbias is not None:
        add_to_bias = ops.Reduce(op.dbias.per_channel(op.dy), op.dy, accumulate=True)
        steps.append(bind_reduce.prepare(gpu, add_to_bias))
    place = place_in_order(steps)
    return lambda memory: place(memory_of(op, memory) | scratch)


def fixed_workspace(gpu: Gpu, program: Iterable[ops.Op]) -> int:
    """The bytes that these ops' plans take however few are free: none, unless deterministic."""
    if not gpu.numerics.deterministic:
        return 0
    plans = (gpu.cudnn.plan(_problem(gpu, op)) for op in program if isinstance(op, _Convolution))
    if size := max((plan.workspace_bytes for plan in plans if plan), default=0):
        # Then one buffer serves all of a job's segments, and no more is taken than was counted.
        gpu.cudnn.workspace.expect(size)
    return size


def _bind_with_map(gpu: Gpu, op: ops.ConvForward, memory: Buffers) -> Launch:
    """This saves nothing on a GPU, so the compiler leaves such a map by itself there."""
    storage = replace(op.y.storage, shape=op.y.shape)
    term = replace(op.y, storage=storage, offset=0)
    memory = memory_of(op, memory) | {storage: gpu.context.empty(storage.reals, np.float32)}
    result = op.y + term if op.accumulate else term
    if op.relu:
        result = maximum(result, 0) if op.ceiling is None else clamp(result, 0, op.ceiling)
    plain = replace(op, y=term, relu=False, accumulate=False, ceiling=None)
    finish = bind_map(gpu, ops.Map(op.y, result), memory)
    return in_order([bind_forward(gpu, plain, memory), finish])


def _prepare_finish(gpu: Gpu, op: ops.ConvForward) -> Finish:
    """Our own bias and ReLU. The buffers start with the result and, if there is one, the bias."""
    y, *bias = (
        Tensor(each.shape, replace(each.storage, shape=(each.size,)), each.strides)
        for each in filter(None, (op.y, op.bias))
    )
    biased = y + bias[0].per_channel(y) if bias else y
    place = bind_map.prepare(gpu, ops.Map(y, maximum(biased, 0) if op.relu else biased))
    storages = [each.storage for each in (y, *bias)]
    return lambda buffers: place(dict(zip(storages, buffers, strict=True)))


def _with_arranged_weights(
    gpu: Gpu, op: ops.ConvForward | ops.ConvBackwardData, source: Tensor, *results: Tensor
) -> Placer:
    """Given weights in another layout than the images, cuDNN would transpose the images."""
    given = op.weights
    if not op.channels_last or given.is_channels_last:
        return _prepare_pass(gpu, op, (source, given, *results))
    weights, scratch = _in_scratch(gpu, op, given.shape, given)
    arrange = bind_map.prepare(gpu, ops.Map(weights, given))
    convolve = _prepare_pass(gpu, op, (source, weights, *results))

    def place(memory: Buffers) -> Launch:
        if isinstance(constant := memory[given.storage], Packable):
            packed = constant.packed(
                (given.shape, given.strides, given.offset),
                weights.storage.reals,
                lambda plain, out: arrange({given.storage: plain, weights.storage: out}),
            )
            return convolve(memory_of(op, memory) | {weights.storage: packed})
        memory = memory_of(op, memory) | scratch
        return in_order([arrange(memory), convolve(memory)])

    return place


def _in_scratch(
    gpu: Gpu, op: _Convolution, shape: Shape, typed_as: Tensor
) -> tuple[Tensor, dict[Storage, Array]]:
    """Temporary weights in the images' layout, and their buffer."""
    strides = channels_last_strides if op.channels_last else contiguous_strides
    storage = Storage("weights", shape, typed_as.storage.dtype)
    return Tensor(shape, storage, strides(shape)), {storage: gpu.scratch(storage.reals)[0]}


def _problem(gpu: Gpu, op: _Convolution) -> ConvProblem:
    kind: Literal["fprop", "dgrad", "wgrad"]
    match op:
        case ops.ConvForward():
            kind, image, shapes = "fprop", op.x, (op.x.shape, op.weights.shape, op.y.shape)
        case ops.ConvBackwardData():
            kind, image, shapes = "dgrad", op.dy, (op.dy.shape, op.weights.shape, op.dx.shape)
        case ops.ConvBackwardWeights():
            outputs, _, *kernel = op.dweights.shape
            weights = (outputs, op.x.shape[1] // op.geometry.groups, *kernel)
            kind, image, shapes = "wgrad", op.x, (op.x.shape, op.dy.shape, weights)
    problem = ConvProblem(
        kind,
        op.geometry,
        shapes,
        op.channels_last,
        "bfloat16" if image.storage.is_bfloat16 else "tf32" if gpu.numerics.tf32 else "float32",
        gpu.numerics.deterministic,
    )
    # Asking for fusion could rule out the engines that are made for groups.
    if isinstance(op, ops.ConvForward) and op.geometry.groups == 1:
        return replace(problem, bias=op.bias is not None, relu=op.relu)
    return problem


def _prepare_pass(gpu: Gpu, op: _Convolution, tensors: Sequence[Tensor]) -> Placer:
    """The tensors are the two operands, the result, and any bias."""
    wanted, locators = _problem(gpu, op), list(map(locator, tensors))
    finish = None
    if isinstance(op, ops.ConvForward) and (op.bias or op.relu):
        finish = _prepare_finish(gpu, op)
    plans: dict[bool, ExecutionPlan | None] = {}

    def place(memory: Buffers) -> Launch:
        buffers, plan = [find(memory) for find in locators], None
        if _are_aligned(buffers[:3]):
            if (may_fuse := _are_aligned(buffers[3:])) not in plans:
                problem = wanted if may_fuse else wanted.unfused
                plans[may_fuse] = gpu.cudnn.plan(problem, finish, timed=gpu.times_plans)
            plan = plans[may_fuse]
        if plan and (finish is None or plan.problem != wanted.unfused):
            return gpu.cudnn.bind(plan, buffers)
        bare = gpu.cudnn.bind(plan, buffers[:3]) if plan else _bind_direct(gpu, wanted, buffers[:3])
        return in_order([bare, finish(buffers[2:])]) if finish else bare

    return place


def _are_aligned(buffers: Sequence[Array]) -> bool:
    return not any(buffer.data.ptr % POINTER_ALIGNMENT for buffer in buffers)


def _bind_direct(gpu: Gpu, problem: ConvProblem, buffers: list[Array]) -> Launch:
    """By our own slower kernels, for what cuDNN cannot take. It overwrites the last buffer."""
    axes = len(problem.geometry.stride)
    real = "bfloat16" if problem.precision == "bfloat16" else "float"
    kernel = Kernel.of("convolution.cu", f"conv_{problem.kind}", AXES=axes, REAL=real)
    first, second, result = problem.shapes
    x, weights, y = {
        "fprop": (first, second, result),
        "dgrad": (result, second, first),
        "wgrad": (first, result, second),
    }[problem.kind]
    geometry, results = _direct_geometry(problem, x, weights, y), math.prod(result)
    if problem.kind != "wgrad":
        return gpu.bind_kernel(kernel, (blocks(results),), *buffers, geometry)
    teams = ThreadTeams.plan(results, math.prod(y) // y[1], adjacent=True)
    return gpu.bind_kernel(kernel, (teams.blocks(results),), *buffers, geometry, structure(teams))


def _direct_geometry(problem: ConvProblem, x: Shape, weights: Shape, y: Shape) -> HostArray:
    """The kernels' `Geometry`."""
    geometry = problem.geometry
    words: list[int] = []
    for samples, channels, *pixels in (x, weights, y):
        words += [samples, *divisor(channels), *divisor(math.prod(pixels)), problem.channels_last]
    words.append(y[1] // geometry.groups)
    for axis in reversed(range(len(geometry.stride))):
        words += [word for shape in (x, y, weights) for word in divisor(shape[2 + axis])]
        words += [geometry.stride[axis], geometry.pad[axis], geometry.dilation[axis]]
    return structure(words)
