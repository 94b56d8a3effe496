"""A cluster's job as people see it: at one moment, or live with its loss curve drawn in text."""

import itertools
import math
import os
import sys
import time
from collections.abc import Mapping

from grouphead.runs.curves import spread
from grouphead.spec.units import format_duration
from grouphead_service.cli import output, results
from grouphead_service.client import Client
from grouphead_service.status import JobStatus, Progress, State

_EVENTS = 10
_WORKERS = 8
_CHART_ROWS = 10
_LIVE_POINTS = 512
_REFETCH_SECONDS = 5.0

_BRAILLE = 0x2800
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
"""The bit of each dot in a Braille character, by row and column."""

_LOG_RATIO = 20
"""A curve whose ends differ by more would be flat for most of its length on an even scale."""


def summary(status: JobStatus) -> list[str]:
    state = f"{status.state}, attempt {status.attempt}" if status.attempt else str(status.state)
    workers = [
        f"rank {each.rank}: {each.device} on {each.host}"
        + (f", pid {each.pid}" if each.pid else "")
        for each in status.workers[:_WORKERS]
    ]
    if len(status.workers) > _WORKERS:
        workers.append(f"and {len(status.workers) - _WORKERS} more")
    sections = {
        "job": [f"{status.id} ({status.name}) of {status.owner}, priority {status.priority}"],
        "state": [state],
        "sweep": [status.sweep_id + ", which stopped it" * status.halved] * bool(status.sweep_id),
        "queue": [f"place {status.waiting.place}"]
        if status.waiting and status.waiting.place
        else [],
        "waiting": [status.waiting.reason] if status.waiting else [],
        "tags": [", ".join(status.tags)] if status.tags else [],
        "time": _time_used(status),
        "progress": [_progress(status)],
        "test": [f"{name} {output.number(x)}" for name, x in status.progress.test.items()],
        "best": results.best_lines(status),
        "checkpoint": [] if status.checkpoint_step is None else [f"step {status.checkpoint_step}"],
        "workers": workers,
        "notes": [line for notice in status.notices for line in notice.splitlines()],
        "history": [
            f"{output.moment(each.time)}  {each.text}" for each in status.events[-_EVENTS:]
        ],
        "error": str(status.failure).splitlines() if status.failure else [],
    }
    return [
        f"{'' if index else name:<12}{' '.join(line.splitlines())}"
        for name, lines in sections.items()
        for index, line in enumerate(lines)
    ]


def loss_chart(losses: Mapping[int, float], width: int, encoding: str | None) -> list[str]:
    lines = chart(losses, width, _CHART_ROWS, plain="utf" not in (encoding or "").lower())
    return ["", *lines] if lines else []


def narrate(client: Client, job_id: str, timeout: float | None = None) -> JobStatus:
    """Tells on stderr what happens from now on, and gives the job once it has ended."""
    states = client.watch(job_id, timeout=timeout)
    status = first = next(states)
    if status.state.has_ended:
        return status
    told, reason = len(status.events) - 1, None
    with results.progress_display(status.max_iter, status.batch_size) as show:
        for status in itertools.chain([first], states):
            for event in status.events[told:]:
                output.say(event.text)
            if status.waiting and status.waiting.reason != reason:
                output.say(f"waiting: {status.waiting.reason}")
            told, reason = len(status.events), status.waiting and status.waiting.reason
            for notice in status.notices:
                output.notice(notice)
            show(status.progress)
    return status


def watch(client: Client, job_id: str) -> tuple[JobStatus, Mapping[int, float]]:
    """On a terminal it shows the summary and the loss curve, live. Gives the last of both."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        status = narrate(client, job_id)
        return status, client.losses(status.id)
    from rich import console, live, text

    terminal, curve = console.Console(stderr=True), _LiveLosses(client)
    with live.Live(console=terminal, transient=True, redirect_stdout=False) as screen:
        for status in client.watch(job_id):
            drawing = loss_chart(curve.after(status), terminal.width, terminal.encoding)
            lines = summary(status)[: max(terminal.height - len(drawing) - 1, 4)] + drawing
            shown = output.printable("\n".join(lines))
            screen.update(text.Text(shown, no_wrap=True, overflow="crop"), refresh=True)
    return status, curve.after(status)


class _LiveLosses:
    """The stored metrics, and beyond their last row, the losses that were seen live."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._stored: dict[int, float] = {}
        self._seen: dict[int, float] = {}
        self._due = 0.0

    def after(self, status: JobStatus) -> dict[int, float]:
        if time.monotonic() >= self._due or status.state.has_ended:
            self._stored = self._client.losses(status.id)
            self._due = time.monotonic() + _REFETCH_SECONDS
        step, stored_until = status.progress.step, max(self._stored, default=-1)
        if status.progress.loss is not None:
            self._seen[step] = status.progress.loss
        seen = [each for each in self._seen.items() if stored_until < each[0] <= step]
        self._seen = dict(seen[index] for index in spread(len(seen), _LIVE_POINTS))
        return self._stored | self._seen


def _time_used(status: JobStatus) -> list[str]:
    if status.time_limit is None:
        return []
    running = 0.0 if status.start_time is None else max(time.time() - status.start_time, 0.0)
    used = format_duration(round(status.run_seconds + running))
    return [f"{used} of {format_duration(status.time_limit)}"]


def _progress(status: JobStatus) -> str:
    now = status.progress
    if status.state is not State.RUNNING:
        now = Progress(now.step, now.loss, epochs=now.epochs)
    return results.describe_progress(now, status.max_iter, status.batch_size)


def chart(losses: Mapping[int, float], width: int, height: int, plain: bool = False) -> list[str]:
    """With `plain` it is ASCII. Values that are not finite are left out."""
    points = sorted((step, loss) for step, loss in losses.items() if math.isfinite(loss))
    if len(points) < 2:
        return []
    low, high = min(loss for _, loss in points), max(loss for _, loss in points)
    is_log = low > 0 and high > _LOG_RATIO * low
    scale = math.log if is_log else lambda loss: loss / 2
    labels = {0: output.number(high), height - 1: output.number(low)}
    margin = max(map(len, labels.values()))
    columns = max(width - margin - 2, 8)
    cells = [[0] * columns for _ in range(height)]
    first, last, span = points[0][0], points[-1][0], scale(high) - scale(low) or 1.0
    dots = [
        (
            round((step - first) / (last - first) * (2 * columns - 1)),
            round((scale(high) - scale(loss)) / span * (4 * height - 1)),
        )
        for step, loss in points
    ]
    for (x0, y0), (x1, y1) in itertools.pairwise(dots):
        length = max(abs(x1 - x0), abs(y1 - y0), 1)
        for part in range(length + 1):
            x, y = round(x0 + (x1 - x0) * part / length), round(y0 + (y1 - y0) * part / length)
            cells[y // 4][x // 2] |= _DOTS[y % 4][x % 2]
    rows = ("".join(_glyph(cell, plain) for cell in row).rstrip() for row in cells)
    lines = [f"{labels.get(index, ''):>{margin}} |{row}" for index, row in enumerate(rows)]
    title = f"loss{' (log scale)' if is_log else ''}, steps {first} to {last}"
    return [*lines, f"{'':{margin + 2}}{title}"]


def _glyph(dots: int, plain: bool) -> str:
    return " " if not dots else "*" if plain else chr(_BRAILLE + dots)
