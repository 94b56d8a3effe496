"""Turns a shard's JPEGs into cut, interleaved bytes, on a stream and a thread beside the net's.

JPEGs are decoded into one *arena*, from which a kernel cuts them into the shard's own buffer. All
memory is taken at the start, by the net's thread.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from grouphead.backends.base import Array, HostArray
from grouphead.backends.cuda.context import Context
from grouphead.backends.cuda.gpu import Gpu
from grouphead.backends.cuda.graphs import captures
from grouphead.backends.cuda.input.jpeg_decoder import DecodeRequest, JpegDecoder
from grouphead.backends.cuda.launching import Kernel, blocks
from grouphead.ir.shapes import Shape

MAX_PIXELS = 2**24
"""Of a JPEG for the GPU. It bounds nvJPEG's own memory, and any such image fits the arena."""

_ARENA_FOR_EACH_SAMPLE = 1 << 20
_LARGEST_ARENA = 256 << 20
_ALIGNMENT = 256

_LARGEST_BATCH = 2**16 - 1
"""The most that a grid's y may be."""

_CUT_WORDS = 10
"""The size of cut.cu's `Cut`."""

_MARGIN = 4
"""Pixels decoded beyond those that are used: a sample of colour is at most so wide."""

_BLOCK = 16
"""Regions start and end where a JPEG's blocks do, so that colour is sited as in the whole image."""


class Jpegs(NamedTuple):
    """Files, with a row of `geometry` for each.

    That has its row in the shard, and then pairs of rows and columns: the image's size, the box's
    corner and size, the size to which that is resized, and the window's corner. Last comes whether
    it is mirrored.
    """

    contents: Sequence[bytes]
    geometry: NDArray[np.int64]


class _Output:
    """A shard's bytes. `filled` follows their last writer, and `used` their last reader."""

    def __init__(self, context: Context, size: int) -> None:
        self.values = context.empty(size, np.uint8)
        self.filled = context.cupy.cuda.Event(disable_timing=True)
        self.used = context.cupy.cuda.Event(disable_timing=True)


def device_bytes(shape: Shape, places: int) -> int:
    """What a `ShardDecoder` takes, less nvJPEG's own working memory."""
    return places * math.prod(shape) + _arena_size(shape) + 4 * _CUT_WORDS * shape[0]


