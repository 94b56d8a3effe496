"""The confusion matrix and the worst mistakes: as evaluations collect them, and in the report."""

import base64
import io
import math
import re

import numpy as np
import pytest
from PIL import Image

from grouphead import load_job
from grouphead.backends.selection import open_backend
from grouphead.comm.base import SingleCommunicator
from grouphead.formats.weights import write_weights
from grouphead.runs.report.page import render_report
from grouphead.runs.trainer import Trainer
from grouphead.training.replica import Replica
from grouphead.training.totals.matrix import Matrix
from tests.deployment.scorers import CLASSIFIER, WEIGHTS, job_file, paint, photos
from tests.nets import layer
from tests.training.jobs import train, write_job
from tests.training.totals.record_confusion import case
from tests.training.totals.test_sums import confusion, scoring_job

# From scikit-learn, by record_confusion.py.
_MATRIX = [[5, 2, 0, 1, 1, 0], [0, 3, 0, 0, 1, 0], [0, 1, 6, 0, 0, 0], [0, 0, 0, 3, 0, 0]]
_ACCURACY = layer("accuracy", "Accuracy", bottom=["data", "label"])


def matrix_of(job, device="reference"):
    with (backend := open_backend(device)).activate():
        (evaluation,) = Replica(load_job(job), backend, reviews="samples").evaluations
        return evaluation.run(0, SingleCommunicator(), lambda: False).matrix


@pytest.mark.parametrize(("judge", "size"), [(_ACCURACY, 1), (_ACCURACY, 5), (confusion(), 7)])
def test_the_matrix_and_the_mistakes_are_of_all_samples(judge, size, device, tmp_path):
    matrix = matrix_of(scoring_job(tmp_path, [judge], size=size), device)
    assert matrix.among(range(6))[:, :-1].tolist() == [*_MATRIX, [0] * 6, [0] * 6]
    scores, labels, _ = case("samples")
    chances = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    wrong = sorted(np.flatnonzero(scores.argmax(1) != labels), key=lambda n: chances[n, labels[n]])
    assert [each.sample for each in matrix.mistakes] == wrong
    assert [each.probability for each in matrix.mistakes] == pytest.approx(chances[wrong].max(1))


def test_a_run_counts_pixels_only_for_a_confusion_layer(tmp_path):
    ignoring = {"ignore_label": 255}
    assert matrix_of(scoring_job(tmp_path, [_ACCURACY | ignoring], "pixels")) is None
    matrix = matrix_of(scoring_job(tmp_path, [confusion(**ignoring)], "pixels"))
    assert (matrix.total, matrix.unit) == ((case("pixels")[1] != 255).sum(), "pixel")


def photo_job(folder, **fields):
    """The first shard has a damaged image, and then the only mistake."""
    source = photos(folder, ["<b>blue", "green", "red"]) | {"on_damage": "skip"}
    files = {"<b>blue/b.png": (200, 100, 0), "green/a.png": "green", "red/a.png": "red"}
    (paint(folder / "other", files) / "<b>blue/a.png").write_bytes(b"\x89PNG")
    write_weights(folder / "w.safetensors", WEIGHTS)
    data = {"train": source, "test": source | {"path": "other"}}
    return job_file(folder, CLASSIFIER, data, weights="w.safetensors", **fields)


def check_photo_report(page):
    assert "1 of 3 test samples wrong" in page
    (picture,) = re.findall(r'src="data:image/png;base64,(.*?)"', page)
    assert Image.open(io.BytesIO(base64.b64decode(picture))).getpixel((1, 1)) == (200, 100, 0)
    chance = math.exp(2) / (math.exp(2) + math.e + 1)
    assert f'<b>&lt;b&gt;blue</b>, taken for <b class="test">red</b> ({chance:.0%})' in page
    assert "<small>&lt;b&gt;blue/b.png</small>" in page
    assert re.search(r"image_folder \S+/other</th><th>data 3 x 4 x 4, label</th><td>4</td>", page)


def test_the_report_shows_a_mistake_in_its_own_colours(tmp_path):
    job = load_job(
        photo_job(tmp_path, solver={"max_iter": 2, "test_interval": 1, "keep_best": "accuracy"})
    )
    (tmp_path / "out").mkdir()
    trainer = Trainer(job, tmp_path / "out", device="reference", rank=0, size=1)
    assert trainer.run(SingleCommunicator(), lambda: False)
    check_photo_report(page := (tmp_path / "out/report.html").read_text())
    assert f"At step {trainer.best.step}, the best" in page
    assert trainer.best.step < 2
    assert "<dd>0.6667</dd>" in page.partition("best accuracy, at step")[2][:40]

    longer = job.model_copy(update={"solver": job.solver.model_copy(update={"max_iter": 3})})
    resumed = Trainer(longer, tmp_path / "out", device="reference", rank=0, size=1)
    assert resumed.step == 2
    assert resumed.run(SingleCommunicator(), lambda: False)
    check_photo_report(page := (tmp_path / "out/report.html").read_text())
    assert f"At step {trainer.best.step}, the best" in page


@pytest.mark.slow
def test_a_mistake_may_be_another_workers(tmp_path):
    train(photo_job(tmp_path, resources={"threads": 1}), "out", "--workers", "2")
    check_photo_report((tmp_path / "out/report.html").read_text())


def test_of_many_classes_the_most_confused_are_shown(tmp_path):
    labels = np.arange(1000)
    cells = np.r_[
        np.c_[labels, labels, np.full(1000, 40)], np.c_[labels, labels[::-1], labels // 9 + 1]
    ]
    rows = [{"step": n, "phase": "test", "time": 86400, "acc": x} for n, x in enumerate([1, 3, 2])]
    page = render_report(
        load_job(write_job(tmp_path)),
        rows,
        workers=1,
        on_gpus=False,
        matrix=Matrix([f"c{label}" for label in labels], cells),
    ).decode()
    shown = re.findall(r'scope="row" title="(\w+)"', page)
    assert len(shown) == 21
    assert {"c999", "c0", "c990", "c9"} <= set(shown)
    assert len(page) < 200_000
    assert "on 1970-01-02 at 00:00 UTC" in page
    assert "best acc, at step 1</dt><dd>3<" in page
