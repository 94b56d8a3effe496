import csv

import numpy as np
import pytest
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

from grouphead.formats.caffe import forks
from grouphead.formats.caffe import messages as caffe_messages
from grouphead.formats.caffe.layer_types import DATA_LAYER_TYPES, option_messages, type_from_v1
from grouphead.formats.protobuf_schema import is_repeated
from tests.formats.reference import REFERENCE, needs_reference


def test_messages_and_enums_have_caffes_names():
    layer = caffe_messages.LayerParameter(phase=caffe_messages.TEST)
    assert caffe_messages.Phase.Name(layer.phase) == "TEST"
    assert layer.pooling_param.pool == caffe_messages.PoolingParameter.MAX
    assert not hasattr(caffe_messages, "Absent")


def test_the_default_pool_stays_free_for_another_caffe_pb2():
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("caffe.NetParameter")


def test_every_parameter_message_belongs_to_a_layer_type():
    v1_types = map(type_from_v1, caffe_messages.V1LayerParameter.LayerType.keys())
    fields = caffe_messages.LayerParameter.DESCRIPTOR.fields_by_name
    wanted = {name for name in fields if name.endswith("_param")}
    named = [name.removesuffix("_param").replace("_", "") for name in wanted]
    types = [*v1_types, *named, *DATA_LAYER_TYPES, *forks.MESSAGES, "LSTM"]
    assert {name for each in types for name in option_messages(each)} == wanted


@needs_reference
def test_the_schema_is_caffes():
    pool = caffe_messages.DESCRIPTOR.pool
    with (REFERENCE / "caffe-fields.tsv").open() as table:
        rows = list(csv.reader(table, delimiter="\t"))[1:]
    for owner, name, number, kind, label, default in rows:
        if kind == "enum value":
            assert pool.FindEnumTypeByName(f"caffe.{owner}").values_by_name[name].number == int(
                number
            )
            continue
        field = pool.FindFieldByName(f"caffe.{owner}.{name}")
        named = field.message_type or field.enum_type
        own_kind = named.full_name[6:] if named else FieldDescriptorProto.Type.Name(field.type)[5:]
        assert (field.number, own_kind.lower()) == (int(number), kind.lower())
        is_packed = field.GetOptions().packed
        assert (is_repeated(field), is_packed) == ("repeated" in label, "packed" in label)
        assert field.has_default_value == bool(default)
        if default and field.enum_type:
            assert named.values_by_number[field.default_value].name == default
        elif default and kind == "float":
            assert field.default_value == np.float32(default)
        elif default:
            assert str(field.default_value).lower() == default.lower()
