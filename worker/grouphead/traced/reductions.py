"""The array API's functions that combine elements: statistics, searches and products."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from grouphead.ir import ops
from grouphead.ir.expressions import Expr, Function, shape_of
from grouphead.ir.products import product
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Tensor
from grouphead.traced.arrays import (
    BOOL,
    FLOAT,
    FUNCTIONS,
    INT,
    Array,
    asarray,
    axes_of,
    axis_of,
    broadcast,
    combined,
    current_trace,
    new_tensor,
    offered,
    promoted,
    record,
)
from grouphead.traced.elementwise import astype, where
from grouphead.traced.manipulation import concat, moveaxis, ones, positions, reshape, squeeze


def _reduced(array: Array, axis: Any, keepdims: bool, maximum: bool = False) -> Array:
    axes = axes_of(axis, array.ndim)
    kept = tuple(1 if each in axes else length for each, length in enumerate(array.shape))
    result = array.copy()
    if kept != array.shape:
        terms = array.expression
        # Backward finds a maximum by comparing, so it must read the very same numbers.
        if maximum or shape_of(terms) != array.shape:
            terms = array.tensor()
        result = Array(_reduction(terms, kept, maximum), kept, array.dtype)
    return result if keepdims else squeeze(result, axes)


def _reduction(terms: Expr, kept: Shape, maximum: bool) -> Tensor:
    """One that was taken before, as `var` takes the mean, is not taken again."""
    taken = current_trace().reduced.setdefault((terms, maximum), [])
    out = next((each for each in taken if each.shape == kept), None)
    if out is None:
        taken.append(out := new_tensor("maximum" if maximum else "sum", kept))
        record(ops.Reduce(out, terms, maximum=maximum))
    return out


def _count(array: Array, axis: Any) -> int:
    return math.prod(array.shape[each] for each in axes_of(axis, array.ndim))


def _numbers(x: Any, dtype: Any) -> Array:
    array = asarray(x, dtype=dtype)
    return astype(array, INT) if array.dtype == BOOL else array


def _apply(function: Function, array: Array) -> Array:
    return combined(function, FLOAT, array)


@offered
def sum_(x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    return _reduced(_numbers(x, dtype), axis, keepdims)


@offered
def mean(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    """The mean of nothing is 0, as a built-in loss is for a shard with no rows."""
    array = astype(x, FLOAT)
    return sum_(array, axis, keepdims=keepdims) / max(_count(array, axis), 1)


@offered
def var(
    x: Any, /, axis: Any = None, *, correction: float = 0, keepdims: bool = False, ddof: float = 0
) -> Any:
    array = astype(x, FLOAT)
    centred = array - mean(array, axis, keepdims=True)
    freedom = max(_count(array, axis), 1) - correction - ddof
    return sum_(centred * centred, axis, keepdims=keepdims) / max(freedom, 0)


@offered
def std(x: Any, /, axis: Any = None, **options: Any) -> Array:
    return _root(var(x, axis, **options))


def _root(squares: Array) -> Array:
    """As PyTorch's `std` and norms, it has a slope of 0 at 0."""
    return where(squares == 0, 0, _apply(Function.SQRT, squares))


