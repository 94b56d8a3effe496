"""Layers in a form that both Caffe 1.0 and OpenCV's reader compute right, where there is one."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.ir.shapes import Shape
from grouphead.layers.forks.ssd import Suppression
from grouphead.layers.images.pooling import Pooling
from grouphead.layers.images.windows import per_axis
from grouphead.spec.net import Phase

_EXACT_BOUND = 64
"""Up to this size, adding a Clip's bound and taking it away again loses little."""


@dataclass(frozen=True)
class CaffeLayer:
    """`options` are those to write. `settings` has all of the original's, with their defaults."""

    name: str
    type: str
    bottom: Sequence[str]
    top: Sequence[str]
    options: Mapping[str, Any]
    weights: Sequence[NDArray[Any]] = ()
    phase: str | None = None
    settings: Any = None
    bottom_shape: Shape = ()
    top_shapes: Sequence[Shape] = ()

    def but(self, **options: Any) -> "CaffeLayer":
        return replace(self, options={**self.options, **options})


Layers = Iterator[CaffeLayer]
_Link = tuple[str, Mapping[str, Any]]


def _chain(layer: CaffeLayer, *links: _Link) -> Layers:
    """Layers of one bottom each, that lead from the layer's bottom to its top."""
    bottom = layer.bottom[0]
    for number, (kind, options) in enumerate(links, 1):
        name = layer.name if number == len(links) else f"{layer.name}/{number}"
        top = layer.top[0] if number == len(links) else name
        yield CaffeLayer(name, kind, [bottom], [top], options)
        bottom = top


def _line(scale: float = 1, shift: float = 0) -> _Link:
    return "Power", {"scale": scale, "shift": shift}


def _convolution(layer: CaffeLayer) -> Layers:
    """One for each bottom, with a number for each axis unless there are two."""
    filters, *bias = layer.weights
    if layer.type == "ConvolutionDepthwise":
        layer = replace(layer, type="Convolution").but(num_output=len(filters), group=len(filters))
    elif layer.type == "DepthwiseConvolution":
        layer = replace(layer, type="Convolution")
    axes = filters.ndim - 2
    for key, default in (("kernel_size", 1), ("stride", 1), ("pad", 0)) if axes != 2 else ():
        given = getattr(layer.settings, key)
        layer = layer.but(**{key: per_axis(key, given, (None, None), axes, default)})
    dilation = per_axis("dilation", layer.settings.dilation, (None, None), axes, 1)
    if max(dilation, default=1) > 1 and layer.type == "Deconvolution":
        extent = [d * (k - 1) + 1 for d, k in zip(dilation, filters.shape[2:], strict=True)]
        spread = np.zeros((*filters.shape[:2], *extent), np.float32)
        spread[tuple(slice(None, None, step) for step in (1, 1, *dilation))] = filters
        layer = replace(layer, weights=[spread, *bias])
        layer = layer.but(kernel_size=extent, kernel_h=None, kernel_w=None, dilation=None)
    elif axes != 2:
        layer = layer.but(dilation=dilation)
    for index, (bottom, top) in enumerate(zip(layer.bottom, layer.top, strict=True)):
        name = f"{layer.name}/{index}" if index else layer.name
        yield replace(layer, name=name, bottom=[bottom], top=[top])


def _pooling(layer: CaffeLayer) -> Layers:
    """Caffe 1.0 always rounds the size up, and its successors disagree on how to say otherwise.

    So a last row or column too many is cropped, to the size that a second pooling gives.
    """
    pooling, options = layer.settings, {"pool": layer.settings.pool}
    if pooling.global_pooling:
        yield replace(layer, options=options | {"global_pooling": True})
        return
    for key, default in (("kernel_size", 1), ("stride", 1), ("pad", 0)):
        sides = [f"{key.removesuffix('_size')}_{side}" for side in "hw"]
        pair = getattr(pooling, sides[0]), getattr(pooling, sides[1])
        height, width = per_axis(key, getattr(pooling, key), pair, 2, default)
        options |= {key: height} if height == width else {sides[0]: height, sides[1]: width}
    (rounded_up,) = Pooling.model_validate(options).top_shapes([layer.bottom_shape], 1)
    *_, rows, columns = np.subtract(rounded_up, layer.top_shapes[0]).tolist()
    if not rows and not columns:
        yield replace(layer, options=options)
        return
    wholes, size = [f"{top}/rounded_up" for top in layer.top], f"{layer.name}/size"
    yield replace(layer, name=f"{layer.name}/rounded_up", top=wholes, options=options)
    yield CaffeLayer(
        size,
        "Pooling",
        wholes[:1],
        [size],
        {"pool": "MAX", "kernel_h": 1 + rows, "kernel_w": 1 + columns},
    )
    for index, (whole, top) in enumerate(zip(wholes, layer.top, strict=True)):
        name = f"{layer.name}/{index}" if index else layer.name
        yield CaffeLayer(name, "Crop", [whole, size], [top], {"axis": 2, "offset": [0]})


