"""A sweep file: a job, the settings to vary, and the trials that this makes."""

import itertools
import json
import logging
import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

from pydantic import BeforeValidator, Field

from grouphead.errors import InputError, suggest
from grouphead.spec.base import Lower, Name, Seed, Spec
from grouphead.spec.documents import Document
from grouphead.spec.overrides import Override
from grouphead.spec.solver import Goal
from grouphead.spec.validation import describe, validate

MAX_TRIALS = 1_000

HALVING_ENDS = 0.8
"""A trial that has done this part of its steps is left to finish."""

_RANGES = ("uniform", "log_uniform", "integers")
_TEXT_KEYS = re.compile(
    r"environment\.variables\..+|tags(\..+)?|weights|net\.(path|pretrained)|data\.\w+\.path"
    r"|net\.layers\..+\.param_str"
)
_FIGURES = 4


class HalvingSpec(Spec):
    factor: Annotated[int, Field(ge=2, le=10)] = 3
    rounds: Annotated[int, Field(ge=1, le=10)] = 2


class _Switch(Spec):
    halving: bool | None


class _Bounds(Spec):
    uniform: tuple[float, float] | None = None
    log_uniform: tuple[float, float] | None = None
    integers: tuple[int, int] | None = None


def _short_goal(value: Any) -> Any:
    words = {"minimize": "min", "minimise": "min", "maximize": "max", "maximise": "max"}
    return words.get(value.lower(), value) if isinstance(value, str) else value


class SweepSpec(Spec):
    """`seed` chooses the trials, and is not the job's."""

    job: Name
    metric: Name
    parameters: Annotated[dict[str, Any], Field(min_length=1, max_length=100)]
    name: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    goal: Annotated[Lower[Goal], BeforeValidator(_short_goal)] | None = None
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    seed: Seed = 0
    halving: HalvingSpec | None = None


def read_sweep(document: Document) -> SweepSpec:
    if not isinstance(document.value, dict):
        raise document.error(
            "a sweep must be a mapping with job, metric and parameters, "
            f"but this file's content is {describe(document.value)}"
        )
    if "job" not in document.value and "solver" in document.value:
        raise document.error(
            'this is a job; write a sweep file that names it as "job", and has "metric" and '
            '"parameters"'
        )
    written = document.with_text("job", "metric", "name").value
    if not isinstance(halving := written.get("halving"), dict):
        is_on = validate(_Switch, {"halving": halving}, document.origin).halving
        written = written | {"halving": {} if is_on else None}
    return validate(SweepSpec, written, document.origin)


def expand(spec: SweepSpec, parameters: Document) -> list[dict[str, Override]]:
    """Each trial's changes to the job, by key. No two are alike. More `trials` only add to them."""
    paths = {key: _path(key, parameters) for key in parameters.value}
    for one, other in itertools.permutations(paths, 2):
        if paths[other][: len(paths[one])] == paths[one]:
            raise parameters.error(f"{one} and {other} set the same thing; keep one", other)
    axes = {key: _axis(key, _as_the_job_reads(paths[key], parameters.at(key))) for key in paths}
    size = math.prod(axis.size for axis in axes.values())
    if spec.trials is None:
        _require_small_grid(axes, size, parameters)
    elif spec.trials > size:
        logging.getLogger("grouphead").warning(
            f"trials is {spec.trials}, but the parameters make {size:.0f}; each runs once"
        )
    rows: Iterator[tuple[Document, ...]]
    if spec.trials is None or spec.trials >= size:
        rows = itertools.product(*map(_every_value, axes.values()))
    else:
        rows = itertools.islice(_distinct_draws(axes, spec, parameters), spec.trials)
    return [
        {key: Override(paths[key], value) for key, value in zip(axes, row, strict=True)}
        for row in rows
    ]


class _Axis(Protocol):
    @property
    def size(self) -> float:
        """The number of its values."""

    def at(self, part: float) -> Document:
        """The value that lies this far along it, from 0 to below 1."""


@dataclass(frozen=True)
class _Choices:
    values: Sequence[Document]

    @property
    def size(self) -> float:
        return float(len(self.values))

    def at(self, part: float) -> Document:
        return self.values[int(part * len(self.values))]


@dataclass(frozen=True)
class _Range:
    kind: str
    low: float
    high: float
    written: Document

    @property
    def size(self) -> float:
        return float(self.high - self.low + 1) if self.kind == "integers" else math.inf

    def at(self, part: float) -> Document:
        low, high = self.low, self.high
        if self.kind == "integers":
            value = low + int(part * self.size)
        else:
            is_log = self.kind == "log_uniform"
            value = low ** (1 - part) * high**part if is_log else low + part * (high - low)
            # A short number can be read from a table, and typed into a job exactly.
            scale = min(value, high - low) if is_log else high - low
            value = round(value, _FIGURES - 1 - math.floor(math.log10(scale)))
        return Document(min(max(value, low), high), self.written.origin.with_parts({}))


