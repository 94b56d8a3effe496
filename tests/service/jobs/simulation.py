"""A cluster in simulated time, run by the real scheduler, life cycle and accounts."""

import heapq
import itertools
import random
from collections import Counter, defaultdict
from dataclasses import replace

from grouphead_service.jobs import lifecycle
from grouphead_service.jobs.scheduler import Reclaim, carried_out, schedule
from grouphead_service.jobs.shares import charged, measure
from grouphead_service.jobs.table import JobQueue
from grouphead_service.settings import Sharing
from grouphead_service.store.records import AttemptPhase, Demand, DeviceSlot, Job, JobOptions, Usage

MINUTE, HOUR, DAY = 60, 3600, 86400
CHECKPOINT_SECONDS = 20


class Simulation:
    """It keeps its own books: `spent` device-seconds by user, and the `stops` that it has seen."""

    def __init__(self, seed, devices, limits, preempt):
        self.chance, self.limits, self.rules = random.Random(seed), limits, Sharing(preempt)
        self.slots = [DeviceSlot(f"h{n // 4}", n % 4, f"cuda:{n % 4}") for n in range(devices)]
        self.now, self.queue, self.running, self.usage = 0.0, JobQueue([]), {}, {}
        self.spent, self.stops, self.ended = Counter(), [], []
        self.work_left, self.first_start = {}, {}
        self._ends, self._numbers = [], itertools.count(1)
        self._backlogs = defaultdict(list)

    def submit(self, owner, workers, seconds, priority=0):
        number = next(self._numbers)
        demand = Demand(("cuda",), (workers,))
        job = Job(str(number), "", owner, demand, JobOptions(priority), number=number)
        self.work_left[job.id] = seconds
        self.queue.add(lifecycle.stamped(None, job, self.now))
        return job.id

    def keep_busy(self, owner, widths, minutes, jobs):
        """The user submits another whenever one of so many jobs ends."""

        def another():
            seconds = self.chance.uniform(*minutes) * MINUTE
            self._backlogs[self.submit(owner, self.chance.choice(widths), seconds)].append(another)

        for _ in range(jobs):
            another()

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self._schedule()
            then = min(end, self.now + 5 * MINUTE, *(each[0] for each in self._ends[:1]))
            for job in self.running.values():
                self.spent[job.owner] += len(job.workers) * (then - self.now)
            self.now = then
            while self._ends and self._ends[0][0] <= self.now:
                _, job_id, attempt = heapq.heappop(self._ends)
                if (job := self.running.get(job_id)) and job.attempt.number == attempt:
                    self._end(job)

    def _schedule(self):
        running, capacity = list(self.running.values()), {"cuda": len(self.slots)}
        shares = measure(self.now, self.rules, self.usage.values(), running, self.limits)
        for decision in list(schedule(self.queue.lines(), running, self.slots, capacity, shares)):
            if isinstance(decision, Reclaim) and not decision.victims:
                continue
            job, *victims = carried_out(decision, self.now)
            self.queue.remove(decision.job)
            job = lifecycle.stamped(decision.job, job, self.now)
            if job.phase is None:
                self.queue.add(job)
            else:
                self._begin(job)
            for index, victim in enumerate(victims):
                self.running[victim.id] = victim
                self.stops.append(
                    (self.now - victim.attempt.start_time, decision.victims[index][1])
                )
                self._end_in(CHECKPOINT_SECONDS, victim)
        slots = [worker.slot for job in self.running.values() for worker in job.workers]
        assert len(slots) == len(set(slots))
        for owner, limits in self.limits.items():
            held = sum(len(job.workers) for job in self.running.values() if job.owner == owner)
            assert limits.max_devices is None or held <= limits.max_devices

    def _begin(self, job):
        self.first_start.setdefault(job.id, self.now)
        self.running[job.id] = replace(
            job, attempt=replace(job.attempt, phase=AttemptPhase.TRAINING)
        )
        self._end_in(self.work_left[job.id], job)

    def _end_in(self, seconds, job):
        heapq.heappush(self._ends, (self.now + seconds, job.id, job.attempt.number))

    def _end(self, job):
        del self.running[job.id]
        usage = self.usage.get(job.owner) or Usage(job.owner, "cuda")
        self.usage[job.owner] = charged(usage, job, self.now, self.rules.half_life)
        self.work_left[job.id] -= self.now - job.attempt.start_time
        if self.work_left[job.id] < 1e-3:
            self.ended.append(job.id)
            for another in self._backlogs.pop(job.id, ()):
                another()
            return
        after = job
        for worker in job.workers:
            after = lifecycle.finished(after, worker.rank, completed=False)
        for host in {worker.slot.host for worker in job.workers}:
            after = lifecycle.released(after, host)
        assert (after.state, after.restarts_used) == ("queued", 0)
        self.queue.add(lifecycle.stamped(job, after, self.now))
