"""Operators that reshape, reorder, join, cut, repeat or pick."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from grouphead.formats.onnx import lengths, patterns
from grouphead.formats.onnx.files import array_of
from grouphead.formats.onnx.formulas import LARGEST_INTEGER
from grouphead.formats.onnx.lengths import Dims, Length
from grouphead.formats.onnx.samples import NotPerSampleError
from grouphead.formats.onnx.step import Step, Translation
from grouphead.formats.onnx.values import (
    FLOAT,
    Blob,
    Value,
    Weight,
    is_static,
    of_numbers,
    scalar,
)
from grouphead.formats.translation.drafts import Draft
from grouphead.spec.net import MAX_LAYERS

_FAR = 2**31 - 1
"""A bound of a slice that no axis reaches."""

_MOST_SCATTERED = 2**24


def with_length(shape: Dims, axis: int, length: Any) -> Dims:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _shape(step: Step) -> Any:
    shape = step.value().shape
    return of_numbers(shape[step.op.integer("start", 0) : step.op.integer("end", len(shape))])


def _reshape(step: Step) -> Any:
    x, wanted, samples = step.value(), step.numbers(1), step.net.samples
    if not step.op.integer("allowzero", 0):
        wanted = [x.shape[axis] if n == 0 else n for axis, n in enumerate(wanted)]
    has_stand_in = any(map(samples.is_stand_in, x.shape))
    old, wanted = (list(samples.as_exported(n) if has_stand_in else n) for n in (x.shape, wanted))
    size = math.prod(old)
    if -1 in wanted:
        wanted[wanted.index(-1)] = lengths.floor(lengths.divided(size, -math.prod(wanted)))
    if any(not isinstance(each, Length) and each < 0 for each in wanted):
        raise step.op.error(f"its shape {step.numbers(1)} has a length below zero")
    step.require_equal(size, math.prod(wanted), "the sizes before and after it")
    shape = samples.placed(x, tuple(wanted)) if has_stand_in else tuple(wanted)
    return patterns.group_norm(step, x, shape) or step.reshaped(step.stored[0], shape)


def _flatten(step: Step) -> Any:
    x, axis = step.value(), step.op.integer("axis", 1)
    return step.reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(step: Step) -> Any:
    x = step.value()
    axes = {step.axis(each, len(x.shape)) for each in step.static(1, "axes")}
    if not axes:
        shape = step.net.samples.as_exported(x.shape)
        axes = {axis for axis, length in enumerate(shape) if length == 1}
    for axis in axes:
        step.require_equal(x.shape[axis], 1, "a squeezed axis's length and 1")
    return step.reshaped(step.stored[0], [n for axis, n in enumerate(x.shape) if axis not in axes])


def _unsqueeze(step: Step) -> Any:
    x, axes = step.value(), step.static(1, "axes")
    rank, old = len(x.shape) + len(axes), iter(x.shape)
    added = {step.axis(each, rank) for each in axes}
    if len(added) < len(axes):
        raise step.op.error(f"its axes {axes} name one twice")
    return step.reshaped(step.stored[0], [1 if a in added else next(old) for a in range(rank)])


def _transpose(step: Step) -> Any:
    x = step.value()
    order = step.op.integers("perm") or list(range(len(x.shape)))[::-1]
    if sorted(order) != list(range(len(x.shape))):
        raise step.op.error(f"its perm {order} does not fit an input with {len(x.shape)} axes")
    if isinstance(weight := step.stored[0], Weight) and order == [1, 0]:
        return replace(weight, is_transposed=not weight.is_transposed)
    return step.permuted(x, order)


def joined(step: Step, parts: Sequence[Any], axis: int) -> Any:
    parts = [each for each in parts if each.shape[axis : axis + 1] != (0,)] or [parts[0]]
    shape = list(parts[0].shape)
    if any(len(each.shape) != len(shape) for each in parts):
        raise step.op.error("its inputs differ in their numbers of axes")
    for other in set(range(len(shape))) - {axis}:
        column = [each.shape[other] for each in parts]
        if free := next(filter(step.net.samples.is_stand_in, column), None):
            # Such as a class token, which an exporter has repeated for its own batch.
            rows = (step.for_any_batch(each, other) for each in parts)
            parts = [_expanded(step, x, with_length(x.shape, other, free)) for x in rows]
            column = [free]
        for length in column:
            step.require_equal(column[0], length, "the lengths of its inputs")
        shape[other] = next((n for n in column if not isinstance(n, Length)), column[0])
    shape[axis] = sum(each.shape[axis] for each in parts)
    return step.layer("Concat", *parts, shape=tuple(shape), axis=axis) if parts[1:] else parts[0]


def _concat(step: Step) -> Any:
    parts = [step.value(index) for index in range(max(len(step.values), 1))]
    rank = max(len(each.shape) for each in parts)
    # PyTorch lets an empty vector stand for an empty tensor of any shape.
    parts = [each for each in parts if each.shape != (0,) or rank == 1]
    return joined(step, parts, step.axis(step.op.integer("axis", 0), rank))


def _cut(step: Step, x: Value, axis: int, sizes: Sequence[Any]) -> tuple[Any, ...]:
    step.require_equal(sum(sizes), x.shape[axis], "the sum of its parts and the axis's length")
    starts = [0, *itertools.accumulate(sizes)]
    if not (axis and is_static(tuple(sizes)) and all(sizes)):
        parts = zip(starts, starts[1:], sizes, strict=False)
        return tuple(step.sliced(x, axis, slice(a, b), size) for a, b, size in parts)
    blob, shapes = step.blob(x), [with_length(x.shape, axis, size) for size in sizes]
    names = itertools.chain(step.op.outputs, itertools.repeat(step.op.outputs[0]))
    tops = [
        Blob(name, shape, x.dtype, step.net.samples.run_after([blob], shape))
        for name, shape in zip(names, shapes, strict=False)
    ]
    options = {"axis": axis, "slice_point": starts[1:-1]}
    step.net.append(Draft(step.layer_name(), "Slice", [blob], tops, options, step.op.origin), tops)
    return tuple(tops)


def _split(step: Step) -> tuple[Any, ...]:
    x, count = step.value(), len(step.op.outputs)
    axis = step.axis(step.op.integer("axis", 0), len(x.shape))
    if not (sizes := step.numbers(1, "split")):
        size = (x.shape[axis] + count - 1) // count
        sizes = [size] * (count - 1) + [x.shape[axis] - size * (count - 1)]
    return _cut(step, x, axis, sizes)


def _split_to_sequence(step: Step) -> list[Any]:
    x = step.value()
    axis = step.axis(step.op.integer("axis", 0), len(x.shape))
    sizes, length = step.numbers(1) if step.has(1) else [1], x.shape[axis]
    if not (step.has(1) and step.value(1).shape):
        step.net.samples.require_none(length)
        if not is_static((length, *sizes)):
            raise step.op.error("the number of its parts depends on the shapes that are fed")
        if length > sizes[0] * MAX_LAYERS:
            raise step.op.error(f"it makes over {MAX_LAYERS:,} parts")
        sizes = [min(sizes[0], length - start) for start in range(0, length, sizes[0])]
    parts = _cut(step, x, axis, sizes)
    if step.has(1) or step.op.integer("keepdims", 1):
        return list(parts)
    return [step.reshaped(each, x.shape[:axis] + x.shape[axis + 1 :]) for each in parts]


def _slice(step: Step) -> Any:
    y, starts, stops = step.value(), step.numbers(1, "starts"), step.numbers(2, "ends")
    axes = step.static(3, "axes") or range(len(starts))
    strides = step.static(4, "steps") or [1] * len(starts)
    for given, start, stop, stride in zip(axes, starts, stops, strides, strict=True):
        axis = step.axis(given, len(y.shape))
        y = _sliced(step, y, axis, start, stop, stride)
    return y


def _sliced(step: Step, x: Value, axis: int, start: Any, stop: Any, stride: int) -> Any:
    length, (exported,) = x.shape[axis], step.net.samples.as_exported([x.shape[axis]])
    start, stop = (n if isinstance(n, Length) else max(-_FAR, min(n, _FAR)) for n in (start, stop))
    is_far = stop in (length, _FAR) or (is_static((exported, stop)) and stop >= exported)
    if stride == 1 and is_far and start in (0, -_FAR):
        return x
    if stride < 0 and is_static((start, length)):
        # Unlike Python, ONNX then moves a start that lies before the first entry up to it.
        start = max(start, -length)
    part = slice(start, None if abs(stop if isinstance(stop, int) else 0) == _FAR else stop, stride)
    if stop == (-_FAR if stride > 0 else _FAR):
        part = slice(0, 0)
    return step.sliced(x, axis, part, lengths.call("slice", length, start, stop, stride))


def _gather(step: Step) -> Any:
    x, indices = step.value(), step.value(1)
    axis = step.axis(step.op.integer("axis", 0), len(x.shape))
    length, shape = x.shape[axis], (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if isinstance(indices, np.ndarray) and indices.size and isinstance(length, int):
        if not -length <= indices.min() <= indices.max() < length:
            raise step.op.error(f"an index lies outside an axis of length {length}")
        indices = np.asarray(indices % length)
    if isinstance(x, Weight) and len(x.shape) == 2 and not axis and not x.is_transposed:
        options = {"input_dim": length, "num_output": x.shape[1], "bias_term": False}
        return step.add("Embed", [step.blob(indices)], shape, x.dtype, [x], options)
    if step.net.samples.is_stand_in(length):
        return _gather_within_samples(step, x, indices, axis)
    if (index := scalar(indices)) is not None:
        part = slice(int(index), int(index) + 1 or None)
        return step.reshaped(step.sliced(x, axis, part, 1), shape)
    return step.formula("take({}, {}, {})", x, indices, axis, shape=shape)


def _gather_within_samples(step: Step, x: Blob, indices: Any, axis: int) -> Blob:
    """As `mask[arange(batch), keys]` is exported: the same entries of each sample's own run."""
    count, run = step.net.samples.count or 1, x.run
    within = _for_each_sample(step, indices, run)
    if axis or x.shape[0] != count * run or not ((within >= 0) & (within < run)).all():
        raise NotPerSampleError
    shape = (count, *within.shape, *x.shape[1:])
    runs = step.reshaped(x, (count, run, *x.shape[1:]))
    return step.formula("take({}, {}, 1)", runs, within, shape=shape)


