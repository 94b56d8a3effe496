"""Sweeps through the API of a real coordinator."""

import sqlite3

import pytest

from grouphead.errors import InputError
from grouphead_api.v1.cluster_pb2 import GetAssignmentRequest
from grouphead_service import DeniedError, NotFoundError, limits
from grouphead_service.cli.main import main
from grouphead_service.coordinator.halver import Halver
from grouphead_service.jobs import lifecycle
from grouphead_service.store import database
from tests.service.cluster import until
from tests.service.staged_sweeps import (
    complete,
    evaluate,
    metrics,
    stop_when_told,
    submit_sweep,
    sweep_request,
)
from tests.service.staging import SECONDS, Host, refusal
from tests.service.tiny_jobs import job_spec

HALVING = {"factor": 3, "rounds": 2}


def diverge(host):
    host.finish(failure={"kind": "FAILURE_KIND_ERROR", "message": "the loss is NaN"})
    host.exit()


def test_halving_takes_up_what_it_missed_before_a_restart(server, monkeypatch):
    async def miss(_):
        pass

    sweep, (good, poor) = submit_sweep(server, sweep_request(0.1, 1e-6, halving=HALVING))
    host = Host(server, devices=["cpu"])
    with monkeypatch.context() as patch:
        patch.setattr(Halver, "review", miss)
        complete(host, good, (10, 0.7), (30, 0.8), (90, 0.9))
        evaluate(host, poor, (5, 0.1))
        row = metrics((10, 0.2))
        host.append("metrics.jsonl", len(metrics((5, 0.1))), b'["test"]\n' + row + row[:20])
        server.stop()
    server.start()
    host.attach()
    stop_when_told(server, host, poor, 12)
    status = server.client.sweeps.wait(sweep, timeout=SECONDS)
    assert (status.state, status.counts) == ("succeeded", {"succeeded": 1, "halved": 1})
    assert (status.best.job.id, status.best.value) == (good, 0.9)
    history = [event.text for event in server.client.status(poor).events]
    assert "its accuracy of 0.2 is not among the best 1 of 2 in round 1" in history
    assert not server.client.resume(poor).halved
    assert server.client.sweeps.status(sweep).state == "running"


def test_a_stopped_trial_is_resumed_when_the_one_that_beat_it_fails(server):
    sweep, (fast, slow) = submit_sweep(server, sweep_request(1, 0.1, halving=HALVING))
    a, b = (Host(server, name, ["cpu"]) for name in "ab")
    evaluate(a, fast, (10, 0.7))
    evaluate(b, slow, (10, 0.5))
    stop_when_told(server, b, slow, 12)
    diverge(a)
    for status in server.client.sweeps.watch(sweep, timeout=SECONDS):
        assert status.state == "running"
        if status.counts == {"failed": 1, "running": 1}:
            break
    resumed = server.client.status(slow)
    assert (resumed.attempt, resumed.progress.step) == (2, 12)


def test_a_resumed_trial_keeps_to_a_limit_of_priority_that_came_while_it_was_stopped(server):
    _, (fast, slow) = submit_sweep(server, sweep_request(1, 0.1, halving=HALVING))
    a, b = (Host(server, name, ["cpu"]) for name in "ab")
    evaluate(a, fast, (10, 0.7))
    evaluate(b, slow, (10, 0.5))
    stop_when_told(server, b, slow, 12)
    server.client.set_user("ann", max_priority=-5)
    diverge(a)
    assert until(lambda: (job := server.client.status(slow)).attempt == 2 and job).priority == -5


def test_deleting_the_winner_leaves_the_sweep_ended(server):
    sweep, (good, bad, slow) = submit_sweep(server, sweep_request(0.1, 9, 0.01, halving=HALVING))
    host = Host(server, devices=["cpu"])
    complete(host, good, (10, 0.7), (30, 0.8), (90, 0.9))
    evaluate(host, bad, (1, 0.1))
    diverge(host)
    evaluate(host, slow, (10, 0.5))
    stop_when_told(server, host, slow, 12)
    assert server.client.sweeps.wait(sweep, timeout=SECONDS).state == "succeeded"
    server.client.delete(good)
    assert server.client.sweeps.status(sweep).state.has_ended
    assert server.client.sweeps.delete(sweep) == sweep


