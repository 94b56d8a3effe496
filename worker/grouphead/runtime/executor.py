"""Builds a graph on a back end, and runs its passes."""

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from grouphead.backends.base import Backend
from grouphead.compiler.caffe_blobs import plan_caffe_gradients
from grouphead.compiler.caffe_quirks import describe_quirk
from grouphead.compiler.gradients import GradientPlan, plan_gradients
from grouphead.compiler.graph import Graph, Node, with_traced_layers
from grouphead.compiler.lowering import LoweringContext
from grouphead.compiler.parameters import ParameterTable, ParameterUse, build_table
from grouphead.compiler.pipeline import Passes
from grouphead.compiler.segments import Keep, partition
from grouphead.compiler.shapes import infer
from grouphead.compiler.weights import Weights, match_weights
from grouphead.errors import InputError
from grouphead.ir.ops import PooledMap, UnpooledLoop
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.wiring import Value
from grouphead.layers.base import DeclaredParameter
from grouphead.layers.normalization import BatchNorm
from grouphead.runtime.caffe_memory import CaffeMemory, ViewLayer
from grouphead.runtime.input.data_layers import DataPart, SourcePart, create_part
from grouphead.runtime.input.mixing import fed_part
from grouphead.runtime.input.sources import NetData, allow_gaps, check_labels
from grouphead.runtime.memory import SyncedMemory
from grouphead.runtime.parameters import FlatParameters, Parameters
from grouphead.runtime.python.runner import PythonLayer
from grouphead.runtime.segment import Arena, LayerProgress, Segment
from grouphead.runtime.shape_cache import ShapeCache
from grouphead.runtime.slot import Slot
from grouphead.spec.net import Phase

Part = Segment | PythonLayer | DataPart | ViewLayer


@dataclass(frozen=True)
class BuildOptions:
    """How to build a net.

    A net `for_solver` has flat parameters, and leaves updates to running statistics to the solver.
    Without `optimize`, the compiler's optional passes are off. With `recompute`, backward computes
    cheap activations again. A net `as_caffe` keeps all its blobs, and follows Caffe's rules for
    them and for its statistics; see `compiler/caffe_blobs.py`.
    """

    keep: Keep = "all"
    seed: int = 0
    gradients: bool = True
    for_solver: bool = False
    optimize: bool = True
    recompute: bool = False
    as_caffe: bool = False

    def passes(self, backend: Backend) -> Passes:
        if not self.optimize:
            return Passes()
        # Whoever looks at blobs from Python may also run backward twice.
        is_driven_by_hand = self.keep == "all" or not self.for_solver
        return Passes(
            fuse=True,
            recompute=self.recompute,
            channels_last=backend.prefers_channels_last,
            vocabularies=backend.device.is_gpu and backend.numerics.precision != "float32",
            bfloat16=backend.device.is_gpu and backend.numerics.precision == "bfloat16",
            pad=backend.device.is_gpu,
            integers=backend.stores_integers,
            accumulate=backend.device.is_gpu,
            wide_loops=backend.device.is_gpu,
            epilogues=backend.device.is_gpu,
            fuse_pooling={PooledMap, UnpooledLoop} <= backend.binders.keys(),
            constants=not self.for_solver,
            post_ops=not self.for_solver and not backend.device.is_gpu,
            reuse="repeatable" if is_driven_by_hand else "full",
        )


