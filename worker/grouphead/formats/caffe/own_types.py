"""Users' classes under the names of layer types, so that a fork's prototxt runs as it is.

As the text is read, each such layer becomes a Python layer, with its fields as JSON in `param_str`.
So workers, output folders and exports need to know nothing of the registration.
"""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from google.protobuf import text_encoding, text_format

from grouphead.errors import InputError, Location, suggest
from grouphead.spec.documents import MAX_DEPTH
from grouphead.spec.forks import TYPES_VARIABLE
from grouphead.user_code.modules import public_names

_CLASS = re.compile(r"[\w.]+:\w+")
_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*+"|'(?:\\.|[^'\\\n])*+'|[\w.+-]+|\S""")
_CLOSERS = {"{": "}", "<": ">"}
_registered: dict[str, str] = {}


def register_layer(name: str, layer_class: type) -> None:
    """Makes each layer of type `name`, in the prototxts that are read from now on, this class.

    It is a `Layer` or a `TracedLayer` at the top level of a module. See `read_fields`.
    """
    module = sys.modules.get(getattr(layer_class, "__module__", ""))
    if (
        not isinstance(layer_class, type)
        or vars(module or sys).get(layer_class.__name__) is not layer_class
    ):
        raise InputError(
            f'cannot register {layer_class!r} as "{name}"; give a class that is defined at the top '
            "level of a module"
        )
    _registered[name] = f"{public_names(layer_class.__module__)}:{layer_class.__name__}"


def read_fields(param_str: str, /, **defaults: Any) -> SimpleNamespace:
    """A registered layer's fields, as attributes. A field with no default here is an error.

    A field whose default is a list is always a list, and no other may be given twice.
    """
    given = json.loads(param_str or "{}")
    for name, value in given.items():
        if name not in defaults:
            raise InputError(f'unknown field "{name}"; {suggest(name, defaults)}')
        if isinstance(defaults[name], list | tuple):
            given[name] = value if isinstance(value, list) else [value]
        elif isinstance(value, list):
            raise InputError(f'field "{name}" takes one value, but has {len(value)}')
    return SimpleNamespace(**defaults | given)


def check_class(where: str) -> str:
    if not _CLASS.fullmatch(where):
        raise ValueError(f'"{where}" names no class; write "module:Class"')
    return where


def own_types() -> dict[str, str]:
    """The `module:Class` of each type that this process registers for all its nets."""
    return _types_of_environment() | _registered


def with_own_types(text: str, file: str, given: Mapping[str, str]) -> str:
    """The text of a net or a solver, in which all else stays on its line."""
    sources = (own_types(), given)
    types = {name.lower(): where for each in sources for name, where in each.items()}
    if not types:
        return text
    try:
        fields = _Reader(text).fields("", 0)
    except ValueError:
        return text  # The real parser says what is wrong.
    pieces, done = [], 0
    for field, new in (edit for layer in _layers(fields) for edit in _edits(layer, types, file)):
        pieces += [text[done : field.start], new, "\n" * text.count("\n", field.start, field.stop)]
        done = field.stop
    return "".join([*pieces, text[done:]])


def _types_of_environment() -> dict[str, str]:
    items = [each.partition("=") for each in re.findall(r"[^,\s]+", os.getenv(TYPES_VARIABLE, ""))]
    for name, sign, where in items:
        if not (name and _CLASS.fullmatch(where)):
            raise InputError(
                f'{TYPES_VARIABLE} has "{name}{sign}{where}"; write Type=module:Class, with commas '
                "between several"
            )
    return {name: where for name, _, where in items}


@dataclass(frozen=True)
class _Field:
    """Each value is a plain one, or a message's list of fields."""

    name: str
    values: list[Any]
    is_list: bool
    start: int
    stop: int
    line: int


