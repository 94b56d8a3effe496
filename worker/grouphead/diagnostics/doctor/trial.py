"""The job that tries out some devices, and its results."""

import json
from pathlib import Path
from typing import NamedTuple

from grouphead.formats.net_files import load_net
from grouphead.spec.job import JobSpec, Resources
from grouphead.spec.solver import SolverSpec


class Result(NamedTuple):
    """`gpu` is a UUID, and None for the CPU."""

    check: str
    gpu: str | None
    passed: bool
    message: str
    details: dict[str, object]


class DeviceTrial:
    """Have `workers` workers on "cpu" or "cuda" train `job` in `folder`, and then call `results`.

    `scratch` is an empty folder that they can all reach.
    """

    def __init__(self, device: str, workers: int, scratch: Path) -> None:
        self.folder, self._scratch = scratch.absolute() / "run", scratch.absolute()
        probe = {"module": f"{__package__}.probe", "layer": "Probe", "loss_weight": 1}
        layers: list[dict[str, object]] = [
            {"name": "nothing", "type": "DummyData", "shape": [1]},
            {"name": "probe", "type": "Python", "param_str": str(self._scratch), **probe},
        ]
        self.job = JobSpec(
            name="doctor",
            net=load_net(layers),
            batch_size=workers,
            solver=SolverSpec(base_lr=0, max_iter=1),
            resources=Resources.model_validate({"workers": workers, "device": device}),
        )

    def results(self) -> list[Result]:
        """Those of every worker, as far as each came."""
        files = sorted(self._scratch.glob("*.jsonl"))
        lines = (line for path in files for line in path.read_text().split("\n")[:-1])
        return [Result(*json.loads(line)) for line in lines]
