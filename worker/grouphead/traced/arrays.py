"""The symbolic arrays that a traced layer computes with, and the record of ops that they leave.

Element-wise work only builds up an expression. An op is recorded where a value has to be stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeVar

import numpy as np

from grouphead.ir import ops
from grouphead.ir.algebra import constant
from grouphead.ir.expressions import Apply, Expr, leaves, nodes, replace_leaves, shape_of
from grouphead.ir.shapes import MAX_AXES, MAX_ELEMENTS, Shape, broadcast_shapes, describe
from grouphead.ir.tensors import Storage, Tensor
from grouphead.ir.views import expanded

USE_LAYER = "derive the class from grouphead.Layer instead, which runs as ordinary Python"

_MOST_ROWS = 2**16
LARGEST_INTEGER = 2**24
"""Every value is held as a float32, which has all the whole numbers up to this one."""

_MOST_NODES = 48
_MOST_TENSORS = 8
"""A larger expression is stored, so that its kernel and its derivative's fit their registers."""

Dtype = np.dtype[Any]
BOOL, INT, FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float32)


class UntraceableError(TypeError):
    """The user's code asks for something that cannot become ops."""


@dataclass
class Trace:
    """What one call of `setup` or `forward` has recorded. No gradient enters what is `detached`."""

    ops: list[ops.Op] = field(default_factory=list)
    detached: set[Storage] = field(default_factory=set)
    stored: dict[tuple[Expr, int], Tensor] = field(default_factory=dict)
    reduced: dict[tuple[Expr, bool], list[Tensor]] = field(default_factory=dict)
    setup: Trace | None = None


active_trace: ContextVar[Trace] = ContextVar("active_trace")


def current_trace() -> Trace:
    if (trace := active_trace.get(None)) is None:
        raise UntraceableError(
            "a traced array can be used only inside its layer's setup and forward; read values "
            "from net.blobs and net.params"
        )
    return trace


def record(*recorded: ops.Op) -> None:
    current_trace().ops.extend(recorded)


def new_tensor(name: str, shape: Shape) -> Tensor:
    if math.prod(shape) > MAX_ELEMENTS or len(shape) > MAX_AXES:
        raise ValueError(
            f"an array of {describe(shape)} is past the limit of {MAX_ELEMENTS:,} elements on "
            f"{MAX_AXES} axes"
        )
    return Tensor.new(name, shape)


FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""Those of `self.xp`, by name."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


def offered(function: _Function) -> _Function:
    """Puts a function into `self.xp`. A last underscore only keeps its name off a built-in one."""
    function.__name__ = function.__qualname__ = function.__name__.removesuffix("_")
    FUNCTIONS[function.__name__] = function
    return function


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *arguments, **options: FUNCTIONS[name](self, *arguments, **options)


def _operators(name: str) -> tuple[Callable[..., Any], ...]:
    """As in `x + y`, `y + x` and `x += y`."""

    def in_place(self: Array, other: Any) -> Array:
        return self.become(FUNCTIONS[name](self, other))

    return _method(name), lambda self, other: FUNCTIONS[name](other, self), in_place


