"""Operators that reshape, reorder, join, cut or copy."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from grouphead.formats.caffe2.constants import (
    COPIES,
    REAL_TYPES,
    joining_axis,
    slice_bounds,
    target_type,
)
from grouphead.formats.caffe2.step import Step
from grouphead.formats.caffe2.values import Length, Matrix, ShapeOf, Value
from grouphead.formats.translation.drafts import Computed, Draft


def as_matrix(step: Step, x: Computed, axis: int) -> Computed:
    """With one axis for all those before `axis`, and one for the rest."""
    if axis == 0:
        return step.add("Reshape", x, shape=[1, -1])
    if axis == 1 and isinstance(x, Matrix):
        return x
    rows = step.add("Flatten", x, axis=axis)
    return rows if axis == 1 else step.add("Flatten", rows, axis=0, end_axis=-2)


def _copied(step: Step, y: Computed) -> Computed:
    """`y`, as a top of this operator's own."""
    return step.add("Split", y) if y is step.value(0) else y


def _with_axis(step: Step, x: Computed, axis: int) -> Computed:
    return step.add("Reshape", x, shape=[1], axis=axis, num_axes=0)


def _without_axis(step: Step, x: Computed, axis: int) -> Computed:
    # A negative axis of Reshape counts from after the last.
    return step.add("Reshape", x, shape=[], axis=axis - (axis < 0), num_axes=1)


def _whole_numbers(step: Step, index: int) -> list[int]:
    values = step.constant(index)
    if values.dtype.kind == "f":
        raise step.op.error(f'its input "{step.op.inputs[index]}" must hold whole numbers')
    return [int(each) for each in values.flat]


def _reshape(step: Step) -> list[Value]:
    x = step.blob()
    given = step.value(1) if len(step.values) > 1 else np.array(step.op.integers("shape"), int)
    if isinstance(given, ShapeOf):
        y = step.add("ReshapeLike", x, given.blob)
    elif isinstance(given, np.ndarray) and given.dtype == object:
        y = _reshape_by_lengths(step, x, given.ravel().tolist())
    else:
        shape = _whole_numbers(step, 1) if len(step.values) > 1 else step.op.integers("shape")
        y = step.add("Reshape", x, shape=shape)
    return [y, ShapeOf(x)]


def _reshape_by_lengths(step: Step, x: Computed, lengths: Sequence[Any]) -> Computed:
    bottoms, shape = {x: 0}, []
    for axis, each in enumerate(lengths):
        length = Length(((x, axis),)) if each == 0 else Length() * each
        of = [[bottoms.setdefault(blob, len(bottoms)), index] for blob, index in length.of]
        shape.append({"of": of, "times": length.times, "divided_by": length.divided_by})
    return step.add("ReshapeLike", *bottoms, shape=shape)


def _shape(step: Step) -> list[Value]:
    shape, axes = ShapeOf(step.blob()), step.op.integers("axes")
    return [shape.at(axes) if axes else shape]


def _expand_dims(step: Step) -> Computed:
    y = step.blob()
    for axis in sorted(set(step.op.integers("dims"))):
        y = _with_axis(step, y, axis)
    return _copied(step, y)


def _squeeze(step: Step) -> Computed:
    y = step.blob()
    for axis in sorted(set(step.op.integers("dims")), reverse=True):
        y = _without_axis(step, y, axis)
    return _copied(step, y)


def _transpose(step: Step) -> Computed:
    if order := step.op.integers("axes"):
        return step.add("Permute", step.blob(), order=order)
    return step.add("ReverseAxes", step.blob())


def _concat(step: Step) -> Computed:
    parts, axis = step.blobs(), joining_axis(step.op)
    if step.op.integer("add_axis", 0):
        parts = [_with_axis(step, part, axis) for part in parts]
    return step.add("Concat", *parts, axis=axis)


