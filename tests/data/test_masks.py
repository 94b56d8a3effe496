"""A blob of the image's size is padded, cropped and mirrored with it.

Each image here holds its own mask, or the places of its pixels, and so shows what was done to it.
"""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from grouphead import Solver, check_job, load_job
from tests.data.files import pixels, write_hdf5
from tests.nets import layer
from tests.training.jobs import write_job

MASKS = pixels(12, 6, 8) % 4 + 1
_SCORES = layer("scores", "Convolution", bottom="data", num_output=5, kernel_size=1)
_LOSS = layer("loss", "SoftmaxWithLoss", bottom=["scores", "label"])


def job_with(folder, transform, layers=(_SCORES, _LOSS), arrays=None, **source):
    arrays = arrays or {"data": MASKS[:, None], "label": MASKS}
    source = {"format": "npz", "path": "train.npz", "transform": transform} | source
    data = {"train": source, "test": source}
    return write_job(folder, list(layers), arrays, data=data, shard_size=8)


def blobs_after_a_step(job, device="cpu"):
    solver = Solver(job, device=device)
    solver.step(1)
    return {name: blob.data for name, blob in solver.net.blobs.items()}


@pytest.mark.parametrize(
    "transform",
    [{"mirror": True}, {"crop_size": 4}, {"pad": 2}, {"pad": 2, "crop_size": 7, "mirror": True}],
    ids=str,
)
def test_a_mask_moves_with_its_image(transform, device, tmp_path):
    blobs = blobs_after_a_step(job_with(tmp_path, transform), device)
    np.testing.assert_array_equal(blobs["label"], blobs["data"][:, 0])
    assert not all(any(np.array_equal(got, mask) for mask in MASKS) for got in blobs["label"])


def test_evaluation_takes_the_centre_of_a_mask(tmp_path):
    solver = Solver(job_with(tmp_path, {"crop_size": 4, "mirror": True}), device="cpu")
    solver.evaluate()
    np.testing.assert_array_equal(solver.test_net.blobs["label"].data, MASKS[8:, 1:5, 2:6])


@pytest.mark.parametrize("ignored", [255, -1])
@pytest.mark.parametrize("resize", [[], [6, 8]])
def test_padding_is_the_label_that_the_loss_ignores(ignored, resize, tmp_path):
    layers = [_SCORES, _LOSS | {"ignore_label": ignored}]
    blobs = blobs_after_a_step(job_with(tmp_path, {"pad": 3, "resize": resize}, layers))
    image = blobs["data"][:, 0]
    assert (image == 0).any()
    np.testing.assert_array_equal(blobs["label"], np.where(image == 0, ignored, image))


_COPY = layer("copy", "Reshape", shape=[0, 1, 6, 8])
_LESS_ONE = layer("less", "Power", shift=-1)


@pytest.mark.parametrize(
    ("between", "ignored", "shift"),
    [
        ([_COPY], 255, 0),
        ([_COPY, layer("pool", "Pooling", kernel_size=1), layer("flat", "Flatten")], -1, 0),
        ([_LESS_ONE, _COPY], 255, -1),
        ([_LESS_ONE], -1, -1),
    ],
)
def test_padding_is_ignored_after_other_layers(between, ignored, shift, tmp_path):
    last = between[-1]["name"]
    loss = _LOSS | {"bottom": ["scores", last], "ignore_label": ignored}
    layers = [_SCORES, between[0] | {"bottom": "label"}, *between[1:], loss]
    blobs = blobs_after_a_step(job_with(tmp_path, {"pad": 3}, layers))
    image = blobs["data"].ravel()
    assert (image == 0).any()
    np.testing.assert_array_equal(blobs[last].ravel(), np.where(image == 0, ignored, image + shift))


@pytest.mark.parametrize(("transform", "count"), [({"pad": 3}, 2), ({"crop_size": 4}, 0)])
def test_padding_that_may_become_a_class_is_named(transform, count, tmp_path, caplog):
    changed = layer("binary", "Threshold", bottom="label", threshold=2)
    loss = _LOSS | {"bottom": ["scores", "binary"], "ignore_label": 255}
    check_job(load_job(job_with(tmp_path, transform, [_SCORES, changed, loss])), device="cpu")
    notes = [each for each in caplog.messages if "has the same samples as" not in each]
    assert len(notes) == count
    assert all('pads "label" with 0' in each and '"binary"' in each for each in notes)


