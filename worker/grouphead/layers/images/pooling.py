"""Pooling by Caffe's rules, and by those of Caffe2 and ONNX."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from grouphead.ir import ops
from grouphead.ir.expressions import Expr, Position, equal, log, maximum, minimum, where
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import EngineOption, LayerType, Operands, Ops, ShapeError, require_image
from grouphead.layers.images.windows import Patches, Windows, per_axis, same_padding
from grouphead.layers.registry import register
from grouphead.spec.base import Count, PositiveCount, Repeated, Upper
from grouphead.spec.net import Phase

_Method = Upper[Literal["MAX", "AVE", "STOCHASTIC"]]

_LEVEL_BITS = 56
"""Where a pyramid's level goes in a random stream's number: above all that tells layers apart."""


class _Pooling(LayerType):
    """Pools the windows that a subclass lays out, by its own rule, along each spatial axis."""

    pool: str

    def windows(self, shape: Shape) -> list[Windows]:
        raise NotImplementedError

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        return [(*bottoms[0][:2], *(each.count for each in self.windows(bottoms[0])))] * top_count

    def forward(self, io: Operands) -> Ops:
        y = io.top[0]
        for geometry, source, target, choices in self._steps(io.bottom[0], y, io, "values"):
            yield ops.PoolForward(geometry, source, target, choices, len(io.top) > 1)
        for factor in self._corrections(io.bottom[0].shape):
            yield ops.Map(y, y * factor)

    def backward(self, io: Operands) -> Ops:
        (dx,), dy = io.bottom_diff, io.top_diff[0]
        if dx is None:
            return
        for factor in self._corrections(dx.shape):
            corrected = io.scratch("corrected diff", dy.shape)
            yield ops.Map(corrected, dy * factor)
            dy = corrected
        for geometry, source, target, choices in reversed(list(self._steps(dx, dy, io, "diff"))):
            yield ops.PoolBackward(geometry, target, source, choices, len(io.top) > 1)

    def _steps(
        self, x: Tensor, y: Tensor, io: Operands, name: str
    ) -> Iterator[tuple[ops.PoolGeometry, Tensor, Tensor, Tensor | None]]:
        """The op pools over two axes. Any other number are pooled one after another."""
        windows = self.windows(x.shape)
        if len(windows) == 2:
            yield self._geometry(*windows), x, y, self._choices(io, "choices", y.shape)
            return
        for axis, along in enumerate(windows, 2):
            outer, inner = math.prod(y.shape[1:axis]), math.prod(io.bottom[0].shape[axis + 1 :])
            shape = (y.shape[0], outer, along.count, inner)
            is_last = axis == len(y.shape) - 1
            pooled = y.reshape(*shape) if is_last else io.scratch(f"{name} {axis}", shape)
            source = x.reshape(y.shape[0], outer, along.length, inner)
            geometry = self._geometry(along, Windows(inner, 1, 1, 0, inner))
            yield geometry, source, pooled, self._choices(io, f"choices {axis}", shape)
            x = pooled

    def _geometry(self, rows: Windows, columns: Windows) -> ops.PoolGeometry:
        return ops.PoolGeometry(
            "max" if self.pool == "MAX" else "mean",
            kernel=(rows.kernel, columns.kernel),
            stride=(rows.stride, columns.stride),
            pad=(rows.pad, columns.pad),
        )

    def _choices(self, io: Operands, name: str, shape: Shape) -> Tensor | None:
        if len(io.top) > 1:
            return io.top[1]
        return io.scratch(name, shape) if self.pool == "MAX" else None

    def _corrections(self, shape: Shape) -> Iterator[Expr]:
        """Factors that correct the op's mean, which counts `pad` on both sides as Caffe does."""
        return iter(())


