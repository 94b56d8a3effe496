"""OpenCV computes a Caffe export as we do, unless it refuses it or a note says otherwise."""

from collections import Counter

import cv2
import numpy as np
import pytest
from google.protobuf import text_format

import grouphead
from grouphead.formats.caffe import messages
from tests.deployment.models import declared, run_opencv, write_net
from tests.deployment.random_nets import random_net
from tests.recorded import assert_agrees


def outcome(layers, values, folder, caplog):
    files, net = write_net(folder, layers)
    want = net.forward(data=values)
    caplog.clear()
    written = grouphead.export(out=folder, to="caffe", **files).files
    if "OpenCV would misread" in caplog.text:
        return "noted"
    assert_agrees(grouphead.Net(*written, device="reference").forward(data=values), want, 1e-4)
    exported = text_format.Parse(written[0].read_text(), messages.NetParameter()).layer
    makers = {top: (each.name, place) for each in exported for place, top in enumerate(each.top)}
    try:
        other = cv2.dnn.readNetFromCaffe(*map(str, written))
        other.enableWinograd(False)
        other.setInput(values, "data")
        tops = other.forwardAndRetrieve([makers[name][0] for name in want])
    except cv2.error:
        return "refused"
    got = {name: each[makers[name][1]].ravel() for name, each in zip(want, tops, strict=True)}
    assert_agrees(got, {name: each.ravel() for name, each in want.items()}, 1e-4)
    return "agrees"


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 100), marks=pytest.mark.slow)], ids=str
)
def test_random_nets(seeds, tmp_path, caplog):
    outcomes = Counter(outcome(*random_net(seed), tmp_path, caplog) for seed in seeds)
    assert outcomes["agrees"] >= 0.8 * len(seeds)


def layer(kind, **options):
    return {"name": kind.lower(), "type": kind, **options}


IMAGE = (2, 4, 4, 4)
CONV = layer("Convolution", num_output=4, kernel_size=1)
GROUPED = layer("Deconvolution", num_output=4, group=2, kernel_size=4, stride=2, pad=1)
DEPTHWISE = layer("Convolution", num_output=4, group=4, kernel_size=3, pad=1)
REWRITTEN = {
    "grouped, then a scale": (IMAGE, GROUPED, layer("Scale")),
    "grouped, then in place": (IMAGE, GROUPED, layer("BatchNorm", top="deconvolution")),
    "a scale for each row": (IMAGE, CONV, layer("Scale", axis=2)),
    "a bias for each column": (IMAGE, layer("BatchNorm"), layer("Bias", axis=-1)),
    "a product on the last axis": (
        IMAGE,
        layer("InnerProduct", num_output=4, axis=3),
        layer("PReLU"),
    ),
    "a sum of rows": ((2, 4), layer("Eltwise", bottom=["data"] * 2), layer("BatchNorm")),
    "a large eps": (IMAGE, layer("MVN", eps=0.1)),
    "only centred": (IMAGE, layer("MVN", normalize_variance=False), layer("Scale")),
    "a large window": (IMAGE, layer("Pooling", pool="AVE", kernel_size=[5, 3], stride=2)),
    "depthwise on one row": ((2, 4, 1, 6), DEPTHWISE),
    "depthwise and dilated": (IMAGE, DEPTHWISE | {"dilation": 2}),
    "one tap, padded": (IMAGE, layer("Deconvolution", num_output=2, kernel_size=1, pad=1)),
    "an unread copy": (IMAGE, layer("Split", top=["a", "b"]), layer("TanH", bottom="b")),
    "a shared scale": (IMAGE, layer("Normalize", across_spatial=False)),
    "a norm for each sample": (IMAGE, layer("Normalize", channel_shared=False)),
    "one tile": ((1, 4, 2, 5), layer("Tile", tiles=1)),
    "a square, then a shift": (IMAGE, layer("Power", power=2), layer("ReLU6")),
    "shrunk": (IMAGE, layer("Interp", shrink_factor=2)),
}
NOTED = {
    "batch statistics": ((1, 4, 4, 4), layer("BatchNorm", use_global_stats=False)),
    "an empty window": (IMAGE, layer("Pooling", kernel_size=1, stride=2)),
    "large filters": (IMAGE, layer("Convolution", num_output=1, kernel_size=5, stride=2)),
    "another image": (IMAGE, layer("PriorBox", bottom=["data"] * 2, min_size=2, img_size=9)),
}


@pytest.mark.parametrize("name", [*REWRITTEN, *NOTED])
def test_each_known_fault(name, tmp_path, caplog):
    shape, *layers = (REWRITTEN | NOTED)[name]
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    got = outcome(declared(layers, data=shape), values, tmp_path, caplog)
    assert got == ("noted" if name in NOTED else "agrees")


def test_two_inputs_are_joined(tmp_path):
    inputs = {"a": np.full((1, 2, 3, 3), 2), "b": np.full((1, 1, 3, 3), 3)}
    shapes = {name: values.shape for name, values in inputs.items()}
    files, _ = write_net(tmp_path, declared([layer("Concat", bottom=["a", "b"])], **shapes))
    written = grouphead.export(out=tmp_path, to="caffe", **files).files
    np.testing.assert_equal(run_opencv(written, inputs), np.concatenate([*inputs.values()], 1))
