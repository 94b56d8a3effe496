"""From LLVM's IR to machine code for this processor, which runs on oneDNN's own threads."""

import ctypes
import functools
import weakref
from collections.abc import Callable
from importlib import resources
from typing import Any

import numpy as np

from grouphead.backends.base import HostArray, Launch, aligned_zeros
from grouphead.backends.cpu.kernel_cache import cached

_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.lru_cache(maxsize=256)
def compile_kernel(text: str) -> Callable[[Any], None]:
    """The text's function `fused_loop`, which keeps its own code alive."""
    llvm = _llvm()
    target = llvm.Target.from_default_triple()
    options = {
        "cpu": llvm.get_host_cpu_name(),
        "features": llvm.get_host_cpu_features().flatten(),
        "opt": 1,
    }
    machine, context = target.create_target_machine(**options), llvm.create_context()

    def compile_text() -> bytes:
        with llvm.parse_assembly(text, context) as module:
            module.data_layout = str(machine.target_data)
            return bytes(machine.emit_object(module))

    code = cached(f"{llvm.llvm_version_info} {target.triple} {options}\n{text}", compile_text)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", context), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    function = _Function(engine.get_function_address("fused_loop"))
    # This keeps the engine from the collector, which would free the context first, and crash.
    weakref.finalize(function, engine.close).atexit = False
    return function


@functools.cache
def _llvm() -> Any:
    # Loading LLVM takes a tenth of a second, which nets with only small maps are spared.
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def has_wide_vectors() -> bool:
    """Whether a register holds 16 numbers."""
    return bool(_llvm().get_host_cpu_features().get("avx512f"))


def float_bits(value: float) -> int:
    """A kernel's argument. Beyond float32's range it is an infinity, as on other back ends."""
    with np.errstate(over="ignore"):
        return int(np.float32(value).view(np.uint32))


class OpenMpPool:
    """The OpenMP runtime to which `library` is linked. A second pool would fight it for cores."""

    def __init__(self, library: ctypes.CDLL | None) -> None:
        self._parallel: Any = getattr(library, "GOMP_parallel", None)
        self.count = 1
        self._scratch = np.empty(0, np.float32)
        if library and self._parallel:
            self._parallel.restype = None
            self._parallel.argtypes = [_Function, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
            self.count = library.omp_get_max_threads()

    def scratch(self, size: int) -> HostArray:
        """Memory that all launches share, one at a time. It at least doubles when it grows."""
        if self._scratch.size < size:
            self._scratch = aligned_zeros(max(size, 2 * self._scratch.size), self._scratch.dtype)
        return self._scratch

    def bind(self, kernel: Callable[[Any], None], arguments: HostArray, shared: bool) -> Launch:
        """A call of the kernel by this thread, or if `shared` by each."""
        pointer = arguments.ctypes.data_as(ctypes.c_void_p)
        if shared:
            return functools.partial(self._parallel, kernel, pointer, 0, 0)
        return functools.partial(kernel, pointer)


@functools.cache
def read_skeleton(name: str) -> str:
    """The text of a file in kernels/."""
    return (resources.files(__package__) / "kernels" / name).read_text(encoding="utf-8")
