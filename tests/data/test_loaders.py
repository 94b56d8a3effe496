"""Prefetcher processes give the very samples of a plain read, fail clearly, and leave nothing."""

import gc
import os
import select
import signal
import subprocess
import sys
import threading
from collections import Counter

import numpy as np
import psutil
import pytest

import grouphead
from grouphead.backends.selection import open_backend
from grouphead.data.batches import Epochs, OnePass, Turn
from grouphead.data.loaders import LoaderReader
from grouphead.data.reading import open_reader, reading_advice
from grouphead.data.sources.opening import open_source
from grouphead.errors import InputError, TrainingError
from grouphead.runtime.input.prefetcher import Prefetcher
from grouphead.runtime.slot import Slot
from grouphead.spec.data import PythonSource
from grouphead.spec.job import CORES_VARIABLE
from tests.data.files import WHERE, datum, encoded, lmdb_layer, opened, pixels, write_lmdb
from tests.data.test_reading_ahead import loading
from tests.emulator.installation import child_environment

TRANSFORM = {"resize": 12, "crop_size": 9, "mirror": True, "mean_value": [1, 2, 3], "scale": 0.5}


def loader_processes(parent=None):
    children = psutil.Process(parent).children()
    running = [each for each in children if each.status() != psutil.STATUS_ZOMBIE]
    return [each for each in running if "grouphead.data.loader_program" in each.cmdline()]


@pytest.fixture(autouse=True)
def no_loaders_of_other_tests():
    if loader_processes():
        gc.collect()


@pytest.fixture
def photos(tmp_path):
    """Eleven JPEG files of as many sizes, in three classes."""
    for index in range(11):
        (folder := tmp_path / "photos" / "abc"[index % 3]).mkdir(parents=True, exist_ok=True)
        image = pixels(20 + index, 40 - 2 * index, 3, seed=index)
        (folder / f"é{index}.jpg").write_bytes(encoded(image, "JPEG"))
    return tmp_path / "photos"


def steps(count):
    return [Turn(step, 0, 1) for step in range(count)]


@pytest.mark.slow
def test_any_turns_give_the_very_values_of_a_plain_read(photos, backend):
    augment = ["random_resized_crop"]
    source = opened("image_folder", photos, transform=TRANSFORM, augment=augment, loaders=2)
    shards = Epochs(source, 3, 5, shuffle=True)
    in_order = [Turn(step, shard, 4) for step in range(6) for shard in (2, 3)]
    turns = [*in_order, in_order[1], in_order[1], Turn(9, 0, 1), *in_order[4:]]
    load = loading(shards, backend)
    np.testing.assert_equal(load(turns, range(2, 4)), list(map(shards, turns)))
    assert len(loader_processes()) == 2


def test_a_list_with_a_mean_image_and_a_short_or_empty_shard(photos, cuda_device, monkeypatch):
    names = sorted(path.relative_to(photos) for path in photos.glob("*/*"))
    (photos / "list.txt").write_text("".join(f"{name} {n}\n" for n, name in enumerate(names)))
    np.save(photos / "mean.npy", pixels(3, 10, 12) / 3)
    monkeypatch.chdir(photos)
    transform = {"resize": [10, 12], "crop_size": 7, "mean_file": "mean.npy", "antialias": False}
    source = opened("image_list", "list.txt", transform=transform, loaders=1)
    monkeypatch.chdir(photos / "a")
    shards, turns = OnePass(source, 0, 8), [Turn(s, k, 3) for s in (0, 7) for k in range(3)]
    got = loading(shards, open_backend(cuda_device))(turns)
    np.testing.assert_equal(got, list(map(shards, turns)))
    assert [each["label"].tolist() for each in got[1:3]] == [[8, 9, 10], []]


@pytest.mark.parametrize("device", ["cpu", "emulated"], indirect=True)
def test_floats_among_bytes_lose_nothing(tmp_path, backend):
    images = [pixels(2, 3, 3, seed=n) if n != 4 else pixels(2, 3, 3) / 7 for n in range(8)]
    source = opened("lmdb", write_lmdb(tmp_path, map(datum, images)), loaders=1)
    got = loading(Epochs(source, 0, 2, shuffle=False), backend)(steps(12))
    np.testing.assert_array_equal(
        np.concatenate([each["data"] for each in got]), np.float32(images * 3)
    )


def test_a_bad_sample_gives_its_own_error_in_its_own_turn(photos):
    damaged = photos / "b" / "é1.jpg"
    damaged.write_bytes(damaged.read_bytes()[:-200])
    source = opened("image_folder", photos, transform=TRANSFORM, loaders=1)
    shards = Epochs(source, 0, 2, shuffle=False)
    load = loading(shards, open_backend("cpu"))
    load(steps(2))
    with pytest.raises(InputError, match=r"é1.jpg\" is truncated") as plain:
        shards(Turn(2, 0, 1))
    with pytest.raises(InputError) as caught:
        load([Turn(2, 0, 1)])
    assert (str(caught.value), caught.value.where) == (str(plain.value), plain.value.where)
    assert load([Turn(3, 0, 1)])[0]["label"].tolist() == [1, 1]


