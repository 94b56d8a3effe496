"""Python layers and scripts that use diffs outside `backward`. Values are worked out in NumPy."""

import numpy as np
import pytest

import grouphead
from grouphead import Net
from tests.nets import assert_close, inputs, layer, python, random

X = random(2, 3)
pytestmark = pytest.mark.parametrize("keep", ["all", ()], ids=["all kept", "compiled"])


class LossInForward(grouphead.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        bottom[0].diff[...] = bottom[0].data * top[0].diff[0]

    def backward(self, top, propagate_down, bottom):
        pass


class DeviceLossInForward(LossInForward):
    def forward(self, bottom, top):
        bottom[0].device_diff[...] = bottom[0].device_data

    def backward(self, top, propagate_down, bottom):
        bottom[0].device_diff[...] *= top[0].device_diff


class LooksThenAdds(LossInForward):
    def forward(self, bottom, top):
        self.shape = bottom[0].diff.shape

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] += bottom[0].data * top[0].diff[0]


class AssignsInForward(LossInForward):
    def setup(self, bottom, top):
        self.blobs.add_blob(3)

    def forward(self, bottom, top):
        self.blobs[0].diff[...] = bottom[0].data.sum(0)

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] *= top[0].diff[0]


@pytest.mark.parametrize("loss", [LossInForward, DeviceLossInForward, LooksThenAdds])
def test_a_bottoms_gradient_arrives_once_in_each_pass(device, keep, loss):
    layers = [inputs(x=X.shape), python("loss", loss, loss_weight=0.5)]
    net = Net(layers, device=device, keep=keep, force_backward=True)
    for x in (X, X, 2 * X):
        net.forward(x=x)
        assert_close(net.backward()["x"], 0.5 * x)


def test_a_parameters_gradient_from_forward_adds_up_over_passes(device, keep):
    layers = [inputs(x=X.shape), python("loss", AssignsInForward, loss_weight=0.5)]
    net = Net(layers, device=device, keep=keep)
    for passes in (1, 2):
        net.forward(x=X)
        net.backward()
        assert_close(net.params["loss"][0].diff, passes * 0.5 * X.sum(0))


def test_a_gradient_from_forward_counts_though_no_backward_runs(keep):
    net = Net([inputs(x=X.shape), python("centre", AssignsInForward)], device="cpu", keep=keep)
    net.forward(x=X)
    assert_close(net.params["centre"][0].diff, X.sum(0))


def test_a_weight_in_a_loss_diff_stays_but_one_given_to_backward_does_not(keep):
    layers = [inputs(x=X.shape), layer("loss", "Power", scale=3, loss_weight=2)]
    net = Net(layers, device="cpu", keep=keep, force_backward=True)
    net.forward(x=X)
    assert_close(net.backward(loss=X)["x"], 3 * X)
    assert_close(net.backward()["x"], np.full(X.shape, 6))
    net.blobs["loss"].diff[...] = -1
    net.forward()
    assert_close(net.backward()["x"], np.full(X.shape, -3))
    net.forward(x=random(5, 3))
    assert_close(net.backward()["x"], np.full((5, 3), 6))
