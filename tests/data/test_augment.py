"""`augment`, and the choice of an image's window before it is resized."""

import cv2
import numpy as np
import pytest
from PIL import Image

import grouphead
from grouphead.data.batches import Epochs, Turn
from grouphead.data.randomness import SampleKey
from grouphead.formats.job_files import dump_job
from grouphead.spec.job import JobSpec
from tests.data.files import encoded, open_npz, opened, pixels, take
from tests.spec.refusals import refusal

BILINEAR = Image.Resampling.BILINEAR


def photo(folder, image, **settings):
    (folder / "a").mkdir(exist_ok=True)
    (folder / "a" / "0.png").write_bytes(encoded(image))
    return opened("image_folder", folder, channel_order="rgb", **settings)


def cuts(source, shape, count, step=0):
    draws = source.preprocessor.draw(SampleKey(0, step, 0), count)
    return [source.preprocessor.choose(shape, draw) for draw in draws.tolist()]


def resized(image, height, width, antialias):
    if antialias:
        return np.asarray(Image.fromarray(image).resize((width, height), BILINEAR))
    return cv2.resize(image, (width, height))


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_a_window_has_the_pixels_of_the_whole_resized_image(tmp_path, antialias, seed):
    """Simple ratios, such as 4 to 3, put many values half-way between two levels."""
    rng = np.random.default_rng(seed)
    size = rng.integers(5, 20, 2) * 6
    stored = size * rng.choice([2, 4, 5, 7, 8], 2) // 3 if seed % 3 else rng.integers(9, 300, 2)
    image, pad, crop = pixels(*stored, 3, seed=seed), 3 * (seed % 4 == 0), int(min(size)) - 5
    moves = {"pad": pad, "crop_size": crop, "mirror": True}
    whole = resized(image, *size.tolist(), antialias)
    want = take(photo(tmp_path, whole, transform=moves), [0] * 6, step=1)["data"]
    transform = moves | {"resize": size.tolist(), "antialias": antialias}
    got = take(photo(tmp_path, image, transform=transform), [0] * 6, step=1)["data"]
    np.testing.assert_allclose(got, want, rtol=0, atol=int(antialias))
    np.savez(tmp_path / "set", data=[whole.transpose(2, 0, 1)])
    at_once = take(open_npz(tmp_path / "set.npz", transform=moves), [0] * 6, step=1)["data"]
    np.testing.assert_array_equal(want, at_once)


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("stored", [(48, 64), (9, 12)])
def test_bicubic_pixels_are_the_librarys_own(tmp_path, antialias, stored):
    image = pixels(*stored, 3)
    transform = {"resize": 18, "crop_size": 14, "antialias": antialias, "interpolation": "bicubic"}
    whole = cv2.resize(image, (24, 18), interpolation=cv2.INTER_CUBIC)
    if antialias:
        whole = np.asarray(Image.fromarray(image).resize((24, 18), Image.Resampling.BICUBIC))
    got = take(photo(tmp_path, image, transform=transform), [0], step=None)["data"]
    np.testing.assert_array_equal(got[0].transpose(1, 2, 0), whole[2:16, 5:19])


@pytest.mark.parametrize("antialias", [True, False])
def test_a_random_resized_crop_is_its_box_resized(tmp_path, antialias):
    image, transform = pixels(40, 60, 3), {"crop_size": 16, "antialias": antialias}
    source = photo(tmp_path, image, transform=transform, augment=["random_resized_crop", "mirror"])
    chosen = cuts(source, (3, 40, 60), 20)
    assert {cut.is_mirrored for cut in chosen} == {False, True}
    for got, cut in zip(take(source, [0] * 20, step=0)["data"], chosen, strict=True):
        top, left, height, width = cut.box
        want = resized(image[top : top + height, left : left + width], 16, 16, antialias)
        np.testing.assert_array_equal(got.transpose(1, 2, 0), want[:, :: 1 - 2 * cut.is_mirrored])


def test_boxes_are_spread_as_the_rule_says(tmp_path):
    """The oracle draws areas and log ratios evenly, and keeps those that fit."""
    settings = {"transform": {"crop_size": 8}, "augment": "random_resized_crop"}
    source = photo(tmp_path, pixels(9, 9, 3), **settings)
    tops, lefts, heights, widths = np.array([c.box for c in cuts(source, (3, 375, 500), 4000)]).T
    rng = np.random.default_rng(0)
    areas = rng.uniform(0.08, 1, 10**5) * 375 * 500
    ratios = np.exp(rng.uniform(np.log(3 / 4), np.log(4 / 3), 10**5))
    fits = (np.sqrt(areas / ratios) <= 375) & (np.sqrt(areas * ratios) <= 500)
    shares = np.linspace(0, 1, 11)
    for got, want in ((heights * widths, areas), (widths / heights, ratios)):
        np.testing.assert_allclose(np.quantile(got, shares), np.quantile(want[fits], shares), 0.04)
    for starts, slack in ((tops, 375 - heights), (lefts, 500 - widths)):
        places = (starts / np.maximum(slack, 1))[slack > 50]
        np.testing.assert_allclose(np.quantile(places, shares), shares, atol=0.03)


