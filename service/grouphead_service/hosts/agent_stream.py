"""An agent's open stream: what its host reports, and what it is ordered to do."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from grouphead_api.v1 import cluster_pb2 as cluster
from grouphead_service.errors import BusyError, UnreachableError
from grouphead_service.hosts.table import DeviceUse, HostCondition, HostTable
from grouphead_service.jobs import lifecycle
from grouphead_service.jobs.attempts import clipped
from grouphead_service.jobs.table import JobTable
from grouphead_service.status import Failure, FailureKind
from grouphead_service.store.records import HostRecord, Job, OfferedDevice

_LOG = logging.getLogger("grouphead_service")


class AgentStream:
    """A host outlives its stream: its workers are given up only when it has long been silent."""

    def __init__(
        self, hosts: HostTable, jobs: JobTable, first: cluster.AttachRequest, address: str
    ):
        self._hosts, self._jobs, self._name = hosts, jobs, first.host
        offers = (
            OfferedDevice(each.name, each.uuid, each.description[:200]) for each in first.devices
        )
        host = HostRecord(first.host, first.instance, tuple(offers))
        self._hosts.check_newcomer(host)
        if (known := self._hosts.get(host.name)) and known.host.instance != host.instance:
            self._hosts.give_up(known)
        self._member = self._hosts.attach(host, address)
        self._applied: cluster.AttachRequest | None = None
        self.hear(first)
        self._hosts.reschedule()

    def hear(self, report: cluster.AttachRequest) -> None:
        if self._member.stream is None:
            return
        self._hosts.hear(self._member)
        self._member.use = {each.slot: _use(each) for each in report.use[: len(self._member.slots)]}
        # It changes all the time, and bears on no job.
        report.ClearField("use")
        if report != self._applied:
            # What cannot be stored now comes again in the next report.
            with suppress(BusyError):
                self._apply(report)
                self._applied = report

    async def orders(self) -> AsyncGenerator[list[Job], None]:
        """The jobs that have workers on the host, after each change. It ends if the host leaves."""
        async with aclosing(self._hosts.orders.follow(self._name)) as changes:
            async for _ in changes:
                if self._member.stream is None:
                    raise UnreachableError("this stream was given up; attach again")
                jobs = self._jobs.running_on(self._name)
                if self._member.condition.is_leaving and not jobs:
                    self._hosts.give_up(self._member)
                    _LOG.info("%s left", self._name)
                    return
                yield jobs

    def close(self) -> None:
        self._hosts.detach(self._member)
        self._hosts.reschedule()

    def _apply(self, report: cluster.AttachRequest) -> None:
        if (condition := _condition(report)) != self._member.condition:
            self._member.condition = condition
            self._hosts.reschedule()
        for attempt in report.attempts:
            job = self._jobs.live(attempt.attempt.job_id)
            if job and job.attempt.number == attempt.attempt.number and job.workers_on(self._name):
                self._jobs.change(_after(job, self._name, attempt))
        if report.leaving:
            for job in self._jobs.running_on(self._name):
                self._jobs.change(lifecycle.displaced(job, f'since "{self._name}" is leaving'))
        if report.leaving or any(attempt.done for attempt in report.attempts):
            self._hosts.orders.announce(self._name)


def _condition(report: cluster.AttachRequest) -> HostCondition:
    busy = {
        slot: each.busy_with[:200] for slot, each in enumerate(report.devices) if each.busy_with
    }
    processes = (process for attempt in report.attempts for process in attempt.processes)
    occupied = frozenset(each.slot for each in processes if not each.HasField("exit"))
    return HostCondition(busy, occupied, report.leaving)


def _use(message: cluster.DeviceUse) -> DeviceUse:
    percent = message.percent if message.HasField("percent") else None
    return DeviceUse(percent, message.memory_used, message.memory_total)


def _after(job: Job, host: str, report: cluster.AttemptReport) -> Job:
    job = lifecycle.noticed(job, map(clipped, report.notices))
    job = lifecycle.installing(job, host, report.installing)
    ranks = {worker.rank for worker in job.workers_on(host) if not worker.exited}
    for process in (each for each in report.processes if each.rank in ranks):
        if process.HasField("pid"):
            job = lifecycle.started(job, process.rank, process.pid)
        if process.HasField("exit"):
            how = process.exit
            kind = FailureKind.ERROR if how.out_of_memory else FailureKind.LOST
            kind = FailureKind.INPUT if how.bad_input else kind
            failure = Failure(kind, clipped(f"the worker {how.description}"), clipped(how.log_tail))
            job = lifecycle.exited(job, process.rank, failure)
    return lifecycle.released(job, host) if report.done else job
