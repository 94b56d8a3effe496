"""Times `grouphead run` on two CPU workers against DDP on gloo, in alternating runs."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.runs import Run, run_job
from benchmarks.turns import ROOT, with_threads
from benchmarks.workloads import WORKLOADS

_WORKERS = 2
_STEPS = {"lenet": 200, "resnet20": 12}
_CONTESTANTS = ("PyTorch DDP", "Grouphead, no kernels cached", "Grouphead")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    print(
        "| Net | Contestant | Median ms | Least to most | Over DDP's time | Launch to first step |"
    )
    print("|---" * 6 + "|")
    for name, steps in _STEPS.items():
        workload = WORKLOADS[name]
        with tempfile.TemporaryDirectory() as folder:
            job = workload.write(
                Path(folder),
                _WORKERS * workload.batches[0],
                solver={"max_iter": steps, "display": 1},
                resources={"workers": _WORKERS, "threads": 1},
            )
            turns = [_take_turn(job, arguments.peer) for _ in range(arguments.turns)]
        for index, contestant in enumerate(_CONTESTANTS):
            times = [turn[index].seconds_per_step * 1e3 for turn in turns]
            ratio = median(
                turn[index].seconds_per_step / turn[0].seconds_per_step for turn in turns
            )
            launch = median(turn[index].seconds_to_first_step for turn in turns)
            print(
                f"| {name} | {contestant} | {median(times):.4g} | {min(times):.4g} to "
                f"{max(times):.4g} | {ratio:.2f} | {launch:.2f} s |",
                flush=True,
            )


def _take_turn(job: Path, python: str) -> tuple[Run, Run, Run]:
    with tempfile.TemporaryDirectory() as cache:
        return _run_peer(job, python), run_job(job, cache=cache), run_job(job, cache=cache)


def _run_peer(job: Path, python: str) -> Run:
    job.with_name("meeting").unlink(missing_ok=True)
    launched = time.time()
    ranks = [
        subprocess.Popen(
            [python, "-m", "benchmarks.peer_rank", str(job), str(rank), str(_WORKERS)],
            cwd=ROOT,
            env=with_threads(1) | {"GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
        )
        for rank in range(_WORKERS)
    ]
    outputs = [rank.communicate()[0] for rank in ranks]
    return Run(launched, json.loads(outputs[0]))


if __name__ == "__main__":
    main()
