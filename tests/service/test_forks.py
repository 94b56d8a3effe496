"""A fork's prototxt, with users' classes for its missing types, on several workers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load

import grouphead
from grouphead.formats.job_files import dump_job
from grouphead.training.preparation import preflight
from tests.nets import assert_close, random
from tests.training.jobs import weights_of
from tests.training.runs import run

_MODULE = """import caffe, grouphead
class Squash(grouphead.TracedLayer):
    def setup(self, x):
        self.limit = grouphead.read_fields(self.param_str, limit=1).limit
    def forward(self, x):
        return self.xp.tanh(x) * self.limit
class Gain(caffe.Layer):
    def reshape(self, bottom, top):
        self.gain = grouphead.read_fields(self.param_str, gain=1).gain
        top[0].reshape(*bottom[0].shape)
    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.gain
    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff * self.gain
"""
_NET = """
layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
        inner_product_param { num_output: 4 weight_filler { type: "xavier" } } }
layer { name: "s" bottom: "fc" top: "s" SQUASH }
layer { name: "g" bottom: "s" top: "g" GAIN }
layer { name: "a" type: "MarginInnerProduct" bottom: "g" bottom: "label" top: "a"
        margin_inner_product_param { num_output: 3 type: TRIPLE base: 9 gamma: 1
                                     weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "a" bottom: "label" top: "loss" }
layer { name: "c" type: "CenterLoss" bottom: "g" bottom: "label" top: "c"
        center_loss_param { num_output: 3 } }
"""


def write_job(folder, squash='type: "TanH"', gain='type: "Power" power_param { scale: 6 }'):
    folder.mkdir(exist_ok=True)
    np.savez(folder / "d.npz", data=random(16, 5), label=np.arange(16) % 3)
    (folder / "mine.py").write_text(_MODULE)
    (folder / "net.prototxt").write_text(_NET.replace("SQUASH", squash).replace("GAIN", gain))
    job = {
        "net": "net.prototxt",
        "data": {"train": {"format": "npz", "path": str(folder / "d.npz")}},
        "batch_size": 8,
        "shard_size": 4,
        "solver": {"base_lr": 0.01, "momentum": 0.9, "max_iter": 4},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


@pytest.mark.slow
def test_two_workers_of_a_service_train_as_the_built_in_layers_do(cluster, tmp_path):
    own = 'type: "Squash" squash_param { limit: 2 }', 'type: "Gain" gain_param { gain: 3 }'
    env = {"GROUPHEAD_CAFFE_LAYERS": "Squash=mine:Squash,Gain=mine:Gain"}
    env["GROUPHEAD_CAFFE_FORK"] = "sphereface"
    cluster.env = {"GROUPHEAD_CAFFE_FORK": "hed"}
    cluster.serve("--cpu-workers", "2")
    sent = cluster.run("submit", write_job(tmp_path / "own", *own), "--workers", "2", env=env)
    assert sent.returncode == 0, sent.stderr
    got = load(cluster.weights(job := sent.stdout.strip()))
    assert grouphead.load_job(cluster.folder / job / "job.yaml").net.fork == "sphereface"
    solver = grouphead.Solver(write_job(tmp_path / "plain"), device="reference")
    solver.solve()
    for name, want in weights_of(solver.net).items():
        assert_close(got[name], want)


def test_a_resume_keeps_the_fork_and_lambda(tmp_path, caplog):
    path, whole, parts = write_job(tmp_path), tmp_path / "whole", tmp_path / "parts"

    def changed(*overrides):
        (tmp_path / "changed.yaml").write_text(dump_job(grouphead.load_job(path, overrides)))
        return tmp_path / "changed.yaml"

    run(path, whole)
    run(changed("net.fork=sphereface", "solver.max_iter=2"), parts)
    run(path, parts, resume=True)
    np.testing.assert_equal(
        *(load((f / "weights.safetensors").read_bytes()) for f in (whole, parts))
    )
    assert grouphead.load_job(parts / "job.yaml").net.fork == "sphereface"
    assert "inexact" not in caplog.text
    run(changed("net.fork=hed", "solver.max_iter=5"), parts, resume=True)
    assert "inexact, since the job has changed in net.fork" in caplog.text


def test_centres_are_named_as_depending_on_the_workers(tmp_path, caplog):
    preflight(grouphead.load_job(write_job(tmp_path), ["shard_size=null", "resources.workers=2"]))
    assert "can depend on the number of workers" in caplog.text
    assert '"c"' in caplog.text
    assert '"a"' not in caplog.text
