"""The gradient of a depthwise convolution's weights, through the skeleton in depthwise.ll.

oneDNN's is fast only for windows up to three wide. For those of five it takes ten times as long.
"""

import functools
from collections.abc import Callable, Iterator
from string import Template
from typing import Any

import numpy as np

from grouphead.backends.base import Buffers, Launch, Placer, Staged, view
from grouphead.backends.cpu.jit import OpenMpPool, compile_kernel, read_skeleton
from grouphead.backends.cpu.library import UnsupportedError
from grouphead.backends.cpu.loops import prepare_loop
from grouphead.backends.cpu.vectors import LANES
from grouphead.ir.ops import ConvBackwardWeights, Reduce

_TALLEST_WINDOW = 32
_PRODUCTS_PER_THREAD = 1 << 18
_VECTOR_BYTES = 4 * LANES

_ADDRESSES = ("x", "dy", "totals", "spans", "spans_end")


@Staged
def bind_weights_gradient(threads: OpenMpPool, op: ConvBackwardWeights) -> Placer:
    channels, _, height, *others = op.dweights.shape
    if not (op.geometry.groups == op.x.shape[1] == channels >= LANES and op.channels_last):
        raise UnsupportedError("the convolution is not depthwise over a vector's channels")
    if len(others) > 1 or height > _TALLEST_WINDOW:
        raise UnsupportedError("the window has three axes, or is very tall")
    width, pieces = others[0], -(-channels // LANES)
    (stride, across), (dilation, _) = op.geometry.stride, op.geometry.dilation
    rows = op.dy.shape[0] * op.dy.shape[2]
    parts = max(1, min(threads.count, rows, op.dy.size * height * width // _PRODUCTS_PER_THREAD))
    sizes = {
        "parts": parts,
        "part_size": pieces * width * height * LANES,
        "rows": rows,
        "channels": channels,
        "stride": stride,
        "pad": op.geometry.pad[0],
        "dilation": dilation,
        "reach": (height - 1) * dilation + 1,
        "x_height": op.x.shape[2],
        "x_pitch": op.x.shape[3] * channels,
        "x_step": across * channels,
        "x_fetch": -(-_VECTOR_BYTES * stride * across // width),
        "dy_height": op.dy.shape[2],
        "dy_pitch": op.dy.shape[3] * channels,
        "dy_fetch": -(-_VECTOR_BYTES // width),
    }
    kernel, spans = _kernel(height, tuple(sizes)), np.array([*_spans(op)], np.int64)
    last = np.arange(channels) >= channels - channels % LANES
    slots = np.arange(channels) + last * (-channels % LANES)
    bias = op.dbias and prepare_loop(
        threads, [Reduce(op.dbias.per_channel(op.dy), op.dy, accumulate=True)], fewest=1
    )

    def place(memory: Buffers) -> Launch:
        x, dy, dweights = (view(each, memory) for each in (op.x, op.dy, op.dweights))
        scratch = threads.scratch(parts * sizes["part_size"])[: parts * sizes["part_size"]]
        totals = scratch.reshape(parts, pieces, width, height, LANES)
        arrays = (x, dy, totals, spans)
        addresses = [*(array.ctypes.data for array in arrays), spans.ctypes.data + spans.nbytes]
        arguments = np.array([0, *sizes.values(), *addresses], np.int64)
        run = threads.bind(kernel, arguments, shared=parts > 1)
        vars(run)["arrays"] = arrays  # The arguments hold only their addresses.
        add_bias = bias and bias(memory)

        def launch() -> None:
            arguments[0] = 0
            totals.fill(0)
            run()
            by_slot = totals.sum(0).transpose(0, 3, 2, 1).reshape(-1, 1, height, width)
            np.add(dweights, by_slot[slots], out=dweights)
            if add_bias:
                add_bias()

        return launch

    return place


def _spans(op: ConvBackwardWeights) -> Iterator[tuple[int, int, int]]:
    """For each column of the window, the pixels of a row at which it lies inside the image."""
    channels, geometry = op.x.shape[1], op.geometry
    stride = geometry.stride[1]
    for column in range(op.dweights.shape[3]):
        shift = column * geometry.dilation[1] - geometry.pad[1]
        start = max(0, -(shift // stride))
        stop = min(op.dy.shape[3], (op.x.shape[3] - 1 - shift) // stride + 1)
        yield max(0, stop - start), start * channels, (start * stride + shift) * channels


@functools.cache
def _kernel(height: int, sizes: tuple[str, ...]) -> Callable[[Any], None]:
    skeleton = read_skeleton("depthwise.ll")
    text = "\n".join(
        line.replace("#", str(row))
        for line in skeleton.splitlines()
        for row in range(height if "#" in line else 1)
    )
    arguments = "\n".join(
        f"%{name}.argument = getelementptr i64, ptr %arguments, i64 {place}\n"
        f"%{name} = load {'i64' if name in sizes else 'ptr'}, ptr %{name}.argument"
        for place, name in enumerate((*sizes, *_ADDRESSES), 1)
    )
    return compile_kernel(Template(text).substitute(arguments=arguments, height=height))
