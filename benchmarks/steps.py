"""Times whole training steps of Grouphead and of PyTorch, side by side, on one device."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.turns import ROOT, Contestant, Record, interleave, with_threads
from benchmarks.workloads import FINE_TUNING, WORKLOADS

_TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}
_PEERS = {
    "eager": ("PyTorch", "eager", {}),
    "tuned": ("PyTorch, tuned malloc", "eager", _TUNED_MALLOC),
    "graphs": ("PyTorch, CUDA graphs", "graphs", {}),
    "compiled": ("PyTorch, torch.compile", "default", {}),
    "autotuned": ("PyTorch, max-autotune", "max-autotune", {}),
}
"""Each one's title, mode and environment. Eager PyTorch always runs, as the measure of the rest."""

_NETS = WORKLOADS | FINE_TUNING
_USUAL_PEERS = {"cpu": ["tuned", "compiled"], "cuda": ["graphs", "autotuned"]}
_USUAL_NETS = [name for name in WORKLOADS if name != "gpt2"]
"""One step of GPT-2 takes a core ten seconds or more."""

_COLUMNS = (
    "| Net (batch) | Contestant | Median ms | Least to most | Samples/s | Over PyTorch's time "
    "| Peak MiB | Share of matrix rate |\n" + "|---" * 8 + "|"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=_USUAL_NETS, help=", ".join(_NETS))
    parser.add_argument("--peer", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--low-memory", action="store_true", help="also time memory: low")
    parser.add_argument("--against", nargs="+", help="the peers: " + ", ".join(_PEERS))
    arguments = parser.parse_args()
    arguments.against = arguments.against or _USUAL_PEERS[arguments.device]
    if unknown := set(arguments.against) - _PEERS.keys():
        parser.error(f"there is no peer {min(unknown)}")
    if unknown := set(arguments.nets) - _NETS.keys():
        parser.error(f"there is no net {min(unknown)}")
    command = [
        arguments.peer,
        "-m",
        "benchmarks.matrix_rate",
        arguments.device,
        arguments.precision,
    ]
    rate = float(subprocess.check_output(command, cwd=ROOT, env=with_threads(arguments.threads)))
    print(f"Matrix rate: {rate / 1e9:.0f} GFLOP/s\n\n{_COLUMNS}")
    failures = 0
    for name in arguments.nets:
        with tempfile.TemporaryDirectory() as folder:
            failures += _compare(name, Path(folder), arguments, rate)
    if failures:
        sys.exit(f"{failures} of the contestants failed")


def _compare(name: str, folder: Path, arguments: argparse.Namespace, rate: float) -> int:
    """Prints a row for each contestant, and gives the number that failed."""
    workload, on_gpu = _NETS[name], arguments.device == "cuda"
    batch = workload.batches[on_gpu]

    def job(memory: str) -> list[str]:
        path = workload.write(folder / memory, batch, precision=arguments.precision, memory=memory)
        return [str(path), arguments.device]

    ours, peer = (
        [sys.executable, "-m", "benchmarks.ours"],
        [arguments.peer, "-m", "benchmarks.peer"],
    )
    normal = job("normal")
    contestants = {
        title: Contestant([*peer, *normal, mode], environment)
        for title, mode, environment in map(_PEERS.get, ["eager", *arguments.against])
    }
    contestants["Grouphead"] = Contestant([*ours, *normal])
    if arguments.low_memory:
        contestants["Grouphead, memory: low"] = Contestant([*ours, *job("low")])
    records = interleave(contestants, arguments.turns, workload.steps[on_gpu], arguments.threads)
    layers = json.loads((folder / "normal" / "layers.json").read_text())
    floor = batch * sum(layer["operations"] for layer in layers) / rate
    for contestant, record in records.items():
        figures = _figures(record, records["PyTorch"], batch, floor)
        print(f"| {name} ({batch}) | {contestant} | {' | '.join(figures)} |", flush=True)
    return sum(record.failure is not None for record in records.values())


def _figures(record: Record, peer: Record, batch: int, floor: float) -> list[str]:
    """The ratio is the median of those within each turn."""
    if record.failure:
        return [f"Failed: {record.failure}", *[""] * 5]
    seconds = median(record.seconds)
    ratios = [a / b for a, b in zip(record.seconds, peer.seconds, strict=False)]
    return [
        f"{seconds * 1e3:.4g}",
        f"{min(record.seconds) * 1e3:.4g} to {max(record.seconds) * 1e3:.4g}",
        f"{batch / seconds:.4g}",
        f"{median(ratios):.2f}" if ratios else "",
        f"{record.peak_bytes >> 20}",
        f"{floor / seconds:.0%}",
    ]


if __name__ == "__main__":
    main()
