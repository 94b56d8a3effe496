"""How a solver trains with its like in other processes: under `grouphead python`, or by `NCCL`."""

import itertools
import logging
import os
import signal
import threading
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from grouphead.backends.base import Array, Backend
from grouphead.comm.base import Communicator, SingleCommunicator
from grouphead.comm.nccl import NcclCommunicator
from grouphead.errors import InputError
from grouphead.formats.caffe.solver_jobs import load_caffe_solver
from grouphead.host import scripts
from grouphead.pycaffe import defaults
from grouphead.pycaffe.alignment import Alignment, Place, leaders_generators
from grouphead.runtime.access import Access
from grouphead.runtime.memory import hook_device
from grouphead.runtime.python import generators
from grouphead.spec.files import StrPath
from grouphead.spec.job import JobSpec
from grouphead.training.hooks import Hook, StopTraining
from grouphead.training.loop import Loop
from grouphead.training.replica import Replica, check_replicas
from grouphead.training.results import Signal
from grouphead.user_code.loading import is_users_file

_log = logging.getLogger("grouphead")

_CHECK_STEPS = 1000

_SHARED_ELEMENTS = 1024
"""A larger output is a feature map, and not a score by which a script would choose its path."""

_solver_numbers = itertools.count(1)
"""The ranks make their solvers in one order, though each may have its own names for the files."""


def new_team() -> "Team":
    """For the solver that is about to be made. One within a layer is that layer's own."""
    group = scripts.group
    if hook_device.get() is None and group is not None and group.place.size > 1:
        return _Ranks(group)
    return Processes() if defaults.solver_count() > 1 else Team()


class Team(Hook):
    """That of a solver which trains alone. The script's calls pass through these methods."""

    repeats = 1
    """What the file's `iter_size` is multiplied by."""

    def load(self, filename: StrPath) -> JobSpec:
        return load_caffe_solver(filename, repeats=self.repeats).job

    @contextmanager
    def building(self, job: JobSpec) -> Iterator[JobSpec]:
        yield job

    def connect(self, replica: Replica) -> Communicator:
        return SingleCommunicator()

    @contextmanager
    def stepping(self, call: str, rate: float) -> Iterator[None]:
        yield

    @contextmanager
    def updating(self, rate: float) -> Iterator[None]:
        """Around an update from the diffs that the script has gathered."""
        yield

    def save(self, path: Path, write: Callable[[], object]) -> None:
        defaults.save_once(path, write)


class _Link:
    """A solver's use of a communicator, which may come later, and may serve other solvers too."""

    def __init__(self, rank: int, size: int, backend: Backend) -> None:
        self.rank, self.size, self._backend = rank, size, backend
        self.shared: Communicator | None = None
        self.started = self.finished = 0

    def all_reduce(self, buffer: Array) -> None:
        if self.shared is None:
            raise InputError(
                f"set_solver_count has made this one of {self.size} solvers, but nothing connects "
                "them; call caffe.NCCL(solver, uid) before the first step"
            )
        self._use().all_reduce(buffer)

    def all_reduce_bfloat16(self, buffer: Array) -> None:
        self._use().all_reduce_bfloat16(buffer)

    def broadcast(self, buffer: Array) -> None:
        if self.shared is not None:
            self._use().broadcast(buffer)

    def wait(self) -> None:
        if self.shared is not None:
            self._use().wait()
        self.finished = self.started

    def close(self) -> None:
        pass

    def in_rank_order(self) -> Communicator:
        """For collectives that name a worker, since `rank` is only its place among the shards."""
        return self._use()

    def _use(self) -> Communicator:
        assert self.shared is not None
        if isinstance(self.shared, NcclCommunicator):
            self.shared.follow(self._backend)
        self.started += 1
        return self.shared


class _Linked(Team):
    _replica: Replica
    _link: _Link | None = None

    def _open(self, replica: Replica, rank: int, size: int) -> _Link:
        self._replica, self._link = replica, _Link(rank, size, replica.backend)
        return self._link

    @contextmanager
    def _buffers(self) -> Iterator[_Link]:
        """For collectives on the flat buffers."""
        assert self._link is not None
        with Access(self._replica.backend)(), self._replica.net.parameters.on_device():
            yield self._link
            self._link.wait()

    def share_weights(self) -> None:
        with self._buffers() as link:
            link.broadcast(self._replica.flat.data)
            link.broadcast(self._replica.history)


