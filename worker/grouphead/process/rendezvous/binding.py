"""A launched rank's place in its group, and the GPU, threads and network that follow from it."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from grouphead.errors import InputError
from grouphead.host.devices import CPU, HostDevice, choose_devices, visible_gpus
from grouphead.host.environment import worker_environment
from grouphead.host.launchers import refuse_foreign_launcher, refuse_lone_node
from grouphead.host.links import (
    LOCAL_WORKERS_VARIABLE,
    libfabric_plugin,
    library_folders,
    mpi_settings,
    nccl_choices,
    nccl_settings,
    unless_chosen,
)
from grouphead.spec.job import CORES_VARIABLE, JobSpec


@dataclass(frozen=True)
class RankPlacement:
    """The `local` fields count within this host. `cores` are those granted to this rank alone."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    cores: int | None = None

    @property
    def spans_hosts(self) -> bool:
        return self.local_size < self.size


def read_placement(variables: Mapping[str, str]) -> RankPlacement:
    """Refuses a group that MPI cannot form, whose ranks would each train as if alone."""
    place = _mpi_placement(variables)
    # A batch script may export RANK and WORLD_SIZE for every program, beside srun's own.
    if place.size == 1:
        refuse_lone_node(variables)
        refuse_foreign_launcher(variables, "use `grouphead run JOB --workers {}`")
    return place


def _mpi_placement(variables: Mapping[str, str]) -> RankPlacement:
    def number(name: str) -> int:
        if not variables.get(name, "").isdecimal():
            raise InputError(f"the launcher has not set {name} to a number; use srun or mpiexec")
        return int(variables[name])

    cores = number("SLURM_CPUS_PER_TASK") if "SLURM_CPUS_PER_TASK" in variables else None
    # Within an allocation mpiexec starts its helpers by srun, whose variables are then theirs.
    if "MPI_LOCALRANKID" in variables:
        rank, size = number("PMI_RANK"), number("PMI_SIZE")
        return RankPlacement(
            rank, size, number("MPI_LOCALRANKID"), number("MPI_LOCALNRANKS"), cores
        )
    if variables.get("OMPI_COMM_WORLD_SIZE", "1") != "1":
        raise InputError(
            "this is Open MPI's mpiexec, which cannot start MPICH's ranks; use the mpiexec that is "
            "installed beside the grouphead command"
        )
    # A batch script has SLURM_NTASKS too, but only the tasks of an srun have this.
    if variables.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        if "PMI_FD" not in variables:
            raise InputError("srun gave its tasks no way to find each other; use srun --mpi=pmi2")
        tasks = _tasks_per_node(variables.get("SLURM_STEP_TASKS_PER_NODE", ""))
        rank, size = number("SLURM_PROCID"), number("SLURM_STEP_NUM_TASKS")
        return RankPlacement(
            rank, size, number("SLURM_LOCALID"), tasks[number("SLURM_NODEID")], cores
        )
    if variables.get("PMI_SIZE", "1") != "1":
        raise InputError("this launcher does not give a rank within its host; use srun or mpiexec")
    return RankPlacement(cores=cores)


def _tasks_per_node(text: str) -> list[int]:
    """Slurm writes 2, 2, 2, 1 as "2(x3),1"."""
    runs = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", text)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def network_settings(place: RankPlacement, inherited: Mapping[str, str]) -> dict[str, str]:
    """An agent's settings for MPI and NCCL, but for those that the site has made itself.

    A group on one host stays on loopback. Across hosts the libraries choose their interfaces.
    """
    # The rank that aborts has already given the cause.
    ours = {"MPIR_CVAR_SUPPRESS_ABORT_MESSAGE": "1"}
    ours |= mpi_settings(inherited, place.local_size, place.size)
    if not place.spans_hosts:
        ours |= nccl_settings(inherited, None)
    local = {LOCAL_WORKERS_VARIABLE: str(place.local_size)}
    return unless_chosen(ours, nccl_choices(inherited)) | local


def spare_plugin(
    settings: Mapping[str, str], inherited: Mapping[str, str], notice: Callable[[str], object]
) -> dict[str, str]:
    """Our settings, for a GPU that NCCL may join to other hosts' through libfabric.

    A process has one libfabric, which MPI loads first and which reads FI_PROVIDER once. So our
    choice of TCP would hide the plug-in's network too, and NCCL would fall back without a word.
    """
    if (plugin := libfabric_plugin(inherited)) is None:
        return dict(settings)
    if any(os.path.exists(each / "libfabric.so.1") for each in library_folders(inherited)):  # noqa: PTH110
        return {name: value for name, value in settings.items() if name != "FI_PROVIDER"}
    notice(
        f"NCCL's plug-in {plugin} will get MPI's libfabric, which was built without CUDA, so the "
        "job may fall back to TCP; use `grouphead run --nodes`, which starts no MPI on GPUs, or "
        "put the plug-in's own libfabric on LD_LIBRARY_PATH if that is 2.5 or later"
    )
    return dict(settings)


def pick_gpu(
    place: RankPlacement, gpus: Sequence[HostDevice], ids: Sequence[int] | None
) -> HostDevice:
    """By local rank. The count wraps, since a launcher may show each rank only its own GPU."""
    if ids is None:
        return gpus[place.local_rank % len(gpus)]
    if len(ids) < place.local_size or max(ids) >= len(gpus):
        raise InputError(
            f"--gpus must give an id below {len(gpus)} for each of this host's {place.local_size} "
            "rank(s); correct it, or drop it to take the GPUs in order"
        )
    return gpus[ids[place.local_rank]]


class DeviceBinding:
    """Made before the job is read, since reading it may run the user's builder."""

    def __init__(self, place: RankPlacement, device: str | None, ids: Sequence[int] | None) -> None:
        self._place = place
        gpus = [] if device == "cpu" else visible_gpus()
        self._gpu = pick_gpu(place, gpus, ids) if gpus else CPU
        if gpus or device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = self._gpu.uuid or ""
        if ids and ids.count(ids[place.local_rank % len(ids)]) > 1:
            # NCCL refuses two ranks on one card, unless it takes them to be on different hosts.
            os.environ["NCCL_HOSTID"] = f"grouphead-{place.rank}"
        self._set_threads(None if "OMP_NUM_THREADS" in os.environ else place.cores)

    @property
    def has_gpu(self) -> bool:
        return self._gpu.uuid is not None

    def device_for(self, job: JobSpec, notice: Callable[[str], object]) -> HostDevice:
        """The device that the job takes: the GPU that was bound, or the CPU."""
        alone = job.resources.model_copy(update={"workers": 1})
        if choose_devices(job.model_copy(update={"resources": alone}), None, notice) == [CPU]:
            os.environ["CUDA_VISIBLE_DEVICES"], self._gpu = "", CPU
        if job.resources.threads:
            from threadpoolctl import threadpool_limits

            self._set_threads(job.resources.threads)
            # Reading the job has loaded NumPy's BLAS, which looks at the variables only once.
            threadpool_limits(job.resources.threads)
        return self._gpu

    def _set_threads(self, count: int | None) -> None:
        settings = worker_environment(os.environ, [CPU] * self._place.local_size, 0, count)
        os.environ.update({name: settings[name] for name in settings if name.endswith("_THREADS")})
        os.environ[CORES_VARIABLE] = str(count or self._place.cores or settings[CORES_VARIABLE])
