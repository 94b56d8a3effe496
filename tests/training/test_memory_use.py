import re
import tracemalloc

import pytest

import grouphead
from grouphead.backends.reference import backend as reference
from grouphead.backends.selection import open_backend
from grouphead.comm.base import SingleCommunicator
from grouphead.training.memory_use import memory_use
from grouphead.training.replica import Replica
from grouphead.training.step import Stepper
from tests.nets import layer
from tests.training.jobs import CLASSIFIER, samples, write_job


def image_job(folder, shard_size=48, **fields):
    layers = []
    for n in range(4):
        layers += [layer(f"conv{n}", "Convolution", num_output=16, kernel_size=1)]
        layers += [layer(f"norm{n}", "BatchNorm"), layer(f"relu{n}", "ReLU")]
    layers += [layer("pool", "Pooling", pool="AVE", global_pooling=True), *CLASSIFIER[2:]]
    data = samples(48, (1, 32, 32))
    job = write_job(folder, layers, data, batch_size=48, shard_size=shard_size, **fields)
    return grouphead.load_job(job)


def test_the_plan_is_what_a_step_holds_and_low_memory_holds_less(tmp_path):
    held = {}
    for memory in ("normal", "low"):
        job = image_job(tmp_path, memory=memory)
        replica = Replica(job, open_backend("reference"))
        planned = memory_use(replica)
        stepper = Stepper(replica, SingleCommunicator())
        tracemalloc.start()
        try:
            stepper.step()()
            held[memory], _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert held[memory] == pytest.approx(planned["activations"] + planned["blobs"], rel=0.05)
    assert held["low"] < 0.8 * held["normal"]


def test_a_job_that_cannot_fit_is_given_a_shard_size_that_does(tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "memory_capacity", lambda: 12 << 20)
    with pytest.raises(grouphead.InputError, match="at shard_size 48 a worker needs") as refusal:
        grouphead.check_job(image_job(tmp_path), device="cpu")
    size = int(re.search(r"set shard_size to (\d+)", str(refusal.value))[1])
    assert 8 <= size < 48
    assert sum(grouphead.check_job(image_job(tmp_path, size)).memory.values()) < 12 << 20


def wide_job(folder, **fields):
    """Its samples take 16 KiB each, and one label is ignored."""
    layers = [layer("relu", "ReLU"), *CLASSIFIER[2:3], CLASSIFIER[3] | {"ignore_label": 1}]
    data = samples(48, (4096,))
    return grouphead.load_job(write_job(folder, layers, data, batch_size=48, **fields))


@pytest.mark.parametrize(
    ("fields", "rows"),
    [
        ({"shard_size": 4, "normalize_over": "batch"}, 48),
        ({"shard_size": 4, "normalize_over": "batch", "resources": {"workers": 2}}, 24),
        ({"shard_size": 4}, 0),
        ({"shard_size": None, "resources": {"workers": 2}}, 0),
    ],
)
def test_the_samples_that_are_kept_to_be_counted_are_in_the_plan(fields, rows, tmp_path):
    replica = Replica(wide_job(tmp_path, **fields), open_backend("cpu"))
    assert memory_use(replica).get("counting", 0) == rows * 4097 * 4


@pytest.mark.parametrize(
    ("precision", "workers", "copies"), [("bfloat16", 2, 2), ("bfloat16", 1, 0), ("float32", 2, 0)]
)
def test_the_buffer_for_narrowed_gradients_is_in_the_plan(precision, workers, copies, tmp_path):
    job = wide_job(tmp_path, all_reduce_precision=precision, resources={"workers": workers})
    use = memory_use(Replica(job, open_backend("cpu")))
    # So small a net is one bucket.
    assert use.get("all_reduce", 0) == copies * use["gradients"] // 2


def test_the_advice_keeps_a_jobs_meaning_and_leaves_room_for_counting(tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "memory_capacity", lambda: 1500 << 10)
    with pytest.raises(grouphead.InputError) as refusal:
        grouphead.check_job(wide_job(tmp_path, shard_size=None), device="cpu")
    size = re.search(r"set shard_size to (\d+) and normalize_over to batch", str(refusal.value))[1]
    advised = wide_job(tmp_path, shard_size=int(size), normalize_over="batch")
    assert grouphead.check_job(advised, device="cpu").memory["counting"]
