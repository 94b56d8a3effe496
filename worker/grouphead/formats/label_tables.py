"""Finds the images and labels in a list, from Caffe's plain lines to a spreadsheet's table."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from grouphead.errors import InputError, Location, suggest
from grouphead.formats.listings import is_comment, unquoted
from grouphead.spec.data import ImageListSource
from grouphead.spec.files import IMAGE_SUFFIXES

Row = tuple[int, str, str]
"""A line's number, its image, and its label as written, which may be empty."""

NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")

_MAX_LINE = 8192
_HEAD_LINES = 64

_SUFFIX = "(?i:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")"
_HAS_IMAGE = re.compile(rf"{_SUFFIX}(?![^\s,;|\"'])")
_NUMBERED = re.compile(rf"""(.*[^\s,;])[\s,;]+["']?({NUMBER.pattern})["']?""")
_NAMED = re.compile(rf"""(.*{_SUFFIX}["']?)[\s,;]+(.*)""")
_ENDS_IN_A_LABEL = re.compile(r"\.[A-Za-z]{3,4}[\s,;][-+.\d\s,;\"]*$")

# Columns' names are compared in lower case, and without spaces or punctuation.
_PATH = re.compile(r"(image|img|file|photo)?(path|file|name|filename|filepath)|image|img|fname")
_LABEL = re.compile(r"(label|class|category|target)(s|es|id|idx|index|name)?|y")
_SPLIT = re.compile(r"split|set|subset|datasets?|isvalid|usage|partition")
_NO_LABEL = re.compile(rf"|unnamed\d+|index|idx|id|no|nr|row|imageid|width|height|{_SPLIT.pattern}")


class _Table(NamedTuple):
    """`first` is the line of the first sample. With no header, all `names` are empty."""

    delimiter: str
    names: list[str]
    first: int
    cells: list[str]
    path: int


