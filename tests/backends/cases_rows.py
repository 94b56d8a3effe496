"""Conformance cases for maps and sums that work row by row, and for maxima."""

import numpy as np

from grouphead.ir.expressions import Position, equal, exp, log, sqrt, where
from grouphead.ir.ops import Map, Reduce, RowLoop
from tests.backends.cases_dense import image, shifted, tensor
from tests.backends.harness import Case, normal

SHAPES = {"short": (900, 5), "even": (150, 128), "ragged": (13, 1003), "long": (3, 4200)}


def _positive(rng, shape):
    """Terms of one sign, since a sum that cancels has no relative precision."""
    return rng.uniform(0.5, 2, shape)


def _masked_scores(rng, shape):
    """All are negative, some infinitely so, and the second row has a NaN."""
    scores = np.where(rng.random(shape) < 0.1, -np.inf, rng.uniform(-3, -2, shape))
    scores[:, 0], scores[1, -1] = -2, np.nan
    return scores


def _normalization(name, x, other, s, y, per_row, per_column):
    total, factor, overlap = map(per_row, ("total", "factor", "overlap"))
    weight, first, second = map(per_column, ("weight", "first", "second"))
    members = (
        Map(s, x + other),
        Reduce(total, s * s),
        Map(factor, 1 / sqrt(total + 0.5)),
        Reduce(overlap, s * factor * weight),
        Reduce(first, s * factor, accumulate=True),
        Reduce(second, other),
        Map(y, y + s * weight + overlap),
    )
    given = dict.fromkeys((x, other, y, weight, first), _positive)
    return Case(f"normalization-{name}", (RowLoop(members),), given)


def _on_matrices(name, rows, length):
    x, other, s, y = (tensor(each, rows, length) for each in ("x", "other", "s", "y"))
    yield _normalization(
        name, x, other, s, y, lambda n: tensor(n, rows, 1), lambda n: tensor(n, 1, length)
    )
    top, total, picked, loss, label = (
        tensor(each, rows, 1) for each in ("top", "total", "picked", "loss", "label")
    )
    softmax = (
        Reduce(top, x, maximum=True),
        Reduce(total, exp(x - top)),
        Reduce(picked, where(equal(Position((length,)), label), other, 0)),
        Map(y, exp(x - top) / total),
        Map(loss, log(total + 2) + picked),
    )
    given = {x: _masked_scores, other: _positive, label: lambda r, s: r.integers(length, size=s)}
    yield Case(f"softmax-{name}", (RowLoop(softmax),), given)


def _other_views():
    shape = (3, 24, 7, 9)
    images = (image(each, shape, True) for each in ("x", "other", "s", "y"))
    yield _normalization(
        "channels-last", *images, lambda n: tensor(n, 3, 1, 7, 9), lambda n: tensor(n, 1, 24, 1, 1)
    )
    x, y, total = shifted("x", 4800, by=1), tensor("y", 4800), tensor("total", 100)
    members = (
        Map(y, x * x),
        Reduce(total.reshape(4, 25, 1, 1), y.reshape(4, 25, 6, 8)),
        Map(tensor("z", 100, 48), x.reshape(100, 48) / total.reshape(100, 1)),
    )
    yield Case("reshaped-and-unaligned", (RowLoop(members),))
    one, top = tensor("x", 1, 5000), tensor("top", 1, 1)
    members = (Reduce(top, one, maximum=True), Map(tensor("y", 1, 5000), one - top))
    yield Case("one-row", (RowLoop(members),))


def _maxima():
    x = tensor("x", 40, 30, 20)
    for name, kept in [("middle", (40, 1, 20)), ("outer", (1, 30, 1)), ("all", ())]:
        op = Reduce(tensor("top", *kept), x, maximum=True)
        yield Case(f"maximum-{name}", (op,), {x: normal(-9)})
    scores = tensor("x", 600, 40)
    op = Reduce(tensor("top", 1, 40), scores, maximum=True)
    yield Case("maximum-special", (op,), {scores: _masked_scores})


def row_cases():
    for name, shape in SHAPES.items():
        yield from _on_matrices(name, *shape)
    yield from _other_views()
    yield from _maxima()
