"""Finds a test net's classifier, and collects its confusion matrix and its worst mistakes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from grouphead.backends.base import HostArray
from grouphead.compiler.graph import Graph, Node
from grouphead.compiler.shapes import infer_graph
from grouphead.data.batches import Turn
from grouphead.errors import InputError
from grouphead.ir.shapes import Shape
from grouphead.ir.wiring import Value
from grouphead.layers.base import ShapeError
from grouphead.layers.classification import Accuracy, Labelled
from grouphead.layers.confusion import Confusion as ConfusionOptions
from grouphead.layers.forks.segmentation import SegAccuracy
from grouphead.layers.losses import SigmoidCrossEntropyLoss
from grouphead.layers.registry import declared_layer
from grouphead.runtime.executor import Executor
from grouphead.runtime.python.confusion import Confusion, Pairs, log_probabilities, pair_up
from grouphead.runtime.python.metric import Sums
from grouphead.training.results import Scores
from grouphead.training.totals.base import Total, class_names, read_later, source_of
from grouphead.training.totals.matrix import Matrix, Mistake

Reviewed = Literal["nothing", "samples", "pixels"]
"""What gets a matrix in a net with no Confusion layer, for which the scores must visit the host:
a class for each sample, or one for each pixel too. A language model's scores are too many."""

_MISTAKES_KEPT = 24
_PAIRS_HELD = 1 << 18
"""So many wait to be counted, since sorting a few at each pass would take longer."""


@dataclass(frozen=True)
class Classifier:
    """A layer whose first bottoms are scores and labels, and how a Confusion would read those."""

    node: Node
    options: ConfusionOptions

    @property
    def blobs(self) -> Sequence[Value]:
        return self.node.bottoms[:2]


def find_classifier(graph: Graph, reviews: Reviewed) -> Classifier | None:
    """A Confusion layer, or else an accuracy, or else the loss that weighs most."""
    if reviews == "nothing":
        return None
    for node in graph.nodes:
        if node.spec.type.lower() == "confusion":
            layer = declared_layer(node.spec)
            assert isinstance(layer, ConfusionOptions)
            return Classifier(node, layer)
    shapes = infer_graph(graph).shapes
    # Of several accuracies the last is the net's own, and the others are those of side branches.
    for node in sorted(graph.nodes, key=_rank, reverse=True):
        options = _as_confusion(node)
        if options and all(graph.named[each.name] is each for each in node.bottoms[:2]):
            found = Classifier(node, options)
            if not shapes.keys() >= {*found.blobs} or _suits(found, shapes, reviews):
                return found
    return None


def review_of(net: Executor, classifier: Classifier | None, reviews: Reviewed) -> list[Total]:
    """The net must keep the classifier's blobs. Behind a Python layer, only now are they shaped."""
    if classifier is None:
        return []
    # The built net has nodes of its own, where it has traced layers or cuts.
    layer = net.python_layers.get(net.graph.nodes[classifier.node.position])
    if layer is not None and isinstance(layer.instance, Confusion):
        return [_Review(net, classifier, layer.instance)]
    return [_Review(net, classifier, None)] if _suits(classifier, net.built_shapes, reviews) else []


def _rank(node: Node) -> tuple[bool, float, int]:
    is_accuracy = isinstance(node.layer, Accuracy | SegAccuracy)
    return is_accuracy, max(node.loss_weights, default=0), node.position


def _as_confusion(node: Node) -> ConfusionOptions | None:
    match layer := node.layer:
        case Labelled():
            return ConfusionOptions(axis=getattr(layer, "axis", 1), ignore_label=layer.ignore_label)
        case SegAccuracy() if len(layer.ignore_label) < 2:
            return ConfusionOptions(ignore_label=next(iter(layer.ignore_label), None))
        case SigmoidCrossEntropyLoss():
            return ConfusionOptions(threshold=0, ignore_label=layer.ignore_label)
    return None


def _suits(classifier: Classifier, shapes: Mapping[Value, Shape], reviews: Reviewed) -> bool:
    scores, labels = (shapes[each] for each in classifier.blobs)
    try:
        classifier.options.classes([scores, labels])
    except ShapeError:
        return False
    has_pixels = len(scores) >= 4 and classifier.options.axis % len(scores) == 1
    if classifier.options.threshold is not None:
        has_pixels = has_pixels and scores[1] == 1
    return scores[:1] == (math.prod(labels),) or (reviews == "pixels" and has_pixels)


