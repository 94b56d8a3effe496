"""Data sets that are held in memory in the type in which they were stored, and idx files."""

import gzip
import math
import struct
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from grouphead.data.randomness import Indices, SampleKey
from grouphead.data.sources.base import Source, Stored, sample_shape
from grouphead.errors import InputError, Location
from grouphead.host.limits import free_memory
from grouphead.spec.base import Origin
from grouphead.spec.data import Transform
from grouphead.spec.files import open_file

MAX_DATA_BYTES = 16 * 2**30
MAX_AXES = 32

_CHUNK_BYTES = 2**22


@dataclass(frozen=True)
class StoredArray:
    """One blob's samples. `label` names their file in messages; `where` is what named the file.

    With a `flaw`, which goes on from the label, it has no values.
    """

    values: NDArray[Any]
    label: str
    where: Location | None
    flaw: str | None = None

    def numbers(self) -> NDArray[Any]:
        if self.flaw:
            raise self.error(self.flaw)
        return self.values

    def error(self, message: str) -> InputError:
        return InputError(f"{self.label} {message}", self.where)


class ArraySource(Source):
    """An archive may hold more than samples: names, settings, a mean. Those are `unusable`."""

    is_in_memory = True

    def __init__(
        self,
        arrays: Mapping[str, StoredArray],
        transform: Transform,
        where: Origin,
        with_gaps: Collection[str] = (),
    ) -> None:
        self._stored: dict[str, StoredArray] = {}
        unusable = {}
        for blob, array in arrays.items():
            try:
                self._stored[blob] = _checked(blob, array, blob in with_gaps)
            except InputError as error:
                if blob == "data" or (blob == "label" and not array.flaw):
                    raise
                unusable[blob] = error
        if not self._stored:
            raise next(iter(unusable.values()))
        first = self._stored.get("data") or next(iter(self._stored.values()))
        self._length = len(first.values)
        for blob, other in list(self._stored.items()):
            if len(other.values) != self._length:
                unusable[blob] = self._stored.pop(blob).error(
                    f"has {len(other.values)} samples, but {first.label} has {self._length}; "
                    "check that they belong together, with samples on the first axis"
                )
                if blob == "label" or "data" not in arrays:
                    raise unusable[blob]
        self.unusable = unusable
        shapes = {blob: array.values.shape[1:] for blob, array in self._stored.items()}
        super().__init__(shapes, transform, where)

    def __len__(self) -> int:
        return self._length

    def _gather(self, indices: Indices, key: SampleKey) -> list[Stored]:
        return [{blob: array.values.take(indices, axis=0) for blob, array in self._stored.items()}]

    def _excerpts(self) -> list[NDArray[Any]]:
        return [self._stored[blob].values for blob in sorted(self._stored)]

    def known_labels(self, blob: str) -> NDArray[Any]:
        return self._stored[blob].values

    def _fault(self, index: int, cause: str, blob: str) -> InputError:
        array = self._stored[blob]
        return InputError(f"{array.label}: the sample at index {index} {cause}", array.where)


def check_size(size: int, label: str, where: Location | None) -> None:
    if size > MAX_DATA_BYTES:
        raise InputError(
            f"{label} declares {size / 2**30:,.1f} GiB of data, over the limit of "
            f"{MAX_DATA_BYTES >> 30} GiB; if it is not damaged, stream it as hdf5 or lmdb",
            where,
        )
    # The kernel would grant the memory, and end the process once it was touched.
    if size > (free := free_memory()):
        raise InputError(
            f"{label} declares {size / 2**30:,.1f} GiB of data, but {free / 2**30:,.1f} GiB of "
            "memory is free; free some, or stream it as hdf5 or lmdb",
            where,
        )


def read_values(stream: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """The array that fills the rest of `stream`. A ValueError says how the lengths differ.

    Memory is touched only as data arrives, so a header that overstates costs nothing.
    """
    content = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    filled = 0
    while chunk := stream.read(min(_CHUNK_BYTES, content.size - filled)):
        content[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
        filled += len(chunk)
    if filled < content.size:
        raise ValueError(f"it ends after {filled:,} of {content.size:,} bytes of data")
    if stream.read(1):
        raise ValueError(f"it holds more than the {content.size:,} bytes of data that it declares")
    return content.view(dtype).reshape(shape)


def _checked(blob: str, array: StoredArray, has_gaps: bool) -> StoredArray:
    values = array.numbers()
    if values.ndim == 0:
        raise array.error("is a single value; give it one row per sample, or remove it")
    if values.size == 0:
        raise array.error(f"is empty, with shape {values.shape}; give it at least one sample")
    if values.ndim > MAX_AXES:
        raise array.error(f"has {values.ndim} axes, over the limit of {MAX_AXES}; reshape it")
    dtype = {"f": np.float32, "b": np.uint8}.get(values.dtype.kind, values.dtype.newbyteorder("="))
    with np.errstate(over="ignore", invalid="ignore"):
        kept = np.ascontiguousarray(values, dtype)
    is_checked = kept.dtype.kind == "f" and not has_gaps
    if is_checked and not (np.isfinite(kept.min()) and np.isfinite(kept.max())):
        place = np.unravel_index(np.isfinite(kept).argmin(), kept.shape)
        raise array.error(
            f"holds {values[place]!s} in the sample at index {place[0]}, which is not a finite "
            "float32; correct or remove that sample"
        )
    shaped = kept.reshape(len(kept), *sample_shape(blob, kept.shape[1:]))
    return StoredArray(shaped, array.label, array.where)


_GZIP_MAGIC = b"\x1f\x8b"
_DTYPE_BY_CODE = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: str, where: Location | None) -> StoredArray:
    """The file's array. Images, of three axes, gain a channel axis."""
    label = f'"{path}"'
    with open_file(path, where) as file:
        is_compressed = file.read(2) == _GZIP_MAGIC
        file.seek(0)
        stream = cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_compressed else file
        try:
            values = _read_array(stream, label, where)
        except InputError:
            raise
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(
                f"{label} is truncated or damaged: {error}; download or copy it again", where
            ) from None
    return StoredArray(values[:, np.newaxis] if values.ndim == 3 else values, label, where)


def _read_array(stream: IO[bytes], label: str, where: Location | None) -> NDArray[Any]:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPE_BY_CODE:
        cause = f"it begins with {magic!r}" if magic else "it is empty"
        fix = "use `format: npz`" if magic.startswith(b"PK") else "check the path and the format"
        raise InputError(f"{label} is not an idx file: {cause}; {fix}", where)
    dtype, axes = np.dtype(_DTYPE_BY_CODE[magic[2]]), magic[3]
    sizes = stream.read(4 * axes)
    if len(sizes) < 4 * axes:
        raise ValueError("it ends within its header")
    shape = struct.unpack(f">{axes}I", sizes)
    check_size(math.prod(shape) * dtype.itemsize, label, where)
    return read_values(stream, dtype, shape)