def _for_each_sample(step: Step, indices: Any, steps: Any) -> Any:
    """The first row of constant indices that rise by `steps` from one sample to the next."""
    if not isinstance(indices, np.ndarray) or indices.shape[:1] != (step.net.samples.exported,):
        raise NotPerSampleError
    if (np.diff(indices, axis=0) != steps).any():
        raise NotPerSampleError
    return indices[0, ...]


def _gather_elements(step: Step) -> Blob:
    x, indices = step.value(), step.value(1)
    axis = step.axis(step.op.integer("axis", 0), len(x.shape))
    step.net.samples.along(x.shape, axis)
    for other, (length, wanted) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if step.net.samples.is_stand_in(length):
            indices = step.for_any_batch(indices, other)
            indices = _expanded(step, indices, with_length(indices.shape, other, length))
        elif other != axis and length != wanted:
            x = step.sliced(x, other, slice(0, wanted), wanted)
    return step.formula("take_along_axis({}, {}, {})", x, indices, axis, shape=indices.shape)


def _gather_nd(step: Step) -> Blob:
    x, indices, shared = step.value(), step.value(1), step.op.integer("batch_dims", 0)
    *picks, depth = indices.shape
    if not shared and depth > 1 and picks and step.net.samples.is_stand_in(x.shape[0]):
        within = _for_each_sample(step, indices, np.arange(depth) == 0)
        if x.shape[0] != step.net.samples.count or within[..., 0].any():
            raise NotPerSampleError
        template = "{}[:" + ", {}" * (depth - 1) + "]"
        keys = [step.blob(within[..., part]) for part in range(1, depth)]
        return step.formula(template, x, *keys, shape=(x.shape[0], *picks[1:], *x.shape[depth:]))
    for axis in range(shared, shared + depth):
        step.net.samples.along(x.shape, axis)
    parts = [
        *(
            f"arange({{0}}.shape[{axis}])[:{', None' * (len(picks) - 1 - axis)}]"
            for axis in range(shared)
        ),
        *(f"{{1}}[..., {part}]" for part in range(depth)),
    ]
    shape = (*picks, *x.shape[shared + depth :])
    return step.formula(f"{{0}}[{', '.join(parts)}]", step.blob(x), step.blob(indices), shape=shape)


