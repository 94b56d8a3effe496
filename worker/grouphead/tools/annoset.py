"""`convert_annoset`: from images and their boxes to SSD's database of AnnotatedDatum messages."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grouphead.data.images import read_image
from grouphead.errors import InputError, Location
from grouphead.formats.caffe import messages as caffe_messages
from grouphead.formats.caffe.annotations import Annotations, read_annotations, read_label_map
from grouphead.formats.listings import listed_lines, listed_path
from grouphead.ir.shapes import Shape, describe
from grouphead.spec.files import expand_path
from grouphead.tools.imageset import ImageOptions, ListedImage, store_images

_LOG = logging.getLogger("grouphead")


def convert_annoset(
    root: str,
    listing: str,
    out: str,
    options: ImageOptions,
    *,
    anno_type: str = "detection",
    label_type: str = "xml",
    label_map_file: str = "",
    check_label: bool = False,
    min_dim: int = 0,
    max_dim: int = 0,
    **storing: Any,
) -> Iterator[str]:
    """Each line of the list has an image and its annotation file."""
    if anno_type != "detection":
        raise InputError("-anno_type must be detection; for classes, use convert_imageset")
    if min_dim > 0 or max_dim > 0:
        raise InputError("-min_dim and -max_dim are not supported; resize in the data layer")
    if label_type != "txt" and not label_map_file:
        raise InputError(f"{label_type} files name their classes; give a -label_map_file")
    labels = read_label_map(label_map_file) if label_map_file else {}
    if check_label and len(set(labels.values())) < len(labels):
        raise InputError(f'"{label_map_file}" has a label twice, which -check_label forbids')
    options.check()
    images, files = _read_list(listing, expand_path(root))

    def record(index: int, datum: Any, shape: Shape) -> Any:
        found = Annotations([])
        if os.path.lexists(files[index]):
            found = read_annotations(files[index], label_type, labels)
        size = (read_image(images[index].path, is_color=False).shape if options.size else shape)[1:]
        if found.size and found.size != size:
            _LOG.warning(
                f'"{files[index]}" is for an image of {found.size[0]:g} x {found.size[1]:g}, but '
                f"that is {describe(size)}; the boxes are scaled to fit"
            )
        datum.label = -1
        return _annotated(datum, found, *found.size or size)

    yield from store_images(len(images), images.__getitem__, record, root, out, options, **storing)


def _read_list(listing: str, root: Path) -> tuple[list[ListedImage], list[Path]]:
    images, files = [], []
    for number, line in listed_lines(listing, None):
        names, where = (
            line.split("\t" if line.count("\t") == 1 else None),
            Location(listing, number),
        )
        if len(names) != 2:
            raise InputError(
                "write an image and its annotation file, with a tab between if they have spaces",
                where,
            )
        image, annotation = (name.strip() for name in names)
        images.append(ListedImage(image, listed_path(image, root), where))
        files.append(listed_path(annotation, root))
    if not images:
        raise InputError(f'"{listing}" lists no images; add them')
    missing = [file for file in files if not os.path.lexists(file)]
    if len(missing) == len(files):
        raise InputError(
            f'no annotation file exists, so check the root folder: the first is "{missing[0]}"',
            images[0].where,
        )
    if missing:
        _LOG.warning(
            f'{len(missing):,} annotation file(s) do not exist, such as "{missing[0]}"; their '
            "images are stored with no boxes"
        )
    return images, files


def _annotated(datum: Any, found: Annotations, height: float, width: float) -> Any:
    record = caffe_messages.AnnotatedDatum(datum=datum, type="BBOX")
    groups: dict[int, Any] = {}
    for label, (left, top, right, bottom), is_difficult in found.objects:
        if label not in groups:
            groups[label] = record.annotation_group.add(group_label=label).annotation
        box = groups[label].add(instance_id=len(groups[label])).bbox
        box.xmin, box.xmax, box.ymin, box.ymax = (
            left / width,
            right / width,
            top / height,
            bottom / height,
        )
        box.difficult = is_difficult
    return record