class LabelTable:
    """`exists` says whether an entry is a file, which settles how some first lines are meant."""

    def __init__(self, spec: ImageListSource, text: str, exists: Callable[[str], bool]) -> None:
        self._spec, self._text, self._exists = spec, text, exists
        self.doubts: list[str] = []

    def rows(self) -> Iterator[Row]:
        head = list(
            itertools.islice(filter(lambda each: each[1].strip(), self._lines()), _HEAD_LINES)
        )
        if self._lists_files(head):
            return self._plain_rows(1)
        if table := self._find_table(head):
            return self._table_rows(table)
        for key in ("path_column", "label_column"):
            if getattr(self._spec, key):
                raise self._error(f"{key} is set, but the list has no columns; remove it", 1)
        above = itertools.takewhile(lambda each: not _HAS_IMAGE.search(each[1]), head)
        headers = [number for number, line in above if _is_header(line)]
        return self._plain_rows(headers[0] if headers else 1)

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Lazily, since the first few may be all that is wanted of millions."""
        return enumerate((found[0] for found in re.finditer("(?m)^.*$", self._text)), 1)

    def _error(self, message: str, line: int) -> InputError:
        return InputError(message, Location(self._spec.path, line))

    def _lists_files(self, head: Sequence[tuple[int, str]]) -> bool:
        """Whether each line below any headings, less a number at its end, names a file."""
        if self._spec.path_column or self._spec.label_column:
            return False
        has_files = False
        for _, line in head:
            if not (line := line.strip().rstrip(",; \t")) or is_comment(line):
                continue
            numbered = _split(_NUMBERED, line)
            if self._exists(numbered[0] if numbered else unquoted(line)):
                has_files = True
                continue
            cells = re.split("[\t,;|]", line)
            # A third column may be empty in the first rows.
            is_wide = len(cells) > 2 and any(map(self._names_paths, cells))
            if has_files or is_wide or not _is_heading(line, numbered is not None):
                return False
        return has_files

    def _plain_rows(self, first: int) -> Iterator[Row]:
        """A path and perhaps a label. The path may hold spaces and commas, and needs no quotes."""
        has_names, headings = None, set()
        for number, line in itertools.islice(self._lines(), first - 1, None):
            if not (line := line.strip().rstrip(",; \t")) or is_comment(line) or line in headings:
                continue
            entry, _, label = line.rpartition(" ")
            # Caffe's own form, at a speed that suits a list of millions.
            if has_names is False and entry[-1:].isalpha() and label.isdecimal():
                yield number, entry, label
                continue
            if len(line) > _MAX_LINE:
                raise self._error(f"the line is over the limit of {_MAX_LINE:,} characters", number)
            numbered, named = _split(_NUMBERED, line), _split(_NAMED, line)
            if named and all(map(NUMBER.fullmatch, re.split(r"[\s,;]+", named[1]))):
                named = None
            if has_names is None:
                is_file = self._exists(numbered[0] if numbered else unquoted(line))
                if not is_file and _is_heading(line, numbered is not None):
                    # Lists that were joined have it again.
                    headings.add(line)
                    continue
                has_names = bool(self._spec.classes or (named and not is_file))
            if named and (has_names or not (numbered or self._exists(unquoted(line)))):
                yield number, *named
            elif numbered and _ENDS_IN_A_LABEL.search(numbered[0]):
                raise self._error(
                    "this line has several numbers after its path; give one label, or store more "
                    "as HDF5",
                    number,
                )
            else:
                yield number, *(numbered or (unquoted(line), ""))

    def _find_table(self, head: Sequence[tuple[int, str]]) -> _Table | None:
        """None where plain lines will do."""
        lines = [at for at, (_, line) in enumerate(head) if not is_comment(line.strip())]
        with_images = [at for at in lines if _HAS_IMAGE.search(head[at][1])]
        for at in with_images[:1] or lines[1:]:
            # NumPy writes the header as a comment.
            above = [line.removeprefix("# ") for _, line in head[:at] if line.strip(",; \t")]
            tables = (self._as_table(*head[at], above, delimiter) for delimiter in "\t;,| ")
            if found := list(filter(None, tables)):
                table = max(found, key=lambda each: any(each.names))
                return None if self._is_plain(table, head[at][1].strip()) else table
        return None

    def _as_table(self, number: int, line: str, above: list[str], delimiter: str) -> _Table | None:
        cells = _cells(line[:_MAX_LINE], delimiter)
        images = [at for at, cell in enumerate(cells) if cell.lower().endswith(IMAGE_SUFFIXES)]
        # A title has only its first cell filled. A row of units may come after the header.
        headers = (_cells(each[:_MAX_LINE], delimiter) for each in reversed(above))
        filled = [each for each in headers if any(each[1:])]
        names = max(filled, key=lambda each: any(map(self._names_paths, each)), default=[])
        # R gives its column of row numbers no cell in the header.
        if len(names) == len(cells) - 1 and cells[-1] and 0 not in images:
            names = ["", *names]
        named = [at for at, name in enumerate(names[: len(cells)]) if self._names_paths(name)]
        paths = [at for at in named if at in images] or images or named
        if len(cells) < 2 or not paths or (delimiter == " " and not (named or paths[0])):
            return None
        if delimiter == " " and len(names) != len(cells):
            names = []
        return _Table(delimiter, names + [""] * (len(cells) - len(names)), number, cells, paths[0])

    def _names_paths(self, name: str) -> bool:
        return name == self._spec.path_column or bool(_PATH.fullmatch(_key(name)))

    def _is_plain(self, table: _Table, line: str) -> bool:
        if self._spec.path_column or self._spec.label_column:
            return False
        if table.path == 0:
            used = [
                at
                for at, each in enumerate(zip(table.names, table.cells, strict=False))
                if any(each)
            ]
            is_simple = table.delimiter != "|" and not DECIMAL_COMMA.fullmatch(table.cells[1])
            is_pair = used[-1] <= 1 and not any(table.names[2:]) and is_simple
            return is_pair or (table.delimiter == " " and not any(table.names))
        # A file may be called "12,13.jpg", or "old rex.png".
        whole = _split(_NUMBERED, line), _split(_NAMED, line), (unquoted(line), "")
        if any(self._exists(each[0]) for each in whole if each):
            return True
        return (
            table.delimiter == " "
            and not any(table.names)
            and not self._exists(table.cells[table.path])
        )

    def _table_rows(self, table: _Table) -> Iterator[Row]:
        path = self._column(table, "path_column")
        path = table.path if path is None else path
        label = self._label_column(table, path)
        splits = [at for at, name in enumerate(table.names) if _SPLIT.fullmatch(_key(name))]
        seen: dict[int, set[str]] = {at: set() for at in splits if at != label}
        for number, cells in self._records(table):
            if any(cells[len(table.names) :]):
                raise self._error(
                    f"this line has more than the {len(table.names)} columns of the lines above; "
                    f"put quotes around a value that holds {table.delimiter!r}",
                    number,
                )
            if not cells[path]:
                raise self._error("this line names no image; add its path, or remove it", number)
            for at, values in seen.items():
                values.add(cells[at])
            yield number, unquoted(cells[path]), "" if label is None else unquoted(cells[label])
        self.doubts += [
            f'"{self._spec.path}" has a column "{table.names[at]}", but all its rows are used, '
            f"whatever that says; if it divides the data, write a list for each part"
            for at, values in seen.items()
            if len(values) > 1
            and {each.lower() for each in values} & {"train", "training", "false"}
        ]

    def _records(self, table: _Table) -> Iterator[tuple[int, list[str]]]:
        """Those that hold anything, padded to the table's width. One may take several lines."""
        lines = (f"{line}\n" for number, line in self._lines() if number >= table.first)
        reader, number = _reader(lines, table.delimiter), table.first
        # Lists that were joined have the header again, and R's is one cell short.
        headers = (table.names, [*table.names[1:], ""])
        try:
            for record in reader:
                cells = [cell.strip() for cell in record]
                cells += [""] * (len(table.names) - len(cells))
                if any(cells) and cells not in headers and not is_comment(cells[0]):
                    if sum(len(_HAS_IMAGE.findall(cell)) for cell in cells if "\n" in cell):
                        raise csv.Error("it takes in the images of other lines")
                    yield number, cells
                number = table.first + reader.line_num
        except csv.Error as error:
            raise self._error(
                f"a quote on this line is not closed: {error}; correct it", number
            ) from None

    def _column(self, table: _Table, key: str) -> int | None:
        """The one that the job names, by its header or else by its place."""
        if (given := getattr(self._spec, key)) is None:
            return None
        if given in table.names:
            return table.names.index(given)
        if given.isdecimal() and 1 <= int(given) <= len(table.names):
            return int(given) - 1
        names = list(filter(None, table.names))
        fix = suggest(given, names) if names else f"give a number from 1 to {len(table.names)}"
        raise self._error(f'{key} is "{given}", but there is no such column; {fix}', table.first)

    def _label_column(self, table: _Table, path: int) -> int | None:
        if (given := self._column(table, "label_column")) is not None:
            return given
        keys = {at: _key(name) for at, name in enumerate(table.names) if at != path}
        if any(table.names):
            others = (
                [at for at, key in keys.items() if key == "label"]
                or [at for at, key in keys.items() if _LABEL.fullmatch(key)]
                or [at for at, key in keys.items() if not _NO_LABEL.fullmatch(key)]
                or [
                    at
                    for at, key in keys.items()
                    if at > path and not key and any(table.cells[at : at + 1])
                ]
            )
        else:
            others = [at for at in keys if table.cells[at]]
            if len(others) == 2 and others[0] < path and self._counts_rows(table, others[0]):
                del others[0]
        if len(others) > 1:
            shown = [f'"{table.names[at]}"' if table.names[at] else str(at + 1) for at in others]
            listed = ", ".join(shown[:8]) + (", ..." if shown[8:] else "")
            raise self._error(
                f"any of the columns {listed} may hold the labels; name one in label_column",
                table.first,
            )
        return next(iter(others), None)

    def _counts_rows(self, table: _Table, column: int) -> bool:
        cells = [cells[column] for _, cells in self._records(table)]
        return all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    if delimiter == " ":
        lines = (f"{line.strip()}\n" for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(_reader([line], delimiter), [])]


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _split(pattern: re.Pattern[str], line: str) -> tuple[str, str] | None:
    found = pattern.fullmatch(line) if len(line) <= _MAX_LINE else None
    return (unquoted(found[1]), unquoted(found[2])) if found else None


