"""Takes a run's checkpoints, and writes them while training goes on."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from grouphead.comm.base import Communicator
from grouphead.runs.checkpoint import Checkpoint, States
from grouphead.runs.folder import OutputFolder
from grouphead.training.hooks import Hook
from grouphead.training.loop import Loop
from grouphead.training.replica import Replica, check_replicas
from grouphead.training.results import Signal, StepResult

LARGEST_CPU_COPY = 64 << 20
"""Bytes of weights and history. On a CPU a larger copy would raise the worker's peak memory, to
save a pause that is short beside such a net's steps."""

_PATIENCE_SECONDS = 120.0
"""How long a failure is held back for a write. The disk may hang, or the writer be dead."""

_START_SECONDS = 5.0
"""Likewise for one that has not begun. Rank 0 may be blocked for ever in comparing the replicas."""

_REQUEST_SECONDS = 0.2
_LOOK_SECONDS = 0.05


class Saver(Hook):
    """Saves at each `snapshot` interval, on request, and after `seconds` without a checkpoint.

    Every rank has one, and rank 0's writes: one checkpoint at a time. `after_write` is called on
    the writer's thread with each, and with whether it ends the run. Of the timed ones, only the
    newest `kept` stay. Each names `code` as the digest of the code that trained it.
    """

    def __init__(
        self,
        replica: Replica,
        folder: OutputFolder,
        writes: bool,
        after_write: Callable[[Checkpoint, bool], None],
        seconds: float = math.inf,
        kept: int = 1,
    ) -> None:
        self._replica, self._folder = replica, folder
        self._writes, self._after_write = writes, after_write
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._is_error_told = False
        self._next_look = 0.0
        self._seconds, self._kept, self._next_timed = seconds, kept, math.inf
        self._is_requested = False
        self.code = ""

    def begin(self, loop: Loop) -> None:
        self._next_timed = time.monotonic() + self._seconds

    def before_step(self, loop: Loop) -> None:
        """Rank 0 looks for a request, and not at every step: the folder may be on a network.

        One that comes during a write is left until that has ended, so that no rank waits for it.
        """
        if not self._writes or (self._thread is not None and self._thread.is_alive()):
            return
        now = time.monotonic()
        if now >= self._next_timed:
            self._next_timed = math.inf
            loop.signals.add(Signal.PAUSE)
        if now >= self._next_look:
            self._next_look = now + _REQUEST_SECONDS
            with suppress(OSError):
                self._folder.checkpoint_request.unlink()
                self._is_requested = True
                loop.signals.add(Signal.PAUSE)

    def pauses_at(self, step: int) -> bool:
        return self._replica.job.solver.is_snapshot_due(step)

    def on_halt(self) -> None:
        self.settle()

    def after_step(self, loop: Loop, result: StepResult) -> None:
        self._check()

    def before_test_pass(self) -> None:
        self._check()

    def between_steps(self, loop: Loop, is_asked: bool) -> None:
        is_due = self.pauses_at(self._replica.step)
        if is_asked or is_due:
            self.save(loop.communicator, ends=False, is_timed=not (is_due or self._is_requested))
            self._is_requested, self._next_timed = False, time.monotonic() + self._seconds

    def save(
        self,
        communicator: Communicator,
        ends: bool,
        is_timed: bool = False,
        earlier: States | None = None,
    ) -> None:
        """All ranks call it between steps. One that `ends` the run is published on return."""
        replica = self._replica
        if not self._writes:
            check_replicas(replica, communicator)
            return
        self._join()
        self._check()
        is_large = (
            sum(each.nbytes for each in (replica.flat.data, replica.history, replica.average))
            > LARGEST_CPU_COPY
        )
        waits = ends or (is_large and not replica.backend.device.is_gpu)
        if communicator.size > 1:
            # It comes before the comparison, so no rank can be past that and not find it.
            with self._folder.writing():
                self._folder.write_marker.touch()
        try:
            copy = Checkpoint.later(replica, borrow=waits, earlier=earlier)
            check_replicas(replica, communicator)
        except BaseException:
            self._unmark()
            raise
        with suppress(OSError):
            os.truncate(self._folder.write_marker, 1)
        arguments = copy, ends, is_timed
        thread = threading.Thread(target=self._write, args=arguments, name="checkpoint")
        thread.start()
        self._thread = thread
        if waits:
            self._join()
            self._check()

    def settle(self) -> None:
        """Waits for the write under way, since a failure ends every rank. Any thread may call it.

        The other ranks cannot ask rank 0, which may be blocked in a collective. They watch the
        output folder, if their host has it.
        """
        if self._writes:
            self._join(_PATIENCE_SECONDS)
            if self._error is not None and not self._is_error_told:
                self._is_error_told = True
                logging.getLogger("grouphead").warning(f"a checkpoint was lost: {self._error}")
            return
        start = time.monotonic()
        # The error that ends this is usually that the marker has gone.
        with suppress(OSError):
            while True:
                has_begun = self._folder.write_marker.stat().st_size > 0
                if time.monotonic() - start >= (_PATIENCE_SECONDS if has_begun else _START_SECONDS):
                    return
                time.sleep(_LOOK_SECONDS)

    def _check(self) -> None:
        """Raises the error of a write that has failed."""
        if self._error is not None:
            self._is_error_told = True
            raise self._error

    def _join(self, seconds: float | None = None) -> None:
        if self._thread is not None:
            self._thread.join(seconds)

    def _write(self, copy: Callable[[], Checkpoint], ends: bool, is_timed: bool) -> None:
        try:
            with self._folder.writing():
                checkpoint = replace(copy(), is_timed=is_timed, code=self.code)
                self._folder.save(checkpoint)
                if is_timed:
                    self._folder.keep_newest_checkpoints(
                        self._kept, checkpoint.step, only_timed=True
                    )
                self._after_write(checkpoint, ends)
        except BaseException as error:
            self._error = error
        finally:
            self._unmark()

    def _unmark(self) -> None:
        with suppress(OSError):
            self._folder.write_marker.unlink()
