"""oneDNN's C API through ctypes: where the library is, and the part of it that we call."""

import ctypes
import ctypes.util
import importlib.metadata
import sys
from collections.abc import Iterator
from ctypes import POINTER, c_char, c_float, c_int, c_int64, c_size_t, c_uint, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

from grouphead.errors import DeviceError
from grouphead.host.shortage import describe_shortage

WHEEL = "onednn-cpu-gomp"

Dims = c_int64 * 12


class Enumerator(IntEnum):
    """The header's enumerators: `F32` is `dnnl_f32`."""

    OUT_OF_MEMORY = 1
    UNIMPLEMENTED = 3
    CPU = 1
    STREAM_IN_ORDER = 1
    DATA_TYPE_UNDEF = 0
    F32 = 3
    FORMAT_TAG_ANY = 1
    SCRATCHPAD_MODE_USER = 1
    QUERY_IMPL_INFO_STR = 8
    QUERY_EXEC_ARG_MD = 255
    FORWARD_TRAINING = 64
    FORWARD_INFERENCE = 96
    BACKWARD_DATA = 160
    NORMALIZATION_FLAGS_NONE = 0
    CONVOLUTION_DIRECT = 0x1
    ELTWISE_ELU = 0x22
    ELTWISE_ABS = 0x24
    ELTWISE_CLIP = 0x2E
    ELTWISE_HARDSWISH = 0x34
    POOLING_MAX = 0x1FF
    POOLING_AVG_INCLUDE_PADDING = 0x2FF
    POOLING_AVG_EXCLUDE_PADDING = 0x3FF
    LRN_ACROSS_CHANNELS = 0xAFF
    SOFTMAX_ACCURATE = 0x30000


class ArgumentRole(IntEnum):
    """The roles of a primitive's memories: `SRC` is `DNNL_ARG_SRC`."""

    SRC = 1
    DST = 17
    WEIGHTS = 33
    BIAS = 41
    MEAN = 49
    VARIANCE = 50
    WORKSPACE = 64
    SCRATCHPAD = 80
    DIFF_SRC = 129
    DIFF_DST = 145
    DIFF_WEIGHTS = 161
    DIFF_BIAS = 169


class CpuRuntime(IntEnum):
    """The runtimes whose work is done when a call returns: `SEQ` is `DNNL_RUNTIME_SEQ`."""

    SEQ = 1
    OMP = 2
    TBB = 4


class ExecArg(ctypes.Structure):
    _fields_ = (("arg", c_int), ("memory", c_void_p))


class DnnlVersion(ctypes.Structure):
    _fields_ = (
        ("major", c_int),
        ("minor", c_int),
        ("patch", c_int),
        ("hash", c_void_p),
        ("cpu_runtime", c_uint),
        ("gpu_runtime", c_uint),
    )


# One letter for each type. "s" is a status, which is checked; "p" is any pointer or array.
TYPES: dict[str, Any] = {
    "s": c_int,
    "i": c_int,
    "l": c_int64,
    "z": c_size_t,
    "f": c_float,
    "c": c_char,
    "p": c_void_p,
    "v": POINTER(DnnlVersion),
}

