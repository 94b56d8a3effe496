import re
from types import SimpleNamespace

import pytest

from grouphead_service.jobs import lifecycle, watchdog
from grouphead_service.settings import Deadlines
from grouphead_service.status import Progress
from tests.service.jobs.test_lifecycle import QUEUED, STARTING, TRAINING


def test_only_a_step_puts_off_a_stall_and_a_suspended_coordinator_counts_no_time(monkeypatch):
    time = SimpleNamespace(now=0, monotonic=lambda: time.now)
    monkeypatch.setattr(watchdog, "time", time)
    clock = watchdog.Clock()
    dog = watchdog.JobWatchdog(clock, Deadlines(stall=3), [TRAINING])

    def stalls_after(*pauses):
        for seconds in pauses:
            time.now += seconds
            clock.tick()
        return bool(list(dog.expired([TRAINING])))

    assert not stalls_after(1, 1)
    dog.notice_change(TRAINING, lifecycle.reported(TRAINING, 0, Progress(8), []))
    assert not stalls_after(1, 1000)
    dog.notice_change(TRAINING, lifecycle.reported(TRAINING, 0, Progress(7, 0.5), []))
    assert stalls_after(1)


MOVING, WAITING, IN_A_LAYER, SILENT = ("", False), ("  mpi.py:9", True), ("  mine.py:3", False), ()


class Watched:
    """A job whose workers report once in each second of a made-up clock."""

    def __init__(self, job):
        self.job, self.seconds = job, 0
        clock = SimpleNamespace(now=lambda: self.seconds)
        self._dog = watchdog.JobWatchdog(clock, Deadlines(), [job])

    def notices_in(self, seconds, *ranks):
        known = len(self.job.notices)
        for _ in range(seconds):
            self.seconds += 1
            for rank, report in enumerate(ranks):
                if report:
                    self._dog.notice_report(self.job, rank, *report)
            for job in list(self._dog.expired([self.job])):
                self.change(job)
        assert self.job.failure is None
        return self.job.notices[known:]

    def change(self, job):
        self._dog.notice_change(self.job, job)
        self.job = job

    def step(self):
        for rank in range(len(self.job.workers)):
            self._dog.notice_report(self.job, rank, *MOVING)
        step = self.job.progress.step + 1
        for rank in range(len(self.job.workers)):
            self.change(lifecycle.reported(self.job, rank, Progress(step), []))


@pytest.mark.parametrize(
    ("job", "ranks", "told"),
    [
        (
            TRAINING,
            [WAITING, SILENT],
            r"after step 6, rank 1 \(process 11, on cuda:2 of b\) has not",
        ),
        (TRAINING, [MOVING, SILENT], "rank 1 .* not answered for 30 s"),
        (TRAINING, [WAITING, IN_A_LAYER], "rank 1 .* 30 s in one call, at:\n  mine.py:3\nThe job"),
        (TRAINING, [IN_A_LAYER, MOVING], "rank 0 .* in one call"),
        (TRAINING, [SILENT, SILENT], "rank 0 .*\nAlso stuck: rank 1"),
        (TRAINING, [WAITING, WAITING], "for its device or its peers, at:\n  mpi.py:9\nAlso"),
        (STARTING, [WAITING, IN_A_LAYER], "(?s)while starting, rank 1 .*--start-timeout"),
        (lifecycle.cancelled(TRAINING, False, "ann"), [SILENT, WAITING], "--stop-timeout"),
    ],
)
def test_a_stall_is_named_once_within_a_minute_and_is_no_failure(job, ranks, told):
    watched = Watched(job)
    assert not watched.notices_in(25, *ranks)
    [notice] = watched.notices_in(35, *ranks)
    assert re.search(told, notice)
    assert not watched.notices_in(50, *ranks)


@pytest.mark.parametrize(
    ("job", "ranks"),
    [
        (TRAINING, [MOVING, WAITING]),
        (lifecycle.finished(TRAINING, 1, True), [MOVING, SILENT]),
        (lifecycle.placed(QUEUED, [TRAINING.workers[0].slot]), [SILENT]),
    ],
    ids=["a long evaluation", "a rank that has finished", "a long download"],
)
def test_work_that_takes_long_is_no_stall(job, ranks):
    assert not Watched(job).notices_in(500, *ranks)


def test_the_time_to_start_counts_from_when_the_packages_are_installed():
    watched = Watched(lifecycle.placed(QUEUED, [TRAINING.workers[0].slot]))
    for is_installing, seconds in (True, 700), (False, 599):
        watched.change(lifecycle.installing(watched.job, "a", is_installing))
        assert not watched.notices_in(seconds)
    watched.seconds += 1
    [job] = watched._dog.expired([watched.job])
    assert "--start-timeout" in job.failure.message


def test_a_workers_silence_counts_from_its_start():
    watched = Watched(lifecycle.placed(QUEUED, [TRAINING.workers[0].slot]))
    watched.notices_in(100)
    watched.change(lifecycle.started(watched.job, 0, 10))
    assert [len(watched.notices_in(seconds)) for seconds in (25, 35)] == [0, 1]


def test_of_slow_steps_only_the_first_is_named_but_a_later_stall_is_too():
    watched, counts = Watched(TRAINING), []
    for seconds, report in [*[(50, IN_A_LAYER)] * 3, (50, SILENT), (1, MOVING), (50, IN_A_LAYER)]:
        counts.append(len(watched.notices_in(seconds, WAITING, report)))
        watched.step()
    assert counts == [1, 0, 0, 1, 0, 1]
