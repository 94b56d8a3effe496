"""Gather and ScatterAdd, each as one pass over its rows, through the skeleton in lookup.ll."""

import functools
from string import Template

import numpy as np

from grouphead.backends.base import Buffers, Launch, view
from grouphead.backends.cpu.jit import OpenMpPool, compile_kernel, read_skeleton
from grouphead.backends.cpu.library import UnsupportedError
from grouphead.ir.ops import Gather, ScatterAdd

_FEWEST_ELEMENTS = 1 << 12
"""Below this NumPy is nearly as quick, and has nothing to compile."""

_COPY = """
  %{loop}.value = load {type}, ptr %{loop}.whole, align 4
  store {type} %{loop}.value, ptr %{loop}.part, align 4
"""
_ADD = """
  %{loop}.before = load {type}, ptr %{loop}.whole, align 4
  %{loop}.term = load {type}, ptr %{loop}.part, align 4
  %{loop}.sum = fadd {type} %{loop}.before, %{loop}.term
  store {type} %{loop}.sum, ptr %{loop}.whole, align 4
"""
_NAN = "store float 0x7FF8000000000000, ptr %missing.part"


def bind_lookup(threads: OpenMpPool, op: Gather | ScatterAdd, memory: Buffers) -> Launch:
    """One thread takes the rows in order, so a sum is the same whatever the number of threads."""
    table, rows = (op.x, op.y) if isinstance(op, Gather) else (op.y, op.x)
    if rows.size < _FEWEST_ELEMENTS:
        raise UnsupportedError("there are few rows")
    arrays = [view(tensor, memory) for tensor in (table, rows, op.indices)]
    addresses = [array.ctypes.data for array in arrays]
    arguments = np.array([*addresses, *table.shape, op.indices.size], np.int64)
    run = threads.bind(compile_kernel(_text(isinstance(op, Gather))), arguments, shared=False)

    def launch(_alive: object = arrays) -> None:
        run()

    return launch


@functools.cache
def _text(gathers: bool) -> str:
    step = _COPY if gathers else _ADD
    return Template(read_skeleton("lookup.ll")).substitute(
        vector=step.format(loop="vector", type="<16 x float>"),
        single=step.format(loop="single", type="float"),
        missing=_NAN if gathers else "",
    )
