"""Runs a segment, binding its ops again whenever it meets new shapes."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from grouphead.backends.base import Array, Backend, Launch, collector_paused
from grouphead.compiler.graph import Node
from grouphead.compiler.lowering import LoweringContext
from grouphead.compiler.parameters import ParameterUse
from grouphead.compiler.passes.memory_plan import MemoryPlan
from grouphead.compiler.pipeline import Passes, compile_segment
from grouphead.compiler.program import RANDOM_KEY, BlobRef, LayerOps, Program, all_ops
from grouphead.errors import InputError
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Storage
from grouphead.ir.wiring import Value
from grouphead.runtime.constants import Constants, ConstantStore
from grouphead.runtime.memory import SyncedMemory, device_access
from grouphead.runtime.slot import Slot


class Arena:
    """As large as the largest plan met. Segments whose passes never interleave may share one.

    `holder` stands for the forward pass whose saved values are in it, if any.
    """

    def __init__(self, backend: Backend) -> None:
        self.memory = SyncedMemory(backend, 0)
        self.holder: object = None

    def reserve(self, size: int) -> None:
        if size > self.memory.size:
            self.memory.resize(size)
            self.holder = None

    def part(self, offset: int, size: int) -> Array:
        return self.memory.buffer()[offset : offset + size]


_CACHED_BINDINGS = 8


@dataclass(frozen=True)
class LayerProgress:
    """Told the position of a layer whose work has been queued: at least of those in `positions`."""

    tell: Callable[[int], None]
    positions: frozenset[int]

    def __call__(self, position: int) -> None:
        self.tell(position)


class _Direction:
    """Forward or backward, in as few launches as the reports of progress allow."""

    def __init__(
        self,
        backend: Backend,
        stages: Sequence[tuple[int, Sequence[Launch]]],
        padded: Sequence[Slot],
        written: Sequence[SyncedMemory],
    ) -> None:
        self._backend, self._stages = backend, stages
        self._padded, self._written = padded, written
        self._stretches: dict[frozenset[int], list[tuple[Launch, int]]] = {}

    def run(self, progress: LayerProgress | None) -> None:
        stops = progress.positions if progress else frozenset()
        if stops not in self._stretches:
            self._stretches[stops] = list(self._cut(stops))
        for slot in self._padded:
            slot.update_padded()
        # Binding has just taken in the host's writes.
        with device_access(writes=self._written):
            for launch, position in self._stretches[stops]:
                launch()
                if progress:
                    progress(position)

    def _cut(self, stops: frozenset[int]) -> Iterator[tuple[Launch, int]]:
        launches: list[Launch] = []
        for position, own in self._stages:
            launches += own
            if position in stops or position == self._stages[-1][0]:
                yield self._backend.combine(launches), position
                launches = []


@dataclass(frozen=True)
class _Binding:
    top_shapes: Sequence[tuple[Slot, Shape]]
    constants: Constants
    forward: _Direction
    backward: _Direction


class Segment:
    """All of a segment's bindings share one arena, so memory is that of the largest shape met."""

    def __init__(
        self,
        nodes: Sequence[Node],
        plan: LoweringContext,
        passes: Passes,
        slots: Mapping[Value | ParameterUse, Slot],
        backend: Backend,
        random_key: Array,
        arena: Arena,
    ) -> None:
        self.nodes, self.arena = nodes, arena
        self._plan, self._passes, self._slots = plan, passes, slots
        self._backend, self._random_key = backend, random_key
        made = {top for node in nodes for top in node.tops}
        read = (bottom for node in nodes for bottom in node.bottoms if bottom not in made)
        self._incoming = {value: slots[value] for value in read}
        self._bindings: OrderedDict[tuple[Shape, ...], _Binding] = OrderedDict()
        self.constants = ConstantStore(backend)
        self._memories: list[SyncedMemory] = []
        self._buffers: list[Array] = []

    def reshape(self) -> None:
        self._bind(self._shapes())

    def forward(self, progress: LayerProgress | None = None) -> None:
        shapes = self._shapes()
        binding = self._bind(shapes)
        binding.constants.refresh()
        binding.forward.run(progress)
        self.arena.holder = self, shapes

    def backward(self, progress: LayerProgress | None) -> None:
        if not any(node in self._plan.gradients.layers for node in self.nodes):
            return
        shapes = self._shapes()
        if self.arena.holder != (self, shapes):
            raise InputError(
                "backward needs a fresh forward pass at the current shapes; call forward first",
                layer=self.nodes[-1].name,
            )
        self._bind(shapes).backward.run(progress)
        if self._passes.reuse == "full":
            self.arena.holder = None

    def compile(self, shapes: Mapping[Value, Shape]) -> tuple[Program, MemoryPlan]:
        """What would run, and what the arena would hold, had the bottoms these shapes."""
        incoming = {value: shapes[value] for value in self._incoming}
        return compile_segment(self.nodes, incoming, self._plan, self._passes)

    def forget_bindings(self) -> None:
        self._bindings.clear()

    def _shapes(self) -> tuple[Shape, ...]:
        return tuple([slot.shape for slot in self._incoming.values()])

    def _bind(self, shapes: tuple[Shape, ...]) -> _Binding:
        binding = self._bindings.get(shapes)
        if binding is not None:
            self._bindings.move_to_end(shapes)
            for slot, shape in binding.top_shapes:
                slot.reshape(shape)
            if not self._buffers_moved():
                return binding
        incoming = dict(zip(self._incoming, shapes, strict=True))
        # The collector would walk the growing program over and over: half of a deep net's build.
        with collector_paused():
            compiled = compile_segment(self.nodes, incoming, self._plan, self._passes)
            binding = self._new_binding(*compiled)
        self._bindings[shapes] = binding
        if len(self._bindings) > _CACHED_BINDINGS:
            self._bindings.popitem(last=False)
        return binding

    def _buffers_moved(self) -> bool:
        """Takes in the host's writes. If a blob has outgrown its buffer, all bindings are void."""
        buffers = [memory.buffer() for memory in self._memories]
        if len(buffers) == len(self._buffers) and all(map(operator.is_, buffers, self._buffers)):
            return False
        self._buffers = buffers
        self._bindings.clear()
        return True

    def _new_binding(self, program: Program, layout: MemoryPlan) -> _Binding:
        top_shapes = [(self._slots[top], shape) for top, shape in program.top_shapes.items()]
        for slot, shape in top_shapes:
            slot.reshape(shape)
        self.arena.reserve(layout.size)
        visible = {
            storage: self._memory(storage, ref) for storage, ref in program.blob_refs.items()
        }
        self._memories = [self.arena.memory, *visible.values()]
        self._buffers_moved()
        buffers = {storage: memory.values() for storage, memory in visible.items()}
        buffers[RANDOM_KEY.storage] = self._random_key
        for storage, offset in layout.offsets.items():
            buffers[storage] = self.arena.part(offset, storage.reals)
        constants = self.constants.bind(program, visible, buffers)
        padded = {
            storage: self._slots[ref.blob]
            for storage, ref in program.blob_refs.items()
            if ref.part == "padded"
        }

        def bind(stages: tuple[LayerOps, ...]) -> _Direction:
            written = {tensor.storage for op in all_ops(stages) for tensor in op.writes()}
            read = {tensor.storage for op in all_ops(stages) for tensor in op.reads()}
            return _Direction(
                self._backend,
                [(s.position, [self._backend.bind(op, buffers) for op in s.ops]) for s in stages],
                [slot for storage, slot in padded.items() if storage in read],
                [visible[storage] for storage in written & visible.keys()],
            )

        return _Binding(top_shapes, constants, bind(program.forward), bind(program.backward))

    def _memory(self, storage: Storage, ref: BlobRef) -> SyncedMemory:
        slot = self._slots[ref.blob]
        if ref.part == "padded":
            return slot.padded(storage.reals)
        return slot.data if ref.part == "data" else slot.diff