def test_trials_that_are_copies_count_toward_a_sweeps_bytes_with_their_files(
    server, tmp_path, monkeypatch
):
    files = [tmp_path / f"{number}.txt" for number in range(20)]
    for file in files:
        file.touch()
    old = server.client_of("ann").submit(job_spec(), include=files, check=False)
    request = sweep_request(1, 2, 3)
    for trial in request.trials:
        trial.job.copy_of = old.id
    monkeypatch.setattr(limits, "SWEEP_BYTES", request.ByteSize() + 100)
    assert "split the sweep" in refusal(submit_sweep, server, request)[1]


def test_a_sweep_is_queued_whole_or_not_at_all(server, monkeypatch):
    server.client.set_user("ann", max_devices=1)
    faults = [
        ({"spec": "{}"}, "INVALID_ARGUMENT", "trial 3: the submitted job is not valid"),
        ({"spec": job_spec(workers=2).to_wire()}, "PERMISSION_DENIED", "ann may hold 1"),
        (
            {"spec": job_spec().to_wire(), "inputs": [{"path": "w", "sha256": "0" * 64}]},
            "FAILED_PRECONDITION",
            "has not been uploaded",
        ),
    ]
    for job, code, words in faults:
        request = sweep_request(1, 2)
        request.trials.add(job=job)
        name, details = refusal(submit_sweep, server, request)
        assert (name, words in details) == (code, True), details
    for request in sweep_request(), sweep_request(float("nan")), sweep_request(1, metric=""):
        assert refusal(submit_sweep, server, request)[0] == "INVALID_ARGUMENT"
    assert "factor" in refusal(submit_sweep, server, sweep_request(1, halving={"factor": 1}))[1]
    with monkeypatch.context() as patch:
        patch.setattr(limits, "QUEUED_JOBS", 2)
        assert "queue is full" in refusal(submit_sweep, server, sweep_request(1, 2, 3))[1]
    insert = database._insert_job

    def fill_disk(connection, job, submission):
        if job.name == "tiny-2":
            raise sqlite3.OperationalError("database or disk is full")
        insert(connection, job, submission)

    monkeypatch.setattr(database, "_insert_job", fill_disk)
    assert refusal(submit_sweep, server, sweep_request(1, 2))[0] == "RESOURCE_EXHAUSTED"
    assert [*server.client.jobs(), *server.client.sweeps.list()] == []


def test_a_key_queues_a_sweep_once(server):
    first = submit_sweep(server, sweep_request(1, 2, key="k"))
    assert submit_sweep(server, sweep_request(1, 2, key="k")) == first
    assert refusal(submit_sweep, server, sweep_request(1, 3, key="k"))[0] == "ALREADY_EXISTS"
    assert submit_sweep(server, sweep_request(1, 2, key="k"), by="bob") != first
    assert [each.id for each in server.client.sweeps.list(owner="ann")] == [first[0]]


def test_only_the_owner_steers_a_sweep_or_sees_its_parameters(server):
    sweep, jobs = submit_sweep(server, sweep_request(1, 2))
    ann, bob = server.client_of("ann"), server.client_of("bob")
    seen = [[t.parameters for t in each.sweeps.status(sweep[:4]).trials] for each in (ann, bob)]
    assert seen == [[{"solver.base_lr": 1}, {"solver.base_lr": 2}], [{}, {}]]
    for call, id_ in (
        (bob.sweeps.cancel, sweep),
        (bob.sweeps.delete, sweep),
        (bob.settings, jobs[0]),
    ):
        with pytest.raises(DeniedError, match="ann's"):
            call(id_)
    with pytest.raises(InputError, match="first cancel it"):
        ann.sweeps.delete(sweep)
    with pytest.raises(InputError, match="is a sweep, not a job"):
        ann.resume(sweep)
    assert ann.sweeps.cancel(sweep).state == "cancelled"
    ann.delete(jobs[0])
    assert ann.sweeps.status(sweep).counts == {"cancelled": 1}
    assert ann.sweeps.delete(sweep) == sweep
    for call, id_ in (ann.sweeps.status, sweep), (ann.status, jobs[1]):
        with pytest.raises(NotFoundError):
            call(id_)


