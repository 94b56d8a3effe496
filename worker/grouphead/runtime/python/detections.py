"""SSD's DetectionOutput and DetectionEvaluate. `layers/forks/ssd.py` has their options."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.data.boxes import BoxCode, Numbers, best_first, overlaps, suppress
from grouphead.errors import InputError
from grouphead.formats.caffe.annotations import read_names_and_sizes
from grouphead.ir.shapes import describe
from grouphead.layers.forks import ssd
from grouphead.runtime.blob import Blob
from grouphead.runtime.python.layer import Layer


class _WithoutGradient(Layer):
    def backward(
        self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]
    ) -> None:
        """Runs only under `force_backward`."""


class DetectionOutput(_WithoutGradient):
    """`latest` has the last pass's rows, and the number of samples that came before it.

    An evaluation that saves those sets `is_saved`.
    """

    type = "DetectionOutput"
    is_saved = False
    latest: tuple[Numbers, int]

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self._options = ssd.DetectionOutput.model_validate_json(self.param_str)
        saving, background = self._options.save_output_param, self._options.background_label_id
        self.classes = [each for each in range(self._options.num_classes) if each != background]
        self.saving = saving if saving and saving.output_directory else None

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        check_predictions(bottom, self._options.num_classes, self._options.share_location)
        top[0].reshape(1, 1, 1, 7)

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        options, samples = self._options, bottom[0].shape[0]
        code = box_code(bottom[2], options.code_type, options.variance_encoded_in_target)
        offsets = per_prior(bottom[0], len(code.priors), 4)
        scores = per_prior(bottom[1], len(code.priors), options.num_classes)[:, :, 0]
        with np.errstate(over="ignore", invalid="ignore"):
            found = [self._detect(at, code, offsets[at], scores[at]) for at in range(samples)]
        rows = np.concatenate([np.empty((0, 7)), *found])
        self.latest = rows, (self.step * self.num_shards + self.shard) * samples
        if self.saving and not self.is_saved:
            self.saving = None
            logging.getLogger("grouphead").warning(
                f'layer "{self.name}" writes no files, since only a solver\'s evaluations follow '
                "save_output_param; its top has the detections"
            )
        if not len(rows):
            rows = np.column_stack([np.arange(samples), np.full((samples, 6), -1)])
        top[0].reshape(1, 1, *rows.shape)
        top[0].data[...] = rows

    def _detect(self, place: int, code: BoxCode, offsets: Numbers, scores: Numbers) -> Numbers:
        """By class, and within a class the best first."""
        options, nms = self._options, self._options.nms_param or ssd.Suppression()
        least = -np.inf if options.confidence_threshold is None else options.confidence_threshold
        found = [np.empty((0, 7))]
        for label, column in enumerate(np.ascontiguousarray(scores.T)):
            chosen = np.flatnonzero(column > least)
            if label == options.background_label_id or not len(chosen):
                continue
            chosen = chosen[best_first(column[chosen], nms.top_k)]
            boxes = code.at(chosen).decode(offsets[chosen, 0 if options.share_location else label])
            kept = suppress(boxes, nms.nms_threshold, nms.eta)
            names = np.tile([place, label], (len(kept), 1))
            found.append(np.column_stack([names, column[chosen[kept]], boxes[kept]]))
        rows = np.concatenate(found)
        return rows[np.sort(best_first(rows[:, 2], options.keep_top_k))]


class DetectionEvaluate(_WithoutGradient):
    """The top has rows of five. First comes `-1, class, true boxes, -1, -1` for each class, and
    then `sample, class, score, is right, is wrong` for each detection. One of a difficult box that
    does not count is neither."""

    type = "DetectionEvaluate"

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self._options = options = ssd.DetectionEvaluate.model_validate_json(self.param_str)
        self._classes = [c for c in range(options.num_classes) if c != options.background_label_id]
        listing = options.name_size_file
        self._sizes = read_names_and_sizes(listing)[1] if listing else None

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        check_table(bottom[0], 7, "the first bottom, with the detections,")
        check_table(bottom[1], 8, "the second bottom, with the true boxes,")
        top[0].reshape(1, 1, len(self._classes) + bottom[0].shape[2], 5)

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        options, found = self._options, bottom[0].data.reshape(-1, 7)
        truth = true_boxes(bottom[1], options.num_classes, options.background_label_id)
        counts = (truth[:, 7] == 0) | options.evaluate_difficult_gt
        found = found[(found[:, 0] != -1) & (found[:, 1] != -1)]
        found = found[np.lexsort((found[:, 1], found[:, 0]))]
        marks = np.tile([0, 1], (len(found), 1))
        for place, label in np.unique(truth[:, :2], axis=0):
            ours = np.flatnonzero((truth[:, 0] == place) & (truth[:, 1] == label))
            theirs = np.flatnonzero((found[:, 0] == place) & (found[:, 1] == label))
            found[theirs] = found[theirs[best_first(found[theirs, 2])]]
            shares = self._overlaps(int(place), found[theirs, 3:7], truth[ours, 3:7])
            hits = shares.max(axis=1) >= options.overlap_threshold
            rows, nearest = theirs[hits], ours[shares[hits].argmax(axis=1)]
            marks[rows[np.unique(nearest, return_index=True)[1]]] = 1, 0
            marks[rows[~counts[nearest]]] = 0, 0
        totals = np.bincount(truth[counts, 1].astype(np.intp), minlength=options.num_classes)
        heads = np.reshape([(-1, c, totals[c], -1, -1) for c in self._classes], (-1, 5))
        table = np.vstack([heads, np.hstack([found[:, :3], marks])])
        top[0].reshape(1, 1, *table.shape)
        top[0].data[...] = table

    def _overlaps(self, place: int, found: Numbers, truth: Numbers) -> Numbers:
        if self._sizes is None:
            return overlaps(found, truth)
        first = (self.step * self.num_shards + self.shard) * (self._options.batch_size or 1)
        scale = np.tile(self._sizes[(first + place) % len(self._sizes), ::-1], 2)
        return overlaps(found.clip(0, 1) * scale, truth.clip(0, 1) * scale, border=1)


def check_predictions(bottom: Sequence[Blob], classes: int, share_location: bool) -> None:
    """Of the offsets, the scores and the priors."""
    shape = bottom[2].shape
    if len(shape) < 3 or shape[1] != 2 or shape[2] % 4 or bottom[2].count != 2 * shape[2]:
        raise InputError(
            f"the third bottom must be priors of 1 x 2 x (4 * boxes), but is {describe(shape)}; "
            "join PriorBox layers' tops along axis 2"
        )
    priors, samples = shape[2] // 4, bottom[0].shape[:1]
    wanted = {"first": 4 if share_location else 4 * classes, "second": classes}
    for (which, each), blob in zip(wanted.items(), bottom, strict=False):
        if not samples or blob.shape[:1] != samples or blob.count != samples[0] * priors * each:
            raise InputError(
                f"the {which} bottom must have {each} numbers for each of {priors} priors, "
                f"{priors * each} for a sample, but is {describe(blob.shape)}; check num_classes, "
                "and the num_output of the layers that predict it"
            )


def check_table(blob: Blob, width: int, name: str) -> None:
    if blob.shape[:2] != (1, 1) or blob.shape[3:] != (width,):
        raise InputError(f"{name} must be 1 x 1 x rows x {width}, but is {describe(blob.shape)}")


def per_prior(blob: Blob, priors: int, width: int) -> NDArray[Any]:
    """Samples x priors x groups x width."""
    samples = blob.shape[0]
    return blob.data.reshape(samples, priors, blob.count // max(samples * priors * width, 1), width)


def box_code(priors: Blob, kind: str, variance_in_target: bool) -> BoxCode:
    corners, variances = priors.data.reshape(2, -1, 4)
    return BoxCode(kind, corners, np.ones_like(variances) if variance_in_target else variances)


def true_boxes(blob: Blob, classes: int | None, background: int) -> NDArray[np.float32]:
    """The rows of an AnnotatedData layer's second top that are boxes."""
    rows: NDArray[np.float32] = blob.data[blob.data[..., 0] != -1]
    for label in np.unique(rows[:, 1]):
        if label == background:
            raise InputError(
                f"a true box has class {label:g}, which is background_label_id; number the classes "
                "from 1, and count the background in num_classes"
            )
        if not 0 <= label < (classes or np.inf):
            raise InputError(
                f"a true box has class {label:g}, but num_classes is {classes}, with the "
                "background; correct one of them"
            )
    return rows
