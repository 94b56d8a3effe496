"""The contract of a layer type: options, a shape rule, and forward and backward ops.

After it come the checks of shapes, and the views, that several layers share.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator

from grouphead.ir import ops
from grouphead.ir.derivatives import Destination, derive
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.tensors import Storage, Tensor
from grouphead.layers.fillers import Filler
from grouphead.spec.base import Repeated, Spec, Upper
from grouphead.spec.net import Phase

Ops = Iterator[ops.Op]

EngineOption = Upper[Literal["DEFAULT", "CAFFE", "CUDNN"]]
"""Accepted and ignored: the device decides how a layer is computed."""

ANY_NUMBER = range(1, 1 << 16)

_Length = TypeVar("_Length")


def _without_dim(shape: Any) -> Any:
    return shape["dim"] if isinstance(shape, dict) and [*shape] == ["dim"] else shape


BlobShape = Annotated[Repeated[_Length], BeforeValidator(_without_dim)]
"""A list of lengths, which may be wrapped as in Caffe: `{dim: [2, 3]}`."""


class ShapeError(Exception):
    """A layer cannot take its bottoms. `option` is the key at fault; the caller knows the file."""

    def __init__(self, message: str, option: str = "bottom") -> None:
        super().__init__(message)
        self.option = option


@dataclass(frozen=True)
class DeclaredParameter:
    """A blob that a layer owns. With no filler, it takes the net's default for weights.

    One that `is_statistic` is never learned: each forward pass updates it, by the `retention`.
    """

    shape: Shape
    filler: Filler | None
    is_statistic: bool = False


@dataclass(frozen=True)
class Divisor:
    """What a layer divides its sum over the samples by: the size of a bottom's first `axes`.

    Without `axes` it is the number of the bottom's elements, less those that are `ignored`.
    With `weights` those are class numbers, and each counts as much as its class weighs.
    """

    bottom: int
    axes: int | None = None
    ignored: int | None = None
    weights: tuple[float, ...] = ()

    @property
    def reads_values(self) -> bool:
        return self.ignored is not None or bool(self.weights)

    def counter(self, xp: Any) -> Callable[[Any], Any]:
        """From the bottom's values to the divisor, in `xp`, if it `reads_values`."""
        if not self.weights:
            return lambda values: (xp.trunc(values) != self.ignored).sum()
        classes = len(self.weights)
        counted = [weight * (label != self.ignored) for label, weight in enumerate(self.weights)]
        table = xp.asarray([*counted, 0], np.float32)

        def count(values: Any) -> Any:
            labels = xp.trunc(values)
            rows = xp.where((labels >= 0) & (labels < classes), labels, classes)
            return table[rows.astype(np.int32)].sum()

        return count

    def of_shape(self, shape: Shape) -> int:
        return math.prod(shape[: self.axes])


SUM = Divisor(-1, axes=0)
"""That of a layer which leaves its sum as it is."""


@dataclass(frozen=True)
class Operands:
    """The tensors of one layer, for one set of shapes. All are whole and contiguous.

    A top never shares memory with a bottom. Backward overwrites each bottom diff and adds to each
    parameter diff; one that nothing needs is None. Running statistics are read from `param` and
    updated in `statistics`, which is other memory while a solver gathers a step's updates.
    `state` is the only memory that keeps its contents from one forward pass to the next.
    `step` is one number, for a layer that `reads_step`.
    """

    phase: Phase
    bottom: Sequence[Tensor]
    top: Sequence[Tensor]
    param: Sequence[Tensor]
    statistics: Sequence[Tensor]
    random_key: Tensor
    random_stream: int
    state: Tensor | None = None
    step: Tensor | None = None
    spans_batch: bool = False
    top_diff: Sequence[Tensor] = ()
    bottom_diff: Sequence[Tensor | None] = ()
    param_diff: Sequence[Tensor | None] = ()
    scratches: dict[str, Tensor] = field(default_factory=dict)
    detached: set[Storage] = field(default_factory=set)
    scope: str = ""

    def scratch(self, name: str, shape: Shape, *, detached: bool = False) -> Tensor:
        """Private memory. Asking for the same name in backward gives what forward left there.

        A derived backward takes what is `detached` for a constant.
        """
        name = self.scope + name
        tensor = self.scratches.setdefault(name, Tensor.new(name, shape))
        if detached:
            self.detached.add(tensor.storage)
        return tensor

    def part(self, name: str, **changes: Any) -> Self:
        """The operands of a layer that works inside this one, with scratch memory of its own."""
        return replace(self, scope=f"{self.scope}{name}: ", **changes)

    def draw_uniform(self, out: Tensor) -> ops.Op:
        return ops.Uniform(out, self.random_key, self.random_stream, self.spans_batch)


