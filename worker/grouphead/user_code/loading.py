"""Finds the classes and functions that a job names, and reports what goes wrong in them."""

import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from grouphead import errors
from grouphead.errors import InputError, Location, suggest
from grouphead.user_code.advice import advice, syntax_advice
from grouphead.user_code.modules import import_module, public_names

COPY_PREFIX = "grouphead-code-"
"""It starts the name of a temporary folder that has a run's kept code, each file under its path."""

_ENGINE_FOLDER = Path(errors.__file__).parent


class ImportFailedError(InputError):
    """`missing` names the module that was not found, if that is the cause."""

    missing = ""


def import_user_object(
    module: str,
    name: str,
    python_path: Sequence[str],
    where: Location | None,
    layer: str | None = None,
) -> Any:
    """The object `name` of `module`, which is sought in the folders of `python_path` first."""
    if module.endswith(".py") or not re.fullmatch(r"[^./\\\0]+(\.[^./\\\0]+)*", module):
        dotted = ".".join(re.findall(r"[^./\\\0]+", module.removesuffix(".py")))
        raise InputError(
            f'"{module}" is not the name of a module; write it as an import does: "{dotted}"',
            where,
            layer=layer,
        )
    try:
        imported = import_module(module, python_path)
    except (Exception, SystemExit) as error:
        failure = ImportFailedError(_import_failure(error, module, python_path), where, layer=layer)
        if isinstance(error, ModuleNotFoundError):
            failure.missing = public_names(error.name or "")
        raise failure from None
    found: Any = imported
    for part in name.split("."):
        if not hasattr(found, part):
            raise InputError(_missing_object(imported, name, python_path), where, layer=layer)
        found = getattr(found, part)
    return found


def user_traceback(error: BaseException) -> str:
    """The traceback of `error` and of its causes, with none of Grouphead's frames.

    It is empty where there are no others, since it would only repeat the error's message. So it is
    for a lack of memory, of which the last line to ask for some is seldom the cause.
    """
    if isinstance(error, MemoryError):
        return ""
    report = traceback.TracebackException.from_exception(error)
    pending, has_frames = [report], False
    while pending:
        each = pending.pop()
        each.stack[:] = [frame for frame in each.stack if is_users_file(frame.filename)]
        has_frames |= bool(each.stack)
        linked = (each.__cause__, each.__context__, *(each.exceptions or ()))
        pending += [other for other in linked if other is not None]
    return public_names("".join(report.format())) if has_frames else ""


def message_of(error: BaseException) -> str:
    """A file that kept code opens is the original, to which the copy's folder only has a link."""
    return re.sub(rf"(?<![^\s'\"])/[^\s'\"]*/{COPY_PREFIX}\w+(?=/)", "", public_names(str(error)))


def describe_failure(error: BaseException) -> str:
    """What user code raised and where, followed by its traceback: the end of a message."""
    summary = f"{type(error).__name__}: {message_of(error)}".removesuffix(": ")
    place = last_place(error)
    if place is None:
        return summary
    fix = advice(error, place.file)
    return f"{place}: {summary}{f'; {fix}' if fix else ''}\n{user_traceback(error)}".rstrip()


def known_fix(error: BaseException) -> str:
    """The end of a message: where user code failed and what to change, if that is known."""
    place = last_place(error)
    fix = place and advice(error, place.file)
    return f"; {place}: {fix}" if fix else ""


def last_place(error: BaseException) -> Location | None:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if is_users_file(frame.filename)
    ]
    # Compiled libraries name source files that are not installed.
    frames = [frame for frame in frames if not frame.filename.endswith(".pyx")]
    return Location(frames[-1].filename, frames[-1].lineno) if frames else None


def is_users_file(file: str) -> bool:
    is_importer = file.startswith("<frozen importlib") or file.endswith("importlib/__init__.py")
    return not is_importer and not Path(file).is_relative_to(_ENGINE_FOLDER)


def _import_failure(error: BaseException, module: str, python_path: Sequence[str]) -> str:
    if isinstance(error, ModuleNotFoundError):
        missing = public_names(error.name or "")
        if f"{module}.".startswith(f"{missing}."):
            return f'module "{module}" was not found{_searched(module, python_path)}'
    if isinstance(error, SyntaxError) and error.filename:
        place = Location(error.filename, error.lineno)
        return f'cannot import "{module}": {place}: {error.msg}; {syntax_advice(error)}'
    return f'cannot import "{module}": {describe_failure(error)}'


_UPLOADED = re.compile(r"/attempt-[^/]+/inputs(/|$)")
"""Where an agent puts a job's files, for as long as it runs."""


def _searched(module: str, python_path: Sequence[str]) -> str:
    *packages, last = module.split(".")
    nearby = [file.stem for each in python_path for file in Path(each, *packages).glob("*.py")]
    fix = suggest(last, nearby)
    if not fix.endswith("?") and any(_UPLOADED.search(each) for each in python_path):
        return (
            f" among the job's uploaded files; add {module.replace('.', '/')}.py with --include, "
            "or to the request's inputs, or list its package in environment.packages"
        )
    if not fix.endswith("?"):
        home = "there" if python_path else "in a folder on PYTHONPATH"
        fix = f"put {module.replace('.', '/')}.py {home}, or install its package"
    return (f" in {', '.join(python_path)}" if python_path else "") + f"; {fix}"


def _missing_object(module: ModuleType, name: str, python_path: Sequence[str]) -> str:
    short_name, file = public_names(module.__name__), getattr(module, "__file__", None)
    names = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
    fix = suggest(name, names) if names else "define it there"
    is_local = file and any(Path(file).is_relative_to(Path(each).resolve()) for each in python_path)
    if python_path and not is_local and not fix.endswith("?"):
        fix = f"if you meant a module of your own, put {short_name}.py in {python_path[0]}"
    return f'module "{short_name}" ({file or "no file"}) has no "{name}"; {fix}'
