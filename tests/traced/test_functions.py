"""Each function of `self.xp`: its values against NumPy's, and its gradient against differences."""

import inspect

import numpy as np
import pytest

from tests.nets import random
from tests.traced.harness import NUMPY, assert_like_numpy, gradients, values

ANYWHERE = [
    "abs",
    "asinh",
    "atan",
    "ceil",
    "conj",
    "cos",
    "cosh",
    "erf",
    "exp",
    "expm1",
    "floor",
    "isfinite",
    "isinf",
    "isnan",
    "logical_not",
    "negative",
    "positive",
    "real",
    "reciprocal",
    "relu",
    "round",
    "sigmoid",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "softplus",
    "square",
    "tan",
    "tanh",
    "trunc",
]
WITHIN = {
    **dict.fromkeys(["acos", "asin", "atanh"], (-0.9, 0.9)),
    **dict.fromkeys(["acosh", "log", "log10", "log1p", "log2", "sqrt"], (1.1, 4)),
}
OF_TWO = [
    "add",
    "atan2",
    "copysign",
    "divide",
    "equal",
    "floor_divide",
    "greater",
    "greater_equal",
    "hypot",
    "less",
    "less_equal",
    "logaddexp",
    "logical_and",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "not_equal",
    "remainder",
    "subtract",
]

SIZES = [0, 1e-30, 1e-8, 1e-3, 0.49999997, 0.5, 1, 1.5, 2.5, 20, 80, 1e5, 1e25, np.inf]
EDGES = np.float32([*SIZES, *(-np.array(SIZES, float)), np.nan])


@pytest.mark.parametrize("name", [*ANYWHERE, *WITHIN])
def test_a_function_of_one_array(name):
    def function(xp, x):
        return getattr(xp, name)(x)

    low, high = WITHIN.get(name, (-1.4, 1.4))
    assert_like_numpy(function, np.random.default_rng(0).uniform(low, high, 6))
    with np.errstate(all="ignore"):
        want = function(NUMPY, EDGES.astype(float)).astype(np.float32)
    np.testing.assert_allclose(values(function, EDGES), want, rtol=1e-6)


@pytest.mark.parametrize("name", OF_TWO)
def test_a_function_of_two_arrays(name):
    assert_like_numpy(lambda xp, x, y: getattr(xp, name)(x, y), random(3, 1), random(4, seed=1))


@pytest.mark.parametrize("name", ["atan2", "copysign", "hypot", "logaddexp", "maximum", "pow"])
def test_a_function_of_two_extremes(name):
    def function(xp, x):
        return getattr(xp, name)(x[:, None], x)

    edges = EDGES[:-1]
    with np.errstate(all="ignore"):
        want = function(NUMPY, edges.astype(float)).astype(np.float32)
    np.testing.assert_allclose(values(function, edges), want, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    "name", ["asin", "asinh", "atan", "atanh", "expm1", "log1p", "sinh", "tan"]
)
def test_a_smooth_function_has_its_slope_at_zero(name):
    (slope,) = gradients(lambda xp, x: getattr(xp, name)(x), [0.0])
    assert slope == pytest.approx([1])


def whole(xp, x):
    return xp.astype(x * 9, xp.int32)


def assigned(xp, x):
    y = x * 2
    y[0] = 1
    y[:, 1::2, 0] += x[:, :1, 1]
    y[1, 2] = y[0, 1] * x[1, 1]
    y[y > 1] = -3
    return y


def filled(xp, x):
    y = xp.zeros(x.shape)
    y[:, 0] = x[:, 1]
    before = y * 2
    y[:, 1] = x[:, 2]
    y[:, 1:] = xp.tanh(x[:, :2])
    y[0] = 5
    y[1] = y[1] * y[0]
    return y + before


def updated(xp, x):
    y = x + 1
    alias = y
    y *= x
    y -= 2
    return alias


LABELS = np.array([[2, 0, 3], [1, 1, 0]])