def _scatter_nd(step: Step) -> Any:
    """Each entry finds the update that names it, if one does."""
    x, indices, updates = (step.value(index) for index in range(3))
    if step.op.text("reduction", "none") != "none":
        raise step.op.error("a reduction is not supported")
    *picks, depth = indices.shape
    count, rows, rest = math.prod(picks), math.prod(x.shape[:depth]), x.shape[depth:]
    step.net.samples.require_none(count, rows)
    if isinstance(rows, int) and rows > LARGEST_INTEGER:
        raise step.op.error(f"it indexes over {LARGEST_INTEGER:,} entries")
    if isinstance(indices, np.ndarray) and isinstance(rows, int):
        named = np.ravel_multi_index(indices.reshape(-1, depth).T, x.shape[:depth], "wrap")
        sources: Any = np.full(rows, -1)
        sources[named] = np.arange(count)
    elif is_static((count, rows)) and count * rows > _MOST_SCATTERED:
        raise step.op.error("with so many indices, they must be constants")
    else:
        flat = step.reshaped(indices, (count, depth))
        place = "0"
        for axis in range(depth):
            index, length = f"{{0}}[:, {axis}]", f"{{1}}[{axis}]"
            place = f"({place} + ({index} < 0)) * {length} + {index}"
        template = f"max(where(arange({{2}})[:, None] == {place}, arange({{3}}), -1), 1)"
        sources = step.formula(template, flat, list(x.shape[:depth]), rows, count, shape=(rows,))
    old, new = step.reshaped(x, (rows, *rest)), step.reshaped(updates, (count, *rest))
    template = f"where({{2}}[:{', None' * len(rest)}] < 0, {{0}}, take({{1}}, {{2}}, 0))"
    return step.reshaped(step.formula(template, old, new, step.blob(sources)), x.shape)


