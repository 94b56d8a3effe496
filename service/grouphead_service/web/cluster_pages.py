"""The pages of a cluster as a whole: its queue, its hosts and its users."""

import asyncio
import heapq
import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from markupsafe import Markup
from starlette.responses import Response

from grouphead.errors import InputError
from grouphead.spec.units import parse_size
from grouphead_service.coordinator.actions import UserActions
from grouphead_service.coordinator.admin_actions import AdminActions
from grouphead_service.coordinator.coordinator import Coordinator
from grouphead_service.hosts.table import DeviceUse
from grouphead_service.status import ROLE_NUMBERS, DeviceState, DeviceStatus, JobStatus, Role
from grouphead_service.store.records import Job
from grouphead_service.tasks import give_way
from grouphead_service.web.runs import PAGE_JOBS
from grouphead_service.web.visits import TEMPLATES, Page, Visit, go_to

_ADMIN = (Role.ADMIN,)
_SHARED_SECONDS = 1.0
_PLACES_AT_A_TIME = 16

_DeviceRow = tuple[DeviceStatus, str, DeviceUse]
"""With the name of the job that holds it."""


@dataclass(frozen=True)
class _HostCard:
    name: str
    card: Markup
    is_lost: bool


class ClusterPages:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._actions = UserActions(coordinator)
        self._admin = AdminActions(coordinator)
        self._sorting, self._sorted_until = asyncio.Lock(), 0.0
        self._first: list[JobStatus] = []

    def pages(self) -> list[Page]:
        return [
            Page("/queue", self._queue),
            Page("/hosts", self._hosts),
            Page("/users", self._users),
            Page("/hosts/forget", self._forget_host, "POST", _ADMIN),
            Page("/users", self._create_token, "POST", _ADMIN),
            Page("/users/limits", self._set_limits, "POST", _ADMIN),
            Page("/tokens/revoke", self._revoke_token, "POST", _ADMIN),
        ]

    def summary(self) -> dict[str, Any]:
        """For the front page, which most people leave open. It looks at no single device."""
        jobs, hosts = self._coordinator.jobs, list(self._coordinator.hosts)
        devices = defaultdict[str, Counter[str]](Counter)
        for (kind, state), count in sorted(self._coordinator.device_counts.items(), reverse=True):
            devices[kind]["online"] += count * (state is not DeviceState.OFFLINE)
        # Those counts are from before the pass, and so lack the jobs that it started.
        for job in (job for job in jobs.running if job.workers):
            devices[job.workers[0].slot.kind]["held"] += len(job.workers)
        return {
            "running": len(jobs.running),
            "queued": len(jobs.queue),
            "devices": devices,
            "hosts": len(hosts),
            "offline": sum(host.stream is None for host in hosts),
        }

    async def _queue(self, visit: Visit) -> Response:
        jobs, waiting = self._coordinator.jobs, await self._first_in_queue()
        running = heapq.nlargest(PAGE_JOBS, jobs.running, key=lambda job: job.attempt.start_time)
        return await visit.page(
            "queue.html",
            running=[self._actions.status(visit.caller, job) for job in running],
            started=len(jobs.running),
            queued=len(jobs.queue),
            waiting=waiting,
        )

    async def _first_in_queue(self) -> list[JobStatus]:
        """A long queue is slow to sort, so all who ask within a second get one answer."""
        async with self._sorting:
            is_long = len(self._coordinator.jobs.queue) > PAGE_JOBS
            if not is_long or time.monotonic() > self._sorted_until:
                self._first = await self._sort_queue()
                self._sorted_until = time.monotonic() + _SHARED_SECONDS * is_long
            return self._first

    async def _sort_queue(self) -> list[JobStatus]:
        """Each line is in order already, so only those at the front are looked at."""
        jobs, first, calls = self._coordinator.jobs, list[JobStatus](), itertools.count(1)
        fronts: list[tuple[float, int, JobStatus, Iterator[Job]]] = []

        async def advance(line: Iterator[Job]) -> None:
            if job := next((each for each in line if jobs.live(each.id) is each), None):
                status = self._coordinator.status(job)
                place = (status.waiting and status.waiting.place) or math.inf
                heapq.heappush(fronts, (place, job.number, status, line))
            if next(calls) % _PLACES_AT_A_TIME == 0:
                await give_way()

        for each in [iter(line[:PAGE_JOBS]) for line in jobs.queue.lines()]:
            await advance(each)
        while fronts and len(first) < PAGE_JOBS:
            *_, status, rest = heapq.heappop(fronts)
            first.append(status)
            await advance(rest)
        return first

    async def _hosts(self, visit: Visit) -> Response:
        names = {job.id: job.name for job in self._coordinator.jobs.running}
        members = {member.host.name: member for member in self._coordinator.hosts}
        rows = defaultdict[str, list[_DeviceRow]](list)
        for slot, status in self._coordinator.hosts.survey():
            use = members[slot.host].use_of(slot)
            rows[slot.host].append((status, names.get(status.job_id or "", ""), use))
        cards = []
        for name, member in sorted(members.items()):
            card = _host_card(name, member.stream is not None, tuple(rows[name]))
            cards.append(_HostCard(name, card, member.heard is None))
            if len(cards) % 8 == 0:
                await give_way()
        return await visit.page("hosts.html", hosts=cards)

    async def _forget_host(self, visit: Visit) -> Response:
        await self._admin.forget_host(visit.field("name"))
        return go_to("/hosts")

    async def _users(self, visit: Visit, **new_token: object) -> Response:
        users = await self._actions.users(visit.caller)
        tokens = self._coordinator.tokens.valid() if visit.caller.role is Role.ADMIN else []
        return await visit.page(
            "users.html", users=users, tokens=tokens, **{"made": None} | new_token
        )

    async def _create_token(self, visit: Visit) -> Response:
        role = next((each for each in ROLE_NUMBERS if each == visit.field("role")), None)
        token, secret = await self._admin.create_token(visit.caller, visit.field("name"), role)
        return await self._users(visit, made=token, secret=secret)

    async def _revoke_token(self, visit: Visit) -> Response:
        await self._admin.revoke_token(visit.caller, visit.field("id"))
        return go_to("/users")

    async def _set_limits(self, visit: Visit) -> Response:
        """A field that is empty lifts its limit."""
        changes: dict[str, Any] = {
            key: visit.number(key) for key in ("max_devices", "max_priority")
        }
        for key, parse in ("max_disk", parse_size), ("weight", float):
            try:
                changes[key] = parse(visit.field(key)) if visit.field(key) else None
            except ValueError as error:
                raise InputError(f"{key}: {str(error)[:300]}") from None
        given = {key: value for key, value in changes.items() if key in visit.form}
        await self._actions.set_user(visit.caller, visit.field("name"), given)
        return go_to("/users")


@lru_cache(512)
def _host_card(name: str, is_attached: bool, devices: tuple[_DeviceRow, ...]) -> Markup:
    """Everyone sees the same, so it is rendered once for each report of its agent."""
    template = TEMPLATES.get_template("host.html")
    return Markup(template.render(name=name, is_attached=is_attached, devices=devices))
