"""R-FCN's pooling over regions of interest."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from grouphead.layers.base import ShapeError, require_image
from grouphead.layers.forks.formula import Formula
from grouphead.layers.images.regions import require_regions
from grouphead.layers.registry import register
from grouphead.spec.base import PositiveCount
from grouphead.spec.net import Phase

_SMALLEST_SIDE = 0.1


@register
class PSROIPooling(Formula):
    """The means of a grid of bins over each region, each bin from channels of its own. From R-FCN.

    The bottom has `output_dim` x `group_size` x `group_size` channels. Regions are as for
    ROIPooling, but their corners are rounded before they are multiplied by `spatial_scale`.
    """

    bottom_count: ClassVar = range(2, 3)
    spatial_scale: Annotated[float, Field(gt=0)]
    output_dim: PositiveCount
    group_size: PositiveCount

    def is_differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def compute(self, xp: Any, phase: Phase, bottoms: Sequence[Any], params: Sequence[Any]) -> Any:
        samples, channels, height, width = require_image(bottoms[0].shape)
        count, side, depth = require_regions(bottoms[1].shape), self.group_size, self.output_dim
        if channels != depth * side * side:
            raise ShapeError(
                f"output_dim {depth} and group_size {side} need {depth * side * side} channels, "
                f"but the bottom has {channels}",
                "output_dim",
            )
        regions = xp.stop_gradient(bottoms[1]).reshape(count, 5)
        columns = self._weights(xp, regions[:, 1], regions[:, 3], width)
        rows = self._weights(xp, regions[:, 2], regions[:, 4], height)
        is_own = xp.one_hot(regions[:, 0], samples)
        # One product for each column of bins takes the means along the rows, for all regions.
        across = (columns[:, :, None] * is_own[:, :, None]).reshape(side, count, samples * width)
        maps = bottoms[0].reshape(samples, depth, side, side, height, width)
        maps = xp.permute_dims(maps, (3, 0, 5, 1, 2, 4))
        lines = across @ maps.reshape(side, samples * width, depth * side * height)
        lines = lines.reshape(side, count, depth, side, height)
        means = (lines * xp.moveaxis(rows, 0, 1)[:, None]).sum(axis=4)
        has_image = is_own.sum(axis=1)[:, None, None, None] > 0
        return xp.where(has_image, xp.moveaxis(means, 0, 3), float("nan"))

    def _weights(self, xp: Any, first: Any, last: Any, length: int) -> Any:
        """Bins x regions x pixels along one axis: the share of each pixel in the bin's mean."""

        def rounded(x: Any) -> Any:
            """Halves go away from zero, as with C's `round`."""
            return xp.trunc(x * 2) - xp.trunc(x)

        start, end = rounded(first) * self.spatial_scale, (rounded(last) + 1) * self.spatial_scale
        size = xp.maximum(end - start, _SMALLEST_SIDE) / self.group_size
        number = xp.arange(self.group_size, dtype=xp.float32)[:, None]
        low = xp.clip(xp.floor(number * size + start), 0, length)[..., None]
        high = xp.clip(xp.ceil((number + 1) * size + start), 0, length)[..., None]
        pixel = xp.arange(length, dtype=xp.float32)
        return xp.where((pixel >= low) & (pixel < high), 1 / xp.maximum(high - low, 1), 0)
