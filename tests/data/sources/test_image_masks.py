import numpy as np
import pytest
from PIL import Image

from grouphead.data.sources.opening import reopen_source
from grouphead.errors import InputError
from tests.data.files import encoded, opened, pixels, take

LABELS = np.repeat([[0, 0, 1, 1, 2, 2]], 4, 0).astype(np.uint8)
BINARY = LABELS % 2
IGNORING = np.where(LABELS == 2, 255, LABELS).astype(np.uint8)
COLOURS = np.array([[0, 0, 0], [255, 0, 0], [0, 128, 0]], np.uint8)
PHOTO = encoded(pixels(4, 6, 3))


def paletted(indices, colours):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(colours).tobytes())
    return image


def with_files(folder, files, masks="masks", **settings):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else encoded(content))
    return opened("image_mask", folder / "images", masks=str(folder / masks), **settings)


def with_masks(folder, *masks, photo=PHOTO, **settings):
    files = {f"masks/{index}.png": mask for index, mask in enumerate(masks)}
    files |= {f"images/{index}.jpg": photo for index in range(len(masks))}
    return with_files(folder, files, **settings)


@pytest.mark.parametrize(
    ("mask", "settings", "expected"),
    [
        (LABELS, {}, LABELS),
        (IGNORING, {}, IGNORING),
        (paletted(LABELS, COLOURS), {}, LABELS),
        (paletted(LABELS, np.zeros((256, 3))), {}, LABELS),
        (paletted(LABELS, [[7] * 3, [0] * 3, [3] * 3]), {}, np.array([7, 0, 3])[LABELS]),
        (paletted(1 - BINARY, [[255] * 3, [0] * 3]), {}, BINARY),
        (LABELS.astype(np.uint16) * 300, {}, LABELS * 300.0),
        (np.dstack([LABELS] * 3), {}, LABELS),
        (BINARY * 255, {}, BINARY),
        (BINARY.astype(np.uint16) * 65535, {}, BINARY),
        (BINARY.astype(bool), {}, BINARY),
        (np.dstack([BINARY * 255] * 3 + [BINARY | 255]), {}, BINARY),
        (encoded(BINARY * 255, "JPEG", quality=90), {}, BINARY),
        (BINARY * 255, {"ignore_values": 255}, BINARY * 255),
        (BINARY * 255, {"mask_values": [255, 0]}, 1 - BINARY),
        (LABELS + 1, {"mask_values": [1, 2], "ignore_values": [3]}, IGNORING),
        (COLOURS[LABELS], {"mask_values": [0, [255, 0, 0], "#008000"]}, LABELS),
        (paletted(2 - LABELS, COLOURS[::-1]), {"mask_values": COLOURS.tolist()}, LABELS),
    ],
    ids=lambda _: "",
)
def test_a_mask_gives_its_labels_however_it_was_saved(mask, settings, expected, tmp_path):
    source = with_masks(tmp_path, mask, **settings)
    for each in (source, reopen_source(source.opening, source.catalogue)):
        assert np.array_equal(take(each)["label"], [expected])


def test_white_is_no_class_where_other_masks_show_that(tmp_path):
    source = with_masks(tmp_path, BINARY * 255, IGNORING)
    assert np.array_equal(take(source)["label"], [BINARY * 255, IGNORING])


def test_one_white_mask_among_many_blank_ones_is_found(tmp_path):
    source = with_masks(tmp_path, BINARY * 0, BINARY * 255, *[BINARY * 0] * 68)
    assert np.array_equal(take(source, [1])["label"], [BINARY])