class LayerType(Spec):
    """A layer type, which `registry.register` offers by the class's name. Fields are options."""

    bottom_count: ClassVar[range] = range(1, 2)
    top_count: ClassVar[range] = range(1, 2)
    is_loss: ClassVar[bool] = False

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        """Checks the bottoms. Shapes past the first `top_count` are ignored."""
        return bottoms[:1]

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        return ()

    def has_parameters(self, bottom_count: int) -> bool:
        """Whether `parameters` gives any, which is known before the bottoms' shapes are."""
        return type(self).parameters is not LayerType.parameters

    def from_stored(self, blobs: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
        """Its parameters, from a file's, which may be in an older form. May raise `ShapeError`."""
        return blobs

    def retention(self, phase: Phase) -> float:
        """The share of its running statistics that each pass keeps."""
        return 1

    def in_shards(self, count: int) -> Self:
        """The layer for each of so many passes, which together stand for one over their batch."""
        return self

    def divisor(self) -> Divisor | None:
        """If the first top is a sum or a mean over the samples, what that sum is divided by."""
        return None

    def mixes_samples(self, phase: Phase) -> bool:
        """Whether a sample's result depends on the others in the pass, but for a `divisor`."""
        return self.carries_state()

    def is_random(self, phase: Phase) -> bool:
        """Whether it draws random numbers in each pass."""
        return False

    def carries_state(self) -> bool:
        """Whether each forward pass reads what the last left in `state`, which starts as zeros."""
        return False

    def state_shape(self, bottoms: Sequence[Shape]) -> Shape:
        raise NotImplementedError

    def reads_step(self) -> bool:
        """Whether it needs the number of steps so far. Outside training, each pass is a step."""
        return False

    def before_update(self, params: Sequence[Tensor], scratch: Callable[[Shape], Tensor]) -> Ops:
        """What the solver does to the parameters first. It must leave the tops as they would be."""
        return iter(())

    def implementation(self) -> "LayerType":
        """What runs for this layer: itself, unless ops cannot express it."""
        return self

    def is_differentiable(self, bottom: int) -> bool:
        return True

    def forward(self, io: Operands) -> Ops:
        return iter(())

    def backward(self, io: Operands) -> Ops:
        """Derived from `forward`. Write it by hand only where that is faster or more exact."""
        return _derived_backward(self, io)


def _derived_backward(layer: LayerType, io: Operands) -> Ops:
    # A blob may be two bottoms at once, or part of a storage. It then gets a stand-in.
    homes: dict[Storage, Tensor] = {}
    seen: set[Storage] = set()

    def own(tensor: Tensor) -> Tensor:
        if tensor.is_whole and tensor.storage not in seen:
            seen.add(tensor.storage)
            return tensor
        stand_in = Tensor.new(tensor.storage.name, tensor.shape)
        homes[stand_in.storage] = tensor
        return stand_in

    def at_home(view: Tensor) -> Tensor:
        home = homes.get(view.storage)
        return (
            replace(view, storage=home.storage, offset=home.offset + view.offset) if home else view
        )

    bottom, top, param = ([*map(own, each)] for each in (io.bottom, io.top, io.param))
    forward = [*layer.forward(replace(io, bottom=bottom, top=top, param=param))]
    seeds = {y.storage: own(dy).storage for y, dy in zip(top, io.top_diff, strict=True)}
    wanted = {
        x.storage: Destination(own(dx).storage, adds)
        for inputs, diffs, adds in ((bottom, io.bottom_diff, False), (param, io.param_diff, True))
        for x, dx in zip(inputs, diffs, strict=False)
        if dx
    }
    # A sum over the samples may have been rescaled since, to stand for the whole batch.
    intact = top[1:] if layer.divisor() else top
    lasting = (*intact, *io.scratches.values(), *io.statistics, *filter(None, [io.state]))
    for op in derive(forward, seeds, wanted, {each.storage for each in lasting}, io.detached):
        yield op.with_tensors(at_home) if homes else op


def canonical_axis(axis: int, shape: Shape, option: str = "axis") -> int:
    """The index of an axis that may count from the end."""
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(
            f"{option} {axis} does not exist in a bottom of shape {describe(shape)}", option
        )
    return axis % len(shape)


def around_axis(shape: Shape, axis: int) -> tuple[int, int, int]:
    """A shape folded to (all before the axis, the axis, all after it)."""
    axis = canonical_axis(axis, shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def require_image(shape: Shape) -> Shape:
    if len(shape) != 4:
        raise ShapeError(f"the bottom must be N x C x H x W, but is {describe(shape)}")
    return shape


def require_same_shapes(bottoms: Sequence[Shape]) -> None:
    for shape in bottoms[1:]:
        if shape != bottoms[0]:
            raise ShapeError(
                f"the bottoms must have one shape, but one is {describe(bottoms[0])} "
                f"and another {describe(shape)}"
            )


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def box(tensor: Tensor, corner: Shape, shape: Shape) -> Tensor:
    """The part of this shape that starts at `corner`. Both describe the last axes."""
    first = len(tensor.shape) - len(shape)
    for axis, (start, length) in enumerate(zip(corner, shape, strict=True), first):
        tensor = tensor.narrow(axis, start, length)
    return tensor
