"""What a layer's converter works with: its tensors, and the graph that it adds nodes to."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from grouphead.ir.shapes import Shape
from grouphead.spec.net import Phase

END = 2**63 - 1
"""The bound of a Slice that reaches the end of any axis."""

Operand = str | float | NDArray[Any]
"""A tensor's name, or the value of a constant."""


class InexpressibleError(Exception):
    """The message goes on from a layer's name."""


class SizeBoundError(Exception):
    """What the layer computes changes with the batch's size in a way that no formula gives."""


class Length(NamedTuple):
    """An axis's length at the declared batch size, and at another."""

    declared: int
    other: int

    @property
    def varies(self) -> bool:
        return self.declared != self.other


Lengths = tuple[Length, ...]


def fixed(*lengths: int) -> Lengths:
    return tuple(Length(each, each) for each in lengths)


def product(lengths: Sequence[Length]) -> Length:
    return Length(*(int(np.prod([each[run] for each in lengths])) for run in range(2)))


def whole(*numbers: int) -> NDArray[np.int64]:
    return np.array(numbers, np.int64)


@dataclass(frozen=True)
class Builder:
    """`bottom` has the names of the layer's bottoms. All names that it makes begin with `name`.

    For a traced layer, `sizes` has the bottoms' shapes at several lengths of the free axes, and
    `smallest_sizes` at lengths of 1 and 2.
    """

    graph: Any
    name: str
    bottom: Sequence[str]
    bottom_lengths: Sequence[Lengths]
    top_lengths: Sequence[Lengths]
    weights: Sequence[NDArray[Any]]
    phase: Phase
    sizes: Sequence[Sequence[Shape]] = ()
    smallest_sizes: Sequence[Sequence[Shape]] = ()
    numbers: Iterator[int] = field(default_factory=itertools.count)

    @property
    def x(self) -> str:
        return self.bottom[0]

    @property
    def shape(self) -> Shape:
        """The first bottom's, at the declared batch size."""
        return tuple(length.declared for length in self.bottom_lengths[0])

    @property
    def top_shape(self) -> Shape:
        return tuple(length.declared for length in self.top_lengths[0])

    def __call__(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        return self.several(1, op_type, *operands, **attributes)[0]

    def several(self, count: int, op_type: str, *operands: Operand, **attributes: Any) -> list[str]:
        """Adds a node that has `count` outputs, and gives their names."""
        inputs = [each if isinstance(each, str) else self.constant(each) for each in operands]
        outputs = [self.new_name(op_type) for _ in range(count)]
        self.graph.node.append(helper.make_node(op_type, inputs, outputs, outputs[0], **attributes))
        return outputs

    def new_name(self, purpose: str) -> str:
        return f"{self.name}/{purpose}:{next(self.numbers)}"

    def constant(self, value: float | NDArray[Any]) -> str:
        """Float32, unless it is an array of int64."""
        is_whole = isinstance(value, np.ndarray) and value.dtype == np.int64
        array, name = np.asarray(value, "<i8" if is_whole else "<f4"), self.new_name("constant")
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def reshape(self, x: str, old: Sequence[Length], new: Sequence[Length]) -> str:
        """A length that varies is copied from the same axis, or else is what is left."""
        if tuple(old) == tuple(new):
            return x
        shape = [
            length.declared if not length.varies else 0 if length in old[axis : axis + 1] else -1
            for axis, length in enumerate(new)
        ]
        if shape.count(-1) > 1:
            raise InexpressibleError("two of its axes grow with the batch")
        return self("Reshape", x, whole(*shape))

    def as_top(self, x: str, old: Sequence[Length]) -> str:
        return self.reshape(x, old, self.top_lengths[0])

    def part(self, x: str, axis: int, start: int, stop: int = END) -> str:
        return self("Slice", x, whole(start), whole(stop), whole(axis))

    def real(self, x: str) -> str:
        return self("Cast", x, to=onnx.TensorProto.FLOAT)

    def indices(self, x: str) -> str:
        return self("Cast", x, to=onnx.TensorProto.INT64)

    def mean(self, x: str, axes: Sequence[int]) -> str:
        # No axes would mean all of them.
        return self("ReduceMean", x, axes=list(axes)) if axes else x


Converter = Callable[[Any, Builder], str | list[str]]
"""From a layer to the names of its tops."""


def describe_tensor(values: Any, name: str, dims: Sequence[dict[str, Any]] | None) -> None:
    """Adds a float32 tensor to a graph's inputs or outputs."""
    shape = None if dims is None else {"dim": dims}
    values.add(
        name=name, type={"tensor_type": {"elem_type": onnx.TensorProto.FLOAT, "shape": shape}}
    )
