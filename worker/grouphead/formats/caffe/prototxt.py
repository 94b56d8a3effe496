"""Protobuf's text format, with the line of every field.

The library's parser reports no positions and stops at the first unknown field. So a first pass
over the library's tokens notes the lines, gathers all unknown names and respells what is
unambiguous (an enum's letter case, a quoted number). The library then parses those tokens.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf import text_format
from google.protobuf.descriptor import FieldDescriptor

from grouphead.errors import InputError, Location, suggest
from grouphead.formats.caffe import messages as caffe_messages
from grouphead.formats.caffe.layer_types import SUPPORTED_TYPES, explain_type, is_slip
from grouphead.formats.caffe.own_types import with_own_types
from grouphead.formats.protobuf_schema import is_repeated
from grouphead.spec.base import Origin
from grouphead.spec.files import StrPath, read_text
from grouphead.spec.net import MAX_LAYERS
from grouphead.spec.validation import MAX_FAULTS, all_at_once
from grouphead.spec.yaml_text import MAX_VALUES

_LAYER_TYPES = {name.lower() for name in SUPPORTED_TYPES}
_QUOTES = ("'", '"')
_CLOSERS = {"{": "}", "<": ">", "[": "]"}
_WORD = re.compile(r"[\w.+-]+", re.ASCII)
_WHOLE_FLOAT = re.compile(r"[-+]?\d{1,20}(\.\d*|(\.\d*)?[eE]\+?\d{1,2})")


@dataclass(frozen=True)
class Parsed:
    """A message and its origin, in which a repeated field has a part for each index."""

    message: Any
    origin: Origin


def parse_prototxt(text: str, message_class: Any, file: str) -> Parsed:
    scanner = _Scanner(text, file)
    origin = scanner.scan(message_class.DESCRIPTOR)
    message = message_class()
    try:
        text_format.Parse("\n".join(scanner.respelt_lines()), message)
    except text_format.ParseError as error:
        cause = str(error).rpartition("': ")[2].rstrip(".")
        raise InputError(f"{cause}; correct it", Location(file, error.GetLine())) from None
    return Parsed(message, origin)


def plain_fields(message: Any) -> dict[str, Any]:
    """The fields that are set, as values of JSON's kinds."""
    return {
        field.name: [_plain(field, item) for item in value]
        if is_repeated(field)
        else _plain(field, value)
        for field, value in message.ListFields()
    }


def _plain(field: Any, value: Any) -> Any:
    if field.message_type is not None:
        return list(value.dim) if field.message_type.name == "BlobShape" else plain_fields(value)
    if field.enum_type is not None:
        return field.enum_type.values_by_number[value].name
    # The shortest decimal that gives this float32 is, as a rule, the one that was typed.
    return float(str(np.float32(value))) if field.type == FieldDescriptor.TYPE_FLOAT else value