def test_files_that_come_after_the_start_change_nothing(photos):
    source = opened("image_folder", photos, transform=TRANSFORM, loaders=1)
    (photos / "a" / "0.jpg").write_bytes(encoded(pixels(20, 20, 3), "JPEG"))
    shards = Epochs(source, 0, 11, shuffle=False)
    np.testing.assert_equal(loading(shards, open_backend("cpu"))(steps(1)), [shards(Turn(0, 0, 1))])


def test_a_database_that_was_replaced_is_refused(tmp_path):
    source = opened("lmdb", write_lmdb(tmp_path / "a", [datum(pixels(1, 2, 2))] * 3), loaders=1)
    other = write_lmdb(tmp_path / "b", [datum(pixels(1, 2, 2))] * 4)
    (other / "data.mdb").replace(tmp_path / "a" / "data.mdb")
    with pytest.raises(InputError, match=r"changed since it was opened, from 3 samples .* to 4"):
        loading(Epochs(source, 0, 2, shuffle=False), open_backend("cpu"))(steps(1))


MODULE = """
import os, random, signal, threading
import numpy as np
class Samples:
    def __init__(self):
        self.order = np.random.permutation(40)
    def __len__(self):
        return 40
    def sample(self, index, rng):
        return {}
"""


@pytest.fixture
def returning(tmp_path):
    def make(expression, loaders=1):
        (tmp_path / "mine.py").write_text(MODULE.format(expression))
        names = {"module": "mine", "source": "Samples", "python_path": str(tmp_path)}
        source = open_source(PythonSource(format="python", loaders=loaders, **names), WHERE)
        return source, loading(Epochs(source, 0, 4, shuffle=False), open_backend("cpu"))

    return make


def test_a_python_sources_draws_neither_repeat_nor_depend_on_the_loaders(returning):
    draws = "[rng.random(), random.random(), np.random.rand()], self.order[index]"
    np.random.seed(5)
    one, two = (returning(draws, loaders)[1](steps(10)) for loaders in (1, 2))
    assert np.random.rand() == np.random.RandomState(5).rand()
    np.testing.assert_equal(one, two)
    assert len(np.unique([each["data"] for each in two])) == 40 * 3
    assert sorted(np.concatenate([each["label"] for each in two])) == list(range(40))


def test_a_python_source_that_differs_between_processes_is_refused(returning):
    with pytest.raises(InputError, match="other samples in a loader process than in the worker"):
        returning("index, os.getpid()")[1](steps(1))


def test_a_python_sources_faults_are_named_as_in_the_worker(returning, tmp_path):
    source, load = returning("1 / (index - 9), index")
    source.check_labels("label", 5, None)
    with pytest.raises(InputError, match=r"^job.yaml:9: .* the sample at index 5 has label 5"):
        load(steps(2))
    with pytest.raises(TrainingError, match=f"index 9: {tmp_path}/mine.py:10: ZeroDivisionError"):
        load([Turn(2, 0, 1)])


def test_a_loader_that_crashes_is_named_with_its_samples_and_all_end(returning):
    _, load = returning("index == 7 and os.kill(os.getpid(), signal.SIGSEGV) or 0, index", 2)
    load(steps(1))
    with pytest.raises(TrainingError) as caught:
        load([Turn(1, 0, 1)])
    assert "killed by signal 11 (Segmentation fault)" in str(caught.value)
    assert "while it had the samples at indices 6, 7;" in str(caught.value)
    assert not loader_processes()


def test_after_a_loader_is_killed_the_same_turn_can_be_tried_again(photos, cuda_device):
    source = opened("image_folder", photos, transform=TRANSFORM, loaders=1)
    shards = Epochs(source, 0, 3, shuffle=True)
    load = loading(shards, open_backend(cuda_device))
    load(steps(5))
    (loader,) = loader_processes()
    loader.kill()
    with pytest.raises(TrainingError, match=rf"\(pid {loader.pid}\) was killed by SIGKILL.*memory"):
        load([Turn(20, 0, 1)])
    np.testing.assert_equal(load(steps(6)), list(map(shards, steps(6))))


def test_loaders_bear_signals_outlast_a_thread_and_end_with_their_net(tmp_path):
    net = grouphead.Net([lmdb_layer(tmp_path, loaders=2)], device="cpu")
    assert not loader_processes()
    thread = threading.Thread(target=net.forward)
    thread.start()
    thread.join()
    loaders = loader_processes()
    for loader, number in zip(loaders, (signal.SIGINT, signal.SIGTERM), strict=True):
        loader.send_signal(number)
    assert [net.forward()["label"][0] for _ in range(5)] == [4, 8, 2, 6, 0]
    assert loader_processes() == loaders
    del net, thread
    gc.collect()
    assert not any(each.is_running() for each in loaders)


