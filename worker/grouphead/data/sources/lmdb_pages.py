"""Reads an LMDB's records by their place in key order, from the pages of its tree.

LMDB's own library does not suit shuffled training. It seeks only by key, and its cursor touches
every value that it passes, so to count the keys reads the whole file. What it has mapped stays in
the process's memory, a damaged page ends the process, and a file opens only once in a process.
"""

import bisect
import os
import struct
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from grouphead.errors import InputError, Location
from grouphead.spec.files import open_file, require_folder

MAX_RECORD_BYTES = 2**30

_HEADER_BY_VERSION = {1: 16, 3: 24}
"""The bytes of a page's header, in the files of LMDB 0.9 and of 1.0 on 64-bit machines."""

_MAGIC = 0xBEEFC0DE
_BRANCH, _LEAF = 1, 2
_IN_OVERFLOW_PAGES = 1

_META = struct.Struct("<I20xI76xQQQQ")
"""The magic number, page size, count of records, root page, last page and transaction."""

_NODE = struct.Struct("<IHH")
"""A branch's child in 48 bits, or a leaf's size of value and its flags. Then the key's size."""


class DamagedError(Exception):
    """The message says what is wrong with the file, and does not name it."""


class Database:
    """Any thread may read. It takes no lock, so nothing may write meanwhile.

    The leaves are counted only as far as they are asked for.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._pages = descriptor, _Pages(descriptor)
        self.length = self._pages.length
        self.catalogue: Mapping[str, Any] = {}
        self._uncounted = self._pages.leaves()
        self._leaves, self._starts = array("q"), array("q", [0])
        self._damage = "it has fewer records than it declares"
        self._lock = threading.Lock()

    def status(self) -> os.stat_result:
        return os.fstat(self._descriptor)

    def record(self, index: int) -> tuple[bytes, bytes]:
        """A key and its value."""
        with self._lock:
            while self._starts[-1] <= index:
                self._count_a_leaf()
            leaf = bisect.bisect_right(self._starts, index) - 1
            number, place = self._leaves[leaf], index - self._starts[leaf]
        return self._pages.record(number, place)

    def _count_a_leaf(self) -> None:
        try:
            number, count = next(self._uncounted)
        except (StopIteration, DamagedError) as error:
            self._damage = str(error) or self._damage
            raise DamagedError(self._damage) from None
        self._leaves.append(number)
        self._starts.append(self._starts[-1] + count)


class _Pages:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._file_size = os.fstat(descriptor).st_size
        self._version, self._header = self._recognize()
        # In 1.0, a page's offsets start after its header.
        self._base = 0 if self._version == 1 else self._header
        first = _META.unpack(self._read(self._header, _META.size))
        self._size: int = first[1]
        if not 2**8 <= self._size <= 2**16:
            raise DamagedError(f"its pages cannot have {self._size:,} bytes")
        second = _META.unpack(self._read(self._size + self._header, _META.size))
        # Commits take turns with the first two pages.
        magic, _, length, root, last_page, _ = max(first, second, key=lambda meta: meta[-1])
        self.length: int = length
        self._root: int = root
        if magic != _MAGIC or self.length > self._file_size // _NODE.size:
            raise DamagedError("its header is damaged")
        if self.length and self._file_size <= last_page * self._size:
            # A sound file may lack pages that were freed unwritten; a cut one lacks its tree.
            deque(self.leaves(), maxlen=0)

    def leaves(self) -> Iterator[tuple[int, int]]:
        """Each leaf's page number and its count of records, in key order."""
        pending, left = [self._root], self._file_size // self._size
        while pending:
            page = self._page(number := pending.pop())
            kind, lower = struct.unpack_from("<HH", page, self._header - 6)
            count = (lower + self._base - self._header) // 2
            # A damaged tree may have a cycle, and so more pages than its file.
            left -= count if kind == _BRANCH else 0
            if kind not in (_BRANCH, _LEAF) or left < 0 or not 0 < count < self._size // _NODE.size:
                raise _damaged(number)
            if kind == _LEAF:
                yield number, count
            else:
                nodes = (self._node(page, number, place) for place in reversed(range(count)))
                pending += [low | high << 32 for _, low, high, _ in nodes]

    def record(self, leaf: int, place: int) -> tuple[bytes, bytes]:
        page = self._page(leaf)
        start, size, flags, key_size = self._node(page, leaf, place)
        key = page[start : start + key_size]
        start += key_size if self._version == 1 else key_size + key_size % 2
        if flags == 0 and start + size <= len(page):
            return key, page[start : start + size]
        if flags != _IN_OVERFLOW_PAGES or start + 8 > len(page):
            raise _damaged(leaf)
        if size > MAX_RECORD_BYTES:
            raise DamagedError(f"it is over the limit of {MAX_RECORD_BYTES >> 30} GiB for a record")
        (first_page,) = struct.unpack_from("<Q", page, start)
        return key, self._read(first_page * self._size + self._header, size)

    def _recognize(self) -> tuple[int, int]:
        for version, header in _HEADER_BY_VERSION.items():
            if self._read(header, 8) == struct.pack("<II", _MAGIC, version):
                return version, header
        raise DamagedError("it does not begin as those of LMDB 0.9 and 1.0 do on 64-bit machines")

    def _node(self, page: bytes, number: int, place: int) -> tuple[int, ...]:
        """Where its key starts, and then its fields."""
        start = self._base + struct.unpack_from("<H", page, self._header + 2 * place)[0]
        if start + _NODE.size > len(page):
            raise _damaged(number)
        return start + _NODE.size, *_NODE.unpack_from(page, start)

    def _page(self, number: int) -> bytes:
        page = self._read(number * self._size, self._size)
        if int.from_bytes(page[:8], "little") != number:
            raise _damaged(number)
        return page

    def _read(self, start: int, size: int) -> bytes:
        try:
            is_inside = start + size <= self._file_size
            content = os.pread(self._descriptor, size, start) if is_inside else b""
        except OSError as error:
            raise DamagedError(str(error)) from None
        if len(content) < size:
            raise DamagedError("the file ends too soon")
        return content


def open_lmdb(path: str, where: Location | None) -> Database:
    """`path` is the database's folder or its data file."""
    with open_file(_data_file(Path(path), where), where) as stream:
        descriptor = os.dup(stream.fileno())
    try:
        return Database(descriptor)
    except DamagedError as error:
        raise InputError(
            f'"{path}" is truncated or damaged, or is not an LMDB: {error}; write or copy it again',
            where,
        ) from None


def _data_file(path: Path, where: Location | None) -> Path:
    if os.path.isfile(path):  # noqa: PTH113
        return path
    require_folder(path, where)
    return path / "data.mdb"


def _damaged(page: int) -> DamagedError:
    return DamagedError(f"page {page} is damaged, or is not of a plain table of keys and values")
