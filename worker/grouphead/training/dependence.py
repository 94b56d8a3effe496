"""Names the layers through which a job's result still depends on the number of workers."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from grouphead.compiler.batch_means import Cause, ancestors, follow_samples, following_samples
from grouphead.compiler.graph import Graph, Node, build_graph
from grouphead.compiler.shapes import infer_graph
from grouphead.errors import InputError
from grouphead.ir.shapes import Shape
from grouphead.ir.wiring import Value
from grouphead.layers.external import Python
from grouphead.layers.joining import Concat
from grouphead.layers.reshaping import Tile
from grouphead.spec.job import JobSpec
from grouphead.spec.net import Phase
from grouphead.user_code.files import ancestor_names

_LISTED = 3

_REASONS = {
    Cause.MIXES_SAMPLES: "only one worker's samples are combined in {}",
    Cause.PYTHON_LOSS: "a Python loss sees only one worker's samples in {}",
    Cause.PYTHON_DATA: "each worker adds a pass of {} to the batch",
    Cause.UNAVERAGED: "a loss_weight sums over only one worker's samples in {}",
    Cause.RANDOM: "each worker draws its own random numbers in {}",
}

_Growth = Mapping[Value, tuple[Shape, Shape]]
"""A value's shape in a shard, and in one of twice as many samples."""


def note_dependence_on_workers(
    job: JobSpec, graphs: Mapping[tuple[Phase, int], Graph | None]
) -> None:
    """A net has no graph if it would take user code to know its data's blobs.

    Traced layers are left to `note_traced_layers`, which knows what they compute.
    """
    _note(job, graphs, lambda node: not _seems_traced(node, job))


def note_traced_layers(
    job: JobSpec, nets: Mapping[tuple[Phase, int], tuple[Graph, Mapping[Value, Shape]]]
) -> None:
    """`nets` have been built, and come with their shapes."""
    if any(node.is_traced for graph, _ in nets.values() for node in graph.nodes):
        # A worker gets the job with the shard_size that followed from the number of workers.
        is_settled = job.origin.lacks("shard_size") and job.num_shards == job.resources.workers
        is_from_caffe = job.origin.lacks("normalize_over") and not job.spans_batch
        if is_settled and not is_from_caffe and not job.layer_batches():
            job = job.model_copy(update={"shard_size": None})
        graphs = {role: following_samples(*each, late=True) for role, each in nets.items()}
        _note(job, graphs, lambda node: node.is_traced)


def _seems_traced(node: Node, job: JobSpec) -> bool:
    """By the text of its class, since nothing may be imported yet."""
    if not isinstance(node.layer, Python):
        return False
    return "TracedLayer" in ancestor_names(node.layer.layer, node.layer.module, job.net.python_path)


def _note(
    job: JobSpec,
    graphs: Mapping[tuple[Phase, int], Graph | None],
    concerns: Callable[[Node], bool],
) -> None:
    if job.shard_size is not None or job.resources.workers == 1:
        return
    found: dict[str, tuple[Node, Cause]] = {}
    uneven: list[Node] = []
    for (phase, index), given in graphs.items():
        # A test net with its own data layers makes the same passes on any number of workers.
        if phase == Phase.TEST and job.data.test is None:
            continue
        blobs = {name: () for layer in job.layers_in(phase, index) for name in layer.bottom}
        graph = given or build_graph(job.net_in(phase, index), phase, blobs)
        flow, growth = follow_samples(graph), _growth(graph) if given else {}
        used = ancestors(graph, graph.losses if phase == Phase.TRAIN else graph.outputs)
        in_order = _in_order(graph, growth) if job.spans_batch and phase == Phase.TRAIN else set()
        for node in graph.nodes:
            cause = flow.dependent.get(node)
            if node in used and _loses_count(node, growth):
                cause = cause or Cause.MIXES_SAMPLES
            elif node in used and node.layer.is_random(node.phase) and node.tops[0] not in in_order:
                cause = cause or Cause.RANDOM
            if cause and concerns(node):
                found.setdefault(node.name, (node, cause))
        if phase == Phase.TRAIN:
            uneven += flow.uneven
    reasons = [
        reason.format(_names(nodes))
        for cause, reason in _REASONS.items()
        if (nodes := [node for node, its in found.values() if its == cause])
    ]
    advice = f"shard_size: {job.samples_per_shard}"
    if uneven and job.spans_batch:
        advice += " and normalize_over: batch"
    elif uneven := [*filter(concerns, uneven)]:
        reasons.append(f"normalize_over is shard for {_names(uneven)}")
    if reasons:
        logging.getLogger("grouphead").warning(
            f"the result can depend on the number of workers, since {', and '.join(reasons)}; "
            f"to keep it the same on fewer workers, set {advice}"
        )


def _growth(graph: Graph) -> _Growth:
    doubled = {value: (2 * shape[0], *shape[1:]) for value, shape in graph.fed.items()}
    try:
        once, twice = (infer_graph(each).shapes for each in (graph, replace(graph, fed=doubled)))
    except InputError:
        return {}  # The net takes shards of only one size.
    return {value: (once[value], twice[value]) for value in once}


def _loses_count(node: Node, growth: _Growth) -> bool:
    """Whether it makes, of values for each sample, values for each pair of them or for all."""

    def is_per_sample(value: Value) -> bool:
        once, twice = map(math.prod, growth[value])
        return twice == 2 * once

    if node.layer.divisor() or not (node.tops and node.tops[0] in growth):
        return False
    # The other bottoms may only lend their shapes.
    read = [each for at, each in enumerate(node.bottoms) if node.layer.is_differentiable(at)]
    return any(map(is_per_sample, read)) and not is_per_sample(node.tops[0])


def _in_order(graph: Graph, growth: _Growth) -> set[Value]:
    """The values whose shards, end to end, are what the whole batch would give."""
    ordered: set[Value] = set()
    others: set[Value] = set()
    for node in graph.nodes:
        if not others.isdisjoint(node.bottoms) or _reorders(node, growth):
            others.update(node.tops)
        elif not ordered.isdisjoint(node.bottoms) or node.is_python or node.reads_files:
            ordered.update(node.tops)
        ordered.update(graph.fed.keys() & node.tops)
    return ordered


def _reorders(node: Node, growth: _Growth) -> bool:
    is_joined = isinstance(node.layer, Concat | Tile)
    if not (node.tops and node.tops[0] in growth):
        axes = (node.spec.options.get(key) for key in ("axis", "concat_dim"))
        return node.spec.type.lower() == "filter" or (is_joined and 0 in axes)
    once, twice = growth[node.tops[0]]
    axis = next((axis for axis, length in enumerate(once) if twice[axis] != length), None)
    if axis is None:
        return False
    is_lengthened = is_joined and once[axis] != growth[node.bottoms[0]][0][axis]
    return is_lengthened or math.prod(once[:axis]) > 1


def _names(nodes: Sequence[Node]) -> str:
    listed = ", ".join(f'"{node.name}" ({node.spec.type})' for node in nodes[:_LISTED])
    rest = f" and {len(nodes) - _LISTED} more" if nodes[_LISTED:] else ""
    return f"layer{'s' * (len(nodes) > 1)} {listed}{rest}"
