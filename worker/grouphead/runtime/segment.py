"""Runs a segment, binding its ops again whenever it meets new shapes."""

import operator
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from grouphead.backends.base import Array, Backend, Launch, collector_paused
from grouphead.compiler.graph import Node
from grouphead.compiler.lowering import LoweringContext
from grouphead.compiler.parameters import ParameterUse
from grouphead.compiler.passes.memory_plan import MemoryPlan
from grouphead.compiler.pipeline import Passes, compile_segment
from grouphead.compiler.program import BlobRef, Program, Recipe
from grouphead.compiler.templates import OpenOp, OpenPass, Sizes, Template, compile_template
from grouphead.errors import InputError
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Storage
from grouphead.ir.wiring import Value
from grouphead.runtime.constants import Constants, ConstantStore
from grouphead.runtime.memory import SyncedMemory, device_access
from grouphead.runtime.shape_cache import PreparedOp, ShapeCache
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


_RUNS_BEFORE_TIMING = 32
"""A later shape's plans are timed once it has run so often, since timing costs many passes."""

_MOST_MISSES = 4
"""A layer that pins a changing length is lowered again for each shape, which spares the passes.

If its ops then differ in more than their numbers this often, it loops over the length, and that
gains nothing.
"""

_LAUNCH_BYTES = 2000
"""Roughly what one launch holds on the host."""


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


