"""Takes shards to a GPU as they are stored, or still as JPEGs, and normalises them there."""

import functools
import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from grouphead.backends.base import Array, Backend, HostArray
from grouphead.backends.cuda.backend import CudaBackend
from grouphead.backends.cuda.input.decoding import MAX_PIXELS, Jpegs, ShardDecoder
from grouphead.backends.cuda.input.staging import Parts, StagingBuffer
from grouphead.backends.cuda.input.unpacking import Unpacker
from grouphead.data.batches import Shards
from grouphead.data.jpegs import EncodedSource
from grouphead.data.reading import worker_cores
from grouphead.data.resizing import is_interleaved
from grouphead.data.sources.base import Jpeg, RawSamples, Source
from grouphead.data.threads import DaemonThreads
from grouphead.runtime.slot import Slot

_WINDOWS = ""
"""No blob has this name."""


_MOST_DECODING_THREADS = 8
"""nvJPEG's own, which each take device memory."""


class _Packed(NamedTuple):
    """`left_over` is a shard that its buffer had no room for. `interleaved` names blobs."""

    left_over: Parts | None
    interleaved: list[str]
    rows: int


class GpuDelivery:
    """A shard too large for its buffer stays in pieces, until the net's thread makes room."""

    def __init__(
        self, source: Source, targets: Mapping[str, Slot], backend: Backend, depth: int
    ) -> None:
        assert isinstance(backend, CudaBackend)
        self._source, self._targets = source, targets
        self._staged = list(targets)
        self._staging = backend.staging(depth)
        self._unpackers = {blob: Unpacker(self._staging.gpu) for blob in targets}
        preprocessor = source.preprocessor
        self._sends_windows = preprocessor.mean_image is not None and "data" in targets
        if "data" in targets:
            mean = preprocessor.mean if preprocessor.mean_image is None else preprocessor.mean_image
            self._unpackers["data"] = Unpacker(
                self._staging.gpu, mean, preprocessor.scale, is_image=self._sends_windows
            )

    def reserve(self, must: bool) -> StagingBuffer | None:
        return self._staging.reserve(must)

    def share(self, place: StagingBuffer, buffer: HostArray) -> None:
        self._staging.share(place, buffer)

    def prepare(self, place: StagingBuffer, pieces: list[RawSamples]) -> _Packed:
        pieces = pieces or [self._source.join([])]
        parts = {blob: [piece.blobs[blob] for piece in pieces] for blob in self._staged}
        interleaved = [
            blob for blob, (first, *_) in parts.items() if first.ndim == 4 and is_interleaved(first)
        ]
        for blob in interleaved:
            parts[blob] = [values.transpose(0, 2, 3, 1) for values in parts[blob]]
        if self._sends_windows:
            parts[_WINDOWS] = [piece.windows for piece in pieces]
        rows = sum(len(piece.windows) for piece in pieces)
        return _Packed(None if place.pack(parts) else parts, interleaved, rows)

    def send(self, place: StagingBuffer, prepared: _Packed) -> None:
        self._staging.send(place, prepared.left_over)

    def deliver(self, place: StagingBuffer, prepared: _Packed) -> None:
        self.send(place, prepared)
        with self._staging.received(place) as arrays:
            self._unpack(place, prepared, arrays)

    def release(self, place: StagingBuffer) -> None:
        self._staging.release(place)

    def _unpack(self, place: StagingBuffer, prepared: _Packed, arrays: Mapping[str, Array]) -> None:
        for blob in self._staged:
            shape, windows = place.layout[blob].shape, arrays.get(_WINDOWS)
            if interleaved := blob in prepared.interleaved:
                shape = (shape[0], shape[3], *shape[1:3])
            slot, unpacker = self._targets[blob], self._unpackers[blob]
            slot.unpack(unpacker, arrays[blob], shape, windows, interleaved=interleaved)


