"""What a layer says when it cannot take its options or bottoms."""

import re

import pytest

import grouphead
from grouphead.errors import GroupheadError, InputError
from grouphead.formats.caffe.layer_types import SUPPORTED_TYPES, option_messages
from grouphead.formats.caffe.messages import LayerParameter
from grouphead.layers.registry import layer_types
from tests.layers.single import core_types, net_of

_IMAGE, _STEPS = (2, 3, 4, 5), [(4, 2, 3), (4, 2)]


@pytest.mark.parametrize(
    ("layer_type", "shapes", "options", "message"),
    [
        ("PReLU", [(3,)], {}, "needs samples and channels"),
        ("Clip", [(3,)], {"min": 1, "max": 0}, "min 1 is above max 0"),
        ("Exp", [(3,)], {"base": 0}, "base: 0 is no base"),
        ("Log", [(3,)], {"base": 1}, "no logarithm to base 1"),
        ("LRN", [_IMAGE], {"local_size": 4}, "local_size: 4 has no centre"),
        ("LRN", [(2, 3)], {}, "must be N x C x H x W"),
        ("Flatten", [_IMAGE], {"axis": 3, "end_axis": 1}, "end_axis 1 comes before axis 3"),
        ("Reshape", [_IMAGE], {"shape": [-1, -1]}, "keep one -1"),
        ("Reshape", [_IMAGE], {"shape": [7, -1]}, "120 elements of a bottom of 2 x 3 x 4 x 5 do"),
        ("Reshape", [(6,)], {"shape": [6, 0]}, "copies axis 1"),
        ("Reshape", [(6,)], {"shape": 6, "num_axes": 2}, "reach outside"),
        ("Permute", [_IMAGE], {"order": [1, 1]}, "each once"),
        ("Permute", [_IMAGE], {"order": 4}, "must name axes"),
        ("Crop", [_IMAGE, _IMAGE], {"offset": 1}, "does not fit"),
        ("Crop", [_IMAGE, (2, 3)], {}, "does not fit"),
        ("Crop", [_IMAGE, _IMAGE], {"offset": [0, 0, 0]}, "3 numbers for 2 cropped axes"),
        ("Tile", [_IMAGE], {"tiles": 2**30}, "past the limit"),
        ("ArgMax", [_IMAGE], {"top_k": 4, "axis": 1}, "top_k 4 is more than the 3 values"),
        ("Deconvolution", [_IMAGE], {"num_output": 1, "kernel_size": 1, "pad": 2}, "leaves noth"),
        ("Deconvolution", [_IMAGE], {"num_output": 2, "kernel_size": 1, "group": 2}, "must divide"),
        ("SPP", [_IMAGE], {"pyramid_height": 4}, "too small for 4 x 4 bins"),
        ("Interp", [_IMAGE], {"height": 3}, "the size is missing"),
        ("Interp", [_IMAGE], {"zoom_factor": 2, "pad_end": -4}, "leave nothing"),
        ("ROIPooling", [_IMAGE, (3, 4)], {"pooled_h": 1, "pooled_w": 1}, "image, x1, y1, x2 and"),
        ("BatchReindex", [_IMAGE, (2, 1)], {}, "then a list of indices"),
        ("Filter", [_IMAGE, (3,)], {}, "one number for each sample"),
        ("Filter", [_IMAGE, _IMAGE, (2,)], {}, "need as many tops"),
        ("HingeLoss", [(2, 3), (2, 3)], {}, "need 2 label(s)"),
        ("InfogainLoss", [(2, 3), (2,)], {}, "give a source, or a third bottom"),
        ("InfogainLoss", [(2, 3), (2,)], {"source": "absent.binaryproto"}, "absent.binaryproto"),
        ("InfogainLoss", [(2, 3), (2,), (3, 2)], {}, "a matrix of 9 numbers, not 6"),
        ("ContrastiveLoss", [(2, 3), (2, 3), (3,)], {}, "each of the 2 pair(s)"),
        ("SmoothL1Loss", [(2, 3), (2, 3), (2, 1)], {}, "of as many numbers"),
        ("LSTM", [(4, 2, 3), (2, 4)], {"num_output": 1}, "and then steps x streams"),
        ("LSTM", _STEPS, {"num_output": 1, "expose_hidden": True}, "takes 4 bottoms"),
        ("LSTM", [*_STEPS, (4, 3)], {"num_output": 1}, "each of the 2 stream(s)"),
        ("RNN", [*_STEPS, (2, 1)], {"num_output": 1, "expose_hidden": 1, "tops": 2}, "1 x 2 x 1"),
        ("LSTMUnit", [(1, 2, 3), (1, 2, 3), (1, 2)], {"tops": 2}, "1 x N x 4D"),
    ],
)
def test_the_layer_and_the_cause_are_named(layer_type, shapes, options, message):
    with pytest.raises(GroupheadError, match=f'layer "it": .*{re.escape(message)}'):
        net_of(layer_type, *shapes, **options)