@offered
def max_(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    array = asarray(x)
    if not _count(array, axis):
        raise ValueError(f"an array of shape {array.shape} has no largest or smallest element")
    return _reduced(array, axis, keepdims, maximum=True)


@offered
def min_(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    array = asarray(x)
    return astype(-max_(-_numbers(array, None), axis, keepdims=keepdims), array.dtype)


@offered
def argmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The first of the largest, or the first NaN."""
    array = asarray(x)
    if axis is None:
        return reshape(argmax(reshape(array, -1), 0), (1,) * array.ndim * keepdims)
    array = Array(array.tensor(), array.shape, array.dtype)
    along = axis_of(axis, array.ndim)
    is_best = (array == max_(array, along, keepdims=True)) | (array != array)
    places = where(is_best, positions(array.shape, along), array.shape[along])
    return min_(places, along, keepdims=keepdims)


@offered
def argmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return argmax(-_numbers(x, None), axis, keepdims=keepdims)


@offered
def count_nonzero(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    return sum_(astype(x, BOOL), axis, keepdims=keepdims)


@offered
def any_(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    return count_nonzero(x, axis, keepdims=keepdims) > 0


@offered
def all_(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    return count_nonzero(~astype(x, BOOL), axis, keepdims=keepdims) == 0


@offered
def prod(x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    """By halves, which needs no logarithm, and so has the right gradient at zeros."""
    array = _numbers(x, dtype)
    axes = axes_of(axis, array.ndim)
    for along in axes:
        rows = moveaxis(array, along, 0)
        odd_ones = ones((1, *rows.shape[1:]), array.dtype)
        while len(rows):
            half = len(rows) // 2
            odd_ones = odd_ones * rows[-1:] if len(rows) % 2 else odd_ones
            rows = rows[:half] * rows[half : 2 * half]
        array = moveaxis(odd_ones, 0, along)
    return array if keepdims else squeeze(array, axes)


def _scan(
    combine: Callable[[Any, Any], Any], start: int, array: Array, axis: int | None, initial: bool
) -> Array:
    """Each round doubles the stretch that an element has taken in."""
    if axis is None and array.ndim != 1:
        raise ValueError(f"give an axis for an array of shape {array.shape}")
    along = axis_of(axis or 0, array.ndim)
    before, reach = (slice(None),) * along, 1
    while reach < array.shape[along]:
        later = combine(array[*before, reach:], array[*before, :-reach])
        array, reach = concat([array[*before, :reach], later], along), 2 * reach
    first = ones((*array.shape[:along], 1, *array.shape[along + 1 :]), array.dtype) * start
    return concat([first, array], along) if initial else array


@offered
def cumulative_sum(
    x: Any, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Array:
    return _scan(operator.add, 0, _numbers(x, dtype), axis, include_initial)


@offered
def cumulative_prod(
    x: Any, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Array:
    return _scan(operator.mul, 1, _numbers(x, dtype), axis, include_initial)


FUNCTIONS["cumsum"] = cumulative_sum


@offered
def diff(
    x: Any, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None
) -> Array:
    parts = [each for each in (prepend, x, append) if each is not None]
    array = concat(parts, axis) if len(parts) > 1 else asarray(x)
    before = (slice(None),) * axis_of(axis, array.ndim)
    for _ in range(min(n, array.shape[len(before)])):
        array = array[*before, 1:] - array[*before, :-1]
    return array


@offered
def matmul(x1: Any, x2: Any, /) -> Array:
    first, second = asarray(x1), asarray(x2)
    if not (first.ndim and second.ndim) or first.shape[-1] != second.shape[-min(second.ndim, 2)]:
        raise ValueError(f"matrices of the shapes {first.shape} and {second.shape} do not multiply")
    if first.ndim == 1:
        return squeeze(matmul(first[None], second), -min(second.ndim, 2))
    if second.ndim == 1:
        return squeeze(matmul(first, second[:, None]), -1)
    dims = (*broadcast(first.shape[:-2], second.shape[:-2]), first.shape[-2], second.shape[-1])
    dtype = promoted(first.dtype, second.dtype)
    if dtype != FLOAT or not math.prod(dims) * first.shape[-1]:
        # A GPU's products round their operands, which would spoil whole numbers.
        return astype(sum_(first[..., None] * second[..., None, :, :], -2), dtype)
    out = new_tensor("product", dims)
    record(*product(out, first.tensor(), second.tensor()))
    return Array(out, dims)


@offered
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Array:
    first, second = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    if first.shape[-1] != second.shape[-1]:
        raise ValueError(f"vectors of {first.shape[-1]} and {second.shape[-1]} have no dot product")
    return sum_(first * second, -1)


@offered
def tensordot(x1: Any, x2: Any, /, axes: Any = 2) -> Array:
    first, second = asarray(x1), asarray(x2)
    ours, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    count = np.size(ours)
    first = moveaxis(first, ours, range(-count, 0))
    second = moveaxis(second, theirs, range(count))
    rows, inner, columns = (
        first.shape[: first.ndim - count],
        second.shape[:count],
        second.shape[count:],
    )
    if first.shape != (*rows, *inner):
        raise ValueError(f"the axes {axes} of the two arrays differ in length")
    left = reshape(first, (math.prod(rows), math.prod(inner)))
    right = reshape(second, (math.prod(inner), math.prod(columns)))
    return reshape(matmul(left, right), (*rows, *columns))


def outer(x1: Any, x2: Any, /) -> Any:
    return asarray(x1)[:, None] * asarray(x2)[None, :]


def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Any:
    array = astype(x, FLOAT)
    if ord == 2:
        return _root(sum_(array * array, axis, keepdims=keepdims))
    if math.isinf(ord):
        return (max_ if ord > 0 else min_)(abs(array), axis, keepdims=keepdims)
    if ord == 0:
        return astype(count_nonzero(array, axis, keepdims=keepdims), FLOAT)
    powers = sum_(abs(array) ** ord, axis, keepdims=keepdims)
    return where(powers == 0, 0, powers ** (1 / ord)) if ord > 1 else powers ** (1 / ord)


@offered
def stop_gradient(x: Any, /) -> Array:
    array = asarray(x)
    copy = new_tensor("detached", shape_of(array.expression))
    record(ops.Map(copy, array.expression))
    current_trace().detached.add(copy.storage)
    return Array(copy, array.shape, array.dtype)


@offered
def softmax(x: Any, /, axis: int = -1) -> Array:
    array = asarray(x)
    along = axis_of(axis, array.ndim)
    folded = math.prod(array.shape[:along]), array.shape[along], math.prod(array.shape[along + 1 :])
    out = new_tensor("softmax", array.shape)
    record(ops.SoftmaxForward(array.dense().reshape(*folded), out.reshape(*folded)))
    return Array(out, array.shape)


def _largest(array: Array, axis: Any) -> Array:
    """A shift that keeps `exp` from overflowing, and cancels out of the result and its gradient."""
    axes = axes_of(axis, array.ndim)
    out = new_tensor("shift", tuple(1 if a in axes else n for a, n in enumerate(array.shape)))
    terms = array.tensor()
    record(
        ops.Map(out, terms) if out.shape == array.shape else ops.Reduce(out, terms, maximum=True)
    )
    current_trace().detached.add(out.storage)
    return Array(out, out.shape)


def _log_total(shifted: Array, axis: Any) -> Array:
    return _apply(Function.LOG, sum_(_apply(Function.EXP, shifted), axis, keepdims=True))


@offered
def log_softmax(x: Any, /, axis: Any = -1) -> Any:
    array = asarray(x)
    shifted = Array(array.tensor(), array.shape) - _largest(array, axis)
    return shifted - _log_total(shifted, axis)


@offered
def logsumexp(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    array = asarray(x)
    largest = _largest(array, axis)
    largest = where(abs(largest) < math.inf, largest, 0)
    result = largest + _log_total(Array(array.tensor(), array.shape) - largest, axis)
    return result if keepdims else squeeze(result, axes_of(axis, result.ndim))