class DecodingDelivery(GpuDelivery):
    """The reading thread has the GPU decode `data`, so that only the rest goes through staging."""

    def __init__(
        self, shards: Shards, targets: Mapping[str, Slot], backend: Backend, depth: int
    ) -> None:
        source = shards.source
        assert isinstance(source, EncodedSource)
        super().__init__(source, targets, backend, depth)
        self._staged.remove("data")
        self.read = functools.partial(source.read_encoded, max_pixels=MAX_PIXELS)
        self._read_instead, self._has_failed = source.read_instead, False
        self._threads: DaemonThreads | None = None
        self._decoder = ShardDecoder(
            self._staging.gpu,
            (shards.size, *source.shapes["data"]),
            depth,
            antialias=source.preprocessor.antialias,
            is_cubic=source.preprocessor.spec.interpolation == "bicubic",
            is_bgr=source.channel_order == "bgr",
            threads=min(worker_cores(), _MOST_DECODING_THREADS),
        )

    def prepare(self, place: StagingBuffer, pieces: list[RawSamples]) -> _Packed:
        jpegs: dict[int, Jpeg] = {}
        ready: dict[int, HostArray] = {}
        owners: list[tuple[RawSamples, int]] = []
        for piece in pieces:
            start = len(owners)
            owners += [(piece, row) for row in range(len(piece.windows))]
            jpegs.update(enumerate(piece.jpegs, start))
            ready.update(enumerate(piece.blobs.get("data", ()), start))
        geometry = [
            (row, *size, *cut.box, *cut.size, cut.window.top, cut.window.left, cut.is_mirrored)
            for row, (_, size, cut, _, _, _) in jpegs.items()
        ]
        files = Jpegs(
            [jpeg.content for jpeg in jpegs.values()], np.array(geometry, np.int64).reshape(-1, 12)
        )
        left_out: set[int] = set()

        def instead(row: int) -> HostArray:
            if (sample := self._on_the_cpu(*owners[row])) is not None:
                return sample
            left_out.add(row)
            return np.zeros(self._source.shapes["data"], np.uint8)

        is_changed = self._source.preprocessor.changes and any(
            jpeg.key.step is not None for jpeg in jpegs.values()
        )
        change = functools.partial(self._augmented, jpegs) if is_changed else None
        self._decoder.fill(place.number, files, ready, instead, change)
        if left_out:
            kept = (owner for row, owner in enumerate(owners) if row not in left_out)
            return self.prepare(place, [piece.rows(row, row + 1) for piece, row in kept])
        return super().prepare(place, pieces)

    def _unpack(self, place: StagingBuffer, prepared: _Packed, arrays: Mapping[str, Array]) -> None:
        super()._unpack(place, prepared, arrays)
        shape, slot = (prepared.rows, *self._source.shapes["data"]), self._targets["data"]
        with self._decoder.received(place.number, prepared.rows) as stored:
            windows = arrays.get(_WINDOWS)
            slot.unpack(self._unpackers["data"], stored, shape, windows, interleaved=True)

    def _augmented(
        self, jpegs: Mapping[int, Jpeg], images: Mapping[int, HostArray]
    ) -> dict[int, HostArray]:
        """Pillow makes the changes, so that they are the same as where the CPU decodes."""

        def augment(jpeg: Jpeg, image: HostArray) -> HostArray:
            blobs, key = {"data": image[np.newaxis]}, jpeg.key.later(jpeg.row)
            changed: HostArray = self._source.augment(blobs, jpeg.sample, key)["data"][0]
            return changed

        if self._threads is None or not self._threads.are_alive:
            self._threads = DaemonThreads(min(worker_cores(), _MOST_DECODING_THREADS))
        tasks = {
            row: self._threads.submit(functools.partial(augment, jpegs[row], image))
            for row, image in images.items()
        }
        return {row: task.result() for row, task in tasks.items()}

    def _on_the_cpu(self, piece: RawSamples, row: int) -> HostArray | None:
        jpeg = piece.jpegs[row]
        if (read := self._read_instead(jpeg)) is None:
            return None
        # A damaged image may have been skipped, and its stand-in has another label and window.
        piece.windows[row] = read.windows[0]
        for blob, values in piece.blobs.items():
            values[row] = read.blobs[blob][0]
        sample: HostArray = read.blobs["data"][0]
        if not self._has_failed:
            self._has_failed = True
            where = self._source.where.locate()
            logging.getLogger("grouphead").warning(
                f"{f'{where}: ' if where else ''}the GPU could not decode the sample at index "
                f"{jpeg.sample}; the CPU decodes it and any others like it, which is slower"
            )
        return sample
