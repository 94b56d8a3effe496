"""A net as users drive it from Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from grouphead.backends.base import Device, Numerics
from grouphead.backends.selection import open_backend
from grouphead.compiler.graph import Graph, Node, build_graph
from grouphead.compiler.parameters import caffe_definition
from grouphead.compiler.segments import Keep
from grouphead.compiler.weights import WeightReport, Weights, match_weights
from grouphead.errors import InputError, Location
from grouphead.formats.net_files import NetSource, load_net
from grouphead.formats.pretrained import load_pretrained
from grouphead.formats.weights import read_weights, write_weights
from grouphead.ir.wiring import Value
from grouphead.runtime.access import Access
from grouphead.runtime.blob import Blob, ByName, ParameterList, blob_over
from grouphead.runtime.executor import BuildOptions, Executor, UnshapedExecutor
from grouphead.runtime.memory import HostCopies
from grouphead.runtime.partial import PartialPasses, explain_absence
from grouphead.runtime.python.layer import Layer
from grouphead.runtime.python.state import get_states, set_states
from grouphead.spec.base import Origin, Repeated, Seed, Spec
from grouphead.spec.documents import from_python
from grouphead.spec.files import StrPath
from grouphead.spec.job import Precision
from grouphead.spec.net import Phase
from grouphead.spec.validation import validate

Arrays = dict[str, NDArray[np.float32]]

if TYPE_CHECKING:
    from grouphead.traced.layer import TracedLayer
    from grouphead.traced.layer_type import Traced

    AnyLayer: TypeAlias = "Layer | TracedLayer | BuiltinLayer"


@dataclass(frozen=True)
class BuiltinLayer:
    """A built-in layer of a net. `blobs` are its parameters."""

    name: str
    type: str
    blobs: list[Blob]


class _Options(Spec):
    seed: Seed
    stages: Repeated[str]
    level: int | None


class Net:
    """A net on one device and in one phase, for life. Any thread may call it.

    `spec` is a YAML or prototxt file, a mapping like a job's `net`, a list of layers, or a
    pretrained model: "hf://owner/name", a folder of such files, or an ONNX file. `weights` is a
    file, or each layer's arrays by its name. `keep` names the blobs to keep besides inputs and
    outputs; keeping fewer than "all" is faster. With `force_backward`, `backward` gives every
    gradient, those of the inputs too, whether or not there is a loss. On a GPU, `precision` may
    be "tf32" or "bfloat16", and `deterministic` makes every run give the same bits.
    """

    _as_caffe = False

    def __init__(
        self,
        spec: NetSource,
        weights: StrPath | Weights | None = None,
        *,
        device: str = "auto",
        phase: str | int | None = None,
        keep: Keep = "all",
        seed: int = 0,
        force_backward: bool = False,
        stages: Sequence[str] = (),
        level: int | None = None,
        precision: Precision = "float32",
        deterministic: bool = False,
    ) -> None:
        given = {"seed": seed, "stages": stages, "level": level}
        options = validate(_Options, from_python(given, Origin()).value, Origin())
        model = load_pretrained(spec)
        net = load_net(spec) if model is None else model.net
        state = net.state.model_copy(
            update={
                "stage": (*net.state.stage, *options.stages),
                "level": net.state.level if level is None else options.level,
            }
        )
        forced = force_backward or net.force_backward
        net = net.model_copy(update={"state": state, "force_backward": forced})
        graph = build_graph(net, Phase.parse((state.phase or "test") if phase is None else phase))
        numerics = Numerics(precision, deterministic)
        stored, backend = _read(weights), open_backend(device, numerics)
        given_layers = set(stored)
        if model is not None:
            graph, stored = _with_outputs(graph, model.outputs), {**model.weights, **stored}
        access = Access(backend)
        with access():
            settings = BuildOptions(keep, options.seed, as_caffe=self._as_caffe)
            executor = Executor(graph, backend, settings, stored)
        if weights is not None:
            executor.weight_report.of(given_layers).require_a_match(_place(weights))
        self._adopt(executor, access)

    @staticmethod
    def from_caffe2(
        init_net: StrPath,
        predict_net: StrPath,
        *,
        device: str = "auto",
        keep: Keep = "all",
        inputs: Mapping[str, Sequence[int] | None] | None = None,
        precision: Precision = "float32",
        deterministic: bool = False,
    ) -> Net:
        """A Caffe2 model on `device`, whatever device its files name.

        The inputs are the blobs for which the init net has no value, or only a stand-in. They take
        their shapes when they are fed. `inputs` names them instead, each with a shape or None.
        """
        from grouphead.formats.caffe2.translation import translate

        model = translate(init_net, predict_net, inputs)
        graph = _with_outputs(build_graph(model.net, Phase.TEST), model.outputs)
        backend = open_backend(device, Numerics(precision, deterministic))
        access = Access(backend)
        with access():
            return net_over(
                UnshapedExecutor(graph, backend, BuildOptions(keep), model.weights), access
            )

    def _adopt(self, executor: Executor, access: Access) -> None:
        self._executor, self._access = executor, access
        access.executors.append(executor)
        self._passes = PartialPasses(executor)
        self._inputs = [value.name for value in executor.graph.inputs]
        self.weight_report = executor.weight_report
        self.blobs: Mapping[str, Blob] = _Blobs(executor)
        self.params: Mapping[str, list[Blob]] = ByName(
            {
                node.name: ParameterList(blob_over(executor.parameters.slots[use]) for use in uses)
                for node, uses in executor.parameters.table.uses.items()
            }
        )
        self.layers: Sequence[AnyLayer] = [self._shown(node) for node in executor.graph.nodes]

    def _shown(self, node: Node) -> AnyLayer:
        blobs = self.params.get(node.name, ParameterList())
        if node.is_python:
            return self._executor.python_layers[node].instance
        if node.is_traced:
            return cast("Traced", node.layer).instance_over(blobs)
        return BuiltinLayer(node.name, type(node.layer).__name__, blobs)

    @property
    def device(self) -> Device:
        return self._executor.backend.device

    @property
    def phase(self) -> Phase:
        return self._executor.graph.phase

    @property
    def inputs(self) -> list[str]:
        return list(self._inputs)

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self._executor.graph.outputs]

    @property
    def loss(self) -> float:
        """The weighted sum of the losses, as the last forward pass left them."""
        with self._access():
            slots, losses = self._executor.slots, self._executor.losses
            return sum((w * float(slots[v].data.read().sum()) for v, w in losses.items()), 0.0)

    @property
    def host_copies(self) -> dict[str, HostCopies]:
        """For each Python layer, its copies between GPU and host so far."""
        return {node.name: layer.copies for node, layer in self._executor.python_layers.items()}

    def layer(self, name: str) -> AnyLayer:
        return self.layers[self._passes.position(name)]

    def forward(
        self,
        inputs: Mapping[str, Any] | None = None,
        /,
        *,
        blobs: Sequence[str] = (),
        start: str | None = None,
        end: str | None = None,
        **named_inputs: Any,
    ) -> Arrays:
        """Runs the layers from `start` to `end`, both included, after setting the blobs given.

        A blob takes the shape of its array. The result holds copies of the outputs, or with `end`
        of that layer's tops, and of `blobs`.
        """
        span = self._passes.span(start, end)
        last = self._executor.graph.nodes[span[-1]]
        wanted = self._wanted(self._executor.graph.outputs if end is None else last.tops, blobs)
        with self._access():
            self._passes.forward(span, _by_name(inputs, self.inputs) | named_inputs)
            return {name: self._passes.slot(name).get_data() for name in wanted}

    def backward(
        self,
        diffs: Mapping[str, Any] | None = None,
        /,
        *,
        blobs: Sequence[str] = (),
        start: str | None = None,
        end: str | None = None,
        **named_diffs: Any,
    ) -> Arrays:
        """Runs the layers from `start` down to `end`, after setting the diffs given.

        Parameters' diffs add up until `clear_param_diffs`. The result holds copies of the inputs'
        diffs, or with `end` of that layer's bottoms' diffs, and of the diffs of `blobs`.
        """
        span = self._passes.span(end, start)
        first = self._executor.graph.nodes[span[0]]
        wanted = self._wanted(self._executor.graph.inputs if end is None else first.bottoms, blobs)
        with self._access():
            self._passes.backward(span, _by_name(diffs, self.outputs) | named_diffs)
            slots = {name: self._passes.slot(name) for name in wanted}
            return {name: slot.diff.read().reshape(slot.shape) for name, slot in slots.items()}

    def reshape(self) -> None:
        """Gives every blob the shape that follows from the inputs', with no pass."""
        with self._access():
            self._passes.reshape()

    def clear_param_diffs(self) -> None:
        with self._access():
            for slot in self._executor.parameters.slots.values():
                slot.diff.fill(0)

    def load(self, weights: StrPath | Weights) -> WeightReport:
        """Takes the weights of the layers whose names match."""
        values, self.weight_report = match_weights(self._executor.parameters.table, _read(weights))
        self.weight_report.require_a_match(_place(weights))
        with self._access():
            self._executor.parameters.load(values)
        return self.weight_report

    def save(self, path: StrPath) -> None:
        """Writes the weights: a caffemodel if the name ends so or in .h5, otherwise safetensors."""
        with self._access():
            parameters, graph = self._executor.parameters, self._executor.graph
            define = functools.partial(caffe_definition, graph, parameters.table)
            write_weights(path, parameters.by_layer(), define=define)

    def share_with(self, other: Net) -> None:
        """Makes the layers that `other` has too use its weights themselves, and not copies."""
        ours = self._executor
        if ours.flat is not None and not ours.settings.as_caffe and other is not self:
            raise InputError(
                "a solver's net must own the weights that it trains; let the other net share with "
                "this one, or copy them"
            )
        if other.device != self.device:
            raise InputError(
                f'a net on "{self.device}" cannot share weights with one on "{other.device}"; '
                "copy them with save and load, or with to"
            )
        with self._access():
            self._executor.share_from(other._executor)

    def to(self, device: str) -> Net:
        """A new net on `device`, with copies of the weights, inputs and Python layers' state."""
        ours = self._executor
        with self._access():
            weights, states = ours.parameters.by_layer(), get_states(ours)
            inputs = {name: self._passes.slot(name).get_data() for name in self.inputs}
        backend = open_backend(device, ours.backend.numerics)
        access = Access(backend)
        with access():
            settings = BuildOptions(ours.settings.keep, ours.settings.seed)
            twin = net_over(type(ours)(ours.graph, backend, settings, weights), access)
            set_states(twin._executor, states)
            for name, values in inputs.items():
                twin._passes.slot(name).set_data(values)
        return twin

    def _wanted(self, values: Sequence[Value], names: Sequence[str]) -> list[str]:
        wanted = [value.name for value in values if value.name in self.blobs]
        wanted += [names] if isinstance(names, str) else names
        for name in wanted:
            self._passes.slot(name)
        return wanted


