"""Builds C++ into shared libraries, once for all the processes and runs in this checkout."""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

NATIVE = Path(__file__).parent / "native"

_CACHE = Path(__file__).parents[2] / ".emulator_cache"
_COMMAND = ("g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-pipe", "-fno-exceptions")
_LIBRARIES = ("-nodefaultlibs", "-lm", "-lc", "-lgcc")


class BuildError(Exception):
    """The compiler's complaints."""


def build(source, options=(), link=()):
    """The path of the library. It appears by a rename, so that no one loads half of it."""
    command = [*_COMMAND, *options, "-xc++", "-", "-xnone", *map(str, link), *_LIBRARIES]
    library = _CACHE / f"{hashlib.sha256(repr((command, source)).encode()).hexdigest()[:32]}.so"
    if not library.exists() and os.statvfs(_CACHE.parent).f_flag & os.ST_RDONLY:
        # A sandboxed job cannot write to the checkout.
        library = Path(os.environ["GROUPHEAD_CACHE_DIR"], "emulator", library.name)
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            draft = Path(folder, library.name)
            done = subprocess.run(
                [*command, "-o", draft], input=source, capture_output=True, encoding="utf-8"
            )
            if done.returncode:
                raise BuildError(done.stderr)
            draft.replace(library)
    return library