def test_sweeps_are_listed_in_pages(server):
    ids = [submit_sweep(server, sweep_request(1))[0] for _ in range(22)]
    assert [each.id for each in server.client.sweeps.list()] == ids[::-1]


@pytest.mark.parametrize("prefix", ["/data/m", "~/m", "../m", "snapshots/m"])
def test_no_two_trials_write_the_same_snapshot(server, prefix):
    spec, request = job_spec(), sweep_request(1, 0.1)
    solver = spec.solver.model_copy(update={"snapshot_prefix": prefix})
    for trial in request.trials:
        trial.job.spec = spec.model_copy(update={"solver": solver}).to_wire()
    _, jobs = submit_sweep(server, request)
    found = [server.client.settings(job)["solver"]["snapshot_prefix"] for job in jobs]
    assert found == [prefix if prefix == "snapshots/m" else f"{prefix}_{job}" for job in jobs]


@pytest.mark.parametrize("is_evaluated", [True, False])
def test_a_trial_that_used_up_its_time_counts_as_finished(server, monkeypatch, is_evaluated):
    request = sweep_request(0.1)
    request.trials[0].job.spec = job_spec(time_limit=3600).to_wire()
    sweep, (job,) = submit_sweep(server, request)
    host = Host(server, devices=["cpu"])
    host.claim(job)
    given = host.worker.GetAssignment(GetAssignmentRequest(), SECONDS, host.ranks[0])
    assert 0 < given.seconds_left < 3600
    host.train(step=5, test=[{"name": "accuracy", "value": 0.5}] * is_evaluated)
    # The worker stops before it is told to, as it does while the coordinator is away.
    monkeypatch.setattr(server.coordinator, "_overdue", list)
    monkeypatch.setattr(lifecycle, "seconds_left", lambda *_: 0)
    host.finish(completed=False)
    host.exit()
    status = server.client.sweeps.wait(sweep, timeout=SECONDS)
    assert (status.summary, status.trials[0].job.outcome) == ("1 timed out", "timed out")
    if is_evaluated:
        assert (status.state, status.best.value) == ("succeeded", 0.5)
    else:
        assert (status.state, "within its time limit" in status.error) == ("failed", True)


def test_commands_take_what_the_tables_show(server, capsys):
    sweep, (good, poor, waiting) = submit_sweep(server, sweep_request(1, 2, 3, halving=HALVING))
    host = Host(server, devices=["cpu"])
    complete(host, good, (10, 0.7), (30, 0.8), (90, 0.9))
    evaluate(host, poor, (10, 0.1))
    stop_when_told(server, host, poor, 12)

    def run(*words):
        assert main([*words, "--address", server.address, "--token", server.tokens["ann"]]) == 0
        said = capsys.readouterr()
        return [line.split()[0] for line in said.out.splitlines()[1:]], said.err

    run("priority", sweep, "3")
    assert [server.client.status(job).priority for job in (good, waiting)] == [0, 3]
    server.client.cancel(waiting, force=True)
    assert run("list", "--state", "halved") == ([poor], "")
    assert run("list", "--state", "timed out") == ([], "")
    assert run("list", "--where", "test:accuracy>0.5") == ([good], "")
    assert 'did you mean "accuracy"?' in run("list", "--where", "acuracy>0.5")[1]
