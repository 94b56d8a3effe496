"""Times forward passes of Grouphead and of onnxruntime, side by side, on a CPU.

onnxruntime runs Grouphead's own ONNX export, with all of its graph optimisations.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.turns import Contestant, interleave, peak_resident_bytes, take_part

# Each net's batch, and the passes in one turn.
_NETS = {"mobilenet_v2": (1, 10), "resnet50": (1, 2), "resnet20": (64, 2)}
_PEER = "onnxruntime"
_TOLERANCE = 1e-3
"""Of the largest score. float32's rounding through fifty layers comes to a tenth of that."""

Forward = Callable[[NDArray[Any]], NDArray[Any]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(_NETS), help="any net of images")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--contestant", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contestant:
        name, folder = arguments.contestant
        _compete(name, Path(folder), arguments.threads)
        return
    print(
        "| Net (batch) | Contestant | Median ms | Least to most | Over onnxruntime's time "
        "| Peak MiB | Difference in scores |\n" + "|---" * 7 + "|"
    )
    for name in arguments.nets:
        batch, passes = _NETS.get(name, (1, 2))
        batch = arguments.batch or batch
        with tempfile.TemporaryDirectory() as folder:
            write_model(name, batch, Path(folder))
            _compare(f"{name} ({batch})", Path(folder), passes, arguments)


def write_model(name: str, batch: int, folder: Path) -> None:
    """A net without its loss, whose BatchNorms have seen some images; its export; and an input."""
    import grouphead
    from benchmarks.workloads import WORKLOADS

    workload, rng = WORKLOADS[name], np.random.default_rng(0)
    declared = grouphead.load_job(workload.write(folder / "job", 1)).net.layers
    layers = [{"name": "data", "type": "Input", "shape": [[batch, *workload.image]]}] + [
        {**each.options, **each.model_dump(include={"name", "type", "bottom", "top"})}
        for each in declared
        if "label" not in each.bottom
    ]
    net, weights = folder / "net.yaml", folder / "weights.safetensors"
    net.write_text(json.dumps({"layers": layers}))
    training = grouphead.Net(net, device="cpu", phase="train", keep=())
    training.forward(data=rng.standard_normal((4, *workload.image)))
    training.save(weights)
    grouphead.export(net, folder / "net.onnx", to="onnx", weights=weights)
    np.save(folder / "input.npy", rng.standard_normal((batch, *workload.image), np.float32))


def _compare(title: str, folder: Path, passes: int, arguments: argparse.Namespace) -> None:
    command = [sys.executable, "-m", "benchmarks.inference", f"--threads={arguments.threads}"]
    contestants = {n: Contestant([*command, "--contestant", n, str(folder)]) for n in _CONTESTANTS}
    records = interleave(contestants, arguments.turns, passes, arguments.threads)
    for name, record in records.items():
        if record.failure:
            sys.exit(f"{name} failed on {title}: {record.failure}")
        got, want = (np.load(folder / f"{each}.npy") for each in (name, _PEER))
        difference = np.abs(got - want).max() / np.abs(want).max()
        times = [seconds * 1e3 for seconds in record.seconds]
        ratio = median(a / b for a, b in zip(record.seconds, records[_PEER].seconds, strict=True))
        print(
            f"| {title} | {name} | {median(times):.3g} | {min(times):.3g} to {max(times):.3g} | "
            f"{ratio:.2f} | {record.peak_bytes >> 20} | {difference:.1g} |",
            flush=True,
        )
        if not difference <= _TOLERANCE:
            sys.exit(f"the scores of {name} and of {_PEER} differ on {title}")


def _compete(name: str, folder: Path, threads: int) -> None:
    forward, images = _CONTESTANTS[name](folder, threads), np.load(folder / "input.npy")
    take_part(lambda count: [forward(images) for _ in range(count)], peak_resident_bytes)
    np.save(folder / f"{name}.npy", forward(images))


def _onnxruntime(folder: Path, threads: int) -> Forward:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(folder / "net.onnx", options, ["CPUExecutionProvider"])
    return lambda images: session.run(None, {"data": images})[0]


def _net(folder: Path, threads: int) -> Forward:
    import grouphead

    net = grouphead.Net(folder / "net.yaml", folder / "weights.safetensors", device="cpu", keep=())
    (output,) = net.outputs
    return lambda images: net.forward(data=images)[output]


def _predict(folder: Path, threads: int) -> Forward:
    import grouphead

    def forward(images: NDArray[Any]) -> NDArray[Any]:
        net, weights = folder / "net.yaml", folder / "weights.safetensors"
        (scores,) = grouphead.predict(net, images, weights=weights, device="cpu").values()
        return scores

    return forward


_CONTESTANTS = {_PEER: _onnxruntime, "Net.forward": _net, "predict": _predict}

if __name__ == "__main__":
    main()
