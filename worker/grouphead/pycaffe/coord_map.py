"""Relates places in one blob of a NetSpec to places in another, so that they can be aligned.

A map is `(axis, scale, shift)`. It takes the place `x`, on each axis after `axis`, to
`scale * x + shift`. The axis is None where only element-wise layers were passed.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from grouphead.errors import InputError
from grouphead.formats.caffe import messages as caffe_messages
from grouphead.pycaffe.net_spec import Function, Top, layers, set_options

Map = tuple[int | None, Any, Any]

PASS_THROUGH_LAYERS = """
    AbsVal BatchNorm Bias BNLL Clip Dropout Eltwise ELU Exp Log LRN MVN Power PReLU ReLU Scale
    Sigmoid Split Swish TanH Threshold
""".split()  # noqa: SIM905
"""The types that leave every place where it is. Scripts may add to the list."""

_IDENTITY: Map = (None, 1, 0)


class UndefinedMapException(InputError):  # noqa: N818
    """The layer does not keep places."""


class AxisMismatchException(InputError):  # noqa: N818
    """Two maps disagree on which axes are spatial."""


class _UnconnectedError(UndefinedMapException, RuntimeError):
    """Scripts know this as Caffe's RuntimeError."""


class _CropError(InputError, AssertionError):
    """Scripts know this as Caffe's AssertionError."""


def coord_map(fn: Function) -> Map:
    """From the layer's bottom to its top."""
    if fn.type_name in PASS_THROUGH_LAYERS:
        return _IDENTITY
    if fn.type_name not in ("Convolution", "Crop", "Deconvolution", "Im2col", "Pooling"):
        raise UndefinedMapException(f"places cannot be followed through a {fn.type_name} layer")
    layer = caffe_messages.LayerParameter(name=fn.type_name, type=fn.type_name)
    set_options(layer, fn.params)
    if fn.type_name == "Crop":
        return layer.crop_param.axis - 1, 1, -np.array(layer.crop_param.offset or [0], int)
    options = layer.pooling_param if fn.type_name == "Pooling" else layer.convolution_param
    axis, stride = getattr(options, "axis", 1), _per_axis(options, "stride", 1)
    reach = (_per_axis(options, "kernel_size", 1) - 1) * _per_axis(options, "dilation", 1)
    first_centre = reach / 2 - _per_axis(options, "pad", 0)
    to_bottom = (axis, stride, first_centre)
    return to_bottom if fn.type_name == "Deconvolution" else inverse(to_bottom)


def compose(base_map: Map, next_map: Map) -> Map:
    """`next_map`, and then `base_map`."""
    (base_axis, base_scale, base_shift), (next_axis, next_scale, next_shift) = base_map, next_map
    if None not in (base_axis, next_axis) and base_axis != next_axis:
        raise AxisMismatchException(
            f"one layer has its channels on axis {base_axis}, and another on axis {next_axis}"
        )
    axis = next_axis if base_axis is None else base_axis
    return axis, base_scale * next_scale, base_scale * next_shift + base_shift


def inverse(coord_map: Map) -> Map:
    axis, scale, shift = coord_map
    return axis, 1 / scale, -shift / scale


def coord_map_from_to(top_from: Top, top_to: Top) -> Map:
    """Found by way of a blob from which both descend."""
    sources = dict(_ancestors(top_from))
    for ancestor, to_target in _ancestors(top_to):
        if ancestor in sources:
            return compose(to_target, inverse(sources[ancestor]))
    raise _UnconnectedError(
        "the two tops do not descend from one blob through layers that keep places; if a type on "
        "the way does, add it to coord_map.PASS_THROUGH_LAYERS"
    )


def crop(top_from: Top, top_to: Top) -> Any:
    """A Crop layer that cuts from `top_from` the part that lies over `top_to`."""
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    exact = -np.atleast_1d(shift)
    offset = np.rint(exact).astype(int)
    if not np.allclose(scale, 1):
        raise _CropError(f"cannot crop: the scales differ by {scale}; make the strides cancel")
    if (offset < 0).any() or not np.allclose(exact, offset, rtol=0):
        raise _CropError(
            f"cannot crop at the offset {exact}; change a pad or a kernel size, so that it is a "
            "whole number from 0 up"
        )
    options = {"axis": 2 if axis is None else axis + 1, "offset": offset.tolist()}
    return layers.Crop(top_from, top_to, crop_param=options)


def _ancestors(top: Top) -> Iterator[tuple[Top, Map]]:
    """The top and the blobs above it, nearest first, each with the map from it to the top."""
    found, seen = [(top, _IDENTITY)], {top}
    for each, to_top in found:
        yield each, to_top
        try:
            through = compose(to_top, coord_map(each.fn))
        except UndefinedMapException:
            continue
        # A Crop layer reads its second bottom for the shape alone.
        bottoms = each.fn.inputs[:1] if each.fn.type_name == "Crop" else each.fn.inputs
        found += [(bottom, through) for bottom in bottoms if bottom not in seen]
        seen.update(bottoms)


def _per_axis(options: Any, name: str, default: int) -> Any:
    given = {field.name: value for field, value in options.ListFields()}
    pair = [f"{name.removesuffix('_size')}_{axis}" for axis in "hw"]
    if any(each in given for each in pair):
        return np.array([given.get(each, default) for each in pair])
    return np.array(given.get(name, default), int, ndmin=1)
