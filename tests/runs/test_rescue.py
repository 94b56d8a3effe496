"""A run saves before it fails, and after the repair ends where an unbroken run does."""

import json
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from grouphead import InputError, LayerError, Solver, TrainingError
from grouphead.comm.base import SingleCommunicator
from grouphead.runs import rescue
from tests.commands import run_grouphead
from tests.nets import layer
from tests.runs.test_saving import published
from tests.training.jobs import CLASSIFIER, metrics, samples, user_layer, write_job
from tests.training.runs import run, without_times

LAYERS = """
import os
import grouphead

class Fragile(grouphead.Layer):
    '''Fails where the file of its param_str says, if there is one.'''
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)
    def forward(self, bottom, top):
        self.check("forward")
        top[0].data[...] = bottom[0].data
    def backward(self, top, propagate_down, bottom):
        self.check("backward")
        bottom[0].diff[...] = top[0].diff
    def check(self, hook):
        if os.path.exists(self.param_str):
            with open(self.param_str) as file:
                if file.read() == f"{int(self.phase)} {hook} {self.step} {self.shard}":
                    raise ValueError("no such sample")

class Counts(Fragile):
    passes = 0
    def forward(self, bottom, top):
        self.passes += 1
        super().forward(bottom, top)
        top[0].data[...] += self.passes / 100
    def state_dict(self):
        return {"passes": self.passes}
    def load_state_dict(self, state):
        self.passes = state["passes"]
"""


def fragile_job(folder, kind, fault, shard_size=2):
    (folder / "fragile_layers.py").write_text(LAYERS)
    (folder / "fault").write_text(fault)
    odd = layer("odd", "Python", module="fragile_layers", layer=kind, param_str=f"{folder}/fault")
    layers = [CLASSIFIER[0], layer("norm", "BatchNorm"), odd, *CLASSIFIER[1:]]
    layers[-1] = layers[-1] | {"ignore_label": 2}
    net, solver = {"layers": layers, "python_path": [str(folder)]}, {"max_iter": 7}
    solver |= {"test_interval": 3, "average_loss": 2}
    return write_job(folder, test=samples(8), solver=solver, net=net, shard_size=shard_size)


def assert_alike(out, whole):
    assert (out / "weights.safetensors").read_bytes() == (
        whole / "weights.safetensors"
    ).read_bytes()
    for phase in ("train", "test"):
        assert without_times(metrics(out, phase)) == without_times(metrics(whole, phase))


@pytest.mark.parametrize("fault", ["0 forward 3 0", "0 backward 3 3", "1 forward 3 2"])
@pytest.mark.slow
def test_a_layer_with_state_is_saved_as_it_was_before_the_pass(fault, device, tmp_path, caplog):
    job, out = fragile_job(tmp_path, "Counts", fault), tmp_path / "out"
    with pytest.raises(LayerError, match="no such sample"):
        run(job, out, device)
    assert published(out) == [3]
    assert "saved at step 3" in caplog.text
    assert "Stopped after 3 of 7 steps" in (out / "report.html").read_text()
    (tmp_path / "fault").unlink()
    run(job, out, device, resume=True)
    run(job, tmp_path / "whole", device)
    assert_alike(out, tmp_path / "whole")


