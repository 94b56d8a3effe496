"""Every series of a metrics.jsonl, thinned to a few hundred points as the file grows.

A worker wrote the file, so it may hold anything. What is not a row is passed over.
"""

import asyncio
import json
import math
import os
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from grouphead.runs.curves import Curve
from grouphead_service import limits
from grouphead_service.status import MetricSeries
from grouphead_service.tasks import give_way

SPEED = "images_per_second"
"""The series that is worked out from the training rows' times."""

_PHASES = ("train", "test")
_POINTS = 400
_BLOCK_BYTES = 4 << 20
_SLICE_BYTES = 160 << 10
"""About a millisecond of parsing, for which the event loop then waits."""
_ROW_BYTES = 1 << 20
_MARK_BYTES = 256
_FOLLOWED_FILES = 256
_ABSENT = math.inf
"""JSON cannot spell it, so it marks a name that a row lacks."""

_Floats = NDArray[np.float64]


class _ThinnedSeries:
    """Stretches of `width` rows. Where there are too many, neighbours are joined."""

    _JOINS = (np.add, np.add, np.add, np.add, np.fmin, np.fmax)

    def __init__(self) -> None:
        self._width, self._rows, self._last = 1, 0, (0, math.nan)
        # Of each stretch: its rows, its finite rows, the sums of steps and values, and their range.
        self._table: _Floats = np.empty((6, 0))

    def add(self, steps: _Floats, values: _Floats) -> None:
        if not steps.size:
            return
        while self._rows + steps.size > self._width * _POINTS:
            self._width *= 2
            self._table = self._joined(self._table, np.arange(0, self._table.shape[1], 2))
        is_finite = np.isfinite(values)
        finite = np.where(is_finite, values, np.nan)
        # Scaled, so that a sum of huge values stays finite.
        terms = np.where(is_finite, values, 0) * 2.0**-64
        rows = np.ones(steps.size), is_finite.astype(float), steps, terms, finite, finite
        room = -self._rows % self._width
        new = self._joined(rows, [0, *range(room or self._width, steps.size, self._width)])
        if room:
            both = np.hstack([self._table[:, -1:], new[:, :1]])
            self._table, new[:, :1] = self._table[:, :-1], self._joined(both, [0])
        self._table = np.hstack([self._table, new])
        self._rows += steps.size
        self._last = int(steps[-1]), float(finite[-1])

    def series(self, name: str, phase: str, scale: float) -> MetricSeries:
        rows, finite, steps, total, low, high = self._table
        with np.errstate(all="ignore"):
            mean = np.clip(total / finite * 2.0**64, low, high)
            columns = steps / rows, mean * scale, low * scale, high * scale
        curve = Curve(*(array("d", each.tobytes()) for each in columns))
        lacking, (step, value) = self._rows - int(finite.sum()), self._last
        return MetricSeries(name, phase, curve, self._rows, lacking, step, value * scale)

    @classmethod
    def _joined(cls, table: Any, starts: Any) -> _Floats:
        pairs = zip(cls._JOINS, table, strict=True)
        return np.stack([join.reduceat(row, starts) for join, row in pairs])


class _RowParser:
    """Rows go into structs of the names seen so far, which is twice as fast as dicts."""

    def __init__(self) -> None:
        self._fields: dict[str, dict[str, str]] = {phase: {} for phase in _PHASES}
        self._define()

    def columns(self, lines: bytes) -> Iterator[tuple[str, str, _Floats, _Floats]]:
        """Each name and phase, with steps and values, of which some may be `_ABSENT`."""
        rows = self._rows(lines)
        is_mixed = len(set(map(type, rows))) > 1
        for phase, kind in self._types.items():
            own = [row for row in rows if type(row) is kind] if is_mixed else rows
            if own and type(own[0]) is kind:
                steps = np.fromiter(map(attrgetter("step"), own), float, len(own))
                for name, field in self._fields[phase].items():
                    yield (
                        name,
                        phase,
                        steps,
                        np.fromiter(map(attrgetter(field), own), float, len(own)),
                    )

    def _rows(self, lines: bytes) -> list[Any]:
        with suppress(ValueError, msgspec.MsgspecError):
            return self._decoder.decode_lines(lines)
        # Mostly there is only a new name, which one row of each shape is enough to show.
        samples: dict[tuple[int, bool], bytes] = {}
        for line in lines.splitlines():
            samples.setdefault((line.count(b'"'), b'"test"' in line), line)
        self._learn(b"\n".join(samples.values()))
        with suppress(ValueError, msgspec.MsgspecError):
            return self._decoder.decode_lines(lines)
        return self._learn(lines)

    def _learn(self, lines: bytes) -> list[Any]:
        found, known = [], sum(map(len, self._fields.values()))
        for line in lines.splitlines():
            if b'"step"' in line:
                with suppress(ValueError, TypeError, KeyError, RecursionError, OverflowError):
                    found.append(self._tidied(json.loads(line)))
        if sum(map(len, self._fields.values())) > known:
            self._define()
        return [self._types[phase](**values) for phase, values in found]

    def _tidied(self, row: Any) -> tuple[str, dict[str, float]]:
        if type(step := row["step"]) is not int or not 0 <= step < 2**53:
            raise ValueError
        phase = "test" if row.get("phase") == "test" else "train"
        fields, values = self._fields[phase], {"step": float(step)}
        for name, value in row.items():
            if name in ("step", "phase") or not isinstance(value, float | int | None):
                continue
            is_sound = len(name) <= limits.NAME_CHARACTERS and name.isprintable()
            if is_sound and len(fields) < limits.SERIES:
                fields.setdefault(name, f"value{len(fields)}")
            if name in fields:
                values[fields[name]] = math.nan if value is None or math.isinf(value) else value
        return phase, values

    def _define(self) -> None:
        step: Any = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
        number: Any = float | None
        self._types = {
            phase: msgspec.defstruct(
                phase,
                [("step", step), *((field, number, _ABSENT) for field in fields.values())],
                rename={field: _key(name, field) for name, field in fields.items()},
                tag_field="phase",
                tag=phase,
                forbid_unknown_fields=True,
                gc=False,
            )
            for phase, fields in self._fields.items()
        }
        self._decoder = msgspec.json.Decoder(self._types["train"] | self._types["test"])


