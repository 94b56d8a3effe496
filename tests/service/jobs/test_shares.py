import math

import pytest

from grouphead_service.jobs.scheduler import Cause
from grouphead_service.jobs.shares import charged, measure
from grouphead_service.settings import Sharing
from grouphead_service.status import UserLimits
from grouphead_service.store.records import Usage
from tests.service.jobs.simulation import CHECKPOINT_SECONDS, DAY, HOUR, MINUTE, Simulation
from tests.service.jobs.test_scheduler import gpus, job, running

WEIGHTS = {"ann": 1, "bob": 2, "cy": 4}
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))]
EITHER_WAY = pytest.mark.parametrize("preempt", [False, True])


def test_device_time_halves_with_each_half_life_whether_or_not_the_attempt_has_ended():
    attempt, rules = running(job("x", 2), gpus("a", 2), 100), Sharing(half_life=1000)
    summed = sum(2 * 0.5 ** ((1100 - second - 0.5) / 1000) for second in range(100, 1100))
    assert measure(1100, rules, [], [attempt], {}).seconds == {
        ("ann", "cuda"): pytest.approx(summed)
    }
    usage = charged(Usage("ann", "cuda", 80, 100), attempt, 1100, 1000)
    later = measure(3100, rules, [usage], [], {}).seconds["ann", "cuda"]
    assert later == pytest.approx((summed + 40) / 4)


def test_a_clock_that_is_set_back_makes_no_time_negative_or_infinite():
    attempt = running(job("x", 1), gpus("a", 1), 1e9)
    usage = charged(Usage("ann", "cuda", 5, 1e9), attempt, 0, 1)
    assert measure(0, Sharing(half_life=1), [usage], [attempt], {}).seconds["ann", "cuda"] == 5


@EITHER_WAY
@pytest.mark.parametrize("seed", SEEDS)
def test_shares_are_within_5_percent_of_the_weights(seed, preempt):
    """The user of least weight has the most jobs queued, and they differ in width and length."""
    cluster = Simulation(seed, 8, {k: UserLimits(w) for k, w in WEIGHTS.items()}, preempt)
    cluster.keep_busy("ann", [1], (30, 120), jobs=30)
    cluster.keep_busy("bob", [1, 2, 4, 8], (20, 90), jobs=6)
    cluster.keep_busy("cy", [1, 2], (60, 240), jobs=10)
    cluster.run(4 * DAY)
    total = sum(cluster.spent.values())
    assert total > 0.95 * 8 * 4 * DAY
    for name, weight in WEIGHTS.items():
        assert cluster.spent[name] / total == pytest.approx(weight / 7, rel=0.05), name


@EITHER_WAY
@pytest.mark.parametrize("seed", SEEDS)
def test_no_job_starves_not_even_a_wide_one_whose_owner_keeps_small_ones_running(seed, preempt):
    limits = {"bob": UserLimits(20), "cy": UserLimits(max_devices=3)}
    cluster = Simulation(seed, 8, limits, preempt)
    for name in WEIGHTS:
        cluster.keep_busy(name, [1], (30, 120), jobs=9)
    cluster.run(5 * HOUR)
    wide = [cluster.submit(*each, 15 * MINUTE) for each in (("ann", 8), ("bob", 7), ("cy", 3))]
    cluster.run(2 * DAY)
    early = map(str, range(1, int(wide[-1]) + 1))
    assert {*early} <= {*cluster.ended}


@pytest.mark.parametrize("seed", SEEDS)
def test_endless_jobs_take_turns_and_are_not_thrashed(seed):
    cluster = Simulation(seed, 2, {}, preempt=True)
    for name in WEIGHTS:
        cluster.submit(name, 2, math.inf)
        cluster.run(cluster.chance.uniform(0, HOUR))
    cluster.run(5 * DAY)
    assert min(cluster.spent.values()) > 0.2 * sum(cluster.spent.values())
    assert all(ran >= 10 * MINUTE and cause is Cause.SHARE for ran, cause in cluster.stops)
    assert len(cluster.stops) < 5 * 6


def test_an_urgent_job_starts_within_one_checkpoint():
    cluster = Simulation(0, 8, {}, preempt=True)
    cluster.keep_busy("ann", [1, 2], (300, 540), jobs=12)
    for workers in 1, 8, 3:
        cluster.run(HOUR)
        submitted, urgent = cluster.now, cluster.submit("bob", workers, MINUTE, priority=1)
        cluster.run(HOUR)
        assert cluster.first_start[urgent] == submitted + CHECKPOINT_SECONDS