CASES = [
    lambda xp, x: 2 - x / 3 + 1 / (x * x + 1) - (-x) * (+x) + abs(x),
    lambda xp, x: x**2 + x**3 + x**4 + x**5 + x**0 + 2**x + abs(x) ** x + (x * x + 1) ** -0.5,
    lambda xp, x: x // 0.3 + x % 0.7 + 2 % x,
    lambda xp, x: np.float32(2) * x + np.arange(4) * x - [1, 2, 3, 4],
    lambda xp, x: ((x > 0) & (x < 1) | (x < -1)) ^ ~(x[0] >= x[1]),
    lambda xp, x: x * (x > 0) + (1 - (x > 0.5)),
    lambda xp, x: whole(xp, x) // 4 + whole(xp, x) % -3 + whole(xp, x) / 2 + whole(xp, x) ** 5 % 7,
    lambda xp, x: (whole(xp, x) & 6) + (whole(xp, x) | -5) * (whole(xp, x) ^ whole(xp, x[0])),
    lambda xp, x: ~whole(xp, x) + (whole(xp, x) << 3) + (whole(xp, x) >> 1),
    lambda xp, x: xp.astype(xp.astype(xp.floor(x), xp.bool), xp.float32) * x,
    lambda xp, x: xp.where(x > 0, x, 0.1 * x[0]) + xp.clip(x, -0.5, x[1] + 1) + xp.clip(x, max=0),
    lambda xp, x: xp.sum(x),
    lambda xp, x: (
        xp.sum(x * x, axis=(0, -1), keepdims=True) + x.sum(1)[:, None] + xp.sum(x, axis=())
    ),
    lambda xp, x: xp.sum(xp.broadcast_to(x[0, 0], (5, 4)), axis=0) + xp.sum(xp.ones((3, 4))),
    lambda xp, x: xp.mean(x, axis=1) + xp.var(x, axis=1) * xp.std(x, axis=1, correction=1),
    lambda xp, x: xp.mean(x > 0) + xp.sum(x > 0) + xp.count_nonzero(x > 1),
    lambda xp, x: xp.max(x, axis=1) + xp.min(xp.sin(x), axis=(0, 1)) + x.max(),
    lambda xp, x: xp.prod(x, axis=1) + xp.prod(x, axis=(0, 2), keepdims=True)[0, 0] + xp.prod(x),
    lambda xp, x: xp.any(x > 1, axis=1) ^ xp.all(x > -1, axis=1),
    lambda xp, x: xp.argmax(x, axis=1) + xp.argmin(xp.round(x), axis=1) + xp.argmax(x),
    lambda xp, x: xp.cumulative_sum(x, axis=1) + xp.cumulative_prod(x, axis=-1),
    lambda xp, x: xp.cumulative_sum(x[0, 0], include_initial=True),
    lambda xp, x: xp.diff(x, n=2) + xp.diff(x, axis=1, prepend=x[:, :1] * 2)[..., :2],
    lambda xp, x: x @ x.mT,
    lambda xp, x: x @ x[0].T + x[:, :, ::2] @ x[1, :2, :3],
    lambda xp, x: x @ x[0, 0] + x[0, 0] @ x.mT + x[0, 0] @ x[1, 1],
    lambda xp, x: x[:, None] @ xp.tanh(x.mT),
    lambda xp, x: xp.broadcast_to(x[0], (5, 3, 4)) @ xp.ones((4, 2)),
    lambda xp, x: whole(xp, x) @ whole(xp, x[0].T),
    lambda xp, x: xp.vecdot(x, x[0], axis=-2) + xp.tensordot(x, x.mT, axes=([2, 1], [1, 2]))[:, :1],
    lambda xp, x: xp.linalg.vector_norm(x, axis=1) + xp.linalg.outer(x[:, 0, 0], x[0, 0]),
    lambda xp, x: sum(xp.linalg.vector_norm(x, axis=2, ord=n) for n in (0, 1, 3, xp.inf)),
    lambda xp, x: xp.softmax(x, axis=1) * xp.log_softmax(x * 3) + xp.logsumexp(x, axis=0),
    lambda xp, x: x[1, ::2, None, -3:] * x[..., 0, 1:],
    lambda xp, x: (xp.exp(x) + x[0, 0])[::-1, 1:, 3:0:-2],
    lambda xp, x: xp.concat([x[:, :0], x[:, 5:], x], axis=1),
    lambda xp, x: x[:, [2, 0, 0, -1]] + x[:, LABELS[1], 0][:, :1, None],
    lambda xp, x: x[[0, 1, 1], :, LABELS[0]] + x[1, [[0], [1], [-1]], [0, 2, 2]],
    lambda xp, x: x[0][xp.arange(3), xp.asarray(LABELS[0])] + x[1][np.arange(3), LABELS[1] - 1],
    lambda xp, x: xp.take(x, xp.asarray(LABELS), axis=2),
    lambda xp, x: xp.take_along_axis(x, xp.asarray(LABELS[..., None]), axis=-1),
    lambda xp, x: xp.take_along_axis(x[0], xp.asarray(LABELS.T), axis=1),
    lambda xp, x: xp.take_along_axis(x, xp.argmax(x, axis=1, keepdims=True), axis=1),
    lambda xp, x: x[0, :, :1][xp.arange(3), [0, -1, 0]],
    lambda xp, x: xp.take_along_axis(xp.log_softmax(x) * x[..., :1], LABELS[..., None], axis=2),
    lambda xp, x: xp.take_along_axis(x * x[0, 0] + xp.ones(4), LABELS[..., None], axis=2),
    lambda xp, x: xp.take_along_axis(x[..., :1] + xp.ones(4), LABELS[..., None], axis=2),
    lambda xp, x: xp.one_hot(xp.asarray(LABELS), 4) * x,
    lambda xp, x: xp.reshape(x * x[0, :, :1], (4, -1)) + x.mT.reshape(4, 6),
    lambda xp, x: xp.permute_dims(x, (2, 0, 1)) * xp.moveaxis(x + x[0], -1, 0),
    lambda xp, x: xp.squeeze(xp.expand_dims(x, axis=-2), axis=2) + x.transpose(1, 0, 2)[0, 0],
    lambda xp, x: xp.concat([x, x[:, :1] * 2, xp.ones((2, 2, 4))], axis=1),
    lambda xp, x: xp.stack(xp.unstack(x, axis=1)[::-1], axis=-1) + xp.concat([x, x], axis=None)[:3],
    lambda xp, x: xp.asarray([x[0, 0, 0], 2.0, x[1, 1, 1]]),
    lambda xp, x: xp.flip(x, axis=(0, 2)) + xp.roll(x, (1, -5), axis=(1, 2)) * xp.roll(x, 7),
    lambda xp, x: xp.tile(x, (2, 1, 1, 2)) + xp.repeat(x, 2, axis=2),
    lambda xp, x: xp.repeat(x, [2, 0, 1], axis=1),
    lambda xp, x: xp.tril(x) + xp.triu(x, k=1) * 2 + xp.eye(3, 4, k=-1),
    lambda xp, x: x * xp.arange(1, 9, 2) + xp.arange(0.5, -0.5, -0.25) * xp.linspace(0, 1, 4),
    lambda xp, x: xp.zeros_like(x) + xp.full((4,), 2) + xp.full_like(x, 0.5) * xp.pi,
    lambda xp, x: xp.multiply(*xp.meshgrid(x[0, 0], x[1, :, 0])),
    lambda xp, x: xp.copysign(x, -0.0) + xp.atan2(x, 0.0) + xp.hypot(x, 0) + xp.sqrt(4.0),
    lambda xp, x: x.flatten() * x.mT.ravel() * (xp.mean(xp.ones(41)) == 1),
    lambda xp, x: x,
    lambda xp, x: 3.0,
    assigned,
    filled,
    updated,
]