def _expanded(step: Step, x: Value, shape: Dims) -> Any:
    if x.shape == shape:
        return x
    for old, new in zip(x.shape[::-1], shape[::-1], strict=False):
        if old != 1:
            step.require_equal(old, new, "its input's lengths and those that it asks for")
    return step.formula("broadcast_to({}, {})", x, shape, shape=shape)


def _expand(step: Step) -> Any:
    x, wanted, samples = step.value(), step.numbers(1), step.net.samples
    rank = max(len(x.shape), len(wanted))
    shape = []
    for old, new in zip(
        *((1,) * (rank - len(n)) + tuple(n) for n in (x.shape, wanted)), strict=True
    ):
        is_batch = samples.is_stand_in(old) and samples.as_exported([old]) == (new,)
        shape.append(old if is_batch else step.joint_length(old, new))
    return _expanded(step, x, tuple(shape))


def _tile(step: Step) -> Any:
    x, counts = step.value(), step.numbers(1)
    shape = tuple(length * count for length, count in zip(x.shape, counts, strict=True))
    if all(1 in pair for pair in zip(x.shape, counts, strict=True)):
        return _expanded(step, x, shape)
    return step.formula("tile({}, {})", x, counts, shape=shape)


def _constant_of_shape(step: Step) -> Blob:
    value = array_of(step.op.arguments["value"]) if "value" in step.op else np.zeros(1, FLOAT)
    shape = tuple(step.numbers(0))
    return step.formula("full({1}, {0})", value.reshape(()), shape, shape=shape)


def _range(step: Step) -> Blob:
    start, stop, stride = (step.numbers(index)[0] for index in range(3))
    step.net.samples.require_none(start, stop, stride)
    count = -lengths.floor(lengths.divided(start - stop, stride))
    template = "arange({0})" + " * {1}" * (stride != 1) + " + {2}" * (start != 0)
    return step.formula(template, count, stride, start, shape=(count,), dtype=step.value().dtype)


def _trilu(step: Step) -> Blob:
    (diagonal,) = step.numbers(1, "k") or [0]
    template = "triu({}, {})" if step.op.integer("upper", 1) else "tril({}, {})"
    return step.formula(template, step.value(), diagonal, along=[-2, -1])


def _one_hot(step: Step) -> Blob:
    x, depth, values = step.value(), lengths.trunc(step.numbers(1)[0]), step.value(2)
    axis = step.axis(step.op.integer("axis", -1), len(x.shape) + 1)
    shape = (*x.shape[:axis], depth, *x.shape[axis:])
    template = "where(one_hot(trunc({0}) + ({0} <= -1) * {1}, {1}, {2}), {3}[1], {3}[0])"
    return step.formula(template, x, depth, axis, values, shape=shape, dtype=values.dtype)


def padded(step: Step, x: Value, before: Dims, after: Dims, value: Any = 0.0) -> Any:
    """With a constant, which is a number or a value. A negative margin crops."""
    shape = tuple(n + a + b for n, a, b in zip(x.shape, before, after, strict=True))
    if shape == x.shape and not any(before):
        return x
    is_plain = isinstance(value, float) and math.isfinite(value) and is_static(before + after)
    if is_plain and (min(before + after) >= 0 or max(before + after) <= 0):
        return _pad_layer(step, x, before, after, value=value)
    for axis, margins in enumerate(zip(before, after, strict=True)):
        first, last = (n if isinstance(n, Length) else max(n, 0) for n in margins)
        if first or last:
            borders = (with_length(x.shape, axis, each) for each in (first, last))
            parts = ["full({3}, {1})"] * bool(first) + ["{0}"] + ["full({4}, {1})"] * bool(last)
            grown = with_length(x.shape, axis, x.shape[axis] + first + last)
            template = f"concat([{', '.join(parts)}], {{2}})"
            x = step.formula(template, x, value, axis, *borders, shape=grown)
        if (cut := (first - margins[0], last - margins[1])) != (0, 0):
            x = step.sliced(x, axis, slice(cut[0], -cut[1] or None), shape[axis])
    return x


