"""An exported detector gives other programs the detections that `predict` gives."""

import cv2
import numpy as np
import onnxruntime
import pytest

import grouphead
from grouphead.errors import InputError
from tests.nets import assert_close, random

_NET = """input: "data" input_shape {{ dim: [1, {channels}, 3, 4] }}
layer {{ name: "norm" type: "Normalize" bottom: "data" top: "norm" {norm} }}
layer {{ name: "loc" type: "Flatten" bottom: "norm" top: "loc" }}
layer {{ name: "conf" type: "Sigmoid" bottom: "loc" top: "conf" }}
layer {{ name: "priors" type: "PriorBox" bottom: "data" bottom: "data" top: "priors"
         prior_box_param {{ {priors} }} }}
layer {{ name: "out" type: "DetectionOutput" bottom: ["loc", "conf", "priors"] top: "out"
         detection_output_param {{ num_classes: 4 {output} }} }}
"""
_CASES = {
    "defaults": {"channels": 4, "norm": "", "priors": "min_size: 2.5", "output": ""},
    "options": {
        "channels": 32,
        "norm": "norm_param { across_spatial: false scale_filler { value: 3 } }",
        "priors": "min_size: [1, 2.5] max_size: [2, 4.5] aspect_ratio: 2 step: 1.1 "
        "variance: [0.1, 0.1, 0.2, 0.2]",
        "output": "code_type: CENTER_SIZE keep_top_k: 25 nms_param { nms_threshold: 0.4 }",
    },
}


def detector(folder, case):
    (folder / "net.prototxt").write_text(_NET.format(**_CASES[case]))
    return folder / "net.prototxt", random(1, _CASES[case]["channels"], 3, 4)


def best_first(rows):
    return rows[np.argsort(-rows[:, 2])]


@pytest.mark.parametrize("case", _CASES)
def test_opencv_reads_a_caffe_export(tmp_path, case):
    net, data = detector(tmp_path, case)
    files = grouphead.export(net, tmp_path / "out", to="caffe").files
    peer = cv2.dnn.readNetFromCaffe(*map(str, files))
    peer.setInput(data)
    want = best_first(peer.forward()[0, 0])
    for model, weights in ((net, None), files):
        got = grouphead.predict(model, data, weights=weights, device="reference")["out"]
        assert_close(best_first(got), want[want[:, 2] > 0])


def test_onnx_holds_all_but_the_suppression(tmp_path):
    (net, data), blobs = detector(tmp_path, "options"), ["loc", "priors"]
    with pytest.raises(InputError, match=r'"out": it has nothing like DetectionOutput'):
        grouphead.export(net, tmp_path / "net.onnx", to="onnx")
    grouphead.export(net, tmp_path / "net.onnx", to="onnx", blobs=blobs)
    want = grouphead.predict(net, data, blobs=blobs, device="reference")
    got = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(blobs, {"data": data})
    for name, values in zip(blobs, got, strict=True):
        assert_close(values, want[name])