def _source(case):
    return inspect.getsource(case).strip().removeprefix("lambda xp, x: ")[:50]


@pytest.mark.parametrize("case", CASES, ids=_source)
def test_arrays_act_as_numpys(case):
    assert_like_numpy(case, random(2, 3, 4))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=_source)
def test_and_so_they_do_on_a_cpu(case):
    assert_like_numpy(case, random(2, 3, 4), device="cpu")


@pytest.mark.parametrize(
    ("function", "x", "want"),
    [
        (lambda xp, x: xp.max(x), [3, 1, 3], [0.5, 0, 0.5]),
        (lambda xp, x: xp.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (lambda xp, x: xp.relu(x), [-1, 0, 1], [0, 0, 1]),
        (lambda xp, x: xp.prod(x), [2, 0, 3], [0, 6, 0]),
        (lambda xp, x: xp.std(x) + xp.linalg.vector_norm(x), [0, 0], [0, 0]),
        (lambda xp, x: x * xp.stop_gradient(x), [2, 3], [2, 3]),
        (lambda xp, x: x + xp.stop_gradient(xp.round(x) - x), [0.3], [1]),
        (lambda xp, x: xp.logsumexp(x), [1000, -np.inf, 1000], [0.5, 0, 0.5]),
        (lambda xp, x: xp.where(x > 0, xp.log(x)[::-1][::-1], 0), [0, 2], [0, 0.5]),
        (lambda xp, x: xp.where(x[0] > 0, x / xp.sqrt(xp.sum(x * x)), 0), [0, 0], [0, 0]),
    ],
)
def test_gradients_where_differences_cannot_tell(function, x, want):
    assert gradients(function, np.float32(x))[0].tolist() == want


def test_a_label_indexes_and_one_out_of_range_gives_nan():
    x, labels = np.arange(12).reshape(4, 3), [2, -1, 3, -4]
    picked = values(lambda xp, x, labels: x[xp.arange(4), labels], x, labels)
    np.testing.assert_array_equal(picked, [2, 5, np.nan, np.nan])
    taken = values(lambda xp, x, labels: xp.take(x[0], labels), x, labels)
    np.testing.assert_array_equal(taken, [2, 2, np.nan, np.nan])


def test_a_nan_is_the_largest():
    x = [[1, np.nan, 5], [2, 2, 1]]
    np.testing.assert_array_equal(values(lambda xp, x: xp.max(x, axis=1), x), [np.nan, 2])
    assert values(lambda xp, x: xp.argmax(x, axis=1), x).tolist() == [1, 0]


def test_zero_and_minus_zero_stay_apart_in_one_kernel(device):
    def function(xp, x):
        return 1 / xp.where(x > 0, 0.0, -0.0)

    x = random(128, 256)
    with np.errstate(divide="ignore"):
        np.testing.assert_array_equal(values(function, x, device=device), function(np, x))
