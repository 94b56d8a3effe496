"""Turns, preemption, limits and the search for jobs, through the API of a real coordinator."""

import math

import pytest

from grouphead.errors import InputError
from grouphead_api.connection import bearer
from grouphead_api.v1 import jobs_pb2
from grouphead_service import DeniedError, NotFoundError
from grouphead_service.settings import Sharing
from grouphead_service.status import UserLimits
from tests.service.staging import SECONDS, Host
from tests.service.tiny_jobs import job_spec


def checkpoint_and_stop(host, step):
    host.finish(completed=False)
    host.upload(f"checkpoints/step-{step:06}.safetensors", b"state")
    host.exit()


def succeed(host, job, **progress):
    host.claim(job)
    host.train(**progress)
    host.finish(completed=True)
    host.exit()


def told(text):
    return lambda job: any(text in event.text for event in job.events)


def user(server, name):
    return next(each for each in server.client.users() if each.name == name)


def test_turns_and_limits_outlast_a_restart(server):
    host = Host(server, devices=["cpu"])
    first, second = server.submit("ann"), server.submit("ann")
    server.client.set_user("ann", weight=2, max_devices=1, max_priority=3, max_disk="1G")
    host.claim(first)
    host.train()
    late = server.submit("bob")
    assert [server.client.status(job).waiting.place for job in (late, second)] == [1, 2]
    host.finish(completed=True)
    host.exit()
    host.claim(late)
    spent = server.client.status(first).run_seconds
    server.stop()
    server.start()
    ann, bob = user(server, "ann"), user(server, "bob")
    assert ann.limits == UserLimits(2, 1, 3, 2**30)
    assert ann.device_seconds == {"cpu": pytest.approx(spent, rel=0.01), "cuda": 0}
    assert spent > 0
    assert [(each.running, each.queued, each.devices) for each in (ann, bob)] == [
        (0, 1, 0),
        (1, 0, 1),
    ]
    assert bob.device_seconds["cpu"] > 0
    lifted = server.client.set_user("ann", max_devices="none", max_priority=0)
    assert lifted.limits == UserLimits(2, None, 0, 2**30)


def test_a_priority_preempts_across_a_restart_and_costs_no_restart(staging):
    server = staging.start(restarts=0, sharing=Sharing(preempt=True))
    host, long = Host(server, devices=["cpu"]), server.submit("ann")
    host.claim(long)
    assert not host.train(step=3)
    urgent = server.submit("bob")
    server.client_of("bob").set_priority(urgent, 1)
    server.reach(long, told(f"job {urgent}, which has a higher priority"))
    server.stop()
    server.start(restarts=0, sharing=Sharing(preempt=True))
    host.attach()
    assert host.progress(step=4, test=[{"name": "loss", "value": 2}])
    checkpoint_and_stop(host, 4)
    succeed(host, urgent)
    assert [file.path for file in host.claim(long, 2).checkpoints] == [
        "checkpoints/step-000004.safetensors"
    ]
    host.train(step=5)
    assert server.client.status(long).progress.test == {"loss": 2}


def test_time_alone_brings_a_preemption_for_a_share(staging):
    server = staging.start(sharing=Sharing(preempt=True, turn_seconds=0.05))
    host, long = Host(server, devices=["cpu"]), server.submit("ann")
    host.claim(long)
    host.train()
    other = server.submit("bob")
    server.reach(long, told("far below their share"))
    checkpoint_and_stop(host, 1)
    host.claim(other)


def test_only_admins_set_limits_or_see_other_users(server):
    ann = server.client_of("ann")
    with pytest.raises(DeniedError):
        ann.set_user("ann", weight=9)
    assert [(each.name, each.limits) for each in ann.users()] == [("ann", UserLimits())]
    assert [each.name for each in server.client.users()] == ["admin", "ann", "bob"]
    bad = {"weight": (0, -1, math.nan, math.inf), "max_devices": (-1, "a", 2**40)}
    for key, values in (bad | {"max_priority": [1001], "max_disk": ("-1", "5X")}).items():
        for value in values:
            with pytest.raises(InputError):
                server.client.set_user("ann", **{key: value})
    with pytest.raises(InputError, match="a user's name"):
        server.client.set_user("../ann", weight=2)
    assert user(server, "ann").limits == UserLimits()


def test_a_limit_of_priority_holds_at_submit_change_and_resume(server):
    ann, early, ended = server.client_of("ann"), *(server.submit("ann", 9) for _ in "ab")
    ann.cancel(ended)
    server.client.set_user("ann", max_priority=-2)
    jobs = ann.status(early), ann.resume(ended), ann.status(server.submit("ann"))
    assert [job.priority for job in jobs] == [-2, -2, -2]
    with pytest.raises(DeniedError, match="ann's limit is -2"):
        server.submit("ann", 1)
    with pytest.raises(DeniedError, match="ann's limit is -2"):
        ann.set_priority(early, 0)
    with pytest.raises(DeniedError, match="only they or an admin"):
        server.client_of("bob").set_priority(early, -5)
    assert server.client.set_priority(early, 7).priority == 7
    ann.cancel(early)
    with pytest.raises(InputError, match="has ended"):
        ann.set_priority(early, -3)


def test_a_limit_of_devices_refuses_or_holds_jobs_and_says_so(server):
    server.client.set_user("ann", max_devices=1)
    with pytest.raises(DeniedError, match=r"needs 2 device\(s\), and ann may hold 1"):
        server.submit("ann", workers=2)
    host, first, second = Host(server), server.submit("ann"), server.submit("ann")
    host.claim(first)
    assert "ann holds 1 of 1 allowed" in server.client.status(second).waiting.reason
    server.client.set_user("ann", max_devices="none")
    host.claim(second)


