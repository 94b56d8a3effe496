"""From a product of any two tensors to `MatMul`, and from there to what a BLAS is told."""

import math
from collections.abc import Generator, Iterator
from dataclasses import replace

from grouphead.ir.ops import Map, MatMul, Op
from grouphead.ir.shapes import Shape, broadcast_shapes
from grouphead.ir.tensors import Tensor
from grouphead.ir.views import (
    expanded,
    is_matrix,
    merged_axes,
    permuted,
    reshaped,
    row_pitch,
    transposed,
    with_rank,
)


def product(out: Tensor, a: Tensor, b: Tensor, accumulate: bool = False) -> Iterator[Op]:
    """`out = a @ b` or `out += a @ b` for any strides, as one `MatMul` and the copies it needs.

    The product is summed over the leading axes along which `out` would broadcast to it.
    """
    rank = max(len(each.shape) for each in (out, a, b))
    out, a, b = (with_rank(each, rank) for each in (out, a, b))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if summed := [axis for axis, length in enumerate(batch) if out.shape[axis] == 1 != length]:
        # The summed axes join the inner one, so that the library's own sum takes them in.
        a = transposed((yield from _stacked(transposed(a), summed, batch)))
        b = yield from _stacked(b, summed, batch)
    a, b = (yield from _as_matrix(a)), (yield from _as_matrix(b))
    if is_matrix(out):
        yield _with_more_rows(MatMul(out, a, b, accumulate))
    else:
        result = Tensor.new("product", out.shape)
        yield _with_more_rows(MatMul(result, a, b))
        yield Map(out, out + result if accumulate else result)


def _stacked(stack: Tensor, axes: list[int], batch: Shape) -> Generator[Op, None, Tensor]:
    """Sets the matrices along some leading axes one below the other."""
    *leading, rows, columns = stack.shape
    kept = [axis for axis in range(len(leading)) if axis not in axes]
    lengths = (batch[axis] if axis in axes else length for axis, length in enumerate(leading))
    whole = expanded(stack, (*lengths, rows, columns))
    whole = permuted(whole, (*kept, *axes, len(leading), len(leading) + 1))
    rows *= math.prod(batch[axis] for axis in axes)
    shape = (*(1 if axis in axes else length for axis, length in enumerate(leading)), rows, columns)
    if (view := reshaped(whole, shape)) and is_matrix(view):
        return view
    copy = Tensor.new(f"{stack.storage.name}, stacked", whole.shape)
    yield Map(copy, whole)
    return copy.reshape(*shape)


def _as_matrix(stack: Tensor) -> Generator[Op, None, Tensor]:
    if is_matrix(stack):
        return stack
    copy = Tensor.new(f"{stack.storage.name}, by rows", stack.shape)
    yield Map(copy, stack)
    return copy


def _with_more_rows(op: MatMul) -> MatMul:
    """Many matrices times one are a single tall product, if they lie one below the other."""
    if math.prod(op.b.shape[:-2]) != 1 or op.a.shape[:-1] != op.out.shape[:-1]:
        return op
    out, a, b = (reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1])) for x in (op.out, op.a, op.b))
    if out and a and b and is_matrix(out) and is_matrix(a):
        return replace(op, out=out, a=a, b=b)
    return op


def for_blas(op: MatMul) -> tuple[Tensor, Tensor, Tensor]:
    """`out`, `a` and `b` of an equal product in which `out` lies by rows.

    All three have the same leading axes, which are as few as can be. Of the strides of a matrix
    one is 1 and the other its leading dimension, even along an axis of length 1.
    """
    out, a, b = op.out, op.a, op.b
    if row_pitch(out) is None:
        out, a, b = transposed(out), transposed(b), transposed(a)
    batch = out.shape[:-2]
    stacks = [expanded(_with_pitch(each), (*batch, *each.shape[-2:])) for each in (out, a, b)]
    out, a, b = merged_axes(stacks, len(batch))
    return out, a, b


def _with_pitch(stack: Tensor) -> Tensor:
    if pitch := row_pitch(stack):
        return replace(stack, strides=(*stack.strides[:-2], pitch, 1))
    if pitch := row_pitch(transposed(stack)):
        return replace(stack, strides=(*stack.strides[:-2], 1, pitch))
    raise ValueError(f"the matrices of {stack} lie neither by rows nor by columns")
