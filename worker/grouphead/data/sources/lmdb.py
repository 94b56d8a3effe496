"""Caffe's databases: an LMDB or a LevelDB of Datums, which hold bytes, floats or an image file."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from grouphead.data.jpegs import MAX_JPEG_BYTES, EncodedSource
from grouphead.data.notes import Notes
from grouphead.data.randomness import Indices, SampleKey
from grouphead.data.sources.base import (
    DamagedImageError,
    Stored,
    changed_file,
    first_non_finite,
    spread,
    stamp,
)
from grouphead.data.sources.databases import open_database
from grouphead.data.sources.lmdb_pages import DamagedError
from grouphead.errors import InputError
from grouphead.formats.caffe import messages as caffe_messages
from grouphead.host.data_cache import cached
from grouphead.ir.shapes import describe
from grouphead.spec.base import Origin
from grouphead.spec.data import LmdbSource

_RECORDS_CHECKED = 10_000
_BYTES_CHECKED = 2**24
"""How far labels are read ahead of training."""

_RECORDS_DIGESTED = 32

_Datum = caffe_messages.Datum


class DatumSource(EncodedSource):
    """The catalogue has the `stamp` that the file had when the worker opened it, and says whether
    images are decoded `as_caffe` does it."""

    def __init__(
        self,
        spec: LmdbSource,
        where: Origin,
        catalogue: Mapping[str, NDArray[Any]] | None = None,
        as_caffe: bool = False,
    ) -> None:
        self._spec, self.where, self.channel_order = spec, where, spec.channel_order
        self._database = open_database(spec.path, where.locate("path"), catalogue)
        self._catalogue = catalogue or {
            "stamp": np.array(stamp(self._database.status())),
            **self._database.catalogue,
            "as_caffe": np.array([as_caffe]),
        }
        self.decodes, self.is_color = self._datum(0).encoded, spec.is_color
        self.skips_damage = self.decodes and spec.on_damage == "skip"
        if spec.decoder == "gpu" and not self.decodes:
            raise InputError(
                f'"{spec.path}" holds pixels and not image files, so there is nothing for a GPU to '
                "decode; remove decoder",
                where.locate("decoder"),
            )
        first = self._first_sound(lambda index: self._values(index, self._datum(index)))
        super().__init__({"data": first.shape, "label": ()}, spec.transform, where)

    def __len__(self) -> int:
        return self._database.length

    @property
    def catalogue(self) -> Mapping[str, NDArray[Any]]:
        return self._catalogue

    def alike_samples(self) -> Iterator[NDArray[Any]]:
        """All of them in order, as they are stored. Each must have the shape of the first."""
        shape = self.shapes["data"]
        with self._unchanged():
            for index in range(len(self)):
                values = self._values(index, self._datum(index), self.notes)
                if values.shape != shape:
                    raise self._fault(
                        index,
                        f"is {describe(values.shape)}, but the first is {describe(shape)}; store "
                        "all at one size, and all in colour or all in grey",
                    )
                yield values

    def _gather(self, indices: Indices, key: SampleKey) -> Iterator[Stored]:
        datums = ((index, self._datum(index)) for index in indices.tolist())
        samples = ((self._values(index, each, self.notes), each.label) for index, each in datums)
        with self._unchanged():
            for _, alike in itertools.groupby(samples, lambda sample: sample[0].shape):
                values, labels = zip(*alike, strict=True)
                yield {"data": np.stack(values), "label": np.array(labels, np.float32)}

    def _contents(self, indices: Indices) -> tuple[list[bytes], Stored]:
        contents, labels = [], []
        with self._unchanged():
            for datum in map(self._datum, indices.tolist()):
                content = datum.data if datum.encoded else b""
                contents.append(content if len(content) <= MAX_JPEG_BYTES else b"")
                labels.append(datum.label)
        return contents, {"label": np.array(labels, np.float32)}

    def _excerpts(self) -> Iterator[bytes]:
        for datum in map(self._datum, spread(len(self), _RECORDS_DIGESTED)):
            yield datum.data + np.array([datum.label, *datum.float_data], "<f4").tobytes()

    def known_labels(self, blob: str) -> NDArray[Any]:
        labels, size = [], 0
        for datum in map(self._datum, range(min(len(self), _RECORDS_CHECKED))):
            labels.append(datum.label)
            if (size := size + datum.ByteSize()) > _BYTES_CHECKED:
                break
        return np.array(labels if blob == "label" else [])

    def all_labels(self) -> NDArray[Any]:
        def read() -> Iterator[bytes]:
            with self._unchanged():
                labels = np.fromiter((self._datum(i).label for i in range(len(self))), "<i4")
            yield labels.tobytes()

        which = ["labels", self._spec.path, len(self), self._catalogue["stamp"].tolist()]
        with cached(which, [], read) as file:
            return np.frombuffer(file.read(), "<i4")

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        """A writer reuses pages, so whatever was read meanwhile, or seemed damaged, is void."""
        try:
            yield
        except InputError:
            self._require_stamp()
            raise
        self._require_stamp()

    def _require_stamp(self) -> None:
        if list(stamp(self._database.status())) != self._catalogue["stamp"].tolist():
            raise changed_file(self._spec.path, self.where.locate("path")) from None

    def _fault(self, index: int, cause: str, blob: str = "data") -> InputError:
        return InputError(f"{self._name(index)} {cause}", self.where.locate("path"))

    def _name(self, index: int) -> str:
        try:
            key, _ = self._database.record(index)
            name = f" (key {key.decode(errors='replace')[:100]!r})"
        except DamagedError:
            name = ""
        return f'"{self._spec.path}": the sample at index {index}{name}'

    def _doubt(self, notes: Notes | None, index: int, doubt: str) -> None:
        if notes:
            notes.about_image(self._name(index), doubt)

    def _content(self, index: int) -> bytes:
        try:
            return self._database.record(index)[1]
        except DamagedError as error:
            cause = f"cannot be read: {error}; write or copy the database again"
        raise self._fault(index, cause)

    def _datum(self, index: int) -> Any:
        try:
            return _Datum.FromString(self._content(index))
        except DecodeError:
            cause = "is damaged, or is not a Caffe Datum; write the database again"
        raise self._fault(index, cause)

    def _values(self, index: int, datum: Any, notes: Notes | None = None) -> NDArray[Any]:
        if datum.encoded:
            from grouphead.data.images import (
                BadImageError,
                NoDecoderError,
                decode_as_caffe,
                decode_image,
            )

            try:
                doubt = functools.partial(self._doubt, notes, index)
                decode = decode_as_caffe if self._catalogue["as_caffe"][0] else decode_image
                return decode(datum.data, self._spec.is_color, self.channel_order, doubt)
            except BadImageError as error:
                kind = InputError if isinstance(error, NoDecoderError) else DamagedImageError
                raise kind(f"{self._name(index)} {error}", self.where.locate("path")) from None
        shape, content = (datum.channels, datum.height, datum.width), datum.data
        values: NDArray[Any] = np.frombuffer(content, np.uint8)
        if not content:
            values = np.array(datum.float_data, np.float32)
            if "data" not in self.with_gaps and (fault := first_non_finite(values)):
                raise self._fault(index, fault[1])
        if min(shape) < 1 or values.size != math.prod(shape):
            raise self._fault(
                index,
                f"declares {' x '.join(map(str, shape))} values but holds {values.size:,}; store a "
                "Datum of uint8 data or of float_data, or set encoded if it holds an image file",
            )
        # Caffe stores colours as BGR.
        return values.reshape(shape)[:: -1 if shape[0] == 3 and self.channel_order == "rgb" else 1]
