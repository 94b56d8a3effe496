"""SSD's MultiBoxLoss. `layers/forks/ssd.py` has its options.

The host matches and mines. The class scores, which are by far the largest bottom, stay on their
device: only a loss for each prior visits the host.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.data.boxes import BoxCode, Boxes, Numbers, areas, best_first, overlaps, suppress
from grouphead.errors import InputError
from grouphead.layers.forks import ssd
from grouphead.runtime.blob import Blob, slot_of
from grouphead.runtime.python.detections import (
    box_code,
    check_predictions,
    check_table,
    per_prior,
    true_boxes,
)
from grouphead.runtime.python.layer import Layer
from grouphead.spec.net import LayerSpec

_UNMATCHED, _IGNORED = -1, -2

_LEAST_OVERLAP = 1e-6
_LEAST_AREA = 1e-5
_MOST_SOFTMAX_LOSS = -np.log(np.finfo(np.float32).tiny)

_Indices = NDArray[np.intp]


class MultiBoxLoss(Layer):
    type = "MultiBoxLoss"

    def __init__(self, spec: LayerSpec) -> None:
        # The fork leaves out of the loss a term whose bottom gets no gradient.
        self._has_term = spec.propagate_down[:2] or (True, True)

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self._options = ssd.MultiBoxLoss.model_validate_json(self.param_str)

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        check_predictions(bottom, self._options.num_classes, self._options.share_location)
        check_table(bottom[3], 8, "the fourth bottom, with the true boxes,")
        top[0].reshape(())

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        # A net that has diverged gives a NaN loss, which stops the solver.
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            top[0].data[...] = self._loss(bottom)

    def backward(
        self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]
    ) -> None:
        weight = float(top[0].diff.item()) / self._divisor
        if propagate_down[0]:
            rows, slopes = self._offset_slopes
            diff = bottom[0].device_diff.reshape(-1, 4)
            diff[self.xp.asarray(rows)] = self.xp.asarray(slopes * weight)
        if propagate_down[1]:
            rows, slopes = self._score_slopes
            bottom[1].device_diff.reshape(-1, self._options.num_classes)[rows] = slopes * weight

    def _loss(self, bottom: Sequence[Blob]) -> float:
        options = self._options
        code = box_code(bottom[2], options.code_type, options.encode_variance_in_target)
        offsets = per_prior(bottom[0], len(code.priors), 4)
        truth = self._truth(bottom[3], len(offsets))
        matches = np.full(offsets.shape[:2], _UNMATCHED)
        nearest = np.zeros(matches.shape, np.float32)
        annotated = np.unique(truth[:, 0]).astype(np.intp)
        for place in annotated:
            own = np.flatnonzero(truth[:, 0] == place)
            boxes = self._candidates(code, offsets[place, :, 0])
            found, nearest[place] = self._match(truth[own, 3:7], boxes)
            matches[place] = np.where(found < 0, found, own[found.clip(0)])

        is_matched = matches >= 0
        (places, priors), matched = np.nonzero(is_matched), truth[matches[is_matched]]
        labels = np.full(matches.shape, options.background_label_id)
        labels[is_matched] = 1 if options.map_object_to_agnostic else matched[:, 1]
        groups = labels[is_matched] * (not options.share_location)
        variances = bottom[2].data.reshape(2, -1, 4)[1, priors]
        offset_losses = np.zeros(matches.shape, np.float32)
        offset_losses[is_matched], slopes = self._offset_terms(
            code.at(priors), variances, offsets[places, priors, groups], matched[:, 3:7]
        )
        # Without mining, the fork gives an unmatched prior a logistic target of all zeros.
        has_target = is_matched | (options.mining_type != "NONE") | self._is_softmax
        scores = bottom[1].device_data.reshape(-1, options.num_classes)
        score_losses = self._score_losses(bottom[1], scores, labels, has_target)

        counts = np.full(matches.shape, options.mining_type == "NONE")
        for place in annotated if options.mining_type != "NONE" else ():
            losses = score_losses[place] + offset_losses[place]
            counts[place] = self._mine(
                losses, matches[place], nearest[place], code, offsets[place, :, 0]
            )
        kept = counts[is_matched]
        rows = np.ravel_multi_index((places, priors, groups), offsets.shape[:3])
        self._offset_slopes = rows[kept], slopes[kept] * np.float32(options.loc_weight)
        self._score_slopes = self._slopes(scores, counts, labels, has_target)
        self._divisor = max(self._count(matches, int(kept.sum())), 1)
        # Mining would pass over NaNs, and so hide that the net has diverged.
        terms = (
            weight * each[counts | np.isnan(each)].sum(dtype=np.float64)
            for weight, each in ((options.loc_weight, offset_losses), (1, score_losses))
        )
        total = sum(term for term, has in zip(terms, self._has_term, strict=True) if has)
        return float(total) / self._divisor

    @property
    def _is_softmax(self) -> bool:
        return self._options.conf_loss_type == "SOFTMAX"

    def _truth(self, blob: Blob, samples: int) -> NDArray[np.float32]:
        options = self._options
        classes = None if options.map_object_to_agnostic else options.num_classes
        truth = true_boxes(blob, classes, options.background_label_id)
        if not ((truth[:, 0] >= 0) & (truth[:, 0] < samples)).all():
            raise InputError(
                f"a true box belongs to none of the {samples} sample(s); the first number of its "
                "row is its sample's place in the batch"
            )
        return truth if options.use_difficult_gt else truth[truth[:, 7] == 0]

    def _candidates(self, code: BoxCode, offsets: Numbers) -> Boxes:
        return code.priors if self._options.use_prior_for_matching else code.decode(offsets)

    def _match(self, truth: Boxes, boxes: Boxes) -> tuple[_Indices, Numbers]:
        """For each of `boxes`, the index of its true box, and its greatest overlap with any."""
        options, shares = self._options, overlaps(truth, boxes)
        shares[~(shares > _LEAST_OVERLAP)] = 0
        matches = np.full(len(boxes), _UNMATCHED)
        if options.ignore_cross_boundary_bbox:
            crosses = _is_outside(boxes).any(axis=1)
            matches[crosses], shares[:, crosses] = _IGNORED, 0
        nearest = shares.max(axis=0)
        if options.match_type == "PER_PREDICTION":
            is_near = (nearest >= options.overlap_threshold) & (nearest > 0)
            matches[is_near] = shares[:, is_near].argmax(axis=0)
        # Each true box also takes the best box that is left, and the closest pairs choose first.
        choices = shares.argmax(axis=1)
        best = shares[np.arange(len(truth)), choices]
        while (most := best.max()) > 0:
            tied = np.flatnonzero(best == most)
            chooser = tied[choices[tied].argmin()]
            chosen = choices[chooser]
            matches[chosen], best[chooser], shares[:, chosen] = chooser, 0, 0
            others = np.flatnonzero((choices == chosen) & (best > 0))
            choices[others], best[others] = shares[others].argmax(1), shares[others].max(1)
        return matches, nearest

    def _offset_terms(
        self, code: BoxCode, variances: Numbers, offsets: Numbers, truth: Boxes
    ) -> tuple[Numbers, Numbers]:
        """Each matched prior's loss, and what the fork passes back to its offsets."""
        errors = offsets - code.encode(truth)
        if self._options.bp_inside:
            errors[_is_outside(self._candidates(code, offsets))] = 0
        if self._options.encode_variance_in_target:
            # The fork does not divide the gradient a second time, as the chain rule would.
            errors /= variances
        slopes = errors if self._options.loc_loss_type == "L2" else errors.clip(-1, 1)
        return (slopes * (errors - slopes / 2)).sum(axis=1), slopes

    def _score_losses(
        self, blob: Blob, scores: Any, labels: _Indices, has_target: NDArray[np.bool_]
    ) -> Numbers:
        xp = self.xp
        own = scores[xp.arange(len(scores)), xp.asarray(labels.reshape(-1))]
        if self._is_softmax:
            most = scores.max(axis=1)
            losses = xp.log(xp.exp(scores - most[:, None]).sum(axis=1)) + (most - own)
            losses = xp.minimum(losses, _MOST_SOFTMAX_LOSS)
        else:
            softplus = xp.maximum(scores, 0) + xp.log1p(xp.exp(-xp.abs(scores)))
            losses = softplus.sum(axis=1) - own * xp.asarray(has_target.reshape(-1))
        return slot_of(blob).data.backend.download(losses).reshape(labels.shape)

    def _slopes(
        self, scores: Any, counts: NDArray[np.bool_], labels: _Indices, has_target: Numbers
    ) -> tuple[Any, Any]:
        """The rows of the scores that count, and their gradient, on the device."""
        xp = self.xp
        rows = xp.asarray(np.flatnonzero(counts))
        chosen = scores[rows]
        if self._is_softmax:
            chances = xp.exp(chosen - chosen.max(axis=1, keepdims=True))
            chances /= chances.sum(axis=1, keepdims=True)
        else:
            chances = 1 / (1 + xp.exp(-chosen))
        targets = xp.asarray(np.where(has_target, labels, -1)[counts])
        return rows, chances - (targets[:, None] == xp.arange(scores.shape[1]))

    def _mine(
        self, losses: Numbers, matches: _Indices, nearest: Numbers, code: BoxCode, offsets: Numbers
    ) -> NDArray[np.bool_]:
        """Which of a sample's priors count."""
        options, nms = self._options, self._options.nms_param
        if options.mining_type == "MAX_NEGATIVE":
            counts = matches >= 0
            pool = np.flatnonzero((matches == _UNMATCHED) & (nearest < options.neg_overlap))
            wanted = int(np.float32(counts.sum()) * np.float32(options.neg_pos_ratio))
        else:
            counts = np.zeros(len(matches), bool)
            pool, wanted = np.arange(len(matches)), options.sample_size
        if nms and nms.nms_threshold:
            pool = pool[best_first(losses[pool], nms.top_k)]
            boxes = code.priors[pool]
            if not options.use_prior_for_nms:
                boxes = code.at(pool).decode(offsets[pool])
            is_large = areas(boxes) >= _LEAST_AREA
            pool = pool[is_large][suppress(boxes[is_large], nms.nms_threshold)]
        counts[pool[best_first(losses[pool], wanted)]] = True
        counts[matches == _IGNORED] = False
        return counts

    def _count(self, matches: _Indices, matched: int) -> int:
        options = self._options
        mode = options.normalization or ("VALID" if options.normalize else "BATCH_SIZE")
        return {"FULL": matches.size, "VALID": matched, "BATCH_SIZE": len(matches), "NONE": 1}[mode]


def _is_outside(boxes: Boxes) -> NDArray[np.bool_]:
    return (boxes < 0) | (boxes > 1)
