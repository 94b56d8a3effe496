"""Runs one function of `xp` and arrays as a traced layer, and in NumPy for comparison."""

import math
from types import SimpleNamespace

import numpy as np

import grouphead
from tests.nets import assert_close, inputs, python


def _logsumexp(x, axis=None, keepdims=False):
    return np.logaddexp.reduce(x, axis=axis, keepdims=keepdims)


NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in np.__all__}
    | {
        "float32": np.float64,
        "erf": np.vectorize(math.erf),
        "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
        "softplus": lambda x: np.logaddexp(0, x),
        "relu": lambda x: np.maximum(x, 0),
        "logsumexp": _logsumexp,
        "log_softmax": lambda x, axis=-1: x - _logsumexp(x, axis, True),
        "softmax": lambda x, axis=-1: np.exp(x - _logsumexp(x, axis, True)),
        "one_hot": lambda labels, count: np.eye(count)[labels.astype(int)],
    }
)
"""With the functions that only traced layers have, and in float64."""


def layer_of(function):
    class Traced(grouphead.TracedLayer):
        def forward(self, *bottoms):
            return function(self.xp, *bottoms)

    return Traced


def net_of(layer_class, *shapes, tops=1, device="reference", phase="train", **settings):
    bottoms = {f"x{index}": shape for index, shape in enumerate(shapes)}
    names = [f"y{index}" for index in range(tops)]
    layers = [
        inputs(**bottoms),
        python("it", layer_class, bottom=[*bottoms], top=names, **settings),
    ]
    return grouphead.Net(layers, device=device, phase=phase, force_backward=True, keep=())


def forward(net, *arrays):
    given = {f"x{index}": np.asarray(each, np.float32) for index, each in enumerate(arrays)}
    return net.forward(given)["y0"].copy()


def values(function, *arrays, device="reference"):
    return forward(net_of(layer_of(function), *map(np.shape, arrays), device=device), *arrays)


def gradients(function, *arrays):
    """Of the sum of the result."""
    net = net_of(layer_of(function), *map(np.shape, arrays))
    found = net.backward(y0=np.ones_like(forward(net, *arrays)))
    return [found[f"x{index}"] for index in range(len(arrays))]


def differences(function, arrays, weights):
    """The gradients of the weighted sum of the result, by central differences in float64."""

    def total(index, place, step):
        moved = [each.copy() for each in arrays]
        moved[index][place] += step
        return np.sum(function(NUMPY, *moved) * weights)

    return [
        np.reshape(
            [
                (total(index, at, 1e-6) - total(index, at, -1e-6)) / 2e-6
                for at in np.ndindex(x.shape)
            ],
            x.shape,
        )
        for index, x in enumerate(arrays)
    ]


def assert_like_numpy(function, *arrays, device="reference", net=None, tolerance=2e-5):
    arrays = [np.asarray(each, np.float32).astype(np.float64) for each in arrays]
    want = np.asarray(function(NUMPY, *(each.copy() for each in arrays)), float)
    net = net or net_of(layer_of(function), *map(np.shape, arrays), device=device)
    assert_close(forward(net, *arrays), want, tolerance)
    weights = np.random.default_rng(1).normal(size=want.shape).astype(np.float32)
    found = net.backward(y0=weights)
    for index, slopes in enumerate(differences(function, arrays, weights)):
        assert_close(found[f"x{index}"], slopes, tolerance)
