"""Operators that work element by element: activations, arithmetic, tests, casts and draws."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from grouphead.formats.onnx import patterns
from grouphead.formats.onnx.files import dtype_of
from grouphead.formats.onnx.formulas import LARGEST_INTEGER
from grouphead.formats.onnx.step import Step, Translation
from grouphead.formats.onnx.values import (
    BOOL,
    FLOAT,
    Blob,
    Dtype,
    Value,
    Weight,
    is_integer,
    scalar,
)

_LAYERS = {"Abs": "AbsVal", "Exp": "Exp", "Log": "Log", "Relu": "ReLU", "Sigmoid": "Sigmoid"}
_LAYERS |= {"Softplus": "BNLL", "Tanh": "TanH"}
_FUNCTIONS = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Floor Reciprocal Round Sign Sin"
_FORMULAS = {
    **{name: f"{name.lower()}({{}})" for name in f"{_FUNCTIONS} Sinh Sqrt Tan".split()},
    "HardSwish": "{0} * clip({0} + 3, 0, 6) / 6",
    "Mish": "{0} * tanh(softplus({0}))",
    "Neg": "-{}",
    "Softsign": "{0} / (1 + abs({0}))",
}
_WITH_ARGUMENTS: Mapping[str, tuple[str, Mapping[str, float]]] = {
    "Celu": ("where({0} > 0, {0}, {1} * expm1({0} / {1}))", {"alpha": 1}),
    "HardSigmoid": ("clip({} * {} + {}, 0, 1)", {"alpha": 0.2, "beta": 0.5}),
    "Selu": (
        "{2} * where({0} > 0, {0}, {1} * expm1({0}))",
        {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805},
    ),
    "Shrink": (
        "where({0} < -{1}, {0} + {2}, where({0} > {1}, {0} - {2}, 0.0))",
        {"lambd": 0.5, "bias": 0},
    ),
    "ThresholdedRelu": ("where({0} > {1}, {0}, 0.0)", {"alpha": 1}),
}
_TESTS = {
    "And": "logical_and({}, {})",
    "Equal": "{} == {}",
    "Greater": "{} > {}",
    "GreaterOrEqual": "{} >= {}",
    "IsNaN": "isnan({})",
    "Less": "{} < {}",
    "LessOrEqual": "{} <= {}",
    "Not": "logical_not({})",
    "Or": "logical_or({}, {})",
    "Xor": "logical_xor({}, {})",
}


def elementwise(step: Step, template: str, *values: Value, dtype: Dtype | None = None) -> Blob:
    operands, shape = step.broadcast(values)
    return step.formula(template, *operands, shape=shape, dtype=dtype)


def _inputs(step: Step) -> list[Any]:
    return [step.value(index) for index in range(max(len(step.values), 1))]


def _require_wide(step: Step, dtype: Dtype) -> None:
    if dtype.kind == "u" or (dtype.kind == "i" and dtype.itemsize < 4):
        raise step.op.error(
            f"its results of the type {dtype} may wrap around, which a net's do not"
        )


def _with_arguments(step: Step) -> Blob:
    template, defaults = _WITH_ARGUMENTS[step.op.type]
    return step.formula(template, step.value(), *(step.op.real(*each) for each in defaults.items()))


def _add(step: Step) -> Blob:
    _require_wide(step, step.value().dtype)
    if found := patterns.with_bias(step):
        return found
    a, b = step.value(0), step.value(1)
    if isinstance(a, Blob) and isinstance(b, Blob) and a.shape == b.shape:
        return step.layer("Eltwise", a, b)
    return elementwise(step, "{} + {}", a, b)


def _arithmetic(step: Step) -> Blob:
    a, b, kind = step.value(0), step.value(1), step.op.type
    _require_wide(step, a.dtype)
    if not is_integer(a) and (found := patterns.product(step)):
        return found
    if kind == "Div" and is_integer(a):
        return _whole_quotient(step, a, b)
    return elementwise(step, {"Sub": "{} - {}", "Mul": "{} * {}", "Div": "{} / {}"}[kind], a, b)


def _whole_quotient(step: Step, a: Value, b: Value) -> Blob:
    """Towards zero, however a device rounds. It is NaN if `a` is too large to be exact."""
    near = "round(abs({0} / {1}))"
    quotient = f"({near} - ({near} * abs({{1}}) > abs({{0}}))) * sign({{0}} * {{1}})"
    return elementwise(step, f"where(abs({{0}}) < {LARGEST_INTEGER}, {quotient}, nan)", a, b)


def _pow(step: Step) -> Blob:
    base, exponent = step.value(0), step.value(1)
    if is_integer(base) and not is_integer(exponent):
        raise step.op.error("a whole number to a real power is not supported")
    template = "round(pow({}, {}))" if is_integer(base) else "pow({}, {})"
    return elementwise(step, template, base, exponent)


def _mod(step: Step) -> Blob:
    a, b = step.value(0), step.value(1)
    is_like_c = step.op.integer("fmod", 0)
    if is_integer(a):
        rest = "({0} - {2} * {1})"
        template = rest if is_like_c else f"{rest} + {{1}} * ({rest} * {{1}} < 0)"
        return elementwise(step, template, a, b, _whole_quotient(step, a, b))
    if not is_like_c:
        raise step.op.error("on real numbers it needs fmod")
    return elementwise(step, "where(isinf({1}), {0} + {0} * 0, {0} - trunc({0} / {1}) * {1})", a, b)


def _of_many(step: Step) -> Any:
    values = _inputs(step)
    template = {"Max": "maximum({}, {})", "Min": "minimum({}, {})"}.get(step.op.type, "{} + {}")
    y = functools.reduce(lambda a, b: elementwise(step, template, a, b), values)
    return step.formula("{} / {}", y, len(values)) if step.op.type == "Mean" else y


def _test(step: Step) -> Blob:
    draw = step.made_by(step.value(), "RandomUniform", "RandomUniformLike")
    is_standard = draw and (draw.op.real("low", 0), draw.op.real("high", 1)) == (0, 1)
    if step.op.type == "Less" and is_standard:
        return _bernoulli(step, step.value(1), step.broadcast(_inputs(step))[1], BOOL)
    return elementwise(step, _TESTS[step.op.type], *_inputs(step), dtype=BOOL)


def _is_inf(step: Step) -> Blob:
    signs = [sign for key, sign in (("negative", "-"), ("positive", "")) if _detects(step, key)]
    template = ["zeros_like({})", f"{{}} == {''.join(signs)}inf", "isinf({})"][len(signs)]
    return step.formula(template, step.value(), dtype=BOOL)


def _detects(step: Step, key: str) -> bool:
    return bool(step.op.integer(f"detect_{key}", 1))


def _where(step: Step) -> Blob:
    return elementwise(step, "where({}, {}, {})", *_inputs(step), dtype=step.value(1).dtype)


def _clip(step: Step) -> Any:
    y, bounds = step.value(), []
    for index, key, default in ((1, "min", -math.inf), (2, "max", math.inf)):
        given = np.float32(step.op.real(key, 0) if key in step.op else default)
        bounds.append(step.value(index) if step.has(index) else np.asarray(given))
    low, high = map(scalar, bounds)
    if low is not None and high is not None and -math.inf < low <= high < math.inf:
        return step.layer("Clip", y, min=low, max=high)
    if low != -math.inf:
        y = elementwise(step, "clip({}, {})", y, bounds[0])
    return y if high == math.inf else elementwise(step, "clip({}, None, {})", y, bounds[1])


def _prelu(step: Step) -> Blob:
    x, slope = step.value(), step.weight(1)
    if isinstance(slope, Weight) and len(x.shape) >= max(len(slope.shape), 2):
        size, shape = math.prod(slope.shape), step.with_rank(slope, len(x.shape)).shape
        if size == 1 or size == shape[1] == x.shape[1]:
            slopes = step.reshaped(slope, () if size == 1 else (size,))
            return step.layer("PReLU", x, weights=[slopes], channel_shared=size == 1)
    return elementwise(step, "where({0} > 0, {0}, {0} * {1})", x, step.value(1))


def _cast(step: Step) -> Any:
    x = step.value()
    wanted = (
        step.value(1).dtype if step.op.type == "CastLike" else dtype_of(step.op.integer("to", 0))
    )
    if isinstance(x, np.ndarray):
        return x.astype(wanted)
    if wanted == x.dtype or wanted.kind == x.dtype.kind == "f":
        return step.stored[0]
    if wanted == BOOL:
        return step.formula("{} != 0", x, dtype=BOOL)
    if not np.can_cast(x.dtype, wanted) and wanted.kind != "f":
        _require_wide(step, wanted)
    is_cut = x.dtype.kind == "f"
    return step.formula("trunc({})" if is_cut else "{} * 1.0", x, dtype=wanted)


def _dropout(step: Step) -> Any:
    x, (ratio,) = step.value(), step.static(1, "ratio") or [0.5]
    # Before there was a training_mode, the runtime decided.
    if not ratio or not (step.op.opset < 12 or any(step.static(2, "training_mode"))):
        return x, step.formula("ones({})", x.shape, shape=x.shape, dtype=BOOL)
    if not 0 < ratio < 1:
        raise step.op.error(f"its ratio is {float(ratio):g}, but must be from 0 to below 1")
    return step.layer("Dropout", x, dropout_ratio=float(ratio))


def _bernoulli(step: Step, chance: Value, shape: Any, dtype: Dtype) -> Blob:
    """In tests it is its mean, so that stochastic depth is then left out."""
    if isinstance(chance, np.ndarray) and chance.ndim and not np.ptp(chance):
        chance = np.asarray(chance.flat[0])
    template = "random.uniform(size={1}) < {0} if training else broadcast_to({0}, {1})"
    return step.formula(template, chance, tuple(shape), shape=shape, dtype=dtype)


def _drawn_shape(step: Step) -> Any:
    """A draw for each sample of the exported batch becomes one for each of any batch."""
    is_given = step.op.type in ("RandomUniform", "RandomNormal")
    shape, samples = step.op.integers("shape") if is_given else step.value().shape, step.net.samples
    if samples.exported and not any(map(samples.are_in, shape)):
        if tuple(shape[:1]) != (samples.exported,):
            samples.require_none(samples.count or 0)
        return (samples.count, *shape[1:])
    return tuple(shape)


def _random(step: Step) -> Blob:
    op, shape = step.op, _drawn_shape(step)
    if op.type == "Bernoulli":
        chance = step.value()
        chance = step.for_any_batch(chance, 0) if chance.shape != shape else chance
        return _bernoulli(step, chance, shape, FLOAT)
    kind, keys = (
        ("uniform", ("low", "high")) if "Uniform" in op.type else ("normal", ("mean", "scale"))
    )
    numbers = map(op.real, keys, (0, 1))
    return step.formula(
        f"random.{kind}({{}}, {{}}, {{}})", *numbers, shape, shape=shape, dtype=FLOAT
    )


def _identity(step: Step) -> Any:
    step.value()
    return step.stored[0]


TRANSLATIONS: Mapping[str, Translation] = {
    **dict.fromkeys(_LAYERS, lambda step: step.layer(_LAYERS[step.op.type], step.value())),
    **dict.fromkeys(_FORMULAS, lambda step: step.formula(_FORMULAS[step.op.type], step.value())),
    **dict.fromkeys(_WITH_ARGUMENTS, _with_arguments),
    **dict.fromkeys(_TESTS, _test),
    **dict.fromkeys(("Sub", "Mul", "Div"), _arithmetic),
    **dict.fromkeys(("Max", "Mean", "Min", "Sum"), _of_many),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), _random),
    **dict.fromkeys(("Bernoulli", "RandomUniform", "RandomUniformLike"), _random),
    "Add": _add,
    "Clip": _clip,
    "Dropout": _dropout,
    "Elu": lambda s: s.layer("ELU", s.value(), alpha=s.op.real("alpha", 1)),
    "Gelu": lambda s: s.layer("GELU", s.value(), approximate=s.op.text("approximate", "none")),
    "Identity": _identity,
    "IsInf": _is_inf,
    "LeakyRelu": lambda s: s.layer("ReLU", s.value(), negative_slope=s.op.real("alpha", 0.01)),
    "Mod": _mod,
    "PRelu": _prelu,
    "Pow": _pow,
    "Swish": lambda s: s.layer("Swish", s.value(), beta=s.op.real("alpha", 1)),
    "Where": _where,
}
