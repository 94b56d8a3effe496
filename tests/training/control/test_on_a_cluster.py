"""Epochs that only the workers can count, and a best that outlives an attempt."""

import json
from contextlib import closing

import pytest

from grouphead.runs.best import read_best
from tests.service.cluster import Cluster
from tests.training.control.test_validation import LAYERS
from tests.training.jobs import metrics, write_job

SOURCE = """
import numpy as np

class Points:
    def __init__(self, shift):
        self.shift = shift

    def __len__(self):
        return 20

    def sample(self, index, rng):
        return np.eye(4)[index % 3], (index + self.shift) % 3
"""


@pytest.mark.slow
def test_a_submitted_job_counts_its_epochs_and_keeps_its_best_across_a_resume(tmp_path):
    (tmp_path / "points.py").write_text(SOURCE)
    source = {"format": "python", "module": "points", "source": "Points"}
    # The test labels are all others, so the first evaluation is the best.
    data = {"train": source | {"args": {"shift": 0}}, "test": source | {"args": {"shift": 1}}}
    solver = {"max_iter": None, "epochs": 2, "keep_best": "loss", "patience": 3, "ema": 0.5}
    job = write_job(tmp_path, LAYERS, data=data, solver=solver, net=LAYERS)
    with closing(Cluster(tmp_path / "cluster")) as cluster:
        cluster.serve("--cpu-workers", "2")
        job_id = cluster.client.submit(job).id
        first = cluster.client.wait(job_id, timeout=120)
        assert (first.state, first.max_iter, first.progress.best.step) == ("succeeded", 5, 3)
        assert cluster.run("resume", job_id, "--epochs", "10", "--workers", "2").returncode == 0
        status = json.loads(cluster.run("wait", job_id, "--json").stdout)
        cluster.client.download(job_id, tmp_path / "out")
    assert (status["state"], status["step"], status["max_iter"]) == ("succeeded", 10, 25)
    assert any("stopped early at step 10 of 25" in notice for notice in status["notices"])
    rows, best = metrics(tmp_path / "out", "test"), read_best(tmp_path / "out")
    assert [row["step"] for row in rows] == [3, 5, 8, 10]
    assert status["best"] == {"output": "loss", "value": rows[0]["loss"], "step": 3}
    assert (best.value, best.step) == (rows[0]["loss"], 3)
