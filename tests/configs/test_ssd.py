"""The example detector: it learns, alike on any number of workers, and is then of use."""

import runpy
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import grouphead
from grouphead.errors import InputError
from tests.commands import run_grouphead
from tests.data.files import write_lmdb
from tests.training.jobs import assert_same_weights, metrics, train
from tests.training.runs import final_weights, run

EXAMPLE = Path(__file__).parents[2] / "configs" / "ssd"
SCRIPT = runpy.run_path(str(EXAMPLE / "draw_shapes.py"))


def example(folder, counts=(24, 8), **settings):
    """The solver's path. It has these settings, and batches of four unless it trains in earnest."""
    rng = np.random.default_rng(0)
    (folder / "data").mkdir()
    for name, count in zip(("train", "test"), counts, strict=True):
        records = (SCRIPT["record"](*SCRIPT["draw"](rng)) for _ in range(count))
        write_lmdb(folder / "data" / name, records)
    net = Path(shutil.copy(EXAMPLE / "net.prototxt", folder))
    if counts[0] < 100:
        text = net.read_text().replace("batch_size: 16", "batch_size: 4")
        net.write_text(text.replace("batch_size: 32", "batch_size: 4"))
    lines = (EXAMPLE / "solver.prototxt").read_text().splitlines()
    lines = [line for line in lines if line.partition(":")[0] not in settings]
    solver = folder / "solver.prototxt"
    solver.write_text("\n".join([*lines, *(f"{key}: {each}" for key, each in settings.items())]))
    return solver


@pytest.mark.slow
def test_it_learns_and_predicts(tmp_path):
    solver = example(tmp_path, (2000, 96), max_iter=300, test_iter=3)
    done = run_grouphead("caffe", "train", "-solver", solver, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert all(line.startswith("I") for line in done.stderr.splitlines())
    (out,) = (tmp_path / "runs").iterdir()
    scores = metrics(out, "test")[-1]
    assert f"] class2: {scores['mAP/2']:g}\n" in done.stderr
    assert f"]     Test net output #0: mAP = {scores['mAP']:g}\n" in done.stderr
    assert scores["mAP"] > 0.8
    assert scores["mAP"] == pytest.approx(np.mean([scores[f"mAP/{each}"] for each in (1, 2, 3)]))
    flags = ("-model", "net.prototxt", "-weights", "solver_iter_300.caffemodel", "-iterations", 3)
    tested = run_grouphead("caffe", "test", *flags, cwd=tmp_path)
    # It takes the plain integral, which is near the solver's 11 points.
    assert float(tested.stderr.rpartition("] mAP = ")[2]) == pytest.approx(scores["mAP"], abs=0.07)
    (tmp_path / "new").mkdir()
    for number in range(3):
        image = np.full((192, 192, 3), 50, np.uint8)
        cv2.rectangle(image, (20 + 40 * number, 60), (84 + 40 * number, 124), (200, 150, 250), -1)
        cv2.imwrite(str(tmp_path / "new" / f"{number}.png"), image)
    found = grouphead.predict(out, tmp_path / "new", batch_size=2)["detections"]
    for number in range(3):
        best = max(found[found[:, 0] == number], key=lambda row: row[2])
        assert best[1] == SCRIPT["RECTANGLE"]
        np.testing.assert_allclose(
            best[3:] * 192, [20 + 40 * number, 60, 84 + 40 * number, 124], atol=12
        )


@pytest.mark.slow
def test_workers_change_neither_the_weights_nor_the_map(tmp_path):
    solver = example(tmp_path, type='"SGD"', base_lr=0.001, max_iter=4, test_iter=3)
    # A net that is hardly trained then has some right detections too.
    net = tmp_path / "net.prototxt"
    text = net.read_text().replace("evaluate_param {", "evaluate_param { overlap_threshold: 0.1")
    net.write_text(text)
    flags = ("--set", "batch_size=8", "--set", "shard_size=4")
    one, two = (train(solver, f"w{count}", "--workers", count, *flags) for count in (1, 2))
    assert_same_weights(two, one)
    first, second = (metrics(tmp_path / name, "test")[-1]["mAP"] for name in ("w1", "w2"))
    assert second == pytest.approx(first, rel=1e-4)
    assert first > 0


@pytest.mark.slow
def test_a_resumed_run_is_exact(tmp_path):
    solver = example(tmp_path, max_iter=4, test_iter=1)
    run(solver, tmp_path / "whole")
    assert not run(solver, tmp_path / "parts", stop_after=2)[1]
    run(solver, tmp_path / "parts", resume=True)
    np.testing.assert_equal(final_weights(tmp_path / "parts"), final_weights(tmp_path / "whole"))


def test_eval_type_needs_detections(tmp_path):
    solver = example(tmp_path, (1, 1), max_iter=1)
    net = tmp_path / "net.prototxt"
    net.write_text(net.read_text().rpartition("layer {")[0])
    with pytest.raises(InputError, match=r'solver.prototxt:.*eval_type is "detection", but no'):
        grouphead.Solver(solver, device="reference")
