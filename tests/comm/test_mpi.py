"""Real MPI ranks, started through the agent's PMI server."""

import asyncio
import fnmatch
import json
import os
import socket
import sys

import numpy as np
import pytest

from grouphead.host.pmi import MpiWorld, PmiServer
from tests import commands
from tests.comm.rounding import bits, rounded, sum_in_rounds, terms_of

_PROLOGUE = """
import json, os, sys, threading
import numpy as np
from grouphead.comm.mpi import MpiCommunicator
group = MpiCommunicator()
"""

# Small and large, so that both paths run, and each behind the other.
_SIZES = (1, 300_001, 0, 7, 50_000, 3)

_SUMS = f"""
results = []
for repeat in range(4):
    random = np.random.default_rng(group.rank)
    buffers = [random.normal(size=size).astype("float32") for size in {_SIZES}]
    for buffer in buffers:
        group.all_reduce(buffer)
    group.wait()
    results.append(np.concatenate(buffers))
np.save(f"rank-{{group.rank}}.npy", results)
group.close()
"""


def run_ranks(host_sizes, program, folder):
    """Gives the first host's world, each rank's output, and the keys that passed between ranks."""
    worlds = [world for count in host_sizes for world in [MpiWorld(host_sizes)] * count]
    size, barrier, relayed = len(worlds), asyncio.Barrier(len(worlds)), {}

    async def run(rank):
        world = worlds[rank]

        async def exchange(number, keys):
            relayed.update(keys)
            await barrier.wait()
            return relayed

        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", _PROLOGUE + program),
                env=commands.environment(world.environment(rank, theirs.fileno())),
                pass_fds=[theirs.fileno()],
                cwd=folder,
                stdout=asyncio.subprocess.PIPE,
            )
        try:
            await PmiServer(world, exchange).serve(ours)
            output, _ = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
        assert process.returncode == 0
        return output.decode()

    async def run_all():
        async with asyncio.timeout(commands.TIMEOUT):
            return await asyncio.gather(*map(run, range(size)))

    return worlds[0], asyncio.run(run_all()), relayed


@pytest.mark.parametrize("placements", [[[2], [1, 1]], [[3], [1, 2]], [[4], [3, 1]]], ids=str)
@pytest.mark.slow
def test_sums_are_right_and_the_same_bits_on_each_rank_each_time_on_any_hosts(tmp_path, placements):
    size, results = sum(placements[0]), []
    for host_sizes in placements:
        _, _, relayed = run_ranks(host_sizes, _SUMS, tmp_path)
        results.extend(np.concatenate([np.load(tmp_path / f"rank-{r}.npy") for r in range(size)]))
    assert relayed
    expected = np.zeros(sum(_SIZES))
    for rank in range(size):
        random = np.random.default_rng(rank)
        expected += np.concatenate([random.normal(size=count) for count in _SIZES])
    np.testing.assert_allclose(results[0], expected, rtol=0, atol=2e-6)
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("placements", "factors"), [([[4], [3, 1]], [2, 2]), ([[3, 3]], [2, 3])], ids=str
)
def test_sums_in_bfloat16_are_the_same_bits_on_each_rank_on_any_hosts(
    tmp_path, placements, factors
):
    size = sum(placements[0])
    for rank in range(size):
        np.savez(tmp_path / f"terms-{rank}.npz", *(terms_of(rank, count) for count in _SIZES))
    program = """
buffers = list(np.load(f"terms-{group.rank}.npz").values())
for buffer in buffers:
    group.all_reduce_bfloat16(buffer)
group.wait()
np.save(f"rank-{group.rank}.npy", np.concatenate(buffers))
group.close()
"""
    terms = [np.concatenate([terms_of(rank, count) for count in _SIZES]) for rank in range(size)]
    expected = bits(sum_in_rounds(rounded(terms), factors))
    for host_sizes in placements:
        run_ranks(host_sizes, program, tmp_path)
        for rank in range(size):
            np.testing.assert_array_equal(bits(np.load(tmp_path / f"rank-{rank}.npy")), expected)


def test_collectives_keep_their_order(tmp_path):
    program = """
values = np.full(100_000, group.rank + 2, "float32")
group.broadcast(values[:2])
group.all_reduce(values)
group.broadcast(values)
group.all_reduce(values[1:3])
group.wait()
print(values[:4].tolist())
group.close()
"""
    _, outputs, _ = run_ranks([2], program, tmp_path)
    assert [json.loads(output) for output in outputs] == [[4, 8, 10, 5]] * 2


def test_a_large_buffer_is_reduced_while_the_caller_does_something_else(tmp_path):
    # Rank 1 can finish only if rank 0's collective advances while rank 0 is blocked elsewhere.
    program = """
values = np.ones(1_000_000, "float32")
group.all_reduce(values)
if group.rank == 0:
    open("done").close()
group.wait()
if group.rank == 1:
    open("done", "w").close()
print(values.min(), values.max())
group.close()
"""
    os.mkfifo(tmp_path / "done")
    assert run_ranks([2], program, tmp_path)[1] == ["2.0 2.0\n"] * 2


def test_the_worlds_pattern_matches_all_the_shared_memory_that_mpi_uses(tmp_path):
    program = """
for size in [1, 100_000] * 20:
    group.all_reduce(np.ones(size, "float32"))
    group.broadcast(np.ones(size, "float32"))
    group.wait()
print(*(line.split()[5] for line in open("/proc/self/maps") if " /dev/shm/" in line))
group.close()
"""
    world, outputs, _ = run_ranks([2], program, tmp_path)
    used = " ".join(outputs).split()
    assert used
    assert fnmatch.filter(used, world.shared_memory) == used


def test_ranks_that_have_joined_have_no_files_in_shared_memory_to_leave(tmp_path):
    program = """
import os
names = [line.split()[5] for line in open("/proc/self/maps") if " /dev/shm/" in line]
print(bool(names), any(map(os.path.exists, names)))
group.close()
"""
    assert run_ranks([2], program, tmp_path)[1] == ["True False\n"] * 2


def test_a_layer_may_ask_for_the_size_of_the_universe(tmp_path):
    program = "from mpi4py import MPI; print(MPI.COMM_WORLD.Get_attr(MPI.UNIVERSE_SIZE))"
    assert run_ranks([2], f"{program}; group.close()", tmp_path)[1] == ["2\n"] * 2


@pytest.mark.parametrize(("hosts", "neighbours"), [(126, 1), (127, 2)])
def test_host_names_stand_in_for_a_mapping_that_mpich_would_cut_off(
    tmp_path, monkeypatch, hosts, neighbours
):
    # The mapping puts the two ranks apart, and their host's name puts them together.
    monkeypatch.setattr(MpiWorld, "mapping", f"(vector,(0,1,1){',(1,1,1)' * (hosts - 1)})")
    program = "from mpi4py import MPI; print(MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size)"
    assert run_ranks([2], f"{program}; group.close()", tmp_path)[1] == [f"{neighbours}\n"] * 2
