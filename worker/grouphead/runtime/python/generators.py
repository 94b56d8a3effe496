"""Python's and NumPy's global generators, which a script shares with its nets' layers."""

import random
from collections.abc import Callable

import numpy as np


def keep() -> Callable[[], None]:
    """Gives what puts both back as they are now."""
    plain, numpys = random.getstate(), np.random.get_state(legacy=False)

    def restore() -> None:
        random.setstate(plain)
        np.random.set_state(numpys)

    return restore


def branch(key: tuple[int, ...]) -> Callable[[], None]:
    """Seeds each from its own next number and the key, and gives what puts both back.

    So the script's own seeds decide the draws, and its sequence does not depend on them.
    """
    restore = keep()
    random.seed(hash((random.getrandbits(60), key)))
    np.random.seed(hash((np.random.random(), key)) & 0xFFFFFFFF)
    return restore
