"""`extract_features`: a net's blobs, a Datum for each sample, in a database for each blob."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.data.sources.databases import create_database
from grouphead.errors import InputError
from grouphead.formats.caffe import messages as caffe_messages
from grouphead.ir.shapes import describe
from grouphead.runtime.net import Net
from grouphead.spec.files import expand_path

_LOGGED_EVERY = 1000


def extract_features(
    net: Net, blobs: Sequence[str], databases: Sequence[str], batches: int, backend: str
) -> Iterator[str]:
    paths = [expand_path(each) for each in databases]
    if len({path.resolve() for path in paths}) != len(blobs) or len(paths) != len(blobs):
        raise InputError(
            f"there are {len(blobs)} blob(s), but the databases are {', '.join(databases)}; name a "
            "different database for each blob"
        )
    if net.inputs:
        raise InputError(
            f"nothing feeds {', '.join(net.inputs)}; give a net that has data layers, or use "
            "grouphead predict"
        )
    counts = [0] * len(blobs)

    def progress(index: int) -> str:
        return f"Extracted features of {counts[index]} query images for feature blob {blobs[index]}"

    with ExitStack() as stack:
        puts = [stack.enter_context(create_database(path, backend)) for path in paths]
        yield "Extracting Features"
        for _ in range(batches):
            net.forward()
            for index, (blob, put) in enumerate(zip(blobs, puts, strict=True)):
                for record in _records(blob, net.blobs[blob].data):
                    put(b"%010d" % counts[index], record)
                    counts[index] += 1
                    if counts[index] % _LOGGED_EVERY == 0:
                        yield progress(index)
    yield from map(progress, range(len(blobs)))
    yield "Successfully extracted the features!"


def _records(blob: str, values: NDArray[Any]) -> Iterator[bytes]:
    if values.ndim > 4:
        raise InputError(
            f'blob "{blob}" is {describe(values.shape)}, but a Datum has only three axes for a '
            "sample; add a Reshape layer, or use grouphead predict"
        )
    _, channels, height, width = (*values.shape, 1, 1, 1, 1)[:4]
    for sample in np.atleast_1d(values):
        yield caffe_messages.Datum(
            channels=channels, height=height, width=width, float_data=sample.ravel().tolist()
        ).SerializeToString()
