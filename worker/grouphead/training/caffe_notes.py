"""Notes for the rare nets that a job trains otherwise than Caffe does, though a script does not."""

import logging
from collections.abc import Iterator, Mapping

from grouphead.compiler.graph import Graph, Node
from grouphead.layers.normalization import BatchNorm
from grouphead.spec.job import JobSpec
from grouphead.spec.net import Phase

_IN_TESTS = (
    "in tests it normalises by each batch, and unlike in Caffe those batches are not added to its "
    "running statistics; to test with these, remove use_global_stats"
)
_SHARED = (
    "it shares running statistics that another layer updates, and sees them as the step began, "
    "where Caffe's sees the latest pass too"
)
_CLIPPED = (
    "its parameter with lr_mult: 0 does not count in the norm for clip_gradients, where in Caffe "
    "it does"
)


def note_differences(job: JobSpec, graphs: Mapping[tuple[Phase, int], Graph | None]) -> None:
    """Only for a job that comes from a Caffe solver file. Each kind is noted once."""
    train = graphs[Phase.TRAIN, 0]
    if not job.solver.caffe_log or train is None:
        return
    tests = [graph for (phase, _), graph in graphs.items() if graph and phase == Phase.TEST]
    for nodes, difference in (
        (_moved_in_tests(train, tests), _IN_TESTS),
        (_frozen_sharers(train), _SHARED),
        (_frozen_with_gradients(train, job), _CLIPPED),
    ):
        if node := next(nodes, None):
            logging.getLogger("grouphead").warning(str(node.spec.error(difference)))


def _has_statistics(node: Node) -> bool:
    return isinstance(node.layer, BatchNorm)


def _moves_statistics(node: Node) -> bool:
    return _has_statistics(node) and node.layer.mixes_samples(node.phase)


def _moved_in_tests(train: Graph, tests: list[Graph]) -> Iterator[Node]:
    trained = {node.name for node in train.nodes}
    for graph in tests:
        yield from (n for n in graph.nodes if n.name in trained and _moves_statistics(n))


def _frozen_sharers(train: Graph) -> Iterator[Node]:
    moved = {each.name for n in filter(_moves_statistics, train.nodes) for each in n.spec.param}
    for node in train.nodes:
        is_frozen = _has_statistics(node) and not _moves_statistics(node)
        if is_frozen and any(each.name and each.name in moved for each in node.spec.param):
            yield node


def _frozen_with_gradients(train: Graph, job: JobSpec) -> Iterator[Node]:
    limit = job.solver.clip_gradients
    for node in train.nodes if limit is not None and limit >= 0 else ():
        is_frozen = not _has_statistics(node) and any(p.lr_mult == 0 for p in node.spec.param)
        if is_frozen and (train.spec.force_backward or node.is_python):
            yield node
