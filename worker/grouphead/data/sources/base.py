"""What every source of samples offers, and the checks that they share."""

import functools
import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from grouphead.data.masks import Masks
from grouphead.data.notes import Notes
from grouphead.data.randomness import Indices, SampleKey, epoch_order
from grouphead.data.transform import Cut, Preprocessor, UnfitSampleError
from grouphead.errors import InputError, Location, suggest
from grouphead.spec.base import Origin
from grouphead.spec.data import Transform

Batch = dict[str, NDArray[np.float32]]
Stored = dict[str, NDArray[Any]]
"""Samples of one shape, by blob, in the type in which they are stored."""

Shapes = dict[str, tuple[int, ...]]

EMPTY_DIGEST = hashlib.sha256().hexdigest()
"""That of a source with nothing that is quick to read, which tells it from no other."""

_PEEK = SampleKey(seed=0, step=None, place=0)

_DIGESTED_VALUES = 2**22
"""Of one array, in evenly spaced rows."""


class Jpeg(NamedTuple):
    """A sample that is still encoded. It is `row` of those that were read with `key`."""

    content: bytes
    size: tuple[int, int]
    cut: Cut
    sample: int
    key: SampleKey
    row: int


class RawSamples(NamedTuple):
    """Samples that are cropped and mirrored but not yet normalised: bytes, or else float32.

    `windows` has a row for each: the top and left of its crop, and whether it is mirrored.
    Where a GPU is to decode them, `jpegs` take the place of the blob `data`.
    """

    blobs: Stored
    windows: NDArray[np.int32]
    jpegs: Sequence[Jpeg] = ()

    def rows(self, start: int, stop: int) -> "RawSamples":
        blobs = {blob: values[start:stop] for blob, values in self.blobs.items()}
        return RawSamples(blobs, self.windows[start:stop], self.jpegs[start:stop])


class Opening(NamedTuple):
    """What another process needs to open a source: its spec and origin as plain values, and the
    folder that was current."""

    spec: dict[str, Any]
    where: dict[str, Any]
    folder: str
    masks: Masks = Masks()
    with_gaps: tuple[str, ...] = ()


class SkippedFile(NamedTuple):
    """A file that gives no sample. Many share one `reason`, which is a clause such as "not in a
    class's folder". One that `is_image` was probably meant to be a sample."""

    path: str
    reason: str
    is_image: bool


class DamagedImageError(InputError):
    """A file whose bytes give no image. Unlike a failure to read it, all processes meet this."""


