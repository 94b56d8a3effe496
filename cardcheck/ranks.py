"""Two workers on one card: NCCL alone, and then the whole of `grouphead run`."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from benchmarks.photos import write_photos
from cardcheck.item import SOURCE, Context, Figures, require

_LEAST_ACCURACY = 0.97
"""What configs/digits/job.yaml promises."""

_CLASSES = 4


def all_reduce(context: Context) -> None:
    from tests.comm import test_nccl
    from tests.emulator.installation import Gpus

    machine = Gpus(os.environ | {"NCCL_DEBUG": "WARN"}, "0,0")
    sums = test_nccl.run(test_nccl.reduce_buckets, machine)
    require(sums == [test_nccl.expected_buckets(2)] * 2, f"the ranks' sums are wrong: {sums}")


def all_reduce_bfloat16(context: Context) -> None:
    from tests.comm import test_nccl
    from tests.emulator.installation import Gpus

    machine = Gpus(os.environ | {"NCCL_DEBUG": "WARN"}, "0,0")
    sums = test_nccl.run(test_nccl.reduce_in_bfloat16, machine)
    require(sums == [test_nccl.expected_in_bfloat16()] * 2, f"the ranks' bits are wrong: {sums}")


def transport(context: Context) -> Figures:
    """Ranks that share a card pass for two hosts, so NCCL's log must say that they use sockets."""
    _run(context, "network/job.yaml", {})
    log = (context.scratch / "run" / "logs" / "rank-0.log").read_text()
    found = [line.partition(" WARNING ")[2] for line in log.splitlines() if " WARNING " in line]
    require(any("through NET/Socket" in line for line in found), f"its notes are {found}")
    return {"summary": "; ".join(found)}


def digits(context: Context) -> Figures:
    """A job with a traced layer, trained to its end."""
    changes = {"solver.max_iter": 5, "solver.test_iter": 1} if context.emulated else {}
    accuracy = _run(context, "digits/job.yaml", changes)["accuracy"]
    require(context.emulated or accuracy >= _LEAST_ACCURACY, f"the accuracy is only {accuracy}")
    return {"summary": f"accuracy {accuracy:.3f}", "accuracy": accuracy}


def imagenet(context: Context) -> Figures:
    """The ImageNet recipe for a few steps, on JPEGs whose classes differ by their tint."""
    folder, count = context.scratch / "photos", 16 if context.emulated else 1024
    write_photos(folder / "train", count, _CLASSES)
    write_photos(folder / "val", count // 4, _CLASSES)
    changes = {"data.folder": folder, "batch_size": 512, "solver.base_lr": 0.02}
    changes |= {"solver.warmup_iter": 2, "solver.max_iter": 20, "solver.display": 1}
    if context.emulated:
        changes |= {"net.builder": "resnet:cifar", "net.args": "{depth: 8}", "solver.max_iter": 6}
        changes |= {"batch_size": 16, "shard_size": 8, "data.train.loaders": 1}
        changes |= {f"data.{part}.transform.crop_size": 16 for part in ("train", "test")}
    _run(context, "imagenet/resnet50.yaml", changes)
    rows = map(json.loads, (context.scratch / "run" / "metrics.jsonl").read_text().splitlines())
    losses = [row["loss"] for row in rows if row["phase"] == "train"]
    require(losses[-1] < 0.9 * losses[0], f"the loss does not fall: {losses}")
    return {"summary": f"loss from {losses[0]:.2f} to {losses[-1]:.2f}", "losses": losses}


def _run(context: Context, job: str, changes: Mapping[str, object]) -> Figures:
    """Gives the test outputs. The run itself checks that its two replicas agree."""
    out = context.scratch / "run"
    command = [sys.executable, "-m", "grouphead_service", "run", str(SOURCE / "configs" / job)]
    command += ["--out", str(out), "--device", "cuda", "--gpus", "0,0", "--json"]
    command += [f"--set={key}={value}" for key, value in changes.items()]
    environment = os.environ | {"NCCL_DEBUG": "WARN"}
    # A worker's warnings are in its own log, and so is NCCL's reason for a hang.
    show_logs = threading.Timer(context.seconds_left - 3, _show_logs, [out])
    show_logs.start()
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    show_logs.cancel()
    _show_logs(out)
    require(done.returncode == 0, f"it ended with status {done.returncode}: {done.stdout[-1500:]}")
    outcome = json.loads(done.stdout)
    devices = [each["device"] for each in outcome["workers"]]
    require(devices == ["cuda:0"] * 2, f"the workers ran on {devices}")
    return dict(outcome["test"])


def _show_logs(out: Path) -> None:
    for log in sorted(out.rglob("*.log")):
        print(f"--- {log.name}\n{log.read_text(errors='replace')}")
