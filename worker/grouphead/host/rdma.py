"""This host's InfiniBand and RoCE ports, and whether a worker could use them."""

import ctypes
import os
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_LIBRARY = "libibverbs.so.1"
_LOCKED_BYTES = 1 << 30
"""NCCL's docs ask for no limit at all. Its buffers come to far less than this."""


@dataclass(frozen=True)
class Port:
    """`link` is "InfiniBand", or "Ethernet" for RoCE. `rate` is in the kernel's words."""

    name: str
    link: str
    state: str
    rate: str

    def __str__(self) -> str:
        return f"{self.name} ({self.link}, {self.rate}, {self.state})"


def ports(root: Path = Path("/")) -> list[Port]:
    return [
        Port(
            f"{path.parents[1].name}:{path.name}",
            _read(path / "link_layer"),
            _read(path / "state").rpartition(" ")[2].lower(),
            _read(path / "rate").partition(" (")[0],
        )
        for path in sorted(root.glob("sys/class/infiniband/*/ports/*"))
    ]


def obstacles(root: Path = Path("/")) -> Iterator[str]:
    """What keeps this process from the ports that there are, each with its fix."""
    if not any(port.state == "active" for port in ports(root)):
        yield "no port is active, so check the cables and InfiniBand's subnet manager"
    files = list(root.glob("dev/infiniband/uverbs*"))
    if not files:
        yield "/dev/infiniband has no uverbs file, so give it to the container or load ib_uverbs"
    elif not any(os.access(path, os.R_OK | os.W_OK) for path in files):
        yield "this account cannot open /dev/infiniband/uverbs*, so change their mode or group"
    count = _count_devices()
    if count is None:
        yield f"{_LIBRARY} is missing, so install rdma-core (libibverbs1 and ibverbs-providers)"
    elif files and count == 0:
        yield "libibverbs has no driver for them, so install ibverbs-providers"
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if 0 <= limit < _LOCKED_BYTES and not _may_lock_any_memory(root):
        yield f"only {limit >> 10:,} KiB of memory may be locked, so make memlock unlimited"


def _count_devices() -> int | None:
    """As NCCL asks for them. It is None without the library."""
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    library.ibv_get_device_list.restype = ctypes.c_void_p
    count = ctypes.c_int()
    if devices := library.ibv_get_device_list(ctypes.byref(count)):
        library.ibv_free_device_list(ctypes.c_void_p(devices))
    return count.value


def _may_lock_any_memory(root: Path) -> bool:
    """CAP_IPC_LOCK lifts the limit."""
    fields = _read(root / "proc/self/status").partition("CapEff:")[2].split()
    return bool(fields and int(fields[0], 16) >> 14 & 1)


def _read(path: Path) -> str:
    """Some drivers refuse to give the rate of a port that is down."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return "unknown"
