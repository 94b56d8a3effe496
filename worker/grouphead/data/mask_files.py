"""Reads the files of masks, and turns what they store into labels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from grouphead.data.image_metadata import turn_of
from grouphead.data.images import BadImageError, Doubt, decoding, keep_levels
from grouphead.spec.data import IGNORE_LABEL, ImageMaskSource

_WHITE = 255
_COLOUR = 2**24
"""Added to 0xRRGGBB, so that no colour has the code of a number."""

_VALUES_SHOWN = 8
_SOFT_LEVELS = 4
_UNTURNED = (
    "has no EXIF orientation, but its image has one; it is taken to fit the upright image, which "
    "`grouphead check --preview` lets you confirm"
)


class UnclearMaskError(Exception):
    """The file is sound, but needs a setting. The message goes on from the mask's name."""


class StoredMask(NamedTuple):
    """`values` are height x width numbers or colours' codes. A palette gives each number a code."""

    values: NDArray[Any]
    palette: NDArray[np.int32] | None = None
    is_lossy: bool = False

    @property
    def levels(self) -> list[int]:
        if self.values.dtype != np.uint8:
            return list(map(int, np.unique(self.values)))
        counts = Image.fromarray(self.values).histogram()
        return [level for level, count in enumerate(counts) if count]

    @property
    def is_black_and_white(self) -> bool:
        """It may be only one of the two, or have soft edges from resizing or JPEG."""
        levels = np.array(self.levels)
        between = levels[(levels > 0) & (levels < _WHITE)]
        if levels[-1] > _WHITE or not len(between):
            return bool(np.isin(levels, (0, _WHITE, 2**16 - 1)).all())
        dark = np.count_nonzero(between < 128)
        is_soft = self.is_lossy or min(dark, len(between) - dark) >= _SOFT_LEVELS
        greys = np.count_nonzero((self.values >= 32) & (self.values < 224))
        return bool(is_soft and levels[-1] >= 224 and greys < self.values.size / 4)


def decode_mask(
    content: bytes, size: Sequence[int], image_turn: Image.Transpose | None, doubt: Doubt
) -> StoredMask:
    """Upright. `size` is its image's height and width, once `image_turn` has set that upright."""
    with decoding(content) as opened:
        if opened.format == "PPM":
            keep_levels(opened, lambda _: None)
        opened.load()
        turn = turn_of(opened)
        if turn is None and image_turn is not None:
            # A mask that was drawn on the stored pixels shows that only by its size.
            if opened.size[::-1] != tuple(size):
                turn = image_turn
            elif size[0] == size[1] or opened.transpose(image_turn).size == opened.size:
                doubt(_UNTURNED)
        mask = _stored(opened if turn is None else opened.transpose(turn))
        return mask._replace(is_lossy=opened.format in ("JPEG", "MPO"))


