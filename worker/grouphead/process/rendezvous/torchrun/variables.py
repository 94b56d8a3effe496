"""What torchrun says to a rank. Kubeflow's operators and users' scripts set the same variables."""

import ipaddress
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Self

from grouphead.errors import InputError
from grouphead.host.launchers import is_under_torchrun

_RUN_ID = "TORCHELASTIC_RUN_ID"
_MOST_RANKS = 65_536


@dataclass(frozen=True)
class Torchrun:
    """The `local` fields are None where only the meeting can tell.

    `run_id` is None unless torchrun itself has started this rank. Its `agent` is the process that
    does so on each node, and has a name that no other agent shares, or else none.
    """

    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    local_size: int | None = None
    address: str = ""
    port: int = 0
    agent_holds_port: bool = False
    run_id: str | None = None
    agent: str = ""
    restarts: int = 0

    @classmethod
    def read(cls, variables: Mapping[str, str]) -> Self | None:
        """None if the rank is another launcher's, or nobody's."""
        if not is_under_torchrun(variables):
            return None

        def text(name: str) -> str:
            if not (value := variables.get(name, "").strip()):
                raise InputError(
                    f"WORLD_SIZE is set, as torchrun sets it, but {name} is not; ranks need RANK, "
                    "WORLD_SIZE, MASTER_ADDR and MASTER_PORT to find each other. If this process "
                    "is meant to train alone, put `env -u WORLD_SIZE` before the command"
                )
            return value

        def number(name: str, least: int, most: int) -> int:
            value = text(name)
            if not (value.isdecimal() and len(value) < 10 and least <= int(value) <= most):
                raise InputError(
                    f"{name} must be a number from {least} to {most}, not {value[:40]!r}"
                )
            return int(value)

        def optional(name: str, least: int, most: int) -> int | None:
            return number(name, least, most) if variables.get(name, "").strip() else None

        size = number("WORLD_SIZE", 1, _MOST_RANKS)
        local_size = optional("LOCAL_WORLD_SIZE", 1, size)
        # An agent makes a folder with a random name, and keeps FOLDER/attempt_N/RANK/error.json.
        folders = PurePath(variables.get("TORCHELASTIC_ERROR_FILE", "")).parts
        is_named = len(folders) > 3 and folders[-3].startswith("attempt_")
        return cls(
            rank=number("RANK", 0, size - 1) if size > 1 else 0,
            size=size,
            local_rank=optional("LOCAL_RANK", 0, (local_size or _MOST_RANKS) - 1),
            local_size=local_size,
            address=_host(text("MASTER_ADDR")) if size > 1 else "",
            port=number("MASTER_PORT", 1, 65_535) if size > 1 else 0,
            agent_holds_port=variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            run_id=variables.get(_RUN_ID),
            agent=folders[-4] if is_named else "",
            restarts=optional("TORCHELASTIC_RESTART_COUNT", 0, 10**9 - 1) or 0,
        )

    @property
    def loopback(self) -> str | None:
        """The address at which the ranks meet, if none of them is on another host.

        A name other than "localhost" may be loopback here alone, as Debian makes a host's own.
        """
        with suppress(ValueError):
            if ipaddress.ip_address(self.address).is_loopback:
                return self.address
        is_one_host = self.address.lower() == "localhost" or self.local_size == self.size
        return "127.0.0.1" if is_one_host else None


def _host(text: str) -> str:
    host = text.removeprefix("[").removesuffix("]")
    with suppress(ValueError):
        ipaddress.ip_address(host.partition("%")[0])
        return host
    with suppress(UnicodeError):
        if re.fullmatch(rb"[\w.-]+", host.encode("idna")):
            return host
    raise InputError(f"MASTER_ADDR must be one host's name or address, not {text[:300]!r}")


def drop_forced_threads() -> None:
    """torchrun sets OMP_NUM_THREADS=1 for a user who has not, which would leave most cores idle.

    The environment with which the agent itself was started shows whose value it is.
    """
    if _RUN_ID not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        return
    import psutil

    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            if _RUN_ID not in (original := ancestor.environ()):
                is_agent = any("torchrun" in w or "torch." in w for w in ancestor.cmdline()[:4])
                if is_agent and "OMP_NUM_THREADS" not in original:
                    del os.environ["OMP_NUM_THREADS"]
                return
