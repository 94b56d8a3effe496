"""Preemption and time limits on real workers, and the commands that go with them."""

import json
import re

import pytest

import grouphead
from tests.commands import run_grouphead
from tests.service.cluster import kill
from tests.service.tiny_jobs import ENDLESS

pytestmark = pytest.mark.slow

UNTIL_TOLD_TO_STOP = """import logging
handlers = logging.getLogger("grouphead").handlers
while not any(getattr(each, "should_stop", False) for each in handlers):
    threading.Event().wait(0.02)
"""


def history(status):
    return "\n".join(event.text for event in status.events)


def test_a_preempted_job_ends_at_the_bits_of_an_unbroken_run(cluster, held, unbroken):
    cluster.serve("--cpu-workers", "2", "--preempt", "--restarts", "0")
    held.write_layer(at_step_3="tell(); " + UNTIL_TOLD_TO_STOP)
    job = held.submit_and_hold(cluster, "tags=[007, 1e-3]").id
    held.write_layer(at_step_3="pass")
    urgent = held.submit(cluster)
    waiting = cluster.run("status", urgent).stdout
    assert "queue       place 1\nwaiting     it needs 2 CPU worker(s), with 0 of 2 free" in waiting
    assert cluster.run("priority", urgent[:8], "5").returncode == 0
    assert cluster.weights(job) == unbroken(2)
    first, second = map(cluster.client.status, (urgent, job))
    assert first.end_time < second.end_time
    assert (first.state, second.attempt) == ("succeeded", 2)
    assert re.search("attempt 2 began at step [45],", history(second))
    assert f"to make way for job {urgent}, which has a higher priority" in history(second)
    header, row = cluster.run("list", "--tag", "007", "--where", "loss<9").stdout.splitlines()
    assert header.split()[-3:] == ["test:loss", "test:accuracy", "TAGS"]
    *_, loss, accuracy, tags = row.split()
    assert float(loss) == pytest.approx(second.progress.test["loss"], rel=1e-3)
    assert (accuracy, tags) == ("1.0000", "007,1e-3")


@pytest.mark.parametrize("command", ["run", "worker"])
def test_a_time_limit_holds_without_a_cluster_too(tiny, command):
    changes = ENDLESS, "resources.time_limit=3s", "resources.workers=1"
    flags = (word for change in changes for word in ("--set", change))
    done = run_grouphead(command, "job.yaml", "--out", "out", "--json", *flags, cwd=tiny.folder)
    job = json.loads(done.stdout)
    assert (done.returncode, job["state"], job["timed_out"]) == (6, "cancelled", True)
    assert "Reached its time limit" in done.stderr
    # On a busy machine, the time may be up before the first step.
    assert not job["step"] or (tiny.out / f"checkpoints/step-{job['step']:06}.safetensors").exists()


def test_users_and_several_cancellations(cluster, tiny):
    cluster.serve("--no-agent")
    done = cluster.run("user", "set", "ann", "--max-disk", "1.5G", "--max-priority", "-3")
    assert 'no token has the name "ann"' in done.stderr
    kill(cluster.coordinator)
    cluster.serve("--no-agent")
    row = cluster.run("user", "list").stdout.splitlines()[-1]
    assert row.split() == ["ann", "1", "0", "0", "0", "0B/1.5G", "-3", "0s", "0s"]
    ann = json.loads(cluster.run("user", "set", "ann", "--max-disk", "none", "--json").stdout)
    assert (ann["max_disk"], ann["max_priority"]) == (None, -3)
    spec = grouphead.load_job(tiny.folder / "job.yaml")
    a, b = (cluster.client.submit(spec, check=False).id for _ in "ab")
    done = cluster.run("cancel", a, "nothing", b, "--json")
    assert (done.returncode, 'no job "nothing"' in done.stderr) == (5, True)
    assert [(job["id"], job["state"]) for job in json.loads(done.stdout)] == [
        (a, "cancelled"),
        (b, "cancelled"),
    ]
    assert (
        'no job "nothing"' in json.loads(cluster.run("cancel", "nothing", "--json").stdout)["error"]
    )
