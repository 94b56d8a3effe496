"""Runs Caffe's data layers. What one gives follows from the seed and the turn, with no cursor."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from grouphead.backends.base import Backend, HostArray
from grouphead.compiler.graph import Node
from grouphead.compiler.shapes import infer
from grouphead.data.batches import Turn
from grouphead.data.boxes import listed
from grouphead.data.randomness import layer_generator
from grouphead.errors import InputError
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.wiring import Value
from grouphead.layers import data as types
from grouphead.layers.fillers import ZEROS
from grouphead.runtime.input.prefetcher import Prefetcher
from grouphead.runtime.input.sources import BoxData, NetData, open_layer_data
from grouphead.runtime.segment import LayerProgress
from grouphead.runtime.slot import Slot
from grouphead.spec.files import expand_path

_SAMPLED = 256


class DataPart:
    """A layer that moves samples into a net or out of it. `own` are the shards that it will see."""

    def __init__(self, node: Node, slots: Mapping[Value, Slot]) -> None:
        self.node, self.nodes = node, (node,)
        self.own: range | None = None
        self._tops = [slots[top] for top in node.tops]
        self._turn = Turn(0, 0, 1)

    def begin_pass(self, step: int, shard: int, num_shards: int) -> None:
        self._turn = Turn(step, shard, num_shards)

    def reshape(self) -> None:
        """The tops keep their shapes until the next pass."""

    def forward(self) -> None:
        raise NotImplementedError

    def backward(self, progress: LayerProgress | None) -> None:
        """No gradient passes."""

    def _shape_tops(self, shapes: Iterable[Shape]) -> None:
        for slot, shape in zip(self._tops, shapes, strict=True):
            slot.reshape(shape)


class SourcePart(DataPart):
    """Loads a source's shards: those of a data layer's files, or those of a job's data."""

    def __init__(
        self, node: Node, slots: Mapping[Value, Slot], backend: Backend, data: NetData
    ) -> None:
        super().__init__(node, slots)
        self.data = data
        targets = {blob: slots[value] for value, blob in data.blobs.items()}
        self.loader = Prefetcher(data.shards, targets, backend)
        for value, shape in data.shapes.items():
            slots[value].reshape(shape)

    def forward(self) -> None:
        self.loader.load(self._turn, self.own)


class BoxPart(SourcePart):
    """The second top's boxes arrive padded, in a slot of their own."""

    def __init__(
        self, node: Node, slots: Mapping[Value, Slot], backend: Backend, data: NetData
    ) -> None:
        self._padded, self._table = Slot.new(backend), slots[node.tops[1]]
        super().__init__(node, {**slots, node.tops[1]: self._padded}, backend, data)
        self._table.set_data(listed(np.empty((0, 0, 7), np.float32)))

    def forward(self) -> None:
        super().forward()
        self._table.set_data(listed(self._padded.get_data()))


