"""What a segment computes from its weights alone, and again only when those have changed.

Nobody has to report a change. Each value notes the revisions of the memories that it was made from
(`SyncedMemory.revision`), and they are compared before a forward pass.
"""

from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from grouphead.backends.base import Array, Backend, Launch, Packable, Packer, aligned, in_order
from grouphead.compiler.program import Recipe
from grouphead.ir.tensors import Storage
from grouphead.runtime.memory import SyncedMemory


@dataclass(eq=False)
class _Value:
    buffer: Array
    made_from: list[int] | None = None


@dataclass(eq=False)
class _Task:
    """How one binding makes a value. With `pack`, the recipe's result is only a temporary."""

    recipe: Recipe
    pack: Packer | None
    weights: list[SyncedMemory]
    launch: Launch | None = None

    @property
    def temporaries(self) -> list[Storage]:
        return [each for each in self.recipe.written if self.pack or each is not self.recipe.out]


class ConstantStore:
    """A segment's values. Its bindings share them, and the last that holds one frees it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._values: WeakValueDictionary[Hashable, _Value] = WeakValueDictionary()

    @property
    def nbytes(self) -> int:
        return sum(value.buffer.nbytes for value in self._values.values())

    def bind(
        self, recipes: Sequence[Recipe], memories: Mapping[Storage, SyncedMemory]
    ) -> tuple["Constants", list[Array]]:
        """Also gives what stands for each recipe's buffer. `memories` are those of the weights."""
        constants = Constants(self._backend, self._values, memories)
        handles = (_Handle(constants.buffer, recipe) for recipe in recipes)
        return constants, [each if each.recipe.packable else each.plain() for each in handles]


class Constants:
    """The values that one binding reads."""

    def __init__(
        self,
        backend: Backend,
        values: MutableMapping[Hashable, _Value],
        memories: Mapping[Storage, SyncedMemory],
    ) -> None:
        self._backend, self._values, self._memories = backend, values, memories
        self._tasks: dict[_Value, _Task] = {}
        self._weights: dict[SyncedMemory, None] = {}
        self._seen: int | None = None
        self._scratch: Array | None = None

    def buffer(self, recipe: Recipe, form: Hashable, size: int, pack: Packer | None) -> Array:
        if not recipe.ops and pack is None:
            return self._memories[recipe.out].values()
        weights = [self._memories[storage] for storage in recipe.weights]
        key = (recipe.outline, *weights, form)
        if (value := self._values.get(key)) is None:
            value = self._values[key] = _Value(self._backend.allocate(size))
        self._tasks.setdefault(value, _Task(recipe, pack, weights))
        self._weights.update(dict.fromkeys(weights))
        self._seen = None
        return value.buffer

    def refresh(self) -> None:
        """Comes before each forward pass."""
        if (seen := SyncedMemory.last_event) == self._seen:
            return
        revisions = {memory: memory.revision() for memory in self._weights}
        for value, task in self._tasks.items():
            current = [revisions[memory] for memory in task.weights]
            if value.made_from != current:
                value.made_from = None
                task.launch = task.launch or self._bind(task, value.buffer)
                task.launch()
                value.made_from = current
        if self._seen is None:
            # Most weights never change again. Those that do keep their launches from then on.
            self._scratch = None
            for task in self._tasks.values():
                task.launch = None
        self._seen = seen

    def _bind(self, task: _Task, target: Array) -> Launch:
        if self._scratch is None:
            sizes = (sum(aligned(s.reals) for s in t.temporaries) for t in self._tasks.values())
            self._scratch = self._backend.allocate(max(1, *sizes))
        recipe, start = task.recipe, 0
        buffers = {recipe.out: target}
        buffers |= {storage: self._memories[storage].values() for storage in recipe.weights}
        for storage in task.temporaries:
            buffers[storage] = self._scratch[start : start + storage.reals]
            start += aligned(storage.reals)
        launches = [self._backend.bind(op, buffers) for op in recipe.ops]
        if task.pack:
            launches.append(task.pack(buffers[recipe.out], target))
        return in_order(launches)


@dataclass(frozen=True)
class _Handle(Packable):
    buffer: Callable[[Recipe, Hashable, int, Packer | None], Array]
    recipe: Recipe

    def plain(self) -> Array:
        return self.buffer(self.recipe, None, self.recipe.out.reals, None)

    def packed(self, form: Hashable, size: int, pack: Packer) -> Array:
        return self.buffer(self.recipe, form, size, pack)
