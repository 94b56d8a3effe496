"""Conformance cases for convolution, pooling and normalisation, each in both layouts."""

from dataclasses import replace

import numpy as np

from grouphead.ir import ops
from tests.backends.cases_dense import image, tensor
from tests.backends.harness import Case, fixed, normal

# The input's shape, filters, kernel, stride, pad, dilation and groups.
_CONVOLUTIONS = {
    "single-pixel": ((1, 1, 1, 1), 1, (1, 1), (1, 1), (0, 0), (1, 1), 1),
    "one-channel": ((3, 1, 12, 12), 20, (5, 5), (1, 1), (0, 0), (1, 1), 1),
    "lenet": ((4, 20, 12, 12), 50, (5, 5), (1, 1), (0, 0), (1, 1), 1),
    "same": ((2, 32, 7, 7), 48, (3, 3), (1, 1), (1, 1), (1, 1), 1),
    "stem": ((2, 3, 15, 15), 16, (7, 7), (2, 2), (3, 3), (1, 1), 1),
    "uneven": ((3, 5, 9, 12), 7, (2, 3), (2, 4), (1, 2), (1, 1), 1),
    "pointwise": ((2, 19, 5, 6), 33, (1, 1), (1, 1), (0, 0), (1, 1), 1),
    "pointwise-strided": ((2, 16, 8, 7), 32, (1, 1), (2, 2), (0, 0), (1, 1), 1),
    "pad-beyond-kernel": ((2, 3, 4, 5), 4, (1, 2), (1, 1), (2, 3), (1, 1), 1),
    "whole-image": ((5, 6, 4, 3), 9, (4, 3), (1, 1), (0, 0), (1, 1), 1),
    "groups": ((2, 6, 7, 6), 15, (3, 3), (1, 1), (1, 0), (1, 1), 3),
    "wide-groups": ((2, 32, 5, 5), 64, (3, 3), (1, 1), (1, 1), (1, 1), 2),
    "depthwise": ((2, 19, 7, 8), 19, (3, 3), (2, 2), (1, 1), (1, 1), 19),
    "depthwise-doubling": ((2, 4, 6, 6), 8, (3, 3), (1, 1), (1, 1), (1, 1), 4),
    "dilated": ((2, 4, 11, 12), 5, (3, 3), (1, 1), (2, 1), (2, 3), 1),
    "dilated-strided-groups": ((2, 4, 11, 12), 6, (3, 2), (2, 3), (2, 1), (2, 3), 2),
    "many-samples": ((67, 28, 10, 10), 3, (3, 3), (1, 1), (1, 1), (1, 1), 1),
    "3d": ((2, 4, 5, 6, 7), 6, (2, 3, 2), (1, 2, 2), (0, 1, 1), (2, 1, 1), 2),
    "4d": ((2, 4, 3, 4, 5, 4), 6, (2, 2, 3, 1), (1, 2, 1, 2), (1, 0, 1, 0), (1, 1, 2, 1), 2),
}

# The input's shape, the output's height and width, kernel, stride and pad.
_POOLINGS = {
    "halving": ((3, 20, 8, 8), (4, 4), (2, 2), (2, 2), (0, 0)),
    "single-pixel": ((1, 1, 1, 1), (1, 1), (1, 1), (1, 1), (0, 0)),
    "one-channel": ((2, 1, 6, 6), (3, 3), (2, 2), (2, 2), (0, 0)),
    "overlapping": ((2, 37, 13, 11), (6, 5), (3, 3), (2, 2), (0, 0)),
    "ceil-mode": ((2, 5, 8, 10), (4, 5), (3, 3), (2, 2), (0, 0)),
    "floor-mode": ((2, 5, 8, 10), (3, 4), (3, 3), (2, 2), (0, 0)),
    "padded": ((2, 17, 5, 6), (5, 6), (3, 3), (1, 1), (1, 1)),
    "padded-floor-mode": ((2, 3, 8, 8), (4, 4), (3, 3), (2, 2), (1, 1)),
    "padded-overhanging": ((2, 3, 8, 6), (5, 4), (3, 3), (2, 2), (1, 1)),
    "uneven": ((2, 3, 7, 9), (7, 4), (3, 4), (1, 3), (1, 2)),
    "gaps": ((2, 3, 8, 8), (3, 3), (2, 2), (3, 3), (0, 0)),
    "empty-windows": ((2, 3, 5, 6), (3, 3), (1, 2), (3, 3), (0, 0)),
    "windows-in-the-padding": ((2, 3, 5, 5), (4, 4), (2, 2), (2, 2), (1, 1)),
    "kernel-beyond-image": ((2, 3, 2, 2), (1, 1), (3, 3), (2, 2), (0, 0)),
    "global": ((3, 19, 7, 7), (1, 1), (7, 7), (1, 1), (0, 0)),
    "global-large": ((2, 3, 17, 19), (1, 1), (17, 19), (1, 1), (0, 0)),
}

_POOLINGS_WITH_NANS = ("halving", "padded-overhanging", "global")

