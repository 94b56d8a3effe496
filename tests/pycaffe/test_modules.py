"""The corners of Caffe's package: its inner modules, `draw`, `Detector` and a layer's phase."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image

import grouphead
from grouphead import pycaffe as caffe

NET = """
input: "data" input_shape { dim: [2, 3, 8, 8] }
layer { name: "pool" type: "Pooling" bottom: "data" top: "mean"
        pooling_param { pool: AVE kernel_size: 8 } }
layer { name: "fc" type: "InnerProduct" bottom: "data" top: "a<b>" include { phase: TRAIN }
        param { lr_mult: 3 } inner_product_param { num_output: 17 } }
"""


def test_the_inner_modules_have_the_packages_names():
    from caffe._caffe import Layer, set_mode_cpu
    from caffe.pycaffe import Net

    assert (Layer, set_mode_cpu, Net) == (caffe.Layer, caffe.set_mode_cpu, caffe.Net)
    assert caffe._caffe.SGDSolver is caffe.pycaffe.SGDSolver is caffe.SGDSolver


def test_a_caffe_layers_phase_is_in_capitals_and_compares_as_ever():
    Path("phased.py").write_text("import caffe\nclass Phased(caffe.Layer): pass")
    Path("net.prototxt").write_text(
        'layer { name: "a" type: "Python" python_param { module: "phased" layer: "Phased" } }'
    )
    phase = caffe.Net("net.prototxt", caffe.TEST).layers[0].phase
    assert {"TRAIN": 0, "TEST": 1}[str(phase)] == 1
    assert phase == caffe.TEST == grouphead.Phase.TEST == phase
    assert phase == "test" == str(phase)
    assert phase != "train" != str(phase)
    assert ["train", "test"][phase] == "test"
    assert str(grouphead.Phase.TEST) == "test"


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_a_picture_has_the_layers_and_blobs_of_its_phase():
    net = text_format.Parse(NET, caffe.proto.caffe_pb2.NetParameter())

    def words(**options):
        caffe.draw.draw_net_to_file(net, "net.svg", **options)
        return {each.text for each in ElementTree.parse("net.svg").iterfind(".//{*}text")}

    test = {"input", "Input", "data", "pool", "Pooling", "pool AVE, kernel_size 8", "mean"}
    assert words(phase=caffe.TEST) == test
    assert words(display_lrm=True) == test | {"fc", "InnerProduct", "lr_mult 3", "17", "a<b>"}
    assert caffe.draw.draw_net(net, "TB").startswith(b"\x89PNG")


@pytest.mark.parametrize(("pad", "share"), [(None, 1), (2, 6 * 6 / 64)])
def test_a_detector_scores_each_window_with_the_mean_beyond_the_edge(pad, share):
    Path("net.prototxt").write_text(NET + 'layer { name: "w" type: "Bias" bottom: "mean" top: "w"}')
    caffe.Net("net.prototxt", caffe.TEST).save("net.caffemodel")
    pixels = np.zeros((40, 80, 3), np.uint8)
    pixels[:, :40], pixels[:, 40:] = (50, 60, 70), (10, 20, 30)
    Image.fromarray(pixels).save("halves.png")
    options = {"mean": np.array([1, 2, 3]), "raw_scale": 255, "channel_swap": (2, 1, 0)}
    detector = caffe.Detector("net.prototxt", "net.caffemodel", context_pad=pad, **options)
    windows = [(0, 0, 15, 15), (15, 55, 24, 64), (15, 15, 24, 24)]
    found = detector.detect_windows([("halves.png", windows)])
    assert [each["window"] for each in found] == windows
    expected = [share * np.array([69, 58, 47]), [29, 18, 7], [69, 58, 47]]
    assert np.allclose([each["prediction"].ravel() for each in found], expected, atol=1e-3)