@pytest.mark.parametrize(
    ("masks", "settings", "message"),
    [
        ([COLOURS[LABELS]], {}, 'colours in place of labels ."#000000", "#008000", "#ff0000"'),
        ([COLOURS[LABELS]], {"mask_values": [0, "#ff0000"]}, 'has "#008000", which neither'),
        ([BINARY, BINARY * 255], {}, "1.png. has only 0 and 255, but other masks have 0 and 1"),
        ([BINARY * 255], {"classes": [*"abc"]}, "there are more than two classes"),
        ([LABELS * 100], {"classes": [*"abc"]}, "the values 0, 100, 200, but there are 3 classes"),
        ([encoded(LABELS, "JPEG")], {}, "is a JPEG, which changes the values"),
        ([paletted(LABELS, COLOURS), paletted(LABELS, COLOURS[::-1])], {}, "palette's colours"),
        ([np.dstack([BINARY * 0, BINARY * 255])], {}, "in the alpha channel alone"),
        ([LABELS[:2]], {}, '0.png" is 2 x 6, but its image ".*0.jpg" is 4 x 6'),
    ],
)
def test_an_unclear_mask_is_refused_at_the_start(masks, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        with_masks(tmp_path, *masks, **settings)


def test_labels_are_checked_against_the_net_before_any_is_taken(tmp_path):
    source = with_masks(tmp_path, LABELS, IGNORING)
    source.check_labels("label", 3, 255)
    with pytest.raises(InputError, match=r'1.png" has pixels of no class.* ignore_label: 255'):
        source.check_labels("label", 3, None)
    with pytest.raises(InputError, match=r'0.png" has label 2, but the net has 2 classes'):
        source.check_labels("label", 2, 255)


def test_a_mask_moves_with_its_image_whatever_their_size(tmp_path):
    files = {}
    for index, size in enumerate([(8, 9), (12, 7)]):
        files[f"images/{index}.png"] = files[f"masks/{index}.png"] = pixels(*size) % 9 + 1
    transform = {"pad": 3, "crop_size": 8, "mirror": True}
    batch = take(with_files(tmp_path, files, is_color=False, transform=transform), step=1)
    assert (batch["label"] == 255).any()
    assert np.array_equal(batch["label"] % 255, batch["data"][:, 0])


@pytest.mark.parametrize("drawn", ["upright", "as stored", "with its own tag"])
def test_a_mask_fits_a_photo_that_exif_turns(drawn, tmp_path):
    exif, upright = Image.Exif(), np.rot90(LABELS, -1)
    exif[0x0112] = 6
    mask = {"upright": upright, "as stored": LABELS}.get(drawn, encoded(LABELS, exif=exif))
    source = with_masks(tmp_path, mask, photo=encoded(pixels(4, 6, 3), "JPEG", exif=exif))
    assert np.array_equal(take(source)["label"], [upright])


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        ("images/1.JPG images/10.jpg masks/1.png masks/10.jpg.png", {}),
        ("images/a/1.jpg images/b/1.jpg masks/a/1.png masks/b/1.png", {}),
        ("images/a/1.jpg images/b/2.jpg masks/1.png masks/2.png", {}),
        ("images/1.jpg images/2.jpg images/m/1.png images/m/2.png", {"masks": "images/m"}),
        (
            "images/1.jpg images/2.jpg images/1_m.png images/2_m.png",
            {"masks": "images", "mask_suffix": "_m"},
        ),
        (
            "images/1_i.jpg images/2_i.jpg masks/1_m.png masks/2_m.png",
            {"image_suffix": "_i", "mask_suffix": "_m"},
        ),
    ],
)
def test_files_are_paired_by_name(names, settings, tmp_path):
    contents = [LABELS + 1, LABELS + 2] * 2
    batch = take(with_files(tmp_path, dict(zip(names.split(), contents, strict=True)), **settings))
    assert np.array_equal(batch["label"], contents[:2])
    assert np.array_equal(batch["data"][:, 0], contents[:2])


def test_a_missing_partner_is_named(tmp_path):
    files = {"images/1.jpg": PHOTO, "images/2.jpg": PHOTO, "masks/1_mask.png": LABELS}
    with pytest.raises(InputError, match='set mask_suffix: "_mask"'):
        with_files(tmp_path, files)
    with pytest.raises(InputError, match=r'2.jpg" has no mask in'):
        with_files(tmp_path, files, mask_suffix="_mask")
    files |= {"masks/3_mask.png": LABELS}
    source = with_files(tmp_path, files, mask_suffix="_mask", on_damage="skip")
    assert len(source) == 1
    assert [file.path.rpartition("/")[2] for file in source.skipped] == ["2.jpg", "3_mask.png"]


def test_a_damaged_or_misfit_mask_can_be_skipped(tmp_path):
    source = with_masks(tmp_path, b"damaged", LABELS[:2], LABELS, on_damage="skip")
    assert np.array_equal(take(source)["label"], [LABELS])
    assert np.array_equal(take(source, step=0)["label"], [LABELS] * 3)
