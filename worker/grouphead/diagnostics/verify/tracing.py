"""Rewrites a job so that any worker which runs it leaves a trace of its user code.

Python layers' blobs and a net's inputs are visible anyway, so the compiler's work stays the same.
"""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, count
from pathlib import Path
from typing import Any

from grouphead.compiler.graph import SOURCE_LAYER
from grouphead.diagnostics.trials import unmade_blobs, with_layers, with_options
from grouphead.diagnostics.verify.traces import Call, Sketch
from grouphead.layers.external import Python
from grouphead.layers.registry import create_layer
from grouphead.runtime.blob import Blob, slot_of
from grouphead.runtime.python.layer import Layer
from grouphead.runtime.python.runner import find_class, instantiate
from grouphead.spec.job import JobSpec
from grouphead.spec.net import LayerSpec, Phase
from grouphead.traced.layer_type import as_traced


def traced(job: JobSpec, folder: Path) -> JobSpec:
    """The job with its train net alone. The workers' calls go into `folder`."""
    layers = []
    for position, spec in enumerate(_with_data_taps(job.layers_in(Phase.TRAIN))):
        if runs_as_python(spec, job.net.python_path):
            settings = {
                "folder": str(folder),
                "position": position,
                "options": spec.options,
                "python_path": job.net.python_path,
            }
            described = json.dumps(settings)
            spec = with_options(spec, module=__name__, layer=Tracer.__name__, param_str=described)
        layers.append(spec)
    return with_layers(job, layers)


def runs_as_python(spec: LayerSpec, python_path: Sequence[str]) -> bool:
    """A `TracedLayer` has no calls to watch. Like a built-in layer, it shows in the updates."""
    if spec.type.lower() != "python":
        return False
    return as_traced(create_layer(spec), spec, Phase.TRAIN, python_path) is None


def class_of(spec: LayerSpec, python_path: Sequence[str]) -> tuple[type[Layer], Python]:
    options = create_layer(spec)
    assert isinstance(options, Python)
    return find_class(spec, options, python_path), options


class Tap(Layer):
    """Its bottoms are the samples, which are traced as if it had made them."""

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        pass


class Tracer(Layer):
    """Stands in for the layer that its `param_str` describes, and shares its context with it."""

    def __init__(self, spec: LayerSpec) -> None:
        settings = json.loads(self.param_str)
        self._folder, self._position = Path(settings["folder"]), settings["position"]
        self._spec = spec.model_copy(update={"options": settings["options"]})
        layer_class, options = class_of(self._spec, settings["python_path"])
        self._grouphead_context.param_str = options.param_str
        self._inner = instantiate(layer_class, self._grouphead_context, self._spec)
        for name in ("setup", "reshape", "state_dict", "load_state_dict"):
            if hasattr(self._inner, name):
                setattr(self, name, getattr(self._inner, name))
        for direction, trace in (("forward", self._forward), ("backward", self._backward)):
            for name in (direction, f"{direction}_gpu"):
                if hook := getattr(self._inner, name, None):
                    setattr(self, name, functools.wraps(hook)(functools.partial(trace, hook)))

    @property
    def sharded(self) -> bool:
        return self._inner.sharded

    @sharded.setter
    def sharded(self, value: bool) -> None:
        self._inner.sharded = value

    def _forward(self, hook: Callable[..., Any], bottom: list[Blob], top: list[Blob]) -> None:
        if isinstance(self._inner, Tap):
            self._note("forward", {}, _sketches('blob "{}"', self._spec.bottom, bottom, "data"))
            return
        inputs = _sketches('bottom "{}"', self._spec.bottom, bottom, "data")
        hook(bottom, top)
        self._note("forward", inputs, _sketches('top "{}"', self._spec.top, top, "data"))

    def _backward(
        self, hook: Callable[..., Any], top: list[Blob], wanted: list[bool], bottom: list[Blob]
    ) -> None:
        inputs = _sketches('the gradient of top "{}"', self._spec.top, top, "diff")
        names = list(compress(self._spec.bottom, wanted))
        blobs = list(compress(bottom, wanted))
        hook(top, wanted, bottom)
        outputs = _sketches('the gradient of bottom "{}"', names, blobs, "diff")
        outputs |= _sketches("the gradient of parameter {}", count(), self.blobs, "diff")
        self._note("backward", inputs, outputs)

    def _note(self, hook: str, inputs: dict[str, Sketch], outputs: dict[str, Sketch]) -> None:
        outputs |= _sketches("parameter {}", count(), self.blobs, "data")
        call = Call(self.name, self._position, hook, self.step, self.shard, inputs, outputs)
        call.append_to(self._folder)


def _with_data_taps(layers: Sequence[LayerSpec]) -> Iterator[LayerSpec]:
    read = {name for spec in layers for name in spec.bottom}
    yield from _tap(unmade_blobs(layers))
    for spec in layers:
        yield spec
        if spec.type.lower() == "input":
            yield from _tap([name for name in spec.top if name in read])


def _tap(names: Sequence[str]) -> Iterator[LayerSpec]:
    if names:
        options = {"module": __name__, "layer": Tap.__name__}
        yield LayerSpec(name=SOURCE_LAYER, type="Python", bottom=tuple(names), options=options)


def _sketches(
    label: str, names: Iterable[object], blobs: Sequence[Blob], part: str
) -> dict[str, Sketch]:
    # Read past the blobs' host mirrors, which would change what the layer itself finds there.
    return {
        label.format(name): Sketch.of(getattr(slot_of(blob), part).read().reshape(blob.shape))
        for name, blob in zip(names, blobs, strict=False)
    }
