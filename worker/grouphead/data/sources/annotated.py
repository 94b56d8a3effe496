"""SSD's databases: images with boxes, of which training sees distorted, shrunken or cut parts.

An image's *objects* have a row each: class, instance, left, top, right, bottom, and whether it is
difficult. A sample's are padded to `MAX_BOXES`, so that they travel as any other blob does.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from grouphead.data.boxes import Boxes, areas, coverages, overlaps
from grouphead.data.randomness import Indices, SampleKey, layer_generator
from grouphead.data.sources.base import RawSamples, Stored, spread
from grouphead.data.sources.lmdb import DatumSource
from grouphead.formats.caffe import messages as caffe_messages
from grouphead.spec.base import Origin
from grouphead.spec.boxes import BOXES, AnnotatedSource, BatchSampler, Distortion

MAX_BOXES = 2048
"""In one image. The most crowded of WIDER FACE has a little under 2,000."""

_CORNERS = slice(2, 6)
_RECORDS_DIGESTED = 32

_Pixels = NDArray[Any]
"""Bytes, as height x width x channels."""

_Objects = NDArray[np.float32]


class AnnotatedDatums(DatumSource):
    box_blobs = (BOXES,)

    def __init__(
        self,
        spec: AnnotatedSource,
        where: Origin,
        catalogue: Mapping[str, NDArray[Any]] | None = None,
    ) -> None:
        super().__init__(spec, where, catalogue)
        self._settings = spec.boxes
        for shapes in (self.shapes, self.stored_shapes):
            del shapes["label"]
            shapes[BOXES] = (MAX_BOXES, 7)

    def known_labels(self, blob: str) -> NDArray[Any]:
        return np.empty(0)

    def _gather(self, indices: Indices, key: SampleKey) -> Iterator[Stored]:
        with self._unchanged():
            for place, index in enumerate(indices.tolist(), key.place):
                record = self._record(index)
                image = self._values(index, record.datum, self.notes)
                if image.dtype != np.uint8:
                    raise self._fault(index, "holds floats; store its image as bytes, or encoded")
                objects = self._objects(index, record)
                if key.step is not None:
                    generator = layer_generator(key.seed, key.stream, key.step, place)
                    pixels = np.ascontiguousarray(image.transpose(1, 2, 0))
                    pixels, objects = self._augmented(index, pixels, objects, generator)
                    image = np.atleast_3d(pixels).transpose(2, 0, 1)
                yield {"data": image[np.newaxis], BOXES: _padded(objects)}

    def _cut(self, stored: Stored, indices: Indices, draws: NDArray[np.uint64]) -> RawSamples:
        """The boxes follow the transform's crop and mirror."""
        raw = super()._cut(stored, indices, draws)
        height, width = self.preprocessor.spec.resize or stored["data"].shape[2:]
        ((top, left, is_mirrored),), (rows, columns) = raw.windows, raw.blobs["data"].shape[2:]
        window = np.divide([left, top, left + columns, top + rows], [width, height] * 2)
        (objects,) = stored[BOXES]
        objects = objects[objects[:, 0] >= 0]
        if self._settings.resize_param:
            objects[:, _CORNERS] = objects[:, _CORNERS].clip(0, 1)
        objects = self._seen_through(window, objects)
        if is_mirrored:
            objects[:, [2, 4]] = 1 - objects[:, [4, 2]]
        return raw._replace(blobs=raw.blobs | {BOXES: _padded(objects)})

    def _augmented(
        self, index: int, pixels: _Pixels, objects: _Objects, generator: np.random.Generator
    ) -> tuple[_Pixels, _Objects]:
        settings, channels = self._settings, pixels.shape[2]
        if distortion := settings.distort_param:
            colourful = ("hue_prob", "saturation_prob", "random_order_prob")
            if channels != 3 and any(getattr(distortion, each) for each in colourful):
                raise self._fault(
                    index,
                    f"has {channels} channel(s), but distort_param needs 3; set force_color",
                )
            pixels = _distorted(pixels, distortion, generator)
        if (expansion := settings.expand_param) and generator.random() < expansion.prob:
            ratio = generator.uniform(1, expansion.max_expand_ratio)
            pixels, window = _expanded(pixels, ratio, self.preprocessor.mean, generator)
            objects = self._seen_through(window, objects)
        boxes = objects[:, _CORNERS]
        offered = [w for each in settings.batch_sampler for w in _windows(each, boxes, generator)]
        if offered:
            window = offered[generator.integers(len(offered))]
            corners = window * np.array(pixels.shape[1::-1] * 2, np.float32)
            left, top = corners[:2].astype(int)
            width, height = np.maximum((corners[2:] - corners[:2]).astype(int), 1)
            pixels = pixels[top : top + height, left : left + width]
            objects = self._seen_through(window, objects)
        if warp := settings.resize_param:
            modes = warp.interp_mode or ("LINEAR",)
            mode = getattr(cv2, f"INTER_{modes[generator.integers(len(modes))]}")
            pixels = cv2.resize(pixels, (warp.width, warp.height), interpolation=mode)
        return pixels, objects

    def _seen_through(self, window: NDArray[Any], objects: _Objects) -> _Objects:
        """Those that remain in a window, with their corners as shares of it."""
        window = window.astype(np.float32)
        boxes, start, stop = objects[:, _CORNERS], window[:2], window[2:]
        moved = objects.copy()
        moved[:, _CORNERS] = ((boxes - np.tile(start, 2)) / np.tile(stop - start, 2)).clip(0, 1)
        remains = areas(moved[:, _CORNERS]) > 0
        if (emit := self._settings.emit_constraint) and emit.emit_type == "CENTER":
            centres = (boxes[:, :2] + boxes[:, 2:]) / 2
            remains &= ((centres >= start) & (centres <= stop)).all(axis=1)
        elif emit:
            remains &= coverages(boxes, window[np.newaxis])[:, 0] > emit.emit_overlap
        kept: _Objects = moved[remains]
        return kept

    def _objects(self, index: int, record: Any) -> _Objects:
        if not (record.HasField("type") or record.annotation_group) and record.datum.label > 0:
            raise self._fault(index, "has a class and no boxes; write it with -anno_type detection")
        rows = [
            (group.group_label, each.instance_id, b.xmin, b.ymin, b.xmax, b.ymax, b.difficult)
            for group in record.annotation_group
            for each in group.annotation
            for b in [each.bbox]
        ]
        objects = np.array(rows, np.float32).reshape(-1, 7)
        if len(objects) > MAX_BOXES:
            raise self._fault(
                index, f"has {len(objects):,} boxes, over the limit of {MAX_BOXES:,}; cut it up"
            )
        if not np.isfinite(objects).all() or (objects[:, 0] < 0).any():
            raise self._fault(index, "has a box with a negative class, NaN or infinity; correct it")
        if len(objects) and (objects[:, 4:6].min(axis=1) > 2).all():
            raise self._fault(
                index, "has boxes in pixels, it seems; divide them by the image's width and height"
            )
        return objects

    def _excerpts(self) -> Iterator[bytes]:
        for index in spread(len(self), _RECORDS_DIGESTED):
            record = self._record(index)
            yield record.datum.data + self._objects(index, record).astype("<f4").tobytes()

    def _datum(self, index: int) -> Any:
        return self._record(index).datum

    def _record(self, index: int) -> Any:
        try:
            record = caffe_messages.AnnotatedDatum.FromString(self._content(index))
            if record.HasField("datum"):
                return record
        except DecodeError:
            pass
        raise self._fault(
            index,
            "is damaged, or is not an AnnotatedDatum; write the database with convert_annoset",
        )


