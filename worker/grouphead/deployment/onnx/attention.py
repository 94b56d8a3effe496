"""Attention, as products and a softmax: ONNX's own operator needs a much later operator set."""

import math
from collections.abc import Mapping

import numpy as np

from grouphead.deployment.onnx.builder import Builder, Converter, InexpressibleError, whole
from grouphead.layers.attention import Attention


def _attention(layer: Attention, b: Builder) -> str:
    if layer.is_random(b.phase):
        raise InexpressibleError("it drops weights at random even in the test phase")
    shapes = [tuple(length.declared for length in each) for each in b.bottom_lengths]
    (_, heads, queries, width), (_, _, keys, _), _ = layer.head_shapes(shapes)
    sequences = b.bottom[:-1] if layer.mask else b.bottom
    if len(sequences) == 1:
        sequences = b.several(3, "Split", b.x, axis=2)
    is_split = len(b.shape) == 4
    if not is_split:
        by_head = (b("Reshape", each, whole(0, 0, heads, -1)) for each in sequences)
        sequences = [b("Transpose", each, perm=[0, 2, 1, 3]) for each in by_head]
    query, key, value = sequences
    scores = b("MatMul", query, b("Transpose", key, perm=[0, 1, 3, 2]))
    scores = b("Mul", scores, layer.scale_for(width))
    if layer.mask:
        scores = b("Add", scores, _bias(layer, b, len(shapes[-1])))
    if layer.causal:
        is_later = b("Less", np.arange(queries)[:, np.newaxis], np.arange(keys))
        scores = b("Where", is_later, -math.inf, scores)
    weights = b("Softmax", scores, axis=3)
    if layer.mask:
        has_no_key = b("Equal", b("ReduceMax", scores, axes=[3]), -math.inf)
        weights = b("Where", has_no_key, 0, weights)
    y = b("MatMul", weights, value)
    return y if is_split else b("Reshape", b("Transpose", y, perm=[0, 2, 1, 3]), whole(0, 0, -1))


def _bias(layer: Attention, b: Builder, rank: int) -> str:
    mask = b("Unsqueeze", b.bottom[-1], whole(*range(1, 5 - rank))) if rank < 4 else b.bottom[-1]
    if layer.mask == "additive":
        return mask
    choices = (-math.inf, 0) if layer.mask == "keep" else (0, -math.inf)
    return b("Where", b("Equal", mask, 0), *choices)


CONVERTERS: Mapping[str, Converter] = {"Attention": _attention}
