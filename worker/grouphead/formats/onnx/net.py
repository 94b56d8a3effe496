"""The net that a model is becoming, and what is known of its blobs."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from grouphead.formats.onnx.folding import fold
from grouphead.formats.onnx.lengths import Length, Number, Sizes
from grouphead.formats.onnx.samples import Samples
from grouphead.formats.onnx.values import (
    Array,
    Blob,
    Lengths,
    Value,
    Weight,
)
from grouphead.formats.translation.drafts import Draft

if TYPE_CHECKING:
    from grouphead.formats.onnx.step import Step


@dataclass
class Net:
    """`lenders` has a blob and an axis for each length, and `equal` those that must agree.

    `makers` has the node that gave each blob, and which of its outputs that was. `stored` has the
    blobs that give weights and constants, `tables` the names of embeddings, and `masks` the terms
    that each attention adds to its scores. It `was_training` if any BatchNorm was exported so.
    """

    samples: Samples
    was_training: bool = False
    drafts: list[Draft] = field(default_factory=list)
    layer_of: dict[Blob, Draft] = field(default_factory=dict)
    weights_of: dict[Blob, Sequence[Weight | Array]] = field(default_factory=dict)
    makers: dict[Blob, tuple[Step, int]] = field(default_factory=dict)
    lenders: dict[Length, tuple[Blob, int]] = field(default_factory=dict)
    equal: set[tuple[Number, Number]] = field(default_factory=set)
    stored: dict[object, Blob] = field(default_factory=dict)
    tables: Collection[str] = ()
    masks: list[Sequence[Any]] = field(default_factory=list)
    _repeating: dict[tuple[Blob, int], bool] = field(default_factory=dict)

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

    def made_by(self, value: Value | None, *types: str) -> Step | None:
        """The node that first gave a blob, if it is of one of these types."""
        step, index = self.makers.get(value, (None, 0)) if isinstance(value, Blob) else (None, 0)
        return step if step and step.op.type in types and not index else None

    def repeats(self, value: Any, axis: int) -> bool:
        """Whether it is the same all along an axis, whatever is fed and however it trains on."""
        if axis < 0 or value.shape[axis] == 1:
            return True
        if isinstance(value, Lengths) or isinstance(value.shape[axis], Length):
            return False
        if not isinstance(value, Blob):
            array = value.array if isinstance(value, Weight) else value
            return bool((array == array.take([0], axis)).all())
        if (value, axis) not in self._repeating:
            self._repeating[value, axis] = self._is_made_to_repeat(value, axis)
        return self._repeating[value, axis]

    def _is_made_to_repeat(self, value: Blob, axis: int) -> bool:
        if value.source and value.order:
            return self.repeats(value.source, value.order[axis])
        if value.source:
            is_kept = value.source.shape[: axis + 1] == value.shape[: axis + 1]
            return is_kept and self.repeats(value.source, axis)
        if step := self.made_by(value, "Gather"):
            indices = step.values[1]
            is_indexed = not step.op.integer("axis", 0) and axis < len(indices.shape)
            return is_indexed and self.repeats(indices, axis)
        step = self.made_by(value, "Add", "Sub", "Mul", "Div", "Where", "Expand", "Concat", "Cast")
        if not step or (step.op.type == "Concat" and step.value().shape[axis] != value.shape[axis]):
            return False
        parts: Sequence[Any] = step.values[:1] if step.op.type == "Expand" else step.values
        return all(self.repeats(x, axis + len(x.shape) - len(value.shape)) for x in parts)
