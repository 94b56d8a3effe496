"""The checks of `grouphead doctor`. Libraries load in workers, so a crash or a hang is a result."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from grouphead.diagnostics.doctor.trial import DeviceTrial, Result
from grouphead.diagnostics.trials import Train, WorkerFailure
from grouphead.errors import DeviceError
from grouphead.host import rdma
from grouphead.host.devices import CPU, HostDevice, gpu_with_id, visible_gpus
from grouphead.host.environment import SHARED_MEMORY, check_shared_memory

_CPU_CHECKS = ("oneDNN", "convolution", "MPI", "all-reduce", "transport")
_GPU_CHECKS = ("CuPy", "cuDNN", "NCCL", "convolution", "all-reduce", "transport")
_FIXES = {
    "oneDNN": "reinstall Grouphead in a new environment",
    "MPI": "reinstall mpich and mpi4py, and take other MPI libraries off LD_LIBRARY_PATH",
    "cpu": "check that loopback is up, and that /dev/shm has room",
    "cuda": "run again with NCCL_DEBUG=WARN, and try NCCL_P2P_DISABLE=1 or NCCL_SHM_DISABLE=1",
}


@dataclass(frozen=True)
class CheckResult:
    check: str
    device: str
    status: Literal["passed", "skipped", "warning", "failed"]
    message: str
    details: dict[str, object] = field(default_factory=dict)


def check_machine(
    kind: str,
    gpu_ids: Sequence[int] | None,
    seconds: float,
    train: Train,
    sandbox: tuple[bool, str],
) -> Iterator[CheckResult]:
    """`kind` is "auto" for all devices, "cpu" or "cuda". Each kind's workers have `seconds`."""
    driver, gpus = (None, []) if kind == "cpu" else check_driver(required=kind == "cuda")
    if gpus and gpu_ids is not None:
        gpus = [gpu_with_id(gpus, each) for each in gpu_ids]
    yield CheckResult("shared memory", "host", *check_shared_memory(SHARED_MEMORY, len(gpus)))
    # It only warns, since `run` needs none.
    yield CheckResult("sandbox", "host", "passed" if sandbox[0] else "warning", sandbox[1])
    yield check_rdma()
    if kind != "cuda":
        yield from _try_out([CPU, CPU], seconds, train)
    if driver:
        yield driver
        if gpus:
            yield from _try_out(gpus, seconds, train)
        else:
            yield from (
                CheckResult(name, "cuda", "skipped", "there is no GPU") for name in _GPU_CHECKS[:3]
            )


def check_rdma(root: Path = Path("/")) -> CheckResult:
    """It only warns, since jobs then cross hosts over TCP."""
    ports = rdma.ports(root)
    details: dict[str, object] = {"ports": [asdict(port) for port in ports]}
    if not ports:
        return CheckResult(
            "RDMA", "host", "skipped", "there is no InfiniBand or RoCE port", details
        )
    found = ", ".join(map(str, ports))
    if obstacles := "; ".join(rdma.obstacles(root)):
        return CheckResult(
            "RDMA", "host", "warning", f"jobs cannot use {found}: {obstacles}", details
        )
    return CheckResult("RDMA", "host", "passed", found, details)


def check_driver(required: bool) -> tuple[CheckResult, list[HostDevice]]:
    import pynvml

    absent: Literal["failed", "skipped"] = "failed" if required else "skipped"
    try:
        pynvml.nvmlInit()
        pynvml.nvmlShutdown()
        gpus = visible_gpus()
    except DeviceError as error:
        return CheckResult("driver", "cuda", "failed", str(error)), []
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            fix = "to use GPUs, install one, and start a container with --gpus all"
            return CheckResult("driver", "cuda", absent, f"there is no NVIDIA driver; {fix}"), []
        fix = "reboot if it was just updated, and otherwise reinstall it"
        return CheckResult(
            "driver", "cuda", "failed", f"the driver does not answer ({error}); {fix}"
        ), []
    if not gpus:
        return CheckResult(
            "driver", "cuda", absent, "no GPU is visible; check CUDA_VISIBLE_DEVICES"
        ), []
    found = "; ".join(f"{gpu.name} is {gpu.description}" for gpu in gpus)
    return CheckResult("driver", "cuda", "passed", found), gpus


def _try_out(devices: Sequence[HostDevice], seconds: float, train: Train) -> Iterator[CheckResult]:
    kind = "cpu" if devices[0].uuid is None else "cuda"
    with tempfile.TemporaryDirectory(prefix="grouphead-doctor-") as scratch:
        trial = DeviceTrial(kind, len(devices), Path(scratch))
        # A job that ends early has one cause, which belongs to the first check that lacks a result.
        try:
            failure = train(trial.job, trial.folder, devices, seconds)
            cause = failure.message if failure else None
        except TimeoutError:
            failure, cause = None, f"the workers did not finish in {seconds:g} s"
        results = trial.results()
    for check in _CPU_CHECKS if kind == "cpu" else _GPU_CHECKS:
        groups = {d.name: {d.uuid} for d in devices} if check == "convolution" else {kind: None}
        for name, uuids in groups.items():
            own = [r for r in results if r.check == check and (not uuids or r.gpu in uuids)]
            if row := _summary(check, name, own):
                yield row
                # Workers do not go on without NCCL, and this row has said why.
                cause = None if check == "NCCL" and row.status == "failed" else cause
            elif check in ("all-reduce", "transport") and len(devices) == 1:
                yield CheckResult(check, name, "skipped", "it needs two GPUs")
            elif cause and _is_at_fault(check, name, failure):
                fix = _FIXES.get(kind if check == "all-reduce" else check)
                # Such a message has its own fix.
                fix = None if failure and failure.kind == "input" else fix
                yield CheckResult(check, name, "failed", f"{cause}; {fix}" if fix else cause)
                cause = None
            else:
                yield CheckResult(check, name, "skipped", "the workers stopped before it")
    if cause:
        yield CheckResult("workers", kind, "failed", cause)


def _summary(check: str, device: str, results: Sequence[Result]) -> CheckResult | None:
    """A failure on any worker counts. Without oneDNN the CPU is slower, but right."""
    for result in sorted(results, key=lambda each: each.passed)[:1]:
        if result.passed:
            is_unknown = result.details.get("transports") == []
            status: Literal["skipped", "passed"] = "skipped" if is_unknown else "passed"
            return CheckResult(check, device, status, result.message, result.details)
        return CheckResult(
            check, device, "warning" if check == "oneDNN" else "failed", result.message
        )
    return None


def _is_at_fault(check: str, device: str, failure: WorkerFailure | None) -> bool:
    if failure is None:
        return True
    # One call loads CuPy and cuDNN, and its message says which is wrong.
    if check == "CuPy":
        return "cudnn" not in failure.message.lower()
    return check != "convolution" or device == failure.device