@pytest.mark.parametrize("size", [(12, 16), (3, 4), (10, 24)])
def test_a_mask_is_resized_as_pillows_nearest_neighbour(size, tmp_path):
    got = blobs_after_a_step(job_with(tmp_path, {"resize": size}, shuffle=False))["label"]
    want = [Image.fromarray(mask).resize(size[::-1], Image.NEAREST) for mask in MASKS[:8]]
    np.testing.assert_array_equal(got, np.stack(want))


def test_a_random_resized_crop_takes_one_box_of_both(tmp_path):
    places = np.broadcast_to(np.mgrid[:40, :40].astype("f"), (12, 2, 40, 40))
    loss = layer("loss", "EuclideanLoss", bottom=["scores", "places"])
    arrays, layers = {"data": places, "places": places}, [_SCORES | {"num_output": 2}, loss]
    augment = ["random_resized_crop", "mirror"]
    job = job_with(tmp_path, {"crop_size": 24}, layers, arrays, augment=augment)
    blobs = blobs_after_a_step(job)
    assert np.abs(blobs["places"] - blobs["data"]).max() < 0.6
    assert len({sample.tobytes() for sample in blobs["places"]}) == 8


def test_a_second_image_moves_but_is_not_normalised(tmp_path):
    both = layer("both", "Concat", bottom=["data", "depth"])
    arrays = {"data": MASKS[:, None], "depth": MASKS[:, None], "label": MASKS}
    transform = {"crop_size": 5, "mirror": True, "scale": 0.5}
    job = job_with(tmp_path, transform, [both, _SCORES | {"bottom": "both"}, _LOSS], arrays)
    blobs = blobs_after_a_step(job)
    np.testing.assert_array_equal(blobs["depth"], 2 * blobs["data"])


def test_a_net_that_enlarges_its_result_keeps_its_whole_mask(tmp_path):
    halves = MASKS[:, :3, :4]
    masks = halves.repeat(2, 1).repeat(2, 2)
    larger = _SCORES | {"type": "Deconvolution", "kernel_size": 2, "stride": 2}
    transform = {"resize": [3, 4], "antialias": False, "mirror": True}
    job = job_with(tmp_path, transform, [larger, _LOSS], {"data": masks[:, None], "label": masks})
    blobs = blobs_after_a_step(job)
    np.testing.assert_array_equal(blobs["label"], blobs["data"][:, 0].repeat(2, 1).repeat(2, 2))


def test_weights_that_were_made_for_a_whole_second_image_keep_their_shape(tmp_path, caplog):
    pair = [("a", "data"), ("b", "other")]
    layers = [layer(name, "InnerProduct", bottom=blob, num_output=2) for name, blob in pair]
    layers.append(layer("loss", "EuclideanLoss", bottom=["a", "b"]))
    arrays = {"data": MASKS[:, None], "other": MASKS[:, None]}
    report = check_job(load_job(job_with(tmp_path, {"crop_size": 4}, layers, arrays)), device="cpu")
    assert report.nets["train"][2].parameters[0] == (2, 48)
    assert 'has crop_size, but "other", of 1 x 6 x 8, does not move' in caplog.messages[0]


def test_hdf5_masks_move_in_a_jobs_data(tmp_path):
    write_hdf5(tmp_path / "set.h5", data=MASKS[:, None], label=MASKS[:, None])
    transform = {"crop_size": 5, "mirror": True}
    blobs = blobs_after_a_step(job_with(tmp_path, transform, format="hdf5", path="set.h5"))
    np.testing.assert_array_equal(blobs["label"], blobs["data"])


class Scenes:
    """Each has a size of its own."""

    def __len__(self):
        return 12

    def sample(self, index, rng):
        mask = rng.integers(5, size=(6 + index % 3, 8 + index % 2), dtype=np.uint8)
        return mask[None], mask


@pytest.mark.parametrize("loaders", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_the_masks_of_a_python_source_may_differ_in_size(loaders, tmp_path):
    source = {"format": "python", "module": "tests.data.test_masks", "source": "Scenes"}
    source |= {"python_path": str(Path(__file__).parents[2]), "loaders": loaders}
    data = {"train": source | {"transform": {"crop_size": 5, "mirror": True}}}
    solver = Solver(write_job(tmp_path, [_SCORES, _LOSS], data=data), device="cpu")
    for _ in range(4):
        solver.step(1)
        blobs = solver.net.blobs
        np.testing.assert_array_equal(blobs["label"].data, blobs["data"].data[:, 0])