PROTOTYPES = {
    "dnnl_version": "v:",
    "dnnl_engine_create": "s:piz",
    "dnnl_engine_destroy": "s:p",
    "dnnl_stream_create": "s:ppi",
    "dnnl_stream_destroy": "s:p",
    "dnnl_memory_desc_create_with_strides": "s:pipip",
    "dnnl_memory_desc_create_with_tag": "s:pipii",
    "dnnl_memory_desc_get_size": "z:p",
    "dnnl_memory_desc_equal": "i:pp",
    "dnnl_memory_desc_clone": "s:pp",
    "dnnl_memory_desc_destroy": "s:p",
    "dnnl_memory_create": "s:pppp",
    "dnnl_memory_destroy": "s:p",
    "dnnl_post_ops_create": "s:p",
    "dnnl_post_ops_append_sum": "s:pfii",
    "dnnl_post_ops_append_eltwise": "s:piff",
    "dnnl_post_ops_destroy": "s:p",
    "dnnl_primitive_attr_create": "s:p",
    "dnnl_primitive_attr_set_scratchpad_mode": "s:pi",
    "dnnl_primitive_attr_set_post_ops": "s:pp",
    "dnnl_primitive_attr_destroy": "s:p",
    "dnnl_primitive_desc_query": "s:piip",
    "dnnl_primitive_desc_query_md": "p:pii",
    "dnnl_primitive_desc_destroy": "s:p",
    "dnnl_primitive_create": "s:pp",
    "dnnl_primitive_execute": "s:ppip",
    "dnnl_primitive_destroy": "s:p",
    "dnnl_reorder_primitive_desc_create": "s:pppppp",
    "dnnl_softmax_forward_primitive_desc_create": "s:ppiippip",
    "dnnl_convolution_forward_primitive_desc_create": "s:ppiippppppppp",
    "dnnl_convolution_backward_data_primitive_desc_create": "s:ppippppppppp",
    "dnnl_convolution_backward_weights_primitive_desc_create": "s:ppipppppppppp",
    "dnnl_pooling_forward_primitive_desc_create": "s:ppiipppppppp",
    "dnnl_pooling_backward_primitive_desc_create": "s:ppippppppppp",
    "dnnl_batch_normalization_forward_primitive_desc_create": "s:ppippfip",
    "dnnl_batch_normalization_backward_primitive_desc_create": "s:ppipppfipp",
    "dnnl_lrn_forward_primitive_desc_create": "s:ppiipplfffp",
    "dnnl_lrn_backward_primitive_desc_create": "s:ppippplfffpp",
    "dnnl_matmul_primitive_desc_create": "s:ppppppp",
    "dnnl_sgemm": "s:cclllfplplfpl",
}


class UnsupportedError(DeviceError):
    """A binder has no quick way to compute an op as its contract demands, so the next takes it."""


def load() -> ctypes.CDLL:
    """The wheel's library, else the first usable one of the environment or the system."""
    causes = []
    for path in _candidates():
        try:
            return _open(path)
        except (OSError, AttributeError) as error:
            if shortage := describe_shortage(error):
                raise DeviceError(f"cannot load oneDNN: {shortage}") from None
            causes.append(str(error))
    if any("libgomp" in cause for cause in causes):
        fix = "install the OpenMP runtime (libgomp1 on Debian, libgomp on Fedora)"
    else:
        fix = f"install {WHEEL} on x86-64 Linux, or oneDNN 3 from your system's package manager"
    raise DeviceError(f"cannot load oneDNN ({'; '.join(causes) or 'it is not installed'}); {fix}")


def _candidates() -> Iterator[str]:
    # The wheel's record says where the library went: a venv, --user and conda each differ.
    for wheel in importlib.metadata.distributions(name=WHEEL):
        yield from (str(file.locate()) for file in wheel.files or () if file.name == "libdnnl.so.3")
    for name in ("libdnnl.so.3", "libdnnl.3.dylib"):
        if (path := Path(sys.prefix, "lib", name)).exists():
            yield str(path)
    if system := ctypes.util.find_library("dnnl"):
        yield system


def _open(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    _declare(library, "dnnl_version")
    version = library.dnnl_version().contents
    if version.major != 3:
        raise OSError(f"{path} is version {version.major}.{version.minor}, not 3")
    if version.cpu_runtime not in tuple(CpuRuntime):
        raise OSError(f"{path} is built for a CPU runtime other than OpenMP, TBB or none")
    for name in PROTOTYPES:
        _declare(library, name)
    return library


def _declare(library: ctypes.CDLL, name: str) -> None:
    result, arguments = PROTOTYPES[name].split(":")
    function = getattr(library, name)
    function.restype = TYPES[result]
    function.argtypes = [TYPES[letter] for letter in arguments]
    if result == "s":
        function.errcheck = _check


def _check(status: int, function: Any, _arguments: object) -> None:
    if not status:
        return
    if status == Enumerator.UNIMPLEMENTED:
        raise UnsupportedError(f"oneDNN: {function.__name__} has no implementation")
    if status == Enumerator.OUT_OF_MEMORY:
        raise MemoryError(f"oneDNN: {function.__name__} ran out of memory")
    raise DeviceError(f"oneDNN: {function.__name__} failed with status {status}")
