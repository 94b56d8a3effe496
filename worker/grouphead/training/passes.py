"""A worker's forward passes in a step, and the counting by which losses span the whole batch.

A shard that has n of the batch's N labels gets the factor `n * shards / N`. So N must be known
before the first loss is computed. A worker with one shard stops its pass there to learn it. A
worker with several first runs, on each shard, the layers that make the labels.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from grouphead.backends.base import Array
from grouphead.comm.base import Communicator
from grouphead.compiler.batch_means import ancestors
from grouphead.compiler.graph import Node
from grouphead.ir.wiring import Value
from grouphead.layers.base import SUM, Divisor
from grouphead.runtime.executor import Executor, Part
from grouphead.runtime.segment import LayerProgress
from grouphead.runtime.slot import Slot
from grouphead.training.replica import Replica


class Passes:
    """Those of a net in which nothing has to be counted."""

    def __init__(self, replica: Replica, own: range) -> None:
        self._net, self._feed = replica.net, replica.feed
        self._own, self._total = own, replica.job.num_shards
        self._factors = [
            (self._net.slots[node.factor].data, node.layer.divisor() == SUM)
            for node in self._net.graph.nodes
            if node.factor
        ]

    def begin_step(self) -> None:
        """Comes before `shards` or `abandon`."""

    def abandon(self) -> None:
        """After a failure, joins those of the step's collectives that are still to come."""

    def shards(self, step: int) -> Iterator[int]:
        """Each of this worker's shards, once the net is ready for `forward`."""
        for factor, is_sum in self._factors:
            if is_sum:
                factor.fill(self._total)
        yield from self._shards(step)
        # A pass that a script makes between steps stands alone.
        for factor, _ in self._factors:
            factor.fill(1)

    def forward(self, shard: int, progress: LayerProgress | None) -> None:
        self._net.forward(progress=progress)
        self._feed.remember(shard)

    def _shards(self, step: int) -> Iterator[int]:
        return self._feed.shards(step, self._own, self._total)


class _Count(NamedTuple):
    """Layers that count the same thing share one.

    It can be taken after the layer at position `made`, and is first needed by that at `first`.
    """

    value: Value
    divisor: Divisor
    factors: Sequence[Value]
    made: int
    first: int


def plan_passes(replica: Replica, own: range, communicator: Communicator) -> Passes:
    factors: dict[tuple[Value, Divisor], list[Value]] = {}
    graph = replica.net.graph
    for node in graph.nodes:
        if node.factor and (divisor := node.layer.divisor()) and divisor != SUM:
            key = node.bottoms[divisor.bottom], divisor
            factors.setdefault(key, []).append(node.factor)
    inputs = set(graph.inputs)
    counts = [
        _Count(value, divisor, each, -1 if value in inputs else value.producer, each[0].producer)
        for (value, divisor), each in factors.items()
    ]
    if not counts:
        return Passes(replica, own)
    return (_OneShard if len(own) == 1 else _SeveralShards)(replica, own, communicator, counts)


def plan_counting(
    net: Executor, counted: Iterable[Value]
) -> tuple[set[Node], set[Node], list[Value]]:
    """The layers of a counting pass, those of them that never run again, and the values to keep."""
    early = ancestors(net.graph, counted)
    early |= {node for node in net.graph.nodes if node.runs_alone and not node.bottoms}
    once = {
        node
        for node in early
        if node.runs_alone and not (node.bottoms and node in net.gradients.layers)
    }
    return early, once, [*net.graph.fed, *(top for node in once for top in node.tops)]


