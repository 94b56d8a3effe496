"""What a step or an evaluation reports: the loss, and the net's scalar outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from grouphead.ir.wiring import Value
from grouphead.runtime.executor import Executor
from grouphead.runtime.python.metric import Metric
from grouphead.training.totals.matrix import Matrix

_COLUMNS = ("step", "phase", "time", "lr", "loss")
"""The names that a row of metrics has for itself."""


class Signal(IntEnum):
    """What one rank can tell all with a step. It travels with the outputs, and so costs nothing."""

    PAUSE = 0
    """It wants to stop or to save."""
    STARVED = 1
    """It has found that it waits for data."""


@dataclass(frozen=True)
class StepResult:
    """`step` counts the finished steps, this one included. `signals` are those of any rank."""

    step: int
    rate: float
    loss: float
    results: dict[str, float]
    signals: set[Signal]


@dataclass(frozen=True)
class Output:
    name: str
    loss_weight: float
    values: Sequence[float]


@dataclass
class Scores:
    """`results` has the loss, the scalar outputs and the metrics by name, and `by_class` the
    figures of single classes. `outputs` are all that Caffe's log lists."""

    results: dict[str, float]
    outputs: list[Output]
    by_class: dict[str, float] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    """Lines that come before the outputs in Caffe's log."""
    matrix: Matrix | None = None


class Outputs:
    """`values` are the blobs to watch: the losses first, and then the other scalar outputs."""

    def __init__(self, net: Executor) -> None:
        self._losses = net.losses
        layers = net.python_layers.items()
        metrics = {node.tops[0] for node, layer in layers if isinstance(layer.instance, Metric)}
        self._scalars = [
            value
            for value in net.graph.outputs
            if math.prod(net.built_shapes[value]) == 1
            and value not in (*net.graph.inputs, *metrics)
        ]
        self.values: Sequence[Value] = list(dict.fromkeys([*self._losses, *self._scalars]))

    def by_name(self, means: Sequence[float]) -> dict[str, float]:
        """From the mean of each of `values`. An output with a column's name gets a prefix."""
        mean_of = dict(zip(self.values, means, strict=True))
        results = {}
        if self._losses:
            results["loss"] = sum(weight * mean_of[v] for v, weight in self._losses.items())
        return results | {self._key(value): mean_of[value] for value in self._scalars}

    def scalars(self, results: Mapping[str, float]) -> list[Output]:
        """The scalar outputs under their own names, from what `by_name` gave."""
        return [
            Output(value.name, self._losses.get(value, 0), [results[self._key(value)]])
            for value in self._scalars
        ]

    def _key(self, value: Value) -> str:
        is_the_loss = value.name == "loss" and self._losses in ({}, {value: 1})
        return value.name if is_the_loss else result_name(value.name)


def result_name(output: str) -> str:
    return f"output/{output}" if output in _COLUMNS else output
