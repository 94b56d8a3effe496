"""What the translation of one node works with: its inputs, and ways to add layers."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from grouphead.formats.onnx import lengths
from grouphead.formats.onnx.files import Node
from grouphead.formats.onnx.folding import numbers_of
from grouphead.formats.onnx.formulas import Formula, require_exact
from grouphead.formats.onnx.initializers import is_made_up
from grouphead.formats.onnx.lengths import Dims, Length, Number
from grouphead.formats.onnx.net import Net
from grouphead.formats.onnx.values import (
    Array,
    Blob,
    Dtype,
    Lengths,
    Value,
    Weight,
    is_static,
)
from grouphead.formats.translation import drafts
from grouphead.formats.translation.drafts import Draft

_FIXED = {"lr_mult": 0, "decay_mult": 0}


@dataclass(frozen=True)
class Step(drafts.Step[Node, Any]):
    """An input that is left out is None. Only in `stored` is a doubtful weight no constant."""

    values: Sequence[Any]
    net: Net = field(kw_only=True)
    stored: Sequence[Any] = field(kw_only=True)

    def has(self, index: int) -> bool:
        return index < len(self.values) and self.values[index] is not None

    def value(self, index: int = 0) -> Any:
        if (value := super().value(index)) is None:
            raise self.op.error(f"its input number {index + 1} is missing")
        return value

    def made_by(self, value: Value | None, *types: str) -> Step | None:
        return self.net.made_by(value, *types)

    def numbers(self, index: int, attribute: str = "") -> list[Any]:
        """An input that the files or the shapes must give. Older models have it as an attribute."""
        if attribute in self.op:
            return [*map(lengths.exact, np.ravel(self.op.arguments[attribute]).tolist())]
        if attribute and not self.has(index):
            return []
        if (value := self.net.evaluated(self.value(index))) is None:
            raise self.op.error(
                f'its input "{self.op.inputs[index]}" must follow from constants and shapes, but '
                "depends on the values that are fed"
            )
        return list(numbers_of(value).flat)

    def static(self, index: int, attribute: str = "") -> list[Any]:
        if not is_static(tuple(numbers := self.numbers(index, attribute))):
            raise self.op.error(f'its input "{self.op.inputs[index]}" must be a constant')
        return numbers

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise self.op.error(f"axis {axis} does not exist in an input with {rank} axes")
        return axis % rank

    def weight(self, index: int) -> Weight | Array | None:
        """An input that a layer can keep as its parameter."""
        value = self.stored[index] if self.has(index) else None
        return value if isinstance(value, Weight | np.ndarray) and math.prod(value.shape) else None

    def require_equal(self, a: Number, b: Number, what: str) -> None:
        if isinstance(a - b, Length):
            self.net.equal.add((a, b))
            self.net.samples.require_none(a, b)
        elif a != b:
            raise self.op.error(f"{what} do not agree: {a} and {b}")

    def blob(self, value: Value) -> Blob:
        """Weights and constants get a layer that gives them."""
        if isinstance(value, Blob):
            return value
        if isinstance(value, Lengths) or not math.prod(value.shape):
            return self.formula("{}", value, shape=value.shape, dtype=value.dtype)
        if isinstance(value, Weight) and value.is_transposed:
            return self.blob(self.permuted(replace(value, is_transposed=False), (1, 0)))
        # The layer holds on to a constant, so no other can take its id.
        key = (value.name, value.shape) if isinstance(value, Weight) else id(value)
        if key not in self.net.stored:
            require_exact(value.stored if isinstance(value, Weight) else value)
            options = {"shape": list(value.shape)}
            top = self.add("Parameter", [], value.shape, value.dtype, [value], options)
            self.net.stored[key] = top
        return self.net.stored[key]

    def layer(
        self,
        layer_type: str,
        *bottoms: Value,
        shape: Any = None,
        weights: Any = (),
        **options: Any,
    ) -> Blob:
        """Appends a layer with one top, which by default is like the first bottom."""
        blobs = [*map(self.blob, bottoms)]
        shape = blobs[0].shape if shape is None else shape
        return self.add(layer_type, blobs, shape, blobs[0].dtype, weights, options)

    def add(
        self,
        layer_type: str,
        bottoms: Sequence[Blob],
        shape: Dims,
        dtype: Dtype,
        weights: Sequence[Weight | Array],
        options: dict[str, Any],
        **like: Any,
    ) -> Blob:
        """`like` has further fields of the top."""
        if "run" not in like:
            like["run"] = self.net.samples.run_after(bottoms, shape)
        own = [each.name for each in weights if isinstance(each, Weight)]
        is_given = layer_type == "Parameter" and own
        top = Blob(own[0] if is_given else self.op.outputs[0], tuple(shape), dtype, **like)
        arrays = [each.stored if isinstance(each, Weight) else each for each in weights]
        param = [{"name": each.name} if isinstance(each, Weight) else _FIXED for each in weights]
        name, origin = self.layer_name(own, layer_type), self.op.origin
        draft = Draft(name, layer_type, bottoms, [top], options, origin, arrays, param=param)
        self.net.append(draft, [top])
        self.net.weights_of[top] = weights
        return top

    def layer_name(self, weights: Sequence[str] = (), layer_type: str = "") -> str:
        """The name of the module in PyTorch, by which users will want to freeze it."""
        op, names = self.op, [each for each in weights if not is_made_up(each)]
        if names and layer_type == "Parameter":
            return names[0]
        for name in names:
            # A weight that an embedding and a head share has the name of only one of them.
            if name not in self.net.tables or name.startswith(op.module):
                return re.sub(r"[._/](weight|bias)(_bias)?(#\d+)?$", "", name)
        if op.module:
            is_own = layer_type == "BatchNormalization" or (weights and layer_type != "Parameter")
            return op.module if is_own else f"{op.module}/{op.type}"
        return op.name.strip("/") or op.outputs[0]

    def formula(
        self,
        template: str,
        *operands: Any,
        shape: Dims | None = None,
        dtype: Dtype | None = None,
        along: Iterable[int] = (),
    ) -> Blob:
        """An Expression layer. Operands are values, numbers, or lists and slices of them.

        The top is by default like the first operand. `along` lists those of its axes over which the
        formula combines values although they keep their lengths.
        """
        formula = Formula(template, operands, self.blob, self.net.lenders)
        shape = tuple(operands[0].shape if shape is None else shape)
        dtype = operands[0].dtype if dtype is None else dtype
        options: dict[str, Any] = {"formula": formula.text}
        samples = self.net.samples
        numbers = tuple(n for x in operands if isinstance(x, Lengths) for n in x.numbers.flat)
        reads_count = any(samples.along(numbers, at) for at in range(len(numbers)))
        is_along = any(samples.along(shape, axis) for axis in along)
        if reads_count or is_along or samples.are_mixed(formula.read, shape):
            options["across_samples"] = True
        run = samples.run_after(formula.read, shape)
        return self.add("Expression", formula.bottoms, shape, dtype, (), options, run=run)

    def sliced(self, x: Value, axis: int, part: slice, length: Number) -> Blob:
        shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
        if part.step in (None, 1) and is_static((part.start, part.stop)):
            stop = {} if part.stop is None else {"stop": part.stop}
            return self.layer("Narrow", x, shape=shape, axis=axis, start=part.start or 0, **stop)
        return self.formula(f"{{}}[{':, ' * axis}{{}}]", x, part, shape=shape, along=[axis])

    def reshaped(self, x: Value, shape: Sequence[Any]) -> Any:
        shape = tuple(shape)
        if isinstance(x, Weight) and not x.is_transposed and is_static(shape):
            return replace(x, stored=x.stored.reshape(shape))
        if isinstance(x, np.ndarray) and is_static(shape):
            return x.reshape(shape)
        x = self.blob(x)
        while x.shape != shape and x.source and not x.order:
            x = x.source
        if x.shape == shape:
            return x
        like = {"run": self.net.samples.run_after_reshape(x, shape), "source": x}
        # A length of 0 is copied from the bottom, so that a new head may change it.
        spelt = [0 if (n,) == x.shape[axis : axis + 1] else n for axis, n in enumerate(shape)]
        if 0 not in shape and sum(isinstance(each, Length) for each in spelt) <= 1:
            options: dict[str, Any] = {
                "shape": [-1 if isinstance(each, Length) else each for each in spelt]
            }
            return self.add("Reshape", [x], shape, x.dtype, (), options, **like)
        formula = Formula("reshape({}, {})", (x, shape), self.blob, self.net.lenders)
        options = {"formula": formula.text}
        return self.add("Expression", formula.bottoms, shape, x.dtype, (), options, **like)

    def permuted(self, x: Value, order: Sequence[int]) -> Any:
        order = tuple(order)
        if isinstance(x, Blob) and x.source and (earlier := x.order):
            x, order = x.source, tuple(earlier[axis] for axis in order)
        if order == tuple(range(len(order))):
            return x
        if isinstance(x, np.ndarray):
            return x.transpose(order)
        x = self.blob(x)
        shape, options = tuple(x.shape[axis] for axis in order), {"order": list(order)}
        return self.add("Permute", [x], shape, x.dtype, (), options, source=x, order=order)

    def with_rank(self, x: Value, rank: int) -> Any:
        missing = rank - len(x.shape)
        return self.reshaped(x, (1,) * missing + x.shape) if missing else x

    def broadcast(self, values: Sequence[Value], ignored: int = 0) -> tuple[list[Any], Dims]:
        """The values as they must be used, and the shape that all but their last axes make."""
        values = list(values)
        shape: list[Any] = []
        for back in range(-max(len(each.shape) for each in values), -ignored):
            places = [at for at, each in enumerate(values) if len(each.shape) >= -back]
            if any(self.net.samples.is_stand_in(values[at].shape[back]) for at in places):
                for at in places:
                    values[at] = self.for_any_batch(values[at], len(values[at].shape) + back)
            length = 1
            for at in places:
                length = self.joint_length(length, values[at].shape[back])
            shape.append(length)
        return values, tuple(shape)

    def joint_length(self, a: Any, b: Any) -> Any:
        if a == 1 or b == 1 or a == b:
            return b if a == 1 else a
        if isinstance(a, Length) and isinstance(b, Length):
            self.net.samples.require_none(a, b)
            return lengths.longer(a, b)
        self.require_equal(a, b, "the lengths of its inputs")
        return b if isinstance(a, Length) else a

    def for_any_batch(self, value: Value, axis: int) -> Any:
        """One row of a constant in which an exporter repeated it for each sample of its batch."""
        if value.shape[axis] == 1 or not self.net.repeats(value, axis):
            return value
        if isinstance(value, Weight):
            return Weight(value.name, value.array.take([0], axis))
        if isinstance(value, np.ndarray):
            return value.take([0], axis)
        return self.sliced(value, axis, slice(0, 1), 1)


Translation = Callable[[Step], Any]
"""It gives a value, or a tuple of them."""
