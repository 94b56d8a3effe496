import cProfile
import os

import pytest

import grouphead
from grouphead.errors import InputError
from grouphead.formats.job_files import dump_job
from grouphead.formats.job_text import parse_job
from tests.pages import ROOT

DIGITS = ROOT / "configs/digits"

JOB = """\
batch_size: 8
solver: {base_lr: 0.1, max_iter: 4}
data:
  train: {format: image_folder, path: /photos, transform: {mean_file: /mean.npy}}
net:
  - {name: loss, type: InfogainLoss, source: /matrix.npy}
"""


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_the_text_of_a_job_gives_what_its_file_does_but_for_finding_the_data(saved):
    job = parse_job(saved((DIGITS / "job.yaml").read_text()), str(DIGITS), ())
    from_file = grouphead.load_job(DIGITS / "job.yaml")
    assert job.model_copy(update={"data": from_file.data}) == from_file
    assert (job.data.folder, job.data.train.path) == (str(DIGITS), "data/train.npz")
    assert parse_job(dump_job(job), "/elsewhere", ()).data == job.data


def test_no_path_of_the_job_is_looked_at(monkeypatch):
    text, looked = f"{JOB}weights: w.caffemodel\n", []
    parse_job(text, "/home", {"/home/w.caffemodel"})
    with monkeypatch.context() as patch:
        for name in "stat", "lstat", "open", "scandir", "listdir":
            patch.setattr(os, name, lambda *path, **_: looked.append(path))
        patch.setattr("io.open", lambda *path, **_: looked.append(path))
        job = parse_job(text, "/home", {"/home/w.caffemodel"})
    assert (looked, job.weights) == ([], "/home/w.caffemodel")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_iter", "max_itr", '2: .*did you mean "max_iter"'),
        ("/photos", "photos", '4: "photos" is relative'),
        ("  - {name", "  builder: nets:build\n#", "6: a builder is code"),
        ("  - {name", "  pretrained: hf://a/b\n#", "6: .*no pretrained model"),
        ("  - {name", "  path: net.yaml\n#", "6: .*reads no net file"),
        ("net:", "net: net.prototxt\nseed:", "5: .*reads no net file"),
        ("batch_size", "weights: /w.caffemodel\nbatch_size", "1: .*was not uploaded"),
        ("  train", "\ttrain", "4: .*tab"),
    ],
)
def test_a_fault_is_told_with_its_line(old, new, message):
    with pytest.raises(InputError, match=f"^job.yaml:{message}"):
        parse_job(JOB.replace(old, new).replace("seed:\n", "#"), "", ())


def test_the_work_grows_no_faster_than_the_text():
    def calls(count):
        staged = "  - {{name: r{0}, type: ReLU, top: data, include: {{stage: s{0}}}}}\n".format
        steps = f"max_iter: 4, stepvalue: [{', '.join(f'{i + 1}e3' for i in range(count))}]"
        text = JOB.replace("max_iter: 4", steps) + "".join(map(staged, range(count)))
        text = text.replace("/matrix.npy", "/matrix.npy, top: data")
        text = text.replace(
            "net:\n", f"net:\n  freeze: {[f'r{i}' for i in range(count)]}\n  layers:\n"
        )
        with cProfile.Profile() as profile:
            job = parse_job(text, "", ())
        assert {layer.bottom for layer in job.net.layers} == {("data",)}
        assert job.solver.stepvalue[-1] == 1000 * count
        return sum(each.callcount for each in profile.getstats())

    calls(1)  # The first builds the validators.
    assert calls(120) < 4.2 * calls(30)
