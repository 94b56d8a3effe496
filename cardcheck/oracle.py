"""Runs a job's net in PyTorch: `python -m cardcheck.oracle train|gradients JOB DEVICE PRECISION...`

It starts from start.npz beside the job. There it writes each precision's losses, and the weights
after training or else their gradients.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.peer_net import PeerNet


def _start(
    folder: Path, device: str, precision: str
) -> tuple[PeerNet, dict[str, torch.Tensor], torch.Tensor, torch.Tensor]:
    """The net, its parameters by our names, the samples and their labels."""
    torch.backends.cudnn.allow_tf32 = precision != "float32"
    torch.backends.cuda.matmul.allow_tf32 = precision != "float32"
    layers = json.loads((folder / "layers.json").read_text())
    net = PeerNet(layers)
    parameters = {}
    for index, layer in enumerate(layers):
        # A Scale's weights are in the BatchNorm before it.
        if layer["type"] != "BatchNorm":
            module = net.steps[index - (layer["type"] == "Scale")]
            parameters |= {
                f"{layer['name']}/{n}": each for n, each in enumerate(module.parameters())
            }
    with np.load(folder / "start.npz") as start, torch.no_grad():
        for name, parameter in parameters.items():
            parameter.copy_(torch.tensor(start[name]))
    net.to(device, memory_format=torch.channels_last)

    with np.load(folder / "data.npz") as data:
        images, labels = (torch.tensor(data[name], device=device) for name in ("data", "label"))
    return net, parameters, images, labels


def gradients(job_path: Path, device: str, precision: str) -> None:
    net, parameters, data, labels = _start(job_path.parent, device, precision)
    with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
        loss = net(data, labels)
    loss.backward()
    found = {name: each.grad.cpu().numpy() for name, each in parameters.items()}
    np.savez(job_path.with_name(f"{precision}.npz"), losses=[loss.item()], **found)


def train(job_path: Path, device: str, precision: str) -> None:
    job, folder = json.loads(job_path.read_text()), job_path.parent
    net, parameters, images, labels = _start(folder, device, precision)
    images = images * job["data"]["train"]["transform"]["scale"]
    solver, size, losses = job["solver"], job["batch_size"], []
    optimizer = torch.optim.SGD(
        net.parameters(), solver["base_lr"], solver["momentum"], weight_decay=solver["weight_decay"]
    )
    for step in range(solver["max_iter"]):
        batch = slice(step * size % len(labels), step * size % len(labels) + size)
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            loss = net(images[batch].contiguous(memory_format=torch.channels_last), labels[batch])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    weights = {name: each.detach().cpu().numpy() for name, each in parameters.items()}
    np.savez(folder / f"{precision}.npz", losses=losses, **weights)


if __name__ == "__main__":
    task = {"train": train, "gradients": gradients}[sys.argv[1]]
    for precision in sys.argv[4:]:
        task(Path(sys.argv[2]), sys.argv[3], precision)
