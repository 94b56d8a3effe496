import copy

import numpy as np
import pytest
from google.protobuf import text_format

import grouphead
from grouphead import InputError
from grouphead import pycaffe as caffe
from grouphead.pycaffe import params as P  # noqa: N812
from grouphead.pycaffe.coord_map import coord_map_from_to, crop
from grouphead.pycaffe.proto import caffe_pb2
from tests.pycaffe.scripts import L, spec_with_inputs


def parsed(text):
    return text_format.Parse(text, caffe_pb2.NetParameter())


def test_assigned_tops_name_their_layers_and_blobs():
    n = caffe.NetSpec()
    n.data, n.label = L.Data(
        source="db", backend=P.Data.LMDB, transform_param={"mean_value": [1, 2]}, ntop=2
    )
    n["conv/1"] = L.Convolution(
        n.data, kernel_size=3, weight_filler={"type": "xavier"}, param=[{"lr_mult": 1}, {}]
    )
    n.relu = L.ReLU(n["conv/1"], in_place=True)
    n.loss = L.SoftmaxWithLoss(
        L.Pooling(n.relu, pool=P.Pooling.AVE), n.label, name="cost", include={"phase": caffe.TEST}
    )
    n.quiet = L.Silence(n.label, ntop=0)
    want = parsed("""
        layer { name: "data" type: "Data" top: "data" top: "label"
                data_param { source: "db" backend: LMDB } transform_param { mean_value: [1, 2] } }
        layer { name: "conv/1" type: "Convolution" bottom: "data" top: "conv/1"
                param { lr_mult: 1 } param { }
                convolution_param { kernel_size: 3 weight_filler { type: "xavier" } } }
        layer { name: "relu" type: "ReLU" bottom: "conv/1" top: "conv/1" }
        layer { name: "Pooling1" type: "Pooling" bottom: "conv/1" top: "Pooling1"
                pooling_param { pool: AVE } }
        layer { name: "cost" type: "SoftmaxWithLoss" bottom: "Pooling1" bottom: "label" top: "loss"
                include { phase: TEST } }
        layer { name: "quiet" type: "Silence" bottom: "label" }
    """)
    assert n.to_proto() == want == parsed(str(copy.copy(n).to_proto()))


def test_unassigned_tops_are_numbered_by_type_in_running_order():
    first, second = L.DummyData(ntop=2)
    active = L.ReLU(first, in_place=True)
    net = caffe.to_proto(L.Eltwise(L.ReLU(second), active), active)
    assert [(each.name, each.bottom, each.top) for each in net.layer] == [
        ("DummyData1", [], ["DummyData1", "DummyData2"]),
        ("ReLU1", ["DummyData2"], ["ReLU1"]),
        ("ReLU2", ["DummyData1"], ["DummyData1"]),
        ("Eltwise1", ["ReLU1", "DummyData1"], ["Eltwise1"]),
    ]


def test_options_may_be_tuples_numpy_values_and_enum_names():
    top = L.Deconvolution(
        bottom="x", num_output=np.int64(2), kernel_size=(3, 1), pad=np.array([1, 0]), engine="CAFFE"
    )
    assert top.to_proto() == parsed("""
        layer { name: "Deconvolution1" type: "Deconvolution" bottom: "x" top: "Deconvolution1"
                convolution_param { num_output: 2 kernel_size: [3, 1] pad: [1, 0] engine: CAFFE } }
    """)


def test_a_net_may_be_deeper_than_pythons_stack():
    top = L.Input()
    for _ in range(1500):
        top = L.TanH(top)
    assert top.to_proto().layer[-1].name == "TanH1500"