class _Scanner:
    def __init__(self, text: str, file: str) -> None:
        self._file = file
        self._line = 1
        self._values = 0
        self._respelt: dict[int, list[str]] = {}
        self._unknown: list[InputError] = []
        self._causes: set[str] = set()
        self._strange_types: list[tuple[str, int]] = []
        self._tokens = text_format.Tokenizer(self._counted(text))

    def scan(self, descriptor: Any) -> Origin:
        try:
            origin = self._fields(descriptor, Origin(file=self._file), closer="")
        except InputError:
            # What follows an unknown field may only seem wrong, so that field is reported.
            if not self._unknown:
                raise
        if self._unknown:
            # Building a net lists unknown types, but this file will not get that far.
            names = list(dict.fromkeys(name for name, _ in self._strange_types))[: MAX_FAULTS + 1]
            causes = {name: explain_type(name, SUPPORTED_TYPES) for name in names}
            types = [
                InputError(causes[name], Location(self._file, line))
                for name, line in self._strange_types
                if name in causes
            ]
            raise all_at_once([*types, *self._unknown])
        return origin

    def respelt_lines(self) -> Iterator[str]:
        return (" ".join(self._respelt.get(line, ())) for line in range(1, self._line + 1))

    def _counted(self, text: str) -> Iterator[str]:
        # The tokenizer draws a line only when it needs one, so the last drawn holds its token.
        for number, line in enumerate(text.rstrip().split("\n"), start=1):
            self._line = number
            yield line

    def _take(self, spelling: str | None = None) -> None:
        self._respelt.setdefault(self._line, []).append(spelling or self._tokens.token)
        self._tokens.NextToken()

    def _take_if(self, *tokens: str) -> bool:
        if found := self._tokens.token in tokens:
            self._take()
        return found

    def _error(self, message: str) -> InputError:
        return InputError(message, Location(self._file, self._line))

    def _unexpected(self, wanted: str) -> InputError:
        token = self._tokens.token
        found = repr(token[:40]) if token else "the end of the file"
        fix = "use straight quotes" if token in tuple("\u2018\u2019\u201c\u201d") else "correct it"
        return self._error(f"expected {wanted}, but found {found}; {fix}")

    def _fields(self, descriptor: Any, origin: Origin, closer: str) -> Origin:
        found: dict[str, list[Origin]] = {}
        while (name := self._tokens.token) != closer:
            if not name:
                raise InputError(f'this block is never closed; add its "{closer}"', origin.locate())
            if not name.isidentifier():
                raise self._unexpected("the name of a field")
            field = descriptor.fields_by_name.get(name)
            if field is None:
                self._skip_unknown(descriptor, name)
            elif name in found and not is_repeated(field):
                first = found[name][0].line
                raise self._error(
                    f'field "{name}" is given twice, first on line {first}; remove one'
                )
            else:
                found.setdefault(name, []).extend(self._field(field))
            self._take_if(",", ";")
        fields = descriptor.fields_by_name
        return origin.with_parts(
            {name: _origin_of(fields[name], items) for name, items in found.items() if items}
        )

    def _field(self, field: Any) -> list[Origin]:
        line = self._line
        self._take()
        if not self._take_if(":") and field.message_type is None:
            raise self._unexpected(f'":" after "{field.name}"')
        if not (is_repeated(field) and self._take_if("[")):
            return [self._value(field, line)]
        items: list[Origin] = []
        while not self._take_if("]"):
            if items and not self._take_if(","):
                raise self._unexpected('"," or "]"')
            items.append(self._value(field, self._line))
        return items

    def _value(self, field: Any, line: int) -> Origin:
        self._values += 1
        if self._values > MAX_VALUES:
            raise self._error(
                f"the file is over the limit of {MAX_VALUES:,} values; keep weights in a caffemodel"
            )
        origin, token = Origin(file=self._file, line=line), self._tokens.token
        if field.message_type is not None:
            if not self._take_if("{", "<"):
                raise self._unexpected(f'"{{" after "{field.name}"')
            origin = self._fields(field.message_type, origin, _CLOSERS[token])
            self._take()
        elif field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
            self._text(field)
            name = token.strip("'\"")
            if field.full_name == "caffe.LayerParameter.type" and name.lower() not in _LAYER_TYPES:
                self._strange_types.append((name, line))
        else:
            self._take(self._word(field))
        return origin

    def _text(self, field: Any) -> None:
        if _WORD.fullmatch(word := self._tokens.token):
            line = self._line
            self._take(f'"{word}"')
            if self._tokens.token in (":", "{", "/"):
                raise InputError(
                    f'"{field.name}" needs its text in quotes; add them', Location(self._file, line)
                )
            return
        if not word.startswith(_QUOTES):
            raise self._unexpected(f'text in quotes for "{field.name}"')
        while (token := self._tokens.token).startswith(_QUOTES):
            if len(token) < 2 or token[-1] != token[0]:
                raise self._error(f"the text {token[:40]} has no closing quote; add it")
            self._take()

    def _word(self, field: Any) -> str:
        """The current token, as the library spells a number, boolean or enum."""
        # In Caffe's parser a minus is a token of its own, so space may follow it.
        if is_negative := self._tokens.token == "-":
            self._tokens.NextToken()
        word = "-" * is_negative + self._tokens.token.strip("'\"").strip()
        if field.enum_type is not None:
            return self._enum_name(field, word)
        is_real = field.type in (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE)
        try:
            if field.type == FieldDescriptor.TYPE_BOOL:
                return str(text_format.ParseBool(word.lower())).lower()
            if is_real:
                return repr(text_format.ParseFloat(word.lower()))
            return str(_whole_number(field, word))
        except ValueError:
            kind = "a number" if is_real else _integer_or_boolean(field)
            raise self._unexpected(f'{kind} for "{field.name}"') from None

    def _enum_name(self, field: Any, word: str) -> str:
        for value in field.enum_type.values:
            if word.replace("_", "").upper() in (value.name.replace("_", ""), str(value.number)):
                return str(value.name)
        advice = suggest(word, field.enum_type.values_by_name)
        if field.containing_type.name == "V1LayerParameter" and not advice.endswith("?"):
            advice = 'newer types need "layer" blocks in place of "layers"'
        self._note_unknown(f'{field.name} cannot be "{word[:40]}"; {advice}')
        return word

    def _note_unknown(self, message: str) -> None:
        self._unknown.append(self._error(message))
        self._causes.add(message)
        if len(self._causes) > MAX_FAULTS or len(self._unknown) > MAX_LAYERS:
            raise self._unknown[-1]

    def _skip_unknown(self, descriptor: Any, name: str) -> None:
        advice = _advise_field(descriptor, name)
        self._note_unknown(f'unknown field "{name}" in {descriptor.name}; {advice}')
        self._take()
        self._take_if(":")
        depth = 0
        while token := self._tokens.token:
            self._take()
            depth += (token in _CLOSERS) - (token in _CLOSERS.values())
            if depth <= 0:
                break


