"""From the rows of metrics.jsonl, however many, to curves of a few hundred points.

The coordinator and `grouphead status` draw on it too, so it loads no library.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

_MAX_POINTS = 400


def spread(length: int, points: int = _MAX_POINTS) -> range:
    """Cuts `length` into at most `points` equal stretches, and gives where each starts."""
    return range(0, length, math.ceil(length / points) or 1)


@dataclass(frozen=True)
class Series:
    """Each row's step and value. A value that was not finite is NaN."""

    steps: Sequence[float]
    values: Sequence[float]

    def rate(self, batch_size: int) -> "Series":
        """Of a series of times: the samples per second since the row before."""
        steps, rates = array("d"), array("d")
        for row in range(1, len(self.steps)):
            if (seconds := self.values[row] - self.values[row - 1]) > 0:
                steps.append(self.steps[row])
                rates.append((self.steps[row] - self.steps[row - 1]) * batch_size / seconds)
        return Series(steps, rates)


@dataclass(frozen=True)
class Curve:
    """Each point stands for neighbouring rows, and is NaN if none of those was finite."""

    steps: "array[float]"
    mean: "array[float]"
    low: "array[float]"
    high: "array[float]"

    @classmethod
    def of(cls, series: Series) -> Self:
        curve, starts = cls(*(array("d") for _ in range(4))), spread(len(series.steps))
        for start in starts:
            rows = slice(start, start + starts.step)
            values = [*filter(math.isfinite, series.values[rows])] or [math.nan]
            curve.steps.append(sum(steps := series.steps[rows]) / len(steps))
            curve.mean.append(sum(values) / len(values))
            curve.low.append(min(values))
            curve.high.append(max(values))
        return curve


def read_series(rows: Iterable[Mapping[str, Any]]) -> dict[str, dict[str, Series]]:
    """By name, and then by phase."""
    columns: defaultdict[tuple[str, str], tuple[array[float], array[float]]]
    columns = defaultdict(lambda: (array("d"), array("d")))
    for row in rows:
        step, phase = row["step"], "test" if row.get("phase") == "test" else "train"
        for name, value in row.items():
            if name != "step" and isinstance(value, float | int | None):
                steps, values = columns[name, phase]
                steps.append(step)
                values.append(value if value is not None and math.isfinite(value) else math.nan)
    series: dict[str, dict[str, Series]] = {}
    for (name, phase), column in columns.items():
        series.setdefault(name, {})[phase] = Series(*column)
    return series