class _Ranks(_Linked):
    """Rank 0 stands for the one Caffe, and the others take passes off it.

    It makes each step's last passes, so its blobs are those that Caffe would be left with. The
    others take its seed, its place in the data, its outputs, and any weights that have changed.
    """

    def __init__(self, group: scripts.ScriptGroup) -> None:
        self._group, self._size = group, group.place.size
        self.repeats, self._name = self._size, f"the script's solver {next(_solver_numbers)}"
        self._alignment: Alignment | None = None
        self._revisions: list[int] = []
        self._last_place: Place | None = None
        self._next_check = 1
        self._is_interrupted = False
        self._noted: set[str] = set()

    @contextmanager
    def building(self, job: JobSpec) -> Iterator[JobSpec]:
        settings = job.solver.model_dump(exclude={"origin", "snapshot_prefix"})
        own = job.seed, generators.digest(), {key: repr(each) for key, each in settings.items()}
        with self._together("makes a solver", own) as gathered:
            seeds, draws, all_settings = zip(*gathered, strict=True)
            _require_same_settings(all_settings)
            # A data layer may shuffle in its setup.
            with leaders_generators(self._group) if len(set(draws)) > 1 else nullcontext():
                yield job.model_copy(update={"seed": seeds[0]})

    def connect(self, replica: Replica) -> Communicator:
        link = self._open(replica, self._size - 1 - self._group.place.rank, self._size)
        link.shared = self._group.connect(replica.backend, replica.net.parameters.table.digest())
        return link

    @contextmanager
    def stepping(self, call: str, rate: float) -> Iterator[None]:
        doing = f"calls {call} on {self._name} (iteration {self._replica.step}, lr {rate})"
        self._alignment = self._alignment or Alignment(self._group, self._replica, self._note)
        has_changed = self._weights_revisions() != self._revisions
        own = has_changed, self._inputs_digest(), self._alignment.place()
        with self._together(doing, own) as gathered:
            changes, inputs, places = zip(*gathered, strict=True)
            if any(changes):
                self.share_weights()
            if inputs[0] is not None and len(set(inputs)) == 1:
                self._note(
                    "the script fills the net's inputs alike on every worker, so they all do the "
                    "same work; use a data layer, or choose samples by caffe.solver_rank()"
                )
            with self._alignment.aligned(places):
                yield
                self._last_place = self._alignment.place()
            self._check_now_and_then()
            self._revisions = self._weights_revisions()

    @contextmanager
    def updating(self, rate: float) -> Iterator[None]:
        self._note(
            "passes that the script makes itself are not divided among the workers, and "
            f"apply_update divides by solver.param.iter_size, which is now "
            f"{self._replica.job.num_shards}; make that many passes for each update, or use step"
        )
        self._noted.add("inputs")
        with self.stepping("apply_update()", rate):
            # The update adds up the ranks' diffs, and each has made all the passes.
            with self._buffers():
                self._replica.flat.diff[...] *= 1 / self._size
            yield

    def before_step(self, loop: Loop) -> None:
        if self._is_interrupted:
            loop.signals.add(Signal.PAUSE)

    def between_steps(self, loop: Loop, is_asked: bool) -> None:
        if is_asked:
            raise StopTraining

    @contextmanager
    def _together(self, doing: str, value: object) -> Iterator[list[Any]]:
        """An exception reaches the script only if all ranks have it, and so could all go on."""
        group = self._group
        with self._interrupt_held_back():
            gathered, self._last_place = group.meet(doing, value, begins=True), None
            before = self._link.started if self._link else 0
            try:
                yield gathered
            except StopTraining:
                pass
            except BaseException as error:
                link = self._link
                if link is not None and link.started != link.finished:
                    group.fail(_report(error))
                count = link.started - before if link else 0
                after = f", after {count} exchanges" if count else ""
                group.meet_failing(f"failed in a solver's work{after}", _report(error))
                raise
            shown = self._outputs() if group.place.rank == 0 else {}
            own = self._is_interrupted, shown, self._last_place
            ends = group.meet("has finished a solver's work", own)
        interruptions, outputs, places = zip(*ends, strict=True)
        if group.place.rank:
            self._take_outputs(outputs[0])
        if interruptions[0] or self._is_interrupted:
            raise KeyboardInterrupt
        if self._alignment and all(places):
            self._alignment.review(places)

    @contextmanager
    def _interrupt_held_back(self) -> Iterator[None]:
        """A first Ctrl-C lets all ranks finish the step, so that the script can save its result."""
        self._is_interrupted, usual = False, signal.default_int_handler
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not usual:
            yield
            return

        def hold_back(*_: object) -> None:
            self._is_interrupted = True
            signal.signal(signal.SIGINT, usual)

        signal.signal(signal.SIGINT, hold_back)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)

    def _check_now_and_then(self) -> None:
        """A layer or a callback that writes to the weights may make the ranks drift apart."""
        if self._replica.step >= self._next_check:
            self._next_check = self._replica.step + min(self._replica.step, _CHECK_STEPS)
            with self._buffers() as link:
                check_replicas(self._replica, link.in_rank_order())

    def _weights_revisions(self) -> list[int]:
        with Access(self._replica.backend)():
            return [slot.data.revision() for slot in self._replica.net.parameters.slots.values()]

    def _inputs_digest(self) -> int | None:
        """Only once, and only of a net that has no other data."""
        net = self._replica.net
        if "inputs" in self._noted or net.data_layers or self._replica.feed.data_layers:
            return None
        self._noted.add("inputs")
        with Access(net.backend)():
            return zlib.crc32(
                b"".join(net.slots[v].data.read().tobytes() for v in net.graph.inputs)
            )

    def _outputs(self) -> dict[str, list[float]]:
        net = self._replica.net
        with Access(net.backend)():
            slots = {value.name: net.slots[value] for value in (*net.graph.outputs, *net.losses)}
            small = {name: slot for name, slot in slots.items() if slot.size <= _SHARED_ELEMENTS}
            return {name: slot.data.read().tolist() for name, slot in small.items()}

    def _take_outputs(self, outputs: dict[str, list[float]]) -> None:
        net = self._replica.net
        with Access(net.backend)():
            for value in {*net.graph.outputs, *net.losses} - set(net.graph.inputs):
                if value.name in outputs and len(outputs[value.name]) == net.slots[value].size:
                    net.slots[value].data.write(np.array(outputs[value.name]))

    def _note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            _log.warning(f"note: {text}")


