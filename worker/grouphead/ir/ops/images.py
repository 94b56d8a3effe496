"""Ops on images, in either layout: convolution, pooling and normalisation."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from grouphead.ir.ops.core import Op
from grouphead.ir.shapes import Shape
from grouphead.ir.tensors import Tensor


@dataclass(frozen=True)
class ImageOp(Op):
    """An op on (N, C, ...) tensors. Those named in `images` are dense and share one layout.

    Their strides are exactly `channels_last_strides` if `channels_last`, else `contiguous_strides`.
    """

    images: ClassVar[tuple[str, ...]]
    channels_last: bool = field(default=False, kw_only=True)

    @property
    def notes(self) -> Tensor | None:
        """What a forward op leaves for its backward op, in whatever form the back end likes.

        The two ops have the same layout, since no copy can change that of the notes.
        """
        return None


@dataclass(frozen=True)
class ConvGeometry:
    """The geometry of a cross-correlation over two or more spatial axes, padded on both sides.

    Weights are always in Caffe's order: (outputs, inputs / groups, *kernel).
    """

    stride: Shape
    pad: Shape
    dilation: Shape
    groups: int


@dataclass(frozen=True)
class ConvForward(ImageOp):
    """The convolution plus `bias`, and with `accumulate` plus what `y` held.

    With `relu`, negative results then become zero, and so may a NaN; and those above `ceiling`
    become that.
    """

    outputs = ("y",)
    images = ("x", "y")
    packable = "weights"
    geometry: ConvGeometry
    x: Tensor
    weights: Tensor
    bias: Tensor | None
    y: Tensor
    relu: bool = False
    accumulate: bool = False
    ceiling: float | None = None


@dataclass(frozen=True)
class ConvBackwardData(ImageOp):
    outputs = ("dx",)
    images = ("dy", "dx")
    packable = "weights"
    geometry: ConvGeometry
    dy: Tensor
    weights: Tensor
    dx: Tensor


@dataclass(frozen=True)
class ConvBackwardWeights(ImageOp):
    """Adds to `dweights` and `dbias`. On a GPU `x` may end with channels that `dweights` lacks."""

    accumulate: ClassVar[bool] = True
    outputs = ("dweights", "dbias")
    images = ("x", "dy")
    geometry: ConvGeometry
    x: Tensor
    dy: Tensor
    dweights: Tensor
    dbias: Tensor | None


@dataclass(frozen=True)
class PoolGeometry:
    """The geometry of a 2-D pooling. Window i starts at `i * stride - pad`.

    The output's shape says how many windows there are. The last may hang over the padded image, or
    even miss the image. A mean divides by the window's area within the padded image; an empty
    window's mean is zero. A maximum is the first of the largest in row-major order; an empty
    window's is the lowest float32. A window that holds a NaN gives NaN. Its exposed choice is the
    first NaN, and one that is not exposed may be any pixel.
    """

    method: Literal["max", "mean"]
    kernel: Shape
    stride: Shape
    pad: Shape


@dataclass(frozen=True)
class PoolForward(ImageOp):
    """A maximum also fills `choices`, of `y`'s shape, for `PoolBackward`.

    If `exposed`, each choice is Caffe's `row * width + column`, or -1 for an empty window.
    Otherwise the back end may keep there whatever it likes.
    """

    outputs = ("y", "choices")
    images = ("x", "y", "choices")
    geometry: PoolGeometry
    x: Tensor
    y: Tensor
    choices: Tensor | None = None
    exposed: bool = False

    @property
    def notes(self) -> Tensor | None:
        return None if self.exposed else self.choices


@dataclass(frozen=True)
class PoolBackward(ImageOp):
    outputs = ("dx",)
    images = ("dy", "dx", "choices")
    geometry: PoolGeometry
    dy: Tensor
    dx: Tensor
    choices: Tensor | None = None
    exposed: bool = False


@dataclass(frozen=True)
class Normalize(ImageOp):
    """`y = (x - mean) / sqrt(variance + eps)`, with the batch's own statistics per channel.

    `x` has two or more axes. `mean` and the biased `variance` are outputs of shape (C,).
    """

    outputs = ("y", "mean", "variance")
    images = ("x", "y")
    x: Tensor
    y: Tensor
    mean: Tensor
    variance: Tensor
    eps: float


@dataclass(frozen=True)
class NormalizeBackward(ImageOp):
    outputs = ("dx",)
    images = ("x", "dy", "dx")
    x: Tensor
    mean: Tensor
    variance: Tensor
    dy: Tensor
    dx: Tensor
    eps: float


@dataclass(frozen=True)
class LocalResponse:
    """`scale = k + weight * sum of x * x over the channels within reach`; `y = x / scale**beta`.

    Composed from maps it would cross memory ten times, and nets use it on their largest blobs.
    """

    reach: int
    weight: float
    beta: float
    k: float


@dataclass(frozen=True)
class LrnForward(ImageOp):
    outputs = ("scale", "y")
    images = ("x", "scale", "y")
    rule: LocalResponse
    x: Tensor
    scale: Tensor
    y: Tensor

    @property
    def notes(self) -> Tensor:
        return self.scale


@dataclass(frozen=True)
class LrnBackward(ImageOp):
    outputs = ("dx",)
    images = ("x", "scale", "y", "dy", "dx")
    rule: LocalResponse
    x: Tensor
    scale: Tensor
    y: Tensor
    dy: Tensor
    dx: Tensor
