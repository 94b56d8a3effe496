"""Operators with windows, channels or weights."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.formats.caffe2.step import Step
from grouphead.formats.translation.drafts import Computed

# The values of the argument `legacy_pad`, besides 0 for none.
_VALID, _SAME, _CAFFE_POOLING = 1, 2, 3


def _to_nchw(step: Step, axes: int = 2) -> Computed:
    """The first input, which has this many spatial axes."""
    if not step.op.channels_last:
        return step.blob()
    return step.add("Permute", step.blob(), order=[0, axes + 1, *range(1, axes + 1)])


def _to_own_order(step: Step, y: Computed, axes: int = 2) -> Computed:
    return step.add("Permute", y, order=[0, *range(2, axes + 2), 1]) if step.op.channels_last else y


def _filters(step: Step) -> NDArray[Any]:
    filters = step.constant(1, axes=3)
    return np.moveaxis(filters, -1, 1) if step.op.channels_last else filters


def _vectors(step: Step, start: int, stop: int) -> list[NDArray[Any]]:
    return [step.constant(index).ravel() for index in range(start, min(stop, len(step.values)))]


def _convolution(step: Step) -> Computed:
    op, filters = step.op, _filters(step)
    outputs, _, *kernel = filters.shape
    axes, bias = len(kernel), _vectors(step, 2, 3)
    x, stride = _to_nchw(step, axes), op.per_axis("stride", axes, 1)
    before, after = op.pads(axes)
    shared = list(map(min, before, after))
    if op.integer("legacy_pad", 0) == _SAME:
        x = step.add("Pad", x, same_kernel=kernel, same_stride=stride)
    elif op.integer("legacy_pad", 0) not in (0, _VALID):
        raise op.error("its legacy_pad is one for pooling; give the padding as pads")
    elif before != after:
        extra = np.subtract([before, after], shared).tolist()
        x = step.add("Pad", x, before=extra[0], after=extra[1])
    y = step.add(
        "Convolution",
        x,
        weights=[filters, *bias],
        num_output=outputs,
        kernel_size=kernel,
        stride=stride,
        pad=shared,
        dilation=op.per_axis("dilation", axes, 1),
        group=op.integer("group", 1),
        bias_term=bool(bias),
    )
    if op.type == "ConvRelu" or op.text("activation", "").lower() == "relu":
        y = step.add("ReLU", y)
    return _to_own_order(step, y, axes)


def _transposed_convolution(step: Step) -> Computed:
    op, filters = step.op, _filters(step)
    _, outputs_per_group, *kernel = filters.shape
    axes, bias, group = len(kernel), _vectors(step, 2, 3), op.integer("group", 1)
    before, after = op.pads(axes)
    after = np.subtract(after, op.per_axis("adj", axes, 0)).tolist()
    shared = [max(min(pair), 0) for pair in zip(before, after, strict=True)]
    is_even = before == after
    y = step.add(
        "Deconvolution",
        _to_nchw(step, axes),
        weights=[filters, *bias * is_even],
        num_output=outputs_per_group * group,
        kernel_size=kernel,
        stride=op.per_axis("stride", axes, 1),
        pad=shared,
        group=group,
        bias_term=bool(bias) and is_even,
    )
    if not is_even:
        extra = np.subtract(shared, [before, after]).tolist()
        y = step.add("Pad", y, before=extra[0], after=extra[1])
        y = step.add("Bias", y, weights=bias) if bias else y
    return _to_own_order(step, y, axes)


def _pooling(step: Step) -> Computed:
    op = step.op
    axes = len(op.integers("kernels")) or {"1D": 1, "3D": 3}.get(op.type[-2:], 2)
    options: dict[str, Any] = {"global_pooling": True}
    if not op.integer("global_pooling", 0):
        if set(op.per_axis("dilation", axes, 1)) != {1}:
            raise op.error("Caffe2 has no dilated pooling")
        padding = {_SAME: "SAME", _CAFFE_POOLING: "CEIL"}.get(op.integer("legacy_pad", 0))
        before, after = op.pads(axes)
        options = {
            "kernel_size": op.per_axis("kernel", axes, 0),
            "stride": op.per_axis("stride", axes, 1),
            "pad": before,
            "pad_after": before if padding else after,
            "padding": padding or "EXPLICIT",
            "count_include_pad": bool(op.integer("count_include_pad", 0)),
        }
    pool = "MAX" if op.type.startswith("Max") else "AVE"
    return _to_own_order(
        step, step.add("PoolingND", _to_nchw(step, axes), pool=pool, **options), axes
    )


def _fully_connected(step: Step) -> Computed:
    op, weights, bias = step.op, step.constant(1, axes=1), _vectors(step, 2, 3)
    matrix = weights.reshape(math.prod(weights.shape[: op.integer("axis_w", 1)]), -1)
    transpose = op.type == "FCTransposed"
    return step.add(
        "InnerProduct",
        step.blob(),
        weights=[matrix, *bias],
        num_output=matrix.shape[transpose],
        axis=op.integer("axis", 1),
        transpose=transpose,
        bias_term=bool(bias),
    )


def _scaled(step: Step, x: Computed, axis: int) -> Computed:
    """Times the second input, plus the third."""
    weights = [step.constant(index).ravel() for index in (1, 2)]
    return step.add("Scale", x, weights=weights, axis=axis, bias_term=True)


def _channel_axis(step: Step) -> int:
    return -1 if step.op.channels_last else 1


def _batch_norm(step: Step) -> Computed:
    scale, bias, mean, variance = (step.constant(index).ravel() for index in range(1, 5))
    if not scale.size == bias.size == mean.size == variance.size:
        raise step.op.error("its scale, bias, mean and variance differ in length")
    eps = step.op.real("epsilon", 1e-5)
    if not step.op.integer("is_test", 0):
        weights = [mean, variance, np.ones(1)]
        y = step.add("BatchNorm", _to_nchw(step), weights=weights, use_global_stats=False, eps=eps)
        return _to_own_order(step, _scaled(step, y, 1))
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance.astype(np.float64) + eps)
        weights = [each.astype(np.float32) for each in (factor, bias - mean * factor)]
    return step.add("Scale", step.blob(), weights=weights, axis=_channel_axis(step), bias_term=True)


def _instance_norm(step: Step) -> Computed:
    y = step.add("Standardize", _to_nchw(step), axis=2, eps=step.op.real("epsilon", 1e-5))
    return _to_own_order(step, _scaled(step, y, 1))


def _grouped(step: Step, default: int) -> Computed:
    """The first input with its channels on two axes, the first of them for the groups."""
    shape = [step.op.integer("group", default), -1]
    return step.add("Reshape", _to_nchw(step), shape=shape, axis=1, num_axes=1)


def _group_norm(step: Step) -> Computed:
    y = step.add("Standardize", _grouped(step, 32), axis=2, eps=step.op.real("epsilon", 1e-5))
    return _to_own_order(step, _scaled(step, step.add("Flatten", y, axis=1, end_axis=2), 1))


def _layer_norm(step: Step) -> Computed:
    x, axis = step.blob(), step.op.integer("axis", 1)
    y = step.add("Standardize", x, axis=axis, eps=step.op.real("epsilon", 1e-5))
    if len(step.values) == 1:
        return y
    return step.add("ReshapeLike", _scaled(step, step.add("Flatten", y, axis=axis), -1), x)


def _elementwise_linear(step: Step) -> Computed:
    x = step.blob()
    rows = step.add("Flatten", x, axis=step.op.integer("axis", 1))
    return step.add("ReshapeLike", _scaled(step, rows, -1), x)


def _channel_shuffle(step: Step) -> Computed:
    swapped = step.add("Permute", _grouped(step, 1), order=[0, 2, 1])
    return _to_own_order(step, step.add("Flatten", swapped, axis=1, end_axis=2))


def _prelu(step: Step) -> Computed:
    slopes = step.constant(1).ravel()
    if slopes.size == 1:
        return step.add("ReLU", step.blob(), negative_slope=float(slopes[0]))
    return _to_own_order(step, step.add("PReLU", _to_nchw(step), weights=[slopes]))


def _lrn(step: Step) -> Computed:
    op = step.op
    y = step.add(
        "LRN",
        _to_nchw(step),
        local_size=op.integer("size", 0),
        alpha=op.real("alpha", 0),
        beta=op.real("beta", 0),
        k=op.real("bias", 1),
    )
    return _to_own_order(step, y)


def _pad_image(step: Step) -> Computed:
    op, channels = step.op, [0] * step.op.channels_last
    before, after = (each + channels for each in op.pads(2))
    mode, value = op.text("mode", "constant"), op.real("value", 0)
    return step.add("Pad", step.blob(), before=before, after=after, mode=mode, value=value)


def _resize(step: Step) -> Computed:
    op = step.op
    scales = [op.real("height_scale", 1), op.real("width_scale", 1)]
    if len(step.values) > 1:
        scales = step.constant(1).ravel().tolist()
    if len(scales) != 2:
        raise op.error(f"it needs 2 scales, but has {len(scales)}")
    mode = "NEAREST" if op.type == "ResizeNearest" else "BILINEAR"
    y = step.add("Resize", _to_nchw(step), mode=mode, height_scale=scales[0], width_scale=scales[1])
    return _to_own_order(step, y)


def _roi_pool(step: Step) -> Computed:
    op = step.op
    y = step.add(
        "ROIPooling",
        _to_nchw(step),
        step.blob(1),
        pooled_h=op.integer("pooled_h", 1),
        pooled_w=op.integer("pooled_w", 1),
        spatial_scale=op.real("spatial_scale", 1),
    )
    return _to_own_order(step, y)


_RANKS = ("", "1D", "2D", "3D")
TRANSLATIONS: Mapping[str, Callable[[Step], Computed]] = {
    **{f"Conv{rank}": _convolution for rank in (*_RANKS, "Relu")},
    **{f"{kind}Pool{rank}": _pooling for kind in ("Max", "Average") for rank in _RANKS},
    "AffineChannel": lambda step: _scaled(step, step.blob(), _channel_axis(step)),
    "ChannelShuffle": _channel_shuffle,
    "ConvTranspose": _transposed_convolution,
    "ElementwiseLinear": _elementwise_linear,
    "FC": _fully_connected,
    "FCTransposed": _fully_connected,
    "GroupNorm": _group_norm,
    "InstanceNorm": _instance_norm,
    "LRN": _lrn,
    "LayerNorm": _layer_norm,
    "PRelu": _prelu,
    "PadImage": _pad_image,
    "ResizeNearest": _resize,
    "RoIPool": _roi_pool,
    "SpatialBN": _batch_norm,
    "UpsampleBilinear": _resize,
}
