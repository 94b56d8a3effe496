"""Multi-head attention, between the InnerProduct layers that hold its weights."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import Field

from grouphead.ir.expressions import Constant, where
from grouphead.ir.ops import AttentionForward, Map, Reduce
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import LayerType, Operands, Ops, ShapeError
from grouphead.layers.registry import register
from grouphead.spec.base import PositiveCount
from grouphead.spec.net import Phase

_Bottom = TypeVar("_Bottom")


@register
class Attention(LayerType):
    """Scaled dot-product attention. It has no weights: put InnerProduct layers around it.

    The bottoms are a query of N x T x E, and a key and a value of N x S x E, or else one blob of
    N x T x 3E that holds the three side by side. Each of `num_heads` takes an equal run of the
    last axis. Bottoms of four axes are N x heads x length x width. `scale` is by default one over
    the square root of a head's width. With `causal`, query t sees keys 0 to t. `dropout_ratio`
    acts on the weights, in training.

    With `mask`, one more bottom follows: N x S, N x T x S or N x heads x T x S, where any length
    but S may be 1. Its nonzero values mark the keys to `keep` or to `ignore`, or else it is
    `additive`, and is added to the scores. A query that is left no key gives zeros.
    """

    bottom_count: ClassVar = range(1, 5)
    num_heads: PositiveCount = 1
    causal: bool = False
    dropout_ratio: Annotated[float, Field(ge=0, lt=1)] = 0
    scale: Annotated[float, Field(allow_inf_nan=False)] | None = None
    mask: Literal["keep", "ignore", "additive"] | None = None

    def is_random(self, phase: Phase) -> bool:
        return phase == Phase.TRAIN and self.dropout_ratio > 0

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        self._check_count(len(bottoms))
        query, key, value = self.head_shapes(bottoms)
        if key[:2] != query[:2] or key[3] != query[3] or value[:3] != key[:3]:
            raise ShapeError(
                f"the query is {describe(bottoms[0])}, the key {describe(bottoms[1])} and the "
                f"value {describe(bottoms[2])}; they must have the same samples and heads, the key "
                "must be as wide as the query, and the value as long as the key"
            )
        if self.mask:
            _check_mask(bottoms[-1], (*query[:3], key[2]))
        samples, heads, length, _ = query
        if len(bottoms[0]) == 4:
            return [(samples, heads, length, value[3])]
        return [(samples, length, heads * value[3])]

    def head_shapes(self, bottoms: Sequence[Shape]) -> Sequence[Shape]:
        """The query, the key and the value, each as N x heads x length x width."""
        shapes = self._sequences(bottoms)
        if len(shapes) == 3 and all(len(shape) == 4 for shape in shapes):
            if "num_heads" in self.model_fields_set and self.num_heads != shapes[0][1]:
                raise ShapeError(
                    f"num_heads is {self.num_heads}, but a query of {describe(shapes[0])} has "
                    f"{shapes[0][1]}: bottoms of four axes are N x heads x length x width",
                    "num_heads",
                )
            return shapes
        if any(len(shape) != 3 for shape in shapes):
            raise ShapeError(
                f"the bottoms must be N x length x width, but are "
                f"{' and '.join(map(describe, shapes))}; an InnerProduct before needs axis: 2"
            )
        packed = 3 // len(shapes)
        for shape in shapes:
            if shape[2] % (packed * self.num_heads):
                sharers = "a query, a key and a value of " * (packed == 3)
                raise ShapeError(
                    f"the last axis of {describe(shape)} does not divide into {sharers}"
                    f"{self.num_heads} head(s)",
                    "num_heads",
                )
        return [
            (n, self.num_heads, t, e // packed // self.num_heads) for n, t, e in shapes
        ] * packed

    def scale_for(self, width: int) -> float:
        return max(width, 1) ** -0.5 if self.scale is None else self.scale

    def forward(self, io: Operands) -> Ops:
        op = self._op(io)
        if op.bias and self.mask != "additive":
            mask = io.bottom[-1].reshape(*op.bias.shape)
            choices = (0, -math.inf) if self.mask == "keep" else (-math.inf, 0)
            yield Map(op.bias, where(mask, *choices))
        yield op

    def backward(self, io: Operands) -> Ops:
        op = self._op(io)
        diffs = [
            diff or io.scratch(f"unused diff {index}", bottom.shape)
            for index, (diff, bottom) in enumerate(
                zip(self._sequences(io.bottom_diff), io.bottom, strict=False)
            )
        ]
        dquery, dkey, dvalue = self._heads(diffs)
        dmask = io.bottom_diff[-1] if self.mask else None
        learns = dmask and self.mask == "additive"
        dscores = io.scratch("scores diff", op.scores_shape) if learns else None
        dout = self._split(io.top_diff[0])
        yield op.backward(dout=dout, dquery=dquery, dkey=dkey, dvalue=dvalue, dscores=dscores)
        if dmask and dscores:
            yield Reduce(dmask.reshape(*_with_four_axes(dmask.shape)), dscores)
        elif dmask:
            yield Map(dmask, Constant(0))

    def _op(self, io: Operands) -> AttentionForward:
        query, key, value = self._heads(self._sequences(io.bottom))
        bias = io.bottom[-1].reshape(*_with_four_axes(io.bottom[-1].shape)) if self.mask else None
        drops = self.is_random(io.phase)
        return AttentionForward(
            query=query,
            key=key,
            value=value,
            out=self._split(io.top[0]),
            notes=io.scratch("notes", (*query.shape[:3], 1)),
            scale=self.scale_for(query.shape[3]),
            bias=io.scratch("bias", bias.shape) if bias and self.mask != "additive" else bias,
            causal=self.causal,
            dropout_ratio=self.dropout_ratio if drops else 0,
            random_key=io.random_key if drops else None,
            stream=io.random_stream if drops else 0,
            joined=drops and io.spans_batch,
        )

    def _sequences(self, bottoms: Sequence[_Bottom]) -> Sequence[_Bottom]:
        return bottoms[:-1] if self.mask else bottoms

    def _heads(self, sequences: Sequence[Tensor]) -> list[Tensor]:
        if len(sequences) == 1:
            width = sequences[0].shape[2] // 3
            sequences = [sequences[0].narrow(2, part * width, width) for part in range(3)]
        return [self._split(each) for each in sequences]

    def _split(self, sequence: Tensor) -> Tensor:
        if len(sequence.shape) == 4:
            return sequence
        samples, length, width = sequence.shape
        width //= self.num_heads
        return replace(
            sequence,
            shape=(samples, self.num_heads, length, width),
            strides=(sequence.strides[0], width, sequence.strides[1], 1),
        )

    def _check_count(self, count: int) -> None:
        if self.mask and count % 2:
            raise ShapeError(
                f"mask is {self.mask}, so a mask must follow the packed bottom, or the query, the "
                f"key and the value; but there are {count} bottom(s)"
            )
        if not self.mask and not count % 2:
            raise ShapeError(
                f"Attention takes one packed bottom, or a query, a key and a value, but has {count}"
                "; if the last is a mask, set mask to keep, ignore or additive"
            )


def _with_four_axes(shape: Shape) -> Shape:
    """A mask's first axis is always that of the samples."""
    return (shape[0], *[1] * (4 - len(shape)), *shape[1:])


def _check_mask(shape: Shape, scores: Shape) -> None:
    if 2 <= len(shape) <= 4 and shape[-1] == scores[3]:
        lengths = zip(_with_four_axes(shape), scores, strict=True)
        if all(length in (1, wanted) for length, wanted in lengths):
            return
    samples, _, queries, keys = scores
    raise ShapeError(
        f"the mask is {describe(shape)}, but must be {describe((samples, keys))}, "
        f"{describe((samples, queries, keys))} or {describe(scores)}, where any length but the "
        "last may be 1"
    )