def net_over(executor: Executor, access: Access) -> Net:
    net = Net.__new__(Net)
    net._adopt(executor, access)
    return net


def forget_passes(net: Net) -> None:
    with net._access():
        net._passes.forget()


@contextmanager
def entered(net: Net) -> Iterator[Executor]:
    """The net's executor, for one thread and with its device current."""
    with net._access():
        yield net._executor


def call_script(net: Net, function: Callable[..., object], *arguments: object) -> None:
    """From inside a step. The arrays that the script holds are first brought up to date."""
    with net._access():
        pass
    with net._access.callers_generators(), net._executor.backend.user_code():
        function(*arguments)


class _MissingBlobError(InputError, KeyError):
    __str__ = InputError.__str__


class _Blobs(Mapping[str, Blob]):
    """The kept blobs by name, in the order in which they first appear."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        named, slots = executor.graph.named, executor.slots
        self._kept = {name: blob_over(slots[v]) for name, v in named.items() if v in slots}

    def __getitem__(self, name: str) -> Blob:
        if name not in self._kept:
            raise _MissingBlobError(explain_absence(self._executor, name))
        return self._kept[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kept)

    def __len__(self) -> int:
        return len(self._kept)


def _with_outputs(graph: Graph, names: Sequence[str]) -> Graph:
    """A model's file may declare outputs that later layers read too."""
    declared = [graph.named[name] for name in names]
    return replace(graph, outputs=tuple(dict.fromkeys([*declared, *graph.outputs])))


def _by_name(arrays: object, likely: Sequence[str]) -> dict[str, Any]:
    if arrays is not None and not isinstance(arrays, Mapping):
        example = ", ".join(f'"{name}": array' for name in likely or ["name"])
        raise InputError(f"an array needs the name of its blob; pass {{{example}}}")
    return dict(arrays or {})


def _read(weights: StrPath | Weights | None) -> Weights:
    if isinstance(weights, Mapping):
        return {name: _layer_arrays(name, arrays) for name, arrays in weights.items()}
    return {} if weights is None else read_weights(weights)


def _layer_arrays(layer: str, given: Any) -> list[NDArray[Any]]:
    with suppress(TypeError, ValueError):
        arrays = [np.asarray(each) for each in given]
        if not isinstance(given, np.ndarray) and all(each.dtype.kind in "biuf" for each in arrays):
            return arrays
    raise InputError(
        "give its weights as a list of real arrays, as in [weights, bias]", layer=layer
    )


def _place(weights: StrPath | Weights) -> Location | None:
    return None if isinstance(weights, Mapping) else Location(str(weights))
