"""Finds the files of a job's own Python, for a run to keep and for `submit` to upload."""

import ast
import functools
import importlib.metadata
import itertools
import os
import sys
import warnings
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from grouphead.spec.data import PythonSource
from grouphead.spec.job import JobSpec
from grouphead.user_code.modules import CAFFE, added_folders, imported_names

_MODULE_SUFFIXES = (".py", ".so")
_PROVIDED = (CAFFE, "grouphead", "grouphead_api", "grouphead_service")
_LOADERS = ("import_module", "__import__", "spec_from_file_location", "run_path", "run_module")
_LINKS_PER_FOLDER = 10_000


class ModuleFile(NamedTuple):
    """`name` is its path from the `folder` in which imports find it."""

    folder: str
    name: str

    @property
    def path(self) -> Path:
        return Path(self.folder, self.name)


@dataclass(frozen=True)
class UserCode:
    """Modules that a job names, and the folders in which they are sought first."""

    folders: tuple[str, ...]
    modules: tuple[str, ...]

    def imported(self, *, by_text_alone: bool = False) -> list[ModuleFile]:
        """Their files, and those that they import at any depth, inside functions too.

        Unless `by_text_alone`, so are all that this process has imported from the folders. What is
        installed is left out. Nothing is run.
        """
        if not self.modules:
            return []
        found: set[ModuleFile] = set()
        pending, seen = (
            [*self.modules, *([] if by_text_alone else imported_names(self.folders))],
            set(),
        )
        added = added_folders()
        installed = functools.cache(_installed_in)
        while pending:
            if (module := pending.pop()) in seen or module.partition(".")[0] in _PROVIDED:
                continue
            seen.add(module)
            files = _locate(module, self.folders) or _locate(module, sys.path)
            for file in files:
                is_own = file.folder in (*self.folders, *added) and file not in found
                if is_own and not _is_installed(file, installed(file.folder)):
                    found.add(file)
                    pending += _read_imports(file).names
        return sorted(found)

    def bases_of(self, name: str) -> set[str]:
        """The names of a class's ancestors, as far as the text of these files shows them."""
        classes = [
            node
            for file in self.imported(by_text_alone=True)
            for node in ast.walk(syntax_tree(file) or ast.Pass())
            if isinstance(node, ast.ClassDef)
        ]
        found, pending = set[str](), [name.rpartition(".")[2]]
        while pending:
            current = pending.pop()
            bases = (base for each in classes if each.name == current for base in each.bases)
            new = {ast.unparse(base).rpartition(".")[2] for base in bases} - found
            found |= new
            pending += new
        return found

    def needed(self) -> list[ModuleFile]:
        """Those that are imported, and all that are nearby if an import's name is computed."""
        imported = self.imported()
        if not any(_read_imports(file).has_others for file in imported):
            return imported
        installed = functools.cache(_installed_in)
        others = (file for file in self.nearby() if not _is_installed(file, installed(file.folder)))
        return sorted({*imported, *others})

    def nearby(self) -> Iterator[ModuleFile]:
        """The modules in the folders, and in those below that are packages or that an import names.

        So a data set or an environment beside the job is not even walked.
        """
        named = {part for module in self.modules for part in module.split(".")}
        entered: set[Path] = set()
        due, passed_over = [ModuleFile(folder, "") for folder in self.folders], list[ModuleFile]()
        while due:
            folder = due.pop()
            if folder.path.resolve() not in entered:
                entered.add(folder.path.resolve())
                for entry in shown_entries(folder.path):
                    file = folder._replace(name=str(Path(folder.name, entry.name)))
                    if entry.name.endswith(_MODULE_SUFFIXES) and entry.is_file():
                        yield file
                        named.update(*(name.split(".") for name in _read_imports(file).names))
                    elif entry.name.isidentifier() and entry.is_dir():
                        passed_over.append(file)
            if not due:
                due = [f for f in passed_over if f.path.name in named or _is_package(f.path)]
                passed_over = [each for each in passed_over if each not in due]


def _layer_code(job: JobSpec) -> UserCode:
    layers = (layer for layer in job.net.layers if layer.type.lower() == "python")
    modules = (str(module) for layer in layers if (module := layer.options.get("module")))
    return UserCode(job.net.python_path, tuple(modules))


def _builder_code(job: JobSpec) -> UserCode:
    """A job that has been read holds the built net, whose origin names the builder."""
    builder = job.net.origin.at("builder").spelling
    return UserCode(job.net.python_path, (builder.partition(":")[0],) if builder else ())


def job_code(job: JobSpec) -> dict[str, UserCode]:
    """Of "layers", "builder", "train" and "test", those for which the job names a module."""
    parts = {"layers": _layer_code(job), "builder": _builder_code(job)}
    for name, source in job.data:
        if isinstance(source, PythonSource):
            parts[name] = UserCode(source.python_path, (source.module,))
    return {name: code for name, code in parts.items() if code.modules}


