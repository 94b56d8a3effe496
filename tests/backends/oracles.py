"""What each op must compute, as float64 loops and formulas that share no code with a back end.

An oracle takes an op and `read`, which gives a tensor's values, and returns the op's outputs.
"""

import itertools
import math

import numpy as np

from grouphead.backends.base import view
from grouphead.ir import ops
from grouphead.ir.expressions import Apply, Constant, Function, Position
from grouphead.ir.tensors import Tensor
from tests.backends.oracles_layers import LAYER_ORACLES

LOWEST_FLOAT32 = -(2 - 2.0**-23) * 2.0**127

FORMULAS = {
    Function.ADD: lambda a, b: a + b,
    Function.SUBTRACT: lambda a, b: a - b,
    Function.MULTIPLY: lambda a, b: a * b,
    Function.DIVIDE: lambda a, b: a / b,
    Function.POWER: np.float_power,
    Function.MAXIMUM: lambda a, b: np.where((a != a) | (a > b), a, b),
    Function.MINIMUM: lambda a, b: np.where((a != a) | (a < b), a, b),
    Function.NEGATIVE: lambda a: -a,
    Function.ABSOLUTE: abs,
    Function.EXP: np.exp,
    Function.LOG: np.log,
    Function.EXPM1: np.expm1,
    Function.LOG1P: np.log1p,
    Function.ERF: np.vectorize(math.erf, otypes=[float]),
    Function.SIN: np.sin,
    Function.COS: np.cos,
    Function.FLOOR: np.floor,
    Function.SQRT: np.sqrt,
    Function.TANH: np.tanh,
    Function.TRUNC: lambda a: np.where(a < 0, np.ceil(a), np.floor(a)),
    Function.GREATER: lambda a, b: a > b,
    Function.GREATER_EQUAL: lambda a, b: a >= b,
    Function.EQUAL: lambda a, b: a == b,
    Function.NOT_EQUAL: lambda a, b: a != b,
    Function.ISFINITE: lambda a: abs(a) < math.inf,
    Function.WHERE: lambda condition, a, b: np.where(condition != 0, a, b),
}


def _evaluate(expression, read):
    match expression:
        case Apply(function, operands):
            value = FORMULAS[function](*(_evaluate(operand, read) for operand in operands))
        case Constant(value):
            pass
        case Position(shape):
            value = np.arange(math.prod(shape)).reshape(shape)
        case _:
            value = read(expression)
    return np.asarray(value, np.float64)


def _map(op, read):
    return {op.out: np.broadcast_to(_evaluate(op.expression, read), op.out.shape)}


def _reduce(op, read):
    total = _evaluate(op.expression, read)
    for axis, length in enumerate(op.out.shape or (1,) * total.ndim):
        if length == 1:
            total = (np.max if op.maximum else np.sum)(total, axis, keepdims=True)
    return {op.out: total.reshape(op.out.shape) + (read(op.out) if op.accumulate else 0)}


def _matmul(op, read):
    a, b = read(op.a), read(op.b)
    terms = (a[..., :, k, None] * b[..., None, k, :] for k in range(a.shape[-1]))
    product = np.broadcast_to(sum(terms), op.out.shape)
    return {op.out: product + (read(op.out) if op.accumulate else 0)}


def _scan(op, read):
    storages = {tensor.storage for _, tensor in op.operands()}
    memory = {each: read(Tensor((each.size,), each, (1,))) for each in storages}
    members = [*op.cell, op.product] if op.reverse else [op.product, *op.cell]
    for step in sorted(range(op.steps), reverse=op.reverse):

        def now(tensor, step=step):
            return view(tensor, memory)[step % tensor.shape[0]]

        for member in members:
            if isinstance(member, ops.MatMul):
                now(member.out)[...] = now(member.a) @ now(member.b)
            else:
                now(member.out)[...] = _map(member, now)[member.out][0]
    return {member.out: view(member.out, memory) for member in members}


def _softmax(op, read):
    x = read(op.x)
    y = np.zeros(x.shape)
    for outer, inner in np.ndindex(x.shape[0], x.shape[2]):
        scores = x[outer, :, inner]
        powers = np.exp(scores - max(scores))
        y[outer, :, inner] = powers / math.fsum(powers)
    return {op.y: y}


