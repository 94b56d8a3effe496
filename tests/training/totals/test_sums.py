"""Metrics and the Confusion layer are over the whole evaluation."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import grouphead
from grouphead import GroupheadError, Solver
from grouphead.diagnostics.caffe_actions import score_lines
from tests.data.files import write_hdf5
from tests.nets import layer
from tests.training.jobs import metrics, train, write_job
from tests.training.totals.record_confusion import case

# From scikit-learn, by record_confusion.py.
FIGURES = {
    "samples": [0.739130434783, 0.65, 0.63253968254, 0.618901098901, 0.518253968254],
    "pixels": [0.770440251572, 0.645468403805, 0.614316483274, 0.62610737989, 0.518152447202],
    "void": [0.787234042553, 0.667391304348, 0.571557971014, 0.613495200452, 0.522664835165],
}
RECALLS = [5 / 9, 3 / 4, 6 / 7, 1, 0]
_NAMES = ["accuracy", "precision", "recall", "f1", "mean_iou"]


def confusion(**options):
    return layer("c", "Confusion", **{"bottom": ["data", "label"]} | options)


def metric(class_name, **settings):
    settings = {"bottom": ["data", "label"], "module": "user_metrics"} | settings
    return layer(class_name.lower(), "Python", layer=class_name, **settings)


def scoring_job(folder, layers, name="samples", size=4, arrays=None, **fields):
    """The data are the scores."""
    shutil.copy(Path(__file__).with_name("user_metrics.py"), folder)
    scores, labels, _ = case(name)
    arrays = arrays or {"data": scores, "label": labels}
    trained = [
        layer("fc", "InnerProduct", bottom="data", num_output=1, phase="train"),
        layer("loss", "Reduction", bottom="fc", operation="SUMSQ", loss_weight=1e-4, phase="train"),
    ]
    fields = {"batch_size": 2 * size, "shard_size": size} | fields
    return write_job(folder, [*trained, *layers], arrays, test=arrays, **fields)


def evaluated(*arguments, device="reference", **settings):
    return Solver(scoring_job(*arguments, **settings), device=device, keep=()).evaluate()


def figures(name):
    return {f"c/{key}": value for key, value in zip(_NAMES, FIGURES[name], strict=True)}


@pytest.mark.parametrize("size", [1, 5, 32])
@pytest.mark.parametrize("name", FIGURES)
def test_confusion_gives_scikit_learns_figures(name, size, tmp_path):
    results = evaluated(tmp_path, [confusion(ignore_label=case(name)[2])], name, size)
    assert results == pytest.approx(figures(name), abs=1e-11)


def test_both_work_on_every_device(device, tmp_path):
    layers = [metric("Recall", param_str="2"), confusion()]
    results = evaluated(tmp_path, layers, device=device)
    assert results == pytest.approx(figures("samples") | {"recall": RECALLS[2]})


def test_each_class_has_its_figures(tmp_path):
    results = evaluated(tmp_path, [confusion(per_class=True)])
    assert [results[f"c/recall/{label}"] for label in range(5)] == pytest.approx(RECALLS)
    assert results["c/precision/1"] == 3 / 6
    assert "c/recall/5" not in results


def test_one_score_is_compared_with_a_threshold(tmp_path):
    arrays = {"data": np.float32([[0.2], [0.7], [0.9], [0.6], [0.1]]), "label": [0, 1, 1, 0, 1]}
    results = evaluated(tmp_path, [confusion(threshold=0.5)], arrays=arrays)
    assert (results["c/accuracy"], results["c/recall"]) == (3 / 5, (1 / 2 + 2 / 3) / 2)
    with pytest.raises(GroupheadError, match="give the threshold"):
        evaluated(tmp_path, [confusion()], arrays=arrays)


@pytest.mark.slow
def test_counts_are_exact_past_what_float32_holds():
    count = 2**24 + 3
    inputs = layer("in", "Input", top=["data", "label"], shape=[[count], [count]])
    net = grouphead.Net([inputs, confusion(threshold=0)], device="reference", phase="test")
    net.forward(data=np.ones(count, "f"), label=np.ones(count, "f"))
    assert net.layers[-1]._latest["counts"].tolist() == [[0, count]] * 3


def test_sums_are_wide_and_may_be_missing_from_a_batch(tmp_path):
    results = evaluated(tmp_path, [metric("Census", bottom="label")], size=2)
    assert results == {"census/threes": 3, "census/rest/0": 23, "census/rest/1": 23}


def test_a_net_with_data_layers_sums_over_its_passes(tmp_path):
    scores, labels, _ = case("samples")
    source = str(write_hdf5(tmp_path / "all.h5", data=scores, label=labels))
    data = layer("in", "HDF5Data", top=["data", "label"], source=source, batch_size=1)
    fc = layer("fc", "InnerProduct", bottom="data", num_output=1, loss_weight=1, phase="train")
    fields = {"data": {}, "shard_size": 1, "solver": {"test_iter": 23}}
    job = write_job(tmp_path, [data, fc, confusion()], **fields)
    assert Solver(job, device="reference").evaluate() == pytest.approx(figures("samples"))


def test_caffes_test_command_sums_over_its_batches(tmp_path):
    scores, labels, _ = case("samples")
    source = str(write_hdf5(tmp_path / "all.h5", data=scores, label=labels))
    data = layer("in", "HDF5Data", top=["data", "label"], source=source, batch_size=1)
    net = grouphead.Net([data, confusion()], device="reference", phase="test")
    assert list(score_lines(net, 23))[-3] == f"c/recall = {FIGURES['samples'][2]:g}"


def test_training_steps_leave_a_metric_alone(tmp_path):
    solver = Solver(scoring_job(tmp_path, [metric("Recall")], size=1), device="reference")
    solver.step(3)
    assert solver.evaluate() == solver.evaluate() == {"recall": RECALLS[1]}


def test_by_hand_the_top_has_one_batchs_result():
    scores, labels, _ = case("samples")
    inputs = layer("in", "Input", top=["data", "label"], shape=[[1, 6], [1]])
    net = grouphead.Net([inputs, confusion()], device="reference")
    assert net.forward(data=scores, label=labels)["c"] == pytest.approx(FIGURES["samples"])
    scores[3, 1] = np.nan
    assert all(map(math.isnan, net.forward(data=scores, label=labels)["c"]))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([metric("Unsummed")], 'the sum "found" is 4 for one batch and 3 for another'),
        ([metric("Bare")], "sums returned 1; return a dict"),
        ([metric("Silent")], "result returned None; return a number"),
        ([metric("Misspelt")], "result raised KeyError: 'fuond'"),
        ([metric("Half")], 'Half has no method "result"'),
        ([metric("Recall", top=["a", "b"])], "a metric has one top"),
        ([metric("Recall", loss_weight=1)], "a metric has no gradient"),
        ([confusion(), layer("twice", "Power", scale=2)], '"c" is a metric'),
        ([confusion(bottom=["data", "data"])], r"scores of 4 x 6 need 4 label\(s\)"),
        ([layer("up", "Power", bottom="label", shift=3), confusion(bottom=["data", "up"])], "is 6"),
    ],
)
def test_mistakes_are_named(layers, message, tmp_path):
    with pytest.raises(GroupheadError, match=message):
        evaluated(tmp_path, layers)


@pytest.mark.slow
def test_workers_add_up_their_sums(tmp_path):
    layers = [metric("Recall"), metric("Census", bottom="label"), confusion()]
    train(scoring_job(tmp_path, layers, size=3), "out", "--workers", "2")
    want = figures("samples") | {"recall": RECALLS[1], "census/threes": 3, "census/rest/1": 23}
    row = metrics(tmp_path / "out", "test")[-1]
    assert {name: row[name] for name in want} == pytest.approx(want, abs=1e-11)
    assert "recall" not in metrics(tmp_path / "out", "train")[-1]
