"""What a run says about its goal, its frozen layers, its epochs and its end."""

import json
import re

import numpy as np
import pytest

from grouphead import load_job
from grouphead.diagnostics.job_check import check_job
from grouphead.runs.best import read_best
from grouphead.spec.solver import goal_by_name
from tests.training.jobs import metrics
from tests.training.runs import run

LAYERS = [
    {"name": "hidden", "type": "InnerProduct", "bottom": "data", "num_output": 4},
    {"name": "fc", "type": "InnerProduct", "num_output": 2},
    {"name": "loss", "type": "SoftmaxWithLoss", "bottom": ["fc", "label"]},
    {"name": "errors", "type": "Confusion", "bottom": ["fc", "label"], "per_class": True},
]


def written(folder, batch_size=4, freeze=(), augment=(), **solver):
    data = np.random.default_rng(0).normal(size=(32, 3))
    np.savez(folder / "set", data=data, label=np.arange(32) % 2)
    train = {"format": "npz", "path": "set.npz", "augment": augment}
    job = {
        "net": {"layers": LAYERS, "freeze": freeze},
        "data": {"train": train, "test": {"split": 0.25}},
        "batch_size": batch_size,
        "shard_size": batch_size,
        "solver": {"base_lr": 0.1, "epochs": 2} | solver,
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


@pytest.mark.parametrize(
    ("name", "goal"),
    [("confusion/recall/hair loss", "max"), ("net1/c/f1/error", "max"), ("depth/error", "min")],
)
def test_a_class_s_name_does_not_set_the_goal(name, goal):
    assert goal_by_name(name) == goal


def test_confusion_rises_whatever_it_is_called_and_another_goal_is_named(tmp_path, caplog):
    out = tmp_path / "out"
    run(written(tmp_path, keep_best="errors/f1"), out)
    assert read_best(out).value == max(row["errors/f1"] for row in results(out))
    assert read_best(out).goal == "max"
    run(written(tmp_path, keep_best="loss", epochs=3), out, resume=True)
    assert "was chosen for the highest errors/f1, so" in caplog.text


def results(out):
    return [row | row.get("outputs", {}) for row in metrics(out, "test")]


def test_mixup_does_not_mislead_a_metric(tmp_path, caplog):
    run(written(tmp_path, augment=["mixup"]), tmp_path / "out")
    assert not caplog.text


def test_a_frozen_layer_with_no_weights_is_noted(tmp_path, caplog):
    check_job(load_job(written(tmp_path, freeze=["fc"])), device="cpu")
    assert "freeze covers fc, for which no weights are loaded" in caplog.text


def test_a_resume_at_another_batch_size_says_how_it_counts_epochs(tmp_path, caplog):
    run(written(tmp_path), tmp_path / "out")
    run(written(tmp_path, batch_size=8, epochs=4), tmp_path / "out", resume=True)
    assert (
        "the 12 steps so far were 2 epochs at batch_size 4, but are recounted as 4 at 8; to train "
        "2 more, set solver.epochs to 6"
    ) in caplog.text


def test_the_report_says_why_a_run_stopped_and_shows_the_best_step(tmp_path):
    out = tmp_path / "out"
    run(written(tmp_path, epochs=40, keep_best="loss", patience=2), out)
    page, best = (out / "report.html").read_text(), read_best(out)
    assert "It stopped early, since the test loss had not improved" in page
    shown = re.search(f"<dt>test loss, at step {best.step}</dt><dd>(.*?)</dd>", page)
    assert shown[1] == f"{best.value:.4g}"