def _philox(counter, key):
    """One block of Philox4x64-10 (Salmon and others, 2011): four 64-bit words."""
    (a, b, c, d), (key0, key1) = counter, key
    for _ in range(10):
        high0, low0 = divmod(0xD2E7470EE14C6C93 * a, 2**64)
        high1, low1 = divmod(0xCA5A826395121157 * c, 2**64)
        a, b, c, d = high1 ^ b ^ key0, low1, high0 ^ d ^ key1, low0
        key0, key1 = (key0 + 0x9E3779B97F4A7C15) % 2**64, (key1 + 0xBB67AE8584CAA73B) % 2**64
    return a, b, c, d


def _uniform(op, read):
    seed, step, shard = read(op.key).tolist()
    start, shard = (shard * op.out.size, 0) if op.joined else (0, shard)
    # NumPy advances its counter before each block, so the first is number 1.
    blocks = (_philox((index, 0, shard, step), (seed, op.stream)) for index in itertools.count(1))
    words = (half for block in blocks for word in block for half in (word % 2**32, word >> 32))
    numbers = [(word >> 8) / 2**24 for word in itertools.islice(words, start, start + op.out.size)]
    if op.at_least is not None:
        numbers = [float(number >= op.at_least) for number in numbers]
    return {op.out: np.reshape(numbers, op.out.shape)}


def _update_weights(op, read):
    if read(op.halt).item() != 0:
        return {}
    results = {}
    for span in op.spans:
        weights, gradient, *histories = (
            tensor.narrow(0, span.start, span.stop - span.start)
            for tensor in (op.weights, op.gradient, *op.histories)
        )
        rate, correction, delta = read(op.schedule) * [span.rate_multiplier, 1, 1]
        penalty = span.decay * (np.sign(read(weights)) if op.l1 else read(weights))
        g = read(op.scale) * read(gradient) + (0 if op.decoupled else penalty)
        change, *after = _rule(op, rate, correction, delta, g, *map(read, histories))
        results |= zip(histories, after, strict=True)
        results[weights] = read(weights) - change - (rate * penalty if op.decoupled else 0)
    return results


def _rule(op, rate, correction, delta, g, h, h2=None):
    """What leaves the weights, and then the new histories."""
    m = op.momentum
    velocity, total, square = m * h + rate * g, h + g**2, m * h + (1 - m) * g**2
    match op.rule:
        case "sgd":
            return velocity, velocity
        case "nesterov":
            return (1 + m) * velocity - m * h, velocity
        case "adagrad":
            return rate * g / (total**0.5 + delta), total
        case "rmsprop":
            return rate * g / (square**0.5 + delta), square
        case "adadelta":
            move = g * (h2 + delta) ** 0.5 / (square + delta) ** 0.5
            return rate * move, square, m * h2 + (1 - m) * move**2
    mean, square = m * h + (1 - m) * g, op.momentum2 * h2 + (1 - op.momentum2) * g**2
    return rate * correction * mean / (square**0.5 + delta), mean, square


def _connections(geometry, x, weights, y):
    """Indices of the (N, inputs), (outputs, inputs) and (N, outputs) matrices that are linked."""
    inputs, outputs = weights.shape[1], weights.shape[0] // geometry.groups
    everything = slice(None)
    for pixel, tap in itertools.product(np.ndindex(y.shape[2:]), np.ndindex(weights.shape[2:])):
        axes = zip(pixel, tap, geometry.stride, geometry.dilation, geometry.pad, strict=True)
        source = [
            at * stride + offset * dilation - pad for at, offset, stride, dilation, pad in axes
        ]
        if all(0 <= at < length for at, length in zip(source, x.shape[2:], strict=True)):
            for group in range(geometry.groups):
                filters = slice(group * outputs, (group + 1) * outputs)
                yield (
                    (everything, slice(group * inputs, (group + 1) * inputs), *source),
                    (filters, everything, *tap),
                    (everything, filters, *pixel),
                )


def _conv_forward(op, read):
    x, weights, y = read(op.x), read(op.weights), np.zeros(op.y.shape)
    for in_x, in_weights, in_y in _connections(op.geometry, x, weights, y):
        y[in_y] += x[in_x] @ weights[in_weights].T
    if op.bias is not None:
        for channel, bias in enumerate(read(op.bias)):
            y[:, channel] += bias
    y += read(op.y) if op.accumulate else 0
    if op.ceiling is not None:
        y[y > op.ceiling] = op.ceiling
    return {op.y: np.where(op.relu & (y < 0), 0, y)}


