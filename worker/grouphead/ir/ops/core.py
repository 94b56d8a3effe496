"""What an op is, and the ops on tensors of any kind: maps, sums, products and updates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from grouphead.ir.expressions import Expr, leaves, replace_leaves
from grouphead.ir.tensors import Tensor
from grouphead.ir.views import is_matrix


@dataclass(frozen=True)
class Op:
    """One computation on tensors. `outputs` names the fields that it writes.

    `packable` names the operand that a back end may keep in a layout of its own, if it is constant.
    """

    outputs: ClassVar[tuple[str, ...]]
    packable: ClassVar[str] = ""

    @property
    def adds_to_outputs(self) -> bool:
        return bool(getattr(self, "accumulate", False))

    def operands(self) -> Iterator[tuple[str, Tensor]]:
        """Every tensor that the op touches, with the name of the field that holds it."""
        return iter(self._operands)

    def writes(self) -> Iterator[Tensor]:
        return (tensor for name, tensor in self.operands() if name in self.outputs)

    def reads(self) -> Iterator[Tensor]:
        """The inputs, and the outputs that are added to."""
        adds = self.adds_to_outputs
        return (tensor for name, tensor in self.operands() if adds or name not in self.outputs)

    def takes_view(self, name: str, tensor: Tensor) -> bool:
        """Whether the op is as quick with a tensor of these strides in the field `name`."""
        return False

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        """A copy in which `change` has replaced each tensor."""

        def change_leaf(leaf: Expr) -> Expr:
            return change(leaf) if isinstance(leaf, Tensor) else leaf

        changes: dict[str, Any] = {
            name: replace_leaves(expression, change_leaf)
            for name, expression in self._expressions()
        }
        return replace(self, **changes)

    @cached_property
    def _operands(self) -> tuple[tuple[str, Tensor], ...]:
        named = ((name, leaf) for name, each in self._expressions() for leaf in leaves(each))
        return tuple(dict.fromkeys((name, x) for name, x in named if isinstance(x, Tensor)))

    def _expressions(self) -> Iterator[tuple[str, Expr]]:
        for each in fields(self):
            value = getattr(self, each.name)
            if isinstance(value, Expr):
                yield each.name, value


@dataclass(frozen=True)
class Map(Op):
    """`out = expression`, broadcast to `out`. Also the fill and the strided copy.

    Tensors have any strides, and the expression may read `out` itself.
    """

    outputs = ("out",)
    out: Tensor
    expression: Expr


@dataclass(frozen=True)
class Reduce(Op):
    """Sums `expression` over the axes along which `out` would broadcast to it.

    `out` has the expression's rank, or none. Tensors have any strides. With `accumulate` the sum is
    added to `out`. The result is the same on every run: no atomics.

    With `maximum` it takes the largest term instead, or NaN if one is NaN, and does not accumulate.
    """

    outputs = ("out",)
    out: Tensor
    expression: Expr
    accumulate: bool = False
    maximum: bool = False


@dataclass(frozen=True)
class MatMul(Op):
    """`out = a @ b`, or `out += a @ b`. The matrices are in the last two axes.

    The leading axes of `a` and `b` broadcast to those of `out`, and have any strides from 0 up.
    Each matrix lies by rows or by columns, with any leading dimension. `ir.products.product` takes
    all other strides.
    """

    outputs = ("out",)
    packable = "b"
    out: Tensor
    a: Tensor
    b: Tensor
    accumulate: bool = False

    def takes_view(self, name: str, tensor: Tensor) -> bool:
        return is_matrix(tensor)


@dataclass(frozen=True)
class SoftmaxForward(Op):
    """The softmax over the middle axis of (outer, classes, inner) tensors."""

    outputs = ("y",)
    x: Tensor
    y: Tensor


@dataclass(frozen=True)
class Uniform(Op):
    """Fills `out` with numbers in [0, 1) that depend on nothing but `key` and `stream`.

    The buffer of `key` holds three uint64 values, not reals: seed, step and shard. Element i is
    `(word >> 8) / 2**24` for the i-th little-endian 32-bit word that
    `numpy.random.Philox(key=[seed, stream], counter=[0, 0, shard, step])` gives.

    With `joined`, the shards are consecutive pieces of one draw: the counter has 0 for the shard,
    and the first `shard * out.size` words are skipped.

    With `at_least`, `out` is a mask: 1 where the number is at least that, and 0 elsewhere.
    """

    outputs = ("out",)
    out: Tensor
    key: Tensor
    stream: int
    joined: bool = False
    at_least: float | None = None


@dataclass(frozen=True)
class Span:
    """A stretch of the flat parameter buffer whose elements are all updated alike."""

    start: int
    stop: int
    rate_multiplier: float
    decay: float


Rule = Literal["sgd", "nesterov", "adagrad", "rmsprop", "adadelta", "adam"]


@dataclass(frozen=True)
class UpdateWeights(Op):
    """One of Caffe's rules over the spans of flat buffers; other elements stay as they are.

    `schedule` holds what may change with the step: `rate`, `correction` and `delta`. With
    `r = rate * rate_multiplier`, `penalty = decay * (sign(weights) if l1 else weights)`,
    `g = scale * gradient + penalty` and `mean(h, k, x) = k * h + (1 - k) * x`, a rule updates the
    histories `h` and `h2`, and takes from the weights:

        sgd       h = momentum * h + r * g            h
        nesterov  h = momentum * h + r * g            momentum * h + r * g
        adagrad   h = h + g * g                       r * g / (sqrt(h) + delta)
        rmsprop   h = mean(h, momentum, g * g)        r * g / (sqrt(h) + delta)
        adadelta  h = mean(h, momentum, g * g)        r * u
                  u = g * sqrt((h2 + delta) / (h + delta))
                  h2 = mean(h2, momentum, u * u)
        adam      h = mean(h, momentum, g)            r * correction * h / (sqrt(h2) + delta)
                  h2 = mean(h2, momentum2, g * g)

    If `decoupled`, the penalty is no part of `g`, and `r * penalty` is taken from the weights too.
    With `leaves_update`, what the rule takes from a weight also replaces its gradient.
    `scale` and `halt` hold one element each. Nothing changes unless `halt` equals zero.
    """

    outputs = ("weights", "history", "second_history")
    rule: Rule
    weights: Tensor
    gradient: Tensor
    history: Tensor
    second_history: Tensor | None
    schedule: Tensor
    scale: Tensor
    halt: Tensor
    spans: tuple[Span, ...]
    momentum: float
    momentum2: float = 0
    l1: bool = False
    decoupled: bool = False
    leaves_update: bool = False

    @property
    def histories(self) -> tuple[Tensor, ...]:
        return tuple(each for each in (self.history, self.second_history) if each is not None)