class Executor:
    """A net's memory and launches. Every method is called inside the back end's `activate`.

    A job's `data` is loaded only by `load`, so that a pass can also run on inputs set by hand.
    """

    def __init__(
        self,
        graph: Graph,
        backend: Backend,
        settings: BuildOptions,
        weights: Weights | None = None,
        share_from: Self | None = None,
        data: NetData | None = None,
    ) -> None:
        graph = with_traced_layers(graph)
        self.graph, self.backend, self.settings = graph, backend, settings
        self.losses = graph.losses
        self.slots = {v: Slot.new(backend) for v in partition(graph, settings.keep).visible}
        self.loss_slots: dict[Value, Slot] = {}
        """Each loss's data, with a diff that holds its weight until user code changes it."""
        self._caffe = CaffeMemory(graph, self.slots) if settings.as_caffe else None
        self.python_layers: dict[Node, PythonLayer] = {}
        self.data_layers: dict[Node, DataPart] = {}
        self.built_shapes: dict[Value, Shape] = {}
        self._fed: list[SourcePart] = []
        if data is not None:
            node = graph.nodes[next(iter(data.blobs)).producer]
            self._fed.append(fed_part(node, self.slots, backend, data))
        self._random_key = backend.allocate(3, np.uint64)
        self._steps = [node.step for node in graph.nodes if node.step]
        table = build_table(graph, self._set_up_layers())
        self.gradients = self._plan_gradients(table)
        # A test net would repeat the notice.
        if (settings.as_caffe or graph.spec.is_from_caffe) and share_from is None:
            quirk = describe_quirk(graph, self.gradients, as_caffe=settings.as_caffe)
            if quirk:
                logging.getLogger("grouphead").warning(quirk)
        self._spent_weights = self._find_spent_weights()
        self.flat = FlatParameters(table, backend) if settings.for_solver else None
        self.parameters = Parameters(table, backend, self.flat)
        if settings.as_caffe:
            self.parameters.let_move()
        stored, self.weight_report = match_weights(table, weights or {})
        shared = self.parameters.share_from(share_from.parameters) if share_from else set()
        for entry in table.entries:
            if entry in shared:
                continue
            if entry in stored:
                self.parameters.load({entry: stored[entry]})
            elif layer := self.python_layers.get(entry.owner):
                self.parameters.load({entry: layer.initial_parameters[entry.index].get_data()})
            else:
                self.parameters.fill(entry, settings.seed)
        self._connect_python_layers()
        self.shape_cache: ShapeCache = share_from.shape_cache if share_from else ShapeCache(backend)
        self._transient = share_from._spare_arena() if share_from else Arena(backend)
        self._parts = self._assemble()
        self.begin_pass(0)

    @property
    def parts(self) -> Sequence[Part]:
        return self._parts

    @property
    def segments(self) -> list[Segment]:
        return [part for part in self._parts if isinstance(part, Segment)]

    @property
    def sources(self) -> list[SourcePart]:
        return self._fed + [p for p in self.data_layers.values() if isinstance(p, SourcePart)]

    def transparent(self) -> Self:
        """The same net, Python layers and weights, but with every blob kept and no passes."""
        twin = copy.copy(self)
        twin.settings = replace(self.settings, keep="all", optimize=False)
        everything = partition(self.graph, "all").visible
        twin.slots = {v: self.slots.get(v) or Slot.new(self.backend) for v in everything}
        twin.shape_cache = ShapeCache(self.backend)
        twin._transient = Arena(self.backend)
        twin._parts = twin._assemble()
        return twin

    def allow_backward(self) -> None:
        """A script may run a test net backward. Until it drives one, tests save nothing."""
        if self.settings.as_caffe and not self.settings.gradients:
            self.settings = replace(self.settings, gradients=True)
            self.gradients = self._plan_gradients(self.parameters.table)
            self._connect_python_layers()
            self._parts = self._assemble()

    def share_from(self, other: Self) -> None:
        slots = self.parameters.slots.values()
        before = [slot.data for slot in slots]
        self.parameters.share_from(other.parameters)
        if before == [slot.data for slot in slots]:
            return
        self._connect_python_layers()
        for segment in self.segments:
            segment.forget_buffers()

    def begin_pass(self, step: int, shard: int = 0, num_shards: int = 1) -> None:
        """Sets what the next passes' samples and random numbers follow from."""
        key = np.array([self.settings.seed, step, shard], np.uint64)
        self.backend.upload(self._random_key, key)
        for value in self._steps:
            self.slots[value].data.fill(step)
        for layer in self.python_layers.values():
            layer.begin_pass(step, shard, num_shards)
        for part in (*self._fed, *self.data_layers.values()):
            part.begin_pass(step, shard, num_shards)

    def expect_shards(self, own: range) -> None:
        """Says which shards of each step this net runs, and so which to read ahead."""
        for part in (*self._fed, *self.data_layers.values()):
            part.own = own

    def load(self) -> None:
        """Puts this pass's shard of the job's data into the inputs."""
        for part in self._fed:
            part.forward()

    def reshape(self) -> None:
        for part in self._parts:
            part.reshape()

    def forward(self, span: range | None = None, progress: LayerProgress | None = None) -> None:
        """`span` holds the positions of the layers to run."""
        self.forward_parts(self._parts if span is None else self._within(span), progress)

    def forward_parts(self, parts: Sequence[Part], progress: LayerProgress | None = None) -> None:
        for part in parts:
            if isinstance(part, Segment):
                part.forward(progress)
                continue
            part.forward()
            if progress:
                progress(part.node.position)

    def seed_losses(self) -> None:
        """Starts a backward pass: puts back the weights that the last one may have overwritten."""
        for value in self._spent_weights:
            self.slots[value].diff.fill(self.losses[value])

    def backward(self, span: range | None = None, progress: LayerProgress | None = None) -> None:
        caffe = self._caffe
        due = caffe.due_sums(span) if caffe else []
        for part in reversed(self._parts if span is None else self._within(span)):
            if caffe and due and due[-1].producer >= part.nodes[0].position:
                caffe.add_up(due, part.nodes[0].position)
            part.backward(progress)
        if caffe and due:
            caffe.add_up(due, 0)

    def check_resized_parameters(self) -> None:
        """A script may give a parameter any size, as to save it, but a pass needs the layer's."""
        for use, slot in self.parameters.slots.items():
            if slot.was_resized and not use.node.is_python:
                if slot.size != use.entry.size:
                    raise use.node.spec.error(
                        f"parameter {use.index} was reshaped to {describe(slot.shape)}, but the "
                        f"layer needs {describe(use.shape)}; save the weights, and load them into "
                        "a net whose layer has that shape"
                    )
                slot.was_resized = False
                for segment in self.segments:
                    segment.forget_buffers()

    def memories(self) -> Iterator[SyncedMemory]:
        """All that user code can reach from outside a layer."""
        for slot in (*self.slots.values(), *self.parameters.slots.values()):
            yield slot.data
            yield slot.diff

    def _set_up_layers(self) -> dict[Node, Sequence[DeclaredParameter]]:
        """Gives every blob its first shape, and learns each layer's parameters."""
        graph, shapes, caffe = self.graph, self.built_shapes, self._caffe
        declared: dict[Node, Sequence[DeclaredParameter]] = {}
        for node in graph.nodes:
            if node.is_python:
                path, seed = graph.spec.python_path, self.settings.seed
                if caffe:
                    caffe.place_tops(node, None)
                bottoms = caffe.bottoms(node) if caffe else None
                layer = PythonLayer(node, self.slots, self.backend, path, seed, bottoms)
                self.python_layers[node] = layer
                tops: Sequence[Shape] = [self.slots[top].shape for top in node.tops]
                declared[node] = [
                    DeclaredParameter(own.shape, None) for own in layer.initial_parameters
                ]
            elif node.reads_files:
                tops, declared[node] = self._set_up_data(node), ()
            else:
                tops, declared[node] = infer(node, [shapes[bottom] for bottom in node.bottoms])
                if caffe:
                    caffe.place_tops(node, tops)
                if node.is_data:
                    self._set_up_data(node)
            for top, shape in zip(node.tops, tops, strict=True):
                shapes[top] = graph.fed.get(top, shape)
                if top in self.slots:
                    self.slots[top].reshape(shapes[top])
                if top in self.losses:
                    self._set_weight(top)
            for number in filter(None, (node.factor, node.step)):
                shapes[number] = ()
                self.slots[number].set_data(np.ones(()))
        allow_gaps(graph, (part.data for part in self.sources))
        check_labels(graph, shapes, (part.data for part in self.sources))
        return declared

    def _set_weight(self, loss: Value) -> None:
        slot = self._caffe.loss_slot(loss) if self._caffe else self.slots[loss]
        self.loss_slots[loss], slot.diff.blank = slot, self.losses[loss]
        slot.diff.fill(self.losses[loss])

    def _plan_gradients(self, table: ParameterTable) -> GradientPlan:
        if self._caffe is None:
            return plan_gradients(self.graph, table) if self.settings.gradients else GradientPlan()
        gradients = plan_caffe_gradients(self.graph, table, self._caffe.in_place)
        self._caffe.follow(gradients)
        return gradients if self.settings.gradients else GradientPlan()

    def _find_spent_weights(self) -> list[Value]:
        """The losses whose diffs also serve for gradients. Caffe never restores a weight."""

        def is_spent(loss: Value) -> bool:
            node = self.graph.nodes[loss.producer]
            is_in_place = loss.name in node.spec.bottom
            layer = self.python_layers.get(node)
            may_write = layer is not None and not layer.instance._as_caffe
            return is_in_place or may_write or loss in self.gradients.writers

        return [] if self._caffe else [loss for loss in self.losses if is_spent(loss)]

    def _set_up_data(self, node: Node) -> Sequence[Shape]:
        self.data_layers[node] = create_part(node, self.slots, self.backend, self.settings.seed)
        return [self.slots[top].shape for top in node.tops]

    def _connect_python_layers(self) -> None:
        for node, layer in self.python_layers.items():
            uses = self.parameters.table.uses.get(node, ())
            stored = [self.parameters.slots[use] for use in uses]
            layer.connect(stored, self.gradients.layers.get(node))

    def _assemble(self) -> list[Part]:
        cut = partition(self.graph, self.settings.keep)
        caffe = self._caffe
        plan = LoweringContext(
            self.parameters.table,
            self.gradients,
            cut.visible,
            self.settings.for_solver and not caffe,
            caffe.in_place if caffe else None,
        )
        passes = self.settings.passes(self.backend)
        if self.graph.phase == Phase.TRAIN:
            # Its weights change at every step, so copies of them would only take memory.
            passes = replace(passes, constants=False)
        slots: dict[Value | ParameterUse, Slot] = dict(
            [*self.slots.items(), *self.parameters.slots.items()]
        )
        return [
            self.python_layers.get(nodes[0])
            or self.data_layers.get(nodes[0])
            or (caffe and caffe.views.get(nodes[0]))
            or Segment(
                nodes,
                plan,
                passes,
                caffe.seen_by(nodes[0], slots) if caffe else slots,
                self.backend,
                self._random_key,
                self._arena(nodes),
                self.shape_cache,
            )
            for nodes in cut.parts
        ]

    def _arena(self, nodes: Sequence[Node]) -> Arena:
        """Segments that save nothing for backward all use one."""
        saves = any(node in self.gradients.layers for node in nodes)
        return Arena(self.backend) if saves else self._transient

    def _spare_arena(self) -> Arena:
        """One that another net may use between this net's steps."""
        if not self.segments or self.settings.passes(self.backend).reuse != "full":
            return self._transient
        return max(self.segments, key=lambda segment: len(segment.nodes)).arena

    def _within(self, span: range) -> list[Part]:
        parts = [p for p in self._parts if any(node.position in span for node in p.nodes)]
        for part in parts:
            if not all(node.position in span for node in part.nodes):
                raise InputError(
                    f'layers "{part.nodes[0].name}" to "{part.nodes[-1].name}" run as one; '
                    'to start or end among them, build the net with keep="all"'
                )
        return parts


