"""Estimates how training scales over many GPUs. Only its bytes, buckets and arithmetic are counted.

Every rate and latency here is an assumption, which docs/performance.md states.
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import grouphead
from benchmarks.gpu_counts import count
from benchmarks.workloads import WORKLOADS, Workload
from grouphead.backends.selection import open_backend
from grouphead.training.replica import Replica
from grouphead.training.step import plan_buckets
from tests.emulator import installation

_OPERATIONS_PER_SECOND = 500e12
_MEMORY_BYTES_PER_SECOND = 2e12
_BACKWARD_SHARE = 2 / 3
_GPUS_PER_HOST = 8
_PAYLOAD_SHARE = 0.9


class Link(NamedTuple):
    """`rate` is in bytes a second, each way. A network's is for all the ports of a host."""

    rate: float
    latency: float


def _ports(number: int, gigabits: float, latency: float) -> Link:
    return Link(number * gigabits * 1e9 / 8 * _PAYLOAD_SHARE, latency)


NVLINK = Link(300e9, 2e-6)
NETWORKS = {
    "8 x 400G InfiniBand": _ports(8, 400, 5e-6),
    "400G InfiniBand": _ports(1, 400, 5e-6),
    "100G InfiniBand": _ports(1, 100, 5e-6),
    "25G Ethernet": _ports(1, 25, 30e-6),
    "10G Ethernet": _ports(1, 10, 30e-6),
}


class Bucket(NamedTuple):
    """`ready` is the share of the backward pass's arithmetic that comes before it."""

    gradients: int
    statistics: int
    ready: float


def ring_seconds(size_in_bytes: int, gpus: int, network: Link) -> float:
    """Data goes round twice, and leaves each host once on each round."""
    hosts = gpus // _GPUS_PER_HOST if gpus > _GPUS_PER_HOST else 0
    rate = min(NVLINK.rate, network.rate) if hosts else NVLINK.rate
    latency = (gpus - hosts) * NVLINK.latency + hosts * network.latency
    return 2 * (gpus - 1) / gpus * (size_in_bytes / rate + latency) if size_in_bytes else 0


def step_seconds(
    alone: float, buckets: Sequence[Bucket], gpus: int, network: Link, narrows: bool
) -> float:
    """A bucket starts once it is ready and the one before it is done."""
    end = 0.0
    for bucket in buckets:
        end = max(end, alone * (1 - _BACKWARD_SHARE * (1 - bucket.ready)))
        if narrows:
            end += ring_seconds(4 * bucket.statistics, gpus, network)
            end += ring_seconds(2 * bucket.gradients, gpus, network)
            # Each conversion moves both forms once.
            end += 2 * (4 + 2) * bucket.gradients / _MEMORY_BYTES_PER_SECOND
        else:
            end += ring_seconds(4 * (bucket.statistics + bucket.gradients), gpus, network)
    return max(end, alone)


def count_buckets(workload: Workload) -> tuple[list[Bucket], int]:
    """The engine's own, in order, and the multiplications and additions for one sample."""
    with tempfile.TemporaryDirectory() as folder, installation.installed() as machine:
        machine.dry, machine.card_bytes = True, 80 << 30
        job = workload.write(Path(folder), 1)
        layers = json.loads(job.with_name("layers.json").read_text())
        backend = open_backend("cuda")
        with backend.activate():
            flat = Replica(grouphead.load_job(job), backend).flat
    left, later = sum(layer["operations"] for layer in layers), {}
    total = left
    for layer in layers:
        later[layer["name"]] = left / total
        left -= layer["operations"]
    ready = {entry.owner.position: later[entry.owner.spec.name] for entry in flat.offsets}
    buckets = []
    for each in plan_buckets(flat):
        statistics = max(0, flat.statistics_end - each.start)
        gradients = each.stop - each.start - statistics
        buckets.append(Bucket(gradients, statistics, ready.get(each.ready_after, 1)))
    return buckets, total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("net", nargs="?", choices=("resnet50", "gpt2"), default="resnet50")
    parser.add_argument("--batch", type=int, help="for each GPU; by default the GPU benchmark's")
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.net]
    batch = arguments.batch or workload.batches[1]
    buckets, operations = count_buckets(workload)
    moved = count(workload, batch, "bfloat16").bytes_moved
    alone = batch * operations / _OPERATIONS_PER_SECOND + moved / _MEMORY_BYTES_PER_SECOND
    sizes = [4 * (each.gradients + each.statistics) / 1e6 for each in buckets]
    print(
        f"Counted at batch {batch}: {batch * operations / 1e12:.1f} TFLOP, {moved / 1e9:.1f} GB "
        f"moved, and {sum(sizes):.1f} MB in {len(sizes)} buckets, the last of {sizes[-1]:.1f} MB.\n"
        f"Estimated on one GPU: {alone * 1e3:.0f} ms a step.\n\n"
        "| Each host's network | 8 GPUs | 64 GPUs | 256 GPUs |\n|---|---|---|---|"
    )
    for name, network in NETWORKS.items():
        cells = (
            " / ".join(
                f"{gpus * alone / step_seconds(alone, buckets, gpus, network, narrows):.{digits}f}"
                for narrows in (False, True)
            )
            for gpus, digits in ((8, 1), (64, 0), (256, 0))
        )
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
