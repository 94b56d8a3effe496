"""The blob as users see it."""

import math
import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from grouphead.backends.base import Array, Device
from grouphead.backends.selection import open_backend
from grouphead.errors import DeviceError, InputError
from grouphead.ir.shapes import MAX_AXES, MAX_ELEMENTS, Shape, describe
from grouphead.runtime.memory import SyncedMemory
from grouphead.runtime.slot import Slot

_Entry = TypeVar("_Entry")

_HOW_TO_COPY = "copy the values, as in blob.data[...] = other.data, or use net.share_with"


class Blob:
    """Float32 `data` and its gradient `diff`, contiguous and in Caffe's axis order.

    `Blob(2, 3)` and `Blob((2, 3), device="cuda:1")` make zeroed blobs of your own. Arrays and
    pointers taken from a blob stay valid until `reshape` makes it larger than it has ever been.
    """

    def __init__(self, *shape: int | Sequence[int], device: str = "cpu") -> None:
        self._slot = Slot.new(open_backend(str(device)), parse_shape(shape) if shape else (0,))

    @property
    def device(self) -> Device:
        return self._slot.data.backend.device

    @property
    def shape(self) -> Shape:
        return self._slot.shape

    @property
    def count(self) -> int:
        return math.prod(self._slot.shape)

    @property
    def num(self) -> int:
        return self._legacy_length(0)

    @property
    def channels(self) -> int:
        return self._legacy_length(1)

    @property
    def height(self) -> int:
        return self._legacy_length(2)

    @property
    def width(self) -> int:
        return self._legacy_length(3)

    def reshape(self, *shape: int | Sequence[int]) -> None:
        parsed = parse_shape(shape)
        if self._slot.fixed_because and math.prod(parsed) != self.count:
            raise InputError(
                f"cannot reshape this blob from {describe(self.shape)} to {describe(parsed)}: "
                + self._slot.fixed_because
            )
        self._slot.was_resized |= math.prod(parsed) != self._slot.size
        self._slot.reshape(parsed)

    @property
    def data(self) -> NDArray[np.float32]:
        """Always NumPy. On a GPU it is a mirror, copied in either direction only when stale."""
        return self._slot.data.lend_host(self._slot.size).reshape(self._slot.shape)

    @data.setter
    def data(self, values: ArrayLike) -> None:
        self.data[...] = values

    @property
    def diff(self) -> NDArray[np.float32]:
        return self._slot.diff.lend_host(self._slot.size).reshape(self._slot.shape)

    @diff.setter
    def diff(self, values: ArrayLike) -> None:
        self.diff[...] = values

    @property
    def device_data(self) -> Array:
        """The blob's own memory, with no copy: CuPy on a GPU, and NumPy on a CPU."""
        return self._slot.data.lend_device(self._slot.size).reshape(self._slot.shape)

    @device_data.setter
    def device_data(self, values: Array) -> None:
        self.device_data[...] = values

    @property
    def device_diff(self) -> Array:
        return self._slot.diff.lend_device(self._slot.size).reshape(self._slot.shape)

    @device_diff.setter
    def device_diff(self, values: Array) -> None:
        self.device_diff[...] = values

    @property
    def gpu_data_ptr(self) -> int:
        return self._pointer(self._slot.data, "data")

    @property
    def gpu_diff_ptr(self) -> int:
        return self._pointer(self._slot.diff, "diff")

    # Caffe's names for the two.
    _gpu_data_ptr, _gpu_diff_ptr = gpu_data_ptr, gpu_diff_ptr

    def __repr__(self) -> str:
        return f"Blob({self.shape}, device={str(self.device)!r})"

    def _pointer(self, memory: SyncedMemory, part: str) -> int:
        if not self.device.is_gpu:
            raise DeviceError(
                f'a blob on device "{self.device}" has no GPU pointer; use blob.{part} or '
                f'blob.device_{part}, or build the net or the blob with device="cuda"'
            )
        memory.lend_device()
        return int(memory.buffer().data.ptr)

    def _legacy_length(self, axis: int) -> int:
        if len(self.shape) > 4:
            raise InputError("num, channels, height and width need at most 4 axes; use shape")
        return (*self.shape, 1, 1, 1, 1)[axis]


def _guarded(change: Callable[..., Any]) -> Any:
    def method(self: "ParameterList", *arguments: Any, **options: Any) -> Any:
        if self._is_fixed():
            raise InputError(f"a layer's blobs cannot be replaced, added or moved; {_HOW_TO_COPY}")
        return change(self, *arguments, **options)

    return method


class ParameterList(list[Blob]):
    """A layer's blobs. Its net would not see a change to the list, so that is refused."""

    def _is_fixed(self) -> bool:
        return True

    def __reduce__(self) -> Any:
        """A copy belongs to no net."""
        return list, (list(self),)

    __setitem__, __delitem__ = _guarded(list.__setitem__), _guarded(list.__delitem__)
    __iadd__, extend = _guarded(list.__iadd__), _guarded(list.extend)
    append, insert = _guarded(list.append), _guarded(list.insert)
    pop, remove, clear = _guarded(list.pop), _guarded(list.remove), _guarded(list.clear)
    reverse, sort = _guarded(list.reverse), _guarded(list.sort)


class ByName(OrderedDict[str, _Entry]):
    """A net's blobs or parameters. It would not see an entry replaced, so that is refused."""

    def __setitem__(self, name: str, entry: _Entry) -> None:
        if self.get(name, entry) is not entry:
            raise InputError(f'the net\'s "{name}" cannot be replaced; {_HOW_TO_COPY}')
        super().__setitem__(name, entry)

    def copy(self) -> Any:
        return OrderedDict(self)

    def __reduce__(self) -> Any:
        return OrderedDict, (list(self.items()),)


def blob_over(slot: Slot) -> Blob:
    blob = Blob.__new__(Blob)
    blob._slot = slot
    return blob


def slot_of(blob: Blob) -> Slot:
    return blob._slot


def parse_shape(lengths: Sequence[Any]) -> Shape:
    """A shape from a call's arguments: its lengths, or one sequence of them."""
    if len(lengths) == 1 and isinstance(lengths[0], Sequence | np.ndarray) and np.ndim(lengths[0]):
        lengths = list(lengths[0])
    try:
        shape = tuple(map(operator.index, lengths))
    except TypeError:
        raise InputError(
            f"a shape is made of integers, not {tuple(lengths)}; to divide a length, use //"
        ) from None
    if min(shape, default=0) < 0:
        raise InputError(f"a blob's shape cannot be {shape}; give every length, with none below 0")
    if math.prod(shape) > MAX_ELEMENTS or len(shape) > MAX_AXES:
        raise InputError(
            f"a blob of {describe(shape)} is past the limit of {MAX_ELEMENTS:,} elements on "
            f"{MAX_AXES} axes"
        )
    return shape
