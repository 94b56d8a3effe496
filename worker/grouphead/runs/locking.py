"""Keeps a second run or download out of an output folder, on this host or on another.

NFS passes `flock` on to its server as a lock on a file's bytes. So it takes a regular file that is
open for writing: a lock on the folder itself would hold on one host only.
"""

import errno
import fcntl
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from grouphead.errors import FolderInUseError

LOCK = ".lock-of-run"

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)

_held: set[int] = set()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The file goes with the lock. One that a killed run left is in nobody's way."""
    path = folder / LOCK
    descriptor = _acquire(path)
    _held.add(descriptor)
    try:
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
            os.fsync(descriptor)
            # If we are killed, a colleague who shares the folder must be able to lock the file.
            os.fchmod(descriptor, folder.stat().st_mode & 0o666)
        yield
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            with suppress(OSError):
                if _is_named(descriptor, path):
                    path.unlink()
            os.close(descriptor)


def _acquire(path: Path) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            _lock(descriptor, path.parent)
            # Its last holder may have removed the file since we opened it.
            if _is_named(descriptor, path):
                return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)


def _lock(descriptor: int, folder: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        holder = _holder(descriptor)
        raise FolderInUseError(
            f'another run is using "{folder}"{holder and f" ({holder})"}; wait for it, or choose '
            "another folder"
        ) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        logging.getLogger("grouphead").warning(
            f'"{folder}" cannot be locked ({error.strerror}), so take care that no other run '
            "writes to it"
        )


def _is_named(descriptor: int, path: Path) -> bool:
    # It is opened, because NFS may answer a `stat` from its cache.
    try:
        with path.open("rb") as named:
            return os.path.sameopenfile(descriptor, named.fileno())
    except FileNotFoundError:
        return False


def _holder(descriptor: int) -> str:
    with suppress(OSError):
        return os.pread(descriptor, 300, 0).decode(errors="replace")
    return ""


def _drop_in_child() -> None:
    """A process that a layer forks would keep the lock after the run had been killed."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_in_child)