@pytest.mark.parametrize(
    ("top", "cause"),
    [
        (L.Convolution(kernal_size=3), '"x": unknown option "kernal_size"; did you mean "kernel_'),
        (L.Convolution(weight_filler={"sdt": 1}), 'did you mean "std"'),
        (L.Convolution(weight_filler="xavier"), "give a dict of the fields of FillerParameter"),
        (L.Convolution(pad=3 / 2), r'"pad" cannot be 1.5.*use //'),
        (L.ReLU(in_place=True), "in_place needs a bottom"),
        (L.Data(ntop=2), "is a tuple, not a top"),
    ],
)
def test_mistakes_name_the_layer_and_the_fix(top, cause):
    n = caffe.NetSpec()
    n.x = top
    with pytest.raises(InputError, match=cause):
        n.to_proto()


def test_a_bottom_must_be_a_top_that_exists():
    n = spec_with_inputs(data=(1,))
    with pytest.raises(AttributeError, match='did you mean "data"'):
        L.ReLU(n.dta)
    with pytest.raises(TypeError, match="ReLU input 0 is not a Top"):
        L.ReLU("data")


def down_and_up(pad):
    n = spec_with_inputs(data=(1, 1, 40, 40))
    n.conv = L.Convolution(n.data, num_output=1, kernel_size=3, pad=pad)
    n.pool = L.Pooling(L.ReLU(n.conv, in_place=True), kernel_size=2, stride=2)
    n.up = L.Deconvolution(n.pool, convolution_param={"kernel_size": 4, "stride": 2})
    return n


def test_a_crop_undoes_the_padding_and_the_upsampling():
    # The convolution moves a pixel by its pad less 1, and the pair after it by (4 - 2) / 2.
    n = down_and_up(pad=[5, 9])
    n.score = crop(n.up, n.data)
    layer = n.to_proto().layer[-1]
    assert (layer.bottom, layer.crop_param.axis) == (["up", "data"], 2)
    assert layer.crop_param.offset == [5, 9]
    _, scale, shift = coord_map_from_to(n.score, n.data)
    assert (scale.tolist(), shift.tolist()) == ([1], [0, 0])


@pytest.mark.parametrize(
    ("tops", "cause"),
    [
        (lambda n: (n.pool, n.data), "scales differ"),
        (lambda n: (n.data, n.up), "whole number from 0 up"),
        (lambda n: (L.InnerProduct(n.up), n.data), "PASS_THROUGH_LAYERS"),
    ],
)
def test_blobs_that_cannot_be_aligned_are_refused(tops, cause):
    with pytest.raises(InputError, match=cause):
        crop(*tops(down_and_up(pad=5)))


def test_a_jobs_builder_may_return_the_proto(tmp_path):
    (tmp_path / "spec_builder.py").write_text(
        "import caffe\n"
        "def build(value):\n"
        "    n = caffe.NetSpec()\n"
        "    n.x = caffe.layers.DummyData(shape={'dim': [1, 2]}, data_filler={'value': value})\n"
        "    n.y = caffe.layers.InnerProduct(n.x, num_output=1, loss_weight=1)\n"
        "    return n.to_proto()\n"
    )
    (tmp_path / "job.yaml").write_text(
        'net: {builder: "spec_builder:build", args: {value: 3}}\n'
        "batch_size: 1\n"
        "solver: {base_lr: 0.5, max_iter: 1}\n"
    )
    solver = grouphead.Solver(tmp_path / "job.yaml", device="cpu")
    solver.step()
    # As in a prototxt, the weights start at zero.
    assert solver.net.params["y"][0].data.tolist() == [[-1.5, -1.5]]


def test_the_methods_of_ssds_fork_hide_no_top():
    net = caffe.NetSpec()
    net.data = L.Input(shape={"dim": [1, 2]})
    net.relu, net.spare = L.ReLU(net.data), L.TanH(net.data)
    del net["spare"]
    net.update("relu", {"negative_slope": 0.5})
    assert (net.keys(), net.vals()) == (["data", "relu"], [net.data, net.relu])
    assert net.to_proto().layer[-1].relu_param.negative_slope == 0.5
    net.keys = top = L.TanH(net.relu)
    assert net.keys is top
