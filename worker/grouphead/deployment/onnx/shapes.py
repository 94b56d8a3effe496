"""Layers that rearrange, pick, reduce or multiply matrices."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from grouphead.deployment.onnx.builder import (
    END,
    Builder,
    Converter,
    InexpressibleError,
    fixed,
    product,
    whole,
)
from grouphead.layers.images.padding import Pad
from grouphead.layers.joining import Concat, Slice
from grouphead.layers.products import InnerProduct, MatrixProduct
from grouphead.layers.reduction import ArgMax, ReduceAxes, Reduction
from grouphead.layers.reshaping import Crop, Narrow, Permute, Tile


def _inner_product(layer: InnerProduct, b: Builder) -> str:
    lengths, axis = b.bottom_lengths[0], layer.axis % len(b.shape)
    x = b.reshape(b.x, lengths, [*lengths[:axis], product(lengths[axis:])])
    matrix, *bias = b.weights
    if axis == 1:
        return b("Gemm", x, matrix, *bias, transB=not layer.transpose)
    y = b("MatMul", x, matrix if layer.transpose else matrix.T)
    return b("Add", y, *bias) if bias else y


def _matrix_product(layer: MatrixProduct, b: Builder) -> str:
    flags = (layer.transpose_a, layer.transpose_b)
    pair = (
        b("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2]) if flag else x
        for x, rank, flag in zip(b.bottom, map(len, b.bottom_lengths), flags, strict=True)
    )
    return b("MatMul", *pair)


def _axis(*choices: int | None) -> int:
    return next((each for each in choices if each is not None), 1)


def _concat(layer: Concat, b: Builder) -> str:
    return b("Concat", *b.bottom, axis=_axis(layer.axis, layer.concat_dim))


def _slice(layer: Slice, b: Builder) -> list[str]:
    axis, points = _axis(layer.axis, layer.slice_dim), layer.slice_point
    if not points:
        return b.several(len(b.top_lengths), "Split", b.x, axis=axis)
    return [b.part(b.x, axis, *bounds) for bounds in zip((0, *points), (*points, END), strict=True)]


def _narrow(layer: Narrow, b: Builder) -> str:
    return b.part(b.x, layer.axis, layer.start, END if layer.stop is None else layer.stop)


def _permute(layer: Permute, b: Builder) -> str:
    return b("Transpose", b.x, perm=list(dict.fromkeys([*layer.order, *range(len(b.shape))])))


def _crop(layer: Crop, b: Builder) -> str:
    axes = range(len(b.shape))[layer.axis :]
    starts = np.broadcast_to(whole(*layer.offset or (0,)), len(axes))
    if not any(length.varies for length in b.top_lengths[0][axes.start :]):
        return b("Slice", b.x, starts, starts + b.top_shape[axes.start :], whole(*axes))
    lengths = b.part(b("Shape", b.bottom[1]), 0, axes.start, axes.stop)
    return b("Slice", b.x, starts, b("Add", lengths, starts), whole(*axes))


def _pad(layer: Pad, b: Builder) -> str:
    margins = np.array(layer.margins(b.shape), np.int64).reshape(-1, 2)
    y = b("Pad", b.x, margins.clip(min=0).T.ravel(), layer.value, mode=layer.mode.lower())
    for axis, (before, after) in enumerate(margins.clip(max=0).tolist()):
        if before or after:
            y = b.part(y, axis, -before, after or END)
    return y


def _tile(layer: Tile, b: Builder) -> str:
    counts = np.ones(len(b.shape), np.int64)
    counts[layer.axis] = layer.tiles
    return b("Tile", b.x, counts)


def _reduced(b: Builder, operation: str, axes: list[int], keep: bool) -> str:
    if operation == "Sum":
        return b("ReduceSum", b.x, whole(*axes), keepdims=keep)
    return b(f"Reduce{operation}", b.x, axes=axes, keepdims=keep)


def _reduction(layer: Reduction, b: Builder) -> str:
    operation = {"SUM": "Sum", "ASUM": "L1", "SUMSQ": "SumSquare", "MEAN": "Mean"}[layer.operation]
    y = _reduced(b, operation, layer.reduced(b.shape), keep=False)
    return y if layer.coeff == 1 else b("Mul", y, layer.coeff)


def _reduce_axes(layer: ReduceAxes, b: Builder) -> str:
    axes, operation = layer.reduced(b.shape), layer.operation
    if not operation.startswith("ARG"):
        return _reduced(b, operation.capitalize(), axes, layer.keep_dims)
    if len(axes) != 1:
        raise InexpressibleError(f"{operation} takes one axis there")
    operator = "ArgMax" if operation == "ARGMAX" else "ArgMin"
    return b.real(b(operator, b.x, axis=axes[0], keepdims=layer.keep_dims))


def _arg_max(layer: ArgMax, b: Builder) -> str:
    """Of equal values, Caffe takes the last and ONNX the first. So the axis is reversed."""
    lengths, axis = b.bottom_lengths[0], _axis(layer.axis)
    x = b.x if layer.axis is not None else b("Flatten", b.x, axis=1)
    count = product(lengths[1:]) if layer.axis is None else lengths[axis]
    if count.varies:
        raise InexpressibleError("it searches across the batch")
    backwards = b("Slice", x, whole(-1), whole(-END), whole(axis), whole(-1))
    values, places = b.several(2, "TopK", backwards, whole(layer.top_k), axis=axis)
    places = b("Sub", count.declared - 1, b.real(places))
    if layer.axis is not None:
        return values if layer.out_max_val else places
    parts = [places, values][: 1 + layer.out_max_val]
    return b.as_top(b("Concat", *parts, axis=1), (lengths[0], *fixed(layer.top_k * len(parts))))


def _embed(_: Any, b: Builder) -> str:
    table, *bias = b.weights
    return b("Gather", table + sum(bias), b.indices(b.x))


CONVERTERS: Mapping[str, Converter] = {
    **dict.fromkeys(
        ("Flatten", "Reshape", "ReshapeLike"), lambda _, b: b.as_top(b.x, b.bottom_lengths[0])
    ),
    "ArgMax": _arg_max,
    "BatchReindex": lambda _, b: b("Gather", b.x, b.indices(b.bottom[1])),
    "Concat": _concat,
    "Crop": _crop,
    "Embed": _embed,
    "InnerProduct": _inner_product,
    "MatrixProduct": _matrix_product,
    "Narrow": _narrow,
    "Pad": _pad,
    "Permute": _permute,
    "ReduceAxes": _reduce_axes,
    "Reduction": _reduction,
    "RequireShape": lambda _, b: [],
    "ReverseAxes": lambda _, b: b("Transpose", b.x),
    "Slice": _slice,
    "Split": lambda _, b: [b.x] * len(b.top_lengths),
    "Tile": _tile,
}
