"""The random choices of erasing, mixup and cutmix, and the samples that a mixed shard needs.

As in torchvision, a batch has one share and one box, and each sample is mixed with its neighbour.
A shard therefore reads one sample more than it holds, and needs nothing from another worker.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grouphead.data.batches import Epochs, Shards, Turn
from grouphead.data.randomness import Indices, SampleKey, change_uniforms, mixing_generator
from grouphead.ir.shapes import Shape
from grouphead.spec.augmentation import Erasing, Mix

_ERASING_TRIES = 10


@dataclass(frozen=True)
class WithPartner(Shards):
    """The shards of `plain`, each followed by the batch's next sample, or after the last its first.

    A batch of one has no other, and takes that of the next step.
    """

    plain: Epochs

    def pick(self, turn: Turn) -> tuple[Indices, SampleKey]:
        indices, key = self.plain.pick(turn)
        following = turn._replace(shard=(turn.shard + 1) % turn.num_shards)
        if len(indices) * turn.num_shards == 1:
            following = turn._replace(step=turn.step + 1)
        return np.append(indices, self.plain.pick(following)[0][0]), key


class Mixture(NamedTuple):
    """What each sample of a batch takes from its partner.

    It takes the share `blend` of every pixel, and all of the box. `share` is that of the whole.
    """

    share: float = 0
    blend: float = 0
    top: int = 0
    left: int = 0
    bottom: int = 0
    right: int = 0


def choose_mixture(mixes: Mapping[str, Mix], seed: int, step: int, sample: Shape) -> Mixture:
    """Where there are both mixup and cutmix, each is chosen for half of the steps."""
    generator = mixing_generator(seed, step)
    name = sorted(mixes)[generator.randint(len(mixes))]
    mix = mixes[name]
    if generator.random_sample() >= mix.probability:
        return Mixture()
    share = 1 - generator.beta(mix.alpha, mix.alpha)
    if name == "mixup":
        return Mixture(share, share)
    edges = []
    for length in sample[1:]:
        centre, half = generator.randint(length), int(math.sqrt(share) / 2 * length)
        edges.append((max(centre - half, 0), min(centre + half, length)))
    (top, bottom), (left, right) = edges
    share = (bottom - top) * (right - left) / math.prod(sample[1:])
    return Mixture(share, 0, top, left, bottom, right)


def erased_boxes(spec: Erasing, key: SampleKey, count: int, size: Shape) -> NDArray[np.float64]:
    """Each sample's top, left, bottom and right: of the first of ten tries that fits, or zeros."""
    numbers = change_uniforms(key, "erasing", count, 4 + 2 * _ERASING_TRIES)
    (least, most), (flattest, tallest) = spec.scale, spec.ratio
    areas = math.prod(size) * (least + (most - least) * numbers[:, 4::2])
    ratios = flattest * (tallest / flattest) ** numbers[:, 5::2]
    tries = np.sqrt(np.stack([areas * ratios, areas / ratios], axis=2)).round()
    fits = np.asarray((tries < size).all(axis=2))
    sides = tries[np.arange(count), fits.argmax(axis=1)]
    corners = np.floor(numbers[:, 1:3] * (size - sides + 1))
    is_erased = fits.any(axis=1) & (numbers[:, 0] < spec.probability)
    return np.where(is_erased[:, np.newaxis], np.hstack([corners, corners + sides]), 0)
