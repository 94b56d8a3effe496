"""best.safetensors: weights like any others, whose header says what they scored, and has
their confusion matrix for the report.

A run replaces the file only with better weights. So it needs no place in a checkpoint, and stays
right when a resume goes back to a step before it.
"""

import logging
import math
from contextlib import suppress
from pathlib import Path

from grouphead.compiler.weights import Weights
from grouphead.data.sources.base import Source
from grouphead.errors import InputError
from grouphead.formats.atomic import spare_name
from grouphead.formats.digests import fails_digest
from grouphead.formats.tensor_files import glance_at
from grouphead.formats.weights import write_weights
from grouphead.runs.folder import OutputFolder
from grouphead.training.control.validation import Best
from grouphead.training.totals.matrix import Matrix

_log = logging.getLogger("grouphead")
_LONGEST_MATRIX = 2**24
"""In characters. A header's length is limited, and the weights matter more."""


def read_best(folder: Path) -> Best | None:
    """Only the header is read. None if the file is missing, or does not say."""
    try:
        with glance_at(OutputFolder(folder).best) as file:
            said = file.metadata() or {}
        value, step = float(said["best_value"]), int(said["step"])
        best = Best(said["best_output"], value, step, "min" if said["goal"] == "min" else "max")
    except (InputError, OSError, KeyError, ValueError):
        return None
    return best if math.isfinite(value) else None


def sound_best(folder: OutputFolder) -> Best | None:
    """A damaged file must not stand in the way of weights that can be used."""
    if (best := read_best(folder.path)) is None:
        return None
    with folder.best.open("rb") as stream:
        return None if fails_digest(stream) else best


def best_matrix(folder: OutputFolder, source: Source | None) -> Matrix | None:
    """`source` is the test data. None unless the file is sound, and has a matrix."""
    with suppress(InputError, OSError, KeyError, TypeError, ValueError):
        if sound_best(folder):
            with glance_at(folder.best) as file:
                return Matrix.from_json(file.metadata()["matrix"], source)
    return None


def write_best(folder: OutputFolder, best: Best, weights: Weights, matrix: Matrix | None) -> None:
    notes = {"best_output": best.output, "best_value": repr(best.value), "goal": best.goal}
    if matrix and len(text := matrix.to_json()) <= _LONGEST_MATRIX:
        notes["matrix"] = text
    write_weights(folder.best, weights, best.step, notes=notes)


def set_best_aside(folder: OutputFolder, cause: str) -> None:
    """For a file that this run cannot compare its own results with."""
    if folder.best.exists():
        aside = folder.best.rename(spare_name(folder.best))
        _log.warning(
            f'"{folder.best}" {cause}, so the search for the best begins again; that file is kept '
            f"as {aside.name}"
        )
