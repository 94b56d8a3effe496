"""The order in which a kernel visits broadcast, strided operands, or a pooling's windows."""

from collections.abc import Sequence

from grouphead.backends.axes import StridedAxis, count
from grouphead.backends.base import HostArray
from grouphead.backends.cuda.launching import divisor, element_count, structure
from grouphead.ir.ops import PoolBackward, PoolForward


def capacity(*walks: Sequence[StridedAxis]) -> int:
    """A kernel's AXES. It is rounded up, so that nearly all shapes share one kernel."""
    return 4 * max(1, *(-(-len(axes) // 4) for axes in walks))


def pack(axes: Sequence[StridedAxis], capacity: int, operands: int) -> HostArray:
    """The axes as a `Walk`."""
    padded = [*axes, *[StridedAxis(1, (0,) * operands)] * (capacity - len(axes))]
    lengths = [word for axis in padded for word in divisor(axis.length)]
    strides = [stride for axis in padded for stride in axis.strides]
    return structure([int(element_count(count(axes))), len(axes), *lengths, *strides])


def pack_windows(op: PoolForward | PoolBackward, width: int) -> HostArray:
    """The `Geometry` of kernels/windows.cuh, for packs of `width` channels."""
    x, y = (op.x.shape, op.y.shape) if isinstance(op, PoolForward) else (op.dx.shape, op.dy.shape)
    words = [*divisor(x[1] // width if op.channels_last else 1)]
    axes = zip(x[2:], y[2:], op.geometry.kernel, op.geometry.stride, op.geometry.pad, strict=True)
    for pixels, windows, kernel, stride, pad in axes:
        words += [*divisor(pixels), *divisor(windows), *divisor(stride), kernel, pad]
    return structure(words)
