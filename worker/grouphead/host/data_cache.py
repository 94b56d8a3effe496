"""Keeps on disk what takes a whole reading of the data to make, for all processes of a host."""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from grouphead.errors import InputError
from grouphead.host.environment import cache_folder

VERSION = 1
"""Of the entries' layouts, and of the rules by which they are made."""

_UNUSED_SECONDS = 30 * 24 * 3600

_Make = Callable[[], Iterable[bytes | memoryview]]


def cached(settings: object, files: Sequence[Path], make: _Make) -> BinaryIO:
    """An open file of what `make` gives for these `files`. It stays whole while it is open.

    One process makes it while the others wait. Where there can be no cache, each makes its own.
    """
    slot = _digest([VERSION, settings, list(map(str, files))])
    folder = Path(tempfile.gettempdir())
    try:
        with ExitStack() as stack:
            try:
                folder = cache_folder("data") / slot
                folder.mkdir(parents=True, exist_ok=True, mode=0o700)
                fcntl.flock(stack.enter_context((folder / "lock").open("w")), fcntl.LOCK_EX)
            except (OSError, RuntimeError):
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            else:
                remove_unused(folder.parent)
            return _open_entry(folder, files, make)
    except OSError as error:
        raise InputError(
            f'cannot keep the cache of the data in "{folder}": {error.strerror}; make room '
            "there, or set GROUPHEAD_CACHE_DIR to another folder"
        ) from None


def remove_unused(root: Path) -> None:
    """Of a cache's entries: files that each use touches, or folders whose lock it truncates."""
    for marker in (*root.glob("*/lock"), *filter(os.path.isfile, root.glob("*"))):
        with suppress(OSError):
            if time.time() - marker.stat().st_mtime <= _UNUSED_SECONDS:
                continue
            if marker.parent == root:
                marker.unlink()
            else:
                shutil.rmtree(marker.parent)


def _open_entry(folder: Path, files: Sequence[Path], make: _Make) -> BinaryIO:
    entry = folder / f"{(state := _state(files))}.bin"
    if not entry.exists():
        for outdated in folder.glob("*.bin"):
            outdated.unlink()
        partial = folder / "partial.bin"
        try:
            with partial.open("wb") as stream:
                stream.writelines(make())
                stream.flush()
                os.fsync(stream.fileno())
            if _state(files) != state:
                raise InputError(
                    f'the data in "{os.path.commonpath(files)}" changed while it was being read; '
                    "wait until it is complete"
                )
            partial.replace(entry)
        finally:
            partial.unlink(missing_ok=True)
    return entry.open("rb")


def _state(files: Sequence[Path]) -> str:
    """A copy may keep its old mtime, but not its ctime."""
    return _digest([(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files)])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
