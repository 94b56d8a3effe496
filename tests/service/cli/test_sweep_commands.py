"""Sweeps and comparisons on real workers, from the command line."""

import json
import runpy

import pytest

from tests.pages import ROOT
from tests.service.cluster import kill, until

pytestmark = pytest.mark.slow

SWEEP = """\
job: job.yaml
metric: loss
parameters: {solver.base_lr: [1e-1, 1e-6]}
halving: true
"""


def test_a_sweep_halves_and_outlives_its_coordinator(cluster, held):
    flags = "--cpu-workers", "1"
    cluster.serve(*flags)
    # The second trial waits at step 3, after the first round, until it is told to stop.
    marker = held.folder / "first-is-done"
    held.write_layer(
        at_step_3=f"""
        import logging
        if not os.path.exists({str(marker)!r}):
            tell(); hold(); open({str(marker)!r}, "w").close()
            return
        handlers = logging.getLogger("grouphead").handlers
        while not any(getattr(each, "should_stop", False) for each in handlers):
            threading.Event().wait(0.02)
        """
    )
    (held.folder / "sweep.yaml").write_text(SWEEP)
    submitted = cluster.run(
        "sweep", held.folder / "sweep.yaml", "--workers", "1", "--set", "shard_size=8"
    )
    assert submitted.returncode == 0, submitted.stderr
    (sweep,) = submitted.stdout.split()
    held.events(1)
    held.release()
    until(marker.exists)
    first = next(
        t.job for t in cluster.client.sweeps.status(sweep).trials if t.job.name == "tiny-1"
    )
    cluster.client.wait(first.id)
    kill(cluster.coordinator)
    cluster.serve(*flags)

    waited = cluster.run("wait", sweep)
    assert waited.returncode == 0, waited.stderr
    assert "has succeeded: 1 succeeded, 1 halved" in waited.stderr
    best, poor = json.loads(cluster.run("compare", sweep, "--json").stdout)
    name, value = waited.stdout.split()
    assert (name, float(value)) == ("loss", pytest.approx(best["test"]["loss"], rel=1e-3))
    assert [list(best), best["id"]] == [["id", "name", "state", "settings", "test"], first.id]
    assert [best["settings"], poor["settings"]] == [{"solver.base_lr": x} for x in (0.1, 1e-6)]
    stopped = cluster.client.status(poor["id"])
    assert (stopped.halved, stopped.failure, stopped.checkpointed) == (True, None, True)
    assert stopped.progress.step < 9

    cluster.client.resume(poor["id"])
    cluster.weights(poor["id"])
    mixed = cluster.run("compare", poor["id"], first.id, "--metric", "loss", "--json")
    assert [row["settings"] for row in json.loads(mixed.stdout)] == [
        best["settings"],
        poor["settings"],
    ]
    assert cluster.run("delete", sweep[:5]).returncode == 0
    assert list(cluster.client.jobs()) == []


def test_optuna_drives_the_client(cluster, tiny):
    pytest.importorskip("optuna")
    cluster.serve("--cpu-workers", "2")
    job = tiny.folder / "job.yaml"
    job.write_text(job.read_text().replace("workers: 2", "workers: 1"))
    search = runpy.run_path(str(ROOT / "configs/optuna_search.py"))["search"]
    study = search(cluster.client, str(job), trials=2)
    assert len(list(cluster.client.jobs(tags="optuna", states=["succeeded"]))) == 2
    for trial in study.trials:
        job_id = trial.user_attrs["job"]
        assert trial.value == cluster.client.status(job_id).progress.test["accuracy"]
        solver = cluster.client.settings(job_id)["solver"]
        assert trial.params == {f"solver.{key}": solver[key] for key in ("base_lr", "momentum")}
