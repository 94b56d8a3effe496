"""What a worker starts with: variables that must precede any import, cores, memory and caches."""

import os
import shutil
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from grouphead.host.devices import HostDevice
from grouphead.host.limits import cores
from grouphead.host.links import nccl_settings
from grouphead.spec.job import CORES_VARIABLE

# The agent's own token, and what a launcher of the agent would say to a worker, MPI or NCCL.
_WITHHELD = ("GROUPHEAD_TOKEN", "GROUPHEAD_WORKER_", "PMI_", "PMIX_", "NCCL_COMM_ID")

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)

SHARED_MEMORY = Path("/dev/shm")
_SHARED_MEMORY_WANTED = 1 << 30


def without_secrets(inherited: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in inherited.items() if not key.startswith(_WITHHELD)}


def worker_environment(
    inherited: Mapping[str, str],
    devices: Sequence[HostDevice],
    index: int,
    threads: int | None,
    interface: str | None = None,
) -> dict[str, str]:
    """For the worker on `devices[index]`, of all this host's. `interface` leads to its peers'."""
    environment = without_secrets(inherited)
    # A layer's forked children never use gRPC, whose fork handlers would pause or crash ours.
    environment["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    count = threads or inherited.get("OMP_NUM_THREADS") or max(1, cores() // len(devices))
    environment |= dict.fromkeys(_THREAD_VARIABLES, str(count))
    # Decoding images, unlike arithmetic, gains from both threads of a core.
    environment[CORES_VARIABLE] = str(threads or max(1, cores(logical=True) // len(devices)))
    device = devices[index]
    environment["CUDA_VISIBLE_DEVICES"] = device.uuid or ""
    if device.uuid is not None:
        environment |= nccl_settings(environment, interface)
        if len(set(devices)) < len(devices):
            # NCCL refuses two ranks on one card, unless it takes them to be on different hosts.
            environment["NCCL_HOSTID"] = f"{socket.gethostname()}-{index}"
    return environment


def become_worker(devices: Sequence[HostDevice], threads: int | None) -> str:
    """Takes the first worker's GPU and thread count, and gives its device's name from now on.

    It comes before any back end is opened, since their libraries read the environment once.
    """
    os.environ.update(worker_environment(os.environ, devices, 0, threads))
    return "cpu" if devices[0].uuid is None else "cuda:0"


def cache_folder(name: str) -> Path:
    """Where one of the caches lies. A RuntimeError says that the user has no home folder."""
    root = os.environ.get("GROUPHEAD_CACHE_DIR") or Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "grouphead"
    )
    return Path(root, name)


class SharedMemoryCheck(NamedTuple):
    status: Literal["passed", "warning", "failed"]
    message: str


def check_shared_memory(folder: Path, gpus: int) -> SharedMemoryCheck:
    if not os.access(folder, os.W_OK):
        fix = "mount a writable tmpfs there"
        return SharedMemoryCheck("failed", f"workers cannot write to {folder}; {fix}")
    free = shutil.disk_usage(folder).free
    found = f"{free >> 20:,} MiB free in {folder}"
    if free >= _SHARED_MEMORY_WANTED * 0.9:
        return SharedMemoryCheck("passed", found)
    fix = "start the container with --shm-size=1g, or set shm_size in its compose file"
    message = f"{found}, which can break or slow NCCL and MPI; {fix}"
    return SharedMemoryCheck("failed" if gpus > 1 else "warning", message)
