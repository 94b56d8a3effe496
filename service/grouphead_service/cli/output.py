"""Results go to stdout and all else to stderr, as plain text that cannot steer a terminal."""

import errno
import functools
import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TextIO

from grouphead.errors import GroupheadError
from grouphead.host.streams import drop_failed_writes

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
"""The last two ranges would reverse the text that follows."""

_NO_READER = (errno.EPIPE, errno.EIO)
"""The terminal has closed or our reader has gone, so nobody misses the result."""

shown_notices: list[str] = []


def say(text: str) -> None:
    _write(sys.stderr, text)


@functools.cache
def notice(text: str) -> None:
    """Each is shown once, whether it comes from this process, a worker or all of them."""
    shown_notices.append(text)
    say(f"note: {text}")


class OutputError(GroupheadError):
    """A command's result could not be written."""


def print_result(text: str) -> None:
    _write(sys.stdout, text)


def outlive_stdout() -> None:
    """For training, whose real result is its folder."""

    def tell(error: OSError) -> None:
        if error.errno not in _NO_READER:
            notice(f"cannot write to stdout: {error.strerror}; the results are in the folder")

    drop_failed_writes("stdout", tell)


def print_json(value: object) -> None:
    print_result(json.dumps(value, allow_nan=False))


def error_text(error: GroupheadError) -> str:
    return f"{error}\n{getattr(error, 'user_traceback', '')}".rstrip()


def tell_error(message: str, wants_json: bool) -> None:
    say(f"error: {message}")
    if wants_json:
        with suppress(OutputError):
            print_json({"error": message})


def number(value: float) -> str:
    """Four decimals, or four figures where decimals would hide them."""
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: _escaped(ord(match[0])), text)


def _escaped(code: int) -> str:
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"


def show_engine_notices() -> None:
    logging.getLogger("grouphead").addHandler(_NOTICES)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage())


_NOTICES = _Notices(logging.WARNING)


def _write(stream: TextIO, text: str) -> None:
    text = printable(text)
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()
    except OSError as error:
        # Otherwise what is left in the buffer would fail again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is sys.stdout and error.errno not in _NO_READER:
            raise OutputError(f"cannot write the result to stdout: {error.strerror}") from None


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    """Keeps what users' code prints, from Python or from C, out of the command's result."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], numbers: int = 0) -> str:
    """Each row takes one line, whatever its cells hold. An empty cell is a dash."""
    return "\n".join(aligned([header, *([_cell(value) for value in row] for row in rows)], numbers))


def aligned(rows: Sequence[Sequence[str]], numbers: int = 0) -> Iterator[str]:
    """The rows in columns, of which the last `numbers` are flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust] * (len(widths) - numbers) + [str.rjust] * numbers
    for row in rows:
        cells = zip(pads, row, widths, strict=True)
        yield "  ".join(pad(cell, width) for pad, cell, width in cells).rstrip()


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _cell(value: object) -> str:
    return "-" if value is None else " ".join(str(value).split()) or "-"