def _path(key: str, parameters: Document) -> tuple[str, ...]:
    try:
        path = () if "=" in key else Override.parse(f"{key}=").path
    except InputError:
        path = ()
    if not path:
        raise parameters.error(
            f"{describe(key)} is not a job's key; write one as for --set, such as solver.base_lr",
            key,
        )
    if path == ("name",):
        raise parameters.error('trials are named after the sweep; move "name" to the top', key)
    return path


def _as_the_job_reads(path: tuple[str, ...], given: Document) -> Document:
    """Where a job takes text, 1.10 is not 1.1, and so must not be shown or compared as that."""
    if isinstance(given.value, list):
        items = (_as_the_job_reads(path, given.at(i)).value for i in range(len(given.value)))
        return Document(list(items), given.origin)
    if isinstance(given.value, dict):
        if given.value.keys() & set(_RANGES):
            return given
        inner = {key: _as_the_job_reads((*path, key), given.at(key)).value for key in given.value}
        return Document(inner, given.origin)
    is_text = _TEXT_KEYS.fullmatch(".".join(path))
    if is_text and given.value is not None and given.origin.spelling:
        return Document(given.origin.spelling, given.origin)
    return given


def _axis(key: str, given: Document) -> _Axis:
    if isinstance(given.value, dict):
        return _range(key, given)
    if not isinstance(given.value, list):
        if given.value is None or (isinstance(given.value, str) and "," in given.value):
            raise given.error(f"{key} needs a list of values in brackets, such as [0.8, 0.9]")
        values = [given]
    else:
        values = [given.at(index) for index in range(len(given.value))]
    if not values:
        raise given.error(f"{key} has no values; list some, or remove it")
    seen = set()
    for each in values:
        try:
            text = json.dumps(each.value, allow_nan=False)
        except ValueError:
            raise each.error(f"{key} has a value that is not finite; remove it") from None
        if text in seen:
            raise each.error(f"{key} lists {describe(each.value)} twice; remove one")
        seen.add(text)
    return _Choices(values)


def _range(key: str, given: Document) -> _Range:
    for kind in (each for each in given.value if each not in _RANGES):
        raise given.error(
            f'{key}: "{kind}" is not a kind of range; {suggest(kind, _RANGES)} '
            "(A list gives single values, and a nested key is written with dots.)",
            kind,
        )
    if len(given.value) != 1:
        raise given.error(f"{key} needs exactly one of {', '.join(_RANGES)}")
    ((kind, bounds),) = given.value.items()
    if not isinstance(bounds, list) or len(bounds) != 2:
        raise given.error(f"{key}: {kind} takes two numbers, as [LOWEST, HIGHEST]", kind)
    low, high = getattr(validate(_Bounds, given.value, given.origin), kind)
    if not low < high:
        raise given.error(f"{key}: {low} is not below {high}; write [LOWEST, HIGHEST]", kind)
    if high - low > (2**53 if kind == "integers" else 1e300):
        raise given.error(f"{key}: the range is too wide; narrow it", kind)
    if kind == "log_uniform" and low <= 0:
        raise given.error(f"{key}: log_uniform needs bounds above 0; use uniform for {low}", kind)
    return _Range(kind, low, high, given)


def _require_small_grid(axes: Mapping[str, _Axis], size: float, parameters: Document) -> None:
    for key in (key for key, axis in axes.items() if isinstance(axis, _Range)):
        raise parameters.error(
            f'{key} is drawn at random, so the sweep needs a number of trials; add "trials: 20"',
            key,
        )
    if size > MAX_TRIALS:
        raise parameters.error(
            f"the grid has {size:,.0f} trials, and the limit is {MAX_TRIALS:,}; list fewer values, "
            'or add "trials" to draw some at random'
        )


def _every_value(axis: _Axis) -> list[Document]:
    return [axis.at((index + 0.5) / axis.size) for index in range(int(axis.size))]


def _distinct_draws(
    axes: Mapping[str, _Axis], spec: SweepSpec, parameters: Document
) -> Iterator[tuple[Document, ...]]:
    """Of all that `random` offers, only `random()` is the same in every version of Python."""
    streams, seen = {key: random.Random(f"{spec.seed} {key}") for key in axes}, set()
    for _ in range(50 * MAX_TRIALS):
        row = tuple(axis.at(streams[key].random()) for key, axis in axes.items())
        if (text := repr([each.value for each in row])) not in seen:
            seen.add(text)
            yield row
    raise parameters.error(f"the ranges are too narrow for {spec.trials} trials; widen them")