def test_a_full_disk_holds_a_users_jobs_until_they_delete_one_and_loses_nothing(server):
    server.client.set_user("ann", max_disk="1K")
    host, ann = Host(server, devices=["cpu"]), server.client_of("ann")
    first, second = server.submit("ann"), server.submit("ann")
    host.claim(first)
    host.upload("a.bin", bytes(600))
    assert user(server, "ann").disk == 600
    host.upload("b.bin", bytes(900))
    ann.cancel(first)
    host.exit()
    server.reach(second, lambda job: "filled their 1K of disk" in job.waiting.reason)
    assert user(server, "ann").disk == 1500
    for refused in lambda: server.submit("ann"), lambda: ann.resume(first):
        with pytest.raises(DeniedError, match=r"1\.5K .* limit is 1K"):
            refused()
    succeed(host, server.submit("bob"))
    ann.delete(first)
    host.claim(second)


def test_a_preempted_job_goes_on_though_its_own_files_fill_its_owners_disk(staging):
    server = staging.start(sharing=Sharing(preempt=True))
    server.client.set_user("ann", max_disk="1K")
    host, long = Host(server, devices=["cpu"]), server.submit("ann", device="cpu")
    host.claim(long)
    host.train()
    new = server.submit("ann", device="cpu")
    host.upload("a.bin", bytes(2000))
    urgent = server.submit("bob", 2)
    server.reach(long, told("higher priority"))
    checkpoint_and_stop(host, 1)
    server.reach(new, lambda job: "filled their 1K of disk" in job.waiting.reason)
    server.client.set_priority(new, 1)
    assert server.client.status(long).waiting.place is not None
    succeed(host, urgent)
    host.claim(long, 2)


def test_an_upload_that_would_pass_the_limit_of_disk_is_not_stored(server, tmp_path):
    server.client.set_user("ann", max_disk="1K")
    (tmp_path / "large.bin").write_bytes(bytes(2000))
    with pytest.raises(DeniedError, match="limit is 1K"):
        server.client_of("ann").submit(job_spec(), include=[tmp_path / "large.bin"], check=False)
    assert not [*server.folder.glob("inputs/*/*")]


def test_a_job_ends_at_its_time_limit_and_a_resume_starts_the_count_again(server):
    host, job = Host(server, devices=["cpu"]), server.submit(time_limit=0.001)
    server.reach(job, told("reached its time limit of 0.001s"))
    host.state.attempts.add(attempt={"job_id": job, "number": 1}, done=True)
    host.report()
    ended = server.client.wait(job, timeout=SECONDS)
    assert (ended.state, ended.timed_out, ended.start_time) == ("cancelled", True, None)
    resumed = server.client.resume(job, time_limit="2h")
    assert (resumed.time_limit, resumed.run_seconds, resumed.timed_out) == (7200, 0, False)
    host.claim(job, 2)
    server.client.cancel(job)
    host.exit()
    assert not server.client.status(job).timed_out
    assert server.client.resume(job, time_limit="none").time_limit is None


def test_jobs_are_found_by_tags_and_by_results_even_while_they_run(server):
    host = Host(server, devices=["cpu"])

    def submit(*tags):
        return server.client.submit(job_spec().model_copy(update={"tags": tags}), check=False).id

    def found(**filters):
        """As a client of any kind gets them, without the filter in ours."""
        request = jobs_pb2.ListJobsRequest(**filters)
        return [
            job.id
            for job in server.jobs.ListJobs(request, SECONDS, bearer(server.tokens["bob"])).jobs
        ]

    good, bad, diverged, live = submit("a", "b", "a"), submit("a"), submit(), submit("b")
    for job, value in (good, 0.9), (bad, 0.5), (diverged, math.nan):
        succeed(host, job, test=[{"name": "top 1", "value": value}])
    host.claim(live)
    host.train(test=[{"name": "top 1", "value": 0.95}])
    assert server.client.status(good).tags == ("a", "b")
    assert (found(tags=["a"]), found(tags=["a", "b"]), found(tags=["'"])) == (
        [bad, good],
        [good],
        [],
    )
    assert found(where=["top 1 >= 0.9"]) == [live, good]
    assert found(where=["top 1>0.5", "top 1<0.95"]) == [good]
    assert found(where=["top 1<=1"], tags=["b"]) == [live, good]
    assert found(where=["loss<inf"]) == []
    assert [job.id for job in server.client.jobs(tags="a", where="top 1<0.6")] == [bad]
    for text in "top 1", "top 1=1", ">1", "a>b", "a>nan", "0<a<1":
        with pytest.raises(InputError, match="not a condition"):
            next(server.client.jobs(where=[text]))


def test_several_jobs_are_cancelled_whatever_is_wrong_with_one_and_none_starts_meanwhile(server):
    host, ann = Host(server, devices=["cpu"]), server.client_of("ann")
    running, queued = server.submit("ann"), server.submit("ann")
    host.claim(running)
    others = server.submit("bob")
    with pytest.raises(NotFoundError):
        ann.cancel_many([running, "nothing", others, queued])
    host.exit()
    jobs = list(map(ann.status, (running, queued, others)))
    assert [job.state == "cancelled" for job in jobs] == [True, True, False]
    assert jobs[1].end_time <= next(e.time for e in jobs[0].events if "asked it" in e.text)


def test_a_paused_users_jobs_wait(server):
    server.client.set_user("ann", max_devices=0)
    host, job = Host(server), server.submit("ann")
    assert "paused ann's queue" in server.client.status(job).waiting.reason
    server.client.set_user("ann", max_devices="none")
    host.claim(job)
