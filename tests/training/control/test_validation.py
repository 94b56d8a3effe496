"""The best weights, early stopping, and that all of it resumes."""

import math
import shutil

import numpy as np
import pytest

import grouphead
from grouphead import InputError, Solver
from grouphead.formats.weights import read_weights
from grouphead.runs.best import read_best
from grouphead.runs.plan import plan_run
from grouphead.spec.solver import SolverSpec, goal_by_name
from grouphead.training.control.standing import Standing
from tests.nets import assert_close, layer, random
from tests.training.jobs import CLASSIFIER, metrics, samples, train, write_job
from tests.training.runs import final_weights, run, without_times

LAYERS = [*CLASSIFIER, layer("accuracy", "Accuracy", bottom=["scores", "label"], phase="test")]
EVERYTHING = {
    "type": "LAMB",
    "ema": 0.9,
    "lr_policy": "plateau",
    "gamma": 0.5,
    "keep_best": "loss",
    "patience": 5,
}

METRIC = """
import grouphead

class Spread(grouphead.Metric):
    def sums(self, scores, label):
        return {"squares": (scores**2).sum()}

    def result(self, sums):
        return {"size": sums["squares"], "mse": sums["squares"]}
"""


def overfitting(folder, **solver):
    """A third of the test labels differ, so that loss falls and then rises."""
    test = samples()
    test["label"][::3] = 1
    return write_job(folder, LAYERS, test=test, solver={"max_iter": None, "epochs": 30} | solver)


def outcome(folder):
    rows = [without_times(metrics(folder, phase)) for phase in ("train", "test")]
    return final_weights(folder), read_weights(folder / "best.safetensors"), read_best(folder), rows


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    _, finished = run(overfitting(folder, snapshot=1, **EVERYTHING), folder / "out")
    assert finished
    return folder / "out"


def test_the_run_stops_once_its_patience_is_spent_and_keeps_the_best(whole):
    rows, best = metrics(whole, "test"), read_best(whole)
    lowest = min(rows, key=lambda row: row["loss"])
    assert rows[-6] == lowest != rows[0]
    assert (best.output, best.value, best.step) == ("loss", lowest["loss"], lowest["step"])
    assert [row["lr"] / lowest["lr"] for row in rows[-5:]] == [1, 1, 0.5, 0.5, 0.25]
    checkpoint = whole / "checkpoints" / f"step-{best.step:06d}.safetensors"
    np.testing.assert_equal(read_weights(whole / "best.safetensors"), read_weights(checkpoint))


@pytest.mark.parametrize("back", [0, 1, 5, 13, 15])
def test_any_checkpoint_resumes_to_the_same_bits(back, whole, tmp_path):
    out = shutil.copytree(whole, tmp_path / "out")
    for path in sorted((out / "checkpoints").iterdir(), reverse=True)[:back]:
        path.unlink()
    assert run(whole.parent / "job.yaml", out, resume=True)[1]
    np.testing.assert_equal(outcome(out), outcome(whole))


def test_a_finished_run_that_is_given_more_epochs_goes_on_as_an_unbroken_one(whole, tmp_path):
    last = len(metrics(whole, "test"))
    for epochs in (last - 3, last - 1.5, 30):
        job = overfitting(tmp_path, **EVERYTHING, epochs=epochs)
        run(job, tmp_path / "out", resume=epochs != last - 3)
    np.testing.assert_equal(outcome(tmp_path / "out")[:3], outcome(whole)[:3])


def test_a_solver_makes_the_same_decisions(whole, tmp_path):
    solver = Solver(whole.parent / "job.yaml", device="cpu")
    solver.solve()
    assert solver.iter == metrics(whole, "test")[-1]["step"]
    assert solver.best.step == read_best(whole).step
    for name, last in (("best", False), ("weights", True)):
        solver.save(tmp_path / "saved.safetensors", last=last)
        saved = read_weights(tmp_path / "saved.safetensors")
        assert_close(saved["scores"][0], read_weights(whole / f"{name}.safetensors")["scores"][0])
    stopped = solver.iter
    solver.step(4)
    assert solver.iter == stopped + 4


@pytest.mark.parametrize(("choice", "file"), [(None, "best"), ("last", "weights")])
def test_predict_takes_the_best_unless_told_otherwise(choice, file, whole, caplog):
    data = random(3, 4)
    (w1, b1), (w2, b2) = map(read_weights(whole / f"{file}.safetensors").get, ("hidden", "scores"))
    scores = grouphead.predict(whole, data, weights=choice, blobs=["scores"])["scores"]
    assert_close(scores, np.tanh(data @ w1.T + b1) @ w2.T + b2)
    assert ("best.safetensors" in caplog.text) == (choice is None)
    assert "not finished" not in caplog.text