def _padded(objects: _Objects) -> NDArray[np.float32]:
    padded = np.full((1, MAX_BOXES, 7), -1, np.float32)
    padded[0, : len(objects)] = objects
    return padded


def _distorted(pixels: _Pixels, spec: Distortion, generator: np.random.Generator) -> _Pixels:
    order = ("contrast", "saturation", "hue")
    for change in ("brightness", *(order if generator.random() < 0.5 else order[1:] + order[:1])):
        if generator.random() >= getattr(spec, f"{change}_prob"):
            continue
        levels = np.arange(256.0)
        if change in ("brightness", "hue"):
            levels += generator.uniform(-1, 1) * getattr(spec, f"{change}_delta")
        else:
            bounds = (getattr(spec, f"{change}_{end}") for end in ("lower", "upper"))
            levels *= generator.uniform(*bounds)
        # As in the fork, a hue below zero stops there, and does not go round.
        table = np.rint(levels).clip(0, 255).astype(np.uint8)
        if change in ("brightness", "contrast"):
            pixels = np.atleast_3d(cv2.LUT(pixels, table))
            continue
        planes = list(cv2.split(cv2.cvtColor(pixels, cv2.COLOR_BGR2HSV)))
        plane = int(change == "saturation")
        planes[plane] = cv2.LUT(planes[plane], table)
        pixels = cv2.cvtColor(cv2.merge(planes), cv2.COLOR_HSV2BGR)
    if generator.random() < spec.random_order_prob:
        pixels = np.ascontiguousarray(pixels[:, :, generator.permutation(3)])
    return pixels


def _expanded(
    pixels: _Pixels, ratio: float, colour: NDArray[Any], generator: np.random.Generator
) -> tuple[_Pixels, NDArray[Any]]:
    """The canvas, and where it lies in shares of the image."""
    height, width, channels = pixels.shape
    rows, columns = int(height * ratio), int(width * ratio)
    top, left = (int(generator.uniform(0, slack)) for slack in (rows - height, columns - width))
    canvas = np.empty((rows, columns, channels), np.uint8)
    # NumPy would fill the whole canvas one pixel at a time.
    canvas[0] = np.resize(np.rint(colour).clip(0, 255), channels)
    canvas[1:] = canvas[0]
    canvas[top : top + height, left : left + width] = pixels
    return canvas, np.divide([-left, -top, columns - left, rows - top], [width, height] * 2)


def _windows(spec: BatchSampler, boxes: Boxes, generator: np.random.Generator) -> Sequence[Boxes]:
    sampler, trials = spec.sampler, spec.max_trials * spec.use_original_image
    scale = generator.uniform(sampler.min_scale, sampler.max_scale, trials)
    ratio = generator.uniform(sampler.min_aspect_ratio, sampler.max_aspect_ratio, trials)
    root = np.sqrt(ratio.clip(scale**2, scale**-2))
    size = np.column_stack([scale * root, scale / root])
    start = generator.random((trials, 2)) * (1 - size)
    windows = np.hstack([start, start + size]).clip(0, 1).astype(np.float32)
    measures: dict[str, Callable[[], NDArray[Any]]] = {
        "jaccard_overlap": lambda: overlaps(windows, boxes),
        "sample_coverage": lambda: coverages(windows, boxes),
        "object_coverage": lambda: coverages(boxes, windows).T,
    }
    for name, measure in measures.items():
        least, most = (getattr(spec.sample_constraint, f"{end}_{name}") for end in ("min", "max"))
        if least is not None or most is not None:
            found = measure()
            fits = (found >= (least or 0)) & (found <= (np.inf if most is None else most))
            windows = windows[fits.any(axis=1)]
            # The fork accepts a window once it meets the first kind of constraint that is given.
            break
    return list(windows[: spec.max_sample])
