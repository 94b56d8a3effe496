"""One worker's copy of all that a job trains, and the check that all workers' copies agree."""

import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from grouphead.backends.base import Array, Backend, HostArray, Numerics
from grouphead.comm.base import Communicator, all_gather, any_rank
from grouphead.compiler.segments import Keep
from grouphead.errors import TrainingError
from grouphead.ir.expressions import Function, equal
from grouphead.ir.ops import Reduce
from grouphead.ir.tensors import Tensor
from grouphead.runtime.executor import BuildOptions, Executor
from grouphead.spec.job import JobSpec
from grouphead.training.control.checks import with_epochs_settled
from grouphead.training.control.standing import Standing
from grouphead.training.evaluation import open_evaluation
from grouphead.training.feed import Feed
from grouphead.training.preparation import net_roles, prepare, starting_weights
from grouphead.training.totals.review import Reviewed
from grouphead.training.totals.sums import idle_metrics

_PIECE_ELEMENTS = 1 << 22
"""A GPU compares or swaps this many at a time, so that it needs little memory for it."""


class Replica:
    """Built and used inside the back end's `activate`. `step` counts the finished steps.

    `history` has one or two buffers, and `average` one if the job has an `ema`. They are laid out
    like the flat parameters, but end before the frozen ones.
    """

    def __init__(
        self,
        job: JobSpec,
        backend: Backend,
        keep: Keep = (),
        *,
        as_caffe: bool = False,
        reviews: Reviewed = "nothing",
    ) -> None:
        self.job, self.backend = job, backend
        backend.set_numerics(Numerics(job.precision, job.deterministic))
        self.step = 0
        self.prepared = [
            prepare(job, *role, traces=True, needs_loss=not as_caffe) for role in net_roles(job)
        ]
        train, weights = self.prepared[0], starting_weights(job)
        self.job = job = with_epochs_settled(job, train.graph, train.data)
        kept = "all" if job.solver.debug_info else keep
        settings = BuildOptions(
            kept, job.seed, for_solver=True, recompute=job.memory == "low", as_caffe=as_caffe
        )
        self.net = Executor(train.graph, backend, settings, weights, data=train.data)
        idle_metrics(self.net)
        if job.weights:
            self.net.weight_report.require_a_match(job.origin.locate("weights"))
        assert self.net.flat is not None
        self.flat = self.net.flat
        self.history_size = max(self.flat.learned_end, 1)
        self.history = backend.allocate(self.history_size * job.solver.history_count)
        self.average = backend.allocate(self.flat.learned_end if job.solver.ema else 0)
        self.standing = Standing()
        self.feed = Feed(self.net)
        self.evaluations = [
            open_evaluation(
                job, index, test, backend, weights, keep=keep, share_from=self.net, reviews=reviews
            )
            for index, test in enumerate(self.prepared[1:])
        ]
        self.recent_losses: deque[float] = deque(maxlen=job.solver.average_loss)

    @property
    def nets(self) -> dict[str, Executor]:
        """Under the names that checkpoints use: "train", "test", "test1" and so on."""
        tests = {f"test{index or ''}": each.net for index, each in enumerate(self.evaluations)}
        return {"train": self.net} | tests

    def smoothed(self, loss: float) -> float:
        """Takes a step's loss, and gives the mean of the last `average_loss`."""
        self.recent_losses.append(loss)
        return sum(self.recent_losses) / len(self.recent_losses)

    @contextmanager
    def statistics_kept(self) -> Iterator[None]:
        """A test net may update the running statistics that it shares, and on each worker apart.

        Under Caffe's rules that stands, since each worker then makes all the passes.
        """
        statistics = self.flat.data[: 0 if self.net.settings.as_caffe else self.flat.statistics_end]
        with self.net.parameters.on_device(writes=False):
            before = self.backend.download(statistics) if statistics.size else None
        yield
        if before is not None:
            with self.net.parameters.on_device():
                self.backend.upload(statistics, before)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Meanwhile the nets have the moving average of the weights, if the job keeps one."""
        self._swap_average()
        try:
            yield
        finally:
            self._swap_average()

    def _swap_average(self) -> None:
        if not (self.average.size and self.step):
            return
        with self.net.parameters.on_device():
            spare = self.backend.allocate(min(self.average.size, _PIECE_ELEMENTS))
            for start in range(0, self.average.size, _PIECE_ELEMENTS):
                average = self.average[start : start + _PIECE_ELEMENTS]
                weights, kept = self.flat.data[start : start + average.size], spare[: average.size]
                kept[...] = weights
                weights[...] = average
                average[...] = kept

    def weights(self) -> dict[str, list[HostArray]]:
        """As they are evaluated: by layer, averaged, and with those that only a test net has."""
        with self.averaged():
            return {
                name: arrays
                for net in self.nets.values()
                for name, arrays in net.parameters.by_layer().items()
            }

    def on_host_later(self, buffer: Array, borrow: bool) -> Callable[[], HostArray]:
        """A flat buffer as it is now. With `borrow` a CPU gives the buffer itself, and no copy."""
        with self.net.parameters.on_device(writes=False):
            if borrow and not (self.backend.device.is_gpu or self.net.parameters.moved()):
                return lambda: np.asarray(buffer)
            return self.backend.download_later(buffer)


def check_replicas(replica: Replica, communicator: Communicator) -> None:
    """A GPU would idle while the host summed the weights, so there that is only to name a fault."""
    flat, backend = replica.flat, replica.backend
    if backend.device.is_gpu:
        with replica.net.parameters.on_device(writes=False):
            is_faulty = _is_faulty_on_device(replica, communicator)
        if not any_rank(is_faulty, communicator, backend):
            return
    weights = replica.on_host_later(flat.data, borrow=True)()
    checksums = np.array([zlib.crc32(flat.part(weights, e)) for e in flat.offsets], np.uint32)
    for rank, theirs in enumerate(
        gathered := all_gather(checksums.tobytes(), communicator, backend)
    ):
        differs = np.frombuffer(theirs, np.uint32) != np.frombuffer(gathered[0], np.uint32)
        for entry, is_different in zip(flat.offsets, differs, strict=True):
            if is_different:
                raise TrainingError(
                    f'layer "{entry.owner.name}": parameter {entry.index} differs between workers '
                    f"0 and {rank} at step {replica.step}; a layer must leave the data of "
                    "self.blobs to the solver",
                    layer=entry.owner.name,
                )
    for entry in flat.offsets:
        if not np.isfinite(flat.part(weights, entry)).all():
            raise TrainingError(
                f'layer "{entry.owner.name}": parameter {entry.index} is NaN or infinite at step '
                f"{replica.step}; lower base_lr or set clip_gradients",
                layer=entry.owner.name,
            )


def _is_faulty_on_device(replica: Replica, communicator: Communicator) -> bool:
    """Whether any of this rank's weights is not finite, or differs from rank 0's."""
    backend, weights = replica.backend, replica.flat.data
    faults, received = backend.allocate(1), backend.allocate(min(weights.size, _PIECE_ELEMENTS))
    for start in range(0, weights.size, _PIECE_ELEMENTS):
        piece = weights[start : start + _PIECE_ELEMENTS]
        copy = received[: piece.size]
        copy[...] = piece
        communicator.broadcast(copy)
        communicator.wait()
        ours, theirs = (Tensor.new(name, (piece.size,)) for name in ("ours", "theirs"))
        count = Tensor.new("faults", ())
        op = Reduce(count, 1 - equal(ours, theirs) * Function.ISFINITE(ours), accumulate=True)
        backend.bind(op, {ours.storage: piece, theirs.storage: copy, count.storage: faults})()
    return bool(backend.download(faults)[0])
