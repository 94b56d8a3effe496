"""What an evaluation asks of each total, and how the workers' parts of them come together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import safetensors.numpy

from grouphead.backends.base import Backend, HostArray
from grouphead.comm.base import Communicator, all_gather
from grouphead.data.batches import Turn
from grouphead.data.sources.base import Source
from grouphead.ir.wiring import Value
from grouphead.runtime.executor import Executor
from grouphead.runtime.python.metric import Sums
from grouphead.training.results import Scores


class Total(ABC):
    """Each worker collects a part over its passes, and then all work out the result from all parts.

    `replaces` are the outputs that it stands for, of which the evaluation takes no mean.
    """

    replaces: Sequence[Value] = ()

    @abstractmethod
    def clear(self) -> None:
        """Comes before an evaluation's first pass."""

    @abstractmethod
    def add_later(self, turn: Turn) -> Callable[[], None]:
        """Comes after each pass. What it returns is called once the next pass is queued."""

    @abstractmethod
    def part(self) -> Sums:
        """What this worker has collected."""

    @abstractmethod
    def finish(self, parts: Sequence[Sums], scores: Scores, rank: int) -> None:
        """Adds to the scores. `parts` are by rank, and so in the order of the passes."""


def gather_parts(
    totals: Sequence[Total], communicator: Communicator, backend: Backend
) -> list[list[Sums]]:
    """For each total, each rank's part. One message has all, since each waits for the device."""
    own = [total.part() for total in totals]
    if communicator.size == 1 or not totals:
        return [[part] for part in own]
    named = {f"{at}/{key}": each for at, part in enumerate(own) for key, each in part.items()}
    message = safetensors.numpy.save({key: np.array(x, order="C") for key, x in named.items()})
    sizes = [*map(int.from_bytes, all_gather(len(message).to_bytes(8), communicator, backend))]
    gathered = all_gather(message.ljust(max(sizes)), communicator, backend)
    parts: list[list[Sums]] = [[{} for _ in sizes] for _ in totals]
    for rank, (content, size) in enumerate(zip(gathered, sizes, strict=True)):
        for name, values in safetensors.numpy.load(content[:size]).items():
            at, _, key = name.partition("/")
            parts[int(at)][rank][key] = values
    return parts


def read_later(net: Executor, value: Value) -> Callable[[], HostArray]:
    """The blob as it is now, flat."""
    return net.backend.download_later(net.slots[value].data.values())


def source_of(net: Executor, labels: Value) -> Source | None:
    found = (part.data.shards.source for part in net.sources if labels in part.data.blobs)
    return next(found, None)


def class_names(net: Executor, labels: Value, classes: int) -> list[str]:
    """A class with no name has its number."""
    source = source_of(net, labels)
    names = list((source.class_names if source is not None else None) or ())[:classes]
    return names + list(map(str, range(len(names), classes)))
