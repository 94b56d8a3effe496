"""Flips, warps and changes of colour: the pixels are torchvision's, and masks follow them."""

import numpy as np
import pytest

import grouphead
from grouphead.backends.selection import open_backend
from grouphead.data.batches import Epochs, Turn
from grouphead.formats.job_files import dump_job
from grouphead.spec.augmentation import Augmentation
from grouphead.spec.job import JobSpec
from tests.data.files import datum, encoded, open_npz, opened, pixels, take, write_hdf5, write_lmdb
from tests.data.record_torchvision import CASES, RECORDED, checksum, picture
from tests.data.sources.test_image_masks import with_masks
from tests.data.test_augment import photo, write_job
from tests.data.test_masks import _LOSS, _SCORES, MASKS, blobs_after_a_step, job_with
from tests.data.test_reading_ahead import loading
from tests.recorded import arrays
from tests.spec.refusals import refusal

EVERY_CHANGE = ["vertical_flip", "rotation", "affine", "color_jitter", "rand_augment"]


def stored(folder, image, augment):
    np.savez(folder / "set.npz", data=image[np.newaxis])
    return open_npz(folder / "set.npz", augment=augment)


def made(source, count):
    return take(source, [0] * count, step=0)["data"]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * ("trivial" in case)) for case in CASES]
)
def test_the_images_are_all_those_that_torchvision_makes(tmp_path, case, channels):
    name, settings = CASES[case]
    wanted = set(arrays(RECORDED)[f"{case}, {channels}"].tolist())
    images = made(stored(tmp_path, picture(channels), [{name: settings}]), 20 * len(wanted))
    assert set(map(checksum, images)) == wanted


def test_every_format_and_channel_order_gives_the_same_colours(tmp_path):
    rgb, augment = picture(3), [*EVERY_CHANGE, "trivial_augment"]
    augment[3] = {"color_jitter": {"saturation": 0.5, "hue": 0.3}}
    wanted = made(stored(tmp_path, rgb, augment), 6)
    photos = photo(tmp_path, rgb.transpose(1, 2, 0), augment=augment)
    hdf5 = opened("hdf5", write_hdf5(tmp_path / "set.h5", data=[rgb]), augment=augment)
    for source in (photos, hdf5):
        np.testing.assert_array_equal(made(source, 6), wanted)
    in_bgr = [opened("image_folder", tmp_path, augment=augment)]
    for name, record in {"raw": rgb[::-1], "png": encoded(rgb.transpose(1, 2, 0))}.items():
        in_bgr.append(opened("lmdb", write_lmdb(tmp_path / name, [datum(record)]), augment=augment))
    for source in in_bgr:
        np.testing.assert_array_equal(made(source, 6)[:, ::-1], wanted)


def test_floats_and_any_channels_move_as_bytes_do(tmp_path):
    augment, planes = EVERY_CHANGE[:3], pixels(5, 9, 12)
    got = made(stored(tmp_path, planes / 4, augment), 4)
    np.testing.assert_array_equal(4 * got[:, :3], made(stored(tmp_path, planes[:3], augment), 4))


@pytest.mark.parametrize(("reach", "least", "most"), [(0.2, 80, 120), (1.5, 0, 250)])
def test_one_number_reaches_to_either_side(tmp_path, reach, least, most):
    source = stored(tmp_path, np.full((1, 2, 2), 100, np.uint8), [{"color_jitter": reach}])
    quantiles = np.quantile(made(source, 400), [0, 0.5, 1])
    np.testing.assert_allclose(quantiles, np.linspace(least, most, 3), atol=(most - least) / 12)


def test_a_probability_is_the_share_of_the_images_that_change(tmp_path):
    image = pixels(1, 2, 2)
    changed = (made(stored(tmp_path, image, [{"vertical_flip": 0.2}]), 500) != image).any((1, 2, 3))
    assert changed.mean() == pytest.approx(0.2, abs=0.05)


def test_evaluation_changes_nothing(tmp_path):
    got = take(stored(tmp_path, picture(3), EVERY_CHANGE))["data"]
    np.testing.assert_array_equal(got[0], picture(3))


def test_an_item_leaves_the_choices_of_the_others_as_they_were(tmp_path):
    image, usual = pixels(20, 20, 3), ["random_resized_crop", "mirror", "color_jitter"]
    before, after = (
        made(photo(tmp_path, image, transform={"crop_size": 8}, augment=augment), 6)
        for augment in (usual, [{"vertical_flip": 1}, *usual])
    )
    np.testing.assert_array_equal(after, before[:, :, ::-1])


@pytest.mark.parametrize(
    "reader", [{"threads": 3}, pytest.param({"loaders": 2}, marks=pytest.mark.slow)], ids=str
)
def test_choices_follow_from_the_seed_the_step_and_the_place(tmp_path, reader):
    source = photo(tmp_path, pixels(9, 9, 3), augment=EVERY_CHANGE, **reader)
    whole = [
        Epochs(source, seed, 6, False)(Turn(step, 0, 1))["data"]
        for seed, step in ((1, 4), (1, 5), (2, 4))
    ]
    shards = loading(Epochs(source, 1, 3, False), open_backend("reference"))(
        [Turn(4, 0, 2), Turn(4, 1, 2)]
    )
    np.testing.assert_array_equal(np.concatenate([each["data"] for each in shards]), whole[0])
    assert len(np.unique(np.concatenate(whole), axis=0)) == 18


