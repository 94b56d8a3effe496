"""Keeps a Caffe export clear of the faults of OpenCV 4, and names those that it cannot avoid.

It takes layers as `caffe_rewrites` leaves them. Each fault was found by comparing results, as
tests/deployment/test_opencv.py does.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from grouphead.deployment.caffe_rewrites import CaffeLayer, Layers
from grouphead.ir.shapes import Shape
from grouphead.layers.images.windows import per_axis

_AFFINE = ("BatchNorm", "Dropout", "Power", "Scale")
"""OpenCV folds each of these into the layer before it, as a factor for each channel."""

_FOLDING = ("Convolution", "Deconvolution", *_AFFINE)
_SAME_SHAPE = {"shape": [0], "num_axes": 1}
_NEGLIGIBLE_EPS = 1e-8

_MISSING_TYPES = {
    *("ArgMax", "BatchReindex", "Bias", "Clip", "Embed", "Im2col", "LSTM", "LSTMUnit"),
    *("MarginInnerProduct", "Parameter", "RNN", "Reduction", "SPP", "Threshold", "Upsample"),
}


def for_opencv(layers: Sequence[CaffeLayer]) -> list[CaffeLayer]:
    rewritten: list[CaffeLayer] = []
    for layer in layers:
        rewrite = _REWRITES.get(layer.type) if layer.settings else None
        rewritten += rewrite(layer) if rewrite else [layer]
    return _unfolded(list(_with_inputs_copied(rewritten)))


def opencv_notes(layers: Sequence[CaffeLayer]) -> Iterator[str]:
    """For the layers of which OpenCV may give wrong results with no error, or none at all."""
    shapes = {top: s for each in layers for top, s in zip(each.top, each.top_shapes, strict=False)}
    names: dict[tuple[str, str], list[str]] = {}
    for layer in layers:
        if cause := _fault(layer, shapes):
            names.setdefault(("would misread", cause), []).append(f'"{layer.name}"')
        elif cause := _lack(layer):
            names.setdefault(("cannot run", cause), []).append(f'"{layer.name}"')
    for (outcome, cause), found in names.items():
        listed = ", ".join(found[:3]) + f" and {len(found) - 3} more" * (len(found) > 3)
        yield f"OpenCV {outcome} layer {listed}, since {cause}; for OpenCV, export to ONNX"


def _lack(layer: CaffeLayer) -> str | None:
    kind, options = layer.type, layer.options
    if kind in _MISSING_TYPES:
        return f"its Caffe reader has no {kind}"
    if kind == "Pooling" and options.get("pool") == "STOCHASTIC":
        return "it has no stochastic pooling"
    is_padded = options.get("pad_beg") or options.get("pad_end")
    if kind == "Interp" and (is_padded or len(layer.bottom) > 1):
        return "its Interp takes neither padding nor a second bottom"
    if kind in ("Convolution", "Deconvolution") and layer.settings:
        if layer.settings.axis % len(layer.bottom_shape) != 1:
            return "its convolutions have their channels on axis 1"
        if kind == "Deconvolution" and len(layer.bottom_shape) != 4:
            return "its deconvolutions are 2-D"
    return None


def _fault(layer: CaffeLayer, shapes: Mapping[str, Shape]) -> str | None:
    options = layer.options
    if layer.type == "BatchNorm" and not options.get("use_global_stats", layer.phase != "train"):
        return "it does not normalise by a batch's own statistics"
    if layer.type == "DummyData":
        return "it has no such type"
    if layer.type == "Pooling" and layer.settings and _passes_the_edge(layer):
        return "a window starts outside the image"
    if layer.type == "Convolution" and layer.settings and _is_too_large(layer):
        return "its filters are larger than the padded image"
    if layer.type == "PriorBox":
        size = tuple(options.get(f"img_{side}") or options.get("img_size") for side in "hw")
        if all(size) and size != shapes.get(layer.bottom[1], ())[2:]:
            return "it takes the image's size from the second bottom"
    return None


def _is_too_large(layer: CaffeLayer) -> bool:
    own = layer.settings
    if layer.weights[0].ndim != 4:
        return False
    pad = per_axis("pad", own.pad, (own.pad_h, own.pad_w), 2, 0)
    dilation = per_axis("dilation", own.dilation, (None, None), 2, 1)
    kernel = per_axis("kernel_size", own.kernel_size, (own.kernel_h, own.kernel_w), 2, 1)
    sides = zip(kernel, dilation, pad, layer.bottom_shape[-2:], strict=True)
    return any(d * (k - 1) >= size + 2 * p for k, d, p, size in sides)


def _passes_the_edge(layer: CaffeLayer) -> bool:
    """Caffe keeps such a window, which is empty, unless the other axis is padded."""
    if layer.options.get("global_pooling"):
        return False
    kernel, stride, pad = (_pair(layer, key) for key in ("kernel_size", "stride", "pad"))
    for axis, size in enumerate(layer.bottom_shape[2:]):
        steps = math.ceil((size - kernel[axis]) / stride[axis])
        is_cropped = not any(pad) and layer.top_shapes[0][2 + axis] <= steps
        if not pad[axis] and steps * stride[axis] >= size and not is_cropped:
            return True
    return False


def _pair(pooling: CaffeLayer, key: str) -> list[int]:
    stem, options = key.removesuffix("_size"), pooling.options
    return [options.get(f"{stem}_{side}", options.get(key)) for side in "hw"]


def _with_inputs_copied(layers: Sequence[CaffeLayer]) -> Layers:
    """OpenCV has a Concat's bottoms made within its top, even an input, which nothing makes."""
    inputs = {top for layer in layers if layer.type == "Input" for top in layer.top}
    readers = Counter(bottom for layer in layers for bottom in layer.bottom)
    for layer in layers:
        alone = [each for each in layer.bottom if each in inputs and readers[each] == 1]
        copies = {each: f"{layer.name}/{each}" for each in alone if layer.type == "Concat"}
        for bottom, copy in copies.items():
            yield CaffeLayer(copy, "Power", [bottom], [copy], {})
        yield replace(layer, bottom=[copies.get(each, each) for each in layer.bottom])


