"""Picks elements out of traced arrays, and puts them in.

An index that is itself an array loses its fraction, since labels arrive as floats. One that is out
of range gives NaN, as in built-in layers, unless it is a constant and can be refused at once.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from grouphead.ir import ops
from grouphead.ir.expressions import Position, equal, leaves, substitute
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Tensor
from grouphead.ir.views import with_rank
from grouphead.traced.arrays import (
    BOOL,
    INT,
    LARGEST_INTEGER,
    USE_LAYER,
    Array,
    UntraceableError,
    asarray,
    axis_of,
    broadcast,
    new_tensor,
    offered,
    record,
)
from grouphead.traced.elementwise import astype, where
from grouphead.traced.manipulation import (
    broadcast_to,
    moveaxis,
    positions,
    reshape,
    squeeze,
    zeros,
)

_ALL = slice(None)


@offered
def take(x: Any, indices: Any, /, axis: int | None = None) -> Array:
    array = reshape(x, -1) if axis is None else asarray(x)
    along = axis_of(axis or 0, array.ndim)
    return _gather(array, _from_start(indices, array.shape[along]), along)


@offered
def take_along_axis(x: Any, indices: Any, /, axis: int = -1) -> Array:
    array = asarray(x)
    along = axis_of(axis, array.ndim)
    length = array.shape[along]
    places = _from_start(indices, length)
    if places.ndim != array.ndim:
        raise ValueError(
            f"indices of shape {places.shape} need as many axes as the array of {array.shape}"
        )
    if places.shape[along] == 1 < length:
        picked = where(_is_within(places, length), _pick_one(array, places, along), math.nan)
        return Array(picked.expression, picked.shape, array.dtype)
    others = (positions(array.shape, each) for each in range(array.ndim))
    return _pick(array, [places if a == along else each for a, each in enumerate(others)])


@offered
def one_hot(labels: Any, num_classes: int, /, axis: int = -1) -> Array:
    """Floats, along a new axis. A label that is no class has only zeros."""
    is_class = astype(labels, INT)[..., None] == positions((num_classes,), 0)
    return moveaxis(astype(is_class, float), -1, axis)


def _pick_one(array: Array, places: Array, axis: int) -> Array:
    """By a masked sum, which fuses with other sums along the axis, as its gradient does with maps.

    What is computed from a single tensor along the axis is computed only for the picked elements.
    """
    counting = Position((array.shape[axis], *[1] * (array.ndim - 1 - axis)))
    shape = broadcast(counting.shape, places.shape)
    is_picked = Array(equal(counting, places.expression), shape, BOOL)
    tensors = [each for each in leaves(array.expression) if isinstance(each, Tensor)]
    along = [each for each in tensors if with_rank(each, array.ndim).shape[axis] != 1]
    source = along[0] if len(along) == 1 else array.expression
    picked = where(is_picked, Array(source, array.shape), 0).sum(axis=axis, keepdims=True)
    return Array(substitute(array.expression, {source: picked.expression}), picked.shape)


def _is_within(places: Array, length: int) -> Any:
    return (places >= 0) & (places < length)


def _from_start(indices: Any, length: int) -> Array:
    array = asarray(indices)
    if array.dtype == BOOL:
        raise UntraceableError(
            "a boolean index gives a shape that depends on values, which a traced array lacks; "
            f"choose with self.xp.where, or {USE_LAYER}"
        )
    _require_indexable(length)
    if not isinstance(indices, Array) and np.size(indices):
        _require_within(np.min(indices), length)
        _require_within(np.max(indices), length)
    array = astype(array, INT)
    return where(array < 0, array + length, array)


def _require_indexable(length: int) -> None:
    if length > LARGEST_INTEGER:
        raise ValueError(
            f"a traced layer can index up to {LARGEST_INTEGER:,} entries with an array"
        )


def _require_within(index: int, length: int) -> None:
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of range for an axis of length {length}")


def _gather(array: Array, places: Array, axis: int) -> Array:
    before, after = array.shape[:axis], array.shape[axis + 1 :]
    outer, count, inner = math.prod(before), math.prod(places.shape), math.prod(after)
    picked = new_tensor("picked", (*before, *places.shape, *after))
    entries = array.dense().reshape(outer, array.shape[axis], inner)
    record(ops.Gather(entries, places.dense().reshape(count), picked.reshape(outer, count, inner)))
    return Array(picked, picked.shape, array.dtype)


def _pick(array: Array, places: Sequence[Array]) -> Array:
    """Indexes the first axes at once, each with an array that counts from the start."""
    lengths, rest = array.shape[: len(places)], array.shape[len(places) :]
    flat, is_valid = zeros((), INT), asarray(True)
    for each, length in zip(places, lengths, strict=True):
        flat, is_valid = flat * length + each, is_valid & _is_within(each, length)
    size = math.prod(lengths)
    return take(reshape(array, (size, *rest)), where(is_valid, flat, size), 0)


@offered
def _getitem(array: Array, key: Any) -> Array:
    items = _spelt_out(key, array.ndim)
    if not any(map(_is_array, items)):
        return _sliced(array, items)
    # As in NumPy, whole numbers then count as arrays too.
    chosen = [at for at, each in enumerate(items) if each is not None and type(each) is not slice]
    array = _sliced(array, [_ALL if at in chosen else each for at, each in enumerate(items)])
    indices = [items[at] for at in chosen]
    if len(chosen) == 1:
        return take(array, indices[0], chosen[0])
    rows, columns = map(asarray, indices[:2])
    if array.ndim == 2 and rows.is_range and rows.shape == columns.shape == array.shape[:1]:
        labels = indices[1] if isinstance(indices[1], Array) else np.asarray(indices[1])
        return squeeze(take_along_axis(array, labels[:, None]), 1)
    places = [_from_start(items[at], array.shape[at]) for at in chosen]
    picked = _pick(moveaxis(array, chosen, range(len(chosen))), places)
    added = range(len(broadcast(*(each.shape for each in places))))
    start = chosen[0] if chosen[-1] - chosen[0] < len(chosen) else 0
    return moveaxis(picked, added, [start + each for each in added])


@offered
def _setitem(array: Array, key: Any, value: Any) -> Array:
    """A new array, which the caller takes for the old."""
    values = astype(value, array.dtype)
    if isinstance(key, Array | np.ndarray) and key.dtype == BOOL and not values.ndim:
        mask = asarray(key)
        if mask.shape != array.shape[: mask.ndim]:
            raise IndexError(f"a mask of shape {mask.shape} does not fit one of {array.shape}")
        return where(reshape(mask, mask.shape + (1,) * (array.ndim - mask.ndim)), values, array)
    items = _spelt_out(key, array.ndim)
    if any(_is_array(each) or _is_backwards(each) for each in items):
        raise UntraceableError(
            "a traced array takes values only at whole numbers and forward slices, or one value at "
            f"a mask; choose with self.xp.where, or {USE_LAYER}"
        )
    changed = array.unread or new_tensor("changed", array.shape)
    part = _view(changed, items)
    while values.ndim > len(part.shape) and values.shape[0] == 1:
        values = values[0]
    if changed is not array.unread:
        record(ops.Map(changed, array.expression))
    record(ops.Map(part, broadcast_to(values, part.shape).expression))
    result = Array(changed, array.shape, array.dtype)
    result.unread = changed
    return result


def _is_array(item: Any) -> bool:
    return isinstance(item, Array | np.ndarray | list | tuple | range | bool | np.bool_)


def _is_backwards(item: Any) -> bool:
    return type(item) is slice and item.step is not None and item.step < 0


def _spelt_out(key: Any, rank: int) -> list[Any]:
    """The key with an item for each axis, and None for each new one."""
    items = list(key) if isinstance(key, tuple) else [key]
    dots = [at for at, each in enumerate(items) if each is Ellipsis]
    missing = rank - sum(each is not None and each is not Ellipsis for each in items)
    if missing < 0 or len(dots) > 1:
        raise IndexError(f"there are too many indices for an array with {rank} axes")
    at = dots[0] if dots else len(items)
    return [*items[:at], *[_ALL] * missing, *items[at + 1 :]]


def _sliced(array: Array, items: Sequence[Any]) -> Array:
    # Kernels walk forwards, so a backward slice is a list of indices.
    for axis, item in enumerate(each for each in items if each is not None):
        if _is_backwards(item):
            array = take(array, _listed(array.shape[axis], item), axis)
    items = [_ALL if _is_backwards(each) else each for each in items]
    dims: Shape = _view(Tensor.new("indexed", array.shape), items).shape
    return array.view(dims, lambda leaf: _view(leaf, items))


def _listed(length: int, part: slice) -> Any:
    _require_indexable(length)
    return np.arange(length)[part]


def _view(tensor: Tensor, items: Sequence[Any]) -> Tensor:
    axes = zip(tensor.shape, tensor.strides, strict=True)
    shape, strides, offset = [], [], tensor.offset
    for item in items:
        length, stride = (1, 0) if item is None else next(axes)
        if item is not None and type(item) is not slice:
            index = operator.index(item)
            _require_within(index, length)
            offset += index % length * stride
            continue
        if item is not None and any(x is not None for x in (item.start, item.stop, item.step)):
            chosen = range(length)[item]
            offset += chosen.start * stride if chosen else 0
            length, stride = len(chosen), stride * chosen.step
        shape.append(length)
        strides.append(stride)
    return replace(tensor, shape=tuple(shape), strides=tuple(strides), offset=offset)
