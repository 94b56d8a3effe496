"""A segmentation net's classes for each pixel of whole images, as PNG files."""

import io
import itertools
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from grouphead.deployment.models import unwritable
from grouphead.deployment.trimming import ClassScores
from grouphead.errors import InputError
from grouphead.formats.atomic import publish
from grouphead.ir.shapes import Shape

_MAKER = "Software", "Grouphead"
_OVERLAP = 1 / 3
"""The least share of a window that the next one covers too, since a net is unsure at an edge."""

_Floats = NDArray[np.float32]


def mask_paths(out: Path, names: Sequence[str], count: int) -> list[Path]:
    """They keep the inputs' subfolders. Only masks that `predict` wrote may be there already."""
    if out.suffix.lower() == ".png" and not out.is_dir():
        if count > 1:
            raise InputError(f'"{out}" can hold one mask, but there are {count:,}; name a folder')
        paths = [out]
    else:
        paths = [out / name for name in _file_names(names or [*map(str, range(count))])]
    for path in filter(os.path.lexists, paths):
        if not _is_ours(path):
            raise InputError(
                f'"{path}" is already there, and is not a mask that predict wrote; choose another '
                "--out"
            )
    return paths


def mask_of(
    image: _Floats, size: Shape, window: int, scores: ClassScores, run: Callable[[_Floats], _Floats]
) -> NDArray[np.int32]:
    """`run` gives a batch's scores. With a `window`, it is given only squares of that side."""
    shape = (window, window) if window else image.shape[1:]
    margins = [
        (0, max(side - length, 0)) for side, length in zip(shape, image.shape[1:], strict=True)
    ]
    padded = np.pad(image, [(0, 0), *margins], mode="symmetric")
    corners = list(itertools.product(*map(_starts, padded.shape[1:], shape)))
    total, covers = np.zeros((), np.float32), np.zeros(padded.shape[1:], np.float32)
    for top, left in corners:
        place = np.s_[..., top : top + shape[0], left : left + shape[1]]
        planes = np.moveaxis(run(padded[place][np.newaxis]), scores.axis, 1)[0]
        if np.isnan(planes).any():
            raise InputError(f'blob "{scores.blob}" is NaN; check the weights and the inputs')
        if len(corners) == 1 and padded.shape == image.shape:
            return _chosen(planes, size, scores)
        total = total if total.ndim else np.zeros((len(planes), *covers.shape), np.float32)
        total[place] += [_resized(plane, shape) for plane in planes]
        covers[place] += 1
    total /= covers
    return _chosen(total[:, : image.shape[1], : image.shape[2]], size, scores)


def write_mask(path: Path, mask: NDArray[np.int32]) -> None:
    """A pixel's value is its class. Up to 256 classes also get colours, those of PASCAL VOC."""
    image = Image.fromarray(mask.astype(np.uint8 if mask.max() < 256 else np.uint16))
    if image.mode == "L":
        bits = np.arange(256)[:, None, None] >> (3 * np.arange(3) + np.arange(3)[:, None]) & 1
        image.putpalette((bits @ [128, 64, 32]).astype(np.uint8).tobytes())
    notes, content = PngImagePlugin.PngInfo(), io.BytesIO()
    notes.add_text(*_MAKER)
    image.save(content, "png", pnginfo=notes)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        publish(path, content.getvalue())
    except OSError as error:
        raise unwritable(path, error) from None


def _file_names(names: Sequence[str]) -> list[Path]:
    files = [Path(os.path.normpath(Path(name).absolute())) for name in names]
    top = os.path.commonpath([file.parent for file in files])
    short = [file.relative_to(top).with_suffix(".png") for file in files]
    # Some file systems take no notice of case.
    uses = Counter(str(name).casefold() for name in dict(zip(files, short, strict=True)).values())
    return [
        name if uses[str(name).casefold()] == 1 else name.with_name(f"{file.name}.png")
        for file, name in zip(files, short, strict=True)
    ]


def _is_ours(path: Path) -> bool:
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
        return image.info.get(_MAKER[0]) == _MAKER[1]
    return False


def _starts(length: int, side: int) -> list[int]:
    count = 1 + int(np.ceil((length - side) / (side * (1 - _OVERLAP))))
    return sorted({round(start) for start in np.linspace(0, length - side, count)})


def _chosen(planes: _Floats, size: Shape, scores: ClassScores) -> NDArray[np.int32]:
    """One class at a time, since a photo's size times all the classes may not fit in memory."""
    best, mask = _resized(planes[0], size).copy(), np.zeros(size, np.int32)
    if len(planes) == 1:
        mask[best > (0.5 if scores.kind == "probabilities" else 0)] = 1
    for label in range(1, len(planes)):
        plane = _resized(planes[label], size)
        np.putmask(mask, plane > best, label)
        np.maximum(best, plane, out=best)
    return mask


def _resized(plane: _Floats, size: Sequence[int]) -> NDArray[Any]:
    if plane.shape == tuple(size):
        return plane
    return np.asarray(Image.fromarray(plane).resize((size[1], size[0]), Image.Resampling.BILINEAR))
