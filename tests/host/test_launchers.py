import pytest

import grouphead
from grouphead.errors import InputError
from grouphead.host.launchers import check_started_once, notice_separate_torchruns
from grouphead.process.rendezvous.binding import read_placement
from grouphead_service.cli.main import main
from tests.service.conftest import tiny

__all__ = ["tiny"]

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}
MPIEXEC = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}


@pytest.mark.parametrize(
    ("command", "fix"),
    [
        ("run job.yaml", "give it `--workers 2`"),
        ("caffe train -solver solver.prototxt", "list its 2 GPUs with -gpu"),
    ],
)
def test_no_command_trains_alone_under_torchrun(tiny, monkeypatch, capsys, command, fix):
    monkeypatch.chdir(tiny.folder)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for name, value in TORCHRUN.items():
        monkeypatch.setenv(name, value)
    assert main(command.split()) == 2
    told = capsys.readouterr().err
    assert f"each would train alone; start it once, without torchrun, and {fix}" in told
    assert "or have torchrun start `grouphead worker JOB`" in told
    assert not (tiny.folder / "runs").exists()


def test_across_hosts_the_advice_is_a_launcher_that_spans_them():
    with pytest.raises(InputError, match="mpiexec -n 8 grouphead worker JOB"):
        read_placement({"HOROVOD_RANK": "1", "HOROVOD_SIZE": "8"})


@pytest.mark.parametrize(
    ("rank", "size"),
    [
        ("NODE_RANK", "WORLD_SIZE"),
        ("PET_NODE_RANK", "PET_NNODES"),
        ("HOROVOD_RANK", "HOROVOD_SIZE"),
        ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
        ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ],
)
def test_other_launchers_are_refused_too_and_the_way_out_works(rank, size):
    with pytest.raises(InputError, match=f"`env -u {size}`"):
        read_placement({rank: "0", size: "4"})
    assert read_placement({rank: "0"}).size == 1


def test_ranks_that_mpi_joins_may_have_those_variables():
    assert read_placement(MPIEXEC | {"RANK": "1", "WORLD_SIZE": "2"}).size == 2


@pytest.mark.parametrize(("tasks", "nodes", "told"), [("4", "1", 1), ("4", "4", 0), ("1", "1", 0)])
def test_a_torchrun_for_each_task_gets_a_notice_unless_they_have_met(tasks, nodes, told):
    notices, variables = [], {"SLURM_STEP_NUM_TASKS": tasks, "GROUP_WORLD_SIZE": nodes}
    notice_separate_torchruns(TORCHRUN | variables, notices.append)
    assert ["give torchrun --nnodes 4" in notice for notice in notices] == [True] * told


@pytest.mark.parametrize(
    ("variables", "told"),
    [
        ({"RANK": "0", "WORLD_SIZE": "1"}, ""),
        ({"WORLD_SIZE": "4"}, ""),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, ""),
        ({"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "1"}, ""),
        (MPIEXEC | {"PMI_SIZE": "1", "SLURM_STEP_NUM_TASKS": "4"}, ""),
        ({"SLURM_STEP_NUM_TASKS": "4"}, "`srun --mpi=pmi2 -n 4 grouphead worker JOB`"),
        (MPIEXEC, "`mpiexec -n 2 grouphead worker JOB`"),
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "3"}, "mpiexec has started 3"),
    ],
)
def test_a_run_for_each_task_goes_ahead_with_a_notice(variables, told):
    notices = []
    check_started_once(variables, "", notices.append)
    assert [told in notice for notice in notices] == [True] * bool(told)


def test_a_solver_says_that_it_trains_alone(tiny, monkeypatch, caplog):
    for name, value in TORCHRUN.items():
        monkeypatch.setenv(name, value)
    grouphead.Solver(tiny.folder / "job.yaml", device="reference")
    assert "torchrun has started 2 processes, and a Solver trains alone" in caplog.text
