"""One operator of a Caffe2 net, and the spellings of its arguments."""

from typing import Any

from numpy.typing import NDArray

from grouphead.formats.translation import operator

Argument = int | float | bytes | NDArray[Any]

_MOBILE_WORDS = ("Int8", "Stylizer", "OpenGL", "MPSCNN")


class Operator(operator.Operator):
    def remarks(self) -> list[str]:
        return ["for mobile devices only"] * any(word in self.type for word in _MOBILE_WORDS)

    @property
    def channels_last(self) -> bool:
        order = self.text("order", "NCHW").upper()
        if order not in ("NCHW", "NHWC"):
            raise self.error(f'the order "{order}" is neither NCHW nor NHWC')
        return order == "NHWC"

    def per_axis(self, stem: str, axes: int, default: int) -> list[int]:
        """From `stride`, from `stride_h` and `stride_w`, or from `strides`; likewise for others."""
        return self._spelt(stem, "hw", axes, default)

    def pads(self, axes: int) -> tuple[list[int], list[int]]:
        """The padding before each spatial axis, and that after it."""
        pads = self._spelt("pad", "tlbr", 2 * axes, 0)
        return pads[:axes], pads[axes:]

    def _spelt(self, stem: str, sides: str, count: int, default: int) -> list[int]:
        if stem in self:
            return [self.integer(stem, default)] * count
        keys = [f"{stem}_{side}" for side in sides]
        if all(key in self for key in keys):
            values = [self.integer(key, default) for key in keys]
        else:
            values = self.integers(f"{stem}s") or [default] * count
        if len(values) != count:
            raise self.error(f"it needs {count} number(s) for its {stem}, but has {len(values)}")
        return values