def test_where_no_box_fits_the_centre_is_taken(tmp_path):
    augment = [{"random_resized_crop": {"scale": [0.9, 1], "ratio": [1, 2]}}]
    source = photo(tmp_path, pixels(9, 9, 3), transform={"crop_size": 8}, augment=augment)
    assert cuts(source, (3, 10, 100), 1)[0].box == (0, 40, 10, 20)
    assert cuts(source, (3, 100, 10), 1)[0].box == (45, 0, 10, 10)
    assert cuts(source, (3, 1, 1), 1)[0].box == (0, 0, 1, 1)


def test_boxes_change_with_the_seed_and_step_but_not_with_the_shard_size(tmp_path):
    settings = {"transform": {"crop_size": 4}, "augment": "random_resized_crop"}
    source = photo(tmp_path, pixels(30, 30, 3), **settings)

    def batch(seed, step, count):
        epochs = Epochs(source, seed, 6 // count, shuffle=False)
        return np.concatenate([epochs(Turn(step, k, count))["data"] for k in range(count)])

    np.testing.assert_array_equal(batch(1, 4, 1), batch(1, 4, 3))
    every = np.concatenate([batch(1, 4, 1), batch(1, 5, 1), batch(2, 4, 1)])
    assert len(np.unique(every, axis=0)) == 18


@pytest.mark.parametrize(("resize", "side"), [((), 16), (20, 20)])
def test_evaluation_resizes_and_takes_the_centre(tmp_path, resize, side):
    image, transform = pixels(40, 40, 3), {"crop_size": 14, "resize": resize}
    source = photo(tmp_path, image, transform=transform, augment=["random_resized_crop", "mirror"])
    margin = slice((side - 14) // 2, (side + 14) // 2)
    want = resized(image, side, side, True)[margin, margin].transpose(2, 0, 1)
    np.testing.assert_allclose(take(source)["data"][0], want, rtol=0, atol=1)


def write_job(folder, settings):
    photo(folder, pixels(9, 9, 3))
    (folder / "job.yaml").write_text(
        "net: [{name: s, type: InnerProduct, num_output: 2},\n"
        "      {name: loss, type: SoftmaxWithLoss, bottom: [s, label]}]\n"
        "batch_size: 2\nsolver: {base_lr: 0.1, max_iter: 1}\n"
        f"data:\n  train:\n    format: image_folder\n    path: .\n    {settings}\n"
    )
    return folder / "job.yaml"


@pytest.mark.parametrize(
    "augment",
    [
        "[random_resized_crop, mirror]",
        "{random_resized_crop, mirror}",
        "[mirror: true, random_resized_crop: {scale: [0.08, 1]}]",
        "\n    - random_resized_crop:\n    - mirror:",
    ],
)
def test_augment_survives_the_wire_and_the_resolved_job(tmp_path, augment):
    job = grouphead.load_job(
        write_job(tmp_path, f"augment: {augment}\n    transform: {{crop_size: 7}}")
    )
    (tmp_path / "resolved.yaml").write_text(dump_job(job))
    for each in (
        job,
        JobSpec.from_wire(job.to_wire()),
        grouphead.load_job(tmp_path / "resolved.yaml"),
    ):
        transform = each.data.train.full_transform
        assert (transform.mirror, transform.resize) == (True, (8,))
        assert transform.random_resized_crop.scale == (0.08, 1)


CROP = "transform: {crop_size: 4}\n    augment: "


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("augment: [random_resized_crop]", "takes its size from crop_size"),
        ("augment: [mirror]\n    transform: {mirror: true}", "mirror is in both"),
        ("augment: [mirror, mirror]", "mirror is in augment twice"),
        ("augment: [miror]", 'did you mean "mirror"?'),
        ("augment: [3]", "data.train.augment[0] must be"),
        (CROP + "[random_resize_crop]", 'did you mean "random_resized_crop"?'),
        (CROP + "[random_resized_crop: {scale: [1, 0.5]}]", "write the least first"),
        (CROP + "[random_resized_crop: {scale: [8, 100]}]", "must be at most 1"),
        (CROP + "[random_resized_crop: {ratio: [1]}]", "needs at least 2 value(s)"),
        (CROP + "[random_resized_crop: {size: 4}]", 'unknown key "size"'),
        (CROP.replace("4", "4, pad: 1") + "random_resized_crop", "remove pad"),
        (CROP.replace("4", "4, mean_file: m.npy") + "random_resized_crop", "use mean_value"),
        ("threads: 2\n    loaders: 2", "remove one of the two"),
    ],
)
def test_mistakes_are_named(tmp_path, settings, message):
    np.save(tmp_path / "m.npy", np.zeros((3, 5, 5)))
    said = refusal(grouphead.Solver, write_job(tmp_path, settings), device="cpu")
    assert message in said
    assert said.startswith(f"{tmp_path}/job.yaml:")


@pytest.mark.parametrize(
    ("train", "test", "resize"),
    [
        ("{crop_size: 7}", "{crop_size: 7}", (8,)),
        ("{crop_size: 7}", "{crop_size: 14}", (16,)),
        ("{crop_size: 7, resize: 9}", "{crop_size: 7}", (9,)),
        ("{crop_size: 7}", "{crop_size: 7, resize: 7}", (7,)),
        ("{crop_size: 9}", "{}", ()),
    ],
)
def test_a_test_set_is_cropped_at_the_scale_of_prediction(tmp_path, train, test, resize):
    settings = f"augment: random_resized_crop\n    transform: {train}\n"
    settings += f"  test: {{format: image_folder, path: ., transform: {test}}}"
    assert grouphead.load_job(write_job(tmp_path, settings)).data.test.transform.resize == resize
