"""What each storage held at each op of a forward pass, for the backward pass to read."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import accumulate

from grouphead.ir.derivatives.regions import Region, whole
from grouphead.ir.frames import covers
from grouphead.ir.ops import Map, Op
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
        self._regions: dict[Storage, list[tuple[Region, Region]]] = {}
        self._again: dict[int, dict[Storage, Storage]] = {}
        for time, op in enumerate(ops):
            for tensor in op.writes():
                self._writes[tensor.storage].append((time, tensor))

    def survives(self, tensor: Tensor, time: int) -> bool:
        """Whether the tensor still holds, after the pass, what it did then."""
        if self._writes[tensor.storage] and tensor.storage not in self._kept:
            return False
        return not self._written(tensor.storage, time)[1].meets(tensor)

    def was_written(self, tensor: Tensor, time: int) -> bool:
        """Whether an earlier op wrote any of its elements."""
        return self._written(tensor.storage, time)[0].meets(tensor)

    def value(self, tensor: Tensor, time: int) -> Tensor:
        if self.survives(tensor, time):
            return tensor
        if not (earlier := self._count(tensor.storage, time)):
            raise ValueError(
                f'backward cannot be derived: it needs what "{tensor.storage.name}" held before '
                "forward overwrote it; copy that to scratch memory first"
            )
        last, _ = self._writes[tensor.storage][earlier - 1]
        return replace(tensor, storage=self._repeat(last)[tensor.storage])

    def _count(self, storage: Storage, time: int) -> int:
        """How many writes to the storage come earlier."""
        return bisect_left(self._writes[storage], time, key=lambda each: each[0])

    def _written(self, storage: Storage, time: int) -> tuple[Region, Region]:
        """What the earlier ops write, and what the others do."""
        if storage not in self._regions:
            views = [view for _, view in self._writes[storage]]
            before, after = (
                [*accumulate(each, Region.including, initial=Region())]
                for each in (views, views[::-1])
            )
            self._regions[storage] = [*zip(before, after[::-1], strict=True)]
        return self._regions[storage][self._count(storage, time)]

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
            if builds_on and (op.adds_to_outputs or self._count(tensor.storage, time)):
                before = self.value(whole(tensor.storage), time)
                self._emit(Map(whole(copies[tensor.storage]), before))
        moved = {name: replace(x, storage=copies[x.storage]) for name, x in outputs.items()}
        self._emit(replace(op.with_tensors(lambda x: inputs.get(x, x)), **moved))
        self._again[time] = copies
        return copies