def _inner_product(layer: CaffeLayer) -> Layers:
    matrix, *bias = layer.weights
    weights = [matrix.T if layer.settings.transpose else matrix, *bias]
    yield replace(layer, weights=weights).but(transpose=None)


def _affine(layer: CaffeLayer) -> Layers:
    """Whatever Scale and Bias learn is written as a Scale of one bottom, or if scalar a Power."""
    weights = list(layer.weights)
    if len(layer.bottom) > 1 and weights:
        scaled = f"{layer.name}/scaled"
        yield replace(layer, name=scaled, top=[scaled], weights=()).but(bias_term=None)
        layer = replace(layer, type="Bias", bottom=[scaled]).but(num_axes=weights[0].ndim)
    if layer.type == "Bias" and weights:
        weights.insert(0, np.ones_like(weights[0]))
        layer = replace(layer, type="Scale", weights=weights).but(bias_term=True)
    if weights and not weights[0].ndim:
        yield from _chain(layer, _line(*map(float, weights)))
    else:
        yield layer


def _prelu(layer: CaffeLayer) -> Layers:
    (slope,) = layer.weights
    yield from [layer] if slope.ndim else _chain(layer, ("ReLU", {"negative_slope": float(slope)}))


def _swish(layer: CaffeLayer) -> Layers:
    gate = f"{layer.name}/gate"
    yield from _chain(
        replace(layer, name=gate, top=[gate]), _line(layer.settings.beta), ("Sigmoid", {})
    )
    yield CaffeLayer(layer.name, "Eltwise", [*layer.bottom, gate], layer.top, {"operation": "PROD"})


def _clip(layer: CaffeLayer) -> Layers:
    low, high = (0, 6) if layer.type == "ReLU6" else (layer.settings.min, layer.settings.max)
    relu: _Link = ("ReLU", {})
    if max(abs(low), abs(high)) > _EXACT_BOUND:
        yield layer
    else:
        yield from _chain(layer, _line(1, -low), relu, _line(-1, high - low), relu, _line(-1, high))


def _axpy(layer: CaffeLayer) -> Layers:
    """BVLC Caffe lacks it, and OpenCV scales the third bottom in place of the second."""
    a, x, y = layer.bottom
    flat, scaled = f"{layer.name}/1", f"{layer.name}/2"
    yield CaffeLayer(flat, "Flatten", [a], [flat], {})
    yield CaffeLayer(scaled, "Scale", [x, flat], [scaled], {"axis": 0})
    yield CaffeLayer(layer.name, "Eltwise", [scaled, y], layer.top, {})


def _dropout(layer: CaffeLayer) -> Layers:
    """Only one fork knows `scale_train`."""
    own, plain = layer.settings, layer.but(scale_train=None)
    if own.scale_train:
        yield plain.but(sample_weights_test=own.sample_weights_test or None)
    elif layer.phase == "train" or own.sample_weights_test:
        yield layer
    else:
        yield from _chain(layer, _line(1 - own.dropout_ratio))


def _scaled_batch_norm(layer: CaffeLayer) -> Layers:
    if layer.top[1:]:
        yield replace(layer, type="BN")
        return
    plain = layer.settings.plain(layer.weights, Phase.parse(layer.phase or "test"))
    sums = [*(plain.moments or [np.zeros_like(plain.scale)] * 2), np.ones(1, np.float32)]
    options, name = {"use_global_stats": bool(plain.moments), "eps": plain.eps}, layer.name
    normalized = [f"{name}/normalized"]
    yield CaffeLayer(normalized[0], "BatchNorm", layer.bottom, normalized, options, sums)
    weights = [plain.scale, plain.shift]
    yield CaffeLayer(name, "Scale", normalized, layer.top, {"bias_term": True}, weights)


