import subprocess
import sys

from grouphead.host.devices import CPU, HostDevice
from grouphead_service.agent.device_use import UseMeter
from grouphead_service.agent.gpu_usage import GpuUsage


def test_a_gpu_has_nvml_s_figures_and_a_lost_one_none(emulator):
    card = emulator.cards[0]
    card.utilization = 87
    devices = [HostDevice("cuda:0", "GPU-lost"), HostDevice("cuda:1", card.uuid), CPU]
    (use,) = UseMeter(devices, GpuUsage()).read({})
    assert (use.slot, use.percent, use.memory_used) == (1, 87, card.used_bytes)
    assert use.memory_total > use.memory_used


def test_a_cpu_worker_counts_with_its_children():
    child = (
        "held = b'x' * (64 << 20); print(flush=True); input(); sum(range(10**7)); print(); input()"
    )
    command = ["sh", "-c", '"$0" -uc "$1"; true', sys.executable, child]
    meter = UseMeter([CPU] * 64, None)
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as worker:
        worker.stdout.readline()
        (first,) = meter.read({1: worker.pid})
        worker.stdin.write(b"\n")
        worker.stdout.readline()
        (second,) = meter.read({1: worker.pid})
        worker.stdin.write(b"\n")
    assert (first.slot, first.HasField("percent")) == (1, False)
    assert 64 << 20 < second.memory_used < 128 << 20
    assert 0 < second.percent <= 100