def _unfolded(layers: Sequence[CaffeLayer]) -> list[CaffeLayer]:
    """Puts a Reshape that changes nothing between two layers that OpenCV would fold wrongly."""
    result: list[CaffeLayer] = []
    makers: dict[str, int] = {}
    for layer in layers:
        place = makers.get(layer.bottom[0]) if layer.bottom else None
        if place is not None and _folds_wrongly(result[place], layer):
            apart = f"{layer.name}/apart"
            result.append(CaffeLayer(apart, "Reshape", layer.bottom[:1], [apart], _SAME_SHAPE))
            # Caffe lets only a layer that works in place write to a name that exists.
            if list(layer.top) == list(layer.bottom[:1]):
                result[-1] = _renamed_before(result, f"{layer.name}/before")
            else:
                layer = replace(layer, bottom=[apart, *layer.bottom[1:]])
        makers |= dict.fromkeys(layer.top, len(result))
        result.append(layer)
    return result


def _renamed_before(layers: list[CaffeLayer], new: str) -> CaffeLayer:
    """Gives the last layer's bottom a new name in all the others, and lets the last restore it."""
    (old,) = layers[-1].bottom
    for place, layer in enumerate(layers):
        bottom, top = ([new if n == old else n for n in each] for each in (layer.bottom, layer.top))
        layers[place] = replace(layer, bottom=bottom, top=top)
    return replace(layers[-1], top=[old])


def _folds_wrongly(first: CaffeLayer, second: CaffeLayer) -> bool:
    is_grouped = first.type == "Deconvolution" and first.settings.group > 1
    is_curved = first.type == "Power" and first.options.get("power", 1) != 1
    if is_grouped or is_curved or first.type == "MVN":
        return second.type in _AFFINE
    if second.type in ("BatchNorm", "PReLU"):
        # It applies these as it makes the first's result, and may then mistake the channels.
        if first.type == "InnerProduct":
            return bool(first.options.get("axis", 1) != 1)
        return first.type == "Eltwise" and len(second.bottom_shape) < 4
    if first.type in _FOLDING and second.type == "Scale" and second.weights:
        return bool(second.options.get("axis", 1) != 1 or second.weights[0].ndim != 1)
    return False


def _from_start(layer: CaffeLayer) -> Layers:
    """OpenCV counts some negative axes wrongly, since its blobs have at least two."""
    rank = len(layer.bottom_shape) + (layer.type == "Reshape")
    axes = {key: layer.options.get(key) for key in ("axis", "end_axis")}
    yield layer.but(**{key: axis + rank for key, axis in axes.items() if axis and axis < 0})


