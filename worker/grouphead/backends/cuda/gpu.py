"""All that the binders share on one GPU."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from grouphead.backends.base import Array, Buffers, Launch, Numerics, Placer, aligned, buffer_of
from grouphead.backends.cuda.context import Context
from grouphead.backends.cuda.cublas import Cublas
from grouphead.backends.cuda.cudnn.handle import Cudnn
from grouphead.backends.cuda.launching import THREADS, Kernel
from grouphead.backends.cuda.libraries import Libraries
from grouphead.backends.cuda.transfers import Transfers
from grouphead.errors import DeviceError
from grouphead.ir.expressions import Constant
from grouphead.ir.ops import Op
from grouphead.ir.tensors import Storage, Tensor

_CUBLAS_WORKSPACE = 32 << 20
"""The bytes that NVIDIA recommends for Hopper, the most for any card."""

_WIDEST_ACCESS = 16


class Gpu:
    """A context, with the handles and the scratch memory that its stream uses.

    Handles take time and memory, so each is made when first needed.
    """

    def __init__(self, libraries: Libraries, index: int) -> None:
        self.context = Context(libraries.cupy, index)
        self.transfers = Transfers(self.context)
        self.numerics = Numerics()
        self.times_plans = True
        self._libraries = libraries
        self._kernels: dict[Kernel, Any] = {}
        with self.context.on_device():
            self._scratch = self._tickets = self.context.empty(0)
            card = libraries.cupy.cuda.runtime.getDeviceProperties(index)
        self.processors: int = card["multiProcessorCount"]

    @cached_property
    def cublas(self) -> Cublas:
        cublas = Cublas(self._libraries.cublas_path, self.context)
        cublas.reserve_workspace(_CUBLAS_WORKSPACE)
        return cublas

    @cached_property
    def users_cublas(self) -> Cublas:
        """A second handle, so that no mode that a user sets reaches the engine's products."""
        return Cublas(self._libraries.cublas_path, self.context)

    @cached_property
    def cudnn(self) -> Cudnn:
        return Cudnn(self._libraries.cudnn, self.context)

    def scratch(self, *sizes: int) -> list[Array]:
        """Disjoint, aligned buffers in the memory that all launches share, one at a time.

        Launches keep the memory that they were bound to. It at least doubles when it grows, so
        all the old ones together are smaller than the last.
        """
        bounds = [0, *accumulate(aligned(max(size, 1)) for size in sizes)]
        if self._scratch.size < bounds[-1]:
            self._scratch = self.context.empty(max(bounds[-1], 2 * self._scratch.size))
        return [self._scratch[start:stop] for start, stop in pairwise(bounds)]

    def tickets(self, count: int) -> Array:
        """Counters that are zero, and that each launch leaves so."""
        if self._tickets.size <= count:
            self._tickets = self.context.empty(aligned(2 * count + 1), np.uint32)
            self._tickets.fill(0)
        return self._tickets[: count + 1]

    def bind_kernel(self, kernel: Kernel, grid: tuple[int, ...], *arguments: object) -> Launch:
        """Each argument is a buffer, or a NumPy value of exactly its parameter's type."""
        return partial(self._compiled(kernel), grid, (THREADS,), arguments)

    def prepare_kernel(self, kernel: Kernel, grid: tuple[int, ...], *arguments: object) -> Placer:
        """As `bind_kernel`, but an argument may also be a tensor or a constant."""
        function, block = self._compiled(kernel), (THREADS,)
        # A constant beyond float32's range is an infinity, as on the other back ends.
        with np.errstate(over="ignore"):
            fixed = [np.float32(x.value) if isinstance(x, Constant) else x for x in arguments]
        tensors = [(n, locator(x)) for n, x in enumerate(fixed) if isinstance(x, Tensor)]

        def place(memory: Buffers) -> Launch:
            placed = fixed.copy()
            for n, find in tensors:
                placed[n] = find(memory)
            return partial(function, grid, block, tuple(placed))

        return place

    def _compiled(self, kernel: Kernel) -> Any:
        """No source holds a length or a constant, so new shapes bring no new kernels."""
        if (function := self._kernels.get(kernel)) is None:
            cupy = self.context.cupy
            function = cupy.RawKernel(kernel.source, kernel.name)
            try:
                function.compile()
            except cupy.cuda.compiler.CompileException as error:
                raise DeviceError(
                    f'NVRTC cannot compile the kernel "{kernel.name}" for device '
                    f'"{self.context.name}": {error}'
                ) from error
            self._kernels[kernel] = function
        return function


def locate(tensor: Tensor, memory: Buffers) -> Array:
    """The buffer from the tensor's first element to its highest, with bfloat16 as uint16.

    A kernel would not notice an overrun.
    """
    return locator(tensor)(memory)


def locator(tensor: Tensor) -> Callable[[Buffers], Array]:
    """`locate`, for one tensor and any memory."""
    storage = tensor.storage
    if storage.is_integer:
        nbytes = storage.nbytes
        return lambda memory: buffer_of(tensor, memory).view(np.uint8)[:nbytes]
    start = lowest = highest = tensor.offset
    for length, stride in zip(tensor.shape, tensor.strides, strict=True):
        if stride < 0:
            lowest += (length - 1) * stride
        else:
            highest += (length - 1) * stride
    is_bfloat16 = storage.is_bfloat16

    def find(memory: Buffers) -> Array:
        buffer = buffer_of(tensor, memory)
        if is_bfloat16:
            buffer = buffer.view(np.uint16)
        size = buffer.size
        if lowest < 0 or highest >= size:
            raise ValueError(f"{tensor} overruns its buffer of {size} elements")
        return buffer[start : highest + 1] if start or highest + 1 < size else buffer

    return find


def for_each_alignment(op: Op, prepare: Callable[[Buffers], Placer]) -> Placer:
    """For planning that looks at nothing of the op's buffers but how they are aligned."""
    tensors = {tensor.storage: tensor for _, tensor in op.operands()}.values()
    known: dict[tuple[int, ...], Placer] = {}

    def place(memory: Buffers) -> Launch:
        key = tuple([buffer_of(each, memory).data.ptr % _WIDEST_ACCESS for each in tensors])
        if key not in known:
            known[key] = prepare(memory)
        return known[key](memory)

    return place


def arguments_for(leaves: Iterable[Tensor | Constant], memory: Buffers) -> list[object]:
    # A constant beyond float32's range is an infinity, as on the other back ends.
    with np.errstate(over="ignore"):
        return [
            locate(leaf, memory) if isinstance(leaf, Tensor) else np.float32(leaf.value)
            for leaf in leaves
        ]


def pack_width(run: int, tensors: Sequence[Tensor], memory: Buffers) -> int:
    """How many of each tensor's elements a thread can move at once, in runs of this length."""
    width = _WIDEST_ACCESS // min(tensor.storage.itemsize for tensor in tensors)
    for tensor in tensors:
        start = buffer_of(tensor, memory).data.ptr + tensor.offset * tensor.storage.itemsize
        if misalignment := start % _WIDEST_ACCESS:
            width = math.gcd(width, misalignment // tensor.storage.itemsize)
    return math.gcd(width, run)


def memory_of(op: Op, memory: Buffers) -> dict[Storage, Array]:
    """The op's own buffers, in a table to which a binder may add its temporaries."""
    return {tensor.storage: memory[tensor.storage] for _, tensor in op.operands()}