def _log(layer: CaffeLayer) -> Layers:
    own = layer.settings
    if (own.base, own.scale, own.shift) == (-1, 1, 0):
        yield layer
    else:
        factor = 1 if own.base == -1 else 1 / math.log(own.base)
        yield from _chain(layer, _line(own.scale, own.shift), ("Log", {}), _line(factor))


def _lrn(layer: CaffeLayer) -> Layers:
    """OpenCV has defaults of its own, and takes 1 for `k`."""
    own = layer.settings
    options = {key: getattr(own, key) for key in ("local_size", "alpha", "beta", "norm_region")}
    if own.k > 0 and own.k != 1 and own.norm_region == "ACROSS_CHANNELS":
        yield from _chain(
            layer, ("LRN", options | {"alpha": own.alpha / own.k}), _line(own.k**-own.beta)
        )
    else:
        yield layer.but(**options)


def _axis(*choices: int | None) -> int:
    return next((each for each in choices if each is not None), 1)


def _slice(layer: CaffeLayer) -> Layers:
    axis = _axis(layer.settings.axis, layer.settings.slice_dim) % len(layer.bottom_shape)
    points = list(itertools.accumulate(shape[axis] for shape in layer.top_shapes[:-1]))
    # An even cut of the batch must stay one at every batch size.
    options = {"axis": axis, "slice_point": points if axis else layer.settings.slice_point}
    yield replace(layer, options=options)


def _concat(layer: CaffeLayer) -> Layers:
    yield replace(layer, options={"axis": _axis(layer.settings.axis, layer.settings.concat_dim)})


def _tile(layer: CaffeLayer) -> Layers:
    bottoms = [*layer.bottom] * layer.settings.tiles
    yield replace(layer, type="Concat", bottom=bottoms, options={"axis": layer.settings.axis})


def _permute(layer: CaffeLayer) -> Layers:
    yield layer.but(
        order=[*dict.fromkeys([*layer.settings.order, *range(len(layer.bottom_shape))])]
    )


def _prior_box(layer: CaffeLayer) -> Layers:
    """OpenCV clips by default, and does not round sizes down."""
    given = layer.settings
    sizes = {key: [*map(int, getattr(given, key))] for key in ("min_size", "max_size")}
    yield layer.but(**sizes, flip=given.flip, clip=given.clip, variance=given.variance)


def _detection_output(layer: CaffeLayer) -> Layers:
    """OpenCV has no default for these, and takes the size of its top from `keep_top_k`."""
    given = layer.settings
    options = given.model_dump(include={"share_location", "background_label_id", "code_type"})
    nms = (given.nms_param or Suppression()).model_dump(exclude_none=True)
    every = math.prod(layer.bottom_shape[1:]) // 4 * given.num_classes
    most = every if given.keep_top_k < 0 else given.keep_top_k
    yield layer.but(**options, nms_param=nms, keep_top_k=most, save_output_param=None)


REWRITES: Mapping[str, Callable[[CaffeLayer], Layers]] = {
    **dict.fromkeys(("Convolution", "ConvolutionDepthwise", "Deconvolution"), _convolution),
    **dict.fromkeys(("NVCaffeBatchNorm", "PSPNetBN", "SegNetBN"), _scaled_batch_norm),
    "BatchNormalization": _scaled_batch_norm,
    "RequireShape": lambda _: iter(()),
    "Axpy": _axpy,
    "Bias": _affine,
    "Clip": _clip,
    "Concat": _concat,
    "DepthwiseConvolution": _convolution,
    "DetectionOutput": _detection_output,
    "Dropout": _dropout,
    "InnerProduct": _inner_product,
    "LRN": _lrn,
    "Log": _log,
    "PReLU": _prelu,
    "Permute": _permute,
    "Pooling": _pooling,
    "PriorBox": _prior_box,
    "ReLU6": _clip,
    "Scale": _affine,
    "Slice": _slice,
    "Swish": _swish,
    "Tile": _tile,
}
