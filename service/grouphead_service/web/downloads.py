"""A job's files, given so that nothing in them can act as part of the dashboard."""

import asyncio
import os
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from grouphead_service.errors import NotFoundError

_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"
"""A sandboxed page has an origin of its own, runs no script and sends no form."""

_TEXT = (".csv", ".json", ".jsonl", ".log", ".md", ".prototxt", ".py", ".txt", ".yaml")
_SHOWN = {".png": "image/png", ".jpg": "image/jpeg"} | dict.fromkeys(_TEXT, "text/plain")
_CHUNK_BYTES = 256 << 10
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")


@dataclass(frozen=True)
class Tail:
    text: str = ""
    is_cut: bool = False


def read_tail(path: Path, size: int) -> Tail:
    """The whole lines in a file's last `size` bytes, as a terminal would leave them."""
    with suppress(OSError), path.open("rb") as stream:
        start = stream.seek(max(0, os.fstat(stream.fileno()).st_size - size))
        lines = stream.read(size).decode(errors="replace").split("\n")
        lines = lines[1:] if start and any(lines[1:]) else lines
        text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)
        return Tail(_TERMINAL_CODES.sub("", text), start > 0)
    return Tail()


def shown_as(name: str) -> str | None:
    """The media type of a file that a browser may show. It only saves the others."""
    return "text/html" if name == "report.html" else _SHOWN.get(PurePosixPath(name).suffix.lower())


async def send_file(path: Path, name: str, wants_download: bool) -> Response:
    try:
        stream = await asyncio.to_thread(path.open, "rb")
    except OSError:
        raise NotFoundError(f'the job has no file "{name}"') from None
    size, kind = os.fstat(stream.fileno()).st_size, None if wants_download else shown_as(name)
    disposition, saved = "inline" if kind else "attachment", quote(PurePosixPath(name).name)
    headers = {
        "content-length": str(size),
        "content-disposition": f"{disposition}; filename*=UTF-8''{saved}",
        "content-security-policy": _POLICY,
    }
    return StreamingResponse(
        _chunks(stream, size), 200, headers, kind or "application/octet-stream"
    )


async def _chunks(stream: BinaryIO, left: int) -> AsyncIterator[bytes]:
    """No more than was announced, although the file may grow."""
    with stream:
        while data := await asyncio.to_thread(stream.read, min(left, _CHUNK_BYTES)):
            left -= len(data)
            yield data
