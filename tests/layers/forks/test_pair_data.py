"""The data layers that read images with masks, against OpenCV on the forks' rules."""

import cv2
import numpy as np
import pytest

import grouphead
from grouphead.errors import InputError
from tests.data.files import pixels
from tests.nets import assert_close

MEAN = [104.5, 116.25, 122.75]
MEANS = " ".join(f"mean_value: {each}" for each in MEAN)


def write_pairs(folder, *sizes):
    """Each mask is its image's first channel, so the two can be compared after any move."""
    images = [pixels(*size, 3) for size in sizes]
    for index, image in enumerate(images):
        cv2.imwrite(str(folder / f"{index}.png"), image)
        cv2.imwrite(str(folder / f"m{index}.png"), image[..., 0])
    (folder / "list.txt").write_text("".join(f"{i}.png m{i}.png\n" for i in range(len(sizes))))
    return images


def net_of(folder, kind, own="", transform="", more="", phase="train", device="reference"):
    home = "dense_image_data" if kind == "DenseImageData" else "image_data"
    dim = 'top: "dim"' * (kind == "ImageSegData")
    (folder / "net.prototxt").write_text(
        f"""layer {{ name: "pairs" type: "{kind}" top: "data" top: "label" {dim}
        {home}_param {{ source: "list.txt" {own} }} transform_param {{ {transform} }} }} {more}"""
    )
    return grouphead.Net(folder / "net.prototxt", phase=phase, device=device)


def planes(image):
    return np.float32(np.atleast_3d(image)).transpose(2, 0, 1)


def test_a_mask_is_resized_to_its_nearest_values_and_is_not_normalised(tmp_path):
    images = write_pairs(tmp_path, (23, 31), (9, 50))
    own = "batch_size: 2 new_height: 20 new_width: 29 label_divide_factor: 2"
    got = net_of(tmp_path, "DenseImageData", own, "scale: 0.5 mean_value: 8").forward()
    for row, image in enumerate(images):
        assert (got["data"][row] == (planes(cv2.resize(image, (29, 20))) - 8) / 2).all()
        mask = cv2.resize(image[..., 0], (14, 10), interpolation=cv2.INTER_NEAREST)
        np.testing.assert_array_equal(got["label"][row], planes(mask), strict=True)


def test_a_mask_is_cropped_and_mirrored_with_its_image(tmp_path):
    (image,) = write_pairs(tmp_path, (4, 5))
    own = "batch_size: 64 crop_height: 3 crop_width: 4 mirror: true"
    got = net_of(tmp_path, "DenseImageData", own, phase="test").forward()
    assert (got["label"] == got["data"][:, :1]).all()
    windows = [planes(image[y : y + 3, x : x + 4]) for y in range(2) for x in range(2)]
    wanted = {each[..., ::step].tobytes() for each in windows for step in (1, -1)}
    assert {each.tobytes() for each in got["data"]} == wanted


def test_deeplab_scales_and_pads_with_the_mean(tmp_path, device):
    (image,) = write_pairs(tmp_path, (5, 12))
    own = "batch_size: 12 label_type: PIXEL ignore_label: 250"
    transform = f"{MEANS} crop_size: 8 scale_factors: 0.5 scale_factors: 1.5"
    got = net_of(tmp_path, "ImageSegData", own, transform, phase="test", device=device).forward()
    wanted = {}
    for rows, columns in ((2, 6), (7, 18)):
        data, label = np.zeros((3, 8, 18)), np.full((1, 8, 18), 250.0)
        data[:, :rows, :columns] = planes(cv2.resize(image, (columns, rows)) - np.array(MEAN))
        mask = cv2.resize(image[..., 0], (columns, rows), interpolation=cv2.INTER_NEAREST)
        label[0, :rows, :columns], left = mask, max(columns - 8, 0) // 2
        wanted[np.float32(label[..., left : left + 8]).tobytes()] = data[..., left : left + 8]
    assert {each.tobytes() for each in got["label"]} == wanted.keys()
    for data, label in zip(got["data"], got["label"], strict=True):
        assert_close(data, wanted[label.tobytes()])
    assert got["dim"].tolist() == [[[[5, 8]]]] * 12


@pytest.mark.parametrize(
    ("own", "line", "label"), [("", "0.png 7", 7), ("label_type: NONE", "0.png", 255)]
)
def test_deeplab_labels_whole_images(tmp_path, own, line, label):
    write_pairs(tmp_path, (2, 3))
    (tmp_path / "list.txt").write_text(line)
    assert net_of(tmp_path, "ImageSegData", own).forward()["label"].tolist() == [
        [[[label] * 3] * 2]
    ]


