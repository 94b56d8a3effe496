"""A segment at one set of shapes, as ops; and the numbered list of them that passes work on."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Literal

from grouphead.compiler.parameters import ParameterUse
from grouphead.ir.expressions import Apply, Function, nodes
from grouphead.ir.frames import covers
from grouphead.ir.ops import Map, Op, Reduce
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Dtype, Storage, Tensor
from grouphead.ir.wiring import Value

RANDOM_KEY = Tensor.new("random key", (3,))


@dataclass(frozen=True)
class BlobRef:
    """The part of a blob that a storage stands for.

    "padded" is its data again, as channels-last bfloat16 of `padded_shape`, and is only read.
    """

    blob: Value | ParameterUse
    part: Literal["data", "diff", "padded"]


@dataclass(frozen=True)
class LayerOps:
    """The ops of the layer at `position`, for one direction."""

    position: int
    ops: tuple[Op, ...]


@dataclass(frozen=True)
class Recipe:
    """The ops that make `out` from weights alone. With none, it is a weight itself.

    If `packable`, its one reader's binder may have it in a layout of its own.
    """

    out: Storage
    ops: tuple[Op, ...]
    packable: bool

    @cached_property
    def written(self) -> list[Storage]:
        return list(dict.fromkeys(tensor.storage for op in self.ops for tensor in op.writes()))

    @cached_property
    def weights(self) -> list[Storage]:
        read = dict.fromkeys(tensor.storage for op in self.ops for tensor in op.reads())
        return [each for each in read if each not in self.written] if self.ops else [self.out]

    @cached_property
    def outline(self) -> Hashable:
        """Equal for recipes that compute the same, given the same `weights`."""
        storages = self.weights + self.written
        numbered = {old: _numbered(place, old.dtype) for place, old in enumerate(storages)}

        def renamed(tensor: Tensor) -> Tensor:
            return replace(tensor, storage=numbered[tensor.storage])

        return numbered[self.out], self.out.shape, *(op.with_tensors(renamed) for op in self.ops)


@cache
def _numbered(place: int, dtype: Dtype) -> Storage:
    return Storage(f"number {place}", (), dtype)


@dataclass(frozen=True)
class Program:
    """Storages that are not in `blob_refs` or `constants`, nor the random key's, are its own.

    User code may change the `volatile` ones between forward and backward.
    """

    forward: tuple[LayerOps, ...]
    backward: tuple[LayerOps, ...]
    blob_refs: Mapping[Storage, BlobRef]
    top_shapes: Mapping[Value, Shape]
    constants: Mapping[Storage, Recipe] = field(default_factory=dict)
    volatile: frozenset[Storage] = frozenset()

    def own_storages(self) -> list[Storage]:
        """In the order of their first use."""
        used = (
            tensor.storage
            for op in all_ops(self.forward + self.backward)
            for _, tensor in op.operands()
        )
        return [
            storage
            for storage in dict.fromkeys(used)
            if storage not in self.blob_refs
            and storage not in self.constants
            and storage is not RANDOM_KEY.storage
        ]


def all_ops(stages: tuple[LayerOps, ...]) -> Iterator[Op]:
    return (op for stage in stages for op in stage.ops)


class Listing:
    """Forward's ops, then from `backward_start` on backward's. A pass edits it and rebuilds."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.ops = list(all_ops(program.forward + program.backward))
        self.backward_start = sum(len(stage.ops) for stage in program.forward)
        self.readers: dict[Storage, set[int]] = defaultdict(set)
        self._writers: dict[Hashable, list[int]] = defaultdict(list)
        for index, op in enumerate(self.ops):
            self._note_reads(index)
            for memory in {self.memory_of(tensor) for tensor in op.writes()}:
                self._writers[memory].append(index)

    def memory_of(self, tensor: Tensor) -> Hashable:
        """Equal for tensors that may overlap: the users of a shared weight each have a storage."""
        ref = self._program.blob_refs.get(tensor.storage)
        return (
            (ref.blob.entry, ref.part)
            if ref and isinstance(ref.blob, ParameterUse)
            else tensor.storage
        )

    def is_own(self, tensor: Tensor) -> bool:
        return tensor.storage not in self._program.blob_refs

    def is_temporary(self, tensor: Tensor) -> bool:
        """Whether the tensor is a whole storage of the program's own, which one op writes."""
        return self.is_own(tensor) and tensor.is_whole and len(self._writers[tensor.storage]) == 1

    def sole_writer(self, tensor: Tensor) -> int | None:
        """The one op that writes a storage of the program's own, if the tensor is all of that.

        Unlike `is_temporary`, it allows any layout.
        """
        writers = self._writers[tensor.storage]
        return writers[0] if self.is_own(tensor) and covers(tensor) and len(writers) == 1 else None

    def definition(self, index: int) -> Map | None:
        """The op, if it is a map whose expression may stand for its output ever after."""
        op = self.ops[index]
        if not (isinstance(op, Map) and self.is_temporary(op.out)):
            return None
        return None if self._is_searched(op.out.storage) else op

    def _is_searched(self, storage: Storage) -> bool:
        """Whether its maximum is taken, and then sought in it. No two kernels need round alike."""
        readers = [self.ops[index] for index in self.readers[storage]]
        return any(isinstance(op, Reduce) and op.maximum for op in readers) and any(
            isinstance(side, Tensor) and side.storage is storage
            for op in readers
            if isinstance(op, Map | Reduce)
            for node in nodes(op.expression)
            if isinstance(node, Apply) and node.function is Function.EQUAL
            for side in node.operands
        )

    def users(self, storage: Storage) -> set[int]:
        """The ops that read or write a storage of the program's own."""
        return self.readers[storage].union(self._writers[storage])

    def is_read_in_backward(self, storage: Storage) -> bool:
        return any(index >= self.backward_start for index in self.readers[storage])

    def changes(self, tensors: Iterable[Tensor], after: int, until: int) -> bool:
        """Whether an op past `after`, and up to `until` itself, writes to one of the tensors."""
        if self._program.volatile and after < self.backward_start <= until:
            tensors = list(tensors)
            if any(tensor.storage in self._program.volatile for tensor in tensors):
                return True
        writers = (self._writers[self.memory_of(tensor)] for tensor in tensors)
        return any(bisect_right(each, after) < bisect_right(each, until) for each in writers)

    def depend(self, first: Op, second: Op) -> bool:
        """Whether one of the ops writes what the other touches, so that their order matters."""

        def overwrites(writer: Op, other: Op) -> bool:
            written = set(map(self.memory_of, writer.writes()))
            return any(self.memory_of(tensor) in written for _, tensor in other.operands())

        return overwrites(first, second) or overwrites(second, first)

    def change_inputs(self, index: int, op: Op) -> None:
        """Puts in an op that has the same outputs."""
        self.forget_reads(index)
        self.ops[index] = op
        self._note_reads(index)

    def forget_reads(self, index: int) -> None:
        for tensor in self.ops[index].reads():
            self.readers[tensor.storage].discard(index)

    def rebuild(self, replaced: Mapping[int, Sequence[Op]]) -> Program:
        """The program, in which any number of ops stand in each place that `replaced` names."""
        places = iter(enumerate(self.ops))

        def rebuilt(stage: LayerOps) -> LayerOps:
            own = (next(places) for _ in stage.ops)
            ops = (op for index, old in own for op in replaced.get(index, (old,)))
            return replace(stage, ops=tuple(ops))

        forward = tuple(map(rebuilt, self._program.forward))
        backward = tuple(map(rebuilt, self._program.backward))
        return replace(self._program, forward=forward, backward=backward)

    def _note_reads(self, index: int) -> None:
        for tensor in self.ops[index].reads():
            self.readers[tensor.storage].add(index)
