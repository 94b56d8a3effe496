"""The network under MPI. MPICH crashes on a setting that it cannot use, so we look first."""

import ctypes
import os
from functools import cache

import psutil

from grouphead.errors import InputError
from grouphead.host.links import INTERFACE_VARIABLES, LOCAL_WORKERS_VARIABLE

_API_VERSION = 1 << 16 | 18
_WITHIN_A_HOST = {"shm", "sm2"}
_NEEDS = {
    "verbs": "an RDMA device and rdma-core's libraries, which `grouphead doctor` checks",
    "efa": "an EFA device and rdma-core's libraries, which `grouphead doctor` checks",
    "psm2": "an Omni-Path device and libpsm2",
}


class _Fabric(ctypes.Structure):
    """The start of `fi_fabric_attr`."""

    _fields_ = (("_", ctypes.c_void_p * 2), ("provider", ctypes.c_char_p))


class _Info(ctypes.Structure):
    """The start of `fi_info`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("_", ctypes.c_void_p * 12),
        ("fabric", ctypes.POINTER(_Fabric)),
    )


@cache
def network() -> str:
    """What MPI will use between hosts, such as "libfabric/tcp". Its library must be loaded."""
    module = os.environ.get("MPIR_CVAR_CH4_NETMOD", "")
    if module.lower() in ("", "ucx"):
        return "UCX"
    if module.lower() != "ofi":
        raise InputError(f'MPIR_CVAR_CH4_NETMOD is "{module}"; use ofi or ucx, or unset it')
    chosen = os.environ.get("FI_PROVIDER", "")
    providers = {chosen} if chosen == "tcp" else _providers()
    if not providers:
        needs = _NEEDS.get(chosen.partition(";")[0].lower())
        fix = f"it needs {needs}" if needs else "use tcp, verbs, efa or psm2"
        raise InputError(
            f'FI_PROVIDER is "{chosen}", but libfabric has no such provider that works on this '
            f"host; {fix}, or unset it to use TCP"
        )
    if providers <= _WITHIN_A_HOST and _local_workers() < int(os.environ.get("PMI_SIZE", "1")):
        raise InputError(f'FI_PROVIDER is "{chosen}", which cannot reach other hosts; unset it')
    for variable in filter(None, map(INTERFACE_VARIABLES.get, providers)):
        if (name := os.environ.get(variable)) and name not in (known := psutil.net_if_addrs()):
            raise InputError(
                f'{variable} is "{name}", but this host has no such interface; use one of '
                f"{', '.join(known)}, or unset it"
            )
    return " or ".join(f"libfabric/{name}" for name in sorted(providers))


def require_same_network(first: str) -> None:
    """`first` is rank 0's. Ranks with different providers would wait for each other for ever."""
    if first and set(first.split(" or ")).isdisjoint(network().split(" or ")):
        raise InputError(
            f"MPI would use {network()} on this host, but {first} on rank 0's; give FI_PROVIDER "
            "and MPIR_CVAR_CH4_NETMOD the same values on all hosts"
        )


def transports(size: int) -> list[str]:
    """Those that lead from this rank to the others."""
    local = _local_workers()
    return ["shared memory"] * (local > 1) + [network()] * (local < size)


def _local_workers() -> int:
    if os.environ.get("MPIR_CVAR_NOLOCAL", "").lower() in ("1", "true", "yes", "on"):
        return 1
    return int(os.environ.get(LOCAL_WORKERS_VARIABLE, "1"))


def _providers() -> set[str]:
    """Those that `FI_PROVIDER` allows and that find a device, without the layers on top of them."""
    from mpi4py import MPI

    # A library's handle finds the symbols of those that it needs, and so of MPICH's own libfabric.
    library, first = ctypes.CDLL(MPI.__file__), ctypes.c_void_p()
    library.fi_getinfo(_API_VERSION, None, None, ctypes.c_uint64(0), None, ctypes.byref(first))
    names, address = set(), first.value
    while address:
        info = _Info.from_address(address)
        names.add(info.fabric.contents.provider.decode().partition(";")[0])
        address = info.next
    library.fi_freeinfo(first)
    return names
