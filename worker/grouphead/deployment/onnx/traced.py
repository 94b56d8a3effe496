"""A traced layer, from the ops that it emits. Their strided views become slices and transposes."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from grouphead.deployment.onnx.builder import Builder, InexpressibleError, whole
from grouphead.deployment.onnx.expressions import evaluate
from grouphead.deployment.onnx.sizes import AnySize, Number, Varying, at_each_size
from grouphead.ir import ops
from grouphead.ir.expressions import Constant, Expr, Position, Shaped, leaves
from grouphead.ir.tensors import Storage, Tensor
from grouphead.layers.base import LayerType

_Lengths = Sequence[Any]


class _Value(NamedTuple):
    name: str
    shape: _Lengths


def convert_ops(layer: LayerType, b: Builder) -> list[str]:
    sizes = AnySize(layer, len(b.top_lengths), b.phase, b.sizes, b.smallest_sizes)
    program, writer = sizes.program, _Writer(b, sizes)
    names = [*b.bottom, *map(b.constant, b.weights)]
    for tensor, name in zip((*program.bottoms, *program.parameters), names, strict=True):
        writer.held[tensor.storage] = _Value(name, tensor.shape)
    for op in program.ops:
        writer.add(op)
    return [writer.read_whole(top) for top in program.tops]


def _size(lengths: _Lengths) -> Any:
    return at_each_size(lambda *each: math.prod(each), *lengths)


def _first(number: Any) -> Any:
    return number.values[0] if isinstance(number, Varying) else number


def _broadcast(shapes: Sequence[_Lengths]) -> list[Any]:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return [next((each for each in column if each != 1), 1) for column in columns][::-1]


def _moving_axes(view: Tensor) -> list[int]:
    """Those along which the view does not repeat itself, from the slowest to the quickest."""
    axes = (a for a, length in enumerate(view.shape) if length != 1 and view.strides[a] != 0)
    return sorted(axes, key=lambda axis: -_first(view.strides[axis]))


def _unrepeated(view: Tensor) -> list[Any]:
    moving = _moving_axes(view)
    return [length if axis in moving else 1 for axis, length in enumerate(view.shape)]


def _as_box(view: Tensor) -> tuple[list[Any], list[Any], list[Any]] | None:
    """A shape for the storage in which the view is a box, with that box's corner and shape."""
    axes = _moving_axes(view)
    strides, box = [view.strides[a] for a in axes], [view.shape[a] for a in axes]
    if strides[-1:] != [1]:
        strides, box = [*strides, 1], [*box, 1]
    steps = list(itertools.pairwise([_size(view.storage.shape), *strides]))
    if any(at_each_size(operator.mod, *step) != 0 for step in steps):
        return None
    shape = [at_each_size(operator.floordiv, *step) for step in steps]
    corner = [at_each_size(lambda at, a, b: at % a // b, view.offset, *step) for step in steps]
    fits = map(functools.partial(at_each_size, lambda a, n, end: a + n <= end), corner, box, shape)
    return (shape, corner, box) if all(each is True for each in fits) else None


class _Writer:
    """`held` has a tensor, of any shape, with each storage's elements in row-major order."""

    def __init__(self, b: Builder, sizes: AnySize) -> None:
        self.held: dict[Storage, _Value] = {}
        self._b, self._sizes = b, sizes
        self._parts: dict[Storage, list[tuple[Tensor, str]]] = defaultdict(list)
        self._computed: dict[Varying, str] = {}

    def add(self, op: ops.Op) -> None:
        b, read = self._b, self.read_whole
        match op:
            case ops.Map():
                self._write(op.out, self._expanded(self._evaluate(op.expression), op.out.shape))
            case ops.Reduce(accumulate=False):
                self._reduce(op)
            case ops.MatMul(accumulate=False):
                product = b("MatMul", read(op.a), read(op.b))
                shape = [*_broadcast([op.a.shape[:-2], op.b.shape[:-2]]), *op.out.shape[-2:]]
                self._write(op.out, self._expanded(_Value(product, shape), op.out.shape))
            case ops.SoftmaxForward():
                self._write(op.y, b("Softmax", read(op.x), axis=1))
            case ops.Gather():
                places, count = read(op.indices), self._real(op.x.shape[1])
                is_entry = b("And", b("Greater", places, -1), b("Less", places, count))
                picked = b("Gather", read(op.x), b.indices(b("Where", is_entry, places, 0)), axis=1)
                self._write(op.y, b("Where", b("Unsqueeze", is_entry, whole(1)), picked, math.nan))
            case ops.Load():
                table = np.frombuffer(op.table, np.float32).reshape(op.out.shape)
                self._write(op.out, b.constant(table))
            case ops.Uniform():
                raise InexpressibleError("it draws random numbers even in the test phase")
            case _:
                raise InexpressibleError(f"it has nothing like {type(op).__name__}")

    def read_whole(self, view: Tensor) -> str:
        return self._expanded(self._read(view), view.shape)

    def _reduce(self, op: ops.Reduce) -> None:
        shapes = [each.shape for each in leaves(op.expression) if isinstance(each, Shaped)]
        shape = _broadcast([*shapes, op.out.shape])
        result = self._expanded(self._evaluate(op.expression), shape)
        kept = op.out.shape or (1,) * len(shape)
        if axes := [axis for axis, length in enumerate(shape) if kept[axis] != length]:
            if op.maximum:
                result = self._b("ReduceMax", result, axes=axes)
            else:
                result = self._b("ReduceSum", result, whole(*axes))
        self._write(op.out, self._reshaped(_Value(result, kept), op.out.shape))

    def _evaluate(self, expression: Expr) -> _Value:
        shapes: list[_Lengths] = []

        def leaf(node: Expr) -> str:
            if isinstance(node, Constant):
                return self._real(node.value)
            if isinstance(node, Position):
                shapes.append(node.shape)
                counted = self._b.real(self._range(_size(node.shape)))
                return self._reshaped(_Value(counted, [_size(node.shape)]), node.shape)
            assert isinstance(node, Tensor)
            name, shape = self._read(node)
            shapes.append(shape)
            return name

        return _Value(evaluate(self._b, expression, leaf), _broadcast(shapes))

    def _read(self, view: Tensor) -> _Value:
        """The result has a length of 1 along the axes that the view repeats."""
        b, shape, axes = self._b, _unrepeated(view), _moving_axes(view)
        if 0 in view.shape:
            return _Value(b("ConstantOfShape", self._lengths(view.shape)), view.shape)
        value, found = self._whole(view.storage), _as_box(view)
        if found is None:
            flat = self._reshaped(value, [_size(value.shape)])
            return _Value(b("Gather", flat, self._places(view)), shape)
        around, corner, box = found
        if cut := [axis for axis, length in enumerate(box) if length != around[axis]]:
            starts = [corner[axis] for axis in cut]
            stops = [at_each_size(operator.add, corner[axis], box[axis]) for axis in cut]
            bounds = self._lengths(starts), self._lengths(stops), whole(*cut)
            value = _Value(b("Slice", self._reshaped(value, around), *bounds), box)
        if axes != sorted(axes):
            stored = self._reshaped(value, box[: len(axes)])
            turned = b("Transpose", stored, perm=[axes.index(axis) for axis in sorted(axes)])
            value = _Value(turned, [shape[axis] for axis in sorted(axes)])
        return _Value(self._reshaped(value, shape), shape)

    def _write(self, view: Tensor, name: str) -> None:
        axes = _moving_axes(view)
        if _size(view.shape) == _size(view.storage.shape) and axes == sorted(axes):
            self._parts.pop(view.storage, None)
            self.held[view.storage] = _Value(name, view.shape)
        elif 0 not in view.shape:
            self._parts[view.storage].append((view, name))

    def _whole(self, storage: Storage) -> _Value:
        """Takes in the parts that have been written since it was last read."""
        b, parts, size = self._b, self._parts.pop(storage, []), _size(storage.shape)
        if (axis := _joining_axis(storage, [view for view, _ in parts])) is not None:
            joined = b("Concat", *(name for _, name in parts), axis=axis)
            self.held[storage], parts = _Value(joined, storage.shape), []
        if storage not in self.held:
            self.held[storage] = _Value(b("ConstantOfShape", self._lengths([size])), [size])
        for view, name in parts:
            flat = self._reshaped(self.held[storage], [size])
            places = b("Unsqueeze", self._places(view), whole(-1))
            self.held[storage] = _Value(b("ScatterND", flat, places, name), [size])
        return self.held[storage]

    def _places(self, view: Tensor) -> str:
        """Each element's index in the storage."""
        b, rank = self._b, len(view.shape)
        places = b("Reshape", self._lengths([view.offset]), whole(*[1] * rank))
        for axis in _moving_axes(view):
            steps = b("Mul", self._range(view.shape[axis]), self._lengths([view.strides[axis]]))
            places = b("Add", places, b("Reshape", steps, whole(-1, *[1] * (rank - 1 - axis))))
        return places

    def _range(self, length: Number) -> str:
        start, step = (np.array(each, np.int64) for each in (0, 1))
        return self._b("Range", start, self._b("Squeeze", self._lengths([length])), step)

    def _reshaped(self, value: _Value, shape: _Lengths) -> str:
        if list(value.shape) == list(shape):
            return value.name
        if sum(isinstance(each, Varying) for each in shape) == 1:
            shape = [-1 if isinstance(each, Varying) else each for each in shape]
        return self._b("Reshape", value.name, self._lengths(shape))

    def _expanded(self, value: _Value, shape: _Lengths) -> str:
        if list(value.shape) == list(shape):
            return value.name
        expanded = self._b("Expand", value.name, self._lengths(shape))
        return self._reshaped(_Value(expanded, _broadcast([value.shape, shape])), shape)

    def _lengths(self, numbers: _Lengths) -> str:
        """A vector of integers."""
        if not any(isinstance(each, Varying) for each in numbers):
            return self._b.constant(whole(*numbers))
        parts = [self._integer(n) if isinstance(n, Varying) else whole(n) for n in numbers]
        return self._b("Concat", *parts, axis=0)

    def _integer(self, number: Varying) -> str:
        if number not in self._computed:
            b, formula = self._b, self._sizes.formula(number)
            times, by = Fraction(formula.factor).limit_denominator().as_integer_ratio()
            scaled = b("Mul", self._product(formula.axes), whole(times))
            total = b("Add", scaled, whole(round(formula.constant * by)))
            self._computed[number] = b("Div", total, whole(by))
        return self._computed[number]

    def _real(self, number: Number) -> str:
        """A scalar."""
        if not isinstance(number, Varying):
            return self._b.constant(number)
        b, formula = self._b, self._sizes.formula(number)
        term = b("Pow", b.real(b("Squeeze", self._product(formula.axes))), formula.power)
        return b("Add", b("Mul", term, formula.factor), formula.constant)

    def _product(self, axes: Sequence[tuple[int, int]]) -> str:
        b = self._b
        lengths = (b("Gather", b("Shape", b.bottom[i]), whole(axis)) for i, axis in axes)
        return functools.reduce(functools.partial(b, "Mul"), lengths)


def _joining_axis(storage: Storage, parts: Sequence[Tensor]) -> int | None:
    """The axis along which the parts lie one after another, if they fill the storage so."""
    shape: _Lengths = storage.shape
    strides = tuple(_size(shape[axis + 1 :]) for axis in range(len(shape)))
    if not parts or any(part.strides != strides for part in parts):
        return None
    add = functools.partial(at_each_size, operator.add)
    for axis in range(len(shape)):
        *starts, end = itertools.accumulate((each.shape[axis] for each in parts), add, initial=0)
        is_all = end == shape[axis] and all(
            part.shape == (*shape[:axis], part.shape[axis], *shape[axis + 1 :])
            and part.offset == _size([start, strides[axis]])
            for part, start in zip(parts, starts, strict=True)
        )
        if is_all:
            return axis
    return None
