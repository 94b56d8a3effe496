"""Convolution and its relatives, over any number of spatial axes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from grouphead.ir import ops
from grouphead.ir.expressions import Constant
from grouphead.ir.shapes import Shape, describe
from grouphead.ir.tensors import Tensor
from grouphead.layers.base import (
    ANY_NUMBER,
    DeclaredParameter,
    EngineOption,
    LayerType,
    Operands,
    Ops,
    ShapeError,
    box,
    canonical_axis,
    require_same_shapes,
)
from grouphead.layers.fillers import ZEROS, Filler
from grouphead.layers.images.windows import Patches, per_axis
from grouphead.layers.registry import register
from grouphead.spec.base import Count, PositiveCount, Repeated


class _Sliding(LayerType):
    """The options of Caffe's ConvolutionParameter, and the geometry that follows from them."""

    num_output: Count = 0
    kernel_size: Repeated[PositiveCount] = ()
    kernel_h: PositiveCount | None = None
    kernel_w: PositiveCount | None = None
    stride: Repeated[PositiveCount] = ()
    stride_h: PositiveCount | None = None
    stride_w: PositiveCount | None = None
    pad: Repeated[Count] = ()
    pad_h: Count | None = None
    pad_w: Count | None = None
    dilation: Repeated[PositiveCount] = ()
    group: PositiveCount = 1
    axis: int = 1
    bias_term: bool = True
    weight_filler: Filler | None = None
    bias_filler: Filler = ZEROS
    engine: EngineOption = "DEFAULT"
    force_nd_im2col: bool = False

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        if top_count != len(bottoms):
            raise ShapeError(f"{len(bottoms)} bottom(s) need as many tops, not {top_count}", "top")
        require_same_shapes(bottoms)
        batch, _, image = self._split(bottoms[0])
        return [(*batch, self._top_channels(bottoms[0]), *self._top_image(image))] * top_count

    def _top_channels(self, bottom: Shape) -> int:
        return self.num_output

    def _top_image(self, image: Shape) -> Shape:
        extent, geometry = self._extent(len(image)), self._geometry(len(image))
        axes = zip(image, extent, geometry.pad, geometry.stride, strict=True)
        # Caffe's division rounds towards zero, so a kernel may overhang by less than its stride.
        output = [
            math.trunc((length + 2 * pad - span) / stride) + 1 for length, span, pad, stride in axes
        ]
        if any(length < 1 for length in output):
            raise ShapeError(
                f"a kernel that spans {describe(extent)} does not fit an image of "
                f"{describe(image)}; use a smaller kernel_size or more pad",
                "kernel_size",
            )
        return tuple(output)

    def _split(self, shape: Shape) -> tuple[Shape, int, Shape]:
        axis = canonical_axis(self.axis, shape)
        return shape[:axis], shape[axis], shape[axis + 1 :]

    def _kernel(self, axes: int) -> Shape:
        return per_axis("kernel_size", self.kernel_size, (self.kernel_h, self.kernel_w), axes, None)

    def _extent(self, axes: int) -> Shape:
        spacings = zip(self._kernel(axes), self._geometry(axes).dilation, strict=True)
        return tuple(dilation * (taps - 1) + 1 for taps, dilation in spacings)

    def _geometry(self, axes: int) -> ops.ConvGeometry:
        return ops.ConvGeometry(
            stride=per_axis("stride", self.stride, (self.stride_h, self.stride_w), axes, 1),
            pad=per_axis("pad", self.pad, (self.pad_h, self.pad_w), axes, 0),
            dilation=per_axis("dilation", self.dilation, (None, None), axes, 1),
            groups=self.group,
        )


