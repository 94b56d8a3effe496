"""Decodes image files to bytes of channels x height x width, as Caffe's OpenCV would.

The pixels stay interleaved in memory: see `resizing`.
"""

import functools
import importlib.util
import io
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

from grouphead.data.image_metadata import may_be_turned, turn_of, without_metadata
from grouphead.data.notes import Notes
from grouphead.data.sources.base import DamagedImageError, SkippedFile
from grouphead.errors import InputError, Location
from grouphead.spec.file_sets import find_files
from grouphead.spec.files import HEIC_SUFFIXES, IMAGE_SUFFIXES, StrPath, open_file

MAX_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 2**29

_UNREAD_SUFFIXES = frozenset(
    ".arw .cr2 .cr3 .dcm .dng .exr .hdr .ico .jxl .nef .orf .psd .raf .rw2 .svg .tga".split()  # noqa: SIM905
)

# Pillow knows more formats, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
_OPENCV_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP")
_AS_STORED = {"exif", "transparency"}
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_INSTALL_HEIC = "install Grouphead's heic extra"
_CHANNELS = {"Gray": 1, "YCbCr": 3, "RGB": 3}
_END_OF_IMAGE = b"\xff\xd9"
_TOO_LARGE = f"has over the limit of {MAX_PIXELS:,} pixels; make it smaller"

_CHANGED = (
    "has been changed or replaced since the data was opened, so the run cannot be repeated; leave "
    "the data alone during a run"
)
# libjpeg's warnings after which it makes pixels up.
_LOST_PIXELS = re.compile("premature end of data|bad Huffman code|instead of RST")
_CORRUPT = "has corrupt JPEG data, so a part of it may be grey or garbled; replace or remove it"

_HEADER_BYTES = 2**13
_PHOTOMETRIC = 262
_NEARLY_BLACK = 16
_DARK = (
    "has 16 or more bits but only values below 4,096, so in 8 bits it is black or nearly so; "
    "scale it to the full range, save it with 8 bits, or store the values in npz or HDF5"
)
_ALPHA_ONLY = (
    "has its picture in the alpha channel alone, which is dropped, so it is read as black or as "
    "one colour; draw it on a background"
)
_FLAT_PALETTE = (
    "has a palette in which all its values have one colour, so it is read as black or as that "
    "colour; save the values as a grey image"
)
_FEW_LEVELS = (
    "is a PGM of 4 to 7 bits, whose values are kept as they are, so a photo is dark; unless it is "
    "a label map, save it with a maximum of 255"
)
_RESCALED = (
    "is a PGM whose maximum is over 255, so its values are rescaled to 8 bits; if it is a label "
    "map, store it in npz or HDF5"
)

Doubt = Callable[[str], None]
"""Is told why an image may not be read as its owner expects, in words that go on from its name."""


def _no_matter(doubt: str) -> None:
    pass


class BadImageError(Exception):
    """The message goes on from the image's name."""


class NoDecoderError(BadImageError):
    """The file may be sound."""


def read_image(
    path: StrPath,
    *,
    is_color: bool | None = True,
    channel_order: str = "bgr",
    where: Location | None = None,
    notes: Notes | None = None,
    unchanged_since: int | None = None,
    as_caffe: bool = False,
) -> NDArray[np.uint8]:
    """`notes` gets any doubts. `unchanged_since` is a time in nanoseconds."""
    doubt = functools.partial(notes.about_image, f'"{path}"') if notes else _no_matter
    content = read_encoded_file(path, where, doubt, unchanged_since)
    try:
        decode = decode_as_caffe if as_caffe else decode_image
        return decode(content, is_color, channel_order, doubt)
    except NoDecoderError as error:
        raise InputError(f'"{path}" {error}', where) from None
    except BadImageError as error:
        raise DamagedImageError(f'"{path}" {error}', where) from None


def read_encoded_file(
    path: StrPath,
    where: Location | None = None,
    doubt: Doubt = _no_matter,
    unchanged_since: int | None = None,
) -> bytes:
    with open_file(path, where) as file:
        status = os.fstat(file.fileno())
        if unchanged_since is not None and has_changed(status, unchanged_since):
            doubt(_CHANGED)
        if (size := status.st_size) > MAX_IMAGE_BYTES:
            raise DamagedImageError(
                f'"{path}" is over the limit of {MAX_IMAGE_BYTES >> 20} MiB for an image', where
            )
        return file.read(size)


