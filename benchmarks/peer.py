"""PyTorch as a contestant: `python -m benchmarks.peer JOB DEVICE MODE`.

The mode is eager, graphs, or one of torch.compile's. PyTorch gets channels-last and the fused
update; on a GPU also autotuning, and synthetic data that is already there.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.peer_data import batches
from benchmarks.peer_hub import HubNet
from benchmarks.peer_net import PeerNet
from benchmarks.turns import peak_resident_bytes, take_part


class Training:
    """`wrap` may compile the net, or distribute it."""

    def __init__(
        self,
        job_path: Path,
        device: str,
        wrap: Callable[[torch.nn.Module], torch.nn.Module] = lambda net: net,
        workers: int = 1,
    ) -> None:
        job = json.loads(job_path.read_text())
        precision, solver = job.get("precision", "float32"), job["solver"]
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = precision != "float32"
        torch.backends.cuda.matmul.allow_tf32 = precision != "float32"
        self._autocast = torch.autocast(
            device, torch.bfloat16, enabled=precision == "bfloat16", cache_enabled=False
        )
        self._next_batch = batches(job_path, job["batch_size"] // workers, device)
        net: torch.nn.Module
        if isinstance(job["net"], dict) and "pretrained" in job["net"]:
            net = HubNet(job["net"])
        else:
            net = PeerNet(json.loads(job_path.with_name("layers.json").read_text()))
        self._net = wrap(net.to(device, memory_format=torch.channels_last))
        settings = {"lr": solver["base_lr"], "weight_decay": solver["weight_decay"], "fused": True}
        self._optimizer: torch.optim.Optimizer
        if solver.get("type") == "AdamW":
            betas = solver["momentum"], solver["momentum2"]
            self._optimizer = torch.optim.AdamW(
                net.parameters(), betas=betas, capturable=device != "cpu", **settings
            )
        else:
            self._optimizer = torch.optim.SGD(
                net.parameters(), momentum=solver["momentum"], **settings
            )

    def step(self) -> None:
        inputs, labels = self._next_batch()
        if inputs.dtype == torch.uint8:
            inputs = (inputs * 2**-8).permute(0, 3, 1, 2)
        self._optimizer.zero_grad()
        with self._autocast:
            loss = self._net(inputs, labels)
        loss.backward()
        self._optimizer.step()


def _captured(step: Callable[[], None]) -> Callable[[], None]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def main(job: str, device: str, mode: str) -> None:
    # A graph holds only the addresses of the weights and the data, so this name must keep them.
    if mode in ("eager", "graphs"):
        training = Training(Path(job), device)
    else:
        training = Training(Path(job), device, lambda net: torch.compile(net, mode=mode))
    step = _captured(training.step) if mode == "graphs" else training.step
    if device != "cpu":
        # Autotuning tries workspaces of many gigabytes. Ours is not counted either.
        step()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def run(count: int) -> None:
        for _ in range(count):
            step()
        if device != "cpu":
            torch.cuda.synchronize()

    take_part(run, peak_resident_bytes if device == "cpu" else torch.cuda.max_memory_reserved)


if __name__ == "__main__":
    main(*sys.argv[1:])
