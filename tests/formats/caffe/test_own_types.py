"""Users' classes under the names of missing types, and the errors that lead users to them."""

import json

import numpy as np
import pytest

import grouphead
from grouphead.formats.caffe import own_types
from grouphead.formats.caffe.layer_types import explain_type
from grouphead.formats.job_files import dump_job
from grouphead.formats.net_files import load_net
from tests.spec.refusals import assert_survives_mutation, refusal

_INPUT = 'input: "x" input_shape { dim: 1 dim: 2 }\n'
_NET = (
    _INPUT
    + """layer { name: "w" bottom: "x" top: "w"  # warp_param {
  warp_param { gain: 2.5f shift: 1
               shift: -0x10 mode: LINEAR, note: 'a "b" \\303\\251' on: True }
  transform_param: < inner { sizes: [3] } >
  type: "Warp" }
layer { name: "r" type: "ReLU" bottom: "w" top: "r" relu_param { negative_slope: 0.5 } }
"""
)


class Warp(grouphead.TracedLayer):
    def setup(self, x):
        others = dict.fromkeys(("mode", "note", "on", "inner"))
        fields = grouphead.read_fields(self.param_str, gain=1, shift=[], **others)
        self.gain, self.shift = fields.gain, fields.shift

    def forward(self, x):
        return x * self.gain + self.shift


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(own_types, "_registered", {})

    def write(text):
        (tmp_path / "net.prototxt").write_text(text)
        return tmp_path / "net.prototxt"

    return write


def named(path, kind="Warp"):
    return load_net({"path": path, "layer_types": {kind: "warps:Warp"}})


def test_fields_arrive_as_json_and_lines_stay(write):
    _, warp, relu = named(write(_NET)).layers
    assert (warp.type, warp.options["module"], warp.options["layer"]) == ("Python", "warps", "Warp")
    assert json.loads(warp.options["param_str"]) == {
        "gain": 2.5,
        "shift": [1, -16],
        "mode": "LINEAR",
        "note": 'a "b" \xe9',
        "on": True,
        "inner": {"sizes": [3]},
    }
    assert (relu.origin.line, relu.options) == (7, {"negative_slope": 0.5})


def test_a_registered_class_runs(write):
    grouphead.register_layer("Warp", Warp)
    net = grouphead.Net(write(_NET), device="reference")
    np.testing.assert_array_equal(net.forward(x=np.float32([[2, 4]]))["r"], [[6, -3]])


@pytest.mark.parametrize(
    ("wiring", "tops", "weights"),
    [
        ("", ("l",), (1,)),
        ('top: "a" top: "b"', ("a", "b"), (1, 0)),
        ('top: "a" loss_weight: 3', ("a",), (3,)),
    ],
)
def test_a_loss_counts_as_in_caffe(write, wiring, tops, weights):
    path = write(_INPUT + f'layer {{ name: "l" type: "FocalLoss" bottom: "x" {wiring} }}')
    loss = named(path, "FocalLoss").layers[-1]
    assert (loss.top, loss.loss_weight) == (tops, weights)


def test_a_resolved_job_needs_no_variable_and_takes_none(write, tmp_path, monkeypatch):
    write(_NET)
    job, resolved = tmp_path / "job.yaml", tmp_path / "resolved.yaml"
    job.write_text("net: net.prototxt\nbatch_size: 1\nsolver: {base_lr: 1, max_iter: 1}")
    plain = grouphead.load_job(job, ["net.layer_types.Warp=warps:Warp"])
    resolved.write_text(dump_job(plain))
    monkeypatch.setenv("GROUPHEAD_CAFFE_LAYERS", "Other=a:B, Warp=warps:Warp")
    monkeypatch.setenv("GROUPHEAD_CAFFE_FORK", "HED")
    assert grouphead.load_job(resolved).net == plain.net
    assert grouphead.load_job(job, ["net.fork=enet"]).net.fork == "enet"
    resolved.write_text(dump_job(grouphead.load_job(job)))
    monkeypatch.delenv("GROUPHEAD_CAFFE_LAYERS")
    monkeypatch.setenv("GROUPHEAD_CAFFE_FORK", "segnet")
    assert grouphead.load_job(resolved).net == plain.net.model_copy(update={"fork": "hed"})


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("GROUPHEAD_CAFFE_LAYERS", "Warp=warps.py", 'has "Warp=warps.py"; write Type=module:Class'),
        ("GROUPHEAD_CAFFE_FORK", "segent", 'did you mean "segnet"?'),
    ],
)
def test_a_bad_variable_is_named(write, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    said = refusal(load_net, write(_INPUT))
    assert said.startswith(variable)
    assert message in said


def test_mistakes_in_fields_are_refused(write):
    assert 'did you mean "gain"' in refusal(grouphead.read_fields, '{"gian": 1}', gain=1)
    assert "takes one value" in refusal(grouphead.read_fields, '{"gain": [1, 2]}', gain=1)
    assert grouphead.read_fields('{"sizes": 3}', sizes=[], gain=1).sizes == [3]
    assert ":5: " in refusal(named, write(_NET.replace("inner", "gain")))
    assert "module:Class" in refusal(load_net, {"path": "a", "layer_types": {"A": "a.py"}})
    assert "top level" in refusal(grouphead.register_layer, "Warp", type("Local", (), {}))


def test_mutated_files_are_read_or_refused(tmp_path):
    assert_survives_mutation(named, tmp_path / "net.prototxt", _NET.encode(), count=100)


@pytest.mark.parametrize("fields", ["", "focal_loss_param { gamma: 2 }"])
def test_a_forks_type_is_named_once_and_with_no_other_layer(write, fields):
    path = write(f'layer {{ name: "a" type: "FocalLoss" top: "a" {fields} }}\n' * 150)
    lines = refusal(grouphead.Net, path).splitlines()
    assert len(lines) == 1 + bool(fields)
    assert "is from the forks for focal loss" in lines[0]
    assert "GROUPHEAD_CAFFE_LAYERS" in lines[0]
    assert all(line.endswith("(and in 149 more place(s))") for line in lines)
    assert "did you mean" not in "".join(lines)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("Conv", "Convolution"), ("RLeU", "ReLU"), ("Softmax_With_Los", "SoftmaxWithLoss")]
    + [(name, None) for name in ("DiceLoss", "BNN", "NormLoss", "Unpooling2D")],
)
def test_only_a_slip_gets_a_suggestion(write, typed, meant):
    said = refusal(grouphead.Net, write(f'layer {{ name: "a" type: "{typed}" top: "a" }}'))
    assert (f'did you mean "{meant}"?' if meant else "register a Python class") in said


def test_a_type_that_two_forks_have_names_both():
    assert "is from the forks of NVIDIA and FlowNet" in explain_type("L1Loss", ["SmoothL1Loss"])
