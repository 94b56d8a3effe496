"""Pooling over regions of interest."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field

from grouphead.ir.expressions import Expr, Position, clamp, maximum, trunc
from grouphead.ir.ops import Map, RegionMax
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import LayerType, Operands, Ops, ShapeError, require_image
from grouphead.layers.registry import register
from grouphead.spec.base import PositiveCount

_FIELDS = 5


@register
class ROIPooling(LayerType):
    """The maxima of a grid of bins over each region. From the Fast R-CNN fork.

    Each row of the second bottom is `image, x1, y1, x2, y2`. Corners are multiplied by
    `spatial_scale`, and rounded. An empty bin gives 0, and an image that is not in the batch NaN.
    """

    bottom_count: ClassVar = range(2, 3)
    pooled_h: PositiveCount
    pooled_w: PositiveCount
    spatial_scale: Annotated[float, Field(gt=0)] = 1

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        images = require_image(bottoms[0])
        return [(require_regions(bottoms[1]), images[1], self.pooled_h, self.pooled_w)]

    def is_differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def forward(self, io: Operands) -> Ops:
        x, count = io.bottom[0], io.bottom[1].shape[0]
        regions = io.bottom[1].reshape(count, 1, _FIELDS)
        images, rows, columns = self._bins(io)
        yield Map(images.reshape(count, 1, 1), regions.narrow(2, 0, 1))
        corners = io.scratch("corners", (count, 1, 4))
        yield Map(corners, _rounded(regions.narrow(2, 1, 4) * self.spatial_scale))
        for field, bins, length in ((0, columns, x.shape[3]), (1, rows, x.shape[2])):
            first, last = corners.narrow(2, field, 1), corners.narrow(2, field + 2, 1)
            size, number = (
                maximum(last - first + 1, 1) / bins.shape[1],
                Position((bins.shape[1], 1)),
            )
            for side, edge in enumerate((trunc(number * size), _ceiling((number + 1) * size))):
                yield Map(bins.narrow(2, side, 1), clamp(first + edge, 0, length))
        yield RegionMax(x, images, rows, columns, io.top[0], io.scratch("choices", io.top[0].shape))

    def _bins(self, io: Operands) -> tuple[Tensor, Tensor, Tensor]:
        count = io.bottom[1].shape[0]
        return (
            io.scratch("images", (count,)),
            io.scratch("rows", (count, self.pooled_h, 2)),
            io.scratch("columns", (count, self.pooled_w, 2)),
        )


def require_regions(shape: Shape) -> int:
    """Gives their number."""
    if [length for length in shape[1:] if length != 1] != [_FIELDS]:
        raise ShapeError(
            "the second bottom must have a row of image, x1, y1, x2 and y2 for each region, "
            f"but is {describe(shape)}"
        )
    return shape[0]


def _rounded(x: Expr) -> Expr:
    """Halves go away from zero, as with C's `round`."""
    return trunc(x * 2) - trunc(x)


def _ceiling(x: Expr) -> Expr:
    return trunc(x) + (x > trunc(x))
