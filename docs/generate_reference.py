"""Writes docs/reference/ from the command line's parsers and the job's and layers' models.

The words that the source does not hold are in reference.toml, beside this file.
"""

import argparse
import inspect
import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from grouphead.layers.base import ANY_NUMBER, LayerType
from grouphead.layers.fillers import Filler
from grouphead.layers.registry import layer_types
from grouphead.spec.job import JobSpec
from grouphead.spec.net import LAYER_KEYS, LayerSpec
from grouphead_service.cli import commands, options
from grouphead_service.cli.commands.models import add_model_arguments
from grouphead_service.cli.exit_codes import ExitCode
from grouphead_service.cli.main import build_parser

FOLDER = Path(__file__).with_name("reference")
WORDS = tomllib.loads(Path(__file__).with_name("reference.toml").read_text(encoding="utf-8"))

_NOTICE = "<!-- Written by `make generated`. Edit the source or ../reference.toml instead. -->"


def render() -> dict[str, str]:
    """Each page's text, by its file's name."""
    pages = {
        "commands": _commands(),
        "environment": _environment(),
        "job-keys": _job_keys(),
        "layers": _layers(),
    }
    return {
        f"{name}.md": "\n\n".join([_NOTICE, WORDS["introductions"][name].strip(), *blocks]) + "\n"
        for name, blocks in pages.items()
    }