def _pad_layer(step: Step, x: Value, before: Dims, after: Dims, **options: Any) -> Blob:
    shape = tuple(n + a + b for n, a, b in zip(x.shape, before, after, strict=True))
    axes = [axis for axis, pair in enumerate(zip(before, after, strict=True)) if any(pair)]
    step.net.samples.require_none(*(x.shape[axis] for axis in axes))
    margins = {"before": list(before[axes[0] :]), "after": list(after[axes[0] :])}
    return step.layer("Pad", x, shape=shape, **margins, **options)


def _pad(step: Step) -> Any:
    x, mode, pads = step.value(), step.op.text("mode", "constant"), step.numbers(1, "pads")
    rank = len(x.shape)
    axes = [step.axis(each, rank) for each in step.static(3, "axes")] or list(range(rank))
    halves = (dict(zip(axes, n, strict=True)) for n in (pads[: len(axes)], pads[len(axes) :]))
    before, after = (tuple(half.get(axis, 0) for axis in range(rank)) for half in halves)
    if mode == "constant" or not any(pads):
        value = step.value(2) if step.has(2) else np.array(step.op.real("value", 0))
        fill = step.reshaped(value, ()) if scalar(value) is None else scalar(value)
        return padded(step, x, before, after, fill)
    if mode not in ("edge", "reflect", "wrap"):
        raise step.op.error(f'the mode "{mode}" is not supported')
    if mode != "wrap" and is_static(before + after) and min(pads) >= 0:
        mirrored = zip(x.shape, before, after, strict=True)
        if mode == "edge" or all(isinstance(n, Length) or max(a, b) < n for n, a, b in mirrored):
            return _pad_layer(step, x, before, after, mode=mode.upper())
    place = {
        "edge": "clip(arange({1}) - {2}, 0, {3} - 1)",
        "reflect": "{3} - 1 - abs((arange({1}) - {2}) % maximum(2 * {3} - 2, 1) - ({3} - 1))",
        "wrap": "(arange({1}) - {2}) % {3}",
    }[mode]
    for axis, (length, first, last) in enumerate(zip(x.shape, before, after, strict=True)):
        if any(isinstance(each, int) and each < 0 for each in (first, last)):
            raise step.op.error(f'the mode "{mode}" cannot crop')
        if first or last:
            shape = with_length(x.shape, axis, length + first + last)
            template = f"take({{0}}, {place}, {axis})"
            x = step.formula(template, x, shape[axis], first, length, shape=shape)
    return x


def _depth_to_space(step: Step) -> Any:
    x, side = step.value(), step.op.integer("blocksize", 1)
    n, channels, height, width = x.shape
    depth = channels // side**2
    if step.op.text("mode", "DCR") == "DCR":
        y = step.permuted(
            step.reshaped(x, (n, side, side, depth, height, width)), (0, 3, 4, 1, 5, 2)
        )
    else:
        y = step.permuted(
            step.reshaped(x, (n, depth, side, side, height, width)), (0, 1, 4, 2, 5, 3)
        )
    return step.reshaped(y, (n, depth, height * side, width * side))


def _space_to_depth(step: Step) -> Any:
    x, side = step.value(), step.op.integer("blocksize", 1)
    n, channels, height, width = x.shape
    y = step.reshaped(x, (n, channels, height // side, side, width // side, side))
    is_by_block = step.op.text("mode", "DCR") == "DCR"
    y = step.permuted(y, (0, 3, 5, 1, 2, 4) if is_by_block else (0, 1, 3, 5, 2, 4))
    return step.reshaped(y, (n, channels * side**2, height // side, width // side))


TRANSLATIONS: Mapping[str, Translation] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterND": _scatter_nd,
    "SequenceAt": lambda step: step.value()[step.static(1)[0]],
    "Shape": _shape,
    "Size": lambda step: of_numbers(math.prod(step.value().shape)),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}
