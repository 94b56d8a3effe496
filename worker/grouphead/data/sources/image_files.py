"""Data sets of image files: Caffe's lists, and a folder for each class."""

import itertools
import os
import re
import stat
import time
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grouphead.data.images import has_changed, read_image, why_unread
from grouphead.data.jpegs import MAX_JPEG_BYTES, EncodedSource
from grouphead.data.notes import Note, Notes
from grouphead.data.randomness import Indices, SampleKey
from grouphead.data.sources.base import DamagedImageError, SkippedFile, Stored, path_hashes, spread
from grouphead.errors import InputError, Location, suggest
from grouphead.formats.image_lists import composed, path_prefix, read_image_list
from grouphead.formats.listings import listed_path
from grouphead.spec.base import Origin
from grouphead.spec.data import ImageFolderSource, ImageListSource, ImageMaskSource
from grouphead.spec.file_sets import find_files
from grouphead.spec.files import folder_entries, open_file, require_file

FILES_CHECKED = 1000
"""Of a list, when it is opened. To look for millions would take minutes on a shared disk."""

_FILES_DIGESTED, _BYTES_DIGESTED = 32, 2**20

_Catalogue = Mapping[str, NDArray[Any]]
_Spec = ImageListSource | ImageFolderSource | ImageMaskSource


class ImageFiles(EncodedSource):
    """The catalogue has the files' `names` end to end, their `bounds` there, any `label`, and the
    time at which it was `made`.

    A list's also has each name's line in `lines`, and the folder at which names `start`. The
    files of the samples in `checked` must exist.
    """

    decodes = True
    has_own_labels = True
    """Caffe's layer makes them up for a list that has none."""

    def __init__(
        self, catalogue: _Catalogue, spec: _Spec, where: Origin, checked: Iterable[int] = ()
    ) -> None:
        self._catalogue, self._spec = catalogue, spec
        self.is_color, self.channel_order = spec.is_color, spec.channel_order
        self.skips_damage, self._made = spec.on_damage == "skip", int(catalogue["made"][0])
        self._labels = {"label": catalogue["label"]} if "label" in catalogue else {}
        self._start = Path(_decoded(catalogue["start"])) if "start" in catalogue else None
        self._named_at = where.locate("path")
        for index in checked:
            require_file(*self._locate(index))
        shapes = {"data": self._first_sound(self._image).shape} | dict.fromkeys(self._labels, ())
        super().__init__(shapes, spec.transform, where)

    def __len__(self) -> int:
        return len(self._catalogue["bounds"]) - 1

    @property
    def catalogue(self) -> _Catalogue:
        return self._catalogue

    def _locate(self, index: int) -> tuple[Path, Location | None]:
        """A sample's file, and the line that lists it if one does."""
        if self._start is None:
            return Path(name_in(self._catalogue, index)), self._named_at
        return listed_file(self._catalogue, index, self._spec.path)

    def _gather(self, indices: Indices, key: SampleKey) -> Iterator[Stored]:
        for index in indices.tolist():
            label = {blob: labels[[index]] for blob, labels in self._labels.items()}
            yield {"data": self._image(index, self.notes)[np.newaxis]} | label

    def _contents(self, indices: Indices) -> tuple[list[bytes], Stored]:
        names, bounds = self._catalogue["names"], self._catalogue["bounds"]
        start, contents = f"{self._start or '.'}/", []
        for index, first, stop in np.stack(
            [indices, bounds[indices], bounds[indices + 1]], 1
        ).tolist():
            # To make a Path takes longer than to read a file.
            name = _decoded(names[first:stop])
            is_simple = name.isascii() and "~" not in name and "\\" not in name
            path = name if name.startswith("/") else start + name
            contents.append(_small_file(path if is_simple else self._locate(index)[0], self._made))
        return contents, {blob: labels[indices] for blob, labels in self._labels.items()}

    def _excerpts(self) -> Iterator[bytes | NDArray[Any]]:
        yield from self._labels.values()
        for index in spread(len(self), _FILES_DIGESTED):
            with suppress(InputError), open_file(self._locate(index)[0]) as stream:
                yield stream.read(_BYTES_DIGESTED)

    def known_labels(self, blob: str) -> NDArray[Any]:
        return self._labels.get(blob, np.empty(0))

    def files(self) -> Iterator[str]:
        names, start = self._catalogue["names"].tobytes(), f"{self._start or '.'}/"
        for first, stop in itertools.pairwise(self._catalogue["bounds"].tolist()):
            name = composed(names[first:stop].decode(errors="surrogatepass")).replace("\\", "/")
            yield os.path.abspath(name if name.startswith("/") else start + name)  # noqa: PTH100

    def identities(self) -> NDArray[np.uint64]:
        return path_hashes(self.files())

    def name_of(self, index: int) -> str:
        """The file and its folder, since the rest of the path is much the same for all."""
        return str(Path(*self._locate(index)[0].parts[-2:]))

    def _fault(self, index: int, cause: str, blob: str) -> InputError:
        path, where = self._locate(index)
        return InputError(f'the sample at index {index}: "{path}" {cause}', where)

    def _image(self, index: int, notes: Notes | None = None) -> NDArray[np.uint8]:
        path, where = self._locate(index)
        spec = self._spec
        try:
            return read_image(
                path,
                is_color=spec.is_color,
                channel_order=spec.channel_order,
                notes=notes,
                unchanged_since=self._made,
                as_caffe="as_caffe" in self._catalogue,
            )
        except DamagedImageError as error:
            raise DamagedImageError(f"the sample at index {index}: {error}", where) from None
        except InputError as error:
            cause = str(error)
            if self._start is None and not os.path.lexists(path):
                cause = f'"{path}" has been moved or removed since the data was opened; put it back'
            raise InputError(f"the sample at index {index}: {cause}", where) from None


