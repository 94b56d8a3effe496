"""The Crop of HED and of the first FCN, which aligns by itself."""

import numpy as np
import pytest

import grouphead
from grouphead.errors import InputError
from tests.nets import assert_close

SIDE = """
input: "data" input_dim: 1 input_dim: 1 input_dim: 12 input_dim: 16
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv" convolution_param {
  num_output: 1 kernel_size: 3 pad_h: 35 pad_w: 5 weight_filler { value: 1 } } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool"
  pooling_param { pool: AVE kernel_size: 2 stride: 2 } }
layer { name: "up" type: "Deconvolution" bottom: "pool" top: "up" convolution_param {
  num_output: 1 kernel_size: 4 stride: 2 weight_filler { type: "bilinear" } } }
layer { name: "crop" type: "Crop" bottom: "up" bottom: "data" top: "crop" OPTIONS }
"""
LOSS = (
    'layer { name: "loss" type: "SigmoidCrossEntropyLoss" bottom: "crop" bottom: "data" top: "l" }'
)


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(text, fork="", options=""):
        monkeypatch.setenv("GROUPHEAD_CAFFE_FORK", fork)
        (tmp_path / "net.prototxt").write_text(text.replace("OPTIONS", options))
        return grouphead.Net(tmp_path / "net.prototxt", device="reference")

    return load


def spot():
    image = np.zeros((1, 1, 12, 16), np.float32)
    image[..., 4:6, 8:10] = 1
    return image


def centre_of(top):
    return np.float32(
        [(top[0, 0] * place).sum() / top.sum() for place in np.indices(top.shape[2:])]
    )


@pytest.mark.parametrize("fork", ["hed", "fcn"])
def test_a_spot_stays_where_it_was(load, fork, caplog):
    assert_close(centre_of(load(SIDE, fork).forward(data=spot())["crop"]), np.float32([4.5, 8.5]))
    assert not caplog.text


def test_places_are_followed_through_another_crop(load):
    again = """
    layer { name: "wide" type: "Deconvolution" bottom: "crop" top: "wide" convolution_param {
      num_output: 1 kernel_size: 5 weight_filler { value: 1 } } }
    layer { name: "last" type: "Crop" bottom: "wide" bottom: "data" top: "last" }
    """
    for options in ("", "crop_param { offset: 34 offset: 5 }"):
        net = load(SIDE + again, "hed", options)
        wide, last = (net.forward(data=spot(), blobs=["wide"])[name] for name in ("wide", "last"))
        top = 3 if options else 2
        assert (last == wide[..., top : top + 12, 2:18]).all()


def test_the_older_crop_needs_no_setting(load):
    text = """
    input: "data" input_dim: 1 input_dim: 1 input_dim: 12 input_dim: 16
    layers { name: "up" type: DECONVOLUTION bottom: "data" top: "up"
      convolution_param { num_output: 1 kernel_size: 3 weight_filler { value: 1 } } }
    layers { name: "crop" type: CROP bottom: "up" bottom: "data" top: "crop" }
    """
    assert_close(centre_of(load(text).forward(data=spot())["crop"]), np.float32([4.5, 8.5]))


def test_without_the_setting_it_is_bvlcs_and_says_so_once(load, caplog):
    load(SIDE)
    tops = load(SIDE).forward(data=spot(), blobs=["up"])
    assert (tops["crop"] == tops["up"][..., :12, :16]).all()
    (message,) = caplog.messages
    assert "35 pixel(s) out of line" in message
    assert "GROUPHEAD_CAFFE_FORK, to hed" in message


@pytest.mark.parametrize(("fork", "options"), [("bvlc", ""), ("", "crop_param { offset: 0 }")])
def test_a_net_that_says_what_it_means_gets_no_note(load, fork, options, caplog):
    load(SIDE, fork, options)
    assert not caplog.text


def test_bottoms_of_two_scales_are_refused(load):
    with pytest.raises(InputError, match="cannot be aligned"):
        load(SIDE.replace("kernel_size: 4 stride: 2", "kernel_size: 4 stride: 4"), "hed")


@pytest.mark.parametrize(("fork", "weight"), [("hed", 2 * 4 * 188 / 192), ("fcn", 192)])
def test_only_hed_balances_its_loss(load, fork, weight):
    net = load(SIDE + LOSS, fork)
    net.params["up"][0].data[...] = 0
    assert_close(net.forward(data=spot())["l"], weight * np.log(2))


def test_heds_data_layer_needs_the_setting(load):
    data = 'layer { name: "d" type: "ImageLabelmapData" top: "data" top: "label" }'
    with pytest.raises(InputError, match="GROUPHEAD_CAFFE_FORK, to hed or bvlc"):
        load(data + SIDE.split("\n", 2)[2])
