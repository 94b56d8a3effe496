"""An op apart from its storages and its symbols, so that ops which are alike can be told cheaply.

A deep net repeats a few ops many times, and a new shape changes only the numbers in them.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from operator import getitem
from types import NoneType
from typing import Any, TypeVar, cast

import numpy as np

from grouphead.ir.symbols import Symbol, computed, getter, is_symbolic, plain
from grouphead.ir.tensors import Storage

_T = TypeVar("_T")

_Part = tuple[Any, ...]
"""A class and the places of its fields, or one of the marks below and its argument."""

_FIXED, _REAL, _HOLE, _REAL_HOLE = range(4)

_CONSTANTS = (NoneType, int, str, bytes, Enum, np.generic)
"""In anything else, such as a function, a symbol or a storage could hide."""


class Form:
    """How to build a tree of tuples and dataclasses from the numbers that fill its holes.

    Equal forms are one object. Reals are kept as text, which tells zero from minus zero.
    """

    def __init__(self, parts: tuple[_Part, ...]) -> None:
        self.parts = parts

    @property
    def hole_count(self) -> int:
        return len(self._recipe[1])

    def build(
        self, numbers: Sequence[Any], given: Sequence[Storage] = ()
    ) -> tuple[Any, list[Storage]]:
        """The tree and its storages, which after those that are `given` are new."""
        start, holes, makers, storages = self._recipe
        made = start.copy()
        for (place, is_real), number in zip(holes, numbers, strict=True):
            made[place] = computed(float.fromhex, number) if is_real else number
        if given:
            for place, storage in zip(storages, given, strict=False):
                made[place] = storage
            makers = [each for each in makers if made[each[0]] is None]
        for place, make, fields in makers:
            made[place] = make(fields(made))
        return made[-1], [made[place] for place in storages]

    @functools.cached_property
    def _recipe(self) -> tuple[list[Any], list[Any], list[Any], list[int]]:
        start: list[Any] = [None] * len(self.parts)
        holes, makers, storages = [], [], []
        varying: set[int] = set()
        for place, (kind, *fields) in enumerate(self.parts):
            if kind in (_FIXED, _REAL):
                start[place] = fields[0] if kind == _FIXED else float.fromhex(fields[0])
                continue
            if kind in (_HOLE, _REAL_HOLE):
                holes.append((place, kind == _REAL_HOLE))
            elif kind is Storage:
                makers.append((place, _maker(kind), getter(fields[1:])))
                storages.append(place)
            elif varying.isdisjoint(fields):
                start[place] = _maker(kind)(getter(fields)(start))
                continue
            else:
                makers.append((place, _maker(kind), getter(fields)))
            varying.add(place)
        return start, holes, makers, storages


_forms: weakref.WeakValueDictionary[tuple[_Part, ...], Form] = weakref.WeakValueDictionary()


def take_apart(
    tree: object, *, every_number: bool = False
) -> tuple[Form, list[Any], list[Storage]]:
    """The form, what fills its holes, and the storages in the order in which `build` gives them.

    Symbols leave holes. With `every_number`, so do all integers, reals and tables.
    """
    parts: dict[_Part, int] = {}
    numbers: list[Any] = []
    storages: list[Storage] = []
    seen: dict[int, int] = {}

    def hole(kind: int, number: object) -> _Part:
        numbers.append(number)
        return kind, len(numbers)

    def visit(node: Any) -> int:
        kind: Any = type(node)
        if names := _field_names(kind):
            if id(node) in seen:
                return seen[id(node)]
            if kind is Storage:
                fields = [visit(getattr(node, n) if n != "name" else "operand") for n in names]
                part: _Part = (kind, len(storages), *fields)
                storages.append(node)
            else:
                part = (kind, *[visit(getattr(node, name)) for name in names])
            place = seen[id(node)] = parts.setdefault(part, len(parts))
            return place
        if kind is tuple and (every_number or not all(isinstance(each, int) for each in node)):
            part = (tuple, *map(visit, node))
        elif every_number and kind in (int, float, bytes):
            part = hole(_REAL_HOLE, node.hex()) if kind is float else hole(_HOLE, node)
        elif isinstance(node, float):
            text = computed(float.hex, node) if kind is Symbol else node.hex()
            part = hole(_REAL_HOLE, text) if is_symbolic(text) else (_REAL, text)
        elif kind is not tuple and kind is not Symbol:
            if not isinstance(node, _CONSTANTS):
                raise TypeError(f"an op cannot hold a {kind.__name__}")
            part = (_FIXED, node, kind)
        else:
            part = hole(_HOLE, node) if is_symbolic(node) else (_FIXED, plain(node), node.__class__)
        return parts.setdefault(part, len(parts))

    visit(tree)
    key = tuple(parts)
    return _forms.get(key) or _forms.setdefault(key, Form(key)), numbers, storages


def recomputed(function: Callable[[Any], _T], argument: object) -> _T:
    """`function(argument)`, for code that must see plain numbers. Each replay calls it again.

    Both are trees. Every number of the result is a symbol, and a guard holds it to its form.
    """
    form, numbers, storages = take_apart(argument)

    def call(*numbers: Any) -> tuple[Any, ...]:
        plain_argument, own = form.build(numbers)
        new_form, found, _ = take_apart((tuple(own), function(plain_argument)), every_number=True)
        return new_form, *found

    outcome = computed(call, *numbers)
    new_form = plain(computed(getitem, outcome, 0))
    found = [computed(getitem, outcome, 1 + place) for place in range(new_form.hole_count)]
    (_, result), _ = new_form.build(found, storages)
    return cast(_T, result)


class _FieldNames(dict[Hashable, tuple[str, ...]]):
    def __missing__(self, kind: Any) -> tuple[str, ...]:
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        return self.setdefault(kind, tuple(each.name for each in fields))


_field_names = _FieldNames().__getitem__


@functools.cache
def _maker(kind: type) -> Callable[[Sequence[Any]], Any]:
    """A frozen dataclass's own constructor takes several times as long."""
    names = _field_names(kind)

    def make(values: Sequence[Any]) -> Any:
        made: Any = object.__new__(kind)
        made.__dict__.update(zip(names, values))  # noqa: B905
        return made

    return tuple if kind is tuple else make
