"""ResNet-50 at full size: the engines that cuDNN is given, and five steps beside PyTorch's.

Rounding changes a deep net's gradient by far more than it changes one number. So PyTorch in float32
is the truth, and PyTorch in our precision shows how far from it rounding alone leads.
"""

import json
import math
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

import grouphead
from benchmarks.workloads import WORKLOADS, Workload
from cardcheck.item import Context, Figures, is_installed, require, without_emulator

Arrays = Mapping[str, np.ndarray]
"""The loss of each step under "losses", and the weights after the last under "LAYER/INDEX"."""

_STEPS = 5
"""The last three are replayed graphs."""

_OVER_ROUNDING = 2
"""How many times as far from the truth as PyTorch's our results may be."""

_LEAST_ALLOWED = {"losses": 2e-3, "updates": 2e-2, "gradients": 2e-3}
"""Relative errors that pass even if PyTorch happens to come closer."""

_MOST_ALLOWED = 0.9
"""A parameter that does not move at all has an error of 1."""

_BRANCH_GAIN = 0.05
"""For each residual branch at the start.

With this and a low rate, bfloat16 changes ResNet-50's updates by about a fifth, mostly by flipping
ReLUs. With a gain of 0.25 and ten times the rate, two runs' updates are unrelated after five steps.
"""


def sized(context: Context, name: str = "resnet50") -> tuple[str, Workload, int]:
    """A workload with its name and batch, or in a rehearsal one that the emulator can run."""
    if not context.emulated:
        return name, WORKLOADS[name], WORKLOADS[name].batches[1]
    small = WORKLOADS["resnet20"]
    small = replace(small, net=small.net | {"args": {"depth": 8}}, image=(3, 16, 16), steps=(1, 1))
    return "resnet8", small, 8


def train(context: Context, precision: str) -> Figures:
    name, workload, batch = sized(context)
    settings = {"base_lr": 3e-4 * math.sqrt(batch), "weight_decay": 0, "max_iter": _STEPS}
    path = workload.write(context.scratch, batch, precision=precision, solver=settings)
    job = grouphead.load_job(path, ["data.train.shuffle=false"])
    solver = grouphead.Solver(job, device="cuda", keep=())
    layers = json.loads(path.with_name("layers.json").read_text())
    for layer in layers:
        if layer["type"] == "Eltwise":
            solver.net.params[layer["bottom"][1]][0].data[...] = _BRANCH_GAIN

    def weights() -> dict[str, np.ndarray]:
        learning = (layer["name"] for layer in layers if layer["type"] != "BatchNorm")
        return {
            f"{name}/{index}": blob.data.copy()
            for name in learning
            for index, blob in enumerate(solver.net.params.get(name, ()))
        }

    start = weights()
    np.savez(path.with_name("start.npz"), **start)
    losses = [solver.step()["loss"] for _ in range(_STEPS)]
    _report_engines(context, solver)
    starts_by_guessing = abs(losses[0] - math.log(workload.classes)) < 1
    require(starts_by_guessing and np.isfinite(losses).all(), f"the losses are {losses}")
    if is_installed("torch"):
        truth, peer = run_oracle(context, "train", path, precision)
        for part, figures in compare(start, weights() | {"losses": losses}, peer, truth).items():
            context.report(part=f"{part} beside PyTorch", **figures)
    else:
        context.report("skipped", "beside PyTorch", reason="needs torch, which this Python lacks")
    return {"net": name, "batch": batch, "losses": losses}


def _report_engines(context: Context, solver: grouphead.Solver) -> None:
    engines = [
        {
            "convolution": f"{problem.kind} of {problem.operands}",
            "engine": plan and plan.name,
            "tensor_cores": bool(plan and plan.tensor_cores),
            "workspace_bytes": plan and plan.workspace_bytes,
        }
        for problem, plan in solver._replica.backend.convolution_plans().items()
    ]
    require(engines, "no convolution went to cuDNN")
    if slow := [each["convolution"] for each in engines if not each["tensor_cores"]]:
        reason = f"not on tensor cores: {'; '.join(slow)}"
        context.report("failed", "engines", reason=reason, engines=engines)
    else:
        summary = f"all {len(engines)} are on tensor cores"
        context.report("passed", "engines", summary=summary, engines=engines)


def run_oracle(context: Context, task: str, job: Path, precision: str) -> list[Arrays]:
    """PyTorch's results in float32, and in the precision."""
    # A CPU has no tf32, so a rehearsal measures it by the coarser bfloat16.
    device, precision = ("cpu", "bfloat16") if context.emulated else ("cuda", precision)
    command = [sys.executable, "-m", "cardcheck.oracle", task, str(job), device]
    command += ["float32", precision]
    status = subprocess.run(command, env=os.environ | without_emulator()).returncode
    require(status == 0, f"PyTorch ended with status {status}; see the log")
    return [dict(np.load(job.with_name(f"{each}.npz"))) for each in ("float32", precision)]


def compare(
    start: Arrays, ours: Arrays, peer: Arrays, truth: Arrays, changes: str = "updates"
) -> dict[str, Figures]:
    """The rows for the losses, and for how far each parameter's array is from its start."""

    def errors(run: Arrays, name: str) -> float:
        difference, norm = np.subtract(run[name], truth[name]), np.linalg.norm
        return float(norm(difference) / norm(truth[name] - start.get(name, 0)))

    rows = {}
    for part, names in (("losses", ["losses"]), (changes, list(start))):
        pairs = {name: (errors(ours, name), errors(peer, name)) for name in names}
        shares = {
            name: np.nan_to_num(mine / _allowed(part, theirs), nan=np.inf)
            for name, (mine, theirs) in pairs.items()
        }
        worst = max(shares, key=shares.__getitem__)
        mine, theirs = pairs[worst]
        text = f"{worst}: {mine:.1e} away from float32, where PyTorch is {theirs:.1e} away"
        verdict = {"outcome": "passed", "summary": text}
        if not (shares[worst] <= 1 and math.isfinite(theirs)):
            verdict = {"outcome": "failed", "reason": text}
        medians = np.median(list(pairs.values()), axis=0).tolist()
        rows[part] = verdict | dict(zip(("error", "pytorch_error"), medians, strict=True))
    runs = {"grouphead": ours, "pytorch": peer, "pytorch_float32": truth}
    rows["losses"] |= {name: list(map(float, run["losses"])) for name, run in runs.items()}
    return rows


def _allowed(part: str, pytorchs_error: float) -> float:
    return min(max(_OVER_ROUNDING * pytorchs_error, _LEAST_ALLOWED[part]), _MOST_ALLOWED)
