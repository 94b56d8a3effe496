"""Finds what a trace would freeze unnoticed: state that `forward` changes, and random numbers."""

import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from grouphead.errors import Location
from grouphead.traced.arrays import Array
from grouphead.user_code.loading import is_users_file

_DEPTH = 4


def attributes_of(layer: object) -> dict[str, object]:
    """A summary of each, which differs once the attribute has been changed in place."""
    own = vars(layer).items()
    return {name: _summary(each, _DEPTH) for name, each in own if name != "_grouphead_context"}


def _summary(value: object, depth: int) -> object:
    match value:
        case np.ndarray() if not value.dtype.hasobject:
            return zlib.crc32(value.tobytes())
        case np.random.Generator():
            return repr(value.bit_generator.state)
        case np.random.RandomState():
            return _summary(value.get_state(), 2)
        case random.Random() if not isinstance(value, random.SystemRandom):
            return value.getstate()
        case int() | float() | str():
            return repr(value)
        case Mapping() if depth:
            return [(key, _summary(each, depth - 1)) for key, each in value.items()]
        case list() | tuple() | set() | deque() if depth:
            return [_summary(each, depth - 1) for each in value]
    return id(value) if isinstance(value, Array | ModuleType) else type(value)


def global_generators() -> object:
    return random.getstate(), _summary(np.random.get_state(), 2)


@contextmanager
def seeded_generators(seed: int) -> Iterator[None]:
    """Python's and NumPy's own, which are put back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def line_that_changes(state: Callable[[], object], call: Callable[[], object]) -> Location | None:
    """Makes the call, and gives the first line of the user's after which `state` differs."""
    before, lines, found = state(), list[Location](), list[Location]()

    def watch(frame: FrameType, event: str, _: object) -> Any:
        if not is_users_file(frame.f_code.co_filename) or _is_library(frame):
            return None
        if lines and not found and state() != before:
            found.append(lines[-1])
        if event == "line":
            lines.append(Location(frame.f_code.co_filename, frame.f_lineno))
        return watch

    outer = sys.gettrace()
    sys.settrace(watch)
    try:
        # The call has worked once, so what it raises now comes of the state that it changed.
        with suppress(Exception):
            call()
    finally:
        sys.settrace(outer)
    return found[0] if found else None


def _is_library(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in sys.stdlib_module_names or package == "numpy"
