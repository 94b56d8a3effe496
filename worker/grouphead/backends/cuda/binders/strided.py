"""Maps and sums with any broadcast and strides, each group of them as one run of strided.cu.

The text follows from the expressions' structure alone. Lengths, strides and constants are
arguments, so that a new shape or value needs no new kernel.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from grouphead.backends.axes import StridedAxis, count, in_memory_order, long_axes
from grouphead.backends.base import Buffers, Placer, place_in_order
from grouphead.backends.cuda.binders import walks
from grouphead.backends.cuda.gpu import Gpu, for_each_alignment, memory_of, pack_width
from grouphead.backends.cuda.launching import (
    THREADS,
    Kernel,
    ThreadTeams,
    blocks,
    c_type,
    structure,
)
from grouphead.backends.steps import LoopSteps
from grouphead.ir.expressions import Function
from grouphead.ir.frames import extent
from grouphead.ir.ops import FusedLoop, Map, Reduce
from grouphead.ir.tensors import Tensor

_FEWEST_PACKED = 1 << 14
"""A smaller op takes no longer than its launch, and is spared a kernel for each way it can lie."""

_MOST_TURNS = 4
_REGISTERS_LOADING = 32
_REGISTERS_HELD = 64


def prepare_strided(gpu: Gpu, members: Sequence[Map | Reduce], divisor: int = 1) -> Placer:
    """The sums have one shape, and are divided by `divisor`.

    A few long sums take two kernels, and the scratch memory.
    """
    loop = FusedLoop(tuple(members))

    def prepare(example: Buffers) -> Placer:
        whole = _Run(members, example)
        if whole.parts == 1:
            return whole.prepare(gpu, divisor=divisor)
        first, second = list(members), []
        for n, op in enumerate(members):
            if isinstance(op, Reduce):
                partial = Tensor.new("partial sums", (whole.parts, *op.out.shape))
                row = Tensor(op.out.shape, partial.storage, partial.strides[1:])
                out = replace(op.out, shape=(1, *op.out.shape), strides=(0, *op.out.strides))
                first[n] = replace(op, out=row, accumulate=False)
                second.append((partial.storage, replace(op, out=out, expression=partial)))
        storages, totals = zip(*second, strict=True)
        scratch = dict(zip(storages, gpu.scratch(*(x.size for x in storages)), strict=True))
        example = memory_of(loop, example) | scratch
        place = place_in_order(
            [
                _Run(first, example).prepare(gpu, parts=whole.parts),
                _Run(totals, example).prepare(gpu, divisor=divisor),
            ]
        )
        return lambda memory: place(memory_of(loop, memory) | scratch)

    return for_each_alignment(loop, prepare)


class _Run:
    """One run of the kernel, laid out so that it passes over its largest tensor in order.

    `parts` is into how many it had best cut each sum.
    """

    def __init__(self, members: Sequence[Map | Reduce], memory: Buffers) -> None:
        self._loop = loop = LoopSteps(members)
        self._operands = operands = list(loop.operands)
        self._tensors = {n: x for n, x in enumerate(operands) if isinstance(x, Tensor)}
        self._moved = {n: x for n, x in self._tensors.items() if n not in loop.sums}
        leader = max(self._moved, key=lambda n: self._moved[n].size, default=0)
        if not loop.sums:
            leader = loop.operands[members[0].out]
        axes = in_memory_order(long_axes(extent(members[0]), operands), leader)
        first, *others = axes or [StridedAxis(1, (0,) * len(operands))]
        self._within, self._width = first.strides, self._widest(first, others, memory)
        terms = [axis for axis in axes if not self._is_result(axis)]
        self._fixed = {n for n in self._moved if not any(axis.strides[n] for axis in terms)}
        if self._width == 1 or not loop.sums:
            self._fixed.clear()
        by_lanes = self._is_result(first)
        held = len(self._fixed) + len(loop.sums)
        while by_lanes and self._width > 1 and self._width * held > _REGISTERS_HELD:
            self._width //= 2
        self._lanes = self._width if by_lanes else 1
        packs = StridedAxis(
            first.length // self._width, tuple(self._width * s for s in first.strides)
        )
        axes = [packs, *others]
        self._results = [axis for axis in axes if self._is_result(axis)]
        self._terms = [axis for axis in axes if not self._is_result(axis)]
        results, length = count(self._results), count(self._terms)
        self._teams = ThreadTeams.plan(results, length, adjacent=not by_lanes)
        self.parts = self._teams.parts(results, length)

    def prepare(self, gpu: Gpu, *, parts: int = 1, divisor: int = 1) -> Placer:
        loop, capacity = self._loop, walks.capacity(self._results, self._terms)
        loading = sum(
            blocks(self._length(n) * tensor.storage.bits, 32)
            for n, tensor in self._moved.items()
            if n not in self._fixed
        )
        turns = max(1, min(_MOST_TURNS, _REGISTERS_LOADING // max(loading, 1)))
        sizes = {"AXES": capacity, "WIDTH": self._width, "TURNS": turns}
        name = "reduce" if loop.sums else "map"
        kernel = Kernel.of("strided.cu", name, self._definitions(), **sizes)
        results = walks.pack(self._results, capacity, len(self._operands))
        arguments = (*self._tensors.values(), *loop.constants, structure(self._within), results)
        if not loop.sums:
            grid = (blocks(count(self._results), THREADS * turns),)
            return gpu.prepare_kernel(kernel, grid, *arguments)
        return gpu.prepare_kernel(
            kernel,
            (self._teams.blocks(count(self._results)), parts),
            *arguments,
            walks.pack(self._terms, capacity, len(self._operands)),
            structure(self._teams),
            np.float32(divisor),
            np.int32(sum(op.accumulate << k for k, op in enumerate(loop.reductions))),
        )

    def _is_result(self, axis: StridedAxis) -> bool:
        return all(axis.strides[n] for n in self._loop.sums)

    def _widest(self, first: StridedAxis, others: Sequence[StridedAxis], memory: Buffers) -> int:
        """How many neighbours along the first axis a thread can move at once."""
        packed = [n for n in self._moved if first.strides[n]]
        if count([first, *others]) < _FEWEST_PACKED or {first.strides[n] for n in packed} != {1}:
            return 1
        run = math.gcd(first.length, *(axis.strides[n] for axis in others for n in packed))
        return pack_width(run, [self._moved[n] for n in packed], memory)

    def _length(self, operand: int) -> int:
        return self._width if self._within[operand] else 1

    def _definitions(self) -> str:
        loop = self._loop
        written = {step.operand for step in loop.steps if step.action in ("store", "sum")}
        parameters = [
            f"{'' if n in written else 'const '}{c_type(tensor)}* tensor{n},"
            for n, tensor in self._tensors.items()
        ]
        parameters += [f"float constant{n}," for n in range(len(loop.constants))]
        lists: list[list[str]] = [[] for _ in range(6)]
        inputs, loads, fixed_loads, compute, stores, finish = lists
        for number, (action, values, n) in enumerate(loop.steps):
            operands = ", ".join(f"v{each}" for each in values)
            if isinstance(action, Function):
                value = f"function::{action.name.lower()}({operands})"
            elif action == "constant":
                value = f"constant{n}"
            elif action == "position":
                inputs.append(f"int in{n};")
                loads.append(f"in.in{n} = at[{n}];")
                value = f"in.in{n} + i * within.of[{n}]"
            elif action == "load":
                length, is_fixed = self._length(n), n in self._fixed
                inputs.append(f"Pack<{c_type(self._tensors[n])}, {length}> in{n};")
                load = f"in.in{n} = load<{length}>(tensor{n} + at[{n}], 0);"
                (fixed_loads if is_fixed else loads).append(load)
                value = f"{'fixed' if is_fixed else 'in'}.in{n}[i % {length}]"
            elif action == "store":
                pack = f"values[{len(stores)}]"
                stores.append(f"store(tensor{n} + at[{n}], 0, {pack});")
                compute.append(f"{pack}[i] = {operands};")
                value = f"rounded({operands})" if self._tensors[n].storage.is_bfloat16 else operands
            else:
                k, out = loop.sums.index(n), f"tensor{n}[at[{n}]]"
                compute.append(f"sums[{k}] = COMBINE(sums[{k}], {operands});")
                finish.append(f"{out} = accumulate >> {k} & 1 ? {out} + totals[{k}] : totals[{k}];")
                continue
            compute.append(f"[[maybe_unused]] float v{number} = {value};")
        is_maximum = any(op.maximum for op in loop.reductions)
        macros = {
            "PARAMETERS": parameters,
            "OPERANDS": [str(len(self._operands))],
            "MAPS": [str(len(stores))],
            "SUMS": [str(len(loop.sums))],
            "INPUTS": inputs,
            "LOAD(in, at)": loads,
            "COMPUTE(in, i, values, sums)": compute,
            "STORE(values, at)": stores,
        }
        if loop.sums:
            macros |= {
                "LANES": [str(self._lanes)],
                "LOAD_FIXED(in, at)": fixed_loads,
                "START": ["__int_as_float(0xff800000)" if is_maximum else "0"],
                "COMBINE(a, b)": [f"function::{'maximum' if is_maximum else 'add'}(a, b)"],
                "FINISH(totals, at)": finish,
            }
        return "".join(f"#define {name} {' '.join(body)}\n" for name, body in macros.items())
