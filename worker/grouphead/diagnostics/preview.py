"""Draws a job's first training batch from the net's own inputs, with the mean and scale undone."""

import colorsys
import io
import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from grouphead.data.batches import Turn
from grouphead.data.sources.base import Source
from grouphead.errors import InputError
from grouphead.ir.shapes import describe
from grouphead.runtime.input.data_layers import SourcePart
from grouphead.runtime.input.sources import MixedData
from grouphead.training.class_checks import labels_of
from grouphead.training.data_fit import net_source
from grouphead.training.replica import Replica

MOST_SAMPLES = 64

_SMALLEST_TILE, _LARGEST_TILE = 128, 320
_GAP, _LINE, _FONT_SIZE = 8, 16, 12
_MOST_IN_LEGEND = 40
_OPACITY = 0.5

_Array = NDArray[Any]


class _Sample(NamedTuple):
    """`labels` has its class numbers or masks, each with its share. Only mixing gives two."""

    image: _Array
    labels: Sequence[tuple[_Array, float]]


def write_preview(replica: Replica, path: Path) -> None:
    part = _with_images(replica)
    source = part.data.shards.source
    labels, ignored = labels_of(net_source(replica.net.graph, part.data, "train"))
    labels = labels or next(iter(source.masks.cut), "label")
    if ignored is None:
        ignored = source.masks.cut.get(labels) or None
    samples = list(_first_batch(replica, part, labels))
    content = io.BytesIO()
    _sheet(samples, source.class_names or (), ignored).save(content, "PNG")
    try:
        path.write_bytes(content.getvalue())
    except OSError as error:
        raise InputError(f'cannot write "{path}": {error.strerror}; choose another place') from None


def _with_images(replica: Replica) -> SourcePart:
    found = "reads no blob of that name from the job's data or from a built-in data layer"
    for part in replica.net.sources:
        if "data" in part.data.blobs.values():
            shape = part.data.shards.source.shapes["data"]
            if len(shape) == 3:
                return part
            found = f"has samples of {describe(shape)}"
    raise InputError(
        'a preview shows images of channels x height x width in the blob "data", but the train '
        f"net {found}; check the job without one"
    )


def _first_batch(replica: Replica, part: SourcePart, labels: str) -> Iterator[_Sample]:
    data, slots, count = part.data, replica.net.slots, replica.job.num_shards
    values = {blob: value for value, blob in data.blobs.items()}
    partners = data.partners if isinstance(data, MixedData) else {}
    size = data.shards.size
    for shard in range(min(count, math.ceil(MOST_SAMPLES / size))):
        part.begin_pass(0, shard, count)
        part.forward()
        images = _as_pixels(slots[values["data"]].get_data(), part, Turn(0, shard, count))
        given = []
        if (value := values.get(labels)) is not None:
            given = [(slots[value].get_data(), 1.0)]
            if value in partners:
                others, shares = (slots[each].get_data() for each in partners[value])
                given = [(given[0][0], 1 - float(shares[0])), (others, float(shares[0]))]
        for row in range(min(size, MOST_SAMPLES - shard * size)):
            yield _Sample(images[row], [(each[row], share) for each, share in given if share])


def _as_pixels(fed: _Array, part: SourcePart, turn: Turn) -> _Array:
    """In RGB, with the channels last. Of other than three channels, the first is shown in grey."""
    source: Source = part.data.shards.source
    preprocessor, black = source.preprocessor, np.zeros(fed.shape, np.float32)
    windows = np.zeros((len(fed), 3), np.int32)
    if preprocessor.mean_image is not None:
        windows = source.join(source.read(*part.data.shards.pick(turn))).windows
    preprocessor.normalize(black, windows)
    scale = np.where(preprocessor.scale, preprocessor.scale, 1).reshape(-1, 1, 1)
    images = np.nan_to_num((fed - black) / scale, posinf=0, neginf=0)
    if images.shape[1] != 3:
        images = images[:, [0, 0, 0]]
    return images[:, :: -1 if source.channel_order == "bgr" else 1].transpose(0, 2, 3, 1)


def _range(images: Sequence[_Array]) -> tuple[float, float]:
    """The values that are drawn as black and white."""
    low, high = min(each.min() for each in images), max(each.max() for each in images)
    for most in (1, 255):
        if -most / 100 <= low and high <= 1.01 * most:
            return 0, most
    return low, max(high, low + 1e-6)


def _sheet(samples: Sequence[_Sample], names: Sequence[str], ignored: int | None) -> Image.Image:
    low, high = _range([sample.image for sample in samples])
    legend: dict[int, None] = {}
    tiles = []
    for image, labels in samples:
        pixels = np.clip((image - low) * (255 / (high - low)), 0, 255)
        pictures, lines = [pixels], []
        if labels and _is_mask(labels[0][0], image):
            masks = [(mask.reshape(image.shape[:2]), share) for mask, share in labels]
            overlays = [share * _overlaid(pixels, mask, ignored, legend) for mask, share in masks]
            pictures.append(np.sum(overlays, axis=0))
        else:
            lines = _captions(labels, names)
        tiles.append((_tile(pictures), lines))
    entries = {label: _name(label, names) for label in sorted(legend)[:_MOST_IN_LEGEND]}
    return _arranged(tiles, entries)


