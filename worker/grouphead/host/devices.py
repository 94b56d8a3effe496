"""This host's devices, and which of them a job takes.

GPUs are found through NVML, which makes no CUDA context on them.
"""

import importlib.util
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from grouphead.errors import DeviceError, InputError
from grouphead.host.limits import cores
from grouphead.spec.job import JobSpec

_INSTALL_CUPY = (
    "install Grouphead with its cuda12 or cuda13 extra, to match the CUDA version that "
    "nvidia-smi shows"
)


@dataclass(frozen=True)
class HostDevice:
    """Room for one worker. `name` is "cpu", or "cuda:N" for the Nth visible GPU."""

    name: str
    uuid: str | None = None
    description: str = ""


CPU = HostDevice("cpu")


def visible_gpus() -> list[HostDevice]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` leaves, in its order; none if there is no driver."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    installed = _installed_gpus()
    visible = installed if mask is None else apply_mask(installed, mask)
    # Dropping a faulty GPU would silently give its id to the next one.
    if faults := [gpu.description for gpu in visible if gpu.uuid is None]:
        sound = ",".join(str(index) for index, gpu in enumerate(installed) if gpu.uuid)
        fix = f"leave it out with CUDA_VISIBLE_DEVICES={sound}" if sound else "use the CPU"
        raise DeviceError(f"{faults[0]}; check it with nvidia-smi, or {fix}")
    return visible


def apply_mask(installed: Sequence[HostDevice], mask: str) -> list[HostDevice]:
    """Entries are indices or the starts of UUIDs. As in CUDA, a bad one ends the list."""
    visible: list[HostDevice] = []
    for entry in mask.split(","):
        gpu = _named(installed, entry.strip())
        if gpu is None or any(gpu.uuid == each.uuid for each in visible):
            break
        visible.append(replace(gpu, name=f"cuda:{len(visible)}"))
    return visible


def _named(installed: Sequence[HostDevice], entry: str) -> HostDevice | None:
    if entry.startswith("MIG-") and installed:
        return HostDevice("cuda", entry, "MIG instance")
    if entry.isdecimal():
        matches = installed[int(entry) : int(entry) + 1]
    elif entry.startswith("GPU-"):
        matches = [gpu for gpu in installed if str(gpu.uuid).startswith(entry)]
        matches = matches or [gpu for gpu in installed if gpu.uuid is None][:1]
    else:
        return None
    return matches[0] if len(matches) == 1 else None


def _installed_gpus() -> list[HostDevice]:
    """One that does not answer has no UUID, and its fault for a description."""
    # Slow to import, and of no use to a job that asks for the CPU.
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        gpus: list[HostDevice] = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            name = f"cuda:{len(gpus)}"
            try:
                gpus.append(HostDevice(name, *_identify(index)))
            except pynvml.NVMLError as error:
                # The count includes GPUs that this process is not allowed to open.
                if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                    gpus.append(HostDevice(name, None, f"GPU {len(gpus)} does not answer: {error}"))
        return gpus
    except pynvml.NVMLError as error:
        raise DeviceError(
            f"cannot list this host's GPUs: {error}; check them with nvidia-smi, or use the CPU"
        ) from None
    finally:
        pynvml.nvmlShutdown()


def _identify(index: int) -> tuple[str, str]:
    """A GPU's UUID and description."""
    import pynvml

    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    description = pynvml.nvmlDeviceGetName(handle)
    # A GPU that shares the host's memory, or is cut into instances, gives no figure.
    with suppress(pynvml.NVMLError):
        description += f", {pynvml.nvmlDeviceGetMemoryInfo(handle).total / 2**30:.0f} GiB"
    return pynvml.nvmlDeviceGetUUID(handle), description


def choose_devices(
    job: JobSpec, gpu_ids: Sequence[int] | None, notice: Callable[[str], object]
) -> list[HostDevice]:
    """One for each worker. Only `device: auto` may end up on the CPU when it did not ask to."""
    cores()  # A wrong GROUPHEAD_CPU_SHARE is refused now, before any folder is made.
    asked, counts = job.resources.device, job.worker_counts()
    gpus = [] if asked == "cpu" else visible_gpus()
    if asked == "cuda" and not gpus:
        raise InputError(f"the job asks for a GPU, but {why_no_gpu()}, or use --device cpu")
    if gpus and importlib.util.find_spec("cupy") is None:
        if asked == "cuda":
            raise InputError(f"the job asks for a GPU, but CuPy is not installed; {_INSTALL_CUPY}")
        notice(
            f"this machine has {len(gpus)} GPU(s), but CuPy is not installed, so the job runs on "
            f"the CPU; to use them, {_INSTALL_CUPY}"
        )
        gpus = []
    if not gpus:
        return [CPU] * counts[0]
    if gpu_ids is not None:
        gpus = [gpu_with_id(gpus, gpu_id) for gpu_id in gpu_ids]
    for count in counts:
        if count <= len(gpus):
            return gpus[:count]
    raise InputError(
        f"the job needs {counts[-1]} workers, each with a GPU, but has only {len(gpus)} GPU(s); "
        "use fewer --workers, set resources.min_workers, or use --device cpu"
    )


def usable_gpus(gpu_ids: Sequence[int] | None, notice: Callable[[str], object]) -> list[HostDevice]:
    """Those that an agent can offer: all that are visible, or the ones with these ids."""
    gpus = [] if gpu_ids == [] else visible_gpus()
    if gpu_ids and not gpus:
        raise InputError(f"--gpus: {why_no_gpu()}")
    if gpus and importlib.util.find_spec("cupy") is None:
        problem = f"CuPy is not installed, so no GPU can be offered; {_INSTALL_CUPY}"
        if gpu_ids:
            raise InputError(problem)
        notice(problem)
        gpus = []
    return [gpu_with_id(gpus, each) for each in gpu_ids] if gpu_ids else gpus


def describe_workers(devices: Sequence[HostDevice]) -> str:
    workers = f"{len(devices)} worker{'s' if len(devices) > 1 else ''}"
    names = (
        f"{device.name} ({device.description})" if device.description else device.name
        for device in dict.fromkeys(devices)
    )
    return f"{workers} on {', '.join(names)}"


def why_no_gpu() -> str:
    if (mask := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f'none is visible with CUDA_VISIBLE_DEVICES="{mask}"; change that'
    return "this machine has none, or no NVIDIA driver; check with nvidia-smi"


def gpu_with_id(gpus: Sequence[HostDevice], gpu_id: int) -> HostDevice:
    if gpu_id >= len(gpus):
        masked = " under CUDA_VISIBLE_DEVICES" if "CUDA_VISIBLE_DEVICES" in os.environ else ""
        ids = ", ".join(map(str, range(len(gpus))))
        raise InputError(f"--gpus: there is no GPU {gpu_id}; the ids{masked} are {ids}")
    return gpus[gpu_id]