def _refusal(what: str, fix: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise UntraceableError(
            f"{what}, but a traced array has a shape and no values; {fix}, or {USE_LAYER}"
        )

    return refuse


refuse_numpy = _refusal("this passes an array to NumPy", "call the function of self.xp")


class Array:
    """`expression` broadcasts to `shape`. Its leaves are constants, and views of stored values.

    In NumPy, a change to an array shows in its views. Here they would keep their old values, so
    they share a count of changes, and those that have missed one can no longer be used.

    An item assignment copies the array, unless nothing has read the last such copy, `unread`.
    """

    def __init__(self, expression: Expr, shape: Shape, dtype: Dtype = FLOAT) -> None:
        self._expression, self.shape, self.dtype = expression, shape, dtype
        self.is_range = False
        self.unread: Tensor | None = None
        self._trace = current_trace()
        self._changes, self._changes_seen = [0], 0

    @property
    def expression(self) -> Expr:
        trace = current_trace()
        if self._trace is not trace and self._trace is not trace.setup:
            raise UntraceableError(
                "this array is left from another call, but a traced layer keeps no state between "
                f"passes; to keep some, {USE_LAYER}"
            )
        if self._changes_seen != self._changes[0]:
            raise UntraceableError(
                "this array shares its elements with another that was changed in place, and a "
                "traced layer does not pass such changes on; write `y = y + ...` there"
            )
        self.unread = None
        return self._expression

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Array:  # noqa: N802
        if self.ndim > 2:
            raise ValueError(".T is for a matrix; use .mT, or self.xp.permute_dims")
        return self.mT if self.ndim == 2 else self

    mT = property(_method("matrix_transpose"))  # noqa: N815
    device = "traced"

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        from grouphead.traced.namespace import XP

        return XP

    def __repr__(self) -> str:
        return f"<traced array of {self.dtype}, shape {self.shape}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no len()")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Array]:
        if len(self) > _MOST_ROWS:
            raise ValueError(
                f"this takes {len(self):,} rows one by one, over the limit of {_MOST_ROWS:,}; "
                "compute with the whole array"
            )
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Array:
        picked: Array = FUNCTIONS["_getitem"](self, key)
        return picked

    def __setitem__(self, key: Any, value: Any) -> None:
        # In `x[0] += 1` the view has been changed first, and this is what passes the change on.
        is_view = isinstance(value, Array) and value._changes is self._changes
        if is_view and value._changes_seen == self._changes[0] == self._changes_seen + 1:
            self._changes_seen += 1
        self.become(FUNCTIONS["_setitem"](self, key, value))

    def __getattr__(self, name: str) -> Any:
        if name in ("item", "tolist", "data", "diff", "device_data", "get", "numpy"):
            _refusal(f".{name} asks for values", "compute with self.xp")()
        fix = f"call self.xp.{name}" if name in FUNCTIONS else "use the functions of self.xp"
        raise AttributeError(f'a traced array has no attribute "{name}"; {fix}, or {USE_LAYER}')

    def reshape(self, *shape: Any) -> Array:
        is_one = len(shape) == 1 and isinstance(shape[0], tuple | list)
        reshaped: Array = FUNCTIONS["reshape"](self, shape[0] if is_one else shape)
        return reshaped

    def flatten(self) -> Array:
        return self.reshape(-1).copy()

    def ravel(self) -> Array:
        return self.reshape(-1)

    def transpose(self, *axes: Any) -> Array:
        order = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        permuted: Array = FUNCTIONS["permute_dims"](self, order or range(self.ndim)[::-1])
        return permuted

    def copy(self) -> Array:
        return Array(self.expression, self.shape, self.dtype)

    def become(self, other: Array) -> Array:
        """Takes another's values, in place."""
        if self._trace is not current_trace():
            raise UntraceableError(
                "this changes an array that setup made, but a traced layer keeps no state between "
                f"passes; write `y = y + ...`, or {USE_LAYER}"
            )
        if other.shape != self.shape or promoted(self.dtype, other.dtype).kind != self.dtype.kind:
            raise ValueError(
                f"{other!r} does not fit in place of {self!r}; write `y = y + ...` instead"
            )
        self.unread, self._expression, self.is_range = other.unread, other.expression, False
        self._changes[0] = self._changes_seen = self._changes[0] + 1
        return self

    def view(self, shape: Shape, change: Callable[[Tensor], Tensor]) -> Array:
        """The array that `change` makes of each leaf, given that at this array's whole shape."""

        def change_leaf(leaf: Expr) -> Expr:
            if not isinstance(leaf, Tensor):
                return leaf
            new = change(expanded(leaf, self.shape))
            axes = zip(new.shape, new.strides, strict=True)
            return replace(new, shape=tuple(n if stride else 1 for n, stride in axes))

        viewed = Array(replace_leaves(self.expression, change_leaf), shape, self.dtype)
        viewed._changes, viewed._changes_seen = self._changes, self._changes_seen
        return viewed

    def tensor(self) -> Tensor:
        """The values in memory, with any strides."""
        expression = self.expression
        return expanded(expression, self.shape) if isinstance(expression, Tensor) else self.dense()

    def dense(self) -> Tensor:
        """The values in memory, in row-major order."""
        return stored(self.expression, self.shape)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __neg__, __pos__ = _method("negative"), _method("positive")
    __abs__, __invert__ = _method("abs"), _method("bitwise_invert")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __eq__, __ne__ = _method("equal"), _method("not_equal")

    sum, mean, var, std, prod = map(_method, ("sum", "mean", "var", "std", "prod"))
    max, min, argmax, argmin = map(_method, ("max", "min", "argmax", "argmin"))
    any, all, astype, clip, squeeze = map(_method, ("any", "all", "astype", "clip", "squeeze"))

    __bool__ = _refusal("this branches on a value", "choose with self.xp.where")
    __float__ = __int__ = __index__ = __complex__ = __round__ = _refusal(
        "this needs an array's value as a Python number", "compute with self.xp"
    )
    __array__ = __array_function__ = __dlpack__ = refuse_numpy
    __array_ufunc__ = None
    """So a NumPy array or number on the left of an operator leaves it to the methods above."""