def _origin_of(field: Any, items: list[Origin]) -> Origin:
    if not is_repeated(field):
        return items[0]
    return items[0].with_parts({str(index): item for index, item in enumerate(items)})


def _whole_number(field: Any, word: str) -> int:
    if _WHOLE_FLOAT.fullmatch(word) and float(word).is_integer():
        word = str(int(float(word)))
    return text_format.ParseInteger(
        word,
        is_signed=field.type != FieldDescriptor.TYPE_UINT32,
        is_long=field.type == FieldDescriptor.TYPE_INT64,
    )


def _integer_or_boolean(field: Any) -> str:
    return {
        FieldDescriptor.TYPE_BOOL: "true or false",
        FieldDescriptor.TYPE_UINT32: "a whole number from 0 to 4294967295",
        FieldDescriptor.TYPE_INT32: "a whole number of 32 bits",
    }.get(field.type, "a whole number of 64 bits")


@functools.lru_cache(MAX_FAULTS)
def _advise_field(descriptor: Any, name: str) -> str:
    homes = [
        field.name
        for field in descriptor.fields
        if field.message_type is not None and name in field.message_type.fields_by_name
    ]
    if homes:
        return f"put it inside {' or '.join(homes[:4])}"
    messages = descriptor.file.message_types_by_name
    if descriptor.name == "NetParameter" and name in messages["SolverParameter"].fields_by_name:
        return "it belongs to a solver, and this file should be a net"
    advice = suggest(name, descriptor.fields_by_name)
    if name.endswith("_param"):
        stems = [each.removesuffix("_param") for each in descriptor.fields_by_name]
        if not any(is_slip(name.removesuffix("_param"), stem) for stem in stems):
            return "if it is from a fork of Caffe, register a Python class for that layer's type"
    return advice


_TYPE_BY_ENUM_NAME = {
    name.upper(): name for name in ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")
}
_TEXT_OR_COMMENT = re.compile(r""""(\\.|[^"\\\n])*+"|'(\\.|[^'\\\n])*+'|#.*""")
_SOLVER_FIELD = re.compile(
    r"\b(base_lr|max_iter|lr_policy|train_net|test_iter)[ \t]*:|net_param[ \t:]*[{<]"
)
_JOB_KEY = re.compile(r"\bsolver[ \t]*:")
_LAYER = re.compile(r"\blayers?[\s:]*[{<]")


def is_solver_text(text: str) -> bool:
    """Whether it is a solver's, and not a job's or a net's."""
    names = _TEXT_OR_COMMENT.sub("", text)
    return bool(_SOLVER_FIELD.search(names)) and not _JOB_KEY.search(names)


def read_solver(path: StrPath) -> Parsed:
    """A SolverParameter, with the older `solver_type` turned into `type`.

    Nets written inside it are left as they are, as in Caffe: `net_from_message` upgrades those.
    """
    text = read_text(path)
    if _LAYER.search(_TEXT_OR_COMMENT.sub("", text)) and not is_solver_text(text):
        raise InputError(
            "this is a net, where a solver was expected; give the solver file that names it",
            Location(str(path)),
        )
    parsed = parse_prototxt(
        with_own_types(text, str(path), {}), caffe_messages.SolverParameter, str(path)
    )
    solver, origin = parsed.message, parsed.origin
    if not solver.ListFields():
        raise InputError("the solver is empty; give it net, base_lr and max_iter", origin.locate())
    if not solver.HasField("solver_type"):
        return parsed
    if solver.HasField("type"):
        raise InputError(
            'both "type" and the older "solver_type" are given; remove "solver_type"',
            origin.locate("solver_type"),
        )
    solver.type = _TYPE_BY_ENUM_NAME[solver.SolverType.Name(solver.solver_type)]
    solver.ClearField("solver_type")
    parts = origin.without("solver_type").parts | {"type": origin.at("solver_type")}
    return Parsed(solver, origin.with_parts(parts))
