"""Reads shards in loader processes, on threads, or on the spot. The samples are the same."""

import functools
import math
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from grouphead.data.batches import Shards, Turn
from grouphead.data.randomness import Indices, SampleKey
from grouphead.data.sources.base import RawSamples, Source
from grouphead.data.threads import DaemonThreads
from grouphead.host import limits
from grouphead.spec.job import CORES_VARIABLE

_Result = TypeVar("_Result")
_Out = TypeVar("_Out", covariant=True)

_MOST_THREADS = 16
"""Beyond these, threads spend their time waiting for Python's lock."""

_FILE_THREADS = 4
"""Where a GPU decodes: one waits for it, while the others wait for the disk."""

_MOST_LOADERS = {False: 8, True: 32}
"""For a net on a CPU, which needs the cores itself, and on a GPU."""

_LARGE_SAMPLE = 2**15
_LARGE_SHARD = 2**20
"""In values. Less work than this is not worth handing from one thread to another."""

_LARGE_SET = 2**22
"""In values. A smaller data set is read through before a loader process has started."""


class Reading(Protocol[_Out]):
    """A shard that is on its way."""

    @property
    def is_ready(self) -> bool:
        """Whether `result` would neither wait nor raise."""

    def result(self) -> _Out: ...

    def abandon(self) -> None:
        """Afterwards, nothing is at work on it."""


class Reader(Protocol):
    """`count` threads or processes, which start with the first shard. With none, nothing is ahead.

    Each shard under way has a numbered *place* of its own.
    """

    count: int

    @property
    def is_lost(self) -> bool:
        """If so, as after a fork, the readings that were under way will never end."""

    def shared_buffer(self, place: int) -> NDArray[np.uint8] | None:
        """The memory in which that place's shard will lie, if it is always the same."""

    def start(
        self, turn: Turn, place: int, finish: Callable[[list[RawSamples]], _Result]
    ) -> Reading[_Result]:
        """`finish` is given the shard's pieces, perhaps on another thread."""


Read = Callable[[Indices, SampleKey], list[RawSamples]]


def open_reader(
    shards: Shards, for_gpu: bool, places: int, read_encoded: Read | None = None
) -> Reader:
    """`read_encoded` takes the place of the source's `read`, if a GPU decodes."""
    given = shards.source.threads
    if read_encoded:
        return ThreadReader(shards, _FILE_THREADS if given is None else given, read_encoded)
    if count := _loader_count(shards, for_gpu, places):
        from grouphead.data.loaders import LoaderReader

        return LoaderReader(shards, count, places)
    return ThreadReader(shards, _useful_threads(shards, for_gpu) if given is None else given)


def reading_advice(shards: Shards, reader: Reader, for_gpu: bool = False) -> str:
    """What to change if a net waits for this reader."""
    source, cores = shards.source, worker_cores()
    if for_gpu and source.decoder == "gpu":
        return _gpu_decoding_advice(reader)
    uses_threads, fixes = isinstance(reader, ThreadReader), []
    reads_files = not (source.is_in_memory or source.runs_user_code)
    if uses_threads and source.can_use_loaders and (cores > 1 or not reader.count):
        fixes.append(f"set loaders: {cores}" + " in place of threads" * bool(reader.count))
    elif uses_threads and not reader.count:
        fixes.append("set threads: 1")
    elif not uses_threads and reader.count < cores:
        fixes.append(f"raise loaders from {reader.count} to {cores}")
    else:
        fixes.append(f"give each worker more than its {cores} core(s)")
    if not uses_threads and reader.count >= cores:
        fixes.append(f"raise loaders to {2 * reader.count} if they wait for a disk or a network")
    spec = source.preprocessor.spec
    if spec.resize and spec.antialias and spec.interpolation == "bilinear":
        fixes.append("set antialias: false in the transform")
    if for_gpu and source.decoder == "cpu":
        fixes.append("try decoder: gpu")
    if source.decodes and source.preprocessor.resizes:
        fixes.append("store the images nearer to the size at which they are used")
    if reads_files:
        fixes.append("copy the data to a faster disk")
    return ", or ".join(fixes)