UNSHAPED = (0,)
"""The shape of an input that was declared with none, until it is fed."""


class UnshapedExecutor(Executor):
    """Parameters take the shapes of the stored weights, and blobs get theirs in the first pass.

    That pass checks the weights against what each layer needs. All layers are built-in ones.
    """

    def __init__(self, graph: Graph, backend: Backend, settings: BuildOptions, weights: Weights):
        self._shapes = {name: [each.shape for each in weights[name]] for name in weights}
        super().__init__(graph, backend, settings, weights)

    def reshape(self) -> None:
        self._require_inputs()
        super().reshape()

    def forward(self, span: range | None = None, progress: LayerProgress | None = None) -> None:
        if span is None or span.start == 0:
            self._require_inputs()
        super().forward(span, progress)

    def _set_up_layers(self) -> dict[Node, Sequence[DeclaredParameter]]:
        for node in self.graph.nodes:
            if node.is_input:
                for top, shape in zip(node.tops, node.layer.top_shapes([], 1), strict=True):
                    self.slots[top].reshape(shape)
        return {
            node: [
                DeclaredParameter(shape, None, is_statistic=isinstance(node.layer, BatchNorm))
                for shape in self._shapes.get(node.name, ())
            ]
            for node in self.graph.nodes
        }

    def _require_inputs(self) -> None:
        for value in self.graph.inputs:
            if self.slots[value].shape == UNSHAPED:
                raise InputError(
                    f'input "{value.name}" has no values yet; pass them to forward, or if it is a '
                    "weight, check that the init net belongs to this predict net"
                )
