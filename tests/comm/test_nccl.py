"""NCCL between processes, one for each rank. This file is also the program that they run."""

import hashlib
import json
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from grouphead.backends.selection import open_backend
from grouphead.comm.nccl import NcclCommunicator, new_unique_id
from grouphead.errors import DeviceError
from tests.comm.rounding import bits, rounded, sum_in_rounds, terms_of
from tests.emulator.installation import child_environment

NCCL_SETTINGS = {
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_DEBUG_FILE": "/dev/stderr",
}
SIZES = (1, 0, 1000, 300_001)


def values_of(rank, size):
    """Whole numbers, whose sum is the same in any order."""
    return np.random.default_rng([rank, size]).integers(-999, 999, size).astype(np.float32)


def digest(values):
    return float(values.astype(np.float64) @ np.arange(1, len(values) + 1))


def filled(backend, values):
    buffer = backend.allocate(len(values))
    backend.upload(buffer, values)
    return buffer


def reduce_buckets(backend, group):
    """Work is queued both just before each collective and just after the wait."""
    buffers = [filled(backend, values_of(group.rank, size)) for size in SIZES]
    backend.device.stream.synchronize()
    for buffer in buffers:
        buffer *= group.rank + 2
        group.all_reduce(buffer)
    group.wait()
    for buffer in buffers:
        buffer += 1
    return [digest(backend.download(buffer)) for buffer in buffers]


def expected_buckets(ranks):
    return [digest(sum((r + 2) * values_of(r, n) for r in range(ranks)) + 1) for n in SIZES]


def reduce_in_bfloat16(backend, group):
    """As `reduce_buckets`. They grow, and so does the buffer through which they pass."""
    buffers = [filled(backend, terms_of(group.rank, size)) for size in SIZES]
    backend.device.stream.synchronize()
    for buffer in buffers:
        buffer *= -1
        group.all_reduce_bfloat16(buffer)
    group.wait()
    for buffer in buffers:
        buffer *= -1
    return [fingerprint(backend.download(buffer)) for buffer in buffers]


def expected_in_bfloat16():
    """For two ranks, whose terms can be added in only one way."""
    terms = (rounded([terms_of(rank, size) for rank in (0, 1)]) for size in SIZES)
    return [fingerprint(sum_in_rounds(each, [2])) for each in terms]


@np.errstate(invalid="ignore")
def fingerprint(values):
    """Adding zero takes the sign off a zero."""
    return hashlib.sha256(bits(values + 0)).hexdigest()


def broadcast_a_slice(backend, group):
    buffer = filled(backend, np.arange(4, dtype=np.float32) + 10 * group.rank)
    group.broadcast(buffer[1:3])
    group.wait()
    return backend.download(buffer).tolist()


def drop_a_buffer_in_flight(backend, group):
    if group.rank:
        buffer = filled(backend, np.ones(2, np.float32))
        group.all_reduce(buffer)
        group.wait()
        return backend.download(buffer).tolist()
    group.all_reduce(filled(backend, np.ones(2, np.float32)))
    backend.download(backend.allocate(2))
    group.wait()
    return None


def forget_to_wait_for_compute(backend, group):
    group._stream.wait_event = lambda _event: None
    return reduce_buckets(backend, group)


def forget_to_wait_for_collectives(backend, group):
    group.wait = lambda: None
    return reduce_buckets(backend, group)


def run_rank(scenario, rank, size):
    if rank == 0:
        unique_id = new_unique_id()
        print(unique_id.hex(), flush=True)
    else:
        unique_id = bytes.fromhex(input())
    backend = open_backend("cuda")
    try:
        group = NcclCommunicator(backend, rank, size, unique_id)
    except DeviceError as error:
        return str(error)
    with backend.activate():
        result = globals()[scenario](backend, group)
        group.close()
    return result


def run(scenario, machine, gpus=None, *, own_host_ids=True):
    """Each rank's result. With its own host id, a rank may share its card with another."""
    gpus = (gpus or machine.gpus).split(",")
    # A cluster's mask says which cards are ours.
    if mask := machine.env.get("CUDA_VISIBLE_DEVICES"):
        gpus = [mask.split(",")[int(gpu)] for gpu in gpus]
    with ExitStack() as stack:
        ranks = []
        for rank, gpu in enumerate(gpus):
            env = machine.env | NCCL_SETTINGS | {"CUDA_VISIBLE_DEVICES": gpu}
            if own_host_ids and len(set(gpus)) < len(gpus):
                env["NCCL_HOSTID"] = f"rank-{rank}"
            command = [sys.executable, __file__, scenario.__name__, str(rank), str(len(gpus))]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            ranks.append(stack.enter_context(subprocess.Popen(command, env=env, **pipes)))
            stack.callback(ranks[-1].kill)
        unique_id = ranks[0].stdout.readline()
        for process in ranks[1:]:
            print(unique_id, end="", file=process.stdin, flush=True)
        results = [json.loads(process.stdout.readlines()[-1]) for process in ranks]
        assert [process.wait() for process in ranks] == [0] * len(ranks)
    return results


@pytest.mark.slow
def test_buckets_are_summed_in_order_with_compute(two_gpus):
    assert run(reduce_buckets, two_gpus) == [expected_buckets(2)] * 2


@pytest.mark.slow
def test_buckets_are_summed_in_bfloat16_in_order_with_compute(two_gpus):
    assert run(reduce_in_bfloat16, two_gpus) == [expected_in_bfloat16()] * 2


def test_broadcast_gives_rank_zeros_values(two_gpus):
    assert run(broadcast_a_slice, two_gpus) == [[0, 1, 2, 3], [10, 1, 2, 13]]


@pytest.mark.slow
def test_a_buffer_in_flight_is_kept_from_the_pool(two_gpus):
    assert run(drop_a_buffer_in_flight, two_gpus) == [None, [2, 2]]


def test_each_of_three_ranks_touches_only_its_own_gpu(emulated_gpus):
    machine = emulated_gpus(4)
    assert run(reduce_buckets, machine, "3,1,2") == [expected_buckets(3)] * 3
    assert sorted(map(sorted, machine.touched().values())) == [[1], [2], [3]]


@pytest.mark.slow
def test_two_ranks_share_a_card_only_under_different_host_ids(two_gpus):
    assert run(reduce_buckets, two_gpus, "0,0") == [expected_buckets(2)] * 2
    for rank, message in enumerate(run(reduce_buckets, two_gpus, "0,0", own_host_ids=False)):
        assert message.startswith(f"NCCL cannot join as rank {rank} of 2 (NCCL_ERROR_INVALID_USAGE")
        assert "NCCL_DEBUG=WARN" in message


@pytest.mark.parametrize("fault", [forget_to_wait_for_compute, forget_to_wait_for_collectives])
@pytest.mark.slow
def test_the_emulator_would_show_a_missing_event(emulated_gpus, fault):
    for result in run(fault, emulated_gpus(2)):
        assert result[-1] != expected_buckets(2)[-1]


@pytest.mark.nvidia
def test_the_real_nccl_makes_a_fresh_id_each_time():
    env = child_environment() | NCCL_SETTINGS
    program = (
        "from grouphead.comm.nccl import new_unique_id as new; print(new().hex(), new().hex())"
    )
    first, second = subprocess.check_output([sys.executable, "-c", program], env=env).split()
    assert len(first) == len(second) == 2 * 128
    assert first != second


if __name__ == "__main__":
    print(json.dumps(run_rank(sys.argv[1], *map(int, sys.argv[2:]))))
