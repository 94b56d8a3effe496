"""The job that is struck, and the traps that hold it still for each blow."""

import itertools
import json
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np

from tests import commands
from tests.faults.plan import FAULTS_PER_JOB, START_UP
from tests.service.cluster import own_pid

_SNAPSHOT = 3
_STEPS_PER_FAULT = 2 * _SNAPSHOT
_MAX_ITER = _STEPS_PER_FAULT * (FAULTS_PER_JOB + 1) + 2

# It has every kind of state: momentum, running statistics, dropout and shuffled data. Its
# gradient is large enough to be reduced on a thread, and its checkpoint to go in two chunks.
_JOB = f"""\
name: struck
seed: 1
net:
  layers:
    - {{name: wide, type: InnerProduct, num_output: 600}}
    - {{name: norm, type: BatchNorm}}
    - {{name: relu, type: ReLU}}
    - {{name: hidden, type: InnerProduct, num_output: 500}}
    - {{name: trap, type: Python, module: trap_layer, layer: Trap}}
    - {{name: drop, type: Dropout}}
    - {{name: scores, type: InnerProduct, num_output: 4}}
    - {{name: loss, type: SoftmaxWithLoss, bottom: [scores, label]}}
data:
  train: {{format: npz, path: samples.npz}}
  test: {{format: npz, path: samples.npz}}
batch_size: 24
shard_size: 4
solver: {{base_lr: 0.01, momentum: 0.9, max_iter: {_MAX_ITER}, snapshot: {_SNAPSHOT}, display: 1,
         test_interval: 9}}
resources: {{device: cpu, threads: 1}}
"""


class Job:
    def __init__(self, folder):
        self.path = folder / "job.yaml"
        self.traps = folder / "traps"
        self.traps.mkdir(parents=True)
        self.path.write_text(_JOB)
        shutil.copy(Path(__file__).with_name("trap_layer.py"), folder)
        rng = np.random.default_rng(0)
        data, label = rng.normal(size=(100, 16)).astype("float32"), rng.integers(4, size=100)
        np.savez(folder / "samples.npz", data=data, label=label)
        self._names = {}
        self._numbers = itertools.count()

    def unbroken(self, workers):
        """The output folder of `grouphead run`, with no cluster and no trap."""
        out = self.path.with_name(f"unbroken-{workers}")
        if not out.exists():
            result = commands.run_grouphead("run", self.path, "--workers", workers, "--out", out)
            assert result.returncode == 0, result.stderr
        return out

    def lay(self, moment=None, rank=0, turn=0):
        """Lets go of whoever is held, and lays the trap for a job's `turn`th fault."""
        self._number = next(self._numbers)
        step = 0 if moment in START_UP else _STEPS_PER_FAULT * (turn + 1) - 1
        if moment == "finish":
            step = _MAX_ITER - 1
        trap = {"number": self._number, "moment": moment, "rank": rank, "step": step}
        (self.traps / "next.json").write_text(json.dumps(trap))
        (self.traps / "next.json").replace(self.traps / "trap.json")

    def caught(self):
        """The processes that have sprung the present trap."""
        paths = self.traps.glob(f"sprung-{self._number}-*")
        return {path.name.rpartition("-")[2] for path in paths}

    def name_of(self, pid):
        """What the trap calls a worker, which must have been alive at the first asking."""
        if pid not in self._names:
            with suppress(OSError):
                started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
                self._names[pid] = f"{own_pid(pid)}.{started}"
        return self._names.get(pid)

    def pid(self, rank):
        """Of the last worker of that rank to have built its net."""
        return int((self.traps / f"rank-{rank}").read_text())

    def first_step_time(self, pid):
        """When that worker had finished a step, if it has."""
        path = self.traps / f"trained-{self.name_of(pid)}"
        return path.stat().st_mtime if path.exists() else None


def differences(found, expected):
    """Between two output folders, in their weights and in all of their metrics but the time."""
    readers = {"weights.safetensors": Path.read_bytes, "metrics.jsonl": _rows}
    return [
        f"{name} differs from the unbroken run's"
        for name, read in readers.items()
        if read(found / name) != read(expected / name)
    ]


def _rows(path):
    return [json.loads(line) | {"time": None} for line in path.read_text().splitlines()]