@pytest.mark.parametrize("ignored", [255, -1])
@pytest.mark.parametrize("transform", [{}, {"pad": 1, "crop_size": 6, "mirror": True}], ids=str)
def test_a_mask_follows_every_move_and_is_filled_with_the_ignored_label(
    tmp_path, transform, ignored
):
    layers = [_SCORES, _LOSS | {"ignore_label": ignored}]
    augment = ["vertical_flip", {"rotation": 60}, "affine", "cutmix"]
    blobs = blobs_after_a_step(job_with(tmp_path, transform, layers, augment=augment))
    image = blobs["data"][:, 0]
    assert 0.05 < (image == 0).mean() < 0.6
    np.testing.assert_array_equal(blobs["label"], np.where(image == 0, ignored, image))


@pytest.mark.parametrize(
    ("ignored", "loaders"), [(255, 0), (None, 0), pytest.param(-1, 1, marks=pytest.mark.slow)]
)
def test_mask_files_get_a_fill_that_the_loss_can_take(tmp_path, ignored, loaders):
    with_masks(tmp_path, *MASKS[:1], photo=encoded(MASKS[0]))
    source = {"format": "image_mask", "path": "images", "masks": "masks", "loaders": loaders}
    layers, augment = [_SCORES, _LOSS | {"ignore_label": ignored}], [{"rotation": 60}, "cutmix"]
    blobs = blobs_after_a_step(job_with(tmp_path, {}, layers, augment=augment, **source))
    image = blobs["data"][:, 0]
    assert (image == 0).any()
    np.testing.assert_array_equal(blobs["label"], np.where(image == 0, ignored or 0, image))


def test_a_mask_is_neither_smoothed_nor_recoloured(tmp_path):
    """With all other operations, a square stays brighter than what is around it."""
    mask = np.pad(np.full((12, 12), 4, np.uint8), 6, constant_values=1)
    arrays = {"data": np.stack([[mask * 30]] * 8), "label": np.stack([mask] * 8)}
    augment = [{"rand_augment": {"interpolation": "bilinear", "magnitude": 12}}, "color_jitter"]
    layers = [_SCORES, _LOSS | {"ignore_label": 255}]
    blobs = blobs_after_a_step(job_with(tmp_path, {}, layers, arrays, augment=augment))
    assert set(np.unique(blobs["label"])) == {1, 4, 255}
    for image, label in zip(blobs["data"][:, 0], blobs["label"], strict=True):
        is_bright = image > (np.median(image[label == 1]) + np.median(image[label == 4])) / 2
        assert (is_bright != (label == 4)).mean() < 0.02


def test_a_mask_of_another_size_is_said_to_be_left_behind(tmp_path, caplog):
    layers = [_SCORES | {"stride": 2}, _LOSS]
    arrays = {"data": MASKS[:, None], "label": MASKS[:, ::2, ::2]}
    grouphead.check_job(
        grouphead.load_job(job_with(tmp_path, {}, layers, arrays, augment="affine"))
    )
    assert "will not line up" in caplog.text
    assert "or remove affine" in caplog.text


@pytest.mark.parametrize(
    ("name", "number", "settings"),
    [
        ("random_resized_crop", 0.5, {"scale": [0.5, 1]}),
        ("vertical_flip", 0.1, {"probability": 0.1}),
        ("rotation", 30, {"degrees": 30}),
        ("rotation", [0, 90], {"degrees": [0, 90]}),
        ("affine", 5, {"degrees": 5}),
        ("color_jitter", 0.2, {"brightness": 0.2, "contrast": 0.2, "saturation": 0.2}),
        ("color_jitter", 0, {}),
        ("rand_augment", 5, {"magnitude": 5}),
        ("trivial_augment", 0.5, {"probability": 0.5}),
        ("erasing", 0.25, {"probability": 0.25}),
        ("mixup", 0.2, {"alpha": 0.2}),
        ("cutmix", 1, {}),
    ],
)
def test_a_short_form_survives_the_wire_and_the_resolved_job(tmp_path, name, number, settings):
    job = grouphead.load_job(
        write_job(tmp_path, f"augment: [{name}: {number}]\n    transform: {{crop_size: 7}}")
    )
    (tmp_path / "resolved.yaml").write_text(dump_job(job))
    for each in (JobSpec.from_wire(job.to_wire()), grouphead.load_job(tmp_path / "resolved.yaml")):
        assert each.data.train.augment == (Augmentation(**{name: settings}),)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("colour_jitter", 'did you mean "color_jitter"?'),
        ("horizontal_flip", "is called mirror"),
        ("randaugment", 'did you mean "rand_augment"?'),
        ("rotation: -10", "drop its sign"),
        ("rotation: {degrees: [10, -10]}", "write the least first"),
        ("affine: {translate: 4}", "must be at most 1"),
        ("color_jitter: {hue: 0.6}", "must be at most 0.5"),
        ("rand_augment: 31", "must be at most 30"),
        ("erasing: 25", "must be at most 1"),
        ("mixup: -1", "must be at least 0"),
        ("mixup, mixup: 0.2", "mixup is in augment twice"),
    ],
)
def test_mistakes_in_the_settings_are_named(tmp_path, item, message):
    said = refusal(grouphead.load_job, write_job(tmp_path, f"augment: [{item}]"))
    assert message in said
    assert said.startswith(f"{tmp_path}/job.yaml:")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("color_jitter", MASKS[:, None] / 4, "is not stored as bytes, which color_jitter needs"),
        ("rand_augment", np.stack([MASKS] * 2, 1), "has 2 channels, but rand_augment needs"),
        ("rotation", MASKS, "rotation needs samples of channels x height x width"),
        ("cutmix", MASKS[:, 0], "cutmix needs samples of channels x height x width"),
        ("erasing", np.stack([MASKS] * 3, 3), "store them with the channels first"),
    ],
)
def test_data_that_does_not_suit_is_refused_before_training(tmp_path, name, data, message):
    job = job_with(tmp_path, {}, arrays={"data": data, "label": MASKS}, augment=name)
    assert message in refusal(grouphead.check_job, grouphead.load_job(job))
