"""`grouphead predict` and `grouphead export`, through the real commands and on a real run."""

import json

import numpy as np
import pytest

from tests.commands import run_grouphead
from tests.deployment.models import CLASSIFIER, pixels, run_onnx, run_opencv
from tests.recorded import arrays, assert_agrees


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the output folder `run`, its data `set.npz`, and its last evaluation."""
    folder = tmp_path_factory.mktemp("predict")
    np.savez(folder / "set.npz", data=pixels(12, 3, 8, 8), label=np.arange(12) % 3)
    source = {"format": "npz", "path": "set.npz", "transform": {"mean_value": 128, "scale": 0.01}}
    job = {"net": CLASSIFIER, "data": {"train": source, "test": source}, "batch_size": 4}
    job["solver"] = {"base_lr": 0.05, "max_iter": 6, "snapshot": 6}
    (folder / "job.yaml").write_text(json.dumps(job))
    done = run_grouphead("run", "job.yaml", "--out", "run", "--json", cwd=folder)
    assert done.returncode == 0, done.stderr
    (folder / "test.json").write_text(json.dumps(json.loads(done.stdout)["test"]))
    return folder


@pytest.mark.slow
def test_predictions_and_exports_give_the_runs_own_test_loss(folder):
    (checkpoint,) = (folder / "run/checkpoints").iterdir()
    done = run_grouphead(
        *("predict", "run", "--input", "set.npz", "--out", "p.npz", "--batch-size", 5, "--json"),
        *("--weights", checkpoint),
        cwd=folder,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["arrays"] == {"fc": [12, 3], "prob": [12, 3]}
    assert "12/12 samples" in done.stderr
    data, predicted = arrays(folder / "set.npz"), arrays(folder / "p.npz")
    loss = -np.log(predicted["prob"][range(12), data["label"]]).mean()
    assert loss == pytest.approx(json.loads((folder / "test.json").read_text())["loss"], rel=1e-4)

    done = run_grouphead("export", "run", "--to", "ONNX", "--out", "m.onnx", cwd=folder)
    assert done.stdout.splitlines()[:2] == ["Wrote m.onnx", "  input data: 4 x 3 x 8 x 8"]
    assert_agrees(run_onnx(folder / "m.onnx", data), predicted)
    done = run_grouphead("export", "run", "--to", "caffe", "--out", "c", "--json", cwd=folder)
    files = [folder / name for name in json.loads(done.stdout)["files"]]
    assert_agrees({"prob": run_opencv(files, {"data": data["data"]})}, {"prob": predicted["prob"]})


def test_flags_choose_blobs_shape_and_transform(tmp_path):
    (tmp_path / "net.yaml").write_text("[{name: a, type: ReLU}, {name: b, type: TanH}]")
    np.save(tmp_path / "in.npy", [[1, 2, 3, 4]])
    done = run_grouphead(
        *("predict", "net.yaml", "--input", "in.npy", "--out", "p.npz", "--blobs", "data, a"),
        *("--shape", "1x2x2", "--transform", "mean_value: 2, scale: 10"),
        cwd=tmp_path,
    )
    assert done.stdout == "Wrote p.npz\n  data: 1 x 1 x 2 x 2\n  a: 1 x 1 x 2 x 2\n", done.stderr
    assert arrays(tmp_path / "p.npz")["a"].ravel().tolist() == [0, 0, 10, 20]


def test_bad_input_exits_2(tmp_path):
    done = run_grouphead("export", tmp_path, "--to", "onnx", "--out", tmp_path / "m.onnx", "--json")
    assert done.returncode == 2
    assert "is no output folder" in json.loads(done.stdout)["error"]
