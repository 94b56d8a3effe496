"""GPT-2 small at full size: its attention's plans, and its loss and gradients beside PyTorch's."""

import json
import math

import numpy as np

import grouphead
from benchmarks.workloads import WORKLOADS, Workload, small_gpt
from cardcheck.item import Context, Figures, is_installed, require
from cardcheck.resnet import compare, run_oracle

_BATCH = 2

_PASSES = 4
"""The last is a replayed graph."""


def sized(context: Context) -> tuple[str, Workload, int]:
    """The workload with its name and batch, or in a rehearsal one that the emulator can run."""
    if context.emulated:
        return "small gpt", small_gpt(), _BATCH
    return "gpt2", WORKLOADS["gpt2"], WORKLOADS["gpt2"].batches[1]


def gradients(context: Context, precision: str) -> Figures:
    name, workload, _ = sized(context)
    path = workload.write(context.scratch, _BATCH, precision=precision)
    # As in real text a few ids are very common, and the last of all occurs too.
    ranks = np.random.default_rng(0).zipf(1.2, (2, _BATCH, *workload.image))
    data, label = -ranks % workload.classes
    np.savez(path.with_name("data.npz"), data=data, label=label)
    solver = grouphead.Solver(path, device="cuda", keep=())
    net, layers = solver.net, json.loads(path.with_name("layers.json").read_text())
    blobs = {
        f"{layer['name']}/{index}": blob
        for layer in layers
        for index, blob in enumerate(net.params.get(layer["name"], ()))
    }
    np.savez(path.with_name("start.npz"), **{name: blob.data for name, blob in blobs.items()})
    for _ in range(_PASSES):
        for blob in blobs.values():
            blob.diff[...] = 0
        loss = float(net.forward(data=data, label=label)["loss"])
        net.backward()
    if precision == "bfloat16":
        _report_attention(context, solver)
    require(abs(loss - math.log(workload.classes)) < 1, f"the first loss is {loss}")
    if is_installed("torch"):
        ours = {name: blob.diff for name, blob in blobs.items()} | {"losses": np.array([loss])}
        truth, peer = run_oracle(context, "gradients", path, precision)
        zeros = dict.fromkeys(blobs, np.zeros(()))
        for part, figures in compare(zeros, ours, peer, truth, "gradients").items():
            context.report(part=f"{part} beside PyTorch", **figures)
    else:
        context.report("skipped", "beside PyTorch", reason="needs torch, which this Python lacks")
    return {"net": name, "batch": _BATCH, "loss": loss}


def _report_attention(context: Context, solver: grouphead.Solver) -> None:
    plans = list(solver._replica.backend._gpu.cudnn.attention_plans.values())
    if len(plans) == 2 and all(plans):
        workspace = max(plan.workspace_bytes for plan in plans)
        context.report("passed", "attention", summary="cuDNN fuses it", workspace_bytes=workspace)
    else:
        context.report("failed", "attention", reason="cuDNN does not fuse both of its passes")
