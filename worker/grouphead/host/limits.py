"""The memory and the cores that this process may use, which can be far less than its host has.

A container, Slurm and systemd all limit a cgroup. Under the last two that is often an ancestor of
the process's own, such as the job above a task, so every one on the way up is read. A Slurm
cluster that uses no cgroups still says what it has granted, in the environment.
"""

import os
import re
import resource
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from grouphead.errors import InputError

_PROC = Path("/proc")

# Each pair has version 2's name, and version 1's.
_MEMORY_LIMITS = ("memory.max", "memory.limit_in_bytes")
_MEMORY_USAGES = ("memory.current", "memory.usage_in_bytes")
_KILL_COUNTS = ("memory.events", "memory.oom_control")

_NO_LIMIT = 2**62


class MemoryLimit(NamedTuple):
    size: int
    set_by: str

    def __str__(self) -> str:
        return f"{self.set_by} allows {self.size / 2**30:.3g} GiB"


def cores(logical: bool = False) -> int:
    """Two threads on one core only slow the vector units that they share."""
    limits = [psutil.cpu_count(logical=logical) or psutil.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    # A quota is this container's own, so only what it has in common with others is shared.
    limits.append(_share_of(min(limits)))
    for group in _cgroups("cpu"):
        words = _read(group / "cpu.max").split() or [
            _read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        # "max" and -1 both mean that there is no quota.
        if len(words) == 2 and all(word.isdecimal() for word in words):
            limits.append(max(int(words[0]) // int(words[1]), 1))
    return min(*limits, _slurm_cpus() or limits[0])


def _share_of(count: int) -> int:
    """For containers that cannot see each other, and whose files cannot know the host's size."""
    text = os.environ.get("GROUPHEAD_CPU_SHARE", "").strip() or "1"
    if found := re.fullmatch(r"(\d*\.?\d+)(?:/(\d+))?", text):
        part, whole = float(found[1]), float(found[2] or 1)
        if 0 < part <= whole:
            return max(int(round(count * part / whole, 6)), 1)
    fix = "give a fraction of the machine's cores that is above 0 and at most 1, such as 0.5 or 1/3"
    raise InputError(f'GROUPHEAD_CPU_SHARE is "{text}"; {fix}')


def memory_capacity() -> int:
    """The most bytes that this process can have."""
    limit = memory_limit()
    return limit.size if limit else psutil.virtual_memory().total


def memory_limit() -> MemoryLimit | None:
    """The tightest, if any is less than the host has."""
    total = psutil.virtual_memory().total
    return min((limit for limit, _ in _memory_limits() if limit.size < total), default=None)


def free_memory() -> int:
    """The bytes that this process could take now. Cached files give way, and so count as free."""
    left = (limit.size - used for limit, used in _memory_limits())
    return max(min([psutil.virtual_memory().available, *left]), 0)


def _memory_limits() -> list[tuple[MemoryLimit, int]]:
    """Each with the bytes of it that are in use."""
    limits, own = [], psutil.Process().memory_info()
    owner = "the Slurm job" if "SLURM_JOB_ID" in os.environ else "the container or systemd unit"
    for group in _cgroups("memory"):
        # Version 1 writes "no limit" as a huge number.
        if (size := _first_number(group, _MEMORY_LIMITS)) and size < _NO_LIMIT:
            used = (_first_number(group, _MEMORY_USAGES) or 0) - _cached(group)
            limits.append((MemoryLimit(size, owner), used))
    if not limits and (size := _slurm_memory()):
        limits.append((MemoryLimit(size, "the Slurm job"), own.rss))
    # Some batch systems set this in place of a cgroup's.
    if (size := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append((MemoryLimit(size, "`ulimit -v`"), own.vms))
    return limits


def _slurm_cpus() -> int:
    """All the job's on this node, since one process may start a worker for each of its tasks."""
    return _slurm_number("CPUS_ON_NODE") or _slurm_number("CPUS_PER_TASK")


def _slurm_memory() -> int:
    mebibytes = (
        _slurm_number("MEM_PER_NODE")
        or _slurm_number("MEM_PER_GPU") * _slurm_number("GPUS_ON_NODE")
        or _slurm_number("MEM_PER_CPU") * _slurm_cpus()
    )
    return mebibytes << 20


def _slurm_number(name: str) -> int:
    """0 if there is none, which is also how `--mem=0` asks for all."""
    text = os.environ.get(f"SLURM_{name}", "")
    return int(text) if text.isdecimal() else 0


def count_oom_kills() -> int:
    """The processes that the kernel has killed for want of memory.

    The nearest cgroup that keeps a count leaves out the neighbours' kills, which the host's has.
    """
    counters = [group / name for group in _cgroups("memory") for name in _KILL_COUNTS]
    for path in (*counters, _PROC / "vmstat"):
        if (kills := _counts(path).get("oom_kill")) is not None:
            return kills
    return 0


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's cgroup and of those above it, the nearest first."""
    lines = re.findall(r"^\d+:([^:\n]*):(.*)$", _read(_PROC / "self/cgroup"), re.MULTILINE)
    paths = {name: path for names, path in lines for name in names.split(",")}
    # A host may have both versions. Version 2, whose line has no names, gets what 1 has left.
    is_old = controller in paths
    own = PurePosixPath(paths.get(controller if is_old else "", "/"))
    groups: list[Path] = []
    for line in _read(_PROC / "self/mountinfo").splitlines():
        mount, _, system = (part.split(" ") for part in line.partition(" - "))
        if system[0] != ("cgroup" if is_old else "cgroup2"):
            continue
        if is_old and controller not in system[-1].split(","):
            continue
        # A container may be shown only its own part of the tree, under that part's full name.
        root, top = map(_unescaped, mount[3:5])
        inner = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
        found = [Path(top, each) for each in (inner, *inner.parents) if ".." not in each.parts]
        groups = max(found, groups, key=len)
    return groups


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _cached(group: Path) -> int:
    counts = _counts(group / "memory.stat")
    # In version 1, only the totals include the cgroups below.
    names = ("active_file", "inactive_file", "slab_reclaimable")
    return sum(counts.get(f"total_{name}", counts.get(name, 0)) for name in names)


def _first_number(group: Path, names: tuple[str, ...]) -> int | None:
    texts = (_read(group / name) for name in names)
    return next((int(text) for text in texts if text.isdecimal()), None)


def _counts(path: Path) -> dict[str, int]:
    pairs = re.findall(r"^(\w+) (\d+)$", _read(path), re.MULTILINE)
    return {name: int(count) for name, count in pairs}


def _read(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).strip()
    return ""
