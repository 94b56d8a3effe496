"""The rule alone. Trials have 90 steps, so its rounds fall at steps 10 and 30."""

import math
import random
from dataclasses import replace

import pytest

from grouphead_service.jobs import halving, lifecycle
from grouphead_service.jobs.sweeps import outcome
from grouphead_service.status import BestResult, Progress, State
from grouphead_service.store.records import (
    Attempt,
    AttemptPhase,
    CheckpointRecord,
    Demand,
    Intent,
    Job,
    Sweep,
    Trial,
)
from grouphead_service.sweep_status import Halving

SWEEP = Sweep("s1", "rates", "ann", "accuracy", "max", Halving(3, 2))


def trial(name, *evaluations, state="running", max_iter=90):
    attempt = Attempt(1, AttemptPhase.TRAINING if state == "running" else None)
    job = Job(name, name, "ann", Demand(("cpu",), (1,)), max_iter=max_iter, trial=Trial("s1"))
    job = replace(job, state=State(state), attempt=attempt)
    for step, value in evaluations:
        job = evaluated(job, step, value)
    return job


def evaluated(job, step, value):
    job = replace(job, progress=Progress(step, test={"accuracy": value}))
    return halving.evaluated(SWEEP.halving, job, [(step, value)])


def stopped(*jobs, sweep=SWEEP):
    return "".join(job.id for job in halving.halve(sweep, jobs))


def ended(job, state):
    return replace(job, state=State(state), attempt=Attempt(1))


@pytest.mark.parametrize(
    ("evaluations", "max_iter", "results"),
    [
        ([(0, 1), (9, 2)], 90, ()),
        ([(5, 1), (10, 2), (15, 3), (10, 2)], 90, (2,)),
        ([(12, 1), (24, 2), (36, 3), (48, 4)], 90, (1, 3)),
        ([(45, 1), (90, 2)], 90, (1, 1)),
        ([(10, 1), (30, 2), (100, 3)], 900, (3,)),
    ],
)
def test_a_rounds_result_is_the_first_at_or_after_it(evaluations, max_iter, results):
    assert trial("a", *evaluations, max_iter=max_iter).trial.results == results


def test_the_best_third_goes_on():
    jobs = [trial(name, (10, index)) for index, name in enumerate("abcdefg")]
    assert stopped(*jobs) == "abcd"
    assert stopped(*jobs, sweep=replace(SWEEP, goal="min")) == "defg"
    assert stopped(*jobs, sweep=replace(SWEEP, halving=None)) == ""
    assert stopped(jobs[0]) == stopped(trial("a", (10, 1)), trial("b", (10, 1))) == ""


def test_what_is_not_finite_is_the_worst():
    assert stopped(trial("a", (10, math.nan)), trial("b", (10, -5))) == "a"
    assert stopped(*(trial(x, (10, math.inf)) for x in "abc"), trial("d", (10, 0))) == "abc"
    assert stopped(trial("a", (10, math.nan)), trial("b", (10, math.nan))) == ""


@pytest.mark.parametrize("state", ["failed", "cancelled"])
def test_a_trial_that_dropped_out_stops_no_other(state):
    assert stopped(trial("a", (10, 0.9), state=state), trial("b", (10, 0.5))) == ""


def test_the_leader_goes_on_though_it_began_badly():
    assert stopped(trial("a", (10, 0.2), (20, 0.8)), trial("b", (10, 0.5))) == ""
    kept = trial("a", (10, 0.2))
    kept = replace(kept, progress=replace(kept.progress, best=BestResult("accuracy", 0.8, 5)))
    assert stopped(kept, trial("b", (10, 0.5))) == ""


def test_a_trial_that_stopped_early_stands_in_later_rounds():
    assert stopped(trial("a", (8, 0.9), state="succeeded"), trial("b", (10, 0.5), (30, 0.6))) == "b"


