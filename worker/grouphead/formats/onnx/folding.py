"""What is computed while loading: all work on constants, and arithmetic on shapes."""

import functools
import math
import operator
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from grouphead.formats.onnx import lengths
from grouphead.formats.onnx.files import Node, array_of, dtype_of
from grouphead.formats.onnx.lengths import Length, Number, call
from grouphead.formats.onnx.values import (
    BOOL,
    FLOAT,
    INT,
    Array,
    Lengths,
    Value,
    is_integer,
    of_numbers,
)

_MOST_VALUES = 2**22
"""What would grow a constant to more than this is left to the net."""

_MOST_LENGTHS = 256
_NEVER = re.compile(
    r"Random|Bernoulli|Multinomial|Dropout|If|Loop|Scan|Optional|Sequence|ImageDecoder|\."
    # The reference implementation of these loops in Python over each value.
    r"|Conv|Pool|Unpool|Resize|Upsample|LRN|GridSample|RoiAlign|Col2Im|FT$|NonMax|RNN|GRU|LSTM"
)
_MOVES = {"Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Tile"}
_MOVES |= {"Transpose", "Unsqueeze"}


def fold(op: Node, inputs: Sequence[Value | None]) -> list[Any] | None:
    """The outputs, or None if it takes a layer to compute them."""
    if op.type == "Constant":
        return [_constant(op)]
    if _NEVER.search(op.type):
        return None
    given = [each for each in inputs if each is not None]
    if all(isinstance(each, np.ndarray) for each in given):
        return _of_constants(op, inputs)
    if not all(isinstance(each, np.ndarray | Lengths) for each in given):
        return None
    if any(math.prod(each.shape) > _MOST_LENGTHS for each in given):
        return None
    if op.type in _MOVES:
        return _moved(op, inputs)
    if op.type not in _ARITHMETIC and op.type not in ("Cast", "ReduceProd"):
        return None
    if not all(np.isfinite(each).all() for each in given if isinstance(each, np.ndarray)):
        return None
    return _computed(op, given)


def _constant(op: Node) -> Array:
    if "value" in op:
        return array_of(op.arguments["value"])
    ((key, value),) = op.arguments.items()
    if not key.startswith(("value_int", "value_float")):
        raise op.error(f"its {key} is not supported")
    return np.array(value, INT if "int" in key else FLOAT)


def _stays_small(op: Node, feeds: Mapping[str, Array]) -> bool:
    """Whether the node is sound, and gives no more than it is given or than is worth storing."""
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    }
    known = {
        name: numpy_helper.from_array(x) for name, x in feeds.items() if x.size <= _MOST_LENGTHS
    }
    try:
        schema, opsets = (
            onnx.defs.get_schema(op.type, op.opset),
            [helper.make_opsetid("", op.opset)],
        )
        made = shape_inference.infer_node_outputs(schema, op.proto, types, known, None, opsets)
    except (onnx.defs.SchemaError, onnx.checker.ValidationError, shape_inference.InferenceError):
        return False
    most = max([_MOST_VALUES, *(each.size for each in feeds.values())])
    shapes = ([n.dim_value for n in each.tensor_type.shape.dim] for each in made.values())
    return all(math.prod(shape) <= most for shape in shapes)


def _of_constants(op: Node, inputs: Sequence[Any]) -> list[Array] | None:
    """By ONNX's own reference implementation, which takes a while to import."""
    from onnx.reference import ReferenceEvaluator

    if op.type == "Cast":
        dtype_of(op.integer("to", 0))
    feeds = {name: each for name, each in zip(op.inputs, inputs, strict=True) if name}
    if not _stays_small(op, feeds):
        return None
    read, made = (
        [helper.make_empty_tensor_value_info(name) for name in names if name]
        for names in (feeds, op.outputs)
    )
    graph = helper.make_graph([op.proto], "constants", read, made)
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": op.opset}).run(None, feeds)
    except (RuntimeError, AssertionError, ImportError):
        return None
    arrays = (np.asarray(each) for each in results)
    found = (each if each.dtype.kind in "biuf" else each.astype(FLOAT) for each in arrays)
    return [next(found) if name else np.zeros(0) for name in op.outputs]


