"""SSD's layers against the fork's recorded values, OpenCV and PyTorch."""

import cv2
import numpy as np
import pytest

import grouphead
from grouphead.data.boxes import suppress
from grouphead.errors import GroupheadError
from grouphead.layers.forks.notes import _log_once
from grouphead.training.totals.detection import average_precisions
from tests.layers.forks.ssd import cases
from tests.layers.single import forward, net_of, run
from tests.nets import assert_close, random

_MAP_AND_IMAGE = np.zeros((1, 1, 2, 3)), np.zeros((1, 1, 30, 40))


def assert_as_the_fork(key, *arrays):
    for index, got in enumerate(arrays):
        assert_close(got.reshape(-1), cases.recorded()[f"{key}/{index}"])


def loss_and_gradients(bottoms, **options):
    net = net_of("MultiBoxLoss", *map(np.shape, bottoms), num_classes=cases.CLASSES, **options)
    loss = run(net, *bottoms)
    net.backward()
    return loss, net.blobs["x0"].diff, net.blobs["x1"].diff


@pytest.mark.parametrize("name", cases.PRIOR_BOX)
def test_prior_boxes(name):
    top = forward("PriorBox", *_MAP_AND_IMAGE, **cases.PRIOR_BOX[name])
    assert top.shape[:2] == (1, 2)
    assert_as_the_fork(f"PriorBox/{name}", top)


@pytest.mark.parametrize("name", cases.LOSS)
def test_the_loss_and_its_gradients(name):
    options = cases.LOSS[name]
    results = loss_and_gradients(cases.predictions(options), **options)
    # The recording has both gradients, whatever propagate_down says.
    assert_as_the_fork(f"MultiBoxLoss/{name}", *results[: 1 if "propagate_down" in options else 3])


@pytest.mark.parametrize("name", cases.OUTPUT)
def test_detections(name):
    options = cases.OUTPUT[name] | {"num_classes": cases.CLASSES}
    top = forward("DetectionOutput", *cases.predictions(options)[:3], **options)
    assert top.shape[:2] + top.shape[3:] == (1, 1, 7)
    assert_as_the_fork(f"DetectionOutput/{name}", top)


