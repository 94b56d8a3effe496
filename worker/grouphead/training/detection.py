"""A detector's mean average precision, from the rows that SSD's DetectionEvaluate gives."""

from collections.abc import Mapping, Sequence

import numpy as np

from grouphead.backends.base import Backend, HostArray
from grouphead.comm.base import Communicator, all_gather
from grouphead.compiler.graph import Graph
from grouphead.errors import InputError
from grouphead.ir.wiring import Value
from grouphead.runtime.executor import Executor
from grouphead.runtime.python.detections import DetectionOutput
from grouphead.spec.job import JobSpec
from grouphead.training.detection_files import DetectionFiles
from grouphead.training.results import Output, Scores


class Detections:
    """Keeps an evaluation's rows of each of `values`, since a precision is no mean over passes.

    With `eval_type: detection`, any layer may give such rows.
    """

    def __init__(self, net: Executor, job: JobSpec) -> None:
        self._net, self._solver = net, job.solver
        is_asked = job.solver.eval_type == "detection"
        self.values = [
            value
            for value in net.graph.outputs
            if marks_detections(net.graph, value)
            or (is_asked and net.built_shapes[value][:2] + net.built_shapes[value][3:] == (1, 1, 5))
        ]
        if is_asked and not self.values:
            raise InputError(
                'eval_type is "detection", but no output of the test net is a DetectionEvaluate '
                "layer's; add one",
                job.origin.locate("solver", "eval_type"),
            )
        self._passes: dict[Value, list[HostArray]] = {}
        self._files = [
            DetectionFiles(layer.instance, node.spec)
            for node, layer in net.python_layers.items()
            if isinstance(layer.instance, DetectionOutput) and layer.instance.saving
        ]

    def clear(self) -> None:
        self._passes = {value: [] for value in self.values}
        for files in self._files:
            files.passes.clear()

    def add_pass(self) -> None:
        for value, passes in self._passes.items():
            passes.append(self._net.slots[value].get_data().copy())
        for files in self._files:
            files.add_pass()

    def added_to(self, scores: Scores, communicator: Communicator) -> Scores:
        """All workers call it."""
        results, by_class = dict(scores.results), dict(scores.by_class)
        outputs, remarks = list(scores.outputs), list(scores.remarks)
        for value, passes in self._passes.items():
            rows = _gather(passes, communicator, self._net.backend).reshape(-1, 5)
            precisions = average_precisions(rows, self._solver.ap_version)
            results[value.name] = mean = mean_of(precisions)
            outputs.append(Output(value.name, 0, [mean]))
            for label, each in precisions.items() if self._solver.show_per_class_result else ():
                by_class[f"{value.name}/{label}"] = each
                remarks.append(f"class{label}: {each:g}")
        for files in self._files:
            rows = _gather(files.passes, communicator, self._net.backend)
            if communicator.rank == 0:
                files.write(rows)
        return Scores(results, by_class, sorted(outputs, key=lambda each: each.name), remarks)


def marks_detections(graph: Graph, value: Value) -> bool:
    return graph.nodes[value.producer].spec.type.lower() == "detectionevaluate"


def mean_of(precisions: Mapping[int, float]) -> float:
    return sum(precisions.values()) / max(len(precisions), 1)


def _gather(passes: Sequence[HostArray], communicator: Communicator, backend: Backend) -> HostArray:
    """All workers' rows, in the order of their passes, which decides between equal scores."""
    own = np.concatenate([np.empty(0), *passes], axis=None, dtype=np.float32).tobytes()
    sizes = [*map(int.from_bytes, all_gather(len(own).to_bytes(8), communicator, backend))]
    gathered = all_gather(own.ljust(max(sizes)), communicator, backend)
    whole = b"".join(each[:size] for each, size in zip(gathered, sizes, strict=True))
    return np.frombuffer(whole, np.float32)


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
