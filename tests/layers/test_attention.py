"""The Attention layer, against PyTorch's definition written out one head at a time."""

import numpy as np
import pytest

import grouphead
from tests.layers.single import forward, net_of, run
from tests.nets import random

N, T, S, HEADS = 3, 4, 5, 2


def attended(query, key, value, bias=0.0, scale=None):
    bias = np.broadcast_to(bias, (N, HEADS, query.shape[1], key.shape[1]))
    heads = zip(
        *(np.split(x.astype(float), HEADS, axis=2) for x in (query, key, value)), strict=True
    )
    results = []
    for head, (q, k, v) in enumerate(heads):
        factor = 1 / np.sqrt(q.shape[2]) if scale is None else scale
        powers = np.exp(np.einsum("ntd,nsd->nts", q, k) * factor + bias[:, head])
        results.append(powers @ v / np.maximum(powers.sum(axis=2, keepdims=True), 1e-300))
    return np.concatenate(results, axis=2)


def sequences():
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in [(N, T, 6), (N, S, 6), (N, S, 4)]]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_a_packed_bottom_is_the_query_the_key_and_the_value_side_by_side(device):
    packed = random(N, T, 18)
    y = forward("Attention", packed, num_heads=HEADS, causal=True, device=device)
    assert_close(y, attended(*np.split(packed, 3, axis=2), np.where(np.tri(T), 0, -np.inf)))


@pytest.mark.parametrize("scale", [None, 0, -0.7])
def test_the_keys_may_be_more_than_the_queries_and_the_values_narrower(device, scale):
    y = forward("Attention", *sequences(), num_heads=HEADS, scale=scale, device=device)
    assert_close(y, attended(*sequences(), scale=scale))


def test_bottoms_of_four_axes_are_already_split_into_heads():
    def split(x):
        return np.stack(np.split(x, HEADS, axis=2), axis=1)

    assert_close(forward("Attention", *map(split, sequences())), split(attended(*sequences())))


@pytest.mark.parametrize("kind", ["keep", "ignore", "additive"])
@pytest.mark.parametrize(
    ("shape", "meaning"),
    [
        ((N, S), (N, 1, 1, S)),
        ((1, S), (1, 1, 1, S)),
        ((N, T, S), (N, 1, T, S)),
        ((1, HEADS, T, S), (1, HEADS, T, S)),
    ],
)
def test_a_mask_is_of_the_kind_that_is_named(kind, shape, meaning):
    mask = np.random.default_rng(1).choice([0, 1, -2.5], shape)
    bias = mask if kind == "additive" else np.where((mask != 0) == (kind == "keep"), 0, -np.inf)
    y = forward("Attention", *sequences(), mask, num_heads=HEADS, mask=kind)
    assert_close(y, attended(*sequences(), bias.reshape(meaning)))


def test_a_query_that_is_left_no_key_gives_zeros_and_passes_none_back(device):
    """Sample 0 is all padding. Sample 1 is padded on the left, where `causal` hides the rest."""
    keep = np.array([[0, 0, 0, 0], [0, 0, 1, 1], [1, 1, 1, 1]])
    net = net_of("Attention", (N, T, 18), (N, T), causal=True, mask="keep", device=device)
    y = run(net, random(N, T, 18), keep)
    diffs = net.backward(y0=np.ones_like(y))
    for result in (y, diffs["x0"]):
        assert np.isfinite(result).all()
        np.testing.assert_array_equal(result.any(axis=2), keep)
    assert not diffs["x1"].any()


@pytest.mark.parametrize("length", [4, 70], ids=["short", "long"])
def test_a_nan_reaches_the_queries_that_see_it_and_no_other_sample(device, length):
    packed = random(2, length, 6)
    packed[1, 2, 2] = np.nan
    is_nan = np.isnan(forward("Attention", packed, causal=True, device=device))
    assert is_nan[1, 2:].all()
    assert not is_nan[0].any()
    assert not is_nan[1, :2].any()


def test_a_huge_finite_mask_on_every_key_leaves_finite_gradients(device):
    """Models often add the lowest float in place of minus infinity."""
    net = net_of("Attention", (1, 70, 6), (1, 70), mask="additive", device=device)
    packed = random(1, 70, 6)
    y = run(net, packed, np.full((1, 70), np.finfo(np.float32).min))
    assert_close(y, np.broadcast_to(packed[:, :, 4:].mean(axis=1), y.shape))
    assert_close(net.backward(y0=np.ones_like(y))["x0"][:, :, 4:], 1)


def test_dropout_zeroes_weights_in_training_only_and_anew_in_each_pass(device):
    """With equal scores and the identity for values, the result is the weights."""
    bottoms = [np.zeros((1, 64, 1)), np.zeros((1, 80, 1)), np.eye(80)[np.newaxis]]
    options = {"dropout_ratio": 0.25, "device": device}
    assert_close(forward("Attention", *bottoms, **options), 1 / 80)
    net = net_of("Attention", *map(np.shape, bottoms), phase="train", **options)
    first, second = (run(net, *bottoms).copy() for _ in range(2))
    assert_close(first[first != 0], 1 / 60)
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.25**2, abs=0.015)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2, 3, 12), (2, 3)], {}, "if the last is a mask, set mask to keep, ignore or additive"),
        ([(2, 3, 12)], {"mask": "keep"}, "a mask must follow the packed bottom"),
        ([(2, 12)], {}, "must be N x length x width, but are 2 x 12; an InnerProduct before needs"),
        ([(2, 3, 4)], {}, "does not divide into a query, a key and a value of 1 head"),
        ([(2, 3, 4)] * 3, {"num_heads": 3}, "last axis of 2 x 3 x 4 does not divide into 3 head"),
        (
            [(2, 3, 4, 5)] * 3,
            {"num_heads": 4},
            "num_heads is 4, but a query of 2 x 3 x 4 x 5 has 3",
        ),
        ([(2, 3, 4), (2, 5, 6), (2, 5, 4)], {}, "the key must be as wide as the query"),
        ([(2, 3, 4), (2, 5, 4), (2, 6, 4)], {}, "the value as long as the key"),
        ([(2, 3, 6), (3, 3)], {"mask": "keep"}, "the mask is 3 x 3, but must be 2 x 3, 2 x 3 x 3"),
        ([(2, 3, 6), (2, 3, 1)], {"mask": "keep"}, "any length but the last may be 1"),
    ],
)
def test_bottoms_that_do_not_fit_are_refused(shapes, options, message):
    with pytest.raises(grouphead.InputError, match=message):
        net_of("Attention", *shapes, **options)
