"""The CUDA back end's table, and the device that its users see."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from grouphead.backends.base import (
    Array,
    Backend,
    Buffers,
    Device,
    HostArray,
    Launch,
    Numerics,
    Placer,
    Staged,
)
from grouphead.backends.cuda.binders import (
    attention,
    convolution,
    dense,
    elementwise,
    indexing,
    loops,
    normalization,
    pooling,
    rows,
)
from grouphead.backends.cuda.cudnn.plans import ConvProblem, ExecutionPlan
from grouphead.backends.cuda.gpu import Gpu
from grouphead.backends.cuda.graphs import Replay
from grouphead.backends.cuda.input.staging import Staging
from grouphead.backends.cuda.input.unpacking import Unpacker
from grouphead.ir import ops

_BINDERS: Mapping[type[ops.Op], Callable[[Gpu, Any, Buffers], Launch]] = {
    ops.Map: elementwise.bind_map,
    ops.Reduce: elementwise.bind_reduce,
    ops.FusedLoop: loops.bind_loop,
    ops.LoopWithEpilogue: loops.bind_loop,
    ops.RowLoop: rows.bind_rows,
    ops.MatMul: dense.bind_matmul,
    ops.Scan: dense.bind_scan,
    ops.Uniform: dense.bind_uniform,
    ops.UpdateWeights: dense.bind_update,
    ops.ConvForward: convolution.bind_forward,
    ops.ConvBackwardData: convolution.bind_backward_data,
    ops.ConvBackwardWeights: convolution.bind_backward_weights,
    ops.PoolForward: pooling.bind_forward,
    ops.PoolBackward: pooling.bind_backward,
    ops.PooledMap: pooling.bind_pooled_map,
    ops.UnpooledLoop: loops.bind_loop,
    ops.SoftmaxForward: normalization.bind_softmax,
    ops.AttentionForward: attention.bind_attention,
    ops.AttentionBackward: attention.bind_attention,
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


class CudaDevice(Device):
    """A GPU's name, with the stream and the cuBLAS handle that a layer may use there."""

    _gpu: Gpu

    def __new__(cls, gpu: Gpu) -> Self:
        device = super().__new__(cls, gpu.context.name)
        device._gpu = gpu
        return device

    def __copy__(self) -> Self:
        return self

    @property
    def stream(self) -> Any:
        return self._gpu.context.stream

    @property
    def cublas_handle(self) -> int:
        # Each of CuPy's calls moves the handle to the stream that is current then.
        self._gpu.users_cublas.bind_to_stream()
        return self._gpu.users_cublas.handle


class CudaBackend(Backend):
    """CuPy's memory and streams, cuDNN, cuBLAS and our own kernels."""

    stores_integers = times_plans = True

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.device = CudaDevice(gpu)
        self.dtype = np.dtype(np.float32)
        self.xp = gpu.context.cupy
        self.binders = {op: partial(binder, gpu) for op, binder in _BINDERS.items()}
        self.prefers_channels_last = False

    def set_numerics(self, numerics: Numerics) -> None:
        super().set_numerics(numerics)
        self._gpu.numerics = numerics
        self.times_plans = not numerics.deterministic
        # Channels-last pays on tensor cores, which true float32 does not use. Without them,
        # cuDNN's plans for it ask for room to transpose the images and back.
        self.prefers_channels_last = numerics.tf32

    def prepare(self, op: ops.Op) -> Placer:
        if isinstance(binder := _BINDERS.get(type(op)), Staged):
            return binder.prepare(self._gpu, op)
        return super().prepare(op)

    @contextmanager
    def planning(self, timed: bool) -> Iterator[None]:
        outer, self._gpu.times_plans = self._gpu.times_plans, timed
        try:
            yield
        finally:
            self._gpu.times_plans = outer

    def combine(self, launches: Sequence[Launch]) -> Launch:
        if len(launches) < 2:
            return super().combine(launches)
        return Replay(self._gpu.context, launches)

    def activate(self) -> AbstractContextManager[object]:
        return self._gpu.context.activate()

    def user_code(self) -> AbstractContextManager[object]:
        return self._gpu.context.user_code()

    def capacity(self) -> int:
        return self._gpu.context.capacity()

    def workspace_bytes(self, program: Iterable[ops.Op]) -> int:
        program = list(program)
        needs = (convolution.fixed_workspace, attention.attention_workspace)
        return sum(need(self._gpu, program) for need in needs)

    def set_aside(self, size: int) -> None:
        self._gpu.cudnn.workspace.set_aside = size

    def convolution_plans(self) -> dict[ConvProblem, ExecutionPlan | None]:
        """What cuDNN has lately been asked for, with None where our slower kernel runs."""
        with self.activate():
            return dict(self._gpu.cudnn.plans)

    def allocate(self, size: int, dtype: DTypeLike | None = None) -> Array:
        buffer = self._gpu.context.empty(size, self.dtype if dtype is None else dtype)
        buffer.fill(0)
        return buffer

    def upload(self, buffer: Array, values: HostArray) -> None:
        self._gpu.transfers.upload(buffer, values)

    def download_later(self, buffer: Array) -> Callable[[], HostArray]:
        return self._gpu.transfers.download_later(buffer)

    @cached_property
    def unpacker(self) -> Unpacker:
        """One that leaves values as they are."""
        return Unpacker(self._gpu)

    def staging(self, depth: int) -> Staging:
        return Staging(self._gpu, depth)
