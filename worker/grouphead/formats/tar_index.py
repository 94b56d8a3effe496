"""Finds each sample's image and label in WebDataset's shards, which are plain tar files."""

import hashlib
import json
import re
import tarfile
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from grouphead.errors import InputError, Location, suggest
from grouphead.formats.image_lists import composed
from grouphead.host.data_cache import cached
from grouphead.spec.base import Origin
from grouphead.spec.data import TarSource
from grouphead.spec.file_sets import find_files, matching_paths
from grouphead.spec.files import IMAGE_SUFFIXES, open_file

MAX_CLASS_NAMES, MAX_NAME_LENGTH, MAX_LABEL_BYTES = 2**17, 200, 2**24

_ROW = np.dtype(
    [("header", "<i8"), ("start", "<i8"), ("size", "<i8"), ("label", "<f8"), ("name", "<i8")]
)
"""Where an image's member and its bytes begin. `name` is a place among the names, or else -1."""

_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
_LABEL_ENDINGS = ("cls", "json", "txt")
_UNPACKERS = {
    b"\x1f\x8b": "gunzip",
    b"BZh9": "bunzip2",
    b"\xfd7zXZ": "unxz",
    b"\x28\xb5\x2f\xfd": "unzstd",
}
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_TRAILER = 8

_AGAIN = "download or write it again"
_CAPTIONS = "if these are captions, say in label which members hold the classes"
_NOT_PLAIN = "is a link or a sparse file; write the shard with tar -h --hard-dereference"


def find_shards(spec: TarSource, where: Origin) -> list[Path]:
    return [
        shard
        for index, pattern in enumerate(spec.path)
        for path in matching_paths(Path(pattern), where.locate("path", index))
        for shard in (_shards_in(path, where.locate("path")) if path.is_dir() else [path])
    ]


def names_in_shards(spec: TarSource, where: Origin) -> tuple[str, ...]:
    """Of the classes, unless the labels are numbers."""
    return tuple(sorted(read_index(find_shards(spec, where), spec, where.locate("path"))[2]))


def read_index(
    shards: Sequence[Path], spec: TarSource, where: Location | None
) -> tuple[NDArray[Any], list[int], list[str]]:
    """A row for each sample, the number of rows from each shard, and the labels that are names.

    The label is NaN in a row that has a name, and in all if the shards have no labels.
    """

    def make() -> Iterator[bytes]:
        names: dict[str, int] = {}
        counts, first = [], None
        for path in shards:
            with open_file(path, where) as stream:
                shard = _Shard(path, stream, spec, where)
                rows = shard.rows(names)
            counts.append(len(rows))
            if not len(rows):
                continue
            first = first or shard
            if first.label_ending != shard.label_ending:
                raise shard.error(
                    f'has {shard.kind}, but "{first.path}" has {first.kind}; write them alike, or '
                    "say in label which members to use"
                )
            yield rows.tobytes()
        yield (rest := json.dumps([counts, list(names)]).encode())
        yield len(rest).to_bytes(_TRAILER)

    with cached(["tar", spec.image, spec.label, spec.label_key], shards, make) as file:
        end = file.seek(-_TRAILER, 2)
        file.seek(end - (length := int.from_bytes(file.read())))
        counts, names = json.loads(file.read(length))
        file.seek(0)
        return np.frombuffer(file.read(end - length), _ROW), counts, names


def member_name(stream: BinaryIO, header: int) -> str:
    stream.seek(header)
    with tarfile.TarFile(fileobj=stream, errors="replace") as archive:
        return member.name if (member := archive.next()) else ""


def _shards_in(folder: Path, where: Location | None) -> list[Path]:
    shards = [path for path in find_files(folder, where) if path.name.lower().endswith(_SUFFIXES)]
    if not shards:
        raise InputError(f'"{folder}" holds no .tar file; check the path', where)
    return shards


