"""The Confusion layer, and the figures that follow from counts of labels and choices."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.errors import InputError
from grouphead.layers.base import ShapeError, around_axis
from grouphead.layers.confusion import Confusion as ConfusionOptions
from grouphead.runtime.blob import Blob
from grouphead.runtime.python.metric import Metric, Sums

Pairs = tuple[NDArray[np.int64], NDArray[np.int64]]
"""The labels that count, and the class that was chosen for each."""

_LARGEST = float(np.finfo(np.float32).max)


class Confusion(Metric):
    """The scores stay on their device, and only the chosen classes visit the host."""

    pairs: Pairs | None = None
    """Of the last pass, unless a score was NaN."""

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        self.options = ConfusionOptions.model_validate_json(self.param_str)

    def reshape(self, bottom: list[Blob], top: list[Blob]) -> None:
        try:
            self._classes = self.options.classes([blob.shape for blob in bottom])
        except ShapeError as error:
            raise InputError(str(error)) from None
        top[0].reshape(5)

    def result(self, sums: Mapping[str, Any]) -> dict[str, float]:
        hits, labels, choices = sums["counts"]
        by_class = class_figures(sums["counts"])
        counted = labels + choices > 0
        if (ignored := self.options.ignore_label) is not None and 0 <= ignored < len(counted):
            counted[ignored] = False
        figures = {"accuracy": hits.sum() / max(labels.sum(), 1)} | {
            "mean_iou" if name == "iou" else name: each[counted].sum() / max(counted.sum(), 1)
            for name, each in by_class.items()
        }
        return dict.fromkeys(figures, math.nan) if sums["not a number"] else figures

    def _sums_of(self, bottom: Sequence[Blob]) -> Sums:
        self.pairs = pair_up(self.options, bottom[0].device_data, bottom[1].data, self.xp)
        labels, choices = self.pairs or (np.empty(0, np.int64),) * 2
        members = labels[labels == choices], labels, choices
        counts = np.stack([np.bincount(each, minlength=self._classes) for each in members])
        return {"counts": counts, "not a number": np.array(int(self.pairs is None))}


def pair_up(
    options: ConfusionOptions, scores: Any, labels: NDArray[Any], xp: Any = np
) -> Pairs | None:
    """None if a score is NaN. Of equal scores the first is chosen."""
    classes = options.classes([scores.shape, labels.shape])
    labels = labels.reshape(-1)
    counts = np.full(labels.shape, True)
    if options.ignore_label is not None:
        counts = labels != options.ignore_label
    labels = labels[counts]
    if (wrong := ~((labels >= 0) & (labels < classes) & (labels == np.floor(labels)))).any():
        raise InputError(
            f"a label is {labels[wrong][0]:g}, but there are {classes} classes, 0 to "
            f"{classes - 1}; correct it, or set ignore_label"
        )
    if not labels.size:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    if xp.isnan(scores).any():
        return None
    if options.threshold is None:
        choices = scores.reshape(around_axis(scores.shape, options.axis)).argmax(axis=1)
    else:
        choices = scores > options.threshold
    choices = choices if xp is np else xp.asnumpy(choices)
    return labels.astype(np.int64), choices.reshape(-1)[counts].astype(np.int64)


def class_figures(counts: NDArray[Any]) -> dict[str, NDArray[np.float64]]:
    """From each class's hits, labels and choices. A share of nothing is 0."""
    hits, labels, choices = counts
    return {
        "precision": hits / np.maximum(choices, 1),
        "recall": hits / np.maximum(labels, 1),
        "f1": 2 * hits / np.maximum(labels + choices, 1),
        "iou": hits / np.maximum(labels + choices - hits, 1),
    }


def log_probabilities(scores: NDArray[Any]) -> NDArray[np.float64]:
    """The logarithm of the softmax of each row."""
    rows = scores.astype(np.float64).clip(-_LARGEST, _LARGEST)
    rows -= rows.max(axis=1, keepdims=True)
    logs: NDArray[np.float64] = rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))
    return logs
