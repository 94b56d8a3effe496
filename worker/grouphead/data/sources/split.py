"""Holds a part of the training data out for testing."""

import functools
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.data.jpegs import EncodedSource
from grouphead.data.masks import Masks
from grouphead.data.notes import Notes
from grouphead.data.randomness import Indices, SampleKey, order_generator
from grouphead.data.sources.base import Source, Stored
from grouphead.errors import InputError, Location

MEMBERS = "members"
"""The array that a part adds to its source's catalogue."""

_STREAM = 2**64
"""Beyond those of data layers, so that no epoch has the order from which the split was drawn."""


class Part(Source):
    """The samples of `whole` at the rising indices `members`, numbered afresh from 0.

    Errors name a sample by its place in the whole, which is where the user can find it.
    """

    def __init__(self, whole: Source, members: Indices) -> None:
        # It has the whole's settings, whether those are its class's or its own, and opens nothing.
        for name in dir(whole):
            declared = getattr(type(whole), name, None)
            if not (name.startswith("__") or hasattr(declared, "__get__")):
                vars(self)[name] = getattr(whole, name)
        self._whole, self._members = whole, members
        self._order = functools.lru_cache(maxsize=2)(self._shuffled)

    def __len__(self) -> int:
        return len(self._members)

    @property
    def whole(self) -> Source:
        return self._whole

    @property
    def notes(self) -> Notes:
        return self._whole.notes

    @notes.setter
    def notes(self, notes: Notes) -> None:
        self._whole.notes = notes

    @property
    def catalogue(self) -> Mapping[str, NDArray[Any]]:
        return {**self._whole.catalogue, MEMBERS: self._members}

    def fingerprint(self) -> str:
        return self._whole.fingerprint()

    def require_fingerprint(self, workers: str) -> None:
        self._whole.require_fingerprint(workers)

    def move_masks(self, masks: Masks) -> None:
        self._whole.move_masks(masks)
        super().move_masks(masks)

    def allow_gaps(self, blobs: Collection[str]) -> None:
        self._whole.allow_gaps(blobs)
        super().allow_gaps(blobs)

    def known_labels(self, blob: str) -> NDArray[Any]:
        known = self._whole.known_labels(blob)
        return known[self._members[: np.searchsorted(self._members, len(known))]]

    def check_labels(self, blob: str, classes: int, ignore_label: int | None) -> None:
        self._whole.check_labels(blob, classes, ignore_label)
        self.label_rules = self._whole.label_rules

    def membership(self) -> str:
        """A digest of which samples these are. Those with no names must have kept their values."""
        if (identities := self._whole.identities()) is None:
            return self.digest()
        return hashlib.sha256(np.unique(identities[self._members]).astype("<u8").data).hexdigest()

    def name_of(self, index: int) -> str:
        return self._whole.name_of(int(self._members[index]))

    def order(self, seed: int, stream: int, epoch: int) -> Indices:
        return self._order(seed, stream, epoch)

    def _shuffled(self, seed: int, stream: int, epoch: int) -> Indices:
        """In the whole's order, which may keep together what is quick to read together."""
        places = np.full(len(self._whole), -1)
        places[self._members] = np.arange(len(self))
        order: Indices = places[self._whole.order(seed, stream, epoch)]
        return order[order >= 0]

    def _gather(self, indices: Indices, key: SampleKey) -> Iterable[Stored]:
        return self._whole._gather(self._members[indices], key)

    def _fault(self, index: int, cause: str, blob: str) -> InputError:
        return self._whole._fault(int(self._members[index]), cause, blob)

    def _spread(self, count: int) -> Sequence[Indices]:
        return super()._spread(1 if self.runs_user_code else count)

    def _peek(self, indices: Indices) -> Stored:
        return self._whole._peek(self._members[indices])

    def _excerpts(self) -> Iterable[bytes | NDArray[Any]]:
        yield self._members.astype("<i8").tobytes()
        yield from self._whole._excerpts()


class _EncodedPart(Part, EncodedSource):
    """A damaged image's stand-in comes from the part, so no test image is ever trained on."""

    def _contents(self, indices: Indices) -> tuple[list[bytes], Stored]:
        assert isinstance(self._whole, EncodedSource)
        return self._whole._contents(self._members[indices])


def part_of(whole: Source, members: Indices) -> Part:
    return (_EncodedPart if isinstance(whole, EncodedSource) else Part)(whole, members)


def held_out(source: Source, share: float, seed: int, where: Location | None) -> NDArray[np.bool_]:
    """For each sample, whether it is for testing. Each class gives its share, to within one.

    It gives those whose identities hash lowest, so a sample that is added or removed moves at most
    a few others. A file that is listed several times counts once, and stays on one side.
    """
    if (identities := source.identities()) is None:
        identities = np.arange(len(source), dtype=np.uint64)
    identities, firsts, copies = np.unique(identities, return_index=True, return_inverse=True)
    total = len(identities)
    count = int(total * share + 0.5)
    if not 0 < count < total:
        side, fix = ("training", "lower") if count else ("testing", "raise")
        raise InputError(
            f"a split of {share:g} of {total:,} sample(s) leaves none for {side}; {fix} it, or "
            "add data",
            where,
        )
    is_held = np.zeros(total, bool)
    if source.is_continuous:
        is_held[-count:] = True
        return is_held
    generator = order_generator(seed, _STREAM, 0)
    shuffled, classes = np.argsort(_scrambled(identities, generator)), _classes(source)[firsts]
    sizes = np.bincount(classes)
    quotas, remainders = np.divmod(sizes * count, total)
    # What rounding leaves goes to the classes that lost most by it, and last to any that would
    # then have nothing to train on.
    ranking = np.lexsort((generator.permutation(len(sizes)), -remainders, quotas + 1 == sizes))
    ranking = ranking[remainders[ranking] > 0]
    quotas[ranking[: count - quotas.sum()]] += 1
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    is_held[by_class] = np.arange(total) < np.repeat(np.cumsum(sizes) - sizes + quotas, sizes)
    return is_held[copies]


def _scrambled(values: NDArray[np.uint64], generator: np.random.RandomState) -> NDArray[np.uint64]:
    """SplitMix64, which maps no two values to one."""
    bits = values * np.uint64(0x9E3779B97F4A7C15) + np.frombuffer(generator.bytes(8), "<u8")
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(bits, np.uint64)


def _classes(source: Source) -> Indices:
    """Numbered from 0. Where a sample's label is not one whole number, all are of one class."""
    if np.prod(source.stored_shapes.get("label", 0)) == 1:
        labels = source.all_labels().ravel()
        if len(labels) == len(source) and (labels == np.floor(labels)).all():
            return np.unique(labels, return_inverse=True)[1]
    return np.zeros(len(source), np.int64)
