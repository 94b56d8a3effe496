import json

import pytest
from google.protobuf import text_format

from grouphead.formats.caffe import messages as caffe_messages
from grouphead.formats.caffe.nets import upgrade_net
from grouphead.formats.caffe.prototxt import parse_prototxt
from grouphead.formats.net_files import load_net
from grouphead.spec.net import NetState, ParamSpec, StateRule
from tests.formats.reference import reference_files
from tests.spec.refusals import assert_survives_mutation, refusal

CURRENT = """name: "net"
input: "data" input_shape { dim: [1, 3, 8, 8] }
layer {
  name: "conv" type: "Convolution" bottom: "data" top: "conv"
  param { lr_mult: 0.1 }
  convolution_param {
    num_output: 4  # a comment with a }
    kernel_size: 3
    kernel_size: 5
    weight_filler { type: "gaussian"
                    std: 0.01 }
  }
  pooling_param { stride: 2 }
}
layer { name: "loss" type: "SoftmaxWithLoss" include { phase: TRAIN } phase: TEST
        softmax_param { axis: 1 } loss_param { normalization: FULL } }
"""
V1 = """layers { name: "in" type: DATA top: "data" data_param { source: "db" scale: 0.5 } }
layers { name: "fc" type: INNER_PRODUCT bottom: "data" top: "fc" param: "w"
  blobs_lr: 1 blobs_lr: 2 weight_decay: 0 blob_share_mode: PERMISSIVE
  inner_product_param { num_output: 2 } }
"""
V0 = """input: "data" input_dim: 1 input_dim: 1 input_dim: 4 input_dim: 4
layers { layer { name: "pad" type: "padding" pad: 2 } bottom: "data" top: "padded" }
layers { layer { name: "conv" type: "conv" num_output: 2 biasterm: false blobs_lr: 3
                 kernelsize: 3 } bottom: "padded" top: "conv" }
layers { layer { name: "pool" type: "pool" pool: AVE kernelsize: 2 } bottom: "conv" top: "pool" }
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, name="net.prototxt"):
        (tmp_path / name).write_text(text)
        return load_net(name)

    return read


def test_options_are_the_fields_set_in_the_layers_own_messages(read, tmp_path):
    net = read(CURRENT)
    inputs, conv, loss = net.layers
    assert (net.name, net.default_filler, net.python_path) == ("net", "constant", (str(tmp_path),))
    assert (inputs.name, inputs.type, inputs.top) == ("input", "Input", ("data",))
    assert inputs.options == {"shape": [[1, 3, 8, 8]]}
    assert conv.param == (ParamSpec(lr_mult=0.1),)
    assert conv.options == {
        "num_output": 4,
        "kernel_size": [3, 5],
        "weight_filler": {"type": "gaussian", "std": 0.01},
    }
    assert (loss.include, loss.phase, loss.top) == ((StateRule(phase="train"),), "test", ())
    assert loss.options == {"axis": 1, "normalization": "FULL"}


def test_options_know_their_lines(read):
    origin = read(CURRENT).layers[1].origin
    paths = [(), ("bottom", 0), ("num_output",), ("kernel_size", 1), ("weight_filler", "std")]
    assert [origin.at(*path).line for path in paths] == [3, 4, 7, 9, 11]


def test_v1_is_upgraded(read):
    data, fc = read(V1).layers
    assert (data.type, data.options) == ("Data", {"source": "db", "scale": 0.5})
    assert (fc.type, fc.origin.at("num_output").line) == ("InnerProduct", 4)
    assert fc.param == (
        ParamSpec(name="w", share_mode="PERMISSIVE", lr_mult=1, decay_mult=0),
        ParamSpec(lr_mult=2),
    )


def test_v0_is_upgraded_and_loses_its_padding_layers(read):
    _, conv, pool = read(V0).layers
    assert (conv.type, conv.bottom, conv.param) == (
        "Convolution",
        ("data",),
        (ParamSpec(lr_mult=3),),
    )
    assert conv.options == {"num_output": 2, "bias_term": False, "pad": [2], "kernel_size": [3]}
    assert conv.origin.at("kernel_size").line == 4
    assert pool.options == {"pool": "AVE", "kernel_size": 2}


def test_batch_norms_three_statistics_never_learn(read):
    (layer,) = read('layer { type: "BatchNorm" param { lr_mult: 1 } param {} param {} }').layers
    assert layer.param == (ParamSpec(lr_mult=0, decay_mult=0),) * 3


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("FULL", "full"),
        ("FULL", '"Full"'),
        ("FULL", "0"),
        ("num_output: 4", 'num_output: "4"'),
        ("num_output: 4", "num_output: 4.0;"),
        ("num_output: 4", "num_output: 0.4e1"),
        ("0.01", "1e-2f"),
        ('"gaussian"', "gaussian"),
        ('"gaussian"', "'gauss' \"ian\""),
        ("param { lr_mult: 0.1 }", "param: [< lr_mult: .1 >]"),
    ],
)
def test_other_spellings_give_the_same_net(read, clean, typed):
    assert read(CURRENT.replace(clean, typed)) == read(CURRENT)


def test_a_number_as_param_str_keeps_its_spelling(read):
    (layer,) = read('layer { type: "Python" python_param { param_str: 0.50 } }').layers
    assert layer.options == {"param_str": "0.50"}


@pytest.mark.parametrize("text", [CURRENT, V1, V0], ids=["current", "v1", "v0"])
def test_a_prototxt_is_known_by_its_content(read, text):
    assert read(text, "net.txt") == read(text)


@pytest.mark.parametrize(
    ("clean", "typed", "message"),
    [
        (
            "num_output",
            "num_outputs",
            '7: unknown field "num_outputs" in ConvolutionParameter; did',
        ),
        ('top: "conv"', "pad: 1", '4: unknown field "pad" in LayerParameter; put it inside conv'),
        (
            'name: "net"',
            "base_lr: 1",
            '1: unknown field "base_lr" in NetParameter; it belongs to a',
        ),
        ("num_output: 4", "num_output: -4", "7: expected a whole number from 0 to 4294967295"),
        ("num_output: 4", "num_output: 4.5", "7: expected a whole number"),
        ("num_output: 4", "num_output 4", '7: expected ":" after "num_output"'),
        (
            "kernel_size: 5",
            "num_output: 5",
            '9: field "num_output" is given twice, first on line 7',
        ),
        ("FULL", "FUL", '16: normalization cannot be "FUL"; did you mean "FULL"?'),
        ('"gaussian"', '"gaussian', '10: the text "gaussian has no closing quote'),
        ('"gaussian"', "\u201cgaussian\u201d", "10: expected text in quotes"),
        ("FULL } }", "FULL }", '15: this block is never closed; add its "}"'),
        ("FULL } }", "FULL } } }", "16: expected the name of a field, but found '}'"),
        ('type: "Convolution"', "", '3: layer "conv": it has no type'),
        (
            "input_shape { dim: [1, 3, 8, 8] }",
            "input_dim: 1",
            "2: the net has 1 input(s), 0 input_",
        ),
        ('name: "net"', "layers { type: RELU }", '1: the net mixes "layer" blocks with the older'),
        (CURRENT, "# nothing", " the net has no layers"),
    ],
)
def test_faults_have_their_line_and_fix(read, clean, typed, message):
    assert refusal(read, CURRENT.replace(clean, typed)).startswith(f"net.prototxt:{message}")


def test_all_unknown_fields_are_listed_at_once(read):
    text = CURRENT.replace("pooling_param", "dense_crf_param").replace("axis", "axes")
    first, second = refusal(read, text).splitlines()
    assert first.startswith('net.prototxt:13: unknown field "dense_crf_param"')
    assert "fork of Caffe" in first
    assert second.startswith('net.prototxt:16: unknown field "axes"')


@pytest.mark.parametrize("text", [CURRENT, V1, V0], ids=["current", "v1", "v0"])
def test_mutated_files_are_read_or_refused(tmp_path, text):
    assert_survives_mutation(load_net, tmp_path / "net.prototxt", text.encode())


@reference_files("nets/*.upgraded.txt")
def test_upgrades_equal_caffes_own(path):
    old = path.with_name(path.name.replace(".upgraded.txt", ".prototxt")).read_text()
    upgraded = upgrade_net(parse_prototxt(old, caffe_messages.NetParameter, "net"))
    assert upgraded.message == text_format.Parse(path.read_text(), caffe_messages.NetParameter())


@reference_files("nets/*.prototxt")
def test_real_nets_have_the_layers_that_caffe_or_protobuf_finds(path):
    net, shapes = load_net(path), path.with_suffix(".shapes.json")
    if shapes.exists():
        layers = [each for each in net.layers if each.is_included(NetState(phase="test"))]
        expected = json.loads(shapes.read_text())["layers"]
        assert [[each.name, each.type] for each in layers] == expected
    else:
        plain = text_format.Parse(path.read_text(), caffe_messages.NetParameter())
        assert len(net.layers) == len(plain.layer) + len(plain.layers) + bool(plain.input)