def stored_turn(path: Path) -> Image.Transpose | None:
    """By which `read_image` sets this image upright."""
    with open_file(path) as file, suppress(Exception):
        # To look for EXIF in a PNG, Pillow would decode all of it.
        if b"exif" in file.read(_HEADER_BYTES).lower():
            with Image.open(file, formats=_FORMATS) as image:
                return turn_of(image)
    return None


def has_changed(status: os.stat_result, since: int) -> bool:
    """A copy may keep its old mtime, but not its ctime. A server's clock may be ahead of ours."""
    return since < status.st_ctime_ns <= time.time_ns()


def decode_image(
    content: bytes, is_color: bool | None, channel_order: str, doubt: Doubt = _no_matter
) -> NDArray[np.uint8]:
    """Upright, and without any alpha. Where `is_color` is None, a grey image has one channel."""
    order, is_corrupt = channel_order.upper(), False
    if shape := plain_jpeg_shape(content):
        # This is Pillow's decoder too, but here it fills an array directly. It refuses a file with
        # any blemish, and Pillow then decides whether that is damage.
        try:
            has_colour = shape[0] == 3 if is_color is None else is_color
            decoded = simplejpeg.decode_jpeg(content, order if has_colour else "GRAY")
            return np.asarray(decoded).transpose(2, 0, 1)
        except ValueError as error:
            # A download that was cut short may have been given its full length in advance.
            is_unfilled = "end of JPEG file" in str(error) and content.endswith(bytes(64))
            is_corrupt = is_unfilled or bool(_LOST_PIXELS.search(str(error)))
    try:
        pixels = _decode(content, b"", is_color, order, doubt)
    except BadImageError:
        bare, exif = without_metadata(content)
        bare += _END_OF_IMAGE * _lacks_only_its_end(bare)
        if bare == content:
            raise
        pixels = _decode(bare, exif, is_color, order, doubt)
    if is_corrupt:
        doubt(_CORRUPT)
    return pixels


def decode_as_caffe(
    content: bytes, is_color: bool | None, channel_order: str, doubt: Doubt = _no_matter
) -> NDArray[np.uint8]:
    """For Caffe's data layers. Where `is_color` is None the image is as stored: it keeps its
    alpha, and is not turned. Grey levels that are made from colours are OpenCV's."""
    if difference := _difference_from_caffe(content, is_color):
        doubt(difference)
    if is_color or plain_jpeg_shape(content) or not _needs_opencv(content, is_color):
        return decode_image(content, is_color, channel_order, doubt)
    import cv2

    flag = cv2.IMREAD_UNCHANGED if is_color is None else cv2.IMREAD_GRAYSCALE
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flag)
    if pixels is None or pixels.dtype != np.uint8:
        return decode_image(content, is_color, channel_order, doubt)
    if pixels.max() < _NEARLY_BLACK or pixels.min() == pixels.max():
        # Only Pillow can tell whether the picture was in what has been dropped.
        decode_image(content, is_color, channel_order, doubt)
    return np.atleast_3d(np.asarray(pixels, np.uint8)).transpose(2, 0, 1)


def _difference_from_caffe(content: bytes, is_color: bool | None) -> str | None:
    """Caffe's OpenCV is older than ours, and reads these few kinds otherwise."""
    if is_color is None and content.startswith(b"BM") and content[28:30] == b"\x20\0":
        return "is a 32-bit BMP, whose fourth channel Caffe always keeps; set force_color"
    may_turn = is_color is not None and content.startswith(b"\x89PNG") and b"eXIf" in content
    if may_turn or content.startswith((b"II*\0", b"MM\0*")):
        # `decode_image` meets any error again, and words it.
        with suppress(Exception), Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if may_turn and turn_of(image) is not None:
                return "is turned upright by its EXIF orientation, which Caffe ignores in a PNG"
            if not may_turn and image.mode == "RGBA":
                return "is a TIFF with alpha, by which Caffe would multiply its colours"
    return None