@dataclass(eq=False)
class _Binding:
    """One set of shapes. `directions` hold addresses, so they go when a buffer moves."""

    template: Template
    sizes: Sizes
    ops: Mapping[OpenOp, PreparedOp]
    recipes: Sequence[Recipe]
    weights: Mapping[Storage, int]
    is_timed: bool
    constants: Constants | None = None
    directions: tuple[_Direction, _Direction] | None = None
    runs: int = 0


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
        cache: ShapeCache,
    ) -> None:
        self.nodes, self.arena = nodes, arena
        self._plan, self._passes, self._slots = plan, passes, slots
        self._backend, self._random_key, self._cache = backend, random_key, cache
        made = {top for node in nodes for top in node.tops}
        read = (bottom for node in nodes for bottom in node.bottoms if bottom not in made)
        self._incoming = {value: slots[value] for value in read}
        self.constants = ConstantStore(backend)
        self._templates: list[weakref.ref[Template]] = []
        self._bindings = weakref.WeakValueDictionary[tuple[Shape, ...], _Binding]()
        self._pins: Counter[Hashable] = Counter()
        self._latest: _Binding | None = None
        self._memories: list[SyncedMemory] = []
        self._buffers: list[Array] = []

    def reshape(self) -> None:
        self._directions(self._binding(self._shapes()))

    def forward(self, progress: LayerProgress | None = None) -> None:
        shapes = self._shapes()
        binding = self._binding(shapes)
        binding.runs += 1
        if binding.runs > _RUNS_BEFORE_TIMING and self._backend.times_plans > binding.is_timed:
            self._cache.drop(binding)
            binding = self._new_binding(shapes, binding.template, binding.sizes, timed=True)
        forward, _ = self._directions(binding)
        assert binding.constants is not None
        binding.constants.refresh()
        forward.run(progress)
        self.arena.holder = self, shapes

    def backward(self, progress: LayerProgress | None) -> None:
        if not any(node in self._plan.gradients.layers for node in self.nodes):
            return
        shapes = self._shapes()
        if self.arena.holder != (self, shapes) and not self._ready_from_blobs(shapes):
            raise InputError(
                "backward needs a fresh forward pass at the current shapes; call forward first",
                layer=self.nodes[-1].name,
            )
        self._directions(self._binding(shapes))[1].run(progress)
        if self._passes.reuse == "full":
            self.arena.holder = None

    def compile(self, shapes: Mapping[Value, Shape]) -> tuple[Program, MemoryPlan]:
        """What would run, and what the arena would hold, had the bottoms these shapes."""
        incoming = {value: shapes[value] for value in self._incoming}
        return compile_segment(self.nodes, incoming, self._plan, self._passes)

    def forget_buffers(self) -> None:
        """Each shape's launches are made again when it returns. Nothing is compiled for that."""
        for binding in self._bindings.values():
            binding.directions = None
        self._memories, self._buffers = [], []

    def _ready_from_blobs(self, shapes: tuple[Shape, ...]) -> bool:
        """Under Caffe's rules, a backward pass that reads only blobs needs no forward pass."""
        if self._plan.in_place is None:
            return False
        before = {top: self._slots[top].shape for node in self.nodes for top in node.tops}
        binding = self._binding(shapes)
        if binding.template.saves or any(self._slots[t].shape != s for t, s in before.items()):
            return False
        self._directions(binding)
        assert binding.constants is not None
        binding.constants.refresh()
        self.arena.holder = None
        return True

    def _shapes(self) -> tuple[Shape, ...]:
        return tuple([slot.shape for slot in self._incoming.values()])

    def _binding(self, shapes: tuple[Shape, ...]) -> _Binding:
        binding = self._bindings.get(shapes)
        if binding is None:
            # The first shape is most often the only one, and so is worth timing.
            timed = self._backend.times_plans and self._latest is None
            # The collector would walk the growing program again and again: half of a net's build.
            with collector_paused():
                binding = self._new_binding(shapes, *self._template_for(shapes), timed=timed)
        elif binding is not self._latest:
            self._latest = binding
            self._cache.touch(binding)
        for top, shape in binding.sizes.top_shapes:
            self._slots[top].reshape(shape)
        return binding

    def _template_for(self, shapes: tuple[Shape, ...]) -> tuple[Template, Sizes]:
        templates = [template for each in self._templates if (template := each())]
        for template in reversed(templates):
            if sizes := template.sizes(shapes):
                self._cache.touch(template)
                return template, sizes
        if templates and (code := templates[-1].pinned_by(shapes)) is not None:
            self._pins[code] += 1
        plain = frozenset(code for code, misses in self._pins.items() if misses <= _MOST_MISSES)
        incoming, general = dict(zip(self._incoming, shapes, strict=True)), bool(self._latest)
        plan = replace(self._plan, plain=plain)
        template = compile_template(self.nodes, incoming, plan, self._passes, general=general)
        self._templates = [*map(weakref.ref, templates), weakref.ref(template)]
        self._cache.keep(template, template.nbytes)
        return template, template.first_sizes()

    def _new_binding(
        self, shapes: tuple[Shape, ...], template: Template, sizes: Sizes, *, timed: bool
    ) -> _Binding:
        prepare, values = self._cache.prepare, sizes.values
        with self._backend.planning(timed):
            ops = {op: prepare(op.form, op.numbers(values), timed) for op in template.ops}
        recipes, weights, held = template.recipes(sizes)
        binding = _Binding(template, sizes, ops, recipes, weights, timed)
        self._latest = self._bindings[shapes] = binding
        self._cache.keep(binding, held + sizes.nbytes + _LAUNCH_BYTES * len(ops))
        return binding

    def _directions(self, binding: _Binding) -> tuple[_Direction, _Direction]:
        """Takes in the host's writes, and finds whether any blob has outgrown its buffer."""
        if binding.directions is None or self._buffers_moved():
            with collector_paused(), self._backend.planning(binding.is_timed):
                binding.directions = self._place(binding)
        return binding.directions

    def _buffers_moved(self) -> bool:
        return not all(map(operator.is_, [each.buffer() for each in self._memories], self._buffers))

    def _place(self, binding: _Binding) -> tuple[_Direction, _Direction]:
        template, sizes = binding.template, binding.sizes
        if sizes.arena > self.arena.memory.size:
            # So the old arena is freed before the new one is taken.
            self.forget_buffers()
            self.arena.reserve(sizes.arena)
        visible = list(map(self._memory, template.blobs, sizes.blobs))
        if self._buffers_moved():
            self.forget_buffers()
        # A parameter never outgrows its buffer, and only on a GPU has writes to take in.
        watched = (
            memory
            for ref, memory in zip(template.blobs, visible, strict=True)
            if self._backend.device.is_gpu or not isinstance(ref.blob, ParameterUse)
        )
        self._memories = list({*self._memories, self.arena.memory, *watched})
        self._buffers = [memory.buffer() for memory in self._memories]
        arena = self.arena.memory.buffer()
        weights = {storage: visible[n] for storage, n in binding.weights.items()}
        constants, handles = self.constants.bind(binding.recipes, weights)
        buffers = [memory.values() for memory in visible]
        buffers += [arena[at : at + n] for at, n in zip(sizes.offsets, sizes.own, strict=True)]
        buffers += [*handles, self._random_key, None]

        def place(each: OpenPass) -> _Direction:
            return _Direction(
                self._backend,
                [
                    (position, [binding.ops[op].bind(op.buffers(buffers)) for op in ops])
                    for position, ops in each.stages
                ],
                [self._slots[ref.blob] for ref in each.padded],
                [visible[n] for n in each.written],
            )

        directions = place(template.forward), place(template.backward)
        # Until now the old ones have kept the values, which need not be computed again.
        binding.constants = constants
        return directions

    def _memory(self, ref: BlobRef, size: int) -> SyncedMemory:
        slot = self._slots[ref.blob]
        if ref.part == "padded":
            return slot.padded(size)
        return slot.data if ref.part == "data" else slot.diff
