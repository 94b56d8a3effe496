import json
import os
import re

import numpy as np
import pytest

from grouphead.formats.weights import write_weights
from grouphead.runs.locking import locked
from grouphead_service.web.dashboards import folder_dashboard
from tests.service.web.visitors import Visitor, served


def write_run(folder, steps=4, trained=None, notes=None, rate=0.1):
    (folder / "logs").mkdir(parents=True)
    (folder / "job.yaml").write_text(f"batch_size: 8\nsolver: {{base_lr: {rate}, max_iter: 4}}\n")
    rows = [{"step": n, "phase": "train", "time": n, "loss": 1 / n} for n in range(1, steps + 1)]
    rows.insert(1, {"step": 1, "phase": "test", "accuracy": rate})
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows) + '{"st')
    if trained:
        write_weights(folder / "weights.safetensors", {"a": [np.ones(1)]}, trained, notes=notes)
    return folder


@pytest.fixture
def top(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def reader(server, top):
    with served(server, lambda: folder_dashboard(top, [], has_login=False)[0]) as url:
        yield Visitor(url)


def ids(reader):
    links = re.findall('class="name" href="/jobs/(.*?)">(.*?)<', reader.get("/").source)
    return {name: job for job, name in links}


@pytest.mark.slow
def test_each_run_has_the_state_that_its_files_show(reader, top):
    assert "No runs here yet" in reader.get("/").text
    write_run(top / "a/done", trained=4, rate=0.5)
    write_run(top / "early", 2, 2, {"finished_early": "true"})
    write_run(top / "stopped", 2, 2)
    write_run(top / "between", 2, 3)
    log = "10:00 INFO rank 0 of 1\n10:01 INFO failed\n  File a.py\nValueError: oops\nand more\n"
    (write_run(top / "broken", 1) / "logs/rank-0.log").write_text(log)
    (write_run(top / "odd") / "job.yaml").write_bytes(b"\0[")
    with locked(write_run(top / "live", 3)):
        text, jobs = reader.get("/").text, ids(reader)
    for name, shown in {
        "a/done": "succeeded 4 of 4 0.25 accuracy 0.5",
        "early": "succeeded 2 of 4 · stopped early",
        "stopped": "cancelled 2 of 4",
        "between": "cancelled 3 of 4",
        "broken": "failed ValueError: oops",
        "live": "running 3 of 4 · 1 s left",
        "odd": "cancelled 4 steps",
    }.items():
        assert f"{name} {shown}" in text
        assert jobs[name] not in text
    for tab in "", "/logs", "/net", "/settings", "/files":
        assert {reader.get(f"/jobs/{jobs[name]}{tab}").status for name in ("odd", "broken")} == {
            200
        }
    comparison = reader.get(f"/compare?id={jobs['a/done']}&id={jobs['early']}")
    assert "solver.base_lr 0.5 0.1" in comparison.text
    assert 'title="The best">0.5<' in comparison.source
    assert reader.get("/?q=accuracy%3E0.2").source.count('id="job-') == 1


def test_nothing_outside_the_folder_is_read_and_nothing_is_changed(reader, top, tmp_path):
    outside, run = write_run(tmp_path / "outside", rate=0.77), write_run(top / "run")
    (top / "linked").symlink_to(outside)
    (run / "folder").symlink_to(outside)
    (run / "inside.txt").symlink_to("../notes.txt")
    (top / "notes.txt").write_text("fine")
    (run / ".env").write_text("0.77")
    os.mkfifo(run / "pipe")
    for name in "metrics.jsonl", "job.yaml", "logs/rank-0.log":
        (run / name).unlink(missing_ok=True)
        (run / name).symlink_to(outside / name.replace("logs/rank-0.log", "job.yaml"))
    ((name, job),) = ids(reader).items()
    assert name == "run"
    for tab in "", "/logs", "/settings", "/files":
        assert "0.77" not in reader.get(f"/jobs/{job}{tab}").text
    assert "File Size Download inside.txt 4 B Download" in reader.get(f"/jobs/{job}/files").text
    for path in "job.yaml", "folder/job.yaml", ".env", "pipe", "../../outside/job.yaml":
        assert reader.get(f"/jobs/{job}/files/{path}").status in (400, 404)
    assert reader.post(f"/jobs/{job}/delete").status == 405
    assert reader.get("/", {"Host": "other.invalid"}).status == 400
