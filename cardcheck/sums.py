"""Repeats the sums that many blocks share, and demands the same bits each time.

The last block to finish adds up what the others wrote. If a fence or a barrier is missing, it now
and then reads what the previous launch left there instead. So launches alternate between two inputs
over the same scratch memory, and in half of the rounds another stream keeps the memory busy.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from cardcheck.item import Context, Figures, require
from grouphead.backends.base import Array, Launch
from grouphead.backends.cuda import launching
from grouphead.backends.selection import open_backend
from grouphead.ir.expressions import not_equal
from grouphead.ir.ops import FusedLoop, Map, Reduce
from grouphead.ir.tensors import Dtype, Storage, Tensor
from tests.backends.cases_dense import image
from tests.emulator import rounding

Layout = tuple[tuple[int, ...], bool, bool]
"""An image's shape, whether it is channels-last, and whether it is bfloat16."""

_LAYOUTS: Sequence[Layout] = (
    ((32, 64, 28, 28), True, True),
    ((64, 256, 14, 14), True, True),
    ((32, 2048, 7, 7), True, True),
    ((8, 128, 16, 16), True, False),
    ((32, 3, 112, 112), False, False),
)
REHEARSED: Sequence[Layout] = (((4, 64, 12, 12), True, True),)

FAULTS = {
    "without fences": (r"__threadfence\(\);", ""),
    "without the ticket's barrier": (r"(__threadfence\(\);\s*)__syncthreads\(\);", r"\1"),
}
"""Edits of fused_loop.cu that show whether this card brings such a fault to light."""


def stress(context: Context) -> Figures:
    layouts, rounds, pairs = (REHEARSED, 4, 1) if context.emulated else (_LAYOUTS, 1000, 50)
    launches = 2 * pairs * rounds * len(layouts)
    wrong = wrong_sums(layouts, rounds, pairs)
    require(wrong == 0, f"{wrong} sums of {launches} launches were wrong, or changed their bits")
    for name, edit in FAULTS.items():
        with planted(*edit):
            wrong = wrong_sums(layouts, rounds, pairs)
        if wrong:
            context.report("passed", name, summary=f"caught, by {wrong} wrong sums")
        else:
            reason = "this planted fault changed no sum here, so the stress cannot rule it out"
            context.report("skipped", name, reason=reason)
    return {"summary": f"{launches} launches gave the same bits", "launches": launches}


@contextmanager
def planted(pattern: str, replacement: str) -> Iterator[None]:
    read = launching._read
    faulty, count = re.subn(pattern, replacement, read("fused_loop.cu"))
    require(count, f"fused_loop.cu no longer holds {pattern}; bring FAULTS up to date")
    with mock.patch.object(
        launching, "_read", lambda file: faulty if file == "fused_loop.cu" else read(file)
    ):
        yield


def wrong_sums(layouts: Sequence[Layout], rounds: int, pairs: int) -> int:
    """Each round is one graph, of so many pairs of launches."""
    neighbour = _Memory()
    noise = Tensor.new("noise", (pairs << 18,))
    with neighbour.backend.activate():
        disturb = neighbour.bind(Map(noise, noise + 1))
    wrong = 0
    for layout in layouts:
        memory = _Memory()
        with memory.backend.activate():
            sums = [_Moments(memory, layout, seed) for seed in range(2)]
            graph = memory.backend.combine([step for each in sums for step in each.steps] * pairs)
            for number in range(rounds):
                # Not `activate`, which would put the two streams in order.
                with neighbour.backend.device.stream:
                    for _ in range(number % 2 * pairs):
                        disturb()
                graph()
                memory.backend.device.stream.synchronize()
            wrong += sum(each.wrong() for each in sums)
    neighbour.backend.device.stream.synchronize()
    return wrong


class _Memory:
    """A back end, and the buffers of the tensors that have been used on it."""

    def __init__(self) -> None:
        self.backend = open_backend("cuda")
        self._buffers: dict[Storage, Array] = {}

    def __getitem__(self, tensor: Tensor) -> Array:
        storage = tensor.storage
        if storage not in self._buffers:
            dtype = np.uint16 if storage.is_bfloat16 else None
            self._buffers[storage] = self.backend.allocate(storage.size, dtype)
        return self._buffers[storage]

    def bind(self, op: Map | FusedLoop) -> Launch:
        return self.backend.bind(op, {each.storage: self[each] for _, each in op.operands()})


class _Moments:
    """BatchNorm's two sums of one input, and a count on the card of each time that they differ."""

    def __init__(self, memory: _Memory, layout: Layout, seed: int) -> None:
        shape, channels_last, narrow = layout
        x = image("x", shape, channels_last)
        x = replace(
            x, storage=replace(x.storage, dtype=Dtype.BFLOAT16 if narrow else Dtype.FLOAT32)
        )
        first, second, first_before, second_before, self._count = (
            Tensor.new(f"sums {number}", (1, shape[1], 1, 1)) for number in range(5)
        )
        stored = np.empty(math.prod(shape), memory[x].dtype)
        rounding.write(stored, np.random.default_rng(seed).uniform(0.5, 2, len(stored)) + seed)
        memory.backend.upload(memory[x], stored)
        changes = not_equal(first, first_before) + not_equal(second, second_before)
        self._memory = memory
        self.steps = [
            memory.bind(FusedLoop((Reduce(first, x), Reduce(second, x * x)))),
            memory.bind(Map(self._count, self._count + changes)),
        ]
        self.steps[0]()
        values = rounding.read(stored).astype(np.float64)
        values = values.reshape((-1, shape[1], 1) if channels_last else (*shape[:2], -1))
        self._inexact = 0
        for power, sums, before in ((1, first, first_before), (2, second, second_before)):
            result = memory.backend.download(memory[sums])
            memory.backend.upload(memory[before], result)
            exact = (values**power).sum((0, 2))
            self._inexact += int((~np.isclose(result, exact, rtol=2e-5)).sum())

    def wrong(self) -> int:
        return self._inexact + int(self._memory.backend.download(self._memory[self._count]).sum())
