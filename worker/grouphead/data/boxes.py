"""The geometry of boxes. Each is a row of left, top, right and bottom, as shares of an image."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Boxes = NDArray[np.float32]
Numbers = NDArray[Any]


def areas(boxes: Boxes, border: int = 0) -> Numbers:
    """Zero for a box that is inside out. A `border` of 1 counts pixels at both ends."""
    width, height = boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1]
    return np.where((width < 0) | (height < 0), 0, (width + border) * (height + border))


def intersections(some: Boxes, others: Boxes, border: int = 0) -> Numbers:
    """The area that each of `some`, by row, shares with each of `others`."""
    a, b = some.T[:, :, np.newaxis], np.ascontiguousarray(others.T)
    width = np.minimum(a[2], b[2]) - np.maximum(a[0], b[0])
    height = np.minimum(a[3], b[3]) - np.maximum(a[1], b[1])
    return np.where((width >= 0) & (height >= 0), (width + border) * (height + border), 0)


def overlaps(some: Boxes, others: Boxes, border: int = 0) -> Numbers:
    """Intersection over union, with a row for each of `some`."""
    shared = intersections(some, others, border)
    return _share(shared, areas(some, border)[:, np.newaxis] + areas(others, border) - shared)


def coverages(some: Boxes, others: Boxes) -> Numbers:
    """The share of each of `some`, by row, that each of `others` covers."""
    return _share(intersections(some, others), areas(some)[:, np.newaxis])


def _share(part: Numbers, whole: Numbers) -> Numbers:
    shares: Numbers = np.divide(part, whole, out=np.zeros_like(part), where=part > 0)
    return shares


def listed(padded: NDArray[np.float32]) -> NDArray[np.float32]:
    """A shard's boxes in one table, each after its sample's place. Padding has a negative class."""
    places, rows = np.nonzero(padded[:, :, 0] >= 0)
    table = np.column_stack([places, padded[places, rows]]) if len(places) else np.full(8, -1)
    return table.astype(np.float32).reshape(1, 1, -1, 8)


def best_first(scores: Numbers, limit: int | None = None) -> NDArray[np.intp]:
    """The indices of the `limit` highest, or with a negative one of all. Ties keep their order."""
    if limit is None or not 0 < limit < len(scores):
        return np.argsort(-scores, kind="stable")[: 0 if limit == 0 else None]
    least = -np.partition(-scores, limit - 1)[limit - 1]
    chosen = np.flatnonzero(~(scores < least))
    return chosen[np.argsort(-scores[chosen], kind="stable")[:limit]]


_BLOCK = 512
"""Suppression compares so many boxes with each other at once."""


def suppress(boxes: Boxes, threshold: float, eta: float = 1) -> list[int]:
    """Of boxes with the best first, those that overlap no kept one by more than the threshold."""
    kept: list[int] = []
    limit = np.float32(threshold)
    for start in range(0, len(boxes), _BLOCK):
        block = boxes[start : start + _BLOCK]
        worst, within = overlaps(boxes[kept], block).max(axis=0, initial=0), overlaps(block, block)
        for index in range(len(block)):
            if worst[index] <= limit:
                kept.append(start + index)
                np.maximum(worst, within[index], out=worst)
                if limit > 0.5:
                    limit *= np.float32(eta)
    return kept


class BoxCode(NamedTuple):
    """How a box is given as offsets from a prior. They count in `units`, its variances."""

    kind: str
    priors: Boxes
    units: Numbers

    def at(self, indices: NDArray[np.intp]) -> "BoxCode":
        return BoxCode(self.kind, self.priors[indices], self.units[indices])

    def encode(self, boxes: Boxes) -> Numbers:
        (centre, size), offsets = _centred(self.priors), boxes - self.priors
        if self.kind == "CORNER_SIZE":
            offsets /= np.tile(size, 2)
        elif self.kind == "CENTER_SIZE":
            its_centre, its_size = _centred(boxes)
            offsets = np.hstack([(its_centre - centre) / size, np.log(its_size / size)])
        return np.asarray(offsets / self.units)

    def decode(self, offsets: Numbers) -> Boxes:
        (centre, size), offsets = _centred(self.priors), offsets * self.units
        if self.kind == "CENTER_SIZE":
            centre, half = centre + offsets[:, :2] * size, np.exp(offsets[:, 2:]) * size / 2
            return np.hstack([centre - half, centre + half])
        boxes: Boxes = self.priors + offsets * (1 if self.kind == "CORNER" else np.tile(size, 2))
        return boxes


def _centred(boxes: Boxes) -> tuple[Numbers, Numbers]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
