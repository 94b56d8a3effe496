"""Rounding on the host, and whole jobs whose gradients travel as bfloat16."""

import json

import numpy as np
import pytest
import safetensors.numpy

import grouphead
from grouphead.backends.selection import open_backend
from grouphead.comm import bfloat16
from grouphead.comm.base import SingleCommunicator
from grouphead.errors import InputError
from grouphead.formats.job_files import dump_job
from grouphead.spec.job import JobSpec
from grouphead.training.replica import Replica
from grouphead.training.step import Stepper
from tests import commands
from tests.comm.rounding import bits, rounded
from tests.nets import layer
from tests.training.jobs import CLASSIFIER, write_job

NARROW = "all_reduce_precision=bfloat16"

_JOB = """
net:
  layers:
    - {name: nothing, type: DummyData, shape: [1]}
    - {name: loss, type: Python, module: pull, layer: Pull, loss_weight: 1}
batch_size: 2
solver: {base_lr: 1, momentum: 0, max_iter: 3, display: 1}
resources: {workers: 2, threads: 1}
"""

_LAYER = """
import os
import numpy as np
import grouphead

class Pull(grouphead.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(40_000)
        top[0].reshape(1)

    def forward(self, bottom, top):
        top[0].data[...] = 1 + 2**-12

    def backward(self, top, propagate_down, bottom):
        random = np.random.default_rng([self.step, self.shard])
        self.blobs[0].diff[...] = random.normal(size=40_000)
        if (self.step, self.shard) == (1, 1) and "SPOIL" in os.environ:
            self.blobs[0].diff[7] = float(os.environ["SPOIL"])
"""


def test_rounding_is_that_of_ml_dtypes():
    upper = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    reals = (upper | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).ravel().view(np.float32)
    halves, back = np.empty(reals.size, np.uint16), np.empty_like(reals)
    bfloat16.narrow(halves, reals)
    bfloat16.widen(back, halves)
    np.testing.assert_array_equal(bits(back), bits(rounded(reals)))


def test_rows_are_added_in_float32():
    # Each 1 would be lost beside 256 in bfloat16.
    rows, total = np.empty(5, np.uint16), np.empty(1, np.float32)
    bfloat16.narrow(rows, np.float32([256, 1, 1, 1, 1]))
    bfloat16.add_rows(halves := np.empty(1, np.uint16), rows.reshape(5, 1))
    bfloat16.widen(total, halves)
    assert total == 260


class Marker(SingleCommunicator):
    """Adds 1 to each element that travels as float32, and 10 to each that is narrowed."""

    def all_reduce(self, buffer):
        buffer += 1

    def all_reduce_bfloat16(self, buffer):
        buffer += 10


@pytest.mark.parametrize(("changes", "mark"), [([], 1), ([NARROW], 10)])
def test_only_gradients_are_narrowed(changes, mark, tmp_path):
    first = layer("first", "InnerProduct", num_output=600)
    layers = [first, layer("norm", "BatchNorm"), first | {"name": "second"}, *CLASSIFIER[2:]]
    job = grouphead.load_job(write_job(tmp_path, layers, shard_size=8), changes)
    results = []
    for communicator in (SingleCommunicator(), Marker()):
        replica = Replica(job, open_backend("cpu"))
        results.append((Stepper(replica, communicator).step()().loss, replica.flat.diff))
    (loss, diff), (marked_loss, marked) = results
    statistics = replica.flat.statistics_end
    assert statistics > 0
    assert marked_loss == pytest.approx(loss + 1)
    expected = [1] * statistics + [mark] * (diff.size - statistics)
    np.testing.assert_allclose(marked - diff, expected, atol=1e-3)


def test_the_key_is_stored_and_sent_only_where_it_does_something(tmp_path):
    path = write_job(tmp_path)
    assert "all_reduce" not in dump_job(grouphead.load_job(path))
    for changes in ([], ["all_reduce_precision=float32"]):
        assert "all_reduce_precision" not in json.loads(grouphead.load_job(path, changes).to_wire())
    assert JobSpec.from_wire(grouphead.load_job(path, [NARROW]).to_wire()).narrows_gradients
    with pytest.raises(InputError, match=r"all_reduce_precision.*bfloat16"):
        grouphead.load_job(path, ["all_reduce_precision=float16"])


@pytest.fixture
def run(tmp_path):
    (tmp_path / "job.yaml").write_text(_JOB)
    (tmp_path / "pull.py").write_text(_LAYER)

    def run(*flags, env=None, code=0):
        words = "run", "job.yaml", "--out", "out", *flags
        done = commands.run_grouphead(*words, cwd=tmp_path, env=env)
        assert done.returncode == code, done.stderr
        return done.stderr

    return run


def gradient(step, shard):
    return np.float32(np.random.default_rng([step, shard]).normal(size=40_000))


def expected_weights(*roundings):
    """After a step for each way of rounding."""
    weights = np.zeros(40_000, np.float32)
    for step, each in enumerate(roundings):
        weights -= each(each(gradient(step, 0)) + each(gradient(step, 1))) / 2
    return weights


def weights_in(folder):
    (weights,) = safetensors.numpy.load_file(folder / "out/weights.safetensors").values()
    return weights


@pytest.mark.slow
def test_a_resume_gives_the_same_bits_and_says_if_the_key_has_changed(run, tmp_path):
    flags = "--device", "cpu", "--set"
    run(*flags, NARROW, "--set", "solver.max_iter=1")
    assert "inexact" not in run(*flags, NARROW, "--resume")
    np.testing.assert_array_equal(weights_in(tmp_path), expected_weights(*[rounded] * 3))
    said = run(*flags, "solver.max_iter=4", "--resume")
    assert "inexact, since the job has changed in all_reduce_precision" in said
    np.testing.assert_array_equal(
        weights_in(tmp_path), expected_weights(*[rounded] * 3, np.float32)
    )


@pytest.mark.slow
def test_gpus_round_gradients_and_not_losses(run, two_gpus, tmp_path):
    run("--gpus", two_gpus.gpus, "--set", NARROW, env=two_gpus.env)
    np.testing.assert_array_equal(weights_in(tmp_path), expected_weights(*[rounded] * 3))
    rows = map(json.loads, (tmp_path / "out/metrics.jsonl").read_text().splitlines())
    assert [row["loss"] for row in rows] == pytest.approx([1 + 2**-12] * 3, abs=1e-5)
    log = (tmp_path / "out/logs/rank-1.log").read_text()
    assert any(f"NCCL connects rank 1 of 2 through {x}" in log for x in ("P2P", "SHM", "NET/"))


@pytest.mark.slow
def test_one_worker_rounds_nothing(run, tmp_path):
    run("--device", "cpu", "--workers", "1", "--set", NARROW, "--set", "solver.max_iter=1")
    np.testing.assert_array_equal(weights_in(tmp_path), -gradient(0, 0))


@pytest.mark.slow
def test_a_gradient_that_is_not_finite_still_stops_the_run(run):
    said = run("--device", "cpu", "--set", NARROW, env={"SPOIL": "nan"}, code=1)
    assert "step 2" in said
    assert "NaN" in said