def test_state_that_was_too_slow_to_copy_is_never_saved_from_halfway(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(rescue, "_FREE_SECONDS", -1000)
    with pytest.raises(LayerError):
        run(fragile_job(tmp_path, "Counts", "0 forward 4 1"), tmp_path / "out")
    assert "could not be saved at step 4" in caplog.text
    assert published(tmp_path / "out") == []


@pytest.mark.parametrize("name", ["data", "label"])
@pytest.mark.slow
def test_a_sample_that_is_not_finite_costs_no_step(name, device, tmp_path):
    arrays = {key: values.astype(np.float32) for key, values in samples(64).items()}
    source = {"bottom": [], "top": ["data", "label"], "param_str": str(tmp_path / "train.npz")}
    layers = [user_layer("feed", "SavedCursor", **source), *CLASSIFIER]
    run(write_job(tmp_path, layers, arrays, data={}), tmp_path / "whole", device)
    spoilt = arrays | {name: arrays[name].copy()}
    spoilt[name][43] = np.nan
    with pytest.raises(TrainingError, match="the first NaN"):
        run(write_job(tmp_path, layers, spoilt, data={}), tmp_path / "out", device)
    assert published(tmp_path / "out") == [5]
    run(write_job(tmp_path, layers, arrays, data={}), tmp_path / "out", device, resume=True)
    assert_alike(tmp_path / "out", tmp_path / "whole")


def test_a_run_that_diverges_does_not_bury_its_last_good_checkpoint(tmp_path):
    layers = [CLASSIFIER[0], layer("loss", "EuclideanLoss", bottom=["hidden", "label"])]
    arrays = samples() | {"label": np.ones((21, 5))}
    job = write_job(tmp_path, layers, arrays, solver={"base_lr": 1e4, "max_iter": 50})
    with pytest.raises(TrainingError, match="lower base_lr"):
        run(job, tmp_path / "out")
    assert metrics(tmp_path / "out", "train")
    assert published(tmp_path / "out") == []


def test_an_error_does_not_wait_for_ever_for_the_other_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr(rescue, "_PATIENCE_SECONDS", 0)
    replica, told = Solver(write_job(tmp_path), device="cpu")._replica, threading.Event()
    hook = rescue.Rescue(replica, SingleCommunicator(), print, lambda _: told.set())
    assert not hook.holds_back(InputError("in the first step"))
    replica.step = 1
    assert not hook.holds_back(MemoryError())
    assert hook.holds_back(InputError("in the second"))
    assert told.wait(60)


def on_two_workers(job, out, *flags, env=None):
    words = "run", job, "--out", job.parent / out, "--workers", 2, "--json", *flags
    done = run_grouphead(*words, env=env)
    return SimpleNamespace(code=done.returncode, said=done.stderr, **json.loads(done.stdout))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "rank", "shard_size"),
    [
        ("0 forward 3 1", 0, 2),
        ("0 backward 3 3", 1, 2),
        ("1 forward 3 2", 1, 2),
        # With no shard_size, the workers also exchange their counts of labels within the pass.
        ("0 forward 3 1", 1, None),
        ("0 backward 3 0", 0, None),
    ],
)
def test_all_workers_save_when_one_fails(fault, rank, shard_size, tmp_path):
    job = fragile_job(tmp_path, "Fragile", fault, shard_size)
    failed = on_two_workers(job, "out")
    assert (failed.code, failed.failure["rank"], failed.failure["layer"]) == (1, rank, "odd")
    assert failed.said.count("saved at step 3") == 1
    assert published(tmp_path / "out") == [3]
    (tmp_path / "fault").unlink()
    assert on_two_workers(job, "out", "--resume").code == on_two_workers(job, "whole").code == 0
    assert_alike(tmp_path / "out", tmp_path / "whole")


@pytest.mark.slow
def test_gpus_save_a_step_whose_takeover_the_failing_one_was_queued_behind(two_gpus, tmp_path):
    def start(out, *flags):
        return on_two_workers(job, out, "--gpus", two_gpus.gpus, *flags, env=two_gpus.env)

    job = fragile_job(tmp_path, "Fragile", "", shard_size=None)
    assert start("whole").code == 0
    shutil.copytree(tmp_path / "whole", tmp_path / "out")
    (tmp_path / "fault").write_text("0 backward 1 1")
    assert start("out", "--overwrite").failure["rank"] == 1
    assert published(tmp_path / "out") == [1]
    assert not (tmp_path / "out/weights.safetensors").exists()
    (tmp_path / "fault").unlink()
    assert start("out", "--resume").code == 0
    assert_alike(tmp_path / "out", tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["shard", "batch"])
def test_a_truncated_image_costs_no_step(scope, tmp_path):
    """With `batch`, it is met in the pass that counts the labels, ahead of their exchange."""
    random = np.random.default_rng(0)
    for number in range(64):
        (folder := tmp_path / "photos" / str(number // 32)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 255, (16, 16, 3), "u1")).save(
            folder / f"{number:02}.jpg"
        )
    source = {"format": "image_folder", "path": "photos", "shuffle": False}
    layers = [*CLASSIFIER[:-1], CLASSIFIER[-1] | {"ignore_label": 2}]
    data = {"train": source | {"transform": {"scale": 0.004}}}
    job = write_job(tmp_path, layers, data=data, normalize_over=scope)
    sound = (path := tmp_path / "photos/1/46.jpg").read_bytes()
    path.write_bytes(sound[:700])
    failed = on_two_workers(job, "out")
    assert (failed.code, failed.failure["rank"]) == (2, 1)
    assert "46.jpg" in failed.error
    assert published(tmp_path / "out") == [5]
    path.write_bytes(sound)
    assert on_two_workers(job, "out", "--resume").code == on_two_workers(job, "whole").code == 0
    assert_alike(tmp_path / "out", tmp_path / "whole")
