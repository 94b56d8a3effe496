"""Checks plain values against a schema, and words the first fault with its place and its fix."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from grouphead.errors import InputError, suggest
from grouphead.spec.base import Origin
from grouphead.spec.net import LAYER_KEYS

# What Caffe and other tools call a job's settings, where the nearest spelling would mislead.
_NET = 'write "net" at the top of the job, and give a layer "phase" to keep it to one net'
_SPLIT = 'to hold data out of data.train, write "test: {split: 0.2}", with no format or path'
_RATE = 'it is called "base_lr"'

ADVICE_BY_KEY = {
    "solver.iter_size": (
        "a step adds up batch_size / shard_size passes, so keep shard_size at the samples of one "
        "pass, and set batch_size to shard_size x iter_size x workers"
    ),
    "solver.random_seed": 'write "seed" at the top of the job',
    "solver.solver_mode": "set resources.device to cpu or cuda",
    "solver.device_id": "choose GPUs with --gpus when you run the job",
    "solver.solver_type": 'it is called "type"',
    "solver.net_param": _NET,
    "solver.train_net": _NET,
    "solver.train_net_param": _NET,
    "solver.test_net": _NET,
    "solver.test_net_param": _NET,
    "solver.snapshot_diff": "snapshots hold no diffs; remove it",
    "solver.layer_wise_reduce": "gradients are exchanged as soon as they are whole; remove it",
    "solver.lr": _RATE,
    "solver.learning_rate": _RATE,
    "data.train.split": _SPLIT,
    "data.test.split": _SPLIT,
    "solver.max_epochs": 'it is called "epochs"',
    "solver.early_stopping": 'it is called "patience"',
    "solver.freeze": 'write it under "net"',
    "freeze": 'write it under "net"',
    "epochs": 'write it under "solver"',
    "resources.gpus": "give their number as resources.workers, or choose them with --gpus",
}

CHOICE_BY_SYNONYM = {"gpu": "cuda", "fp32": "float32", "f32": "float32", "bf16": "bfloat16"}


_Model = TypeVar("_Model", bound=BaseModel)
_Path = tuple[str | int, ...]

_EXPONENT_FORM = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE]\+?[0-9]+")

_WHOLE_NUMBER = "must be a whole number, not {given}"
_NUMBER = "must be a number, not {given}"
_BOOLEAN = "must be true or false, not {given}"
_MAPPING = 'must be a mapping of "key: value" pairs, not {given}'
_LIST = "must be a list, not {given}"
_WORDING = {
    "int_type": _WHOLE_NUMBER,
    "int_parsing": _WHOLE_NUMBER,
    "int_from_float": _WHOLE_NUMBER,
    "int_parsing_size": "is too large at {given}; use a smaller number",
    "float_type": _NUMBER,
    "float_parsing": _NUMBER,
    "finite_number": "must be a finite number, not {given}",
    "bool_type": _BOOLEAN,
    "bool_parsing": _BOOLEAN,
    "string_type": "must be text, not {given}; write it in quotes",
    "string_too_short": "is empty; give it a value",
    "dict_type": _MAPPING,
    "model_type": _MAPPING,
    "model_attributes_type": _MAPPING,
    "list_type": _LIST,
    "tuple_type": _LIST,
    "too_short": "needs at least {min_length} value(s), but has {actual_length}",
    "too_long": "takes at most {max_length} value(s), but has {actual_length}",
    "greater_than": "must be above {gt:,}, not {given}",
    "greater_than_equal": "must be at least {ge:,}, not {given}",
    "less_than": "must be below {lt:,}, not {given}",
    "less_than_equal": "must be at most {le:,}, not {given}",
}


@dataclass(frozen=True)
class _Fault:
    path: _Path
    message: str


def validate(model: type[_Model], data: Any, origin: Origin, *, layer: str | None = None) -> _Model:
    """`data` as a `model`, or else an InputError at the line of `origin` that is at fault."""
    try:
        result = _validated(model, data)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and the spelling is the cause.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        fault = _explain(first, model, data, is_layer=layer is not None)
    else:
        misread = next(_booleans_read_as_numbers(data, result, ()), None)
        if misread is None:
            return result
        fault = misread
    raise InputError(fault.message, origin.locate(*fault.path), layer=layer)


def describe(value: Any) -> str:
    """A user's value, as a message shows it."""
    if value is None:
        return "empty"
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else text[:57] + "..."


