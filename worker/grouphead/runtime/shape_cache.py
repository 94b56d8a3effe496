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

_MOST_BYTES = 2 << 30
_SHARE_OF_MEMORY = 16


@dataclass(frozen=True, eq=False)
class PreparedOp:
    """A back end's work on one op, which serves all that differ from it only by their buffers."""

    place: Placer
    storages: Sequence[Storage]
    nbytes: int

    def bind(self, buffers: Sequence[Array]) -> Launch:
        return self.place(dict(zip(self.storages, buffers)))  # noqa: B905


class ShapeCache:
    """Keeps templates and bindings alive, until those least lately used must make room.

    Segments refer to them only weakly, except to the one in use.
    """

    def __init__(self, backend: Backend) -> None:
        self.nbytes = 0
        self.limit: int | None = None
        self._backend = backend
        self._kept: OrderedDict[object, int] = OrderedDict()
        self._prepared: WeakValueDictionary[Hashable, PreparedOp] = WeakValueDictionary()

    def keep(self, item: object, nbytes: int) -> None:
        self.drop(item)
        self._kept[item] = nbytes
        self.nbytes += nbytes
        if self.limit is None:
            self.limit = min(_MOST_BYTES, memory_capacity() // _SHARE_OF_MEMORY)
        while self.nbytes > self.limit:
            self.nbytes -= self._kept.popitem(last=False)[1]

    def touch(self, item: object) -> None:
        if item in self._kept:
            self._kept.move_to_end(item)

    def drop(self, item: object) -> None:
        self.nbytes -= self._kept.pop(item, 0)

    def prepare(self, form: Form, numbers: Sequence[Any], timed: bool) -> PreparedOp:
        key = form, numbers, timed
        prepared = self._prepared.get(key)
        if prepared is None:
            op, storages = form.build(numbers)
            prepared = PreparedOp(self._backend.prepare(op), storages, self._backend.held_bytes(op))
            self._prepared[key] = prepared
        return prepared
