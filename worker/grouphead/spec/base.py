"""What all schemas share: the base model, forgiving field types, and where a value was written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from grouphead.errors import Location

_Item = TypeVar("_Item")


class Spec(BaseModel):
    """Immutable, validated settings. An unknown key is an error."""

    # A schema is built on first use, since a job needs few of the many layers' schemas.
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
        ser_json_inf_nan="constants",
    )


class Origin(Spec):
    """Where a value was written, and where its keys or items (by their index, as text) were.

    `spelling` is what was typed, for a number or boolean that may be meant as text, like `007`.
    """

    file: str | None = None
    line: int | None = None
    spelling: str | None = None
    parts: dict[str, Origin] = Field(default_factory=dict)

    def at(self, *path: str | int) -> Origin:
        """The origin of a nested value, or else of the nearest value that encloses it."""
        origin = self
        for key in path:
            if str(key) not in origin.parts:
                return Origin(file=origin.file, line=origin.line)
            origin = origin.parts[str(key)]
        return origin

    def locate(self, *path: str | int) -> Location | None:
        origin = self.at(*path)
        return None if origin.file is None else Location(origin.file, origin.line)

    def lacks(self, key: str) -> bool:
        """Whether the file left a key out, although its value may have been settled since."""
        return self.file is not None and key not in self.parts

    def with_parts(self, parts: Mapping[str, Origin]) -> Origin:
        return Origin(file=self.file, line=self.line, parts=dict(parts))

    def without(self, key: str) -> Origin:
        return self.with_parts({name: part for name, part in self.parts.items() if name != key})


class Placed(Spec):
    """Settings that know where they were written, which has no bearing on their equality."""

    origin: Origin = Field(default_factory=Origin, repr=False)

    def __eq__(self, other: object) -> bool:
        blank = {"origin": None}
        return type(other) is type(self) and vars(self) | blank == vars(other) | blank


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _upper(value: Any) -> Any:
    return value.upper() if isinstance(value, str) else value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Repeated = Annotated[tuple[_Item, ...], BeforeValidator(_as_list)]
"""A list, for which a lone value may stand."""

Upper = Annotated[_Item, BeforeValidator(_upper)]
"""A choice among upper-case words, typed in any case."""

Lower = Annotated[_Item, BeforeValidator(_lower)]
"""A choice among lower-case words, typed in any case."""

Name = Annotated[str, Field(min_length=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
PositiveCount = Annotated[int, Field(ge=1, lt=2**31)]