def _validated(model: type[_Model], data: Any) -> _Model:
    """Pydantic reads "1000" and 1e3 as whole numbers, but "1e3" only once it has been respelt."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        numbers = {
            _written_path(each["loc"], data): float(each["input"])
            for each in error.errors(include_url=False)
            if each["type"] == "int_parsing" and _EXPONENT_FORM.fullmatch(str(each["input"]))
        }
        if not numbers:
            raise
    return model.model_validate(_replaced(data, numbers))


def _replaced(data: Any, values: Mapping[_Path, Any]) -> Any:
    if () in values:
        return values[()]
    within: dict[Any, dict[_Path, Any]] = {}
    for path, value in values.items():
        within.setdefault(path[0], {})[path[1:]] = value
    copy: Any = dict(data) if isinstance(data, Mapping) else list(data)
    for key, own in within.items():
        copy[key] = _replaced(data[key], own)
    return copy


def _explain(error: ErrorDetails, model: type[BaseModel], data: Any, is_layer: bool) -> _Fault:
    kind, steps, context = error["type"], error["loc"], error.get("ctx", {})
    if kind in ("extra_forbidden", "missing") and isinstance(steps[-1], str):
        parent = _written_path(steps[:-1], data)
        noun = "option" if is_layer else "key"
        named = f'{noun} "{steps[-1]}"' + (f" in {_spell(parent)}" if parent else "")
        if kind == "missing":
            return _Fault(parent, f"{named} is missing; add it")
        models = _models_at(model, steps[:-1])
        keys = [key for each in models for key in _keys(each)]
        place = _spell((*parent, steps[-1]))
        homes = _homes(steps[-1], models, parent) or _homes(steps[-1], [model], ())
        # A key is among its own homes where only another format of data takes it.
        is_misplaced = homes and place not in homes
        advice = (
            ADVICE_BY_KEY.get(place)
            or (is_misplaced and f"move it to {' or '.join(homes)}")
            or _advise_key(steps[-1], keys, LAYER_KEYS if is_layer and not parent else ())
        )
        return _Fault((*parent, steps[-1]), f"unknown {named}; {advice}")
    path = _written_path(steps, data)
    subject, given = _spell(path) or "the content", error["input"]
    if kind in ("union_tag_invalid", "union_tag_not_found"):
        key = context["discriminator"].strip("'")
        tags = [tag for each in _models_at(model, steps) for tag in _choices(each, key)]
        if kind == "union_tag_not_found" or not isinstance(given, Mapping):
            return _Fault(path, f'{subject} needs a "{key}"; choose from {", ".join(tags)}')
        return _bad_choice((*path, key), given.get(key), tags)
    if kind in ("literal_error", "enum"):
        choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return _bad_choice(path, _value_at(data, path), choices)
    if kind in ("value_error", "assertion_error"):
        return _Fault(path, f"{subject}: {context['error']}" if path else str(context["error"]))
    if given is None:
        return _Fault(path, f"{subject} is empty; give it a value, or remove it")
    if kind in _WORDING:
        wording = _WORDING[kind].format(given=describe(given), **context)
        return _Fault(path, f"{subject} {wording}")
    return _Fault(path, f"{subject} cannot be {describe(given)}: {error['msg']}")


def _bad_choice(path: _Path, given: Any, choices: Sequence[str]) -> _Fault:
    meant = CHOICE_BY_SYNONYM.get(str(given).lower(), "")
    advice = suggest(meant if meant in choices else str(given), choices)
    return _Fault(path, f"{_spell(path)} cannot be {describe(given)}; {advice}")


def _homes(key: str, models: Sequence[type[BaseModel]], path: _Path) -> list[str]:
    """The nearest places that take `key`, in `models` or inside them."""
    level = [(path, model) for model in models]
    while level:
        if found := [_spell((*at, key)) for at, model in level if key in _keys(model)]:
            return [each if "." in each else "the top level" for each in dict.fromkeys(found)]
        # An origin is not written by users, and layers are checked one by one.
        level = [
            ((*at, name), inner)
            for at, model in level
            for name, field in model.model_fields.items()
            if name not in ("origin", "layers")
            for inner in _models_in(field.annotation)
        ]
    return []


def _advise_key(key: str, keys: Sequence[str], keys_beside: Sequence[str]) -> str:
    if "\xa0" in key:
        return "replace the line's non-breaking spaces with plain ones"
    if ":" in key or "=" in key:
        return 'write "key: value", with a space after the colon'
    if key.endswith("_param") and keys_beside:
        return 'write its fields directly in the layer, beside "type"'
    likeliest = suggest(key, [*keys, *keys_beside])
    return likeliest if likeliest.endswith("?") else suggest(key, keys)


def _written_path(steps: _Path, data: Any) -> _Path:
    """Pydantic's path, less the names of union members and the index of a lone value."""
    path = []
    for step in steps:
        if (isinstance(data, Mapping) and step in data) or (
            isinstance(data, list | tuple) and isinstance(step, int) and step < len(data)
        ):
            path.append(step)
            data = _value_at(data, (step,))
    return tuple(path)


