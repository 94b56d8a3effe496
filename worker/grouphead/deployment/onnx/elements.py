"""Layers that work element by element, and normalisations."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from grouphead.deployment.onnx.builder import (
    Builder,
    Converter,
    InexpressibleError,
    Length,
    Operand,
    fixed,
    product,
    whole,
)
from grouphead.deployment.onnx.expressions import apply, evaluate
from grouphead.ir.expressions import Constant, Function, leaves
from grouphead.ir.tensors import Tensor
from grouphead.layers.activations import Pointwise
from grouphead.layers.arithmetic import Arithmetic, Eltwise
from grouphead.layers.lookup import Constant as ConstantLayer
from grouphead.layers.normalization import MVN, BatchNorm, ScaledBatchNorm
from grouphead.layers.row_normalization import GroupNorm
from grouphead.spec.net import Phase


def _formula(layer: Pointwise, b: Builder) -> str:
    """For layers that have no operator of their own."""
    x = Tensor.new("x", ())
    formula = layer.function(x)
    y = evaluate(b, formula, lambda n: b.constant(n.value) if isinstance(n, Constant) else b.x)
    return y if x in leaves(formula) else b("Expand", y, b("Shape", b.x))


def _relu(layer: Any, b: Builder) -> str:
    slope = float(layer.negative_slope)
    return b("LeakyRelu", b.x, alpha=slope) if slope else b("Relu", b.x)


def _dropout(layer: Any, b: Builder) -> str:
    if layer.is_random(b.phase):
        raise InexpressibleError("it drops values at random even in the test phase")
    return b.x if layer.scale_train else b("Mul", b.x, 1.0 - layer.dropout_ratio)


def _affine(layer: Any, b: Builder, *operators: str) -> str:
    """Scale and Bias, whose small blobs match the bottom's axes from `axis` on."""
    rank, y = len(b.shape), b.x
    ranks = [*map(len, b.bottom_lengths[1:]), *(each.ndim for each in b.weights)]
    smalls: list[Operand] = [*b.bottom[1:], *b.weights]
    for operator, small, own in zip(operators, smalls, ranks, strict=False):
        spare = rank - layer.axis % rank - own if own else 0
        if not isinstance(small, str):
            small = np.reshape(small, np.shape(small) + (1,) * spare)
        elif spare:
            small = b("Unsqueeze", small, whole(*range(own, own + spare)))
        y = b(operator, y, small)
    return y


def _eltwise(layer: Eltwise, b: Builder) -> str:
    if layer.operation == "PROD":
        return functools.reduce(functools.partial(b, "Mul"), b.bottom)
    if layer.operation == "MAX":
        return b("Max", *b.bottom)
    factors = layer.coeff or [1] * len(b.bottom)
    terms = [x if k == 1 else b("Mul", x, k) for x, k in zip(b.bottom, factors, strict=True)]
    return functools.reduce(functools.partial(b, "Add"), terms)


def _arithmetic(layer: Arithmetic, b: Builder) -> str:
    first, second = b.bottom
    if layer.axis is not None:
        runs = ([tuple(n[run] for n in each) for each in b.bottom_lengths] for run in range(2))
        aligned = map(Length, *(layer.aligned(run)[1] for run in runs))
        second = b.reshape(second, b.bottom_lengths[1], list(aligned))
    return apply(b, Function[layer.operation], first, second)


def _batch_norm(layer: BatchNorm, b: Builder) -> str:
    rank = len(b.shape)
    if not (b.phase == Phase.TEST if layer.use_global_stats is None else layer.use_global_stats):
        return _standardized(b, [axis for axis in range(rank) if axis != 1], layer.eps)
    *sums, passes = b.weights
    mean, variance = (each / passes if passes.any() else each * 0 for each in sums)
    if rank < 2:
        return b("Div", b("Sub", b.x, mean), np.sqrt(variance + layer.eps))
    ones, zeros = np.ones_like(mean), np.zeros_like(mean)
    return b("BatchNormalization", b.x, ones, zeros, mean, variance, epsilon=float(layer.eps))


def _scaled_batch_norm(layer: ScaledBatchNorm, b: Builder) -> list[str]:
    plain = layer.plain(b.weights, b.phase)
    if plain.moments:
        y = b(
            "BatchNormalization", b.x, plain.scale, plain.shift, *plain.moments, epsilon=plain.eps
        )
        return [b.as_top(y, b.bottom_lengths[0])]
    axes, channels = [0, *range(2, len(b.shape))], (-1, *[1] * (len(b.shape) - 2))
    y = b("Mul", _standardized(b, axes, plain.eps), plain.scale.reshape(channels))
    tops = [b.as_top(b("Add", y, plain.shift.reshape(channels)), b.bottom_lengths[0])]
    if b.top_lengths[1:]:
        mean = b.mean(b.x, axes)
        variance = b.mean(b("Pow", b("Sub", b.x, mean), 2), axes)
        tops += [b("Reshape", each, whole(1, -1, 1, 1)) for each in (mean, variance)]
    return tops