class Source(ABC):
    """A data set. `shapes` gives one sample's shape in each blob that it feeds.

    Any thread may read from it, though unless it `reads_in_parallel` they take turns. One that
    `decodes` spends long on each sample. `threads` or `loaders` read ahead: so many, or with None
    a choice. A loader process opens the source anew, from its `opening` and its `catalogue`: the
    arrays that took long to make, and that all must agree on. `decoder` is None where the user
    has no choice of one.

    `stored_shapes` are the first sample's before the transform.

    `class_names` are in the order of their labels, if the data has names. `skipped` are the files
    that were left out when it was opened. `unusable` has the arrays that can feed no blob, each
    with the error for a net that reads it all the same. `masks` move with the image. The
    blobs `with_gaps` may hold NaN or infinity, since a user's layer may take that for "missing".
    """

    is_in_memory = False
    decodes = False
    reads_in_parallel = True
    runs_user_code = False
    threads: int | None = None
    loaders: int | None = None
    opening: Opening | None = None
    decoder: str | None = None
    class_names: tuple[str, ...] | None = None
    skipped: Sequence[SkippedFile] = ()
    unusable: Mapping[str, InputError] = MappingProxyType({})
    masks = Masks()
    box_blobs: tuple[str, ...] = ()
    """They hold padded lists of boxes, which the source moves with the image."""
    with_gaps: Collection[str] = ()
    skips_damage = False
    is_continuous = False
    """Each sample goes on from the last, so a split must take neighbours together."""
    channel_order = "rgb"
    """Arrays do not say, but most come from tools that use this."""

    def __init__(self, shapes: Shapes, transform: Transform, where: Origin) -> None:
        self.preprocessor = Preprocessor(transform, shapes, where.at("transform"))
        self.shapes = shapes | self.preprocessor.shapes
        self.stored_shapes = dict(shapes)
        self.sizes_may_vary = False
        self.where = where
        self.label_rules: tuple[LabelRule, ...] = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @functools.cached_property
    def notes(self) -> Notes:
        """Where doubts about samples go, as they are read."""
        return Notes()

    @property
    def whole(self) -> "Source":
        """The source that has the files, which is another if this is one side of a split."""
        return self

    @property
    def can_use_loaders(self) -> bool:
        return self.opening is not None

    @property
    def catalogue(self) -> Mapping[str, NDArray[Any]]:
        return {}

    def digest(self) -> str:
        """Tells data sets apart by a few samples, alike on any host and wherever the files lie."""
        digest = hashlib.sha256()
        # A bad sample stops nothing before its turn.
        with suppress(InputError):
            for part in self._excerpts():
                digest.update(part if isinstance(part, bytes) else _spread_values(part))
        return digest.hexdigest()

    def fingerprint(self) -> str:
        """What shows, cheaply, that two processes have opened the same data."""
        return f"{len(self):,} samples of shapes {self.shapes}"

    def require_fingerprint(self, workers: str) -> None:
        if (own := self.fingerprint()) != workers:
            raise InputError(
                f"the data has changed since it was opened, from {workers} to {own}; leave it "
                "alone during a run",
                self.where.locate(),
            )

    def move_masks(self, masks: Masks) -> None:
        """Comes before any sample is read."""
        self.masks = masks
        self.shapes |= masks.shapes(self.shapes, self.preprocessor)
        self.opening = self.opening and self.opening._replace(masks=masks)

    def allow_gaps(self, blobs: Collection[str]) -> None:
        """Comes before any sample is read."""
        self.with_gaps = tuple(blobs)
        self.opening = self.opening and self.opening._replace(with_gaps=tuple(blobs))

    def peek(self, count: int) -> list[tuple[Stored, Batch]]:
        """Up to `count` samples from all over the data, as stored and as evaluation gets them.

        Bad ones are left out, since they stop nothing before their turn.
        """
        pairs = []
        for indices in self._spread(min(count, len(self))):
            with suppress(InputError), np.errstate(over="ignore", invalid="ignore"):
                stored = self._peek(indices)
                copy = {blob: values.copy() for blob, values in stored.items()}
                raw = self._cut(copy, indices, self.preprocessor.draw(_PEEK, len(indices)))
                pairs.append((stored, self.normalize(raw)))
        return pairs

    def known_labels(self, blob: str) -> NDArray[Any]:
        """As many of a blob's first values as are quick to read."""
        return np.empty(0)

    def all_labels(self) -> NDArray[Any]:
        """Every sample's `label`, for a split by class. It may take long, or give none."""
        return self.known_labels("label")

    def files(self) -> Iterable[str]:
        """Each sample's absolute path, if it has a file of its own."""
        return ()

    def identities(self) -> NDArray[np.uint64] | None:
        """For a split, a number for each sample that stays as others come and go, or the data
        moves. A sample that is there twice has one number. None if samples have only a place."""
        return None

    def name_of(self, index: int) -> str:
        """What a reader of the report can find a sample by."""
        return f"sample {index}"

    def take(self, indices: Indices, key: SampleKey) -> Batch:
        """The samples at `indices`, transformed, in contiguous arrays that the caller owns."""
        return self.normalize(self.join(self.read(indices, key)))

    def read(self, indices: Indices, key: SampleKey) -> list[RawSamples]:
        """The samples in order, in one or more pieces. No sample depends on the others taken."""
        pieces: list[RawSamples] = []
        draws, start = self.preprocessor.draw(key, len(indices)), 0
        for stored in self._gather(indices, key) if len(indices) else ():
            rows = slice(start, start + len(next(iter(stored.values()))))
            piece = self._cut(stored, indices[rows], draws[rows])
            if self.preprocessor.changes and key.step is not None:
                blobs = self.augment(piece.blobs, int(indices[start]), key.later(start))
                piece = piece._replace(blobs=blobs)
            pieces.append(piece)
            start = rows.stop
        return pieces

    def augment(self, blobs: Stored, index: int, key: SampleKey) -> Stored:
        """Uses up samples that have been cut. `index` and `key` are those of the first."""
        # Pillow is slow to import, and most sources of arrays never need it.
        from grouphead.data.augmentation import augmented

        fills = {blob: fill for blob, fill in self.masks.cut.items() if blob in blobs}
        try:
            return augmented(blobs, self.preprocessor.changes, fills, key, self.channel_order)
        except UnfitSampleError as error:
            raise self._fault(index, str(error), "data") from None

    def join(self, pieces: Sequence[RawSamples]) -> RawSamples:
        if len(pieces) == 1:
            return pieces[0]
        if not pieces:
            none = {blob: np.empty((0, *shape), np.float32) for blob, shape in self.shapes.items()}
            return RawSamples(none, np.empty((0, 3), np.int32))
        blobs = {blob: np.concatenate([p.blobs[blob] for p in pieces]) for blob in self.shapes}
        return RawSamples(blobs, np.concatenate([piece.windows for piece in pieces]))

    def normalize(self, raw: RawSamples) -> Batch:
        """Uses up `raw`."""
        batch = {blob: np.asarray(each, np.float32, order="C") for blob, each in raw.blobs.items()}
        if "data" in batch:
            self.preprocessor.normalize(batch["data"], raw.windows)
        return batch

    def order(self, seed: int, stream: int, epoch: int) -> Indices:
        """One epoch's shuffled order."""
        return epoch_order(seed, stream, epoch, len(self))

    def check_labels(self, blob: str, classes: int, ignore_label: int | None) -> None:
        """Refuse any value of `blob` that is neither `ignore_label` nor one of `classes`.

        Those that would take long to read are checked as they are taken.
        """
        if blob not in self.shapes:
            raise InputError(
                f'the data has no blob "{blob}"; {suggest(blob, self.shapes)}', self.where.locate()
            )
        rule, labels = LabelRule(blob, classes, ignore_label), self.known_labels(blob)
        if fault := rule.first_fault(labels):
            raise self._fault(*fault, blob)
        if len(labels) < len(self) and rule not in self.label_rules:
            self.label_rules += (rule,)

    @abstractmethod
    def _gather(self, indices: Indices, key: SampleKey) -> Iterable[Stored]:
        """Fresh arrays of the samples as they are stored, in as few pieces as their sizes allow."""

    @abstractmethod
    def _fault(self, index: int, cause: str, blob: str) -> InputError:
        """An error that names a sample's file and index, and goes on with `cause`."""

    def _spread(self, count: int) -> Sequence[Indices]:
        """The samples for `peek`, in groups that are of one shape and quick to read together."""
        indices = np.linspace(0, len(self) - 1, count).round().astype(np.int64)
        return [indices] if self.is_in_memory else np.split(indices, count)

    def _peek(self, indices: Indices) -> Stored:
        return next(iter(self._gather(indices, _PEEK)))

    def _excerpts(self) -> Iterable[bytes | NDArray[Any]]:
        """What is quick to read, as it is stored: another library might decode it otherwise."""
        return ()

    def _cut(self, stored: Stored, indices: Indices, draws: NDArray[np.uint64]) -> RawSamples:
        for rule in self.label_rules:
            if fault := rule.first_fault(stored[rule.blob]):
                raise self._fault(int(indices[fault[0]]), fault[1], rule.blob)
        blobs = {blob: as_fed(values) for blob, values in stored.items()}
        if "data" not in blobs:
            return RawSamples(blobs, np.zeros((len(indices), 3), np.int32))
        try:
            images, windows = self.preprocessor.cut(blobs["data"], draws, self.sizes_may_vary)
            masks = self.masks.moved(blobs, self.preprocessor, draws, windows)
        except UnfitSampleError as error:
            raise self._fault(int(indices[0]), str(error), "data") from None
        return RawSamples(blobs | masks | {"data": images}, windows)