def _gpu_decoding_advice(reader: Reader) -> str:
    fixes = [f"set threads: {_FILE_THREADS}"] * (reader.count < _FILE_THREADS)
    fixes += [
        "store the images as upright baseline JPEGs, nearer to the size at which they are used",
        "copy the data to a faster disk",
        f"compare decoder: cpu, which has {worker_cores()} core(s)",
    ]
    return ", or ".join(fixes)


class ThreadReader:
    def __init__(self, shards: Shards, count: int, read: Read | None = None) -> None:
        self._shards, self.count, self._read = shards, count, read
        self._threads: DaemonThreads | None = None

    @property
    def is_lost(self) -> bool:
        return self._threads is not None and not self._threads.are_alive

    def shared_buffer(self, place: int) -> None:
        """Each shard has arrays of its own."""

    def start(
        self, turn: Turn, place: int, finish: Callable[[list[RawSamples]], _Result]
    ) -> Reading[_Result]:
        read, (indices, key) = self._read or self._shards.source.read, self._shards.pick(turn)
        if not self.count:
            done: Future[_Result] = Future()
            done.set_result(finish(read(indices, key)))
            return _ThreadReading(done)
        if self._threads is None or self.is_lost:
            self._threads = DaemonThreads(self.count)
        rows = max(-(-len(indices) // self.count), 1)
        parts = [
            self._threads.submit(
                functools.partial(read, indices[at : at + rows], key._replace(place=key.place + at))
            )
            for at in range(0, len(indices), rows)
        ]
        whole = self._threads.submit(functools.partial(_gather, parts, finish))
        return _ThreadReading(whole, parts)


class _ThreadReading(Generic[_Result]):
    def __init__(self, whole: Future[_Result], parts: Sequence[Future[Any]] = ()) -> None:
        self._whole, self._parts = whole, parts

    @property
    def is_ready(self) -> bool:
        return self._whole.done() and self._whole.exception() is None

    def result(self) -> _Result:
        return self._whole.result()

    def abandon(self) -> None:
        wait([future for future in (self._whole, *self._parts) if not future.cancel()])


def _gather(
    parts: list[Future[list[RawSamples]]], finish: Callable[[list[RawSamples]], _Result]
) -> _Result:
    pieces = [piece for part in parts for piece in part.result()]
    # The reading shares this list, and would keep a second copy of the shard.
    parts.clear()
    return finish(pieces)


def _loader_count(shards: Shards, for_gpu: bool, places: int) -> int:
    source = shards.source
    if not (source.can_use_loaders and sys.platform == "linux" and sys.executable):
        return 0
    if source.loaders is not None:
        return source.loaders
    is_large = len(source) * _sample_size(shards) > _LARGE_SET
    if source.threads is not None or source.sizes_may_vary or not (is_large and _is_slow(shards)):
        return 0
    return min(worker_cores(), _MOST_LOADERS[for_gpu], shards.size * places // 2)


def _useful_threads(shards: Shards, for_gpu: bool) -> int:
    source = shards.source
    is_much_to_send = for_gpu and shards.size * _sample_size(shards) > _LARGE_SHARD
    if source.is_in_memory and not (_works_on_each(source) or is_much_to_send):
        return 0
    return (
        min(worker_cores(), _MOST_THREADS) if source.reads_in_parallel and _is_slow(shards) else 1
    )


def _is_slow(shards: Shards) -> bool:
    source = shards.source
    return source.decodes or _works_on_each(source) or _sample_size(shards) > _LARGE_SAMPLE


def _works_on_each(source: Source) -> bool:
    """Whether its images are handed to a library one by one."""
    return source.preprocessor.resizes or bool(source.preprocessor.changes)


def _sample_size(shards: Shards) -> int:
    return sum(map(math.prod, shards.source.shapes.values()))


def worker_cores() -> int:
    share = os.environ.get(CORES_VARIABLE, "")
    return max(int(share), 1) if share.isdecimal() else limits.cores(logical=True)
