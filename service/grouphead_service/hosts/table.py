"""The hosts that have ever joined, and what each agent last said of its own."""

import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from grouphead.errors import InputError
from grouphead_service import limits
from grouphead_service.errors import NotFoundError, StateError, TakenError
from grouphead_service.jobs import lifecycle
from grouphead_service.jobs.table import JobTable
from grouphead_service.jobs.watchdog import Clock
from grouphead_service.status import DeviceState, DeviceStatus
from grouphead_service.store.database import Store
from grouphead_service.store.records import DeviceSlot, HostRecord, Job
from grouphead_service.tasks import Changes

_LOG = logging.getLogger("grouphead_service")
_DEVICE_NAME = re.compile(r"cpu|cuda:[0-9]{1,4}")


@dataclass(frozen=True)
class HostCondition:
    """By slot, what else has a device, and which devices have a worker's process on them."""

    busy: Mapping[int, str] = field(default_factory=dict)
    occupied: frozenset[int] = frozenset()
    is_leaving: bool = False


@dataclass(frozen=True)
class DeviceUse:
    """As its agent last measured it. Memory is in bytes, and a total of 0 means not known."""

    percent: int | None = None
    memory_used: int = 0
    memory_total: int = 0


@dataclass(eq=False)
class KnownHost:
    """`stream` stands for its agent's open call. `heard` is None once it has been given up.

    It `is_recalled` while it is known only from the store, and has not come since the start.
    """

    host: HostRecord
    heard: float | None
    is_recalled: bool = False
    stream: object | None = None
    address: str = ""
    condition: HostCondition = field(default_factory=HostCondition)
    use: Mapping[int, DeviceUse] = field(default_factory=dict)

    def __post_init__(self) -> None:
        devices = enumerate(self.host.devices)
        self.slots = [DeviceSlot(self.host.name, index, device.name) for index, device in devices]

    def use_of(self, slot: DeviceSlot) -> DeviceUse:
        """Nothing is known while its agent is away."""
        return (self.stream is not None and self.use.get(slot.index)) or DeviceUse()


class HostTable:
    """`orders` wakes the stream of the host that it is given. `reschedule` asks for a pass."""

    def __init__(
        self, store: Store, jobs: JobTable, clock: Clock, reschedule: Callable[[], None]
    ) -> None:
        self._store = store
        self._jobs = jobs
        self._clock = clock
        self._members = {
            host.name: KnownHost(host, clock.now(), is_recalled=True) for host in store.hosts()
        }
        self.orders = Changes()
        self.reschedule = reschedule

    def __iter__(self) -> Iterator[KnownHost]:
        return iter(self._members.values())

    def get(self, name: str) -> KnownHost | None:
        return self._members.get(name)

    def check_newcomer(self, host: HostRecord) -> None:
        limits.checked_name(host.name, "a host's name")
        limits.require_at_most(len(host.devices), limits.HOST_DEVICES, "devices", "offer fewer")
        if not all(_DEVICE_NAME.fullmatch(device.name) for device in host.devices):
            raise InputError('a device\'s name must be "cpu" or "cuda:N"')
        uuids = {device.uuid for device in host.devices if device.uuid}
        for other in (member.host for member in self if member.stream is not None):
            if other.name == host.name and other.instance != host.instance:
                raise TakenError(
                    f'an agent is already attached as "{host.name}"; run one on each host, or '
                    "give this one another --name"
                )
            if other.name != host.name and any(each.uuid in uuids for each in other.devices):
                raise TakenError(
                    f'the agent "{other.name}" already offers one of these GPUs; choose others '
                    "with --gpus"
                )

    def attach(self, host: HostRecord, address: str) -> KnownHost:
        """It replaces the host's earlier stream, which may be a dead one that has not closed."""
        if (known := self._members.get(host.name)) is None or known.host != host:
            self._store.save_host(host)
        member = KnownHost(host, self._clock.now(), stream=object(), address=address)
        self._members[host.name] = member
        if known is not None:
            self.detach(known)
        _LOG.info("%s attached, with %d device(s)", host.name, len(host.devices))
        return member

    def hear(self, member: KnownHost) -> None:
        member.heard = self._clock.now()

    def detach(self, member: KnownHost) -> None:
        member.stream = None
        self.orders.announce(member.host.name)

    def give_up(self, member: KnownHost) -> None:
        """Gives up a host's agent, and the workers that it had."""
        name, was_leaving = member.host.name, member.condition.is_leaving
        for job in self._jobs.running_on(name):
            self._jobs.change(lifecycle.host_lost(job, name, member.is_recalled, was_leaving))
        member.heard = None
        self.detach(member)
        self.reschedule()

    def silent_for(self, seconds: float) -> list[KnownHost]:
        now = self._clock.now()
        return [each for each in self if each.heard is not None and now - each.heard >= seconds]

    def forget(self, name: str) -> None:
        if (member := self._members.get(name)) is None:
            raise NotFoundError(f'there is no host "{name[:100]}"; `grouphead devices` lists them')
        if member.heard is not None:
            raise StateError(f'"{name}" has not been given up for lost; first stop its agent')
        self._store.delete_host(name)
        del self._members[name]
        self.reschedule()

    def survey(self) -> Iterator[tuple[DeviceSlot, DeviceStatus]]:
        holders = {
            (worker.slot.host, worker.slot.index): job
            for job in self._jobs.running
            for worker in job.workers
        }
        for member in self:
            for slot in member.slots:
                yield slot, _status(member, slot, holders.get((slot.host, slot.index)))

    def accepting_work(self) -> Collection[str]:
        return {each.host.name for each in self if _accepts_work(each)}


def _accepts_work(member: KnownHost) -> bool:
    return member.stream is not None and not member.condition.is_leaving


@lru_cache(4096)
def _held(host: str, device: str, description: str, job_id: str, owner: str) -> DeviceStatus:
    """Each pass surveys every device, and on a busy cluster few have changed hands."""
    return DeviceStatus(host, device, description, DeviceState.HELD, job_id, owner)


def _status(member: KnownHost, slot: DeviceSlot, holder: Job | None) -> DeviceStatus:
    device = slot.host, slot.device, member.host.devices[slot.index].description
    if holder is not None:
        return _held(*device, holder.id, holder.owner)
    if not _accepts_work(member):
        return DeviceStatus(*device, DeviceState.OFFLINE)
    reason = member.condition.busy.get(slot.index)
    if slot.index in member.condition.occupied:
        reason = "a worker of an ended attempt, which is being killed"
    return DeviceStatus(*device, DeviceState.BUSY if reason else DeviceState.FREE, reason=reason)
