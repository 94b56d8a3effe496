"""Activations, arithmetic, matrix products and reductions."""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from grouphead.formats.caffe2.constants import broadcast_axis
from grouphead.formats.caffe2.shape_operators import as_matrix
from grouphead.formats.caffe2.step import Step
from grouphead.formats.caffe2.values import Matrix
from grouphead.formats.translation.drafts import Computed
from grouphead.formats.translation.operator import LARGEST

_Translation = Callable[[Step], Computed]

_ARITHMETIC = {"Add": "ADD", "Sub": "SUBTRACT", "Mul": "MULTIPLY", "Div": "DIVIDE", "Pow": "POWER"}
_POWERS = {"Sqr": 2, "Cube": 3, "Sqrt": 0.5, "Rsqrt": -0.5, "Reciprocal": -1}
_PLAIN = {
    "Abs": "AbsVal",
    "Exp": "Exp",
    "Log": "Log",
    "Relu": "ReLU",
    "Sigmoid": "Sigmoid",
    "Softplus": "BNLL",
    "Swish": "Swish",
    "Tanh": "TanH",
}


def _unary(layer_type: str, **arguments: tuple[str, float]) -> _Translation:
    """Each keyword is an option of the layer, with the argument that sets it and its default."""

    def translate(step: Step) -> Computed:
        options: dict[str, Any] = {key: step.op.real(*each) for key, each in arguments.items()}
        return step.add(layer_type, step.blob(), **options)

    return translate


def _product(step: Step, a: Computed, b: Computed) -> Computed:
    return step.add("Eltwise", a, b, operation="PROD")


def _selu(step: Step) -> Computed:
    y = step.add("ELU", step.blob(), alpha=step.op.real("alpha", 1.6732632423543772))
    return step.add("Power", y, scale=step.op.real("scale", 1.0507009873554805))


def _hard_sigmoid(step: Step) -> Computed:
    scale, shift = step.op.real("alpha", 0.2), step.op.real("beta", 0.5)
    return step.add("Clip", step.add("Power", step.blob(), scale=scale, shift=shift), min=0, max=1)


def _softsign(step: Step) -> Computed:
    x = step.blob()
    return _product(step, x, step.add("Power", step.add("AbsVal", x), shift=1, power=-1))


def _thresholded_relu(step: Step) -> Computed:
    x = step.blob()
    return _product(step, x, step.add("Threshold", x, threshold=step.op.real("alpha", 1)))


def _softmax(step: Step) -> Computed:
    """Caffe2's runs over all the axes from `axis` on, and Caffe's over one."""
    x, axis = step.blob(), step.op.integer("axis", 1)
    if axis == -1 or (axis == 1 and isinstance(x, Matrix)):
        return step.add("Softmax", x, axis=axis)
    rows = step.add("Softmax", step.add("Flatten", x, axis=axis), axis=-1)
    return step.add("ReshapeLike", rows, x)


def _dropout(step: Step) -> Computed:
    if step.op.integer("is_test", 0):
        return step.add("Dropout", step.blob())
    logging.getLogger("grouphead").warning(
        f"the {step.op} does not set is_test, so it drops values at random, as it does in Caffe2"
    )
    return step.add("Dropout", step.blob(), phase="train", dropout_ratio=step.op.real("ratio", 0.5))


def _arithmetic(step: Step) -> Computed:
    op = step.op
    if op.type == "Pow" and len(step.values) == 1:
        return step.add("Power", step.blob(), power=op.real("exponent", 0))
    operation, axis = _ARITHMETIC[op.type], broadcast_axis(op)
    return step.add("Arithmetic", step.blob(0), step.blob(1), operation=operation, axis=axis)


def _of_many(step: Step) -> Computed:
    first, *others = blobs = step.blobs()
    if not others:
        return step.add("Split", first)
    if step.op.type == "Min":
        return functools.reduce(
            lambda a, b: step.add("Arithmetic", a, b, operation="MINIMUM"), blobs
        )
    if step.op.type == "Mean":
        return step.add("Eltwise", *blobs, coeff=[1 / len(blobs)] * len(blobs))
    return step.add("Eltwise", *blobs, operation=step.op.type.upper())


def _weighted_sum(step: Step) -> Computed:
    starts = range(0, max(len(step.values), 1), 2)
    blobs = [step.blob(index) for index in starts]
    factors = [float(step.constant(index + 1, axes=0).flat[0]) for index in starts]
    if len(blobs) == 1:
        return step.add("Power", *blobs, scale=factors[0])
    return step.add("Eltwise", *blobs, coeff=factors)


