"""Maps and sums: by the quickest kernel that they fit."""

from grouphead.backends.axes import in_memory_order, long_axes
from grouphead.backends.base import Placer, Staged
from grouphead.backends.cuda.binders.loops import bind_loop
from grouphead.backends.cuda.gpu import Gpu
from grouphead.backends.cuda.launching import (
    THREADS,
    Kernel,
    blocks,
    c_type,
    divisor,
    element_count,
    structure,
)
from grouphead.ir import ops
from grouphead.ir.expressions import Apply, Function
from grouphead.ir.frames import frame_of
from grouphead.ir.ops import Map
from grouphead.ir.tensors import Tensor


@Staged
def bind_map(gpu: Gpu, op: ops.Map) -> Placer:
    transposition = None if frame_of([op]) else _prepare_transposition(gpu, op)
    return transposition or bind_loop.prepare(gpu, ops.FusedLoop((op,)))


@Staged
def bind_reduce(gpu: Gpu, op: ops.Reduce) -> Placer:
    return bind_loop.prepare(gpu, ops.FusedLoop((op,)))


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
