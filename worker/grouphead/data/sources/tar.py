"""Images and their labels in WebDataset's shards, read in any order through an index."""

import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.data.images import MAX_IMAGE_BYTES, BadImageError, NoDecoderError, decode_image
from grouphead.data.jpegs import MAX_JPEG_BYTES, EncodedSource
from grouphead.data.randomness import Indices, SampleKey
from grouphead.data.sources.base import (
    DamagedImageError,
    Stored,
    changed_file,
    path_hashes,
    spread,
    stamp,
)
from grouphead.errors import InputError, Location, suggest
from grouphead.formats.image_lists import composed
from grouphead.formats.tar_index import find_shards, member_name, read_index
from grouphead.spec.base import Origin
from grouphead.spec.data import TarSource

_IMAGES_DIGESTED = 32


class TarShards(EncodedSource):
    """The catalogue has the shards' `paths` in JSON, their `stamps`, and the index at which each
    `ends`. For a sample it has any `label`, and the `header`, `start` and `size` of its image."""

    decodes = True

    def __init__(self, catalogue: Mapping[str, NDArray[Any]], spec: TarSource, where: Origin):
        self._catalogue, self._named_at = catalogue, where.locate("path")
        self._paths: list[str] = json.loads(catalogue["paths"].tobytes())
        self.is_color, self.channel_order = spec.is_color, spec.channel_order
        self.skips_damage = spec.on_damage == "skip"
        self._labels = {"label": catalogue["label"]} if "label" in catalogue else {}
        first = self._first_sound(functools.partial(self._image, notes_doubts=False))
        shapes = {"data": first.shape} | dict.fromkeys(self._labels, ())
        super().__init__(shapes, spec.transform, where)

    def __len__(self) -> int:
        return len(self._catalogue["start"])

    @property
    def catalogue(self) -> Mapping[str, NDArray[Any]]:
        return self._catalogue

    def known_labels(self, blob: str) -> NDArray[Any]:
        return self._labels.get(blob, np.empty(0))

    def _gather(self, indices: Indices, key: SampleKey) -> Iterator[Stored]:
        for index in indices.tolist():
            label = {blob: labels[[index]] for blob, labels in self._labels.items()}
            yield {"data": self._image(index)[np.newaxis]} | label

    def _contents(self, indices: Indices) -> tuple[list[bytes], Stored]:
        contents = [self._content(index, MAX_JPEG_BYTES) for index in indices.tolist()]
        return contents, {blob: labels[indices] for blob, labels in self._labels.items()}

    def _excerpts(self) -> Iterator[bytes | NDArray[Any]]:
        yield from self._labels.values()
        yield from (self._content(i, MAX_JPEG_BYTES) for i in spread(len(self), _IMAGES_DIGESTED))

    def identities(self) -> NDArray[np.uint64]:
        counts = np.diff(self._catalogue["ends"], prepend=0)
        shards = np.repeat(path_hashes(self._paths), counts)
        return shards + self._catalogue["header"].astype(np.uint64)

    def name_of(self, index: int) -> str:
        with Path(self._paths[self._shard(index)]).open("rb") as stream:
            return member_name(stream, int(self._catalogue["header"][index]))

    def _fault(self, index: int, cause: str, blob: str) -> InputError:
        message = f"the sample at index {index}: {self._title(index)} {cause}"
        return InputError(message, self._named_at)

    def _image(self, index: int, notes_doubts: bool = True) -> NDArray[np.uint8]:
        def doubt(cause: str) -> None:
            if notes_doubts:
                self.notes.about_image(self._title(index), cause)

        try:
            if self._catalogue["size"][index] > MAX_IMAGE_BYTES:
                raise BadImageError(f"is over the limit of {MAX_IMAGE_BYTES >> 20} MiB")
            content = self._content(index, MAX_IMAGE_BYTES)
            return decode_image(content, self.is_color, self.channel_order, doubt)
        except BadImageError as error:
            kind = InputError if isinstance(error, NoDecoderError) else DamagedImageError
            raise kind(self._fault(index, str(error), "data").cause, self._named_at) from None

    def _content(self, index: int, limit: int) -> bytes:
        """Nothing, if it is longer. No shard stays open, since there may be thousands."""
        shard = self._shard(index)
        start, size = (int(self._catalogue[each][index]) for each in ("start", "size"))
        path = self._paths[shard]
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                content = os.pread(file.fileno(), size * (size <= limit), start)
                if (
                    list(stamp(os.fstat(file.fileno())))
                    == self._catalogue["stamps"][shard].tolist()
                ):
                    return content
        except FileNotFoundError:
            pass
        except OSError as error:
            raise InputError(f'cannot read "{path}": {error.strerror}', self._named_at) from None
        raise changed_file(path, self._named_at)

    def _shard(self, index: int) -> int:
        return int(np.searchsorted(self._catalogue["ends"], index, side="right"))

    def _title(self, index: int) -> str:
        path = Path(self._paths[self._shard(index)])
        with path.open("rb") as stream:
            return f'"{member_name(stream, int(self._catalogue["header"][index]))}" in "{path}"'


def open_shards(spec: TarSource, where: Origin) -> TarShards:
    place = where.locate("path")
    shards = find_shards(spec, where)
    stamps = np.array([stamp(path.stat()) for path in shards])
    rows, counts, names = read_index(shards, spec, place)
    if not len(rows):
        wanted = f'members that end in "{spec.image}"' if spec.image else "images"
        raise InputError(
            f'"{shards[0]}" holds no {wanted}; a sample is a member such as 0001.jpg, with its '
            "label in 0001.cls",
            place,
        )
    catalogue = {key: rows[key] for key in ("header", "start", "size")} | {
        "paths": np.frombuffer(json.dumps(list(map(str, shards))).encode(), np.uint8),
        "stamps": stamps,
        "ends": np.cumsum(counts),
    }
    classes = tuple(map(composed, spec.classes or sorted(names)))
    if names:
        catalogue["label"] = _labels_of_names(rows, names, classes, place)
    elif not np.isnan(rows["label"][0]):
        catalogue["label"] = rows["label"].astype(np.float32)
    source = TarShards(catalogue, spec, where)
    source.class_names = classes or None
    if "label" not in catalogue:
        fix = "give each image a .cls, .json or .txt member of the same name"
        source.unusable = {"label": InputError(f'"{shards[0]}" has no labels; {fix}', place)}
    return source


def _labels_of_names(
    rows: NDArray[Any], names: Sequence[str], classes: Sequence[str], where: Location | None
) -> NDArray[np.float32]:
    """Among names, a number is a name too."""
    label_of: dict[str | float, int] = {name: label for label, name in enumerate(classes)}
    for label, name in enumerate(classes):
        with suppress(ValueError):
            label_of[float(name)] = label
    is_number = rows["name"] < 0
    numbers, places = np.unique(rows["label"][is_number], return_inverse=True)
    for number in (each for each in numbers.tolist() if each not in label_of):
        raise InputError(
            f'the labels are both names, such as "{names[0]}", and numbers, such as {number:g}; '
            'write them alike, or list them all in "classes"',
            where,
        )
    for name in (each for each in names if each not in label_of):
        raise InputError(
            f'the label "{name}" is not one of the classes, which are the training data\'s unless '
            f'"classes" lists them; {suggest(name, classes)}',
            where,
        )
    of_names = np.array([label_of[name] for name in names], np.float32)
    labels: NDArray[np.float32] = of_names[rows["name"]]
    labels[is_number] = np.array([label_of[number] for number in numbers.tolist()])[places]
    return labels