def _table(titles: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    head, *body = ([cell.replace("|", r"\|") for cell in row] for row in (titles, *rows))
    lines = [f"| {' | '.join(row)} |" for row in (head, *body)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def _require_the_same(what: str, in_source: Iterable[str], described: Iterable[str]) -> None:
    if differing := sorted(set(in_source) ^ set(described)):
        raise ValueError(
            f"docs/reference.toml and the source disagree on {what}: {', '.join(differing)}; "
            "describe each one that exists, and no other"
        )


# Commands, variables and exit codes

_SHARED_ARGUMENTS = {
    "Job": options.add_job_arguments,
    "Model": add_model_arguments,
    "Client": options.add_client_arguments,
}


def _commands() -> Iterator[str]:
    summaries = ((f"[`{name}`](#{name})", text) for name, text in commands.SUMMARIES.items())
    yield _table(("Command", "What it does"), summaries)
    shared = {}
    for kind, add_arguments in _SHARED_ARGUMENTS.items():
        add_arguments(parser := argparse.ArgumentParser())
        shared[kind] = list(_arguments(parser))
    for name, parser in _descendants(build_parser(commands.SUMMARIES)):
        yield f"{'###' if ' ' in name else '##'} {name}"
        yield from [str(parser.description)] if _children(parser) else _usage(name, parser, shared)
    for kind, rows in shared.items():
        yield f"## {kind} arguments"
        yield _table(("Argument", "Meaning"), rows)


def _usage(
    name: str, parser: argparse.ArgumentParser, shared: Mapping[str, list[tuple[str, str]]]
) -> Iterator[str]:
    operands = (_spelling(each) for each in parser._actions if not each.option_strings)
    synopsis, rows = f"`{' '.join(['grouphead', name, *operands])}`", list(_arguments(parser))
    for kind, common in shared.items():
        if set(common) <= set(rows):
            synopsis += f", with the [{kind.lower()} arguments](#{kind.lower()}-arguments)"
            rows = [row for row in rows if row not in common]
    yield synopsis
    if rows:
        yield _table(("Argument", "Meaning"), rows)


def _children(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    groups = (each for each in parser._actions if isinstance(each, argparse._SubParsersAction))
    return {name: child for group in groups for name, child in group.choices.items()}


def _descendants(parser: argparse.ArgumentParser) -> Iterator[tuple[str, argparse.ArgumentParser]]:
    for name, child in _children(parser).items():
        yield name, child
        yield from ((f"{name} {inner}", leaf) for inner, leaf in _descendants(child))


def _arguments(parser: argparse.ArgumentParser) -> Iterator[tuple[str, str]]:
    for action in parser._actions:
        if action.dest != "help" and action.help != argparse.SUPPRESS:
            meaning = (action.help or "") % vars(action)
            meaning += " (required)" * bool(action.required and action.option_strings)
            yield f"`{_spelling(action)}`", re.sub(r"[<*~]", r"\\\g<0>", meaning)


def _spelling(action: argparse.Action) -> str:
    value = str(action.metavar or "|".join(action.choices or ()) or action.dest.upper())
    forms = {0: "", "?": f"[{value}]", "*": f"[{value}...]", "+": f"{value}..."}
    return f"{', '.join(action.option_strings)} {forms.get(action.nargs, value)}".strip()


def _environment() -> Iterator[str]:
    variables, codes = WORDS["variables"], WORDS["exit-codes"]
    _require_the_same("the exit codes", (code.name for code in ExitCode), codes)
    yield "## Environment variables"
    yield _table(("Variable", "Meaning"), ((f"`{name}`", text) for name, text in variables.items()))
    yield "## Exit codes"
    yield _table(("Code", "Meaning"), ((str(code.value), codes[code.name]) for code in ExitCode))


# The job file's keys

_Model = type[BaseModel]
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", dict: "mapping"}


def _job_keys() -> Iterator[str]:
    paths: dict[tuple[_Model, ...], str] = {}
    _find_mappings((JobSpec,), "job", paths)
    sections = WORDS["keys"]
    _require_the_same("the job's mappings", paths.values(), sections)
    titles = {model: sections[path]["_title"] for kinds, path in paths.items() for model in kinds}
    by_path = {path: kinds for kinds, path in paths.items()}
    for path, words in sections.items():
        yield f"## {words['_title']}"
        yield words["_text"].strip()
        yield _key_table(path, by_path[path], titles)


def _find_mappings(
    kinds: tuple[_Model, ...], path: str, paths: dict[tuple[_Model, ...], str]
) -> None:
    """Notes the first path to each mapping. A data source is one mapping of several kinds."""
    paths[kinds] = path
    for key, field in (item for model in kinds for item in _keys(model).items()):
        seen = {model for each in paths for model in each}
        if inner := tuple(model for model in _models(field.annotation) if model not in seen):
            _find_mappings(inner, f"{path}.{key}".removeprefix("job."), paths)


def _keys(model: _Model) -> dict[str, FieldInfo]:
    """A model's fields, as YAML names them."""
    fields = model.model_fields
    if model is LayerSpec:
        return {key: fields[key.removeprefix("run_")] for key in LAYER_KEYS}
    return {key: field for key, field in fields.items() if key != "origin"}


def _models(annotation: Any) -> list[_Model]:
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for inner in get_args(annotation) for model in _models(inner)]


def _key_table(path: str, kinds: tuple[_Model, ...], titles: Mapping[_Model, str]) -> str:
    words = {key: text for key, text in WORDS["keys"][path].items() if not key.startswith("_")}
    defaults = WORDS["keys"][path].get("_defaults", {})
    formats: dict[tuple[str, ...], list[str]] = {}
    used = []
    for model in kinds:
        fields = _keys(model)
        name, *others = _choices(fields["format"].annotation) if len(kinds) > 1 else [""]
        for key, field in fields.items():
            if key != "format":
                used.append(f"{key} of {name}" if f"{key} of {name}" in words else key)
                default = defaults[key] if key in defaults else _default(field)
                row = f"`{key}`", _type(field.annotation, titles), default, words.get(used[-1], "")
                formats.setdefault(row, []).append(", ".join(f"`{n}`" for n in (name, *others)))
    _require_the_same(f'the keys of "{path}"', used, words)
    if len(kinds) == 1:
        return _table(("Key", "Type", "Default", "Meaning"), formats)
    rows = (
        (key, "All" if len(names) == len(kinds) else ", ".join(names), *rest)
        for (key, *rest), names in formats.items()
    )
    return _table(("Key", "Formats", "Type", "Default", "Meaning"), rows)


def _type(annotation: Any, titles: Mapping[_Model, str]) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type(parts[0], titles)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in parts)
    if origin in (Union, UnionType):
        names = (_type(part, titles) for part in parts if part is not NoneType)
        return " or ".join(dict.fromkeys(names))
    if origin is tuple:
        return f"list of {_type(parts[0], titles)}"
    if annotation in titles:
        title = titles[annotation].lower()
        return f"[{title}](#{title.replace(' ', '-')})"
    return _TYPE_NAMES[origin or annotation]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "Required"
    value = field.get_default(call_default_factory=True)
    is_empty = value in (None, (), "", {}) or isinstance(value, BaseModel)
    return "" if is_empty else f"`{_spell(value)}`"


# Layers


def _layers() -> Iterator[str]:
    sections = {title: names.split() for title, names in WORDS["layer-sections"].items()}
    types = dict(sorted((each.__name__, each) for each in layer_types().values()))
    sections["From Caffe's forks"] = [
        name for name, each in types.items() if ".forks." in each.__module__
    ]
    listed = {name for names in sections.values() for name in names}
    sections["Beyond Caffe"] = [name for name in types if name not in listed]
    for title, names in sections.items():
        yield f"## {title}"
        rows = _layer_rows(types[name] for name in names)
        yield _table(("Type", "Bottoms, tops", "Meaning", "Options"), rows)
    yield from ("## Fillers", _prose(Filler), f"Options: {_options(Filler)}.")


def _layer_rows(family: Iterable[type[LayerType]]) -> Iterator[tuple[str, ...]]:
    first_with: dict[str, str] = {}
    for each in family:
        options = _options(each)
        first = first_with.setdefault(options, each.__name__)
        if first != each.__name__ and options.count(",") > 1:
            options = f"The same as {first}'s"
        counts = f"{_count(each.bottom_count)}, {_count(each.top_count)}"
        yield f"`{each.__name__}`", counts, _prose(each), options


def _prose(model: _Model) -> str:
    return " ".join(inspect.cleandoc(model.__doc__ or "").split())


def _count(allowed: range) -> str:
    if allowed.stop == ANY_NUMBER.stop:
        return f"{allowed.start}+"
    return str(allowed.start) if len(allowed) == 1 else f"{allowed.start}-{allowed[-1]}"


def _options(model: _Model) -> str:
    fields = model.model_fields.items()
    return ", ".join(_option(name, field) for name, field in fields if name != "engine")


def _option(name: str, field: FieldInfo) -> str:
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    values = [] if default in (None, (), "") else [_spell(default)]
    values += [choice for choice in _choices(field.annotation) if choice not in values]
    if field.is_required():
        return f"**`{name}`**" + f" ({'/'.join(values)})" * bool(values)
    if default is None and values:
        return f"`{name}` ({'/'.join(values)})"
    return f"`{name}={'/'.join(values)}`" if values else f"`{name}`"


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(map(_spell, get_args(annotation)))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def _spell(value: Any) -> str:
    if isinstance(value, Filler):
        return f"constant {value.value:g}" if value.type == "constant" else value.type
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_spell, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


if __name__ == "__main__":
    for file_name, page in render().items():
        (FOLDER / file_name).write_text(page, encoding="utf-8")
