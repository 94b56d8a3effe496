"""Runs CUDA C++ on the host, and checks each launch against the kernel's parameters."""

import ctypes
import functools
import itertools
import math
import re
from typing import NamedTuple

from tests.emulator import memory
from tests.emulator.building import NATIVE, BuildError, build
from tests.emulator.machine import MisuseError, machine

_SHARED_BYTES = 48 << 10
# The last two keep apart the like-named functions and statics of different kernels.
_OPTIONS = ("-nostdinc", "-w", "-fno-strict-aliasing", "-fno-gnu-unique", "-Wl,-Bsymbolic")
_ALIGNMENT_TRAPS = ("-fsanitize=alignment", "-fno-sanitize-recover=alignment")
_RACE_SEARCH = (
    "-fsanitize=thread",
    "--param=tsan-distinguish-volatile=1",
    "--param=tsan-instrument-func-entry-exit=0",
)
_KINDS = {"p": "pointer", "f": "real", "i": "integer", "s": "structure"}

_ENTRIES = """
extern "C" void emulated_body(void** values) {{ emulated::call({name}, values); }}
extern "C" const void* emulated_parameters() {{ return emulated::parameters({name}); }}
// Between these symbols of the linker's lie the statics, and so the shared memory.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];
extern "C" {{ char* emulated_statics[] = {{__bss_start, _end}}; }}
"""
_DYNAMIC_SHARED = re.compile(r"extern\s+__shared__\s+([\w ]+?)\s+(\w+)\s*\[\s*\]")
_ASSEMBLY = re.compile(r'\basm\s*(?:volatile\s*)?\(\s*"([\w.]+) ([%\d, ]+);"\s*(:[^;]*)\)\s*;')
_OPERAND = re.compile(r'"[=+]?\w"\s*\((.*?)\)\s*(?=[,:]\s*"|$)', re.DOTALL)


class Argument(NamedTuple):
    """A kernel's argument: one of the kinds of prelude.h, and its bytes."""

    kind: str
    value: bytes


class _Launch(ctypes.Structure):
    _fields_ = (
        ("body", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("sizes", ctypes.c_uint * 6),
        ("seed", ctypes.c_uint),
        ("has_barriers", ctypes.c_uint),
        ("range_count", ctypes.c_uint),
        ("ranges", ctypes.POINTER(ctypes.c_size_t)),
    )


@functools.cache
def _scheduler():
    files = ("scheduler.h", "scheduler.cpp", "races.cpp")
    source = "".join((NATIVE / name).read_text() for name in files)
    # The code for shadow stacks does not expect jumps between stacks.
    path = build(source, ["-O2", "-fcf-protection=none", "-Wl,-Bsymbolic"])
    # PyDLL keeps the interpreter's lock, so only one kernel uses the scheduler at a time.
    launch = ctypes.PyDLL(path).emulated_launch
    launch.restype = ctypes.c_char_p
    return path, launch


def accesses():
    """How often kernels have read or written global or shared memory while races were sought."""
    return ctypes.c_ulonglong.in_dll(ctypes.PyDLL(_scheduler()[0]), "emulated_accesses").value


def _as_call(assembly):
    """One instruction of PTX, as a call of its function in prelude.h."""
    instruction, places, operands = assembly.groups()
    values = _OPERAND.findall(operands)
    arguments = ", ".join(values[int(place)] for place in re.findall(r"\d+", places))
    return f"emulated::ptx::{instruction.replace('.', '_')}({arguments});"


def load(source, name, options, mangled):
    """The kernel `name`, which is `extern "C"` unless `mangled`."""
    return _load(source, name, options, mangled, machine.architecture, machine.seeks_races)


class Kernel:
    def __init__(self, source, name, options, mangled, architecture, seeks_races):
        source = _DYNAMIC_SHARED.sub(r"\1* const \2 = (\1*)emulated_shared_memory", source)
        source = _ASSEMBLY.sub(_as_call, source)
        prelude = (NATIVE / "prelude.h").read_text()
        program = f'{prelude}\n#line 1 "kernel.cu"\n{source}{_ENTRIES.format(name=name)}'
        macros = [f"-D__CUDA_ARCH__={architecture}", *(x for x in options if x.startswith("-D"))]
        flags = [*_OPTIONS, *_ALIGNMENT_TRAPS, *_RACE_SEARCH * seeks_races, *macros]
        self._library = ctypes.PyDLL(build(program, flags, [_scheduler()[0]]))
        if not mangled and not hasattr(self._library, name):
            raise BuildError(f'no symbol "{name}": the kernel must be declared extern "C"')
        self._name, self._seeks_races = name, seeks_races
        self._body = ctypes.cast(self._library.emulated_body, ctypes.c_void_p)
        self._has_barriers = "__sync" in source or "__shfl" in source
        self._library.emulated_parameters.restype = ctypes.POINTER(ctypes.c_int * 2)
        listed = itertools.takewhile(any, self._library.emulated_parameters())
        self._parameters = [(chr(kind), size) for kind, size in listed]

    def launch(self, queue, grid, block, arguments, shared_bytes):
        machine.require_current(queue.card, f"the stream of {self._name}")
        if math.prod(block) > 1024 or max(grid[1:]) > 65535 or shared_bytes > _SHARED_BYTES:
            raise MisuseError(f"{self._name}: no GPU runs a grid {grid} of blocks {block}")
        held = self._check(arguments)
        values = [
            ctypes.create_string_buffer(argument.value, 16 + len(argument.value))
            for argument in arguments
        ]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        launch = _Launch(self._body, pointers, (*grid, *block), 0, self._has_barriers)
        if self._seeks_races:
            start, stop = (ctypes.c_size_t * 2).in_dll(self._library, "emulated_statics")
            ranges = {start: stop - start} | {each.ctypes.data: each.size for each in held}
            launch.range_count = len(ranges)
            launch.ranges = (ctypes.c_size_t * (2 * len(ranges)))(*itertools.chain(*ranges.items()))

        def run(_alive=(held, values)):
            launch.seed = machine.orders.getrandbits(32)
            if failure := _scheduler()[1](ctypes.byref(launch)):
                raise MisuseError(f"{self._name}: {failure.decode()}")

        queue.submit(run)

    def _check(self, arguments):
        """Gives the memory that the arguments point into."""
        if len(arguments) != len(self._parameters):
            raise MisuseError(
                f"{self._name} takes {len(self._parameters)} arguments, not {len(arguments)}"
            )
        held = []
        for number, (argument, parameter) in enumerate(
            zip(arguments, self._parameters, strict=True)
        ):
            what = f"argument {number + 1} of {self._name}"
            if not _fits(argument, *parameter):
                raise MisuseError(
                    f"{what} must be a {parameter[1]}-byte {_KINDS[parameter[0]]}, not a "
                    f"{len(argument.value)}-byte {_KINDS[argument.kind]}"
                )
            if parameter[0] == "p" and (address := int.from_bytes(argument.value, "little")):
                held.append(memory.on_device(address, what).bytes)
        return held


_load = functools.cache(Kernel)


def _fits(argument, kind, size):
    # A GPU reads the low bytes of a long integer, and an address is one too.
    if argument.kind == "i" and kind in "ip":
        return len(argument.value) >= size
    return (argument.kind, len(argument.value)) == (kind, size)
