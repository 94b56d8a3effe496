"""Folders that one program at a time may use, and writes that survive a crash."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from grouphead.errors import InputError

LOCK = "lock"


@contextmanager
def locked_folder(folder: Path, user: str, flag: str) -> Iterator[None]:
    """Makes it if need be. Others may pass through, as workers under another account must."""
    with ExitStack() as stack:
        try:
            if not folder.is_dir():
                folder.mkdir(parents=True)
                folder.chmod(0o711)
            descriptor = os.open(folder / LOCK, os.O_WRONLY | os.O_CREAT, 0o600)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f'another {user} is using "{folder}"; stop it, or choose another {flag}'
            ) from None
        except OSError as error:
            raise InputError(
                f'cannot use "{folder}": {error.strerror}; choose another {flag}'
            ) from None
        yield


def write_at(path: Path, offset: int, data: bytes) -> int:
    """Gives the file's size. Doing it twice does no harm."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as stream:
        stream.seek(offset)
        stream.write(data)
        return stream.seek(0, os.SEEK_END)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
