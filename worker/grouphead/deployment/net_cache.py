"""Keeps the nets that `predict` has built, for as long as their files stay as they were.

A call takes a net out while it uses it, so calls from several threads never share one.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from grouphead.deployment.models import Model
from grouphead.formats.caffe.own_types import own_types
from grouphead.runs.folder import OutputFolder
from grouphead.runtime.net import Net, entered
from grouphead.spec.forks import fork_of_environment

_MOST_NETS = 16
_MOST_BYTES = 1 << 30
"""Of all the nets but the one that was used last."""

_TICK, _COARSE_TICK = 20_000_000, 2_000_000_000
"""The nanoseconds within which two writes may give a file one time, as on ext4 and as on FAT."""

_log = logging.getLogger("grouphead")

_Stamps = dict[str, tuple[int, ...] | None]


@dataclass(eq=False)
class Loaded:
    """A model and, once it is built, its net. `notices` are those that making them gave."""

    key: Hashable
    model: Model
    paths: list[Path]
    stamps: _Stamps | None
    notices: list[logging.LogRecord] = field(default_factory=list)
    net: Net | None = None
    nbytes: int | None = None

    def bytes_held(self) -> int:
        """Counted only when another net is kept, since that takes a while."""
        assert self.net is not None
        self.nbytes = self.nbytes or _bytes_held(self.net)
        return self.nbytes


_idle: list[Loaded] = []
_lock = threading.Lock()


def clear_predict_cache() -> None:
    """Frees the nets that `predict` keeps for its next calls."""
    with _lock:
        _idle.clear()


def take(key: Hashable) -> Loaded | None:
    """The latest net that was kept under the key, unless a file of its model has changed."""
    while True:
        with _lock:
            found = next((each for each in reversed(_idle) if each.key == _in_full(key)), None)
            if found is None:
                return None
            _idle.remove(found)
        if _stamps(found.paths) == found.stamps:
            for record in found.notices:
                _log.log(record.levelno, record.getMessage())
            # Each call looks at the training data's shapes afresh, where it needs them.
            feeds = {name: replace(feed) for name, feed in found.model.feeds.items()}
            found.model = replace(found.model, feeds=feeds)
            return found


def load(key: Hashable, paths: list[Path], read: Callable[[], Model]) -> Loaded:
    """`paths` are the files and the folder that `read` is told of."""
    start, stamps, notices = time.time_ns(), _stamps(paths), list[logging.LogRecord]()
    with noting(notices):
        model = read()
    named = [model.net.origin.file, *(feed.transform.mean_file for feed in model.feeds.values())]
    others = [Path(each) for each in named if each]
    stamps = _stamps(others) | stamps
    is_settled = all(_is_older(stamp[0], start) for stamp in stamps.values() if stamp)
    can_keep = is_settled and not _runs_user_code(model)
    return Loaded(_in_full(key), model, paths + others, stamps if can_keep else None, notices)


def keep(loaded: Loaded) -> None:
    if loaded.stamps is None or loaded.net is None:
        return
    # The net has its own copy.
    loaded.model = replace(loaded.model, weights=None)
    loaded.nbytes = None
    with _lock:
        _idle.append(loaded)
        while (
            len(_idle) > _MOST_NETS or sum(each.bytes_held() for each in _idle[:-1]) > _MOST_BYTES
        ):
            del _idle[0]


@contextmanager
def noting(notices: list[logging.LogRecord]) -> Iterator[None]:
    """Adds to the list the notices that this thread gives."""
    thread = threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        if threading.get_ident() == thread:
            notices.append(record)
        return True

    _log.addFilter(note)
    try:
        yield
    finally:
        _log.removeFilter(note)


def _bytes_held(net: Net) -> int:
    with entered(net) as executor:
        slots = [*executor.slots.values(), *executor.parameters.slots.values()]
        memories = {slot.data for slot in slots} | {each.arena.memory for each in executor.segments}
        constants = sum(each.constants.nbytes for each in executor.segments)
        return constants + sum(each.size for each in memories) * executor.backend.dtype.itemsize


def _in_full(key: Hashable) -> Hashable:
    """With the settings that change what a prototxt means."""
    return key, fork_of_environment(), tuple(own_types().items())


def _runs_user_code(model: Model) -> bool:
    """Such code may read any file, and a Python layer may remember its last samples."""
    has_python_layers = any(layer.type.lower() == "python" for layer in model.net.layers)
    return has_python_layers or "builder" in model.net.origin.parts


def _is_older(changed: int, start: int) -> bool:
    """Whether a write after `start` is sure to give the file another time."""
    return changed + (_TICK if changed % 10**9 else _COARSE_TICK) < start


def _stamps(paths: Iterable[Path]) -> _Stamps:
    stamps: _Stamps = {}
    for path in paths:
        for file in _run_files(OutputFolder(path)) if path.is_dir() else [path]:
            stamps[str(file)] = None
            with suppress(OSError, ValueError):
                found = file.stat()
                # Unlike the time of modification, that of the last change cannot be set back.
                changed = max(found.st_ctime_ns, found.st_mtime_ns)
                stamps[str(file)] = changed, found.st_size, found.st_ino, found.st_dev
    return stamps


def _run_files(folder: OutputFolder) -> Iterator[Path]:
    """All but the metrics and the predictions, which change while the model does not."""
    for place in (folder.path, folder.checkpoints):
        with suppress(OSError), os.scandir(place) as entries:
            files = [Path(entry) for entry in entries if not entry.is_dir()]
            files = [file for file in files if file.suffix not in (".npz", ".csv", ".png")]
            yield from (file for file in files if file != folder.metrics)
