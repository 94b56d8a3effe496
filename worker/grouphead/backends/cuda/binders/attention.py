"""Attention: cuDNN's fused kernels where it has a plan, and otherwise products and a softmax.

Either way nothing of the scores' size outlives a launch. Dropout is drawn by our own generator, and
drawn again in backward: cuDNN's would tie a sample's numbers to its place in the shard.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from grouphead.backends.base import Array, Buffers, Launch, Placer, Staged, aligned, in_order
from grouphead.backends.cuda.binders.dense import bind_matmul, bind_uniform
from grouphead.backends.cuda.binders.elementwise import bind_map
from grouphead.backends.cuda.cudnn.attention import AttentionProblem, Operand
from grouphead.backends.cuda.cudnn.plans import POINTER_ALIGNMENT, ExecutionPlan
from grouphead.backends.cuda.gpu import Gpu, locate, memory_of
from grouphead.backends.cuda.launching import Kernel, ThreadTeams, c_type, element_count, structure
from grouphead.ir import ops
from grouphead.ir.expressions import equal, maximum, where
from grouphead.ir.tensors import Dtype, Storage, Tensor
from grouphead.ir.views import expanded, transposed

_VECTOR = POINTER_ALIGNMENT // 2
"""cuDNN moves this many bfloat16 at once, so each of its rows must start at a multiple."""

_TILE = 128
"""Unless told the lengths, cuDNN's backward pass may score the rest of a last tile as 0.

That gives NaN wherever a row's scores are all below about -89. Up to cuDNN 9.15 the Frontend tells
it by itself, but by a copy from host memory that is gone when a captured graph runs.
"""

_MOST_STORED_SCORES = 1 << 26
"""Products take 12 bytes for each, which is too much to spend only on saving a compilation."""

_LOWEST_BIAS = -(2.0**14)
"""cuDNN does not promise what it makes of a row of infinite or huge scores, so it gets none.

A finite bias is raised to this, and minus infinity to twice this. A query whose logarithmic sum
comes out nearer the latter has no key, and we zero its row.
"""


@dataclass(frozen=True)
class _Fused:
    """A call of cuDNN. Its operands are the tensors, the scalars and then the lengths."""

    plan: ExecutionPlan
    tensors: Sequence[Tensor]
    scalars: Sequence[float]
    lengths: Sequence[int]


@dataclass(frozen=True)
class _Softmax:
    """A kernel of attention.cu. Backward's also has `dweights` and `dproduct`."""

    scores: Tensor
    kept: Tensor | None
    weights: Tensor
    gradients: tuple[Tensor, ...] = ()

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [*filter(None, (self.scores, self.kept, self.weights)), *self.gradients]


_Step = ops.Map | ops.MatMul | ops.Uniform | _Softmax | _Fused


@Staged
def bind_attention(gpu: Gpu, op: ops.AttentionOp) -> Placer:
    steps = _steps(gpu, op)
    temporaries = _temporaries(op, steps)
    sizes = [each.reals for each in temporaries]
    # The scratch memory grows before any launch holds it, so forward shares backward's larger one.
    gpu.scratch(*sizes)

    def place(memory: Buffers) -> Launch:
        buffers = gpu.scratch(*sizes)
        placed = memory_of(op, memory) | dict(zip(temporaries, buffers, strict=True))
        return in_order([_bind_step(gpu, op, step, placed) for step in steps])

    return place


def attention_workspace(gpu: Gpu, program: Iterable[ops.Op]) -> int:
    """The bytes that attention takes beside these ops' own storages. Its launches share them."""
    scratch = workspace = 0
    for op in program:
        if isinstance(op, ops.AttentionOp):
            steps = _steps(gpu, op)
            scratch = max(scratch, sum(4 * aligned(x.reals) for x in _temporaries(op, steps)))
            plans = [step.plan for step in steps if isinstance(step, _Fused)]
            workspace = max([workspace, *(plan.workspace_bytes for plan in plans)])
    return scratch + workspace


