"""What the runtime asks of a back end, and the few helpers that all of them share."""

import functools
import gc
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Generic, Self, TypeVarTuple, get_args

import numpy as np
from numpy.typing import DTypeLike, NDArray

from grouphead.errors import DeviceError, InputError
from grouphead.ir.ops import Load, Loop, Map, Op, Reduce, Scan
from grouphead.ir.tensors import Storage, Tensor
from grouphead.spec.job import Precision

_Given = TypeVarTuple("_Given")

Array = Any
"""A NumPy array on a CPU and a CuPy array on a GPU. A *buffer* is a flat, contiguous one."""

Buffers = Mapping[Storage, Array]
"""The buffer of each storage. One that holds more than a scalar starts on a 16-byte boundary."""

Launch = Callable[[], object]
"""Runs one op, or queues it on the device's stream. It keeps the buffers that it uses alive."""

Binder = Callable[[Any, Buffers], Launch]
"""Does all the planning for one op, and neither reads nor writes its buffers."""

Packer = Callable[[Array, Array], Launch]
"""Binds a copy from a storage's buffer to another, which holds its values in some other layout."""


class Packable:
    """Takes the place of a buffer, for an op's `packable` operand if that is constant.

    A binder asks for the form that it needs, and no other is kept. It is current at each launch.
    """

    # It is no ABC, since asking for one with `isinstance` is slow, and each operand is asked.

    def plain(self) -> Array:
        """The storage's own buffer."""
        raise NotImplementedError

    def packed(self, form: Hashable, size: int, pack: Packer) -> Array:
        """A buffer of `size` reals that `pack` fills. Binders that name one `form` share it."""
        raise NotImplementedError


def buffer_of(tensor: Tensor, memory: Buffers) -> Array:
    buffer = memory[tensor.storage]
    return buffer.plain() if isinstance(buffer, Packable) else buffer


Placer = Callable[[Buffers], Launch]
"""Binds an op whose planning is done. It may be called many times, with other buffers."""


class Staged(Generic[*_Given]):
    """Makes a binder of a function that does all but place an op, which is then done just once.

    It pays for the ops that a deep net repeats.
    """

    def __init__(self, prepare: Callable[[*_Given], Placer]) -> None:
        self.prepare = prepare

    def __call__(self, *arguments: *tuple[*_Given, Buffers]) -> Launch:
        return self.prepare(*arguments[:-1])(arguments[-1])


def place_in_order(placers: Sequence[Placer]) -> Placer:
    if len(placers) == 1:
        return placers[0]
    return lambda memory: in_order([place(memory) for place in placers])


ALIGNMENT = 64
"""Buffers that are cut from a larger one start at a multiple of this many elements."""


_LOOP_BYTES = 8 << 10
_PLAN_BYTES = 96 << 10
"""Fitted to the resident memory that each shape of ResNet-50 adds on a CPU."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def in_order(launches: Sequence[Launch]) -> Launch:
    def launch() -> None:
        for each in launches:
            each()

    return launch


@dataclass(frozen=True)
class Numerics:
    """`deterministic` rules out all that could make two runs on one machine differ by a bit."""

    precision: Precision = "float32"
    deterministic: bool = False

    def __post_init__(self) -> None:
        if self.precision not in get_args(Precision):
            raise InputError(
                f'unknown precision "{self.precision}"; use "float32", "tf32" or "bfloat16"'
            )

    @property
    def tf32(self) -> bool:
        """Whether products may round their float32 operands, for the tensor cores."""
        return self.precision != "float32"


class Device(str):
    """A device's name, such as "cpu" or "cuda:1", with what a layer needs to launch work on it."""

    @property
    def is_gpu(self) -> bool:
        return self.startswith("cuda")

    @property
    def stream(self) -> Any:
        """The CuPy stream on which the net runs."""
        raise self._no_gpu("stream")

    @property
    def cublas_handle(self) -> int:
        """A cuBLAS handle for users' own calls, bound to `stream`."""
        raise self._no_gpu("cuBLAS handle")

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _no_gpu(self, what: str) -> DeviceError:
        return DeviceError(f'device "{self}" has no {what}; build the net with device="cuda"')