class _Review(Total):
    """It never fails a run: with a NaN or a label that is no class, there is just no matrix."""

    def __init__(self, net: Executor, classifier: Classifier, layer: Confusion | None) -> None:
        self._net, self._options, self._layer = net, classifier.options, layer
        self._blobs = classifier.blobs
        scores, labels = (net.built_shapes[each] for each in self._blobs)
        self._classes = self._options.classes([scores, labels])
        self._is_of_samples = scores[:1] == (math.prod(labels),)
        self._unit = "sample" if self._is_of_samples else "pixel" if len(scores) > 3 else "label"
        maker = net.graph.nodes[self._blobs[0].producer]
        self._are_probabilities = maker.spec.type.lower() in ("softmax", "sigmoid")
        feeding = (part.data.shards for part in net.sources if self._blobs[1] in part.data.blobs)
        self._shards = next(feeding, None) if self._is_of_samples else None
        self.clear()

    def clear(self) -> None:
        self._codes, self._counts = np.empty(0, np.int64), np.empty(0, np.int64)
        self._waiting: list[NDArray[np.int64]] = []
        self._waiting_size, self._is_sound = 0, True
        self._mistakes: list[Mistake] = []

    def add_later(self, turn: Turn) -> Callable[[], None]:
        counted = self._layer.pairs if self._layer else None
        if self._layer and not self._shards:
            return lambda: self._count(counted)
        copies = [
            (read_later(self._net, each), self._net.slots[each].shape) for each in self._blobs
        ]

        def add() -> None:
            scores, labels = (read().reshape(shape) for read, shape in copies)
            try:
                pairs = counted if self._layer else pair_up(self._options, scores, labels)
            except (InputError, ShapeError):
                pairs = None
            self._count(pairs)
            if pairs and self._shards and len(scores) == labels.size > 0:
                self._note_mistakes(turn, scores, labels.reshape(-1), pairs)

        return add

    def part(self) -> Sums:
        self._merge()
        return {
            "codes": self._codes,
            "counts": self._counts,
            "mistakes": np.array(self._mistakes, np.float64).reshape(-1, len(Mistake._fields)),
            "is sound": np.array([self._is_sound], np.int64),
        }

    def finish(self, parts: Sequence[Sums], scores: Scores, rank: int) -> None:
        whole = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        codes, counts = _added_up(whole["codes"], whole["counts"])
        if not (whole["is sound"].all() and codes.size):
            return
        rows = whole["mistakes"].tolist()
        mistakes = [Mistake(int(at), int(a), int(b), p, loss) for at, a, b, p, loss in rows]
        scores.matrix = Matrix(
            class_names(self._net, self._blobs[1], self._classes),
            np.stack([*np.divmod(codes, self._classes), counts], 1),
            self._unit,
            _worst(mistakes),
            source_of(self._net, self._blobs[1]),
        )

    def _count(self, pairs: Pairs | None) -> None:
        if pairs is None or max(each.max(initial=0) for each in pairs) >= self._classes:
            self._is_sound = False
            return
        self._waiting.append(pairs[0] * self._classes + pairs[1])
        self._waiting_size += len(pairs[0])
        if self._waiting_size > max(_PAIRS_HELD, len(self._codes)):
            self._merge()

    def _merge(self) -> None:
        waiting = np.concatenate([self._codes[:0], *self._waiting])
        if self._classes**2 <= len(waiting):
            codes = np.flatnonzero(often := np.bincount(waiting))
            counts = often[codes]
        else:
            codes, counts = np.unique(waiting, return_counts=True)
        joined = np.append(self._codes, codes), np.append(self._counts, counts)
        (self._codes, self._counts), self._waiting, self._waiting_size = _added_up(*joined), [], 0

    def _note_mistakes(
        self, turn: Turn, scores: HostArray, labels: HostArray, pairs: Pairs
    ) -> None:
        if not (is_wrong := pairs[0] != pairs[1]).any():
            return
        ignored = math.nan if self._options.ignore_label is None else self._options.ignore_label
        rows = np.flatnonzero(labels != ignored)[is_wrong]
        truths, choices = (each[is_wrong] for each in pairs)
        surprises = _surprises(
            scores[rows].reshape(len(rows), -1), self._are_probabilities, self._options.threshold
        )
        losses, chosen = (surprises[np.arange(len(rows)), each] for each in (truths, choices))
        least = self._mistakes[-1].loss if len(self._mistakes) == _MISTAKES_KEPT else -math.inf
        worse = [at for at in np.argsort(-losses, kind="stable") if losses[at] > least]
        if worse and len(samples := self._samples(turn, len(scores))) == len(scores):
            found = (
                Mistake(samples[rows[at]], truths[at], choices[at], np.exp(-chosen[at]), losses[at])
                for at in worse[:_MISTAKES_KEPT]
            )
            self._mistakes = _worst([*self._mistakes, *found])

    def _samples(self, turn: Turn, count: int) -> Sequence[int]:
        """The index of each of a pass's `count` samples. Damaged images have been left out."""
        assert self._shards is not None
        source, (indices, key) = self._shards.source, self._shards.pick(turn)
        if len(indices) == count or not source.skips_damage:
            return list(indices)
        return [index for index in indices if source.read(np.array([index]), key)]


def _added_up(codes: NDArray[np.int64], counts: NDArray[np.int64]) -> Pairs:
    """Each code once, with the sum of its counts."""
    distinct, places = np.unique(codes, return_inverse=True)
    totals = np.zeros(len(distinct), np.int64)
    np.add.at(totals, places, counts)
    return distinct, totals


def _worst(mistakes: Sequence[Mistake]) -> list[Mistake]:
    """A net with data layers may read a sample twice."""
    ranked = sorted(mistakes, key=lambda each: (-each.loss, each.sample))
    return list({each.sample: each for each in ranked}.values())[:_MISTAKES_KEPT]


def _surprises(scores: HostArray, are_given: bool, threshold: float | None) -> NDArray[np.float64]:
    """`-log` of each class's probability. If those `are_given`, they are the scores themselves."""
    rows = scores.astype(np.float64)
    if threshold is not None:
        rows = np.hstack([1 - rows if are_given else np.zeros_like(rows), rows])
    return -log_probabilities(np.log(rows.clip(1e-38)) if are_given else rows)
