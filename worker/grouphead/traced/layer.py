"""The base class of users' layers that define only `forward`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import DeclaredParameter
from grouphead.layers.fillers import Filler
from grouphead.spec.base import Origin
from grouphead.spec.net import Phase
from grouphead.spec.validation import validate
from grouphead.traced.arrays import USE_LAYER, Array, UntraceableError, new_tensor
from grouphead.traced.manipulation import as_shape
from grouphead.traced.namespace import XP


@dataclass
class TracedContext:
    """What the engine tells a traced layer, and the parameters that it has added."""

    name: str
    param_str: str
    phase: Phase
    parameters: dict[Tensor, DeclaredParameter] = field(default_factory=dict)
    is_set_up: bool = False
    blobs: list[Any] | None = None


class TracedLayer:
    """Subclass this, and name the module and the class in a layer of type Python.

    `forward` takes an array for each bottom, and returns the top or a tuple of tops. It runs when
    the net is compiled, on arrays that have shapes and no values. What it does with them, through
    `self.xp` and operators, is compiled and differentiated like a built-in layer.

    The layer also has `name`, `param_str` and `phase`. Its attributes are fixed once `setup` ends.
    """

    _grouphead_context: TracedContext

    type = "Python"
    xp: Any = XP
    """The functions of the Python array API standard."""

    def setup(self, *bottoms: Any) -> None:
        """Reads `param_str` and adds parameters. It is called once, with the first shapes."""

    def forward(self, *bottoms: Any) -> Any:
        raise NotImplementedError

    def add_param(self, shape: int | Shape, filler: Any = None) -> Any:
        """Adds a learned array. Call it in `setup`.

        `filler` is a number, a filler as in a job file, or an array of the starting values. The
        default is the net's for weights.
        """
        context = self._grouphead_context
        if context.is_set_up:
            raise UntraceableError("parameters can be added only in setup; move add_param there")
        tensor = new_tensor("parameter", as_shape(shape))
        context.parameters[tensor] = DeclaredParameter(tensor.shape, _filler(filler, tensor.shape))
        return Array(tensor, tensor.shape)

    def __getattr__(self, name: str) -> Any:
        # The layer's own attribute of one of these names comes first, as in `Layer`.
        context = vars(self).get("_grouphead_context")
        if context and name in ("name", "param_str", "phase"):
            return getattr(context, name)
        if context and name == "blobs" and context.blobs is not None:
            return context.blobs
        message = f"{type(self).__name__!r} object has no attribute {name!r}"
        if name == "blobs":
            message += "; in a traced layer, use what self.add_param returns"
        elif name in ("step", "shard", "num_shards", "device"):
            message += f", since one trace serves every pass; to read it, {USE_LAYER}"
        raise AttributeError(message)

    def __setattr__(self, name: str, value: Any) -> None:
        if (context := vars(self).get("_grouphead_context")) and context.is_set_up:
            raise UntraceableError(
                f"self.{name} is set after setup, but forward is compiled and does not run again "
                f"in each pass; use a local variable, or to keep state, {USE_LAYER}"
            )
        super().__setattr__(name, value)


class _GivenValues(Filler):
    values: Any

    def _values(self, shape: Shape, rng: np.random.Generator) -> Any:
        return self.values


def _filler(given: Filler | ArrayLike | dict[str, Any] | None, shape: Shape) -> Filler | None:
    if given is None or isinstance(given, Filler):
        return given
    if isinstance(given, str | dict):
        return validate(Filler, given, Origin())
    if isinstance(given, Array):
        raise UntraceableError("a traced array has no values to start from; give a NumPy array")
    values = np.array(given, np.float32)
    if not np.isfinite(values).all():
        raise ValueError("a parameter must start from finite values")
    try:
        return _GivenValues(values=np.broadcast_to(values, shape))
    except ValueError:
        raise ValueError(f"values of shape {values.shape} cannot fill one of {shape}") from None
