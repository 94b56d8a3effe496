import random
from collections import Counter
from dataclasses import replace

import pytest

from grouphead_service.jobs import lifecycle
from grouphead_service.jobs.scheduler import KeepTurn, Start, carried_out, schedule
from grouphead_service.jobs.shares import Shares, measure
from grouphead_service.jobs.table import JobQueue
from grouphead_service.jobs.waiting import DeviceCounts, QueueView
from grouphead_service.settings import Sharing
from grouphead_service.status import DeviceState, DeviceStatus, UserLimits
from grouphead_service.store.records import AttemptPhase, Demand, DeviceSlot, Job, JobOptions, Usage

HOUR = 3600


def job(name, *counts, kinds=("cuda",), at=0, priority=0, by="ann"):
    queued = Job(name, name, by, Demand(kinds, counts), JobOptions(priority), number=hash(name))
    return lifecycle.stamped(None, queued, at)


def training(job, slots, at=0):
    job = running(job, slots, at)
    return replace(job, attempt=replace(job.attempt, phase=AttemptPhase.TRAINING))


def running(job, slots, at):
    return lifecycle.stamped(job, lifecycle.placed(job, slots), at)


def gpus(host, count):
    return [DeviceSlot(host, index, f"cuda:{index}") for index in range(count)]


def shares_of(jobs, now=0, preempt=False, used=None, **limits):
    usage = [Usage(name, "cuda", seconds, now) for name, seconds in (used or {}).items()]
    limits = {name: UserLimits(**each) for name, each in limits.items()}
    return measure(now, Sharing(preempt), usage, [job for job in jobs if job.phase], limits)


def decide(jobs, slots, known=None, **sharing):
    lines = JobQueue(job for job in jobs if job.state == "queued").lines()
    capacity, shares = Counter(slot.kind for slot in known or slots), shares_of(jobs, **sharing)
    return list(schedule(lines, [job for job in jobs if job.phase], slots, capacity, shares))


def plan(jobs, slots, known=None, **sharing):
    """For each job that is to start, its slots, or the jobs that must yet be stopped for it."""
    return {
        each.job.id: " ".join(
            (f"{slot.host}{slot.index}" for slot in each.slots)
            if isinstance(each, Start)
            else (f"stop-{job.id}" for job, _ in each.victims)
        )
        for each in decide(jobs, slots, known, **sharing)
        if not isinstance(each, KeepTurn)
    }


def test_no_device_is_given_twice():
    slots = gpus("a", 4)
    jobs = [running(job("r", 1), [slots[1]], 0), job("x", 2, at=1), job("y", 1, at=2)]
    assert plan([*jobs, job("z", 1, at=3)], slots) == {"x": "a0 a2", "y": "a3"}


def test_priority_goes_before_age():
    jobs = [job("old", 1, at=1), job("young", 1, at=2), job("urgent", 2, 1, at=3, priority=1)]
    assert plan(jobs, gpus("a", 3)) == {"urgent": "a0 a1", "old": "a2"}


def test_a_job_takes_the_most_workers_that_fit():
    assert plan([job("x", 4, 2, 1)], gpus("a", 3)) == {"x": "a0 a1"}


def test_a_job_takes_the_tightest_host_or_else_the_fewest():
    slots = gpus("a", 1) + gpus("b", 3) + gpus("c", 2)
    assert plan([job("x", 2)], slots) == {"x": "c0 c1"}
    assert plan([job("x", 4)], slots) == {"x": "b0 b1 b2 a0"}
    assert plan([job("x", 5)], slots) == {"x": "b0 b1 b2 c0 c1"}


def test_a_job_that_is_too_large_holds_up_nobody():
    assert plan([job("vast", 9), job("small", 1, at=1)], gpus("a", 1)) == {"small": "a0"}


def test_auto_waits_for_gpus_if_the_cluster_has_enough_and_never_mixes():
    cpus, either = [DeviceSlot("b", index, "cpu") for index in (0, 1)], ("cuda", "cpu")
    assert plan([job("x", 1)], cpus) == {}
    assert plan([job("x", 2, 1, kinds=either)], cpus + gpus("a", 1)) == {"x": "a0"}
    assert plan([job("x", 2, kinds=either)], gpus("a", 1) + cpus) == {"x": "b0 b1"}
    assert plan([job("x", 2, kinds=either)], cpus, known=cpus + gpus("a", 2)) == {}


def test_overtakers_yield_only_when_that_lets_the_job_start():
    slots, large = gpus("a", 4), job("large", 3, at=1)
    earlier = running(job("earlier", 2), slots[:2], 0)
    assert plan([earlier, large, job("x", 1, at=2)], slots) == {"x": "a2"}
    x, y = running(job("x", 1, at=2), slots[2:3], 2), running(job("y", 1, at=3), slots[3:], 3)
    assert plan([earlier, large, x, y], slots) == {}
    assert plan([large, x, y, job("z", 1, at=4)], slots) == {"large": "stop-y"}
    assert plan([large, lifecycle.displaced(x, ""), y], slots) == {"large": ""}


