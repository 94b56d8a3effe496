"""An image with sound pixels is read, and one that is not what its owner thinks is named."""

import io
import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from grouphead.data import images
from grouphead.data.images import decode_image, find_images, read_image
from grouphead.pycaffe.io.images import load_image
from tests.data.files import datum, encoded, opened, pixels, take, write_lmdb
from tests.spec.refusals import assert_survives_mutation, refusal

RGB = pixels(16, 24, 3)
GREY = RGB[..., 0]


def exif(*entries):
    """Each entry is a tag, a type, a count and four bytes."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + table + bytes(4)


TURN = (274, 3, 1, b"\x06")
ODD_ENTRIES = {
    "text for a fraction": (282, 2, 3, b"72"),
    "a number for text": (271, 3, 1, b"\x01"),
    "a pointer to nowhere": (34665, 4, 1, b"\xff\xff\xff\x7f"),
    "text for a pointer": (34853, 2, 3, b"ab"),
    "a value past the end": (305, 2, 9999, b"\x10"),
    "an unknown type": (306, 99, 1, b""),
}


def segment(marker, content):
    return bytes([0xFF, marker]) + struct.pack(">H", len(content) + 2) + content


def chunk(kind, content, crc=None):
    crc = zlib.crc32(kind + content) if crc is None else crc
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", crc)


def heic(rgb, **options):
    content = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(rgb)).save(content, quality=-1, chroma=444, **options)
    return content.getvalue()


def decoded(content):
    doubts = []
    return decode_image(content, True, "rgb", doubts.append).transpose(1, 2, 0), doubts


def by_opencv(content):
    return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("oddity", ODD_ENTRIES)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_set_upright_whatever_else_its_exif_holds(kind, oddity):
    got, doubts = decoded(encoded(RGB, kind, exif=exif(TURN, ODD_ENTRIES[oddity])))
    np.testing.assert_array_equal(got, np.rot90(by_opencv(encoded(RGB, kind)), -1))
    assert not doubts


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize(
    "added",
    [
        segment(0xE1, b"Exif\0\0no TIFF header"),
        segment(0xE1, exif((274, 2, 3, b"up"))),
        segment(0xE1, exif((274, 3, 1, b"\x09"))),
        segment(0xE2, b"MPF\0II*\0\xff"),
        segment(0xE2, b"ICC_PROFILE\0"),
        segment(0xE0, b"JFIF"),
        segment(0xED, b"Photoshop 3.0\08BIM\x03\xed\0\0\0\0\0\x01a"),
        segment(0xEE, b"Adobe"),
    ],
    ids=range(8),
)
def test_a_jpeg_with_a_flawed_segment_is_read(added):
    plain = encoded(RGB, "JPEG")
    np.testing.assert_array_equal(decoded(plain[:2] + added + plain[2:])[0], by_opencv(plain))


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    "added",
    [
        chunk(b"tEXt", b"a\0b", crc=1),
        chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(2**21))),
        chunk(b"iCCP", b"a\0\x07abc"),
        chunk(b"pHYs", b"ab"),
        chunk(b"eXIf", b"no TIFF header"),
        chunk(b"tEXt", b"Raw profile type exif\0\nexif\n4\nnot hex"),
    ],
    ids=range(6),
)
def test_a_png_with_a_flawed_chunk_is_read(added, is_last):
    plain, at = encoded(RGB), -12 if is_last else 33
    content = plain[:at] + added + plain[at:]
    np.testing.assert_array_equal(decoded(content)[0], RGB)
    np.testing.assert_array_equal(np.rint(load_image(io.BytesIO(content)) * 255), RGB)


def tiff(*added, bits=8, data=bytes(range(8))):
    """Two rows of four. Each entry is a tag, a type, a count and a value."""
    tags = {256: 4, 257: 2, 258: bits, 259: 1, 262: 1, 273: 8, 277: 1, 278: 2, 279: len(data)}
    entries = sorted([*((tag, 3, 1, value) for tag, value in tags.items()), *added])
    table = struct.pack("<H", len(entries)) + b"".join(struct.pack("<HHII", *e) for e in entries)
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + table + bytes(4)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize(
    "added",
    [
        [(282, 2, 3, 0x3237), (283, 2, 3, 0x3237), (296, 3, 1, 3)],
        [(700, 3, 1, 5)],
        [(34665, 4, 1, 9999)],
    ],
    ids=["resolution", "XMP", "EXIF"],
)
def test_a_tiff_with_a_flawed_tag_is_read_upright(added):
    got, _ = decoded(tiff((274, 3, 1, 3), *added))
    assert got[..., 0].tolist() == [[7, 6, 5, 4], [3, 2, 1, 0]]


def test_a_tiff_of_12_bits_has_the_full_range():
    got, doubts = decoded(tiff(bits=12, data=b"\xff\xf8\x00" * 4))
    assert (got[0, :, 0].tolist(), doubts) == ([255, 128, 255, 128], [])


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_none_of_its_pixels(progressive):
    whole = encoded(RGB, "JPEG", progressive=progressive)
    got, doubts = decoded(whole[:-2])
    np.testing.assert_array_equal(got, by_opencv(whole))
    assert not doubts
    with pytest.raises(images.BadImageError, match="truncated"):
        decoded(whole[:-9])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_each_orientation_is_applied_once(kind, orientation):
    tags = Image.Exif()
    tags[274] = orientation
    want = [RGB, RGB[:, ::-1], RGB[::-1, ::-1], RGB[::-1]][(orientation - 1) % 4]
    if orientation > 4:
        want = [RGB, RGB[::-1], RGB[::-1, ::-1], RGB[:, ::-1]][orientation - 5].swapaxes(0, 1)
    np.testing.assert_array_equal(decoded(encoded(RGB, kind, exif=tags))[0], want)


@pytest.mark.parametrize("is_spoilt", [False, True])
@pytest.mark.parametrize("kind", ["AVIF", "HEIC"])
def test_avif_and_heic_are_read_upright(kind, is_spoilt):
    tags = exif(TURN, (271, 2, 3, b"ab"))
    if kind == "HEIC":
        content, stored = heic(RGB, exif=tags), pillow_heif.open_heif(heic(RGB))
    else:
        content, stored = encoded(RGB, kind, exif=tags), Image.open(io.BytesIO(encoded(RGB, kind)))
    if is_spoilt:
        assert b"II*\0" in content or b"MM\0*" in content
        content = content.replace(b"II*\0", b"????").replace(b"MM\0*", b"????")
    np.testing.assert_array_equal(decoded(content)[0], np.rot90(stored, -1))


@pytest.mark.parametrize(
    "content",
    [heic(RGB), encoded(RGB, "AVIF"), tiff(), b"P5 2 1 3\n\1\2"],
    ids=["HEIC", "AVIF", "TIFF", "PGM"],
)
@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_damaged_files_of_these_kinds_are_read_or_refused(tmp_path, content):
    assert_survives_mutation(read_image, tmp_path / "image", content, 40)


def test_heic_is_named_where_its_extra_is_missing(tmp_path, monkeypatch, caplog):
    (tmp_path / "a").mkdir()
    files = {"1.avif": encoded(RGB, "AVIF"), "2.HEIC": heic(RGB)}
    for name, content in files.items():
        (tmp_path / "a" / name).write_bytes(content)
    assert len(take(opened("image_folder", tmp_path))["data"]) == 2

    monkeypatch.setattr(images, "_has_heic", lambda: False)
    reason = "HEIC images are not read; install Grouphead's heic extra"
    assert opened("image_folder", tmp_path).skipped == [(f"{tmp_path}/a/2.HEIC", reason, True)]
    assert list(find_images(tmp_path)) == [tmp_path / "a/1.avif"]
    assert f'2.HEIC" is left out: {reason}' in caplog.text
    # Phones name some of them as JPEGs. That is no damage, since another host may read them.
    (tmp_path / "a/2.HEIC").rename(tmp_path / "a/2.jpg")
    assert "heic extra" in refusal(take, opened("image_folder", tmp_path, on_damage="skip"))


def pgm(values, most, as_text=False):
    body = values.astype("u1" if most < 256 else ">u2").tobytes()
    body = " ".join(map(str, values.flat)).encode() if as_text else body
    return b"P%d %d %d %d\n" % (2 if as_text else 5, *values.shape[::-1], most) + body


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("most", [1, 3, 20, 255])
def test_a_pgm_label_map_keeps_its_numbers(most, as_text):
    labels = GREY.astype(int) % (most + 1)
    got, doubts = decoded(pgm(labels, most, as_text))
    np.testing.assert_array_equal(got[..., 0], labels)
    assert not doubts


def with_palette(colours, **options):
    image = Image.fromarray(GREY % 2)
    image.putpalette(colours)
    return encoded(image, **options)


def corrupt_jpeg():
    return encoded(RGB, "JPEG", quality=95)[:-150] + b"\xff\xd9"


DEEP = RGB.astype(np.uint16)
DOUBTFUL = {
    "grey labels": (encoded(DEEP[..., 0] % 21), "is black or nearly so"),
    "12 of 16 bits": (encoded(DEEP[..., 0] * 16, "TIFF"), "is black or nearly so"),
    "colour png": (cv2.imencode(".png", DEEP)[1].tobytes(), "is black or nearly so"),
    "colour tiff": (cv2.imencode(".tiff", DEEP)[1].tobytes(), "is black or nearly so"),
    "32 bits": (encoded(GREY.astype(np.int32), "TIFF"), "is black or nearly so"),
    "16-bit pgm": (pgm(GREY, 65535), "is black or nearly so"),
    "ink": (encoded(np.dstack([RGB // 99, GREY])), "alpha channel alone"),
    "white ink": (encoded(np.dstack([GREY | 255, GREY])), "alpha channel alone"),
    "palette ink": (with_palette([0] * 6, transparency=0), "alpha channel alone"),
    "no palette": (with_palette([0] * 6), "all its values have one colour"),
    "6-bit pgm": (pgm(GREY // 4, 63), "values are kept as they are"),
    "300 labels": (pgm(GREY, 300), "values are rescaled"),
    "unfilled": (encoded(RGB, "JPEG")[:-150] + bytes(999), "has corrupt JPEG data"),
    "corrupt": (corrupt_jpeg(), "has corrupt JPEG data"),
}
SOUND = {
    "black": encoded(RGB * 0),
    "black in 16 bits": encoded(DEEP[..., 0] * 0),
    "black and opaque": encoded(np.dstack([RGB * 0, GREY | 255])),
    "16 bits": encoded(DEEP[..., 0] * 257),
    "16-bit colour": cv2.imencode(".png", DEEP * 257)[1].tobytes(),
    "10-bit pgm": pgm(DEEP[..., 0] * 4, 1023),
    "a cut-out": encoded(np.dstack([RGB, GREY])),
    "labels": encoded(GREY % 3),
    "a palette": with_palette([0, 0, 0, 9, 9, 9], transparency=0),
    "padded": encoded(RGB, "JPEG") + bytes(999),
    "stray bytes": encoded(RGB, "JPEG").replace(b"\xff\xda", b"ab\xff\xda"),
}


@pytest.mark.parametrize("kind", DOUBTFUL)
def test_an_image_that_loses_its_picture_raises_a_doubt(kind):
    content, cause = DOUBTFUL[kind]
    assert any(cause in doubt for doubt in decoded(content)[1])


@pytest.mark.parametrize("kind", SOUND)
def test_a_sound_image_raises_none(kind):
    assert decoded(SOUND[kind])[1] == []


@pytest.mark.parametrize("kind", ["image_folder", "lmdb"])
def test_each_kind_of_doubt_is_said_once_and_names_a_sample(tmp_path, caplog, kind):
    files = [SOUND["black"], *[DOUBTFUL[name][0] for name in ("ink", "ink", "32 bits")]]
    (tmp_path / "a").mkdir()
    for index, content in enumerate(files):
        (tmp_path / f"a/{index}.png").write_bytes(content)
    write_lmdb(tmp_path / ".db", map(datum, files))
    source = opened(kind, tmp_path / ".db" if kind == "lmdb" else tmp_path, is_color=True)
    take(source, [0, 1, 2, 3] * 2)
    ink, dark = caplog.messages
    assert ("index 1" if kind == "lmdb" else "1.png") in ink
    assert "alpha channel" in ink
    assert "black or nearly so" in dark


@pytest.mark.parametrize("dtype", ["u1", "<u2"])
def test_a_tiff_in_which_zero_is_white(dtype):
    values = GREY.astype(dtype) * (np.iinfo(dtype).max // 255)
    black, white = (struct.pack("<HHII", 262, 3, 1, each) for each in (1, 0))
    Image.fromarray(values).save(file := io.BytesIO(), "TIFF")
    got = decode_image(file.getvalue().replace(black, white), False, "bgr")
    np.testing.assert_array_equal(got[0], 255 - GREY)


def test_images_that_their_names_leave_out_are_noted(tmp_path, caplog):
    for name in ("a.png", "bare", "caf\udce9.png"):
        Image.new("L", (2, 2)).save(tmp_path / name, "PNG")
    (tmp_path / "README").write_text("Photos")
    assert list(find_images(tmp_path)) == [tmp_path / "a.png"]
    bare, misspelt = caplog.messages
    assert 'bare" is left out: not named as an image' in bare
    assert "its name is not UTF-8" in misspelt
