"""What a step or an evaluation reports: the loss, and the net's scalar outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from grouphead.ir.wiring import Value
from grouphead.runtime.executor import Executor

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


@dataclass(frozen=True)
class Scores:
    """`results` has the loss and the scalar outputs by name, and `by_class` each Accuracy layer's
    second top, as `top/class`. `outputs` are all that Caffe's log lists."""

    results: dict[str, float]
    by_class: dict[str, float]
    outputs: Sequence[Output]
    remarks: Sequence[str] = ()
    """Lines that come before the outputs in Caffe's log."""


class Outputs:
    """`values` are the blobs to watch: the losses first, and then the other scalar outputs."""

    def __init__(self, net: Executor) -> None:
        self._losses = net.losses
        self._scalars = [
            value
            for value in net.graph.outputs
            if math.prod(net.built_shapes[value]) == 1 and value not in net.graph.inputs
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
        return f"output/{value.name}" if value.name in _COLUMNS and not is_the_loss else value.name
