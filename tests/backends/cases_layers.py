"""Conformance cases for the ops that only a few layers need."""

import numpy as np

from grouphead.ir.ops import (
    Gather,
    Load,
    LocalResponse,
    LrnBackward,
    LrnForward,
    RegionMax,
    RegionMaxBackward,
    ScatterAdd,
    TopK,
)
from tests.backends.cases_dense import image, tensor
from tests.backends.harness import Case, fixed

_STRANGE = [np.nan, np.inf, -np.inf, -1, -0.5, 0, 2.9, 3, 1e20, 2]


def _whole_numbers(low, high):
    return lambda rng, shape: rng.integers(low, high, shape)


def _among(values):
    return lambda rng, shape: rng.choice(values, shape)


def _lookups():
    for name, (outer, entries, inner), picks, draw in [
        ("single", (1, 1, 1), 1, fixed(0)),
        ("rows", (1, 50, 37), 23, _whole_numbers(0, 50)),
        ("repeats", (3, 4, 5), 301, _whole_numbers(0, 4)),
        ("columns", (41, 7, 1), 19, _whole_numbers(0, 7)),
        ("wide-rows", (2, 300, 36), 70, _among([*_STRANGE, 255, 256, 299, 300])),
        ("one-common", (1, 700, 4), 1100, _among([5, 5, 5, 5, 5, 261, 517, 699, -3])),
        ("one-digit-full", (1, 256, 3), 90, _among([0, 255, 256])),
        ("strange", (2, 3, 2), len(_STRANGE), fixed(_STRANGE)),
        ("all-outside", (2, 3, 2), 4, fixed(-7)),
    ]:
        whole, picked = tensor("whole", outer, entries, inner), tensor("part", outer, picks, inner)
        indices = tensor("indices", picks)
        yield Case(name, (Gather(whole, indices, picked),), {indices: draw})
        yield Case(name, (ScatterAdd(picked, indices, whole),), {indices: draw})


def _rankings():
    for shape, count in [((1, 1, 1), 1), ((5, 1031, 1), 5), ((3, 21, 47), 1), ((2, 9, 3), 9)]:
        x = tensor("x", *shape)
        values, indices = (tensor(name, shape[0], count, shape[2]) for name in ("values", "at"))
        draws = {"": {}, "-ties": {x: _whole_numbers(-3, 0)}, "-strange": {x: _among(_STRANGE)}}
        for label, given in draws.items():
            yield Case(f"{count}-of-{shape[1]}{label}", (TopK(x, values, indices),), given)


def _edges(length):
    def draw(rng, shape):
        # Sorted on their own, starts and stops give bins that overlap, leave gaps or are empty.
        edges = np.sort(np.sort(rng.integers(0, length + 1, shape), axis=2), axis=1).astype(float)
        edges[-1, 0, 0] = np.nan
        return edges

    return draw


def _regions():
    shape, count, bins = (2, 3, 6, 7), 11, (2, 3)
    x, dx = tensor("x", *shape), tensor("dx", *shape)
    y, dy, choices = (tensor(name, count, shape[1], *bins) for name in ("y", "dy", "choices"))
    images = tensor("images", count)
    rows, columns = tensor("rows", count, bins[0], 2), tensor("columns", count, bins[1], 2)
    passes = (
        RegionMax(x, images, rows, columns, y, choices),
        RegionMaxBackward(dy, images, rows, columns, choices, dx),
    )
    given = {images: _whole_numbers(0, 2), rows: _edges(shape[2]), columns: _edges(shape[3])}
    yield Case("plain", passes, given)
    yield Case("ties", passes, given | {x: _whole_numbers(-3, 0)})
    yield Case("strange", passes, given | {x: _among(_STRANGE), images: fixed([*_STRANGE, 1.5])})


def layer_cases():
    yield from _lookups()
    yield from _rankings()
    yield from _regions()
    table = np.linspace(-3, 4, 391, dtype=np.float32)
    yield Case("table", (Load(tensor("out", 17, 23), table.tobytes()),))


def local_response_cases(channels_last):
    for name, shape, rule in [
        ("alexnet", (2, 19, 5, 7), LocalResponse(2, 0.2, 0.75, 2)),
        ("other-power", (3, 7, 2, 3), LocalResponse(1, 0.5, 0.6, 1)),
        ("no-neighbours", (2, 3, 1, 1), LocalResponse(0, 1, 0.75, 1)),
        ("beyond-the-channels", (2, 2, 3, 3), LocalResponse(4, 0.1, 0.75, 1)),
        ("several-pieces", (5, 24, 47, 49), LocalResponse(2, 0.2, 0.75, 1)),
        ("wide-and-ragged", (2, 18, 2, 3), LocalResponse(3, 0.2, 0.75, 2)),
        ("first-power", (2, 33, 2, 3), LocalResponse(1, 0.5, 1, 1.5)),
    ]:
        x, scale, y, dy, dx = (
            image(each, shape, channels_last) for each in ("x", "scale", "y", "dy", "dx")
        )
        forward = LrnForward(rule, x, scale, y, channels_last=channels_last)
        backward = LrnBackward(rule, x, scale, y, dy, dx, channels_last=channels_last)
        yield Case(name, (forward, backward))
