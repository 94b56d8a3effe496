"""Attention that a traced layer writes out gets the fused ops, in both directions."""

import math

import pytest

import grouphead
from grouphead.backends.reference.backend import ReferenceBackend
from grouphead.backends.selection import open_backend
from grouphead.compiler.pipeline import Passes
from grouphead.ir import ops
from grouphead.spec.net import Phase
from tests.compiler.harness import ALL, results
from tests.compiler.test_pipeline import assert_same
from tests.nets import inputs, layer, python

N, HEADS, T, WIDTH = 2, 3, 5, 4


class Plain(grouphead.TracedLayer):
    def forward(self, packed, padding):
        xp = self.xp
        parts = xp.permute_dims(xp.reshape(packed, (N, T, 3, HEADS, WIDTH)), (2, 0, 3, 1, 4))
        scores = parts[0] @ parts[1].mT / math.sqrt(WIDTH)
        mixed = self.weights(self.masked(scores, padding)) @ parts[2]
        return xp.reshape(xp.permute_dims(mixed, (0, 2, 1, 3)), (N, T, -1))

    def masked(self, scores, padding):
        return scores

    def weights(self, scores):
        return self.xp.softmax(scores)


class WrittenOut(Plain):
    def weights(self, scores):
        powers = self.xp.exp(scores - self.xp.max(scores, axis=-1, keepdims=True))
        return powers / self.xp.sum(powers, axis=-1, keepdims=True)


class Unshifted(Plain):
    def weights(self, scores):
        powers = self.xp.exp(scores)
        return powers * (1 / self.xp.sum(powers, axis=-1)[..., None])


class Causal(WrittenOut):
    def masked(self, scores, padding):
        return self.xp.where(self.xp.tril(self.xp.ones((T, T))) > 0, scores, -math.inf)


class CausalByPosition(Plain):
    def masked(self, scores, padding):
        places = self.xp.arange(T)
        return self.xp.where(places[:, None] < places, -math.inf, scores)


class Padded(WrittenOut):
    def masked(self, scores, padding):
        return scores - 3 * padding[:, None, None, :]


class Biased(WrittenOut):
    def setup(self, packed, padding):
        self.bias = self.add_param((HEADS, T, T), filler="gaussian")

    def masked(self, scores, padding):
        return scores + self.bias


class Dropping(Plain):
    def weights(self, scores):
        return super().weights(scores) * (self.xp.random.random(scores.shape) >= 0.2) / 0.8


class Capped(Plain):
    def masked(self, scores, padding):
        return 30 * self.xp.tanh(scores / 30)


class FiniteFill(Plain):
    """Where it masks every key, the weights are equal and the scores get no gradient."""

    def masked(self, scores, padding):
        return self.xp.where(padding[:, None, :, None] > 0, scores, -1e9)


class FrozenSum(Plain):
    """Forward is attention's, and the gradient is not."""

    def weights(self, scores):
        powers = self.xp.exp(scores)
        return powers / self.xp.stop_gradient(self.xp.sum(powers, axis=-1, keepdims=True))


class Recording(ReferenceBackend):
    def __init__(self):
        super().__init__(float)
        self.kinds = []

    def bind(self, op, memory):
        self.kinds.append(type(op))
        return super().bind(op, memory)


def fused_ops(attention):
    """Also checks that the passes change no result."""
    layers = [
        inputs(x=(N, T, 6), padding=(N, T)),
        layer("packed", "InnerProduct", bottom="x", num_output=3 * HEADS * WIDTH, axis=2),
        python("attended", attention, bottom=["packed", "padding"]),
        layer("y", "InnerProduct", num_output=3),
        layer("loss", "Reduction", operation="SUMSQ", loss_weight=1),
    ]
    backend = Recording()
    assert_same(results(layers, ALL, backend), results(layers, Passes()), 1e-12)
    return [kind for kind in backend.kinds if issubclass(kind, ops.AttentionOp)]


@pytest.mark.parametrize(
    "attention", [Plain, WrittenOut, Unshifted, Causal, CausalByPosition, Padded, Biased, Dropping]
)
def test_attention_is_fused_both_ways(attention):
    assert fused_ops(attention) == [ops.AttentionForward, ops.AttentionBackward]


class OneQuery(grouphead.TracedLayer):
    """Every row of its queries is the same memory, and all heads share their keys."""

    def forward(self, x):
        xp = self.xp
        query = xp.broadcast_to(x[:, :, :1], x.shape)
        return xp.softmax(query @ x[:, :1].mT) @ x


def test_views_that_repeat_rows_run_on_each_device(device):
    layers = [inputs(x=(2, 2, 40, 4)), python("y", OneQuery)]
    got = results(layers, Passes(fuse=True), open_backend(device), Phase.TEST)
    assert_same(got, results(layers, Passes(), phase=Phase.TEST), 1e-5)


@pytest.mark.parametrize("attention", [Capped, FiniteFill, FrozenSum])
def test_what_only_resembles_attention_is_left_alone(attention):
    assert fused_ops(attention) == []
