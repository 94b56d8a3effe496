"""Scaled dot-product attention as one op, so that its scores need not be stored."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

from grouphead.ir.ops.core import Op, Uniform
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Tensor


def lies_by_rows(heads: Tensor) -> bool:
    """Whether each row is contiguous, and follows the one before it."""
    (rows, width), (pitch, step) = heads.shape[2:], heads.strides[2:]
    return min(heads.strides) >= 0 and (step == 1 or width == 1) and (pitch >= width or rows == 1)


@dataclass(frozen=True, kw_only=True)
class AttentionOp(Op):
    """`out = dropout(softmax(scale * query @ key' + bias)) @ value`, for each sample and head.

    `query` is (N, heads, T, D), `key` (N, heads, S, D), `value` (N, heads, S, E) and `out`
    (N, heads, T, E). `bias` has four axes and broadcasts to the scores, (N, heads, T, S), along any
    but the last. All these, and their gradients, have any strides that `lies_by_rows` allows.

    With `causal`, query t sees keys 0 to t. A query whose scores are all minus infinity gives every
    key a weight of zero. With a `random_key`, dropout scales up the weights that `draw_kept` marks,
    and zeroes the rest.

    `notes` is (N, heads, T, 1). What forward leaves there for backward is up to the back end.
    `heads` names the fields that are all bfloat16 or all not. The others are float32.
    """

    heads: ClassVar[tuple[str, ...]]

    query: Tensor
    key: Tensor
    value: Tensor
    out: Tensor
    notes: Tensor
    scale: float
    bias: Tensor | None = None
    causal: bool = False
    dropout_ratio: float = 0
    random_key: Tensor | None = None
    stream: int = 0
    joined: bool = False

    @property
    def scores_shape(self) -> Shape:
        return (*self.query.shape[:3], self.key.shape[2])

    def draw_kept(self, out: Tensor) -> Uniform:
        """Marks the weights that dropout keeps. `out` has the scores' shape."""
        assert self.random_key is not None
        return Uniform(out, self.random_key, self.stream, self.joined, self.dropout_ratio)

    def takes_view(self, name: str, tensor: Tensor) -> bool:
        return name in self.heads and lies_by_rows(tensor)

    def _shared_fields(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(AttentionOp)}


@dataclass(frozen=True, kw_only=True)
class AttentionForward(AttentionOp):
    outputs = ("out", "notes")
    heads = ("query", "key", "value", "out")

    def backward(self, **gradients: Any) -> "AttentionBackward":
        return AttentionBackward(**self._shared_fields(), **gradients)


@dataclass(frozen=True, kw_only=True)
class AttentionBackward(AttentionOp):
    """`dscores`, if given, is contiguous. It gets the bias's gradient, not yet summed."""

    outputs = ("dquery", "dkey", "dvalue", "dscores")
    heads = (*AttentionForward.heads, "dout", "dquery", "dkey", "dvalue")

    dout: Tensor
    dquery: Tensor
    dkey: Tensor
    dvalue: Tensor
    dscores: Tensor | None = None

    def forward(self) -> AttentionForward:
        return AttentionForward(**self._shared_fields())
