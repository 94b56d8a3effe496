"""How hard each of a host's devices is working, and how full it is."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import psutil

from grouphead.host.devices import HostDevice
from grouphead.host.limits import cores
from grouphead_api.v1.cluster_pb2 import DeviceUse
from grouphead_service.agent.gpu_usage import GpuUsage


class UseMeter:
    """A CPU worker's use is of its share of the cores, and its memory of the whole host's."""

    def __init__(self, devices: Sequence[HostDevice], gpus: GpuUsage | None) -> None:
        self._devices, self._gpus = devices, gpus
        self._cores = cores() / max(sum(each.uuid is None for each in devices), 1)
        self._before: dict[int, tuple[float, float]] = {}

    def read(self, pids: Mapping[int, int]) -> list[DeviceUse]:
        """`pids` are those of the workers, by slot. It may be slow, and so needs a thread."""
        uses = []
        for slot, device in enumerate(self._devices):
            if self._gpus and device.uuid and (use := self._gpus.use_of(device)):
                use.slot = slot
                uses.append(use)
        on_cpus = {slot: pid for slot, pid in pids.items() if self._devices[slot].uuid is None}
        before, self._before = self._before, {}
        children = defaultdict[int, list[int]](list)
        for process in psutil.process_iter(["ppid"]) if on_cpus else ():
            children[process.info["ppid"]].append(process.pid)
        for slot, pid in on_cpus.items():
            use, seconds = DeviceUse(slot=slot, memory_total=psutil.virtual_memory().total), 0.0
            for each in _family(pid, children):
                with suppress(psutil.Error):
                    seconds += sum((process := psutil.Process(each)).cpu_times()[:4])
                    use.memory_used += process.memory_info().rss
            self._before[pid] = (now := time.monotonic()), seconds
            if pid in before:
                share = (seconds - before[pid][1]) / (now - before[pid][0]) / self._cores
                use.percent = round(100 * min(max(share, 0), 1))
            uses.append(use)
        return uses


def _family(pid: int, children: dict[int, list[int]]) -> Iterator[int]:
    waiting = [pid]
    while waiting:
        yield (pid := waiting.pop())
        waiting += children.pop(pid, [])