def _needs_opencv(content: bytes, is_color: bool | None) -> bool:
    """Whether `decode_image` would give other pixels. It reads little more than the header."""
    try:
        with Image.open(io.BytesIO(content), formats=_OPENCV_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                return False
            if is_color is None:
                return image.mode not in ("L", "RGB") or bool(image.info.keys() & _AS_STORED)
            return Image.getmodebase(image.mode) != "L" and image.format != "JPEG"
    except Exception:  # `decode_image` meets the same error, and words it.
        return False


def plain_jpeg_shape(content: bytes) -> tuple[int, int, int] | None:
    """From the header of an upright colour or grey JPEG within our limit. For any other, None."""
    if not content.startswith(b"\xff\xd8\xff"):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
    except (KeyError, ValueError):
        return None
    if colours not in _CHANNELS or height * width > MAX_PIXELS:
        return None
    if may_be_turned(content):
        try:
            with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
                if turn_of(image) is not None:
                    return None
        except Exception:  # The slower way meets the same error, and words it.
            return None
    return _CHANNELS[colours], height, width


def whole_jpeg_shape(content: bytes) -> tuple[int, int, int] | None:
    """As `plain_jpeg_shape`, for nvJPEG, which may fill in what a truncated file lacks, or take
    RGB for YCbCr."""
    shape = plain_jpeg_shape(content) if content.rstrip(b"\0").endswith(_END_OF_IMAGE) else None
    return shape if shape and simplejpeg.decode_jpeg_header(content)[2] != "RGB" else None


def find_images(folder: Path, where: Location | None = None) -> Iterator[Path]:
    """The images in a folder and those within it, by name. It warns of any that are not read."""
    notes = Notes()
    for path in find_files(folder, where):
        if (unread := why_unread(path)) is None:
            if path.name.encode(errors="replace").decode() == path.name:
                yield path
            else:
                notes.about_image(repr(str(path)), "is left out: its name is not UTF-8; rename it")
        elif unread.is_image:
            notes.about_image(f'"{path}"', f"is left out: {unread.reason}")
        elif _starts_as_image(path):
            notes.about_image(f'"{path}"', f"is left out: {unread.reason}; add .jpg or .png")


def _starts_as_image(path: Path) -> bool:
    with suppress(InputError, OSError), open_file(path) as stream:
        return stream.read(4).startswith((b"\xff\xd8\xff", b"\x89PNG"))
    return False


def why_unread(path: Path) -> SkippedFile | None:
    """None for a file whose name says that it is an image which can be decoded."""
    suffix = path.suffix.lower()
    if suffix in HEIC_SUFFIXES and not _has_heic():
        return SkippedFile(str(path), f"HEIC images are not read; {_INSTALL_HEIC}", True)
    if suffix in IMAGE_SUFFIXES:
        return None
    if suffix in _UNREAD_SUFFIXES:
        return SkippedFile(str(path), f"{suffix} images are not read; convert them", True)
    if path.is_symlink() and not os.path.exists(path):  # noqa: PTH110
        return SkippedFile(str(path), f'a link to "{path.readlink()}", which does not exist', True)
    return SkippedFile(str(path), "not named as an image", False)


def _lacks_only_its_end(content: bytes) -> bool:
    """Whether it is a JPEG with all its pixels, but not the marker that should follow them."""
    if content.endswith(_END_OF_IMAGE) or not plain_jpeg_shape(content):
        return False
    try:
        simplejpeg.decode_jpeg(content + _END_OF_IMAGE, "GRAY")
    except ValueError:
        return False
    return True


@functools.cache
def _has_heic() -> bool:
    return importlib.util.find_spec("pillow_heif") is not None


def _open(content: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError:
        if content[4:8] != b"ftyp" or content[8:12] not in _HEIC_BRANDS:
            raise
    if not _has_heic():
        raise NoDecoderError(f"is a HEIC image; {_INSTALL_HEIC}, or convert it")
    from pillow_heif import HeifImageFile

    image: Image.Image = HeifImageFile(io.BytesIO(content))
    return image


def _decode(
    content: bytes, exif: bytes, is_color: bool | None, order: str, doubt: Doubt
) -> NDArray[np.uint8]:
    """By Pillow. `exif` is what has been taken out of `content`, if anything has."""
    with decoding(content) as image:
        if exif:
            image.info["exif"] = exif
        return _pixels(image, is_color, order, doubt).transpose(2, 0, 1)


@contextmanager
def decoding(content: bytes) -> Iterator[Image.Image]:
    """Any failure of Pillow's becomes a BadImageError."""
    try:
        with _open(content) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadImageError(_TOO_LARGE)
            yield image
    except (BadImageError, MemoryError):
        raise
    except UnidentifiedImageError:
        kinds = "JPEG, PNG, BMP, GIF, PPM, TIFF, WebP, AVIF, JPEG 2000 or HEIC"
        cause = f"is not a {kinds} image" if content else "is empty"
        raise BadImageError(f"{cause}; convert or remove it") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadImageError(_TOO_LARGE) from None
    except Exception as error:  # Pillow's decoders raise errors of almost every built-in kind.
        detail = " ".join(str(error).split())
        raise BadImageError(f"is truncated or damaged: {detail}; replace or remove it") from None


def _pixels(
    image: Image.Image, is_color: bool | None, order: str, doubt: Doubt
) -> NDArray[np.uint8]:
    """Height x width x channels."""
    if is_color is None:
        is_color = Image.getmodebase(image.mode) != "L"
    if not is_color:
        # A JPEG stores its grey as a plane of its own.
        image.draft("L", None)
    if image.format == "PPM":
        keep_levels(image, doubt)
    # The tiles are gone once the image is loaded.
    packing = str([tile.args for tile in getattr(image, "tile", ())[:1]])
    # Pillow inverts such a TIFF only if it has 8 bits or fewer.
    is_white_zero = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == 0
    image.load()
    if (turn := turn_of(image)) is not None:
        image = image.transpose(turn)
    if image.mode.startswith(("I", "F")):
        grey = _high_bytes(np.asarray(image), 12 if "I;12" in packing else 16, doubt)
        grey = 255 - grey if is_white_zero else grey
        return np.dstack([grey] * (3 if is_color else 1))
    transparency = image.info.pop("transparency", None)
    mode, wanted = ("RGB", order) if is_color else ("L", "L")
    converted = image if image.mode == mode else image.convert(mode)
    packed = np.frombuffer(bytearray(converted.tobytes("raw", wanted)), np.uint8)
    pixels = packed.reshape(converted.height, converted.width, -1)
    # Of 16-bit colour, Pillow has kept only the high bytes.
    if any(f";16{end}" in packing for end in "BLN") and pixels.max() < _NEARLY_BLACK:
        doubt(_DARK)
    elif image.getbands()[-1] == "A":
        is_blank = pixels.max() < _NEARLY_BLACK or _is_flat(converted)
        if is_blank and not _is_flat(image.getchannel("A")):
            doubt(_ALPHA_ONLY)
    elif image.mode == "P" and _is_flat(converted) and not _is_flat(image):
        doubt(_FLAT_PALETTE if transparency is None else _ALPHA_ONLY)
    return pixels


def _is_flat(image: Image.Image) -> bool:
    return image.getcolors(1) is not None


def keep_levels(image: Image.Image, doubt: Doubt) -> None:
    """Pillow stretches a PGM's values to the full range. A label map must keep its numbers."""
    assert isinstance(image, ImageFile.ImageFile)
    (tile,) = image.tile
    if image.mode not in ("L", "I") or tile.codec_name == "raw":
        return
    assert isinstance(tile.args, tuple)
    most = tile.args[-1]
    is_whole_bits = most & (most + 1) == 0
    if most > 255:
        if not is_whole_bits:
            doubt(_RESCALED)
        return
    if is_whole_bits and 15 <= most < 255:
        doubt(_FEW_LEVELS)
    is_text = tile.codec_name == "ppm_plain"
    image.tile = [
        tile._replace(args=("L", 255)) if is_text else tile._replace(codec_name="raw", args="L")
    ]


def _high_bytes(values: NDArray[np.number], bits: int, doubt: Doubt) -> NDArray[np.uint8]:
    if values.dtype.kind == "f" or values.min() < 0 or (most := int(values.max())) >= 2**16:
        raise BadImageError(
            "has 32-bit or signed values, whose range is unknown; save it with 8 or 16 bits, "
            "or store the values in npz or HDF5"
        )
    if bits == 16 and 0 < most < _NEARLY_BLACK * 256:
        doubt(_DARK)
    return np.asarray(values // 2 ** (bits - 8), np.uint8)
