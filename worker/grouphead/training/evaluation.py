"""Runs a test net over its data, with the passes divided among the workers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from grouphead.backends.base import Backend, HostArray
from grouphead.comm.base import Communicator, all_gather
from grouphead.compiler.batch_means import (
    combining_layers,
    counted_values,
    cuts_around,
    follow_samples,
)
from grouphead.compiler.graph import Graph
from grouphead.compiler.segments import Keep
from grouphead.compiler.weights import Weights
from grouphead.data.batches import Turn
from grouphead.ir.wiring import Value
from grouphead.layers.base import SUM
from grouphead.runtime.executor import BuildOptions, Executor
from grouphead.spec.job import JobSpec
from grouphead.training.feed import Feed, own_shards
from grouphead.training.preparation import PreparedNet
from grouphead.training.results import Output, Outputs, Scores
from grouphead.training.totals.base import gather_parts, read_later
from grouphead.training.totals.detection import detection_totals
from grouphead.training.totals.review import Reviewed, find_classifier, review_of
from grouphead.training.totals.sums import accuracies_by_class, metrics_of, summed_totals, summing
from grouphead.user_code.remembering import remembers_passes

_LARGEST_LISTED = 10_000
"""An output of more numbers than this is a feature map, and not a score for each class."""


class Evaluation:
    """Of a net with its own data layers, as in Caffe: the plain mean over `passes` batches.

    `position` counts the evaluations so far. The layers get it as their step, and so read on.
    The results that are no mean, such as a metric's, come from the `totals`.
    If a pass may depend on those before it, the passes cannot be divided. Every worker then makes
    them all, so that their layers stay alike, and rank 0's results count.
    """

    def __init__(self, net: Executor, feed: Feed, passes: int, job: JobSpec) -> None:
        self.net, self.feed, self.passes = net, feed, passes
        self.totals = [*summed_totals(net), *detection_totals(net, job)]
        replaced = [value for total in self.totals for value in total.replaces]
        self.position = 0
        self.forward: Callable[[], None] = net.forward
        self._outputs = Outputs(net)
        self._scalars = self._outputs.values
        self._listed = {
            value: size
            for value in net.graph.outputs
            if 1 < (size := math.prod(net.built_shapes[value])) <= _LARGEST_LISTED
            and value not in (*net.graph.inputs, *replaced)
        }

    def run(
        self,
        step: int,
        communicator: Communicator,
        gives_up: Callable[[], bool],
        holds_back: Callable[[Exception], bool] = lambda _: False,
    ) -> Scores | None:
        """None, on all ranks, if one of them gave up early, or held an error back."""
        own = own_shards(self.passes, communicator.rank, communicator.size)
        is_whole = communicator.size > 1 and self._is_sequential
        if is_whole:
            own = range(self.passes)
        watched = [(value, 1) for value in self._scalars] + list(self._listed.items())
        # For each output, the weighted sums of its numbers, and last the sum of the weights.
        sums = [np.zeros(size + 1) for _, size in watched]
        gave_up, unread, key = False, None, self._key(step)
        for total in self.totals:
            total.clear()
        try:
            with summing(self.net):
                for shard in self.feed.shards(key, own, self.passes):
                    if gave_up := gives_up():
                        break
                    if not self._has_samples():
                        continue
                    self.forward()
                    if is_whole and communicator.rank:
                        continue
                    # A pass is read once the next is queued, so that a GPU has work meanwhile.
                    turn = Turn(key, shard, self.passes)
                    previous, unread = unread, self._add_later(watched, sums, turn)
                    if previous:
                        previous()
            if unread:
                unread()
        except Exception as error:
            if not (gave_up := holds_back(error)):
                raise
        if not self._add_over_workers(sums, gave_up, communicator):
            return None
        self.position += 1
        means = [row[:-1] / (float(row[-1]) or 1) for row in sums]
        count = len(self._scalars)
        scalars = {value: mean.item() for value, mean in zip(self._scalars, means, strict=False)}
        self._finish(scalars)
        results = self._outputs.by_name([scalars[value] for value in self._outputs.values])
        listed = [
            Output(value.name, self.net.losses.get(value, 0), mean.tolist())
            for value, mean in zip(self._listed, means[count:], strict=True)
        ]
        scores = Scores(results, [*self._outputs.scalars(results), *listed])
        gathered = gather_parts(self.totals, communicator, self.net.backend)
        for total, parts in zip(self.totals, gathered, strict=True):
            total.finish(parts, scores, communicator.rank)
        scores.outputs.sort(key=lambda each: each.name)
        return scores

    @cached_property
    def _is_sequential(self) -> bool:
        net = self.net
        if any(node.bottoms for node in net.data_layers):
            return False  # It writes a file, and so refuses several workers.
        if any(node.state for node in net.graph.nodes):
            return True
        return any(
            remembers_passes(type(layer.instance))
            for node, layer in net.python_layers.items()
            if node.bottoms and node not in metrics_of(net)
        )

    def _key(self, step: int) -> int:
        return self.position

    def _has_samples(self) -> bool:
        """Comes once a shard is loaded."""
        return True

    def _weights_later(self, value: Value) -> Callable[[], tuple[float, float]]:
        """What this pass's value is multiplied by, and what the pass adds to the sum's divisor."""
        return lambda: (1, 1)

    def _finish(self, means: dict[Value, float]) -> None:
        """May change the weighted means over the passes."""

    def _add_later(
        self, watched: Sequence[tuple[Value, int]], sums: Sequence[HostArray], turn: Turn
    ) -> Callable[[], None]:
        """Queues copies of this pass's outputs. The result waits for them, and adds them up."""
        copies = [(read_later(self.net, v), self._weights_later(v)) for v, _ in watched]
        totals = [total.add_later(turn) for total in self.totals]

        def add() -> None:
            for (_, size), row, (read, weights) in zip(watched, sums, copies, strict=True):
                numbers = read().astype(np.float64)
                numbers = numbers.sum(keepdims=True) if size == 1 else numbers
                if numbers.size == size:
                    factor, weight = weights()
                    row += np.append(factor * numbers, weight)
            for add_total in totals:
                add_total()

        return add

    def _add_over_workers(
        self, sums: Sequence[HostArray], gave_up: bool, communicator: Communicator
    ) -> bool:
        """In place. False if any gave up. One message has all, since each waits for the device."""
        message = np.concatenate([*sums, [float(gave_up)]], axis=None).tobytes()
        gathered = all_gather(message, communicator, self.net.backend)
        total = np.sum([np.frombuffer(each) for each in gathered], 0)
        *parts, quitters = np.split(total, list(accumulate(own.size for own in sums)))
        for own, part in zip(sums, parts, strict=True):
            own[...] = part.reshape(own.shape)
        return not quitters[0]


