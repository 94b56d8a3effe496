"""One program of ops for every batch size, from those that a layer gives for a few.

A traced layer's code may do anything with its shapes. So it is traced at several sizes, and each
number that differs between the programs must follow a simple formula. At the smallest sizes,
where axes of length 1 change a program's form, the results are compared instead.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grouphead.backends.reference.backend import ReferenceBackend
from grouphead.compiler.program import RANDOM_KEY
from grouphead.deployment.onnx.builder import SizeBoundError
from grouphead.ir.ops import Op
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Storage, Tensor
from grouphead.layers.base import LayerType, Operands
from grouphead.spec.net import Phase

_POWERS = (1, -1, 0.5, -0.5)
_FEWEST_SIZES = 4


@dataclass(frozen=True)
class Varying:
    """A number that is not the same at all the sizes, with its value at each."""

    values: tuple[Any, ...]


Number = int | float | Varying


def at_each_size(function: Callable[..., Any], *numbers: Any) -> Any:
    """The function's result, which is plain if it is the same at all the sizes."""
    count = max((len(each.values) for each in numbers if isinstance(each, Varying)), default=1)
    columns = (each.values if isinstance(each, Varying) else [each] * count for each in numbers)
    return _number(list(map(function, *columns)) if numbers else [function()])


def _number(values: Sequence[Any]) -> Any:
    return values[0] if len({*map(repr, values)}) == 1 else Varying(tuple(values))


@dataclass(frozen=True)
class Formula:
    """`constant + factor * product ** power`, of the lengths of some (bottom, axis) pairs."""

    axes: tuple[tuple[int, int], ...]
    power: float
    factor: float
    constant: float

    def __call__(self, bottoms: Sequence[Shape]) -> float:
        product = math.prod(bottoms[bottom][axis] for bottom, axis in self.axes)
        return self.constant + self.factor * math.pow(product, self.power)


@dataclass(frozen=True)
class LayerProgram:
    """A layer's forward pass. Once generalised, any number in it may be `Varying`."""

    bottoms: tuple[Tensor, ...]
    parameters: tuple[Tensor, ...]
    tops: tuple[Tensor, ...]
    ops: tuple[Op, ...]


class AnySize:
    """`sizes` has the bottoms' shapes at each size, and `smallest` at those that are only run."""

    def __init__(
        self,
        layer: LayerType,
        top_count: int,
        phase: Phase,
        sizes: Sequence[Sequence[Shape]],
        smallest: Sequence[Sequence[Shape]],
    ) -> None:
        # A formula has two free numbers, and must be right at more sizes than that.
        if len(sizes) < _FEWEST_SIZES and smallest:
            raise SizeBoundError
        self._sizes = sizes
        self.program: LayerProgram = _merged(
            [_lowered(layer, top_count, phase, each) for each in sizes], {}
        )
        for bottoms in smallest:
            ours, its = self._at(bottoms), _lowered(layer, top_count, phase, bottoms)
            pairs = zip(_results(ours), _results(its), strict=True)
            if not all(a.size == b.size and np.allclose(a, b, equal_nan=True) for a, b in pairs):
                raise SizeBoundError

    def formula(self, number: Varying) -> Formula:
        axes = {
            lengths: (bottom, axis)
            for bottom, shapes in enumerate(zip(*self._sizes, strict=True))
            for axis, lengths in enumerate(zip(*shapes, strict=True))
            if len(set(lengths)) > 1
        }
        is_whole = all(isinstance(value, int) for value in number.values)
        for count, power in itertools.product((1, 2, 3), _POWERS[: 1 if is_whole else None]):
            for chosen in itertools.combinations_with_replacement(axes.values(), count):
                terms = [Formula(chosen, power, 1, 0)(bottoms) for bottoms in self._sizes]
                low, high = np.argmin(terms), np.argmax(terms)
                factor = (number.values[high] - number.values[low]) / (terms[high] - terms[low])
                constant = number.values[low] - factor * terms[low]
                if np.allclose(number.values, constant + factor * np.array(terms), 1e-12, 0):
                    return Formula(chosen, power, factor, constant)
        raise SizeBoundError

    def _at(self, bottoms: Sequence[Shape]) -> LayerProgram:
        made: dict[int, Any] = {}

        def rebuilt(node: Any) -> Any:
            if isinstance(node, Varying):
                value = self.formula(node)(bottoms)
                return round(value) if isinstance(node.values[0], int) else value
            if isinstance(node, tuple):
                return tuple(map(rebuilt, node))
            if dataclasses.is_dataclass(node) and id(node) not in made:
                made[id(node)] = type(node)(*map(rebuilt, _fields(node)))  # type: ignore[misc]
            return made.get(id(node), node)

        program: LayerProgram = rebuilt(self.program)
        return program


def _lowered(
    layer: LayerType, top_count: int, phase: Phase, bottoms: Sequence[Shape]
) -> LayerProgram:
    parameters = [each.shape for each in layer.parameters(bottoms)]
    groups = bottoms, parameters, layer.top_shapes(bottoms, top_count)[:top_count]
    x, weights, y = (tuple(Tensor.new("operand", shape) for shape in each) for each in groups)
    io = Operands(phase, x, y, weights, (), RANDOM_KEY, 0)
    return LayerProgram(x, weights, y, tuple(layer.forward(io)))


def _fields(node: Any) -> list[Any]:
    return [getattr(node, each.name) for each in dataclasses.fields(node)]


def _merged(nodes: Sequence[Any], made: dict[tuple[int, ...], Any]) -> Any:
    """One tree for several that differ only in their numbers."""
    first, key = nodes[0], tuple(map(id, nodes))
    if all(isinstance(each, int | float) for each in nodes):
        return _number(nodes)
    if len({*map(type, nodes)}) > 1:
        raise SizeBoundError
    if isinstance(first, tuple) and len({*map(len, nodes)}) == 1:
        return tuple(_merged(each, made) for each in zip(*nodes, strict=True))
    if not dataclasses.is_dataclass(first):
        if any(each != first for each in nodes):
            raise SizeBoundError
        return first
    if key not in made:
        # A storage must stand for the same ones wherever it is met, or the ops are wired apart.
        if isinstance(first, Storage) and made.setdefault((id(first), 0, 0), key) != key:
            raise SizeBoundError
        fields = zip(*map(_fields, nodes), strict=True)
        made[key] = type(first)(*(_merged(each, made) for each in fields))  # type: ignore[misc]
    return made[key]


def _results(program: LayerProgram) -> list[Any]:
    """The tops for inputs that are the same in every call. Each is valid as the first index."""
    backend, rng = ReferenceBackend(np.float64), np.random.default_rng(0)
    given = (*program.bottoms, *program.parameters)
    used = (*program.tops, *(tensor for op in program.ops for _, tensor in op.operands()))
    memory = {each.storage: backend.allocate(max(each.storage.size, 3)) for each in used}
    memory |= {each.storage: rng.uniform(0.1, 0.9, each.size) for each in given}
    for op in program.ops:
        if all(tensor.size > 0 for _, tensor in op.operands()):
            backend.bind(op, memory)()
    return [memory[top.storage][: top.size] for top in program.tops]
