"""A recurrence as one op, so that a long sequence is no more to compile than a short one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from grouphead.ir.ops.core import Map, MatMul, Op
from grouphead.ir.tensors import Tensor


@dataclass(frozen=True)
class Scan(Op):
    """For each step in turn, a product and then the maps of a cell, which are one kernel.

    With `reverse` all of that runs backwards: the last step first, and the cell before the product.

    Every tensor is (steps, rows, columns), with columns that are neighbours in memory, and a step
    uses its own entry of the first axis. If that axis has length 1, all steps use the same entry,
    as they do of `product.b` and `product.out`. The product does not accumulate, its `a` has
    all the steps, and its `b` may be transposed. The cell's outputs have equal rows and columns, to
    which its inputs broadcast. Within a step, all maps that touch an output use the same view.
    """

    steps: int
    product: MatMul
    cell: tuple[Map, ...]
    reverse: bool = False

    @property
    def outputs(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(f"out {index}" for index in range(1 + len(self.cell)))

    def operands(self) -> Iterator[tuple[str, Tensor]]:
        written = (self.product.out, *(op.out for op in self.cell))
        yield from ((f"in {index}", tensor) for index, tensor in enumerate(self.reads()))
        yield from zip(self.outputs, written, strict=True)

    def reads(self) -> Iterator[Tensor]:
        return iter(dict.fromkeys(x for op in (self.product, *self.cell) for x in op.reads()))

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        cell = tuple(op.with_tensors(change) for op in self.cell)
        return replace(self, product=self.product.with_tensors(change), cell=cell)
