from dataclasses import replace

import pytest

from grouphead_service.jobs import lifecycle, watchdog
from grouphead_service.jobs.watchdog import LastReport
from grouphead_service.settings import Deadlines
from grouphead_service.status import Failure, FailureKind, Progress, State
from grouphead_service.store.records import (
    AttemptPhase,
    CheckpointRecord,
    Demand,
    DeviceSlot,
    Job,
    JobOptions,
)
from grouphead_service.transfer import File

QUEUED = Job("id", "name", "ann", Demand(("cuda", "cpu"), (2,)), JobOptions(restarts=3))
DEATH = Failure(FailureKind.LOST, "the worker was killed")


def start(job):
    job = lifecycle.placed(job, [DeviceSlot("a", 0, "cuda:0"), DeviceSlot("b", 2, "cuda:2")])
    return lifecycle.started(lifecycle.started(job, 0, 10), 1, 11)


STARTING = start(QUEUED)
JOINING = lifecycle.built(lifecycle.built(STARTING, 1, "hash"), 0, "hash")
TRAINING = lifecycle.reported(lifecycle.reported(JOINING, 0, Progress(7), []), 1, Progress(6), [])
LOCAL = replace(TRAINING, local_folder="/out")


def all_exit(job):
    return lifecycle.exited(lifecycle.exited(job, 0, DEATH), 1, DEATH)


def end(job):
    return lifecycle.released(lifecycle.released(all_exit(job), "a"), "b")


def all_finish(job, completed):
    return lifecycle.finished(lifecycle.finished(job, 0, completed), 1, completed)


def save(job, step):
    return lifecycle.checkpointed(
        job, CheckpointRecord(step, job.attempt.number, File("", 0, "")), 3
    )


def cancel(job, force=False):
    return lifecycle.cancelled(job, force, "ann")


def expire(job, sightings=None):
    return watchdog.expired(job, 9, sightings or {})


def test_each_phase_waits_for_every_rank():
    assert (STARTING.state, STARTING.attempt.number) == (State.RUNNING, 1)
    assert lifecycle.built(STARTING, 0, "hash").phase is AttemptPhase.STARTING
    assert JOINING.phase is AttemptPhase.JOINING
    assert lifecycle.reported(JOINING, 0, Progress(), []).phase is AttemptPhase.JOINING
    assert (TRAINING.phase, TRAINING.progress.step) == (AttemptPhase.TRAINING, 7)
    assert lifecycle.finished(TRAINING, 0, True).phase is AttemptPhase.TRAINING
    leaving = all_finish(TRAINING, True)
    assert lifecycle.exited(leaving, 0, DEATH).phase is AttemptPhase.LEAVING
    assert lifecycle.released(all_exit(leaving), "b").phase is AttemptPhase.COLLECTING
    assert (end(leaving).state, end(leaving).phase) == (State.SUCCEEDED, None)


def test_unequal_hashes_fail_the_rank_that_differs():
    job = lifecycle.built(lifecycle.built(STARTING, 1, "other"), 0, "hash")
    assert (job.phase, job.failure.rank, job.failure.step) == (AttemptPhase.KILLING, 1, None)


def test_only_the_first_cause_is_kept():
    job = lifecycle.exited(LOCAL, 1, Failure(FailureKind.LOST, "SIGSEGV", "tail"))
    job = end(lifecycle.failed(job, 0, Failure(FailureKind.ERROR, "the peer hung up")))
    assert job.state is State.FAILED
    assert job.failure == Failure(FailureKind.LOST, "SIGSEGV", "tail", None, 6, 1, "cuda:2")


def test_a_job_restarts_three_times_from_its_checkpoint_on_the_same_kind_of_device():
    job = save(TRAINING, 5)
    for _ in range(3):
        job = end(job)
        assert (job.state, job.progress.step, job.workers) == (State.QUEUED, 5, ())
        assert (job.demand.kinds, job.status().failure) == (("cuda",), None)
        job = start(job)
    job = end(job)
    assert (job.state, job.attempt.number, job.failure.kind) == (State.FAILED, 4, FailureKind.LOST)
    assert end(start(lifecycle.resumed(job, "ann"))).state is State.QUEUED


