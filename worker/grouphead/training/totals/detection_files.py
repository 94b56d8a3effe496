"""Writes an evaluation's detections for the scoring tools of PASCAL VOC, COCO and ILSVRC."""

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from grouphead.backends.base import HostArray
from grouphead.formats.atomic import publish
from grouphead.formats.caffe.annotations import read_label_map, read_names_and_sizes
from grouphead.formats.caffe.paths import find_file
from grouphead.runtime.python.detections import DetectionOutput
from grouphead.spec.files import expand_path
from grouphead.spec.net import LayerSpec


class DetectionFiles:
    """A row has the round of the test images and the image's place among them, and
    then the class, the score and the corners."""

    def __init__(self, layer: DetectionOutput, spec: LayerSpec) -> None:
        assert layer.saving is not None
        self._layer, self._saving, layer.is_saved = layer, layer.saving, True
        where, net_file = spec.origin.at("save_output_param"), Path(spec.origin.file or "")
        listing, label_map = (
            str(find_file(path, net_file, where))
            for path in (self._saving.name_size_file, self._saving.label_map_file)
        )
        self._images, self._sizes = read_names_and_sizes(listing)
        names = {label: name for name, label in read_label_map(label_map).items()}
        if unnamed := [label for label in layer.classes if label not in names]:
            raise spec.error(f'"{label_map}" has no class {unnamed[0]}; add it', "num_classes")
        self._classes = {label: names[label] for label in layer.classes}
        for name in self._classes.values() if self._saving.output_format == "VOC" else ():
            if {"/", "\0"} & set(name):
                raise spec.error(
                    f'the class {name!r} in "{label_map}" cannot be part of a file\'s name, as it '
                    "is in the format VOC; rename it",
                    "save_output_param",
                )

    def latest(self) -> HostArray:
        """The rows of the last pass."""
        rows, first = self._layer.latest
        places = np.divmod(first + rows[:, 0], len(self._images))
        return np.column_stack([*places, rows[:, 1:]])

    def write(self, numbers: HostArray) -> None:
        """All workers' passes. A failure to write must not end a long run."""
        rows, saving = numbers.reshape(-1, 8), self._saving
        _, firsts, images = np.unique(rows[:, 1], return_index=True, return_inverse=True)
        is_wanted = rows[:, 1] < (saving.num_test_image or len(self._images))
        rows = rows[(rows[:, 0] == rows[firsts[images], 0]) & is_wanted]
        folder = expand_path(saving.output_directory)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for ending, text in self._contents(rows):
                publish(folder / f"{saving.output_name_prefix}{ending}", text.encode())
        except OSError as error:
            logging.getLogger("grouphead").warning(
                f'cannot save detections as "{error.filename}": {error.strerror}; check '
                "output_directory"
            )

    def _contents(self, rows: HostArray) -> Iterator[tuple[str, str]]:
        images = rows[:, 1].astype(np.intp)
        boxes = rows[:, 4:].clip(0, 1) * np.tile(self._sizes[images, ::-1], 2)
        boxes[:, 2:] -= boxes[:, :2]
        boxes = np.nan_to_num(boxes).astype(np.float64).round(2)
        found = zip(images, rows[:, 2].astype(int).tolist(), rows[:, 3], boxes, strict=True)
        if self._saving.output_format == "COCO":
            items = [
                {
                    "image_id": _as_id(self._images[image]),
                    "category_id": _as_id(self._classes[label]),
                    "bbox": box.tolist(),
                    "score": float(f"{score:.9g}"),
                }
                for image, label, score, box in found
            ]
            yield ".json", json.dumps(items)
            return
        is_voc = self._saving.output_format == "VOC"
        lines: dict[str, list[str]] = {name: [] for name in self._classes.values() if is_voc}
        lines = lines or {"": []}
        for image, label, score, box in found:
            left, top, width, height = map(int, box)
            name = self._images[image] if is_voc else f"{self._images[image]} {label}"
            line = f"{name} {score:g} {left} {top} {left + width} {top + height}\n"
            lines[self._classes[label] if is_voc else ""].append(line)
        yield from ((f"{name}.txt", "".join(each)) for name, each in lines.items())


def _as_id(name: str) -> int | str:
    return int(name) if re.fullmatch("[0-9]{1,18}", name) else name
