"""`compute_image_mean`: the mean of a database's samples, as a binaryproto."""

from collections.abc import Iterator

import numpy as np

from grouphead.data.sources.lmdb import DatumSource
from grouphead.errors import InputError
from grouphead.formats.caffe import messages as caffe_messages
from grouphead.spec.base import Origin
from grouphead.spec.data import LmdbSource
from grouphead.spec.files import expand_path
from grouphead.tools.outputs import require_writable, write_output

_LOGGED_EVERY = 10_000


def compute_image_mean(database: str, out: str | None = None) -> Iterator[str]:
    """The sums are in float64. Caffe's are in float32, and drift after some 65,000 images."""
    folder, path = expand_path(database), expand_path(out) if out else None
    if path:
        require_writable(path)
        is_inside = folder.resolve() in (path.resolve(), path.resolve().parent)
        if is_inside and path.exists() and path.suffix != ".binaryproto":
            raise InputError(f'"{path}" is part of the database; choose another name for the mean')
    source = DatumSource(LmdbSource(format="lmdb", path=str(folder)), Origin(), as_caffe=True)
    yield "Starting iteration"
    total = np.zeros(source.shapes["data"])
    for count, values in enumerate(source.alike_samples(), 1):
        total += values
        if count % _LOGGED_EVERY == 0 or count == len(source):
            yield f"Processed {count} files."
    mean = total / len(source)
    if path:
        yield f"Write to {out}"
        sizes = dict(zip(("channels", "height", "width"), mean.shape, strict=True))
        blob = caffe_messages.BlobProto(num=1, **sizes, data=mean.ravel().tolist())
        write_output(path, blob.SerializeToString())
    yield f"Number of channels: {len(mean)}"
    for channel, plane in enumerate(mean):
        yield f"mean_value channel [{channel}]: {plane.mean():g}"
