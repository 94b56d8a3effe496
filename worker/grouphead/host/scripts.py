"""What `grouphead python` tells the processes of a script, and what the engine asks of them."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol

VARIABLE = "GROUPHEAD_WORKER_SCRIPT"

SITE = Path(__file__).parents[1] / "process" / "script_site"
"""On PYTHONPATH, this folder prepares each Python process of the script as it starts."""


@dataclass(frozen=True)
class ScriptPlace:
    """`gpu` is a UUID, or empty for the CPU. With None the script chooses its own device.

    With several ranks, the command listens at `address`, and all start from the same `seed`. Ranks
    other than 0 keep their temporary files in `scratch`.
    """

    prefix: str = sys.prefix
    rank: int = 0
    size: int = 1
    gpu: str | None = None
    address: str = ""
    seed: int = 0
    scratch: str = ""
    command_pid: int = 0

    def variables(self) -> dict[str, str]:
        path = [str(SITE), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {VARIABLE: json.dumps(asdict(self)), "PYTHONPATH": os.pathsep.join(path)}


class ScriptGroup(Protocol):
    """The ranks that run one script, as one of them sees it."""

    place: ScriptPlace

    def bind(self) -> None:
        """Comes before anything is put on this rank's device."""

    def meet(self, doing: str, value: Any = None, *, begins: bool = False) -> list[Any]:
        """Each rank's value. The command ends all ranks if one is doing something else.

        From a meeting that `begins` until the next, the ranks may wait in collectives.
        """

    def meet_failing(self, doing: str, report: str) -> None:
        """Returns only if all ranks fail alike, and soon. Otherwise it is as `fail`."""

    def fail(self, report: str) -> NoReturn:
        """Has the command show the report, and end all ranks."""

    def connect(self, backend: Any, parameter_hash: str) -> Any:
        """The process's communicator, once all ranks have built the same net."""

    def save(self, path: Path, write: Callable[[], object]) -> None:
        """Rank 0 writes the file, and the others wait until they could read it."""


group: ScriptGroup | None = None
"""It is set as the process starts, if that is under `grouphead python`."""
