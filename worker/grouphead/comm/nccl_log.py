"""NCCL's own log, which is the only place where it says which transports it has chosen."""

import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from grouphead.host.links import nccl_choices

_POLL_SECONDS = 0.1

# As NCCL's src/transport/ words them. Only a network has a name, and a plug-in's may hold spaces.
_CONNECTION = re.compile(
    r"NCCL INFO (?:Channel|CollNet) .* via "
    r"(?:(?P<local>P2P|SHM)/|(?P<network>(?:COLL)?NET/.+?)/\d+(?:\(\d+\))?(?P<direct>/GDRDMA)?)"
)
_WARNING = re.compile(r" NCCL WARN (.+)")


def transports(lines: Iterable[str]) -> list[str]:
    """Each kind of connection that the lines tell of, such as "P2P" or "NET/IB with GPUDirect"."""
    return sorted(
        {
            found["local"] or found["network"] + " with GPUDirect" * bool(found["direct"])
            for found in map(_CONNECTION.search, lines)
            if found
        }
    )


class NcclLog:
    """A process has one, since NCCL reads its settings once."""

    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        self._lines: list[str] = []
        self._unended = b""
        self._shows_warnings = False
        self._reading = threading.Lock()

    @contextmanager
    def captured(self) -> Iterator[None]:
        """Around NCCL's first calls. Whoever has asked for its full log, or for a file, keeps that.

        NCCL goes on writing to the file once that has no name, and we go on reading it.
        """
        chosen = nccl_choices(os.environ)
        level = chosen.get("NCCL_DEBUG", "").upper()
        name = None
        if level in ("", "VERSION", "WARN") and not chosen.get("NCCL_DEBUG_FILE"):
            with suppress(OSError):  # No job should fail for the lack of this.
                descriptor, name = tempfile.mkstemp(prefix="grouphead-nccl-")
        if name is None:
            yield
            return
        self._file = os.fdopen(descriptor, "rb", buffering=0)
        ours = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT"}
        ours["NCCL_DEBUG_FILE"] = name.replace("%", "%%")
        earlier = {each: os.environ[each] for each in ours if each in os.environ}
        os.environ.update(ours)
        if level == "WARN":
            # They may explain a hang, so they cannot wait for a call to return.
            self._shows_warnings = True
            threading.Thread(target=self._follow, name="nccl-log", daemon=True).start()
        try:
            yield
        finally:
            Path(name).unlink(missing_ok=True)
            # They are not for the programs that a layer or a script starts.
            for each in ours:
                del os.environ[each]
            os.environ.update(earlier)

    def transports(self) -> list[str]:
        """Those of this rank's connections so far. There are none unless the log is captured."""
        return transports(self._read())

    def last_warning(self) -> str | None:
        warnings = [found[1] for found in map(_WARNING.search, self._read()) if found]
        return warnings[-1] if warnings else None

    def _follow(self) -> None:
        while True:
            self._read()
            time.sleep(_POLL_SECONDS)

    def _read(self) -> list[str]:
        with self._reading:
            if self._file is not None:
                *ended, self._unended = (self._unended + self._file.read()).split(b"\n")
                for line in (each.decode(errors="replace") for each in ended):
                    self._lines.append(line)
                    if self._shows_warnings and _WARNING.search(line):
                        with suppress(OSError, ValueError):
                            print(line, file=sys.stderr, flush=True)
            return self._lines


nccl_log = NcclLog()
