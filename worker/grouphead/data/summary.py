"""What a source holds, from its catalogue and a few of its samples, and how that is worded."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from grouphead.data.jpegs import EncodedSource
from grouphead.data.sources.base import Source, Stored
from grouphead.data.sources.cifar import CifarFiles
from grouphead.errors import InputError
from grouphead.ir.shapes import Shape, describe

_VALUES_READ = 2**21
_VALUES_AVERAGED = 2**16
_MOST_IN_MEMORY, _MOST_STREAMED, _MOST_DECODED = 2048, 64, 16
"""Samples that are read, if they are small."""

_NAMES_SHOWN = 6


@dataclass(frozen=True)
class Values:
    """`spread` is the mean distance from the mean, and `negative` the share below zero."""

    count: int
    low: float
    high: float
    mean: float
    spread: float
    negative: float

    @classmethod
    def of(cls, pieces: Sequence[NDArray[Any]]) -> Self:
        every = np.concatenate(pieces, axis=None)
        some = _some(every).astype(np.float64)
        mean = float(some.mean())
        spread, negative = float(np.abs(some - mean).mean()), float((some < 0).mean())
        return cls(every.size, float(every.min()), float(every.max()), mean, spread, negative)

    @property
    def span(self) -> float:
        return self.high - self.low

    @property
    def range(self) -> tuple[float, float]:
        return self.low, self.high

    def __str__(self) -> str:
        return _describe_range(self.range)


@dataclass(frozen=True)
class Statistics:
    """Of some `samples` from all over a source: each blob's values as `stored`, and as `fed`.

    `tints` has, for each colour image, the mean of its first channel less that of its third.
    `varying` are the blobs whose samples are stored in several shapes.
    """

    samples: int
    stored: Mapping[str, Values]
    fed: Mapping[str, Values]
    tints: Mapping[str, NDArray[np.float64]]
    labels: NDArray[Any]
    varying: frozenset[str]


def read_statistics(source: Source, labels: str | None) -> Statistics:
    """`labels` is the blob that holds class numbers, if one does. Its values are kept."""
    most = _MOST_IN_MEMORY if source.is_in_memory else _MOST_STREAMED
    if source.decodes or source.preprocessor.resizes:
        most = _MOST_DECODED
    size = sum(map(math.prod, source.shapes.values())) + math.prod(source.preprocessor.stored_shape)
    pairs = source.peek(min(max(_VALUES_READ // max(size, 1), 2), most))
    stored, fed = (_by_blob([pair[side] for pair in pairs]) for side in (0, 1))
    tints = {
        blob: np.concatenate([_tints(piece) for piece in pieces])
        for blob, pieces in stored.items()
        if all(piece.ndim == 4 and piece.shape[1] == 3 for piece in pieces)
    }
    return Statistics(
        sum(map(len, next(iter(stored.values()), []))),
        {blob: Values.of(pieces) for blob, pieces in stored.items()},
        {blob: Values.of(pieces) for blob, pieces in fed.items()},
        tints,
        np.concatenate([*stored.get(labels or "", []), []], axis=None),
        frozenset(
            blob for blob, pieces in stored.items() if len({p.shape[1:] for p in pieces}) > 1
        ),
    )


@dataclass(frozen=True)
class BlobSummary:
    """`shape` and `range` are as the net gets them. The ranges are of `samples_read` samples."""

    shape: Shape
    samples_read: int
    range: tuple[float, float] | None
    stored_range: tuple[float, float] | None
    channel_order: str | None
    moves_with_image: bool
    stored_sizes_vary: bool


@dataclass(frozen=True)
class SourceSummary:
    """`skipped` has the files that were left out, by reason.

    Without `class_names`, `classes` counts the labels that were seen, and so may be too low.
    """

    name: str
    samples: int
    classes: int | None
    classes_are_exact: bool
    class_names: Sequence[str] | None
    blobs: Mapping[str, BlobSummary]
    skipped: Mapping[str, Sequence[str]]

    def __str__(self) -> str:
        return "\n  ".join(self._lines())

    def _lines(self) -> Iterator[str]:
        heading = f"{self.name}: {counted(self.samples, 'sample')}"
        if self.classes is not None:
            bound = "" if self.classes_are_exact else "at least "
            heading += f", {bound}{counted(self.classes, 'class')}"
        yield heading + (f" ({some_names(self.class_names)})" if self.class_names else "")
        for name, blob in self.blobs.items():
            facts = [describe(blob.shape)] if blob.shape else []
            facts += [blob.channel_order.upper()] if blob.channel_order else []
            if blob.range and blob.stored_range:
                values = f"values {_describe_range(blob.range)}"
                if blob.stored_range != blob.range:
                    values += f" (stored as {_describe_range(blob.stored_range)})"
                if blob.samples_read < self.samples:
                    values += f" in {counted(blob.samples_read, 'sample')}"
                facts.append(values)
            facts += ["moves with the image"] * blob.moves_with_image
            yield f"{name}: {', '.join(facts) or 'a scalar'}"
        for reason, files in self.skipped.items():
            yield f"skipped: {describe_files(files)}: {reason}"


def summarize(
    name: str, source: Source, seen: Statistics, labels: str | None, ignored: int | None
) -> SourceSummary:
    """`labels` is the blob that may hold class numbers, among which `ignored` is no class."""
    blobs = {}
    for blob, shape in source.shapes.items():
        if blob in source.box_blobs:
            continue
        fed, stored = seen.fed.get(blob), seen.stored.get(blob)
        ranges = (fed.range if fed else None, stored.range if stored else None)
        order = channel_order(source) if blob == "data" else None
        blobs[blob] = BlobSummary(
            shape, seen.samples, *ranges, order, blob in source.masks.fills, blob in seen.varying
        )
    classes, are_exact = None, False
    found, count = _labels_seen(source, labels, seen) if labels else (np.empty(0), 0)
    if labels and found.size and np.isfinite(found).all() and (found == np.trunc(found)).all():
        both = (float(found[0]), float(found[-1]))
        blobs[labels] = replace(blobs[labels], samples_read=count, range=both, stored_range=both)
        classes, are_exact = int(np.count_nonzero(found != ignored)), count == len(source)
    if source.is_continuous:
        classes = None
    if source.class_names:
        classes, are_exact = len(source.class_names), True
    skipped = defaultdict(list)
    for file in source.skipped:
        skipped[file.reason].append(file.path)
    return SourceSummary(
        name, len(source), classes, are_exact, source.class_names, blobs, dict(skipped)
    )


def channel_order(source: Source) -> str | None:
    """Of the blob `data`, if it is in colour and the format says."""
    if source.shapes["data"][:1] != (3,):
        return None
    if isinstance(source, EncodedSource) and source.decodes:
        return source.channel_order
    return "rgb" if isinstance(source.whole, CifarFiles) else None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def some_names(names: Sequence[str]) -> str:
    return ", ".join([*names[:_NAMES_SHOWN], *["..."] * (len(names) > _NAMES_SHOWN)])


def describe_files(files: Sequence[str]) -> str:
    first = f'"{files[0]}"'
    return f"1 file, {first}" if len(files) == 1 else f"{len(files):,} files, such as {first}"


def _labels_seen(source: Source, blob: str, seen: Statistics) -> tuple[NDArray[Any], int]:
    """The different values, in order, and the number of samples that they are from."""
    try:
        known = source.known_labels(blob)
    except InputError:
        known = np.empty(0)  # A bad sample stops nothing before its turn.
    known = known[: _VALUES_READ // max(math.prod(known.shape[1:]), 1)]
    return np.union1d(np.unique(known), seen.labels), max(len(known), seen.samples)


def _describe_range(bounds: tuple[float, float]) -> str:
    low, high = (f"{x:.0f}" if x.is_integer() and abs(x) < 1e9 else f"{x:.4g}" for x in bounds)
    return f"{low} to {high}"


def _by_blob(pieces: Sequence[Stored]) -> dict[str, list[NDArray[Any]]]:
    """Less any blob that has no finite range: the step that reads it will say what is wrong."""
    blobs = {blob: [piece[blob] for piece in pieces] for blob in (pieces[0] if pieces else ())}
    return {
        blob: arrays
        for blob, arrays in blobs.items()
        if all(each.size and np.isfinite([each.min(), each.max()]).all() for each in arrays)
    }


def _tints(images: NDArray[Any]) -> NDArray[np.float64]:
    means: NDArray[np.float64] = images[:, ::2].mean(axis=(2, 3), dtype=np.float64)
    return means[:, 0] - means[:, 1]


def _some(values: NDArray[Any]) -> NDArray[Any]:
    """A stride could fall on one column of a table."""
    if values.size <= _VALUES_AVERAGED:
        return values
    return values[np.random.default_rng(0).integers(values.size, size=_VALUES_AVERAGED)]
