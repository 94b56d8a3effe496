"""The options of the Confusion layer, which runs as a metric does."""

import math
from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field

from grouphead.ir.shapes import Shape, describe
from grouphead.layers.base import LayerType, ShapeError, around_axis
from grouphead.layers.external import Python
from grouphead.layers.registry import register


@register
class Confusion(LayerType):
    """From class scores and labels: `accuracy`, `precision`, `recall`, `f1` and `mean_iou`.

    An evaluation reports them over all its samples or pixels, as `TOP/accuracy` and so on. The last
    four are means over the classes that occur, and `per_class` adds each class's own. With one
    score for each label, give the `threshold` above which it stands for class 1.
    """

    bottom_count: ClassVar = range(2, 3)
    axis: int = 1
    ignore_label: int | None = None
    threshold: Annotated[float, Field(allow_inf_nan=False)] | None = None
    per_class: bool = False

    def classes(self, bottoms: Sequence[Shape]) -> int:
        scores, labels = map(math.prod, bottoms)
        if self.threshold is not None:
            if scores != labels:
                raise ShapeError(
                    f"a threshold needs one score for each label, but the scores are "
                    f"{describe(bottoms[0])} and the labels {describe(bottoms[1])}; remove it"
                )
            return 2
        outer, classes, inner = around_axis(bottoms[0], self.axis)
        if classes == 1:
            raise ShapeError(
                "there is one score for each label; give the threshold above which it stands for "
                "class 1: 0 for a logit, or 0.5 for a probability"
            )
        if labels != outer * inner:
            raise ShapeError(
                f"scores of {describe(bottoms[0])} need {outer * inner} label(s), but the second "
                f"bottom is {describe(bottoms[1])}; give the scores first and then class numbers"
            )
        return classes

    def implementation(self) -> LayerType:
        module, options = "grouphead.runtime.python.confusion", self.model_dump_json()
        return Python(module=module, layer="Confusion", param_str=options)
