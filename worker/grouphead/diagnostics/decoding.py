"""Decodes every image of a job, to find the bad ones before a run does."""

import functools
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from grouphead.data.jpegs import EncodedSource
from grouphead.data.notes import Notes
from grouphead.data.randomness import SampleKey
from grouphead.data.sources.base import DamagedImageError
from grouphead.data.summary import counted, some_names
from grouphead.errors import InputError
from grouphead.host import limits
from grouphead.spec.data import DecodedSource
from grouphead.spec.job import JobSpec
from grouphead.training.data_fit import net_source
from grouphead.training.replica import Replica

_RUN = 64


@dataclass(frozen=True)
class DecodedData:
    """The messages about one source's samples.

    A run stops at any of `bad`, goes on past the `skipped`, and uses the `doubtful` as they are.
    """

    name: str
    samples: int
    bad: Sequence[str]
    skipped: Sequence[str]
    doubtful: Sequence[str]


class _EveryDoubt(Notes):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def about_image(self, name: str, doubt: str) -> None:
        self.messages.append(f"{name} {doubt}")


def skipping_damage(job: JobSpec) -> JobSpec:
    """So that its data opens although the first image is damaged."""
    sources = {
        name: spec.model_copy(update={"on_damage": "skip"})
        for name, spec in job.data
        if isinstance(spec, DecodedSource)
    }
    return job.model_copy(update={"data": job.data.model_copy(update=sources)})


def decode_data(job: JobSpec, replica: Replica) -> Iterator[DecodedData]:
    """Each source of images or Datums, as `job` would take it. The replica's own skip damage."""
    for role, net in replica.nets.items():
        spec = job.data.train if role == "train" else job.data.test_source
        for each in (net_source(net.graph, part.data, role) for part in net.sources):
            if isinstance(each.source, EncodedSource):
                skips = not each.is_layer and getattr(spec, "on_damage", None) == "skip"
                yield _decode(each.name, each.source, skips)


def _decode(name: str, source: EncodedSource, skips: bool) -> DecodedData:
    bad: list[str] = []
    skipped: list[str] = []
    is_sound = np.ones(len(source), bool)
    source.notes = doubts = _EveryDoubt()
    pool = ThreadPoolExecutor(limits.cores(logical=True))
    try:
        for faults in pool.map(functools.partial(_faults, source), range(0, len(source), _RUN)):
            for index, message, is_damage in faults:
                (skipped if skips and is_damage else bad).append(message)
                is_sound[index] = False
    finally:
        pool.shutdown(cancel_futures=True)
    if skipped and (names := source.class_names):
        labels = source.known_labels("label").astype(int)
        lost = np.setdiff1d(labels, labels[is_sound]) if len(labels) else ()
        if lost_names := [names[label] for label in lost if 0 <= label < len(names)]:
            logging.getLogger("grouphead").warning(
                f"{name} has no sound image of {counted(len(lost_names), 'class')} "
                f"({some_names(lost_names)}); replace those images, or remove the class"
            )
    return DecodedData(name, len(source), bad, skipped, sorted(doubts.messages))


def _faults(source: EncodedSource, start: int) -> list[tuple[int, str, bool]]:
    """Not the errors themselves, whose tracebacks hold the files' bytes."""
    faults = []
    for index in range(start, min(start + _RUN, len(source))):
        try:
            source.read_exactly(index, SampleKey(0, 0, index))
        except InputError as error:
            faults.append((index, str(error), isinstance(error, DamagedImageError)))
    return faults
