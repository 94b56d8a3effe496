"""The layers that ShuffleNet, SENet and MobileNet brought."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from grouphead.ir.expressions import Expr, clamp
from grouphead.ir.ops import Map
from grouphead.ir.shapes import describe
from grouphead.layers.activations import Pointwise
from grouphead.layers.base import Operands, Ops, ShapeError, require_image, require_same_shapes
from grouphead.layers.forks.formula import Formula
from grouphead.layers.images.convolution import Convolution
from grouphead.layers.registry import register
from grouphead.spec.base import PositiveCount
from grouphead.spec.net import Phase


@register
class ShuffleChannel(Formula):
    """Cuts the channels into `group` runs, and takes one from each in turn. From ShuffleNet."""

    group: PositiveCount = 1

    def compute(self, xp: Any, phase: Phase, bottoms: Sequence[Any], params: Sequence[Any]) -> Any:
        (x,) = bottoms
        if x.ndim < 2 or x.shape[1] % self.group:
            raise ShapeError(
                f"group {self.group} must divide the channels, but the bottom is "
                f"{describe(x.shape)}",
                "group",
            )
        grouped = x.reshape(x.shape[0], self.group, x.shape[1] // self.group, *x.shape[2:])
        return xp.moveaxis(grouped, 1, 2).reshape(x.shape)


@register
class Axpy(Formula):
    """`a * x + y`, where `a` has a number for each sample and channel. From SENet."""

    bottom_count: ClassVar = range(3, 4)

    def compute(self, xp: Any, phase: Phase, bottoms: Sequence[Any], params: Sequence[Any]) -> Any:
        a, x, y = bottoms
        require_same_shapes([require_image(x.shape), y.shape])
        if a.shape[:2] != x.shape[:2] or any(length != 1 for length in a.shape[2:]):
            raise ShapeError(
                f"the first bottom must be {describe(x.shape[:2])}, with a number for each sample "
                f"and channel, but is {describe(a.shape)}"
            )
        return a.reshape(*x.shape[:2], 1, 1) * x + y


@register
class ReLU6(Pointwise):
    """`x`, kept between 0 and 6. From MobileNet forks."""

    negative_slope: Annotated[float, Field(ge=0, le=0)] = 0

    def function(self, x: Expr) -> Expr:
        return clamp(x, 0, 6)

    def backward(self, io: Operands) -> Ops:
        # Unlike in a Clip, nothing passes at either bound. So the top tells, as it must in place.
        if dx := io.bottom_diff[0]:
            yield Map(dx, io.top_diff[0] * ((io.top[0] > 0) * (io.top[0] < 6)))


@register
class DepthwiseConvolution(Convolution):
    """A Convolution under another name, so it needs its `group`. From MobileNet forks."""
