"""Recognises normalisations, GELU and biases that come in pieces.

Each function looks back from the last piece, and gives one layer for the whole. The layers of the
other pieces are then left out, unless something else reads them.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from grouphead.formats.onnx.lengths import Dims
from grouphead.formats.onnx.step import Step
from grouphead.formats.onnx.values import Blob, Weight, scalar

_GELU_ARGUMENTS = {
    "Erf": ("none", [0, math.sqrt(0.5)]),
    "Tanh": ("tanh", np.array([0, 1, 0, 0.044715]) * math.sqrt(2 / math.pi)),
}
_DEEPEST = 6


def either_way(step: Step | None) -> Iterator[tuple[Any, Any]]:
    if step:
        yield step.values[0], step.values[1]
        yield step.values[1], step.values[0]


def number(value: Any, like: Blob) -> float | None:
    """A single finite constant that adds no axes to `like`."""
    found = scalar(value)
    fits = found is not None and math.isfinite(found) and value.ndim <= len(like.shape)
    return found if fits else None


def reduced_axes(step: Step) -> list[int]:
    rank = len(step.value().shape)
    axes = sorted({step.axis(each, rank) for each in step.static(1, "axes")})
    return axes or list(range(0 if step.op.integer("noop_with_empty_axes", 0) else rank))


def is_neutral(scale: Any, bias: Any) -> bool:
    scale, bias = (each.array if isinstance(each, Weight) else each for each in (scale, bias))
    are_stored = isinstance(scale, np.ndarray) and isinstance(bias, np.ndarray)
    return are_stored and bool((scale == 1).all() and not bias.any())


def product(step: Step) -> Blob | None:
    """For a Mul or a Div."""
    if step.op.type == "Sub":
        return None
    return _normalized(step) or (step.op.type == "Mul" and (_gelu(step) or _scaled(step))) or None


def _mean_over(step: Step, value: Any) -> tuple[Any, list[int]]:
    mean = step.made_by(value, "ReduceMean")
    is_kept = mean and mean.op.integer("keepdims", 1)
    return (mean.value(), reduced_axes(mean)) if mean and is_kept else (None, [])


def _is_same(step: Step, a: Any, b: Any) -> bool:
    """Some models subtract the mean twice, once for the variance and once for the result."""
    first, second = step.made_by(a, "Sub"), step.made_by(b, "Sub")
    are_alike = first and second and all(map(lambda x, y: x is y, first.values, second.values))
    return a is b or bool(are_alike)


def _normalized(step: Step) -> Blob | None:
    """`x / sqrt(mean(x * x) + eps)`, where `x` may have had its own mean taken off."""
    pairs = [step.values] if step.op.type == "Div" else either_way(step)
    for x, divisor in pairs:
        if step.op.type == "Mul":
            inverse = step.made_by(divisor, "Reciprocal", "Div")
            if not inverse or (inverse.op.type == "Div" and scalar(inverse.values[0]) != 1):
                continue
            divisor = inverse.values[-1]
        root = step.made_by(divisor, "Sqrt")
        for variance, eps in either_way(root and step.made_by(root.value(), "Add")):
            squares, axes = _mean_over(step, variance)
            square = step.made_by(squares, "Pow", "Mul")
            if not square or not _is_same(step, square.value(), x) or not isinstance(x, Blob):
                continue
            second, eps = square.value(1), number(eps, x)
            is_square = (
                scalar(second) == 2 if square.op.type == "Pow" else _is_same(step, second, x)
            )
            if (
                is_square
                and eps is not None
                and eps >= 0
                and axes[1:] == [a + 1 for a in axes[:-1]]
            ):
                return _norm_layer(step, x, axes, eps) if axes and axes[0] else None
    return None


def _norm_layer(step: Step, x: Blob, axes: list[int], eps: float) -> Blob:
    options = {"axis": axes[0], "num_axes": len(axes), "eps": eps, "affine": False}
    if centred := step.made_by(x, "Sub"):
        whole, over = _mean_over(step, centred.values[1])
        if whole is centred.values[0] and over == axes:
            return step.layer("LayerNorm", whole, **options)
    return step.layer("RMSNorm", x, **options)


def _as_parameter(step: Step, value: Any, like: Blob, axes: Sequence[int]) -> Any:
    """A weight that has a value for each entry along these axes, in the shape of just those."""
    if not isinstance(value, Weight) or value.is_transposed or len(value.shape) > len(like.shape):
        return None
    wanted = tuple(length if axis in axes else 1 for axis, length in enumerate(like.shape))
    fits = step.with_rank(value, len(wanted)).shape == wanted
    return step.reshaped(value, [wanted[axis] for axis in axes]) if fits else None


def _extended(step: Step, y: Blob, added: Sequence[Weight], **changes: Any) -> Blob:
    """The layer that gave `y` once more, with further weights."""
    layer = step.net.layer_of[y]
    weights, options = [*step.net.weights_of[y], *added], {**layer.options, **changes}
    bottoms: Any = layer.bottoms
    return step.layer(layer.type, *bottoms, shape=y.shape, weights=weights, **options)


def _norm_axes(step: Step, y: Any) -> range:
    options = step.net.layer_of[y].options
    stop = options["axis"] + options["num_axes"] if "num_axes" in options else len(y.shape)
    return range(options["axis"], stop)


def _layer_type(step: Step, y: Any, **options: Any) -> str:
    """That of the layer that gave a blob, if it has these options."""
    layer = step.net.layer_of.get(y) if isinstance(y, Blob) else None
    return (
        layer.type if layer and all(layer.options.get(k) == v for k, v in options.items()) else ""
    )


def _scaled(step: Step) -> Blob | None:
    for y, scale in either_way(step):
        kind = _layer_type(step, y, affine=False)
        is_norm = kind in ("LayerNorm", "RMSNorm")
        if is_norm and (weight := _as_parameter(step, scale, y, _norm_axes(step, y))):
            no_bias = {"bias_term": False} if kind == "LayerNorm" else {}
            return _extended(step, y, [weight], affine=True, **no_bias)
    return None


def with_bias(step: Step) -> Blob | None:
    """For an Add."""
    for y, bias in (step.stored[:2], step.stored[1::-1]):
        kind = _layer_type(step, y, bias_term=False)
        if kind in ("InnerProduct", "LayerNorm"):
            axes = _norm_axes(step, y) if kind == "LayerNorm" else [len(y.shape) - 1]
            if weight := _as_parameter(step, bias, y, axes):
                return _extended(step, y, [weight], bias_term=True)
        for x, scale in either_way(step.made_by(y, "Mul")):
            if _layer_type(step, x, affine=False) == "GroupNorm":
                weights = [_as_parameter(step, each, x, [1]) for each in (scale, bias)]
                if all(weights):
                    return _extended(step, x, weights, affine=True)
    return None


def group_norm(step: Step, y: Any, shape: Dims) -> Blob | None:
    """For a Reshape. PyTorch writes an instance normalisation of the groups between two."""
    norm = step.made_by(y, "InstanceNormalization")
    if not norm or not is_neutral(*norm.values[1:3]) or len(y.shape) != 3:
        return None
    x, groups = norm.value(), y.shape[1]
    while isinstance(x, Blob) and x.shape != shape and x.source and not x.order:
        x = x.source
    if x.shape != shape or len(shape) < 2 or shape[0] != y.shape[0] or shape[1] % groups != 0:
        return None
    return step.layer(
        "GroupNorm", x, groups=groups, eps=norm.op.real("epsilon", 1e-5), affine=False
    )


def _gelu(step: Step) -> Blob | None:
    """`x * 0.5 * (1 + f(p(x)))` in any order, where `f` is erf or tanh and `p` a polynomial."""
    products = [step, *filter(None, (step.made_by(each, "Mul") for each in step.values))]
    for gate in (each for part in products for each in part.values):
        for inner, one in either_way(step.made_by(gate, "Add")):
            if scalar(one) != 1 or not (function := step.made_by(inner, "Erf", "Tanh")):
                continue
            approximate, wanted = _GELU_ARGUMENTS[function.op.type]
            for x in _ancestors(step, function.value()):
                argument = _polynomial(step, function.value(), {x: Polynomial([0, 1])})
                # A high power stands for the gate, so that one polynomial holds both.
                known = {x: Polynomial([0, 1]), gate: Polynomial.basis(8)}
                a, b = (_polynomial(step, each, known) for each in step.values)
                tolerance = 1e-3 if x.dtype.itemsize == 2 else 1e-5
                is_gated = a and b and _is_close(a * b, [0] * 9 + [0.5], 0)
                if is_gated and _is_close(argument, wanted, tolerance):
                    return step.layer("GELU", x, approximate=approximate)
    return None


def _is_close(found: Any, wanted: Any, tolerance: float) -> bool:
    fits = found is not None and len(found.coef) == len(wanted)
    return fits and np.allclose(found.coef, wanted, tolerance, 0)


def _ancestors(step: Step, value: Any) -> Iterator[Blob]:
    for _ in range(_DEEPEST):
        if not (maker := step.made_by(value, "Add", "Div", "Mul", "Pow")):
            return
        if value := next((each for each in maker.values if isinstance(each, Blob)), None):
            yield value


def _polynomial(step: Step, value: Any, known: dict[Blob, Any], depth: int = _DEEPEST) -> Any:
    if not isinstance(value, Blob):
        constant = number(value, next(iter(known)))
        return None if constant is None else Polynomial([constant])
    maker = step.made_by(value, "Add", "Div", "Mul", "Pow")
    if value in known or not maker or not depth:
        return known.get(value)
    a, b = (_polynomial(step, each, known, depth - 1) for each in maker.values)
    if a is None or b is None:
        return None
    if maker.op.type in ("Add", "Mul"):
        return a + b if maker.op.type == "Add" else a * b
    constant = b.coef[0] if not b.degree() else 0
    if maker.op.type == "Div":
        return a / constant if constant else None
    return a ** int(constant) if constant in (2, 3) else None
