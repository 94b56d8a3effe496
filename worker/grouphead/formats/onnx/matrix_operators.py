"""Operators that combine values along axes: products, reductions and normalisations."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from grouphead.formats.onnx import attention, patterns
from grouphead.formats.onnx.element_operators import elementwise
from grouphead.formats.onnx.files import Node
from grouphead.formats.onnx.image_operators import global_pool
from grouphead.formats.onnx.initializers import is_made_up
from grouphead.formats.onnx.step import Step, Translation
from grouphead.formats.onnx.values import INT, Blob, Value, Weight, is_integer, shortest

_REDUCTIONS = {
    "ReduceL1": "sum(abs({}), {}, keepdims={})",
    "ReduceL2": "linalg.vector_norm({}, axis={}, keepdims={})",
    "ReduceLogSum": "log(sum({}, {}, keepdims={}))",
    "ReduceLogSumExp": "logsumexp({}, {}, keepdims={})",
    "ReduceMax": "max({}, {}, keepdims={})",
    "ReduceMean": "mean({}, {}, keepdims={})",
    "ReduceMin": "min({}, {}, keepdims={})",
    "ReduceProd": "prod({}, {}, keepdims={})",
    "ReduceSum": "sum({}, {}, keepdims={})",
    "ReduceSumSquare": "sum(square({}), {}, keepdims={})",
}


def _linear(step: Step, x: Value, matrix: Any, turned: bool, bias: Sequence[Any] = ()) -> Blob:
    """`matrix` is inputs x outputs, or the other way round if it is `turned`."""
    inputs, outputs = matrix.shape[:: -1 if turned else 1]
    step.require_equal(x.shape[-1], inputs, "its input's width and its weights'")
    options: dict[str, Any] = {"num_output": outputs, "axis": len(x.shape) - 1}
    if turned == (isinstance(matrix, Weight) and matrix.is_transposed):
        options["transpose"] = True
    weights, shape = [matrix, *bias], (*x.shape[:-1], outputs)
    return step.layer(
        "InnerProduct", x, shape=shape, weights=weights, bias_term=bool(bias), **options
    )


def _product(step: Step, a: Value, b: Value) -> Any:
    if 1 in (len(a.shape), len(b.shape)):
        rows = step.with_rank(a, max(len(a.shape), 2))
        y = _product(step, rows, step.reshaped(b, (*b.shape, 1)) if len(b.shape) == 1 else b)
        kept = [*a.shape[-2:-1], *b.shape[1:][-1:]]
        return step.reshaped(y, (*y.shape[:-2], *kept))
    step.net.samples.require_none(a.shape[-1], b.shape[-2])
    step.require_equal(a.shape[-1], b.shape[-2], "its matrices' inner lengths")
    (a, b), stack = step.broadcast([a, b], ignored=2)
    return step.layer("MatrixProduct", a, b, shape=(*stack, a.shape[-2], b.shape[-1]))


def _mat_mul(step: Step) -> Any:
    a, b, matrix = step.value(0), step.value(1), step.weight(1)
    if is_integer(a):
        raise step.op.error("products of whole numbers are not supported")
    if matrix is not None and len(matrix.shape) == 2:
        return _linear(step, a, matrix, turned=False)
    return attention.recognized(step) or _product(step, a, b)


def _gemm(step: Step) -> Any:
    op, a, b = step.op, step.value(0), step.value(1)
    alpha, beta, turned = op.real("alpha", 1), op.real("beta", 1), bool(op.integer("transB", 0))
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise op.error("it is supported on matrices only")
    a = step.permuted(a, (1, 0)) if op.integer("transA", 0) else a
    matrix, bias = step.weight(1), step.weight(2)
    if matrix is None:
        y = _product(step, a, step.permuted(b, (1, 0)) if turned else b)
    elif bias is not None and alpha == beta == 1 and bias.shape == (b.shape[not turned],):
        # A Gemm takes only rows, but the layer can do without the reshapes to them and back.
        whole = a.source if isinstance(a, Blob) and a.source and not a.order else a
        has_rows = whole.shape[-1:] == a.shape[1:] and whole.shape[0] != a.shape[0]
        y = _linear(step, whole if has_rows else a, matrix, turned, [bias])
        return step.reshaped(y, (a.shape[0], y.shape[-1]))
    else:
        y = _linear(step, a, matrix, turned)
    if step.has(2):
        return elementwise(step, f"{{}} * {alpha} + {{}} * {beta}", y, step.value(2))
    return y if alpha == 1 else step.formula("{} * {}", y, alpha)


def _einsum(step: Step) -> Any:
    """Operand by operand, each time as one stack of matrix products."""
    given, arrow, result = step.op.text("equation", "").replace(" ", "").partition("->")
    operands = [step.value(index) for index in range(len(step.values))]
    terms = []
    for term, x in zip(given.split(","), operands, strict=True):
        spare = len(x.shape) - len(term.replace("...", ""))
        terms.append(term.replace("...", "".join(map(str, range(spare)))[::-1]))
    letters = "".join(terms)
    dots = "".join(sorted(set(filter(str.isdigit, letters)), reverse=True))
    once = "".join(sorted(each for each in letters if each.isalpha() and letters.count(each) == 1))
    result = result.replace("...", dots) if arrow else dots + once
    if any(len(set(term)) < len(term) for term in terms):
        raise step.op.error("a letter that one operand has twice is not supported")
    y, held = operands[0], terms[0]
    for at, (x, term) in enumerate(zip(operands[1:], terms[1:], strict=True), 2):
        later = result + "".join(terms[at:])
        shared = [each for each in held if each in term]
        stack, inner = (
            [each for each in shared if (each in later) is kept] for kept in (True, False)
        )
        rows, columns = ([each for each in own if each not in shared] for own in (held, term))
        sizes = [y.shape[held.index(n)] for n in rows] + [x.shape[term.index(n)] for n in columns]
        left = _grouped(step, y, held, [*stack, rows, inner])
        y = _product(step, left, _grouped(step, x, term, [*stack, inner, columns]))
        y, held = step.reshaped(y, (*y.shape[:-2], *sizes)), "".join(stack + rows + columns)
    if summed := [axis for axis, each in enumerate(held) if each not in result]:
        y = _reduced(step, "ReduceSum", y, summed, keep=False)
    return step.permuted(y, [[each for each in held if each in result].index(n) for n in result])


def _grouped(step: Step, x: Value, letters: str, groups: Sequence[Sequence[str]]) -> Any:
    axes = [[letters.index(each) for each in group] for group in groups]
    y = step.permuted(x, [axis for group in axes for axis in group])
    return step.reshaped(y, [math.prod(x.shape[axis] for axis in group) for group in axes])


def _reduced(step: Step, kind: str, x: Value, axes: Sequence[int], keep: bool) -> Any:
    kept = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    shape = kept if keep else tuple(n for axis, n in enumerate(x.shape) if axis not in axes)
    if is_integer(x) and kind in ("ReduceMean", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp"):
        raise step.op.error("it is not supported on whole numbers")
    if any(x.shape[axis] == 0 for axis in axes) and kind not in ("ReduceSum", "ReduceProd"):
        raise step.op.error("it is not supported on an empty axis")
    if kind == "ReduceMean" and len(x.shape) == 4 and list(axes) == [2, 3]:
        return step.reshaped(global_pool(step, x, "AVE"), shape)
    if kind in ("ReduceMean", "ReduceSum") and axes and 0 not in axes:
        options = {"operation": kind.removeprefix("Reduce").upper(), "keep_dims": keep}
        return step.layer("ReduceAxes", x, shape=shape, axes=list(axes), **options)
    return step.formula(_REDUCTIONS[kind], x, tuple(axes), keep, shape=shape)


def _reduce(step: Step) -> Any:
    keep = bool(step.op.integer("keepdims", 1))
    return _reduced(step, step.op.type, step.value(), patterns.reduced_axes(step), keep)


def _arg_extreme(step: Step) -> Blob:
    op, x = step.op, step.value()
    axis, keep = step.axis(op.integer("axis", 0), len(x.shape)), op.integer("keepdims", 1)
    shape = (*x.shape[:axis], *[1] * keep, *x.shape[axis + 1 :])
    template = f"{op.type.lower()}({{0}}, {axis}, keepdims={bool(keep)})"
    if op.integer("select_last_index", 0):
        template = f"{{0}}.shape[{axis}] - 1 - " + template.replace("{0}", f"flip({{0}}, {axis})")
    return step.formula(template, x, shape=shape, dtype=INT)


def _cumulative_sum(step: Step) -> Blob:
    x = step.value()
    axis = step.axis(step.static(1)[0], len(x.shape))
    turn = f"flip($, {axis})" if step.op.integer("reverse", 0) else "$"
    sums = f"cumulative_sum({turn.replace('$', '{}')}, {axis}"
    if step.op.integer("exclusive", 0):
        sums += f", include_initial=True)[{':, ' * axis}:-1]"
    else:
        sums += ")"
    return step.formula(turn.replace("$", sums), x, along=[axis])


def _softmax(step: Step) -> Any:
    """Before operator set 13, it runs over all the axes from `axis` on."""
    op, x = step.op, step.value()
    axis = step.axis(op.integer("axis", -1 if op.opset >= 13 else 1), len(x.shape))
    rows = x if op.opset >= 13 else step.reshaped(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    step.net.samples.along(rows.shape, axis)
    if op.type == "Softmax":
        return step.reshaped(step.layer("Softmax", rows, axis=axis), x.shape)
    return step.reshaped(step.formula("log_softmax({}, {})", rows, axis, along=[axis]), x.shape)


def _lp_normalization(step: Step) -> Blob:
    x, order = step.value(), step.op.integer("p", 2)
    axis = step.axis(step.op.integer("axis", -1), len(x.shape))
    norm = f"linalg.vector_norm({{0}}, axis={axis}, keepdims=True, ord={order})"
    return step.formula(f"{{0}} / where({norm} == 0, 1, {norm})", x, along=[axis])


def _are_made_up(scale: Any, bias: Any) -> bool:
    """Whether they are the ones and zeros that an exporter gives a layer with no parameters."""
    are_nameless = all(isinstance(x, np.ndarray) or is_made_up(x.name) for x in (scale, bias))
    return are_nameless and patterns.is_neutral(scale, bias)


def _by_channel(step: Step, index: int, x: Value) -> Any:
    return step.reshaped(step.value(index), (*step.value(index).shape, *[1] * (len(x.shape) - 2)))


def _scaled_by_channel(step: Step, y: Value) -> Any:
    scale, bias = step.weight(1), step.weight(2)
    if scale is None or bias is None:
        pair = (_by_channel(step, index, y) for index in (1, 2))
        return elementwise(step, "{} * {} + {}", y, *pair)
    step.require_equal(y.shape[1], scale.shape[0], "its input's channels and its scale's")
    if _are_made_up(scale, bias):
        return y
    return step.layer("Scale", y, weights=[scale, bias], bias_term=True)


def is_training_norm(op: Node) -> bool:
    return op.type == "BatchNormalization" and any(
        [op.arguments.get("training_mode"), *op.outputs[1:]]
    )


def _batch_normalization(step: Step) -> Any:
    """The phase decides which statistics it takes, unless it was held back while others trained."""
    x, scale, bias = step.value(), step.weight(1), step.weight(2)
    stored, eps = [step.weight(index) for index in (3, 4)], step.op.real("epsilon", 1e-5)
    is_training = is_training_norm(step.op)
    # One that keeps no statistics is exported with stand-ins for them, or with the batch's own.
    if any(each is None for each in stored) or (is_training and is_made_up(step.op.inputs[3])):
        if is_training:
            axes = (0, *range(2, len(x.shape)))
            template = (
                "({0} - mean({0}, {1}, keepdims=True)) / sqrt(var({0}, {1}, keepdims=True) + {2})"
            )
            return _scaled_by_channel(step, step.formula(template, x, axes, eps, along=axes))
        pair = (_by_channel(step, index, x) for index in (3, 4))
        y = elementwise(step, f"({{}} - {{}}) / sqrt({{}} + {eps})", x, *pair)
        return _scaled_by_channel(step, y)
    moments: list[Any] = [each.array if isinstance(each, Weight) else each for each in stored]
    step.require_equal(x.shape[1], len(moments[0]), "its input's channels and its mean's")
    momentum = shortest(round(1 - step.op.real("momentum", 0.9), 6))
    options = {"eps": eps, "momentum": momentum}
    options |= {"use_global_stats": True} if step.net.was_training and not is_training else {}
    is_stored = scale is not None and bias is not None
    neutral = [np.ones_like(moments[0]), np.zeros_like(moments[0])]
    weights = [scale, bias] if is_stored and not _are_made_up(scale, bias) else neutral
    y = step.layer("BatchNormalization", x, weights=[*weights, *moments], **options)
    return y if is_stored else _scaled_by_channel(step, y)


def _instance_normalization(step: Step) -> Any:
    x = step.value()
    step.net.samples.require_none(*x.shape[1:])
    y = step.layer("Standardize", x, axis=2, eps=step.op.real("epsilon", 1e-5))
    return _scaled_by_channel(step, y)


def _group_normalization(step: Step) -> Any:
    x, scale, bias = step.value(), step.weight(1), step.weight(2)
    step.net.samples.require_none(*x.shape[1:])
    options = {"groups": step.op.integer("num_groups", 1), "eps": step.op.real("epsilon", 1e-5)}
    if step.op.opset < 21:
        raise step.op.error("it is supported from operator set 21 on")
    step.require_equal(x.shape[1], step.value(1).shape[0], "its input's channels and its scale's")
    if scale is not None and bias is not None:
        return step.layer("GroupNorm", x, weights=[scale, bias], **options)
    return _scaled_by_channel(step, step.layer("GroupNorm", x, affine=False, **options))


def _layer_normalization(step: Step) -> tuple[Any, ...]:
    y, x = _row_normalization(step), step.value()
    if not any(step.op.outputs[1:]):
        return (y,)
    axes = tuple(range(len(x.shape))[step.op.integer("axis", -1) :])
    mean, eps = _reduced(step, "ReduceMean", x, axes, keep=True), step.op.real("epsilon", 1e-5)
    template = "1 / sqrt(var({}, {}, keepdims=True) + {})"
    return y, mean, step.formula(template, x, axes, eps, shape=mean.shape)


def _row_normalization(step: Step) -> Any:
    op, x = step.op, step.value()
    axis = step.axis(op.integer("axis", -1), len(x.shape))
    step.net.samples.require_none(*x.shape[axis:])
    layer_type = op.type.removesuffix("alization")
    options: dict[str, Any] = {"axis": axis, "eps": op.real("epsilon", 1e-5)}
    given = [index for index in (1, 2) if step.has(index)]
    weights: list[Any] = [step.weight(index) for index in given]
    if given[:1] == [1] and all(w is not None and w.shape == x.shape[axis:] for w in weights):
        options |= {"bias_term": False} if layer_type == "LayerNorm" and given == [1] else {}
        return step.layer(layer_type, x, weights=weights, **options)
    y = step.layer(layer_type, x, affine=False, **options)
    template = "{} * {} + {}" if step.has(2) else "{} * {}"
    return elementwise(step, template, y, *map(step.value, given))


TRANSLATIONS: Mapping[str, Translation] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    **dict.fromkeys(("LogSoftmax", "Softmax"), _softmax),
    "BatchNormalization": _batch_normalization,
    "CumSum": _cumulative_sum,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "GroupNormalization": _group_normalization,
    "InstanceNormalization": _instance_normalization,
    "LayerNormalization": _layer_normalization,
    "LpNormalization": _lp_normalization,
    "MatMul": _mat_mul,
    "RMSNormalization": _row_normalization,
}