_NORMALIZATIONS = [
    (7, 5),
    (9, 32),
    (1, 3),
    (4, 3, 5),
    (3, 19, 5, 7),
    (3, 48, 5, 7),
    (4, 20, 3, 3),
    (5, 1, 4, 4),
    (5, 33, 1, 1),
    (9, 3, 37, 41),
    (2, 16, 4, 3, 2),
    (2, 3, 2, 3, 2, 2),
]


def _with_nans(rng, shape):
    values = rng.normal(size=shape)
    values.flat[rng.integers(values.size, size=values.size // 8 + 1)] = np.nan
    return values


def _infinite(rng, shape):
    return np.resize([-np.inf, np.inf, rng.normal()], shape)


def convolution_cases(name, last, shape, filters, kernel, stride, pad, dilation, groups):
    axes = zip(shape[2:], kernel, stride, pad, dilation, strict=True)
    pixels = [
        len(range(0, length + 2 * margin - (taps - 1) * spacing, step))
        for length, taps, step, margin, spacing in axes
    ]
    geometry = ops.ConvGeometry(stride, pad, dilation, groups)
    x, y = image("x", shape, last), image("y", (shape[0], filters, *pixels), last)
    weights = tensor("weights", filters, shape[1] // groups, *kernel)
    yield Case(name, (ops.ConvBackwardData(geometry, y, weights, x, channels_last=last),))
    biases = {name: tensor("bias", filters)}
    if name in ("same", "groups", "4d"):
        biases[f"{name}-no-bias"] = None
    for label, bias in biases.items():
        forward = ops.ConvForward(geometry, x, weights, bias, y, channels_last=last)
        backward = ops.ConvBackwardWeights(geometry, x, y, weights, bias, channels_last=last)
        yield Case(label, (forward,))
        if name in ("lenet", "groups", "depthwise"):
            yield Case(f"{label}-relu", (replace(forward, relu=True),))
        if label in ("lenet", "pointwise", "groups", "depthwise"):
            yield Case(f"{label}-relu-nan", (replace(forward, relu=True),), {bias: _with_nans})
            # About one deviation of the sums, so that the results keep the sums' own scale.
            capped = replace(forward, relu=True, ceiling=round((weights.size / filters) ** 0.5))
            yield Case(f"{label}-capped-nan", (capped,), {bias: _with_nans})
            yield Case(f"{label}-relu-infinite", (replace(forward, relu=True),), {bias: _infinite})
            yield Case(f"{label}-capped-infinite", (capped,), {bias: _infinite})
        if label in ("same-no-bias", "pointwise", "depthwise"):
            yield Case(f"{label}-added", (replace(forward, accumulate=True, relu=bool(bias)),))
        yield Case(label, (backward,), {y: normal(0.25)})


def pooling_cases(name, last, shape, windows, kernel, stride, pad):
    x, dx = (image(each, shape, last) for each in ("x", "dx"))
    y, dy, choices = (image(each, (*shape[:2], *windows), last) for each in ("y", "dy", "choices"))
    # Few values, all negative: most windows hold a tie, and padding with zeros would win.
    ties = {x: lambda rng, shape: rng.integers(-3, 0, shape)}
    for label, method, kept, exposed, given in [
        ("mean", "mean", None, False, {x: normal(0.5)}),
        ("max", "max", choices, False, {}),
        ("max-ties", "max", choices, False, ties),
        ("max-exposed", "max", choices, True, ties),
    ]:
        geometry = ops.PoolGeometry(method, kernel, stride, pad)
        forward = ops.PoolForward(geometry, x, y, kept, exposed, channels_last=last)
        backward = ops.PoolBackward(geometry, dy, dx, kept, exposed, channels_last=last)
        yield Case(f"{label}-{name}", (forward, backward), given)
        if name in _POOLINGS_WITH_NANS and label in ("max", "max-exposed"):
            both = (forward, backward) if exposed else (forward,)
            yield Case(f"{label}-{name}-nan", both, {x: _with_nans})


def _normalization(name, shape, last, draw, eps=1e-5):
    x, y, dy, dx = (image(each, shape, last) for each in ("x", "y", "dy", "dx"))
    mean, variance = tensor("mean", shape[1]), tensor("variance", shape[1])
    forward = ops.Normalize(x, y, mean, variance, eps, channels_last=last)
    backward = ops.NormalizeBackward(x, mean, variance, dy, dx, eps, channels_last=last)
    return Case(name, (forward, backward), {x: draw})


def _normalizations(last):
    for shape in _NORMALIZATIONS:
        if len(shape) > 2 or not last:
            yield _normalization("x".join(map(str, shape)), shape, last, normal(1, 2))
    shape = (4, 16, 6, 7)
    yield _normalization("large-eps", shape, last, normal(1), eps=0.5)
    yield _normalization("constant", (4, 16, 2, 2), last, fixed(3))
    # The mean is exact in float32 but the squares are not: E[x^2] - E[x]^2 would lose the variance.
    far = 4096 + np.indices((4, 16, 4, 4)).sum(axis=0) % 4 / 2
    yield _normalization("far-from-zero", far.shape, last, fixed(far))


def image_cases(channels_last):
    for name, row in _CONVOLUTIONS.items():
        yield from convolution_cases(name, channels_last, *row)
    for name, row in _POOLINGS.items():
        yield from pooling_cases(name, channels_last, *row)
    yield from _normalizations(channels_last)
