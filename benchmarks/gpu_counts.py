"""Counts what a steady training step asks of a GPU, on the emulated one and with no kernel run."""

import argparse
import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grouphead
from benchmarks.workloads import WORKLOADS, Workload
from grouphead.backends.selection import open_backend
from grouphead.comm.base import SingleCommunicator
from grouphead.ir import ops
from grouphead.training.replica import Replica
from grouphead.training.step import Stepper, plan_buckets
from tests.backends.bound import bound_ops
from tests.emulator import installation

_WARM_UP_STEPS = 4
_STEPS = 3
_CARD_BYTES = 80 << 30

_READ_AND_WRITTEN = {"update_weights": (0, 2, 3), "fused_loop": (-2,)}
"""The arrays that a kernel passes over twice: weights and histories, and partial sums."""


@dataclass(frozen=True)
class Counts:
    """For one step. `launches` are of kernels, fills and library calls, in graphs or not."""

    allocations: float
    synchronizations: float
    graph_launches: float
    buckets: int
    launches: float
    bytes_moved: float
    least_bytes: float
    library_bytes: int
    bytes_held: int


def count(workload: Workload, batch: int, precision: str, steps_ahead: int = 1) -> Counts:
    """Like a worker, it queues the next step before it reads a step's result."""
    with tempfile.TemporaryDirectory() as folder, installation.installed() as machine:
        machine.dry, machine.card_bytes = True, _CARD_BYTES
        job = workload.write(Path(folder), batch, precision=precision)
        layers = json.loads(job.with_name("layers.json").read_text())
        least = least_gpt_bytes if workload.task == "text" else least_bytes
        backend = open_backend("cuda")
        with backend.activate(), bound_ops(backend) as bound:
            replica = Replica(grouphead.load_job(job), backend)
            stepper = Stepper(replica, SingleCommunicator())
            results = []
            for step in range(_WARM_UP_STEPS + _STEPS):
                if step == _WARM_UP_STEPS:
                    machine.calls.clear()
                    machine.launches.clear()
                results.append(stepper.step())
                if len(results) > steps_ahead:
                    results.pop(0)()
        return Counts(
            *(machine.calls[name] / _STEPS for name in ("allocation", "synchronization", "graph")),
            buckets=len(plan_buckets(replica.flat)),
            launches=len(machine.launches) / _STEPS,
            bytes_moved=sum(_bytes_moved(*launch) for launch in machine.launches) / _STEPS,
            least_bytes=least(layers, batch, 2 if precision == "bfloat16" else 4),
            # A step is one shard, so it runs each op that was bound once.
            library_bytes=sum(map(_library_bytes, bound)),
            bytes_held=machine.cards[0].used_bytes,
        )


def _bytes_moved(name: str, arrays: tuple[int, ...]) -> int:
    if name == "add_columns":
        # It is passed all the arrays of the row loop before it, and reads only the partial sums.
        return arrays[-1]
    return sum(arrays) + sum(arrays[place] for place in _READ_AND_WRITTEN.get(name, ()))


def _library_bytes(op: ops.Op) -> int:
    """The operands that cuDNN or cuBLAS is given. It may pass over them more often than this."""
    match op:
        case ops.ConvBackwardWeights():
            # cuDNN writes a term of the images' type, and our kernel adds it.
            return (op.x.size + op.dy.size + op.dweights.size) * op.x.storage.itemsize
        case ops.ConvForward() | ops.ConvBackwardData() | ops.MatMul() | ops.AttentionOp():
            return sum(each.size * each.storage.itemsize for each in (*op.reads(), *op.writes()))
    return 0


