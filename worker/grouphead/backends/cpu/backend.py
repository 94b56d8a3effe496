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

from grouphead.backends.base import Buffers, Device, Launch, Placer, Staged, place_in_order
from grouphead.backends.cpu import (
    convolution,
    library,
    normalization,
    pooling,
    products,
)
from grouphead.backends.cpu.attention import bind_attention
from grouphead.backends.cpu.depthwise import bind_weights_gradient
from grouphead.backends.cpu.engine import Engine
from grouphead.backends.cpu.jit import OpenMpPool
from grouphead.backends.cpu.lookup import bind_lookup
from grouphead.backends.cpu.loops import bind_update, prepare_loop
from grouphead.backends.cpu.rows import bind_rows
from grouphead.backends.cpu.uniform import bind_uniform
from grouphead.backends.reference.backend import BINDERS, ReferenceBackend
from grouphead.errors import DeviceError
from grouphead.ir import ops


@Staged
def _bind_loop(threads: OpenMpPool, op: ops.Map | ops.Reduce | ops.FusedLoop) -> Placer:
    return prepare_loop(threads, op.members if isinstance(op, ops.FusedLoop) else [op])


GENERATED_BINDERS: Mapping[type[ops.Op], Callable[[OpenMpPool, Any, Buffers], Launch]] = {
    ops.Map: _bind_loop,
    ops.Reduce: _bind_loop,
    ops.FusedLoop: _bind_loop,
    ops.RowLoop: bind_rows,
    ops.UpdateWeights: bind_update,
    ops.Uniform: bind_uniform,
    ops.ConvBackwardWeights: bind_weights_gradient,
    ops.Gather: bind_lookup,
    ops.ScatterAdd: bind_lookup,
    ops.AttentionForward: bind_attention,
    ops.AttentionBackward: bind_attention,
}

ONEDNN_BINDERS: Mapping[type[ops.Op], Callable[[Engine, Any, Buffers], Launch]] = {
    ops.Map: convolution.bind_reorder,
    ops.MatMul: products.bind_matmul,
    ops.Scan: products.bind_scan,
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
        choices: dict[type[ops.Op], list[tuple[Any, object]]] = {kind: [] for kind in BINDERS}
        for kind, generated in GENERATED_BINDERS.items():
            choices[kind].append((generated, threads))
        if onednn is not None:
            engine = Engine(onednn)
            for kind, binder in ONEDNN_BINDERS.items():
                choices[kind].append((binder, engine))
        self.binders = {kind: partial(_bind, choices) for kind in choices}
        self._choices = choices

    def prepare(self, op: ops.Op) -> Placer:
        return _prepare(self._choices, op) if type(op) in self._choices else super().prepare(op)


_Choices = Mapping[type[ops.Op], Sequence[tuple[Callable[[Any, Any, Buffers], Launch], object]]]
"""For each op, its binders, each with its first argument."""


def _bind(choices: _Choices, op: ops.Op, memory: Buffers) -> Launch:
    return _prepare(choices, op)(memory)


def _prepare(choices: _Choices, op: ops.Op, first: int = 0) -> Placer:
    for number, (binder, context) in enumerate(choices[type(op)][first:], first):
        if not isinstance(binder, Staged):
            return partial(_try, partial(binder, context, op), choices, op, number + 1)
        with suppress(library.UnsupportedError), np.errstate(over="ignore"):
            return binder.prepare(context, op)
    if isinstance(op, ops.Loop):
        return place_in_order([_prepare(choices, member) for member in op.members])
    numpys = BINDERS[type(op)]
    return numpys.prepare(op) if isinstance(numpys, Staged) else partial(numpys, op)


def _try(place: Placer, choices: _Choices, op: ops.Op, after: int, memory: Buffers) -> Launch:
    """A binder of one stage refuses an op only when it is given the buffers."""
    with suppress(library.UnsupportedError), np.errstate(over="ignore"):
        return place(memory)
    return _prepare(choices, op, after)(memory)


@functools.cache
def _load_once() -> ctypes.CDLL | None:
    try:
        return library.load()
    except DeviceError as error:
        logging.getLogger("grouphead").warning("Using NumPy, which is slower: %s", error)
        return None
