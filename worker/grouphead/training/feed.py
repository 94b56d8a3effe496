"""Brings each shard's samples into a net, from a source or through its own data layers."""

import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from grouphead.comm.base import Communicator, all_gather
from grouphead.compiler.graph import Node
from grouphead.errors import InputError
from grouphead.ir.wiring import Value
from grouphead.runtime.executor import Executor
from grouphead.runtime.input.data_layers import MemoryPart
from grouphead.runtime.slot import Slot
from grouphead.user_code.attributes import carried_attributes

_STEPS_COMPARED = 3
"""Two workers may draw alike once by chance, from a small data set, but not this many times."""


class Feed:
    """`data_layers` are the Python layers with no bottoms.

    Those that are not `sharded` may keep `cursors`, so every worker runs them for every shard.
    A built-in data layer's place follows from the step, unless a script moves it too. Then
    `batches` says how many each has given, by the layer's position.
    """

    def __init__(self, net: Executor) -> None:
        self._net = net
        self._loaders = [part.loader for part in net.sources]
        self.data_layers = [layer for node, layer in net.python_layers.items() if not node.bottoms]
        self.cursors = [layer for layer in self.data_layers if not layer.instance.sharded]
        self._digests = {
            layer: hashlib.sha256() for layer in self.data_layers if layer.instance.sharded
        }
        self.batches: Counter[int] | None = None
        self._batches_before: Counter[int] = Counter()
        self._steps_seen = 0
        self._first_attributes: dict[Node, dict[str, bytes]] = {}
        self._kept: dict[int, dict[Value, Slot]] = {}

    def run_only_own_shards(self) -> None:
        """For data layers that know their rank, and divide the samples among themselves."""
        self.cursors = []
        for part in self._net.data_layers.values():
            if isinstance(part, MemoryPart):
                part.is_private = True

    @property
    def seconds_waited(self) -> float:
        """How long the net has waited for samples so far, less any time in Python layers."""
        return sum(loader.seconds_waited for loader in self._loaders)

    def advice(self) -> str:
        """What to change in the source for which the net has waited longest."""
        slowest = max(self._loaders, key=lambda loader: loader.seconds_waited, default=None)
        return slowest.advice() if slowest else ""

    def shards(self, step: int, own: range, total: int) -> Iterator[int]:
        """Each of this worker's shards, once the net is ready to run it."""
        self._net.expect_shards(own)
        if self.batches is not None:
            self._batches_before = self.batches.copy()
        for shard in range(total) if self.cursors else own:
            self._begin_pass(step, shard, total)
            self._count_batches(shard + 1)
            if shard in own:
                self._net.load()
                yield shard
            else:
                for layer in self.cursors:
                    layer.forward()
        self._count_batches(total)

    def _begin_pass(self, step: int, shard: int, total: int) -> None:
        self._net.begin_pass(step, shard, total)
        for node, part in self._net.data_layers.items() if self.batches is not None else ():
            part.begin_pass(*divmod(self._batches_before[node.position] + shard, total), total)

    def _count_batches(self, shards: int) -> None:
        if self.batches is not None:
            for node in self._net.data_layers:
                self.batches[node.position] = self._batches_before[node.position] + shards

    def remember(self, shard: int) -> None:
        """Keeps what the data layers just made, since they would not make it a second time."""
        for layer in self.data_layers:
            kept = self._kept.setdefault(shard, {})
            for top in layer.node.tops:
                slot = self._net.slots[top]
                if top not in kept:
                    kept[top] = Slot.new(self._net.backend)
                kept[top].copy_data(slot)
                if layer in self._digests:
                    self._digests[layer].update(slot.get_data().tobytes())

    def repeat(self, step: int, shard: int, total: int) -> None:
        """Puts back the samples of a shard of the latest step, the data layers' tops included."""
        self._begin_pass(step, shard, total)
        self._net.load()
        for part in self._net.data_layers.values():
            if part.node.tops:
                part.forward()
        for top, kept in self._kept.get(shard, {}).items():
            self._net.slots[top].copy_data(kept)

    def compare_early_steps(self, communicator: Communicator, is_last: bool) -> None:
        """Called after each step. Stops a job whose workers all train on the same samples."""
        self._steps_seen += 1
        if self._steps_seen == 1 and communicator.size > 1:
            self._first_attributes = self._attributes()
        if self._steps_seen != _STEPS_COMPARED and (
            self._steps_seen > _STEPS_COMPARED or not is_last
        ):
            return
        if communicator.size > 1:
            self._compare_attributes(communicator)
        digests, self._digests = self._digests, {}
        for layer, digest in digests.items():
            gathered = all_gather(digest.digest(), communicator, self._net.backend)
            for (first, ours), (second, theirs) in itertools.combinations(enumerate(gathered), 2):
                if ours == theirs and layer.node.tops:
                    raise InputError(
                        f"it is marked sharded, but gave workers {first} and {second} the same "
                        "samples; choose them by self.step, self.shard and self.num_shards, or "
                        "remove sharded",
                        layer.node.spec.origin.locate("sharded"),
                        layer=layer.node.name,
                    )

    def _attributes(self) -> dict[Node, dict[str, bytes]]:
        """A digest of each that a layer with bottoms carries from pass to pass."""
        return {
            node: {
                name: hashlib.sha256(_numbers(vars(layer.instance).get(name))).digest()
                for name in carried_attributes(type(layer.instance))
            }
            for node, layer in self._net.python_layers.items()
            if node.bottoms
        }

    def _compare_attributes(self, communicator: Communicator) -> None:
        """Workers exchange only `self.blobs`, so what a layer learns elsewhere drifts apart."""
        for node, digests in self._attributes().items():
            for name, digest in digests.items():
                if len(set(all_gather(digest, communicator, self._net.backend))) > 1:
                    logging.getLogger("grouphead").warning(
                        f'layer "{node.name}" seems to learn in self.{name}, which now differs '
                        "between the workers, so the result depends on their number; keep it in "
                        "self.blobs and write its gradient to the diff, or use one worker"
                    )
                    break
            else:
                self._tell_of_counter(node, digests)

    def _tell_of_counter(self, node: Node, digests: Mapping[str, bytes]) -> None:
        """A layer for Caffe has no `step`, so what changes alike on all workers counts passes."""
        moved = [name for name in digests if digests[name] != self._first_attributes[node][name]]
        if moved and self._net.python_layers[node].instance._as_caffe:
            logging.getLogger("grouphead").warning(
                f'layer "{node.name}" seems to count its passes in self.{moved[0]}, but each '
                "worker makes only its share of them, so the result depends on their number; go "
                "by self.step, or use one worker"
            )


def _numbers(value: Any) -> bytes:
    """Those of a number, an array on any device, or a collection of them."""
    if isinstance(value, Mapping | list | tuple):
        return b"".join(map(_numbers, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, int | float):
        return repr(value).encode()
    is_numeric = isinstance(dtype := getattr(value, "dtype", None), np.dtype) and dtype.kind != "O"
    return bytes(value.tobytes()) if is_numeric else b""


def own_shards(total: int, rank: int, size: int) -> range:
    return range(rank * total // size, (rank + 1) * total // size)
