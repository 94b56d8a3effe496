"""A net's memory goes back to the card when the net is dropped, whichever stream used it."""

import gc
import sys

import numpy as np
import pytest

import grouphead
from grouphead import Blob, Net
from grouphead.backends.base import collector_paused
from grouphead.backends.selection import open_backend
from grouphead.comm import nccl
from tests.nets import assert_close, inputs, layer, python, random
from tests.runtime.test_python_layers import PortableGain
from tests.training.jobs import write_job

X = random(64, 64)


class Hoards(PortableGain):
    def forward(self, bottom, top):
        super().forward(bottom, top)
        self.kept = 2 * bottom[0].device_data


def used_net(device):
    layers = [inputs(x=X.shape), python("y", Hoards), layer("z", "InnerProduct", num_output=4)]
    net = Net(layers, device=device)
    net.forward(x=X)
    return net


@pytest.fixture
def held(cuda_device):
    """Gives the bytes that the pool has taken from the card since the test began."""
    cupy = open_backend(cuda_device).xp
    card, pool = cupy.cuda.Device(int(cuda_device[-1])), cupy.get_default_memory_pool()

    def total():
        with card:
            return pool.total_bytes()

    gc.collect()
    with card:
        pool.free_all_blocks()
    before = total()
    return lambda: total() - before


def train(device, folder):
    solver = grouphead.Solver(grouphead.load_job(write_job(folder)), device=device)
    solver.step(4)
    return solver


def reduce(device, _):
    backend = open_backend(device)
    communicator = nccl.NcclCommunicator(backend, 0, 1, nccl.new_unique_id())
    with backend.activate():
        communicator.all_reduce(backend.allocate(1 << 16))
        communicator.wait()
    communicator.close()
    return communicator


@pytest.mark.parametrize(
    "make",
    [
        lambda device, _: used_net(device),
        lambda device, _: Blob(1 << 16, device=device).device_data,
        train,
        reduce,
    ],
    ids=["net", "blob's array", "solver with its staging", "communicator"],
)
@pytest.mark.slow
def test_a_collection_returns_all_of_it(cuda_device, held, make, tmp_path):
    made = [make(cuda_device, tmp_path)]
    assert held() > 0
    made.clear()
    gc.collect()
    assert held() <= 0


def test_a_net_that_is_moved_leaves_nothing_behind(cuda_device, held):
    net = used_net(cuda_device)
    one, expected = held(), net.forward()["z"]
    for _ in range(3):
        net = net.to(cuda_device)
        assert_close(net.forward()["z"], expected)
        gc.collect()
        assert held() < 1.5 * one
    net = net.to("cpu")
    gc.collect()
    assert held() <= 0


def test_blobs_that_come_and_go_do_not_pile_up_without_a_collection(cuda_device, held):
    with collector_paused():
        for _ in range(5):
            Blob(1 << 16, device=cuda_device).device_data  # noqa: B018
            assert held() <= 4 << 16


def test_an_array_that_outlives_its_net_stays_right_and_then_goes_back(cuda_device, held):
    kept = used_net(cuda_device).layer("y").kept
    gc.collect()
    assert_close(kept.get(), 2 * X)
    assert held() < 1 << 20
    del kept
    gc.collect()
    assert held() <= 0


def test_the_next_back_end_has_the_rest_of_a_block_that_an_old_array_pins(emulator):
    emulator.card_bytes = 1 << 20
    backend = open_backend("cuda:1")
    with backend.activate():
        backend.allocate(1 << 20, np.uint8)
        pin = backend.allocate(512, np.uint8)
    del backend
    backend = open_backend("cuda:1")
    with backend.activate():
        assert backend.capacity() == 1 << 20
        backend.allocate(backend.capacity() - pin.size, np.uint8)


def test_the_caches_of_live_nets_and_of_the_user_are_left_alone(emulator):
    import cupy

    live = open_backend("cuda:0")
    with live.activate():
        live.allocate(1024, np.uint8)
    cupy.empty(2048, np.uint8)
    used_net("cuda:0")
    gc.collect()
    assert emulator.cards[0].used_bytes == 1024 + 2048


def test_capacity_keeps_to_the_pools_limit(emulator):
    backend = open_backend("cuda:1")
    with backend.activate():
        backend.xp.get_default_memory_pool().set_limit(4096)
        assert backend.capacity() == 4096


def test_a_collection_that_starts_by_itself_frees_only_where_it_cannot_deadlock(emulator):
    with collector_paused():
        Blob(128, device="cuda:1").device_data  # noqa: B018
    kept = [[] for _ in range(3 * gc.get_threshold()[0])]
    assert kept
    assert emulator.cards[1].used_bytes == (0 if sys.version_info >= (3, 12) else 512)
