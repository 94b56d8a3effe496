"""`grouphead draw`, through the real command."""

import os

import pytest
from PIL import Image

from tests.commands import run_grouphead
from tests.diagnostics.jobs import around, write_job
from tests.diagnostics.test_drawing import needs_graphviz


@pytest.fixture
def job(tmp_path):
    return write_job(tmp_path, around("Clip"))


@needs_graphviz
@pytest.mark.slow
def test_it_writes_a_picture_in_the_format_of_its_name(job, tmp_path):
    assert run_grouphead("draw", job, cwd=tmp_path).stdout == "job-net.svg\n"
    assert ">planted</text>" in (tmp_path / "job-net.svg").read_text()
    run_grouphead("draw", job, "--out", "a net.PNG", cwd=tmp_path)
    with Image.open(tmp_path / "a net.PNG") as image:
        assert image.format == "PNG"


@pytest.mark.slow
def test_without_graphviz_it_gives_the_fix_and_still_writes_dot(job, tmp_path):
    env = os.environ | {"PATH": str(tmp_path)}
    done = run_grouphead("draw", job, cwd=tmp_path, env=env)
    assert (done.returncode, "install the system's graphviz" in done.stderr) == (1, True)
    assert run_grouphead("draw", job, "--out", "net.dot", cwd=tmp_path, env=env).returncode == 0
    assert (tmp_path / "net.dot").read_text().startswith("digraph")


@pytest.mark.parametrize(
    ("out", "cause"), [("job.yaml", "must end in"), ("no/net.dot", "cannot write")]
)
@pytest.mark.slow
def test_a_wrong_out_is_refused(out, cause, job, tmp_path):
    before = job.read_text()
    done = run_grouphead("draw", job, "--out", out, cwd=tmp_path)
    assert (done.returncode, cause in done.stderr, job.read_text()) == (2, True, before)
