"""Conformance cases for attention. Each is a forward op, and the backward op that follows it."""

from dataclasses import replace

import numpy as np

from grouphead.ir.ops import AttentionForward
from grouphead.ir.tensors import Dtype, Tensor
from tests.backends.harness import Case, fixed


def _heads(sequence, heads):
    samples, length, width = sequence.shape
    strides = (sequence.strides[0], width // heads, sequence.strides[1], 1)
    return replace(sequence, shape=(samples, heads, length, width // heads), strides=strides)


def packed(name, sizes, dtype):
    samples, heads, length, _, width, _ = sizes
    whole = Tensor.new(name, (samples, length, 3 * heads * width), dtype)
    return [_heads(whole.narrow(2, k * heads * width, heads * width), heads) for k in range(3)]


def _apart(name, sizes, dtype):
    samples, heads, queries, keys, width, value_width = sizes
    shapes = [(queries, width), (keys, width), (keys, value_width)]
    return [Tensor.new(f"{name}{k}", (samples, heads, *x), dtype) for k, x in enumerate(shapes)]


def _with_holes(rng, shape):
    """Minus infinity for a third of the keys, and for all those of the last row."""
    bias = np.where(rng.random(shape) < 1 / 3, -np.inf, rng.normal(size=shape))
    bias.reshape(-1, shape[-1])[-1] = -np.inf
    return bias


def _low_with_holes(rng, shape):
    """So low that float32 cannot hold one over a row's sum of powers. It is exact in bfloat16."""
    return np.round(_with_holes(rng, shape)) - 120


def attention_case(
    name, sizes, lie=_apart, bias=None, learns=False, dtype=Dtype.FLOAT32, **options
):
    """`sizes` are the samples, heads, queries, keys, and the widths of a key and of a value."""
    samples, heads, queries, _, width, value_width = sizes
    query, key, value = lie("x", sizes, dtype)
    dquery, dkey, dvalue = lie("dx", sizes, dtype)
    out, dout = (
        _heads(Tensor.new(each, (samples, queries, heads * value_width), dtype), heads)
        for each in ("out", "dout")
    )
    given = {}
    if bias:
        options["bias"] = Tensor.new("bias", bias)
        given[options["bias"]] = _with_holes
    if "dropout_ratio" in options:
        options |= {"random_key": Tensor.new("key", (3,)), "stream": 2**40 + 5}
        given[options["random_key"]] = fixed(np.array([2**63 + 7, 11, 3], np.uint64))
    notes = Tensor.new("notes", (samples, heads, queries, 1))
    forward = AttentionForward(
        query=query, key=key, value=value, out=out, notes=notes, scale=width**-0.5, **options
    )
    dscores = Tensor.new("dscores", forward.scores_shape) if learns else None
    backward = forward.backward(dout=dout, dquery=dquery, dkey=dkey, dvalue=dvalue, dscores=dscores)
    return Case(name, (forward, backward), given, inner_roundings=3 * (dtype is Dtype.BFLOAT16))


def attention_cases():
    case = attention_case
    yield case("one-of-each", (1, 1, 1, 1, 1, 1))
    yield case("packed-causal", (2, 3, 37, 37, 8, 8), packed, causal=True)
    yield case("cross", (2, 2, 5, 41, 35, 19))
    yield case("causal-with-more-keys", (1, 2, 3, 40, 4, 33), causal=True)
    yield case("causal-with-more-queries", (1, 2, 35, 6, 4, 5), causal=True)
    yield case("key-padding", (3, 2, 7, 18, 5, 5), bias=(3, 1, 1, 18))
    yield case("learned-bias", (2, 2, 34, 39, 3, 3), bias=(1, 2, 34, 39), learns=True, causal=True)
    yield case("dropout", (2, 2, 5, 19, 6, 6), bias=(2, 1, 5, 19), dropout_ratio=0.25)
    yield case(
        "joined-dropout", (1, 3, 35, 35, 4, 4), packed, causal=True, dropout_ratio=0.5, joined=True
    )


def bfloat16_attention_cases():
    """cuDNN takes those named as fused."""

    def case(name, *arguments, **options):
        return attention_case(name, *arguments, dtype=Dtype.BFLOAT16, **options)

    yield case("fused-packed-causal", (2, 3, 37, 37, 16, 16), packed, causal=True)
    yield case("fused-key-padding", (3, 2, 7, 18, 8, 24), bias=(3, 1, 1, 18))
    yield case("fused-dropout", (2, 2, 9, 16, 8, 8), causal=True, dropout_ratio=0.25, joined=True)
    low = case("fused-low-scores", (2, 1, 5, 64, 8, 8), bias=(2, 1, 1, 64))
    yield replace(low, given={low.ops[0].bias: _low_with_holes})
    yield case("fused-causal-with-more-keys", (1, 2, 70, 131, 8, 8), causal=True)
    yield case("fused-causal-with-more-queries", (1, 2, 131, 70, 8, 8), causal=True)
    yield case(
        "fused-all-at-once",
        (2, 1, 133, 133, 8, 8),
        packed,
        bias=(2, 1, 1, 133),
        causal=True,
        dropout_ratio=0.25,
    )
    yield case("odd-width", (2, 2, 9, 11, 12, 12), causal=True, dropout_ratio=0.25)
    yield case("learned-bias", (2, 2, 6, 8, 8, 8), bias=(1, 2, 6, 8), learns=True)
