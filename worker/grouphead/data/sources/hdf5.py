"""HDF5 files, each with a dataset for each blob and a row of it for each sample."""

import functools
import itertools
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.data.notes import Note
from grouphead.data.randomness import Indices, SampleKey, order_generator
from grouphead.data.sources.base import (
    Shapes,
    Source,
    Stored,
    as_fed,
    changed_file,
    first_non_finite,
    sample_shape,
    spread,
    stamp,
)
from grouphead.data.sources.hdf5_storage import (
    MissingDataError,
    Part,
    find_dataset,
    has_signature,
    is_compressed,
    open_hdf5,
    trace,
)
from grouphead.data.transform import MAX_SAMPLE_VALUES
from grouphead.errors import InputError, Location, suggest
from grouphead.formats.listings import find_start, listed_lines, listed_path, unquoted
from grouphead.ir.shapes import describe
from grouphead.spec.base import Origin
from grouphead.spec.data import Hdf5Source
from grouphead.spec.files import open_file

_BLOCK_BYTES = 2**28
"""The most that is held in memory: all of a small data set, or a block of a compressed one."""

_MAX_CHUNK_BYTES = 2**30
_MAX_SAMPLES = 2**31
_BYTES_CHECKED = 2**24
_BLOCKS_CHECKED = 64
"""How far labels are read ahead of training."""

_CHUNKS_PEEKED_AT = 4
_ROWS_DIGESTED = 4
_OPEN_FILES = 64


@dataclass(frozen=True)
class _File:
    path: str
    where: Location | None

    @contextmanager
    def reading(self, subject: str = "it") -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except MissingDataError as error:
            raise self.error(f"{subject} {error}") from None
        except (OSError, LookupError, ValueError, TypeError, RuntimeError) as error:
            raise self.error(
                f"{subject} is truncated or damaged, or is not HDF5: {error}; write or copy the "
                "file again"
            ) from None

    def error(self, message: str) -> InputError:
        return InputError(f'"{self.path}": {message}', self.where)


@dataclass(frozen=True)
class _Block:
    """Consecutive rows of one file."""

    file: _File
    start: int
    stop: int


class _Stamps:
    """How a file was when it was opened, and so were the others in which its values lie."""

    def __init__(self, file: _File) -> None:
        # A script may change its current folder.
        self._where, own = file.where, str(Path(file.path).absolute())
        self._parts, self._stamps = [Part(own, 0, _MAX_SAMPLES)], {own: _stamp(own)}

    def add(self, parts: Iterable[Part]) -> None:
        parts = (part._replace(path=str(Path(part.path).absolute())) for part in parts)
        others = [part for part in parts if part.path != self._parts[0].path]
        self._stamps = {part.path: _stamp(part.path) for part in others} | self._stamps
        self._parts += others

    @contextmanager
    def unchanged(self, rows: Indices | None = None) -> Iterator[None]:
        """Looks afterwards, since the change may come while those rows, or any, are being read."""
        try:
            yield
        except InputError:
            self._compare(None)
            raise
        self._compare(rows)

    @functools.cached_property
    def _spans(self) -> Indices:
        return np.array([part[1:] for part in self._parts]).T

    def _compare(self, rows: Indices | None) -> None:
        paths: Iterable[str] = self._stamps
        if rows is not None and len(self._parts) > 1:
            first, stop = np.searchsorted(np.sort(rows), self._spans)
            paths = {self._parts[each].path for each in np.flatnonzero(first < stop)}
        for path in paths:
            if _stamp(path) != self._stamps[path]:
                raise changed_file(path, self._where) from None


