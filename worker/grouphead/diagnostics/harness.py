"""One layer on its own, whose passes can be repeated exactly."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.backends.base import Backend
from grouphead.compiler.graph import build_graph
from grouphead.ir.shapes import Shape
from grouphead.runtime.access import Access
from grouphead.runtime.executor import BuildOptions, Executor
from grouphead.runtime.python.layer import Layer
from grouphead.runtime.python.state import get_states, set_states
from grouphead.runtime.slot import Slot
from grouphead.spec.net import LayerSpec, NetSpec, Phase

Values = NDArray[np.float64]

BlobKey = str | int
"""A bottom by its name, or a parameter by its index."""


@dataclass(frozen=True)
class LayerUnderTest:
    """A layer, and the shapes at which it is set up. Its `propagate_down` is taken as given."""

    spec: LayerSpec
    shapes: Mapping[str, Shape]
    phase: Phase
    seed: int = 0
    python_path: tuple[str, ...] = ()


@dataclass(frozen=True)
class LayerInputs:
    """All that a pass may depend on: the layer's blobs, its `state_dict`s, and the pass's place."""

    blobs: Mapping[BlobKey, Values]
    states: Mapping[str, Any]
    place: tuple[int, int, int] = (0, 0, 1)
    """The step, the shard and the number of shards."""

    def with_blobs(self, changed: Mapping[BlobKey, Values]) -> "LayerInputs":
        return replace(self, blobs={**self.blobs, **changed})


class Harness:
    """With `rebuilds` set, each pass gets a new instance of the layer, with no old state."""

    def __init__(self, subject: LayerUnderTest, backend: Backend) -> None:
        self.subject, self.backend = subject, backend
        self.rebuilds = False
        self._access = Access(backend)
        self._graph = build_graph(_net_around(subject), subject.phase, subject.shapes)
        self._build()

    @property
    def differentiated(self) -> list[BlobKey]:
        """The blobs whose gradients `backward` gives."""
        wanted = self._net.gradients.layers.get(self.node)
        if wanted is None:
            return []
        bottoms = zip(self.node.bottoms, wanted.propagate_down, strict=True)
        names = dict.fromkeys(bottom.name for bottom, propagates in bottoms if propagates)
        return [*names, *(index for index, each in enumerate(wanted.param_diffs) if each)]

    @property
    def instance(self) -> Layer:
        """Of a Python layer."""
        return self._net.python_layers[self.node].instance

    def parameters(self) -> dict[BlobKey, Values]:
        with self._access():
            return {key: _data(slot) for key, slot in self._slots.items() if isinstance(key, int)}

    def states(self) -> dict[str, Any]:
        with self._access():
            return copy.deepcopy(get_states(self._net))

    def forward(self, point: LayerInputs) -> list[Values]:
        if self.rebuilds:
            self._build()
        with self._access(), np.errstate(all="ignore"):
            set_states(self._net, copy.deepcopy(point.states))
            for key, values in point.blobs.items():
                self._slots[key].set_data(values)
            self._net.begin_pass(*point.place)
            self._net.forward()
            return [_data(self._net.slots[top]) for top in self.node.tops]

    def backward(self, top_diffs: Sequence[Values]) -> dict[BlobKey, Values]:
        """Follows `forward`."""
        with self._access(), np.errstate(all="ignore"):
            for key, slot in self._slots.items():
                # Backward adds to a parameter's diff, and must overwrite all of a bottom's.
                slot.diff.fill(0 if isinstance(key, int) else np.nan)
            for top, diff in zip(self.node.tops, top_diffs, strict=True):
                self._net.slots[top].diff.write(diff)
            self._net.backward()
            slots = {key: self._slots[key] for key in self.differentiated}
            return {k: s.diff.read().reshape(s.shape).astype(np.float64) for k, s in slots.items()}

    def _build(self) -> None:
        with self._access():
            self._net = Executor(self._graph, self.backend, BuildOptions(seed=self.subject.seed))
        self.node, parameters = self._net.graph.nodes[-1], self._net.parameters
        self._slots: dict[BlobKey, Slot] = {
            bottom.name: self._net.slots[bottom] for bottom in self.node.bottoms
        }
        for use in parameters.table.uses.get(self.node, ()):
            self._slots[use.index] = parameters.slots[use]


def name_of(key: BlobKey) -> str:
    return f"parameter {key}" if isinstance(key, int) else f'bottom "{key}"'


def are_close(ours: Values, theirs: Values, tolerance: float) -> bool:
    """Relative to the largest finite element. NaN equals NaN."""
    if ours.shape != theirs.shape:
        return False
    largest = np.abs(ours[np.isfinite(ours)]).max(initial=0)
    return np.allclose(ours, theirs, rtol=0, atol=tolerance * largest, equal_nan=True)


def _net_around(subject: LayerUnderTest) -> NetSpec:
    # With a loss weight on every top, the layer runs backward from whatever diffs they are given.
    changes = {"include": (), "exclude": (), "loss_weight": (1.0,) * len(subject.spec.top)}
    return NetSpec(
        layers=(subject.spec.model_copy(update=changes),), python_path=subject.python_path
    )


def _data(slot: Slot) -> Values:
    return slot.get_data().astype(np.float64)
