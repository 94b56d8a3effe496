"""The check that all ranks run one version of the user's code, though each host reads its own."""

import hashlib
import json

from grouphead.backends.base import Backend
from grouphead.comm.base import Communicator, all_gather
from grouphead.errors import InputError
from grouphead.formats.kept_code import KeptCode
from grouphead.spec.job import JobSpec

_LENGTH_BYTES = 8


def check_same_code(job: JobSpec, communicator: Communicator, backend: Backend) -> None:
    """Of the files that a run keeps. Ranks may have imported different ones, which is no fault."""
    if communicator.size == 1:
        return
    own = json.dumps(KeptCode.gather(job).digests(), sort_keys=True).encode()
    summary = len(own).to_bytes(_LENGTH_BYTES) + hashlib.sha256(own).digest()
    summaries = set(all_gather(summary, communicator, backend))
    if len(summaries) == 1:
        return
    longest = max(int.from_bytes(each[:_LENGTH_BYTES]) for each in summaries)
    first, *others = map(json.loads, all_gather(own.ljust(longest), communicator, backend))
    for rank, theirs in enumerate(others, 1):
        for name, digest in first.items():
            if theirs.get(name, digest) != digest:
                shown = name.partition(":")[2]
                raise InputError(
                    f'"{shown}" differs between rank 0 and rank {rank}, so they would not train '
                    "the same model; give every host the same version of it"
                )
