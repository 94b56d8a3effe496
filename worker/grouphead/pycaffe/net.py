"""pycaffe's Net."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from grouphead.compiler.parameters import caffe_definition
from grouphead.errors import InputError, suggest
from grouphead.formats.atomic import publish
from grouphead.formats.caffe.caffemodel import Weights, encode_caffemodel
from grouphead.formats.caffe.hdf5 import write_hdf5_weights
from grouphead.ir.shapes import describe
from grouphead.ir.wiring import Value
from grouphead.pycaffe import defaults
from grouphead.pycaffe.nccl import NCCL
from grouphead.runtime import net as engine
from grouphead.runtime.blob import Blob, ByName
from grouphead.runtime.input.data_layers import MemoryPart
from grouphead.runtime.partial import PartialPasses
from grouphead.spec.files import StrPath, expand_path

LayerCallback = Callable[[int], object]
Arrays = dict[str, NDArray[Any]]


class _EngineNet(engine.Net):
    _as_caffe = True


class Net:
    """`Net(file, phase, level=0, stages=None, weights=None)`, or `Net(file, weights, phase)`.

    The arrays that passes return are the blobs' own, so the next pass overwrites them.
    """

    def __init__(
        self,
        network_file: StrPath,
        phase: int | StrPath | None = None,
        level: int | None = None,
        stages: Sequence[str] | None = None,
        weights: StrPath | None = None,
    ) -> None:
        if isinstance(phase, str | os.PathLike) and phase not in ("train", "test"):
            weights, phase, level = phase, level, None
        net = _EngineNet(
            network_file,
            device=defaults.device_name(),
            phase=phase,
            seed=defaults.next_seed(),
            stages=stages or (),
            level=level,
        )
        self._wrap(net)
        if weights is not None:
            self.copy_from(weights)

    @classmethod
    def _over(cls, net: engine.Net) -> Self:
        wrapper = cls.__new__(cls)
        wrapper._wrap(net)
        return wrapper

    def _wrap(self, net: engine.Net) -> None:
        with engine.entered(net) as executor:
            self._passes, graph = PartialPasses(executor), executor.graph
        self._net, self._graph = net, graph
        self._forward_callbacks, self._backward_callbacks = _LayerCallbacks(), _LayerCallbacks()
        self.name, self.device = graph.spec.name, net.device
        self.inputs, self.outputs = net.inputs, net.outputs
        self._blobs_by_name, self._params_by_name = ByName(net.blobs), ByName(net.params)
        self.layers = list(net.layers)
        self._layer_names = [node.name for node in graph.nodes]
        self._blob_names, self._blobs = list(self.blobs), list(self.blobs.values())
        self._inputs, self._outputs = self._ids(graph.inputs), self._ids(graph.outputs)
        self.layer_dict = OrderedDict(zip(self._layer_names, self.layers, strict=True))
        self.top_names = OrderedDict((node.name, _names(node.tops)) for node in graph.nodes)
        self.bottom_names = OrderedDict((node.name, _names(node.bottoms)) for node in graph.nodes)
        weights = {value.name: weight for value, weight in graph.losses.items()}
        self.blob_loss_weights = OrderedDict((name, weights.get(name, 0.0)) for name in self.blobs)
        self._blob_loss_weights = list(self.blob_loss_weights.values())

    @property
    def blobs(self) -> OrderedDict[str, Blob]:
        return self._blobs_by_name

    @property
    def params(self) -> OrderedDict[str, list[Blob]]:
        return self._params_by_name

    def forward(
        self,
        blobs: Sequence[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **inputs: ArrayLike,
    ) -> Arrays:
        """The outputs, or with `end` that layer's tops, and `blobs`. Give all inputs or none."""
        span = self._passes.span(start, end)
        wanted = self._known(self.outputs if end is None else self.top_names[end], blobs)
        _require_all(inputs, self.inputs, "inputs")
        for name, values in inputs.items():
            _assign(self.blobs[name].data, values, name)
        self._run_forward(span)
        return {name: self.blobs[name].data for name in wanted}

    def backward(
        self,
        diffs: Sequence[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **output_diffs: ArrayLike,
    ) -> Arrays:
        """The diffs of the inputs, or with `end` of that layer's bottoms, and of `diffs`."""
        span = self._passes.span(end, start)
        wanted = self._known(self.inputs if end is None else self.bottom_names[end], diffs)
        _require_all(output_diffs, self.outputs, "outputs")
        for name, values in output_diffs.items():
            _assign(self.blobs[name].diff, values, name)
        self._run_backward(span)
        return {name: self.blobs[name].diff for name in wanted}

    def forward_all(self, blobs: Sequence[str] | None = None, **inputs: ArrayLike) -> Arrays:
        """`forward` for any number of samples. The results are copies."""
        batches = _Batches(inputs, self._blobs[0].shape[0])
        return batches.join([_copied(self.forward(blobs, None, None, **each)) for each in batches])

    def forward_backward_all(
        self,
        blobs: Sequence[str] | None = None,
        diffs: Sequence[str] | None = None,
        **arrays: ArrayLike,
    ) -> tuple[Arrays, Arrays]:
        """Both passes for any number of samples. `arrays` are inputs, and diffs of outputs."""
        self._known([], list(arrays), among=self.inputs + self.outputs)
        batches = _Batches(arrays, self._blobs[0].shape[0])
        results, gradients = [], []
        for batch in batches:
            inputs = {name: batch[name] for name in self.inputs if name in batch}
            seeds = {name: batch[name] for name in self.outputs if name in batch}
            results.append(_copied(self.forward(blobs, None, None, **inputs)))
            gradients.append(_copied(self.backward(diffs, None, None, **seeds)))
        return batches.join(results), batches.join(gradients)

    def reshape(self) -> None:
        self._net.reshape()

    def clear_param_diffs(self) -> None:
        self._net.clear_param_diffs()

    def set_input_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Gives the first MemoryData layer the samples that it steps through."""
        with engine.entered(self._net) as executor:
            parts = [each for each in executor.data_layers.values() if isinstance(each, MemoryPart)]
            if not parts:
                raise InputError(
                    "the net has no MemoryData layer; add one, or give its inputs to forward"
                )
            parts[0].set_arrays(data, labels, self._passes.batches[parts[0].node.position])

    def copy_from(self, filename: StrPath) -> None:
        """Takes the weights of the layers whose names match, from a file of any known format."""
        self._net.load(filename)

    load_hdf5 = copy_from

    def share_with(self, other: Net) -> None:
        self._net.share_with(other._net)

    def save(self, filename: StrPath) -> None:
        """Writes a binary caffemodel, whatever the file is called."""
        path = expand_path(filename)
        with engine.entered(self._net) as executor:
            layers = caffe_definition(executor.graph, executor.parameters.table)
        defaults.save_once(path, lambda: publish(path, encode_caffemodel(self._weights(), layers)))

    def save_hdf5(self, filename: StrPath) -> None:
        path = expand_path(filename)
        defaults.save_once(path, lambda: write_hdf5_weights(path, self._weights()))

    def before_forward(self, callback: LayerCallback) -> None:
        self._forward_callbacks.before.append(callback)

    def after_forward(self, callback: LayerCallback) -> None:
        self._forward_callbacks.after.append(callback)

    def before_backward(self, callback: LayerCallback) -> None:
        self._backward_callbacks.before.append(callback)

    def after_backward(self, callback: LayerCallback | NCCL) -> None:
        if not isinstance(callback, NCCL):
            self._backward_callbacks.after.append(callback)

    def _forward(self, start: int, end: int) -> float:
        """Runs the layers at these positions and between them, and gives their weighted loss."""
        span = self._span(start, end)
        self._run_forward(span)
        with engine.entered(self._net) as executor:
            losses = [slot for value, slot in executor.loss_slots.items() if value.producer in span]
            return float(sum(slot.data.read() @ slot.diff.read() for slot in losses))

    def _backward(self, start: int, end: int) -> None:
        self._run_backward(self._span(end, start))

    def _top_ids(self, layer: int) -> list[int]:
        return self._ids(self._graph.nodes[layer].tops)

    def _bottom_ids(self, layer: int) -> list[int]:
        return self._ids(self._graph.nodes[layer].bottoms)

    def _run_forward(self, span: range) -> None:
        def layers(part: range) -> None:
            with engine.entered(self._net):
                self._passes.forward(part, {})

        self._forward_callbacks.run(span, layers)

    def _run_backward(self, span: range) -> None:
        def layers(part: range) -> None:
            with engine.entered(self._net):
                self._passes.backward(part, {})

        self._backward_callbacks.run(span, layers, reverse=True)

    def _solver_forward(self) -> None:
        """A pass that the solver has begun, with the script's callbacks."""
        self._solver_pass(self._forward_callbacks, self._net._executor.forward, reverse=False)

    def _solver_backward(self) -> None:
        self._solver_pass(self._backward_callbacks, self._net._executor.backward, reverse=True)

    def _solver_pass(
        self, callbacks: _LayerCallbacks, layers: Callable[..., None], reverse: bool
    ) -> None:
        if not (callbacks.before or callbacks.after):
            layers()
            return
        before, after = (
            [functools.partial(engine.call_script, self._net, callback) for callback in each]
            for each in (callbacks.before, callbacks.after)
        )
        _LayerCallbacks([*before], [*after]).run(range(len(self.layers)), layers, reverse=reverse)

    def _span(self, first: int, last: int) -> range:
        if not 0 <= first <= last < len(self.layers):
            raise InputError(
                f"there are no layers from {first} to {last}; the net's are numbered from 0 to "
                f"{len(self.layers) - 1}"
            )
        return range(first, last + 1)

    def _known(
        self, usual: list[str], asked: Sequence[str] | None, among: Sequence[str] | None = None
    ) -> list[str]:
        names, among = [asked] if isinstance(asked, str) else asked or (), among or self._blob_names
        for name in names:
            if name not in among:
                raise InputError(f'there is no blob "{name}" here; {suggest(str(name), among)}')
        return [*usual, *names]

    def _ids(self, values: Iterable[Value]) -> list[int]:
        return [self._blob_names.index(name) for name in _names(values)]

    def _weights(self) -> Weights:
        with engine.entered(self._net) as executor:
            return executor.parameters.by_layer()


def _names(values: Iterable[Value]) -> list[str]:
    return [value.name for value in values if value.name]


def _require_all(given: Mapping[str, Any], wanted: Sequence[str], kind: str) -> None:
    if given and set(given) != set(wanted):
        raise InputError(
            f"arrays are given for {', '.join(given)}, but the net's {kind} are "
            f"{', '.join(wanted) or 'none'}; give all of them, or write to net.blobs instead"
        )


def _assign(target: NDArray[np.float32], values: ArrayLike, name: str) -> None:
    """Broadcasts as pycaffe does, but never one sample over a whole batch."""
    shape = np.shape(values)
    if shape[:1] == target.shape[:1] or np.size(values) == target.size:
        with contextlib.suppress(ValueError):
            target[...] = values
            return
    raise InputError(
        f'the array for blob "{name}" is {describe(shape)}, but the blob holds '
        f"{describe(target.shape)} numbers; reshape the blob first, or use forward_all"
    )


@dataclass
class _LayerCallbacks:
    """A script's functions around each layer, in one direction. Each is given the position."""

    before: list[LayerCallback] = field(default_factory=list)
    after: list[LayerCallback] = field(default_factory=list)

    def run(self, span: range, layers: Callable[[range], None], *, reverse: bool = False) -> None:
        """Runs `layers` over the span: at once if nobody is watching, and else one by one."""
        if not (self.before or self.after):
            layers(span)
            return
        positions: Iterable[int] = reversed(span) if reverse else span
        for position in positions:
            _call(self.before, position)
            layers(range(position, position + 1))
            _call(self.after, position)


def _call(callbacks: Sequence[LayerCallback], position: int) -> None:
    for callback in callbacks:
        callback(position)


class _Batches:
    """Cuts arrays of any length into a net's batches, and joins the results.

    The last batch is padded with zeros, and `join` drops the rows that come of them.
    """

    def __init__(self, arrays: Mapping[str, ArrayLike], size: int) -> None:
        self._arrays = {name: np.atleast_1d(values) for name, values in arrays.items()}
        lengths = {name: len(values) for name, values in self._arrays.items()}
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            raise InputError(
                "give the inputs by name, each with the same number of samples, and at least one; "
                f"the numbers given are {lengths}"
            )
        if not size:
            raise InputError("the net's batch has no rows; reshape its first blob")
        self._size, self._length = size, max(lengths.values())

    def __iter__(self) -> Iterator[Arrays]:
        for start in range(0, self._length, self._size):
            yield {
                name: self._padded(values[start : start + self._size])
                for name, values in self._arrays.items()
            }

    def join(self, results: Sequence[Arrays]) -> Arrays:
        """A blob with no row for each sample, such as a loss, keeps all that each batch gave."""
        joined = {}
        for name, first in results[0].items():
            rows = np.concatenate([np.atleast_1d(result[name]) for result in results])
            joined[name] = rows[: self._length] if first.shape[:1] == (self._size,) else rows
        return joined

    def _padded(self, rows: NDArray[Any]) -> NDArray[Any]:
        missing = self._size - len(rows)
        return np.pad(rows, [(0, missing)] + [(0, 0)] * (rows.ndim - 1)) if missing else rows


def _copied(arrays: Arrays) -> Arrays:
    return {name: values.copy() for name, values in arrays.items()}
