"""What Caffe keeps for a whole process: the device, the seed and the log.

The device and seed are those of the nets, solvers, blobs and timers that are made from now on.
Nothing that exists is affected. Unlike Caffe's, these settings hold for all threads. Inside a
layer's hook the layer decides instead, so that a net within a layer is alike on every worker.
"""

import importlib.util
import itertools
import logging
import numbers
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from grouphead.backends.selection import open_backend
from grouphead.errors import InputError
from grouphead.host import scripts
from grouphead.layers.registry import layer_types
from grouphead.runtime import blob
from grouphead.runtime.memory import hook_device, hook_seed

CPU, GPU = 0, 1

_SEEDS = 2**63
# Far apart, so that the second net of one seed is not the first net of the next.
_SEED_SPACING = 2**32

_log = logging.getLogger("grouphead")
_GLOG_LEVELS = (logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)


@dataclass
class _Defaults:
    mode: int
    gpu: int
    seeds: Iterator[int]
    rank: int = 0
    count: int = 1


_first_seed = (scripts.group and scripts.group.place.seed) or secrets.randbelow(_SEEDS)
_defaults = _Defaults(CPU, 0, itertools.count(_first_seed, _SEED_SPACING))


def set_mode_cpu() -> None:
    _defaults.mode = CPU


def set_mode_gpu() -> None:
    _defaults.mode = GPU


def set_device(device_id: int) -> None:
    """Chooses the GPU that `set_mode_gpu` stands for."""
    _defaults.gpu = _whole_number(device_id, "set_device")


def set_random_seed(seed: int) -> None:
    """Fixes the fillers and random layers of the next net, and of each one after it."""
    _defaults.seeds = itertools.count(_whole_number(seed, "set_random_seed"), _SEED_SPACING)


def get_mode() -> int:
    """`CPU` or `GPU`. A net or a layer knows its own device as `device`."""
    return GPU if device_name().startswith("cuda") else CPU


def get_device() -> int:
    _, _, index = device_name().partition(":")
    return int(index) if index else _defaults.gpu


def device_name() -> str:
    """Where `grouphead python` has given this process a device, the script has no say."""
    if scripts.group is not None and (gpu := scripts.group.place.gpu) is not None:
        scripts.group.bind()
        return str(hook_device.get() or ("cuda:0" if gpu else "cpu"))
    return str(hook_device.get() or (f"cuda:{_defaults.gpu}" if _defaults.mode == GPU else "cpu"))


def next_seed() -> int:
    return hook_seed() or next(_defaults.seeds) % _SEEDS


def _whole_number(value: object, function: str) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        raise InputError(f"{function} takes a whole number from 0 up, not {value!r}")
    return int(value)


def init_log(level: int = 0, stderr: bool = True) -> None:
    """Shows the engine's messages from glog's `level` up: 0 is info, 1 warnings and 2 errors."""
    _log.setLevel(_GLOG_LEVELS[min(max(level, 0), len(_GLOG_LEVELS) - 1)])
    if stderr and not _log.hasHandlers():
        _log.addHandler(logging.StreamHandler())


def show_log_by_default() -> None:
    """A solver prints its progress, unless the script has set up logging or quietened glog."""
    if not _log.level and not _log.hasHandlers():
        level = os.environ.get("GLOG_minloglevel", "")  # noqa: SIM112
        init_log(int(level) if level.isdecimal() else 0)


def log(message: str) -> None:
    _log.info("%s", message)


def layer_type_list() -> list[str]:
    return sorted(layer_types())


def has_nccl() -> bool:
    """Whether the GPU libraries are installed, through which `caffe.NCCL` connects processes."""
    return sys.modules.get("cupy") is not None or importlib.util.find_spec("cupy") is not None


def set_solver_count(count: int) -> None:
    """The next solver is one of so many, in as many processes, which `NCCL` is to connect."""
    if _whole_number(count, "set_solver_count") == 0:
        raise InputError("set_solver_count takes a whole number from 1 up, not 0")
    if count > 1 and scripts.group is not None and scripts.group.place.gpu is not None:
        raise InputError(
            "this script starts a process for each GPU itself; run it without --workers, --gpus "
            "and --device"
        )
    _defaults.count = int(count)


def set_solver_rank(rank: int) -> None:
    _defaults.rank = _whole_number(rank, "set_solver_rank")


def set_multiprocess(value: bool) -> None:
    """Solvers that train together always have a process each."""


def solver_count() -> int:
    return _rank_and_count()[1]


def solver_rank() -> int:
    return _rank_and_count()[0]


def _rank_and_count() -> tuple[int, int]:
    """A layer is alone on any number of workers, since the engine divides its batches."""
    group = scripts.group
    if group is not None and group.place.size > 1 and hook_device.get() is None:
        return group.place.rank, group.place.size
    return _defaults.rank, _defaults.count


def save_once(path: Path, write: Callable[[], object]) -> None:
    """Of the workers that run a script, only rank 0 writes. A layer's own net is saved by each."""
    if scripts.group is None or hook_device.get() is not None:
        write()
    else:
        scripts.group.save(path, write)


class _AnyBlob(type):
    """Makes the blobs of nets and layers instances of `caffe.Blob` too."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, blob.Blob)


class Blob(blob.Blob, metaclass=_AnyBlob):
    """A zeroed blob, on the default device unless `device` names another."""

    def __init__(self, *shape: int | Sequence[int], device: str | None = None) -> None:
        super().__init__(*shape, device=device or device_name())


class Timer:
    """In GPU mode, `start` and `stop` first wait for the work that is queued on the GPU."""

    def __init__(self) -> None:
        is_gpu = get_mode() == GPU
        self._gpu = open_backend(device_name()) if is_gpu else None
        self._started: float | None = None
        self._seconds = 0.0

    def start(self) -> None:
        if self._started is None:
            self._started = self._now()

    def stop(self) -> None:
        if self._started is not None:
            self._seconds, self._started = self._now() - self._started, None

    @property
    def ms(self) -> float:
        """The milliseconds of the last run. Reading them stops the timer."""
        self.stop()
        return 1000 * self._seconds

    def _now(self) -> float:
        if self._gpu:
            with self._gpu.activate():
                self._gpu.xp.cuda.runtime.deviceSynchronize()
        return time.perf_counter()
