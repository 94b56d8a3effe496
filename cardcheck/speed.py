"""Times training in bfloat16 beside PyTorch, and holds the ratios to the targets of the docs."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from statistics import median

from benchmarks.photos import write_photos
from benchmarks.turns import OUT_OF_TIME, Contestant, Record, interleave
from cardcheck import gpt
from cardcheck.item import Context, Figures, is_installed, without_emulator
from cardcheck.machine import card_name
from cardcheck.resnet import sized

OURS, EAGER, GRAPHS, COMPILED = "Grouphead", "PyTorch", "PyTorch, CUDA graphs", "torch.compile"
_OURS_SYNTHETIC = "Grouphead, synthetic data"

_MODES = {EAGER: "eager", GRAPHS: "graphs", COMPILED: "reduce-overhead"}
"""The last has CUDA graphs too. torch.compile's max-autotune would outlast a call."""

_PATIENCE = {EAGER: 90, GRAPHS: 60, COMPILED: 240}
_OUR_PATIENCE = 150
_SECONDS_TO_REPORT = 15
_PRECISION = "bfloat16"

_PHOTOS, _CLASSES = 4096, 8
_STEPS_FROM_PHOTOS = 50
"""In a turn. The two turns of warming up empty what the loaders read ahead during tuning."""


def synthetic(context: Context) -> None:
    """torch.compile has a race of its own, so that a slow compilation costs no other figure."""
    _on_synthetic_data(context, "resnet50", {EAGER: 1.25, GRAPHS: None}, {COMPILED: 1.0})


def gpt2(context: Context) -> None:
    _on_synthetic_data(context, "gpt2", {EAGER: 1.25}, {COMPILED: 1.0})


def small_net(context: Context, name: str) -> None:
    _on_synthetic_data(context, name, {EAGER: 3.0, GRAPHS: None})


def jpegs(context: Context) -> None:
    """Contestants run alone, since a waiting one's loaders would take cores and read ahead."""
    race = _Race(context, "resnet50")
    count, turns, steps = (16, 1, 1) if context.emulated else (_PHOTOS, 3, _STEPS_FROM_PHOTOS)
    photos = write_photos(context.scratch / "photos", count, _CLASSES)
    job = race.workload.write_from_photos(context.scratch, race.batch, photos, precision=_PRECISION)
    plain = race.workload.write(context.scratch / "synthetic", race.batch, precision=_PRECISION)
    race.run({OURS: race.ours(job)}, turns, steps)
    race.run({_OURS_SYNTHETIC: race.ours(plain)}, turns, steps)
    race.judge(_OURS_SYNTHETIC, 0.9)
    for name in (EAGER, COMPILED):
        race.run(race.peers(job, name), turns, steps)
        race.judge(name, None)


def input_rate(context: Context) -> Figures:
    """JPEGs into batches, with no net: what each of this machine's cores can feed."""
    sizes = ["--turns=1", "--batches=1"] if context.emulated else ["--turns=2", "--device=cuda"]
    command = [sys.executable, "-m", "benchmarks.input_rate", "--json", *sizes]
    return {"contestants": json.loads(subprocess.check_output(command))}


def _on_synthetic_data(context: Context, net: str, *heats: Mapping[str, float | None]) -> None:
    """In each heat we take turns with some peers. It gives the target for each."""
    race = _Race(context, net)
    job = race.workload.write(context.scratch, race.batch, precision=_PRECISION)
    for number, targets in enumerate(heats):
        peers = race.peers(job, *targets)
        if peers or number == 0:
            contestants = {OURS: race.ours(job)} | peers
            race.run(contestants, 1 if context.emulated else 7, race.workload.steps[1])
        for name, target in targets.items():
            race.judge(name, target)


class _Race:
    """Makes a row of each contestant, and of each ratio of our rate to another's."""

    def __init__(self, context: Context, net: str) -> None:
        name, self.workload, self.batch = (
            gpt.sized(context) if net == "gpt2" else sized(context, net)
        )
        self._context = context
        self._about = {"card": card_name(), "net": name, "batch": self.batch}
        self._about["precision"] = _PRECISION
        self._rates: dict[str, float] = {}

    def ours(self, job: Path) -> Contestant:
        command = [sys.executable, "-m", "benchmarks.ours", str(job), "cuda"]
        return Contestant(command, patience=_OUR_PATIENCE)

    def peers(self, job: Path, *names: str) -> dict[str, Contestant]:
        """In a rehearsal, PyTorch runs on the CPU."""
        device, peers = "cpu" if self._context.emulated else "cuda", {}
        for name in names:
            if not is_installed("torch"):
                self._context.report("skipped", name, reason="needs torch, which this Python lacks")
            elif name == GRAPHS and device == "cpu":
                self._context.report("skipped", name, reason="needs a real card")
            else:
                command = [sys.executable, "-m", "benchmarks.peer", str(job), device, _MODES[name]]
                peers[name] = Contestant(command, without_emulator(), _PATIENCE[name])
        return peers

    def run(self, contestants: Mapping[str, Contestant], turns: int, steps: int) -> None:
        threads = 1 if self._context.emulated else len(os.sched_getaffinity(0))
        ends = self._context.ends - _SECONDS_TO_REPORT
        for name, record in interleave(contestants, turns, steps, threads, ends).items():
            self.record(name, record)

    def record(self, name: str, record: Record) -> None:
        self._rates.pop(name, None)
        if record.failure:
            outcome, reason = "failed", record.failure
            if reason == OUT_OF_TIME:
                again = f"{self._context.stage}/{self._context.item.name}"
                outcome, reason = "skipped", f"{reason}; call again with --stages {again} alone"
            self._context.report(outcome, name, reason=reason, **self._about)
            return
        rate = self._rates[name] = self.batch / median(record.seconds)
        is_text = self.workload.task == "text"
        unit, count = ("tokens", rate * self.workload.image[0]) if is_text else ("images", rate)
        self._context.report(
            "passed",
            name,
            summary=f"{count:.0f} {unit} a second",
            **{f"{unit}_per_second": round(count, 1)},
            step_ms=[round(1e3 * seconds, 3) for seconds in record.seconds],
            peak_mib=record.peak_bytes >> 20,
            seconds_to_start=round(record.seconds_to_start, 1),
            **self._about,
        )

    def judge(self, name: str, target: float | None) -> None:
        part = f"over {name}"
        if absent := {OURS, name} - self._rates.keys():
            self._context.report("skipped", part, reason=f"{min(absent)} was not timed")
            return
        ratio = self._rates[OURS] / self._rates[name]
        figures = {"ratio": round(ratio, 3), "target": target, **self._about}
        text = f"{ratio:.2f} times its rate" + (f", and the target is {target}" if target else "")
        if self._context.emulated:
            self._context.report("skipped", part, reason="emulated times mean nothing", **figures)
        elif target and ratio < target:
            self._context.report("failed", part, reason=text, **figures)
        else:
            self._context.report("passed", part, summary=text, **figures)
