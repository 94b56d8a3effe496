"""Runs or compiles a net under chosen passes."""

from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

from grouphead.backends.base import in_order
from grouphead.backends.reference.backend import ReferenceBackend
from grouphead.compiler.gradients import plan_gradients
from grouphead.compiler.graph import build_graph, with_traced_layers
from grouphead.compiler.lowering import LoweringContext
from grouphead.compiler.parameters import build_table
from grouphead.compiler.pipeline import Passes, compile_segment
from grouphead.compiler.segments import partition
from grouphead.compiler.shapes import infer_graph
from grouphead.formats.net_files import load_net
from grouphead.runtime.executor import BuildOptions, Executor
from grouphead.spec.net import Phase

ALL = Passes(fuse=True, recompute=True, channels_last=True, reuse="full", poison=True)
ALL_ON_A_GPU = replace(
    ALL, integers=True, accumulate=True, wide_loops=True, epilogues=True, fuse_pooling=True
)


class Unfusing(ReferenceBackend):
    """Runs what the passes make for a GPU in float64, so that they can be checked exactly.

    Integers, and what fused ops do not store, get buffers of their own outside the arena.
    """

    def __init__(self):
        super().__init__(np.float64)
        self._outside = {}

    def bind(self, op, memory):
        steps = op.members if hasattr(op, "unstored") else [op]
        stored = {tensor.storage for _, tensor in op.operands()}
        placed = {}
        for storage in {x.storage for step in steps for _, x in step.operands()}:
            if storage not in stored:
                placed[storage] = np.full(storage.size, np.nan)
            elif storage.is_integer:
                key = memory[storage].ctypes.data, storage.size
                placed[storage] = self._outside.setdefault(key, np.full(storage.size, np.nan))
            else:
                placed[storage] = memory[storage]
        return in_order([ReferenceBackend.bind(self, step, placed) for step in steps])


@dataclass(frozen=True)
class _Chosen(BuildOptions):
    chosen: Passes = ALL

    def passes(self, backend):
        return self.chosen


def passes_off():
    """A context in which every net is built without the optional passes."""
    return mock.patch.object(BuildOptions, "passes", return_value=Passes())


def results(net, passes, backend=None, phase=Phase.TRAIN, keep=(), draw=None):
    """The outputs, parameters and gradients after two rounds, from fixed random inputs."""
    backend = backend or ReferenceBackend(np.float64)
    graph, rng = build_graph(load_net(net), phase), np.random.default_rng(0)
    draw = draw or (lambda rng, shape: rng.normal(size=shape))
    with backend.activate():
        executor = Executor(graph, backend, _Chosen(keep, chosen=passes))
        for slot in executor.parameters.slots.values():
            values = slot.get_data()
            slot.set_data(values + rng.uniform(0.05, 0.2, values.shape))
        for step in range(2):
            for value in graph.inputs:
                executor.slots[value].set_data(draw(rng, executor.slots[value].shape))
            executor.begin_pass(step)
            executor.forward()
            executor.seed_losses()
            executor.backward()
        kept = (*graph.outputs, *(graph.named[name] for name in keep))
        found = {value.name: executor.slots[value].get_data() for value in kept}
        for use, slot in executor.parameters.slots.items():
            found[use.entry.key] = slot.get_data()
            found[f"{use.entry.key} diff"] = slot.diff.read()
    return found


def compiled(net, passes, phase=Phase.TRAIN):
    """The program and the memory plan of a net that is one segment."""
    return compile_segment(*only_segment(net, phase), passes)


def only_segment(net, phase=Phase.TRAIN):
    """Its layers, the shapes of its inputs, and what lowering needs."""
    graph = with_traced_layers(build_graph(load_net(net), phase))
    known, cut = infer_graph(graph), partition(graph, ())
    table = build_table(graph, known.parameters)
    plan = LoweringContext(table, plan_gradients(graph, table), cut.visible, defers_statistics=True)
    (nodes,) = cut.parts
    return nodes, {v: known.shapes[v] for v in graph.inputs}, plan
