"""Passes as a user asks for them: over any stretch of layers, with blobs given by name."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from grouphead.errors import InputError, suggest
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.wiring import Value
from grouphead.runtime.executor import Executor
from grouphead.runtime.slot import Slot
from grouphead.runtime.versions import InPlaceVersions


class PartialPasses:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._graph = executor.graph
        self._versions = InPlaceVersions(executor)
        self._forwards = 0
        self.batches: Counter[int] = Counter()
        """How many each data layer has given, by its position."""
        self._forward_stop: int | None = None
        self._backward_start: int | None = None
        self._given_losses: set[Value] = set()

    def position(self, layer: str) -> int:
        names = [node.name for node in self._graph.nodes]
        if layer not in names:
            raise InputError(f'the net has no layer "{layer}"; {suggest(str(layer), names)}')
        return names.index(layer)

    def span(self, first: str | None, last: str | None) -> range:
        start = 0 if first is None else self.position(first)
        stop = len(self._graph.nodes) if last is None else self.position(last) + 1
        if stop <= start:
            raise InputError(f'layer "{first}" comes after layer "{last}"; swap start and end')
        return range(start, stop)

    def slot(self, name: str) -> Slot:
        value = self._graph.named.get(name)
        if value is None or value not in self._executor.slots:
            raise InputError(explain_absence(self._executor, name))
        return self._executor.slots[value]

    def forget(self) -> None:
        """The next pass draws the first one's random numbers, and starts from no carried state."""
        self._forwards, self._forward_stop = 0, None
        self.batches.clear()
        for node in self._graph.nodes:
            if node.state:
                self._executor.slots[node.state].data.fill(0)

    def reshape(self) -> None:
        self._versions.before_forward(self.span(None, None))
        self._executor.reshape()

    def forward(self, span: range, inputs: Mapping[str, Any]) -> None:
        for name, values in inputs.items():
            slot, array = self.slot(name), self._as_array(name, values)
            producer = next(n for n in self._graph.nodes if name in n.spec.top)
            if producer.position in span and not producer.is_input:
                raise InputError(
                    f'blob "{name}" is not an input, and layer "{producer.name}" would overwrite '
                    "it; pass start= to begin after that layer"
                )
            slot.reshape(array.shape)
            slot.data.write(array)
        if span.start != self._forward_stop:
            self._executor.begin_pass(self._forwards)
            self._forwards += 1
        self._count_batches(span)
        self._forward_stop, self._backward_start = span.stop, None
        self._versions.before_forward(span)
        self._executor.allow_backward()
        self._executor.check_resized_parameters()
        self._executor.forward(span)
        self._versions.after_forward(span)

    def backward(self, span: range, diffs: Mapping[str, Any]) -> None:
        self._executor.allow_backward()
        settings = self._executor.settings
        if not settings.gradients:
            raise InputError(
                "a solver's test net computes no gradients; build a Net of your own, and let it "
                "share weights with the solver's"
            )
        self._executor.check_resized_parameters()
        if span.stop != self._backward_start and not settings.as_caffe:
            self._begin_backward(span)
        self._backward_start = span.start
        for name, values in diffs.items():
            self._set_diff(name, values)
        self._versions.before_backward(span)
        self._executor.backward(span)
        self._versions.after_backward(span)

    def _count_batches(self, span: range) -> None:
        """A pass that leaves a data layer out must not make it skip a batch."""
        for node, layer in (self._executor.data_layers | self._executor.python_layers).items():
            if not node.bottoms and node.position in span:
                layer.begin_pass(self.batches[node.position], 0, 1)
                self.batches[node.position] += 1

    def _begin_backward(self, span: range) -> None:
        """Where the layer that overwrites a diff is left out, the others must add to zero."""
        executor = self._executor
        for value, writers in executor.gradients.writers.items():
            if writers[0] >= span.stop and any(position in span for position in writers):
                executor.slots[value].diff.fill(0)
        executor.seed_losses()
        while self._given_losses:
            loss = self._given_losses.pop()
            executor.slots[loss].diff.fill(executor.losses[loss])

    def _set_diff(self, name: str, values: Any) -> None:
        slot, array = self.slot(name), self._as_array(name, values)
        producer = self._graph.nodes[self._graph.named[name].producer]
        if not self._graph.spec.force_backward and producer not in self._executor.gradients.layers:
            raise InputError(
                f'no gradient flows from blob "{name}", since no loss depends on it or nothing '
                "below it learns; build the net with force_backward=True"
            )
        if not _same_but_for_ones(array.shape, slot.shape):
            raise InputError(
                f'the diff given for blob "{name}" is {describe(array.shape)}, '
                f"but the blob is {describe(slot.shape)}"
            )
        slot.diff.write(array)
        self._given_losses |= {self._graph.named[name]} & self._executor.losses.keys()

    def _as_array(self, name: str, values: Any) -> Any:
        backend = self._executor.backend
        if backend.device.is_gpu and hasattr(values, "__cuda_array_interface__"):
            return backend.xp.asarray(values)
        try:
            # NumPy would make NaN of None, and drop an imaginary part.
            if values is None or np.iscomplexobj(values):
                raise TypeError("None was given" if values is None else "these are complex")
            return np.asarray(values, backend.dtype)
        except (TypeError, ValueError) as error:
            raise InputError(f'blob "{name}" needs an array of real numbers: {error}') from None


def explain_absence(executor: Executor, name: str) -> str:
    if name in executor.graph.named:
        return f'blob "{name}" was not kept; build the net with keep=["{name}"] or keep="all"'
    return f'the net has no blob "{name}"; {suggest(str(name), executor.graph.named)}'


def _same_but_for_ones(first: Shape, second: Shape) -> bool:
    return [n for n in first if n != 1] == [n for n in second if n != 1]