class Backend(ABC):
    """Memory and launches on one device, in one order.

    Every method but `activate` is called inside `activate`, by one thread at a time. So is
    arithmetic on buffers (`fill`, slicing, assignment, `+=`), which joins the same order.
    """

    device: Device
    dtype: np.dtype[Any]
    xp: ModuleType
    binders: Mapping[type[Op], Binder]
    prefers_channels_last: bool
    stores_integers = False
    """Whether its launches take storages of bits and bytes."""
    times_plans = False
    """Whether it can choose among a library's plans by timing them."""
    numerics = Numerics()
    mirror_seconds = 0.0
    """How long the host has spent so far on keeping blobs' mirrors current."""

    def set_numerics(self, numerics: Numerics) -> None:
        """Comes before any net is built. Off a GPU, all work is in full precision and repeats."""
        self.numerics = numerics
        if numerics.precision != "float32" and not self.device.is_gpu:
            _note_full_precision(numerics.precision, str(self.device))

    def bind(self, op: Op, memory: Buffers) -> Launch:
        if type(op) not in self.binders:
            raise DeviceError(f'device "{self.device}" cannot run {type(op).__name__}')
        return self.binders[type(op)](op, memory)

    def prepare(self, op: Op) -> Placer:
        """Does the part of `bind` that needs no buffers, once for all ops that are alike.

        The launches that come of it are only run through `combine`.
        """
        return functools.partial(self.bind, op)

    def planning(self, timed: bool) -> AbstractContextManager[object]:
        """Unless `timed`, ops that are prepared or bound inside take a library's first choice."""
        return nullcontext()

    def held_bytes(self, op: Op) -> int:
        """Roughly what a prepared op holds, in tables and in libraries."""
        if isinstance(op, Load):
            return 2 * len(op.table)
        if isinstance(op, Scan):
            return _PLAN_BYTES + op.steps * _LOOP_BYTES
        return _LOOP_BYTES if isinstance(op, Map | Reduce | Loop) else _PLAN_BYTES

    def combine(self, launches: Sequence[Launch]) -> Launch:
        """One launch that makes all of them in order, and that is meant to be repeated."""
        return in_order(launches)

    @abstractmethod
    def activate(self) -> AbstractContextManager[object]:
        """Makes the device and its stream current in this thread. It may be nested.

        Work inside follows what the caller's own stream and the default streams were given before,
        and precedes what they are given afterwards. The host waits for neither.
        """

    def user_code(self) -> AbstractContextManager[object]:
        """Surrounds a call of a user's hook, whose work on a default stream then keeps its turn."""
        return nullcontext()

    @abstractmethod
    def capacity(self) -> int:
        """The most bytes that this process can hold on the device, with those that it has."""

    def workspace_bytes(self, program: Iterable[Op]) -> int:
        """What libraries must have to run these ops, however little memory is free."""
        return 0

    def set_aside(self, size: int) -> None:  # noqa: B027
        """Says how many bytes the job will hold, so that workspaces leave room for them."""

    @abstractmethod
    def allocate(self, size: int, dtype: DTypeLike | None = None) -> Array:
        """A zeroed, aligned buffer of `size` elements, by default of `self.dtype`."""

    @abstractmethod
    def upload(self, buffer: Array, values: NDArray[Any]) -> None:
        """Copies a flat host array of the buffer's size and type. The caller may then reuse it."""

    @abstractmethod
    def download_later(self, buffer: Array) -> Callable[[], NDArray[Any]]:
        """Queues a copy of the buffer to a new host array. The result waits for that array.

        Any thread may call the result.
        """

    def download(self, buffer: Array) -> NDArray[Any]:
        return self.download_later(buffer)()


@functools.cache
def _note_full_precision(precision: Precision, device: str) -> None:
    logging.getLogger("grouphead").warning(
        f'precision {precision} needs a GPU, so device "{device}" computes in float32'
    )


HostArray = NDArray[Any]


def view(tensor: Tensor, memory: Buffers) -> HostArray:
    """The tensor's elements, with no copy. NumPy refuses a view that overruns the buffer."""
    buffer = buffer_of(tensor, memory)
    size = buffer.itemsize
    strides = _in_bytes(tensor.strides, size)
    return np.ndarray(tensor.shape, buffer.dtype, buffer, tensor.offset * size, strides)


@functools.lru_cache(maxsize=256)
def _in_bytes(strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple([stride * itemsize for stride in strides])


def aligned_zeros(size: int, dtype: np.dtype[Any]) -> HostArray:
    """A flat array that starts on a cache line, where vector loads are fastest."""
    raw = np.zeros(size * dtype.itemsize + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size * dtype.itemsize].view(dtype)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Holds off Python's collector of cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
