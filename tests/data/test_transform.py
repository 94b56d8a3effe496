import cv2
import numpy as np
import pytest
from PIL import Image

from grouphead.data.batches import Epochs, Turn
from grouphead.formats.mean_files import read_mean
from tests.data.files import binaryproto, pixels, source_of, take
from tests.spec.refusals import assert_survives_mutation, refusal

IMAGES = pixels(5, 3, 6, 7)


def window_of(sample, image):
    """The one place in `image` that `sample` was cut from, found by trying them all."""
    (height, width), found = sample.shape[1:], []
    for top in range(image.shape[1] - height + 1):
        for left in range(image.shape[2] - width + 1):
            window = image[:, top : top + height, left : left + width]
            found += [(top, left, s < 0) for s in (1, -1) if (window[..., ::s] == sample).all()]
    (window,) = found
    return window


def test_training_takes_every_window_of_the_padded_image_about_equally(tmp_path):
    source = source_of(tmp_path, {"pad": 1, "crop_size": 6, "mirror": True}, data=IMAGES)
    padded = np.pad(IMAGES[2], [(0, 0), (1, 1), (1, 1)])
    windows = [window_of(each, padded) for each in take(source, [2] * 1200, step=0)["data"]]
    _, counts = np.unique(windows, axis=0, return_counts=True)
    assert len(counts) == 3 * 4 * 2
    assert 25 < counts.min() <= counts.max() < 80


def test_evaluation_takes_the_centre_and_does_not_mirror(tmp_path):
    source = source_of(tmp_path, {"crop_size": 3, "mirror": True}, data=IMAGES)
    np.testing.assert_array_equal(take(source)["data"], IMAGES[:, :, 1:4, 2:5])
    np.testing.assert_array_equal(
        take(source_of(tmp_path, {"pad": 2}, data=IMAGES))["data"], IMAGES
    )


def test_a_centre_between_pixels_may_be_rounded_as_in_torchvision(tmp_path):
    for centering, left in (("floor", 1), ("even", 2)):
        images = IMAGES[:, :, :4, :6]
        source = source_of(tmp_path, {"crop_size": 3, "centering": centering}, data=images)
        np.testing.assert_array_equal(take(source)["data"], images[:, :, :3, left : left + 3])


def test_windows_change_with_the_seed_and_step_but_not_with_the_shard_size(tmp_path):
    source = source_of(tmp_path, {"crop_size": 3, "mirror": True}, data=IMAGES)

    def batch(seed, step, shards):
        epochs = Epochs(source, seed, 10 // shards, shuffle=False)
        return np.concatenate(
            [epochs(Turn(step, k, shards))["data"] for k in range(shards)]
        ).tolist()

    assert batch(1, 4, 1) == batch(1, 4, 2) == batch(1, 4, 10)
    assert batch(1, 5, 1) != batch(1, 4, 1) != batch(2, 4, 1)


def test_a_mean_image_is_cropped_and_mirrored_with_each_sample(tmp_path):
    mean = pixels(3, 6, 7, seed=1).astype(np.float32)
    (tmp_path / "mean").write_bytes(binaryproto(mean))
    moves = {"crop_size": 4, "mirror": True, "pad": 1, "scale": 0.5}
    subtracted_first = take(source_of(tmp_path, moves, data=IMAGES - mean), step=3)
    source = source_of(tmp_path, moves | {"mean_file": str(tmp_path / "mean")}, data=IMAGES)
    np.testing.assert_equal(take(source, step=3), subtracted_first)


def test_each_channel_may_have_its_own_mean_and_scale(tmp_path):
    np.save(tmp_path / "mean.npy", [1, 2, 3])
    want = (IMAGES - np.reshape([1, 2, 3], (3, 1, 1))) * np.reshape([2, 4, 8], (3, 1, 1))
    for mean in ({"mean_value": [1, 2, 3]}, {"mean_file": str(tmp_path / "mean.npy")}):
        source = source_of(tmp_path, mean | {"scale": [2, 4, 8]}, data=IMAGES)
        np.testing.assert_array_equal(take(source)["data"], want)


@pytest.mark.parametrize("size", [(11, 9), (40, 57), (10, 15), (20, 7), (1, 1)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_resizing_without_antialiasing_is_opencvs(tmp_path, size, dtype):
    image = pixels(20, 30, 3).astype(dtype)
    transform = {"resize": size, "antialias": False}
    (got,) = take(source_of(tmp_path, transform, data=[image.transpose(2, 0, 1)]))["data"]
    want = cv2.resize(image, size[::-1]).transpose(2, 0, 1)
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)


def test_one_length_resizes_the_shorter_side_as_pillow_does(tmp_path):
    image = pixels(20, 30, 3)
    (got,) = take(source_of(tmp_path, {"resize": 8}, data=[image.transpose(2, 0, 1)]))["data"]
    want = Image.fromarray(image).resize((12, 8), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(got.transpose(1, 2, 0), want)


@pytest.mark.parametrize(
    ("transform", "data", "message"),
    [
        ({"crop_size": 7}, IMAGES, "the first sample is 3 x 6 x 7, too small for crop_size 7"),
        ({"mirror": True}, pixels(2, 8, 8, 3), "store them with the channels first"),
        ({"pad": 1}, pixels(2, 8), "need samples of channels x height x width, but these are 8"),
        ({"scale": [1, 2]}, IMAGES, "scale has 2 values"),
        ({"resize": 16384}, IMAGES, "would be resized to 3 x 16384 x 19114"),
        ({"pad": 16384}, IMAGES, "would be padded to 3 x 32774 x 32775"),
        ({"mean_file": "mean.npy"}, IMAGES, "is 3 x 7 x 6, but a sample is 3 x 6 x 7 before crop"),
    ],
)
def test_a_transform_that_does_not_fit_is_refused(tmp_path, monkeypatch, transform, data, message):
    monkeypatch.chdir(tmp_path)
    np.save("mean.npy", np.zeros((3, 7, 6)))
    assert message in refusal(source_of, tmp_path, transform, data=data)


def test_a_mean_reads_the_same_in_any_type_and_order(tmp_path):
    np.save(tmp_path / "mean.npy", np.asfortranarray(IMAGES[0].astype(">f8")))
    np.testing.assert_array_equal(read_mean(tmp_path / "mean.npy"), IMAGES[0])


def test_damaged_means_are_read_or_refused(tmp_path):
    mean = IMAGES[0, :, :2, :2].astype(np.float32)
    np.save(tmp_path / "mean.npy", mean)
    for content in (binaryproto(mean), (tmp_path / "mean.npy").read_bytes()):
        assert_survives_mutation(read_mean, tmp_path / "mean", content, 200)
