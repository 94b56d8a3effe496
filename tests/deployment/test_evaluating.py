"""`evaluate` scores stored weights, on data that is read as the model's own was."""

import json
import math
import shutil

import numpy as np
import pytest

import grouphead
from tests.commands import run_grouphead
from tests.deployment.scorers import CLASSIFIER, SEGMENTER, paint, photos, run_of, save
from tests.deployment.test_labels import stripes
from tests.spec.refusals import refusal

# There is no blue, so these folders alone would number the classes otherwise.
_OTHER = {"green/a.png": "green", "green/b.png": "blue", "red/a.png": "red"}
_OTHER |= {"red/b.png": "green", "red/c.png": "red"}
_CONFUSION = [[0, 0, 0], [1, 1, 0], [0, 1, 2]]
_RESULTS = {"accuracy": 3 / 5, "loss": math.log(math.exp(2) + 2) - 2 * 3 / 5}


def evaluate(*arguments, **options):
    return grouphead.evaluate(*arguments, **{"device": "reference"} | options)


def with_other(folder, test=None, **fields):
    paint(folder / "other", _OTHER)
    train = photos(folder)
    test = train | {"path": "other"} if test is None else test
    return run_of(folder, CLASSIFIER, {"train": train, "test": test or None}, **fields)


def test_it_needs_no_training_data(tmp_path, device):
    run = with_other(tmp_path)
    shutil.rmtree(tmp_path / "photos")
    found = evaluate(run, device=device)
    assert found.results == pytest.approx(_RESULTS, abs=1e-6)
    assert (found.classes, found.confusion.tolist()) == (["blue", "green", "red"], _CONFUSION)
    want = {"count": 3, "precision": 1, "recall": 2 / 3, "f1": 0.8, "iou": 2 / 3}
    assert found.by_class["red"] == want


@pytest.mark.parametrize(
    ("own", "change"),
    [
        ({}, "=new"),
        ({"split": 0.5}, ".path=new"),
        ({"split": 0.5}, "={format: image_folder, path: new}"),
        (None, "={path: new}"),
    ],
)
def test_other_data_gets_the_models_transform_and_classes(own, change, tmp_path, monkeypatch):
    run = with_other(tmp_path, own, solver={} if own == {} else {"test_iter": 1})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").rename("new")
    shutil.rmtree("photos")
    found = evaluate(run, f"data.test{change}")
    assert found.results == pytest.approx(_RESULTS, abs=1e-6)
    assert found.confusion.tolist() == _CONFUSION


def test_a_split_is_taken_again(tmp_path):
    run = with_other(tmp_path, {"split": 0.5})
    assert evaluate(run).confusion.tolist() == np.eye(3).tolist()
    assert evaluate(run, ["data.test.split=0.84"]).confusion.sum() == 5


def test_a_job_file_is_scored_with_weights(tmp_path):
    run = with_other(tmp_path)
    job = tmp_path / "source.yaml"
    assert evaluate(job, weights=run / "weights.safetensors").confusion.tolist() == _CONFUSION
    assert "has no weights" in refusal(evaluate, job)


def test_pixels_are_counted_with_no_confusion_layer(tmp_path):
    mask, image = stripes(4, 6)
    save(tmp_path / "images/a.png", image)
    mask[0, :3] = 0  # Two of these pixels are red, and one is green.
    save(tmp_path / "masks/a.png", mask)
    source = {"format": "image_mask", "path": "images", "masks": "masks"}
    run = run_of(tmp_path, SEGMENTER, {"train": source, "test": source})
    assert evaluate(run).confusion.tolist() == [[4, 1, 2], [0, 7, 0], [0, 0, 10]]


def test_mistakes_are_named(tmp_path):
    run = with_other(tmp_path, {})
    assert "has no test data; give some" in refusal(evaluate, run)
    assert "missing" in refusal(evaluate, run, f"data.test={tmp_path}/missing")
    paint(tmp_path / "odd", {"pink/a.png": "red"})
    assert "pink" in refusal(evaluate, run, f"data.test={tmp_path}/odd")
    assert "give --weights" in refusal(evaluate, run, "weights=w.safetensors")


@pytest.mark.slow
def test_workers_need_not_divide_the_batch(tmp_path):
    run = with_other(tmp_path, batch_size=3, resources={"threads": 1})
    done = run_grouphead("evaluate", run, "--workers=2", "--json")
    assert done.returncode == 0, done.stderr
    outcome = json.loads(done.stdout)
    assert (outcome["test"], outcome["confusion"]) == (pytest.approx(_RESULTS), _CONFUSION)
    lines = [line.split() for line in run_grouphead("evaluate", run).stdout.splitlines()]
    assert ["accuracy", "0.6000"] in lines
    assert ["red", "0", "1", "2"] in lines


def test_a_change_to_a_split_does_not_score_the_training_data(tmp_path):
    run = with_other(tmp_path, {"split": 0.5})
    assert evaluate(run, ["data.test.transform={scale: 2}", "batch_size=5"]).confusion.sum() == 3
    assert "unknown key" in refusal(evaluate, run, "data.test.threads=0")


def test_the_data_layer_that_a_job_replaced_is_left_out(tmp_path):
    paint(tmp_path / "other", _OTHER)
    own = {"name": "in", "type": "Data", "top": ["data", "label"], "source": "x", "batch_size": 7}
    layers, train = [own, CLASSIFIER[0] | {"bottom": "data"}, *CLASSIFIER[1:]], photos(tmp_path)
    run = run_of(tmp_path, layers, {"train": train, "test": train | {"path": "other"}})
    assert evaluate(run).confusion.tolist() == _CONFUSION
