"""The files in which SSD's data sets give an image's objects, and the map of their classes."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from grouphead.errors import InputError, Location, suggest
from grouphead.formats.caffe import messages as caffe_messages
from grouphead.formats.caffe.prototxt import parse_prototxt
from grouphead.formats.listings import listed_lines
from grouphead.spec.files import read_text

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class Annotation(NamedTuple):
    """`corners` are the left, top, right and bottom, in pixels."""

    label: int
    corners: tuple[float, ...]
    is_difficult: bool = False


class Annotations(NamedTuple):
    """`size` is the image's height and width, if the file gives them."""

    objects: list[Annotation]
    size: tuple[float, ...] | None = None


def read_label_map(path: str) -> dict[str, int]:
    """Each name's class."""
    parsed = parse_prototxt(read_text(path), caffe_messages.LabelMap, path)
    labels: dict[str, int] = {}
    for index, item in enumerate(parsed.message.item):
        if labels.setdefault(item.name, item.label) != item.label:
            raise InputError(
                f'"{item.name}" has two labels; keep one', parsed.origin.locate("item", index)
            )
    return labels


def read_names_and_sizes(path: str) -> tuple[list[str], NDArray[np.float32]]:
    """From a `name_size_file`: the test images' names, and their heights and widths."""
    names, sizes = [], []
    for number, line in listed_lines(path, None):
        name, *size = line.rsplit(maxsplit=2)
        if len(size) < 2 or not all(each.isdecimal() for each in size):
            raise InputError("write an image's name, height and width", Location(path, number))
        names.append(name)
        sizes.append(size)
    if not names:
        raise InputError(f'name_size_file "{path}" is empty; list the test images, or remove it')
    return names, np.array(sizes, np.float32)


def read_annotations(path: Path, kind: str, labels: Mapping[str, int]) -> Annotations:
    """`kind` is xml for PASCAL VOC's, json for one image of COCO's, or txt."""
    if kind == "txt":
        return Annotations([_from_line(path, *each) for each in listed_lines(str(path), None)])
    text = read_text(path).lstrip()
    try:
        return (_from_xml if kind == "xml" else _from_json)(text, labels)
    except KeyError as error:
        cause = f"{error} is missing; add it"
    except (ElementTree.ParseError, json.JSONDecodeError, RecursionError) as error:
        cause = f"it is not {kind.upper()} ({error}); correct it, or change -label_type"
    except (TypeError, AttributeError):
        cause = 'it must have a list "annotation", each item with a "category_id" and a "bbox"'
    except ValueError as error:
        cause = str(error)
    raise InputError(f'"{path}": {cause}')


def _from_line(path: Path, number: int, line: str) -> Annotation:
    label, *corners = line.split()
    try:
        if not label.isdecimal() or len(label) > 9 or len(corners) != 4:
            raise ValueError("write a class's number, and then xmin, ymin, xmax and ymax")
        return Annotation(int(label), _box(*corners))
    except ValueError as error:
        raise InputError(str(error), Location(str(path), number)) from None


def _from_xml(text: str, labels: Mapping[str, int]) -> Annotations:
    def field(element: ElementTree.Element, name: str) -> str:
        if (found := element.findtext(name)) is None:
            raise KeyError(name)
        return found.strip()

    root = ElementTree.fromstring(text)
    if root.tag != "annotation":
        raise KeyError("annotation")
    objects = [
        Annotation(
            _label(field(each, "name"), labels),
            _box(*(field(each, f"bndbox/{corner}") for corner in _CORNERS)),
            each.findtext("difficult", "").strip() == "1",
        )
        for each in root.findall("object")
    ]
    return Annotations(objects, _size(root.findtext("size/height"), root.findtext("size/width")))


def _from_json(text: str, labels: Mapping[str, int]) -> Annotations:
    content, objects = json.loads(text), []
    for each in content["annotation"]:
        if len(each["bbox"]) != 4:
            raise ValueError('a "bbox" must be the left, top, width and height')
        left, top, width, height = map(_number, each["bbox"])
        corners = _box(left, top, left + width, top + height)
        label = _label(str(each["category_id"]), labels)
        objects.append(Annotation(label, corners, bool(each.get("iscrowd"))))
    image = content.get("image", {})
    return Annotations(objects, _size(image.get("height"), image.get("width")))


def _label(name: str, labels: Mapping[str, int]) -> int:
    if name not in labels:
        raise ValueError(f'the label map has no class "{name}"; {suggest(name, labels)}')
    return labels[name]


def _box(*written: Any) -> tuple[float, ...]:
    left, top, right, bottom = corners = tuple(map(_number, written))
    if right < left or bottom < top:
        raise ValueError(
            f"the box from ({left:g}, {top:g}) to ({right:g}, {bottom:g}) is inside out; give its "
            "top left corner and then its bottom right, in pixels"
        )
    return corners


def _size(height: Any, width: Any) -> tuple[float, ...] | None:
    """Some labelling tools write zeros."""
    size = (_number(height or 0), _number(width or 0))
    return size if min(size) > 0 else None


def _number(written: Any) -> float:
    try:
        if math.isfinite(number := float(written)):
            return number
    except (ValueError, OverflowError):
        pass
    raise ValueError(f'"{written}" is not a number; correct it')
