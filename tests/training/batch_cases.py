"""Losses on one linear layer, each with its value over a whole batch in plain NumPy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.nets import layer, random
from tests.training.jobs import user_layer, write_job

IGNORED = 255
COUNT, BATCH = 16, 8
LABELS = np.array([0, 1, 0, 2, 255, 255, 255, 2, 255, 255, 255, 255, 1, 255, 0, 0])
"""Of four shards some have no label that counts, and in the second step so does one of two."""

ARRAYS = {
    "data": random(COUNT, 4),
    "label": LABELS,
    "classes": np.arange(COUNT) % 3,
    "pairs": np.stack([LABELS, np.roll(LABELS, 1)], 1),
    "target": random(COUNT, 6, seed=1),
    "other": random(COUNT, 6, seed=2),
    "bits": np.where(random(COUNT, 6, seed=3) > 0.3, IGNORED, np.arange(6) % 2),
    "mark": (LABELS != IGNORED).astype(np.float32),
}
ARRAYS["bits"][4:6] = IGNORED


class Case(NamedTuple):
    """`loss` takes the six scores of each sample, and the batch's arrays."""

    layers: list
    loss: Callable


def surprises(scores, labels):
    """Of the labels that count. Classes lie along axis 1."""
    logs = np.moveaxis(scores - np.log(np.exp(scores).sum(1, keepdims=True)), 1, -1)
    counts = labels != IGNORED
    return -logs[counts][np.arange(counts.sum()), labels[counts]]


def mean(terms):
    return terms.sum() / max(len(terms), 1)


def sigmoid_terms(x, batch):
    return (np.logaddexp(0, x) - x * batch["bits"])[batch["bits"] != IGNORED]


def hardest_left_out(x, batch):
    return np.where(x[:, 0] > x[:, 1], IGNORED, batch["label"])


def softmax(name="loss", bottom=("fc", "label"), **options):
    return layer(name, "SoftmaxWithLoss", bottom=list(bottom), ignore_label=IGNORED, **options)


def sigmoid(name="loss", **options):
    bottom = ["fc", "bits"]
    return layer(name, "SigmoidCrossEntropyLoss", bottom=bottom, ignore_label=IGNORED, **options)


def filtered(type, *names, **options):
    """The loss on the marked samples alone."""
    tops = [f"kept {name}" for name in ("fc", *names)]
    kept = layer("kept", "Filter", bottom=["fc", *names, "mark"], top=tops)
    return [kept, layer("loss", type, bottom=tops, **options)]


def marked(loss):
    def of_marked(x, batch):
        rows = batch["mark"] != 0
        return loss(x[rows], {name: each[rows] for name, each in batch.items()})

    return of_marked


def _smooth(gaps):
    return np.where(abs(gaps) < 1, gaps**2 / 2, abs(gaps) - 0.5).sum(1)


def _hinge(x, batch):
    sides = np.where(np.arange(6) == batch["classes"][:, None], -1, 1)
    return mean((np.maximum(1 + sides * x, 0) ** 2).sum(1))


def _contrastive(x, batch):
    distances = np.sqrt(((x - batch["target"]) ** 2).sum(1))
    return mean(np.where(batch["classes"], distances, np.maximum(9 - distances, 0)) ** 2) / 2


_WEIGHTS = [0.01, 0.2, 0, 0.05, 0.1, 0.3]


def _weighted(x, labels):
    return np.average(surprises(x, labels), weights=np.take(_WEIGHTS, labels[labels != IGNORED]))


_MAP = layer("map", "Reshape", bottom="fc", shape=[0, 3, 2])
_DIVISORS = {
    "VALID": lambda terms, labels: max(len(terms), 1),
    "FULL": lambda terms, labels: labels.size,
    "BATCH_SIZE": lambda terms, labels: len(labels),
    "NONE": lambda terms, labels: 1,
}


def _modes(mode):
    def of_softmax(x, batch):
        terms = surprises(x.reshape(-1, 3, 2), batch["pairs"])
        return terms.sum() / _DIVISORS[mode](terms, batch["pairs"])

    def of_sigmoid(x, batch):
        terms = sigmoid_terms(x, batch)
        return terms.sum() / _DIVISORS[mode](terms, batch["bits"])

    on_map = softmax(bottom=["map", "pairs"], normalization=mode)
    kept = layer("kept", "Filter", bottom=["map", "pairs", "mark"], top=["some", "theirs"])
    on_kept = on_map | {"bottom": kept["top"]}
    return {
        f"softmax {mode}": Case([_MAP, on_map], of_softmax),
        f"sigmoid {mode}": Case([sigmoid(normalization=mode)], of_sigmoid),
        f"filtered softmax {mode}": Case([_MAP, kept, on_kept], marked(of_softmax)),
    }