class _Counting(Passes):
    """The counts stay on the device, so the host never waits for a GPU."""

    def __init__(
        self, replica: Replica, own: range, communicator: Communicator, counts: Sequence[_Count]
    ) -> None:
        super().__init__(replica, own)
        self._communicator, self._xp = communicator, replica.backend.xp
        self._counts = sorted(counts, key=lambda count: count.made)
        self._counters = [count.divisor.counter(self._xp) for count in self._counts]
        self._of_shard = {shard: replica.backend.allocate(len(counts)) for shard in own}
        self._of_batch = replica.backend.allocate(len(counts))
        self._exchanges, self._exchanged = [slice(0, len(counts))], 0

    def begin_step(self) -> None:
        self._exchanged = 0

    def abandon(self) -> None:
        for which in self._exchanges[self._exchanged :]:
            self._add_up(which)

    def _count(self, shard: int, which: slice) -> None:
        for index, count in enumerate(self._counts[which], which.start):
            slot, out = self._net.slots[count.value], self._of_shard[shard][index : index + 1]
            if count.divisor.reads_values:
                out[...] = self._counters[index](slot.data.values())
            else:
                out.fill(count.divisor.of_shape(slot.shape))

    def _add_up(self, which: slice) -> None:
        totals: Array = self._of_batch[which]
        totals.fill(0)
        for counts in self._of_shard.values():
            totals += counts[which]
        self._communicator.all_reduce(totals)
        self._communicator.wait()
        self._exchanged += 1

    def _set_factors(self, shard: int, which: slice) -> None:
        totals = self._of_batch[which] + (self._of_batch[which] == 0)
        factors = self._of_shard[shard][which] * self._total / totals
        for index, count in enumerate(self._counts[which]):
            for factor in count.factors:
                self._net.slots[factor].data.write(factors[index : index + 1])


class _OneShard(_Counting):
    """No layer runs twice."""

    def __init__(
        self, replica: Replica, own: range, communicator: Communicator, counts: Sequence[_Count]
    ) -> None:
        super().__init__(replica, own, communicator, counts)
        # Before a part that needs a count, all that can be counted by then is, in one exchange.
        self._stops: dict[Part, slice] = {}
        done = 0
        for part in self._net.parts:
            start, end = part.nodes[0].position, part.nodes[-1].position
            if any(count.first <= end for count in self._counts[done:]):
                ready = sum(count.made < start for count in self._counts)
                self._stops[part], done = slice(done, ready), ready
        self._exchanges = list(self._stops.values())

    def forward(self, shard: int, progress: LayerProgress | None) -> None:
        for part in self._net.parts:
            if which := self._stops.get(part):
                self._count(shard, which)
                self._add_up(which)
                self._set_factors(shard, which)
            self._net.forward_parts([part], progress)
        self._feed.remember(shard)


class _SeveralShards(_Counting):
    """Data is read once, and a Python layer runs twice only if it has a backward pass to prepare.

    What the others gave in the counting pass is kept, and is put back for the real one.
    """

    def __init__(
        self, replica: Replica, own: range, communicator: Communicator, counts: Sequence[_Count]
    ) -> None:
        super().__init__(replica, own, communicator, counts)
        net = self._net
        early, once, made = plan_counting(net, (count.value for count in counts))
        self._early = [part for part in net.parts if part.nodes[0] in early]
        self._late = [part for part in net.parts if part.nodes[0] not in once]
        self._kept = {shard: self._copies(made) for shard in own}
        self._states = self._copies([node.state for node in early if node.state])
        self._statistics = replica.flat.diff[: replica.flat.statistics_end]

    def forward(self, shard: int, progress: LayerProgress | None) -> None:
        self._net.forward_parts(self._late, progress)

    def _shards(self, step: int) -> Iterator[int]:
        everything = slice(0, len(self._counts))
        for slot, copy in self._states:
            copy.copy_data(slot)
        for shard in super()._shards(step):
            self._net.forward_parts(self._early)
            self._feed.remember(shard)
            self._count(shard, everything)
            for slot, copy in self._kept[shard]:
                copy.copy_data(slot)
        self._add_up(everything)
        # The real passes will make these changes again.
        self._statistics.fill(0)
        for slot, copy in self._states:
            slot.data.fill(0)  # Before the first step a state is empty, and stands for zeros.
            slot.copy_data(copy)
        for shard in self._own:
            self._net.begin_pass(step, shard, self._total)
            for slot, copy in self._kept[shard]:
                slot.copy_data(copy)
            self._set_factors(shard, everything)
            yield shard

    def _copies(self, values: Sequence[Value]) -> list[tuple[Slot, Slot]]:
        return [(self._net.slots[value], Slot.new(self._net.backend)) for value in values]
