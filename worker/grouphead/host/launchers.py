"""Which launcher has started this process, and whether its copies would each train alone."""

import os
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from grouphead.errors import InputError


class _Launcher(NamedTuple):
    """It is known by any of its `marks`, and gives the number of ranks in the variable `size`."""

    name: str
    marks: tuple[str, ...]
    size: str


# Kubeflow, Accelerate, DeepSpeed and Lightning set the same.
_TORCHRUN = _Launcher("torchrun", ("RANK", "LOCAL_RANK", "NODE_RANK"), "WORLD_SIZE")

_FOREIGN = (
    _TORCHRUN,
    _Launcher("horovodrun", ("HOROVOD_RANK",), "HOROVOD_SIZE"),
    _Launcher("jsrun", ("JSM_NAMESPACE_RANK",), "JSM_NAMESPACE_SIZE"),
    _Launcher("mpirun_rsh", ("MV2_COMM_WORLD_RANK",), "MV2_COMM_WORLD_SIZE"),
)

_GENERAL = (
    # Within an allocation mpiexec starts its helpers by srun, whose variables are then theirs.
    _Launcher("mpiexec", ("MPI_LOCALRANKID",), "PMI_SIZE"),
    _Launcher("mpiexec", ("OMPI_COMM_WORLD_RANK",), "OMPI_COMM_WORLD_SIZE"),
    # A batch script has SLURM_NTASKS too, but only the tasks of an srun have this.
    _Launcher("srun", ("SLURM_STEP_NUM_TASKS",), "SLURM_STEP_NUM_TASKS"),
    _Launcher("a launcher", ("PMI_RANK",), "PMI_SIZE"),
)


def is_under_torchrun(variables: Mapping[str, str]) -> bool:
    """Whether `grouphead worker` is to take its place from RANK and WORLD_SIZE.

    torchrun's own ranks do, whatever has started torchrun. But a batch script may export the two
    for every program, so beside those of a launcher that starts MPI they mean nothing.
    """
    if not variables.keys() & _TORCHRUN.marks or "WORLD_SIZE" not in variables:
        return False
    if variables.keys() & {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}:
        return not (_has_pmi_socket(variables) and _nearest(variables))
    starts_mpi = variables.keys() & {"PMI_FD", "MPI_LOCALRANKID"} and _nearest(variables)
    return not starts_mpi and variables["WORLD_SIZE"].strip() not in ("", "-1", "0", "1")


def _has_pmi_socket(variables: Mapping[str, str]) -> bool:
    """torchrun passes on variables but no descriptors, so this is from a launcher inside it."""
    with suppress(KeyError, ValueError, OverflowError, OSError):
        return stat.S_ISSOCK(os.fstat(int(variables["PMI_FD"])).st_mode)
    return False


def refuse_lone_node(variables: Mapping[str, str]) -> None:
    """Kubeflow Trainer sets torchrun's flags as variables, and leaves it to the user to run it."""
    nodes = variables.get("PET_NNODES", "").strip()
    if "PET_NODE_RANK" in variables and nodes not in ("", "1", "1:1"):
        raise InputError(
            f"PET_NNODES={nodes[:40]} is set, but torchrun has not started this command, so each "
            "node would train alone; use `grouphead run JOB`, which reads that variable, or "
            "`torchrun --no-python grouphead worker JOB`. If this process is meant to train alone, "
            "put `env -u PET_NNODES` before the command"
        )


def refuse_foreign_launcher(variables: Mapping[str, str], on_one_host: str) -> None:
    """`on_one_host` says how to train with `{}` workers instead."""
    if not (launcher := _of_several(_FOREIGN, variables)):
        return
    size = _count(variables, launcher.size)
    fix = f"start it once, without {launcher.name}, and {on_one_host.format(size)}"
    cause = "Grouphead's ranks cannot find each other that way"
    if launcher is _TORCHRUN:
        cause = "this command's copies cannot find each other"
        fix += ", or have torchrun start `grouphead worker JOB`, whose ranks can"
    elif _count(variables, "LOCAL_WORLD_SIZE") < size:
        fix = (
            f"on one host, {fix}; on several, use `srun --mpi=pmi2 -n {size} grouphead worker JOB` "
            f"or `mpiexec -n {size} grouphead worker JOB`"
        )
    raise InputError(
        f"{launcher.size}={size} is set, as {launcher.name} sets it, but {cause}, so each would "
        f"train alone; {fix}. If this process is meant to train alone, "
        f"put `env -u {launcher.size}` before the command"
    )


def check_started_once(
    variables: Mapping[str, str], on_one_host: str, notice: Callable[[str], object]
) -> None:
    """For a command that starts its own workers.

    srun and mpiexec get only a notice, since they are also used to give each task another job.
    """
    refuse_foreign_launcher(variables, on_one_host)
    notice_copies(variables, "this command", notice)


def notice_copies(
    variables: Mapping[str, str], subject: str, notice: Callable[[str], object]
) -> None:
    if launcher := _of_several(_FOREIGN, variables) or _nearest(variables):
        size = _count(variables, launcher.size)
        starts = {"srun": f"srun --mpi=pmi2 -n {size}", "torchrun": "torchrun ... --no-python"}
        start = starts.get(launcher.name, f"mpiexec -n {size}")
        notice(
            f"{launcher.name} has started {size} processes, and {subject} trains alone in each; "
            f"for one job on all of them, use `{start} grouphead worker JOB`"
        )


def notice_separate_torchruns(
    variables: Mapping[str, str], notice: Callable[[str], object]
) -> None:
    """As with `srun -n 4 torchrun --standalone`, which may be meant to give each task a job."""
    launcher = _nearest(variables)
    if launcher and variables.get("GROUP_WORLD_SIZE") == "1":
        size = _count(variables, launcher.size)
        notice(
            f"{launcher.name} has started {size} tasks, and the torchrun in each trains a job of "
            f"its own; for one job on all of them, give torchrun --nnodes {size} and "
            "--rdzv-endpoint"
        )


def _nearest(variables: Mapping[str, str]) -> _Launcher | None:
    """The innermost of the general launchers, if it has started several processes."""
    present = tuple(each for each in _GENERAL if variables.keys() & each.marks)
    return _of_several(present[:1], variables)


def _of_several(launchers: tuple[_Launcher, ...], variables: Mapping[str, str]) -> _Launcher | None:
    present = (each for each in launchers if variables.keys() & each.marks)
    return next((each for each in present if _count(variables, each.size) > 1), None)


def _count(variables: Mapping[str, str], name: str) -> int:
    text = variables.get(name, "").strip()
    return int(text) if text.isdecimal() else 1
