"""One request as a page sees it, and the rendering of its answer."""

import asyncio
import json
import math
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from grouphead.errors import InputError
from grouphead_service.auth.tokens import Caller
from grouphead_service.status import JobStatus, Role, State
from grouphead_service.tasks import give_way

_SLICE_SECONDS = 0.001
_LARGEST = 2**31 - 1


@dataclass(frozen=True)
class Visit:
    """`shared` are the values that every template gets. `turn` is held while one is rendered."""

    request: Request
    caller: Caller
    form: Mapping[str, str]
    shared: Mapping[str, Any]
    turn: asyncio.Lock

    @property
    def job_id(self) -> str:
        return str(self.request.path_params["job"])

    def query(self, name: str) -> str:
        return self.request.query_params.get(name, "").strip()

    def field(self, name: str) -> str:
        return self.form.get(name, "").strip()

    def number(self, name: str) -> int | None:
        """Of the form. None if it was left empty."""
        if not (text := self.field(name)):
            return None
        if not re.fullmatch("[-+]?[0-9]{1,10}", text) or abs(int(text)) > _LARGEST:
            raise InputError(f"{name} must be a whole number below 2^31, not {text[:40]!r}")
        return int(text)

    async def page(self, template: str, code: int = 200, /, **values: Any) -> Response:
        """A long page is rendered in slices, between which the coordinator answers other calls."""
        pieces = []
        async with self.turn:
            end = time.perf_counter() + _SLICE_SECONDS
            for piece in TEMPLATES.get_template(template).generate(**self.shared, **values):
                pieces.append(piece)
                if len(pieces) % 64 == 0 and time.perf_counter() > end:
                    await give_way()
                    end = time.perf_counter() + _SLICE_SECONDS
            await give_way()
        return HTMLResponse("".join(pieces).encode(errors="backslashreplace"), code)


@dataclass(frozen=True)
class Page:
    """A route, with the roles that gRPC asks for the same thing."""

    path: str
    answer: Callable[[Visit], Awaitable[Response]]
    method: str = "GET"
    roles: tuple[Role, ...] = (Role.USER, Role.ADMIN)


def go_to(path: str) -> Response:
    return RedirectResponse(path, 303)


def number(value: float | None) -> str:
    if value is None:
        return ""
    if not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def size(count: float) -> str:
    power = min(int(math.log2(max(count, 1)) // 10), 4)
    count /= 1024**power
    return f"{count:.{int(power > 0 and count < 100)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def duration(seconds: float) -> str:
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if hours >= 48:
        return f"{hours // 24:,} d {hours % 24} h"
    if hours:
        return f"{hours} h {minutes % 60} min".removesuffix(" 0 min")
    return f"{minutes} min" if minutes else f"{max(seconds, 0):.0f} s"


def _exact_size(count: int) -> str:
    """For a form, which must give back the same number."""
    power = max(each for each in range(5) if count % 1024**each == 0) if count else 0
    return f"{count // 1024**power}{('', 'K', 'M', 'G', 'T')[power]}"


def _seconds_left(job: JobStatus) -> float | None:
    speed, steps = job.progress.images_per_second, job.max_iter - job.progress.step
    if job.state is not State.RUNNING or not speed or not 1e-6 < speed < math.inf or steps <= 0:
        return None
    return steps * job.batch_size / speed


def _moment(seconds: float, style: str = "ago") -> Markup:
    """The script rewrites it for the reader's own clock."""
    text = datetime.fromtimestamp(int(seconds), UTC).isoformat()
    return Markup(f'<time datetime="{text}" data-{style}>{text[:10]} {text[11:19]} UTC</time>')


def _setting(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)


def _link(path: str, **query: object) -> str:
    given = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(given, doseq=True, errors='replace')}" if given else path


TEMPLATES = jinja2.Environment(
    loader=jinja2.ChoiceLoader(
        [
            jinja2.PackageLoader("grouphead_service.web"),
            jinja2.PackageLoader("grouphead.runs.report", "."),
        ]
    ),
    autoescape=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {
    "number": number,
    "whole": "{:,}".format,
    "size": size,
    "exact_size": _exact_size,
    "duration": duration,
    "moment": _moment,
    "setting": _setting,
    "without_folders": lambda text: re.sub(r"(?<!\S)/[^\s:]{,1024}/(?=[^\s:/]+:[0-9])", "", text),
    "sentence": lambda text: text[:1].upper() + text[1:],
}
TEMPLATES.globals |= {"link": _link, "seconds_left": _seconds_left}
