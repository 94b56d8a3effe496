"""The two sides of a verification: a short job for the workers, and its replay on one."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from grouphead.backends.selection import open_backend
from grouphead.comm.base import SingleCommunicator
from grouphead.diagnostics.trials import trial_of
from grouphead.diagnostics.verify.comparison import Difference, compare_calls, compare_updates
from grouphead.diagnostics.verify.traces import read_calls
from grouphead.diagnostics.verify.tracing import class_of, runs_as_python, traced
from grouphead.errors import InputError
from grouphead.runs.checkpoint import Checkpoint
from grouphead.runs.folder import OutputFolder
from grouphead.runtime.access import Access
from grouphead.spec.job import JobSpec
from grouphead.spec.net import Phase
from grouphead.training.preparation import preflight
from grouphead.training.replica import Replica
from grouphead.training.step import Stepper


@dataclass(frozen=True)
class StepComparison:
    """`distance` is the largest relative one of a gradient or a statistic.

    It is None for a step that the workers did not finish.
    """

    step: int
    loss: float
    distance: float | None
    difference: Difference | None


class Verification:
    """Have the workers train `job` in `folder`, and then call `compare`.

    `scratch` is an empty folder that they can all reach.
    """

    def __init__(self, job: JobSpec, scratch: Path, steps: int) -> None:
        if job.resources.workers < 2:
            raise InputError(
                "there is nothing to compare one worker with; give --workers 2 or more"
            )
        preflight(job)
        self._scratch = scratch.absolute()
        resources = job.resources.model_copy(update={"min_workers": None})
        # Rounding to bfloat16 would pass for a layer that depends on the number of workers.
        exact = {"deterministic": True, "all_reduce_precision": None}
        job = job.model_copy(update={"resources": resources, **exact})
        self._shortened = trial_of(job, steps, self._scratch, snapshot=1)
        self.folder = self._scratch / "run"
        self.job = self._traced("many")

    def compare(self, device: str, tolerance: float) -> Iterator[StepComparison]:
        """Takes each step here, from the workers' weights, until one differs or was not finished.

        Python layers keep their own state from step to step, as they would on one worker.
        """
        # Here a missing module gets its plain message, which a tracer would wrap.
        for spec in self._shortened.layers_in(Phase.TRAIN):
            if runs_as_python(spec, self.job.net.python_path):
                class_of(spec, self.job.net.python_path)
        backend = open_backend(device)
        access = Access(backend)
        with access():
            replica = Replica(self._traced("one"), backend)
            stepper = Stepper(replica, SingleCommunicator())
        many_calls = read_calls(self._scratch / "many")
        for step in range(1, self.job.solver.max_iter + 1):
            with access():
                loss = stepper.step()().results["loss"]
                ours, theirs = Checkpoint.of(replica), self._workers_checkpoint(step)
                if theirs:
                    _take_weights(replica, theirs)
            calls = [call for call in read_calls(self._scratch / "one") if call.step == step - 1]
            distance, difference = None, compare_calls(calls, many_calls, tolerance)
            if theirs:
                entries = replica.net.parameters.table.entries
                distance, in_update = compare_updates(entries, ours, theirs, tolerance)
                difference = difference or in_update
            yield StepComparison(step, loss, distance, difference)
            if difference or not theirs:
                return

    def _traced(self, side: str) -> JobSpec:
        (self._scratch / side).mkdir()
        return traced(self._shortened, self._scratch / side)

    def _workers_checkpoint(self, step: int) -> Checkpoint | None:
        path = OutputFolder(self.folder).checkpoints / f"step-{step:06d}.safetensors"
        return Checkpoint.read(path) if path.exists() else None


def _take_weights(replica: Replica, checkpoint: Checkpoint) -> None:
    """With the history. Unlike a resume, this leaves the layers' state alone."""
    flat, backend = replica.flat, replica.backend
    with replica.net.parameters.on_device():
        for kind, buffer in (("weights", flat.data), ("history", replica.history)):
            for entry in flat.offsets:
                if entry.size and (key := f"{kind}/{entry.key}") in checkpoint.tensors:
                    backend.upload(flat.part(buffer, entry), checkpoint.tensors[key].ravel())