class _Shard:
    """A sample's members share their name up to its first dot, wherever in the shard they lie.

    Only numbers are kept for a member, since one shard may hold a whole data set.
    """

    def __init__(self, path: Path, stream: BinaryIO, spec: TarSource, where: Location | None):
        self.path, self._stream, self._spec, self._where = path, stream, spec, where
        self.label_ending: str | None = None

    @property
    def kind(self) -> str:
        return f"labels in .{self.label_ending} members" if self.label_ending else "no labels"

    def rows(self, names: dict[str, int]) -> NDArray[Any]:
        """Any new names are added to `names`."""
        images, labels = self._members()
        rows = np.empty(len(images), _ROW)
        rows["header"], rows["start"], rows["size"] = images[:, 2:].T
        rows["label"], rows["name"] = np.nan, -1
        # Names such as cat.1.jpg and cat.2.jpg differ only after their first dot.
        key = int(len(np.unique(images[:, 0])) < len(images))
        self._require_distinct(images, key, "image")
        if not len(images):
            return rows
        # A .json or .txt that belongs to no image, such as a README, is no label.
        for ending, members in labels.items():
            if np.isin(members[:, 0], images[:, 0]).any() or (ending == "cls" and len(members)):
                self.label_ending = ending
                break
        else:
            if self._spec.label:
                raise self.error(f'has no label that ends in "{self._spec.label}"; check label')
            return rows
        self._require_distinct(members, key, "label")
        self._require_partners(images, members, key, f"has no .{ending} member for its label")
        if ending == "cls":
            self._require_partners(members, images, key, "has no image")
        members = members[np.argsort(members[:, key])]
        for row, place in enumerate(np.searchsorted(members[:, key], images[:, key])):
            header, start, size = members[place, 2:].tolist()
            label = self._label(header, start, size)
            if not isinstance(label, str):
                rows["label"][row] = label
                continue
            rows["name"][row] = names.setdefault(label, len(names))
            if len(names) > MAX_CLASS_NAMES:
                raise self._at(header, f"is class name number {len(names):,}; {_CAPTIONS}")
        return rows

    def error(self, cause: str) -> InputError:
        return InputError(f'"{self.path}" {cause}', self._where)

    def _members(self) -> tuple[NDArray[np.int64], dict[str, NDArray[np.int64]]]:
        """A row has the hashes of the name up to its first and last dots, and then its place."""
        spec, images = self._spec, array("q")
        image_endings = (f".{_ending(spec.image)}",) if spec.image else IMAGE_SUFFIXES
        labels = {e: array("q") for e in ([_ending(spec.label)] if spec.label else _LABEL_ENDINGS)}
        for member in self._files():
            folder, _, name = member.name.removeprefix("./").rpartition("/")
            if name.startswith(".") or "__MACOSX" in folder:
                continue
            lower = name.lower()
            ending = next((each for each in labels if lower.endswith(f".{each}")), None)
            if ending is None and not lower.endswith(image_endings):
                continue
            if not member.isreg() or member.issparse():
                raise self._at(member.offset, _NOT_PLAIN)
            stems = name.partition(".")[0], name.rpartition(".")[0]
            keys = (_hash(f"{folder}/{stem}") for stem in stems)
            place = member.offset, member.offset_data, member.size
            (images if ending is None else labels[ending]).extend((*keys, *place))
        return _table(images), {ending: _table(each) for ending, each in labels.items()}

    def _files(self) -> Iterator[tarfile.TarInfo]:
        stream, start = self._stream, self._stream.read(8)
        if unpack := next((tool for each, tool in _UNPACKERS.items() if start.startswith(each)), 0):
            raise self.error(
                f"is compressed, so its samples cannot be read in any order; unpack it with "
                f"{unpack}, which costs little room, since images are compressed already"
            )
        stream.seek(0)
        try:
            with tarfile.TarFile(fileobj=stream) as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    if not member.isdir():
                        yield member
                stream.seek(archive.offset)
        except (tarfile.TarError, ValueError) as error:
            raise self.error(f"is truncated, or is not a tar file ({error}); {_AGAIN}") from None
        # tarfile takes a bad header, or the lack of one, for the end.
        if not (rest := stream.read(2**20)) or rest.strip(b"\0"):
            raise self.error(f"is truncated or damaged at byte {archive.offset:,}; {_AGAIN}")

    def _require_distinct(self, members: NDArray[np.int64], key: int, noun: str) -> None:
        order = np.argsort(members[:, key], kind="stable")
        for place in np.flatnonzero(np.diff(members[order, key]) == 0)[:1]:
            first, second = members[order[place : place + 2], 2].tolist()
            raise self._at(
                second,
                f'is a second {noun} for the sample of "{member_name(self._stream, first)}"; give '
                f"each sample a name of its own, or say in {noun} which ending to use",
            )

    def _require_partners(
        self, members: NDArray[np.int64], others: NDArray[np.int64], key: int, lack: str
    ) -> None:
        if len(lone := members[~np.isin(members[:, key], others[:, key])]):
            fix = "if a sample has several images, say in image which ending to use"
            raise self._at(
                int(lone[0, 2]),
                f"{lack} ({len(lone):,} in all); " + (fix if key else "add it, or remove this one"),
            )

    def _label(self, header: int, start: int, size: int) -> float | str:
        if size > MAX_LABEL_BYTES:
            raise self._at(header, f"is over the limit of {MAX_LABEL_BYTES >> 20} MiB for a label")
        self._stream.seek(start)
        content, key = self._stream.read(size), self._spec.label_key
        try:
            label = content.decode(json.detect_encoding(content))
            label = json.loads(label) if str(self.label_ending).endswith("json") else label
        except (ValueError, RecursionError) as error:
            raise self._at(header, f"cannot be read ({error}); correct it") from None
        if isinstance(label, dict):
            if key not in label:
                raise self._at(header, f'has no "{key}"; set label_key ({suggest(key, label)})')
            label = label[key]
        if isinstance(label, str) and (label := label.strip()) and not _NUMBER.fullmatch(label):
            if self.label_ending == "cls" and not re.search(r"[^\W\d]", label):
                raise self._at(header, f"holds {label[:40]!r}; write one number")
            if len(label) > MAX_NAME_LENGTH or "\n" in label:
                raise self._at(header, f"is too long for a class's name; {_CAPTIONS}")
            return composed(label)
        with suppress(TypeError, ValueError, OverflowError):
            if abs(number := float(label)) < np.finfo(np.float32).max.item():
                return number
        raise self._at(header, f"has the label {json.dumps(label)[:40]}; write a number or a name")

    def _at(self, header: int, cause: str) -> InputError:
        name = member_name(self._stream, header)
        return InputError(f'"{name}" in "{self.path}" {cause}', self._where)


def _ending(written: str) -> str:
    return written.lower().lstrip("*.")


def _hash(key: str) -> int:
    digest = hashlib.blake2b(key.encode(errors="surrogateescape"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _table(members: "array[int]") -> NDArray[np.int64]:
    return np.frombuffer(members, np.int64).reshape(-1, 5)
