import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from grouphead.data.images import decode_image, read_image
from tests.data.files import encoded, opened, pixels, take
from tests.spec.refusals import assert_survives_mutation, refusal

RGB = pixels(6, 9, 3)
TURNED = Image.Exif()
TURNED[0x0112] = 6

KINDS = {
    "png": encoded(RGB),
    "jpeg": encoded(RGB, "JPEG"),
    "turned jpeg": encoded(RGB, "JPEG", exif=TURNED),
    "bmp": encoded(RGB, "BMP"),
    "tiff": encoded(RGB, "TIFF"),
    "webp": encoded(RGB, "WEBP", lossless=True),
    "grey": encoded(RGB[..., 0]),
    "grey with alpha": encoded(RGB[..., :2]),
    "16 bits": encoded(RGB[..., 0].astype(np.uint16) * 257),
    "1 bit": encoded(RGB[..., 0] > 99),
    "alpha": encoded(pixels(6, 9, 4)),
    "palette": encoded(Image.fromarray(RGB).quantize(16)),
    "palette with alpha": encoded(Image.fromarray(RGB).quantize(16), transparency=bytes(range(16))),
    "cmyk": encoded(Image.fromarray(RGB).convert("CMYK"), "JPEG"),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_color", [True, False])
def test_every_kind_of_image_reads_as_in_opencv(tmp_path, kind, is_color):
    (tmp_path / "image").write_bytes(KINDS[kind])
    got = read_image(tmp_path / "image", is_color=is_color)
    want = np.atleast_3d(cv2.imread(tmp_path / "image", int(is_color))).transpose(2, 0, 1)
    assert (got.dtype, got.shape) == (np.uint8, want.shape)
    # The two round differently where they mix channels.
    np.testing.assert_allclose(got, want, rtol=0, atol=(not is_color) + (kind == "cmyk"))


JPEGS = {
    f"{name}, {size}": encoded(Image.fromarray(pixels(*size, 3)).convert(mode), "JPEG", **options)
    for size in ((1, 1), (17, 33))
    for name, (mode, options) in {
        "4:4:4": ("RGB", {"subsampling": 0}),
        "4:2:2": ("RGB", {"subsampling": 1}),
        "progressive": ("RGB", {"progressive": True}),
        "stored as RGB": ("RGB", {"keep_rgb": True}),
        "grey": ("L", {}),
        "with EXIF": ("RGB", {"exif": Image.Exif().tobytes()}),
        "turned by XMP": ("RGB", {"xmp": b'<x tiff:Orientation="8"/>'}),
    }.items()
}
JPEGS["with stray bytes"] = KINDS["jpeg"].replace(b"\xff\xda", b"ab\xff\xda")


@pytest.mark.parametrize("kind", JPEGS)
def test_every_kind_of_jpeg_has_pillows_pixels(kind):
    want = ImageOps.exif_transpose(Image.open(io.BytesIO(JPEGS[kind])))
    got = decode_image(JPEGS[kind], None, "rgb").transpose(1, 2, 0)
    np.testing.assert_array_equal(got, np.atleast_3d(want), strict=True)
    got = decode_image(JPEGS[kind], True, "bgr").transpose(1, 2, 0)
    np.testing.assert_array_equal(got[..., ::-1], want.convert("RGB"))


def huge_png(side):
    header = b"IHDR" + struct.pack(">II", side, side) + KINDS["png"][24:29]
    return KINDS["png"][:12] + header + struct.pack(">I", zlib.crc32(header)) + KINDS["png"][33:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<html>", "is not a JPEG, PNG"),
        (KINDS["png"][:90], "is truncated or damaged"),
        (JPEGS["4:4:4, (17, 33)"][:-99], "is truncated or damaged"),
        (KINDS["jpeg"].replace(b"\x08\0\x06\0\x09", b"\x08" + b"\x23" * 4), "has over the limit"),
        (huge_png(9000), "has over the limit of 80,000,000 pixels"),
        (huge_png(10000), "has over the limit of 80,000,000 pixels"),
        (huge_png(10**6), "has over the limit of 80,000,000 pixels"),
        (encoded(np.ones((2, 2), np.float32), "TIFF"), "has 32-bit or signed values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named(tmp_path, content, message):
    (tmp_path / "a.png").write_bytes(content)
    assert refusal(read_image, tmp_path / "a.png").startswith(f'"{tmp_path}/a.png" {message}')


@pytest.mark.parametrize("kind", ["png", "jpeg", "turned jpeg", "bmp"])
def test_damaged_images_are_read_or_refused(tmp_path, kind):
    assert_survives_mutation(read_image, tmp_path / "image", KINDS[kind], 150)


def write_images(folder, *names):
    """Each image is red by its index."""
    for index, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encoded(np.full((2, 2, 3), (index, 0, 200), np.uint8)))


def reds_and_labels(source):
    batch = take(source)
    return batch["data"][:, 2, 0, 0].tolist(), batch["label"].tolist()


@pytest.fixture
def listed(tmp_path):
    write_images(tmp_path, "set/a.png", "set/été 2.png")

    def listed(text, encoding="utf-8", name="list.txt", **settings):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return opened("image_list", tmp_path / name, **settings)

    return listed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "set/a.png 3\nset/été 2.png 1",
        "# two\r\n\r\n  set/a.png\t3 \r\n./set/été 2.png   1\r\n\r\n",
        'My images\nfile,label\nset\\a.png,3.0,\n"set\\été 2.png","1"\n,,\n',
        "set/a.png;3e0\n'set/été 2.png'; +1\n",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(listed, text, encoding):
    assert reds_and_labels(listed(text, encoding)) == ([0, 1], [3, 1])


def test_a_lists_paths_start_at_its_root_folder_or_a_folder_above_it(listed, tmp_path):
    assert len(listed("a.png 0", root_folder=str(tmp_path / "set"))) == 1
    assert len(listed("/a.png 0", root_folder=str(tmp_path / "set"))) == 1
    assert len(listed("set/a.png 0", name="set/list.txt")) == 1


def test_accents_may_be_composed_in_the_list_and_not_on_the_disk_or_the_reverse(listed, tmp_path):
    assert reds_and_labels(listed("set/e\u0301te\u0301 2.png 1")) == ([1], [1])
    (tmp_path / "set/a.png").rename(tmp_path / "set/a\u0300.png")
    assert reds_and_labels(listed("set\\\u00e0.png 3")) == ([0], [3])


def test_colours_are_bgr_unless_rgb_is_asked_for(listed):
    assert take(listed("set/a.png"))["data"][0, :, 0, 0].tolist() == [200, 0, 0]
    assert take(listed("set/a.png", channel_order="RGB"))["data"][0, :, 0, 0].tolist() == [
        0,
        0,
        200,
    ]
    assert listed("set/a.png", is_color=False).shapes == {"data": (1, 2, 2)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("set/a.png 0\n\nset/b.png 1", r'list.txt:3: file "\S+/b.png" does not exist'),
        ("set/a.png 0\nset/a.png cat", 'list.txt:2: this line has the label "cat", but line 1'),
        ("set/a.png\nset/a.png 0", "list.txt:1: this line does not end in a label, but line 2"),
        ("set/a.png 0 1", "list.txt:1: this line has several numbers"),
        ("set/a.png 1e9", "list.txt:1: label 1e9 is too large"),
        ("\n", "lists no images"),
        ("a" * 9000, "over the limit of 8,192 characters"),
    ],
    ids=range(7),
)
def test_a_bad_line_is_named(listed, text, message):
    with pytest.raises(ValueError, match=message):
        listed(text)


def test_a_bad_sample_names_its_file_line_and_index(listed, tmp_path):
    (tmp_path / "broken.png").write_bytes(KINDS["png"][:90])
    (tmp_path / "large.png").write_bytes(KINDS["png"])
    text = "\nset/a.png 0\nbroken.png 1\nlarge.png 2"
    source, at = listed(text), f'{tmp_path}/list.txt:%d: the sample at index %d: "{tmp_path}/'
    assert refusal(take, source, [1]).startswith(at % (3, 1) + 'broken.png" is truncated')
    assert refusal(take, source, [2]).startswith(at % (4, 2) + 'large.png" is 3 x 6 x 9, but')
    message = refusal(source.check_labels, "label", 2, None)
    assert message.startswith(at % (4, 2) + 'large.png" has label 2')
    for transform in ({"crop_size": 2}, {"resize": [2, 2]}):
        assert take(listed(text, transform=transform), [0, 2])["data"].shape == (2, 3, 2, 2)


def test_damaged_lists_are_read_or_refused(listed, tmp_path):
    content = "set/a.png 0\nset/été 2.png 1\n".encode()
    assert_survives_mutation(
        lambda path: take(opened("image_list", path)), tmp_path / "list.txt", content, 200
    )


def test_class_folders_count_in_order_of_name_and_stray_files_are_left_out(tmp_path):
    write_images(tmp_path, "cat/1.png", "cat/more/0.PNG", "dog/0.jpeg", "top.png", ".git/a.png")
    write_images(tmp_path, "__MACOSX/cat/1.png", "cat/._1.png", "cat/Thumbs.db", "dog/notes.txt")
    (tmp_path / "cat/more/up").symlink_to(tmp_path / "cat")
    assert reds_and_labels(opened("image_folder", tmp_path)) == ([0, 1, 2], [0, 0, 1])
    source = opened("image_folder", tmp_path, classes=["dog", "eel", "cat"])
    assert reds_and_labels(source) == ([0, 1, 2], [2, 2, 0])
    message = refusal(opened, "image_folder", tmp_path, classes=["cat", "dogs"])
    assert 'dog" is not one of the classes' in message
    assert "has no folder with images" in refusal(opened, "image_folder", tmp_path / "dog")


def test_a_folder_knows_its_classes_and_what_it_left_out(tmp_path):
    write_images(tmp_path, "cat/1.png", "cat/2.CR2", "dog/0.png", "dog/notes.txt", "top.png")
    (tmp_path / "bird").symlink_to("/no/birds")
    source = opened("image_folder", tmp_path)
    assert source.class_names == ("cat", "dog")
    assert source.skipped == [
        (f"{tmp_path}/bird", 'a link to "/no/birds", which does not exist', True),
        (f"{tmp_path}/top.png", "not in a class's folder", True),
        (f"{tmp_path}/cat/2.CR2", ".cr2 images are not read; convert them", True),
        (f"{tmp_path}/dog/notes.txt", "not named as an image", False),
    ]
