"""Traced layers in jobs: training, shards and workers, checkpoints, and the tools around them."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

import grouphead
from grouphead.backends.reference.backend import ReferenceBackend
from grouphead.layers.base import SUM, Divisor
from grouphead.spec.job import JobSpec
from grouphead.spec.net import LayerSpec, Phase
from grouphead.traced.layer_type import Traced
from grouphead.traced.tracer import Tracer
from grouphead.training.data_review import review_data
from grouphead.training.preparation import preflight
from grouphead.training.replica import Replica
from tests.commands import run_grouphead
from tests.nets import assert_close, layer
from tests.traced.harness import layer_of
from tests.training.jobs import assert_same_weights, metrics, samples, train, weights_of, write_job
from tests.training.runs import final_weights, run

FIRST = layer("hidden", "InnerProduct", num_output=5)
SCORES = layer("scores", "InnerProduct", num_output=3)


def own(name, class_name, **settings):
    return layer(name, "Python", module="own", layer=class_name, **settings)


def loss(class_name="MeanLoss"):
    return own("loss", class_name, bottom=["scores", "label"], loss_weight=1)


def job_in(folder, layers, **fields):
    folder.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("user_layers.py"), folder / "own.py")
    return write_job(folder, layers, **fields)


def stepped(job, steps=3, device="cpu"):
    solver = grouphead.Solver(job, device=device)
    solver.step(steps)
    return weights_of(solver.net)


def test_it_trains_as_the_built_in_layers_that_compute_the_same(tmp_path, device):
    scale = {"bias_term": True, "bias_filler": {"value": 0.25}}
    built_in = [
        *(FIRST, layer("gate", "Scale", **scale), layer("tanh", "TanH"), SCORES),
        layer("loss", "SoftmaxWithLoss", bottom=["scores", "label"]),
    ]
    want = stepped(job_in(tmp_path / "a", built_in))
    job = job_in(tmp_path / "b", [FIRST, own("gate", "Gate"), SCORES, loss()])
    assert_same_weights(stepped(job, device=device), want, 1e-5)


def test_parameters_can_be_frozen_and_shared(tmp_path):
    param = [{"name": "gain"}, {"lr_mult": 0}]
    gates = [own(name, "Gate", param=param) for name in ("one", "two")]
    weights = stepped(job_in(tmp_path, [FIRST, *gates, SCORES, loss()]))
    assert np.array_equal(weights["one/0"], weights["two/0"])
    assert np.all(weights["one/0"] != 1)
    assert np.all(weights["one/1"] == 0.25)


@pytest.mark.parametrize("class_name", ["MeanLoss", "SumLoss"])
def test_a_loss_and_random_numbers_span_the_batch_whatever_the_shards(tmp_path, class_name):
    layers = [FIRST, own("drop", "Drop"), SCORES, loss(class_name)]
    whole = stepped(job_in(tmp_path / "a", layers, shard_size=None))
    cut = stepped(job_in(tmp_path / "b", layers, shard_size=2, normalize_over="batch"))
    assert_same_weights(cut, whole, 1e-5)


MEAN = Divisor(0, axes=1)


@pytest.mark.parametrize(
    ("function", "divisor", "mixes"),
    [
        (lambda xp, x, y: xp.tanh(x) * y[:, None], None, False),
        (lambda xp, x, y: (x - x.mean(1)[:, None]) / x.std(1)[:, None], None, False),
        (lambda xp, x, y: xp.softmax(x @ xp.ones((4, 4)))[:, ::-1].T, None, False),
        (lambda xp, x, y: xp.concat([x, xp.ones((x.shape[0], 1))], axis=1), None, False),
        (lambda xp, x, y: xp.mean(x * x), MEAN, False),
        (lambda xp, x, y: xp.sum(x / x.shape[0]) + 2 * xp.mean(y) + 1, MEAN, False),
        (lambda xp, x, y: xp.mean(xp.where(y > 0, xp.max(x, axis=1), 0)), MEAN, False),
        (lambda xp, x, y: x.T @ x / (2 * len(x)), MEAN, False),
        (lambda xp, x, y: xp.sum(x) / 7, SUM, False),
        (lambda xp, x, y: xp.sum(x) + xp.mean(x), None, True),
        (lambda xp, x, y: xp.sqrt(xp.mean(x * x)), None, True),
        (lambda xp, x, y: xp.sum(x[:, 0] * y) / xp.sum(y), None, True),
        (lambda xp, x, y: xp.sum(x) / (len(x) - 1), None, True),
        (lambda xp, x, y: x - xp.mean(x, axis=0), None, True),
        (lambda xp, x, y: xp.mean(x @ x.T), None, True),
        (lambda xp, x, y: xp.softmax(x, axis=0), None, True),
        (lambda xp, x, y: xp.max(x), None, True),
        (lambda xp, x, y: x - x[0], None, True),
        (lambda xp, x, y: x[::-1], None, True),
        (lambda xp, x, y: y * xp.arange(len(y)), None, True),
        (lambda xp, x, y: x.reshape(8, 4), None, True),
    ],
)
def test_a_trace_shows_what_becomes_of_the_samples(function, divisor, mixes):
    spec = LayerSpec(name="it", type="Python", bottom=("x", "y"), top=("z",))
    traced = Traced(tracer=Tracer(layer_of(function), spec, "", Phase.TRAIN))
    followed = traced.following_samples([(8, 4), (8,)], has_factor=True)
    assert (followed.divisor(), followed.mixes_samples(Phase.TRAIN)) == (divisor, mixes)


@pytest.mark.parametrize(
    ("middle", "last", "blamed"),
    [
        ("Gate", "MeanLoss", None),
        ("Drop", "SumLoss", None),
        ("Plain", "MeanLoss", None),
        ("Plain", "SumLoss", "loss"),
        ("Centre", "MeanLoss", "middle"),
    ],
)
def test_only_a_layer_that_depends_on_the_workers_is_named(tmp_path, caplog, middle, last, blamed):
    layers = [FIRST, own("middle", middle), SCORES, loss(last)]
    job = job_in(tmp_path, layers, shard_size=None, resources={"workers": 2, "threads": 1})
    with caplog.at_level(logging.WARNING):
        grouphead.check_job(grouphead.load_job(job))
    notices = [each for each in caplog.messages if "number of workers" in each]
    assert len(notices) == bool(blamed)
    assert all(f'combined in layer "{blamed}" (Python)' in each for each in notices)


@pytest.mark.parametrize("scored", ["centred", "hidden"])
def test_a_top_beside_a_loss_is_named_if_it_is_trained_on(tmp_path, caplog, scored):
    both = own("both", "PenaltyAndCentre", top=["penalty", "centred"], loss_weight=[1, 0])
    layers = [FIRST, both, SCORES | {"bottom": scored}, loss()]
    job = job_in(tmp_path, layers, shard_size=None, resources={"workers": 2, "threads": 1})
    with caplog.at_level(logging.WARNING):
        grouphead.check_job(grouphead.load_job(job))
    assert ('combined in layer "both"' in caplog.text) == (scored == "centred")


@pytest.mark.parametrize("shard_size", [None, 4])
def test_a_worker_names_it_too_unless_the_user_fixed_the_shards(tmp_path, caplog, shard_size):
    layers = [FIRST, own("middle", "Centre"), SCORES, loss()]
    settings = {"batch_size": 8, "normalize_over": "batch", "resources": {"workers": 2}}
    path = job_in(tmp_path, layers, shard_size=shard_size, **settings)
    job = JobSpec.from_wire(grouphead.load_job(path).with_shards_settled().to_wire())
    review_data(Replica(job, ReferenceBackend()))
    assert ('combined in layer "middle"' in caplog.text) == (shard_size is None)


def test_planning_a_job_imports_nothing(tmp_path):
    job = job_in(tmp_path, [FIRST, SCORES, loss()], shard_size=None, resources={"workers": 2})
    with (tmp_path / "own.py").open("a") as module:
        module.write("open(__file__ + '.imported', 'w').close()\n")
    preflight(grouphead.load_job(job))
    assert not (tmp_path / "own.py.imported").exists()
    grouphead.check_job(grouphead.load_job(job))
    assert (tmp_path / "own.py.imported").exists()


def test_the_audit_checks_its_gradients(tmp_path):
    job = job_in(tmp_path, [FIRST, own("gate", "Gate", top="hidden"), SCORES, loss()])
    report = grouphead.check_job(grouphead.load_job(job), audit=True)
    passed = {(each.layer, each.check) for each in report.findings if each.status == "passed"}
    assert passed >= {("gate", "gradient"), ("loss", "gradient"), ("loss", "loss_weight")}
    assert {each.status for each in report.findings} == {"passed", "skipped"}


def test_a_run_resumes_exactly_and_predicts_with_its_kept_code(tmp_path):
    layers = [FIRST, own("gate", "Gate"), own("drop", "Drop"), SCORES, loss()]
    job = job_in(tmp_path, layers, test=samples(7))
    run(job, tmp_path / "whole")
    run(job, tmp_path / "broken", stop_after=5)
    run(job, tmp_path / "broken", resume=True)
    weights = final_weights(tmp_path / "whole")
    np.testing.assert_equal(final_weights(tmp_path / "broken"), weights)
    (tmp_path / "own.py").unlink()
    x, labels = samples(7).values()
    (w, b), (gain, shift), (last, bias) = (weights[name] for name in ("hidden", "gate", "scores"))
    want = np.tanh((x @ w.T + b) * gain + shift) @ last.T + bias
    assert_close(grouphead.predict(tmp_path / "whole", x)["scores"], want)
    surprise = np.log(np.exp(want).sum(1)) - want[np.arange(7), labels]
    assert metrics(tmp_path / "whole", "test")[-1]["loss"] == pytest.approx(surprise.mean(), 1e-5)


@pytest.mark.slow
def test_two_workers_train_as_one_and_verify_agrees(tmp_path):
    layers = [FIRST, own("gate", "Gate"), own("drop", "Drop"), SCORES, loss("SumLoss")]
    job = job_in(tmp_path, layers, shard_size=None, solver={"base_lr": 0.01})
    assert_same_weights(train(job, "two", "--workers", "2"), train(job, "one"))
    done = run_grouphead("verify", job, "--workers", "2")
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_mistake_ends_a_run_with_its_line(tmp_path):
    job = job_in(tmp_path, [FIRST, own("gate", "Wrong"), SCORES, loss()])
    lines = (tmp_path / "own.py").read_text().splitlines()
    lines += ["class Wrong(Drop):", "    def forward(self, x):", "        return x if x[0] else -x"]
    (tmp_path / "own.py").write_text("\n".join(lines))
    done = run_grouphead("run", job, "--out", tmp_path / "out")
    assert done.returncode == 2
    assert f'own.py:{len(lines)}: layer "gate": this branches on a value' in done.stderr
