"""Keeps a script's ranks at one place in their data, whatever one of them has done alone.

The ranks divide a step's batches by number. That is right only while they all count alike, and
while Python data layers, which every rank runs for every batch, draw the same random numbers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from grouphead.compiler.graph import Node
from grouphead.errors import InputError
from grouphead.host.scripts import ScriptGroup
from grouphead.runtime.input.data_layers import MemoryPart
from grouphead.runtime.python import generators
from grouphead.training.feed import Feed
from grouphead.training.replica import Replica

Place = dict[str, Any]
"""What a rank tells the others at a meeting."""


@contextmanager
def leaders_generators(group: ScriptGroup, *, keeps: bool = False) -> Iterator[None]:
    """Another rank draws rank 0's random numbers, and gets its own back unless it `keeps` them."""
    is_leader = group.place.rank == 0
    own = generators.export() if is_leader else None
    state = group.meet("takes worker 0's random generators", own, begins=True)[0]
    restore = generators.keep()
    generators.adopt(state)
    try:
        yield
    finally:
        if not (is_leader or keeps):
            restore()


class Alignment:
    """Each rank gives its `place` before and after a solver's work, and is shown all of them."""

    def __init__(self, group: ScriptGroup, replica: Replica, note: Callable[[str], None]) -> None:
        self._group, self._note = group, note
        self._own_passes = replica.job.num_shards // group.place.size
        nets = [(replica.net, replica.feed)] + [(e.net, e.feed) for e in replica.evaluations]
        self._built_in = [(feed, node) for net, feed in nets for node in net.data_layers]
        self._cursors = [(feed, layer.node) for _, feed in nets for layer in feed.cursors]
        parts = [part for net, _ in nets for part in net.data_layers.values()]
        self._memories = [part for part in parts if isinstance(part, MemoryPart)]
        self._is_fed = bool(self._memories or replica.net.graph.inputs)
        self._drew_alike = False

    def place(self) -> Place:
        return {
            "built_in": _batches(self._built_in),
            "cursors": _batches(self._cursors),
            "arrays": [part.digest for part in self._memories],
            "firsts": [part.first for part in self._memories],
            "generators": generators.digest(),
        }

    @contextmanager
    def aligned(self, places: Sequence[Place]) -> Iterator[None]:
        """Around a solver's work. What cannot be brought to rank 0's place is refused."""
        _require_same_passes(places, "cursors", self._cursors)
        for (feed, node), count in zip(self._built_in, places[0]["built_in"], strict=True):
            assert feed.batches is not None
            feed.batches[node.position] = count
        for index, part in enumerate(self._memories):
            part.is_private = _differs(places, "arrays", index)
            if not part.is_private:
                part.first = places[0]["firsts"][index]
        is_alike = len({place["generators"] for place in places}) == 1
        self._drew_alike |= is_alike
        # Generators that have never been alike may have been seeded by rank, on purpose.
        if is_alike or not (self._drew_alike or self._cursors):
            yield
            return
        if self._drew_alike and self._is_fed:
            self._note(
                "the workers have drawn different random numbers since the last step, and now go "
                "on from worker 0's; if the script shuffles samples and divides them by rank, make "
                "the same draws on every worker"
            )
        with leaders_generators(self._group, keeps=self._drew_alike):
            yield

    def review(self, places: Sequence[Place]) -> None:
        """Finds what the script's callbacks did on some ranks only, which is too late to mend."""
        _require_same_passes(places, "cursors", self._cursors)
        _require_same_passes(places, "built_in", self._built_in)
        for index, part in enumerate(self._memories):
            is_strided = not part.is_private and part.batches > self._own_passes
            if is_strided and _differs(places, "arrays", index):
                raise InputError(
                    "a callback gave it other arrays on each worker, so some of their samples "
                    "were skipped; give all the same ones, or call set_input_arrays between steps",
                    layer=part.node.name,
                )
        if self._cursors and len({place["generators"] for place in places}) > 1:
            self._note(
                "the workers drew different random numbers within a step, so a data layer that "
                "shuffles may repeat some samples and skip others; make the same draws on every "
                "worker, in callbacks too"
            )


def _batches(layers: Sequence[tuple[Feed, Node]]) -> list[int]:
    return [feed.batches[node.position] if feed.batches else 0 for feed, node in layers]


def _differs(places: Sequence[Place], key: str, index: int) -> bool:
    return len({place[key][index] for place in places}) > 1


def _require_same_passes(
    places: Sequence[Place], key: str, layers: Sequence[tuple[Feed, Node]]
) -> None:
    for rank, place in enumerate(places):
        for (_, node), first, theirs in zip(layers, places[0][key], place[key], strict=True):
            if first != theirs:
                ahead, behind = (0, rank) if first > theirs else (rank, 0)
                raise InputError(
                    f"the workers have taken different paths: worker {ahead} has made "
                    f'{abs(first - theirs)} more pass(es) through the data layer "{node.name}" '
                    f"than worker {behind}; call forward on every worker, and guard only what you "
                    "do with its results"
                )