def shown_entries(folder: Path) -> list[os.DirEntry[str]]:
    """All but the hidden ones, which are editors' and version control's, and may hold secrets."""
    with suppress(OSError), os.scandir(folder) as entries:
        shown = (each for each in entries if not each.name.startswith((".", "__pycache__")))
        return sorted(shown, key=lambda each: each.name)
    return []


def link_surroundings(folder: Path, root: Path, *, with_modules: bool) -> None:
    """Lets the copy of `folder` under `root` find what lies beside the original, or by "../".

    With `with_modules`, that includes the modules that the copy lacks.
    """
    copy = Path(f"{root}/{folder}")
    if copy.is_dir() and copy.resolve() == copy:
        _link_neighbours(folder, copy, with_modules, descends=True)
        for parent, its_copy in zip(folder.parents, copy.parents, strict=False):
            _link_neighbours(parent, its_copy, with_modules, descends=False)


def _link_neighbours(original: Path, copy: Path, with_modules: bool, *, descends: bool) -> None:
    with suppress(OSError), os.scandir(original) as entries:
        copied = {each.name for each in copy.iterdir() if not each.is_symlink()}
        stems = {name.partition(".")[0] for name in copied}
        for entry in itertools.islice(entries, _LINKS_PER_FOLDER):
            name, place = entry.name, copy / entry.name
            if name in copied:
                if descends and place.is_dir():
                    _link_neighbours(Path(entry), place, with_modules, descends=True)
                continue
            # A module that has become a package since would hide its copy.
            hides = name.partition(".")[0] in stems and (
                name.endswith(_MODULE_SUFFIXES) or _is_package(Path(entry))
            )
            if not hides and name != "__pycache__" and (with_modules or not name.endswith(".py")):
                with suppress(FileExistsError):
                    place.symlink_to(entry.path)


def _locate(module: str, folders: Sequence[str]) -> list[ModuleFile]:
    """The files that importing it would run: its packages', and then its own."""
    files, places = [], list(folders)
    for depth, part in enumerate(module.split(".")):
        spec = PathFinder.find_spec(part, places) if part and "\0" not in part else None
        if spec is None:
            break
        places = list(spec.submodule_search_locations or ())
        if spec.origin is not None and os.path.isfile(spec.origin):  # noqa: PTH113
            folder = Path(spec.origin).parents[depth + bool(places)]
            name = str(Path(spec.origin).relative_to(folder))
            given = str(folder) if str(folder) in folders else os.path.realpath(folder)
            files.append(ModuleFile(given, name))
    return files


class _Imports(NamedTuple):
    """With `has_others`, the module may import more than its text shows."""

    names: list[str]
    has_others: bool


def syntax_tree(file: ModuleFile) -> ast.Module | None:
    if not file.name.endswith(".py"):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(file.path.read_bytes())
    except (OSError, RecursionError, SyntaxError, ValueError):
        # Whoever imports it gets a better message.
        return None


def _read_imports(file: ModuleFile) -> _Imports:
    if (tree := syntax_tree(file)) is None:
        return _Imports([], True)
    package, names, has_others = Path(file.name).parts[:-1], list[str](), False
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names += (alias.name for alias in node.names)
            case ast.ImportFrom():
                start = package[: len(package) + 1 - node.level] if node.level else ()
                base = [*start, *filter(None, [node.module])]
                names += (".".join([*base, alias.name]) for alias in node.names)
                has_others |= node.names[0].name == "*"
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called)) if (
                called in _LOADERS
            ):
                parts = (each for each in ast.walk(node) if isinstance(each, ast.Constant))
                names += (each.value.strip(".") for each in parts if isinstance(each.value, str))
                has_others = True
    return _Imports(names, has_others)


def _is_package(folder: Path) -> bool:
    return os.path.isfile(folder / "__init__.py")  # noqa: PTH113 (Path's raises if it is closed)


def _installed_in(folder: str) -> set[str]:
    """The files that pip has put there, as it does with --target."""
    records = (each.read_text("RECORD") for each in importlib.metadata.distributions(path=[folder]))
    return {line.partition(",")[0] for text in records if text for line in text.splitlines()}


def _is_installed(file: ModuleFile, installed: Container[str]) -> bool:
    return file.name in installed or Path(file.folder).name in ("site-packages", "dist-packages")


def ancestor_names(named: str | type, module: str, python_path: tuple[str, ...]) -> set[str]:
    """Of a layer's class. Nothing is imported."""
    if isinstance(named, type):
        return {base.__name__ for base in named.__mro__}
    return UserCode(python_path, (module,)).bases_of(named)
