"""The net that a model is becoming, and what the translation of one node does to it."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np

from grouphead.formats.onnx import lengths
from grouphead.formats.onnx.files import Node
from grouphead.formats.onnx.folding import fold, numbers_of
from grouphead.formats.onnx.initializers import is_made_up
from grouphead.formats.onnx.lengths import Dims, Length, Number, Sizes
from grouphead.formats.onnx.samples import Samples
from grouphead.formats.onnx.values import (
    Array,
    Blob,
    Dtype,
    Lengths,
    Value,
    Weight,
    is_static,
    shortest,
)
from grouphead.formats.translation import drafts
from grouphead.formats.translation.drafts import Draft

_MOST_WRITTEN = 16
"""A constant of more values is stored with the weights, and not written into a formula."""

_LARGEST_INTEGER = 2**24
_FIXED = {"lr_mult": 0, "decay_mult": 0}


@dataclass
class Net:
    """`lenders` has a blob and an axis for each length, and `equal` those that must agree."""

    samples: Samples
    drafts: list[Draft] = field(default_factory=list)
    layer_of: dict[Blob, Draft] = field(default_factory=dict)
    weights_of: dict[Blob, Sequence[Weight | Array]] = field(default_factory=dict)
    makers: dict[Blob, tuple[Step, int]] = field(default_factory=dict)
    lenders: dict[Length, tuple[Blob, int]] = field(default_factory=dict)
    equal: set[tuple[Number, Number]] = field(default_factory=set)
    stored: dict[object, Blob] = field(default_factory=dict)
    masks: list[Sequence[Any]] = field(default_factory=list)

    def append(self, draft: Draft, tops: Iterable[Blob]) -> None:
        self.drafts.append(draft)
        for top in tops:
            self.layer_of[top] = draft
            for axis, length in enumerate(top.shape):
                if isinstance(length, Length):
                    self.lenders.setdefault(length, (top, axis))

    def evaluated(self, value: Value, sizes: Sizes | None = None) -> Any:
        """What it is at the start of training, or None if it depends on what is fed."""
        known: dict[Blob, Any] = {}

        def visit(each: Any) -> Any:
            if isinstance(each, Lengths) and sizes:
                return each.at(sizes)
            if not isinstance(each, Blob):
                return each.array if isinstance(each, Weight) else each
            if each not in known:
                known[each] = None
                if each in self.makers:
                    step, index = self.makers[each]
                    pairs = ((x, visit(x)) for x in step.values)
                    found = itertools.takewhile(lambda p: p[0] is None or p[1] is not None, pairs)
                    inputs = [result for _, result in found]
                    results = len(inputs) == len(step.values) and fold(step.op, inputs)
                    known[each] = results[index] if results else None
            return known[each]

        try:
            return visit(value)
        except RecursionError:
            return None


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
        """The node that first gave a blob, if it is of one of these types."""
        step, index = (
            self.net.makers.get(value, (None, 0)) if isinstance(value, Blob) else (None, 0)
        )
        return step if step and step.op.type in types and not index else None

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
            self._check_range(value)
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
            if not (op.module and layer_type == "InnerProduct") or name.startswith(op.module):
                return re.sub(r"[._/](weight|bias)(_bias)?(#\d+)?$", "", name)
        if op.module:
            return op.module if weights and layer_type != "Parameter" else f"{op.module}/{op.type}"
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
        bottoms: list[Blob] = []
        texts = self._spelt(operands, bottoms)
        data = [each for each in bottoms if each in texts.read]
        shape = tuple(operands[0].shape if shape is None else shape)
        dtype = operands[0].dtype if dtype is None else dtype
        options: dict[str, Any] = {"formula": template.format(*texts.parts)}
        samples = self.net.samples
        if samples.are_mixed(data, shape) | any(samples.along(shape, axis) for axis in along):
            options["across_samples"] = True
        run = samples.run_after(data, shape)
        return self.add("Expression", bottoms, shape, dtype, (), options, run=run)

    def _spelt(self, operands: Sequence[Any], bottoms: list[Blob]) -> _Spelling:
        read: list[Blob] = []

        def gather(each: Any) -> Any:
            if isinstance(each, list | tuple):
                return type(each)(map(gather, each))
            if isinstance(each, np.ndarray) and _is_brief(each):
                return each
            if isinstance(each, Blob | Weight | np.ndarray):
                read.append(each := self.blob(each))
                name(each)
            return each

        def name(blob: Blob) -> str:
            if blob not in bottoms:
                bottoms.append(blob)
            return f"x{bottoms.index(blob)}"

        def lent(length: Length) -> str | None:
            near = ((each, each.shape.index(length)) for each in bottoms if length in each.shape)
            found = next(near, None) or self.net.lenders.get(length)
            return found and f"{name(found[0])}.shape[{found[1]}]"

        def spelt(each: Any) -> str:
            match each:
                case Blob():
                    return name(each)
                case list():
                    return f"[{', '.join(map(spelt, each))}]"
                case tuple():
                    return f"({', '.join(map(spelt, each))}{',' * (len(each) == 1)})"
                case slice(start=start, stop=stop, step=step):
                    bounds = [start, stop, *[step] * (step not in (None, 1))]
                    return ":".join("" if n is None else spelt(n) for n in bounds)
                case Length() | Fraction():
                    return lengths.spelt(each, lent)
                case Lengths(numbers=numbers):
                    return f"reshape(stack({spelt([*numbers.flat])}) * 1.0, {spelt(each.shape)})"
                case np.ndarray():
                    self._check_range(each)
                    return _written(each)
            return str(each)

        # The blobs that are read come first, and may then lend their lengths too.
        return _Spelling([*map(spelt, gather(tuple(operands)))], read)

    def _check_range(self, value: Weight | Array) -> None:
        if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.size:
            extreme = max(int(value.max()), int(value.min()), key=abs)
            if abs(extreme) > _LARGEST_INTEGER and int(np.float32(extreme)) != extreme:
                raise self.op.error(
                    f"it computes with {extreme:,}, but a net's whole numbers are exact only up to "
                    f"{_LARGEST_INTEGER:,}"
                )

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
            options = {"shape": [-1 if isinstance(each, Length) else each for each in spelt]}
            return self.add("Reshape", [x], shape, x.dtype, (), options, **like)
        bottoms: list[Blob] = []
        options = {"formula": "reshape({}, {})".format(*self._spelt((x, shape), bottoms).parts)}  # type: ignore[dict-item]
        return self.add("Expression", bottoms, shape, x.dtype, (), options, **like)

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
        if value.shape[axis] == 1 or not self._repeats(value, axis):
            return value
        if isinstance(value, Weight):
            return Weight(value.name, value.array.take([0], axis))
        if isinstance(value, np.ndarray):
            return value.take([0], axis)
        return self.sliced(value, axis, slice(0, 1), 1)

    def _repeats(self, value: Any, axis: int) -> bool:
        if axis < 0 or value.shape[axis] == 1:
            return True
        if isinstance(value, Lengths) or isinstance(value.shape[axis], Length):
            return False
        if not isinstance(value, Blob):
            array = value.array if isinstance(value, Weight) else value
            return bool((array == array.take([0], axis)).all())
        if value.source and value.order:
            return self._repeats(value.source, value.order[axis])
        if value.source:
            is_kept = value.source.shape[: axis + 1] == value.shape[: axis + 1]
            return is_kept and self._repeats(value.source, axis)
        if step := self.made_by(value, "Gather"):
            indices = step.values[1]
            is_indexed = not step.op.integer("axis", 0) and axis < len(indices.shape)
            return is_indexed and self._repeats(indices, axis)
        step = self.made_by(value, "Add", "Sub", "Mul", "Div", "Where", "Expand", "Concat", "Cast")
        if not step or (step.op.type == "Concat" and step.value().shape[axis] != value.shape[axis]):
            return False
        parts: Sequence[Any] = step.values[:1] if step.op.type == "Expand" else step.values
        return all(self._repeats(x, axis + len(x.shape) - len(value.shape)) for x in parts)


@dataclass(frozen=True)
class _Spelling:
    parts: list[str]
    read: list[Blob]


Translation = Callable[[Step], Any]
"""It gives a value, or a tuple of them."""


def _is_brief(array: Array) -> bool:
    return array.size <= _MOST_WRITTEN or bool((array == array.flat[0]).all())


def _written(array: Array) -> str:
    with np.errstate(over="ignore"):
        array = array.astype(np.float32)
    if array.size > 1 and not (array == array.flat[0]).all():
        return f"asarray({np.vectorize(shortest)(array).tolist()})"
    number = str(shortest(array.flat[0]) if array.size else 0.0)
    return f"full({array.shape}, {number})" if array.ndim else number
