"""Arithmetic on several blobs, element by element: bottoms, or a bottom and a learned blob."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from grouphead.ir.expressions import Expr, Function, equal, log, maximum, where
from grouphead.ir.ops import Map, Reduce
from grouphead.ir.shapes import Shape, broadcast_shapes, describe
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import (
    ANY_NUMBER,
    DeclaredParameter,
    LayerType,
    Operands,
    Ops,
    ShapeError,
    canonical_axis,
    require_same_shapes,
)
from grouphead.layers.fillers import ONES, ZEROS, Filler
from grouphead.layers.registry import register
from grouphead.spec.base import Repeated, Upper

_OPERANDS_PER_OP = 8
"""Keeps a kernel's argument list short, however many bottoms there are."""


def fold(out: Tensor, function: Function, terms: Sequence[Expr]) -> Ops:
    """Combines any number of terms into `out`."""
    for start in range(0, len(terms), _OPERANDS_PER_OP):
        so_far: list[Expr] = [out] if start else []
        yield Map(out, functools.reduce(function, [*so_far, *terms[start:][:_OPERANDS_PER_OP]]))


class _Combining(LayerType):
    """Applies one function across its bottoms, each of which broadcasts to the top."""

    operation: str

    def aligned(self, bottoms: Sequence[Shape]) -> list[Shape]:
        """The bottoms' shapes, with as many axes as the top."""
        return same_rank(bottoms)

    def forward(self, io: Operands) -> Ops:
        terms = map(operator.mul, self._operands(io), self._coefficients(io))
        return fold(io.top[0], self._function, list(terms))

    def backward(self, io: Operands) -> Ops:
        for index, (diff, x) in enumerate(zip(io.bottom_diff, self._operands(io), strict=True)):
            if diff is None:
                continue
            dx, factors = diff.reshape(*x.shape), self._gradient_factors(index, io)
            if x.shape == io.top[0].shape:
                yield from fold(dx, Function.MULTIPLY, factors)
            else:
                yield Reduce(dx, functools.reduce(operator.mul, factors))

    @property
    def _function(self) -> Function:
        return Function[{"SUM": "ADD", "PROD": "MULTIPLY"}.get(self.operation, self.operation)]

    def _coefficients(self, io: Operands) -> Sequence[float]:
        return [1] * len(io.bottom)

    def _operands(self, io: Operands) -> list[Tensor]:
        shapes = self.aligned([each.shape for each in io.bottom])
        return [each.reshape(*shape) for each, shape in zip(io.bottom, shapes, strict=True)]

    def _gradient_factors(self, index: int, io: Operands) -> Sequence[Expr]:
        """Their product is one bottom's gradient, before it is summed where that repeats."""
        operands, (y,), (dy,) = self._operands(io), io.top, io.top_diff
        if self._function is Function.ADD:
            return [dy * self._coefficients(io)[index]]
        if self._function is Function.MULTIPLY:
            return [*operands[:index], *operands[index + 1 :], dy]
        a, b = operands
        slopes: dict[str, tuple[Expr | float, Expr | float]] = {
            "SUBTRACT": (1, -1),
            "DIVIDE": (1 / b, -y / b),
            "POWER": (b * Function.POWER(a, b - 1), y * log(where(a > 0, a, 1))),
            "MINIMUM": (a <= b, a > b),
        }
        return [dy * slopes[self.operation][index]]


@register
class Eltwise(_Combining):
    """The sum, weighted by `coeff`, or the product or maximum of the bottoms.

    The product's gradient is always the stable one, whatever `stable_prod_grad` says.
    """

    bottom_count: ClassVar = range(2, ANY_NUMBER.stop)
    operation: Upper[Literal["PROD", "SUM", "MAX"]] = "SUM"
    coeff: Repeated[float] = ()
    stable_prod_grad: bool = True

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        if self.coeff and self.operation == "PROD":
            raise ShapeError("coeff applies to SUM only; remove it", "coeff")
        if self.coeff and len(self.coeff) != len(bottoms):
            raise ShapeError(f"give one coeff for each of the {len(bottoms)} bottoms", "coeff")
        require_same_shapes(bottoms)
        return bottoms[:1]

    def forward(self, io: Operands) -> Ops:
        return self._maximum(io) if self.operation == "MAX" else super().forward(io)

    def _maximum(self, io: Operands) -> Ops:
        # As in Caffe, the second bottom wins a tie with the first, and later ones lose theirs.
        (first, second, *others), (y,) = io.bottom, io.top
        winner = io.scratch("winner", y.shape)
        yield Map(winner, second >= first)
        yield Map(y, maximum(first, second))
        for index, x in enumerate(others, 2):
            yield Map(winner, where(x > y, index, winner))
            yield Map(y, maximum(y, x))

    def _gradient_factors(self, index: int, io: Operands) -> Sequence[Expr]:
        if self.operation != "MAX":
            return super()._gradient_factors(index, io)
        return [io.top_diff[0], equal(io.scratch("winner", io.top[0].shape), index)]

    def _coefficients(self, io: Operands) -> Sequence[float]:
        return self.coeff or super()._coefficients(io)


