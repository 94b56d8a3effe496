"""Keeps generated kernels' machine code on disk, so that later runs need not compile them.

An entry is the digest of its key and code together, and then the code. So one that is damaged, or
was made from other text, by another LLVM or for another processor, is simply not found.
"""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from grouphead.host.environment import cache_folder

_FOLDER = "cpu-kernels-v1"
"""Another format, or another meaning of a key, takes another folder."""

_MOST_ENTRIES = 1 << 14
"""A key's digest chooses one of so many names, and a new entry replaces any that has its name."""

_LONGEST_ENTRY = 1 << 22
_DIGEST_BYTES = 32


def cached(key: str, compile_code: Callable[[], bytes]) -> bytes:
    """`key` holds all that the code depends on."""
    name = hashlib.sha256(key.encode()).digest()
    with suppress(OSError, RuntimeError):
        entry = _read(_path(name))
        if entry == _entry(name, code := entry[_DIGEST_BYTES:]):
            return code
    code = compile_code()
    try:
        _write(_path(name), _entry(name, code))
    except (OSError, RuntimeError) as error:
        logging.getLogger("grouphead").debug(f"a kernel is not cached: {error}")
    return code


def _path(name: bytes) -> Path:
    return cache_folder(_FOLDER) / f"{int.from_bytes(name) % _MOST_ENTRIES:04x}"


def _entry(name: bytes, code: bytes) -> bytes:
    return hashlib.sha256(name + code).digest() + code


def _read(path: Path) -> bytes:
    """The code will run with this user's rights, so nobody else may have written it."""
    with open(path, "rb", opener=lambda at, flags: os.open(at, flags | os.O_NONBLOCK)) as file:
        found = os.fstat(file.fileno())
        is_ours = found.st_uid == os.geteuid() and not found.st_mode & 0o022
        return (file.read(_LONGEST_ENTRY) or b"") if is_ours else b""


def _write(path: Path, entry: bytes) -> None:
    """Unlike `publish` it does not wait for the disk, which would take longer than compiling."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(".partial", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(entry)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)