class MemoryPart(DataPart):
    """`first` is the number of the turn that reads the first rows.

    Workers with the same arrays divide the batches. If they are private, each reads all of its own.
    """

    def __init__(self, node: Node, slots: Mapping[Value, Slot]) -> None:
        super().__init__(node, slots)
        self._shapes, _ = infer(node, [])
        self._arrays: Sequence[HostArray] = ()
        self._digest: int | None = None
        self.first, self._next, self.is_private = 0, 0, False
        self._shape_tops(self._shapes)

    @property
    def batches(self) -> int:
        return len(self._arrays[0]) // self._shapes[0][0] if self._arrays else 0

    @property
    def digest(self) -> int:
        """Of the whole arrays at first, and of a sample, since a script may refill them."""
        if self._digest is None:
            self._digest = 0
            for array in self._arrays:
                self._digest = zlib.crc32(np.ascontiguousarray(array).data, self._digest)
        samples = (array.flat[:: array.size // _SAMPLED + 1] for array in self._arrays)
        return zlib.crc32(b"".join(each.tobytes() for each in samples), self._digest)

    def set_arrays(self, data: Any, labels: Any, next_turn: int) -> None:
        """The next pass starts at their first row. They are not copied, so later writes show."""
        arrays = np.asarray(data), np.asarray(labels)
        batch_size, *sample = self._shapes[0]
        count = len(arrays[0]) if arrays[0].ndim else 0
        if any(array.dtype.kind not in "biuf" for array in arrays):
            raise self.node.spec.error("its data and labels must be arrays of numbers")
        if list(arrays[0].shape[1:]) != sample:
            raise self.node.spec.error(
                f"the data is {describe(arrays[0].shape)}; give it N x {describe(tuple(sample))}"
            )
        if arrays[1].shape[:1] != (count,) or arrays[1].size != count:
            raise self.node.spec.error(
                f"the labels are {describe(arrays[1].shape)}; give one for each of {count} samples"
            )
        if not count or count % batch_size:
            raise self.node.spec.error(
                f"{count} samples are not a multiple of batch_size {batch_size}; add or drop some"
            )
        self._arrays, self._digest = arrays, None
        self.first = self._next = next_turn

    def forward(self) -> None:
        if not self._arrays:
            raise self.node.spec.error(
                "it has no data yet; call set_input_arrays, or use another kind of data layer"
            )
        turn = self._turn.number
        # A callback may have set the arrays in a pass that was already counted.
        self.first = min(self.first, turn)
        if self.is_private:
            self.first += max(turn - self._next, 0)
        self._next = max(self._next, turn + 1)
        (data, labels), size = self._arrays, self._shapes[0][0]
        start = (turn - self.first) * size % len(data)
        self._tops[0].set_data(data[start : start + size])
        # Caffe's labels have one axis when the net is built, and four after a pass.
        self._tops[1].set_data(labels[start : start + size].reshape(size, 1, 1, 1))


class DummyPart(DataPart):
    """As in Caffe, a constant top is filled only once, so it keeps what a user writes there."""

    def __init__(self, node: Node, slots: Mapping[Value, Slot], seed: int) -> None:
        assert isinstance(node.layer, types.DummyData)
        super().__init__(node, slots)
        self._seed, self._random = seed, []
        self._shape_tops(infer(node, [])[0])
        fillers = node.layer.data_filler or (ZEROS,)
        for index, slot in enumerate(self._tops):
            filler = fillers[index % len(fillers)]
            if filler.type == "constant":
                slot.data.fill(filler.value)
            else:
                self._random.append((slot, filler))

    def forward(self) -> None:
        if self._random:
            generator = layer_generator(self._seed, self.node.random_stream, *self._turn[:2])
            for slot, filler in self._random:
                slot.set_data(filler.draw(slot.shape, generator))


class Hdf5OutputPart(DataPart):
    """The file is made by the first pass, and is closed and whole after each."""

    def __init__(self, node: Node, slots: Mapping[Value, Slot]) -> None:
        assert isinstance(node.layer, types.HDF5Output)
        super().__init__(node, slots)
        self._path = expand_path(node.layer.file_name).absolute()
        self._bottoms = {"data": slots[node.bottoms[0]], "label": slots[node.bottoms[1]]}
        self._is_started = False

    def forward(self) -> None:
        import h5py

        if self.own is not None and len(self.own) < self._turn.num_shards:
            raise self.node.spec.error("several workers cannot write one file; use one worker")
        try:
            with h5py.File(self._path, "a" if self._is_started else "w") as file:
                for name, slot in self._bottoms.items():
                    self._append(file, name, slot.get_data())
        except OSError as error:
            raise self.node.spec.error(
                f'cannot write "{self._path}": {error}; check its folder', "file_name"
            ) from None
        self._is_started = True

    def _append(self, file: Any, name: str, values: HostArray) -> None:
        values = values.reshape(values.shape + (1,) * (4 - values.ndim))
        if name not in file:
            file.create_dataset(name, data=values, maxshape=(None, *values.shape[1:]))
            return
        dataset = file[name]
        if dataset.shape[1:] != values.shape[1:]:
            raise InputError(
                f'a sample of "{name}" is {describe(values.shape[1:])}, but those already written '
                f"are {describe(dataset.shape[1:])}; keep to one shape",
                layer=self.node.name,
            )
        start = len(dataset)
        dataset.resize(start + len(values), axis=0)
        dataset[start:] = values


def create_part(node: Node, slots: Mapping[Value, Slot], backend: Backend, seed: int) -> DataPart:
    """Opens the layer's data, and gives its tops their shapes."""
    match node.layer:
        case types.MemoryData():
            return MemoryPart(node, slots)
        case types.DummyData():
            return DummyPart(node, slots, seed)
        case types.HDF5Output():
            return Hdf5OutputPart(node, slots)
    data = open_layer_data(node, seed)
    has_boxes = isinstance(data, BoxData) and len(node.tops) > 1
    return (BoxPart if has_boxes else SourcePart)(node, slots, backend, data)
