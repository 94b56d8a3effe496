"""Evaluates stored weights, with no train net: in this process, or as a job's ranks."""

import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from grouphead.backends.base import Numerics
from grouphead.backends.selection import open_backend
from grouphead.comm.base import Communicator
from grouphead.errors import InputError
from grouphead.formats.atomic import publish
from grouphead.runs.record import review_weights
from grouphead.spec.job import JobSpec
from grouphead.spec.net import Phase
from grouphead.training.evaluation import open_evaluation
from grouphead.training.preparation import prepare, require_fed_inputs, starting_weights
from grouphead.training.totals.matrix import Matrix

REQUEST = ".evaluate-only"
"""Ranks that find this file in their folder only evaluate the job in it. Rank 0 then replaces it
with the results."""

_MOST_CLASSES = 4096


@dataclass(frozen=True)
class EvaluationResult:
    """`results` are the test outputs, named as in metrics.jsonl. The rest is of a classifier."""

    results: Mapping[str, float]
    _matrix: Matrix | None

    @property
    def classes(self) -> Sequence[str]:
        """Their names, or else their numbers."""
        return self._matrix.classes if self._matrix else []

    @property
    def confusion(self) -> NDArray[np.int64] | None:
        """A row for each true class and a column for each choice, unless there are over 4,096."""
        if self._matrix is None or len(self.classes) > _MOST_CLASSES:
            return None
        return self._matrix.among(range(len(self.classes)))[:, :-1]

    @property
    def by_class(self) -> dict[str, dict[str, float]]:
        """`count`, `precision`, `recall`, `f1` and `iou` of each class that occurs."""
        keys = ("count", "precision", "recall", "f1", "iou")
        rows = self._matrix.by_class() if self._matrix else []
        return {row.name: dict(zip(keys, row[1:], strict=True)) for row in rows}

    def _encoded(self) -> bytes:
        return json.dumps([self.results, self._matrix and self._matrix.to_json()]).encode()

    @classmethod
    def _decoded(cls, content: bytes) -> Self:
        results, matrix = json.loads(content)
        return cls(results, matrix and Matrix.from_json(matrix))


class Tester:
    """To a rank it looks like a `Trainer` that has no step to take."""

    step = 0
    loss = None
    best = None
    data_summary = ""

    def __init__(self, job: JobSpec, device: str, folder: Path | None = None) -> None:
        self._folder, self.backend, self.solver = folder, open_backend(device), job.solver
        self.test_passes = 0
        self.test_results: dict[str, float] = {}
        self.found: EvaluationResult | None = None
        with self.backend.activate():
            self.backend.set_numerics(Numerics(job.precision, job.deterministic))
            weights, self._evaluations = starting_weights(job), []
            for index in range(job.num_test_nets):
                require_fed_inputs(test := prepare(job, Phase.TEST, index, traces=True))
                each = open_evaluation(job, index, test, self.backend, weights, reviews="pixels")
                self._evaluations.append(each)
                if not index and test.data:
                    review_weights(job, None, test.data.shards.source)
        first = self._evaluations[0].net
        first.weight_report.require_a_match(job.origin.locate("weights"))
        if fresh := first.weight_report.fresh:
            logging.getLogger("grouphead").warning(
                f"there are no weights for {', '.join(fresh)}, so they are untrained"
            )
        self.parameter_hash = first.parameters.table.digest()

    def run(self, communicator: Communicator, should_stop: Callable[[], bool], *_: Any) -> bool:
        """False if it was stopped."""

        def gives_up() -> bool:
            self.test_passes += 1
            return should_stop()

        results, matrix = dict[str, float](), None
        for index, evaluation in enumerate(self._evaluations):
            if not evaluation.passes:
                continue
            with self.backend.activate():
                scores = evaluation.run(0, communicator, gives_up)
            if scores is None:
                return False
            prefix, matrix = f"net{index}/" if index else "", matrix or scores.matrix
            results |= {prefix + k: v for k, v in (scores.results | scores.by_class).items()}
        if not (results or matrix):
            raise InputError("the test net has no output of one number; add an Accuracy or a loss")
        if any(map(math.isnan, results.values())):
            logging.getLogger("grouphead").warning(
                "a result is NaN; check the weights and the data"
            )
        self.found = EvaluationResult(results, matrix)
        if self._folder is not None and communicator.rank == 0:
            publish(self._folder / REQUEST, self.found._encoded())
        return True

    def await_checkpoint(self) -> None:
        """It writes none."""


def requested_tester(folder: Path, device: str) -> Tester | None:
    if not (folder / REQUEST).is_file():
        return None
    return Tester(JobSpec.from_wire((folder / REQUEST).read_text(encoding="utf-8")), device, folder)