def open_image_folder(spec: ImageFolderSource, where: Origin) -> ImageFiles:
    place = where.locate("path")
    folders, loose = folder_entries(Path(spec.path), place)
    classes = [composed(name) for name in spec.classes or [each.name for each in folders]]
    label_of = {name: label for label, name in enumerate(classes)}
    paths: list[str] = []
    labels: list[int] = []
    skipped = [
        why_unread(path) or SkippedFile(str(path), "not in a class's folder", True)
        for path in loose
    ]
    for folder in folders:
        images = []
        for path in find_files(folder, place):
            if unread := why_unread(path):
                skipped.append(unread)
            else:
                images.append(str(path))
        if images and composed(folder.name) not in label_of:
            raise InputError(
                f'"{folder}" is not one of the classes, which are the training data\'s unless '
                f'"classes" lists them; {suggest(folder.name, classes)}',
                place,
            )
        paths += images
        labels += [label_of[composed(folder.name)] for _ in images]
    if not paths:
        raise InputError(
            f'"{spec.path}" has no folder with images in it; put each class\'s images in a folder '
            "of its own, or list them with `format: image_list`",
            place,
        )
    source = ImageFiles(catalogue_of_names(paths, labels), spec, where)
    source.class_names, source.skipped = tuple(classes), skipped
    return source


def open_image_list(
    spec: ImageListSource, where: Origin, in_layer: bool, as_caffe: bool
) -> ImageFiles:
    place = where.locate("path")
    entries, lines, start, labels, classes, doubts = read_image_list(spec, place, in_layer)
    # Each layer would number the names for itself, and a test list may lack some.
    if classes and in_layer:
        raise InputError(
            f'"{spec.path}" has names for labels, such as "{classes[0]}"; give a data layer class '
            "numbers, or read the list in the job's data",
            place,
        )
    catalogue = catalogue_of_list(entries, labels, lines, start)
    if as_caffe:
        whole, doubt = _labels_as_caffe(spec, entries, labels, lines)
        catalogue = {**catalogue, "label": whole, "as_caffe": np.ones(1)}
        doubts += doubt
    checked = (*range(min(len(entries), FILES_CHECKED)), len(entries) - 1)
    source = ImageFiles(catalogue, spec, where, checked)
    source.class_names, source.has_own_labels = classes or None, bool(labels)
    if not (labels or as_caffe):
        fix = "add them, or if they are unknown use `grouphead predict` on the images"
        source.unusable = {"label": InputError(f'"{spec.path}" has no labels; {fix}', place)}
    for each in doubts:
        source.notes.add(Note(each, each))
    return source


def _labels_as_caffe(
    spec: ImageListSource, entries: Sequence[str], labels: Sequence[float], lines: Sequence[int]
) -> tuple[NDArray[np.float32], list[str]]:
    """With any doubt about them. Caffe takes the whole number that begins a line's last word."""
    if not labels:
        prefix = path_prefix(spec)
        starts = (re.match(r"[-+]?[0-9]{1,9}", each.removeprefix(prefix)) for each in entries)
        return np.array([int(each[0]) if each else 0 for each in starts], np.float32), []
    whole = np.trunc(labels) + 0
    return whole.astype(np.float32), [
        f"{spec.path}:{lines[index]}: as in Caffe, the label {labels[index]:g} is cut to "
        f"{whole[index]:g}; to keep fractions, read the list in the job's data, or use HDF5"
        for index in np.flatnonzero(whole != labels)[:1]
    ]


def catalogue_of_list(
    names: Iterable[str], labels: Sequence[float], lines: Sequence[int], start: Path
) -> _Catalogue:
    folder = np.frombuffer(_encoded(str(start)), np.uint8)
    return catalogue_of_names(names, labels) | {"lines": np.array(lines), "start": folder}


def listed_file(catalogue: _Catalogue, index: int, listing: str) -> tuple[Path, Location]:
    """A file of a list's catalogue, and the line that names it."""
    path = listed_path(name_in(catalogue, index), Path(_decoded(catalogue["start"])))
    return path, Location(listing, int(catalogue["lines"][index]))


def name_in(catalogue: _Catalogue, index: int) -> str:
    start, stop = catalogue["bounds"][index : index + 2]
    return _decoded(catalogue["names"][start:stop])


def _small_file(path: str | Path, since: int) -> bytes:
    """Nothing, if anything is amiss: `read_image` will say what."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            is_fit = stat.S_ISREG(status.st_mode) and status.st_size <= MAX_JPEG_BYTES
            is_fit &= not has_changed(status, since)
            return os.read(descriptor, status.st_size) if is_fit else b""
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return b""


def catalogue_of_names(
    names: Iterable[str], labels: Sequence[float] = ()
) -> dict[str, NDArray[Any]]:
    text, bounds = bytearray(), array("q", [0])
    for name in names:
        text += _encoded(name)
        bounds.append(len(text))
    catalogue = {"names": np.frombuffer(text, np.uint8), "bounds": np.array(bounds)}
    catalogue["made"] = np.array([time.time_ns()])
    return catalogue | ({"label": np.array(labels, np.float32)} if labels else {})


def _encoded(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def _decoded(name: NDArray[np.uint8]) -> str:
    return name.tobytes().decode(errors="surrogatepass")
