"""Follows the samples through a model, so that one of a fixed batch size can take any.

The first axis of such a model's inputs is given a free length. Each blob must then have it as a
factor of exactly one axis, and no operator may combine values along that. Otherwise the model is
translated again, for the batch size that it has.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from grouphead.formats.onnx import lengths
from grouphead.formats.onnx.lengths import Dims, Length, Number, Sizes
from grouphead.formats.onnx.values import Blob

_TRIAL_LENGTH = 840


class NotPerSampleError(Exception):
    """The model cannot be shown to treat each sample by itself."""


@dataclass(frozen=True)
class Samples:
    """`count` is the batch's size, if that is free. It stands in for `exported`, if that is set."""

    count: Length | None = None
    exported: int | None = None

    def are_in(self, length: Number) -> bool:
        return self.count is not None and lengths.substituted(length, self.count, 0) != length

    def is_stand_in(self, length: Number) -> bool:
        return bool(self.exported) and self.are_in(length)

    def as_exported(self, shape: Sequence[Any]) -> Dims:
        if self.count is None or not self.exported:
            return tuple(shape)
        return tuple(lengths.substituted(each, self.count, self.exported) for each in shape)

    def require_none(self, *numbers: Number) -> None:
        if any(map(self.is_stand_in, numbers)):
            raise NotPerSampleError

    def along(self, shape: Dims, axis: int) -> bool:
        """Notes that values are combined along an axis, and tells whether that mixes samples."""
        self.require_none(shape[axis])
        return self.are_in(shape[axis])

    def are_mixed(self, bottoms: Sequence[Blob], top: Dims) -> bool:
        has_samples = any(self._axes(each.shape) for each in bottoms)
        return has_samples and not self._axes(top)

    def run_after(self, bottoms: Sequence[Blob], top: Dims) -> int:
        """For an operator that leaves the samples' axis as it is, wherever it puts it."""
        if not self.exported:
            return 1
        found = {(x.shape[axis], x.run) for x in bottoms for axis in self._axes(x.shape)}
        kept = [top[axis] for axis in self._axes(top)]
        if len(found) > 1 or (found and [length for length, _ in found] != kept):
            raise NotPerSampleError
        if not found and kept not in ([], [self.count]):
            raise NotPerSampleError
        return next((run for _, run in found), 1)

    def run_after_reshape(self, x: Blob, shape: Dims) -> int:
        if not self.exported or not self._axes(x.shape):
            self.require_none(*shape)
            return 1
        axes = self._axes(shape)
        if len(axes) != 1 or (run := self._run_on(x, self._trial(shape, 1), axes[0])) is None:
            raise NotPerSampleError
        return run

    def placed(self, x: Blob, wanted: Dims) -> Dims:
        """The shape that a reshape means for any batch, from the one that it has for its own."""
        batch = self.exported or 1
        shape = self._trial(wanted, batch)
        fitting = [
            axis
            for axis, length in enumerate(shape)
            if not length % batch
            and self._run_on(x, (*shape[:axis], length // batch, *shape[axis + 1 :]), axis)
        ]
        if not fitting:
            raise NotPerSampleError
        # With one sample there may be several, and any will do that later operators leave alone.
        own, (before,) = [axis for axis in fitting if shape[axis] == batch], self._axes(x.shape)
        inner = [axis for axis in fitting if axis < len(shape) - 1] or fitting
        axis = before if before in own else own[0] if own else inner[-1]
        length = lengths.divided(wanted[axis], batch) * self.count
        if not lengths.is_whole(length):
            raise NotPerSampleError
        return (*wanted[:axis], length, *wanted[axis + 1 :])

    def _run_on(self, x: Blob, one: Dims, axis: int) -> int | None:
        """The run if the samples lay along `axis`, given the shape for a single one."""
        (before,) = self._axes(x.shape)
        stride = x.run * math.prod(self._trial(x.shape[before + 1 :], 1))
        run, rest = divmod(stride, math.prod(one[axis + 1 :]) or stride + 1)
        return int(run) if run and not rest and not one[axis] % run else None

    def _trial(self, shape: Dims, count: int) -> Dims:
        return tuple(map(Sizes(lambda each: count if each == self.count else _TRIAL_LENGTH), shape))

    def _axes(self, shape: Dims) -> list[int]:
        return [axis for axis, length in enumerate(shape) if self.are_in(length)]
