"""Lays out a net's blobs as Caffe does, for a script that can see and change all of them.

A blob that is computed in place is one slot. The tops of a Reshape or the like are its bottom's
memory. Where several layers read a blob, each has a diff of its own, and the blob's is their sum.
"""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import TypeVar, cast

from grouphead.compiler.caffe_blobs import forked_values, is_view, type_of
from grouphead.compiler.gradients import GradientPlan
from grouphead.compiler.graph import Graph, Node
from grouphead.compiler.shapes import infer
from grouphead.ir.shapes import Shape
from grouphead.ir.wiring import Value
from grouphead.runtime.segment import LayerProgress
from grouphead.runtime.slot import Slot

_Key = TypeVar("_Key")


class ViewLayer:
    """A layer that only gives its bottom's memory another name and shape."""

    def __init__(self, node: Node, bottom: Slot, tops: Sequence[Slot]) -> None:
        self.node, self.nodes = node, (node,)
        self.bottom, self.tops = bottom, tops
        self.sums_diffs = False
        self._shapes: tuple[Shape, Shape] | None = None
        for top in tops:
            top.data = bottom.data
            if type_of(node) not in ("Flatten", "Split"):
                top.diff = bottom.diff

    def reshape(self) -> None:
        shape = self.bottom.shape
        if self._shapes is None or self._shapes[0] != shape:
            self._shapes = shape, infer(self.node, [shape])[0][0]
        for top in self.tops:
            top.reshape(self._shapes[1])

    forward = reshape

    def backward(self, progress: LayerProgress | None) -> None:
        if self.sums_diffs:
            self.bottom.diff.assign_sum([top.diff for top in self.tops])


class CaffeMemory:
    """It changes `slots` layer by layer, as the net is set up."""

    def __init__(self, graph: Graph, slots: dict[Value, Slot]) -> None:
        self.in_place: dict[Value, Value] = {}
        self.views: dict[Node, ViewLayer] = {}
        self._slots, self._forked = slots, forked_values(graph)
        self._bottoms: dict[Node, list[Slot]] = {}
        self._readers: dict[Value, list[int]] = {}
        self._summed: list[Value] = []

    def bottoms(self, node: Node) -> list[Slot]:
        """Those that the layer sees. A built-in one that reads a blob twice sees one slot."""
        if node not in self._bottoms:
            if node.is_python:
                self._bottoms[node] = [self._branch(node, each) for each in node.bottoms]
            else:
                own = {each: self._branch(node, each) for each in dict.fromkeys(node.bottoms)}
                self._bottoms[node] = [own[each] for each in node.bottoms]
        return self._bottoms[node]

    def seen_by(self, node: Node, slots: Mapping[_Key, Slot]) -> Mapping[_Key, Slot]:
        own = dict(zip(node.bottoms, self.bottoms(node), strict=True))
        return ChainMap(*cast("tuple[MutableMapping[_Key, Slot], ...]", (own, slots)))

    def place_tops(self, node: Node, shapes: Sequence[Shape] | None) -> None:
        """`shapes` are the tops', unless only the layer's own code knows them."""
        bottoms = self.bottoms(node)
        for index, top in enumerate(node.tops):
            earlier = next((each for each in node.bottoms if each.name == top.name), None)
            if earlier is None:
                continue
            # Caffe refuses the other cases, or computes nonsense. They keep separate versions.
            keeps_shape = shapes is None or shapes[index] == self._slots[earlier].shape
            if earlier in self._forked or not keeps_shape or is_view(node):
                return
            self.in_place[top], self._slots[top] = earlier, self._slots[earlier]
        if is_view(node):
            self.views[node] = ViewLayer(node, bottoms[0], [self._slots[t] for t in node.tops])

    def loss_slot(self, value: Value) -> Slot:
        slot = self._slots[value]
        return slot.branch() if value in self._forked else slot

    def follow(self, gradients: GradientPlan) -> None:
        self._summed = sorted(gradients.summed, key=lambda value: value.producer)
        for node, view in self.views.items():
            view.sums_diffs = type_of(node) == "Split" and node in gradients.layers
            if type_of(node) == "Flatten" and node in gradients.layers:
                old = view.bottom.diff
                for slot in self._slots.values():
                    for each in (slot, *slot.branches):
                        each.diff = view.tops[0].diff if each.diff is old else each.diff

    def due_sums(self, span: range | None) -> list[Value]:
        """The forked blobs whose diffs this backward pass adds up, the first to be done last."""
        return [
            value
            for value in self._summed
            if span is None
            or span.start <= value.producer < span.stop - 1
            or any(reader in span for reader in self._readers[value])
        ]

    def add_up(self, due: list[Value], position: int) -> None:
        """Does, and takes from `due`, those that were made at this position or later."""
        while due and due[-1].producer >= position:
            slot = self._slots[due.pop()]
            slot.diff.assign_sum([each.diff for each in slot.branches])

    def _branch(self, node: Node, bottom: Value) -> Slot:
        if bottom not in self._forked:
            return self._slots[bottom]
        self._readers.setdefault(bottom, []).append(node.position)
        return self._slots[bottom].branch()
