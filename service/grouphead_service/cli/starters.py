"""The files that `grouphead init` writes: a job, its code, and a little data to try it on."""

import io
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

Files = dict[str, bytes]

SCHEMA = "job.schema.json"

# In the repository this is a link to configs/digits. A wheel holds the files themselves.
_DIGITS = Path(__file__).parents[1] / "starter"
_TEMPLATES = Path(__file__).parents[1] / "templates"

_SHAPES = {"circle": 48, "square": 4, "triangle": 3}
"""The number of corners of each."""

_SIDE, _PICTURES, _CHARACTERS = 96, 120, 40_000


def _digits() -> Files:
    names = ("job.yaml", "swish.py", "data/README.md", "data/train.npz", "data/test.npz")
    files = {name: (_DIGITS / name).read_bytes() for name in names}
    files["job.yaml"] = files["job.yaml"].replace(f"../{SCHEMA}".encode(), SCHEMA.encode())
    return files


def _classify() -> Files:
    files = _template("classify", "job.yaml")
    for number, (picture, _, shape) in enumerate(_drawings()):
        files[f"photos/{shape}/{number:03}.png"] = _png(picture)
    return files


def _segment() -> Files:
    files = _template("segment", "job.yaml", "unet.py")
    for number, (picture, mask, _) in enumerate(_drawings()):
        files[f"images/{number:03}.png"], files[f"masks/{number:03}.png"] = (
            _png(picture),
            _png(mask),
        )
    return files


def _language() -> Files:
    """The text is from Python's own help, which every installation has."""
    from pydoc_data.topics import topics

    text = "\n".join(topics.values())[:_CHARACTERS].rpartition("\n\n")[0]
    return _template("language", "job.yaml") | {"text.txt": f"{text}\n".encode()}


STARTERS: dict[str, tuple[Callable[[], Files], str]] = {
    "digits": (_digits, "a Python layer and data"),
    "classify": (_classify, "some drawn pictures to try it on"),
    "segment": (_segment, "a U-Net and some drawn pictures to try it on"),
    "language": (_language, "a text to try it on"),
}
"""Each template's files, and what comes with its job."""


def _template(name: str, *files: str) -> Files:
    return {file: (_TEMPLATES / name / file).read_bytes() for file in files}


def _drawings() -> Iterator[tuple["Image", "Image", str]]:
    """Pictures of one bright shape on dark noise, each with its mask and the shape's name."""
    from PIL import Image, ImageDraw

    rng, size = random.Random(0), (_SIDE, _SIDE)
    for number in range(_PICTURES):
        label = number % len(_SHAPES)
        shape, corners = list(_SHAPES.items())[label]
        noise = Image.frombytes("RGB", (8, 8), rng.randbytes(8 * 8 * 3)).point(lambda v: v // 2)
        picture, mask = noise.resize(size, Image.Resampling.BICUBIC), Image.new("P", size)
        mask.putpalette([0, 0, 0, 230, 159, 0, 86, 180, 233, 0, 158, 115])
        radius = math.floor(rng.uniform(0.2, 0.33) * _SIDE)
        x, y = (rng.randint(_SIDE // 3, 2 * _SIDE // 3) for _ in range(2))
        outline, turn = ((x, y, radius), corners), rng.uniform(0, 360)
        colour = tuple(rng.randint(140, 255) for _ in range(3))
        ImageDraw.Draw(picture).regular_polygon(*outline, rotation=turn, fill=colour)
        ImageDraw.Draw(mask).regular_polygon(*outline, rotation=turn, fill=label + 1)
        yield picture, mask, shape


def _png(picture: "Image") -> bytes:
    content = io.BytesIO()
    picture.save(content, "PNG")
    return content.getvalue()
