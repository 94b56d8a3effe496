"""Attention as products and a softmax. Backward works the weights out again."""

from collections.abc import Callable

import numpy as np

from grouphead.backends.base import Buffers, HostArray, Launch, view
from grouphead.backends.reference.dense import bind_uniform
from grouphead.ir import ops
from grouphead.ir.tensors import Tensor


def bind_forward(op: ops.AttentionForward, memory: Buffers) -> Launch:
    weights, value, out = _bind_weights(op, memory), view(op.value, memory), view(op.out, memory)
    return lambda: np.matmul(weights() * _dropout(op, memory), value, out=out)


def bind_backward(op: ops.AttentionBackward, memory: Buffers) -> Launch:
    query, key, value, _, dout, dquery, dkey, dvalue = (
        view(getattr(op, name), memory) for name in op.heads
    )
    softmax = _bind_weights(op, memory)

    def launch() -> None:
        weights, dropout = softmax(), _dropout(op, memory)
        dweights = dout @ value.mT * dropout
        dscores = weights * (dweights - (dweights * weights).sum(axis=3, keepdims=True))
        dvalue[...] = (weights * dropout).mT @ dout
        dquery[...] = dscores @ key * op.scale
        dkey[...] = dscores.mT @ query * op.scale
        if op.dscores:
            view(op.dscores, memory)[...] = dscores

    return launch


def _bind_weights(op: ops.AttentionOp, memory: Buffers) -> Callable[[], HostArray]:
    query, key = view(op.query, memory), view(op.key, memory)
    bias = view(op.bias, memory) if op.bias else 0

    def weights() -> HostArray:
        scores = query @ key.mT * op.scale + bias
        if op.causal:
            scores[..., np.tri(query.shape[2], key.shape[2]) == 0] = -np.inf
        largest = scores.max(axis=3, keepdims=True)
        powers: HostArray = np.exp(scores - np.where(largest == -np.inf, 0, largest))
        # The sum is at least 1, unless every key is masked.
        powers /= np.maximum(powers.sum(axis=3, keepdims=True), 1)
        return powers

    return weights


def _dropout(op: ops.AttentionOp, memory: Buffers) -> HostArray | float:
    """The factor of each weight."""
    if not op.random_key:
        return 1
    mask, key = Tensor.new("kept", op.scores_shape), op.random_key.storage
    kept = np.empty(mask.size, memory[op.query.storage].dtype)
    bind_uniform(op.draw_kept(mask), {mask.storage: kept, key: memory[key]})()
    return kept.reshape(mask.shape) * (1 / (1 - op.dropout_ratio))
