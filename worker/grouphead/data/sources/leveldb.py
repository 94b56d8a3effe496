"""Reads a LevelDB's records by their place in key order, and leaves its folder untouched.

LevelDB has no read-only mode. It locks a database for one process, and writes as it opens it. So
each reader opens a temporary folder of its own, which has links to the database's large files.
"""

import fcntl
import os
import shutil
import struct
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.data.sources.base import changed_file
from grouphead.data.sources.lmdb_pages import DamagedError
from grouphead.errors import InputError, Location

_PREFIX = "grouphead-leveldb-"
_OFFSET = struct.Struct("<Q")
_SPAN = struct.Struct("<QQ")
_OPEN_FILES = 100
"""Each is mapped into memory for as long as it is open."""


def is_leveldb(path: Path) -> bool:
    return os.path.lexists(path / "CURRENT") and not os.path.lexists(path / "data.mdb")


def import_plyvel(path: Path, where: Location | None = None) -> Any:
    try:
        import plyvel
    except ImportError:
        raise InputError(
            f'"{path}" needs LevelDB, which is not installed; in Grouphead\'s source folder, run '
            "pip install '.[leveldb]'",
            where,
        ) from None
    return plyvel


class LevelDatabase:
    """Any thread may read. With another's `catalogue` it shares that one's index, while that lives.

    LevelDB knows neither its count of records nor their places, so the index takes a whole pass.
    """

    def __init__(
        self, path: Path, where: Location | None, catalogue: Mapping[str, NDArray[Any]] | None
    ) -> None:
        self._path, self._where = path, where
        self._plyvel = import_plyvel(path, where)
        with self._opening():
            self.catalogue = catalogue or self._index(path.resolve())
            indexed, self._log = (Path(os.fsdecode(self.catalogue[k].tobytes())) for k in _PATHS)
            self._offsets, self._keys = (self._descriptor(indexed / n) for n in ("offsets", "keys"))
            self._view = _View(indexed)
            self._database = self._open(self._view)
        # It must stop writing before its folder goes.
        weakref.finalize(self, _close, self._database, self._view)
        self.length = os.fstat(self._offsets).st_size // _OFFSET.size - 1

    def status(self) -> os.stat_result:
        """Of the newest log, which LevelDB adds to with each write, and replaces as it opens."""
        try:
            return self._log.stat()
        except OSError:
            raise changed_file(str(self._path), self._where) from None

    def record(self, index: int) -> tuple[bytes, bytes]:
        """A key and its value."""
        start, end = _SPAN.unpack(os.pread(self._offsets, _SPAN.size, index * _OFFSET.size))
        key = os.pread(self._keys, end - start, start)
        try:
            value = self._database.get(key, verify_checksums=True)
        except self._plyvel.Error as error:
            raise DamagedError(describe_error(error)) from None
        if value is None:
            raise DamagedError("its key has gone")
        return key, value

    def _index(self, folder: Path) -> dict[str, NDArray[Any]]:
        """It also turns the logs into tables, which every further reader would otherwise do."""
        log = max(folder.glob("[0-9]*.log"), default=folder / "CURRENT")
        self._indexed = view = _View(folder)
        with (
            closing(self._open(view)) as database,
            closing(database.raw_iterator(verify_checksums=True, fill_cache=False)) as cursor,
            (view.folder / "keys").open("wb") as keys,
            (view.folder / "offsets").open("wb") as offsets,
        ):
            offsets.write(_OFFSET.pack(end := 0))
            # plyvel's plain iterator may take a damaged block for the end.
            cursor.seek_to_first()
            while cursor.valid():
                offsets.write(_OFFSET.pack(end := end + keys.write(cursor.key())))
                cursor.next()
        paths = (np.frombuffer(os.fsencode(each), np.uint8) for each in (view.folder, log))
        return dict(zip(_PATHS, paths, strict=True))

    def _open(self, view: "_View") -> Any:
        # Without these checks, LevelDB silently drops what it cannot read of a log.
        return self._plyvel.DB(str(view.folder), paranoid_checks=True, max_open_files=_OPEN_FILES)

    def _descriptor(self, path: Path) -> int:
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor

    @contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except (OSError, self._plyvel.IOError) as error:
            raise InputError(
                f'cannot open "{self._path}": {describe_error(error)}; check that all its files '
                f'can be read, and that the temporary folder "{tempfile.gettempdir()}" has room',
                self._where,
            ) from None
        except self._plyvel.Error as error:
            raise InputError(
                f'"{self._path}" is truncated or damaged, or is not a LevelDB: '
                f"{describe_error(error)}; write or copy it again",
                self._where,
            ) from None


_PATHS = ("leveldb_index", "leveldb_log")


class _View:
    """A temporary folder that LevelDB takes for the database in `original`."""

    def __init__(self, original: Path) -> None:
        _remove_abandoned_views()
        self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        lock = os.open(self.folder, os.O_RDONLY)
        self.remove = weakref.finalize(self, _remove, self.folder, lock, os.getpid())
        fcntl.flock(lock, fcntl.LOCK_SH)
        # Of two tables with one number, the .ldb is the one that counts, and it sorts first.
        for file in sorted(original.iterdir()):
            if file.name == "CURRENT" or file.name.startswith("MANIFEST-"):
                shutil.copyfile(file, self.folder / file.name)
            elif file.suffix == ".log":
                (self.folder / file.name).symlink_to(file)
            elif file.suffix in (".ldb", ".sst"):
                # LevelDB reads tables by either name but writes only .ldb, so never through a link.
                with suppress(FileExistsError):
                    (self.folder / f"{file.stem}.sst").symlink_to(file)


def _close(database: Any, view: _View) -> None:
    database.close()
    view.remove()


def _remove(folder: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
    os.close(lock)


def _remove_abandoned_views() -> None:
    """Those of processes that were killed. An empty one may be about to be locked."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(lock).st_uid == os.getuid() and any(folder.iterdir()):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(lock)


def describe_error(error: Exception) -> str:
    """plyvel's messages are bytes."""
    cause = next(iter(error.args), None)
    return cause.decode(errors="replace") if isinstance(cause, bytes) else str(error)
