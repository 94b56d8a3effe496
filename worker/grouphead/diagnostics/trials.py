"""Changes that let a job be tried out: cut down to its first steps, and harming no real run."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Protocol

from grouphead.host.devices import HostDevice
from grouphead.layers.data import HDF5Output
from grouphead.spec.job import JobSpec
from grouphead.spec.net import LayerSpec


def trial_of(job: JobSpec, steps: int, scratch: Path, snapshot: int = 0) -> JobSpec:
    """It has no test net, and writes no file outside its output folder and `scratch`."""
    solver = {
        "max_iter": steps,
        "epochs": None,
        "keep_best": None,
        "patience": None,
        "lr_policy": "fixed" if job.solver.lr_policy == "plateau" else job.solver.lr_policy,
        "average_loss": 1,
        "snapshot": snapshot,
        "snapshot_prefix": None,
        "snapshot_after_train": True,
        "test_iter": (),
        "test_state": (),
        "test_interval": 0,
        "test_initialization": False,
    }
    changes = {
        "solver": job.solver.model_copy(update=solver),
        "data": job.data.model_copy(update={"test": None}),
    }
    return writing_to(job.with_shards_settled().model_copy(update=changes), scratch)


def with_layers(job: JobSpec, layers: Iterable[LayerSpec]) -> JobSpec:
    return job.model_copy(update={"net": job.net.model_copy(update={"layers": tuple(layers)})})


def with_options(spec: LayerSpec, **options: object) -> LayerSpec:
    return spec.model_copy(update={"options": spec.options | options})


def writing_to(job: JobSpec, scratch: Path) -> JobSpec:
    """A few trial passes must not replace the files that a real run's layers wrote."""
    return with_layers(
        job,
        (
            with_options(spec, file_name=str(scratch / f"{position}.h5"))
            if spec.type.lower() == HDF5Output.__name__.lower() and "file_name" in spec.options
            else spec
            for position, spec in enumerate(job.net.layers)
        ),
    )


def unmade_blobs(layers: Sequence[LayerSpec]) -> list[str]:
    """The bottoms that only a data source can feed."""
    made = {name for spec in layers for name in spec.top if name not in spec.bottom}
    return [*dict.fromkeys(name for spec in layers for name in spec.bottom if name not in made)]


class WorkerFailure(Protocol):
    """Its `str` names the rank and the step too."""

    @property
    def message(self) -> str: ...
    @property
    def layer(self) -> str | None: ...
    @property
    def device(self) -> str: ...
    @property
    def kind(self) -> str: ...


Train = Callable[[JobSpec, Path, Sequence[HostDevice], float | None], WorkerFailure | None]
"""Has workers train a job in a folder. It raises TimeoutError if they run out of the seconds."""