def test_no_more_yield_than_must():
    slots = gpus("a", 3)
    x, y = running(job("x", 2, at=2), slots[:2], 2), running(job("y", 1, at=3), slots[2:], 3)
    assert plan([job("large", 2, at=1), x, y], slots) == {"large": "stop-x"}


def test_a_job_that_overtook_nobody_is_never_stopped():
    slots = gpus("a", 1)
    assert plan([running(job("x", 1), slots, 0), job("urgent", 1, at=1, priority=9)], slots) == {}
    urgent = running(job("urgent", 1, at=1, priority=9), slots, 1)
    assert plan([job("x", 1), urgent], slots) == {}


@pytest.mark.parametrize("seed", range(20))
def test_a_stream_of_small_jobs_delays_a_large_one_by_one_checkpoint_at_most(seed):
    """Jobs that began before it end by time 20. Later ones never do, and take a tick to stop."""
    chance, slots = random.Random(seed), gpus("a", 4) + gpus("b", 2) + gpus("c", 2)
    jobs = {f"e{n}": running(job(f"e{n}", 1), [slots[n]], 0) for n in chance.sample(range(8), 4)}
    ends = {name: chance.randint(2, 20) for name in jobs}
    jobs["large"], backfilled = job("large", chance.randint(5, 8), at=1), 0
    for now in range(2, 23):
        if jobs["large"].state == "running":
            break
        jobs[f"s{now}"] = job(f"s{now}", chance.randint(1, 3), at=now)
        for name, each in list(jobs.items()):
            if ends.get(name) == now:
                del jobs[name]
            elif each.phase and lifecycle.is_ending(each):
                jobs[name] = replace(
                    job(name, *each.demand.counts, at=each.entry_time), queue_time=now
                )
        for decision in decide(list(jobs.values()), slots):
            if isinstance(decision, Start):
                jobs[decision.job.id] = running(decision.job, decision.slots, now)
                backfilled += decision.job.id != "large"
            else:
                jobs |= {each.id: each for each in carried_out(decision, now)}
        held = [worker.slot for each in jobs.values() for worker in each.workers]
        assert len(held) == len(set(held))
    assert jobs["large"].state == "running"
    assert jobs["large"].attempt.start_time <= max(ends.values()) + 1
    assert backfilled or min(ends.values()) == 2


def test_a_pass_looks_at_no_job_behind_one_that_does_not_fit():
    line = [job("x", 2), job("y", 2, at=1), *[None] * 10_000]
    (decision,) = schedule([line], [], gpus("a", 3), {"cuda": 3}, Shares())
    assert decision.job.id == "x"


def backlog(owner, count, at=0):
    return [job(f"{owner}{n}", 1, at=at + n, by=owner) for n in range(count)]


def holding(owner, slots, priority=0):
    return [
        training(job(f"{owner}-{slot.index}", 1, by=owner, priority=priority), [slot], slot.index)
        for slot in slots
    ]


def test_a_single_job_goes_ahead_of_the_backlog_of_a_user_who_has_had_more():
    jobs = [*backlog("ann", 6), *backlog("bob", 1, at=9)]
    assert plan(jobs, gpus("a", 1)) == {"ann0": "a0"}
    assert plan(jobs, gpus("a", 1), used={"ann": 1}) == {"bob0": "a0"}
    assert plan(jobs, gpus("a", 1), used={"ann": 2, "bob": 1}, ann={"weight": 3}) == {"ann0": "a0"}
    urgent = job("urgent", 1, at=10, priority=1)
    assert plan([*jobs, urgent], gpus("a", 1), used={"ann": 1e6}) == {"urgent": "a0"}


def test_devices_that_come_free_together_are_split_by_weight():
    jobs = [*backlog("ann", 20), *backlog("bob", 20, at=20)]
    started = plan(jobs, gpus("a", 12), used={"bob": 1}, bob={"weight": 2})
    assert Counter(name[:3] for name in started) == {"ann": 4, "bob": 8}


def test_time_on_cpus_does_not_count_against_a_turn_on_gpus():
    cpu = DeviceSlot("b", 0, "cpu")
    jobs = [training(job("c", 1, kinds=("cpu",)), [cpu]), *backlog("ann", 1), *backlog("bob", 1, 1)]
    assert plan(jobs, [cpu, *gpus("a", 1)], now=HOUR) == {"ann0": "a0"}


def test_a_higher_priority_preempts_at_once_and_no_more_jobs_than_it_needs():
    slots = gpus("a", 6)
    low, mid = holding("bob", slots[:2], priority=-1), holding("bob", slots[2:3])
    jobs = [*low, *mid, training(job("wide", 3, by="bob"), slots[3:], 1)]

    def victims(*urgent):
        return plan([*jobs, *urgent], slots, preempt=True, now=9)

    assert victims(job("x", 4, 2, 1, at=9, priority=1)) == {"x": "stop-bob-1"}
    assert victims(job("x", 4, at=9, priority=1)) == {"x": "stop-bob-1 stop-wide"}
    assert victims(job("x", 3, at=9)) == {}
    assert plan([*jobs, job("x", 1, at=9, priority=1)], slots, now=9) == {}