def _steps(gpu: Gpu, op: ops.AttentionOp) -> list[_Step]:
    if isinstance(op, ops.AttentionBackward):
        # Only cuDNN's forward pass leaves the notes that its backward pass reads.
        is_possible = not op.dscores and _fused(gpu, op.forward())
        return (is_possible and _fused(gpu, op)) or list(_backward_products(op))
    return _fused(gpu, op) or list(_forward_products(op))


def _temporaries(op: ops.AttentionOp, steps: Sequence[_Step]) -> list[Storage]:
    given = {tensor.storage for _, tensor in op.operands()}
    used = (
        tensor.storage
        for step in steps
        for tensor in (
            [x for _, x in step.operands()] if isinstance(step, ops.Op) else step.tensors
        )
    )
    return [storage for storage in dict.fromkeys(used) if storage not in given]


def _bind_step(gpu: Gpu, op: ops.AttentionOp, step: _Step, memory: Buffers) -> Launch:
    match step:
        case ops.Map():
            return bind_map(gpu, step, memory)
        case ops.MatMul():
            return bind_matmul(gpu, step, memory)
        case ops.Uniform():
            return bind_uniform(gpu, step, memory)
        case _Softmax():
            return _bind_softmax(gpu, op, step, memory)
        case _Fused():
            buffers = [locate(each, memory) for each in step.tensors]
            buffers += [np.array(each, np.float32) for each in step.scalars]
            buffers += [_for_each_sample(gpu, op, each) for each in step.lengths]
            return gpu.cudnn.bind(step.plan, buffers)


def _for_each_sample(gpu: Gpu, op: ops.AttentionOp, length: int) -> Array:
    buffer = gpu.context.empty(op.query.shape[0], np.int32)
    gpu.transfers.upload(buffer, np.array(length, np.int32))
    return buffer


def _fused(gpu: Gpu, op: ops.AttentionOp) -> list[_Step] | None:
    """None unless cuDNN has a plan."""
    operands: dict[str, Tensor] = {name: getattr(op, name) for name in op.heads}
    if not _is_worth_compiling(gpu, op) or not all(map(_suits_cudnn, operands.values())):
        return None
    operands["notes"] = op.notes
    before: list[_Step] = []
    after: list[_Step] = []
    samples, _, queries, keys = op.scores_shape
    if op.bias:
        # cuDNN broadcasts a bias over samples and heads only.
        padded = (*op.bias.shape[:2], queries, keys + -keys % _VECTOR)
        operands["bias"] = Tensor.new("bias", padded, Dtype.BFLOAT16).narrow(3, 0, keys)
        finite = where(equal(op.bias, -math.inf), 2 * _LOWEST_BIAS, maximum(op.bias, _LOWEST_BIAS))
        before.append(ops.Map(operands["bias"], finite))
        has_no_key = op.notes < 1.5 * _LOWEST_BIAS
        if isinstance(op, ops.AttentionBackward):
            # Such a row's weights then come out as 0, and no power in it can overflow.
            operands["notes"] = Tensor.new("raised notes", op.notes.shape)
            before.append(ops.Map(operands["notes"], where(has_no_key, 0, op.notes)))
        else:
            after.append(ops.Map(op.out, where(has_no_key, 0, op.out)))
    scalars: dict[str, float] = {}
    if kept := _kept(op):
        operands["kept"] = Tensor.new("kept, bfloat16", kept.shape, Dtype.BFLOAT16)
        before += [op.draw_kept(kept), ops.Map(operands["kept"], kept)]
        share = 1 - op.dropout_ratio
        scalars = {"gain": 1 / share} | ({"share": share} if "dout" in operands else {})
    needs_lengths = "dout" in operands and (queries % _TILE or keys % _TILE)
    lengths = {"queries": queries, "keys": keys} if needs_lengths else {}
    ones = (1, 1, 1, 1)
    described = (
        *(
            Operand(name, x.shape, x.strides, "BFLOAT16" if x.storage.is_bfloat16 else "FLOAT")
            for name, x in operands.items()
        ),
        *(Operand(name, ones, ones, "FLOAT") for name in scalars),
        *(Operand(name, (samples, 1, 1, 1), ones, "INT32") for name in lengths),
    )
    problem = AttentionProblem(described, op.scale, op.causal, gpu.numerics.deterministic)
    if not (plan := gpu.cudnn.attention_plan(problem)):
        return None
    call = _Fused(plan, [*operands.values()], [*scalars.values()], [*lengths.values()])
    return [*before, call, *after]


