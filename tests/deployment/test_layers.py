"""Every layer type, exported with the options of its gradient cases and run by another program."""

import json

import numpy as np
import pytest

import grouphead
from grouphead.deployment.onnx.model import CONVERTERS
from grouphead.layers.data import DataLayer
from tests.deployment.models import declared, free_axes, run_onnx, run_opencv, write_net
from tests.layers.gradient_cases import all_cases, caffe2_cases, case, transformer_cases, uniform
from tests.layers.single import core_types
from tests.recorded import assert_agrees
from tests.spec.refusals import refusal

_IMAGE = (2, 3, 7, 6)
_NOT_DEPLOYED = {"Accuracy", "Confusion", "Filter", "HDF5Output", "Input", "Python", "Silence"}
_NOT_DEPLOYED |= {"RequireShape"}
_ONLY_OURS = {each.type for each in (*caffe2_cases(), *transformer_cases())}
_NOT_IN_OPENCV = {
    *("ArgMax", "BatchReindex", "Embed", "Im2col", "LSTM", "LSTMUnit", "Parameter", "RNN"),
    *("Reduction", "SPP", "Threshold"),
}
_CHECKERS_OWN = (
    "bottom",
    "top",
    "check_bottoms",
    "parameters",
    "phase",
    "check_tops",
    "loss_weight",
)
_TIES = np.random.default_rng(0).integers(3, size=_IMAGE)

CASES = [
    *(each for each in all_cases() if each.type in CONVERTERS.keys() - {"Python"}),
    case("Threshold", _IMAGE, threshold=0.3),
    case("Im2col", _IMAGE, kernel_size=7, stride=2),
    case("ArgMax", _TIES, top_k=2, out_max_val=True),
    case("ArgMax", _TIES, axis=1),
    case("ArgMax", _IMAGE, axis=-1, top_k=3, out_max_val=True),
    case("ReduceAxes", _TIES, operation="ARGMIN", axes=1, keep_dims=False),
    case("Pooling", _IMAGE, pool="MAX", kernel_size=1, stride=4),
    case("Pooling", _IMAGE, pool="MAX", kernel_size=3, stride=2, pad=1, ceil_mode=False),
    case("Pooling", _IMAGE, pool="AVE", kernel_size=[3, 2], stride=2, round_mode="FLOOR"),
    case("Pooling", uniform(0, 1, *_IMAGE), pool="STOCHASTIC", kernel_size=3, stride=2),
    case("LRN", _IMAGE, local_size=3, beta=-0.5),
    case("Power", _IMAGE, scale=0, shift=2, power=2),
    case("BatchNorm", _IMAGE, use_global_stats=False),
    case("BatchNorm", (4,)),
    case("BatchNormalization", _IMAGE),
    case("Constant", shape=[2, 2], values=[1, 2, 3, 4]),
    case("Constant", _IMAGE, values=1.5),
]


def one_layer(folder, each):
    """The files of a net of this layer, the net, and its inputs."""
    options = {key: value for key, value in each.options.items() if key not in _CHECKERS_OWN}
    tops = [f"y{index}" for index in range(options.pop("tops", 1))]
    inputs = {f"x{index}": values for index, values in enumerate(each.arrays())}
    layer = {"name": "y0", "type": each.type, "bottom": [*inputs], "top": tops, **options}
    layers = [layer]
    if not inputs:
        inputs = {"x": np.ones(options["shape"])}
        layers += [{"name": "z", "type": "Eltwise", "bottom": ["x", "y0"]}]
    for name in [name for name, values in inputs.items() if not values.ndim]:
        layers.insert(0, {"name": name, "type": "Parameter"})
        del inputs[name]
    shapes = {name: values.shape for name, values in inputs.items()}
    return *write_net(folder, declared(layers, **shapes)), inputs


