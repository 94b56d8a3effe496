"""Times the host's work for a shape that a training net has not met, and for one that returns.

No kernel runs. Time inside oneDNN is given apart. On the emulated GPU, the time inside its
stand-ins for CuPy and cuDNN is left out, since that says nothing about the real libraries.
"""

import argparse
import importlib
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import grouphead
from benchmarks.workloads import WORKLOADS
from grouphead.backends.base import Numerics
from grouphead.backends.cpu import backend as cpu
from grouphead.backends.cuda.cudnn import plans
from grouphead.backends.selection import open_backend
from grouphead.compiler.graph import build_graph
from grouphead.runtime.executor import BuildOptions, Executor
from tests.emulator import installation

_LIBRARY_CALLS = ("primitive_desc_create", "primitive_create")


class _Stopwatch:
    seconds = 0.0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                self.seconds += time.perf_counter() - start

        return timed


@contextmanager
def _libraries_timed(device: str) -> Iterator[_Stopwatch]:
    watch = _Stopwatch()
    with ExitStack() as stack:
        if device == "cpu":
            library = cpu._load_once()
            calls = [(library, name) for name in vars(library) if name.endswith(_LIBRARY_CALLS)]
        else:
            machine = stack.enter_context(installation.installed())
            machine.dry, machine.card_bytes = True, 80 << 30
            calls = [(plans._Engines, "__init__"), (plans._Engines, "build")]
            calls += [
                (importlib.import_module("cupy").ndarray, name) for name in ("__getitem__", "view")
            ]
        for owner, name in calls:
            stack.enter_context(mock.patch.object(owner, name, watch.around(getattr(owner, name))))
        yield watch


def measure(net: str, device: str, precision: str, keep_all: bool, count: int) -> dict[str, float]:
    """Milliseconds, as medians over `count` shapes, and the cache's MiB for each."""
    workload = WORKLOADS[net]
    with tempfile.TemporaryDirectory() as folder, _libraries_timed(device) as watch:
        spec = grouphead.load_job(workload.write(Path(folder), 2)).net
        fed = {name: each.shape for name, each in workload._samples(2).items()}
        graph = build_graph(spec, grouphead.Phase.TRAIN, fed)
        backend = open_backend(device, Numerics(precision))  # type: ignore[arg-type]
        with backend.activate():
            options = BuildOptions("all" if keep_all else (), for_solver=True)
            executor = Executor(graph, backend, options)

            def meet(growth: int) -> tuple[float, float]:
                """Images grow unevenly along their two sides, and text along its one."""
                for value in graph.inputs:
                    shape = list(fed[value.name])
                    for axis in range(1, min(len(shape), 3)):
                        shape[-axis] += growth * axis
                    executor.slots[value].reshape(tuple(shape))
                watch.seconds, start = 0, time.perf_counter()
                executor.reshape()
                return 1000 * (time.perf_counter() - start - watch.seconds), 1000 * watch.seconds

            # Falling sizes move no buffer.
            sizes = range(5 * count, 0, -5)
            first, second = meet(5 * count + 10), meet(5 * count + 5)
            before = executor.shape_cache.nbytes
            new = [meet(size) for size in sizes]
            held = (executor.shape_cache.nbytes - before) / count / 2**20
            returning = [meet(size) for size in sizes]
            meet(5 * count + 40)
            moved = [meet(size) for size in sizes]
    return {
        "first shape": first[0],
        "second shape": second[0],
        "new shape": statistics.median(ours for ours, _ in new),
        "slowest new shape": max(ours for ours, _ in new),
        "library's share of a new shape": statistics.median(theirs for _, theirs in new),
        "returning shape": statistics.median(map(sum, returning)),
        "first return after buffers moved": statistics.median(map(sum, moved)),
        "MiB for a shape": held,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("net", nargs="?", default="resnet50", choices=WORKLOADS)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--precision", default="float32", choices=("float32", "tf32", "bfloat16"))
    parser.add_argument("--keep-all", action="store_true", help="keep every blob, as a Net does")
    parser.add_argument("--shapes", type=int, default=9)
    given = parser.parse_args()
    figures = measure(given.net, given.device, given.precision, given.keep_all, given.shapes)
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}, indent=2))


if __name__ == "__main__":
    main()
