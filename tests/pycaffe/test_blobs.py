"""What tests/differential leaves out: notices, errors, and where we are kinder than Caffe."""

from pathlib import Path

import numpy as np
import pytest

import grouphead
from grouphead import InputError
from grouphead import pycaffe as caffe
from tests.nets import assert_close, random
from tests.pycaffe.scripts import write

X = random(2, 3)
DENSE = "inner_product_param { num_output: 3 }"
LOSS = ("EuclideanLoss", "y x", "loss")


def net_file(*layers):
    lines = ['force_backward: true input: "x" input_shape { dim: 2 dim: 3 }']
    for number, (kind, bottoms, top, *options) in enumerate(layers):
        read = " ".join(f'bottom: "{name}"' for name in bottoms.split())
        lines.append(
            f'layer {{ name: "l{number}" type: "{kind}" {read} top: "{top}" {" ".join(options)} }}'
        )
    return write("net.prototxt", "\n".join(lines))


@pytest.mark.parametrize(
    ("layers", "fault"),
    [
        ([("Sigmoid", "x", "y"), ("Dropout", "y", "y"), LOSS], 'what the gradient of "l0" needs'),
        ([("Flatten", "x", "y"), ("TanH", "y", "y"), LOSS], 'blob "x" for its other readers'),
        ([("TanH", "x", "y"), LOSS, ("Power", "loss", "z")], 'the loss weight of "l1"'),
        ([("Bias", "x", "y"), ("TanH", "y", "y", "loss_weight: 1")], "its loss weight"),
    ],
)
def test_a_net_that_caffe_gets_wrong_is_noted(caplog, layers, fault):
    path = net_file(*layers)
    caffe.Net(path, caffe.TRAIN)
    grouphead.Net(path, phase="train", device="cpu")
    script, job = caplog.messages
    assert fault in script
    assert "as in Caffe" in script
    assert fault in job
    assert "results there differ" in job


def test_the_usual_chains_in_place_are_not_noted(caplog):
    chain = [(kind, "y", "y") for kind in ("BatchNorm", "Scale", "ReLU", "Dropout")]
    caffe.Net(net_file(("InnerProduct", "x", "y", DENSE), *chain, LOSS), caffe.TRAIN)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("layers", "slope"),
    [
        ([("Power", "x", "x", "power_param { power: 2 }"), ("Split", "x", "y")], 2 * X),
        ([("BNLL", "x", "x"), ("Split", "x", "y")], 1 / (1 + np.exp(-X))),
        (
            [
                ("Reshape", "x", "r", "reshape_param { shape { dim: 0 dim: 3 } }"),
                ("Flatten", "r", "y"),
            ],
            1,
        ),
    ],
)
def test_the_true_gradient_where_caffe_loses_it(mode, layers, slope):
    net = caffe.Net(net_file(*layers), caffe.TRAIN)
    net.forward(x=X)
    assert_close(net.backward(y=X + 1)["x"], (X + 1) * slope)


def test_flatten_ignores_propagate_down_as_in_caffe():
    flatten = ("Flatten", "h", "y", "propagate_down: false")
    first = ("Bias", "x", "h", "loss_weight: 2")
    path = net_file(first, flatten, ("Power", "y", "z", "loss_weight: 3"))
    text = Path(path).read_text().replace("force_backward: true", "")
    net = caffe.Net(write("net.prototxt", text), caffe.TRAIN)
    net.forward()
    net.backward()
    assert_close(net.blobs["h"].diff, np.full(X.shape, 5))


def test_a_resized_parameter_can_be_saved_but_not_run():
    net = caffe.Net(net_file(("InnerProduct", "x", "y", DENSE)), caffe.TEST)
    net.forward()
    for blob, values in zip(net.params["l0"], (random(5, 3), random(5)), strict=True):
        blob.reshape(*values.shape)
        blob.data[...] = values
    net.save("wide.caffemodel")
    with pytest.raises(InputError, match="parameter 0 was reshaped to 5"):
        net.forward()
    path = net_file(("InnerProduct", "x", "y", DENSE.replace("3", "5")))
    wide = caffe.Net(path, caffe.TEST, weights="wide.caffemodel")
    assert_close(wide.forward(x=X)["y"], X @ random(5, 3).T + random(5))


class SizesItsWeights(caffe.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(1)

    def reshape(self, bottom, top):
        self.blobs[0].reshape(*bottom[0].shape)
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data + self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += top[0].diff


def test_a_python_layer_can_resize_its_parameter(mode):
    options = f'python_param {{ module: "{__name__}" layer: "SizesItsWeights" }}'
    net = caffe.Net(net_file(("Python", "x", "y", options)), caffe.TRAIN)
    net.blobs["x"].reshape(4, 3)
    net.reshape()
    net.params["l0"][0].data[...] = 2
    assert_close(net.forward()["y"], np.full((4, 3), 2))
    net.backward(y=random(4, 3))
    assert_close(net.params["l0"][0].diff, random(4, 3))


def test_a_test_net_runs_backward_without_touching_the_solvers_diffs():
    path = net_file(("InnerProduct", "x", "y", DENSE), LOSS)
    settings = 'base_lr: 0.1 lr_policy: "fixed" test_iter: 1 test_interval: 9 max_iter: 9'
    solver = caffe.get_solver(write("solver.prototxt", f'net: "{path}" {settings}'))
    (net,) = solver.test_nets
    net.forward(x=X)
    net.backward()
    assert_close(net.params["l0"][1].diff, -X.mean(0))
    assert not solver.net.params["l0"][1].diff.any()