class ShardDecoder:
    """For shards of up to `shape`, which is NCHW. Each one under way has one of the `places`."""

    def __init__(
        self,
        gpu: Gpu,
        shape: Shape,
        places: int,
        *,
        antialias: bool,
        is_bgr: bool,
        threads: int,
        is_cubic: bool = False,
    ) -> None:
        self._gpu, context = gpu, gpu.context
        self._sample, self._antialias, self._lock = shape[1:], antialias, threading.Lock()
        self._radius = 2 if is_cubic else 1
        self._stream = context.cupy.cuda.Stream(non_blocking=True)
        self._decoder = JpegDecoder(context, self._stream, shape[1], threads)
        self._arena = context.empty(_arena_size(shape), np.uint8)
        self._cuts = context.empty(_CUT_WORDS * shape[0], np.int32)
        self._outputs = [_Output(context, math.prod(shape)) for _ in range(places)]
        held = [self._arena, self._cuts, self._outputs]
        weakref.finalize(self, _finish, context, self._stream, self._decoder, held).atexit = False
        # The pool may have given memory that the net's stream has not finished with.
        self._stream.wait_event(context.mark(context.stream))
        self._decoder.check(self._arena.data.ptr)
        self._kernel = Kernel.of(
            "cut.cu",
            "cut",
            CHANNELS=shape[1],
            ANTIALIAS=int(antialias),
            RADIUS=self._radius,
            REVERSED=int(is_bgr),
        )
        # So that it is compiled now, and not while the net waits.
        gpu.bind_kernel(self._kernel, (1,))

    def fill(
        self,
        place: int,
        jpegs: Jpegs,
        ready: Mapping[int, HostArray],
        instead: Callable[[int], HostArray],
        change: Callable[[dict[int, HostArray]], Mapping[int, HostArray]] | None = None,
    ) -> None:
        """Any thread may call this. `ready` has the samples that need no decoding, by row.

        `instead` makes the sample of a row whose JPEG fails. `change` is given the decoded ones on
        the host, and makes those that take their place. Samples are channels first.
        """
        output, failed = self._outputs[place], []
        with self._turn():
            self._stream.wait_event(output.used)
            for batch, requests, cuts in self._batches(jpegs):
                failed += [int(batch[each, 0]) for each in self._decoder.decode(requests)]
                self._cut(output, cuts)
            if change and jpegs.contents:
                on_host = output.values.get(self._stream)
                self._stream.synchronize()
        if change and jpegs.contents:
            images = on_host.reshape(-1, *self._sample[1:], self._sample[0]).transpose(0, 3, 1, 2)
            decoded = {
                row: images[row] for row in jpegs.geometry[:, 0].tolist() if row not in failed
            }
            ready = {**ready, **change(decoded)}
        ready = {**ready, **{row: instead(row) for row in failed}}
        with self._turn():
            for row, sample in ready.items():
                values = np.ascontiguousarray(sample.transpose(1, 2, 0)).reshape(-1)
                # CUDA has read pageable memory by the time that the call returns.
                output.values[row * values.size :][: values.size].set(values, self._stream)
            self._stream.record(output.filled)

    @contextmanager
    def received(self, place: int, rows: int) -> Iterator[Array]:
        """The shard's bytes, for work that is queued on the net's stream meanwhile."""
        output, stream = self._outputs[place], self._gpu.context.stream
        stream.wait_event(output.filled)
        yield output.values[: rows * math.prod(self._sample)]
        stream.record(output.used)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock, captures.held_off(), self._gpu.context.on_device():
            yield

    def _batches(self, jpegs: Jpegs) -> Iterator[tuple[HostArray, list[DecodeRequest], HostArray]]:
        """As many at a time as the arena holds, which is all unless the images are large."""
        rows, whole, box, size, resized, window, mirrored = np.split(
            jpegs.geometry, [1, 3, 5, 7, 9, 11], axis=1
        )
        first, stop = _taps(size, resized, window, self._sample[1:], self._antialias, self._radius)
        corner = np.maximum(box + first - _MARGIN, 0) // _BLOCK * _BLOCK
        region = np.minimum(_rounded_up(box + stop + _MARGIN, _BLOCK), whole) - corner
        channels = self._sample[0]
        pitch = channels * region[:, 1:]
        origin = (box - corner)[:, :1] * pitch + (box - corner)[:, 1:] * channels
        cuts = np.hstack([origin, pitch, size, resized, window, mirrored, rows])
        bounds = np.append(0, _rounded_up(channels * region.prod(axis=1), _ALIGNMENT).cumsum())
        is_part, start = (region != whole).any(axis=1, keepdims=True), 0
        regions = np.hstack([region, corner, is_part]).tolist()
        while start < len(cuts):
            fitting = int(np.searchsorted(bounds, bounds[start] + self._arena.size, "right")) - 1
            batch = slice(start, min(fitting, start + _LARGEST_BATCH))
            offsets = bounds[batch] - bounds[start]
            cuts[batch, 0] += offsets
            addresses = (offsets + self._arena.data.ptr).tolist()
            requests = [
                DecodeRequest(content, address, height, width, (top, left) if part else None)
                for content, address, (height, width, top, left, part) in zip(
                    jpegs.contents[batch], addresses, regions[batch], strict=True
                )
            ]
            yield rows[batch], requests, cuts[batch].astype(np.int32)
            start = batch.stop

    def _cut(self, output: _Output, cuts: HostArray) -> None:
        _, height, width = self._sample
        self._cuts[: cuts.size].set(cuts.reshape(-1), self._stream)
        arguments = (output.values, self._arena, self._cuts, np.int32(height), np.int32(width))
        with self._stream:
            self._gpu.bind_kernel(self._kernel, (blocks(height * width), len(cuts)), *arguments)()


def _taps(
    size: HostArray,
    resized: HostArray,
    window: HostArray,
    shape: Shape,
    antialias: bool,
    radius: int,
) -> tuple[HostArray, HostArray]:
    """Where the pixels of each box that its window needs start and stop: see cut.cu's `Taps`."""
    reach = 2 * radius * (np.maximum(size, resized) if antialias else resized)
    first, last = (np.clip(each, 0, resized - 1) for each in (window, window + shape - 1))
    return (
        np.maximum(((2 * first + 1) * size - reach + resized) // (2 * resized), 0),
        np.minimum(((2 * last + 1) * size + reach + resized) // (2 * resized), size),
    )


def _rounded_up(values: HostArray, unit: int) -> HostArray:
    return np.asarray(-(-values // unit) * unit)


def _arena_size(shape: Shape) -> int:
    return max(shape[1] * MAX_PIXELS, min(shape[0] * _ARENA_FOR_EACH_SAMPLE, _LARGEST_ARENA))


def _finish(context: Context, stream: Any, decoder: JpegDecoder, held: list[Any]) -> None:
    """The pool would hand the memory out again under work that is still running."""
    with captures.held_off(), context.on_device():
        stream.synchronize()
        decoder.close()
        held.clear()
