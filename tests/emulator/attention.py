"""What cuDNN's fused attention computes, rounding where its kernels must."""

import numpy as np

from tests.emulator.rounding import to_bfloat16

_TILE = 128


def _scores(q, k, attn_scale, causal, bias):
    scores = q.astype(np.float64) @ k.mT * attn_scale + bias
    return np.where(np.tri(*scores.shape[2:]), scores, -np.inf) if causal else scores


def _narrowed(values):
    return to_bfloat16(values.astype(np.float32)).astype(np.float64)


def forward(q, k, v, attn_scale, causal, bias=0, mask=1, scale=1):
    """The output and the logarithm of each row's sum. A row of minus infinities gives NaN."""
    scores = _scores(q, k, attn_scale, causal, bias)
    largest = scores.max(axis=3, keepdims=True)
    powers = np.exp(scores - largest)
    total = powers.sum(axis=3, keepdims=True)
    return _narrowed(powers * mask) @ v * scale / total, largest + np.log(total)


def backward(
    q, k, v, o, do, stats, attn_scale, causal, bias=0, mask=1, scale=1, scale_inv=1, **lengths
):
    """The gradients of q, k and v. The weights follow from `stats`, and their overlap from `o`.

    Without `lengths`, the rest of a last tile is scored as 0, and its power is multiplied by 0.
    """
    weights = np.exp(_scores(q, k, attn_scale, causal, bias) - stats)
    if lengths:
        queries, keys = np.indices(weights.shape[2:], sparse=True)
        weights = weights * (queries < lengths["seq_len_q"]) * (keys < lengths["seq_len_kv"])
    elif any(length % _TILE for length in weights.shape[2:]):
        weights = weights + np.exp(-stats) * 0
    overlap = (do.astype(np.float64) * o).sum(axis=3, keepdims=True) * scale_inv
    dscores = _narrowed(weights * scale * (do @ v.mT * mask - overlap) * attn_scale)
    return dscores @ k, dscores.mT @ q, _narrowed(weights * scale * mask).mT @ do
