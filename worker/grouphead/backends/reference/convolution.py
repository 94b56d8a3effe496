"""Convolution as im2col and a matrix product, a few samples at a time."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from grouphead.backends.base import Buffers, HostArray, Launch, view
from grouphead.ir import ops
from grouphead.ir.shapes import Shape

_COLUMN_ELEMENTS = 1 << 20
"""The size that a chunk's columns aim at. Small chunks stay in the cache, and bound the memory."""


def _everywhere(pixels: Iterable[slice]) -> tuple[slice, ...]:
    """The index of the same pixels in every sample and channel."""
    return (slice(None), slice(None), *pixels)


class _Columns:
    """Turns images into (N, groups, taps of a filter, output pixels) columns, and back."""

    def __init__(self, geometry: ops.ConvGeometry, x: Shape, weights: Shape, y: Shape) -> None:
        self._groups = geometry.groups
        self._samples = x[0]
        self._shape = (x[1], math.prod(weights[2:]), *y[2:])
        margins = list(zip(x[2:], geometry.pad, strict=True))
        self._padded = (x[1], *(length + 2 * pad for length, pad in margins))
        self._inside = _everywhere(slice(pad, pad + length) for length, pad in margins)
        self._taps = [
            _everywhere(
                slice(position * dilation, position * dilation + (length - 1) * stride + 1, stride)
                for position, dilation, stride, length in zip(
                    tap, geometry.dilation, geometry.stride, y[2:], strict=True
                )
            )
            for tap in np.ndindex(weights[2:])
        ]

    def chunks(self) -> Iterator[slice]:
        step = max(1, _COLUMN_ELEMENTS // math.prod(self._shape))
        return (slice(start, start + step) for start in range(0, self._samples, step))

    def filters(self, weights: HostArray) -> HostArray:
        return weights.reshape(self._groups, len(weights) // self._groups, -1)

    def rows(self, y: HostArray) -> HostArray:
        return y.reshape(len(y), self._groups, y.shape[1] // self._groups, -1)

    def gather(self, x: HostArray) -> HostArray:
        padded = np.zeros((len(x), *self._padded), x.dtype)
        padded[self._inside] = x
        columns = np.empty((len(x), *self._shape), x.dtype)
        for index, tap in enumerate(self._taps):
            columns[:, :, index] = padded[tap]
        return columns.reshape(len(x), self._groups, -1, math.prod(self._shape[2:]))

    def scatter(self, columns: HostArray) -> HostArray:
        columns = columns.reshape(len(columns), *self._shape)
        padded = np.zeros((len(columns), *self._padded), columns.dtype)
        for index, tap in enumerate(self._taps):
            padded[tap] += columns[:, :, index]
        return padded[self._inside]


def bind_forward(op: ops.ConvForward, memory: Buffers) -> Launch:
    x, weights, y = (view(tensor, memory) for tensor in (op.x, op.weights, op.y))
    columns = _Columns(op.geometry, x.shape, weights.shape, y.shape)
    bias = None if op.bias is None else view(op.bias, memory).reshape(-1, *[1] * (y.ndim - 2))

    def launch() -> None:
        for chunk in columns.chunks():
            product = columns.filters(weights) @ columns.gather(x[chunk])
            result = product.reshape(-1, *y.shape[1:])
            y[chunk] = y[chunk] + result if op.accumulate else result
        if bias is not None:
            np.add(y, bias, out=y)
        if op.relu:
            np.clip(y, 0, op.ceiling, out=y)

    return launch


def bind_backward_data(op: ops.ConvBackwardData, memory: Buffers) -> Launch:
    dy, weights, dx = (view(tensor, memory) for tensor in (op.dy, op.weights, op.dx))
    columns = _Columns(op.geometry, dx.shape, weights.shape, dy.shape)

    def launch() -> None:
        for chunk in columns.chunks():
            dx[chunk] = columns.scatter(columns.filters(weights).mT @ columns.rows(dy[chunk]))

    return launch


def bind_backward_weights(op: ops.ConvBackwardWeights, memory: Buffers) -> Launch:
    x, dy, dweights = (view(tensor, memory) for tensor in (op.x, op.dy, op.dweights))
    columns = _Columns(op.geometry, x.shape, dweights.shape, dy.shape)
    dbias = None if op.dbias is None else view(op.dbias, memory)

    def launch() -> None:
        for chunk in columns.chunks():
            per_sample = columns.rows(dy[chunk]) @ columns.gather(x[chunk]).mT
            dweights[...] += per_sample.sum(axis=0).reshape(dweights.shape)
        if dbias is not None:
            dbias[...] += dy.sum(axis=(0, *range(2, dy.ndim)), dtype=np.float64)

    return launch
