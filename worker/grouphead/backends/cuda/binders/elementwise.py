"""Maps and sums: by the quick kernels where they fit one, and otherwise with any strides.

For the latter an expression becomes the macros of kernels/elementwise.cu.
The text follows from the expression's structure alone. Lengths, strides and constants are
arguments, so that a new shape or value needs no new kernel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from grouphead.backends.axes import count, in_memory_order, long_axes, pace
from grouphead.backends.base import Buffers, Launch, Placer, Staged, in_order
from grouphead.backends.cuda.binders import walks
from grouphead.backends.cuda.binders.loops import bind_loop
from grouphead.backends.cuda.gpu import Gpu, arguments_for, locate, memory_of
from grouphead.backends.cuda.launching import (
    THREADS,
    Kernel,
    ThreadTeams,
    blocks,
    c_type,
    divisor,
    element_count,
    structure,
)
from grouphead.ir import ops
from grouphead.ir.expressions import Apply, Constant, Expr, Function, Shaped, shape_of
from grouphead.ir.frames import frame_of
from grouphead.ir.ops import Map
from grouphead.ir.tensors import Tensor

_ELEMENTS_PER_THREAD = 4


@Staged
def bind_map(gpu: Gpu, op: ops.Map) -> Placer:
    if frame_of([op]):
        return bind_loop.prepare(gpu, ops.FusedLoop((op,)))
    return _prepare_transposition(gpu, op) or _prepare_strided_map(gpu, op)


@Staged
def bind_reduce(gpu: Gpu, op: ops.Reduce) -> Placer:
    if frame_of([op]):
        return bind_loop.prepare(gpu, ops.FusedLoop((op,)))
    return lambda memory: bind_strided_reduce(gpu, op, memory)


def _prepare_strided_map(gpu: Gpu, op: ops.Map) -> Placer:
    code = _generate(op.expression)
    operands = (op.out, *code.operands)
    axes = in_memory_order(long_axes(op.out.shape, operands), leader=0)
    capacity = walks.capacity(axes)
    macros = {"OUT": c_type(op.out), "AXES": capacity, "MAP": _ELEMENTS_PER_THREAD}
    return gpu.prepare_kernel(
        Kernel.of("elementwise.cu", "map", code.definitions, **macros),
        (blocks(op.out.size, THREADS * _ELEMENTS_PER_THREAD),),
        *code.parameters,
        op.out,
        walks.pack(axes, capacity, len(operands)),
    )


def bind_strided_reduce(gpu: Gpu, op: ops.Reduce, memory: Buffers, divisor: int = 1) -> Launch:
    """Divides the sum by `divisor`. A few long sums take two kernels, and the scratch memory."""
    whole = _Sum(op)
    parts = whole.teams.parts(op.out.size, count(whole.terms))
    if parts == 1:
        return whole.bind(gpu, memory, divisor=divisor)
    partial = Tensor.new("partial sums", (parts, *op.out.shape))
    first_row = Tensor(op.out.shape, partial.storage, partial.strides[1:])
    out = Tensor((1, *op.out.shape), op.out.storage, (0, *op.out.strides), op.out.offset)
    memory = memory_of(op, memory)
    memory[partial.storage] = gpu.scratch(partial.size)[0]
    return in_order(
        [
            _Sum(ops.Reduce(first_row, op.expression)).bind(gpu, memory, parts=parts),
            _Sum(ops.Reduce(out, partial, op.accumulate)).bind(gpu, memory, divisor=divisor),
        ]
    )


class _Sum:
    """One run of the reduce kernel, laid out so that it reads its largest tensor in order."""

    def __init__(self, op: ops.Reduce) -> None:
        self._op = op
        self._code = _generate(op.expression)
        self._operands = (op.out, *self._code.operands)
        axes = long_axes(shape_of(op.expression), self._operands)
        leader = _largest_input(self._operands)
        self._results = in_memory_order((a for a in axes if a.strides[0]), leader)
        self.terms = in_memory_order((a for a in axes if not a.strides[0]), leader)
        fastest = min(axes, key=lambda axis: pace(axis, leader), default=None)
        adjacent = fastest is None or not fastest.strides[0]
        self.teams = ThreadTeams.plan(op.out.size, count(self.terms), adjacent=adjacent)

    def bind(self, gpu: Gpu, memory: Buffers, *, parts: int = 1, divisor: int = 1) -> Launch:
        capacity = walks.capacity(self._results, self.terms)
        macros = {"OUT": c_type(self._op.out), "AXES": capacity, "REDUCE": ""}
        return gpu.bind_kernel(
            Kernel.of("elementwise.cu", "reduce", self._code.definitions, **macros),
            (self.teams.blocks(self._op.out.size), parts),
            *arguments_for(self._code.parameters, memory),
            locate(self._op.out, memory),
            walks.pack(self._results, capacity, len(self._operands)),
            walks.pack(self.terms, capacity, len(self._operands)),
            structure(self.teams),
            np.float32(divisor),
            np.int32(self._op.accumulate),
        )


def _largest_input(operands: Sequence[Shaped]) -> int:
    inputs = [n for n, operand in enumerate(operands) if n and isinstance(operand, Tensor)]
    return max(inputs, key=lambda n: math.prod(operands[n].shape), default=0)


@dataclass(frozen=True)
class ExpressionCode:
    """An expression in CUDA C.

    `operands` are the tensors and positions whose offsets it reads, after the output's.
    `parameters` are the tensors and constants that the kernel takes.
    """

    definitions: str
    operands: tuple[Shaped, ...]
    parameters: tuple[Tensor | Constant, ...]


def _generate(expression: Expr) -> ExpressionCode:
    operands: dict[Shaped, int] = {}
    parameters: list[Tensor | Constant] = []
    declarations: list[str] = []

    def emit(node: Expr) -> str:
        if isinstance(node, Apply):
            return f"function::{node.function.name.lower()}({', '.join(map(emit, node.operands))})"
        if isinstance(node, Constant):
            name = f"constant{len(parameters)}"
            declare(f"float {name}", node)
            return name
        assert isinstance(node, Shaped)
        is_new = node not in operands
        number = operands.setdefault(node, len(operands) + 1)
        if not isinstance(node, Tensor):
            return f"float(at[{number}])"
        if is_new:
            declare(f"const {c_type(node)}* tensor{number}", node)
        return f"float(tensor{number}[at[{number}]])"

    def declare(declaration: str, leaf: Tensor | Constant) -> None:
        declarations.append(f"{declaration},")
        parameters.append(leaf)

    value = emit(expression)
    definitions = (
        f"#define LEAVES {' '.join(declarations)}\n"
        f"#define VALUE(at) {value}\n"
        f"#define OPERANDS {len(operands) + 1}\n"
    )
    return ExpressionCode(definitions, tuple(operands), tuple(parameters))


_TURNS = 8
_TILE = THREADS * _TURNS
_LINE = 32
"""A tile that is cut from a longer side spans whole multiples of this, to fill its cache lines."""


def _prepare_transposition(gpu: Gpu, op: Map) -> Placer | None:
    """None unless the map copies, or adds to its output, a stack of transposed matrices.

    Such maps change the layout of images and of weights, and add up a weight's gradient.
    """
    match op.expression:
        case Tensor() as source:
            addends: list[Tensor] = []
        case Apply(Function.ADD, (first, Tensor() as source)) if first == op.out:
            addends = [op.out]
        case _:
            return None
    axes = in_memory_order(long_axes(op.out.shape, (op.out, source)), leader=0)
    if len(axes) not in (2, 3):
        return None
    rows, columns = axes[0].length, axes[1].length
    strides = [(1, columns), (rows, 1), (rows * columns,) * 2]
    if [axis.strides for axis in axes] != strides[: len(axes)]:
        return None
    height = _side(rows, max(2 * _LINE, _TILE // columns))
    width = _side(columns, _TILE // height)
    matrices = int(element_count(op.out.size)) // (rows * columns)
    macros = {"SOURCE": c_type(source), "OUT": c_type(op.out), "TURNS": _TURNS}
    return gpu.prepare_kernel(
        Kernel.of("transpose.cu", "transpose", **macros, **({"ADD": ""} if addends else {})),
        (matrices * blocks(rows, height) * blocks(columns, width),),
        *(source, *addends, op.out),
        *(
            structure([length, *divisor(tile), *divisor(blocks(length, tile))])
            for length, tile in ((rows, height), (columns, width))
        ),
    )


def _side(length: int, most: int) -> int:
    return length if length <= most else most // _LINE * _LINE