def test_heds_samples_keep_their_sizes_and_edges_are_rounded(tmp_path, device):
    images = write_pairs(tmp_path, (20, 30), (40, 9), (3, 4))
    net = net_of(tmp_path, "ImageLabelmapData", transform=MEANS, device=device)
    for image in images * 2:
        got = net.forward()
        assert_close(got["data"][0], planes(image - np.array(MEAN)))
        np.testing.assert_array_equal(got["label"][0], planes(np.rint(image[..., 0] / 255)))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff/0.png\t/m0.png \r\n\r\n",
        '# images, and masks\n"/0.png"  "/m 0.png"',
        "\\0.png \\m0.png",
    ],
)
def test_lists_as_people_save_them(tmp_path, text):
    (image,) = write_pairs(tmp_path, (2, 3))
    cv2.imwrite(str(tmp_path / "m 0.png"), image[..., 0])
    (tmp_path / "list.txt").write_bytes(text.encode())
    got = net_of(tmp_path, "DenseImageData", f'root_folder: "{tmp_path}"').forward()
    assert (got["label"][0, 0] == image[..., 0]).all()


LOSS = 'layer { name: "loss" type: "SoftmaxWithLoss" bottom: "data" bottom: "label" top: "loss" }'


@pytest.mark.parametrize(
    ("kind", "text", "settings", "cause"),
    [
        ("DenseImageData", "0.png m0.png\n1.png", {}, "list.txt:2: .*has 1 word"),
        ("DenseImageData", "0.png gone.png", {}, "list.txt:1: .*gone.png"),
        ("DenseImageData", "0.png m1.png", {}, 'm1.png" is 3 x 3, but its image needs 2 x 3'),
        ("DenseImageData", "", {}, "lists no images"),
        ("DenseImageData", None, {"own": "batch_size: 2"}, '1.png" is 3 x 3 x 3, but the first'),
        ("DenseImageData", None, {"transform": "crop_size: 3"}, "too small for a crop of 3 x 3"),
        ("DenseImageData", None, {"transform": "scale_factors: 2"}, "scale_factors"),
        ("DenseImageData", None, {"more": LOSS}, r'm0.png" has label \d+, but the net has 3'),
        ("ImageSegData", None, {}, "set label_type: PIXEL"),
        ("ImageData", None, {"own": "label_type: PIXEL"}, "label_type"),
    ],
)
def test_refusals(tmp_path, kind, text, settings, cause):
    write_pairs(tmp_path, (2, 3), (3, 3))
    if text is not None:
        (tmp_path / "list.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        net_of(tmp_path, kind, **settings).forward()


def test_segnets_accuracy_counts_unlabelled_pixels_as_misses(tmp_path):
    write_pairs(tmp_path, (1, 4))
    cv2.imwrite(str(tmp_path / "0.png"), np.eye(3, dtype=np.uint8)[[[0, 1, 2, 2]]])
    cv2.imwrite(str(tmp_path / "m0.png"), np.uint8([[0, 1, 1, 3]]))
    more = LOSS.replace(" }", " loss_param { ignore_label: 3 } }")
    more += 'layer { name: "a" type: "Accuracy" bottom: "data" bottom: "label" top: "a" top: "b" }'
    got = net_of(tmp_path, "DenseImageData", more=more).forward()
    assert (got["a"].item(), got["b"].tolist()) == (0.5, [1, 0.5, 0])


@pytest.mark.slow
def test_loader_processes_give_the_same_samples(tmp_path):
    write_pairs(tmp_path, (5, 12), (9, 9), (20, 7))
    pairs = {"name": "pairs", "type": "ImageSegData", "top": ["data", "label"], "batch_size": 4}
    pairs |= {"source": str(tmp_path / "list.txt"), "label_type": "PIXEL", "mean_value": MEAN}
    pairs |= {"crop_size": 8, "mirror": True, "shuffle": True, "scale_factors": [0.5, 1, 1.5]}
    alone, helped = (
        grouphead.Net([pairs | readers], phase="train", device="reference")
        for readers in ({"threads": 0}, {"loaders": 2})
    )
    for _ in range(4):
        np.testing.assert_equal(helped.forward(), alone.forward())