def test_a_trial_is_left_alone_near_its_end_without_a_checkpoint_or_once_resumed():
    best = trial("z", (10, 1), (30, 1))
    assert stopped(best, trial("a", (30, 0), (71, 0)), trial("b", (30, 0), (72, 0))) == "a"
    preempted = replace(trial("a", (10, 0), state="queued"), progress=Progress(12))
    assert stopped(best, preempted) == ""
    saved = replace(preempted, checkpoints=(CheckpointRecord(12, 1, None),))
    (halved,) = halving.halve(SWEEP, [best, saved])
    assert (halved.status().outcome, halved.status().failure) == ("halved", None)
    resumed = lifecycle.resumed(halving.spared(halved), "ann")
    assert stopped(best, replace(resumed, checkpoints=saved.checkpoints)) == ""
    assert lifecycle.cancelled(resumed, False, "ann").status().outcome == "cancelled"


def test_what_a_trial_does_while_it_stops_does_not_count():
    (slow,) = halving.halve(SWEEP, [trial("a", (10, 0.1)), trial("b", (10, 0.5))])
    assert stopped(evaluated(slow, 30, 0.9), trial("b", (10, 0.5), (30, 0.6))) == ""


def test_the_best_stopped_trial_goes_on_if_the_rest_fail():
    jobs = [trial("a", (10, 0.1)), trial("b", (10, 0.2)), trial("c", (10, 0.9))]
    left = [ended(job, "cancelled") for job in halving.halve(SWEEP, jobs)]
    failed = [*left, ended(jobs[2], "failed")]
    assert (halving.successor(SWEEP, failed).id, outcome(SWEEP, failed)[0]) == ("b", "running")
    assert halving.successor(replace(SWEEP, is_cancelled=True), failed) is None
    assert halving.successor(SWEEP, [*left, ended(jobs[2], "succeeded")]) is None


def test_no_stopped_trial_goes_on_after_a_time_limit_or_after_its_owner_cancelled_the_last():
    (slow,) = halving.halve(SWEEP, [trial("a", (10, 0.1)), trial("b", (10, 0.9))])
    others = [ended(slow, "cancelled"), replace(trial("c", state="failed"), end_time=2)]
    cancelled = trial("b", (10, 0.9), state="cancelled")
    timed_out = replace(cancelled, attempt=Attempt(1, intent=Intent.TIME_LIMIT), end_time=1)
    assert halving.successor(SWEEP, [*others, timed_out]) is None
    assert halving.successor(SWEEP, [*others, replace(cancelled, end_time=3)]) is None
    assert halving.successor(SWEEP, [*others, replace(cancelled, end_time=1)]).id == "a"


def test_a_sweep_whose_trials_lack_the_metric_has_failed():
    jobs = [replace(trial("a", (90, 1), state="succeeded"), trial=Trial("s1"))]
    assert outcome(SWEEP, jobs) == ("succeeded", "")
    state, error = outcome(replace(SWEEP, metric="acuracy"), jobs)
    assert (state, error.rpartition("; ")[2]) == ("failed", 'did you mean "accuracy"?')


@pytest.mark.parametrize("devices", [1, 4, 27])
def test_the_best_always_finishes_and_half_the_steps_are_saved(devices):
    steps = 0
    for seed in range(5):
        chance = random.Random(seed)
        quality = {str(index): chance.random() for index in range(27)}
        waiting, jobs = list(quality), {}
        while waiting or any(job.state == "running" for job in jobs.values()):
            running = [job for job in jobs.values() if job.state == "running"]
            if waiting and len(running) < devices:
                name = waiting.pop(0)
                jobs[name] = trial(name)
                continue
            job = chance.choice(running)
            step = job.progress.step + 10
            job = evaluated(job, step, quality[job.id] * step / (step + 10))
            jobs[job.id] = ended(job, "succeeded") if step == 90 else job
            for each in halving.halve(SWEEP, list(jobs.values())):
                jobs[each.id] = ended(each, "cancelled")
        assert jobs[max(quality, key=quality.get)].state == "succeeded"
        steps += sum(job.progress.step for job in jobs.values())
    assert steps < 0.5 * 5 * 27 * 90
