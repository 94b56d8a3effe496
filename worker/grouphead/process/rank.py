"""One rank's life: bind, import, build, agree, join and train, whoever started it."""

import faulthandler
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from grouphead.errors import PeerError, TrainingError
from grouphead.process.rendezvous.base import PEER_GRACE_SECONDS, Meeting, Rendezvous, SharedFailure
from grouphead.process.reports import ProgressMeter, describe
from grouphead.process.signals import exit_forked_child
from grouphead_api.v1 import jobs_pb2

if TYPE_CHECKING:
    from grouphead.backends.base import Backend
    from grouphead.comm.base import Communicator
    from grouphead.runs.tester import Tester
    from grouphead.runs.trainer import Trainer

_LOG = logging.getLogger("grouphead")

_TURN_SECONDS = 30.0
"""How long a rank leaves it to the one that has failed to say why."""


class Rank:
    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._pid = os.getpid()
        self._trainer: Trainer | Tester | None = None
        self._communicator: Communicator | None = None
        # Held for good by the thread that settles the outcome, so that there is only one.
        self._concluding = threading.RLock()
        self._is_over = False

    def run(self) -> int:
        """Gives the exit code. A rank that fails alone exits from within."""
        faulthandler.enable(all_threads=False)
        outcome: bool | jobs_pb2.Failure
        try:
            try:
                outcome = self._train()
            except SharedFailure as shared:
                outcome = shared.failure
            # The result is safe before the communicator is closed, which may hang.
            self._is_over = True
            self._concluding.acquire()
            self._rendezvous.finish(outcome)
        except BaseException as error:
            self._fail(error)
        return self._rendezvous.leave(self._communicator)

    def _train(self) -> bool:
        self._rendezvous.bind()
        # Only now, since the libraries that this loads read their GPU and thread counts once.
        from grouphead.comm import joined
        from grouphead.runs.tester import requested_tester
        from grouphead.runs.trainer import Trainer

        own = self._rendezvous.assignment()
        trainer = requested_tester(own.folder, own.device) or Trainer(
            own.job,
            own.folder,
            device=own.device,
            rank=own.rank,
            size=own.size,
            checkpoint_seconds=own.checkpoint_seconds,
            checkpoints_kept=own.checkpoints_kept,
            modules_may_differ=own.modules_may_differ,
        )
        with trainer.backend.activate():
            built = trainer.parameter_hash, trainer.step
            self._communicator = join_group(
                self._rendezvous, trainer.backend, own.rank, own.size, built, self._on_break
            )
        if joined.group is not None:
            _LOG.info(joined.group.describe())
        self._trainer = trainer
        with self._rendezvous.training(ProgressMeter(trainer, own.job.batch_size)) as should_stop:
            return trainer.run(self._communicator, should_stop, self._on_break)

    def _on_break(self, error: BaseException) -> None:
        """Runs on another thread, while the main one may be blocked for ever."""
        if self._is_over:
            return
        if self._trainer is not None:
            self._trainer.await_checkpoint()
        self._fail(error)

    def _fail(self, error: BaseException) -> NoReturn:
        """Exits with no clean-up, which could wait for peers that are blocked or gone."""
        if os.getpid() != self._pid:
            exit_forked_child(error)
        try:
            _LOG.info("failed", exc_info=error)
            failure = describe(error)
            if self._trainer is not None:
                failure.step = self._trainer.step
            if self._rendezvous.has_peers and not _is_own_fault(failure):
                # It may be an effect of a peer's death. If so that is reported first, and ends us.
                time.sleep(_TURN_SECONDS if isinstance(error, PeerError) else PEER_GRACE_SECONDS)
            self._concluding.acquire()
            self._rendezvous.fail(failure)
        finally:
            os._exit(1)


def join_group(
    meeting: Meeting,
    backend: "Backend",
    rank: int,
    size: int,
    built: tuple[str, int],
    on_break: Callable[[BaseException], None],
) -> "Communicator":
    """`built` is the hash of the net's parameters and its step. Only the library in use loads."""
    from grouphead.comm import joined
    from grouphead.comm.base import SingleCommunicator

    communicator: Communicator
    if size == 1:
        meeting.agree(*built, bytes)
        return SingleCommunicator()
    if backend.device.is_gpu:
        from grouphead.comm import nccl
        from grouphead.comm.nccl_log import nccl_log

        with nccl_log.captured():
            unique_id = meeting.agree(*built, nccl.new_unique_id if rank == 0 else bytes)
            communicator = nccl.NcclCommunicator(backend, rank, size, unique_id, on_break)
            _count_ranks(communicator, backend, size)
        joined.group = joined.Group(communicator, "NCCL", nccl_log.transports)
    else:
        from grouphead.comm import libfabric, mpi

        first = meeting.agree(*built, lambda: libfabric.network().encode())
        libfabric.require_same_network(first.decode())
        communicator = mpi.world()
        _count_ranks(communicator, backend, size)
        joined.group = joined.Group(communicator, "MPI", lambda: libfabric.transports(size))
    return communicator


def _is_own_fault(failure: jobs_pb2.Failure) -> bool:
    return failure.HasField("layer") or failure.kind == jobs_pb2.FAILURE_KIND_INPUT


def _count_ranks(communicator: "Communicator", backend: "Backend", size: int) -> None:
    """Links are made in the first collective, which may hang: so it falls in the join deadline."""
    count = backend.allocate(1)
    count.fill(1)
    communicator.all_reduce(count)
    communicator.wait()
    if (found := backend.download(count)[0]) != size:
        raise TrainingError(
            f"the group has {found:g} rank(s), not {size}; "
            "is an MPI library other than the mpich wheel's being loaded?"
        )
