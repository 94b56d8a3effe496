"""The variables of MPI, libfabric and NCCL. Most of ours give way to the host's own."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

LOCAL_WORKERS_VARIABLE = "GROUPHEAD_WORKER_LOCAL_SIZE"
"""Tells an MPI rank how many of its group are on its host."""

INTERFACE_VARIABLES = {"tcp": "FI_TCP_IFACE", "sockets": "FI_SOCKETS_IFACE", "udp": "FI_UDP_IFACE"}
"""By libfabric's provider. Each of these listens on an IP address."""

_MPICH_DEFAULTS = {
    # The default, UCX, misreads loopback addresses.
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    # Yields the core now and then. HEAVY_YIELD would sleep at every 8 KB of shared memory.
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
    # Sandboxed containers refuse reads of another process's memory, and MPICH does not fall back.
    "MPIR_CVAR_CH4_CMA_ENABLE": "0",
}

# These take over after a few calls. They sum in another order, so a resumed run would differ, and a
# kill strands their files in /dev/shm under random names.
_MPICH_EXACT = {"MPIR_CVAR_DEVICE_COLLECTIVES": "none"}

# NCCL prefers any interface to loopback, even within one host.
_NCCL_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_SOCKET_FAMILY": "AF_INET"}

# They stand or fall together: one that was left beside the host's would rule out its network.
_NCCL_ONLY_SOCKETS = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_NET_PLUGIN": "none"}

_NCCL_FILE = Path("/etc/nccl.conf")
_LOADER_CACHE = Path("/etc/ld.so.cache")


def mpi_settings(
    inherited: Mapping[str, str], local_workers: int, size: int, interface: str | None = None
) -> dict[str, str]:
    """What to set for a rank. `interface` leads to the other hosts, if there are any."""
    defaults, needed = dict(_MPICH_DEFAULTS), {LOCAL_WORKERS_VARIABLE: str(local_workers)}
    if local_workers == size:
        needed |= dict.fromkeys(INTERFACE_VARIABLES.values(), LOOPBACK)
        if inherited.get("MPIR_CVAR_CH4_NETMOD", "").lower() == "ucx":
            needed["UCX_TLS"] = "self,sm"
    elif interface is not None:
        defaults |= dict.fromkeys(INTERFACE_VARIABLES.values(), interface)
    return unless_chosen(defaults, inherited) | _MPICH_EXACT | needed


def nccl_settings(inherited: Mapping[str, str], interface: str | None) -> dict[str, str]:
    """What to set for a rank. With no `interface` to other hosts, it listens only on loopback."""
    chosen = nccl_choices(inherited)
    if interface is not None:
        return unless_chosen({"NCCL_SOCKET_IFNAME": f"={interface}"}, chosen)
    network = {} if any(map(chosen.get, _NCCL_ONLY_SOCKETS)) else _NCCL_ONLY_SOCKETS
    return _NCCL_ON_LOOPBACK | network | unless_chosen({"NCCL_RAS_ENABLE": "0"}, chosen)


def nccl_choices(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables, with those that NCCL will add from its two files. One of ours would win."""
    own = variables.get("NCCL_CONF_FILE") or "~/.nccl.conf"
    chosen = dict(variables)
    for path in (Path(own), _NCCL_FILE):
        with suppress(OSError, RuntimeError):
            for line in path.expanduser().read_text(errors="replace").splitlines():
                name, _, value = line.partition("=")
                if name.startswith("NCCL_") and value:
                    chosen.setdefault(name, value)
    return chosen


def libfabric_plugin(variables: Mapping[str, str]) -> Path | None:
    """A network plug-in that NCCL would load, if that is built on libfabric, as AWS's is.

    It is not loaded here, since MPI would then get the plug-in's libraries in place of its own.
    """
    chosen = nccl_choices(variables).get("NCCL_NET_PLUGIN") or "libnccl-net.so"
    names = [name for each in chosen.split(",") for name in (each, f"libnccl-net-{each}.so")]
    paths = [folder / name for folder in library_folders(variables) for name in names]
    paths += [Path(name) for name in names if "/" in name]
    with suppress(OSError):
        cached = re.findall(rb"/[^\0]*/libnccl-net[^\0]*", _LOADER_CACHE.read_bytes())
        paths += [path for path in map(Path, map(os.fsdecode, cached)) if path.name in names]
    for path in paths:
        with suppress(OSError):
            if b"libfabric.so" in path.read_bytes():
                return path
    return None


def library_folders(variables: Mapping[str, str]) -> list[Path]:
    return [Path(each) for each in variables.get("LD_LIBRARY_PATH", "").split(":") if each]


def unless_chosen(ours: Mapping[str, str], chosen: Mapping[str, str]) -> dict[str, str]:
    """An empty value is no choice. Templates leave them, and libfabric would find no provider."""
    return {name: value for name, value in ours.items() if not chosen.get(name)}