def _value_at(data: Any, path: _Path) -> Any:
    for step in path:
        data = data[step]
    return data


def _spell(path: _Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]


def _models_at(model: type[BaseModel], steps: _Path) -> list[type[BaseModel]]:
    """The models that may describe the value at one of pydantic's paths."""
    models = [model]
    for step in steps:
        fields = [each.model_fields[step] for each in models if step in each.model_fields]
        if fields:
            models = [inner for field in fields for inner in _models_in(field.annotation)]
        else:
            tagged = [m for m in models if any(step in _choices(m, key) for key in m.model_fields)]
            models = tagged or models
    return models


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _choices(model: type[BaseModel], key: str) -> list[str]:
    return [each for each in get_args(model.model_fields[key].annotation) if isinstance(each, str)]


def _keys(model: type[BaseModel]) -> list[str]:
    return [field.alias or key for key, field in model.model_fields.items() if key != "origin"]


def _booleans_read_as_numbers(given: Any, read: Any, path: _Path) -> Iterator[_Fault]:
    """Pydantic takes `true` for 1 unless it is strict, and then it refuses a quoted number."""
    if isinstance(read, tuple | list):
        if isinstance(given, tuple | list):
            for index, pair in enumerate(zip(given, read, strict=False)):
                yield from _booleans_read_as_numbers(*pair, (*path, index))
        elif read:
            yield from _booleans_read_as_numbers(given, read[0], path)
    elif isinstance(given, Mapping) and isinstance(read, BaseModel):
        for key, value in given.items():
            yield from _booleans_read_as_numbers(value, vars(read).get(key), (*path, key))
    elif isinstance(given, bool) and type(read) in (int, float):
        yield _Fault(path, f"{_spell(path)} {_NUMBER.format(given=describe(given))}")


MAX_FAULTS = 100


def all_at_once(faults: Sequence[InputError]) -> InputError:
    """The first fault in the file, with a message that has a line for each cause."""
    alike: dict[str, list[InputError]] = {}
    for fault in sorted(faults, key=lambda fault: (fault.where and fault.where.line) or 0):
        alike.setdefault(fault.cause, []).append(fault)
    groups = list(alike.values())
    first = groups[0][0]
    lines = [
        f"{fault} (and in {len(others)} more place(s))" if others else str(fault)
        for fault, *others in groups[:MAX_FAULTS]
    ]
    if len(groups) > MAX_FAULTS:
        lines.append(f"there are more faults than these {MAX_FAULTS}")
    first.args = ("\n".join(lines),)
    return first