@pytest.mark.parametrize("name", cases.EVALUATE)
def test_right_and_wrong_detections(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sizes.txt").write_text(cases.SIZES)
    options = cases.EVALUATE[name] | {"num_classes": cases.CLASSES, "batch_size": cases.SAMPLES}
    top = forward("DetectionEvaluate", *cases.detections(), **options)
    assert_as_the_fork(f"DetectionEvaluate/{name}", top)


@pytest.mark.parametrize("version", ["11point", "MaxIntegral", "Integral"])
def test_average_precision(version):
    got = []
    for scores, is_right, boxes in map(cases.ranking, range(20)):
        found = np.column_stack([0 * scores, 0 * scores + 4, scores, is_right, ~is_right])
        rows = np.vstack([[-1, 4, boxes - 1, -1, -1], [0, 4, 2, 0, 0], found, [-1, 4, 1, -1, -1]])
        got.append(average_precisions(rows, version)[4])
    assert_as_the_fork(f"AP/{version}", np.array(got))


def test_on_each_device(device):
    top = forward("PriorBox", *_MAP_AND_IMAGE, device=device, **cases.PRIOR_BOX["ssd"])
    assert_as_the_fork("PriorBox/ssd", top)
    for name in ("ssd", "logistic"):
        results = loss_and_gradients(cases.predictions({}), device=device, **cases.LOSS[name])
        assert_as_the_fork(f"MultiBoxLoss/{name}", *results)


def test_a_loss_weight_scales_the_gradients():
    plain, weighted = (loss_and_gradients(cases.predictions({}), loss_weight=w) for w in (1, 3))
    assert_close(weighted[1], 3 * plain[1])
    assert_close(weighted[2], 3 * plain[2])


@pytest.mark.parametrize("mining_type", ["NONE", "MAX_NEGATIVE"])
def test_the_forks_misplaced_targets_are_noted(mining_type, caplog):
    _log_once.cache_clear()
    shapes = map(np.shape, cases.predictions({}))
    options = {"conf_loss_type": "LOGISTIC", "mining_type": mining_type}
    net_of("MultiBoxLoss", *shapes, num_classes=cases.CLASSES, **options)
    assert ("misplaces the targets" in caplog.text) == (mining_type == "NONE")


def test_a_batch_with_no_box_has_no_loss():
    bottoms = [*cases.predictions({})[:3], np.full((1, 1, 1, 8), -1)]
    assert not any(each.any() for each in loss_and_gradients(bottoms))


@pytest.mark.parametrize("bottom", [0, 1])
@pytest.mark.parametrize("mining_type", ["MAX_NEGATIVE", "HARD_EXAMPLE"])
def test_mining_does_not_hide_nans(bottom, mining_type):
    bottoms = cases.predictions({})
    bottoms[bottom][0] = np.nan
    assert np.isnan(loss_and_gradients(bottoms, mining_type=mining_type, sample_size=5)[0])


def test_suppression_of_many_boxes_is_opencvs():
    rng = np.random.default_rng(0)
    corners, sizes = rng.integers(0, 300, (1200, 2)), rng.integers(5, 40, (1200, 2))
    want = cv2.dnn.NMSBoxes(np.hstack([corners, sizes]), np.linspace(1, 0.5, 1200), 0, 0.31)
    assert suppress(np.float32(np.hstack([corners, corners + sizes])), 0.31) == list(want)


# From PyTorch's autograd: the gradients of the bottom, and of the scale.
_NORMALIZE_GRADIENTS = [
    (
        [
            0.15749,
            0.14732,
            -0.37565,
            0.90078,
            -0.14587,
            0.74503,
            0.83718,
            0.43805,
            -0.00906,
            0.13106,
            -0.30224,
            -0.29443,
        ],
        [-0.83944, -0.19395, -0.58929],
    ),
    (
        [
            0.7044,
            0.24165,
            -0.94014,
            -1.56812,
            -0.87859,
            0.68082,
            0.61278,
            0.51461,
            0.01162,
            -0.41323,
            -0.34885,
            0.16606,
        ],
        [-1.1886],
    ),
]


@pytest.mark.parametrize("is_whole", [False, True])
def test_normalize_has_pytorchs_gradients(is_whole):
    x = np.linspace(-1, 2, 12).reshape(2, 3, 1, 2)
    net = net_of("Normalize", x.shape, across_spatial=is_whole, channel_shared=is_whole)
    (scale,) = net.params["it"]
    assert scale.data.tolist() == (1 if is_whole else [1, 1, 1])
    scale.data[...] = 2 if is_whole else [2, -1, 0.5]
    run(net, x)
    net.backward(y0=np.cos(np.arange(12)).reshape(x.shape))
    for got, want in zip((net.blobs["x0"], scale), _NORMALIZE_GRADIENTS[is_whole], strict=True):
        assert_close(got.diff.reshape(-1), want)


_HEAD = """input: "data" input_shape { dim: [1, 12, 4, 5] }
input: "image" input_shape { dim: [1, 3, 40, 50] }
layer { name: "norm" type: "Normalize" bottom: "data" top: "norm"
        norm_param { across_spatial: false channel_shared: false
                     scale_filler { type: "uniform" min: 1 max: 3 } } }
layer { name: "perm" type: "Permute" bottom: "norm" top: "perm"
        permute_param { order: [0, 2, 3, 1] } }
layer { name: "loc" type: "Flatten" bottom: "perm" top: "loc" }
layer { name: "conf" type: "Sigmoid" bottom: "loc" top: "conf" }
layer { name: "priors" type: "PriorBox" bottom: "data" bottom: "image" top: "priors"
        prior_box_param { min_size: 12 aspect_ratio: 2 flip: true clip: false
                          variance: [0.1, 0.1, 0.2, 0.2] } }
layer { name: "out" type: "DetectionOutput" bottom: ["loc", "conf", "priors"] top: "out"
        detection_output_param { num_classes: 4 share_location: true background_label_id: 0
          code_type: CENTER_SIZE keep_top_k: 30 confidence_threshold: 0.5
          nms_param { nms_threshold: 0.45 top_k: 20 } } }
"""


def test_a_head_gives_opencvs_detections(tmp_path):
    prototxt, weights = tmp_path / "net.prototxt", tmp_path / "net.caffemodel"
    prototxt.write_text(_HEAD)
    feeds = {"data": random(1, 12, 4, 5), "image": random(1, 3, 40, 50)}
    net = grouphead.Net(prototxt, device="reference", phase="test")
    net.save(weights)
    peer = cv2.dnn.readNetFromCaffe(str(prototxt), str(weights))
    for name, values in feeds.items():
        peer.setInput(values, name)
    # OpenCV lists them by score alone.
    got = net.forward(feeds)["out"][0, 0]
    assert_close(got[np.argsort(-got[:, 2])], peer.forward()[0, 0])


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("MultiBoxLoss", {"num_classes": 4}, "4 numbers for each of 40 priors"),
        ("MultiBoxLoss", {"background_label_id": 1}, "class 1, which is background_label_id"),
        ("MultiBoxLoss", {"do_neg_mining": False}, "contradicts mining_type"),
        ("MultiBoxLoss", {"share_location": False}, "needs mining_type: NONE"),
        ("MultiBoxLoss", {"nms_param": {}}, "without a top_k"),
        ("DetectionOutput", {"visualize": True}, "visualize is not supported"),
        (
            "DetectionOutput",
            {"save_output_param": {"output_directory": "x"}},
            "needs output_format",
        ),
        ("DetectionEvaluate", {"num_classes": 2}, "class 2, but num_classes is 2"),
        ("DetectionEvaluate", {"name_size_file": "absent", "batch_size": 3}, "absent"),
    ],
)
def test_mistakes_are_named(kind, options, message):
    bottoms = cases.detections() if kind == "DetectionEvaluate" else cases.predictions({})
    with pytest.raises(GroupheadError, match=message):
        forward(kind, *bottoms, **{"num_classes": cases.CLASSES} | options)