def _convolution(layer: CaffeLayer) -> Layers:
    """A border of zeros around the filters keeps OpenCV from two shortcuts that it gets wrong."""
    own, (filters, *bias) = layer.settings, layer.weights
    if filters.ndim != 4:
        yield from _from_start(layer)
        return
    pad = per_axis("pad", own.pad, (own.pad_h, own.pad_w), 2, 0)
    if layer.type == "Deconvolution":
        is_faulty, steps = filters.shape[2:] == (1, 1) and any(pad), [1, 1]
    else:
        steps = list(per_axis("dilation", own.dilation, (None, None), 2, 1))
        is_odd = min(layer.bottom_shape[2:]) < 3 or (max(steps) > 1 and max(pad) == 1)
        is_faulty = is_odd and filters.shape[1:] == (1, 3, 3)
    if is_faulty:
        filters = np.pad(filters, [(0, 0), (0, 0), (1, 1), (1, 1)])
        layer = replace(layer, weights=[filters, *bias]).but(
            kernel_size=None,
            kernel_h=filters.shape[2],
            kernel_w=filters.shape[3],
            pad=None,
            pad_h=pad[0] + steps[0],
            pad_w=pad[1] + steps[1],
        )
    yield from _from_start(layer)


def _pooling(layer: CaffeLayer) -> Layers:
    """A window that is larger than the padded image is cut to it."""
    if not layer.options.get("global_pooling"):
        kernel = _pair(layer, "kernel_size")
        padded = np.add(layer.bottom_shape[2:], np.multiply(2, _pair(layer, "pad")))
        height, width = np.minimum(kernel, padded).tolist()
        if [height, width] != kernel:
            layer = layer.but(kernel_size=None, kernel_h=height, kernel_w=width)
    yield layer


def _mvn(layer: CaffeLayer) -> Layers:
    """OpenCV adds `eps` to the variance, where Caffe adds it to the deviation."""
    own, name, bottom = layer.settings, layer.name, layer.bottom
    if missing := max(0, 4 - len(layer.bottom_shape)):
        bottom, shape = [f"{name}/image"], [0] * len(layer.bottom_shape) + [1] * missing
        yield CaffeLayer(bottom[0], "Reshape", layer.bottom, bottom, {"shape": shape})
    if not own.normalize_variance or own.eps < _NEGLIGIBLE_EPS:
        yield replace(layer, bottom=bottom)
        return
    centring = {"normalize_variance": False, "across_channels": own.across_channels}
    steps = {
        "centred": ("MVN", (), centring),
        "square": ("Power", ("centred",), {"power": 2}),
        "excess": ("MVN", ("square",), centring),
        "variance": ("Eltwise", ("square", "excess"), {"coeff": [1, -1]}),
        "deviation": ("Power", ("variance",), {"power": 0.5}),
        "factor": ("Power", ("deviation",), {"power": -1, "shift": own.eps}),
    }
    for step, (kind, reads, options) in steps.items():
        bottoms = [f"{name}/{each}" for each in reads] or bottom
        yield CaffeLayer(f"{name}/{step}", kind, bottoms, [f"{name}/{step}"], options)
    factors = [f"{name}/centred", f"{name}/factor"]
    yield CaffeLayer(name, "Eltwise", factors, layer.top, {"operation": "PROD"})


def _split(layer: CaffeLayer) -> Layers:
    """OpenCV makes only as many tops as are read."""
    for index, top in enumerate(layer.top):
        name = f"{layer.name}/{index}" if index else layer.name
        yield CaffeLayer(name, "Power", layer.bottom, [top], {})


def _interp(layer: CaffeLayer) -> Layers:
    if layer.settings.shrink_factor and len(layer.bottom) == 1:
        *_, height, width = layer.top_shapes[0]
        layer = layer.but(shrink_factor=None, zoom_factor=None, height=height, width=width)
    yield layer


def _normalize(layer: CaffeLayer) -> Layers:
    """OpenCV reads only the form that has a norm for each pixel, and a scale for each channel."""
    own, (scale,), (_, channels, *size) = layer.settings, layer.weights, layer.bottom_shape
    scale = np.broadcast_to(scale, (channels,))
    plain = layer.but(across_spatial=False, channel_shared=False, scale_filler=None)
    if not own.across_spatial:
        yield replace(plain, weights=[scale])
        return
    row, normalized = [f"{layer.name}/row"], [f"{layer.name}/normalized"]
    yield CaffeLayer(row[0], "Reshape", layer.bottom, row, {"shape": [0, -1, 1, 1]})
    weights = [np.repeat(scale, math.prod(size))]
    yield replace(plain, name=normalized[0], bottom=row, top=normalized, weights=weights)
    yield CaffeLayer(layer.name, "Reshape", normalized, layer.top, {"shape": [0, channels, *size]})


_REWRITES: Mapping[str, Callable[[CaffeLayer], Layers]] = {
    **dict.fromkeys(("Concat", "Crop", "Flatten", "InnerProduct", "Reshape"), _from_start),
    **dict.fromkeys(("Scale", "Softmax"), _from_start),
    **dict.fromkeys(("Convolution", "Deconvolution"), _convolution),
    "Interp": _interp,
    "MVN": _mvn,
    "Normalize": _normalize,
    "Pooling": _pooling,
    "Split": _split,
}
