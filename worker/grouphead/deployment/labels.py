"""From a classifier's scores to a class for each sample, and those as a CSV file."""

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.deployment.models import Model
from grouphead.deployment.trimming import ClassScores
from grouphead.errors import InputError
from grouphead.ir.shapes import describe
from grouphead.runtime.python.confusion import log_probabilities

_STARTS_OF_FORMULAS = ("=", "+", "-", "@")


def class_scores(model: Model) -> ClassScores:
    if model.scores is None:
        raise InputError(
            f"it is not clear that an output of this net ({', '.join(model.outputs)}) holds class "
            "scores; save them all with --out FILE.npz, or name the scores with --blobs"
        )
    return model.scores


def are_pixels(values: NDArray[Any], scores: ClassScores) -> bool:
    """Whether it has scores for each place of an image."""
    return values.ndim == 4 and values[0].size > values.shape[scores.axis]


def choose_classes(values: NDArray[Any], count: int, scores: ClassScores) -> NDArray[np.float64]:
    """For each of `count` samples, its likeliest class and the probability of that, or NaNs."""
    classes = values.shape[scores.axis] if values.ndim > 1 else 1
    if values.size != count * classes:
        fix = "give --out a folder for its masks, or" if are_pixels(values, scores) else "give"
        raise InputError(
            f'"{scores.blob}" is {describe(values.shape)} for {count} sample(s), and so is not one '
            f"set of class scores for each; {fix} --out FILE.npz for all its values"
        )
    rows = values.reshape(count, classes).astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        if scores.kind == "softmax" and classes > 1:
            rows = np.exp(log_probabilities(rows))
        elif scores.kind != "probabilities":
            rows = 1 / (1 + np.exp(-rows))
    rows = np.hstack([1 - rows, rows]) if classes == 1 else rows
    best = rows.max(axis=1)
    return np.stack([np.where(np.isnan(best), math.nan, rows.argmax(axis=1)), best], axis=1)


def named_classes(chosen: NDArray[np.float64], names: Sequence[str]) -> dict[str, NDArray[Any]]:
    """A class with no name has its number. A sample whose scores are NaN has label -1."""
    labels = np.nan_to_num(chosen[:, 0], nan=-1).astype(np.int64)
    texts = ["" if at < 0 else names[at] if at < len(names) else str(at) for at in labels.tolist()]
    return {"label": labels, "class": np.array(texts), "probability": chosen[:, 1].astype("f")}


def as_csv(results: Mapping[str, NDArray[Any]]) -> bytes:
    """Samples that have no file get their numbers."""
    files: Iterable[Any] = results.get("files", range(len(results["class"])))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["file", "class", "probability"])
    for file, name, probability in zip(
        files, results["class"], results["probability"], strict=True
    ):
        writer.writerow([_as_text(str(file)), _as_text(name), f"{probability:.6g}"])
    return text.getvalue().encode(errors="backslashreplace")


def _as_text(name: str) -> str:
    """A spreadsheet would run such a cell as a formula, even in quotes."""
    is_formula = name.lstrip().startswith(_STARTS_OF_FORMULAS) or name.startswith(("\t", "\r"))
    return f"'{name}" if is_formula else name
