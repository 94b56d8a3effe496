"""The README's and the task pages' commands run, and print what the pages show.

test_installation.py follows the tutorial in the same way, from a wheel.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import environment
from tests.pages import ROOT, follow, missing_lines, save_files, sessions

_NET = """
layer { name: "data" type: "DummyData" top: "data" top: "label"
        dummy_data_param { shape { dim: 4 dim: 3 } shape { dim: 4 } } }
layer { name: "ip" type: "InnerProduct" bottom: "data" top: "ip"
        inner_product_param { num_output: 2 } }
layer { name: "accuracy" type: "Accuracy" bottom: "ip" bottom: "label" top: "accuracy"
        include { phase: TEST } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "ip" bottom: "label" top: "loss" }
"""
_SOLVER = 'net: "net.prototxt" base_lr: 0.1 max_iter: 2 display: 2 test_iter: 1 test_interval: 2'
_SCRIPT = """import caffe
solver = caffe.SGDSolver("solver.prototxt")
solver.step(1)
solver.net.save("scripted.caffemodel")
"""

_DIGITS = "grouphead init digits\n"
_IMAGES = "python make_images.py\n"
_SERVE = next(script for script, _ in sessions("docs/tutorial.md") if "grouphead serve" in script)

# Pages that are followed in one folder, and what their reader is taken to have done before.
_TASKS = {
    "training results": _DIGITS,
    "checkpoints": _DIGITS
    + "grouphead run digits/job.yaml --out runs/long --set solver.max_iter=9",
    "job-files diagnostics testing-layers verifying profiling": _DIGITS,
    "solvers debugging nodes": _DIGITS,
    "traced-layers python-layers": "",
    "data data-checks json-output slurm": _IMAGES,
    "models metrics export": _IMAGES + "grouphead run shapes.yaml --out runs/shapes",
    "queue security sharing": _IMAGES + _SERVE,
    "caffe caffe-import": "",
}


@pytest.fixture
def reader(tmp_path):
    """A folder like a reader's, and an environment whose `grouphead` is this checkout's."""
    tools = tmp_path / ".venv/bin"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tools.parent], check=True)
    (tools / "grouphead").write_text(
        f'#!/bin/sh\nexec "{sys.executable}" -P -m grouphead_service "$@"\n'
    )
    (tools / "grouphead").chmod(0o755)
    for name in ("configs", "Makefile", "pyproject.toml"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "net.prototxt").write_text(_NET)
    (tmp_path / "solver.prototxt").write_text(_SOLVER)
    (tmp_path / "solve.py").write_text(_SCRIPT)
    save_files("docs/tutorial.md", tmp_path)
    inherited = ("GROUPHEAD_", "MAKE")
    env = {key: value for key, value in environment().items() if not key.startswith(inherited)}
    return tmp_path, env


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("make") is None, reason="needs make")
def test_the_readme(reader):
    folder, env = reader
    # Installing needs a network, so it is marked as done. test_makefile.py covers it.
    steps = [("make --touch .venv/has-project", None), *sessions("README.md")]
    printed = follow(steps, folder, env)
    accuracies = [line.split()[1] for line in printed.splitlines() if line.startswith("accuracy ")]
    digits, fine_tuned = map(float, accuracies)
    assert digits >= 0.97
    assert fine_tuned >= 0.9
    labels = [line.split(",")[1] for line in (folder / "labels.csv").read_text().splitlines()]
    assert labels.count("circle") >= 36
    assert (folder / "solver_iter_2.caffemodel").exists()
    assert (folder / "scripted.caffemodel").exists()


@pytest.mark.slow
@pytest.mark.parametrize("names", _TASKS)
def test_a_task_page(reader, names):
    folder, env = reader
    (tools := folder / "tools").mkdir()
    (tools / "grouphead").symlink_to(folder / ".venv/bin/grouphead")
    env["PATH"] = os.pathsep.join([str(tools), str(Path(sys.executable).parent), env["PATH"]])
    steps = [(_TASKS[names], None)]
    for name in names.split():
        shown = [step for step in sessions(f"docs/{name}.md") if step[1]]
        assert shown, name
        steps += shown
    follow(steps, folder, env)


@pytest.mark.parametrize(
    ("printed", "missing"),
    [
        ("job 0123456789ab\nmore\nloss   2e-05\nWrote 7 files\n", []),
        ("job 0123456789ab\nloss nan\nWrote 7 files\n", ["loss 0.5", "Wrote ..."]),
        ("job 0123456789ab\nWrote 7 files\nloss 1\n", ["Wrote ..."]),
        ("job 0123456789ab failed\n", ["job fedcba987654", "loss 0.5", "Wrote ..."]),
    ],
)
def test_output_is_compared_by_its_shape(printed, missing):
    assert missing_lines("job fedcba987654\n...\nloss 0.5\nWrote ...\n", printed) == missing