def _conv_backward_data(op, read):
    dx, weights, dy = np.zeros(op.dx.shape), read(op.weights), read(op.dy)
    for in_x, in_weights, in_y in _connections(op.geometry, dx, weights, dy):
        dx[in_x] += dy[in_y] @ weights[in_weights]
    return {op.dx: dx}


def _conv_backward_weights(op, read):
    x, dweights, dy = read(op.x), read(op.dweights), read(op.dy)
    for in_x, in_weights, in_y in _connections(op.geometry, x, dweights, dy):
        dweights[in_weights] += dy[in_y].T @ x[in_x]
    if op.dbias is None:
        return {op.dweights: dweights}
    sums = [dy[:, channel].sum() for channel in range(dy.shape[1])]
    return {op.dweights: dweights, op.dbias: read(op.dbias) + sums}


def _windows(geometry, x, y):
    """Each window's place in `y`, its pixels within the image, and its area within the padding."""
    for window in np.ndindex(y.shape[2:]):
        axes = zip(window, geometry.kernel, geometry.stride, geometry.pad, x.shape[2:], strict=True)
        ranges = [
            range(index * stride - pad, min(index * stride - pad + kernel, length + pad))
            for index, kernel, stride, pad, length in axes
        ]
        padded = list(itertools.product(*ranges))
        height, width = x.shape[2:]
        pixels = [
            (row, column) for row, column in padded if 0 <= row < height and 0 <= column < width
        ]
        yield window, pixels, len(padded)


def _pool_forward(op, read):
    x = read(op.x)
    if op.geometry.method == "mean":
        y = np.zeros(op.y.shape)
        for window, pixels, area in _windows(op.geometry, x, y):
            for pixel in pixels:
                y[..., *window] += x[..., *pixel] / area
        return {op.y: y}
    y, choices = np.full(op.y.shape, LOWEST_FLOAT32), np.full(op.y.shape, -1.0)
    for window, pixels, _ in _windows(op.geometry, x, y):
        if pixels:
            candidates = np.stack([x[..., *pixel] for pixel in pixels])
            numbers = np.array([row * x.shape[3] + column for row, column in pixels])
            y[..., *window] = candidates.max(axis=0)
            choices[..., *window] = numbers[candidates.argmax(axis=0)]
    return {op.y: y, op.choices: choices}


def _pool_backward(op, read):
    dy, dx = read(op.dy), np.zeros(op.dx.shape)
    choices = None if op.choices is None else read(op.choices)
    for window, pixels, area in _windows(op.geometry, dx, dy):
        for row, column in pixels:
            number = row * dx.shape[3] + column
            share = 1 / area if choices is None else choices[..., *window] == number
            dx[..., row, column] += share * dy[..., *window]
    return {op.dx: dx}


def _normalize(op, read):
    x = read(op.x)
    y, means, variances = np.zeros(x.shape), [], []
    for channel in range(x.shape[1]):
        values = x[:, channel]
        means.append(values.sum() / values.size)
        variances.append(((values - means[-1]) ** 2).sum() / values.size)
        y[:, channel] = (values - means[-1]) / math.sqrt(variances[-1] + op.eps)
    return {op.y: y, op.mean: np.array(means), op.variance: np.array(variances)}


def _normalize_backward(op, read):
    """The chain rule through the mean and the variance, as Ioffe and Szegedy (2015) give it."""
    x, dy, dx = read(op.x), read(op.dy), np.zeros(op.dx.shape)
    for channel, (mean, variance) in enumerate(zip(read(op.mean), read(op.variance), strict=True)):
        centred, top, spread = x[:, channel] - mean, dy[:, channel], variance + op.eps
        dvariance = (top * centred).sum() * -0.5 * spread**-1.5
        dmean = -top.sum() * spread**-0.5
        dx[:, channel] = top * spread**-0.5 + (2 * dvariance * centred + dmean) / top.size
    return {op.dx: dx}


ORACLES = {
    ops.Map: _map,
    ops.Reduce: _reduce,
    ops.MatMul: _matmul,
    ops.Scan: _scan,
    ops.SoftmaxForward: _softmax,
    ops.Uniform: _uniform,
    ops.UpdateWeights: _update_weights,
    ops.ConvForward: _conv_forward,
    ops.ConvBackwardData: _conv_backward_data,
    ops.ConvBackwardWeights: _conv_backward_weights,
    ops.PoolForward: _pool_forward,
    ops.PoolBackward: _pool_backward,
    ops.Normalize: _normalize,
    ops.NormalizeBackward: _normalize_backward,
    **LAYER_ORACLES,
}
