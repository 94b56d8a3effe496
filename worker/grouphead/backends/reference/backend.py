"""The reference back end's table."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.typing import DTypeLike

from grouphead.backends.base import (
    Backend,
    Binder,
    Buffers,
    Device,
    HostArray,
    Launch,
    aligned_zeros,
)
from grouphead.backends.reference import (
    attention,
    convolution,
    dense,
    elementwise,
    indexing,
    normalization,
    pooling,
)
from grouphead.host.limits import memory_capacity
from grouphead.ir import ops

BINDERS: Mapping[type[ops.Op], Binder] = {
    ops.Map: elementwise.bind_map,
    ops.Reduce: elementwise.bind_reduce,
    ops.FusedLoop: elementwise.bind_loop,
    ops.LoopWithEpilogue: elementwise.bind_loop,
    ops.RowLoop: elementwise.bind_loop,
    ops.MatMul: dense.bind_matmul,
    ops.Scan: dense.bind_scan,
    ops.Uniform: dense.bind_uniform,
    ops.UpdateWeights: dense.bind_update,
    ops.ConvForward: convolution.bind_forward,
    ops.ConvBackwardData: convolution.bind_backward_data,
    ops.ConvBackwardWeights: convolution.bind_backward_weights,
    ops.PoolForward: pooling.bind_forward,
    ops.PoolBackward: pooling.bind_backward,
    ops.SoftmaxForward: normalization.bind_softmax,
    ops.AttentionForward: attention.bind_forward,
    ops.AttentionBackward: attention.bind_backward,
    ops.Normalize: normalization.bind_normalize,
    ops.NormalizeBackward: normalization.bind_normalize_backward,
    ops.Gather: indexing.bind_gather,
    ops.ScatterAdd: indexing.bind_scatter_add,
    ops.TopK: indexing.bind_top_k,
    ops.Load: indexing.bind_load,
    ops.RegionMax: indexing.bind_region_max,
    ops.RegionMaxBackward: indexing.bind_region_max_backward,
    ops.LrnForward: normalization.bind_lrn_forward,
    ops.LrnBackward: normalization.bind_lrn_backward,
}


class ReferenceBackend(Backend):
    """NumPy on the host, in float32 or, for gradient checks, float64."""

    def __init__(self, dtype: DTypeLike = np.float32) -> None:
        self.device = Device("reference")
        self.dtype = np.dtype(dtype)
        self.xp = np
        self.binders = BINDERS
        self.prefers_channels_last = False

    def bind(self, op: ops.Op, memory: Buffers) -> Launch:
        # As on a GPU, an overflow gives an infinity and no warning; the solver looks for those.
        return np.errstate(all="ignore")(super().bind(op, memory))

    def combine(self, launches: Sequence[Launch]) -> Launch:
        return np.errstate(all="ignore")(super().combine(launches))

    def activate(self) -> AbstractContextManager[object]:
        return nullcontext()

    def capacity(self) -> int:
        return memory_capacity()

    def allocate(self, size: int, dtype: DTypeLike | None = None) -> HostArray:
        return aligned_zeros(size, self.dtype if dtype is None else np.dtype(dtype))

    def upload(self, buffer: HostArray, values: HostArray) -> None:
        np.copyto(buffer, values)

    def download_later(self, buffer: HostArray) -> Callable[[], HostArray]:
        values = buffer.copy()
        return lambda: values
