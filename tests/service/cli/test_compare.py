import json

import numpy as np
import pytest
import safetensors.numpy

from grouphead.errors import InputError
from grouphead_service.cli.comparing import compare
from grouphead_service.cli.output import printable
from tests.service.staged_sweeps import complete, submit_sweep, sweep_request
from tests.service.staging import Host


def write_run(folder, rate, best=None, **results):
    folder.mkdir(parents=True)
    solver = {"base_lr": rate, "max_iter": 9} | ({"keep_best": "accuracy"} if best else {})
    (folder / "job.yaml").write_text(json.dumps({"name": "tiny", "solver": solver}))
    rows = [{"step": 9, "phase": "train", "loss": rate}]
    rows += [{"step": 9, "phase": "test", **results}] * bool(results)
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    notes = {"step": "3", "best_output": "accuracy", "best_value": str(best)}
    for name, metadata in {"weights": {"step": "9"}, **({"best": notes} if best else {})}.items():
        safetensors.numpy.save_file({"w": np.ones(1)}, folder / f"{name}.safetensors", metadata)


def order(*words, client=None, metric=None, goal=None):
    return [row.job.id for row in compare(words, client, metric, goal).rows]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_folders_come_best_first(tmp_path):
    write_run(tmp_path / "runs/a", 0.1, loss=0.5, accuracy=0.8)
    write_run(tmp_path / "runs/b", 0.2, loss=0.6, accuracy=0.9)
    write_run(tmp_path / "runs/c", 0.3, loss=None, accuracy=None)
    write_run(tmp_path / "runs/d", 0.4, loss=0.4, accuracy=0.8)
    assert order("runs", "runs/a") == ["runs/b", "runs/d", "runs/a", "runs/c"]
    assert order("runs", metric="loss") == ["runs/d", "runs/a", "runs/b", "runs/c"]
    assert order("runs", metric="loss", goal="max") == ["runs/b", "runs/a", "runs/d", "runs/c"]
    assert compare(["runs/c", "runs/b"], None, None, None).rows[0].as_json() == {
        "id": "runs/b",
        "name": "tiny",
        "state": "succeeded",
        "settings": {"solver.base_lr": 0.2},
        "test": {"loss": 0.6, "accuracy": 0.9},
    }
    with pytest.raises(InputError, match='did you mean "accuracy"'):
        order("runs", metric="acuracy")
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="holds no run"):
        order("empty")


def test_keep_bests_value_counts_and_that_is_said(tmp_path):
    write_run(tmp_path / "a", 0.1, accuracy=0.8)
    write_run(tmp_path / "b", 0.1, best=0.85, accuracy=0.7)
    ranking = compare(["a", "b"], None, None, None)
    assert [row.test for row in ranking.rows] == [{"accuracy": 0.85}, {"accuracy": 0.8}]
    assert "1 run(s) with keep_best" in ranking.explanation


def test_the_goal_is_the_one_that_keep_best_had(tmp_path):
    write_run(tmp_path / "a", 0.1, best=0.5, accuracy=0.6)
    write_run(tmp_path / "b", 0.1, best=0.2, accuracy=0.2)
    assert order("a", "b") == ["b", "a"]


def test_runs_without_test_data_go_by_their_training_loss(tmp_path):
    write_run(tmp_path / "a", 0.2)
    write_run(tmp_path / "b", 0.1)
    assert order("a", "b") == ["b", "a"]


def test_a_sweep_compares_with_a_folder_and_keeps_its_settings_private(server, tmp_path):
    sweep, (first, second) = submit_sweep(server, sweep_request(1, 2, goal="GOAL_MIN"))
    complete(Host(server, devices=["cpu"]), first, (90, 0.5))
    write_run(tmp_path / "a", 0.2, accuracy=0.25)
    ann, bob = server.client_of("ann"), server.client_of("bob")
    rows = compare([sweep, "a"], ann, None, None).rows
    rates = [(row.job.id, row.settings["solver.base_lr"]) for row in rows]
    assert rates == [("a", 0.2), (first, 0.1), (second, 0.1)]
    for words in [sweep], [first, second]:
        assert [row.as_json()["settings"] for row in compare(words, bob, None, None).rows] == [
            {}
        ] * 2


def test_text_cannot_reverse_what_follows_it_in_a_terminal():
    assert printable("a\u202eb\u2066\x1b\u05d0") == "a\\u202eb\\u2066\\x1b\u05d0"


def test_a_variable_that_only_one_run_sets_gets_no_column(tmp_path):
    for name, variables in {"a": {"ONE": "1", "TWO": "1"}, "b": {"TWO": "2"}, "c": {}}.items():
        write_run(tmp_path / name, 0.1, loss=1)
        (tmp_path / name / "job.yaml").write_text(
            json.dumps({"environment": {"variables": variables}})
        )
    header = compare(["."], None, None, None).table().splitlines()[0]
    assert header.split()[-2:] == ["test:loss", "environment.variables.TWO"]
