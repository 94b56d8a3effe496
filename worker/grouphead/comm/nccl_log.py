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
_OWN_FILES = "/proc/self/fd"

_VERSION = " NCCL INFO NCCL version "
_SHOWN = {"": (), "VERSION": (_VERSION,), "WARN": (_VERSION, " NCCL WARN ")}
"""What marks the lines that NCCL would have printed itself, by the user's NCCL_DEBUG."""

_ASKING_FOR_MORE = ("NCCL_DEBUG_FILE", "NCCL_WARN_ENABLE_DEBUG_INFO")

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
        self._shown: tuple[str, ...] = ()
        self._reading = threading.Lock()

    @contextmanager
    def captured(self) -> Iterator[None]:
        """Around NCCL's first calls. Whoever has asked for its full log, or for a file, keeps that.

        NCCL opens the file at its first message, and goes on writing to it afterwards.
        """
        chosen = nccl_choices(os.environ)
        level = chosen.get("NCCL_DEBUG", "").upper()
        if level in _SHOWN and not any(map(chosen.get, _ASKING_FOR_MORE)):
            # The file has no name, so that a rank which is ended while it joins leaves none. No job
            # should fail for the lack of it, and NCCL would log to stdout if it could not open it.
            with suppress(OSError), tempfile.TemporaryFile() as unnamed:
                self._file = Path(_OWN_FILES, str(unnamed.fileno())).open("r+b", buffering=0)  # noqa: SIM115
        if self._file is None:
            yield
            return
        ours = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT"}
        ours["NCCL_DEBUG_FILE"] = f"{_OWN_FILES}/{self._file.fileno()}"
        earlier = {each: os.environ[each] for each in ours if each in os.environ}
        os.environ.update(ours)
        self._shown = _SHOWN[level]
        if level == "WARN":
            # They may explain a hang, so they cannot wait for a call to return.
            threading.Thread(target=self._follow, name="nccl-log", daemon=True).start()
        try:
            yield
        finally:
            # They are not for the programs that a layer or a script starts. None is removed and
            # added again, which could move the environment while NCCL's threads read it.
            os.environ.update(earlier)
            for each in ours.keys() - earlier.keys():
                del os.environ[each]
            self._read()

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
                    if any(mark in line for mark in self._shown):
                        with suppress(OSError, ValueError):
                            print(line, file=sys.stderr, flush=True)
            return self._lines


nccl_log = NcclLog()