def _is_header(line: str) -> bool:
    """Whatever comes before it is a title, even one that ends in a year."""
    cells = re.split("[\t,;]", line)
    return len(cells) == 2 and bool(
        _PATH.fullmatch(_key(cells[0])) and _LABEL.fullmatch(_key(cells[1]))
    )


def _is_heading(line: str, ends_in_a_number: bool) -> bool:
    """Whether a line is a title or the columns' names. Unless told others, pandas numbers them."""
    words = re.split(r"[\s,;]+", line)
    if any(suffix in line.lower() for suffix in IMAGE_SUFFIXES):
        return False
    if words in (["0"], ["0", "1"], ["sep="]):
        return True
    if _PATH.fullmatch(_key(words[0])) and words[1:] in ([], ["0"]):
        return True
    return len(words) > 1 and not ends_in_a_number


def moved_class(before: Sequence[str], now: Sequence[str] | None) -> str:
    """What a notice says if weights for the classes `before` fit those `now`, in another order."""
    for label, (old, new) in enumerate(zip(before, now or (), strict=False)):
        if now and len(before) == len(now) and old != new and (old in now or new in before):
            return (
                f'class {label} was "{old}", and is "{new}" in the data; name the classes as '
                "before, and list them in that order as the data's classes"
            )
    return ""