class SourceEvaluation(Evaluation):
    """Of a job's test data: each result is a mean over the samples, whatever the shards' size.

    One that skips some of them, or some labels, is a mean over the rest. In a job that spans its
    batch, a plain sum is given for `batch_size` samples, and the layers that combine results run
    once more, on the means over all the data.
    """

    def __init__(self, net: Executor, feed: Feed, samples: int, job: JobSpec) -> None:
        super().__init__(net, feed, -(-samples // job.samples_per_shard), job)
        self._batch_size, self._rows = job.batch_size, 0
        self._listed = {}
        uneven = follow_samples(net.graph).uneven
        self._counted = {node.tops[0]: (node, each) for node, each in uneven.items() if each != SUM}
        sums = [node.tops[0] for node, each in uneven.items() if each == SUM]
        self._sums = sums if job.spans_batch else []
        combining = combining_layers(net.graph) if job.spans_batch else set()
        self._combined = {top for node in combining for top in node.tops}
        self._terms = [
            bottom
            for node in net.graph.nodes
            for bottom in node.bottoms
            if node in combining and bottom not in self._combined
        ]
        if any(math.prod(net.built_shapes[term]) != 1 for term in self._terms):
            combining, self._combined, self._terms = set(), set(), []
        self._combining = [part for part in net.parts if part.nodes[0] in combining]
        self._scalars = [*dict.fromkeys([*self._scalars, *self._terms])]

    def _key(self, step: int) -> int:
        return step

    def _has_samples(self) -> bool:
        """A shard is short at the end of the data, and where damaged images are left out."""
        self._rows = self.net.slots[next(iter(self.net.graph.fed))].shape[0]
        return bool(self._rows)

    def _weights_later(self, value: Value) -> Callable[[], tuple[float, float]]:
        rows = self._rows
        if value not in self._counted:
            return lambda: (self._batch_size if value in self._sums else rows, rows)
        node, divisor = self._counted[value]
        counted = node.bottoms[divisor.bottom]
        if not divisor.reads_values:
            count = divisor.of_shape(self.net.slots[counted].shape)
            return lambda: (count, count)
        read = read_later(self.net, counted)
        return lambda: (float(divisor.counter(np)(read())),) * 2

    def _finish(self, means: dict[Value, float]) -> None:
        for term in self._terms:
            self.net.slots[term].data.write(np.array(means[term]))
        self.net.forward_parts(self._combining)
        for value in means.keys() & self._combined:
            means[value] = float(self.net.slots[value].data.read().sum())


def open_evaluation(
    job: JobSpec,
    index: int,
    test: PreparedNet,
    backend: Backend,
    weights: Weights,
    *,
    keep: Keep = (),
    share_from: Executor | None = None,
    reviews: Reviewed = "nothing",
) -> Evaluation:
    """Builds test net `index`. Only the first can give a confusion matrix."""
    graph, as_caffe = test.graph, share_from is not None and share_from.settings.as_caffe
    classifier = find_classifier(graph, "nothing" if index else reviews)
    settings = BuildOptions(
        _kept(graph, keep, classifier.blobs if classifier else ()),
        job.seed,
        gradients=False,
        as_caffe=as_caffe,
    )
    if test.data is not None and job.spans_batch:
        # A `SourceEvaluation` runs these layers alone.
        graph = replace(graph, cuts=cuts_around(graph, combining_layers(graph)))
    net = Executor(graph, backend, settings, weights, share_from, test.data)
    batches = job.solver.test_iter[index] if job.solver.test_iter else 0
    if test.data is None:
        evaluation = Evaluation(net, Feed(net), batches, job)
    else:
        count = len(test.data.shards.source)
        samples = min(count, batches * job.batch_size or count)
        evaluation = SourceEvaluation(net, Feed(net), samples, job)
    evaluation.totals += review_of(net, classifier, reviews)
    return evaluation


def _kept(graph: Graph, keep: Keep, reviewed: Sequence[Value]) -> Keep:
    """With the labels that an evaluation reads, to weigh its results."""
    if keep == "all":
        return keep
    labels = counted_values(follow_samples(graph).uneven)
    labels += [node.bottoms[1] for node in accuracies_by_class(graph)]
    # Names stand for last versions, so labels that are overwritten later need everything kept.
    if any(graph.named[value.name] is not value for value in labels):
        return "all"
    return [name for name in keep if name in graph.named] + [v.name for v in (*labels, *reviewed)]
