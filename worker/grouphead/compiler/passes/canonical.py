"""Brings a program into the form that back ends and later passes rely on.

No tensor is empty, normalisation is spelt out as maps and sums, and a storage holds one value.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from grouphead.compiler.program import LayerOps, Listing, Program
from grouphead.ir.expressions import Apply, Constant, Function, Shaped, exp, leaves, maximum, sqrt
from grouphead.ir.ops import (
    Map,
    Normalize,
    NormalizeBackward,
    Op,
    PoolBackward,
    PoolForward,
    PoolGeometry,
    Reduce,
    SoftmaxForward,
)
from grouphead.ir.rows import rows_of
from grouphead.ir.tensors import Storage, Tensor


def drop_empty(program: Program) -> Program:
    """Takes tensors of no elements out of a program, so that back ends never meet one."""

    def clean(stages: tuple[LayerOps, ...]) -> tuple[LayerOps, ...]:
        return tuple(
            replace(stage, ops=tuple(kept for op in stage.ops for kept in _without_empty(op)))
            for stage in stages
        )

    return replace(program, forward=clean(program.forward), backward=clean(program.backward))


def _without_empty(op: Op) -> Iterator[Op]:
    operands = list(op.operands())
    shapes = [tensor.shape for _, tensor in operands]
    if isinstance(op, Reduce):
        shapes += [leaf.shape for leaf in leaves(op.expression) if isinstance(leaf, Shaped)]
    if all(0 not in shape for shape in shapes):
        yield op
    elif not op.adds_to_outputs:
        # What is left of such an op's outputs is a sum over nothing.
        outputs = (tensor for name, tensor in operands if name in op.outputs and tensor.size)
        yield from (Map(tensor, Constant(0)) for tensor in outputs)


_SAMPLES_PER_GUESS = 16


def decompose_normalization(program: Program) -> Program:
    """Spells normalisation out as maps and sums, which then fuse with their neighbours.

    So too a mean of each whole image, where other layers use the image as well, as a gate does.
    """
    listing = Listing(program)
    replaced: dict[int, Sequence[Op]] = {}
    for index, op in enumerate(listing.ops):
        if isinstance(op, Normalize | NormalizeBackward):
            replaced[index] = tuple(_forward(op) if isinstance(op, Normalize) else _backward(op))
        elif isinstance(op, Reduce) and op.accumulate and listing.is_own(op.out):
            # A loop over rows starts each of its sums afresh.
            fresh = Reduce(Tensor.new("more terms", op.out.shape), op.expression)
            if rows_of(fresh):
                replaced[index] = [fresh, Map(op.out, op.out + fresh.out)]
        elif isinstance(op, PoolForward) and _is_whole_mean(op.geometry, op.x):
            if any(index < each < listing.backward_start for each in listing.readers[op.x.storage]):
                replaced[index] = [Reduce(op.y, op.x * (1 / math.prod(op.geometry.kernel)))]
        elif isinstance(op, PoolBackward) and _is_whole_mean(op.geometry, op.dx):
            readers = (listing.ops[each] for each in listing.readers[op.dx.storage])
            if any(map(_is_addition, readers)):
                replaced[index] = [Map(op.dx, op.dy * (1 / math.prod(op.geometry.kernel)))]
    return listing.rebuild(replaced)


def _is_whole_mean(geometry: PoolGeometry, image: Tensor) -> bool:
    is_plain = geometry.method == "mean" and geometry.stride == (1, 1) and geometry.pad == (0, 0)
    return is_plain and geometry.kernel == image.shape[2:]


def _is_addition(op: Op) -> bool:
    match op:
        case Map(_, Apply(Function.ADD)):
            return True
    return False


def _forward(op: Normalize) -> Iterator[Op]:
    """Takes both moments in one pass, about a guess at the mean.

    The squares cancel by as much as the guess is off. The mean of a sixteenth of the values is
    never more than four deviations off, whatever they are, which costs four bits at most.
    """
    x, (mean, variance) = op.x, _moments(op)
    head = x.narrow(0, 0, -(-x.shape[0] // _SAMPLES_PER_GUESS))
    total, first, second = (Tensor.new(name, mean.shape) for name in ("total", "first", "second"))
    guess, share = total * (mean.size / head.size), mean.size / x.size
    yield Reduce(total, head)
    yield Reduce(first, x - guess)
    yield Reduce(second, (x - guess) * (x - guess))
    yield Map(mean, guess + first * share)
    yield Map(variance, maximum(second * share - (first * share) * (first * share), 0))
    yield Map(op.y, (x - mean) * (1 / sqrt(variance + op.eps)))


def _backward(op: NormalizeBackward) -> Iterator[Op]:
    mean, variance = _moments(op)
    total, overlap = (Tensor.new(name, mean.shape) for name in ("total", "overlap"))
    centred, spread, share = op.x - mean, variance + op.eps, mean.size / op.x.size
    yield Reduce(total, op.dy)
    yield Reduce(overlap, op.dy * centred)
    residue = op.dy - total * share - centred * (overlap * share / spread)
    yield Map(op.dx, residue * (1 / sqrt(spread)))


def _moments(op: Normalize | NormalizeBackward) -> tuple[Tensor, Tensor]:
    return op.mean.per_channel(op.x), op.variance.per_channel(op.x)


_FEWEST_SOFTMAX_ROWS = 256
"""With fewer, the back ends' own softmax is as quick, and has nothing to compile."""


def decompose_softmax(program: Program) -> Program:
    """Spells a softmax over the last axis out. It then fuses, and may be stored in bfloat16."""
    listing = Listing(program)
    return listing.rebuild(
        {
            index: tuple(_softmax(op))
            for index, op in enumerate(listing.ops)
            if isinstance(op, SoftmaxForward)
            and op.x.shape[2] == 1
            and op.x.shape[0] >= _FEWEST_SOFTMAX_ROWS
        }
    )


def _softmax(op: SoftmaxForward) -> Iterator[Op]:
    largest, total = (Tensor.new(name, (op.x.shape[0], 1, 1)) for name in ("largest", "total"))
    yield Reduce(largest, op.x, maximum=True)
    yield Reduce(total, exp(op.x - largest))
    yield Map(op.y, exp(op.x - largest) * (1 / total))


def separate_versions(program: Program) -> Program:
    """Gives each overwriting of a storage a new one, so that a storage stands for one value."""
    listing = Listing(program)
    written: set[Storage] = set()
    latest: dict[Storage, Storage] = {}

    def current(tensor: Tensor) -> Tensor:
        return replace(tensor, storage=latest.get(tensor.storage, tensor.storage))

    replaced: dict[int, list[Op]] = {}
    for index, op in enumerate(listing.ops):
        if any(tensor.storage in latest for _, tensor in op.operands()):
            replaced[index] = [op.with_tensors(current)]
        if isinstance(op, Map) and op.out.storage in written and op.out.is_whole:
            renamed = op.with_tensors(current)
            latest[op.out.storage] = replace(op.out.storage)
            replaced[index] = [replace(renamed, out=current(op.out))]
        written.update(tensor.storage for tensor in op.writes() if listing.is_own(tensor))
    return listing.rebuild(replaced)