class MaskRule:
    """Masks that `are_binary` have black for class 0 and white for class 1."""

    def __init__(self, spec: ImageMaskSource, are_binary: bool) -> None:
        self._is_listed, self._classes = bool(spec.mask_values), len(spec.classes)
        listed = {_code(value): label for label, value in enumerate(spec.mask_values)}
        self._labels = listed | dict.fromkeys(map(_code, spec.ignore_values), IGNORE_LABEL)
        self._has_colours = any(isinstance(value, str) for value in spec.mask_values)
        self._are_binary = are_binary
        self._has_two_ends = self._labels.keys() == {0, _WHITE} and len(listed) == 2

    def labels(self, mask: StoredMask) -> NDArray[Any]:
        """Bytes, unless a label is too large for one."""
        if (self._are_binary or self._has_two_ends) and mask.is_black_and_white:
            ends = [self._labels.get(0, 0), self._labels.get(_WHITE, 1)]
            return np.array(ends, np.uint8).take(mask.values >= 128)
        if mask.is_lossy:
            raise UnclearMaskError(
                "is a JPEG, which changes the values that it stores; save the masks as PNG"
            )
        levels = mask.levels
        codes = levels
        if mask.palette is not None and self._has_colours:
            codes = mask.palette[levels].tolist()
        labels = [self._label(code) for code in codes]
        if unknown := [code for code, label in zip(codes, labels, strict=True) if label < 0]:
            raise UnclearMaskError(self._explain(unknown, codes))
        table = np.array(labels, np.uint8 if max(labels) < 256 else np.float32)
        if labels == levels:
            return mask.values.astype(table.dtype)
        if mask.values.dtype != np.uint8:
            return table.take(np.searchsorted(levels, mask.values))
        by_byte = np.zeros(256, table.dtype)
        by_byte[levels] = table
        return by_byte.take(mask.values)

    def _label(self, code: int) -> int:
        """-1 if it has none."""
        if code in self._labels:
            return self._labels[code]
        if code == IGNORE_LABEL and not (self._has_colours or self._are_binary):
            return code
        limit = 2 if self._are_binary else self._classes or 2**16
        return code if code < limit and not self._is_listed else -1

    def _explain(self, unknown: Sequence[int], codes: Sequence[int]) -> str:
        if self._is_listed:
            return (
                f"has {_spelt(unknown)}, which neither mask_values nor ignore_values lists; add it"
            )
        if max(codes) >= _COLOUR:
            return (
                f"has colours in place of labels ({_spelt(codes, as_colours=True)}); list the "
                "colour of each class in mask_values, in the order of the labels"
            )
        others = f"there are {self._classes} classes, 0 to {self._classes - 1}"
        return (
            f"has the values {_spelt(codes)}, but "
            f"{'other masks are black and white' if self._are_binary else others}; correct it, or "
            "list the value of each class in mask_values"
        )


def _stored(image: Image.Image) -> StoredMask:
    if image.mode in ("P", "PA"):
        return _from_palette(np.asarray(image.getchannel(0)), image.getpalette() or [])
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if not ((values >= 0) & (values < 2**16) & (values == np.floor(values))).all():
            raise BadImageError("has values that are not whole numbers from 0 to 65535; correct it")
        return StoredMask(values.astype(np.uint16))
    is_grey = Image.getmodebase(image.mode) == "L"
    values = np.asarray(image.convert("L")) if is_grey else _codes(np.asarray(image.convert("RGB")))
    if image.mode.endswith("A") and not np.ptp(values) and np.ptp(np.asarray(image)[..., -1]):
        raise BadImageError("has its shapes in the alpha channel alone; save that as a grey image")
    return StoredMask(values if values.max() > _WHITE else values.astype(np.uint8))


def _from_palette(indices: NDArray[np.uint8], listed: Sequence[int]) -> StoredMask:
    """The index is the label, unless an optimiser has packed a grey image into a palette."""
    colours = np.zeros((256, 3), np.uint8)
    colours.flat[: len(listed)] = listed
    palette, used = _codes(colours), StoredMask(indices).levels
    is_full = len(used) == len(listed) // 3 and palette.max() <= _WHITE
    is_black_and_white = set(palette.tolist()) == {0, _WHITE}
    if (is_full or is_black_and_white) and len(set(palette[: used[-1] + 1])) == used[-1] + 1:
        return StoredMask(palette.astype(np.uint8).take(indices))
    return StoredMask(indices, palette)


def _codes(colours: NDArray[np.uint8]) -> NDArray[np.int32]:
    """A grey has the code of its number."""
    red, green, blue = np.moveaxis(colours.astype(np.int32), -1, 0)
    is_grey = (red == green) & (red == blue)
    return np.asarray(np.where(is_grey, red, _COLOUR | red << 16 | green << 8 | blue))


def _code(value: int | str) -> int:
    if isinstance(value, int):
        return value
    return int(_codes(np.frombuffer(bytes.fromhex(value[1:]), np.uint8)))


def _spelt(codes: Sequence[int], as_colours: bool = False) -> str:
    words = [
        str(code) if code < _COLOUR and not as_colours else f'"#{_rgb(code):06x}"'
        for code in codes[:_VALUES_SHOWN]
    ]
    return ", ".join(words + ["..."] * (len(codes) > _VALUES_SHOWN))


def _rgb(code: int) -> int:
    return code - _COLOUR if code >= _COLOUR else code * 0x010101
