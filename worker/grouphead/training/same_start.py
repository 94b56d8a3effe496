"""The check that all ranks start alike. Each host reads its own disk, which may be stale."""

import hashlib
import json
import logging
import zlib

import numpy as np

from grouphead.backends.base import Backend
from grouphead.comm.base import Communicator, all_gather
from grouphead.errors import InputError, TrainingError
from grouphead.formats.kept_code import KeptCode
from grouphead.spec.job import JobSpec
from grouphead.training.replica import Replica

_LENGTH_BYTES = 8


def check_same_start(
    replica: Replica, communicator: Communicator, modules_may_differ: bool
) -> None:
    """If `modules_may_differ`, as one of a host's own settings would, they get only a notice."""
    if communicator.size > 1:
        _check_step_and_data(replica, communicator)
        check_same_code(replica.job, communicator, replica.backend, modules_may_differ)


def _check_step_and_data(replica: Replica, communicator: Communicator) -> None:
    parts = (part for net in replica.nets.values() for part in net.sources)
    sources = [part.data.shards.source for part in parts]
    # A user's source may draw its first sample at random.
    digests = ("" if each.runs_user_code else each.digest() for each in sources)
    facts = [(len(each), zlib.crc32(d.encode())) for each, d in zip(sources, digests, strict=True)]
    own = np.array([(replica.step, 0), *facts], np.int64).tobytes()
    gathered = all_gather(own, communicator, replica.backend)
    first, *others = (np.frombuffer(each, np.int64).reshape(-1, 2).tolist() for each in gathered)
    for rank, theirs in enumerate(others, 1):
        if theirs[0] != first[0]:
            raise TrainingError(
                f"rank {rank} would go on from step {theirs[0][0]}, but rank 0 from {first[0][0]}; "
                "its log says why it did not take the same checkpoint"
            )
        for source, ours, found in zip(sources, first[1:], theirs[1:], strict=True):
            if found != ours:
                counts = f"has {found[0]:,} samples for rank {rank}, but {ours[0]:,} for rank 0"
                values = f"differs between rank 0 and rank {rank}"
                raise InputError(
                    f"the data {values if found[0] == ours[0] else counts}; give every host the "
                    "whole of the same data set, and each worker will take its own part",
                    source.where.locate(),
                )


def check_same_code(
    job: JobSpec, communicator: Communicator, backend: Backend, modules_may_differ: bool
) -> None:
    """Of the files that a run keeps. Ranks may have imported different ones, which is no fault."""
    own = json.dumps(KeptCode.gather(job).digests(), sort_keys=True).encode()
    summary = len(own).to_bytes(_LENGTH_BYTES) + hashlib.sha256(own).digest()
    summaries = set(all_gather(summary, communicator, backend))
    if len(summaries) == 1:
        return
    longest = max(int.from_bytes(each[:_LENGTH_BYTES]) for each in summaries)
    first, *others = map(json.loads, all_gather(own.ljust(longest), communicator, backend))
    for name, digest in first.items():
        ranks = (
            rank for rank, theirs in enumerate(others, 1) if theirs.get(name, digest) != digest
        )
        if (rank := next(ranks, None)) is None:
            continue
        shown = name.partition(":")[2]
        message = (
            f'"{shown}" differs between rank 0 and rank {rank}, so they may not train the same '
            "model; give every host the same version of it"
        )
        if not (modules_may_differ and shown.endswith(".py")):
            raise InputError(message)
        logging.getLogger("grouphead").warning(message)