def stored(expression: Expr, shape: Shape) -> Tensor:
    """A contiguous tensor of these values. Asking again gives the same one."""
    if isinstance(expression, Tensor) and expression.shape == shape and expression.is_contiguous:
        return expression
    known, key = current_trace().stored, (expression, len(shape))
    if key not in known or known[key].shape != shape:
        known[key] = new_tensor("value", shape)
        record(ops.Map(known[key], expression))
    return known[key]


def combined(build: Callable[..., Expr], dtype: Dtype, *arrays: Array) -> Array:
    """The element-wise result that `build` makes of the arrays' expressions."""
    shape = broadcast(*(each.shape for each in arrays))
    expression = build(*(_operand(each.expression, shape) for each in arrays))
    tensors = [leaf for leaf in leaves(expression) if isinstance(leaf, Tensor)]
    if len(tensors) > _MOST_TENSORS or len(nodes(expression)) > _MOST_NODES:
        expression = stored(expression, shape_of(expression))
    return Array(expression, shape, dtype)


def _operand(expression: Expr, shape: Shape) -> Expr:
    """What is about to be broadcast is computed first, and not again for each repeat."""
    if not isinstance(expression, Apply):
        return expression
    own = shape_of(expression)
    is_repeated = (1,) * (len(shape) - len(own)) + own != shape
    if is_repeated or (expression, len(own)) in current_trace().stored:
        return stored(expression, own)
    return expression


def broadcast(*shapes: Shape) -> Shape:
    try:
        return broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(tuple(each)) for each in shapes)
        raise ValueError(f"the shapes {listed} do not broadcast together") from None


def as_dtype(dtype: Any) -> Dtype:
    found = FLOAT if dtype is float else np.dtype(dtype)
    if found not in (BOOL, INT, FLOAT, np.int32):
        raise UntraceableError(
            f"a traced layer has no {found}; use self.xp.float32, int32, int64 or bool, or "
            f"{USE_LAYER}"
        )
    return found


def promoted(*dtypes: Dtype) -> Dtype:
    return max(dtypes, key=lambda each: ("bif".index(each.kind), each.itemsize))


@offered
def asarray(obj: Any, /, *, dtype: Any = None, device: Any = None, copy: Any = None) -> Array:
    """Anything but a traced array becomes a constant."""
    if isinstance(obj, Array):
        array = obj.copy() if copy else obj
    elif isinstance(obj, int | float):
        kind = BOOL if isinstance(obj, bool) else INT if isinstance(obj, int) else FLOAT
        array = Array(constant(obj), (), kind)
    elif isinstance(obj, list | tuple) and _holds_arrays(obj):
        array = FUNCTIONS["stack"](obj)
    else:
        array = _constant(np.asarray(obj, None if dtype is None else _host_dtype(dtype)))
    return array if dtype is None else FUNCTIONS["astype"](array, dtype, copy=False)


def _host_dtype(dtype: Any) -> Dtype:
    return np.dtype(float) if as_dtype(dtype) == FLOAT else as_dtype(dtype)


def _holds_arrays(obj: Any) -> bool:
    is_nested = isinstance(obj, list | tuple)
    return any(map(_holds_arrays, obj)) if is_nested else isinstance(obj, Array)


def _constant(values: np.ndarray[Any, Any]) -> Array:
    dtype = {"b": BOOL, "i": INT, "u": INT, "f": FLOAT}.get(values.dtype.kind)
    if dtype is None:
        raise TypeError(f"expected an array of real numbers, but got {values!r}")
    if not values.ndim:
        return Array(constant(values.item()), (), dtype)
    if dtype == INT and np.abs(values).max(initial=0) > LARGEST_INTEGER:
        raise ValueError(f"a traced layer's integers go up to {LARGEST_INTEGER:,}")
    table = new_tensor("constant", values.shape)
    record(ops.Load(table, values.astype(np.float32).tobytes()))
    array = Array(table, values.shape, dtype)
    array.is_range = dtype == INT and np.array_equal(values, np.arange(len(values)))
    return array


def axis_of(axis: Any, rank: int) -> int:
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(f"an axis is a whole number, and not {axis!r}")
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for an array with {rank} axes")
    return int(axis) % rank


def axes_of(axes: Any, rank: int) -> list[int]:
    """None stands for all of them."""
    if axes is None:
        return list(range(rank))
    found = [axis_of(each, rank) for each in (axes if np.iterable(axes) else [axes])]
    if len(set(found)) < len(found):
        raise ValueError(f"the axes {axes} name one twice")
    return found
