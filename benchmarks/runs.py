"""Runs of the real command, and the times that they record."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.turns import peak_resident_bytes, with_threads


@dataclass(frozen=True)
class Run:
    """When the command was launched and each step ended, and the largest process's peak bytes."""

    launched: float
    step_ends: list[float]
    peak_bytes: int = 0

    @property
    def seconds_to_first_step(self) -> float:
        return self.step_ends[0] - self.launched

    @property
    def seconds_per_step(self) -> float:
        """Over all steps but the first quarter."""
        ends = self.step_ends[len(self.step_ends) // 4 :]
        return (ends[-1] - ends[0]) / (len(ends) - 1)


def run_job(job: Path, *flags: str, watch_memory: bool = False, cache: str | None = None) -> Run:
    """The job must have `display: 1`. Watching memory takes time from the workers.

    `cache` is a folder to use in place of the user's own cache of kernels.
    """
    out = job.with_name("out")
    command = [sys.executable, "-m", "grouphead_service", "run", str(job), "--out", str(out)]
    launched, peak = time.time(), 0
    with job.with_name("log").open("w+") as log:
        process = psutil.Popen(
            [*command, "--overwrite", "--device", "cpu", *flags],
            env=with_threads(1) | ({"GROUPHEAD_CACHE_DIR": cache} if cache else {}),
            stdout=subprocess.DEVNULL,
            stderr=log,
        )
        while watch_memory and process.poll() is None:
            peak = max(peak, _largest_peak(process))
            time.sleep(0.02)
        if process.wait():
            log.seek(0)
            sys.exit(log.read())
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return Run(launched, [row["time"] for row in rows if row["phase"] == "train"], peak)


def _largest_peak(process: psutil.Process) -> int:
    try:
        return max((peak_resident_bytes(p.pid) for p in process.children(True)), default=0)
    except (OSError, IndexError, psutil.Error):
        return 0  # A process ended meanwhile.
