"""What the operator of an agent chooses: the host's name, its network interface, and an account."""

import math
import os
import pwd
import re
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from grouphead.errors import InputError, suggest
from grouphead.host.devices import HostDevice
from grouphead_api.v1.cluster_pb2 import DeviceUse
from grouphead_service.agent import keeper
from grouphead_service.agent.fork_server import ForkServer

if TYPE_CHECKING:
    from grouphead_service.agent.isolation.sandbox import Sandboxes

_PROBE = "import grouphead.process, grpc, os, sys; os.stat(sys.argv[1])"


@dataclass(frozen=True)
class AgentSettings:
    """`busy_with` says what has a GPU that no worker has. `account` runs the workers.

    After `patience` seconds without a coordinator, they are killed. `measure` is `UseMeter.read`.
    """

    name: str
    devices: Sequence[HostDevice]
    work_folder: Path | None = None
    busy_with: Callable[[HostDevice], str] | None = None
    interface: str | None = None
    account: str = ""
    patience: float = math.inf
    fork_server: ForkServer | None = None
    measure: Callable[[Mapping[int, int]], Sequence[DeviceUse]] | None = None
    sandboxes: "Sandboxes | None" = None


def host_name() -> str:
    """This machine's, in the characters that a coordinator takes."""
    return re.sub(r"[^A-Za-z0-9._-]", "-", socket.gethostname()).strip("._-")[:100] or "localhost"


def account_environment(account: str) -> dict[str, str]:
    if not account:
        return {}
    return {"HOME": pwd.getpwnam(account).pw_dir, "USER": account, "LOGNAME": account}


def check_account(account: str, work_folder: Path) -> None:
    """Finds now what would otherwise fail every job."""
    try:
        identity = keeper.as_account(account)
    except (KeyError, ValueError):
        raise InputError(f'--run-as: this host has no account "{account}"; create it') from None
    if os.geteuid() != 0:
        raise InputError("--run-as: only root can start workers as another account")
    command = [sys.executable, "-P", "-c", _PROBE, str(work_folder / "lock")]
    try:
        result = subprocess.run(command, capture_output=True, text=True, env=_paths(), **identity)
        problem = result.returncode and result.stderr.strip().rpartition("\n")[2]
    except OSError as error:
        problem = str(error)
    if problem:
        raise InputError(
            f'--run-as: "{account}" must be able to run this Python with Grouphead, and to pass '
            f'through "{work_folder}", but: {problem}'
        )


def _paths() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.endswith("PATH")}


def checked_interface(name: str) -> str:
    if name not in (known := psutil.net_if_addrs()):
        raise InputError(f'--interface: this host has no "{name}"; {suggest(name, known)}')
    return name