class Hdf5Files(Source):
    """A small data set is held in memory, and a large one is read by rows.

    One row of a compressed dataset costs as much as its whole chunk. So a large one is read by
    blocks, and is shuffled as Caffe shuffles files: the blocks, and then the rows of each.
    """

    reads_in_parallel = False

    def __init__(self, spec: Hdf5Source, where: Origin, in_layer: bool) -> None:
        self._lock = threading.Lock()
        self._open: OrderedDict[_File, Mapping[str, Any]] = OrderedDict()
        self._held: dict[_Block, Stored] = {}
        self._stamps: dict[_File, _Stamps] = {}
        self._names = dict(spec.datasets)
        files = _listed_files(spec.path, where.locate("path"), in_layer)
        self._stored: Shapes = {}
        self._row_bytes, self._is_chunked = 1, False
        counts = [self._inspect(file) for file in files]
        if not 0 < sum(counts) <= _MAX_SAMPLES:
            raise files[0].error(f"there are {sum(counts):,} samples; give 1 to {_MAX_SAMPLES:,}")
        self.is_in_memory = sum(counts) * self._row_bytes <= _BLOCK_BYTES
        self._reads_blocks = self.is_in_memory or self._is_chunked
        rows = max(_BLOCK_BYTES // self._row_bytes, 1) if self._reads_blocks else max(counts)
        if sum(counts) // rows > 2**20:
            raise files[0].error("the data is over the limit of 256 TiB; check the files")
        self._blocks = [
            _Block(file, start, min(start + rows, count))
            for file, count in zip(files, counts, strict=True)
            for start in range(0, count, rows)
        ]
        self._starts = np.cumsum([0, *(block.stop - block.start for block in self._blocks)])
        self._fed = {b: s if in_layer else sample_shape(b, s) for b, s in self._stored.items()}
        super().__init__(self._fed, spec.transform, where)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def order(self, seed: int, stream: int, epoch: int) -> Indices:
        if self.is_in_memory or not self._is_chunked:
            return super().order(seed, stream, epoch)
        return _order_by_blocks(seed, stream, epoch, tuple(self._starts.tolist()))

    def _gather(self, indices: Indices, key: SampleKey) -> list[Stored]:
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        places, parts = [], []
        with self._lock:
            for owner in dict.fromkeys(owners.tolist()):
                places.append(np.flatnonzero(owners == owner))
                parts.append(self._rows(owner, indices[places[-1]] - self._starts[owner]))
        stored = parts[0]
        if len(parts) > 1:
            back = np.argsort(np.concatenate(places))
            stored = {blob: np.concatenate([part[blob] for part in parts])[back] for blob in stored}
        for blob, values in stored.items():
            if blob not in self.with_gaps and (fault := first_non_finite(values)):
                raise self._fault(int(indices[fault[0]]), fault[1], blob)
        return [{blob: values.reshape(-1, *self._fed[blob]) for blob, values in stored.items()}]

    def _spread(self, count: int) -> Sequence[Indices]:
        if self.is_in_memory or not self._is_chunked:
            return super()._spread(count)
        rows = max(count // _CHUNKS_PEEKED_AT, 1)
        runs = []
        for place in np.linspace(0, len(self) - 1, count // rows).astype(np.int64):
            owner = np.searchsorted(self._starts, place, side="right") - 1
            stop = min(place + rows, self._starts[owner + 1])
            runs.append(np.arange(max(stop - rows, self._starts[owner]), stop))
        return runs

    def _peek(self, indices: Indices) -> Stored:
        """Of large data, only these rows are read, and not their whole block."""
        if self.is_in_memory:
            return super()._peek(indices)
        block = self._blocks[owner := int(np.searchsorted(self._starts, indices[0], "right")) - 1]
        start = block.start + int(indices[0] - self._starts[owner])
        with self._lock:
            read = {b: self._read(block.file, b, start, start + len(indices)) for b in self._names}
        return {blob: values.reshape(-1, *self._fed[blob]) for blob, values in read.items()}

    def _excerpts(self) -> list[NDArray[Any]]:
        """Few rows, since each may cost a whole chunk."""
        parts = [self.known_labels("label")] if "label" in self._names else []
        for index in spread(len(self), _ROWS_DIGESTED):
            parts += (row for _, row in sorted(self._peek(np.array([index])).items()))
        return parts

    def known_labels(self, blob: str) -> NDArray[Any]:
        labels, left = [np.empty((0, *self._stored[blob]), np.uint8)], _BYTES_CHECKED // 4
        size = math.prod(self._stored[blob])
        with self._lock:
            for block in self._blocks[:_BLOCKS_CHECKED]:
                stop = min(block.stop, block.start + left // size)
                labels.append(self._read(block.file, blob, block.start, stop))
                left -= labels[-1].size
                if stop < block.stop:
                    break
        return np.concatenate(labels)

    def all_labels(self) -> NDArray[Any]:
        with self._lock:
            blocks = [self._read(b.file, "label", b.start, b.stop) for b in self._blocks]
        return np.concatenate(blocks)

    def _fault(self, index: int, cause: str, blob: str) -> InputError:
        owner = int(np.searchsorted(self._starts, index, side="right")) - 1
        block = self._blocks[owner]
        row = block.start + index - self._starts[owner]
        return block.file.error(f'the sample at index {row} of "{self._names[blob]}" {cause}')

    def _rows(self, owner: int, rows: Indices) -> Stored:
        block = self._blocks[owner]
        if self._reads_blocks:
            if block not in self._held:
                if not self.is_in_memory:
                    self._held.clear()
                span = block.start, block.stop
                with self._stamps[block.file].unchanged():
                    values = {blob: self._read(block.file, blob, *span) for blob in self._names}
                self._held[block] = values
                self._open.pop(block.file)
            return {blob: held.take(rows, axis=0) for blob, held in self._held[block].items()}
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        with self._stamps[block.file].unchanged(rows):
            return {
                blob: np.concatenate([self._read(block.file, blob, r[0], r[-1] + 1) for r in runs])
                for blob in self._names
            }

    def _read(self, file: _File, blob: str, start: int, stop: int) -> NDArray[Any]:
        with file.reading(f'"{self._names[blob]}" at indices {start} to {stop - 1}'):
            if file not in self._open:
                if len(self._open) >= _OPEN_FILES:
                    self._open.popitem(last=False)
                opened = _open(file)
                self._open[file] = {b: find_dataset(opened, n) for b, n in self._names.items()}
            self._open.move_to_end(file)
            return as_fed(self._open[file][blob][start:stop])

    def _inspect(self, file: _File) -> int:
        """The number of samples in a file, whose datasets must be like the first file's."""
        self._stamps[file] = _Stamps(file)
        with file.reading(), _open(file) as opened:
            self._names = self._names or self._usable_names(file, opened)
            datasets = {blob: _samples(file, opened, name) for blob, name in self._names.items()}
            for blob, dataset in datasets.items():
                self._inspect_dataset(file, blob, dataset)
            size = sum(math.prod(d.shape[1:]) * max(d.dtype.itemsize, 4) for d in datasets.values())
            self._row_bytes = max(self._row_bytes, size)
            counts = {self._names[blob]: dataset.shape[0] for blob, dataset in datasets.items()}
        for first, second in itertools.pairwise(counts.items()):
            if first[1] != second[1]:
                raise _unequal(file, first, second)
        return int(next(iter(counts.values())))

    def _usable_names(self, file: _File, opened: Any) -> dict[str, str]:
        """A file may hold more than samples: names, settings, a mean."""
        counts, unusable = {}, {}
        for name in opened:
            try:
                counts[name] = _samples(file, opened, name).shape[0]
            except InputError as error:
                unusable[name] = error
        for name, count in counts.items():
            if name != "label" and count != counts.get("data", count):
                unusable[name] = _unequal(file, ("data", counts["data"]), (name, count))
        self.unusable, names = unusable, {name: name for name in counts if name not in unusable}
        if "data" in unusable and opened.get("data") is None:
            raise unusable["data"]
        if not names:
            raise file.error('it has no dataset of numbers at its top; name them in "datasets"')
        return names

    def _inspect_dataset(self, file: _File, blob: str, dataset: Any) -> None:
        name = self._names[blob]
        shape, chunk = dataset.shape[1:], dataset.chunks or (1,)
        if not 0 < math.prod(shape) <= MAX_SAMPLE_VALUES:
            raise file.error(
                f'a sample of "{name}" is {describe(shape)}; give it 1 to {MAX_SAMPLE_VALUES:,} '
                "values"
            )
        if math.prod(chunk) * dataset.dtype.itemsize > _MAX_CHUNK_BYTES:
            raise file.error(f'a chunk of "{name}" is over the limit of 1 GiB; use smaller chunks')
        if shape != self._stored.setdefault(blob, shape):
            raise file.error(
                f'a sample of "{name}" is {describe(shape)}, but in the first file it is '
                f"{describe(self._stored[blob])}; give all files samples of one shape"
            )
        self._is_chunked |= chunk[0] > 1 and is_compressed(dataset)
        with file.reading(f'"{name}"'):
            parts, doubt = trace(dataset)
        self._stamps[file].add(parts)
        if doubt:
            self.notes.add(Note(name, str(file.error(f'"{name}" {doubt}'))))


def _open(file: _File) -> Any:
    with open_file(file.path, file.where), file.reading():
        return open_hdf5(file.path)


def _samples(file: _File, opened: Any, name: str) -> Any:
    with file.reading(f'"{name}"'):
        dataset = find_dataset(opened, name)
    if dataset is None:
        others = (each for each in opened if each != name)
        raise file.error(f'it has no dataset "{name}"; {suggest(name, others)}')
    if not dataset.shape or dataset.dtype.kind not in "biuf":
        raise file.error(f'"{name}" is not an array of numbers; give it a row for each sample')
    return dataset


def _unequal(file: _File, first: tuple[str, int], second: tuple[str, int]) -> InputError:
    return file.error(
        f'"{first[0]}" has {first[1]} samples, but "{second[0]}" has {second[1]}; check that they '
        "belong together, with samples on the first axis"
    )


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        return stamp(os.stat(path))  # noqa: PTH116
    except (OSError, ValueError):
        return None


def _listed_files(path: str, where: Location | None, current_first: bool) -> list[_File]:
    with open_file(path, where) as stream:
        if has_signature(stream.fileno()):
            return [_File(path, where)]
    lines = {number: unquoted(line) for number, line in listed_lines(path, where)}
    if not lines:
        raise InputError(f'"{path}" lists no HDF5 files; write one path on each line', where)
    first = [part for line in list(lines.values())[:8] for part in (line, *line.split()[:1])]
    start = find_start(path, first, current_first)
    # Caffe cuts the list at every space, so one line may name several files.
    return [
        _File(str(listed_path(entry, start)), Location(path, number))
        for number, line in lines.items()
        for entry in (line.split() if _names_several(line, start) else [line])
    ]


def _names_several(line: str, start: Path) -> bool:
    parts = line.split()
    return len(parts) > 1 and os.path.isfile(listed_path(parts[0], start))  # noqa: PTH113


@functools.lru_cache(maxsize=2)
def _order_by_blocks(seed: int, stream: int, epoch: int, starts: tuple[int, ...]) -> Indices:
    generator = order_generator(seed, stream, epoch)
    return np.concatenate(
        [
            starts[block] + generator.permutation(starts[block + 1] - starts[block])
            for block in generator.permutation(len(starts) - 1)
        ]
    )