def _is_mask(label: _Array, image: _Array) -> bool:
    return label.size > 1 and label.shape in (image.shape[:2], (1, *image.shape[:2]))


def _overlaid(pixels: _Array, mask: _Array, ignored: int | None, seen: dict[int, None]) -> _Array:
    """Ignored pixels are striped. A map of other than whole numbers is drawn in grey."""
    if not (np.isfinite(mask).all() and (mask == np.trunc(mask)).all()):
        mask = np.nan_to_num(mask, posinf=0, neginf=0)
        grey = (mask - mask.min()) * (255 / (np.ptp(mask) or 1))
        return np.broadcast_to(grey[..., np.newaxis], pixels.shape)
    labels, places = np.unique(mask.astype(np.int64), return_inverse=True)
    seen |= dict.fromkeys(label for label in labels.tolist() if label != ignored)
    colours = np.array([_colour(label) for label in labels.tolist()])[places.reshape(mask.shape)]
    stripes = np.indices(mask.shape).sum(axis=0) // max(max(mask.shape) // 48, 1) % 4 == 0
    colours[mask == ignored] = 255 * stripes[mask == ignored, np.newaxis]
    return np.asarray(pixels + _OPACITY * (colours - pixels))


def _colour(label: int) -> tuple[int, ...]:
    """Class 0 is mostly the background. The golden ratio keeps the others' hues far apart."""
    rgb = colorsys.hsv_to_rgb((label - 1) * 0.618034 % 1, 0.9, 1 if label else 0)
    return tuple(round(255 * each) for each in rgb)


def _name(label: float, names: Sequence[str]) -> str:
    if not (label % 1 == 0 and 0 <= label < len(names)):
        return f"{label:.6g}"
    name = " ".join(names[int(label)].split())
    if name.isascii():
        return name
    # The font has only ASCII, so accents are dropped, and the number tells the classes apart.
    letters = (c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    return f"{label:.0f}: {''.join(letters).encode('ascii', 'replace').decode()}"


def _captions(labels: Sequence[tuple[_Array, float]], names: Sequence[str]) -> list[str]:
    shares: dict[str, float] = {}
    for label, share in labels:
        values = label.reshape(-1)[:16].tolist()
        text = " ".join(_name(each, names if label.size == 1 else ()) for each in values)
        shares[text] = shares.get(text, 0) + share
    ordered = sorted(shares, key=lambda text: -shares[text])
    return [f"{shares[text]:.0%} {text}" if len(shares) > 1 else text for text in ordered]


def _tile(pictures: Sequence[Any]) -> Image.Image:
    """Side by side. Small ones are enlarged by a whole factor, so that each pixel shows."""
    side = max(pictures[0].shape[:2])
    tile = Image.fromarray(np.hstack(pictures).round().astype(np.uint8))
    factor = min(math.ceil(_SMALLEST_TILE / side), _LARGEST_TILE / side)
    method = Image.Resampling.NEAREST if factor >= 1 else Image.Resampling.BILINEAR
    return tile.resize((math.ceil(tile.width * factor), math.ceil(tile.height * factor)), method)


def _arranged(
    tiles: Sequence[tuple[Image.Image, Sequence[str]]], legend: Mapping[int, str]
) -> Image.Image:
    font = ImageFont.load_default(_FONT_SIZE)
    width = max(_SMALLEST_TILE, *(tile.width for tile, _ in tiles))
    height = max(tile.height for tile, _ in tiles) + _LINE * max(len(lines) for _, lines in tiles)
    columns = min(math.ceil(math.sqrt(len(tiles) * 1.5 * height / width)), len(tiles))
    legend_top = _GAP + math.ceil(len(tiles) / columns) * (height + _GAP)
    bottom = legend_top + (math.ceil(len(legend) / columns) * _LINE + _GAP) * bool(legend)
    sheet = Image.new("RGB", (_GAP + columns * (width + _GAP), bottom), "white")
    draw = ImageDraw.Draw(sheet)

    def write(x: int, y: int, text: str, room: int) -> None:
        while font.getlength(text) > room:
            text = text.removesuffix("...")[:-1] + "..."
        draw.text((x, y + 1), text, "black", font)

    for place, (tile, lines) in enumerate(tiles):
        x, y = _GAP + place % columns * (width + _GAP), _GAP + place // columns * (height + _GAP)
        sheet.paste(tile, (x, y))
        for number, line in enumerate(lines):
            write(x, y + tile.height + number * _LINE, line, width)
    for place, (label, name) in enumerate(legend.items()):
        x, y = _GAP + place % columns * (width + _GAP), legend_top + place // columns * _LINE
        draw.rectangle((x, y + 2, x + _FONT_SIZE, y + 2 + _FONT_SIZE), _colour(label))
        write(x + _LINE + 2, y, name, width - _LINE - 2)
    return sheet
