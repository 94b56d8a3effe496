"""cuBLAS through ctypes. CuPy's own binding refuses to run while a stream is captured."""

import ctypes
import weakref
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import NamedTuple

from grouphead.backends.base import Array, Launch
from grouphead.backends.cuda.context import Context
from grouphead.errors import DeviceError

OP_N, OP_T = 0, 1
STATUS_ALLOC_FAILED = 3
COMPUTE_32F, COMPUTE_32F_FAST_TF32 = 68, 77
GEMM_DEFAULT = -1
MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
R_32F, R_16BF = 0, 14

_MATRIX = (c_void_p, c_int, c_int)
_STRIDED = (*_MATRIX, c_longlong)
_FACTOR = POINTER(c_float)
_SHAPE = (c_void_p, *[c_int] * 5)

PROTOTYPES = {
    "cublasCreate_v2": (c_int, [POINTER(c_void_p)]),
    "cublasDestroy_v2": (c_int, [c_void_p]),
    "cublasGetStatusName": (c_char_p, [c_int]),
    "cublasSetMathMode": (c_int, [c_void_p, c_int]),
    "cublasSetStream_v2": (c_int, [c_void_p, c_void_p]),
    "cublasSetWorkspace_v2": (c_int, [c_void_p, c_void_p, c_size_t]),
    "cublasGemmEx": (
        c_int,
        [*_SHAPE, _FACTOR, *_MATRIX, *_MATRIX, _FACTOR, *_MATRIX, c_int, c_int],
    ),
    "cublasGemmBatchedEx": (
        c_int,
        [*_SHAPE, _FACTOR, *_MATRIX, *_MATRIX, _FACTOR, *_MATRIX, c_int, c_int, c_int],
    ),
    "cublasGemmStridedBatchedEx": (
        c_int,
        [*_SHAPE, _FACTOR, *_STRIDED, *_STRIDED, _FACTOR, *_STRIDED, c_int, c_int, c_int],
    ),
}
"""Each function's result and arguments."""


class Matrix(NamedTuple):
    """The first matrix of a batch, stored row by row or, if `transposed`, column by column.

    A buffer of two-byte elements holds bfloat16. The other matrices follow at a `stride`, or are
    wherever `table`, an array of addresses on the device, says.
    """

    buffer: Array
    rows: int
    columns: int
    transposed: bool
    pitch: int
    stride: int | None = None
    table: Array = None

    @property
    def operation(self) -> int:
        return OP_T if self.transposed else OP_N

    @property
    def arguments(self) -> tuple[int, ...]:
        kind = R_16BF if self.buffer.itemsize == 2 else R_32F
        start = (self.buffer if self.table is None else self.table).data.ptr
        return start, kind, self.pitch, *(() if self.stride is None else (self.stride,))


class Cublas:
    """One handle, on the context's device and stream."""

    def __init__(self, path: str, context: Context) -> None:
        self._context = context
        self._library = ctypes.CDLL(path)
        for name, (result, arguments) in PROTOTYPES.items():
            function = getattr(self._library, name)
            function.restype, function.argtypes = result, arguments
        handle = c_void_p()
        with context.on_device():
            self._call("cublasCreate_v2", byref(handle))
            # Otherwise the parts of a long sum may be added up in the output's type.
            self._call("cublasSetMathMode", handle, MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
        self.handle = handle.value or 0
        weakref.finalize(self, _destroy, self._library, context, self.handle).atexit = False
        self.bind_to_stream()

    def bind_to_stream(self) -> None:
        with self._context.on_device():
            self._call("cublasSetStream_v2", self.handle, self._context.stream.ptr)

    def reserve_workspace(self, size: int) -> None:
        """Gives the handle `size` bytes, so that it never allocates. Binding it undoes this."""
        self._workspace = self._context.empty(size, "uint8")
        self._call("cublasSetWorkspace_v2", self.handle, self._workspace.data.ptr, size)

    def bind_product(
        self, out: Matrix, a: Matrix, b: Matrix, accumulate: bool, *, tf32: bool, count: int = 1
    ) -> Launch:
        """Sums are float32. With `tf32`, float32 operands may be rounded for the tensor cores."""
        compute = COMPUTE_32F_FAST_TF32 if tf32 and a.buffer.itemsize == 4 else COMPUTE_32F
        alpha, beta = c_float(1), c_float(accumulate)
        # cuBLAS reads columns where we store rows, so it is asked for the transpose, b' a'.
        shape = (b.operation, a.operation, out.columns, out.rows, a.columns)
        function, batch = "cublasGemmEx", [count] * (count > 1)
        if batch:
            function = "cublasGemmStridedBatchedEx" if out.table is None else "cublasGemmBatchedEx"
        return lambda: self._call(
            function,
            self.handle,
            *shape,
            byref(alpha),
            *b.arguments,
            *a.arguments,
            byref(beta),
            *out.arguments,
            *batch,
            compute,
            GEMM_DEFAULT,
        )

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = self._library.cublasGetStatusName(status).decode()
            trouble = "is out of memory" if status == STATUS_ALLOC_FAILED else "failed"
            raise DeviceError(f'device "{self._context.name}" {trouble}: {function} gave {name}')


def _destroy(library: ctypes.CDLL, context: Context, handle: int) -> None:
    with context.on_device():
        library.cublasDestroy_v2(handle)