def _standardized(
    b: Builder, axes: list[int], eps: float, x: str = "", *, subtracts_mean: bool = True
) -> str:
    x = x or b.x
    centred = b("Sub", x, b.mean(x, axes)) if subtracts_mean else x
    variance = b.mean(b("Pow", centred, 2), axes)
    return b("Div", centred, b("Sqrt", b("Add", variance, eps)))


def _normalization(layer: Any, b: Builder) -> str:
    """LayerNorm and its kin, in the form that runtimes recognise and fuse."""
    axes = [axis - len(b.shape) for axis in layer.axes(b.shape)]
    if isinstance(layer, GroupNorm):
        samples, _, *pixels = lengths = b.bottom_lengths[0]
        grouped = [
            samples,
            *fixed(layer.groups),
            product([*fixed(b.shape[1] // layer.groups), *pixels]),
        ]
        y = _standardized(b, [-1], layer.eps, b.reshape(b.x, lengths, grouped))
        y = b("Reshape", y, b("Shape", b.x))
    else:
        y = _standardized(b, axes, layer.eps, subtracts_mean=layer.subtracts_mean)
    view = layer.parameter_view(b.shape)[layer.parameter_axes(b.shape).start :]
    for operator, parameter in zip(("Mul", "Add"), b.weights, strict=False):
        y = b(operator, y, parameter.reshape(view))
    return y


def _gelu(layer: Any, b: Builder) -> str:
    if layer.approximate == "tanh":
        return _formula(layer, b)
    return b("Mul", b("Mul", b.x, b("Add", b("Erf", b("Div", b.x, math.sqrt(2))), 1)), 0.5)


def _constant(layer: ConstantLayer, b: Builder) -> str:
    blob = b.constant(b.weights[0] if layer.learn else np.resize(layer.values, layer.own_shape))
    if not b.bottom:
        return blob
    samples = b.part(b("Shape", b.x), 0, 0, 1)
    return b("Expand", blob, b("Concat", samples, whole(*layer.own_shape), axis=0))


def _mvn(layer: MVN, b: Builder) -> str:
    axes = range(1 if layer.across_channels else 2, len(b.shape))
    y = b("Sub", b.x, b.mean(b.x, axes))
    if layer.normalize_variance:
        y = b("Div", y, b("Add", b("Sqrt", b.mean(b("Mul", y, y), axes)), layer.eps))
    return b.as_top(y, b.bottom_lengths[0])


def _prelu(_: Any, b: Builder) -> str:
    return b("PRelu", b.x, b.weights[0].reshape(-1, *[1] * (len(b.shape) - 2)))


def _dummy_data(layer: Any, b: Builder) -> list[str]:
    fillers = layer.data_filler
    if any(filler.type != "constant" for filler in fillers):
        raise InexpressibleError("its values are not constant")
    values = ([filler.value for filler in fillers] or [0]) * len(b.top_lengths)
    shapes = (whole(*(length.declared for length in top)) for top in b.top_lengths)
    return [b("Expand", value, shape) for value, shape in zip(values, shapes, strict=False)]


CONVERTERS: Mapping[str, Converter] = {
    **dict.fromkeys(("Exp", "Log", "Power"), _formula),
    **dict.fromkeys(("GroupNorm", "LayerNorm", "RMSNorm", "Standardize"), _normalization),
    "AbsVal": lambda _, b: b("Abs", b.x),
    "Arithmetic": _arithmetic,
    "BNLL": lambda _, b: b("Softplus", b.x),
    "BatchNorm": _batch_norm,
    **dict.fromkeys(("NVCaffeBatchNorm", "PSPNetBN", "SegNetBN"), _scaled_batch_norm),
    "BatchNormalization": _scaled_batch_norm,
    "Bias": lambda layer, b: _affine(layer, b, "Add"),
    "Clip": lambda layer, b: b("Clip", b.x, layer.min, layer.max),
    "Constant": _constant,
    "DropPath": _dropout,
    "Dropout": _dropout,
    "DummyData": _dummy_data,
    "ELU": lambda layer, b: b("Elu", b.x, alpha=float(layer.alpha)),
    "Eltwise": _eltwise,
    "GELU": _gelu,
    "MVN": _mvn,
    "PReLU": _prelu,
    "Parameter": lambda _, b: b.constant(b.weights[0]),
    "ReLU": _relu,
    "ReLU6": lambda _, b: b("Clip", b.x, 0.0, 6.0),
    "Scale": lambda layer, b: _affine(layer, b, "Mul", "Add"),
    "Sigmoid": lambda _, b: b("Sigmoid", b.x),
    "Softmax": lambda layer, b: b("Softmax", b.x, axis=layer.axis),
    "Swish": lambda layer, b: b("Mul", b.x, b("Sigmoid", b("Mul", b.x, layer.beta))),
    "TanH": lambda _, b: b("Tanh", b.x),
    "Threshold": lambda layer, b: b.real(b("Greater", b.x, layer.threshold)),
}
