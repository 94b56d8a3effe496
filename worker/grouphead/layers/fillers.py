"""Caffe's fillers: the values that parameters start from."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from grouphead.ir.shapes import Shape
from grouphead.spec.base import Lower, Spec, Upper


class Filler(Spec):
    """How a parameter starts. A bare word stands for `{type: word}`.

    `constant` takes `value`, and `uniform` takes `min` and `max`. `gaussian` takes `mean` and
    `std`, and with `sparse` keeps about that many weights of each input. `xavier` and `msra` are
    uniform and normal, with variances of 1 and 2 over the fan that `variance_norm` names.
    `positive_unitball` makes each row sum to 1, and `bilinear` makes a Deconvolution interpolate.
    Weights that name no filler are `xavier` in YAML, and zero in a prototxt.
    """

    type: Lower[
        Literal[
            "constant", "uniform", "gaussian", "positive_unitball", "xavier", "msra", "bilinear"
        ]
    ] = "constant"
    value: float = 0
    min: float = 0
    max: float = 1
    mean: float = 0
    std: Annotated[float, Field(ge=0)] = 1
    sparse: Annotated[int, Field(ge=-1)] = -1
    variance_norm: Upper[Literal["FAN_IN", "FAN_OUT", "AVERAGE"]] = "FAN_IN"

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, data: Any) -> Any:
        return {"type": data} if isinstance(data, str) else data

    def draw(self, shape: Shape, rng: np.random.Generator) -> NDArray[np.float32]:
        return np.broadcast_to(self._values(shape, rng), shape).astype(np.float32, order="C")

    def _values(self, shape: Shape, rng: np.random.Generator) -> Any:
        rows = shape[0] if shape else 1
        match self.type:
            case "constant":
                return self.value
            case "uniform":
                return self.min + (self.max - self.min) * rng.random(shape, np.float32)
            case "gaussian":
                values = self.mean + self.std * rng.standard_normal(shape, np.float32)
                if self.sparse < 0:
                    return values
                return values * (rng.random(shape, np.float32) < self.sparse / rows)
            case "positive_unitball":
                values = rng.random(shape).reshape(rows, -1)
                return (values / values.sum(axis=1, keepdims=True)).reshape(shape)
            case "xavier":
                return math.sqrt(3 / self._fan(shape)) * (2 * rng.random(shape, np.float32) - 1)
            case "msra":
                return math.sqrt(2 / self._fan(shape)) * rng.standard_normal(shape, np.float32)
            case "bilinear":
                return math.prod(np.ix_(*map(_tent, shape[-2:])))

    def _fan(self, shape: Shape) -> float:
        fan_in = math.prod(shape[1:])
        fan_out = math.prod((*shape[:1], *shape[2:]))
        fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
        return max(fans[self.variance_norm], 1)


class GivenValues(Filler):
    """Those that the net's own file holds."""

    values: tuple[float, ...]

    def _values(self, shape: Shape, rng: np.random.Generator) -> Any:
        return np.reshape(self.values, shape)


def _tent(length: int) -> NDArray[Any]:
    """The weights of linear interpolation by a factor of half of `length`, rounded up."""
    factor = math.ceil(length / 2)
    tent: NDArray[Any] = 1 - np.abs(np.arange(length) - (length - 1) / 2) / factor
    return tent


ZEROS = Filler()
ONES = Filler(value=1)
