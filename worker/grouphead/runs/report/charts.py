"""From curves to the coordinates of an SVG chart."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from grouphead.runs.curves import Curve, Series

WIDTH, HEIGHT = 400, 200

Floats = NDArray[np.float64]

_MAX_DOTS = 40
_MAX_TICKS = 6
_LOGARITHMIC_RATIO = 100


@dataclass(frozen=True)
class ChartAxis:
    """Round `ticks` that enclose the data, spread evenly over so many `pixels`."""

    ticks: Floats
    pixels: int
    is_logarithmic: bool = False

    @classmethod
    def linear(cls, low: float, high: float, pixels: int, least_step: float = 0) -> Self:
        if high - low <= 1e-6 * abs(high):
            low, high = sorted((0, min(2 * high or 1, 1) if high <= 1 else 2 * high))
        rough = (high - low) / (_MAX_TICKS - 1)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = max(least_step, next(unit * each for each in (1, 2, 5, 10) if unit * each >= rough))
        # A rounding error must not add a tick.
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls(np.arange(first, last + 1, dtype=np.float64) * step, pixels)

    @classmethod
    def logarithmic(cls, low: float, high: float, pixels: int) -> Self:
        powers = cls.linear(math.log10(low), math.log10(high), pixels, least_step=1).ticks
        return cls(10.0**powers, pixels, is_logarithmic=True)

    def place(self, values: ArrayLike) -> Floats:
        scale = np.log10 if self.is_logarithmic else np.asarray
        first, last = scale(self.ticks[[0, -1]])
        return np.asarray((scale(values) - first) / (last - first) * self.pixels)

    @property
    def labels(self) -> list[tuple[float, str]]:
        places = self.place(self.ticks).round(1).tolist()
        return list(zip(places, map(_tick_text, self.ticks), strict=True))


@dataclass(frozen=True)
class ChartLine:
    """SVG paths, and dots as x, y, step and value. The `band` spans the rows behind each point."""

    style: str
    path: str
    band: str
    dots: list[tuple[float, float, int, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    x: ChartAxis
    y: ChartAxis
    lines: list[ChartLine]
    not_finite: int = 0


def chart(title: str, by_phase: Mapping[str, Series], last_step: int, *, from_zero: bool) -> Chart:
    curves = [(phase, Curve.of(series)) for phase, series in by_phase.items()]
    not_finite = sum(int((~np.isfinite(each.values)).sum()) for each in by_phase.values())
    drawn = chart_of_curves(title, curves, last_step, from_zero=from_zero)
    return replace(drawn, not_finite=not_finite)


def chart_of_curves(
    title: str, curves: Sequence[tuple[str, Curve]], last_step: int, *, from_zero: bool
) -> Chart:
    """Each curve comes with the CSS class of its line."""
    values = _drawable(np.concatenate([each for _, c in curves for each in (c.low, c.high)]))
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
    if from_zero:
        y = ChartAxis.linear(min(low, 0), high, HEIGHT)
    elif 0 < low * _LOGARITHMIC_RATIO < high:
        y = ChartAxis.logarithmic(low, high, HEIGHT)
    else:
        y = ChartAxis.linear(low, high, HEIGHT)
    x = ChartAxis.linear(0, last_step, WIDTH, least_step=1)
    return Chart(title, x, y, [_line(style, curve, x, y) for style, curve in curves])


def _drawable(values: ArrayLike) -> Floats:
    """At float64's own ends, an axis's arithmetic would overflow."""
    values = np.clip(np.asarray(values, np.float64), -1e150, 1e150)
    return np.where(np.abs(values) < 1e-150, 0, values)


def _line(style: str, curve: Curve, x: ChartAxis, y: ChartAxis) -> ChartLine:
    xs, heights = x.place(curve.steps).round(1), _drawable([curve.mean, curve.low, curve.high])
    ys, lows, highs = (HEIGHT - y.place(heights)).round(1)
    drawn = np.flatnonzero(np.isfinite(ys))
    path, band, dots = [], [], []
    # The line breaks where a value is missing.
    for run in np.split(drawn, np.flatnonzero(np.diff(drawn) > 1) + 1) if drawn.size else ():
        path.append(f"M{_points(xs[run], ys[run])}")
        if (lows[run] != highs[run]).any():
            back = run[::-1]
            band.append(f"M{_points(xs[run], lows[run])} {_points(xs[back], highs[back])}Z")
        if run.size == 1 or xs.size <= _MAX_DOTS:
            dots += [(xs[i], ys[i], round(curve.steps[i]), curve.mean[i]) for i in run]
    return ChartLine(style, "".join(path), "".join(band), dots)


def _points(xs: Floats, ys: Floats) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in zip(xs.tolist(), ys.tolist(), strict=True))


def _tick_text(value: float) -> str:
    for suffix, size in (("M", 1e6), ("k", 1e3)):
        if size <= abs(value) < 1e9:
            return f"{value / size:.7g}{suffix}"
    return f"{value:.7g}"
