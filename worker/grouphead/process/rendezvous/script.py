"""A rank of `grouphead python`. The script leads its life, and the command holds the meetings.

A rank binds when the script first uses its device, and joins when it first makes a solver. That may
be in a child process, as where a script trains each of its stages in one.
"""

import json
import os
import random
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from grouphead.errors import InputError, TrainingError
from grouphead.host import scripts
from grouphead.user_code.modules import offer_caffe

if TYPE_CHECKING:
    from grouphead.backends.base import Backend
    from grouphead.comm.base import Communicator


def start(fields: dict[str, Any]) -> None:
    """Runs before the script does, in each of its processes."""
    offer_caffe()
    place = scripts.ScriptPlace(**fields)
    scripts.group = ScriptRendezvous(place)
    if place.size > 1 and os.getppid() == place.command_pid:
        import numpy as np

        # A script that seeds nothing must still shuffle its data alike on every rank.
        random.seed(place.seed)
        np.random.seed(place.seed % 2**32)


class ScriptRendezvous:
    """Speaks to `grouphead_service.agent.script_meetings`, in lines of JSON."""

    def __init__(self, place: scripts.ScriptPlace) -> None:
        self.place = place
        self._line: socket.socket | None = None
        self._speaking = threading.Lock()
        self._communicator: Communicator | None = None
        self._joined_in = 0
        self._is_inside = False
        os.register_at_fork(after_in_child=self._hang_up)

    def bind(self) -> None:
        if self.place.gpu is not None:
            # Many a script sets this for itself, to the one GPU that it was written for.
            os.environ["CUDA_VISIBLE_DEVICES"] = self.place.gpu
        if self.place.size > 1 and self._line is None:
            self._line = self._dial("meetings")

    def meet(self, doing: str, value: Any = None, *, begins: bool = False) -> list[Any]:
        values: list[Any] = self._ask(meet=doing, value=value, begins=begins)
        self._is_inside = begins
        return values

    def meet_failing(self, doing: str, report: str) -> None:
        self._ask(meet=doing, report=report)
        self._is_inside = False

    def fail(self, report: str) -> NoReturn:
        try:
            self._ask(fail=report)
        finally:
            os._exit(1)

    def connect(self, backend: "Backend", parameter_hash: str) -> "Communicator":
        from grouphead.process.rank import join_group

        if self._communicator is None:
            place, built = self.place, (parameter_hash, 0)
            self._communicator = join_group(
                self, backend, place.rank, place.size, built, self._on_break
            )
            self._joined_in = os.getpid()
            for name in ("PMI_FD", "PMI_RANK", "PMI_SIZE"):
                os.environ.pop(name, None)
        elif self._joined_in == os.getpid():
            self._compare(parameter_hash, "")
        else:
            raise InputError(
                "this process was forked from one that already has a solver, and cannot use its "
                'link to the other workers; start it with multiprocessing\'s "spawn"'
            )
        return self._communicator

    def agree(self, parameter_hash: str, step: int, new_id: Callable[[], bytes]) -> bytes:
        unique_id = self._compare(parameter_hash, new_id().hex())
        if not self.place.gpu:
            descriptor = self._dial("pmi").detach()
            rank, size = str(self.place.rank), str(self.place.size)
            os.environ.update(PMI_FD=str(descriptor), PMI_RANK=rank, PMI_SIZE=size)
        return bytes.fromhex(unique_id)

    def save(self, path: Path, write: Callable[[], object]) -> None:
        place, path = self.place, path.absolute()
        if place.rank == 0 or path.is_relative_to(place.scratch):
            write()
        # Within a step, the meeting at its end does the waiting.
        if place.size > 1 and not self._is_inside:
            self._ask(saved=str(path))

    def _compare(self, parameter_hash: str, unique_id: str) -> str:
        gathered = self.meet("is building a solver", (parameter_hash, unique_id), begins=True)
        for rank, (theirs, _) in enumerate(gathered):
            if theirs != gathered[0][0]:
                raise TrainingError(
                    f"workers 0 and {rank} built nets with different parameters; the script and "
                    "its layers must make the same net on every worker"
                )
        return str(gathered[0][1])

    def _on_break(self, error: BaseException) -> None:
        """Between steps it only means that another rank has finished the script."""
        if self._is_inside:
            self.fail(str(error))

    def _ask(self, **message: object) -> Any:
        self.bind()
        assert self._line is not None
        with suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()  # The answer may be that this process is killed.
        with self._speaking, self._line.makefile("rb") as answers, suppress(ConnectionError):
            self._line.sendall(json.dumps(message).encode() + b"\n")
            if answer := answers.readline():
                return json.loads(answer)
        os._exit(1)  # The command has gone, and with it whoever could read a message.

    def _dial(self, purpose: str) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)
        connection.connect(self.place.address)
        is_child = os.getppid() != self.place.command_pid
        connection.sendall(f"{purpose:8} {self.place.rank:8} {is_child:1d}\n".encode())
        return connection

    def _hang_up(self) -> None:
        """A forked child that has something to say calls for itself."""
        if self._line is not None:
            os.close(self._line.detach())
        self._line, self._speaking, self._is_inside = None, threading.Lock(), False
