"""A lab's day on real hosts, from the command line and in a browser."""

import json
import re
from contextlib import ExitStack, closing

import numpy as np
import pytest
from safetensors.numpy import load, load_file

from tests.service.cluster import kill
from tests.service.tiny_jobs import HeldJob
from tests.service.web.browser import Tab, chromium

SWEEP = """\
job: job.yaml
metric: loss
parameters: {solver.base_lr: [1e-1, 1e-6, 2e-6]}
halving: true
"""

UNTIL_STOPPED = """
import logging
handlers = logging.getLogger("grouphead").handlers
while not any(getattr(each, "should_stop", False) for each in handlers):
    threading.Event().wait(0.02)
"""


@pytest.mark.slow
def test_a_sweep_a_preemption_and_a_killed_coordinator_lose_nothing(cluster, tmp_path, unbroken):
    def serve(web):
        cluster.serve("--no-agent", "--preempt", "--web", web)
        return re.findall(r"dashboard is at (\S+)/", cluster.log("serve"))[-1]

    def as_user(name, *words):
        done = cluster.run(*words, token=tokens[name], cwd=tmp_path / name)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def waits_at_step_3(job):
        return cluster.reach(job, lambda job: (job.state, job.progress.step) == ("running", 3))

    with ExitStack() as stack:
        tab, url = Tab(stack.enter_context(chromium())), serve("0")
        for host in "one", "two":
            cluster.add_agent(host, "--cpu-workers", 1)
        tokens, jobs = {}, {}
        for name in "ann", "bob", "cat":
            (tmp_path / name).mkdir()
            tokens[name] = cluster.client.create_token(name)[1]
            jobs[name] = stack.enter_context(closing(HeldJob(tmp_path / name)))
        # Their jobs get past step 3 only by being preempted or halved.
        for name in "ann", "bob":
            jobs[name].write_layer(at_step_3=UNTIL_STOPPED)
        jobs["cat"].write_layer(at_step_3="hold()")
        (tmp_path / "ann/sweep.yaml").write_text(SWEEP)

        long = as_user("bob", "submit", "job.yaml", "--workers", 1)
        sweep = as_user("ann", "sweep", "sweep.yaml", "--workers", 1)
        trials = cluster.client.sweeps.status(sweep).trials
        good, *poor = (each.job.id for each in sorted(trials, key=lambda each: each.job.name))
        assert {waits_at_step_3(job).workers[0].host for job in (long, good)} == {"one", "two"}

        urgent = as_user("cat", "submit", "job.yaml", "--priority", 100)
        assert {worker.host for worker in waits_at_step_3(urgent).workers} == {"one", "two"}
        tab.log_in(f"{url}/jobs/{long}", tokens["bob"])
        tab.await_text(f"to make way for job {urgent}, which has a higher priority")
        assert tab.find("h1 .state").text.lower() == "queued"

        kill(cluster.coordinator)
        tab.await_text("No answer from the server")
        jobs["cat"].release()
        serve(url.removeprefix("http://"))
        as_user("ann", "wait", sweep)
        tab.await_text("Step 9 of 9")

        for name, job, workers, attempts in (
            ("cat", urgent, 2, 1),
            ("bob", long, 1, 2),
            ("ann", good, 1, 2),
        ):
            status = cluster.client.wait(job, timeout=120)
            assert (status.state, status.owner, status.attempt) == ("succeeded", name, attempts)
            as_user(name, "download", job, "result")
            result = tmp_path / name / "result"
            got = load_file(result / "weights.safetensors")
            np.testing.assert_equal(got, load(unbroken(workers)))
            rows = map(json.loads, (result / "metrics.jsonl").read_text().splitlines())
            assert [row["step"] for row in rows if row["phase"] == "train"] == [*range(1, 10)]
        for status in map(cluster.client.status, poor):
            assert (status.halved, status.checkpoint_step) == (True, status.progress.step)
        assert json.loads(as_user("ann", "compare", sweep, "--json"))[0]["id"] == good

        tab.press("Log out")
        tab.await_text("Log in")
        tab.log_in(f"{url}/sweeps/{sweep}", tokens["ann"])
        rows = tab.browser.find_elements("css selector", ".trials tbody tr")
        assert rows[0].get_attribute("id") == f"job-{good}"
        states = [row.find_element("css selector", ".state").text.lower() for row in rows]
        assert states == ["succeeded", "halved", "halved"]
        assert tab.errors() == []


@pytest.mark.slow
def test_a_trial_with_epochs_is_halved_while_it_is_preempted_and_then_resumes_exactly(
    cluster, held, tmp_path
):
    def with_epochs(*flags):
        return *flags, "--workers", 1, "--set", "solver.max_iter=null", "--set", "solver.epochs=9"

    def has_evaluated(job):
        return job.progress.step == 5 and job.progress.test

    # An epoch is 4 steps, so the first round falls at the first evaluation.
    held.write_layer(
        at_step_3=UNTIL_STOPPED.replace("while", f"while os.path.exists('{held.hold}') and")
    )
    layer = held.folder / "probe_layer.py"
    layer.write_text(layer.read_text().replace("self.step == 3", "self.step == 5"))
    (tmp_path / "sweep.yaml").write_text(SWEEP.replace("1e-1, 1e-6, 2e-6", "1e-6, 1e-1"))
    cluster.serve("--preempt", "--cpu-workers", 1)
    sweep = cluster.run(*with_epochs("sweep", "sweep.yaml"), cwd=tmp_path).stdout.strip()
    trials = cluster.client.sweeps.status(sweep).trials
    poor, good = (each.job.id for each in sorted(trials, key=lambda each: each.job.name))
    cluster.reach(poor, has_evaluated)
    cluster.client.set_priority(good, 1)
    halved = cluster.client.wait(poor, timeout=120)
    held.release()

    status = cluster.client.sweeps.wait(sweep, timeout=120)
    assert (status.state, status.best.job.id) == ("succeeded", good)
    assert (halved.halved, halved.attempt, halved.max_iter) == (True, 1, 36)
    assert halved.checkpoint_step == halved.progress.step
    assert halved.progress.test["loss"] == status.trials[1].value > status.best.value
    cluster.client.resume(poor)
    assert held.run(*with_epochs("--set", "solver.base_lr=1e-6")).returncode == 0
    unbroken = load_file(held.out / "weights.safetensors")
    np.testing.assert_equal(load(cluster.weights(poor)), unbroken)
