"""The random streams of the data. Each follows from its key alone, so none has state to save."""

import functools
import random
import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_ORDER, _TRAINING, _EVALUATION, _WINDOWS, _LAYER, _BOXES, _GLOBALS, _STAND_INS, _MIXING = range(9)


class SampleKey(NamedTuple):
    """What a sample's randomness may depend on.

    `step` is None in evaluation. `place` is that of the first sample taken, counted from the start
    of the step's whole batch or of the test set. `stream` sets a data layer apart from the others,
    and is 0 for a job's data. `centred` keeps a crop in the middle although there is a step.
    """

    seed: int
    step: int | None
    place: int
    stream: int = 0
    centred: bool = False

    def later(self, rows: int) -> "SampleKey":
        return self._replace(place=self.place + rows)


@functools.lru_cache(maxsize=4)
def epoch_order(seed: int, stream: int, epoch: int, length: int) -> Indices:
    order = order_generator(seed, stream, epoch).permutation(length)
    order.flags.writeable = False
    return order


def order_generator(seed: int, stream: int, epoch: int) -> np.random.RandomState:
    # NumPy keeps RandomState's streams from release to release, and not Generator's.
    return np.random.RandomState(_bits(seed, _ORDER, epoch, *([stream] if stream else [])))


def sample_generator(key: SampleKey) -> np.random.Generator:
    if key.step is None:
        return np.random.Generator(_bits(key.seed, _EVALUATION, key.place))
    return np.random.Generator(_bits(key.seed, _TRAINING, key.step, key.place))


def layer_generator(seed: int, stream: int, *key: int) -> np.random.Generator:
    return np.random.Generator(_bits(seed, _LAYER, stream, *key))


def seed_global_generators(key: SampleKey) -> None:
    """Python's and NumPy's, for a user's source that draws from those."""
    step = () if key.step is None else (key.step,)
    word = int(_bits(key.seed, _GLOBALS, key.place, *step).random_raw())
    random.seed(word)
    np.random.seed(word & 0xFFFFFFFF)


def window_bits(key: SampleKey, count: int) -> NDArray[np.uint64]:
    """Four words for each of `count` samples."""
    return _words(key, _WINDOWS, count, 4)


def box_bits(key: SampleKey, count: int, words: int) -> NDArray[np.uint64]:
    """So many more, a multiple of four, for each sample's random resized crop."""
    return _words(key, _BOXES, count, words)


def change_uniforms(key: SampleKey, name: str, count: int, numbers: int) -> NDArray[np.float64]:
    """So many from 0 to 1, a multiple of four, for each sample and for one item of `augment`.

    They follow its name, so that adding an item leaves the others' choices as they were.
    """
    words = _words(key, zlib.crc32(name.encode()) | 1 << 32, count, numbers)
    return np.asarray((words >> np.uint64(11)) * 2.0**-53)


def mixing_generator(seed: int, step: int) -> np.random.RandomState:
    return np.random.RandomState(_bits(seed, _MIXING, step))


def stand_ins(key: SampleKey, count: int, length: int) -> Indices:
    """So many samples, a multiple of four, to try in turn in place of one that is damaged."""
    return np.asarray(_words(key, _STAND_INS, 1, count)[0] % np.uint64(length), np.int64)


def _words(key: SampleKey, purpose: int, count: int, words: int) -> NDArray[np.uint64]:
    """Philox makes four from each value of its counter."""
    counter = np.array([key.place * words // 4, key.step or 0, purpose, 0], np.uint64)
    philox = np.random.Philox(counter=counter, key=key.seed | key.stream << 64)
    return philox.random_raw(words * count).reshape(count, words)


def _bits(seed: int, *key: int) -> np.random.PCG64:
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=key))
