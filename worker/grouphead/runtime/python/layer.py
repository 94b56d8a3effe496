"""The base class of users' layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Generic, TypeVar

from grouphead.backends.base import Backend, Device
from grouphead.errors import InputError
from grouphead.runtime.blob import Blob, ParameterList, blob_over, parse_shape
from grouphead.runtime.memory import hook_device
from grouphead.runtime.slot import Slot
from grouphead.spec.net import Phase

_Value = TypeVar("_Value")


class BlobList(ParameterList):
    """A layer's learnable parameters."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend, self._is_set_up = backend, False

    def _is_fixed(self) -> bool:
        """A change by the layer itself is found once its method returns."""
        return self._is_set_up and hook_device.get() is None

    def add_blob(self, *shape: int | Sequence[int]) -> Blob:
        """Appends a zeroed parameter. Call it in `setup`."""
        self.append(blob_over(Slot.new(self._backend, parse_shape(shape))))
        return self[-1]


@dataclass
class LayerContext:
    """What the engine tells a layer."""

    name: str
    param_str: str
    phase: Phase
    xp: ModuleType
    device: Device
    blobs: BlobList
    step: int = 0
    shard: int = 0
    num_shards: int = 1


class _Given(Generic[_Value]):
    """A field of the context. A layer's own attribute of that name hides it, and is left alone.

    Layers written for Caffe often have their own `step` or `phase`.
    """

    def __init__(self, field: str) -> None:
        self._field = field

    def __get__(self, layer: Layer | None, owner: type) -> _Value:
        if layer is None or "_grouphead_context" not in vars(layer):
            raise AttributeError(f"a layer has {self._field} only once a net has made it")
        value: _Value = getattr(layer._grouphead_context, self._field)
        return value


class Layer:
    """Subclass this, and name the module and the class in a layer of type Python.

    The net calls `setup` and `reshape` as it is built, then `reshape` and `forward` on every pass,
    and `backward` where a gradient is needed. On a GPU, `forward_gpu` and `backward_gpu` are called
    instead if they exist. `state_dict` and `load_state_dict`, if they exist, carry other state
    through checkpoints. Hooks run with the net's device and stream current.
    """

    _grouphead_context: LayerContext

    name = _Given[str]("name")
    param_str = _Given[str]("param_str")
    param_str_ = _Given[str]("param_str")
    phase = _Given[Phase]("phase")
    blobs = _Given[BlobList]("blobs")
    device = _Given[Device]("device")
    xp = _Given[Any]("xp")
    """CuPy on a GPU and NumPy on a CPU: the module that goes with `Blob.device_data`."""
    step = _Given[int]("step")
    shard = _Given[int]("shard")
    num_shards = _Given[int]("num_shards")

    _as_caffe = False
    """Whether it was written for Caffe, and so gets Caffe's rules where ours differ."""

    type = "Python"
    sharded = False
    """Set by a data layer that picks its samples by `step` and `shard`, and so need not run for
    other workers' shards."""

    def __init__(self, *_: object) -> None:
        """Takes the argument that Caffe passes to a layer's constructor."""

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Reads `param_str` and adds parameters to `blobs`."""

    def reshape(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Gives the tops their shapes."""

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Fills the tops' data."""
        raise InputError(describe_missing_hook(self, "forward"))

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        """Fills the diffs of `blobs`, and of the bottoms that propagate down. All start at 0."""
        raise InputError(describe_missing_hook(self, "backward"))


def describe_missing_hook(layer: Layer, hook: str) -> str:
    """Of `forward` or `backward`, with the fix."""
    fault = f'{type(layer).__name__} has no method "{hook}"'
    if hook == "backward":
        fault = f"a gradient is needed, but {fault}"
    if hasattr(layer, f"{hook}_gpu"):
        return f"{fault}; define it ({hook}_gpu alone serves only on a GPU)"
    if hook == "forward":
        return f"{fault}; define it"
    if "_grouphead_context" in vars(layer) and layer._grouphead_context.blobs:
        return (
            f"{fault}; define it, and have it fill the diffs of self.blobs, by which its weights "
            "learn, and of each bottom that propagates down"
        )
    return (
        f"{fault}; define it, with a body of `pass` only if no gradient should flow through it to "
        "the layers before"
    )