CASES = {name: case for mode in _DIVISORS for name, case in _modes(mode).items()} | {
    "class weights": Case(
        [layer("loss", "SoftmaxWithLoss", bottom=["fc", "classes"], class_weight=_WEIGHTS)],
        lambda x, b: _weighted(x, b["classes"]),
    ),
    "class weights and ignored labels": Case(
        [softmax(class_weight=_WEIGHTS)], lambda x, b: _weighted(x, b["label"])
    ),
    "infogain": Case(
        [
            layer("ones", "DummyData", shape=[[6, 6]], data_filler={"value": 1}),
            layer("loss", "InfogainLoss", bottom=["fc", "label", "ones"], ignore_label=IGNORED),
        ],
        lambda x, b: sum(
            mean(surprises(x, np.where(b["label"] == IGNORED, IGNORED, k))) for k in range(6)
        ),
    ),
    "multinomial, which divides by all samples": Case(
        [
            layer("p", "Softmax"),
            layer("loss", "MultinomialLogisticLoss", bottom=["p", "label"], ignore_label=IGNORED),
        ],
        lambda x, b: surprises(x, b["label"]).sum() / len(x),
    ),
    "two losses that count apart": Case(
        [softmax(loss_weight=0.5), sigmoid("second", normalize=True, loss_weight=2)],
        lambda x, b: 0.5 * mean(surprises(x, b["label"])) + 2 * mean(sigmoid_terms(x, b)),
    ),
    "losses that a layer adds up": Case(
        [
            softmax("first", loss_weight=0),
            sigmoid("second", normalize=True, loss_weight=0),
            layer("scaled", "Power", scale=3, shift=1),
            layer("loss", "Eltwise", bottom=["first", "scaled"], coeff=[2, 1], loss_weight=1),
        ],
        lambda x, b: 2 * mean(surprises(x, b["label"])) + 3 * mean(sigmoid_terms(x, b)) + 1,
    ),
    "labels from a built-in layer": Case(
        [
            sigmoid("second", normalize=True),
            layer("halves", "Slice", bottom="pairs", top=["left", "right"]),
            softmax(bottom=["fc", "right"]),
        ],
        lambda x, b: mean(sigmoid_terms(x, b)) + mean(surprises(x, b["pairs"][:, 1])),
    ),
    "labels that a Python layer makes from the scores": Case(
        [
            softmax("first"),
            user_layer("mined", "MinesLabels", bottom=["fc", "label"]),
            softmax(bottom=["fc", "mined"]),
        ],
        lambda x, b: mean(surprises(x, b["label"])) + mean(surprises(x, hardest_left_out(x, b))),
    ),
    "labels from another loss's probabilities": Case(
        [
            softmax("first", top=["first", "p"]),
            layer("best", "ArgMax", bottom="p"),
            layer("loss", "SoftmaxWithLoss", bottom=["fc", "best"], ignore_label=0),
        ],
        lambda x, b: (
            mean(surprises(x, b["label"]))
            + mean(surprises(x, np.where(x.argmax(1) == 0, IGNORED, x.argmax(1))))
        ),
    ),
    "filtered Euclidean": Case(
        filtered("EuclideanLoss", "target"),
        marked(lambda x, b: mean(((x - b["target"]) ** 2).sum(1)) / 2),
    ),
    "filtered smooth L1": Case(
        filtered("SmoothL1Loss", "target", "other"),
        marked(lambda x, b: mean(_smooth((x - b["target"]) * b["other"]))),
    ),
    "filtered hinge": Case(filtered("HingeLoss", "classes", norm="L2"), marked(_hinge)),
    "filtered contrastive": Case(
        filtered("ContrastiveLoss", "target", "classes", margin=9), marked(_contrastive)
    ),
    "filtered mean": Case(
        filtered("Reduction", operation="MEAN", loss_weight=1), marked(lambda x, b: x.mean())
    ),
    "sum of squares": Case(
        [layer("loss", "Reduction", operation="SUMSQ", loss_weight=0.1)],
        lambda x, b: 0.1 * (x**2).sum(),
    ),
}


def job_of(folder, layers, workers, arrays=ARRAYS, **fields):
    """Two steps of plain SGD, over the samples in their order, with no shard_size."""
    first = layer("fc", "InnerProduct", bottom="data", num_output=6, bias_term=False)
    source = {"format": "npz", "path": "train.npz"}
    settings = {
        "data": {"train": source | {"shuffle": False}, "test": source},
        "solver": {"momentum": 0, "max_iter": 2},
        "shard_size": None,
        "resources": {"workers": workers, "threads": 1},
    }
    return write_job(folder, [first, *layers], arrays, **settings | fields)


def loss_at(case, weights, rows):
    batch = {name: each[rows] for name, each in ARRAYS.items()}
    return case.loss(batch["data"] @ weights.T, batch)


def descend(loss, start, rate=0.1):
    """The weights after the job's two steps, and each step's loss, by central differences."""
    weights, losses = start.astype(np.float64), []
    for rows in np.arange(COUNT).reshape(-1, BATCH):
        nudges = 1e-6 * np.eye(weights.size).reshape(-1, *weights.shape)
        slopes = [(loss(weights + d, rows) - loss(weights - d, rows)) / 2e-6 for d in nudges]
        losses.append(loss(weights, rows))
        weights = weights - rate * np.reshape(slopes, weights.shape)
    return weights, losses
