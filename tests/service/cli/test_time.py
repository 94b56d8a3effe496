"""What the times are is the benchmarks' business. These tests show where each is put."""

import json

import pytest

from tests.commands import run_grouphead
from tests.training.jobs import CLASSIFIER, user_layer, write_job


@pytest.mark.slow
def test_the_trace_adds_up_to_the_layers_and_phases(tmp_path, two_gpus):
    job = write_job(tmp_path, [*CLASSIFIER[:2], user_layer("gain", "Gain"), *CLASSIFIER[2:]])
    flags = ("--gpus", two_gpus.gpus, "--steps", 2, "--json", "--trace", tmp_path / "trace.json")
    done = run_grouphead("time", job, *flags, env=two_gpus.env)
    assert done.returncode == 0, done.stderr
    times, trace = json.loads(done.stdout), json.loads((tmp_path / "trace.json").read_text())

    phases = {layer["name"]: set(layer["seconds"]) for layer in times["layers"]}
    assert list(phases) == ["hidden", "tanh", "gain", "scores", "loss"]
    assert phases.pop("gain") == {"forward", "backward", "host copies"}
    assert all(each == {"forward", "backward"} for each in phases.values())
    events = trace["traceEvents"]
    assert {event["cat"] for event in events} == times["phases"].keys()
    # Two steps, of two shards on each worker.
    assert sum((event["name"], event["cat"]) == ("loss", "forward") for event in events) == 4
    assert sum(e["dur"] for e in events) / 2e6 == pytest.approx(sum(times["phases"].values()))


@pytest.mark.slow
def test_the_table_names_each_layer_and_no_run_is_left(tmp_path):
    done = run_grouphead("time", write_job(tmp_path), "--steps", 1, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    first_words = [line.split()[0] for line in done.stdout.splitlines() if line]
    assert first_words[:6] == ["layer", "hidden", "tanh", "scores", "loss", "phase"]
    assert not (tmp_path / "runs").exists()
