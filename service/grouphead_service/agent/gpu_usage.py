"""What NVML says of a GPU: how hard it works, and whether it is in use outside the service."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from grouphead.host.devices import HostDevice
from grouphead_api.v1.cluster_pb2 import DeviceUse

_IDLE_BYTES = 2 << 30
"""A driver's reserve and a desktop take less than this."""

_MPS_SERVER = "nvidia-cuda-mps-server"


class GpuUsage:
    """`busy_with` is asked only of GPUs that have no worker, so what it finds there is another's.

    That spares it matching process ids, which a container sees differently, or not at all.
    """

    def __init__(self) -> None:
        import pynvml

        self._nvml: Any = pynvml
        # It is left open, since without the persistence daemon each start wakes every GPU.
        pynvml.nvmlInit()

    def busy_with(self, device: HostDevice) -> str:
        """Empty if the GPU is free."""
        try:
            handle = self._find(device.uuid)
            if pids := self._users(handle):
                return f"process {', '.join(map(str, pids[:8]))}"
            memory = self._ask(self._nvml.nvmlDeviceGetMemoryInfo, handle)
        except self._nvml.NVMLError as error:
            return f"a fault: NVML says {error}"
        if memory is not None and memory.used > _IDLE_BYTES:
            return f"a program that holds {memory.used / 2**30:.1f} GiB"
        return ""

    def use_of(self, device: HostDevice) -> DeviceUse | None:
        try:
            handle = self._find(device.uuid)
            memory = self._ask(self._nvml.nvmlDeviceGetMemoryInfo, handle)
            rates = self._ask(self._nvml.nvmlDeviceGetUtilizationRates, handle)
        except self._nvml.NVMLError:
            return None
        used, total = (memory.used, memory.total) if memory else (0, 0)
        return DeviceUse(percent=rates.gpu if rates else None, memory_used=used, memory_total=total)

    def _find(self, uuid: str | None) -> Any:
        nvml = self._nvml
        try:
            return nvml.nvmlDeviceGetHandleByUUID(uuid)
        except nvml.NVMLError:
            # That search fails if any of the host's GPUs is lost.
            for index in range(nvml.nvmlDeviceGetCount()):
                with suppress(nvml.NVMLError):
                    handle = nvml.nvmlDeviceGetHandleByIndex(index)
                    if nvml.nvmlDeviceGetUUID(handle) == uuid:
                        return handle
            raise

    def _users(self, handle: Any) -> list[int]:
        """An MPS server outlives its clients, so they count in its place."""
        processes = self._ask(self._nvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
        pids = [process.pid for process in processes]
        others = [pid for pid in pids if not self._is_mps_server(pid)]
        if others == pids:
            return pids
        clients = self._ask(self._nvml.nvmlDeviceGetMPSComputeRunningProcesses, handle)
        return pids if clients is None else sorted({*others, *(each.pid for each in clients)})

    def _is_mps_server(self, pid: int) -> bool:
        # A process outside our container has no name here, and a name need not be UTF-8.
        with suppress(self._nvml.NVMLError, UnicodeDecodeError):
            return str(self._nvml.nvmlSystemGetProcessName(pid)).endswith(_MPS_SERVER)
        return False

    def _ask(self, query: Callable[[Any], Any], handle: Any) -> Any:
        """None where a sound GPU, its driver or a container gives no answer."""
        nvml = self._nvml
        try:
            return query(handle)
        except nvml.NVMLLibraryMismatchError:
            return None
        except nvml.NVMLError as error:
            if error.value in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED):
                raise
            return None
