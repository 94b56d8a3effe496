"""Recognises attention, from the product of its weights and its values back to the queries."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grouphead.formats.onnx.element_operators import elementwise
from grouphead.formats.onnx.lengths import Length, Sizes
from grouphead.formats.onnx.net import Net
from grouphead.formats.onnx.patterns import either_way, number, reduced_axes
from grouphead.formats.onnx.step import Step
from grouphead.formats.onnx.values import FLOAT, Blob, scalar, shortest

_SWALLOWS = -1e30
"""Adding a score to a number this low changes nothing, so it may be added in place of chosen."""

_SWAP_HEADS = (0, 2, 1, 3)
_DEEPEST = 6


@dataclass(frozen=True)
class _Scores:
    """`scale * query @ keys`, plus each term, which is a formula with its operands."""

    query: Any
    keys: Any
    scale: float = 1
    terms: tuple[tuple[Any, ...], ...] = ()


def recognized(step: Step) -> Any:
    """For a MatMul."""
    weights, value, ratio = step.value(0), step.value(1), 0.0
    if step.made_by(weights, "Dropout"):
        layer = step.net.layer_of[weights]
        weights, ratio = layer.bottoms[0], layer.options["dropout_ratio"]
    # The layer too gives zeros for a query that has no key.
    if (guard := step.made_by(weights, "Where")) and _is_zero(guard.value(1)):
        weights = guard.value(2) if _finds_no_key(step, guard.value(), guard.value(2)) else weights
    rank, softmax = len(weights.shape), step.made_by(weights, "Softmax")
    layer = step.net.layer_of.get(weights) if softmax else None  # type: ignore[assignment]
    if not (softmax and layer and layer.options.get("axis") == rank - 1 and rank in (3, 4)):
        return None
    if not (scores := _scores(step, softmax.value(), _DEEPEST)):
        return None
    (query, first), (keys, second) = _unscaled(step, scores.query), _unscaled(step, scores.keys)
    parts = [query, _turned(step, keys), value]
    stacks = [each.shape[:-2] for each in (*parts, weights)]
    if any(len(each) != rank - 2 for each in stacks) or not all(map(_agree, *stacks)):
        return None
    if not (
        _agree(weights.shape[-2], query.shape[-2]) and _agree(weights.shape[-1], keys.shape[-1])
    ):
        return None
    step.net.samples.require_none(*query.shape[-2:], *value.shape[-2:])
    options: dict[str, Any] = {"scale": shortest(scores.scale * first * second)}
    options |= {"dropout_ratio": ratio} if ratio else {}
    mask = _mask(step, scores, weights, options)
    shape = (*query.shape[:-1], value.shape[-1])
    sequences, whole = [_before_heads(each) for each in parts], _unbound(step, parts)
    if not (whole or all(sequences)):
        return step.layer("Attention", *parts, *mask, shape=shape, **options)
    n, heads, length, width = shape
    options |= {"num_heads": heads, "shape": (n, length, heads * width)}
    given = [whole] if whole else sequences
    merged = [step.reshaped(x, (*x.shape[:2], math.prod(x.shape[2:]))) for x in given]
    y = step.layer("Attention", *_packed(step, merged), *mask, **options)
    return step.permuted(step.reshaped(y, (n, length, heads, width)), _SWAP_HEADS)


def _finds_no_key(step: Step, condition: Any, weights: Any) -> bool:
    """It tests the weights for NaN, or else the largest of each row of the mask."""
    if test := step.made_by(condition, "IsNaN"):
        return test.value() is weights
    test, softmax = step.made_by(condition, "Equal"), step.made_by(weights, "Softmax")
    largest = (
        test and scalar(test.value(1)) == -math.inf and step.made_by(test.value(), "ReduceMax")
    )
    total = softmax and step.made_by(softmax.value(), "Add")
    if not (largest and total and largest.op.integer("keepdims", 1)):
        return False
    mask = largest.value()
    return mask is total.value(1) and reduced_axes(largest) == [len(mask.shape) - 1]


def _agree(*lengths: Any) -> bool:
    """Free lengths may have different names. The layer checks them once it is fed."""
    return len(set(lengths)) == 1 or all(isinstance(each, Length) for each in lengths)


def _is_zero(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.any()


def _scores(step: Step, value: Any, depth: int) -> _Scores | None:
    maker = step.made_by(value, "MatMul", "Add", "Mul", "Div", "Where")
    if not maker or not depth:
        return None
    if maker.op.type == "MatMul":
        is_product = step.net.layer_of[value].type == "MatrixProduct"
        return _Scores(maker.value(0), maker.value(1)) if is_product else None
    if maker.op.type == "Where":
        condition, *choices = maker.values
        for at, template in enumerate(("where({}, 0.0, {})", "where({}, {}, 0.0)")):
            fill = choices[1 - at]
            is_low = (scalar(fill) or 0) <= _SWALLOWS
            found = _scores(step, choices[at], depth - 1) if is_low else None
            if found and not found.terms:
                return replace(found, terms=((template, condition, fill),))
        return None
    if maker.op.type == "Add":
        for scores, term in either_way(maker):
            if found := _scores(step, scores, depth - 1):
                return replace(found, terms=(*found.terms, ("{}", term)))
        return None
    scores, factor = _unscaled(step, value)
    found = _scores(step, scores, depth - 1) if scores is not value else None
    return replace(found, scale=found.scale * factor) if found and not found.terms else None


def _unscaled(step: Step, value: Any) -> tuple[Any, float]:
    if maker := step.made_by(value, "Mul", "Div"):
        is_quotient = maker.op.type == "Div"
        for x, other in [maker.values] if is_quotient else either_way(maker):
            if isinstance(x, Blob) and (factor := number(other, x)):
                return x, 1 / factor if is_quotient else factor
    return value, 1


def _turned(step: Step, keys: Any) -> Any:
    """With the last two axes swapped. One exporter merges all the others while it does that."""
    rank, inner = len(keys.shape), getattr(keys, "source", None)
    if inner and not keys.order and inner.order == (0, 2, 1) and inner.shape[1:] == keys.shape[-2:]:
        return step.reshaped(inner.source, (*keys.shape[:-2], *inner.source.shape[1:]))
    return step.permuted(keys, (*range(rank - 2), rank - 1, rank - 2)) if rank > 1 else keys


def _before_heads(x: Any) -> Any:
    """The same values as samples x length x heads x width, if that is how they were made."""
    is_split = isinstance(x, Blob) and x.order == _SWAP_HEADS and isinstance(x.shape[1], int)
    return x.source if is_split else None


def _unbound(step: Step, parts: list[Any]) -> Any:
    """The samples x length x 3 x heads x width from which they come in order, as in timm."""
    layers = [step.net.layer_of.get(x.source or x) for x in map(step.blob, parts)]
    wholes: list[Any] = [
        layer.bottoms[0]
        for at, layer in enumerate(layers)
        if layer
        and layer.type == "Narrow"
        and layer.options == {"axis": 0, "start": at, "stop": at + 1}
    ]
    if len(wholes) < 3 or len(set(wholes)) > 1 or wholes[0].order != (2, 0, 3, 1, 4):
        return None
    fits = all(not x.order and (3, *x.shape) == wholes[0].shape for x in parts)
    return wholes[0].source if fits and isinstance(parts[0].shape[1], int) else None


def _packed(step: Step, sequences: list[Any]) -> list[Any]:
    """The one blob of which the three are the thirds, or else the three."""
    layer = step.net.layer_of[sequences[0]]
    is_cut = layer.type == "Slice" and layer.options["axis"] == 2 and list(layer.tops) == sequences
    return list(layer.bottoms) if is_cut and len({x.shape for x in sequences}) == 1 else sequences


def _mask(step: Step, scores: _Scores, weights: Blob, options: dict[str, Any]) -> list[Any]:
    """The further bottom, if one is needed. It sets the options that go with it."""
    step.net.masks.append(scores.terms)
    total = None
    for template, *operands in scores.terms:
        term = elementwise(step, template, *operands, dtype=FLOAT) if operands[1:] else operands[0]
        total = term if total is None else elementwise(step, "{} + {}", total, term)
    if total is None or _is_zero(total):
        return []
    if isinstance(total, np.ndarray) and total.shape[-2:] == weights.shape[-2:]:
        is_earlier = np.tri(total.shape[-2], total.shape[-1]) > 0
        if np.where(is_earlier, total == 0, total <= _SWALLOWS).all():
            options["causal"] = True
            return []
    (_, total), _ = step.broadcast([weights, total])
    total = step.with_rank(total, len(weights.shape))
    if total.shape[-1] == 1 != weights.shape[-1]:
        shape = (*total.shape[:-1], weights.shape[-1])
        total = step.formula("broadcast_to({}, {})", total, shape, shape=shape)
    options["mask"] = "additive"
    return [total]


def hides_later_keys(net: Net, sizes: Sizes) -> bool:
    """Whether the net has attention, and no query in it sees the last key but the last one."""

    def hides(template: str, *operands: Any) -> bool:
        first = net.evaluated(operands[0], sizes)
        if not isinstance(first, np.ndarray) or first.ndim < 2 or first.shape[-2] < 2:
            return False
        is_hidden = first <= -1e4 if template == "{}" else first == template.endswith("0.0)")
        return bool(is_hidden[..., :-1, -1].all() and not is_hidden[..., -1, -1].any())

    return bool(net.masks) and all(any(hides(*x) for x in each) for each in net.masks)
