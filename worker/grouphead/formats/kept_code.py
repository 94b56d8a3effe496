"""The zip file in which a run keeps its users' modules, its mean files and its model's files.

The modules of each folder that imports search lie under that folder's number. `index.json` lists
the folders, as seen from the first of the net's `python_path`, so that they can move with it.
A pretrained model's configuration and the data's tokenizer lie under `model/`, by their names.
A checkpoint names the code that trained it by a digest, and so does the record for weights.
"""

import atexit
import functools
import hashlib
import io
import logging
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from pydantic import BaseModel, Field

from grouphead.errors import InputError
from grouphead.formats.atomic import publish, spare_name
from grouphead.formats.caffe.paths import find_layer_files
from grouphead.formats.digests import DIGEST_KEY
from grouphead.formats.stored_json import StoredJson
from grouphead.formats.tensor_files import glance_at
from grouphead.spec.data import DataSpec, PythonSource, SourceSpec
from grouphead.spec.files import open_file
from grouphead.spec.job import JobSpec
from grouphead.spec.net import LayerSpec, NetSpec
from grouphead.user_code.files import ModuleFile, job_code, link_surroundings
from grouphead.user_code.loading import COPY_PREFIX, ImportFailedError

MAX_BYTES = 2**28
CODE_KEY = "grouphead_code"
RECORD = "record.json"

_LATEST = "kept-code.zip"
_INDEX = "index.json"
_MODEL, _TOKENIZER = "model/", "tokenizer.json"
_MOST_NAMED = 5
_DAMAGE = (EOFError, LookupError, OSError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)

_log = logging.getLogger("grouphead")


class _Part(BaseModel, frozen=True, defer_build=True):
    """The numbers of the folders that it searches, in order, and the files that it is known to
    import from them. Any others are kept in case it does."""

    folders: tuple[int, ...]
    imported: tuple[str, ...]


class _Index(StoredJson):
    """`parts` are those of `job_code`. `means` has the member for each path that the job names.

    `digest` is of what a prediction needs: the layers' modules and the means, if there are any.
    """

    folders: tuple[str, ...]
    parts: dict[str, _Part]
    means: dict[str, str]
    digest: str


class CodeRecord(StoredJson):
    """The part of the record that gives, by a weights file's digest, that of its code.

    It is not in that file, so that runs which end at the same weights write the same bytes.
    """

    trained_by: dict[str, str] = Field(default_factory=dict)


