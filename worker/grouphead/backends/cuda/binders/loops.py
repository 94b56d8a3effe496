"""Maps and sums over one frame, each group of them as one generated kernel."""

import math
from collections.abc import Sequence
from dataclasses import replace

from grouphead.backends.base import Buffers, Placer, Staged, place_in_order
from grouphead.backends.cuda.binders.loop_code import LoopCode
from grouphead.backends.cuda.binders.strided import prepare_strided
from grouphead.backends.cuda.binders.walks import pack_windows
from grouphead.backends.cuda.gpu import Gpu, for_each_alignment, locate, memory_of, pack_width
from grouphead.backends.cuda.launching import (
    THREADS,
    Kernel,
    ThreadTeams,
    blocks,
    divisor,
    element_count,
    power_of_two,
    structure,
)
from grouphead.ir.frames import LoopFrame, frame_of
from grouphead.ir.ops import FusedLoop, Map, PoolBackward, Reduce, UnpooledLoop
from grouphead.ir.tensors import Tensor

_REGISTERS_HELD = 80
_REGISTERS_LOADING = 32
_REGISTERS_FOR_BOTH = 88
"""For a thread's channels, and for its reads under way. Two such blocks fit on a processor."""

_MOST_TURNS = 4

_COLUMNS_SUMMED = 16
_COLUMNS_MAPPED = 32
"""Side by side in a block. With fewer, there are fewer partial sums to write and to read again."""

_WIDE_BLOCKS = 2
_NARROW_BLOCKS = 8
"""For each processor. A thread with many channels takes long to start, and should do much."""


_BYTE = 8


@Staged
def bind_loop(gpu: Gpu, op: FusedLoop | UnpooledLoop) -> Placer:
    if isinstance(op, FusedLoop) and frame_of(op.body) is None:
        return prepare_strided(gpu, op.members)
    return for_each_alignment(op, lambda memory: _prepare_loop(gpu, op, memory))


def _prepare_loop(gpu: Gpu, op: FusedLoop | UnpooledLoop, example: Buffers) -> Placer:
    loop, pool = (op.loop, op.pool) if isinstance(op, UnpooledLoop) else (op, None)
    members = loop.body
    frame = frame_of(members)
    assert frame is not None
    temporaries, later = {}, []

    def by_channel(member: Map | Reduce) -> Map | Reduce:
        """The kernel sums each channel apart, so a sum of everything takes a second launch."""
        if isinstance(member, Map) or member.out.size == frame.channels:
            return member
        sums = Tensor.new("sums by channel", (frame.channels,))
        temporaries[sums.storage] = gpu.context.empty(sums.size)
        later.append(FusedLoop((replace(member, out=member.out.reshape(), expression=sums),)))
        return Reduce(sums, member.expression)

    epilogue = loop.members[len(members) :]
    first = _prepare(gpu, frame, [*map(by_channel, members)], epilogue, pool, example)
    if first is None:
        if len(loop.members) == 1:
            raise ValueError(f"{op} cannot write its bits in whole bytes")
        return place_in_order([bind_loop.prepare(gpu, FusedLoop((each,))) for each in loop.members])
    if not later:
        return first
    place = place_in_order([first, *(bind_loop.prepare(gpu, each) for each in later)])
    return lambda memory: place(memory_of(op, memory) | temporaries)


def widest_pack(run: int, tensors: Sequence[Tensor], memory: Buffers) -> int:
    """The reals decide, since integers are few bytes and always aligned."""
    reals = [tensor for tensor in tensors if not tensor.storage.is_integer]
    return pack_width(run, reals, memory) if reals else math.gcd(run, _BYTE)


def _prepare(
    gpu: Gpu,
    frame: LoopFrame,
    members: Sequence[Map | Reduce],
    epilogue: Sequence[Map | Reduce],
    pool: PoolBackward | None,
    memory: Buffers,
) -> Placer | None:
    """None if a member writes bits, and a thread cannot take a whole byte's elements."""
    element_count(frame.size)
    code = LoopCode(frame, members, epilogue, pool)
    along_channels = frame.inner == 1 and frame.channels > 1
    packed = [
        pool.dy if pool and tensor == pool.dx else tensor
        for member in members
        for name, tensor in member.operands()
        if frame.role(tensor) == "full"
        or (along_channels and frame.role(tensor) == "channel" and name != "out")
    ]
    length = frame.channels if along_channels else frame.inner
    width = widest_pack(math.gcd(length, pool.dx.shape[1]) if pool else length, packed, memory)
    writes_bits = any(member.out.storage.bits == 1 for member in members)
    if writes_bits:
        # Eight float32 numbers take two accesses. Each must be aligned.
        if length % _BYTE or any(locate(each, memory).data.ptr % 16 for each in packed):
            return None
        width = _BYTE
    while along_channels and width > 1 and width * code.held > _REGISTERS_HELD:
        if writes_bits:
            return None
        width //= 2
    lanes, run = (width, 1) if along_channels else (1, frame.inner // width)
    columns, terms = frame.channels // lanes, frame.outer * run
    spare = min(_REGISTERS_LOADING, _REGISTERS_FOR_BOTH - lanes * code.held)
    turns = max(1, min(_MOST_TURNS, spare // max(code.loading(width), 1)))

    size = min(power_of_two(blocks(terms, turns)), THREADS)
    if along_channels:
        abreast = _COLUMNS_SUMMED if code.sums and lanes > 1 else _COLUMNS_MAPPED
        # Each of a block's channels needs a thread to finish its sums.
        size = min(max(size, lanes), THREADS // min(power_of_two(columns), abreast))
    teams = ThreadTeams(size, adjacent=not along_channels)
    most = gpu.processors * (_WIDE_BLOCKS if lanes >= 4 else _NARROW_BLOCKS)
    parts = max(1, min(most // teams.blocks(columns), blocks(terms, size * turns)))

    shared = parts > 1 and code.sums > 0
    kernel = Kernel.of(
        "fused_loop.cu", "fused_loop", code.definitions, WIDTH=width, LANES=lanes, TURNS=turns
    )
    return gpu.prepare_kernel(
        kernel.including("windows.cuh") if pool else kernel,
        (teams.blocks(columns), parts),
        *code.parameters,
        *([pack_windows(pool, width)] if pool else []),
        *gpu.scratch(shared * parts * code.sums * frame.channels),
        gpu.tickets(shared * teams.blocks(columns)),
        structure([columns, terms, *divisor(run)]),
        structure(teams),
    )
