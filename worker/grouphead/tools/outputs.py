"""Writes a tool's output file. Caffe's scripts expect it to be replaced, so the old one is kept."""

import logging
from pathlib import Path

from grouphead.errors import InputError
from grouphead.formats.atomic import publish, spare_name

_DEVICE_FOLDERS = (Path("/dev"), Path("/dev/fd"))


def require_writable(path: Path) -> None:
    """For a check before the work begins."""
    try:
        if path.is_dir():
            raise InputError(f'"{path}" is a folder; give the name of a file')
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from None


def write_output(path: Path, content: bytes) -> None:
    require_writable(path)
    try:
        if path.parent in _DEVICE_FOLDERS or (path.exists() and not path.is_file()):
            with path.open("ab") as stream:
                stream.write(content)
        elif not path.exists():
            publish(path.resolve(), content)
        elif path.stat().st_size != len(content) or path.read_bytes() != content:
            _replace(path, content)
    except OSError as error:
        raise _unwritable(path, error) from None


def _replace(path: Path, content: bytes) -> None:
    file = path.resolve()
    kept = file.rename(spare_name(file))
    try:
        publish(file, content)
    except BaseException:
        kept.replace(file)
        raise
    logging.getLogger("grouphead").warning(f'the earlier "{path}" is kept as "{kept}"')


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f'cannot write "{path}": {error.strerror}; choose another place')
