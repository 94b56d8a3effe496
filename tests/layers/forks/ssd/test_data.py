"""AnnotatedData. Each box is painted in a channel of its own, so the pixels show where it went."""

import cv2
import numpy as np
import pytest

import grouphead
from grouphead.errors import GroupheadError
from grouphead.formats.caffe import messages
from tests.data.files import datum, encoded, pixels, write_lmdb
from tests.nets import assert_close

_BOXES = [(1, 0.1, 0.2, 0.4, 0.7), (2, 0.5, 0.1, 0.9, 0.5)]
_WARP = {"height": 40, "width": 50}
_WINDOWS = {"sampler": {"min_scale": 0.3, "min_aspect_ratio": 0.5, "max_aspect_ratio": 2}}


def record(image=None, boxes=_BOXES):
    if image is None:
        image = np.zeros((60, 80, 3), np.uint8)
        for label, *corners in boxes:
            left, top, right, bottom = np.rint(np.multiply(corners, [80, 60] * 2)).astype(int)
            image[top:bottom, left:right, 2 - label] = 255
    message = messages.AnnotatedDatum(datum=messages.Datum.FromString(datum(encoded(image))))
    for label, *corners in boxes:
        box = dict(zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
        group = message.annotation_group.add(group_label=label)
        group.annotation.add(instance_id=5, bbox=box | {"difficult": label == 2})
    return message.SerializeToString()


def batches(folder, records=None, count=1, device="reference", **options):
    path = folder / "lmdb"
    if not path.exists():
        write_lmdb(path, records or [record()])
    layer = {"name": "in", "type": "AnnotatedData", "top": ["data", "label"], "source": str(path)}
    net = grouphead.Net([layer | {"batch_size": 24} | options], device=device, phase="train")
    return [(each["data"], each["label"]) for each in (net.forward() for _ in range(count))]


def painted(plane):
    rows, columns = np.nonzero(plane > 127)
    corners = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    return np.divide(corners, plane.shape[::-1] * 2)


def test_the_table_of_boxes(tmp_path, device):
    records = [record(), record(boxes=[]), record(boxes=[]), record(boxes=[])]
    some, none, _ = batches(tmp_path, records, 3, device, batch_size=2, mean_value=5, scale=2)
    assert_close(some[1], [[[[0, 1, 5, *_BOXES[0][1:], 0], [0, 2, 5, *_BOXES[1][1:], 1]]]])
    assert some[0].shape == (2, 3, 60, 80)
    assert np.unique(some[0]).tolist() == [-10, 500]
    assert none[1].tolist() == [[[[-1] * 8]]]


@pytest.mark.parametrize(
    "options",
    [
        {"mirror": True},
        {"crop_size": 30, "mirror": True},
        {"expand_param": {"max_expand_ratio": 3}},
        {"batch_sampler": _WINDOWS},
        {"batch_sampler": _WINDOWS, "expand_param": {"max_expand_ratio": 2}, "crop_size": 36},
    ],
    ids="+".join,
)
def test_boxes_move_with_their_pixels(tmp_path, options):
    ((images, table),) = batches(tmp_path, resize_param=_WARP, **options)
    found = {(int(row[0]), int(row[1])): row[3:7] for row in table[0, 0]}
    assert len({tuple(corners) for corners in found.values()}) >= 4
    for place, image in enumerate(images):
        for label in (1, 2):
            corners = found.get((place, label))
            if corners is not None and min(corners[2:] - corners[:2]) > 0.1:
                assert_close(corners, painted(image[label]), 0.07)
            elif corners is None:
                assert (image[label] > 127).mean() < 0.05


def test_the_canvas_has_the_mean_colour(tmp_path):
    white = record(np.full((20, 20, 3), 255, np.uint8))
    options = {"resize_param": _WARP | {"interp_mode": "NEAREST"}, "mean_value": [10, 20, 30]}
    ((images, _),) = batches(tmp_path, [white], expand_param={"max_expand_ratio": 4}, **options)
    colours = np.unique(np.moveaxis(images, 1, -1).reshape(-1, 3), axis=0)
    assert colours.tolist() == [[0, 0, 0], [245, 235, 225]]


@pytest.mark.parametrize(
    ("constraint", "holds"),
    [
        ({"min_sample_coverage": 0.5}, lambda shown, seen: shown >= 0.45),
        ({"max_sample_coverage": 0.1}, lambda shown, seen: shown <= 0.15),
        ({"min_object_coverage": 0.9}, lambda shown, seen: seen >= 0.85),
        (
            {"min_jaccard_overlap": 0.4},
            lambda shown, seen: 1 / (1 / shown + 1 / seen - 1) >= 0.37,
        ),
    ],
)
def test_windows_meet_their_constraint(tmp_path, constraint, holds):
    """Without a resize, a batch of one shows its window's own size."""
    sampler = _WINDOWS | {"sample_constraint": constraint, "max_sample": 1, "max_trials": 500}
    drawn = batches(tmp_path, [record(boxes=_BOXES[:1])], 12, batch_size=1, batch_sampler=sampler)
    assert len({image.shape for image, _ in drawn}) > 6
    for image, _ in drawn:
        is_painted = image[0, 1] > 127
        assert holds(is_painted.mean(), is_painted.sum() / (24 * 30))


@pytest.mark.parametrize(
    ("constraint", "labels"),
    [
        (None, [1, 2]),
        ({"emit_type": "CENTER"}, [2]),
        ({"emit_type": "MIN_OVERLAP", "emit_overlap": 0.2}, [1, 2]),
        ({"emit_type": "MIN_OVERLAP", "emit_overlap": 0.3}, [2]),
    ],
)
def test_which_boxes_are_emitted(tmp_path, constraint, labels):
    """A quarter of the first box is in the image, and the third has no area."""
    boxes = [(1, 0.8, 0, 1.6, 1), (2, 0.1, 0.1, 0.2, 0.2), (3, 0.5, 0.1, 0.5, 0.2)]
    ((_, table),) = batches(
        tmp_path, [record(pixels(8, 8, 3), boxes)], batch_size=1, emit_constraint=constraint
    )
    assert table[0, 0, :, 1].tolist() == labels


def test_distortions_are_opencvs(tmp_path):
    rgb = pixels(6, 7, 3)
    change = {"saturation_lower": 1.25, "saturation_upper": 1.25}
    hsv = cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV)
    hsv[..., 1] = cv2.convertScaleAbs(hsv[..., 1], alpha=1.25)
    ((images, _),) = batches(tmp_path, [record(rgb)], distort_param=change | {"saturation_prob": 1})
    assert (images == cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR).transpose(2, 0, 1)).all()