def _matrix_product(step: Step) -> Computed:
    op = step.op
    a, b = step.blob(0), step.value(1)
    transpose_a, transpose_b = bool(op.integer("trans_a", 0)), bool(op.integer("trans_b", 0))
    if op.type == "MatMul":
        a = as_matrix(step, a, op.integer("axis_a", 1))
    if isinstance(b, Computed) or transpose_a or step.constant(1).ndim != 2 or "axis_b" in op:
        b = step.blob(1)
        if op.type == "MatMul":
            b = as_matrix(step, b, op.integer("axis_b", 1))
        return step.add("MatrixProduct", a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    weights = step.constant(1, axes=2)
    return step.add(
        "InnerProduct",
        a,
        weights=[weights],
        num_output=weights.shape[not transpose_b],
        axis=-1,
        transpose=not transpose_b,
        bias_term=False,
    )


def _reduce(step: Step) -> Computed:
    op, keep_dims = step.op, bool(step.op.integer("keepdims", 1))
    axes = [op.integer("axis", -1)] if op.type.startswith("Arg") else op.integers("axes")
    operation = op.type.removeprefix("Reduce").upper()
    return step.add("ReduceAxes", step.blob(), operation=operation, axes=axes, keep_dims=keep_dims)


def _reduce_an_end(step: Step) -> Computed:
    op, count = step.op, step.op.integer("num_reduce_dim", 1)
    if len(step.values) > 1 or not 0 <= count <= 32:
        raise op.error("it may have one input, and a num_reduce_dim from 0 to 32")
    if not count:
        return step.add("Split", step.blob())
    axes = list(range(count) if "Front" in op.type else range(-count, 0))
    operation = op.type.removeprefix("ReduceFront").removeprefix("ReduceBack").upper()
    return step.add("ReduceAxes", step.blob(), operation=operation, axes=axes, keep_dims=False)


def _normalize(step: Step) -> Computed:
    x, operation = step.blob(), "L1" if step.op.type == "NormalizeL1" else "L2"
    norm = step.add("ReduceAxes", x, operation=operation, axes=[step.op.integer("axis", -1)])
    return step.add(
        "Arithmetic", x, step.add("Clip", norm, min=1e-12, max=LARGEST), operation="DIVIDE"
    )


def _gelu(step: Step) -> Computed:
    if not step.op.integer("fast_gelu", 0):
        raise step.op.error("only the form with fast_gelu is supported")
    x, slope = step.blob(), 2 * math.sqrt(2 / math.pi)
    inner = step.add("Eltwise", x, step.add("Power", x, power=3), coeff=[slope, slope * 0.044715])
    return _product(step, x, step.add("Sigmoid", inner))


TRANSLATIONS: Mapping[str, _Translation] = {
    **{name: _unary(layer_type) for name, layer_type in _PLAIN.items()},
    **dict.fromkeys(_POWERS, lambda s: s.add("Power", s.blob(), power=_POWERS[s.op.type])),
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **dict.fromkeys(("Sum", "Mean", "Max", "Min"), _of_many),
    **{f"Reduce{kind}": _reduce for kind in ("Sum", "Mean", "Max", "Min", "L1", "L2")},
    **{
        f"Reduce{end}{kind}": _reduce_an_end
        for end in ("Front", "Back")
        for kind in ("Sum", "Mean", "Max")
    },
    "ArgMax": _reduce,
    "ArgMin": _reduce,
    "BatchMatMul": _matrix_product,
    "Clip": _unary("Clip", min=("min", -LARGEST), max=("max", LARGEST)),
    "Dropout": _dropout,
    "Elu": _unary("ELU", alpha=("alpha", 1)),
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": _unary("ReLU", negative_slope=("alpha", 0.01)),
    "MatMul": _matrix_product,
    "Negative": lambda step: step.add("Power", step.blob(), scale=-1),
    "Normalize": _normalize,
    "NormalizeL1": _normalize,
    "ReluN": lambda step: step.add("Clip", step.blob(), min=0, max=step.op.real("n", 6)),
    "Scale": _unary("Power", scale=("scale", 1)),
    "Selu": _selu,
    "Softmax": _softmax,
    "Softsign": _softsign,
    "ThresholdedRelu": _thresholded_relu,
    "WeightedSum": _weighted_sum,
}
