"""The CPU back end's table. Each op goes to the first binder that takes it; NumPy's takes all."""

import ctypes
import functools
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from grouphead.backends.base import Binder, Buffers, Device, Launch, in_order
from grouphead.backends.cpu import (
    convolution,
    library,
    normalization,
    pooling,
    products,
)
from grouphead.backends.cpu.codegen import OpenMpPool
from grouphead.backends.cpu.engine import Engine
from grouphead.backends.cpu.lookup import bind_lookup
from grouphead.backends.cpu.loops import bind_loop, bind_update
from grouphead.backends.reference.backend import BINDERS, ReferenceBackend
from grouphead.errors import DeviceError
from grouphead.ir import ops

GENERATED_BINDERS: Mapping[type[ops.Op], Callable[[OpenMpPool, Any, Buffers], Launch]] = {
    ops.Map: lambda threads, op, memory: bind_loop(threads, [op], memory),
    ops.Reduce: lambda threads, op, memory: bind_loop(threads, [op], memory),
    ops.FusedLoop: lambda threads, op, memory: bind_loop(threads, op.members, memory),
    ops.UpdateWeights: bind_update,
    ops.Gather: bind_lookup,
    ops.ScatterAdd: bind_lookup,
}

ONEDNN_BINDERS: Mapping[type[ops.Op], Callable[[Engine, Any, Buffers], Launch]] = {
    ops.Map: convolution.bind_reorder,
    ops.MatMul: products.bind_matmul,
    ops.ConvForward: convolution.bind_forward,
    ops.ConvBackwardData: convolution.bind_backward_data,
    ops.ConvBackwardWeights: convolution.bind_backward_weights,
    ops.PoolForward: pooling.bind_forward,
    ops.PoolBackward: pooling.bind_backward,
    ops.SoftmaxForward: normalization.bind_softmax,
    ops.Normalize: normalization.bind_normalize,
    ops.NormalizeBackward: normalization.bind_normalize_backward,
    ops.LrnForward: normalization.bind_lrn_forward,
    ops.LrnBackward: normalization.bind_lrn_backward,
}

_loading = threading.Lock()


class CpuBackend(ReferenceBackend):
    """float32 on the host, on as many threads as OMP_NUM_THREADS says."""

    def __init__(self) -> None:
        super().__init__()
        self.device = Device("cpu")
        with _loading:
            onednn = _load_once()
        self.prefers_channels_last = onednn is not None
        threads = OpenMpPool(onednn)
        choices: dict[type[ops.Op], list[Binder]] = {kind: [] for kind in BINDERS}
        for kind, generated in GENERATED_BINDERS.items():
            choices[kind].append(partial(generated, threads))
        if onednn is not None:
            engine = Engine(onednn)
            for kind, binder in ONEDNN_BINDERS.items():
                choices[kind].append(partial(binder, engine))
        self.binders = {kind: partial(_bind, choices) for kind in choices}


def _bind(choices: Mapping[type[ops.Op], Sequence[Binder]], op: ops.Op, memory: Buffers) -> Launch:
    for binder in choices[type(op)]:
        with suppress(library.UnsupportedError), np.errstate(over="ignore"):
            return binder(op, memory)
    if isinstance(op, ops.FusedLoop):
        return in_order([_bind(choices, member, memory) for member in op.members])
    return BINDERS[type(op)](op, memory)


@functools.cache
def _load_once() -> ctypes.CDLL | None:
    try:
        return library.load()
    except DeviceError as error:
        logging.getLogger("grouphead").warning("Using NumPy, which is slower: %s", error)
        return None
