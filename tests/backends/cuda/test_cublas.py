"""The ctypes binding, against the real header and library."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest

from grouphead.backends.cuda import cublas

pytestmark = pytest.mark.nvidia

C_TYPES = {
    "int": {ctypes.c_int},
    "longlong": {ctypes.c_longlong},
    "void*const": {ctypes.c_void_p},
    "size_t": {ctypes.c_size_t},
    "cublasOperation_t": {ctypes.c_int},
    "cublasComputeType_t": {ctypes.c_int},
    "cublasGemmAlgo_t": {ctypes.c_int},
    "cublasMath_t": {ctypes.c_int},
    "cudaDataType": {ctypes.c_int},
    "cublasStatus_t": {ctypes.c_int},
    "cublasHandle_t": {ctypes.c_void_p},
    "cudaStream_t": {ctypes.c_void_p},
    "cublasHandle_t*": {ctypes.POINTER(ctypes.c_void_p)},
    "char*": {ctypes.c_char_p},
    "void*": {ctypes.c_void_p, ctypes.POINTER(ctypes.c_float)},
}


@pytest.fixture(scope="module")
def header():
    from cuda import pathfinder

    file = Path(pathfinder.find_nvidia_header_directory("cublas"), "cublas_api.h")
    # What it includes declares nothing of cuBLAS's, and not every wheel has all of it.
    text = re.sub(r"^\s*#\s*include.*", "", file.read_text(), flags=re.MULTILINE)
    command = ["g++", "-E", "-P", "-xc", "-DCUBLASAPI=", "-"]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("name", cublas.PROTOTYPES)
def test_prototype_matches_the_header(header, name):
    [(result, parameters)] = re.findall(rf"(\w+\*?)\s+{name}\(([^)]*)\);", header)
    parameters = parameters.replace("long long int", "longlong").replace("* const", "*const")
    declared = [result, *(each.split()[-2] for each in parameters.split(","))]
    ours = [cublas.PROTOTYPES[name][0], *cublas.PROTOTYPES[name][1]]
    for c_type, our_type in zip(declared, ours, strict=True):
        assert our_type in C_TYPES[c_type]


@pytest.mark.parametrize(
    "name",
    [
        "OP_N",
        "OP_T",
        "STATUS_ALLOC_FAILED",
        "COMPUTE_32F",
        "COMPUTE_32F_FAST_TF32",
        "GEMM_DEFAULT",
        "MATH_DISALLOW_REDUCED_PRECISION_REDUCTION",
    ],
)
def test_constant_matches_the_header(header, name):
    assert re.findall(rf"CUBLAS_{name} = (-?\d+)", header) == [str(getattr(cublas, name))]


@pytest.mark.parametrize("name", ["R_32F", "R_16BF"])
def test_type_matches_the_header(name):
    from cuda import pathfinder

    text = Path(pathfinder.find_nvidia_header_directory("cudart"), "library_types.h").read_text()
    assert re.findall(rf"CUDA_{name} += +(\d+)", text) == [str(getattr(cublas, name))]


def test_library_exports_each_function():
    from cuda import pathfinder

    library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    assert [name for name in cublas.PROTOTYPES if not hasattr(library, name)] == []