def _key(name: str, field: str) -> str:
    """msgspec takes no name with a quote or a backslash, so rows with one go the slow way."""
    return f"\x7f{field}" if {'"', "\\"} & set(name) else name


class _FollowedFile:
    """`_mark` is the last that was read, by which a file that was replaced is known."""

    def __init__(self, path: Path) -> None:
        self.lock = asyncio.Lock()
        self._path = path
        self._start_over(None)

    def _start_over(self, inode: int | None) -> None:
        self._inode, self._offset, self._mark, self._rest = inode, 0, b"", b""
        self._parser = _RowParser()
        self._thinned: defaultdict[tuple[str, str], _ThinnedSeries] = defaultdict(_ThinnedSeries)
        self._last_time = np.empty((2, 0))
        self._result: dict[int, tuple[MetricSeries, ...]] = {}

    @property
    def is_large(self) -> bool:
        return self._offset >= _BLOCK_BYTES

    async def read(self, batch_size: int, turn: asyncio.Lock) -> tuple[MetricSeries, ...]:
        while True:
            inode, block = await asyncio.to_thread(self._read_block)
            if inode != self._inode or not block.startswith(self._mark):
                was_at_start = self._offset == 0
                self._start_over(inode)
                if not was_at_start:
                    continue
            if len(block) > len(self._mark):
                await self._take(block, turn)
            if len(block) < _BLOCK_BYTES:
                break
        if batch_size not in self._result:
            self._result[batch_size] = tuple(
                each.series(name, phase, batch_size if (name, phase) == (SPEED, "train") else 1)
                for (name, phase), each in self._thinned.items()
            )
        return self._result[batch_size]

    def _read_block(self) -> tuple[int | None, bytes]:
        try:
            with self._path.open("rb", buffering=0) as stream:
                facts, start = os.fstat(stream.fileno()), self._offset - len(self._mark)
                size = max(0, min(_BLOCK_BYTES, facts.st_size - start))
                return facts.st_ino, os.pread(stream.fileno(), size, start)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None, b""

    async def _take(self, block: bytes, turn: asyncio.Lock) -> None:
        """All changes come after the last wait, so a caller who leaves spoils nothing."""
        pieces: defaultdict[tuple[str, str], list[tuple[_Floats, _Floats]]] = defaultdict(list)
        rest = self._rest
        for start in range(len(self._mark), len(block), _SLICE_BYTES):
            lines, _, rest = (rest + block[start : start + _SLICE_BYTES]).rpartition(b"\n")
            rest = rest if len(rest) <= _ROW_BYTES else b"?"
            async with turn:
                for name, phase, steps, values in self._parser.columns(lines):
                    pieces[name, phase].append((steps, values))
                await give_way()
        self._add(
            {
                key: np.stack([*map(np.concatenate, zip(*each, strict=True))])
                for key, each in pieces.items()
            }
        )
        self._offset += len(block) - len(self._mark)
        self._mark, self._rest, self._result = block[-_MARK_BYTES:], rest, {}

    def _add(self, columns: Mapping[tuple[str, str], _Floats]) -> None:
        for (name, phase), column in columns.items():
            if not (is_there := column[1] != _ABSENT).all():
                column = column[:, is_there]
            if (name, phase) == ("time", "train"):
                column = np.hstack([self._last_time, column])
                with np.errstate(all="ignore"):
                    self._last_time, (steps, seconds) = column[:, -1:].copy(), np.diff(column)
                    name, column = SPEED, np.stack([column[0, 1:], steps / seconds])
                    column = column.compress(seconds > 0, axis=1)
            elif name in ("time", SPEED):
                continue
            if column.size:
                self._thinned[name, phase].add(*column)


class SeriesReader:
    """It reads only what a file has gained since it was last asked. It lives on one event loop.

    Files take turns at being parsed, so that however many there are, other calls wait little.
    """

    def __init__(self) -> None:
        self._files: OrderedDict[Path, _FollowedFile] = OrderedDict()
        self._turn = asyncio.Lock()

    async def read(self, path: Path, batch_size: int) -> tuple[MetricSeries, ...]:
        """The same tuple for as long as the file stays the same. A missing file has no series."""
        file = self._files[path] = self._files.get(path) or _FollowedFile(path)
        self._files.move_to_end(path)
        if len(self._files) > _FOLLOWED_FILES:
            # The small go first, since they are soon read again.
            older = islice(self._files, _FOLLOWED_FILES * 3 // 4)
            del self._files[min(older, key=lambda each: self._files[each].is_large)]
        async with file.lock:
            return await file.read(batch_size, self._turn)
