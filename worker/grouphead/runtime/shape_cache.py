"""What a net keeps from the shapes that it has met, within a budget of bytes."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from grouphead.backends.base import Array, Backend, Launch, Placer
from grouphead.host.limits import memory_capacity
from grouphead.ir.forms import Form
from grouphead.ir.tensors import Storage

_MOST_BYTES = 1 << 30
_SHARE_OF_MEMORY = 16
"""Eight workers on one host then take half of it at the very most."""


@dataclass
class _Total:
    nbytes: int = 0


class PreparedOp:
    """A back end's work on one op, which serves all that differ from it only by their buffers.

    It counts towards the total for as long as any binding holds it.
    """

    def __init__(self, place: Placer, storages: Sequence[Storage], nbytes: int, total: _Total):
        self._place, self._storages, self._nbytes, self._total = place, storages, nbytes, total
        total.nbytes += nbytes

    def __del__(self) -> None:
        self._total.nbytes -= self._nbytes

    def bind(self, buffers: Sequence[Array]) -> Launch:
        return self._place(dict(zip(self._storages, buffers)))  # noqa: B905


class ShapeCache:
    """Keeps templates and bindings alive, until those least lately used must make room.

    Segments refer to them only weakly, except to the one in use.
    """

    def __init__(self, backend: Backend) -> None:
        self._total = _Total()
        self.limit: int | None = None
        self._backend = backend
        self._kept: OrderedDict[object, int] = OrderedDict()
        self._prepared: WeakValueDictionary[Hashable, PreparedOp] = WeakValueDictionary()

    @property
    def nbytes(self) -> int:
        return self._total.nbytes

    def keep(self, item: object, nbytes: int) -> None:
        self.drop(item)
        self._kept[item] = nbytes
        self._total.nbytes += nbytes
        if self.limit is None:
            self.limit = min(_MOST_BYTES, memory_capacity() // _SHARE_OF_MEMORY)
        while self._kept and self.nbytes > self.limit:
            self.drop(next(iter(self._kept)))

    def touch(self, item: object) -> None:
        if item in self._kept:
            self._kept.move_to_end(item)

    def drop(self, item: object) -> None:
        nbytes = self._kept.pop(item, 0)
        self._total.nbytes -= nbytes

    def prepare(self, form: Form, numbers: Sequence[Any], timed: bool) -> PreparedOp:
        key = form, numbers, timed
        prepared = self._prepared.get(key)
        if prepared is None:
            op, storages = form.build(numbers)
            place = self._backend.prepare(op)
            prepared = PreparedOp(place, storages, self._backend.held_bytes(op), self._total)
            self._prepared[key] = prepared
        return prepared
