import socket

import pytest

from grouphead.errors import InputError
from grouphead.process.rendezvous.torchrun.variables import Torchrun

BY_HAND = {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
AGENT = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": "True"}
SRUN = {"SLURM_STEP_NUM_TASKS": "2"}
MPIEXEC = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}


def test_torchruns_own_variables_are_read():
    more = {
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "2",
        "TORCHELASTIC_RESTART_COUNT": "5",
        "TORCHELASTIC_ERROR_FILE": "/tmp/torchelastic_a1/none_b2/attempt_5/1/error.json",
    }
    expected = Torchrun(3, 4, 1, 2, "node0", 29500, True, "none", "none_b2", 5)
    assert Torchrun.read(BY_HAND | AGENT | more) == expected
    assert Torchrun.read(BY_HAND) == Torchrun(3, 4, None, None, "node0", 29500)


@pytest.mark.parametrize(
    ("variables", "size"),
    [
        ({}, None),
        ({"WORLD_SIZE": "4"}, None),
        (BY_HAND | {"WORLD_SIZE": "1"}, None),
        ({"RANK": "-1", "WORLD_SIZE": "-1"}, None),
        (BY_HAND | MPIEXEC, None),
        (BY_HAND | SRUN | {"PMI_FD": "9"}, None),
        (BY_HAND | SRUN, 4),
        (BY_HAND | {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}, 4),
        (BY_HAND | AGENT | MPIEXEC, 4),
        (BY_HAND | AGENT | SRUN | {"PMI_FD": "999999"}, 4),
        (BY_HAND | AGENT | MPIEXEC | {"RANK": "0", "WORLD_SIZE": "1"}, 1),
    ],
)
def test_the_innermost_launcher_that_can_join_the_ranks_does(variables, size):
    given = Torchrun.read(variables)
    assert (given and given.size) == size


def test_an_mpiexec_that_torchrun_has_started_joins_its_own_ranks():
    with socket.socket(socket.AF_UNIX) as pmi:
        assert Torchrun.read(BY_HAND | AGENT | MPIEXEC | {"PMI_FD": str(pmi.fileno())}) is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"MASTER_ADDR": ""}, "but MASTER_ADDR is not.*env -u WORLD_SIZE"),
        ({"RANK": "", "NODE_RANK": "0"}, "but RANK is not"),
        ({"RANK": "4"}, "RANK must be a number from 0 to 3"),
        ({"WORLD_SIZE": "four"}, "WORLD_SIZE must be a number"),
        ({"MASTER_PORT": "tcp://10.0.0.1:80"}, "MASTER_PORT must be a number from 1 to 65535"),
        ({"LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "2"}, "LOCAL_RANK must be a number from 0 to 1"),
        ({"MASTER_ADDR": "node0:29500"}, "one host's name or address"),
        ({"MASTER_ADDR": "node[0-3]"}, "one host's name or address"),
        ({"MASTER_ADDR": "node0\nnode1"}, "one host's name or address"),
        ({"MASTER_ADDR": "a..b"}, "one host's name or address"),
    ],
)
def test_a_wrong_variable_is_named(change, cause):
    with pytest.raises(InputError, match=cause):
        Torchrun.read(BY_HAND | change)


@pytest.mark.parametrize(
    ("change", "loopback"),
    [
        ({}, None),
        ({"MASTER_ADDR": "192.0.2.1"}, None),
        ({"MASTER_ADDR": "localhost"}, "127.0.0.1"),
        ({"MASTER_ADDR": "127.0.0.2"}, "127.0.0.2"),
        ({"MASTER_ADDR": "[::1]"}, "::1"),
        ({"LOCAL_WORLD_SIZE": "4"}, "127.0.0.1"),
    ],
)
def test_ranks_of_one_host_meet_on_loopback(change, loopback):
    assert Torchrun.read(BY_HAND | change).loopback == loopback
