"""A list of images, with its labels as numbers and its classes' names."""

import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from grouphead.errors import InputError, Location, suggest
from grouphead.formats.label_tables import DECIMAL_COMMA, NUMBER, LabelTable
from grouphead.formats.listings import MAX_LIST_BYTES, find_start, listed_path
from grouphead.spec.data import ImageListSource
from grouphead.spec.files import IMAGE_SUFFIXES, open_file, read_text

_BLANKS = ("", "nan", "NaN", "NA", "N/A", "#N/A", "<NA>", "NULL")
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SEVERAL_VALUES = re.compile(rf"{NUMBER.pattern}[\s,;]")


class ImageList(NamedTuple):
    """`entries` begin with the root folder, and the relative ones start at `start`."""

    entries: list[str]
    lines: list[int]
    start: Path
    labels: list[float]
    classes: tuple[str, ...]
    doubts: list[str]


def read_image_list(
    spec: ImageListSource, where: Location | None, current_first: bool
) -> ImageList:
    table, prefix = _open(spec, where, current_first), path_prefix(spec)
    entries, lines, written = [], [], []
    first_lines: dict[str, int] = {}
    for line, entry, label in table.rows():
        entries.append(prefix + entry)
        lines.append(line)
        written.append(label)
        first_lines.setdefault(label, line)
    if not entries:
        raise InputError(
            f'"{spec.path}" lists no images; write a path and a label on each line', where
        )
    start = find_start(spec.path, entries[:8], current_first)
    if set(first_lines) == {""}:
        return ImageList(entries, lines, start, [], (), table.doubts)
    numbers, classes = _numbers(spec, first_lines)
    labels = [numbers[each] for each in written]
    if current_first and not classes:
        table.doubts += _exponent_doubts(spec, first_lines, numbers)[:1]
    return ImageList(entries, lines, start, labels, classes, table.doubts)


def _exponent_doubts(
    spec: ImageListSource, lines: Mapping[str, int], numbers: Mapping[str, float]
) -> list[str]:
    """NumPy writes labels with an exponent, and Caffe's layer stops reading before it."""
    return [
        f"{spec.path}:{line}: the label {label} is read as {numbers[label]:g}, though Caffe would "
        "ignore its exponent"
        for label, line in lines.items()
        if (found := re.fullmatch(r"(.*)[eE].*", label))
        and int(float(found[1])) != int(numbers[label])
    ]


def listed_classes(spec: ImageListSource, where: Location | None) -> tuple[str, ...]:
    """The names that a list has for labels, in order. Of a list of numbers, one line is parsed."""
    _, _, label = next(_open(spec, where, False).rows(), (0, "", ""))
    is_name = label not in _BLANKS and not _is_number(label)
    return read_image_list(spec, where, False).classes if is_name else ()


def composed(name: str) -> str:
    """macOS spells an accent in a file's name as a character of its own."""
    return unicodedata.normalize("NFC", name)


def _open(spec: ImageListSource, where: Location | None, current_first: bool) -> LabelTable:
    def exists(entry: str) -> bool:
        entry = path_prefix(spec) + entry
        start = find_start(spec.path, [entry], current_first)
        return os.path.isfile(listed_path(entry, start))  # noqa: PTH113

    with open_file(spec.path, where) as file:
        if file.read(4) in _WORKBOOKS:
            raise InputError(f'"{spec.path}" is a workbook or an archive; save it as CSV', where)
    return LabelTable(spec, read_text(spec.path, where, MAX_LIST_BYTES), exists)


def path_prefix(spec: ImageListSource) -> str:
    """As in Caffe, the root goes before each entry as it stands, even one with a slash first."""
    root = spec.root_folder or ""
    return f"{root}/" if root and os.path.isdir(root) else root  # noqa: PTH112


def _is_number(label: str) -> bool:
    return bool(NUMBER.fullmatch(label) or DECIMAL_COMMA.fullmatch(label))


def _numbers(
    spec: ImageListSource, lines: Mapping[str, int]
) -> tuple[dict[str, float], tuple[str, ...]]:
    """What each label stands for, and the classes. `lines` has the first line of each label."""

    def error(label: str, message: str) -> InputError:
        return InputError(message, Location(spec.path, lines[label]))

    classes = tuple(map(composed, spec.classes))
    blanks = [label for label in lines if label in _BLANKS and label not in classes]
    if blanks and blanks[0]:
        raise error(
            blanks[0],
            f'this line does not end in a label, since "{blanks[0]}" marks a missing value; give '
            'it one, or if that is a class, list all the names in "classes"',
        )
    if all(label.lower().endswith(IMAGE_SUFFIXES) for label in lines):
        first = next(iter(lines))
        raise error(
            first,
            f'this line has a second image, "{first}", in place of a label; for masks or pairs of '
            "images use npz, HDF5 or a Python source",
        )
    if blanks:
        other = next((line for label, line in lines.items() if label not in blanks), None)
        raise error(
            blanks[0],
            "this line does not end in a label"
            + (f", but line {other} does" if other else "")
            + "; give each image a class's number or name",
        )
    numerals = [label for label in lines if _is_number(label)]
    if len(numerals) == len(lines):
        values = {label: _value(label, Location(spec.path, lines[label])) for label in lines}
        names = {each: each if each in classes else f"{values[each]:.9g}" for each in lines}
        if not set(names.values()) <= set(classes):
            return values, classes
    else:
        names = {label: composed(label) for label in lines}
    if not classes:
        first = next(iter(lines))
        if numerals:
            odd = next(each for each in lines if _is_number(each) != _is_number(first))
            raise error(
                odd,
                f'this line has the label "{odd}", but line {lines[first]} has "{first}"; use '
                'numbers or names throughout, or list all the names in "classes"',
            )
        if all(map(_SEVERAL_VALUES.match, lines)):
            raise error(
                first,
                f'this line has several values after its path, "{first}"; give one label, or list '
                'the names in "classes"',
            )
        classes = tuple(sorted(set(names.values())))
    places = {name: float(place) for place, name in enumerate(classes)}
    for label, name in names.items():
        if name not in places:
            raise error(
                label,
                f'"{label}" is not one of the classes, which are the training data\'s unless '
                f'"classes" lists them; {suggest(name, classes)}',
            )
    return {label: places[name] for label, name in names.items()}, classes


def _value(label: str, where: Location) -> float:
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", label):
        raise InputError(
            f"in the label {label}, the comma may mark thousands or decimals; write it without one",
            where,
        )
    if abs(value := float(label.replace(",", "."))) > 2**24:
        raise InputError(f"label {label} is too large for float32; use a smaller one", where)
    return value