class _Filtering(_Sliding):
    bottom_count: ClassVar = ANY_NUMBER
    top_count: ClassVar = ANY_NUMBER

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        _, channels, image = self._split(bottoms[0])
        outputs, groups = self._top_channels(bottoms[0]), self._groups(channels)
        if channels % groups or outputs % groups:
            raise ShapeError(
                f"group {groups} must divide both the bottom's {channels} channel(s) "
                f"and num_output {outputs}",
                "group",
            )
        filters, depth = self._filter_channels(channels, outputs)
        weights = (filters, depth // groups, *self._kernel(len(image)))
        bias = [DeclaredParameter((outputs,), self.bias_filler)] * self.bias_term
        return [DeclaredParameter(weights, self.weight_filler), *bias]

    def forward(self, io: Operands) -> Ops:
        geometry, weights = self._lifted_geometry(io), self._filters(io.param[0])
        bias = io.param[1] if self.bias_term else None
        for index, (x, y) in enumerate(zip(io.bottom, io.top, strict=True)):
            image = self._image(x)
            sides = zip(
                image.shape[2:], weights.shape[2:], geometry.dilation, geometry.pad, strict=True
            )
            needed = [max(side, gap * (taps - 1) + 1 - 2 * pad) for side, taps, gap, pad in sides]
            if tuple(needed) != image.shape[2:]:
                padded = io.scratch(f"overhung {index}", (*image.shape[:2], *needed))
                yield ops.Map(padded, Constant(0))
                yield ops.Map(box(padded, (0,) * len(needed), image.shape[2:]), image)
                image = padded
            yield ops.ConvForward(geometry, image, weights, bias, self._image(y))

    def _groups(self, channels: int) -> int:
        return self.group

    def _filter_channels(self, inputs: int, outputs: int) -> tuple[int, int]:
        return outputs, inputs

    # The ops take one batch axis and at least two spatial ones, so the rest are folded or added.

    def _lifted_geometry(self, io: Operands) -> ops.ConvGeometry:
        _, channels, image = self._split(io.bottom[0].shape)
        own, groups = self._geometry(len(image)), self._groups(channels)
        return ops.ConvGeometry(
            _lift(own.stride, 1), _lift(own.pad, 0), _lift(own.dilation, 1), groups
        )

    def _image(self, tensor: Tensor) -> Tensor:
        batch, channels, image = self._split(tensor.shape)
        return tensor.reshape(math.prod(batch), channels, *_lift(image, 1))

    @staticmethod
    def _filters(tensor: Tensor) -> Tensor:
        return tensor.reshape(*tensor.shape[:2], *_lift(tensor.shape[2:], 1))


@register
class Convolution(_Filtering):
    """Slides learned filters over the axes after `axis`. Several bottoms share the filters."""

    num_output: PositiveCount


@register
class DynamicConvolution(Convolution):
    """A Convolution whose filters are its second bottom, as for standardised weights.

    It has no parameters. A third bottom is the bias, whatever `bias_term` says.
    """

    bottom_count: ClassVar = range(2, 4)
    top_count: ClassVar = range(1, 2)

    def top_shapes(self, bottoms: Sequence[Shape], top_count: int) -> Sequence[Shape]:
        plain = self.plain(len(bottoms))
        wanted = [each.shape for each in plain.parameters(bottoms[:1])]
        if list(bottoms[1:]) != wanted:
            raise ShapeError(
                f"the bottoms after the first must be {' and '.join(map(describe, wanted))}, but "
                f"are {' and '.join(map(describe, bottoms[1:]))}"
            )
        return plain.top_shapes(bottoms[:1], 1)

    def parameters(self, bottoms: Sequence[Shape]) -> Sequence[DeclaredParameter]:
        return ()

    def has_parameters(self, bottom_count: int) -> bool:
        return False

    def forward(self, io: Operands) -> Ops:
        own = replace(io, bottom=io.bottom[:1], param=io.bottom[1:])
        return self.plain(len(io.bottom)).forward(own)

    def plain(self, bottom_count: int) -> Convolution:
        return Convolution.model_validate(dict(self) | {"bias_term": bottom_count > 2})


@register
class ConvolutionDepthwise(_Filtering):
    """One filter for each channel, whatever `num_output` and `group` say. From MobileNet forks."""

    def _top_channels(self, bottom: Shape) -> int:
        return self._split(bottom)[1]

    def _groups(self, channels: int) -> int:
        return max(channels, 1)


@register
class Deconvolution(_Filtering):
    """The transpose of a convolution: `stride` enlarges the image, and `pad` trims it.

    The weights are inputs x outputs per group x kernel.
    """

    num_output: PositiveCount

    def forward(self, io: Operands) -> Ops:
        geometry, weights = self._lifted_geometry(io), self._filters(io.param[0])
        for x, top in zip(io.bottom, io.top, strict=True):
            y = self._image(top)
            yield ops.ConvBackwardData(geometry, self._image(x), weights, y)
            if self.bias_term:
                yield ops.Map(y, y + io.param[1].per_channel(y))

    def _top_image(self, image: Shape) -> Shape:
        extent, geometry = self._extent(len(image)), self._geometry(len(image))
        axes = zip(image, extent, geometry.pad, geometry.stride, strict=True)
        output = tuple(stride * (length - 1) + span - 2 * pad for length, span, pad, stride in axes)
        if any(length < 1 for length in output):
            raise ShapeError(
                f"pad {list(geometry.pad)} leaves nothing of an image of {describe(image)}; "
                "use less",
                "pad",
            )
        return output

    def _filter_channels(self, inputs: int, outputs: int) -> tuple[int, int]:
        return inputs, outputs


@register
class Im2col(_Sliding):
    """Lays each window out along the channels. Only the options about the window count."""

    def forward(self, io: Operands) -> Ops:
        patches = self._patches(io)
        yield from patches.copy_out(io.bottom[0], io.top[0].reshape(*patches.shape), io)

    def backward(self, io: Operands) -> Ops:
        if dx := io.bottom_diff[0]:
            patches = self._patches(io)
            yield from patches.add_up(io.top_diff[0].reshape(*patches.shape), dx, io)

    def _top_channels(self, bottom: Shape) -> int:
        _, channels, image = self._split(bottom)
        return channels * math.prod(self._kernel(len(image)))

    def _patches(self, io: Operands) -> Patches:
        shape = io.bottom[0].shape
        image = self._split(shape)[2]
        kernel, geometry = self._kernel(len(image)), self._geometry(len(image))
        windows = self._top_image(image)
        return Patches(shape, kernel, windows, geometry.stride, geometry.pad, geometry.dilation)


def _lift(values: Shape, neutral: int) -> Shape:
    return (neutral,) * (2 - len(values)) + values
