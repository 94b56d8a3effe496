"""Ops that choose elements by their position."""

import numpy as np

from grouphead.backends.base import Buffers, HostArray, Launch, in_order
from grouphead.backends.cuda.binders.elementwise import bind_map
from grouphead.backends.cuda.gpu import Gpu, locate, memory_of, pack_width
from grouphead.backends.cuda.launching import (
    THREADS,
    Kernel,
    ThreadTeams,
    blocks,
    divisor,
    element_count,
    structure,
)
from grouphead.ir import ops
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Tensor

_CHUNK = 32
"""The most rows that one thread adds up."""

_MOST_TILES = 256
"""One block goes through all the tiles' counts, and so many tiles already fill a card."""


def bind_gather(gpu: Gpu, op: ops.Gather, memory: Buffers) -> Launch:
    _, picks, inner = op.y.shape
    width = pack_width(inner, (op.x, op.y), memory)
    return gpu.bind_kernel(
        _lookup("gather", width),
        (blocks(op.y.size // width),),
        *(locate(tensor, memory) for tensor in (op.x, op.indices, op.y)),
        element_count(op.y.size // width),
        *(structure(divisor(length)) for length in (picks, inner // width)),
        np.uint32(op.x.shape[1]),
    )


def bind_scatter_add(gpu: Gpu, op: ops.ScatterAdd, memory: Buffers) -> Launch:
    """Sorts the picks, and adds up their runs in a tree. The work is linear in the picks."""
    x, indices, y = (locate(tensor, memory) for tensor in (op.x, op.indices, op.y))
    (outer, picks, inner), entries = op.x.shape, op.y.shape[1]
    element_count(op.x.size)
    width = pack_width(inner, (op.x, op.y), memory)
    rounds = blocks(picks, THREADS * _MOST_TILES)
    tiles, rest_size = blocks(picks, THREADS * rounds), outer * blocks(picks, _CHUNK) * inner
    counts, starts, ordered, spare, rest, next_rest = gpu.scratch(
        tiles * THREADS, tiles * THREADS, 2 * picks, 2 * picks, rest_size, rest_size
    )
    launches, unit = [], 1
    # An index that names no entry sorts as `entries`.
    while unit <= entries:
        sort_pass = structure([picks, entries, rounds, unit])
        launches += [
            gpu.bind_kernel(_lookup(name, width), (grid,), *arguments)
            for name, grid, *arguments in (
                ("count_digits", tiles, indices, ordered, counts, sort_pass),
                ("place_digits", 1, counts, starts, np.uint32(tiles)),
                ("sort_by_digit", tiles, indices, ordered, starts, spare, sort_pass),
            )
        ]
        ordered, spare, unit = spare, ordered, unit * THREADS
    while True:
        chunks = blocks(picks, _CHUNK)
        count = outer * chunks * inner // width
        launches.append(
            gpu.bind_kernel(
                _lookup("add_runs", width),
                (blocks(count),),
                *(x, ordered, y, rest, spare),
                np.uint32(count),
                *(structure(divisor(length)) for length in (chunks, inner // width)),
                *map(np.uint32, (picks, entries)),
            )
        )
        if chunks == 1:
            return in_order(launches)
        picks, x, rest, next_rest, ordered, spare = chunks, rest, next_rest, rest, spare, ordered


def _lookup(name: str, width: int) -> Kernel:
    return Kernel.of("lookup.cu", name, WIDTH=width, CHUNK=_CHUNK)


def bind_top_k(gpu: Gpu, op: ops.TopK, memory: Buffers) -> Launch:
    outer, entries, inner = op.x.shape
    teams = ThreadTeams.plan(outer * inner, entries, adjacent=inner == 1)
    return gpu.bind_kernel(
        Kernel("indexing.cu", "top_k"),
        (teams.blocks(outer * inner),),
        *(locate(tensor, memory) for tensor in (op.x, op.values, op.indices)),
        *map(np.uint32, (outer * inner, entries, inner, op.values.shape[1])),
        structure(teams),
    )


def bind_load(gpu: Gpu, op: ops.Load, memory: Buffers) -> Launch:
    table, placed = Tensor.new("table", op.out.shape), memory_of(op, memory)
    placed[table.storage] = gpu.context.empty(table.size)
    gpu.transfers.upload(placed[table.storage], np.frombuffer(op.table, np.float32))
    return bind_map(gpu, ops.Map(op.out, table), placed)


def bind_region_max(gpu: Gpu, op: ops.RegionMax, memory: Buffers) -> Launch:
    tensors = (op.x, op.images, op.rows, op.columns, op.y, op.choices)
    return gpu.bind_kernel(
        Kernel("regions.cu", "region_max"),
        (blocks(op.y.size),),
        *(locate(tensor, memory) for tensor in tensors),
        element_count(op.y.size),
        _region_sizes(op.x.shape, op.y.shape),
    )


def bind_region_max_backward(gpu: Gpu, op: ops.RegionMaxBackward, memory: Buffers) -> Launch:
    tensors = (op.dy, op.images, op.rows, op.columns, op.choices, op.dx)
    return gpu.bind_kernel(
        Kernel("regions.cu", "region_max_backward"),
        (blocks(op.dx.size),),
        *(locate(tensor, memory) for tensor in tensors),
        element_count(op.dx.size),
        _region_sizes(op.dx.shape, op.dy.shape),
    )


def _region_sizes(x: Shape, y: Shape) -> HostArray:
    return structure([*(word for n in (*x[1:], *y[2:]) for word in divisor(n)), x[0], y[0]])
