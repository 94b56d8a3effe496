"""Random numbers, from a generator that is compiled into the loop that stores them."""

import functools
from string import Template

import numpy as np

from grouphead.backends.base import Buffers, Launch, view
from grouphead.backends.cpu.jit import OpenMpPool, compile_kernel, read_skeleton
from grouphead.backends.cpu.library import UnsupportedError
from grouphead.backends.cpu.vectors import VectorCode
from grouphead.ir.ops import Uniform

_FEWEST_ELEMENTS = 1 << 12
"""Below this NumPy is nearly as quick, and has nothing to compile."""

_ELEMENTS_PER_THREAD = 1 << 14

_PHILOX_MULTIPLIERS = (0xD2E7470EE14C6C93, 0xCA5A826395121157)
_PHILOX_INCREMENTS = (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)


def bind_uniform(threads: OpenMpPool, op: Uniform, memory: Buffers) -> Launch:
    if op.out.size < _FEWEST_ELEMENTS or op.at_least is not None:
        raise UnsupportedError("there are few numbers, or they make a mask")
    arrays = [view(tensor, memory) for tensor in (op.out, op.key)]
    addresses = [array.ctypes.data for array in arrays]
    arguments = np.array([0, *addresses, op.out.size, op.stream, op.joined], np.uint64)
    is_shared = threads.count > 1 and op.out.size >= 2 * _ELEMENTS_PER_THREAD
    run = threads.bind(compile_kernel(_text()), arguments, shared=is_shared)

    def launch(_alive: object = arrays) -> None:
        arguments[0] = 0
        run()

    return launch


@functools.cache
def _text() -> str:
    philox(code := VectorCode())
    skeleton = Template(read_skeleton("uniform.ll"))
    return skeleton.substitute(philox="\n".join(code.lines), share=_ELEMENTS_PER_THREAD // 8)


def philox(code: VectorCode) -> None:
    """Philox4x64-10 (Salmon and others, 2011), as numpy.random.Philox runs it.

    It makes `%words` of `%counter`, `%own.shard`, `%iteration`, `%seed` and `%stream`.
    """

    def halves(word: str, multiplier: int) -> tuple[str, str]:
        wide = code.emit(f"mul i128 {code.emit(f'zext i64 {word} to i128')}, {multiplier}")
        high = code.emit(f"lshr i128 {wide}, 64")
        return code.emit(f"trunc i128 {high} to i64"), code.emit(f"trunc i128 {wide} to i64")

    def mixed(first: str, second: str, third: str) -> str:
        return code.emit(f"xor i64 {first}, {code.emit(f'xor i64 {second}, {third}')}")

    a, b, c, d = "%counter", "0", "%own.shard", "%iteration"
    for number in range(10):
        keys = [
            code.emit(f"add i64 {key}, u0x{number * increment % 2**64:X}")
            for key, increment in zip(("%seed", "%stream"), _PHILOX_INCREMENTS, strict=True)
        ]
        (a_high, a_low), (c_high, c_low) = map(halves, (a, c), _PHILOX_MULTIPLIERS)
        a, b, c, d = mixed(c_high, b, keys[0]), c_low, mixed(a_high, d, keys[1]), a_low
    block = "poison"
    for lane, word in enumerate((a, b, c, d)):
        block = code.emit(f"insertelement <4 x i64> {block}, i64 {word}, i32 {lane}")
    code.lines.append(f"%words = bitcast <4 x i64> {block} to <8 x i32>")