def test_another_output_starts_afresh_and_loses_nothing(whole, tmp_path, caplog):
    out = shutil.copytree(whole, tmp_path / "out")
    stopped = metrics(whole, "test")[-1]["step"]
    run(overfitting(tmp_path, **EVERYTHING | {"keep_best": "accuracy"}), out, resume=True)
    later = [row["accuracy"] for row in metrics(out, "test") if row["step"] >= stopped]
    assert (read_best(out).output, read_best(out).value) == ("accuracy", max(later))
    assert len([*out.glob("best*")]) == 2
    assert "is kept as" in caplog.text


def test_an_overwrite_forgets_the_earlier_best(whole, tmp_path):
    out = shutil.copytree(whole, tmp_path / "out")
    job = overfitting(tmp_path, epochs=1, base_lr=0, keep_best="loss", test_initialization=True)
    run(job, out, overwrite=True)
    assert read_best(out).step == 0
    assert len([*out.glob("best*")]) == 1


def test_a_metric_or_one_class_can_be_followed_in_its_own_direction(tmp_path):
    (tmp_path / "spread.py").write_text(METRIC)
    scored = {"bottom": ["scores", "label"], "phase": "test"}
    layers = [
        *CLASSIFIER,
        layer("accuracy", "Accuracy", top=["accuracy", "error_prone"], **scored),
        layer("spread", "Python", module="spread", layer="Spread", **scored),
    ]
    for name, best in (("spread/size", max), ("spread/mse", min), ("error_prone/1", max)):
        solver = {"keep_best": name, "max_iter": 9}
        out = tmp_path / name.replace("/", "-")
        run(write_job(tmp_path, test=samples(), solver=solver, net=layers), out)
        scores = [row[name] for row in metrics(out, "test")]
        assert read_best(out).value == best(scores)
        assert len(set(scores)) > 1


def test_what_is_not_finite_or_too_slight_is_no_improvement():
    solver, standing = SolverSpec(base_lr=1, max_iter=9, min_delta=0.1), Standing(goal="max")
    seen = []
    for step, value in enumerate([math.nan, 1, math.inf, math.nan, 1.05, 1.2]):
        standing = standing.after(value, step, solver)
        seen.append((standing.best, standing.stale))
    assert seen == [(None, 1), (1, 0), (1, 1), (1, 2), (1, 3), (1.2, 0)]


def test_losses_and_errors_are_minimised():
    falling = ["loss", "top1_error", "depth/rmse", "MAE", "perplexity", "val_err"]
    rising = ["accuracy", "seg/mean_iou", "per_class/terrier", "f1", "detection_eval", "answer"]
    assert [*map(goal_by_name, falling + rising)] == ["min"] * 6 + ["max"] * 6


@pytest.mark.slow
def test_two_workers_resume_it_and_decide_alike(whole, tmp_path):
    out = shutil.copytree(whole, tmp_path / "out")
    for path in [*sorted((out / "checkpoints").iterdir())[2:], out / "best.safetensors"]:
        path.unlink()
    weights = train(whole.parent / "job.yaml", out, "--resume", "--workers", "2")
    assert_close(weights["scores/0"], final_weights(whole)["scores"][0], 1e-4)
    assert read_best(out).step == read_best(whole).step
    assert [row["lr"] for row in metrics(out, "test")] == [
        row["lr"] for row in metrics(whole, "test")
    ]


def test_scores_on_other_test_data_are_no_bar(whole, tmp_path):
    out, job = shutil.copytree(whole, tmp_path / "out"), overfitting(tmp_path, **EVERYTHING)
    np.savez(tmp_path / "test.npz", **samples() | {"label": (np.arange(21) + 1) % 3})
    run(job, out, resume=True)
    assert read_best(out).value > read_best(whole).value
    assert read_best(out).step >= metrics(whole, "test")[-1]["step"]


@pytest.mark.parametrize(
    ("name", "is_known"),
    [("table/mean_iou", True), ("table", False), ("table/iou", False), ("accuracy/top", False)],
)
def test_the_results_of_a_confusion_layer_are_known_beforehand(name, is_known, tmp_path):
    layers = [*LAYERS, layer("table", "Confusion", bottom=["scores", "label"])]
    job = write_job(tmp_path, layers, test=samples(), solver={"keep_best": name})
    if not is_known:
        with pytest.raises(InputError, match=f'the test results have no "{name}"'):
            plan_run(grouphead.load_job(job))
        return
    run(job, tmp_path / "out")
    scores = [row[name] for row in metrics(tmp_path / "out", "test")]
    assert read_best(tmp_path / "out").value == max(scores) > min(scores)


@pytest.mark.slow
def test_a_stop_on_any_device_resumes_to_the_same_bits(device, tmp_path):
    job = overfitting(tmp_path, **EVERYTHING | {"epochs": 4})
    run(job, tmp_path / "whole", device)
    assert not run(job, tmp_path / "parts", device, stop_after=5)[1]
    run(job, tmp_path / "parts", device, resume=True)
    np.testing.assert_equal(outcome(tmp_path / "parts"), outcome(tmp_path / "whole"))
