"""The array API's functions that make arrays, and that rearrange their elements."""

import math
import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from grouphead.ir import ops, views
from grouphead.ir.expressions import Position, leaves
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Tensor
from grouphead.traced.arrays import (
    FLOAT,
    FUNCTIONS,
    INT,
    LARGEST_INTEGER,
    Array,
    asarray,
    axes_of,
    axis_of,
    broadcast,
    new_tensor,
    offered,
    promoted,
    record,
    stored,
)
from grouphead.traced.elementwise import astype, where


def as_shape(shape: Any, lowest: int = 0) -> Shape:
    lengths = shape if isinstance(shape, tuple | list) else [shape]
    found = tuple(each if isinstance(each, int) else operator.index(each) for each in lengths)
    if any(each < lowest for each in found):
        raise ValueError(f"the shape {found} has a length below {lowest}")
    return found


@offered
def full(shape: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return broadcast_to(asarray(fill_value, dtype=dtype), shape).copy()


@offered
def full_like(x: Any, /, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
    array = asarray(x)
    return full(array.shape, fill_value, dtype=array.dtype if dtype is None else dtype)


@offered
def zeros(shape: Any, dtype: Any = None, *, device: Any = None) -> Array:
    return full(shape, 0.0, dtype=dtype)


@offered
def ones(shape: Any, dtype: Any = None, *, device: Any = None) -> Array:
    return full(shape, 1.0, dtype=dtype)


@offered
def zeros_like(x: Any, /, dtype: Any = None, *, device: Any = None) -> Array:
    return full_like(x, 0, dtype=dtype)


@offered
def ones_like(x: Any, /, dtype: Any = None, *, device: Any = None) -> Array:
    return full_like(x, 1, dtype=dtype)


FUNCTIONS.update(empty=zeros, empty_like=zeros_like)


def positions(dims: Shape, axis: int) -> Array:
    """Each element's index along one axis, as an array that broadcasts to `shape`."""
    if dims[axis] > LARGEST_INTEGER:
        raise ValueError(f"a traced layer's integers go up to {LARGEST_INTEGER:,}")
    shape = (dims[axis], *[1] * (len(dims) - 1 - axis))
    return Array(stored(Position(shape), shape), shape, INT)


@offered
def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None
) -> Array:
    start, stop = (0, start) if stop is None else (start, stop)
    counted = positions((max(math.ceil((stop - start) / step), 0),), 0)
    array: Array = counted * step + start
    if dtype is not None or isinstance(stop, float):
        array = astype(array, FLOAT if dtype is None else dtype)
    array.is_range = start == 0 and step == 1
    return array


@offered
def linspace(
    start: Any, stop: Any, /, num: int, *, dtype: Any = None, device: Any = None, endpoint: Any = 1
) -> Array:
    return asarray(np.linspace(start, stop, num, endpoint), dtype=dtype)


@offered
def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Any = None
) -> Array:
    dims = as_shape((n_rows, n_rows if n_cols is None else n_cols))
    return astype(positions(dims, 1) == positions(dims, 0) + k, FLOAT if dtype is None else dtype)


@offered
def tril(x: Any, /, k: int = 0) -> Array:
    array = asarray(x)
    return where(_diagonals(array) <= k, array, zeros((), array.dtype))


@offered
def triu(x: Any, /, k: int = 0) -> Array:
    array = asarray(x)
    return where(_diagonals(array) >= k, array, zeros((), array.dtype))


def _diagonals(array: Array) -> Array:
    axis_of(-2, array.ndim)
    offsets: Array = positions(array.shape[-2:], 1) - positions(array.shape[-2:], 0)
    return offsets


@offered
def meshgrid(*arrays: Any, indexing: str = "xy") -> list[Array]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f'indexing is "xy" or "ij", and not {indexing!r}')
    places = list(range(len(arrays)))
    if indexing == "xy":
        places[:2] = places[:2][::-1]
    shapes = ([-1 if axis == place else 1 for axis in range(len(arrays))] for place in places)
    return broadcast_arrays(*map(reshape, arrays, shapes))


@offered
def broadcast_to(x: Any, /, shape: Any) -> Array:
    array, dims = asarray(x), as_shape(shape)
    if broadcast(array.shape, dims) != dims:
        raise ValueError(f"an array of shape {array.shape} does not broadcast to {dims}")
    return Array(array.expression, dims, array.dtype)


@offered
def broadcast_arrays(*arrays: Any) -> list[Array]:
    found = [asarray(each) for each in arrays]
    return [broadcast_to(each, broadcast(*(x.shape for x in found))) for each in found]


