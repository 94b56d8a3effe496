"""Opens and makes Caffe's two kinds of database, LMDB and LevelDB."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from grouphead.data.sources.leveldb import LevelDatabase, describe_error, import_plyvel, is_leveldb
from grouphead.data.sources.lmdb_pages import Database, open_lmdb
from grouphead.errors import InputError, Location
from grouphead.formats.atomic import sync_folder

MAX_KEY_BYTES = 511
"""LMDB's limit."""

_BATCH_BYTES = 2**23
_BATCH_RECORDS = 1000

Put = Callable[[bytes, bytes], None]
_Records = Sequence[tuple[bytes, bytes]]


def open_database(
    path: str, where: Location | None, catalogue: Mapping[str, NDArray[Any]] | None = None
) -> Database | LevelDatabase:
    """Its files say which kind it is. A loader process passes its worker's `catalogue`."""
    folder = Path(path)
    database = (
        LevelDatabase(folder, where, catalogue) if is_leveldb(folder) else open_lmdb(path, where)
    )
    if not database.length:
        raise InputError(f'"{path}" holds no records; write it again, and commit them', where)
    return database


@contextmanager
def create_database(path: Path, backend: str) -> Iterator[Put]:
    """Gives a function that stores a key's value. The database appears only once it is whole."""
    writer_class = _WRITERS[backend]
    error_class = writer_class.error_class(path)
    partial = path.parent / f".{secrets.token_hex(8)}.partial"
    batch: list[tuple[bytes, bytes]] = []
    size = 0

    @contextmanager
    def writing() -> Iterator[None]:
        try:
            yield
        except (OSError, error_class) as error:
            cause = getattr(error, "strerror", None) or describe_error(error)
            raise InputError(f'cannot write "{path}": {cause}; choose another place') from None

    def put(key: bytes, value: bytes) -> None:
        nonlocal size
        batch.append((key, value))
        size += len(value)
        if size >= _BATCH_BYTES or len(batch) >= _BATCH_RECORDS:
            with writing():
                writer.write(batch)
            batch.clear()
            size = 0

    try:
        with writing():
            _require_free(path)
            partial.mkdir(parents=True)
            writer = writer_class(partial)
        with closing(writer):
            yield put
            with writing():
                writer.write(batch, sync=True)
        with writing():
            sync_folder(partial)
            # This fails if anything but an empty folder has taken the name meanwhile.
            partial.rename(path)
            sync_folder(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _require_free(path: Path) -> None:
    is_plain = path.is_dir() and not (path.is_symlink() or path.is_mount() or path.samefile("."))
    if os.path.lexists(path) and not (is_plain and not any(path.iterdir())):
        raise InputError(f'"{path}" exists; remove it, or give the new database another name')


class _LmdbWriter:
    def __init__(self, folder: Path) -> None:
        import lmdb

        # Caffe, like most programs, has LMDB 0.9, which cannot read the files of 1.0.
        self._database = lmdb.open(str(folder), sync=False, lock=False, lib_version=0, mode=0o666)

    @staticmethod
    def error_class(path: Path) -> type[Exception]:
        import lmdb

        return lmdb.Error

    def write(self, records: _Records, sync: bool = False) -> None:
        import lmdb

        while True:
            try:
                with self._database.begin(write=True) as transaction:
                    transaction.cursor().putmulti(records)
                break
            except lmdb.MapFullError:
                self._database.set_mapsize(2 * self._database.info()["map_size"])
        if sync:
            self._database.sync(True)

    def close(self) -> None:
        self._database.close()


class _LevelWriter:
    def __init__(self, folder: Path) -> None:
        self._database = import_plyvel(folder).DB(
            str(folder), create_if_missing=True, block_size=2**16, max_open_files=100
        )

    @staticmethod
    def error_class(path: Path) -> type[Exception]:
        error: type[Exception] = import_plyvel(path).Error
        return error

    def write(self, records: _Records, sync: bool = False) -> None:
        with self._database.write_batch(sync=sync) as batch:
            for key, value in records:
                batch.put(key, value)

    def close(self) -> None:
        self._database.close()


_WRITERS: Mapping[str, type[_LmdbWriter | _LevelWriter]] = {
    "lmdb": _LmdbWriter,
    "leveldb": _LevelWriter,
}
