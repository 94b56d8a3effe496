"""The totals that add up arrays: metrics, accuracies by class, and SegAccuracy's pixels."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from grouphead.compiler.graph import Graph, Node
from grouphead.data.batches import Turn
from grouphead.errors import InputError
from grouphead.layers.classification import Accuracy
from grouphead.layers.forks.segmentation import SegAccuracy
from grouphead.runtime.executor import Executor
from grouphead.runtime.python.confusion import Confusion, class_figures
from grouphead.runtime.python.metric import Metric, Sums, add_sums, figures_of
from grouphead.training.results import Output, Scores, result_name
from grouphead.training.totals.base import Total, class_names, read_later


class _Summed(Total):
    def __init__(self, net: Executor, node: Node) -> None:
        self._net, self._node = net, node
        self._sums: Sums = {}

    def clear(self) -> None:
        self._sums = {}

    def add_later(self, turn: Turn) -> Callable[[], None]:
        read = self._sums_later()
        return lambda: self._add(self._sums, read())

    def part(self) -> Sums:
        return self._sums

    def finish(self, parts: Sequence[Sums], scores: Scores, rank: int) -> None:
        whole: Sums = {}
        for part in parts:
            self._add(whole, part)
        if whole:
            self._report(whole, scores)

    @abstractmethod
    def _sums_later(self) -> Callable[[], Sums]: ...

    @abstractmethod
    def _report(self, sums: Sums, scores: Scores) -> None: ...

    def _add(self, total: Sums, more: Sums) -> None:
        try:
            add_sums(total, more)
        except InputError as error:
            raise self._node.spec.error(str(error)) from None


class _OfMetric(_Summed):
    def __init__(self, net: Executor, node: Node, metric: Metric) -> None:
        super().__init__(net, node)
        self._metric, self.replaces = metric, node.tops

    def _sums_later(self) -> Callable[[], Sums]:
        sums = self._metric._latest
        return lambda: sums

    def _report(self, sums: Sums, scores: Scores) -> None:
        metric, top = self._metric, self._node.tops[0].name

        def result() -> dict[str, float]:
            return figures_of(metric, sums)

        for key, figure in self._net.python_layers[self._node].call(result).items():
            scores.results[f"{top}/{key}" if key else result_name(top)] = figure
            scores.outputs.append(Output(f"{top}/{key}" if key else top, 0, [figure]))
        if isinstance(metric, Confusion) and metric.options.per_class:
            counts = sums["counts"]
            names = class_names(self._net, self._node.bottoms[1], counts.shape[1])
            occurring = set(np.flatnonzero(counts.any(axis=0)).tolist())
            for key, figures in class_figures(counts).items():
                for label in sorted(occurring - {metric.options.ignore_label}):
                    scores.by_class[f"{top}/{key}/{names[label]}"] = float(figures[label])


class _AccuracyByClass(_Summed):
    """It is over that class's labels, since many a batch has none of them."""

    def _sums_later(self) -> Callable[[], Sums]:
        node = self._node
        assert isinstance(node.layer, Accuracy)
        ignored = node.layer.ignore_label
        read_shares = read_later(self._net, node.tops[1])
        read_labels = read_later(self._net, node.bottoms[1])

        def sums() -> Sums:
            labels, shares = np.trunc(read_labels()), read_shares()
            labels = labels[(labels >= 0) & (labels < len(shares)) & (labels != ignored)]
            members = np.bincount(labels.astype(np.intp), minlength=len(shares))
            return {"hits": np.rint(shares * members), "labels": members}

        return sums

    def _report(self, sums: Sums, scores: Scores) -> None:
        top, shares = self._node.tops[1], (sums["hits"] / np.maximum(sums["labels"], 1)).tolist()
        names = class_names(self._net, self._node.bottoms[1], len(shares))
        for label in np.flatnonzero(sums["labels"]).tolist():
            scores.by_class[f"{top.name}/{names[label]}"] = shares[label]
        # Caffe's log has Caffe's plain mean over the batches, where there is one.
        if all(output.name != top.name for output in scores.outputs):
            scores.outputs.append(Output(top.name, 0, shares))


class _Pixels(_Summed):
    """A pass's hits, labels and predictions lead the SegAccuracy's state."""

    def __init__(self, net: Executor, node: Node) -> None:
        super().__init__(net, node)
        self.replaces, self._classes = node.tops, net.built_shapes[node.bottoms[0]][1]

    def _sums_later(self) -> Callable[[], Sums]:
        assert self._node.state is not None
        read = read_later(self._net, self._node.state)
        return lambda: {"counts": read()[: 3 * self._classes].reshape(3, -1).astype(np.float64)}

    def _report(self, sums: Sums, scores: Scores) -> None:
        top, figures = self._node.tops[0].name, SegAccuracy.of_counts(sums["counts"])
        keys = (f"{top}/{each}" for each in SegAccuracy.metrics)
        scores.results.update(zip(keys, figures, strict=True))
        scores.outputs.append(Output(top, 0, figures))


def summed_totals(net: Executor) -> Iterator[Total]:
    graph = net.graph
    yield from metric_totals(net)
    for node in accuracies_by_class(graph):
        if net.built_shapes[node.tops[1]] != (1,):
            yield _AccuracyByClass(net, node)
    for node in graph.nodes:
        if isinstance(node.layer, SegAccuracy) and node.tops[0] in graph.outputs:
            yield _Pixels(net, node)


def metric_totals(net: Executor) -> list[Total]:
    return [_OfMetric(net, node, metric) for node, metric in metrics_of(net).items()]


def accuracies_by_class(graph: Graph) -> list[Node]:
    """The Accuracy layers whose second top is an output."""
    return [
        node
        for node in graph.nodes
        if isinstance(node.layer, Accuracy) and node.tops[1:] and node.tops[1] in graph.outputs
    ]


def metrics_of(net: Executor) -> dict[Node, Metric]:
    """In a job, a metric's top has no value for a single pass, so nothing may depend on it."""
    layers = {node: layer.instance for node, layer in net.python_layers.items()}
    metrics = {node: layer for node, layer in layers.items() if isinstance(layer, Metric)}
    for node in metrics:
        if any(node.loss_weights):
            raise node.spec.error("a metric has no gradient; remove its loss_weight", "loss_weight")
        for reader in net.graph.nodes:
            if node.tops[0] in reader.bottoms:
                raise reader.spec.error(
                    f'"{node.tops[0].name}" is a metric, which has a value only once an evaluation '
                    "is over; remove this bottom",
                    "bottom",
                )
    return metrics


@contextmanager
def summing(net: Executor) -> Iterator[None]:
    """Meanwhile no metric works out a result for one batch, in which it might divide by zero."""
    metrics = metrics_of(net).values()
    for metric in metrics:
        metric._mode = "summed"
    try:
        yield
    finally:
        for metric in metrics:
            metric._mode = "alone"


def idle_metrics(net: Executor) -> None:
    """For a train net."""
    for metric in metrics_of(net).values():
        metric._mode = "idle"