@pytest.mark.parametrize("kind", FailureKind)
def test_only_what_may_pass_is_retried(kind):
    state = end(lifecycle.failed(TRAINING, 1, Failure(kind, ""))).state
    assert state == ("queued" if kind in ("lost", "timeout") else "failed")


def test_a_worker_that_lingers_after_finishing_does_not_fail_the_job():
    job = expire(all_finish(TRAINING, True))
    assert (job.phase, end(job).state) == (AttemptPhase.KILLING, State.SUCCEEDED)


def test_a_job_succeeds_only_if_its_results_arrive():
    done = all_exit(all_finish(TRAINING, True))
    assert lifecycle.released(lifecycle.host_lost(done, "b"), "a").state is State.SUCCEEDED
    assert lifecycle.released(lifecycle.host_lost(done, "a"), "b").state is State.QUEUED
    assert expire(lifecycle.released(done, "a")).state is State.SUCCEEDED
    assert "did not reach the coordinator" in expire(done).status().failure.message
    assert cancel(done, force=True).state is State.CANCELLED


@pytest.mark.parametrize(
    ("job", "force", "phase"),
    [
        (STARTING, False, AttemptPhase.KILLING),
        (JOINING, False, AttemptPhase.STOPPING),
        (TRAINING, False, AttemptPhase.STOPPING),
        (TRAINING, True, AttemptPhase.KILLING),
    ],
)
def test_cancelling_checkpoints_only_if_there_may_be_something_to_save(job, force, phase):
    assert cancel(job, force).phase is phase


def test_how_a_cancelled_job_ends():
    stopping = cancel(TRAINING)
    stopped = end(save(all_finish(stopping, False), 7)).status()
    assert (stopped.state, stopped.checkpointed) == (State.CANCELLED, True)
    assert not end(save(all_finish(stopping, False), 5)).status().checkpointed
    killed = end(expire(stopping)).status()
    assert (killed.state, killed.checkpointed, killed.failure) == (State.CANCELLED, False, None)
    assert end(all_finish(stopping, True)).state is State.SUCCEEDED
    disk_full = lifecycle.failed(stopping, 0, Failure(FailureKind.ERROR, "no space"))
    assert end(disk_full).state is State.FAILED
    assert cancel(QUEUED).state is State.CANCELLED


def test_a_cancel_wins_over_a_restart():
    for job in all_exit(TRAINING), lifecycle.displaced(TRAINING, ""):
        assert end(cancel(job)).state is State.CANCELLED
    assert end(lifecycle.displaced(cancel(TRAINING), "")).state is State.CANCELLED


def test_a_job_that_has_ended_cannot_be_cancelled():
    job = end(all_finish(TRAINING, True))
    assert cancel(job, force=True) == job


def test_what_is_not_the_jobs_fault_costs_no_restart():
    unstarted = lifecycle.placed(QUEUED, [DeviceSlot("a", 0, "cpu")])
    jobs = [
        end(all_finish(lifecycle.displaced(TRAINING, ""), False)),
        end(lifecycle.displaced(STARTING, "")),
        end(all_finish(TRAINING, False)),
        lifecycle.released(lifecycle.host_lost(TRAINING, "a", with_coordinator=True), "b"),
        lifecycle.host_lost(unstarted, "a"),
    ]
    assert {(job.state, job.restarts_used) for job in jobs} == {(State.QUEUED, 0)}
    assert lifecycle.released(lifecycle.host_lost(TRAINING, "a"), "b").restarts_used == 1
    assert lifecycle.host_lost(TRAINING, "c") == TRAINING


def test_workers_of_run_that_stop_unasked_cancel_it():
    assert end(all_finish(LOCAL, False)).state is State.CANCELLED


def test_a_deadline_names_the_rank_that_is_late():
    for job in lifecycle.built(STARTING, 0, "hash"), lifecycle.reported(JOINING, 0, Progress(), []):
        failure = expire(job).failure
        assert (failure.kind, failure.rank) == (FailureKind.TIMEOUT, 1)
        assert "within 9 s" in failure.message