@register
class Arithmetic(_Combining):
    """Combines two bottoms element by element, repeating either along its axes of length 1.

    Their last axes line up. With `axis`, the second bottom's first axis lines up with that one of
    the first bottom, or with -1 their last axes do, and the top has the first bottom's shape.
    """

    bottom_count: ClassVar = range(2, 3)
    operation: Upper[Literal["ADD", "SUBTRACT", "MULTIPLY", "DIVIDE", "POWER", "MINIMUM"]]
    axis: int | None = None

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        top = broadcast(self.aligned(bottoms), bottoms)
        if self.axis is not None and top != bottoms[0]:
            raise mismatch(bottoms)
        return [top]

    def aligned(self, bottoms: Sequence[Shape]) -> list[Shape]:
        first, second = bottoms
        if self.axis is None:
            return super().aligned(bottoms)
        if math.prod(second) == 1:
            return [first, (1,) * len(first)]
        spare = len(first) - len(second)
        start = spare if self.axis == -1 else self.axis
        if not 0 <= start <= spare:
            raise mismatch(bottoms)
        return [first, (1,) * start + second + (1,) * (spare - start)]


def same_rank(shapes: Sequence[Shape]) -> list[Shape]:
    return [(1,) * (max(map(len, shapes)) - len(shape)) + shape for shape in shapes]


def broadcast(shapes: Sequence[Shape], bottoms: Sequence[Shape]) -> Shape:
    try:
        return broadcast_shapes(*shapes)
    except ValueError:
        raise mismatch(bottoms) from None


def mismatch(bottoms: Sequence[Shape]) -> ShapeError:
    return ShapeError(f"bottoms of {' and '.join(map(describe, bottoms))} do not fit each other")


class _Broadcast(LayerType):
    """The small blob matches the bottom's axes from `axis`: `num_axes` of them, or with -1 all."""

    bottom_count: ClassVar = range(1, 3)
    axis: int = 1
    num_axes: Annotated[int, Field(ge=-1)] = 1

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        self._small_shape(bottoms)
        return bottoms[:1]

    def _small_shape(self, bottoms: Sequence[Shape]) -> Shape:
        whole, *given = bottoms
        if given == [()] or (not given and self.num_axes == 0):
            return ()
        rest = whole[canonical_axis(self.axis, whole) :]
        if given and rest[: len(given[0])] != given[0]:
            raise ShapeError(
                f"the second bottom is {describe(given[0])}, but must match the first "
                f"({describe(whole)}) from axis {self.axis} on"
            )
        if not given and self.num_axes > len(rest):
            raise ShapeError(
                f"a bottom of {describe(whole)} has no {self.num_axes} axes from axis {self.axis}",
                "num_axes",
            )
        return given[0] if given else rest[: self.num_axes if self.num_axes > 0 else None]

    def _spread(self, small: Tensor, io: Operands) -> Tensor:
        """The small blob with as many axes as the bottom."""
        rank = len(io.top[0].shape)
        if math.prod(small.shape) == 1:
            return small.reshape(*[1] * rank)
        return small.reshape(*((1,) * (self.axis % rank) + small.shape + (1,) * rank)[:rank])

    def _small(self, io: Operands) -> Tensor:
        return self._spread([*io.bottom, *io.param][1], io)


@register
class Scale(_Broadcast):
    """Multiplies by a learned blob or by a second bottom, and with `bias_term` adds a learned one.

    That blob matches the bottom's axes from `axis`: `num_axes` of them, or with -1 all.
    """

    filler: Filler = ONES
    bias_term: bool = False
    bias_filler: Filler = ZEROS

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        fillers = [self.filler] * (len(bottoms) == 1) + [self.bias_filler] * self.bias_term
        return [DeclaredParameter(self._small_shape(bottoms), filler) for filler in fillers]

    def has_parameters(self, bottom_count: int) -> bool:
        return bottom_count == 1 or self.bias_term

    def forward(self, io: Operands) -> Ops:
        scaled = io.bottom[0] * self._small(io)
        yield Map(io.top[0], scaled + self._spread(io.param[-1], io) if self.bias_term else scaled)


@register
class Bias(_Broadcast):
    """Adds a learned blob or a second bottom, which matches the bottom as in Scale."""

    filler: Filler = ZEROS

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        return [DeclaredParameter(self._small_shape(bottoms), self.filler)] * (len(bottoms) == 1)

    def has_parameters(self, bottom_count: int) -> bool:
        return bottom_count == 1

    def forward(self, io: Operands) -> Ops:
        yield Map(io.top[0], io.bottom[0] + self._small(io))
