"""Every field of Caffe's nets and solvers takes effect, or a note says that it does not."""

import pytest
from google.protobuf import text_format
from google.protobuf.descriptor import FieldDescriptor

from grouphead.formats.caffe import forks
from grouphead.formats.caffe import messages as caffe_messages
from grouphead.formats.caffe.layer_types import SUPPORTED_TYPES, option_messages, option_name
from grouphead.formats.caffe.nets import TRANSFORM_FIELDS, net_from_message, upgrade_net
from grouphead.formats.caffe.prototxt import parse_prototxt
from grouphead.formats.caffe.solver_jobs import load_caffe_solver
from grouphead.formats.protobuf_schema import is_repeated
from grouphead.layers.registry import layer_types
from grouphead.spec.net import LAYER_KEYS
from tests.training.caffe_files import NET

_MESSAGES = caffe_messages.DESCRIPTOR.message_types_by_name


def own_fields(name, last=1002):
    """BVLC's. The forks' fields have higher numbers."""
    return [field for field in _MESSAGES[name].fields if field.number <= last]


def changed(field):
    """The field as text, with a value that is not its default."""
    default = None if is_repeated(field) else field.default_value
    if field.message_type is not None:
        return f"{field.name} {{ {changed(field.message_type.fields[0])} }}"
    if field.enum_type is not None:
        value = next(each.name for each in field.enum_type.values if each.number != default)
    elif field.type == FieldDescriptor.TYPE_BOOL:
        value = str(not default).lower()
    else:
        kinds = {FieldDescriptor.TYPE_STRING: '"xavier"', FieldDescriptor.TYPE_FLOAT: 0.375}
        value = kinds.get(field.type, 3)
    return f"{field.name}: {value}"


def parsed(text):
    return parse_prototxt(text, caffe_messages.NetParameter, "net.prototxt")


@pytest.mark.parametrize("home", own_fields("LayerParameter", 148), ids=lambda field: field.name)
def test_each_field_of_a_layer_reaches_an_option_of_each_type_that_reads_it(home):
    if not home.name.endswith("_param"):
        assert home.name in (*LAYER_KEYS, "blobs")
        return
    classes = layer_types()
    readers = [n for n in SUPPORTED_TYPES if home.name in option_messages(n)]
    readers = [name for name in readers if name not in forks.MESSAGES]
    assert readers
    for kind in readers:
        for field in own_fields(home.message_type.name):
            text = f'layer {{ type: "{kind}" {home.name} {{ {changed(field)} }} }}'
            (layer,) = net_from_message(parsed(text), ()).layers
            if not layer.options:
                # Caffe has moved them to transform_param, and reads them only there. All but one.
                assert field.name in TRANSFORM_FIELDS
                assert home.name.endswith("data_param") or kind == "WindowData"
                continue
            assert list(layer.options) == [option_name(home.name, field.name)]
            assert set(layer.options) <= set(classes[kind].model_fields), kind


@pytest.mark.parametrize("field", own_fields("V1LayerParameter"), ids=lambda field: field.name)
def test_each_field_of_a_v1_layer_is_upgraded(field):
    text = 'layer { type: "relu" }' if field.name == "layer" else changed(field)
    (layer,) = upgrade_net(parsed(f"layers {{ {text} }}")).message.layer
    assert layer.ListFields()


def test_each_field_of_a_v0_layer_is_upgraded_for_some_type():
    kinds = "conv pool dropout lrn data images window_data concat hdf5_output".split()  # noqa: SIM905

    def upgraded(kind, text=""):
        net = upgrade_net(parsed(f'layers {{ layer {{ type: "{kind}" {text} }} }}')).message
        return text_format.MessageToString(net)

    bare = {kind: upgraded(kind) for kind in kinds}
    dropped = [
        field.name
        for field in own_fields("V0LayerParameter")
        if field.name != "type" and all(upgraded(k, changed(field)) == bare[k] for k in kinds)
    ]
    # Caffe drops these too.
    assert dropped == ["new_num", "new_channels"]


_NET_FIELDS = {
    "input": 'input: "x" input_shape { dim: 1 }',
    "input_shape": 'input: "x" input_shape { dim: 1 }',
    "input_dim": 'input: "x" input_dim: [1, 1, 1, 1]',
    "layer": 'layer { type: "ReLU" }',
}


@pytest.mark.parametrize("field", own_fields("NetParameter"), ids=lambda field: field.name)
def test_each_field_of_a_net_changes_it_or_is_noted(field, caplog):
    base = "layers { type: RELU }" if field.name == "layers" else _NET_FIELDS["layer"]
    more = base if field.name == "layers" else _NET_FIELDS.get(field.name, changed(field))
    before, after = (net_from_message(parsed(text), ()) for text in (base, f"{base} {more}"))
    assert (before != after) != (field.name in caplog.text)


_NETS = {
    "net": 'net: "b.prototxt"',
    "train_net": 'train_net: "b.prototxt"',
    "net_param": f'net_param {{ {NET} layer {{ type: "Silence" }} }}',
    "train_net_param": f'train_net_param {{ {NET} layer {{ type: "Silence" }} }}',
}
# What the field needs beside it, and the field itself.
_SOLVER_FIELDS = {
    "test_net": ("test_iter: 1", 'test_net: "b.prototxt"'),
    "test_net_param": ("test_iter: 1", f'test_net_param {{ {NET} layer {{ type: "Silence" }} }}'),
    "test_state": ("test_iter: 1", 'test_state { stage: "other" }'),
    "train_state": ("", "train_state { level: 1 }"),
    "lr_policy": ("gamma: 1", 'lr_policy: "exp"'),
    "stepsize": ('gamma: 1 lr_policy: "sigmoid"', "stepsize: 3"),
    "regularization_type": ("", 'regularization_type: "L1"'),
    "type": ("", 'type: "Adam"'),
    "device_id": ("solver_mode: GPU", "device_id: 3"),
    "weights": ("", 'weights: "a.prototxt"'),
}


@pytest.mark.parametrize("field", own_fields("SolverParameter", 42), ids=lambda field: field.name)
def test_each_field_of_a_solver_changes_its_job_or_is_noted(field, tmp_path, caplog):
    (tmp_path / "a.prototxt").write_text(NET)
    (tmp_path / "b.prototxt").write_text(NET + 'layer { type: "Silence" }')

    def job(text):
        (tmp_path / "solver.prototxt").write_text(text)
        caplog.clear()
        return load_caffe_solver(tmp_path / "solver.prototxt")

    beside, more = _SOLVER_FIELDS.get(field.name, ("", changed(field)))
    base = f'net: "a.prototxt" {beside} '
    before, after = job(base), job(_NETS.get(field.name, base + more))
    is_noted = field.name in ("snapshot_diff", "layer_wise_reduce")
    assert (before == after) == is_noted
    assert not is_noted or any(word in caplog.text for word in ("no diffs", field.name + ":"))
