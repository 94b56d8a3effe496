import json
import re
from pathlib import Path

import pytest
import yaml

import grouphead
from grouphead.runs.plan import plan_run
from grouphead_service.cli.main import main
from tests.commands import run_grouphead
from tests.formats.hub.models import write_model


def test_the_starter_is_whole_and_points_editors_to_its_schema(tmp_path, capsys):
    folder = tmp_path / "my é" / "first job"
    assert main(["init", str(folder)]) == 0
    assert f"grouphead run '{folder}/job.yaml'" in capsys.readouterr().err
    job = grouphead.load_job(folder / "job.yaml")
    plan_run(job, tmp_path / "out")
    assert Path(job.data.test.path).is_relative_to(folder)
    assert (folder / "swish.py").is_file()
    schema = re.match(r"# yaml-language-server: \$schema=(.*)", (folder / "job.yaml").read_text())
    assert '"title": "Grouphead job"' in (folder / schema[1]).read_text()


def test_a_file_in_the_way_is_kept_and_nothing_is_added(tmp_path, capsys):
    (tmp_path / "swish.py").write_text("mine")
    assert main(["init", str(tmp_path)]) == 2
    assert 'swish.py" exists already' in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"swish.py": "mine"}
    assert main(["init", str(tmp_path / "swish.py" / "inside")]) == 2
    assert "Not a directory" in capsys.readouterr().err


@pytest.mark.parametrize(("template", "model"), [("classify", "timm-resnet18"), ("segment", None)])
def test_a_template_is_a_sound_job_with_its_data(tmp_path, monkeypatch, template, model):
    monkeypatch.setenv("GROUPHEAD_CACHE_DIR", str(tmp_path / "cache"))
    assert main(["init", "--template", template, str(tmp_path / "mine")]) == 0
    local = [f"net.pretrained={write_model(tmp_path / 'model', model)}"] if model else []
    job = plan_run(grouphead.load_job(tmp_path / "mine/job.yaml", local), tmp_path / "out").job
    assert {"circle", "square", "triangle"} <= set(job.data.train.classes)
    assert job.solver.max_iter == job.solver.epochs * 96 // job.batch_size


@pytest.mark.slow
def test_the_u_net_learns_its_masks(tmp_path):
    assert main(["init", "--template", "segment", str(tmp_path)]) == 0
    smaller = [
        "data.train.transform={resize: 32, crop_size: 32, mean_value: 128, scale: 0.0156}",
        "net.args={classes: 4, width: 8, depth: 2}",
        "resources.threads=1",
    ]
    done = run_grouphead(
        "run", "job.yaml", *(f"--set={each}" for each in smaller), "--json", cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    # To call every pixel background gives 0.22.
    assert json.loads(done.stdout)["test"]["confusion/mean_iou"] > 0.5


def test_the_language_template_has_enough_text(tmp_path):
    assert main(["init", "--template", "language", str(tmp_path)]) == 0
    data = yaml.safe_load((tmp_path / "job.yaml").read_text())["data"]
    words = len((tmp_path / data["train"]["path"]).read_text().split())
    assert words * data["test"]["split"] > 2 * data["train"]["length"]