class LabelRule(NamedTuple):
    blob: str
    classes: int
    ignore_label: int | None

    def first_fault(self, labels: NDArray[Any]) -> tuple[int, str] | None:
        """The first row of `labels` that breaks the rule, and what a message says of it."""
        wrong = (labels < 0) | (labels >= self.classes)
        if labels.dtype.kind == "f":
            wrong |= labels != np.floor(labels)
        if self.ignore_label is not None:
            wrong &= labels != self.ignore_label
        if not wrong.any():
            return None
        place = np.unravel_index(wrong.argmax(), labels.shape)
        label = labels[place]
        if not float(label).is_integer():
            return int(place[0]), f"has label {label!s}, which is not a whole number; correct it"
        fix = "correct it, or change num_output or ignore_label"
        used = labels[labels != self.ignore_label]
        if used.min() == 1 < used.max() == self.classes:
            fix = "the labels seem to start at 1, so subtract 1 from each"
        return int(place[0]), (
            f"has label {int(label)}, but the net has {self.classes} classes, 0 to "
            f"{self.classes - 1}; {fix}"
        )


def path_hashes(paths: Iterable[str]) -> NDArray[np.uint64]:
    """Of what follows the folder that has them all, so that it does not matter where that lies."""
    listed = list(paths)
    root = os.path.commonprefix(listed).rfind("/") + 1  # noqa: RUF071
    names = (path[root:].encode(errors="surrogatepass") for path in listed)
    return np.frombuffer(b"".join(hashlib.blake2s(n, digest_size=8).digest() for n in names), "<u8")


