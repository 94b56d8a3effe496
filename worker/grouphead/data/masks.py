"""Pads, crops and mirrors an image's masks as the image itself was. Values are never mixed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from grouphead.data.transform import Cut, Preprocessor, UnfitSampleError, windows_of
from grouphead.ir.shapes import Shape, describe


class Masks(NamedTuple):
    """`fills` has the blobs that move with the image, and the value with which each is padded.

    Unless they `are_cut` to the image's new size, they are only mirrored.
    """

    fills: Mapping[str, int] = {}
    are_cut: bool = False

    @property
    def cut(self) -> Mapping[str, int]:
        """The `fills` of the masks that match the image pixel for pixel."""
        return self.fills if self.are_cut else {}

    def shapes(self, stored: Mapping[str, Shape], preprocessor: Preprocessor) -> dict[str, Shape]:
        """Of the masks whose size may change."""
        return {blob: (*stored[blob][:-2], *preprocessor.shapes["data"][1:]) for blob in self.cut}

    def moved(
        self,
        blobs: Mapping[str, NDArray[Any]],
        preprocessor: Preprocessor,
        draws: NDArray[np.uint64],
        windows: NDArray[np.int32],
    ) -> dict[str, NDArray[Any]]:
        """`blobs` are as stored, and `windows` are what `preprocessor` cut from their images."""
        moved, image = {}, blobs["data"].shape[1:]
        for blob, fill in self.fills.items():
            masks = blobs[blob] if 0 <= fill <= 255 else blobs[blob].astype(np.float32)
            size = masks.shape[-2:]
            planes = masks.reshape(len(masks), -1, *size)
            if not self.are_cut:
                planes = windows_of(planes, windows * np.array([0, 0, 1], np.int32), size)
            elif size != image[1:]:
                raise UnfitSampleError(
                    f'is {describe(image[1:])}, but its "{blob}" is {describe(size)}; give an '
                    "image and its mask one size"
                )
            elif preprocessor.resizes:
                cuts = (preprocessor.choose(image, draw, may_vary=True) for draw in draws.tolist())
                planes = np.stack(
                    [_nearest(*each, fill) for each in zip(cuts, planes, strict=True)]
                )
            else:
                if pad := preprocessor.spec.pad:
                    margins = [(0, 0), (0, 0), (pad, pad), (pad, pad)]
                    planes = np.pad(planes, margins, constant_values=fill)
                planes = windows_of(planes, windows, preprocessor.shapes["data"][1:])
            moved[blob] = planes.reshape(*masks.shape[:-2], *planes.shape[2:])
        return moved


def _nearest(cut: Cut, mask: NDArray[Any], fill: int) -> NDArray[Any]:
    """Each pixel of the window takes the value under its centre."""
    for axis in (0, 1):
        places = np.arange(cut.window[2 + axis]) + cut.window[axis]
        sources = (2 * places + 1) * cut.box[2 + axis] // (2 * cut.size[axis]) + cut.box[axis]
        mask = mask.take(sources, axis=1 + axis, mode="clip")
        mask.swapaxes(0, 1 + axis)[(places < 0) | (places >= cut.size[axis])] = fill
    return mask[..., ::-1] if cut.is_mirrored else mask
