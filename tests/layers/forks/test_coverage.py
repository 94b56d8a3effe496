"""No fork's type lacks what the tests of the other types demand of each."""

import json
from pathlib import Path

import pytest

from grouphead.deployment.onnx.model import CONVERTERS
from grouphead.formats.caffe.layer_types import SUPPORTED_TYPES, option_messages, option_name
from grouphead.formats.caffe.messages import LayerParameter
from grouphead.layers.data import DataLayer
from grouphead.layers.forks.formula import Formula
from grouphead.layers.registry import as_meant, layer_types
from grouphead.spec.net import LayerSpec
from tests.layers.single import core_types

_TYPES = {
    name: kind
    for name, kind in layer_types().items()
    if name not in core_types() and not issubclass(kind, DataLayer)
}
_SCORES = {"DetectionEvaluate", "SegAccuracy", "SegNetAccuracy"}
_SHARED_MESSAGES = ("image_data_param", "loss_param", "transform_param")


def recorded_type(case):
    spec = LayerSpec(name="it", type=case["type"], options=case["options"])
    return as_meant([spec], "hed")[0].type


def test_every_type_has_recorded_gradients_or_none():
    files = Path(__file__).parent.glob("*_cases.json")
    checked = {recorded_type(case) for file in files for case in json.loads(file.read_text())}
    in_tests_of_ssd = {"MultiBoxLoss", "Normalize"}
    assert _TYPES.keys() - checked - in_tests_of_ssd == {"DetectionOutput", "PriorBox", *_SCORES}


def test_every_deployable_type_can_be_exported_to_onnx():
    lacking = {
        name
        for name, kind in _TYPES.items()
        if not (kind.is_loss or name in CONVERTERS or issubclass(kind, Formula))
    }
    assert lacking == {"DetectionOutput", *_SCORES}


@pytest.mark.parametrize("name", [each for each in SUPPORTED_TYPES if each not in core_types()])
def test_every_field_of_a_types_own_messages_is_an_option(name):
    kinds = ["SegNetBN", "PSPNetBN"] if name == "BN" else [name]
    fields = {
        option_name(home, field.name)
        for home in option_messages(name)
        if home not in _SHARED_MESSAGES
        for field in LayerParameter.DESCRIPTOR.fields_by_name[home].message_type.fields
    }
    options = {option for kind in kinds for option in layer_types()[kind].model_fields}
    assert fields - {"engine"} <= options
