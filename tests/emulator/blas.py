"""cuBLAS, computed from the pointers and leading dimensions that it is given."""

import ctypes
import functools
import itertools
from ctypes import POINTER, c_int, c_longlong, c_size_t, c_void_p

import numpy as np

from tests.emulator import memory, queues, rounding
from tests.emulator.building import NATIVE, build
from tests.emulator.machine import MisuseError, machine

_STATUS_INVALID_VALUE = 7
_TYPES = {0: np.float32, 14: np.uint16}
_COMPUTE_32F, _COMPUTE_TF32 = 68, 77
_WIDE_REDUCTIONS = 16
# The types of A, B and C, and of the computation.
_COMBINATIONS = {
    (0, 0, 0, _COMPUTE_32F),
    (0, 0, 0, _COMPUTE_TF32),
    (14, 14, 0, _COMPUTE_32F),
    (14, 14, 14, _COMPUTE_32F),
}

_numbers = itertools.count(0x7B1A_0000_0000, 0x10)
_queue_of_handle = {}
_mode_of_handle = {}


def create():
    handle = next(_numbers)
    _queue_of_handle[handle] = queues.find(0)
    return handle


def destroy(handle):
    queue_of(handle)
    del _queue_of_handle[handle]


def queue_of(handle):
    if handle not in _queue_of_handle:
        raise MisuseError(f"{handle} is no live cuBLAS handle")
    machine.require_current(_queue_of_handle[handle].card, "the cuBLAS handle")
    return _queue_of_handle[handle]


def set_stream(handle, stream):
    queue_of(handle)
    queue = queues.find(stream or 0)
    machine.require_current(queue.card, "the cuBLAS stream")
    _queue_of_handle[handle] = queue