@offered
def reshape(x: Any, /, shape: Any, *, copy: Any = None) -> Array:
    array, dims = asarray(x), as_shape(shape, lowest=-1)
    size, known = math.prod(array.shape), math.prod(each for each in dims if each >= 0)
    if sum(each < 0 for each in dims) == 1 and known:
        dims = tuple(size // known if each < 0 else each for each in dims)
    if any(each < 0 for each in dims) or math.prod(dims) != size:
        raise ValueError(f"an array of shape {array.shape} cannot be reshaped to {shape}")
    if not size:
        return zeros(dims, array.dtype)
    tensors = (leaf for leaf in leaves(array.expression) if isinstance(leaf, Tensor))
    if not all(views.reshaped(views.expanded(leaf, array.shape), dims) for leaf in tensors):
        array = Array(array.dense(), array.shape, array.dtype)
    viewed = array.view(dims, lambda leaf: views.reshaped(leaf, dims) or leaf.reshape(*dims))
    return viewed.copy() if copy else viewed


@offered
def permute_dims(x: Any, /, axes: Sequence[int]) -> Array:
    array = asarray(x)
    if len(order := axes_of(axes, array.ndim)) != array.ndim:
        raise ValueError(f"the axes {tuple(axes)} are not all those of the shape {array.shape}")
    return array.view(
        tuple(array.shape[a] for a in order), lambda leaf: views.permuted(leaf, order)
    )


@offered
def moveaxis(x: Any, source: Any, destination: Any, /) -> Array:
    array = asarray(x)
    moved = dict(zip(axes_of(destination, array.ndim), axes_of(source, array.ndim), strict=True))
    others = (axis for axis in range(array.ndim) if axis not in moved.values())
    return permute_dims(
        array, [moved[a] if a in moved else next(others) for a in range(array.ndim)]
    )


@offered
def matrix_transpose(x: Any, /) -> Array:
    return moveaxis(x, -1, -2)


@offered
def expand_dims(x: Any, /, axis: Any = 0) -> Array:
    array = asarray(x)
    rank, lengths = array.ndim + np.size(axis), iter(array.shape)
    added = axes_of(axis, rank)
    return reshape(array, [1 if each in added else next(lengths) for each in range(rank)])


@offered
def squeeze(x: Any, /, axis: Any = None) -> Array:
    if axis is None:
        raise ValueError("squeeze needs an axis, or it would drop the samples' where there is one")
    array = asarray(x)
    dropped = axes_of(axis, array.ndim)
    if any(array.shape[each] != 1 for each in dropped):
        raise ValueError(f"axis {axis} of the shape {array.shape} is not of length 1")
    return reshape(array, [n for each, n in enumerate(array.shape) if each not in dropped])


@offered
def concat(arrays: Sequence[Any], /, axis: int | None = 0) -> Array:
    parts = [reshape(each, -1) if axis is None else asarray(each) for each in arrays]
    if not parts:
        raise ValueError("there are no arrays to join")
    along = axis_of(axis or 0, parts[0].ndim)
    before, after = parts[0].shape[:along], parts[0].shape[along + 1 :]
    if any(each.shape != (*before, *each.shape[along:][:1], *after) for each in parts) or any(
        each.ndim != parts[0].ndim for each in parts
    ):
        shapes = " and ".join(str(each.shape) for each in parts)
        raise ValueError(f"arrays of the shapes {shapes} cannot be joined along axis {axis}")
    *starts, length = accumulate((each.shape[along] for each in parts), initial=0)
    joined = new_tensor("joined", (*before, length, *after))
    for part, start in zip(parts, starts, strict=True):
        record(ops.Map(joined.narrow(along, start, part.shape[along]), part.expression))
    return Array(joined, joined.shape, promoted(*(each.dtype for each in parts)))


@offered
def stack(arrays: Sequence[Any], /, axis: int = 0) -> Array:
    return concat([expand_dims(each, axis) for each in arrays], axis)


@offered
def unstack(x: Any, /, axis: int = 0) -> tuple[Array, ...]:
    return tuple(moveaxis(x, axis, 0))


@offered
def flip(x: Any, /, axis: Any = None) -> Array:
    array = asarray(x)
    flipped = axes_of(axis, array.ndim)
    return array[tuple(slice(None, None, -1 if a in flipped else 1) for a in range(array.ndim))]


@offered
def roll(x: Any, /, shift: Any, axis: Any = None) -> Array:
    array = asarray(x)
    if axis is None:
        return reshape(roll(reshape(array, -1), shift, 0), array.shape)
    for steps, each in np.broadcast(shift, axis):
        along = axis_of(each, array.ndim)
        cut, before = -int(steps) % max(array.shape[along], 1), (slice(None),) * along
        array = concat([array[*before, cut:], array[*before, :cut]], along)
    return array


@offered
def tile(x: Any, repetitions: Any, /) -> Array:
    array, counts = asarray(x), as_shape(repetitions)
    rank = max(array.ndim, len(counts))
    dims, counts = ((1,) * (rank - len(each)) + each for each in (array.shape, counts))
    spaced = reshape(array, [each for length in dims for each in (1, length)])
    repeated = broadcast_to(spaced, [n for pair in zip(counts, dims, strict=True) for n in pair])
    return reshape(repeated, list(map(operator.mul, counts, dims)))


@offered
def repeat(x: Any, repeats: Any, /, axis: int | None = None) -> Array:
    array = reshape(x, -1) if axis is None else asarray(x)
    along = axis_of(axis or 0, array.ndim)
    before, length, after = array.shape[:along], array.shape[along], array.shape[along + 1 :]
    if np.ndim(repeats):
        return array[*[slice(None)] * along, np.repeat(np.arange(length), repeats)]
    repeated = broadcast_to(expand_dims(array, along + 1), (*before, length, repeats, *after))
    return reshape(repeated, (*before, length * repeats, *after))


FUNCTIONS["concatenate"] = concat
