"""Python's and NumPy's global generators, which a script shares with its nets' layers."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np


def keep() -> Callable[[], None]:
    """Gives what puts both back as they are now."""
    plain, numpys = random.getstate(), np.random.get_state(legacy=False)

    def restore() -> None:
        random.setstate(plain)
        np.random.set_state(numpys)

    return restore


def export() -> list[Any]:
    """Both states, as JSON can hold them."""
    numpys: Any = np.random.get_state(legacy=False)
    numpys["state"] = {key: np.asarray(each).tolist() for key, each in numpys["state"].items()}
    return [random.getstate(), numpys]


def adopt(exported: list[Any]) -> None:
    (version, words, gauss), numpys = exported
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(numpys)


def digest() -> int:
    """It is the same in all processes whose generators are at the same place."""
    (_, words, _), numpys = export()
    parts = (tuple(each) if isinstance(each, list) else each for each in numpys["state"].values())
    return hash((words, numpys["has_gauss"], *parts))


def branch(key: tuple[int, ...]) -> Callable[[], None]:
    """Seeds each from its own next number and the key, and gives what puts both back.

    So the script's own seeds decide the draws, and its sequence does not depend on them.
    """
    restore = keep()
    random.seed(hash((random.getrandbits(60), key)))
    np.random.seed(hash((np.random.random(), key)) & 0xFFFFFFFF)
    return restore
