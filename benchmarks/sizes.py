"""Random images and masks whose size does not repeat, the same for every contestant."""

import itertools
from collections.abc import Iterator

import numpy as np

_SIDES = range(96, 192)
_CLASSES = 21


def changing_images() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """One image of bytes, channels first, and its mask. A size returns after 9,216 steps."""
    rng = np.random.default_rng(0)
    image = rng.integers(256, size=(1, 3, _SIDES[-1], _SIDES[-1]), dtype=np.uint8)
    mask = rng.integers(_CLASSES, size=(1, _SIDES[-1], _SIDES[-1]))
    for height, width in itertools.cycle(rng.permutation([*itertools.product(_SIDES, _SIDES)])):
        yield image[..., :height, :width], mask[..., :height, :width]