def _require_same_settings(gathered: Sequence[dict[str, str]]) -> None:
    for rank, settings in enumerate(gathered):
        for key, first in gathered[0].items():
            if settings[key] != first:
                raise InputError(
                    f"the workers have taken different paths: the solver's {key} is {first} on "
                    f"worker 0, but {settings[key]} on worker {rank}; give all the same settings"
                )


def _report(error: BaseException) -> str:
    """A traceback from the script's first line, with none of our frames."""
    here = traceback.walk_stack(None)
    frames = [*traceback.StackSummary.extract(here)][::-1] + traceback.extract_tb(
        error.__traceback__
    )
    shown = [f for f in frames if is_users_file(f.filename) and "contextlib" not in f.filename]
    lines = [*traceback.format_list(shown), *traceback.format_exception_only(error)]
    return "".join([*lines, getattr(error, "user_traceback", "")])


class Processes(_Linked):
    """Caffe's own way, in which the script starts the processes and each adds a batch.

    As there, a Python data layer runs only for its own process, and divides the data itself.
    """

    def __init__(self) -> None:
        self.rank, self.size = defaults.solver_rank(), defaults.solver_count()
        if self.rank >= self.size:
            raise InputError(f"the solver's rank is {self.rank}, but there are only {self.size}")
        if self.rank:
            _log.setLevel(max(_log.level, logging.WARNING))

    def load(self, filename: StrPath) -> JobSpec:
        return load_caffe_solver(filename).on_devices(self.size)

    def connect(self, replica: Replica) -> Communicator:
        replica.feed.run_only_own_shards()
        return self._open(replica, self.rank, self.size)

    def join(self, uid: bytes) -> None:
        assert self._link is not None
        backend = self._replica.backend
        if not backend.device.is_gpu:
            raise InputError(
                "NCCL connects solvers on GPUs; call set_mode_gpu first, or run a script for one "
                "solver with `grouphead python --workers N`"
            )
        self._link.shared = NcclCommunicator(backend, self.rank, self.size, uid, _exit_on_break)

    def save(self, path: Path, write: Callable[[], object]) -> None:
        if self.rank == 0:
            write()


def _exit_on_break(error: BaseException) -> None:
    _log.error(f"error: {error}")
    os._exit(1)