def stamp(status: os.stat_result) -> tuple[int, int]:
    """What differs once a file has been written to."""
    return status.st_size, status.st_mtime_ns


def changed_file(path: str, where: Location | None) -> InputError:
    return InputError(
        f'"{path}" has been changed, moved or removed since it was opened; leave the data alone '
        "during a run",
        where,
    )


def spread(length: int, count: int) -> list[int]:
    """At most `count` evenly spaced indices, from the first to the last."""
    steps = max(min(count, length) - 1, 1)
    return [place * (length - 1) // steps for place in range(min(count, length))]


def _spread_values(rows: NDArray[Any]) -> memoryview:
    """Numbers are the same data in whichever type they were saved."""
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(rows[:: rows.size // _DIGESTED_VALUES + 1], "<f4").data


def as_fed(values: NDArray[Any]) -> NDArray[Any]:
    """Bytes stay bytes until they are normalised. Every other type becomes float32."""
    if values.dtype in (np.uint8, np.float32):
        return values
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def first_non_finite(values: NDArray[Any]) -> tuple[int, str] | None:
    """The first row that holds NaN or infinity, and what a message says of it."""
    if values.dtype.kind != "f" or (finite := np.isfinite(values)).all():
        return None
    row = int(np.unravel_index(finite.argmin(), values.shape)[0])
    return row, "holds NaN, infinity or a number beyond float32; correct or remove it"


def sample_shape(blob: str, stored: tuple[int, ...]) -> tuple[int, ...]:
    """The shape in which a sample is fed: labels in a column are labels all the same."""
    return () if blob == "label" and stored == (1,) else stored