def sgemm(handle, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    a, b, c = ((address, 0, leading) for address, leading in ((a, lda), (b, ldb), (c, ldc)))
    gemm(handle, op_a, op_b, m, n, k, alpha, *a, *b, beta, *c, _COMPUTE_32F, -1)


def gemm(handle, op_a, op_b, m, n, k, alpha, *others):
    a, b, beta, c, ending = others[:3], others[3:6], others[6], others[7:10], others[10:]
    _multiply(handle, op_a, op_b, m, n, k, alpha, a, b, beta, c, *ending, lambda x: [x[0]])


def gemm_strided(handle, op_a, op_b, m, n, k, alpha, *others):
    a, b, beta, c, (count, *ending) = others[:4], others[4:8], others[8], others[9:13], others[13:]

    def starts(matrix):
        address, kind, _, stride = matrix
        return [address + i * stride * np.dtype(_TYPES[kind]).itemsize for i in range(count)]

    _multiply(handle, op_a, op_b, m, n, k, alpha, a, b, beta, c, *ending, starts)


def gemm_listed(handle, op_a, op_b, m, n, k, alpha, *others):
    a, b, beta, c, (count, *ending) = others[:3], others[3:6], others[6], others[7:10], others[10:]

    def starts(matrix):
        table = memory.floats(matrix[0], [count], "cuBLAS's table of addresses", dtype=np.uint64)
        if (table % 16).any():
            raise MisuseError("the addresses in a table must be multiples of 16")
        return table.tolist()

    _multiply(handle, op_a, op_b, m, n, k, alpha, a, b, beta, c, *ending, starts, tables=True)


def _multiply(handle, op_a, op_b, m, n, k, alpha, a, b, beta, c, *others, tables=False):
    queue, (compute, algorithm, starts) = queue_of(handle), others
    if (a[1], b[1], c[1], compute) not in _COMBINATIONS or algorithm != -1:
        raise MisuseError(f"cuBLAS has no product of types {a[1], b[1], c[1]} in {compute}")
    if c[1] == 14 and not _mode_of_handle.get(handle, 0) & _WIDE_REDUCTIONS:
        raise MisuseError("in this math mode, cuBLAS may add up the parts of a sum in bfloat16")
    alpha, beta = (ctypes.c_float.from_address(factor).value for factor in (alpha, beta))
    read = rounding.to_tf32 if compute == _COMPUTE_TF32 else rounding.read

    def locate():
        if len(set(starts(c))) < len(starts(c)):
            raise MisuseError("the products of a batch must not share an output")
        shapes = (("A", a, (m, k, op_a)), ("B", b, (k, n, op_b)), ("C", c, (m, n, 0)))
        return [[_matrix(name, at, *x[1:3], *form) for at in starts(x)] for name, x, form in shapes]

    # A table is read on the device, when the work runs.
    located = None if tables else locate()

    @np.errstate(all="ignore")
    def run():
        for x, y, z in zip(*(located or locate()), strict=True):
            total = alpha * (read(x) @ read(y)) + (beta * rounding.read(z) if beta else 0)
            rounding.write(z, total)

    queue.launch(run, "cuBLAS")


def _matrix(name, address, kind, leading, rows, columns, transposed):
    if transposed:
        return _matrix(name, address, kind, leading, columns, rows, False).T
    if leading < max(rows, 1):
        raise MisuseError(f"cuBLAS's {name} has {rows} rows, but a leading dimension of {leading}")
    return memory.floats(address, (rows, columns), f"cuBLAS's {name}", (1, leading), _TYPES[kind])


def _create_at(place):
    place[0] = create()


def _set_math_mode(handle, mode):
    queue_of(handle)
    _mode_of_handle[handle] = mode


def _set_workspace(handle, address, size):
    queue_of(handle)
    memory.floats(address, [size // 4], "cuBLAS's workspace")
    if address % 256:
        raise MisuseError("cuBLAS's workspace must start on a 256-byte boundary")


_MATRIX = (c_void_p, c_int)
_TYPED = (c_void_p, c_int, c_int)
_STRIDED = (*_TYPED, c_longlong)
_SHAPE = (c_void_p, *[c_int] * 5, c_void_p)
_FUNCTIONS = {
    "cublasCreate_v2": (_create_at, [POINTER(c_void_p)]),
    "cublasDestroy_v2": (destroy, [c_void_p]),
    "cublasSetMathMode": (_set_math_mode, [c_void_p, c_int]),
    "cublasSetStream_v2": (set_stream, [c_void_p, c_void_p]),
    "cublasSetWorkspace_v2": (_set_workspace, [c_void_p, c_void_p, c_size_t]),
    "cublasSgemm_v2": (
        sgemm,
        [c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX],
    ),
    "cublasGemmEx": (
        gemm,
        [c_void_p, *[c_int] * 5, c_void_p, *_TYPED, *_TYPED, c_void_p, *_TYPED, c_int, c_int],
    ),
    "cublasGemmBatchedEx": (
        gemm_listed,
        [*_SHAPE, *_TYPED, *_TYPED, c_void_p, *_TYPED, c_int, c_int, c_int],
    ),
    "cublasGemmStridedBatchedEx": (
        gemm_strided,
        [*_SHAPE, *_STRIDED, *_STRIDED, c_void_p, *_STRIDED, c_int, c_int, c_int],
    ),
}
_callbacks = []


@functools.cache
def library_path():
    """A shared library that passes each call on to this module."""
    path = str(build((NATIVE / "cublas.cpp").read_text()))
    library = ctypes.CDLL(path)
    refusal = (ctypes.c_char * 512).in_dll(library, "emulated_refusal")
    for name, (function, parameters) in _FUNCTIONS.items():
        callback = ctypes.CFUNCTYPE(c_int, *parameters)(
            functools.partial(_status, function, refusal)
        )
        _callbacks.append(callback)
        c_void_p.in_dll(library, f"emulated_{name}").value = ctypes.cast(callback, c_void_p).value
    return path


def _status(function, refusal, *arguments):
    try:
        function(*arguments)
    except Exception as error:  # No exception can cross the C frame.
        refusal.value = repr(error).encode()[: len(refusal) - 1]
        return _STATUS_INVALID_VALUE
    return 0
