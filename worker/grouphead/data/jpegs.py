"""What sources of image files share: skipping damaged ones, and reading JPEGs for a GPU to decode.

A GPU gets their bytes, and what is to be cut from each. Whatever is in the least unusual is read in
the ordinary way instead, and so has the CPU's pixels or the CPU's error.
"""

import itertools
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from grouphead.data.notes import Note
from grouphead.data.randomness import Indices, SampleKey, stand_ins
from grouphead.data.sources.base import DamagedImageError, Jpeg, RawSamples, Shapes, Source, Stored
from grouphead.data.transform import Cut, UnfitSampleError
from grouphead.errors import InputError
from grouphead.spec.base import Origin
from grouphead.spec.data import Transform

MAX_JPEG_BYTES = 2**25
"""A shard's files are all in memory at once."""

_STAND_INS = 256
_HOW_TO_SKIP = ", or in a job's data set on_damage: skip"

_Read = TypeVar("_Read")


class EncodedSource(Source):
    """A source whose `data` may be image files. With `is_color` None they keep their channels.

    If it `skips_damage`, a damaged image has a stand-in in training, and is left out in evaluation.
    """

    is_color: bool | None
    channel_order = "bgr"

    def __init__(self, shapes: Shapes, transform: Transform, where: Origin) -> None:
        super().__init__(shapes, transform, where)
        self._pad = transform.pad

    def read(self, indices: Indices, key: SampleKey) -> list[RawSamples]:
        if not self.skips_damage:
            try:
                return super().read(indices, key)
            except DamagedImageError as error:
                error.args = (f"{error}{_HOW_TO_SKIP}",)
                raise
        return [
            piece
            for row, index in enumerate(indices.tolist())
            for piece in self._read_or_skip(index, key.later(row))
        ]

    def read_exactly(self, index: int, key: SampleKey) -> RawSamples:
        """That sample, and never another in its place."""
        return super().read(np.array([index]), key)[0]

    def read_encoded(self, indices: Indices, key: SampleKey, max_pixels: int) -> list[RawSamples]:
        """As `read`, but pieces of plain JPEGs have `jpegs` in place of the blob `data`."""
        # Pillow is slow to import, and an LMDB may never need it.
        from grouphead.data.images import whole_jpeg_shape

        contents, others = self._contents(indices)
        draws = self.preprocessor.draw(key, len(indices)).tolist()
        shapes = map(whole_jpeg_shape, contents)
        cuts = [self._choose(*each, max_pixels) for each in zip(shapes, draws, strict=True)]
        rules = self.label_rules
        if any(rule.blob not in others or rule.first_fault(others[rule.blob]) for rule in rules):
            return self.read(indices, key)
        pieces: list[RawSamples] = []
        start, samples = 0, indices.tolist()
        for is_plain, run in itertools.groupby(cuts, bool):
            chosen = list(run)
            rows = slice(start, start + len(chosen))
            if is_plain:
                jpegs = [
                    Jpeg(contents[row], *each, samples[row], key, row)
                    for row, each in enumerate(filter(None, chosen), start)
                ]
                corners = [(*jpeg.cut.window[:2], jpeg.cut.is_mirrored) for jpeg in jpegs]
                windows = np.array(corners, np.int32) + np.array(
                    [self._pad, self._pad, 0], np.int32
                )
                blobs = {blob: values[rows] for blob, values in others.items()}
                pieces.append(RawSamples(blobs, windows, jpegs))
            else:
                pieces += self._read_bytes(indices[rows], key.later(start))
            start = rows.stop
        return pieces

    def read_instead(self, jpeg: Jpeg) -> RawSamples | None:
        """A sample that the GPU has failed to decode. None if it is left out."""
        key = jpeg.key.later(jpeg.row)
        return next(iter(self._read_bytes(np.array([jpeg.sample]), key)), None)

    @abstractmethod
    def _contents(self, indices: Indices) -> tuple[list[bytes], Stored]:
        """Each sample's file, which is empty if too long or hard to read, and the other blobs."""

    def _first_sound(self, read: Callable[[int], _Read]) -> _Read:
        """Of sample 0, unless that is skipped."""
        try:
            return read(0)
        except DamagedImageError as error:
            if not self.skips_damage:
                error.args = (f"{error}{_HOW_TO_SKIP}",)
                raise
            return self._stand_in(error, SampleKey(0, None, 0), read)

    def _read_or_skip(self, index: int, key: SampleKey) -> list[RawSamples]:
        try:
            return [self.read_exactly(index, key)]
        except DamagedImageError as error:
            self.notes.add(Note(str(index), f"skipping a damaged image: {error}", is_skip=True))
            if key.step is None:
                return []
            return [self._stand_in(error, key, lambda other: self.read_exactly(other, key))]

    def _stand_in(self, error: InputError, key: SampleKey, read: Callable[[int], _Read]) -> _Read:
        """The choice follows from the key alone, as a crop does, and no process remembers any."""
        for index in dict.fromkeys(stand_ins(key, _STAND_INS, len(self)).tolist()):
            with suppress(DamagedImageError):
                return read(index)
        raise InputError(f"{error} (nearly all the images are damaged, so it cannot be skipped)")

    def _choose(
        self, shape: tuple[int, int, int] | None, draw: list[int], max_pixels: int
    ) -> tuple[tuple[int, int], Cut] | None:
        if shape is None or shape[1] * shape[2] > max_pixels:
            return None
        channels = shape[0] if self.is_color is None else 3 if self.is_color else 1
        try:
            return shape[1:], self.preprocessor.choose((channels, *shape[1:]), draw)
        except UnfitSampleError:
            return None

    def _read_bytes(self, indices: Indices, key: SampleKey) -> list[RawSamples]:
        pieces, row = self.read(indices, key), 0
        for piece in pieces:
            if piece.blobs["data"].dtype != np.uint8:
                cause = "holds floats among images; store all alike, or set decoder: cpu"
                raise self._fault(int(indices[row]), cause, "data")
            row += len(piece.windows)
        return pieces