@pytest.mark.parametrize("each", CASES, ids=str)
@pytest.mark.slow
def test_onnxruntime_gives_our_outputs(each, tmp_path):
    files, net, inputs = one_layer(tmp_path, each)
    (path,) = grouphead.export(out=tmp_path / "net.onnx", to="onnx", **files).files
    assert_agrees(run_onnx(path, inputs), net.forward(inputs))
    # Five times the length, on each axis that the model says is free.
    for name, axes in free_axes(path).items():
        for axis in axes:
            inputs[name] = np.repeat(inputs[name], 5, axis)
    net = write_net(tmp_path, json.loads(files["model"].read_text())["layers"])[1]
    assert_agrees(run_onnx(path, inputs), net.forward(inputs))


def opencv_computes(each):
    """Whether OpenCV has the layer, with these options."""
    options, rank = each.options, each.bottoms and each.arrays()[0].ndim
    exceptions = {
        "BatchNorm": options.get("use_global_stats") is False,
        "Bias": len(each.bottoms) > 1,
        "Convolution": "axis" in options,
        "Deconvolution": rank != 4 or "axis" in options,
        "Interp": len(each.bottoms) > 1 or "pad_beg" in options,
        "Pooling": options.get("pool") == "STOCHASTIC" or options.get("kernel_size") == 1,
        "Scale": any(np.ndim(values) == 0 for values in each.arrays()),
    }
    return not exceptions.get(each.type, each.type in _NOT_IN_OPENCV)


@pytest.mark.parametrize("each", [each for each in CASES if each.type not in _ONLY_OURS], ids=str)
@pytest.mark.slow
def test_a_caffe_export_gives_our_outputs(each, tmp_path, caplog):
    files, net, inputs = one_layer(tmp_path, each)
    written, want = grouphead.export(out=tmp_path, to="caffe", **files).files, net.forward(inputs)
    assert_agrees(grouphead.Net(*written, device="reference").forward(inputs), want)
    if opencv_computes(each):
        got = run_opencv(written, inputs, "y0")
        assert_agrees({"y0": got.ravel()}, {"y0": want["y0"].ravel()})
        assert "OpenCV cannot run" not in caplog.text
    elif each.type != "Scale":
        assert "for OpenCV, export to ONNX" in caplog.text


def test_a_note_names_a_forks_layer_that_opencv_lacks(tmp_path, caplog):
    pooling = {"name": "p", "type": "Pooling", "top": ["p", "mask"], "kernel_size": 2, "stride": 2}
    layers = [pooling, {"name": "u", "type": "Upsample", "bottom": ["p", "mask"], "scale": 2}]
    files, _ = write_net(tmp_path, declared(layers, data=(1, 1, 4, 4)))
    written = grouphead.export(out=tmp_path, to="caffe", **files).files
    assert 'OpenCV cannot run layer "u", since its Caffe reader has no Upsample' in caplog.text
    with pytest.raises(Exception, match='of type "Upsample"'):
        run_opencv(written, {"data": np.ones((1, 1, 4, 4), np.float32)})


def test_caffe_refuses_the_layers_that_it_lacks_at_once(tmp_path):
    layers = [{"name": "a", "type": "ReverseAxes"}, {"name": "b", "type": "Narrow"}]
    files, _ = write_net(tmp_path, declared(layers, data=(2, 3)))
    assert refusal(grouphead.export, out=tmp_path, to="caffe", **files).splitlines()[1:] == [
        '  layer "a": it has no ReverseAxes layer, though ONNX has',
        '  layer "b": it has no Narrow layer, though ONNX has',
    ]


def test_every_deployable_type_has_a_converter_and_a_case():
    deployable = {
        name
        for name, kind in core_types().items()
        if not (kind.is_loss or issubclass(kind, DataLayer) or name in _NOT_DEPLOYED)
    }
    assert (
        {each.type for each in CASES}
        == deployable
        == (CONVERTERS.keys() & core_types()) - {"DummyData", "Python", "RequireShape"}
    )
