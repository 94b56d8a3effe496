"""`convert_imageset`: from a list of images to a database of Datum messages."""

import logging
import os
import random
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from grouphead.data.images import read_image
from grouphead.data.notes import Notes
from grouphead.data.resizing import resize_image
from grouphead.data.sources.databases import MAX_KEY_BYTES, create_database
from grouphead.errors import InputError, Location
from grouphead.formats.caffe import messages as caffe_messages
from grouphead.formats.image_lists import ImageList, path_prefix, read_image_list
from grouphead.formats.listings import listed_path
from grouphead.ir.shapes import Shape, describe
from grouphead.spec.data import ImageListSource
from grouphead.spec.files import expand_path, open_file

_LOG = logging.getLogger("grouphead")

_THREADS = 8
_LOGGED_EVERY = 1000
_HOPELESS = 20
"""If so many images fail before any is read, the root folder is the likely cause."""

_MOST_PIXELS = 2**28


@dataclass(frozen=True)
class ImageOptions:
    """The flags that say how an image is stored, under Caffe's names."""

    gray: bool = False
    resize_height: int = 0
    resize_width: int = 0
    encoded: bool = False
    encode_type: str = ""

    @property
    def size(self) -> tuple[int, int] | None:
        size = self.resize_height, self.resize_width
        return size if min(size) > 0 else None

    def check(self) -> None:
        if self.encode_type and not cv2.haveImageWriter(f".{self.encode_type}"):
            raise InputError(f'images cannot be encoded as "{self.encode_type}"; use jpg or png')
        if self.size and self.resize_height * self.resize_width > _MOST_PIXELS:
            raise InputError(
                f"{describe(self.size)} is over the limit of {_MOST_PIXELS:,} pixels; use less"
            )
        if not self.size and max(self.resize_height, self.resize_width) > 0:
            _LOG.warning(
                "images keep their sizes unless -resize_height and -resize_width are both set"
            )


def image_datum(path: Path, options: ImageOptions, notes: Notes | None = None) -> tuple[Any, Shape]:
    """A Datum with no label, and the shape of the image in it."""
    image = read_image(path, is_color=not options.gray, notes=notes, as_caffe=True)
    if options.size:
        image = resize_image(image, options.size, antialias=False)
    if not (options.encoded or options.encode_type):
        sizes = dict(zip(("channels", "height", "width"), image.shape, strict=True))
        return caffe_messages.Datum(**sizes, data=image.tobytes(), encoded=False), image.shape
    own = path.suffix.lower().removeprefix(".")
    wanted = options.encode_type.lower() or own
    if not options.size and (own == wanted or (own, wanted) == ("jpeg", "jpg")):
        with open_file(path) as file:
            return caffe_messages.Datum(data=file.read(), encoded=True), image.shape
    try:
        is_done, content = cv2.imencode(
            f".{wanted}", np.ascontiguousarray(image.transpose(1, 2, 0))
        )
    except cv2.error:
        is_done = False
    if not is_done:
        raise InputError(f'"{path}" cannot be encoded as "{wanted}"; give -encode_type jpg or png')
    return caffe_messages.Datum(data=content.tobytes(), encoded=True), image.shape


class ListedImage(NamedTuple):
    """`entry` is as the list has it."""

    entry: str
    path: Path
    where: Location


def convert_imageset(
    root: str, listing: str, out: str, options: ImageOptions, **storing: Any
) -> Iterator[str]:
    options.check()
    spec = ImageListSource(format="image_list", path=listing, root_folder=root or None)
    listed, prefix = _read_list(spec), path_prefix(spec)

    def image(index: int) -> ListedImage:
        entry, where = listed.entries[index], Location(listing, listed.lines[index])
        return ListedImage(entry.removeprefix(prefix), listed_path(entry, listed.start), where)

    def record(index: int, datum: Any, shape: Shape) -> Any:
        datum.label = int(listed.labels[index]) if listed.labels else 0
        return datum

    yield from store_images(len(listed.entries), image, record, root, out, options, **storing)


def store_images(
    total: int,
    listed: Callable[[int], ListedImage],
    record: Callable[[int, Any, Shape], Any],
    root: str,
    out: str,
    options: ImageOptions,
    *,
    backend: str = "lmdb",
    shuffle: bool = False,
    check_size: bool = False,
) -> Iterator[str]:
    """`record` makes the message to store, from an image's index, Datum and shape.

    As in Caffe, an image that cannot be read is named and left out.
    """
    order, notes = list(range(total)), Notes()
    if shuffle:
        yield "Shuffling data"
        random.Random(0).shuffle(order)
    yield f"A total of {len(order)} images."

    def read(index: int) -> tuple[Any, Shape]:
        return image_datum(listed(index).path, options, notes)

    count, first = 0, None
    with (
        create_database(expand_path(out), backend) as put,
        closing(_read_ahead(read, order)) as images,
    ):
        for place, (index, image) in enumerate(zip(order, images, strict=True)):
            entry, _, where = listed(index)
            try:
                datum, shape = image.result()
            except InputError as error:
                if not count and place + 1 == min(len(order), _HOPELESS):
                    raise InputError(
                        f"none of the first {place + 1} image(s) can be stored, so check the root "
                        f'folder "{root}": {error}',
                        where,
                    ) from None
                _LOG.warning(f"{where}: left out, since {error}")
                continue
            first = first or shape
            if check_size and shape != first:
                raise InputError(
                    f'"{entry}" is {describe(shape)}, but the first image is {describe(first)}; '
                    "give -resize_height and -resize_width",
                    where,
                )
            key = os.fsencode(f"{place:08}_{entry}")
            put(key[:MAX_KEY_BYTES], record(index, datum, shape).SerializeToString())
            if (count := count + 1) % _LOGGED_EVERY == 0:
                yield f"Processed {count} files."
    if count % _LOGGED_EVERY:
        yield f"Processed {count} files."
    if count < len(order):
        _LOG.warning(f'"{out}" lacks {len(order) - count:,} of the {len(order):,} listed images')


def _read_list(spec: ImageListSource) -> ImageList:
    listed = read_image_list(spec, None, current_first=True)
    for doubt in listed.doubts:
        _LOG.warning(doubt)
    if listed.classes:
        raise InputError(
            f'the labels are names, such as "{listed.classes[0]}", but a database holds only '
            "numbers; number the classes from 0",
            Location(spec.path, listed.lines[0]),
        )
    for line, label in zip(listed.lines, listed.labels, strict=False):
        if label % 1:
            raise InputError(
                f"the label is {label:g}, but a database holds only whole numbers; use the list "
                "itself, or HDF5",
                Location(spec.path, line),
            )
    return listed


def _read_ahead(
    read: Callable[[int], Any], indices: Iterable[int]
) -> Generator[Future[Any], None, None]:
    """In order, with only a few images in memory."""
    threads = min(_THREADS, len(os.sched_getaffinity(0)))
    pending: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for index in indices:
            pending.append(pool.submit(read, index))
            if len(pending) > 2 * threads:
                yield pending.popleft()
        yield from pending
