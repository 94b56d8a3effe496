"""A detector's mean average precision, from the rows that SSD's DetectionEvaluate gives."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from grouphead.backends.base import HostArray
from grouphead.compiler.graph import Graph
from grouphead.data.batches import Turn
from grouphead.errors import InputError
from grouphead.ir.wiring import Value
from grouphead.runtime.executor import Executor
from grouphead.runtime.python.detections import DetectionOutput
from grouphead.runtime.python.metric import Sums
from grouphead.spec.job import JobSpec
from grouphead.spec.solver import SolverSpec
from grouphead.training.results import Output, Scores
from grouphead.training.totals.base import Total
from grouphead.training.totals.detection_files import DetectionFiles


class _Rows(Total):
    """Keeps each pass's rows, in an order that decides between equal scores."""

    def __init__(self, read: Callable[[], HostArray]) -> None:
        self._read = read
        self._passes: list[HostArray] = []

    def clear(self) -> None:
        self._passes = []

    def add_later(self, turn: Turn) -> Callable[[], None]:
        rows = self._read()
        return lambda: self._passes.append(rows)

    def part(self) -> Sums:
        return {"rows": np.concatenate([np.empty(0), *self._passes], axis=None, dtype=np.float32)}


class _Precision(_Rows):
    def __init__(self, net: Executor, value: Value, solver: SolverSpec) -> None:
        super().__init__(lambda: net.slots[value].get_data().copy())
        self.replaces, self._name, self._solver = [value], value.name, solver

    def finish(self, parts: Sequence[Sums], scores: Scores, rank: int) -> None:
        rows = np.concatenate([part["rows"] for part in parts]).reshape(-1, 5)
        precisions = average_precisions(rows, self._solver.ap_version)
        scores.results[self._name] = mean = mean_of(precisions)
        scores.outputs.append(Output(self._name, 0, [mean]))
        for label, each in precisions.items() if self._solver.show_per_class_result else ():
            scores.by_class[f"{self._name}/{label}"] = each
            scores.remarks.append(f"class{label}: {each:g}")


class _Saved(_Rows):
    def __init__(self, files: DetectionFiles) -> None:
        super().__init__(files.latest)
        self._files = files

    def finish(self, parts: Sequence[Sums], scores: Scores, rank: int) -> None:
        if rank == 0:
            self._files.write(np.concatenate([part["rows"] for part in parts]))


def detection_totals(net: Executor, job: JobSpec) -> Iterator[Total]:
    """With `eval_type: detection`, any layer may give a DetectionEvaluate's rows."""
    is_asked = job.solver.eval_type == "detection"
    values = [
        value
        for value in net.graph.outputs
        if marks_detections(net.graph, value)
        or (is_asked and net.built_shapes[value][:2] + net.built_shapes[value][3:] == (1, 1, 5))
    ]
    if is_asked and not values:
        raise InputError(
            'eval_type is "detection", but no output of the test net is a DetectionEvaluate '
            "layer's; add one",
            job.origin.locate("solver", "eval_type"),
        )
    yield from (_Precision(net, value, job.solver) for value in values)
    for node, layer in net.python_layers.items():
        if isinstance(layer.instance, DetectionOutput) and layer.instance.saving:
            yield _Saved(DetectionFiles(layer.instance, node.spec))


def marks_detections(graph: Graph, value: Value) -> bool:
    return graph.nodes[value.producer].spec.type.lower() == "detectionevaluate"


def mean_of(precisions: Mapping[int, float]) -> float:
    return sum(precisions.values()) / max(len(precisions), 1)


def average_precisions(rows: HostArray, version: str) -> dict[int, float]:
    """By class. As in the fork, a class with no true box has 0."""
    totals, found = rows[rows[:, 0] == -1], rows[(rows[:, 0] != -1) & rows[:, 3:].any(axis=1)]
    found = found[np.argsort(-found[:, 2], kind="stable")]
    return {
        int(label): _average_precision(
            found[found[:, 1] == label, 3] == 1,
            int(totals[totals[:, 1] == label, 2].sum(dtype=np.float64)),
            version,
        )
        for label in np.unique(totals[:, 1])
    }


def _average_precision(is_right: HostArray, boxes: int, version: str) -> float:
    if not boxes:
        return 0
    hits = np.cumsum(is_right)
    precision = hits / np.arange(1, len(hits) + 1)
    if version == "11point":
        # The fork's recall is a float32, in which 7 of 10 falls just short of 0.7.
        recall = (hits / boxes).astype(np.float32).astype(np.float64)
        return float(np.mean([precision[recall >= at / 10].max(initial=0) for at in range(11)]))
    if version == "MaxIntegral":
        precision = np.maximum.accumulate(precision[::-1])[::-1]
    return float(precision[is_right].sum() / boxes)
