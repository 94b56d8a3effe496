"""Guesses from its text which files and variables a job's own Python reads. Nothing is run.

Code may well do without one that it cannot find, and then trains another model elsewhere.
"""

import ast
import glob
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from grouphead.spec.data import PythonSource
from grouphead.spec.files import absolute_path
from grouphead.spec.job import JobSpec
from grouphead.user_code.files import job_code, syntax_tree

_PATH_CALLS = r"(?i).*(path|open|load|read|file|dir|glob|exists|walk).*|join"
_OWN_VARIABLES = r"GROUPHEAD_.*|CUDA_VISIBLE_DEVICES|(PYTHON)?PATH|HOME|TMPDIR"
_MOST_MATCHES = 100


@dataclass(frozen=True)
class Mentions:
    """Only those that this machine has. A path that starts with "~" is left so."""

    paths: tuple[Path, ...]
    variables: tuple[str, ...]


def find_mentions(job: JobSpec) -> Mentions:
    given = job.environment.variables if job.environment else {}
    codes = [code for part, code in job_code(job).items() if part != "builder"]
    texts = {*_arguments(job), *given.values()} if codes else set()
    starts, variables = {Path.cwd()}, set[str]()
    for code in codes:
        starts |= set(map(Path, code.folders))
        for file in code.imported(by_text_alone=True):
            nodes = list(ast.walk(syntax_tree(file) or ast.Pass()))
            names = set(map(_name, nodes))
            texts.update(*map(_possible_paths, nodes))
            starts |= set(file.path.parents[:2] if "__file__" in names else ())
            if names & {"environ", "getenv"}:
                variables |= os.environ.keys() & set(map(_text, nodes))
    # A folder and a file in it are often joined from two words.
    folders = filter(os.path.isdir, _existing(texts, starts))
    paths = (each for each in _existing(texts, {*starts, *folders}) if each.suffix != ".py")
    unset = (name for name in variables - given.keys() if not re.fullmatch(_OWN_VARIABLES, name))
    return Mentions(tuple(sorted(set(paths))), tuple(sorted(unset)))


def _arguments(job: JobSpec) -> Iterator[str]:
    pending: list[object] = [each.args for _, each in job.data if isinstance(each, PythonSource)]
    for layer in job.net.layers:
        if layer.type.lower() == "python":
            own = {k: v for k, v in layer.options.items() if k not in ("module", "layer")}
            # It may be YAML, JSON or flags. A word before a colon is a key.
            pending += [own, re.findall(r"[\w./~*-]++(?!['\"]?:)", str(own.get("param_str", "")))]
    while pending:
        if isinstance(value := pending.pop(), str):
            yield value
        elif isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value


def _name(node: ast.AST) -> str:
    return getattr(node, "id", "") or getattr(node, "attr", "")


def _text(node: ast.AST) -> str:
    """Of a string, with * for what an f-string computes."""
    if isinstance(node, ast.JoinedStr):
        return "".join(_text(part) or "*" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _possible_paths(node: ast.AST) -> list[str]:
    """A bare word, such as "data", counts only where it is used as a path."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        return [_text(node.left), _text(node.right)]
    if isinstance(node, ast.Call) and re.fullmatch(_PATH_CALLS, _name(node.func)):
        return list(map(_text, node.args))
    return [text] if {".", "/"} & set(text := _text(node)) else []


def _existing(texts: set[str], starts: set[Path]) -> Iterator[Path]:
    for text in texts:
        if len(text) > 255 or not text.isprintable():
            continue
        pattern = re.sub(r"\{\w*(:\w*)?\}|%\d*[sd]|^(?=\.\w+$)", "*", text)
        if not re.search(r"\w", pattern):
            continue
        if text.startswith("~/"):
            yield from [Path(text)] * os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111
            continue
        # What follows a folder that is computed begins with a slash, or with a star and a slash.
        ends = {text, pattern.removeprefix("*/").lstrip("/")}
        # Stars for folders could walk a whole data set.
        ends = {end for end in ends if "*" not in end.rpartition("/")[0]}
        for start, end in itertools.product(starts, ends):
            is_pattern = "*" in end and re.search(r"\.\w+$", end)
            matches = glob.iglob(end if is_pattern else glob.escape(end), root_dir=start)  # noqa: PTH207
            for match in itertools.islice(matches, _MOST_MATCHES):
                yield Path(absolute_path(start / match))