@dataclass(frozen=True)
class KeptCode:
    """`path` is the file that it was read from."""

    index: _Index
    members: Mapping[str, bytes]
    path: Path | None = None

    @classmethod
    def gather(cls, job: JobSpec) -> Self:
        """The job's files as they are now. Call it once the job has imported its modules."""
        folders: dict[str, int] = {}

        def member(file: ModuleFile) -> str:
            return f"{folders[file.folder]}/{file.name}"

        parts, paths, spare = {}, dict[str, Path](), dict[str, Path]()
        of_layers = list[str]()
        named = {name: code.imported(by_text_alone=True) for name, code in job_code(job).items()}
        for name, code in job_code(job).items():
            # The process has also imported the other parts' modules, often from the same folder.
            others = {file for files in named.values() for file in files} - {*named[name]}
            imported, needed = [f for f in code.imported() if f not in others], code.needed()
            searched = dict.fromkeys([*code.folders, *(file.folder for file in needed)])
            numbers = tuple(folders.setdefault(each, len(folders)) for each in searched)
            paths |= {member(file): file.path for file in imported}
            spare |= {member(file): file.path for file in needed}
            parts[name] = _Part(folders=numbers, imported=tuple(file.name for file in imported))
            if name == "layers":
                of_layers = [member(file) for file in needed if file not in others]
        means = {}
        for number, (written, path) in enumerate(dict(_mean_files(job)).items()):
            means[written] = f"means/{number}/{path.name}"
            paths[means[written]] = path
        of_model = {_MODEL + name: Path(path) for name, path in _model_files(job).items()}
        members = _read_files(paths | of_model | spare)
        index = _Index(
            folders=tuple(os.path.relpath(each, _base(job.net)) for each in folders),
            parts=parts,
            means={written: name for written, name in means.items() if name in members},
            digest=_digest(members, [*of_layers, *means.values(), *of_model]),
        )
        return cls(index, members)

    @classmethod
    def read(cls, path: Path) -> Self:
        with open_file(path) as stream:
            try:
                with zipfile.ZipFile(stream) as archive:
                    if sum(entry.file_size for entry in archive.infolist()) > 2 * MAX_BYTES:
                        raise ValueError("no run writes so much")
                    members = {name: archive.read(name) for name in archive.namelist()}
                kept = cls(_Index.parse(members.pop(_INDEX), path), members, path)
                kept._check()
            except InputError:
                raise
            except _DAMAGE:
                raise InputError(
                    f'"{path}" is truncated or damaged; copy it again, or remove it to use the '
                    "code that the job names"
                ) from None
        return kept

    def archive(self) -> bytes:
        """The same files always give the same bytes."""
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for name, data in sorted({_INDEX: self.index.encoded(), **self.members}.items()):
                entry = zipfile.ZipInfo(os.fsencode(name).decode(errors="replace"))
                entry.external_attr = 0o100644 << 16
                archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
        return content.getvalue()

    def changed_since(self, earlier: "KeptCode") -> str:
        """Names the imported modules and mean files that differ. They may have moved."""
        changed = [
            name
            for part, own in self.index.parts.items()
            for name in own.imported
            if self._module(part, name) != earlier._module(part, name)
        ]
        before = {earlier.members[name] for name in earlier.index.means.values()}
        means = (name for name in self.index.means.values() if self.members[name] not in before)
        of_model = (n for n in self._of_model if self.members[n] != earlier.members.get(n))
        return _listed([*changed, *(PurePosixPath(name).name for name in (*means, *of_model))])

    def digests(self) -> dict[str, str]:
        """By "use:name", of the files that all hosts must have alike, wherever they lie.

        A builder has run once for all, and each host may have compiled its own extension modules.
        """
        files = {
            f"{part}:{name}": self._module(part, name)
            for part, own in self.index.parts.items()
            for name in own.imported
            if part != "builder" and name.endswith(".py")
        }
        files |= {f"mean:{path}": self.members[name] for path, name in self.index.means.items()}
        files |= {f"model:{n.removeprefix(_MODEL)}": self.members[n] for n in self._of_model}
        return {k: hashlib.sha256(v).hexdigest() for k, v in files.items() if v is not None}

    @property
    def _of_model(self) -> list[str]:
        return [name for name in self.members if name.startswith(_MODEL)]

    @property
    def has_spares(self) -> bool:
        """Whether it holds modules that the job may yet import, by a name that it computes."""
        imported = {name for part in self.index.parts.values() for name in part.imported}
        modules = self.members.keys() - {*self.index.means.values(), *self._of_model}
        return any(member.partition("/")[2] not in imported for member in modules)

    def is_within(self, earlier: "KeptCode") -> bool:
        """Whether that has all of these files, those that are kept just in case too."""
        if self.changed_since(earlier) or self.index.means.keys() - earlier.index.means.keys():
            return False
        return all(
            self._module(part, name) == earlier._module(part, name)
            for part, own in self.index.parts.items()
            for number, _, name in (member.partition("/") for member in self.members)
            if number in map(str, own.folders)
        )

    def in_net(self, net: NetSpec) -> NetSpec:
        """The net, with the copies in place of its Python layers' modules and its other files."""
        layers, model = tuple(map(self._in_layer, net.layers)), net.made_from
        path = self._python_path("layers", net.python_path, _base(net))
        if model is not None:
            model = model.model_copy(update={"files": self._model_copies(model.files)})
        return net.model_copy(update={"layers": layers, "python_path": path, "made_from": model})

    def in_data(self, data: DataSpec, net: NetSpec) -> DataSpec:
        """Likewise for a job's data. `net` is the job's own, as it was before `in_net`."""
        sources = {name: getattr(data, name) for name in ("train", "test")}
        for name, source in sources.items():
            if isinstance(source, PythonSource):
                path = self._python_path(name, source.python_path, _base(net))
                source = source.model_copy(update={"python_path": path})
            sources[name] = source and self.in_source(source)
        return data.model_copy(update=sources)

    def in_source(self, source: SourceSpec) -> SourceSpec:
        """With the copies of its tokenizer and its mean file."""
        if tokenizer := getattr(source, "tokenizer", None):
            kept = self._copy(_MODEL + _TOKENIZER, tokenizer)
            source = source.model_copy(update={"tokenizer": kept})
        if source.transform is None or (written := source.transform.mean_file) is None:
            return source
        transform = source.transform.model_copy(update={"mean_file": self._mean(written)})
        return source.model_copy(update={"transform": transform})

    def _in_layer(self, layer: LayerSpec) -> LayerSpec:
        if not isinstance(written := layer.options.get("mean_file"), str):
            return layer
        options = layer.options | {"mean_file": self._mean(written)}
        return layer.model_copy(update={"options": options})

    def _model_copies(self, files: Mapping[str, str]) -> Mapping[str, str]:
        """The originals while they are all the same, and otherwise copies in one folder."""
        kept = {name.removeprefix(_MODEL): self.members[name] for name in self._of_model}
        with suppress(OSError, KeyError):
            if all(Path(files[name]).read_bytes() == content for name, content in kept.items()):
                return files
        root = _unpacked(tuple(kept.items()))
        return {name: str(root / name) for name in kept}

    def _mean(self, written: str) -> str:
        return self._copy(self.index.means.get(written), written)

    def _copy(self, name: str | None, written: str) -> str:
        """The path as it is while the file is the same, since other hosts can find that one."""
        if name is None or name not in self.members:
            return written
        with suppress(OSError):
            if Path(written).read_bytes() == self.members[name]:
                return written
            self._say_kept([Path(written).name])
        return str(_unpacked(((name, self.members[name]),)) / name)

    def _python_path(self, part: str, live: tuple[str, ...], base: Path) -> tuple[str, ...]:
        """Whatever else lies beside the originals is linked in, since the code may read it."""
        if (own := self.index.parts.get(part)) is None:
            return live
        folders = {n: Path(os.path.normpath(base / self.index.folders[n])) for n in own.folders}
        copies, edited = [], []
        for member, content in self.members.items():
            number, _, name = member.partition("/")
            if number.isdecimal() and int(number) in folders:
                copies.append((str(original := folders[int(number)] / name), content))
                with suppress(OSError):
                    if name in own.imported and _text(original.read_bytes()) != _text(content):
                        edited.append(name)
        self._say_kept(edited)
        root = _unpacked(tuple(copies), tuple(folders.values()))
        # A folder that was added to the job since then has no copy.
        added = (each for each in live if Path(each) not in folders.values())
        return (*(str(Path(f"{root}/{folder}")) for folder in folders.values()), *added)

    def _say_kept(self, edited: list[str]) -> None:
        if edited:
            _log.warning(
                f"{_listed(edited)} changed after the run, so its own copy is used; to use the "
                f'new one, move "{self.path}" out of the folder'
            )

    def _module(self, part: str, name: str) -> bytes | None:
        own = self.index.parts.get(part)
        found = (self.members.get(f"{number}/{name}") for number in (own.folders if own else ()))
        return next((_text(each) for each in found if each is not None), None)

    def _check(self) -> None:
        """Raises ValueError unless all that is named is there, and would be unpacked inside."""
        index, numbers = self.index, range(len(self.index.folders))
        tops = {"means", "model", *map(str, numbers)}
        for name in self.members:
            top, *rest = name.split("/")
            if top not in tops or not rest or {"", ".", ".."} & set(rest):
                raise ValueError(name)
        searched = {number for part in index.parts.values() for number in part.folders}
        is_complete = self.members.keys() >= {*index.means.values()} and searched <= {*numbers}
        if not is_complete or any("\0" in folder for folder in index.folders):
            raise ValueError("the index does not match the members")