def least_bytes(layers: list[dict[str, Any]], batch: int, itemsize: int) -> float:
    """What must pass through memory outside the convolutions and products of a residual net.

    It takes each chain of BatchNorm, Scale, sum, ReLU and max pooling as fused, and all vectors as
    free. It is the same in every layout, though only channels-last can come close to it.
    """
    sizes = {name: batch * math.prod(each["input"]) for each in layers for name in each["bottom"]}
    makers = {layer["top"][0]: layer["type"] for layer in layers}
    # The images arrive as bytes.
    total: float = sizes["data"] * (1 + itemsize)
    for layer in layers:
        size, top = sizes[layer["bottom"][0]], layer["top"][0]
        match layer["type"]:
            case "BatchNorm":
                # Forward reads for the moments, then reads and writes. Backward reads the input
                # and the gradient for its sums, then reads both again and writes.
                total += 8 * size * itemsize
            case "Eltwise" if makers[layer["bottom"][0]] == "Scale":
                # Two BatchNorms share one output and both readings of its gradient. The ReLU's
                # mask is one bit, written and read.
                total += -3 * size * itemsize + size / 4
            case "Eltwise":
                total += size * itemsize + size / 4
            case "Pooling" if layer["pool"] == "MAX" and makers[layer["bottom"][0]] == "ReLU":
                # The BatchNorm's output and its gradient give way to pooled ones, and to a byte
                # for each choice.
                total += 3 * (sizes[top] * (itemsize + 1) - size * itemsize)
            case "Pooling":
                choices = 2 * sizes[top] * (layer["pool"] == "MAX")
                total += 2 * (size + sizes[top]) * itemsize + choices
            case "Convolution" | "InnerProduct":
                taps = layer["kernel_size"] ** 2 if "kernel_size" in layer else 1
                weights = layer["num_output"] * layer["input"][0] * taps
                # The gradient is read for its norm; the update reads three buffers and writes two.
                # bfloat16 adds a narrowing of the weights, and a widening of their gradient.
                total += weights * (24 + 12 * (itemsize == 2))
            case "SoftmaxWithLoss":
                total += 2 * size * itemsize
    return total + _joining_elements(layers, sizes) * itemsize


def _joining_elements(layers: list[dict[str, Any]], sizes: dict[str, int]) -> int:
    """What it costs to add up the gradients of the blobs that two layers read.

    A 1 x 1 convolution adds to a stored gradient, at the library's cost. The masked sum is then
    not stored, so the block below cannot do the same.
    """
    total, is_stored = 0, True
    for layer in reversed(layers):
        top = layer["top"][0]
        readers = [each for each in layers if top in each["bottom"]]
        if len(readers) != 2:
            continue
        is_stored = is_stored or all(each["type"] == "Convolution" for each in readers)
        is_product = any(each.get("kernel_size") == each.get("stride", 1) == 1 for each in readers)
        is_stored = not (is_stored and is_product)
        if is_stored:
            # A second gradient is read, and the sum of the two is kept.
            total += (2 if layer["type"] == "ReLU" else 1) * sizes[top]
    return total


def least_gpt_bytes(layers: list[dict[str, Any]], batch: int, itemsize: int) -> float:
    """What must pass through memory outside the products and the attention of a GPT under Adam.

    Its residual stream is float32, and all vectors are free.
    """
    total, counted = 0, set()
    for layer in layers:
        size = batch * math.prod(layer["input"])
        match layer["type"]:
            case "LayerNorm":
                # Forward reads the stream and a branch, and writes their sum and its norm.
                # Backward reads the sum and two gradients, and writes one.
                total += size * (3 * 4 + 5 * itemsize)
            case "GELU":
                total += 5 * size * itemsize
            case "Attention":
                # The bias of its input is added, and the gradient summed.
                total += 3 * size * itemsize
            case "SoftmaxWithLoss":
                total += 3 * size * itemsize
            case "Embed":
                total += 4 * size * layer["num_output"] * 4
        for index, shape in enumerate(layer["parameters"]):
            if (name := "".join(layer["shared"][index : index + 1])) not in counted:
                # The gradient is zeroed and read for its norm; the update reads four buffers and
                # writes three. bfloat16 adds a narrowing of the weights.
                total += math.prod(shape) * (36 + 6 * (itemsize == 2))
                counted |= {name} - {""}
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "net", nargs="?", choices=("resnet20", "resnet50", "gpt2"), default="resnet50"
    )
    parser.add_argument("--batch", type=int, help="by default that of the GPU benchmark")
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.net]
    print(
        "| Precision | Allocations | Host synchronisations | Graph launches | Buckets | Launches "
        "| GB moved by our kernels | Least GB | Ratio | GB passed to libraries | GiB held |\n"
        + "|---" * 11
        + "|"
    )
    for precision in ("bfloat16", "tf32", "float32"):
        c = count(workload, arguments.batch or workload.batches[1], precision)
        print(
            f"| {precision} | {c.allocations:g} | {c.synchronizations:g} | {c.graph_launches:g} "
            f"| {c.buckets} | {c.launches:g} | {c.bytes_moved / 1e9:.2f} "
            f"| {c.least_bytes / 1e9:.2f} | {c.bytes_moved / c.least_bytes:.3f} "
            f"| {c.library_bytes / 1e9:.2f} | {c.bytes_held / 2**30:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
