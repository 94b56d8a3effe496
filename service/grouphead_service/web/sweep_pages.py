"""A cluster's sweeps: their list, and each one's trials in a table and in plots."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from grouphead.runs.report.charts import HEIGHT, WIDTH, ChartAxis
from grouphead_service.auth.tokens import Caller
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.coordinator.sweep_actions import SweepActions
from grouphead_service.sweep_status import SweepStatus, TrialStatus
from grouphead_service.web.visits import Page, Visit, go_to

_RECENT = 3
_ROWS = 100
_PLOTS = 12
_COMPARED = 6
_LOGARITHMIC_RATIO = 20
_LABEL_CHARACTERS = 48
"""For all the labels of one axis together."""


@dataclass(frozen=True)
class Plot:
    """The metric against one parameter. Labels and dots are at their places in pixels."""

    key: str
    x: list[tuple[float, str]]
    y: list[tuple[float, str]]
    is_x_logarithmic: bool
    is_y_logarithmic: bool
    dots: list[tuple[float, float, TrialStatus]]


class SweepPages:
    def __init__(self, coordinator: Coordinator) -> None:
        self._actions = SweepActions(coordinator)

    def pages(self) -> list[Page]:
        return [
            Page("/sweeps", self._list),
            Page("/sweeps/{job}", self._sweep),
            Page("/sweeps/{job}/cancel", self._cancel, "POST"),
            Page("/sweeps/{job}/delete", self._delete, "POST"),
        ]

    async def recent(self, caller: Caller) -> Sequence[SweepStatus]:
        """For the front page."""
        return (await self._actions.sweep_page(caller, "", "", _RECENT))[0]

    async def _list(self, visit: Visit) -> Response:
        sweeps, after = await self._actions.sweep_page(visit.caller, "", visit.query("after"))
        is_later = bool(visit.query("after"))
        return await visit.page("sweeps.html", sweeps=sweeps, after=after, is_later=is_later)

    async def _sweep(self, visit: Visit) -> Response:
        sweep = self._actions.sweep(visit.caller, visit.job_id)
        keys = [*dict.fromkeys(key for trial in sweep.trials for key in trial.parameters)]
        return await visit.page(
            "sweep.html",
            sweep=sweep,
            keys=keys,
            trials=sweep.trials if visit.query("all") else sweep.trials[:_ROWS],
            compared="&".join(f"id={trial.job.id}" for trial in sweep.trials[:_COMPARED]),
            plots=plots(sweep.trials, keys),
            owns=visit.caller.owns(sweep),
            width=WIDTH,
            height=HEIGHT,
        )

    async def _cancel(self, visit: Visit) -> Response:
        force = bool(visit.field("force"))
        sweep = await self._actions.cancel_sweep(visit.caller, visit.job_id, force)
        return go_to(f"/sweeps/{sweep.id}")

    async def _delete(self, visit: Visit) -> Response:
        await self._actions.delete_sweep(visit.caller, visit.job_id)
        return go_to("/sweeps")


def plots(trials: Sequence[TrialStatus], keys: Sequence[str]) -> list[Plot]:
    """For the keys that vary. Their axes span all trials, and so stay put as results come in."""
    drawn = [(t, t.value) for t in reversed(trials) if t.value is not None and _is_number(t.value)]
    if not drawn:
        return []
    y = _axis([value for _, value in drawn], HEIGHT)
    heights = (HEIGHT - y.place([value for _, value in drawn])).round(1).tolist()
    found: list[Plot] = []
    for key in keys:
        values = {_text(t.parameters.get(key)): t.parameters.get(key) for t in trials}
        if len(values) < 2 or len(found) == _PLOTS:
            continue
        labels, places, is_logarithmic = _spread(values)
        dots = [
            (places[_text(trial.parameters.get(key))], height, trial)
            for (trial, _), height in zip(drawn, heights, strict=True)
        ]
        found.append(Plot(key, labels, y.labels, is_logarithmic, y.is_logarithmic, dots))
    return found


def _spread(values: dict[str, Any]) -> tuple[list[tuple[float, str]], dict[str, float], bool]:
    """An axis's labels, each value's place by its text, and whether it is logarithmic."""
    numbers = list(values.values())
    are_numbers = all(map(_is_number, numbers))
    # A few listed values, such as 0, 1e-4 and 1e-2, read best evenly spaced and by name.
    if are_numbers and len(numbers) > 4:
        x, numbers = _axis(numbers, WIDTH), list(map(float, numbers))
        places = dict(zip(values, x.place(numbers).round(1).tolist(), strict=True))
        return x.labels, places, x.is_logarithmic
    texts = sorted(values, key=values.__getitem__ if are_numbers else str)
    places = {text: round((i + 0.5) * WIDTH / len(texts), 1) for i, text in enumerate(texts)}
    named = texts[:: math.ceil(len(texts) / 8)]
    room = _LABEL_CHARACTERS // len(named)
    return [(places[x], x if len(x) <= room else f"…{x[1 - room :]}") for x in named], places, False


def _axis(values: Sequence[float], pixels: int) -> ChartAxis:
    low, high = float(min(values)), float(max(values))
    if low > 0 and high > _LOGARITHMIC_RATIO * low and not _is_even(values):
        return ChartAxis.logarithmic(low, high, pixels)
    is_whole = all(isinstance(each, int) for each in values)
    return ChartAxis.linear(low, high, pixels, least_step=int(is_whole))


def _is_even(values: Sequence[float]) -> bool:
    """Whether the median is nearer the middle of a linear axis than of a logarithmic one."""
    low, median, high = min(values), sorted(values)[(len(values) - 1) // 2], max(values)
    linear, logarithmic = (median - low) / (high - low), math.log(median / low, high / low)
    return abs(linear - 0.5) < abs(logarithmic - 0.5)


def _is_number(value: object) -> bool:
    """Beyond these bounds, an axis's arithmetic would overflow."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return not value or 1e-99 < abs(value) < 1e99


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
