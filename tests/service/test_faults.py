"""A real cluster under each kind of fault. Each job must end at the bits of an unbroken run."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.service.cluster import PATIENCE, kill, until
from tests.service.tiny_jobs import assert_same_to_rounding, wait_until_gone

ONE_WORKER = "resources.workers=1"
SHORT_HOST_TIMEOUT = ("--host-timeout", "4")

slow = pytest.mark.slow


@pytest.fixture
def check(cluster, held, unbroken):
    """Lets the job go on, and checks its end. Gives its status."""

    def check(job_id, on_fewer=False):
        held.release()
        weights = cluster.weights(job_id)
        if on_fewer:
            assert_same_to_rounding(weights, unbroken(2))
        else:
            assert weights == unbroken(len(cluster.client.status(job_id).workers))
        lines = (cluster.folder / job_id / "metrics.jsonl").read_text().splitlines()
        rows = [(row["phase"], row["step"]) for row in map(json.loads, lines)]
        assert rows == [*(("train", step) for step in range(1, 10)), ("test", 9)]
        until(lambda: not cluster.workers() and not any(cluster.folder.glob("**/attempt-*")))
        assert "held" not in [device.state for device in cluster.client.devices()]
        memory = (name for event in getattr(held, "told", ()) for name in event["shared_memory"])
        assert [name for name in memory if Path(name).exists()] == []
        return cluster.client.status(job_id)

    return check


def history(status):
    return "\n".join(event.text for event in status.events)


def with_agents(cluster, *flags):
    cluster.serve("--no-agent", *flags)
    for name in "ab":
        cluster.add_agent(name, "--cpu-workers", "1")


@pytest.mark.slow
def test_a_killed_worker(cluster, held, check):
    job = held.submit_and_hold(cluster.serve("--cpu-workers", "2"))
    os.kill(job.workers[1].pid, signal.SIGKILL)
    status = check(job.id)
    assert "rank 1 on cpu failed some time after step" in history(status)
    assert "attempt 2 began at step 2, with 2 cpu worker(s)" in history(status)
    assert b"".join(cluster.client.logs(job.id, rank=1)).count(b"rank 1 of 2 starts") == 2
    kept = sorted(path.name for path in (cluster.folder / job.id / "checkpoints").iterdir())
    assert kept == [f"step-00000{step}.safetensors" for step in (6, 8, 9)]


@slow
def test_a_worker_that_freezes_while_its_peer_is_in_an_all_reduce(cluster, held, check):
    held.write_layer(
        at_step_3=f"if self.shard == 1 and os.path.exists({str(held.hold)!r}): "
        "os.kill(os.getpid(), signal.SIGSTOP)"
    )
    job = held.submit(cluster.serve("--cpu-workers", "2"), stall_timeout=4)
    cluster.reach(job, lambda job: job.attempt == 2)
    assert "rank 1 on cpu failed after step" in history(status := check(job))
    assert "did not finish a step within 4 s" in history(status)


@slow
def test_a_layer_that_hangs_is_named_when_no_restart_is_left(cluster, held):
    held.write_layer(at_step_3="if self.shard == 1: hang()")
    job = held.submit(cluster.serve("--cpu-workers", "2", "--stall-timeout", "3"), restarts=0)
    failure = cluster.client.wait(job, timeout=PATIENCE).failure
    assert (failure.kind, failure.rank) == ("timeout", 1)
    assert "in at_step_3" in failure.detail


@slow
def test_a_start_that_hangs_and_three_restarts_at_most(cluster, held, check):
    held.write_layer(setup="hold()")
    cluster.serve("--cpu-workers", "1")
    status = cluster.client.wait(held.submit(cluster, ONE_WORKER, start_timeout=0.3))
    assert (status.state, status.attempt, status.failure.kind) == ("failed", 4, "timeout")
    job = held.submit(cluster, ONE_WORKER)
    os.kill(cluster.reach(job, lambda j: j.workers and j.workers[0].pid).workers[0].pid, 9)
    assert "failed while starting" in history(check(job))


@slow
@pytest.mark.parametrize(
    ("fault", "message", "saved"),
    [
        ("raise KeyError('mine')", "KeyError", 3),
        ("top[0].data[...] = float('nan')", "NaN", 2),
        ("raise MemoryError", "MemoryError", 3),
    ],
)
def test_the_jobs_own_faults_are_not_retried(cluster, held, fault, message, saved):
    source = held.folder / "probe_layer.py"
    source.write_text(source.read_text().replace("self.at_step_3()", fault))
    job = held.submit(cluster.serve("--cpu-workers", "1"), ONE_WORKER)
    status = cluster.client.wait(job, timeout=PATIENCE)
    assert (status.state, status.attempt, status.checkpoint_step) == ("failed", 1, saved)
    assert message in status.failure.message


@slow
def test_a_killed_agent_leaves_no_worker_and_the_job_goes_on_with_fewer(cluster, held, check):
    with_agents(cluster, *SHORT_HOST_TIMEOUT)
    job = held.submit_and_hold(cluster, "resources.min_workers=1")
    assert [worker.host for worker in job.workers] == ["a", "b"]
    kill(cluster.agents["a"])
    wait_until_gone([job.workers[0].pid])
    cluster.reach(job.id, lambda job: [worker.host for worker in job.workers] == ["b"])
    cluster.add_agent("a", "--cpu-workers", "1")
    status = check(job.id, on_fewer=True)
    assert "attempt 2 began at step 2, with 1 cpu worker(s) on b" in history(status)


@slow
def test_the_worker_of_a_frozen_agent_ends_itself(cluster, held, check):
    with_agents(cluster, *SHORT_HOST_TIMEOUT)
    job = held.submit_and_hold(cluster, ONE_WORKER)
    frozen = cluster.agents[job.workers[0].host]
    frozen.send_signal(signal.SIGSTOP)
    wait_until_gone([job.workers[0].pid])
    frozen.send_signal(signal.SIGCONT)
    assert 'lost with the agent on "a"' in history(check(job.id))
    until(lambda: [device.state for device in cluster.client.devices()] == ["free", "free"])


@slow
def test_an_agent_that_is_told_to_stop_hands_back_its_job(cluster, held, check):
    with_agents(cluster, "--restarts", "0")
    held.write_layer(at_step_3="tell(shared_memory=[]); hold(); threading.Event().wait(1)")
    job = held.submit_and_hold(cluster, ONE_WORKER)
    cluster.agents["a"].terminate()
    cluster.reach(job.id, lambda job: "is leaving" in history(job))
    assert "queued again\nattempt 2 began" in history(check(job.id))
    assert cluster.agents["a"].wait(PATIENCE) == 0


@slow
def test_no_step_is_lost_when_all_stop_at_once_and_return_with_a_new_token(cluster, held, check):
    flags = "--no-agent", "--restarts", "0", "--agent-token-file", cluster.folder / "given"

    def serve(token):
        flags[-1].write_text(token)
        cluster.serve(*flags)

    serve(old := "0123456789abcdef" * 2)
    agent = cluster.start_agent("a", old, "--cpu-workers", "1")
    held.write_layer(at_step_3="tell(shared_memory=[]); hold(); threading.Event().wait(1)")
    job = held.submit_and_hold(cluster, ONE_WORKER)
    assert kill(cluster.coordinator, signal.SIGTERM) == 0
    agent.terminate()
    until(lambda: "waiting for this host's jobs" in cluster.log("a"))
    serve(new := "fedcba9876543210" * 2)
    cluster.reach(job.id, lambda job: "is leaving" in history(job))
    held.release()
    assert agent.wait(PATIENCE) == 0
    queued = cluster.client.status(job.id)
    assert (queued.state, queued.checkpoint_step > 3) == ("queued", True)
    held.hold.touch()
    cluster.start_agent("a", new, "--cpu-workers", "1")
    assert check(job.id).attempt == 2


@slow
def test_a_job_carries_on_while_its_coordinator_is_killed_and_frozen(cluster, held, check):
    with_agents(cluster, *SHORT_HOST_TIMEOUT)
    job = held.submit(cluster)
    cluster.reach(job, lambda job: job.workers and all(worker.pid for worker in job.workers))
    kill(cluster.coordinator)
    cluster.serve("--no-agent", *SHORT_HOST_TIMEOUT)
    before = cluster.reach(job, lambda job: job.checkpoint_step == 2)
    cluster.coordinator.send_signal(signal.SIGSTOP)
    with pytest.raises(TimeoutError):
        cluster.client.wait(job, timeout=5)
    cluster.coordinator.send_signal(signal.SIGCONT)
    queued = held.submit(cluster)
    kill(cluster.coordinator)
    held.release()
    until(lambda: any(cluster.folder.glob("a/*/output/weights.safetensors")))
    held.hold.touch()
    cluster.serve("--no-agent")
    cluster.client.cancel(queued, force=True)
    status = check(job)
    assert (status.attempt, status.workers) == (1, before.workers)


@slow
def test_a_killed_serve_takes_its_workers_and_resumes_past_a_torn_checkpoint(cluster, held, check):
    flags = "--cpu-workers", "2", "--restarts", "0"
    job = held.submit(cluster.serve(*flags), "solver.snapshot=1")
    cluster.reach(job, lambda job: job.checkpoint_step == 3)
    held.told, token = held.events(2), cluster.token
    pids = [process.pid for process in cluster.processes()]
    kill(cluster.coordinator)
    wait_until_gone(pids)
    torn = cluster.state / "jobs" / job / "checkpoints" / "step-000003.safetensors"
    torn.write_bytes(torn.read_bytes()[:-4] + bytes(4))
    assert cluster.serve(*flags).token == token
    status = check(job)
    assert status.attempt == 2
    assert sum("step-000003.safetensors is damaged" in each for each in status.notices) == 1


@slow
def test_a_death_and_then_a_full_disk_while_a_checkpoint_is_written(cluster, held, check):
    held.write_layer(
        at_step_3=f"""
        if self.shard == 1:
            return
        for thread in threading.enumerate():
            if thread.name == "checkpoint":
                thread.join()  # The faults are for step 4's write, and step 2's may not have ended.
        if not os.path.exists({str(held.hold)!r} + "-once"):
            open({str(held.hold)!r} + "-once", "w").close()
            os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        elif os.path.exists({str(held.hold)!r}):
            def full(descriptor):
                raise OSError(28, os.strerror(28))
            os.fsync = full
        """
    )
    job = held.submit(cluster.serve("--cpu-workers", "1"), ONE_WORKER)
    status = cluster.client.wait(job, timeout=PATIENCE)
    assert (status.state, status.attempt, status.checkpoint_step) == ("failed", 2, 2)
    assert "No space left on device" in status.failure.message
    cluster.client.resume(job)
    assert "attempt 3 began at step 2" in history(check(job))


@slow
def test_a_job_without_snapshots_is_checkpointed_by_the_clock(cluster, held):
    cluster.serve("--cpu-workers", "1", "--checkpoint-every", "0.2")
    held.release()
    job = held.submit(cluster, ONE_WORKER, "solver.snapshot=0", "solver.max_iter=100000000")
    assert cluster.reach(job, lambda job: job.checkpoint_step).state == "running"
    assert kill(cluster.coordinator, signal.SIGTERM) == 0
    status = cluster.serve("--no-agent").client.status(job)
    assert (status.state, status.events[-1].text) == ("queued", "queued again")


@slow
def test_an_error_on_another_host_than_rank_0s_costs_no_step(cluster, held, check):
    held.write_layer(
        at_step_3=f"assert self.shard == 0 or not os.path.exists({str(held.hold)!r}), 'bad sample'"
    )
    with_agents(cluster)
    failed = cluster.client.wait(job := held.submit(cluster), timeout=PATIENCE)
    assert (failed.failure.rank, failed.checkpoint_step) == (1, 3)
    assert "bad sample" in failed.failure.message
    held.hold.unlink()
    cluster.client.resume(job)
    cluster.client.wait(job, timeout=PATIENCE)
    held.hold.touch()
    assert "began at step 3" in history(check(job))


@slow
def test_a_cancelled_job_has_the_weights_and_the_report_of_its_last_step(cluster, held):
    job = held.submit_and_hold(cluster.serve("--cpu-workers", "2"), "solver.max_iter=1000000")
    cluster.client.cancel(job.id)
    held.release()
    step = cluster.client.wait(job.id, timeout=PATIENCE).checkpoint_step
    cluster.client.download(job.id, out := cluster.folder / "out")
    assert f"Stopped after {step:,} of 1,000,000 steps" in (out / "report.html").read_text()
    saved = load_file(out / f"checkpoints/step-{step:06d}.safetensors")
    weights = load_file(out / "weights.safetensors")
    np.testing.assert_equal(
        {f"weights/{key}": values for key, values in weights.items()},
        {key: values for key, values in saved.items() if key.startswith("weights/")},
    )