def faults(folder, name, text):
    (folder / name).write_text(text)
    with pytest.raises(InputError) as caught:
        grouphead.Net(folder / name, device="reference")
    return [line.removeprefix(str(folder / name)) for line in str(caught.value).splitlines()]


def assert_start_with(lines, starts):
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


_FOREIGN = """layer { name: "a" type: "VideoData" top: "x" }
layer { name: "b" type: "Warp" bottom: "x" }
layer { name: "c" type: "Convolutoin" bottom: "x" top: "y" }
"""


def test_unknown_types_are_listed_at_once(tmp_path):
    assert_start_with(
        faults(tmp_path, "net.prototxt", _FOREIGN),
        [
            ':1: layer "a": type "VideoData" is from SSD',
            ':2: layer "b": unknown type "Warp"; if it is from a fork',
            ':3: layer "c": unknown type "Convolutoin"; did you mean "Convolution"?',
        ],
    )


def test_unknown_types_fields_and_choices_share_one_list(tmp_path):
    more = """layer { type: "FlowWarp"
        flow_warp_param { min_size: 30 } }
        layer { type: "Pooling" pooling_param { pool: MEDIAN } }"""
    assert_start_with(
        faults(tmp_path, "net.prototxt", _FOREIGN + more),
        [
            ':1: type "VideoData"',
            ':2: unknown type "Warp"',
            ':3: unknown type "Convolutoin"',
            ':4: type "FlowWarp" is from FlowNet',
            ':5: unknown field "flow_warp_param"',
            ':6: pool cannot be "MEDIAN"',
        ],
    )


def test_unknown_options_of_yaml_are_listed_at_once(tmp_path):
    text = """layers:
    - {name: data, type: Input, shape: [1, 2]}
    - {name: a, type: ReLU, slope: 1,
       inplace: true}
    - {name: b, type: Mish}
    - {name: c, type: Tile}"""
    assert_start_with(
        faults(tmp_path, "net.yaml", text),
        [
            ':3: layer "a": unknown option "slope"',
            ':4: layer "a": unknown option "inplace"',
            ':5: layer "b": unknown type "Mish"',
            ':6: layer "c": option "tiles" is missing',
        ],
    )


@pytest.mark.parametrize("block", ['layer { type: "Warp#" }', "layer { warp#_param {} }"])
def test_a_very_long_list_says_that_it_is_cut(tmp_path, block):
    *listed, last = faults(
        tmp_path, "net.prototxt", "\n".join(block.replace("#", str(n)) for n in range(300))
    )
    assert (len(listed), last) == (100, "there are more faults than these 100")


@pytest.mark.parametrize("name", [each for each in SUPPORTED_TYPES if each in core_types()])
def test_every_field_of_a_types_messages_is_an_option(name):
    homes = [LayerParameter.DESCRIPTOR.fields_by_name[home] for home in option_messages(name)]
    fields = {field.name for home in homes for field in home.message_type.fields}
    unread = set() if name == "SoftmaxWithLoss" else {"label_smoothing"}
    fields -= {
        field.name for home in homes for field in home.message_type.fields if field.number > 9099
    }
    assert fields - unread <= set(layer_types()[name].model_fields)