def find_kept_code(folder: Path, digest: str = "") -> KeptCode | None:
    """The folder's code that has this digest, or else its latest. A released folder has none."""
    latest = KeptCode.read(path) if (path := folder / _LATEST).exists() else None
    if not digest or (latest and latest.index.digest == digest):
        return latest
    return next((each for each in _earlier(folder) if each.index.digest == digest), latest)


def code_for_weights(folder: Path, weights: Path) -> KeptCode | None:
    """With a notice if it is not known to be the code that trained them."""
    kept = find_kept_code(folder, digest := _code_of(weights, folder))
    found = kept.index.digest if kept else ""
    if digest and digest != found:
        doubt = f'"{folder}" has no {_LATEST} with the code that trained "{weights}"'
    elif not digest and any(each.index.digest != found for each in _earlier(folder)):
        doubt = f'the run\'s code changed, and it is not known which version trained "{weights}"'
    else:
        return kept
    used = f'the code in "{kept.path}"' if kept else "your files as they are now"
    _log.warning(f"{doubt}, so this uses {used}, which may give other results")
    return kept


def _code_of(weights: Path, folder: Path) -> str:
    """Nothing, for a file that is not from this run or has lost its metadata."""
    with suppress(OSError, ValueError), glance_at(weights) as file:
        metadata: dict[str, str] = file.metadata() or {}
        if CODE_KEY in metadata:
            return metadata[CODE_KEY]
        record = CodeRecord.parse((folder / RECORD).read_bytes(), folder / RECORD)
        return record.trained_by.get(metadata.get(DIGEST_KEY, ""), "")
    return ""


