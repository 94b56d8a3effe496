"""The queue and its hosts, as these come and go."""

import pytest

from grouphead.errors import InputError
from grouphead_service.settings import Deadlines
from tests.service.cluster import until
from tests.service.staging import Host, refusal


def states(server):
    return [device.state for device in server.client.devices()]


def test_a_job_is_told_why_it_waits(server):
    host = Host(server, devices=["cuda:0", {"name": "cuda:1", "busy_with": "process 7"}, "cuda:2"])
    host.claim(server.submit())
    large, behind, vast = (server.submit(workers=count) for count in (2, 2, 4))
    why = "it needs 2 GPU(s), with 1 of 3 free, 1 held by jobs, 1 in use outside the service"
    assert server.reach(large, lambda job: job.waiting.reason == why)
    assert (
        server.client.status(behind).waiting.reason
        == f"{why}; 1 job(s) are ahead of it in the queue"
    )
    waiting = server.client.status(vast).waiting
    assert waiting.is_too_large
    assert "needs 4 GPU(s) or 4 CPU worker(s), and all the hosts" in waiting.reason
    assert [device.reason for device in server.client.devices()] == [None, "process 7", None]
    host.state.devices[1].busy_with = ""
    host.report()
    placed = server.reach(large, lambda job: job.workers)
    assert [worker.device for worker in placed.workers] == ["cuda:1", "cuda:2"]


def test_priority_goes_before_age(server):
    old, urgent, lazy = (server.submit(priority=priority) for priority in (0, 1, -1))
    young = server.submit()
    server.stop()
    server.start()
    host = Host(server, devices=["cpu"])
    for job in urgent, old, young, lazy:
        host.claim(job)
        server.client.cancel(job)
        host.exit()


def test_a_small_job_borrows_a_device_and_gives_it_back(server):
    a, b = Host(server, "a", ["cpu"]), Host(server, "b", ["cpu"])
    first, large, small = server.submit(), server.submit(workers=2), server.submit()
    a.claim(first), b.claim(small)
    assert not b.train(step=3)
    server.client.cancel(first)
    a.exit()
    server.reach(large, lambda job: "checkpointing" in job.waiting.reason)
    later = server.submit()
    assert b.progress(step=4)
    b.finish(completed=False)
    b.upload("checkpoints/step-000004.safetensors", b"4")
    b.exit()
    server.reach(large, lambda job: job.state == "running")
    status = server.client.status(small)
    assert (status.state, status.progress.step, status.events[-1].text) == (
        "queued",
        4,
        "queued again",
    )
    assert server.client.status(later).attempt == 0


def test_a_job_outlasts_a_broken_stream_and_the_coordinator(server):
    host, job = Host(server), server.submit(workers=2)
    host.claim(job)
    host.train(step=3)
    host.stream.cancel()
    host.attach()
    server.stop()
    server.start()
    host.attach()
    host.progress(step=4)
    status = server.client.status(job)
    assert (status.state, status.attempt, status.progress.step) == ("running", 1, 4)


def test_a_silent_host_is_given_up_and_its_device_is_not_used_until_its_worker_is_gone(staging):
    server = staging.start(deadlines=Deadlines(host=1.5))
    host, job = Host(server, devices=["cpu"]), server.submit()
    host.claim(job)
    status = server.reach(job, lambda job: job.waiting and "offline" in job.waiting.reason)
    assert 'lost with the agent on "a"' in status.events[-2].text
    assert status.events[-1].text == "queued again, for restart 1 of 3"
    assert refusal(list, host.stream)[0] == "UNAVAILABLE"
    host.attach()
    assert (list(host.orders), states(server)) == ([], ["busy"])
    host.exit()
    host.claim(job, 2)


def test_a_host_that_went_with_the_coordinator_costs_no_restart(staging):
    server = staging.start(restarts=0)
    job = server.submit()
    Host(server).claim(job)
    server.stop()
    server.start(restarts=0)
    host = Host(server, instance="second")
    host.claim(job, 2)
    host.stream.cancel()
    until(lambda: "offline" in states(server))
    Host(server, instance="third")
    assert server.client.wait(job).failure.kind == "lost"


def test_a_host_that_leaves_hands_back_its_jobs_and_may_be_forgotten(server):
    host, job = Host(server), server.submit()
    host.claim(job)
    host.train()
    with pytest.raises(InputError, match="first stop its agent"):
        server.client.forget_host("a")
    host.state.leaving = True
    host.report()
    until(host.progress)
    host.finish(completed=False)
    with pytest.raises(StopIteration):
        host.exit()
    assert states(server) == ["offline"] * 2
    server.reach(job, lambda job: "2 on hosts that are offline" in job.waiting.reason)
    server.client.forget_host("a")
    server.reach(job, lambda job: job.waiting.is_too_large)


def test_a_host_that_leaves_before_it_has_sent_the_results_costs_no_restart(staging):
    server = staging.start(restarts=0)
    host, job = Host(server), server.submit()
    host.claim(job)
    host.train()
    host.finish(completed=True)
    host.state.leaving = True
    host.exit(done=False)
    until(lambda: "offline" in states(server))
    host.stream.cancel()
    until(lambda: server.coordinator.hosts.get("a").stream is None)
    Host(server, instance="second")
    assert server.reach(job, lambda job: job.attempt == 2 or job.state == "failed").attempt == 2


def test_no_name_or_gpu_is_offered_twice(server):
    gpu = {"name": "cuda:0", "uuid": "GPU-1"}
    first = Host(server, "a", [gpu])
    assert refusal(Host, server, "a", instance="other")[0] == "ALREADY_EXISTS"
    assert "already offers" in refusal(Host, server, "b", [gpu])[1]
    assert refusal(Host, server, "../b")[0] == refusal(Host, server, "b", ["tpu"])[0]
    assert first.stream.is_active()


def test_running_out_of_memory_is_not_retried(server):
    host, job = Host(server), server.submit()
    host.claim(job)
    host.exit(out_of_memory=True)
    status = server.client.wait(job)
    assert (status.state, status.attempt, status.failure.kind) == ("failed", 1, "error")