@register
class Pooling(_Pooling):
    """One value for each window. MAX may have a second top: where each maximum was.

    The output's size is rounded up, unless `round_mode` or the forks' `ceil_mode` says not to.
    STOCHASTIC weighs values, which should not be negative, by their size: it draws one in training,
    and takes the mean in the test phase.
    """

    top_count: ClassVar = range(1, 3)
    pool: _Method = "MAX"
    kernel_size: Repeated[PositiveCount] = ()
    kernel_h: PositiveCount | None = None
    kernel_w: PositiveCount | None = None
    stride: Repeated[PositiveCount] = ()
    stride_h: PositiveCount | None = None
    stride_w: PositiveCount | None = None
    pad: Repeated[Count] = ()
    pad_h: Count | None = None
    pad_w: Count | None = None
    global_pooling: bool = False
    round_mode: Upper[Literal["CEIL", "FLOOR"]] = "CEIL"
    ceil_mode: bool = True
    engine: EngineOption = "DEFAULT"

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        require_image(bottoms[0])
        if top_count > 1 and self.pool != "MAX":
            raise ShapeError("only MAX pooling has a second top", "top")
        return super().top_shapes(bottoms, top_count)

    def windows(self, shape: Shape) -> list[Windows]:
        kernel, stride, pad = self._window(shape)
        rounds_up = self.ceil_mode and self.round_mode == "CEIL"
        # Caffe drops a last window that starts past the image only where there is padding.
        fitted = functools.partial(Windows.fitted, rounds_up=rounds_up, drops_last=any(pad))
        windows = list(map(fitted, shape[2:], kernel, stride, zip(pad, pad, strict=True)))
        if any(each.count < 1 for each in windows):
            raise ShapeError(
                f"a window of {describe(kernel)} does not fit an image of "
                f"{describe(shape[2:])}; use a smaller kernel_size, or global_pooling",
                "kernel_size",
            )
        return windows

    def is_random(self, phase: Phase) -> bool:
        return phase == Phase.TRAIN and self.pool == "STOCHASTIC"

    def forward(self, io: Operands) -> Ops:
        if self.pool == "STOCHASTIC":
            return _stochastic_forward(self._patches(io), io)
        return super().forward(io)

    def backward(self, io: Operands) -> Ops:
        if self.pool == "STOCHASTIC" and (dx := io.bottom_diff[0]):
            return _stochastic_backward(self._patches(io), dx, io)
        return super().backward(io)

    def _patches(self, io: Operands) -> Patches:
        shape = io.bottom[0].shape
        kernel, stride, pad = self._window(shape)
        return Patches(shape, kernel, io.top[0].shape[2:], stride, pad, (1, 1))

    def _window(self, shape: Shape) -> tuple[Shape, Shape, Shape]:
        stride = per_axis("stride", self.stride, (self.stride_h, self.stride_w), 2, 1)
        pad = per_axis("pad", self.pad, (self.pad_h, self.pad_w), 2, 0)
        if not self.global_pooling:
            kernel = per_axis(
                "kernel_size", self.kernel_size, (self.kernel_h, self.kernel_w), 2, None
            )
        elif self.kernel_size or self.kernel_h or self.kernel_w or any(pad) or max(stride) > 1:
            raise ShapeError(
                "global_pooling takes no kernel size, stride or pad; remove them", "global_pooling"
            )
        else:
            kernel = shape[2:]
        if any(margin and margin >= size for margin, size in zip(pad, kernel, strict=True)):
            raise ShapeError("pad must be less than the kernel's size", "pad")
        return kernel, stride, pad


