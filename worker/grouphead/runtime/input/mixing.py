"""Erases and mixes a shard on the net's device, once it has arrived there and been normalised."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from grouphead.backends.base import Array, Backend, Launch
from grouphead.compiler.graph import Node
from grouphead.data.mixing import Mixture, choose_mixture, erased_boxes
from grouphead.data.randomness import SampleKey
from grouphead.ir.expressions import Expr, Position, where
from grouphead.ir.ops import Map
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Storage, Tensor
from grouphead.ir.wiring import Value
from grouphead.runtime.input.data_layers import SourcePart
from grouphead.runtime.input.sources import MixedData, NetData
from grouphead.runtime.memory import SyncedMemory, device_access
from grouphead.runtime.slot import Slot


def fed_part(
    node: Node, slots: Mapping[Value, Slot], backend: Backend, data: NetData
) -> SourcePart:
    """What loads a job's data."""
    if isinstance(data, MixedData):
        return _MixingPart(node, slots, backend, data)
    return SourcePart(node, slots, backend, data)


class _MixingPart(SourcePart):
    """Shards arrive in slots of its own, and one op for each blob fills the net's from those."""

    def __init__(
        self, node: Node, slots: Mapping[Value, Slot], backend: Backend, data: MixedData
    ) -> None:
        arrivals = {value: Slot.new(backend) for value in data.blobs}
        super().__init__(node, {**slots, **arrivals}, backend, NetData(data.reading, data.blobs))
        self.data, self._data, self._backend = data, data, backend
        self._shapes = data.shapes
        self._targets = {value: slots[value] for value in self._shapes}
        self._choices = SyncedMemory(backend, len(Mixture._fields) + 4 * data.reading.size)
        self._homes: dict[Storage, SyncedMemory | Slot] = {}
        self._ops = list(self._plan(arrivals))
        self._buffers: list[Array] = []
        self._launches: list[Launch] = []
        self._reshape_targets()

    def forward(self) -> None:
        super().forward()
        self._choose()
        self._reshape_targets()
        with device_access(writes=[slot.data for slot in self._targets.values()]):
            memory = {
                storage: (home.data if isinstance(home, Slot) else home).buffer()
                for storage, home in self._homes.items()
            }
            if [*map(id, memory.values())] != [*map(id, self._buffers)]:
                self._launches = [self._backend.bind(op, memory) for op in self._ops]
                self._buffers = [*memory.values()]
            for launch in self._launches:
                launch()

    def _reshape_targets(self) -> None:
        for value, slot in self._targets.items():
            slot.reshape(self._shapes[value])

    def _choose(self) -> None:
        data, turn = self._data, self._turn
        seed, sample, rows = data.shards.seed, data.shards.source.shapes["data"], data.reading.size
        mixture = choose_mixture(data.mixes, seed, turn.step, sample) if data.mixes else Mixture()
        boxes = np.zeros((rows, 4))
        if data.erasing:
            key = SampleKey(seed, turn.step, turn.shard * data.shards.size)
            boxes = erased_boxes(data.erasing, key, rows, sample[1:])
        self._choices.write(np.append(mixture, boxes))

    def _tensor(self, name: str, shape: Shape, home: SyncedMemory | Slot) -> Tensor:
        tensor = Tensor.new(name, shape)
        self._homes[tensor.storage] = home
        return tensor

    def _plan(self, arrivals: Mapping[Value, Slot]) -> Iterator[Map]:
        data, count, rows = self._data, self._data.shards.size, self._data.reading.size
        choices, fields = (
            self._tensor("choices", (self._choices.size,), self._choices),
            len(Mixture._fields),
        )
        share, blend, *box = (choices.narrow(0, at, 1).reshape(1, 1, 1, 1) for at in range(fields))
        erased = choices.narrow(0, fields, 4 * rows).reshape(rows, 4, 1, 1)

        def put(value: Value, shape: Shape, values: Expr) -> Map:
            return Map(self._tensor(value.name, shape, self._targets[value]), values)

        for value, blob in data.blobs.items():
            sample = self._shapes[value][1:]
            is_image = blob == "data" or blob in data.shards.source.masks.cut
            plane = sample[-2:] if is_image and len(sample) > 1 else (1, 1)
            folded = (math.prod(sample) // math.prod(plane), *plane)
            arrived = self._tensor(blob, (rows, *folded), arrivals[value])
            pair: list[Expr] = []
            for first in range(2 if data.mixes else 1):
                pair.append(arrived.narrow(0, first, count))
                if blob == "data" and data.erasing:
                    edges = [erased.narrow(0, first, count).narrow(1, at, 1) for at in range(4)]
                    pair[-1] = where(_is_inside(edges, plane), data.erasing.value, pair[-1])
            mixed, partner, weight = pair[0], pair[-1], blend if is_image else share
            if data.mixes and (blob == "data" or value in data.blended):
                mixed = mixed * (1 - weight) + partner * weight
            if is_image and "cutmix" in data.mixes:
                mixed = where(_is_inside(box, plane), partner, mixed)
            yield put(value, (count, *folded), mixed)
            if value in data.partners:
                labels, shares = data.partners[value]
                yield put(labels, (count, *folded), partner)
                yield put(shares, (count, 1, 1, 1), weight)


def _is_inside(box: list[Tensor], plane: Shape) -> Expr:
    (top, left, bottom, right), (height, width) = box, plane
    y, x = Position((1, 1, height, 1)), Position((1, 1, 1, width))
    return (y >= top) * (y < bottom) * (x >= left) * (x < right)