def _earlier(folder: Path) -> Iterator[KeptCode]:
    for path in sorted(folder.glob("kept-code.[0-9]*.zip")):
        with suppress(InputError):
            yield KeptCode.read(path)


@contextmanager
def naming_kept_modules(folder: Path) -> Iterator[None]:
    """Adds to the error about a missing module that the folder has a copy, if it does."""
    try:
        yield
    except ImportFailedError as error:
        name = error.missing.replace(".", "/")
        with suppress(InputError):
            kept = find_kept_code(folder)
            for member in kept.members if kept else ():
                if member.partition("/")[2] in (f"{name}.py", f"{name}/__init__.py"):
                    copy = f'The run kept a copy, which is {member} in "{folder / _LATEST}"'
                    error.args = (f"{error}. {copy}",)
                    break
        raise


def keep_code(folder: Path, code: KeptCode) -> str:
    """Makes it the folder's latest, and gives the digest by which it is found.

    No code is ever removed, since a copy of the weights that it trained may be anywhere.
    """
    latest, held = folder / _LATEST, None
    with suppress(InputError):
        held = find_kept_code(folder)
    if held is not None and code.is_within(held):
        # It may have more: a resolved job names no builder.
        index = code.index.model_copy(update={"digest": held.index.digest})
        if code.members == held.members and index != held.index:
            publish(latest, KeptCode(index, code.members).archive())
        return index.digest
    if latest.exists():
        latest.rename(spare_name(latest))
    if code.members:
        publish(latest, code.archive())
    return code.index.digest


def _digest(members: Mapping[str, bytes], names: Iterable[str]) -> str:
    """It does not depend on where the files lie."""
    files = sorted(
        (name.partition("/")[2], _text(members[name])) for name in members.keys() & names
    )
    listed = [(name, hashlib.sha256(content).hexdigest()) for name, content in files]
    return hashlib.sha256(ascii(listed).encode()).hexdigest() if listed else ""


def _read_files(paths: Mapping[str, Path]) -> dict[str, bytes]:
    """In order, while they fit. What cannot be read, the job cannot be using."""
    members, room, left_out = {}, MAX_BYTES, []
    for name, path in paths.items():
        with suppress(OSError):
            if path.stat().st_size > room:
                left_out.append(path.name)
            else:
                members[name] = path.read_bytes()
                room -= len(members[name])
    if left_out:
        _log.warning(
            f"the run keeps no copy of {_listed(left_out)}, since it keeps at most "
            f"{MAX_BYTES >> 20} MiB of code; leave that as it is while you use the model"
        )
    return members


def _base(net: NetSpec) -> Path:
    return Path(next(iter(net.python_path), "/")).absolute()


def _model_files(job: JobSpec) -> dict[str, str]:
    """The tokenizer is the one that the job trained with, which need not be the model's."""
    files = dict(job.net.made_from.files) if job.net.made_from else {}
    tokenizer = getattr(job.data.train, "tokenizer", None)
    return files | ({_TOKENIZER: tokenizer} if tokenizer else {})


def _mean_files(job: JobSpec) -> Iterator[tuple[str, Path]]:
    """Each as the job names it, and where that is."""
    for source in (job.data.train, job.data.test_source):
        if source is not None and (written := source.transform.mean_file):
            yield written, Path(written)
    for layer in job.net.layers:
        found = find_layer_files(layer, [Path(), Path(layer.origin.file or "").parent])
        if "mean_file" in found:
            yield str(layer.options["mean_file"]), Path(found["mean_file"])


def _text(content: bytes) -> bytes:
    """A checkout on another system may have changed the ends of lines."""
    return content.replace(b"\r\n", b"\n")


def _listed(names: Iterable[str]) -> str:
    names = sorted(set(names))
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


@functools.cache
def _unpacked(files: tuple[tuple[str, bytes], ...], folders: tuple[Path, ...] = ()) -> Path:
    """A folder that has each file under its path, and lasts as long as the process.

    It is made once, so that a process imports the modules once however often it predicts.
    """
    try:
        root = Path(tempfile.mkdtemp(prefix=COPY_PREFIX)).resolve()
        atexit.register(_remove, root, os.getpid())
        for folder in folders:
            Path(f"{root}/{folder}").mkdir(parents=True, exist_ok=True)
        for name, content in files:
            (path := Path(f"{root}/{name}")).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        raise InputError(
            f"cannot unpack the run's code: {error.strerror}; make room, or set TMPDIR"
        ) from None
    # Links come last, so that nothing is written through one.
    for folder in folders:
        link_surroundings(folder, root, with_modules=True)
    return root


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