FORKS = """
import os, signal, sys, grouphead
net = grouphead.Net([{layer}], device="reference")
net.forward()
if not os.fork():
    print(*[net.forward()["label"][0] for _ in range(4)], flush=True)
    sys.exit()
os.wait()
print(*[net.forward()["label"][0] for _ in range(3)], flush=True)
signal.pause()
"""


@pytest.mark.slow
def test_a_fork_has_loaders_of_its_own_and_a_stuck_one_dies_with_a_killed_worker(tmp_path):
    command = [sys.executable, "-c", FORKS.format(layer=lmdb_layer(tmp_path, loaders=1))]
    with subprocess.Popen(command, env=child_environment(), stdout=subprocess.PIPE) as worker:
        try:
            lines = [worker.stdout.readline() for _ in range(2)]
            (loader,) = loader_processes(worker.pid)
            loader.suspend()
            ended = os.pidfd_open(loader.pid)
        finally:
            worker.kill()
    assert lines == [b"4.0 8.0 2.0 6.0\n", b"4.0 8.0 2.0\n"]
    assert select.select([ended], [], [], 60)[0]
    os.close(ended)


def test_a_steady_step_sends_the_loaders_own_memory_pinned(photos, emulator, monkeypatch):
    import cupy

    source = opened("image_folder", photos, transform=TRANSFORM, loaders=1)
    backend, sent, pinned = open_backend("cuda:1"), [], Counter()
    slots = {blob: Slot.new(backend) for blob in source.shapes}

    def watch(owner, name, note):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: (note(*given), original(*given))[1])

    watch(cupy.cuda.runtime, "hostRegister", lambda address, *_: pinned.update([address]))
    watch(cupy.cuda.runtime, "hostUnregister", lambda address: pinned.subtract([address]))
    with backend.activate():
        loader = Prefetcher(Epochs(source, 0, 8, True), slots, backend)
        loader.load(Turn(0, 0, 1), None)
        emulator.calls.clear()
        watch(cupy.ndarray, "set", lambda _, host, stream: sent.append(host))
        for turn in steps(12)[1:]:
            loader.load(turn, None)
    assert not emulator.calls["allocation"]
    assert {host.ctypes.data for host in sent} == set(pinned)
    assert max(host.nbytes for host in sent) <= 8 * (3 * 9 * 9 + 4) + 64
    assert set(pinned.values()) == {1}
    del loader
    gc.collect()
    assert set(pinned.values()) == {0}


def test_memory_that_cannot_be_pinned_is_only_slower(photos, emulator, monkeypatch, caplog):
    import cupy

    def refuse(*_):
        raise cupy.cuda.runtime.CUDARuntimeError(1)

    monkeypatch.setattr(cupy.cuda.runtime, "hostRegister", refuse)
    shards = Epochs(opened("image_folder", photos, transform=TRANSFORM, loaders=1), 0, 3, True)
    got = loading(shards, open_backend("cuda:1"))(steps(7))
    np.testing.assert_equal(got, list(map(shards, steps(7))))
    assert caplog.text.count("the loaders' memory cannot be pinned") == 1


def test_loaders_are_the_default_only_where_they_pay(photos, tmp_path, monkeypatch):
    monkeypatch.setenv(CORES_VARIABLE, "12")

    def chosen(source, size=64):
        readers = [open_reader(Epochs(source, 0, size, True), gpu, 4) for gpu in (False, True)]
        return [each.count if isinstance(each, LoaderReader) else None for each in readers]

    def folder(side, **settings):
        return opened("image_folder", photos, transform={"resize": [side, side]}, **settings)

    assert chosen(folder(500)) == [8, 12]
    assert chosen(folder(500), size=2) == [4, 4]
    assert chosen(folder(9, loaders=3)) == [3, 3]
    small = opened("lmdb", write_lmdb(tmp_path / "small", [datum(pixels(3, 32, 32))] * 2000))
    for source in (folder(9), folder(500, threads=4), folder(500, loaders=0), small):
        assert chosen(source) == [None, None]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"threads": 4}, "set loaders: 12 in place of threads, or set antialias: false"),
        ({"loaders": 2}, "raise loaders from 2 to 12, or set antialias: false"),
        (
            {"loaders": 12},
            "give each worker more than its 12 core(s), or raise loaders to 24 if they wait for a "
            "disk or a network, or set antialias: false",
        ),
    ],
)
def test_the_advice_suits_the_settings(photos, monkeypatch, settings, advice):
    monkeypatch.setenv(CORES_VARIABLE, "12")
    shards = Epochs(opened("image_folder", photos, transform=TRANSFORM, **settings), 0, 64, True)
    assert reading_advice(shards, open_reader(shards, True, 4)).startswith(advice)
