"""Layers with windows, and layers that resize."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.deployment.onnx.builder import (
    END,
    Builder,
    Converter,
    InexpressibleError,
    fixed,
    product,
    whole,
)
from grouphead.ir.shapes import Shape
from grouphead.layers.images.pooling import SPP, Pooling, PoolingND
from grouphead.layers.images.regions import ROIPooling
from grouphead.layers.images.resizing import Interp, Resize
from grouphead.layers.images.windows import Windows, per_axis
from grouphead.layers.normalization import LRN
from grouphead.spec.net import Phase

_LOWEST = float(np.finfo(np.float32).min)


def _spelt(layer: Any, option: str, axes: int, default: int) -> Shape:
    stem = option.removesuffix("_size")
    pair = getattr(layer, f"{stem}_h", None), getattr(layer, f"{stem}_w", None)
    return per_axis(option, getattr(layer, option), pair, axes, default)


def _filtered(layer: Any, b: Builder, operator: str, weights: Sequence[NDArray[Any]]) -> list[str]:
    return _slid(layer, b, operator, weights[0].shape, [*map(b.constant, weights)])


def _dynamic_convolution(layer: Any, b: Builder) -> list[str]:
    filters = tuple(length.declared for length in b.bottom_lengths[1])
    images = replace(b, bottom=b.bottom[:1], bottom_lengths=b.bottom_lengths[:1])
    return _slid(layer, images, "Conv", filters, b.bottom[1:])


def _slid(layer: Any, b: Builder, operator: str, filters: Shape, given: Sequence[str]) -> list[str]:
    """The operators take one axis before the channels, and at least one after them."""
    axis, axes, tops = layer.axis % len(b.shape), len(filters) - 2, []
    if not axes:
        raise InexpressibleError("it has no spatial axis")
    outputs = b.top_shape[axis]
    attributes = {
        "kernel_shape": filters[2:],
        "strides": _spelt(layer, "stride", axes, 1),
        "pads": _spelt(layer, "pad", axes, 0) * 2,
        "dilations": _spelt(layer, "dilation", axes, 1),
        "group": (b.shape[axis] if operator == "Conv" else outputs) // filters[1],
    }
    if operator == "Conv":
        # Caffe lets a kernel overhang the end of its image, and ONNX needs padding there.
        pads, sides = _spelt(layer, "pad", axes, 0), b.shape[axis + 1 :]
        spans = (np.array(filters[2:]) - 1) * _spelt(layer, "dilation", axes, 1) + 1
        attributes["pads"] = pads + tuple(np.maximum(pads, spans - sides - pads).tolist())
    for x, bottom, top in zip(b.bottom, b.bottom_lengths, b.top_lengths, strict=True):
        batch = product(bottom[:axis])
        y = b(operator, b.reshape(x, bottom, (batch, *bottom[axis:])), *given, **attributes)
        tops.append(b.reshape(y, (batch, *top[axis:]), top))
    return tops


def _im2col(layer: Any, b: Builder) -> list[str]:
    """A convolution in which each filter picks one tap of one channel."""
    channels, *image = b.shape[layer.axis :]
    kernel = _spelt(layer, "kernel_size", len(image), 1)
    filters = np.tile(np.eye(math.prod(kernel), dtype=np.float32), (channels, 1))
    return _filtered(layer, b, "Conv", [filters.reshape(-1, 1, *kernel)])


def _pooled(b: Builder, x: str, kind: str, windows: Sequence[Windows], tops: int = 1) -> list[str]:
    """A mean is over the whole kernel. Padding that a runtime would refuse is made beforehand."""
    before, after = [each.pad for each in windows], list(map(_pad_after, windows))
    if any(max(each.pad, each.reach) >= each.kernel for each in windows):
        if tops > 1:
            raise InexpressibleError("it gives the places of maxima in windows that are empty")
        x = b("Pad", x, whole(0, 0, *before, 0, 0, *after), _LOWEST if kind == "Max" else 0)
        before = after = [0] * len(windows)
    attributes: dict[str, Any] = {
        "kernel_shape": [each.kernel for each in windows],
        "strides": [each.stride for each in windows],
        "pads": before + after,
    }
    if kind == "Average":
        attributes["count_include_pad"] = True
    return b.several(tops, f"{kind}Pool", x, **attributes)


def _pad_after(windows: Windows) -> int:
    """The same as before, where that gives as many windows, since more runtimes take it."""
    count = (windows.length + 2 * windows.pad - windows.kernel) // windows.stride + 1
    return windows.pad if count == windows.count else windows.reach


def _mean(b: Builder, windows: Sequence[Windows], counted_pad: Sequence[int]) -> str:
    """A mean over what lies within `counted_pad` of the image, on each axis."""
    factors = []
    for along, margin in zip(windows, counted_pad, strict=True):
        starts = np.arange(along.count) * along.stride - along.pad
        counts = np.minimum(starts + along.kernel, along.length + margin) - starts.clip(-margin)
        factors.append(along.kernel / counts.clip(1))
    (y,), factor = _pooled(b, b.x, "Average", windows), np.asarray(math.prod(np.ix_(*factors)))
    return y if (factor == 1).all() else b("Mul", y, factor)


def _pooling(layer: Pooling, b: Builder) -> list[str]:
    if layer.global_pooling and layer.pool != "STOCHASTIC" and len(b.top_lengths) == 1:
        return [b("GlobalMaxPool" if layer.pool == "MAX" else "GlobalAveragePool", b.x)]
    image, windows = b.shape[2:], layer.windows(b.shape)
    if layer.pool == "AVE":
        return [_mean(b, windows, [each.pad for each in windows])]
    if layer.pool == "MAX":
        y, *places = _pooled(b, b.x, "Max", windows, len(b.top_lengths))
        return [y, *(b.real(b("Mod", each, whole(math.prod(image)))) for each in places)]
    if b.phase == Phase.TRAIN:
        raise InexpressibleError("it draws at random even in the test phase")
    total, squares = (_pooled(b, x, "Average", windows)[0] for x in (b.x, b("Mul", b.x, b.x)))
    return [b("Where", b("Greater", total, 0), b("Div", squares, total), 0)]


def _pooling_nd(layer: PoolingND, b: Builder) -> str:
    if layer.global_pooling:
        return b("GlobalMaxPool" if layer.pool == "MAX" else "GlobalAveragePool", b.x)
    windows = layer.windows(b.shape)
    if layer.pool == "MAX":
        return _pooled(b, b.x, "Max", windows)[0]
    counted = [max(each.pad, each.reach) * layer.count_include_pad for each in windows]
    return _mean(b, windows, counted)


def _pyramid(layer: SPP, b: Builder) -> str:
    leading = b.bottom_lengths[0][:2]
    grids = [
        _pooling(pooling, replace(b, top_lengths=[leading + fixed(*grid[2:])]))[0]
        for pooling, grid in layer._levels(b.shape)
    ]
    return b("Concat", *(b("Flatten", grid) for grid in grids), axis=1) if grids[1:] else grids[0]


def _lrn(layer: LRN, b: Builder) -> str:
    size, half = layer.local_size, layer.local_size // 2
    is_across = layer.norm_region == "ACROSS_CHANNELS"
    alpha, beta, k = map(float, (layer.alpha, layer.beta, layer.k if is_across else 1))
    if is_across and alpha > 0 and beta > 0:
        return b("LRN", b.x, size=size, alpha=alpha, beta=beta, bias=k)
    squares = b("Unsqueeze", b("Mul", b.x, b.x), whole(1))
    kernel, pads = ([n, m, m] if is_across else [m, n, n] for n, m in ((size, 1), (half, 0)))
    means = b("AveragePool", squares, kernel_shape=kernel, pads=pads * 2, count_include_pad=True)
    scale = b("Add", b("Mul", b("Squeeze", means, whole(1)), alpha), k)
    return b("Mul", b.x, b("Pow", scale, -beta))


def _bilinear(b: Builder, x: str) -> str:
    sizes = b("Concat", b.part(b("Shape", x), 0, 0, 2), whole(*b.top_shape[2:]), axis=0)
    return b(
        "Resize", x, "", "", sizes, mode="linear", coordinate_transformation_mode="align_corners"
    )


def _interp(layer: Interp, b: Builder) -> str:
    x = b.x
    for axis in (2, 3) if layer.pad_beg or layer.pad_end else ():
        x = b.part(x, axis, -layer.pad_beg, layer.pad_end or END)
    return _bilinear(b, x)


def _resize(layer: Resize, b: Builder) -> str:
    if layer.mode == "BILINEAR":
        return _bilinear(b, b.x)
    y = b.x
    for axis, scale in ((2, layer.height_scale), (3, layer.width_scale)):
        places = np.arange(b.top_shape[axis], dtype=np.float32) / np.float32(scale)
        y = b("Gather", y, places.astype(np.int64).clip(max=b.shape[axis] - 1), axis=axis)
    return y


def _roi_pooling(layer: ROIPooling, b: Builder) -> str:
    lengths, grid = b.bottom_lengths[1], [layer.pooled_h, layer.pooled_w]
    regions = b.reshape(b.bottom[1], lengths, (lengths[0], *fixed(5)))
    return b(
        "MaxRoiPool", b.x, regions, pooled_shape=grid, spatial_scale=float(layer.spatial_scale)
    )


def _upsample(layer: Any, b: Builder) -> str:
    """MaxUnpool counts places from the start of the batch, and a mask from that of its plane."""
    values, places = (b("Reshape", each, whole(0, 0, -1)) for each in b.bottom)
    image = b.top_shape[2:]
    shape = b("Concat", b.part(b("Shape", b.x), 0, 0, 2), whole(math.prod(image)), axis=0)
    planes = b("ScatterElements", b("Expand", 0, shape), b.indices(places), values, axis=2)
    return b("Reshape", planes, whole(0, 0, *image))


CONVERTERS: Mapping[str, Converter] = {
    **dict.fromkeys(
        ("Convolution", "ConvolutionDepthwise", "DepthwiseConvolution"),
        lambda layer, b: _filtered(layer, b, "Conv", b.weights),
    ),
    "Deconvolution": lambda layer, b: _filtered(layer, b, "ConvTranspose", b.weights),
    "DynamicConvolution": _dynamic_convolution,
    "Im2col": _im2col,
    "Interp": _interp,
    "LRN": _lrn,
    "Pooling": _pooling,
    "PoolingND": _pooling_nd,
    "ROIPooling": _roi_pooling,
    "Resize": _resize,
    "SPP": _pyramid,
    "Upsample": _upsample,
}