def test_a_stall_is_traced_to_the_rank_that_is_silent_or_else_not_waiting():
    silent = {0: LastReport(100), 1: LastReport(92, is_waiting=True)}
    busy = {0: LastReport(99, is_waiting=True), 1: LastReport(100, "mine.py:3")}
    assert [expire(TRAINING, each).failure.rank for each in (silent, busy)] == [1, 1]
    assert "mine.py:3" in expire(TRAINING, busy).failure.detail


def test_a_jobs_own_deadlines_win():
    deadlines, terms = Deadlines(start=1, stall=2), JobOptions(start_seconds=3, stall_seconds=4)
    jobs = STARTING, TRAINING, replace(STARTING, terms=terms), replace(TRAINING, terms=terms)
    assert [watchdog.time_allowed(job, deadlines) for job in jobs] == [1, 2, 3, 4]


def test_a_job_ends_even_if_its_workers_cannot_be_killed():
    assert expire(cancel(TRAINING, force=True)).state is State.CANCELLED


def test_damaged_checkpoints_do_not_crowd_out_new_ones():
    job = save(start(end(save(save(save(TRAINING, 30), 20), 10))), 11)
    assert [each.step for each in job.checkpoints] == [11, 10]


def test_notices_and_events_are_distinct_ordered_and_bounded():
    job = lifecycle.reported(lifecycle.reported(STARTING, 0, None, ["b", "a"]), 1, None, ["a", "c"])
    assert job.notices == ("b", "a", "c")
    flooded = lifecycle.reported(job, 0, None, ["x" * 300_000, *map(str, range(1000))])
    assert (len(flooded.notices), flooded.notices[3]) == (100, "0")
    for _ in range(300):
        job = lifecycle.told(job, "x" * 1000)
    assert [event.offset for event in job.events] == list(range(101, 301))


def test_a_restart_keeps_a_jobs_age_and_a_resume_does_not():
    new = lifecycle.stamped(None, QUEUED, 1)
    running = lifecycle.stamped(new, start(new), 2)
    restarted = lifecycle.stamped(running, end(running), 3)
    cancelled = lifecycle.stamped(restarted, cancel(restarted), 4)
    resumed = lifecycle.stamped(cancelled, lifecycle.resumed(cancelled, "ann"), 5)
    assert (restarted.entry_time, restarted.queue_time, resumed.entry_time) == (1, 3, 5)
    assert [event.time for event in resumed.events] == [2, 3, 3, 4, 5]


def limited(seconds):
    queued = Job(
        "id", "", "ann", Demand(("cpu",), (1,)), JobOptions(restarts=9, time_limit=seconds)
    )
    return lifecycle.stamped(None, queued, 0)


def at(now, job, event, *details):
    return lifecycle.stamped(job, event(job, *details), now)


def test_a_time_limit_counts_all_attempts_and_no_waiting():
    job = at(10, limited(100), lifecycle.placed, [DeviceSlot("a", 0, "cpu")])
    job = at(70, job, lifecycle.host_lost, "a")
    job = at(1000, job, lifecycle.placed, [DeviceSlot("a", 0, "cpu")])
    assert [lifecycle.is_overdue(job, now) for now in (1039, 1040)] == [False, True]
    job = lifecycle.timed_out(lifecycle.displaced(job, "for another"))
    assert not lifecycle.is_overdue(job, 1041)
    status = at(1045, job, lifecycle.released, "a").status()
    assert (status.state, status.timed_out, status.run_seconds) == ("cancelled", True, 105)


def test_the_time_for_which_the_whole_cluster_was_down_is_not_charged():
    job = at(10, limited(100), lifecycle.placed, [DeviceSlot("a", 0, "cpu")])
    job = at(40, job, lifecycle.checkpointed, CheckpointRecord(5, 1, File("path", 1, "digest")), 3)
    job = at(99_999, job, lifecycle.host_lost, "a", True)
    assert (job.state, job.run_seconds) == ("queued", 30)


def test_a_released_worker_does_not_join_one_that_makes_other_collectives():
    mixed = lifecycle.built(lifecycle.built(STARTING, 1, "hash"), 0, "hash/1")
    assert mixed.failure.message.startswith('"b" and "a" have different versions of Grouphead')
