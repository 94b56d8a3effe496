"""A net from Caffe says where Caffe's shared memory changes what it computes."""

import pytest

import grouphead

_NET = """
layer { name: "data" type: "Input" top: "data" input_param { shape { dim: [2, 3] } } }
layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
        inner_product_param { num_output: 3 } }
layer { name: "it" type: "%s" bottom: "fc" top: "it" propagate_down: %s }
layer { name: "loss" type: "EuclideanLoss" bottom: "it" bottom: "%s" top: "loss" }
"""


@pytest.mark.parametrize(
    ("parts", "is_noted"),
    [
        (("Softmax", "false", "fc"), True),
        (("Softmax", "true", "fc"), False),
        (("Softmax", "false", "data"), False),
        (("TanH", "false", "fc"), False),
    ],
)
def test_an_ignored_propagate_down_is_noted_beside_another_reader(
    parts, is_noted, tmp_path, caplog
):
    (tmp_path / "net.prototxt").write_text(_NET % parts)
    grouphead.Net(tmp_path / "net.prototxt", phase="train", device="reference")
    assert ('"it": in Caffe it ignores propagate_down' in caplog.text) == is_noted