def numbers_of(value: Any) -> Array:
    if isinstance(value, Lengths):
        return value.numbers
    return np.array([*map(lengths.exact, value.ravel().tolist())], object).reshape(value.shape)


def _moved(op: Node, inputs: Sequence[Any]) -> list[Any] | None:
    """The operator runs on the numbers' places in a list."""
    count = len(inputs) if op.type == "Concat" else 1
    if any(isinstance(each, Lengths) for each in inputs[count:]):
        return None
    table: list[Number] = []
    places = []
    for each in map(numbers_of, inputs[:count]):
        places.append(np.arange(each.size).reshape(each.shape) + len(table))
        table += each.flat
    results = _of_constants(op, [*places, *inputs[count:]])
    numbers = np.array(table, object)
    return results and [of_numbers(numbers[each], inputs[0].dtype) for each in results]


def _equal(a: Number, b: Number) -> Any:
    if not isinstance(a - b, Length):
        return int(a == b)
    # An expand is exported with a test for lengths of -1.
    for length, other in ((a, b), (b, a)):
        if not isinstance(other, Length) and other < 0 and lengths.grows(length):
            return 0
    return call("==", a, b)


def _less(a: Number, b: Number) -> Any:
    gap = a - b
    return call("<", a, b) if isinstance(gap, Length) else int(gap < 0)


_TESTS: Mapping[str, Callable[..., Any]] = {
    "And": operator.mul,
    "Equal": _equal,
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
    "Less": _less,
    "LessOrEqual": lambda a, b: 1 - _less(b, a),
    "Not": lambda a: 1 - a,
    "Or": lambda a, b: a + b - a * b,
}
_ARITHMETIC: Mapping[str, Callable[..., Any]] = {
    **_TESTS,
    "Abs": lambda a: call("max", a, -a),
    "Add": operator.add,
    "Ceil": lambda a: -lengths.floor(-a),
    "Div": lengths.divided,
    "Floor": lengths.floor,
    "Max": lambda *all: functools.reduce(functools.partial(call, "max"), all),
    "Min": lambda *all: functools.reduce(functools.partial(call, "min"), all),
    "Mod": lambda a, b: a - lengths.floor(lengths.divided(a, b)) * b,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Reciprocal": lambda a: lengths.divided(1, a),
    "Sqrt": functools.partial(call, "sqrt"),
    "Sub": operator.sub,
    "Where": lambda condition, a, b: condition * a + (1 - condition) * b,
}


def _computed(op: Node, given: Sequence[Any]) -> list[Any] | None:
    arrays, dtype = [*map(numbers_of, given)], BOOL if op.type in _TESTS else given[-1].dtype
    function: Callable[..., Any] = _ARITHMETIC.get(op.type, lengths.trunc)
    if op.type == "ReduceProd":
        if arrays[0].ndim != 1 or op.integer("noop_with_empty_axes", 0):
            return None
        product = math.prod(arrays[0].flat)
        return [of_numbers([product] if op.integer("keepdims", 1) else product, given[0].dtype)]
    if op.type == "Cast":
        dtype = dtype_of(op.integer("to", 0))
        casts = {"f": lambda a: a, "b": lambda a: 1 - _equal(a, 0)}
        function = casts.get(dtype.kind, function)
    elif op.type == "Div" and is_integer(given[0]):
        function = lambda a, b: lengths.trunc(lengths.divided(a, b))  # noqa: E731
    elif op.type == "Mod" and op.integer("fmod", 0):
        function = lambda a, b: a - lengths.trunc(lengths.divided(a, b)) * b  # noqa: E731
    return [of_numbers(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype)]
