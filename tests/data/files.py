"""Small data files, written without the code under test."""

import gzip
import io
import json
import struct
import tarfile

import h5py
import lmdb
import numpy as np
from PIL import Image
from pydantic import TypeAdapter

import grouphead
from grouphead.data.randomness import SampleKey
from grouphead.data.sources.opening import open_part, open_source
from grouphead.spec.base import Origin
from grouphead.spec.data import IdxSource, NpzSource, SourceSpec

WHERE = Origin(file="job.yaml", line=9)


def idx_bytes(values, code=0x08, compress=False):
    header = struct.pack(f">xxBB{values.ndim}I", code, values.ndim, *values.shape)
    content = header + values.astype(values.dtype.newbyteorder(">")).tobytes()
    return gzip.compress(content, mtime=0) if compress else content


def open_idx(data, label=None):
    return open_source(IdxSource(format="idx", data=str(data), label=label and str(label)), WHERE)


def open_npz(path, **settings):
    return open_source(NpzSource(format="npz", path=str(path), **settings), WHERE)


def source_of(folder, transform=None, **arrays):
    np.savez(folder / "set.npz", **arrays)
    return open_npz(folder / "set.npz", transform=transform or {})


def opened(kind, path, **settings):
    path = list(map(str, path)) if isinstance(path, list) else str(path)
    spec = TypeAdapter(SourceSpec).validate_python({"format": kind, "path": path, **settings})
    return open_source(spec, WHERE)


def take(source, indices=None, step=None):
    indices = range(len(source)) if indices is None else indices
    return source.take(np.array(indices, np.int64), SampleKey(0, step, 0))


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def _varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _number(field, value):
    return _varint(field << 3) + _varint(int(value))


def _bytes(field, content):
    return _varint(field << 3 | 2) + _varint(len(content)) + content


def datum(values, label=0):
    """Caffe's Datum message, of an array or of an image file's bytes."""
    if isinstance(values, bytes):
        return _bytes(4, values) + _number(5, label) + _number(7, 1)
    shape = b"".join(map(_number, (1, 2, 3), values.shape))
    if values.dtype == np.uint8:
        return shape + _bytes(4, values.tobytes()) + _number(5, label)
    return shape + _number(5, label) + b"".join(b"\x35" + struct.pack("<f", v) for v in values.flat)


def binaryproto(mean):
    return b"".join(map(_number, (1, 2, 3, 4), (1, *mean.shape))) + _bytes(5, mean.tobytes())


def write_lmdb(path, records):
    database = lmdb.open(str(path), map_size=2**32, sync=False)
    with database, database.begin(write=True) as transaction:
        for index, record in enumerate(records):
            transaction.put(b"%08d" % index, record, append=True)
    return path


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, given in members.items():
            content = given.encode() if isinstance(given, str) else given
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def job_with(folder, train, test=None, **settings):
    net = [{"name": "scores", "type": "InnerProduct", "bottom": "data", "num_output": 3}]
    net += [{"name": "loss", "type": "SoftmaxWithLoss", "bottom": ["scores", "label"]}]
    job = {"net": net, "data": {"train": train, "test": test}, "batch_size": 4}
    job["solver"] = {"base_lr": 0.001, "max_iter": 4}
    (folder / "job.yaml").write_text(json.dumps(job | settings))
    return grouphead.load_job(folder / "job.yaml")


def parts_of(job):
    return [
        open_part(job.data, part, job.seed, job.origin.at("data")) for part in ("train", "test")
    ]


def write_hdf5(path, compression=None, **datasets):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, compression=compression)
    return path


def encoded(rgb, kind="PNG", **options):
    """An image file's bytes, from a Pillow image or an array of height x width x RGB."""
    content = io.BytesIO()
    (Image.fromarray(rgb) if isinstance(rgb, np.ndarray) else rgb).save(content, kind, **options)
    return content.getvalue()


def lmdb_layer(folder, images=None, **options):
    """A Data layer over `images`, each labelled with its index."""
    images = pixels(10, 3, 6, 7) if images is None else images
    path = write_lmdb(folder / "lmdb", map(datum, images, range(len(images))))
    layer = {"name": "input", "type": "Data", "top": ["data", "label"], "source": str(path)}
    return layer | {"batch_size": 4} | options