@register
class SPP(LayerType):
    """Spatial pyramid pooling: grids of 1 x 1, 2 x 2, 4 x 4 and more bins, flattened and joined."""

    pyramid_height: Annotated[int, Field(ge=1, le=16)]
    pool: _Method = "MAX"
    engine: EngineOption = "DEFAULT"

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        shape = require_image(bottoms[0])
        grids = [grid for _, grid in self._levels(shape)]
        if len(grids) == 1:
            return grids
        return [(shape[0], sum(math.prod(grid[1:]) for grid in grids))]

    def forward(self, io: Operands) -> Ops:
        (top,), start = io.top, 0
        rows = top.reshape(top.shape[0], math.prod(top.shape[1:]))
        for level, (pooling, grid) in enumerate(self._levels(io.bottom[0].shape)):
            name, size = f"level {level}", math.prod(grid[1:])
            pooled, stream = io.scratch(name, grid), io.random_stream ^ level << _LEVEL_BITS
            yield from pooling.forward(io.part(name, top=[pooled], random_stream=stream))
            yield ops.Map(rows.narrow(1, start, size), pooled.reshape(grid[0], size))
            start += size

    def is_random(self, phase: Phase) -> bool:
        return phase == Phase.TRAIN and self.pool == "STOCHASTIC"

    def _levels(self, shape: Shape) -> Iterator[tuple[Pooling, Shape]]:
        """Each level's pooling, and the shape that it gives."""
        for level in range(self.pyramid_height):
            bins = 1 << level
            kernel = tuple(-(-length // bins) for length in shape[2:])
            pad = tuple((k * bins - n + 1) // 2 for k, n in zip(kernel, shape[2:], strict=True))
            if any(map(operator.ge, pad, kernel)):
                raise ShapeError(
                    f"an image of {describe(shape[2:])} is too small for {bins} x {bins} bins; "
                    "use a lower pyramid_height",
                    "pyramid_height",
                )
            # Validation would pin the lengths.
            pooling = Pooling.model_construct(
                pool=self.pool, kernel_size=kernel, stride=kernel, pad=pad
            )
            yield pooling, pooling.top_shapes([shape], 1)[0]


@register
class PoolingND(_Pooling):
    """Pools over all axes after the second, with the output's size rounded down.

    `pad_after` defaults to `pad`. With `padding` SAME there is one window for each stride, and the
    pads are ignored. With CEIL the size is rounded up, and what overhangs counts as padding. AVE
    leaves padding out of its count, unless `count_include_pad`.
    """

    pool: Upper[Literal["MAX", "AVE"]] = "MAX"
    kernel_size: Repeated[PositiveCount] = ()
    stride: Repeated[PositiveCount] = ()
    pad: Repeated[Count] = ()
    pad_after: Repeated[Count] = ()
    padding: Upper[Literal["EXPLICIT", "SAME", "CEIL"]] = "EXPLICIT"
    global_pooling: bool = False
    count_include_pad: bool = False

    def windows(self, shape: Shape) -> list[Windows]:
        image = shape[2:]
        if not image:
            raise ShapeError(f"the bottom must have 3 or more axes, but is {describe(shape)}")
        if self.global_pooling:
            return [Windows(length, length, 1, 0, 1) for length in image]
        if not self.kernel_size:
            raise ShapeError("kernel_size is missing; give it, or global_pooling", "kernel_size")
        options = {
            "kernel_size": self.kernel_size,
            "stride": self.stride or (1,),
            "pad": self.pad,
            "pad_after": self.pad_after or self.pad,
        }
        columns = (
            per_axis(key, each, (None, None), len(image), 0) for key, each in options.items()
        )
        return list(map(self._along, image, *columns))

    def _along(self, length: int, kernel: int, stride: int, before: int, after: int) -> Windows:
        if self.padding == "SAME":
            before, after = same_padding(length, kernel, stride)
        if before < 0:
            raise ShapeError("SAME padding needs a stride of at most kernel_size + 1", "stride")
        pads, rounds_up = (before, after), self.padding == "CEIL"
        along = Windows.fitted(
            length, kernel, stride, pads, rounds_up=rounds_up, drops_last=before > 0
        )
        if along.count < 1:
            raise ShapeError(
                f"a window of {kernel} does not fit an axis of {length}; use a larger input",
                "kernel_size",
            )
        return along

    def _corrections(self, shape: Shape) -> Iterator[Expr]:
        if self.pool == "MAX":
            return
        for axis, along in enumerate(self.windows(shape), 2):
            if not (along.reach > along.pad if self.count_include_pad else along.pad):
                continue
            index = Position(tuple(along.count if a == axis else 1 for a in range(len(shape))))
            start = index * along.stride - along.pad
            counted = minimum(start + along.kernel, along.length + along.pad) - start
            inside = minimum(start + along.kernel, along.length) - maximum(start, 0)
            yield counted / (along.kernel if self.count_include_pad else maximum(inside, 1))


def _stochastic_forward(patches: Patches, io: Operands) -> Ops:
    """As in Zeiler and Fergus, 2013."""
    taps = _taps("taps", patches, io)
    y = _per_window(io.top[0], taps)
    yield from patches.copy_out(io.bottom[0], taps.reshape(*patches.shape), io)
    if io.phase == Phase.TEST:
        total = io.scratch("total", y.shape)
        yield ops.Reduce(total, taps)
        yield ops.Reduce(y, taps * taps)
        yield ops.Map(y, where(total <= 0, 0, y / total))
        return
    # Divided by exponential noise, each value is the largest with a chance in proportion to it.
    # Where none is positive, the first wins.
    keys = io.scratch("keys", taps.shape)
    yield io.draw_uniform(keys)
    yield ops.Map(keys, where(taps <= 0, -1 - _tap_number(taps), taps / -log(keys)))
    yield ops.TopK(keys, io.scratch("best key", y.shape), io.scratch("choice", y.shape))
    yield ops.Reduce(y, where(_is_chosen(taps, y, io), taps, 0))


def _stochastic_backward(patches: Patches, dx: Tensor, io: Operands) -> Ops:
    taps, dtaps = _taps("taps", patches, io), _taps("tap diffs", patches, io)
    y, dy = _per_window(io.top[0], taps), _per_window(io.top_diff[0], taps)
    if io.phase == Phase.TEST:
        total = io.scratch("total", y.shape)
        yield ops.Map(dtaps, where(total <= 0, 0, (taps * 2 - y) * (dy / total)))
    else:
        yield ops.Map(dtaps, where(_is_chosen(taps, y, io), dy, 0))
    yield from patches.add_up(dtaps.reshape(*patches.shape), dx, io)


def _taps(name: str, patches: Patches, io: Operands) -> Tensor:
    axes = (patches.blob[:2], patches.kernel, patches.windows)
    return io.scratch(name, tuple(map(math.prod, axes)))


def _per_window(tensor: Tensor, taps: Tensor) -> Tensor:
    return tensor.reshape(taps.shape[0], 1, taps.shape[2])


def _tap_number(taps: Tensor) -> Expr:
    return Position((taps.shape[1], 1))


def _is_chosen(taps: Tensor, y: Tensor, io: Operands) -> Expr:
    return equal(_tap_number(taps), io.scratch("choice", y.shape))