def test_what_one_victim_frees_beyond_the_need_goes_to_the_next_job():
    slots = gpus("a", 4)
    jobs = [training(job("old", 2), slots[:2], 0), training(job("new", 2), slots[2:], 1)]
    jobs += [job(name, 1, at=at, priority=1) for name, at in (("x", 2), ("y", 3))]
    assert plan(jobs, slots, preempt=True) == {"x": "stop-new", "y": ""}


def test_a_user_far_below_their_share_preempts_after_a_wait_and_only_up_to_that_share():
    slots = gpus("a", 4)
    jobs = [*holding("ann", slots), *backlog("bob", 4, at=HOUR)]
    assert plan(jobs, slots, now=HOUR + 599, preempt=True) == {}
    assert plan(jobs, slots, now=2 * HOUR) == {}
    due = {"bob0": "stop-ann-3", "bob1": "stop-ann-2"}
    assert plan(jobs, slots, now=2 * HOUR, preempt=True) == due
    assert plan(jobs, slots, now=2 * HOUR, preempt=True, used={"bob": 5 * HOUR}) == {}
    higher = [*holding("ann", slots, priority=1), *jobs[4:]]
    assert plan(higher, slots, now=2 * HOUR, preempt=True) == {}


def test_a_job_has_a_whole_turn_before_it_is_preempted_for_a_share():
    slots = gpus("a", 1)
    jobs = [training(job("x", 1), slots, HOUR), *backlog("bob", 1)]
    sharing = {"preempt": True, "used": {"ann": 9 * HOUR}}
    assert plan(jobs, slots, now=HOUR + 599, **sharing) == {}
    assert plan(jobs, slots, now=HOUR + 600, **sharing) == {"bob0": "stop-x"}


def test_a_user_holds_no_more_devices_than_their_limit_and_holds_up_nobody():
    slots, limit = gpus("a", 5), {"ann": {"max_devices": 3}}
    jobs = [job("vast", 4), job("elastic", 4, 2, 1, at=1), *backlog("ann", 3, at=2)]
    assert plan([*jobs, *backlog("bob", 1, 9)], slots, **limit) == {
        "elastic": "a0 a1",
        "bob0": "a2",
        "ann0": "a3",
    }
    stopping = lifecycle.displaced(training(job("x", 3), slots[:3]), "")
    assert plan([stopping, job("y", 1, at=1)], slots, **limit) == {"y": ""}


def test_at_their_limit_a_user_preempts_only_their_own_jobs():
    slots, sharing = gpus("a", 2), {"preempt": True, "ann": {"max_devices": 1}}
    others, urgent = holding("bob", slots[:1], priority=-5), job("urgent", 1, at=9, priority=1)
    for priority, expected in (0, {"urgent": "stop-ann-1"}), (1, {}):
        jobs = [*others, *holding("ann", slots[1:], priority), urgent]
        assert plan(jobs, slots, **sharing) == expected


def test_raising_a_priority_stops_nobody_without_preemption():
    slots, queued = gpus("a", 1), job("late", 1, at=1)
    raised = lifecycle.stamped(queued, lifecycle.reprioritized(queued, 5, "ann"), 3)
    assert plan([training(job("x", 1), slots, 2), raised], slots) == {}


def test_a_job_that_waits_for_a_lost_host_leaves_the_turn_to_the_next():
    slots = gpus("a", 2)
    jobs = [*holding("cy", slots[:1]), job("vast", 3), job("wide", 2, at=1, by="bob")]
    first, _ = decide([*jobs, job("small", 1, at=2, by="cy")], slots, slots + gpus("b", 1))
    assert first == KeepTurn(jobs[-1])


def test_places_in_the_queue_are_the_order_in_which_jobs_would_start():
    jobs = [*backlog("ann", 9), *backlog("bob", 7, at=9), *backlog("cy", 3, at=20)]
    jobs += [job("urgent", 1, at=30, priority=1), job("lazy", 1, priority=-1, by="cy")]
    jobs += [lifecycle.given_turn(job("passed", 1, at=31, by="dee"), 32)]
    sharing = {"used": {"ann": 700, "cy": 2000}, "bob": {"weight": 0.7}}
    devices = DeviceCounts([DeviceStatus("a", "cuda:0", "", DeviceState.HELD)])
    order = [*plan(jobs, gpus("a", 30), **sharing)]
    assert (order[:2], order[-1]) == (["urgent", "passed"], "lazy")
    jobs = [each for each in jobs if each.id != "urgent"]
    view = QueueView(JobQueue(jobs).lines(), devices, shares_of(jobs, **sharing), ())
    places = {each.id: view.waiting(each).place for each in jobs}
    assert places == {name: n for n, name in enumerate(plan(jobs, gpus("a", 30), **sharing), 1)}
