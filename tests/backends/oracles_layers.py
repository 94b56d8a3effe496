"""Oracles for the ops that only a few layers need, as plain loops."""

import math

import numpy as np

from grouphead.ir import ops


def _entry(index, count):
    return int(index) if math.isfinite(index) and int(index) in range(count) else None


def _gather(op, read):
    x, y = read(op.x), np.full(op.y.shape, np.nan)
    for pick, index in enumerate(read(op.indices)):
        if (entry := _entry(index, x.shape[1])) is not None:
            y[:, pick] = x[:, entry]
    return {op.y: y}


def _scatter_add(op, read):
    x, y = read(op.x), read(op.y)
    for pick, index in enumerate(read(op.indices)):
        if (entry := _entry(index, y.shape[1])) is not None:
            y[:, entry] += x[:, pick]
    return {op.y: y}


def _top_k(op, read):
    x, values, indices = read(op.x), np.zeros(op.values.shape), np.zeros(op.values.shape)
    for outer, inner in np.ndindex(x.shape[0], x.shape[2]):
        row = x[outer, :, inner]
        ranked = sorted((math.inf if math.isnan(v) else v, i) for i, v in enumerate(row))
        chosen = [index for _, index in reversed(ranked)][: values.shape[1]]
        values[outer, :, inner], indices[outer, :, inner] = row[chosen], chosen
    return {op.values: values, op.indices: indices}


def _load(op, read):
    return {op.out: np.reshape(memoryview(op.table).cast("f").tolist(), op.out.shape)}


def _region_max(op, read):
    x, images, rows, columns = map(read, (op.x, op.images, op.rows, op.columns))
    y, choices = np.zeros(op.y.shape), np.full(op.y.shape, -1)
    for place in np.ndindex(y.shape):
        region, channel, i, j = place
        if (image := _entry(images[region], len(x))) is None:
            y[place] = np.nan
            continue
        (top, bottom), (left, right) = rows[region, i], columns[region, j]
        inside = [
            (value, row * x.shape[3] + column)
            for (row, column), value in np.ndenumerate(x[image, channel])
            if top <= row < bottom and left <= column < right
        ]
        if inside:
            nans = [each for each in inside if math.isnan(each[0])]
            y[place], choices[place] = nans[0] if nans else max(inside, key=lambda each: each[0])
    return {op.y: y, op.choices: choices}


def _region_max_backward(op, read):
    dy, images, dx = read(op.dy), read(op.images), np.zeros(op.dx.shape)
    for place, choice in np.ndenumerate(read(op.choices)):
        if choice >= 0:
            dx[int(images[place[0]]), place[1]].flat[int(choice)] += dy[place]
    return {op.dx: dx}


def _nearby(op):
    """For each pair of channels, whether they are within reach."""
    channels = np.arange(op.x.shape[1])
    return abs(channels[:, None] - channels) <= op.rule.reach


def _lrn_forward(op, read):
    x = read(op.x)
    scale = op.rule.k + op.rule.weight * np.einsum("cd,nd...->nc...", _nearby(op), x * x)
    return {op.scale: scale, op.y: x * scale**-op.rule.beta}


def _lrn_backward(op, read):
    """The chain rule through the scale, which is all that the saved `y` is a shortcut for."""
    x, scale, dy, beta = read(op.x), read(op.scale), read(op.dy), op.rule.beta
    dscale = dy * x * -beta * scale ** (-beta - 1)
    dsquares = op.rule.weight * np.einsum("cd,nc...->nd...", _nearby(op), dscale)
    return {op.dx: dy * scale**-beta + 2 * x * dsquares}


def _dropout_factors(op, read):
    if not op.random_key:
        return np.ones(op.scores_shape)
    seed, step, shard = read(op.random_key).tolist()
    size = math.prod(op.scores_shape)
    start, shard = (shard * size, 0) if op.joined else (0, shard)
    key, counter = np.array([seed, op.stream], np.uint64), [0, 0, shard, step]
    words = np.random.Philox(key=key, counter=counter).random_raw(start + size).view(np.uint32)
    noise = (words[start : start + size].reshape(op.scores_shape) >> 8) / 2**24
    return (noise >= op.dropout_ratio) / (1 - op.dropout_ratio)


def _attention_rows(op, read):
    """For each query: its place, the softmax over its keys, and what dropout multiplies that by."""
    query, key, factors = read(op.query), read(op.key), _dropout_factors(op, read)
    bias = np.broadcast_to(read(op.bias) if op.bias else 0, op.scores_shape)
    for n, h, t in np.ndindex(op.scores_shape[:3]):
        powers = np.exp(key[n, h] @ query[n, h, t] * op.scale + bias[n, h, t])
        if op.causal:
            powers[t + 1 :] = 0
        yield (n, h, t), powers / (powers.sum() or 1), factors[n, h, t]


def _attention_forward(op, read):
    value, out = read(op.value), np.zeros(op.out.shape)
    for (n, h, t), weights, factors in _attention_rows(op, read):
        out[n, h, t] = (weights * factors) @ value[n, h]
    return {op.out: out, op.notes: 0}


def _attention_backward(op, read):
    """Through the whole Jacobian of each softmax."""
    query, key, value, dout = map(read, (op.query, op.key, op.value, op.dout))
    dquery, dkey, dvalue = map(np.zeros_like, (query, key, value))
    dscores = np.zeros(op.scores_shape)
    for (n, h, t), weights, factors in _attention_rows(op, read):
        jacobian = np.diag(weights) - np.outer(weights, weights)
        dscores[n, h, t] = jacobian @ (value[n, h] @ dout[n, h, t] * factors)
        dvalue[n, h] += np.outer(weights * factors, dout[n, h, t])
        dquery[n, h, t] = op.scale * dscores[n, h, t] @ key[n, h]
        dkey[n, h] += op.scale * np.outer(dscores[n, h, t], query[n, h, t])
    results = {op.dquery: dquery, op.dkey: dkey, op.dvalue: dvalue}
    return results | ({op.dscores: dscores} if op.dscores else {})


LAYER_ORACLES = {
    ops.AttentionForward: _attention_forward,
    ops.AttentionBackward: _attention_backward,
    ops.Gather: _gather,
    ops.ScatterAdd: _scatter_add,
    ops.TopK: _top_k,
    ops.Load: _load,
    ops.RegionMax: _region_max,
    ops.RegionMaxBackward: _region_max_backward,
    ops.LrnForward: _lrn_forward,
    ops.LrnBackward: _lrn_backward,
}

LAYER_TOLERANCES = {
    ops.AttentionForward: 2e-5,
    ops.AttentionBackward: 1e-4,
    ops.Gather: 0,
    ops.ScatterAdd: 2e-5,
    ops.TopK: 0,
    ops.Load: 0,
    ops.RegionMax: 0,
    ops.RegionMaxBackward: 2e-6,
    ops.LrnForward: 2e-6,
    ops.LrnBackward: 1e-5,
}
