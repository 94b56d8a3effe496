"""What the report shows of a classifier: its confusion matrix, and its worst mistakes."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from grouphead.data.randomness import SampleKey
from grouphead.data.sources.base import Source
from grouphead.errors import GroupheadError
from grouphead.training.totals.matrix import ClassRow, Matrix, Mistake

_CLASSES_IN_TABLE = 21
_CLASSES_LISTED = 1000
_ERRORS_LISTED = 12
_OVERVIEW_CELLS = 200
_PICTURE_SIDE = 160
_RIGHT, _WRONG = (47, 127, 213), (226, 102, 20)


class Cell(NamedTuple):
    """`share` is of its row."""

    often: int
    share: float
    is_right: bool


class ShownMistake(NamedTuple):
    name: str
    label: str
    choice: str
    probability: float
    picture: str | None


@dataclass(frozen=True)
class ClassesView:
    """If the table has only some classes, it has a last column for the rest, and an `overview`.

    One of the overview's cells stands for `overview_step` classes each way.
    """

    matrix: Matrix
    wrong: int
    names: Sequence[str]
    table: Sequence[Sequence[Cell]]
    overview: str | None
    overview_step: int
    errors: Sequence[tuple[str, str, int]]
    by_class: Sequence[ClassRow]
    occurring: int
    mistakes: Sequence[ShownMistake]


def view_of(matrix: Matrix) -> ClassesView:
    names, labels = matrix.classes, matrix.most_confused(_CLASSES_IN_TABLE)
    counts, errors, by_class = matrix.among(labels), matrix.errors, matrix.by_class()
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    is_whole, step = len(labels) == len(names), -(-len(names) // _OVERVIEW_CELLS)
    columns = range(len(labels) + (not is_whole))
    if not is_whole:
        by_class.sort(key=lambda row: (row.f1, -row.labels))
    return ClassesView(
        matrix=matrix,
        wrong=int(errors[:, 2].sum()),
        names=[names[label] for label in labels],
        table=[
            [Cell(int(counts[row, at]), float(shares[row, at]), row == at) for at in columns]
            for row in range(len(labels))
        ],
        overview=None if is_whole else _overview(matrix, step),
        overview_step=step,
        errors=[(names[a], names[b], n) for a, b, n in errors[:_ERRORS_LISTED].tolist()],
        by_class=by_class[:_CLASSES_LISTED],
        occurring=len(by_class),
        mistakes=[_shown(each, matrix) for each in matrix.mistakes],
    )


def _overview(matrix: Matrix, step: int) -> str:
    """A cell shows the most errors of any pair in it. A root brings out the rare ones."""
    errors, side = matrix.errors, -(-len(matrix.classes) // step)
    most = np.zeros((side, side))
    np.maximum.at(most, tuple(errors[:, :2].T // step), errors[:, 2])
    pixels = np.zeros((side, side, 4), np.uint8)
    pixels[..., :3], pixels[..., 3] = _WRONG, 255 * np.sqrt(most / max(most.max(), 1))
    diagonal = np.flatnonzero(most.diagonal() == 0)
    pixels[diagonal, diagonal] = (*_RIGHT, 110)
    return _encoded(pixels, _OVERVIEW_CELLS)


def _shown(mistake: Mistake, matrix: Matrix) -> ShownMistake:
    source, name, picture = matrix.source, "", None
    assert source is not None
    # The results are in, so a file that has gone since must not fail the run.
    with suppress(GroupheadError, OSError):
        name = source.name_of(mistake.sample)
        picture = _picture(source, mistake.sample)
    label, choice = matrix.classes[mistake.label], matrix.classes[mistake.choice]
    return ShownMistake(name, label, choice, mistake.probability, picture)


def _picture(source: Source, index: int) -> str | None:
    """The crop that the net saw, before any mean or scale. None unless the sample is an image."""
    blobs = sorted(source.shapes, key=lambda blob: blob != "data")
    blob = next((each for each in blobs if _is_image(source.shapes[each])), None)
    pieces = source.read(np.array([index]), SampleKey(0, None, index)) if blob else []
    if blob is None or not pieces:
        return None
    values = pieces[0].blobs[blob][0]
    values = _as_bytes(values.reshape(-1, *values.shape[-2:]))
    values = values[::-1] if source.channel_order == "bgr" else values
    return _encoded(values[0] if len(values) == 1 else values.transpose(1, 2, 0), _PICTURE_SIDE)


def _is_image(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and shape[:-2] in ((), (1,), (3,)) and min(shape[-2:]) > 1


def _as_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Floats may have any range, so they are stretched over that of bytes."""
    if values.dtype == np.uint8:
        return values
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    low = min(values.min(), 0)
    return np.asarray(np.rint((values - low) * (255 / (values.max() - low or 1))), np.uint8)


def _encoded(pixels: NDArray[np.uint8], side: int) -> str:
    from PIL import Image  # Here, since a run on arrays may never need it.

    image, content = Image.fromarray(pixels), io.BytesIO()
    kind = "jpeg" if max(image.size) > 64 and image.mode != "RGBA" else "png"
    image.thumbnail((side, side))
    image.save(content, kind, quality=88)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
