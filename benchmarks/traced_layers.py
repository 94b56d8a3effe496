"""Times the traced layers of configs/python-layers/traced.py against built-in ones, on a CPU.

Each runs forward and backward by itself, so that no neighbour hides its cost. The baseline for
LayerNorm is the built-in layer. Those for Mish and the focal loss are written here as a built-in
layer would be, with the gradient worked out by hand.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any, ClassVar

import numpy as np

from grouphead.backends.base import Backend
from grouphead.backends.selection import open_backend
from grouphead.compiler.graph import build_graph
from grouphead.formats.net_files import load_net
from grouphead.ir import expressions as ir
from grouphead.ir.ops import Map, Reduce
from grouphead.ir.shapes import Shape
from grouphead.layers.base import LayerType, Operands, Ops
from grouphead.layers.registry import layer_types
from grouphead.runtime.executor import BuildOptions, Executor
from grouphead.spec.net import Phase

_FOLDER = Path(__file__).parents[1] / "configs" / "python-layers"


class Mish(LayerType):
    def forward(self, io: Operands) -> Ops:
        (x,) = io.bottom
        yield Map(io.top[0], x * ir.tanh(ir.softplus(x)))

    def backward(self, io: Operands) -> Ops:
        if dx := io.bottom_diff[0]:
            (x,), (dy,) = io.bottom, io.top_diff
            # The sigmoid shares the exponential that softplus takes.
            gate, small = ir.tanh(ir.softplus(x)), ir.exp(-ir.absolute(x))
            sigmoid = ir.where(x > 0, 1, small) / (1 + small)
            yield Map(dx, dy * (gate + x * (1 - gate * gate) * sigmoid))


class FocalLoss(LayerType):
    """With a gamma of 2."""

    bottom_count: ClassVar = range(2, 3)

    def top_shapes(self, bottoms: Any, top_count: int) -> list[Shape]:
        return [()]

    def is_differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def forward(self, io: Operands) -> Ops:
        x, largest, total, log_p, is_label = self._values(io)
        picked, summed = io.scratch("picked", log_p.shape), io.scratch("sum", ())
        yield Reduce(largest, x, maximum=True)
        yield Reduce(total, ir.exp(x - largest))
        yield Reduce(picked, ir.where(is_label, x, 0))
        yield Map(log_p, picked - largest - ir.log(total))
        yield Reduce(summed, ir.expm1(log_p) * ir.expm1(log_p) * log_p)
        yield Map(io.top[0], summed * (-1 / x.shape[0]))

    def backward(self, io: Operands) -> Ops:
        if dx := io.bottom_diff[0]:
            x, largest, total, log_p, is_label = self._values(io)
            slope, share = io.scratch("slope", log_p.shape), io.scratch("share", log_p.shape)
            miss, weight = ir.expm1(log_p), io.top_diff[0] * (-1 / x.shape[0])
            yield Map(slope, weight * miss * (miss + 2 * ir.exp(log_p) * log_p))
            yield Map(share, slope / total)
            yield Map(dx, ir.where(is_label, slope, 0) - share * ir.exp(x - largest))

    def _values(self, io: Operands) -> tuple[Any, ...]:
        x, labels = io.bottom
        rows = (io.scratch(name, (x.shape[0], 1)) for name in ("largest", "total", "log p"))
        return x, *rows, ir.equal(ir.Position(x.shape[1:]), labels.reshape(labels.size, 1))


@dataclass(frozen=True)
class Case:
    name: str
    baseline: Callable[[], LayerType]
    shapes: tuple[Shape, ...]

    def build(self, backend: Backend, *, traced: bool, shape: Shape | None = None) -> Executor:
        """With random inputs, and with random numbers for the top's gradient."""
        shape = shape or self.shapes[0]
        bottoms = {"x": shape} | ({"label": shape[:1]} if self.name == "FocalLoss" else {})
        layer = {"name": "it", "type": "Python", "module": "traced", "layer": self.name}
        wiring = {"bottom": [*bottoms], "propagate_down": [name == "x" for name in bottoms]}
        net = load_net(
            {"layers": [layer | wiring | {"loss_weight": 1}], "python_path": str(_FOLDER)}
        )
        graph = build_graph(net, Phase.TRAIN, bottoms)
        if not traced:
            inputs, node = graph.nodes
            graph = replace(graph, nodes=(inputs, replace(node, layer=self.baseline())))
        executor = Executor(graph, backend, BuildOptions(keep=(), for_solver=True))
        rng = np.random.default_rng(0)
        x, *labels = (executor.slots[each] for each in graph.inputs)
        x.set_data(rng.normal(size=shape))
        for each in labels:
            each.set_data(rng.integers(shape[1], size=shape[0]))
        top = executor.slots[graph.named["it"]]
        top.diff.write(rng.normal(size=top.shape))
        return executor


CASES = [
    Case("Mish", Mish, ((32, 64, 28, 28), (256, 1024))),
    Case("LayerNorm", lambda: layer_types()["LayerNorm"](), ((8, 197, 768), (32, 64, 128))),
    Case("FocalLoss", FocalLoss, ((256, 1000), (16384, 80))),
]


def step(executor: Executor) -> None:
    executor.forward()
    executor.backward()


def _seconds(executor: Executor) -> float:
    start = time.perf_counter()
    step(executor)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=100, help="steps of each, taken in turns")
    turns, backend = parser.parse_args().turns, open_backend("cpu")
    print("| Layer | Input | Built-in, ms | Traced, ms | Ratio |\n|---|---|---|---|---|")
    for case in CASES:
        for shape in case.shapes:
            with backend.activate():
                pair = [case.build(backend, traced=each, shape=shape) for each in (False, True)]
                times = [[*map(_seconds, pair)] for _ in range(2 + turns)][2:]
            built_in, traced = (1000 * median(each) for each in zip(*times, strict=True))
            size = " x ".join(map(str, shape))
            figures = (f"{each:.2f}" for each in (built_in, traced, traced / built_in))
            print(f"| {case.name} | {size} | {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
