"""Element-wise expressions as ONNX's operators."""

import math
from collections.abc import Callable, Mapping

import onnx

from grouphead.deployment.onnx.builder import Builder
from grouphead.ir.expressions import Apply, Expr, Function

_OPERATORS = {
    Function.ADD: "Add",
    Function.SUBTRACT: "Sub",
    Function.MULTIPLY: "Mul",
    Function.DIVIDE: "Div",
    Function.POWER: "Pow",
    Function.MAXIMUM: "Max",
    Function.MINIMUM: "Min",
    Function.NEGATIVE: "Neg",
    Function.ABSOLUTE: "Abs",
    Function.EXP: "Exp",
    Function.LOG: "Log",
    Function.SQRT: "Sqrt",
    Function.TANH: "Tanh",
    Function.ERF: "Erf",
    Function.SIN: "Sin",
    Function.COS: "Cos",
    Function.FLOOR: "Floor",
}

_TESTS: Mapping[Function, Callable[..., str]] = {
    Function.GREATER: lambda b, x, y: b("Greater", x, y),
    Function.GREATER_EQUAL: lambda b, x, y: b("GreaterOrEqual", x, y),
    Function.EQUAL: lambda b, x, y: b("Equal", x, y),
    Function.NOT_EQUAL: lambda b, x, y: b("Not", b("Equal", x, y)),
    Function.ISFINITE: lambda b, x: b("Less", b("Abs", x), math.inf),
}
"""These give booleans."""


def apply(b: Builder, function: Function, *operands: str) -> str:
    """Operands and result are reals, except for the condition of WHERE."""
    if function in _TESTS:
        return b.real(_TESTS[function](b, *operands))
    x = operands[0]
    match function:
        case Function.WHERE:
            return b("Where", *operands)
        case Function.TRUNC:
            return b("Mul", b("Sign", x), b("Floor", b("Abs", x)))
        case Function.LOG1P:
            # The second factor undoes the rounding of the sum.
            total = b("Add", x, 1)
            kept, plain = b("Sub", total, 1), b("Log", total)
            y = b("Where", b("Equal", kept, x), plain, b("Mul", plain, b("Div", x, kept)))
            return b("Where", b("Equal", kept, 0), x, y)
        case Function.EXPM1:
            power = b("Exp", x)
            near_zero = b("Mul", b("Tanh", b("Mul", x, 0.5)), b("Add", power, 1))
            return b("Where", b("Less", b("Abs", x), 1), near_zero, b("Sub", power, 1))
    return b(_OPERATORS[function], *operands)


def evaluate(b: Builder, expression: Expr, leaf: Callable[[Expr], str]) -> str:
    """Adds each distinct part once. `leaf` gives the tensor for what is no function's result."""
    names: dict[Expr, str] = {}

    def real(node: Expr) -> str:
        if node not in names:
            names[node] = computed(node) if isinstance(node, Apply) else leaf(node)
        return names[node]

    def computed(node: Apply) -> str:
        first, *others = node.operands
        x = truth(first) if node.function is Function.WHERE else real(first)
        return apply(b, node.function, x, *map(real, others))

    def truth(node: Expr) -> str:
        if isinstance(node, Apply) and node.function in _TESTS:
            return _TESTS[node.function](b, *map(real, node.operands))
        return b("Cast", real(node), to=onnx.TensorProto.BOOL)

    return real(expression)