class _Reader:
    """Protobuf's library reads no text without a schema. This raises ValueError for bad text."""

    def __init__(self, text: str) -> None:
        self._text, self._line, self._stop = text, 1, 0
        self._tokens = (each for each in _TOKEN.finditer(text) if each[0][0] != "#")
        self._next = next(self._tokens, None)

    def fields(self, closer: str, depth: int) -> list[_Field]:
        found = []
        while self._peek() != closer:
            start, name = self._next.start() if self._next else 0, self._take()
            if not name.isidentifier() or depth > MAX_DEPTH:
                raise ValueError(name)
            line = self._line
            values: list[Any] = []
            self._take_if(":")
            is_list = self._take_if("[")
            while not (self._take_if("]") if is_list else values):
                values.append(self._value(depth))
                self._take_if(",", ";")
            self._take_if(",", ";")
            found.append(_Field(name, values, is_list, start, self._stop, line))
        return found

    def _value(self, depth: int) -> Any:
        token = self._take()
        if token in _CLOSERS:
            fields = self.fields(_CLOSERS[token], depth + 1)
            self._take()
            return fields
        if len(token) > 1 and token[0] in "'\"":
            return text_encoding.CUnescape(token[1:-1]).decode()
        if not re.match(r"[\w.+-]", token):
            raise ValueError(token)
        if token.isidentifier():
            return {"true": True, "false": False}.get(token.lower(), token)
        with suppress(ValueError):
            return text_format.ParseInteger(token, is_signed=True, is_long=True)
        with suppress(ValueError):
            return text_format.ParseFloat(token)
        return token

    def _peek(self) -> str:
        return self._next[0] if self._next else ""

    def _take(self) -> str:
        if (token := self._next) is None:
            raise ValueError("the text ends")
        self._line += self._text.count("\n", self._stop, token.end())
        self._stop, self._next = token.end(), next(self._tokens, None)
        return token[0]

    def _take_if(self, *tokens: str) -> bool:
        return self._peek() in tokens and bool(self._take())


def _layers(fields: list[_Field]) -> Iterator[list[_Field]]:
    for field in fields:
        for message in (each for each in field.values if isinstance(each, list)):
            yield from [message] if field.name == "layer" else _layers(message)


def _edits(
    layer: list[_Field], types: Mapping[str, str], file: str
) -> Iterator[tuple[_Field, str]]:
    own = _plain(layer)
    kind = str(own.get("type"))
    if kind.lower() not in types:
        return
    blocks = [each for each in layer if each.name.endswith("_param")]
    options: dict[str, Any] = {}
    for block in blocks:
        inner = own[block.name] if isinstance(own[block.name], dict) else None
        if inner is None or options.keys() & inner.keys():
            raise InputError(
                f'"{block.name}" must be one block, with no field that another of this layer has',
                Location(file, block.line),
                layer=own.get("name"),
            )
        options |= inner
    module, _, name = types[kind.lower()].partition(":")
    python = f'module: "{module}" layer: "{name}" param_str: {json.dumps(json.dumps(options))}'
    new = f'type: "Python" python_param {{ {python} }} '
    # Caffe's loss layers weigh their first top by 1, and make one if they have none.
    if "Loss" in kind:
        tops = sum(len(each.values) for each in layer if each.name == "top")
        new += "" if tops else f"top: {json.dumps(str(own.get('name', kind)), ensure_ascii=False)} "
        new += "" if "loss_weight" in own else "loss_weight: 1 " + "loss_weight: 0 " * (tops - 1)
    for field in layer:
        if field.name == "type" or field.name.endswith("_param"):
            yield field, new if field.name == "type" else ""


def _plain(fields: list[_Field]) -> dict[str, Any]:
    found: dict[str, list[Any]] = {}
    for field in fields:
        values = (_plain(each) if isinstance(each, list) else each for each in field.values)
        found.setdefault(field.name, []).extend(values)
    lists = {field.name for field in fields if field.is_list}
    return {k: v[0] if len(v) == 1 and k not in lists else v for k, v in found.items()}