def _is_worth_compiling(gpu: Gpu, op: ops.AttentionOp) -> bool:
    """cuDNN takes half a second over each new shape, so one that has not repeated does without.

    But a deterministic result may not depend on how often a shape has come.
    """
    is_large = math.prod(op.scores_shape) > _MOST_STORED_SCORES
    return gpu.times_plans or gpu.numerics.deterministic or is_large


def _suits_cudnn(heads: Tensor) -> bool:
    *pitches, step = heads.strides
    is_aligned = not any(each % _VECTOR for each in (heads.offset, heads.shape[3], *pitches))
    return heads.storage.is_bfloat16 and is_aligned and step == 1 and min(pitches) > 0


def _forward_products(op: ops.AttentionOp) -> Iterator[_Step]:
    scores, weights = _scores(op, "scores")
    if kept := _kept(op):
        yield op.draw_kept(kept)
    yield ops.MatMul(scores, op.query, transposed(op.key))
    yield _Softmax(scores, kept, weights)
    yield ops.MatMul(op.out, weights, op.value)


def _backward_products(op: ops.AttentionBackward) -> Iterator[_Step]:
    (scores, weights), (dweights, dproduct) = _scores(op, "scores"), _scores(op, "dweights")
    if kept := _kept(op):
        yield op.draw_kept(kept)
    yield ops.MatMul(scores, op.query, transposed(op.key))
    yield ops.MatMul(dweights, op.dout, transposed(op.value))
    yield _Softmax(scores, kept, weights, (dweights, dproduct))
    yield ops.MatMul(op.dvalue, transposed(weights), op.dout)
    yield ops.MatMul(op.dquery, dproduct, op.key)
    yield ops.MatMul(op.dkey, transposed(dproduct), op.query)


def _kept(op: ops.AttentionOp) -> Tensor | None:
    return Tensor.new("kept", op.scores_shape, Dtype.UINT8) if op.random_key else None


def _scores(op: ops.AttentionOp, name: str) -> tuple[Tensor, Tensor]:
    """Where a product's float32 result goes, and the next product's operand that is made of it."""
    result = Tensor.new(name, op.scores_shape)
    if op.query.storage.is_bfloat16:
        return result, Tensor.new(f"{name}, bfloat16", result.shape, Dtype.BFLOAT16)
    return result, result


def _bind_softmax(gpu: Gpu, op: ops.AttentionOp, step: _Softmax, memory: Buffers) -> Launch:
    _, heads, queries, keys = op.scores_shape
    rows = int(element_count(step.scores.size)) // keys
    teams = ThreadTeams.plan(rows, keys, adjacent=True)
    strides = expanded(op.bias, op.scores_shape).strides[:3] if op.bias else (0, 0, 0)
    flags = (op.bias is not None, op.causal, step.kept is not None)
    arguments = [
        # A kernel never touches the array that stands in for a missing one.
        *(locate(each or step.scores, memory) for each in (step.scores, op.bias)),
        locate(step.kept or step.scores, memory).view(np.uint8),
        *map(np.float32, (op.scale, 1 / (1 - op.dropout_ratio))),
        structure((rows, heads, queries, keys, *strides, *flags)),
        structure(teams),
        *(locate(each, memory) for each in (step.weights, *step.gradients)),
    ]
    name = "attention_weights"
    if isinstance(op, ops.AttentionBackward):
        name = "attention_gradients"
        arguments += [locate(op.dscores or step.scores, memory), np.uint32(op.dscores is not None)]
    kernel = Kernel.of("attention.cu", name, REAL=c_type(step.weights))
    return gpu.bind_kernel(kernel, (teams.blocks(rows),), *arguments)
