"""The charts of one job or of several, and the picture of a net."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from markupsafe import Markup

from grouphead.runs.report.charts import HEIGHT, WIDTH, chart_of_curves
from grouphead_service.files.series import SPEED
from grouphead_service.status import MetricSeries
from grouphead_service.tasks import give_way
from grouphead_service.web.visits import TEMPLATES

COLORS = 12
"""The style sheet has the classes c0 to c11."""

ROW_HEIGHT = 34
"""That of a row of the net's table, in the style sheet."""

_TITLES = {SPEED: "samples per second", "lr": "learning rate"}
_FIGURES = 22
_LANE_WIDTH = 12
_LANES = 8
_WIRING = ("name", "type", "bottom", "top", "include", "exclude")


@dataclass(frozen=True)
class Line:
    """`style` is its CSS class."""

    style: str
    label: str
    series: MetricSeries


@dataclass(frozen=True)
class Figures:
    drawn: list[Markup]
    left_out: int


async def job_figures(series: Sequence[MetricSeries], wants_all: bool) -> Figures:
    """A chart for each name, with its training and test curves together."""
    lines: dict[str, list[Line]] = {}
    for each in _in_order(series):
        lines.setdefault(_TITLES.get(each.name, each.name), []).append(
            Line(each.phase, each.phase, each)
        )
    return await _figures(lines, wants_all, has_legend=True)


async def shared_figures(
    runs: Sequence[tuple[str, Sequence[MetricSeries]]], wants_all: bool
) -> Figures:
    """A chart for each name and phase. A run has a label, and the color of its place."""
    places = {each: place for place, (_, series) in enumerate(runs) for each in series}
    lines: dict[str, list[Line]] = {}
    for each in _in_order(places):
        title, place = _TITLES.get(each.name, f"{each.phase} {each.name}"), places[each]
        lines.setdefault(title, []).append(Line(f"c{place % COLORS}", runs[place][0], each))
    return await _figures(lines, wants_all, has_legend=False)


def _in_order(series: Iterable[MetricSeries]) -> list[MetricSeries]:
    shown = (each for each in series if (each.name, each.phase) != ("lr", "test"))
    return sorted(shown, key=lambda each: (each.name != "loss", each.name in _TITLES))


async def _figures(
    lines: Mapping[str, Sequence[Line]], wants_all: bool, has_legend: bool
) -> Figures:
    """They share their steps, which end with the data, so that a long job's start can be seen."""
    last_step = max((line.series.last_step for own in lines.values() for line in own), default=0)
    figures = []
    for place, (title, own) in enumerate(lines.items()):
        if wants_all or place < _FIGURES or own[0].series.name in _TITLES:
            figures.append(_figure(title, tuple(own), last_step, has_legend))
            await give_way()
    return Figures(figures, len(lines) - len(figures))


@lru_cache(512)
def _figure(title: str, lines: tuple[Line, ...], last_step: int, has_legend: bool) -> Markup:
    """A series is a new object only once its file has grown, so most visits draw nothing."""
    curves = [(line.style, line.series.curve) for line in lines]
    chart = chart_of_curves(title, curves, last_step, from_zero=lines[0].series.name in _TITLES)
    values = {
        "chart": chart,
        "lines": lines,
        "has_legend": has_legend,
        "not_finite": sum(line.series.not_finite for line in lines),
        "points": json.dumps([_points(line) for line in lines], separators=(",", ":")),
    }
    return Markup(TEMPLATES.get_template("figure.html").render(values, width=WIDTH, height=HEIGHT))


def _points(line: Line) -> dict[str, Any]:
    """For the script, which shows the values under the pointer."""
    curve = line.series.curve
    values = [float(f"{value:.4g}") if abs(value) < 1e300 else None for value in curve.mean]
    steps = [round(step) for step in curve.steps]
    return {"style": line.style, "label": line.label, "steps": steps, "values": values}


@dataclass(frozen=True)
class LayerRow:
    name: str
    type: str
    bottoms: list[str]
    tops: list[str]
    phases: list[str]
    options: Mapping[str, Any]


@dataclass(frozen=True)
class NetPicture:
    """Layers from top to bottom, at `x`. `paths` join each to those whose tops it reads."""

    layers: list[LayerRow]
    paths: list[str]
    x: int
    row_height: int = ROW_HEIGHT


def net_picture(job: Mapping[str, Any]) -> NetPicture:
    net = job.get("net")
    listed = _listed(net.get("layers")) if isinstance(net, Mapping) else []
    layers = [_layer_row(each) for each in listed if isinstance(each, Mapping)]
    free_from, lanes = [0] * _LANES, []
    for first, last in sorted(set(_edges(layers)), key=lambda edge: (edge[1], -edge[0])):
        lane = 0
        if last > first + 1:
            lane = next((i for i in range(1, _LANES) if free_from[i] <= first), _LANES - 1)
            free_from[lane] = last
        lanes.append((first, last, lane))
    x = _LANE_WIDTH * (1 + max((lane for *_, lane in lanes), default=0))
    return NetPicture(layers, [_path(x, *each) for each in lanes], x)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _layer_row(layer: Mapping[str, Any]) -> LayerRow:
    rules = [rule for rule in _listed(layer.get("include")) if isinstance(rule, Mapping)]
    return LayerRow(
        str(layer.get("name", "")),
        str(layer.get("type", "")),
        [*map(str, _listed(layer.get("bottom")))],
        [*map(str, _listed(layer.get("top")))],
        [str(rule["phase"]) for rule in rules if "phase" in rule],
        {key: value for key, value in layer.items() if key not in _WIRING},
    )


def _edges(layers: Sequence[LayerRow]) -> Iterator[tuple[int, int]]:
    writers: dict[str, int] = {}
    for index, layer in enumerate(layers):
        yield from ((writers[blob], index) for blob in layer.bottoms if blob in writers)
        writers |= dict.fromkeys(layer.tops, index)


def _path(x: int, first: int, last: int, lane: int) -> str:
    top, end = (math.floor((row + 0.5) * ROW_HEIGHT) for row in (first, last))
    side, bend = x - lane * _LANE_WIDTH, ROW_HEIGHT // 2
    return f"M{x},{top}Q{side},{top} {side},{top + bend}V{end - bend}Q{side},{end} {x},{end}"
