"""The engine's side of a blob."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self, cast

from grouphead.backends.base import Array, Backend, HostArray
from grouphead.ir.shapes import Shape, padded_shape
from grouphead.runtime.memory import SyncedMemory, device_access

if TYPE_CHECKING:
    from grouphead.backends.cuda.backend import CudaBackend
    from grouphead.backends.cuda.input.unpacking import HeldShard, Unpacker


@dataclass(eq=False)
class Slot:
    """A shape over two memories, which other slots may share.

    `fixed_because` says why users may not change the number of elements, if they may not.
    `was_resized` says that they have. `branches` have its data and shape, and diffs of their own.

    On a GPU, convolutions may read the data in a `padded` form. A shard is unpacked straight into
    that, and becomes float32 only if someone else asks for it.
    """

    shape: Shape
    data: SyncedMemory
    diff: SyncedMemory
    fixed_because: str = ""
    size: int = field(init=False)
    was_resized: bool = field(default=False, init=False)
    branches: list["Slot"] = field(default_factory=list, init=False)
    _padded: SyncedMemory | None = field(default=None, init=False)
    _shard: "HeldShard | None" = field(default=None, init=False)
    _is_padded: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape)

    @classmethod
    def new(cls, backend: Backend, shape: Shape = (0,)) -> Self:
        size = math.prod(shape)
        return cls(shape, SyncedMemory(backend, size), SyncedMemory(backend, size))

    def reshape(self, shape: Shape) -> None:
        if shape != self.shape:
            self.shape, self.size = shape, math.prod(shape)
            self.data.resize(self.size)
            self.diff.resize(self.size)
            for branch in self.branches:
                branch.reshape(shape)

    def branch(self) -> "Slot":
        self.branches.append(
            Slot(self.shape, self.data, SyncedMemory(self.data.backend, self.size))
        )
        return self.branches[-1]

    def set_data(self, values: HostArray) -> None:
        self.reshape(values.shape)
        self.data.write(values)

    def unpack(
        self,
        unpacker: "Unpacker",
        stored: Array,
        shape: Shape,
        windows: Array | None,
        *,
        interleaved: bool,
    ) -> None:
        """Takes a shard that is on the GPU. `shape` is NCHW, even if `stored` is `interleaved`."""
        self.data.deferred, self._is_padded = None, False
        self.reshape(shape)
        may_be_padded = self.data.backend.numerics.precision == "bfloat16" and padded_shape(shape)
        # An array that user code has kept must show the new values without being asked to.
        if may_be_padded and not self.data.was_lent:
            self._shard = unpacker.hold(stored, shape, windows, interleaved, self._shard)
            self.data.deferred = self._shard
        else:
            with device_access(writes=[self.data]):
                unpacker.run(self.data.buffer(), stored, shape, windows, interleaved=interleaved)

    def padded(self, size: int) -> SyncedMemory:
        """Room for the padded form, of at least this many reals."""
        self._padded = self._padded or SyncedMemory(self.data.backend, 0)
        if size > self._padded.size:
            self._padded.resize(size)
            self._is_padded = False
        return self._padded

    def update_padded(self) -> None:
        """Comes before each pass that reads it, since the data may have changed."""
        assert self._padded is not None
        out, shard = self._padded.buffer(), self._shard
        if shard is None or self.data.deferred is not shard or shard.shape != self.shape:
            unpacker = cast("CudaBackend", self.data.backend).unpacker
            unpacker.run(out, self.data.values(), self.shape, None, padded=True)
            self._is_padded = False
        elif not self._is_padded:
            shard(out, padded=True)
            self._is_padded = True

    def copy_data(self, other: "Slot") -> None:
        self.reshape(other.shape)
        self.data.assign(other.data)

    def get_data(self) -> HostArray:
        return self.data.read().reshape(self.shape)
