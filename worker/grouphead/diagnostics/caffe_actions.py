"""What Caffe's tool does with a net alone: `test`, `time` and `device_query`, as its log lines."""

import time
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from grouphead.data.batches import Turn
from grouphead.runs.caffe_log import output_lines
from grouphead.runtime.executor import Executor
from grouphead.runtime.net import Net, entered
from grouphead.training.results import Output, Scores
from grouphead.training.totals.detection import average_precisions, marks_detections, mean_of
from grouphead.training.totals.sums import metric_totals, summing

_PROPERTY_LABELS = {
    "major": "Major revision number",
    "minor": "Minor revision number",
    "name": "Name",
    "totalGlobalMem": "Total global memory",
    "sharedMemPerBlock": "Total shared memory per block",
    "regsPerBlock": "Total registers per block",
    "warpSize": "Warp size",
    "memPitch": "Maximum memory pitch",
    "maxThreadsPerBlock": "Maximum threads per block",
    "maxThreadsDim": "Maximum dimension of block",
    "maxGridSize": "Maximum dimension of grid",
    "clockRate": "Clock rate",
    "totalConstMem": "Total constant memory",
    "textureAlignment": "Texture alignment",
    "multiProcessorCount": "Number of multiprocessors",
}


def score_lines(net: Net, iterations: int) -> Iterator[str]:
    """Each batch's outputs as they come, and then their means. A detector's is its mAP.

    A metric has only its result over all the batches.
    """
    yield f"Running for {iterations} iterations."
    with entered(net) as executor:
        outputs = {value.name: value for value in executor.graph.outputs}
    metrics = metric_totals(executor)
    summed = {value.name for each in metrics for value in each.replaces}
    totals: dict[str, NDArray[np.float64]] = {}
    marks: dict[str, list[NDArray[np.float32]]] = {
        name: [] for name, value in outputs.items() if marks_detections(executor.graph, value)
    }
    loss = 0.0
    for batch in range(iterations):
        with summing(executor):
            arrays = {name: array for name, array in net.forward().items() if name not in summed}
        for metric in metrics:
            metric.add_later(Turn(0, batch, iterations))()
        for name, array in arrays.items():
            if name in marks:
                marks[name].append(array.reshape(-1, 5))
                continue
            values = array.reshape(-1).astype(np.float64)
            if name in totals and totals[name].size != values.size:
                raise executor.graph.nodes[outputs[name].producer].spec.error(
                    f'output "{name}" has {values.size} numbers in batch {batch}, but had '
                    f"{totals[name].size}, so it has no mean; give it to a Silence layer"
                )
            totals[name] = totals.get(name, 0) + values
            yield from (f"Batch {batch}, {name} = {value:g}" for value in values)
        loss += net.loss
    yield f"Loss: {loss / iterations:g}"
    yield from output_lines(
        [
            Output(name, executor.losses.get(outputs[name], 0), (total / iterations).tolist())
            for name, total in totals.items()
        ]
    )
    whole = Scores({}, [])
    for metric in metrics:
        metric.finish([metric.part()], whole, 0)
    yield from output_lines(whole.outputs)
    for name, rows in marks.items():
        yield f"{name} = {mean_of(average_precisions(np.concatenate(rows), 'Integral')):g}"


def timing_lines(net: Net, iterations: int) -> Iterator[str]:
    """The time of each layer alone, so the net must keep all its blobs."""
    yield "Performing Forward"
    net.forward()
    yield f"Initial loss: {net.loss:g}"
    yield "Performing Backward"
    net.backward()
    yield "*** Benchmark begins ***"
    yield f"Testing for {iterations} iterations."
    totals = np.zeros((2, len(net.layers)))
    start = time.perf_counter()
    for iteration in range(1, iterations + 1):
        with entered(net) as executor:
            times = _time_passes(executor, iteration)
        totals += times
        yield f"Iteration: {iteration} forward-backward time: {times.sum():g} ms."
    elapsed = 1000 * (time.perf_counter() - start)
    means = totals / iterations
    yield "Average time per layer: "
    for node, (forward, backward) in zip(executor.graph.nodes, means.T, strict=True):
        yield f"{node.name:>10}\tforward: {forward:g} ms."
        yield f"{node.name:>10}\tbackward: {backward:g} ms."
    yield f"Average Forward pass: {means[0].sum():g} ms."
    yield f"Average Backward pass: {means[1].sum():g} ms."
    yield f"Average Forward-Backward: {elapsed / iterations:g} ms."
    yield f"Total Time: {elapsed:g} ms."
    yield "*** Benchmark ends ***"


def device_lines(index: int) -> Iterator[str]:
    from grouphead.backends.cuda.libraries import device_properties

    card = device_properties(index)
    # CUDA drops a field now and then.
    rows = {label: card[key] for key, label in _PROPERTY_LABELS.items() if key in card}
    for label, value in ({"Device id": index} | rows).items():
        text = ", ".join(map(str, value)) if isinstance(value, tuple) else value
        yield f"{label + ':':31}{text}"


def _time_passes(net: Executor, step: int) -> NDArray[np.float64]:
    """Each layer's milliseconds, forward and backward."""
    probe = net.backend.allocate(1)

    def timed(run: Callable[[range], None], position: int) -> float:
        start = time.perf_counter()
        run(range(position, position + 1))
        # A download waits for all that the device was given.
        net.backend.download(probe)
        return 1000 * (time.perf_counter() - start)

    positions = range(len(net.graph.nodes))
    net.begin_pass(step)
    forward = [timed(net.forward, position) for position in positions]
    net.seed_losses()
    backward = [timed(net.backward, position) for position in reversed(positions)]
    return np.array([forward, backward[::-1]])