def test_brightness_changes_by_chance(tmp_path):
    grey = record(np.full((2, 2, 3), 100, np.uint8))
    change = {"brightness_prob": 0.5, "brightness_delta": 30}
    ((images, _),) = batches(tmp_path, [grey], batch_size=200, distort_param=change)
    levels = images.mean(axis=(1, 2, 3))
    assert 70 <= levels.min() < 75
    assert 125 < levels.max() <= 130
    assert 80 < (levels == 100).sum() < 125


@pytest.mark.parametrize(
    "readers", [{"threads": 3}, pytest.param({"loaders": 2}, marks=pytest.mark.slow)], ids=str
)
def test_readers_do_not_change_the_samples(tmp_path, readers):
    options = {
        "resize_param": _WARP | {"interp_mode": ["AREA", "CUBIC", "LANCZOS4"]},
        "batch_sampler": _WINDOWS,
        "expand_param": {"max_expand_ratio": 2},
        "distort_param": {"hue_prob": 0.5, "hue_delta": 18, "random_order_prob": 0.5},
        "mirror": True,
        "batch_size": 6,
    }
    want, got = (batches(tmp_path, count=2, **options | each) for each in ({"threads": 0}, readers))
    np.testing.assert_equal(got, want)
    assert not np.array_equal(want[0][0], want[1][0])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (datum(pixels(3, 4, 4)), {}, "index 0 .* is not an AnnotatedDatum"),
        (record(pixels(4, 4, 3), [(1, 10, 10, 50, 50)]), {}, "boxes in pixels"),
        (record(pixels(4, 4, 3), [(1, 0, 0, np.nan, 1)]), {}, "NaN"),
        (record(pixels(4, 4, 3), _BOXES[:1] * 2049), {}, "2,049 boxes, over the limit"),
        (record(pixels(4, 4)), {"distort_param": {"hue_prob": 1}}, "set force_color"),
        (record(), {"resize_param": _WARP | {"resize_mode": "FIT_SMALL_SIZE"}}, "resize_mode"),
        (record(), {"resize": 20}, "use resize_param"),
    ],
    ids=range(7),
)
def test_mistakes_are_named(tmp_path, content, options, message):
    with pytest.raises(GroupheadError, match=message):
        batches(tmp_path, [content], **options)
