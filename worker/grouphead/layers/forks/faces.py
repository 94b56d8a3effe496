"""The layers of face recognition. Their gradients are the forks' rules, and not derivatives."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from grouphead.ir.expressions import equal, sqrt, trunc, where
from grouphead.ir.ops import Gather, Map, Reduce, ScatterAdd
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import (
    DeclaredParameter,
    Divisor,
    LayerType,
    Operands,
    Ops,
    ShapeError,
    canonical_axis,
)
from grouphead.layers.fillers import Filler
from grouphead.layers.forks.formula import Formula
from grouphead.layers.registry import register
from grouphead.spec.base import Count, PositiveCount, Upper
from grouphead.spec.net import Phase


class _ByClass(LayerType):
    """It takes features and their labels, and has a row of weights for each class."""

    bottom_count: ClassVar = range(2, 3)
    num_output: PositiveCount
    axis: int = 1

    def is_differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def _fold(self, features: Shape, labels: Shape) -> tuple[int, int]:
        axis = canonical_axis(self.axis, features)
        rows = math.prod(features[:axis])
        if math.prod(labels) != rows:
            raise ShapeError(
                f"features of {describe(features)} need {rows} label(s), one for each vector, but "
                f"the second bottom is {describe(labels)}"
            )
        return rows, math.prod(features[axis:])


@register
class CenterLoss(_ByClass):
    """Half of the mean squared distance from each sample to its class's centre. From caffe-face.

    A centre's gradient is the sum of `centre - x` over its samples in the pass, divided by one more
    than their number. The loss's weight has no part in it.
    """

    is_loss: ClassVar = True
    center_filler: Filler | None = None

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        self._fold(*bottoms)
        return [()]

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        return [DeclaredParameter((self.num_output, self._fold(*bottoms)[1]), self.center_filler)]

    def divisor(self) -> Divisor:
        return Divisor(1)

    def mixes_samples(self, phase: Phase) -> bool:
        return phase == Phase.TRAIN

    def forward(self, io: Operands) -> Ops:
        rows, width = self._fold(*(each.shape for each in io.bottom))
        centres, gap = (io.scratch(name, (1, rows, width)) for name in ("centres", "gap"))
        yield Gather(
            io.param[0].reshape(1, self.num_output, width), io.bottom[1].reshape(rows), centres
        )
        yield Map(gap, io.bottom[0].reshape(1, rows, width) - centres)
        yield Reduce(io.top[0], gap * gap * (0.5 / max(rows, 1)))

    def backward(self, io: Operands) -> Ops:
        rows, width = self._fold(*(each.shape for each in io.bottom))
        gap, labels = io.scratch("gap", (1, rows, width)), io.bottom[1].reshape(rows)
        if dcentres := io.param_diff[0]:
            alike, pull = io.scratch("alike", (rows, 1)), io.scratch("pull", gap.shape)
            yield Reduce(
                alike, equal(trunc(labels.reshape(rows, 1)), trunc(labels.reshape(1, rows)))
            )
            yield Map(pull, -gap / (alike + 1))
            yield ScatterAdd(pull, labels, dcentres.reshape(1, self.num_output, width))
        if dx := io.bottom_diff[0]:
            yield Map(dx.reshape(*gap.shape), gap * io.top_diff[0] / max(rows, 1))


@register
class MarginInnerProduct(_ByClass, Formula):
    """Scores by weights of unit length, with the angle to the label's row widened. From SphereFace.

    `margin`, which is `type` in a prototxt, multiplies that angle. The plain score is mixed in with
    the weight `max(lambda_min, base * (1 + gamma * n) ** -power)`, which is the second top. There,
    `n` is `iteration` plus the number of the step, from 1.
    """

    top_count: ClassVar = range(1, 3)
    margin: Upper[Literal["SINGLE", "DOUBLE", "TRIPLE", "QUADRUPLE"]] = "SINGLE"
    weight_filler: Filler | None = None
    base: Annotated[float, Field(ge=0)] = 1
    gamma: Annotated[float, Field(ge=0)] = 0
    power: float = 1
    iteration: Count = 0
    lambda_min: float = 0

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        return [DeclaredParameter((self.num_output, self._fold(*bottoms)[1]), self.weight_filler)]

    def reads_step(self) -> bool:
        return True

    def before_update(self, params: Sequence[Tensor], scratch: Callable[[Shape], Tensor]) -> Ops:
        # The fork scales the stored rows in each pass, so its updates start from unit length.
        (weights,), squares = params, scratch((self.num_output, 1))
        yield Reduce(squares, weights * weights)
        yield Map(weights, where(squares > 0, weights / sqrt(squares), weights))

    def compute(self, xp: Any, phase: Phase, bottoms: Sequence[Any], params: Sequence[Any]) -> Any:
        (features, labels), (weights, step) = bottoms, params
        rows, width = self._fold(features.shape, labels.shape)
        x, held = features.reshape(rows, width), xp.stop_gradient
        unit = held(weights / xp.linalg.vector_norm(weights, axis=1, keepdims=True))
        plain = x @ (unit + (weights - held(weights))).T
        decayed = self.base * (1 + self.gamma * (step + self.iteration + 1)) ** -self.power
        mix = xp.maximum(decayed, self.lambda_min).reshape(1)
        scores = plain
        if self.margin != "SINGLE":
            is_own = xp.one_hot(labels.reshape(rows), self.num_output) > 0
            own = xp.take(unit, xp.clip(held(labels).reshape(rows), 0, self.num_output - 1), axis=0)
            scores = plain + xp.where(is_own, self._widening(xp, x, held(own)) / (1 + mix), 0)
        shape = features.shape[: canonical_axis(self.axis, features.shape)]
        return scores.reshape(*shape, self.num_output), mix

    def _widening(self, xp: Any, x: Any, own: Any) -> Any:
        """What the margin adds to the score of each sample's `own` row.

        Its gradient is `a * own + b * x`, and the fork scales the pair (a, b) to unit length.
        """
        fixed = xp.stop_gradient(x)
        length = xp.linalg.vector_norm(fixed, axis=1, keepdims=True)
        cosine = (fixed * own).sum(axis=1, keepdims=True) / length
        wide, a = self._wider_cosine(xp, cosine)
        b = (wide - cosine * a) / length
        slope = xp.stop_gradient((a * own + b * fixed) / xp.sqrt(a * a + b * b) - own)
        return length * (wide - cosine) + ((x - fixed) * slope).sum(axis=1, keepdims=True)

    def _wider_cosine(self, xp: Any, c: Any) -> tuple[Any, Any]:
        """The cosine of the multiplied angle, unfolded so that it keeps falling, and its slope."""
        side, square = xp.sign(c), c * c
        if self.margin == "DOUBLE":
            return 2 * side * square - 1, 4 * side * c
        if self.margin == "TRIPLE":
            turn = xp.sign(abs(c) - 0.5)
            return turn * c * (4 * square - 3) + side * (1 + turn) - 2, turn * (12 * square - 3)
        turn = side * xp.sign(2 * square - 1)
        return turn * (8 * square * (square - 1) + 2) + 2 * side - 3, turn * c * (32 * square - 16)