def _split(step: Step) -> list[Value]:
    op, x, axis = step.op, step.blob(), joining_axis(step.op)
    lengths = _whole_numbers(step, 1) if len(step.values) > 1 else op.integers("split")
    options = {"axis": axis, "slice_point": list(itertools.accumulate(lengths[:-1]))}
    tops = [Computed(name) for name in op.outputs]
    step.drafts.append(Draft(op.name or op.outputs[0], "Slice", [x], tops, options, op.origin))
    return [_without_axis(step, top, axis) if op.integer("add_axis", 0) else top for top in tops]


def _slice(step: Step) -> Computed:
    given = [np.array(_whole_numbers(step, index)) for index in (1, 2) if len(step.values) > 1]
    y = step.blob()
    for axis, (start, stop) in enumerate(slice_bounds(step.op, *given)):
        if (start, stop) != (0, None):
            y = step.add("Narrow", y, axis=axis, start=start, stop=stop)
    return _copied(step, y)


def _gather(step: Step) -> Computed:
    axis = 1 if step.op.type == "BatchGather" else step.op.integer("axis", 0)
    if isinstance(step.value(1), Computed) and axis == 0 and step.constant(0, axes=1).ndim == 2:
        table = step.constant(0)
        options: dict[str, Any] = {"input_dim": len(table), "num_output": table.shape[1]}
        return step.add("Embed", step.blob(1), weights=[table], bias_term=False, **options)
    x, indices = step.blob(), step.constant(1, axes=0)
    if indices.ndim > 1:
        raise step.op.error("its indices must be one number or a list")
    parts = [
        step.add("Narrow", x, axis=axis, start=index, stop=index + 1 or None)
        for index in _whole_numbers(step, 1)
    ]
    return (
        step.add("Concat", *parts, axis=axis)
        if indices.ndim
        else _without_axis(step, parts[0], axis)
    )


def _tile(step: Step) -> Computed:
    op, y = step.op, step.blob()
    if op.type == "NumpyTile":
        counts = dict(enumerate(_whole_numbers(step, 1)))
    else:
        given = [
            each for index in range(1, len(step.values)) for each in _whole_numbers(step, index)
        ]
        tiles, axis, *_ = given + [op.integer("tiles", 1), op.integer("axis", 0)][len(given) :]
        counts = {axis: tiles}
    for axis, tiles in counts.items():
        if tiles != 1:
            y = step.add("Tile", y, axis=axis, tiles=tiles)
    return _copied(step, y)


def _cast(step: Step) -> Computed:
    if target_type(step.op, "to") not in REAL_TYPES:
        raise step.op.error("every blob is float32 here, so it can be cast to no integer type")
    return step.add("Split", step.blob())


def _prepend_dim(step: Step) -> Computed:
    shape = [step.op.integer("dim_size", 0), -1]
    return step.add("Reshape", step.blob(), shape=shape, axis=0, num_axes=1)


TRANSLATIONS: Mapping[str, Callable[[Step], Computed | list[Value]]] = {
    **dict.fromkeys(COPIES, lambda step: step.add("Split", step.blob())),
    "BatchGather": _gather,
    "Cast": _cast,
    "Concat": _concat,
    "DepthConcat": _concat,
    "DepthSplit": _split,
    "ExpandDims": _expand_dims,
    "Flatten": lambda step: _copied(step, as_matrix(step, step.blob(), step.op.integer("axis", 1))),
    "FlattenToVec": lambda step: step.add("Reshape", step.blob(), shape=[-1]),
    "Gather": _gather,
    "MergeDim": lambda step: step.add("Flatten", step.blob(), axis=0, end_axis=1),
    "NCHW2NHWC": lambda step: step.add("Permute", step.blob(), order=[0, 2, 3, 1]),
    "NHWC2NCHW": lambda step: step.add("Permute", step.blob(), order=[0, 3, 1, 2]),
    "NumpyTile": _tile,
    "PrependDim": _prepend_dim,
    "Reshape": _reshape,
    "ResizeLike": lambda step: step.add("ReshapeLike", step.blob(0), step.blob(1)),
    "Shape": _shape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
}
