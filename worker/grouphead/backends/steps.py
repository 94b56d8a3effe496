"""A loop's members as a list of steps, from which the back ends write their kernels."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from grouphead.ir.expressions import Apply, Constant, Expr, Function, Position, Shaped
from grouphead.ir.ops import Map, Reduce
from grouphead.ir.tensors import Tensor


class Step(NamedTuple):
    """Gives a value, which later steps name by its number.

    A store gives what its output then holds, and a sum gives nothing. `operand` is a place in the
    loop's `constants` for a constant, and in its `operands` for all else but functions.
    """

    action: Function | Literal["constant", "position", "load", "store", "sum"]
    values: tuple[int, ...] = ()
    operand: int = -1


_ACTIONS: dict[type, Any] = {Position: "position", Tensor: "load", Map: "store", Reduce: "sum"}


class LoopSteps:
    """Each distinct value is worked out once, whichever members share it.

    The steps hold no length or constant. `sums` has the operand of each of `reductions`.
    """

    def __init__(self, members: Sequence[Map | Reduce]) -> None:
        self.steps: list[Step] = []
        self.operands: dict[Shaped, int] = {}
        self.constants: dict[Constant, int] = {}
        self._numbers: dict[Step, int] = {}
        stored: dict[Expr, int] = {}
        for member in members:
            value = self._value(member.expression, stored.copy())
            stored[member.out] = len(self.steps)
            self.steps.append(Step(_ACTIONS[type(member)], (value,), self._operand(member.out)))
        self.reductions = [member for member in members if isinstance(member, Reduce)]
        self.sums = [self.operands[op.out] for op in self.reductions]

    def _value(self, node: Expr, known: dict[Expr, int]) -> int:
        if (number := known.get(node)) is None:
            if isinstance(node, Apply):
                step = Step(node.function, tuple([self._value(x, known) for x in node.operands]))
            elif isinstance(node, Constant):
                step = Step("constant", (), self.constants.setdefault(node, len(self.constants)))
            else:
                assert isinstance(node, Shaped)
                step = Step(_ACTIONS[type(node)], (), self._operand(node))
            number = known[node] = self._numbers.setdefault(step, len(self.steps))
            if number == len(self.steps):
                self.steps.append(step)
        return number

    def _operand(self, leaf: Shaped) -> int:
        return self.operands.setdefault(leaf, len(self.operands))
