"""What each storage held at each op of a forward pass, for the backward pass to read."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from grouphead.ir.frames import is_dense
from grouphead.ir.ops import Map, Op
from grouphead.ir.shapes import contiguous_strides
from grouphead.ir.tensors import Storage, Tensor


class History:
    """A `time` is an op's index, and means just before that op.

    A value that is gone is computed again, by ops that are passed to `emit`.
    """

    def __init__(
        self, ops: Sequence[Op], kept: Collection[Storage], emit: Callable[[Op], None]
    ) -> None:
        self._ops, self._kept, self._emit = ops, kept, emit
        self._writes: dict[Storage, list[tuple[int, Tensor]]] = defaultdict(list)
        self._again: dict[int, dict[Storage, Storage]] = {}
        for time, op in enumerate(ops):
            for tensor in op.writes():
                self._writes[tensor.storage].append((time, tensor))

    def survives(self, tensor: Tensor, time: int) -> bool:
        """Whether the tensor still holds, after the pass, what it did then."""
        if self._writes[tensor.storage] and tensor.storage not in self._kept:
            return False
        return not any(overlap(tensor, each) for _, each in self._split(tensor.storage, time)[1])

    def was_written(self, tensor: Tensor, time: int) -> bool:
        """Whether an earlier op wrote any of its elements."""
        return any(overlap(tensor, each) for _, each in self._split(tensor.storage, time)[0])

    def value(self, tensor: Tensor, time: int) -> Tensor:
        if self.survives(tensor, time):
            return tensor
        earlier, _ = self._split(tensor.storage, time)
        if not earlier:
            raise ValueError(
                f'backward cannot be derived: it needs what "{tensor.storage.name}" held before '
                "forward overwrote it; copy that to scratch memory first"
            )
        return replace(tensor, storage=self._repeat(earlier[-1][0])[tensor.storage])

    def _split(
        self, storage: Storage, time: int
    ) -> tuple[Sequence[tuple[int, Tensor]], Sequence[tuple[int, Tensor]]]:
        writes = self._writes[storage]
        place = bisect_left(writes, time, key=lambda each: each[0])
        return writes[:place], writes[place:]

    def _repeat(self, time: int) -> dict[Storage, Storage]:
        """Runs an op again, into new storages that then hold all that the old ones did."""
        if time in self._again:
            return self._again[time]
        op = self._ops[time]
        outputs = {name: tensor for name, tensor in op.operands() if name in op.outputs}
        inputs = {x: self.value(x, time) for name, x in op.operands() if name not in op.outputs}
        copies = {
            each.storage: replace(each.storage, name=f"{each.storage.name}, again")
            for each in outputs.values()
        }
        for tensor in outputs.values():
            builds_on = op.adds_to_outputs or not covers(tensor)
            if builds_on and (op.adds_to_outputs or self._split(tensor.storage, time)[0]):
                before = self.value(whole(tensor.storage), time)
                self._emit(Map(whole(copies[tensor.storage]), before))
        moved = {name: replace(x, storage=copies[x.storage]) for name, x in outputs.items()}
        self._emit(replace(op.with_tensors(lambda x: inputs.get(x, x)), **moved))
        self._again[time] = copies
        return copies


def covers(tensor: Tensor) -> bool:
    """Whether the tensor is all of its storage, in any order."""
    return tensor.size == tensor.storage.size and is_dense(tensor)


def whole(storage: Storage) -> Tensor:
    return Tensor(storage.shape, storage, contiguous_strides(storage.shape))


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two views of one storage have an element in common."""
    if not first.size or not second.size:
        return False
    return first == second or np.shares_memory(_addresses(first), _addresses(second))


def _addresses(view: Tensor) -> NDArray[np.uint8]:
    """An array that lies as the view does. There is no memory behind it, so it cannot be read."""
    layout = {"shape": view.shape, "strides": view.strides, "data": (1 + view.offset, True)}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"typestr": "|u1"}))
