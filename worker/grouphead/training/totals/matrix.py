"""A classifier's confusion matrix and worst mistakes, and the parts of them that fit on a page."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from grouphead.data.sources.base import Source
from grouphead.runtime.python.confusion import class_figures


class Mistake(NamedTuple):
    """`probability` is that of the net's choice, and `loss` is `-log` of the label's."""

    sample: int
    label: int
    choice: int
    probability: float
    loss: float


class ClassRow(NamedTuple):
    name: str
    labels: int
    precision: float
    recall: float
    f1: float
    iou: float


@dataclass(frozen=True)
class Matrix:
    """`cells` has a row for each pair that occurred: the label, the choice, and how often.

    `unit` says what was counted. The `mistakes` are samples of `source`, and the worst comes first.
    """

    classes: Sequence[str]
    cells: NDArray[np.int64]
    unit: str = "sample"
    mistakes: Sequence[Mistake] = ()
    source: Source | None = None

    def to_json(self) -> str:
        """All but the source."""
        return json.dumps([list(self.classes), self.cells.tolist(), self.unit, self.mistakes])

    @classmethod
    def from_json(cls, text: str, source: Source | None = None) -> Self:
        """Without their source, the mistakes mean nothing and are left out."""
        classes, cells, unit, mistakes = json.loads(text)
        worst = [] if source is None else [Mistake(*each) for each in mistakes]
        return cls(classes, np.array(cells, np.int64).reshape(-1, 3), unit, worst, source)

    @property
    def total(self) -> int:
        return int(self.cells[:, 2].sum())

    @property
    def errors(self) -> NDArray[np.int64]:
        """The cells off the diagonal, largest first."""
        wrong: NDArray[np.int64] = self.cells[self.cells[:, 0] != self.cells[:, 1]]
        return wrong.take(np.argsort(-wrong[:, 2], kind="stable"), axis=0)

    def counts(self) -> NDArray[np.int64]:
        """Each class's hits, labels and choices."""
        (labels, choices, often), counts = self.cells.T, np.zeros((3, len(self.classes)), np.int64)
        np.add.at(counts[0], labels, often * (labels == choices))
        np.add.at(counts[1], labels, often)
        np.add.at(counts[2], choices, often)
        return counts

    def by_class(self) -> list[ClassRow]:
        """Those that occur."""
        counts = self.counts()
        figures = np.stack(list(class_figures(counts).values()), 1).tolist()
        occurring = np.flatnonzero(counts.any(axis=0)).tolist()
        return [ClassRow(self.classes[at], int(counts[1, at]), *figures[at]) for at in occurring]

    def most_confused(self, most: int) -> list[int]:
        """All classes if they are few, or else those of the commonest errors, in their order."""
        if len(self.classes) <= most:
            return list(range(len(self.classes)))
        occurring = np.flatnonzero(self.counts().any(axis=0))
        ranked = np.concatenate([self.errors[:, :2], occurring], axis=None)
        _, firsts = np.unique(ranked, return_index=True)
        return sorted(ranked[np.sort(firsts)[:most]].tolist())

    def among(self, labels: Sequence[int]) -> NDArray[np.int64]:
        """A row and a column for each of these, and a last column for all other choices."""
        places = np.full(len(self.classes), len(labels))
        places[list(labels)] = np.arange(len(labels))
        table = np.zeros((len(labels) + 1,) * 2, np.int64)
        np.add.at(table, (places[self.cells[:, 0]], places[self.cells[:, 1]]), self.cells[:, 2])
        return table[:-1]
