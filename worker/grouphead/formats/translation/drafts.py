"""The layers that operators become, and the names that they and their blobs end up with."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from grouphead.errors import InputError
from grouphead.formats.translation.operator import Operator
from grouphead.spec.base import Origin
from grouphead.spec.net import LayerSpec
from grouphead.spec.validation import validate

_Operator = TypeVar("_Operator", bound=Operator)
_Value = TypeVar("_Value")


@dataclass(frozen=True, eq=False)
class Computed:
    """A top of a layer, which takes `name` unless a later one does."""

    name: str


@dataclass(frozen=True)
class Unavailable:
    """A blob that is not translated, which matters only if something reads it."""

    error: InputError


@dataclass(frozen=True, eq=False)
class Draft:
    """A layer, which takes `name` unless another does. `param` is as in a job file."""

    name: str
    type: str
    bottoms: Sequence[Computed]
    tops: Sequence[Computed]
    options: Mapping[str, Any]
    origin: Origin
    weights: Sequence[NDArray[Any]] = ()
    phase: str | None = None
    param: Sequence[Mapping[str, Any]] = ()


@dataclass(frozen=True)
class Step(Generic[_Operator, _Value]):
    """One operator's translation: its inputs' values, and the list that its layers join."""

    op: _Operator
    values: Sequence[_Value | Unavailable]
    drafts: list[Draft] = field(default_factory=list)

    def value(self, index: int) -> _Value:
        if index >= len(self.values):
            raise self.op.error(f"it needs {index + 1} input(s), but has {len(self.values)}")
        if isinstance(value := self.values[index], Unavailable):
            raise value.error
        return value


def finish(
    drafts: Sequence[Draft], names: Mapping[Computed, str]
) -> tuple[list[LayerSpec], dict[str, list[NDArray[np.float32]]]]:
    """The layers and their weights. `names` holds the blobs that users know by name."""
    blobs, layers = _blob_names(drafts, names), _layer_names(drafts)
    specs = [
        validate(
            LayerSpec,
            {
                "name": layers[draft],
                "type": draft.type,
                "bottom": [blobs[bottom] for bottom in draft.bottoms],
                "top": [blobs[top] for top in draft.tops],
                "phase": draft.phase,
                "param": draft.param,
                "options": draft.options,
                "origin": draft.origin.with_parts({}),
            },
            draft.origin,
        )
        for draft in drafts
    ]
    return specs, {
        layers[draft]: [np.asarray(each, np.float32) for each in draft.weights]
        for draft in drafts
        if draft.weights
    }


def _blob_names(drafts: Sequence[Draft], known: Mapping[Computed, str]) -> dict[Computed, str]:
    """A graph may write to any name again, but a layer only to the name of one of its bottoms.

    So a blob shares the name of the one made from it in place, and otherwise gets a number.
    """
    names, taken = dict(known), set(known.values())
    read_later: set[Computed] = set()
    for draft in reversed(drafts):
        for top in draft.tops:
            if top not in names:
                names[top] = _unused([top.name], taken)
            for bottom in draft.bottoms:
                if bottom.name == top.name and bottom not in names and bottom not in read_later:
                    names[bottom] = names[top]
                    break
        read_later.update(draft.bottoms)
    return names


def _layer_names(drafts: Iterable[Draft]) -> dict[Draft, str]:
    """Layers that have weights choose first, since users look weights up by these names."""
    taken: set[str] = set()
    return {
        draft: _unused([draft.name, f"{draft.name}/{draft.type}"], taken)
        for draft in sorted(drafts, key=lambda draft: not draft.weights)
    }


def _unused(wishes: Sequence[str], taken: set[str]) -> str:
    name, number = next((each for each in wishes if each not in taken), wishes[-1]), 1
    while name in taken:
        number += 1
        name = f"{wishes[-1]}#{number}"
    taken.add(name)
    return name
