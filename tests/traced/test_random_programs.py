"""Seeded random programs: their values against NumPy's, and gradients against differences."""

import random

import numpy as np
import pytest

from grouphead.compiler.program import all_ops
from grouphead.ir.expressions import equal, nodes
from tests.compiler.harness import ALL, ALL_ON_A_GPU, Passes, Unfusing, compiled, results
from tests.nets import assert_close, inputs, layer, python
from tests.traced.harness import assert_like_numpy, layer_of, net_of

UNARY = [
    lambda xp, x: xp.tanh(x),
    lambda xp, x: xp.sin(2 * x),
    lambda xp, x: xp.exp(-x * x),
    lambda xp, x: xp.log1p(x * x),
    lambda xp, x: xp.sqrt(x * x + 0.5),
    lambda xp, x: xp.sigmoid(x) - 0.3,
    lambda xp, x: xp.softplus(x),
    lambda xp, x: xp.erf(x),
    lambda xp, x: xp.atan(x),
    lambda xp, x: xp.clip(x, -0.81, 0.93),
    lambda xp, x: xp.where(x > 0.137, xp.log(xp.abs(x) + 1), 0.3 * x),
    lambda xp, x: 0.7 - x,
]
BINARY = [
    lambda xp, x, y: x + y,
    lambda xp, x, y: 0.9 * x - y,
    lambda xp, x, y: xp.tanh(x * y),
    lambda xp, x, y: x / (1 + y * y),
    lambda xp, x, y: xp.maximum(x, y + 0.071),
    lambda xp, x, y: xp.logaddexp(x, y),
    lambda xp, x, y: (1.2 + xp.sin(x)) ** xp.tanh(y),
]


def along_an_axis(rng, xp, x):
    axis, keepdims = rng.randrange(x.ndim), rng.random() < 0.6
    before, length = (slice(None),) * axis, x.shape[axis]
    start, step, label = rng.randrange(length), rng.choice([1, 2, -1]), rng.randrange(length)
    order = rng.sample(range(x.ndim), x.ndim)
    return rng.choice(
        [
            lambda: xp.sum(x, axis=axis, keepdims=keepdims) / length,
            lambda: xp.max(x + ramp(xp, x), axis=axis, keepdims=keepdims),
            lambda: xp.prod(xp.cos(x), axis=axis, keepdims=keepdims),
            lambda: x - xp.mean(x, axis=axis, keepdims=True),
            lambda: x / xp.sqrt(xp.var(x, axis=axis, keepdims=True) + 0.5),
            lambda: xp.softmax(x, axis=axis),
            lambda: xp.log_softmax(x, axis=axis) / 2,
            lambda: x[*before, start::step],
            lambda: x[*before, [label, start, label]],
            lambda: xp.concat([x[*before, start:], xp.cos(x)], axis=axis),
            lambda: xp.permute_dims(x, order),
            lambda: xp.reshape(x, (length, -1)),
            lambda: xp.tanh(x @ xp.cos(x.mT) / x.shape[-1]) if x.ndim > 1 else x[:, None],
        ]
    )()


def ramp(xp, x):
    """Keeps repeated elements from tying."""
    return xp.reshape(xp.arange(x.size) * 0.013, x.shape)


def fit(first, second):
    return all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))


def program(seed):
    """What it does follows from the seed and the shapes, so NumPy runs the same."""

    def function(xp, *bottoms):
        rng, made = random.Random(seed), list(bottoms)
        for _ in range(rng.randint(3, 14)):
            x, kind = rng.choice(made[-3:]), rng.random()
            if kind < 0.4 and x.ndim:
                made.append(along_an_axis(rng, xp, x))
            elif kind < 0.75:
                y = rng.choice([each for each in made if fit(each.shape, x.shape)])
                made.append(rng.choice(BINARY)(xp, x, y))
            else:
                made.append(rng.choice(UNARY)(xp, x))
        return made[-1] + xp.mean(made[-2]) + xp.mean(rng.choice(made))

    return function


def bottoms_of(seed, shape=(2, 3, 4)):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=each) for each in (shape, (shape[1], 1), shape[-1:])]


def seeds(count, quick):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, count))]


@pytest.mark.parametrize("seed", seeds(100, quick=15))
def test_on_the_reference(seed):
    assert_like_numpy(program(seed), *bottoms_of(seed))


@pytest.mark.parametrize("seed", [pytest.param(n, marks=pytest.mark.slow) for n in (200, 201)])
def test_on_every_back_end(seed, device):
    assert_like_numpy(program(seed), *bottoms_of(seed), device=device)


@pytest.mark.parametrize("seed", seeds(20, quick=2))
def test_one_net_on_a_cpu_through_changing_shapes(seed):
    function = program(300 + seed)
    net = net_of(layer_of(function), (2, 3, 4), (3, 1), (4,), device="cpu")
    for shape in [(2, 3, 4), (3, 3, 2), (2, 3, 5), (1, 2, 3), (3, 3, 2)]:
        assert_like_numpy(function, *bottoms_of(seed, shape), net=net)


@pytest.mark.parametrize("seed", seeds(30, quick=3))
def test_the_passes_change_nothing_between_convolutions(seed):
    def function(xp, x):
        found = program(400 + seed)(xp, x, x[:, :1], xp.mean(x, axis=(0, 2, 3))[:, None, None])
        return xp.tanh(x) + (
            found if fit(found.shape, x.shape) and found.size <= x.size else found.sum()
        )

    convolution = {"num_output": 8, "kernel_size": 1}
    net = [
        inputs(x=(2, 3, 4, 5)),
        layer("first", "Convolution", **convolution),
        python("traced", layer_of(function)),
        layer("second", "Convolution", **convolution, loss_weight=1),
    ]
    want = results(net, Passes())
    for got in (results(net, ALL), results(net, ALL_ON_A_GPU, Unfusing())):
        for name in want:
            assert_close(got[name], want[name], 1e-10)


@pytest.mark.parametrize(
    "terms", [lambda xp, x: x * 1.37 + 0.11, lambda xp, x: xp.tanh(x * 0.1) * 3 + x * 0.01]
)
def test_the_terms_of_a_maximum_are_computed_only_once(terms):
    """Another kernel may round them otherwise, and would then find none that equals the maximum."""
    largest = layer_of(lambda xp, x: xp.max(terms(xp, x), axis=0))
    net = [inputs(x=(4, 3, 2, 2)), layer("scale", "Scale"), python("it", largest, loss_weight=1)]
    program, _ = compiled(net, ALL)
    ops = all_ops(program.forward + program.backward)
    members = [each for op in ops for each in getattr(op, "members", [op])]
    (maximum,) = (op for op in members if getattr(op, "maximum", False))
    tests = [
        n for op in members for n in nodes(op.expression) if getattr(n, "function", 0) is equal
    ]
    assert tests
    assert {each.operands[0].storage for each in tests} == {maximum.expression.storage}
