"""What BVLC Caffe accepts is accepted, with its result, and a note where that may surprise."""

import h5py
import numpy as np
import pytest

import grouphead
from grouphead import pycaffe as caffe
from grouphead.formats.caffe import messages as caffe_messages
from grouphead.formats.caffe.importing import job_text
from grouphead.formats.caffe.solver_jobs import load_caffe_solver
from grouphead.formats.job_files import load_job
from grouphead.formats.weights import read_weights, write_weights
from grouphead.pycaffe import defaults
from grouphead.spec.job import JobSpec
from tests.formats.caffe.odd_files import cases, result
from tests.spec.refusals import refusal
from tests.training.caffe_files import NET, write_project

_INPUT = 'input: "x" input_shape { dim: 2 dim: 3 }\n'


def product(name, bottom, top, more=""):
    return (
        f'layer {{ name: "{name}" type: "InnerProduct" bottom: "{bottom}" top: "{top}" {more}\n'
        'inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }\n'
    )


def net_of(folder, text):
    (folder / "net.prototxt").write_text(text, encoding="utf-8")
    return caffe.Net(str(folder / "net.prototxt"), caffe.TEST)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=f"line{line}", marks=() if "quick" in case else pytest.mark.slow)
        for line, case in enumerate(cases(), 1)
    ],
)
def test_the_result_is_caffes(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(defaults, "device_name", lambda: "reference")
    got = result(caffe, case)
    assert [shape for shape, _ in got] == [shape for shape, _ in case["result"]]
    for (_, sums), (_, wanted) in zip(got, case["result"], strict=True):
        np.testing.assert_allclose(sums, wanted, rtol=0, atol=1e-5 * wanted[2] + 1e-6)


@pytest.mark.parametrize("kind", ["Convolution", "Im2col"])
def test_a_kernel_that_overhangs_has_a_gradient(kind, device):
    layer = {"type": kind, "num_output": 2, "kernel_size": 4, "stride": 3}
    bottom = np.linspace(-1, 1, 42).reshape(1, 2, 3, 7)
    grouphead.check_gradients(layer, [bottom], device=device)


def test_a_job_with_unusual_values_loads_again_and_yaml_must_ask_for_them(tmp_path, caplog):
    bias = product("fc", "data", "fc", "blobs { data: [1, 2] }")
    job = load_caffe_solver(write_project(tmp_path, momentum=1, base_lr=-1, net=NET + bias)).job
    assert "solver.prototxt:2: momentum 1 is unusual" in caplog.text
    assert JobSpec.from_wire(job.to_wire()) == job
    (tmp_path / "job.yaml").write_text(job_text(job))
    again = load_job(tmp_path / "job.yaml")
    assert (again.solver.momentum, again.net.layers[-1].param[0].values) == (1, (1, 2))
    message = refusal(load_job, tmp_path / "job.yaml", ["solver.unusual_values=false"])
    assert "base_lr must be at least 0" in message


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"type": '"Adam"', "momentum": 1}, "momentum must be below 1"),
        ({"type": '"RMSProp"', "momentum": 0, "rms_decay": 1}, "rms_decay must be below 1"),
        ({"lr_policy": '"step"', "stepsize": 0}, "stepsize must be at least 1"),
        ({"regularization_type": '"none"', "weight_decay": 1}, 'cannot be "none"'),
    ],
)
def test_what_caffe_cannot_train_with_is_refused(fields, cause, tmp_path):
    assert cause in refusal(load_caffe_solver, write_project(tmp_path, **fields))


def test_an_ordinary_project_gets_no_note(tmp_path, caplog):
    job = load_caffe_solver(write_project(tmp_path, delta=0, display=-1)).job
    assert not job.solver.unusual_values
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('input: "x"\n' + product("fc", "x", "y"), "give each input one input_shape"),
        (_INPUT + product("fc", "x", "y", "blobs { data: 1 }"), "is 3 x 3, but 1 value(s)"),
    ],
)
def test_what_is_missing_is_named(text, cause, tmp_path):
    assert cause in refusal(net_of, tmp_path, text)


@pytest.mark.parametrize(
    ("layer", "note"),
    [
        ('type: "Eltwise" bottom: "x" top: "x"', "Eltwise in place overwrites"),
        ('type: "Dropout" top: "y" dropout_param { dropout_ratio: 1 }', "nothing is dropped"),
    ],
)
def test_a_layer_whose_result_may_differ_is_noted(layer, note, tmp_path, caplog):
    net_of(tmp_path, f'{_INPUT}layer {{ bottom: "x" {layer} }}')
    assert note in caplog.text


@pytest.mark.parametrize(("reader", "is_noted"), [("Silence", False), ("Reduction", True)])
def test_a_gradient_through_a_hidden_state_is_noted(reader, is_noted, tmp_path, caplog):
    net = f"""{NET}
    layer {{ type: "RNN" bottom: ["data", "label", "h0"] top: ["y", "h"]
            recurrent_param {{ expose_hidden: true }} }}
    layer {{ type: "{reader}" bottom: "h" }}"""
    load_caffe_solver(write_project(tmp_path, net=net))
    assert ("hidden states" in caplog.text) == is_noted


def test_steps_past_the_end_of_poly_are_noted_once(tmp_path, caplog):
    solver = caffe.get_solver(str(write_project(tmp_path, lr_policy='"poly"', power=1, max_iter=2)))
    counts = []
    for steps in 3, 1, 2:
        solver.step(steps)
        counts.append(caplog.text.count("ends at max_iter 2"))
    assert counts == [0, 1, 1]


def test_layers_of_one_name_each_take_their_own_weights_from_caffes_file(tmp_path, caplog):
    net = net_of(tmp_path, _INPUT + product("fc", "x", "y") + product("fc", "y", "z"))
    assert 'called "fc#1" here' in caplog.text
    stored = caffe_messages.NetParameter()
    for value in 1, 2:
        blobs = [np.full(shape, value) for shape in ((3, 3), (3,))]
        stored.layer.add(name="fc", blobs=map(caffe.io.array_to_blobproto, blobs))
    (tmp_path / "both.caffemodel").write_bytes(stored.SerializeToString())
    net.copy_from(str(tmp_path / "both.caffemodel"))
    assert [blobs[0].data.mean() for blobs in net.params.values()] == [1, 2]


def test_a_caffemodel_holds_the_layers_as_they_were_written(tmp_path):
    text = _INPUT + product("é /1", "x", "y", "param { lr_mult: 2 }")
    net = net_of(tmp_path, f'name: "n" {text} layer {{ type: "ReLU" bottom: "y" top: "y" }}')
    net.save(str(tmp_path / "saved"))
    saved = caffe_messages.NetParameter.FromString((tmp_path / "saved").read_bytes())
    source, fc, relu = saved.layer
    assert (saved.name, list(source.input_param.shape[0].dim)) == ("n", [2, 3])
    assert (fc.name, fc.type, fc.bottom, fc.top) == ("é /1", "InnerProduct", ["x"], ["y"])
    assert (fc.param[0].lr_mult, fc.inner_product_param.weight_filler.type) == (2, "xavier")
    assert (len(fc.blobs), relu.type, relu.phase) == (2, "ReLU", caffe.TEST)


def test_a_yaml_nets_caffemodel_has_caffes_spelling_and_no_namesake_of_weights(tmp_path):
    layers = [
        {"name": "x", "type": "input", "shape": [1, 1, 4, 4]},
        {"name": "c", "type": "convolution", "num_output": 2, "kernel_size": 3},
        {"name": "c", "type": "ReLU"},
        {"name": "p", "type": "Pooling", "pool": "ave", "kernel_size": 2},
    ]
    grouphead.Net(layers, device="reference").save(tmp_path / "n.caffemodel")
    saved = caffe_messages.NetParameter.FromString((tmp_path / "n.caffemodel").read_bytes())
    assert [layer.type for layer in saved.layer] == ["Input", "Convolution", "Pooling"]
    assert saved.layer[1].convolution_param.kernel_size == [3]
    assert saved.layer[2].pooling_param.pool == caffe_messages.PoolingParameter.AVE


def test_a_snapshot_names_its_layers_types(tmp_path):
    caffe.get_solver(str(write_project(tmp_path))).snapshot()
    content = (tmp_path / "solver_iter_0.caffemodel").read_bytes()
    types = [layer.type for layer in caffe_messages.NetParameter.FromString(content).layer]
    assert types == ["HDF5Data", "InnerProduct", "TanH", "InnerProduct", "SoftmaxWithLoss"]


def test_hdf5_keeps_odd_names_and_tells_of_those_that_caffe_would_skip(tmp_path, caplog):
    write_weights(tmp_path / "w.h5", {"é 1": [np.ones(2)]})
    assert not caplog.text
    with h5py.File(tmp_path / "w.h5") as file:
        assert file["data/é 1/0"][1] == 1
    write_weights(tmp_path / "w.h5", {"odd": [np.ones(1)], "odd/fc": [np.ones(2)]})
    assert 'such as "odd/fc"' in caplog.text
    assert set(read_weights(tmp_path / "w.h5")) == {"odd", "odd/fc"}


@pytest.mark.parametrize("name", ["", ".", "/a", "a/", "a//b", "fc/0"])
def test_a_name_that_hdf5_would_lose_is_refused(name, tmp_path):
    weights = {"fc": [np.ones(1)], name: [np.ones(1)]}
    assert "cannot hold this name" in refusal(write_weights, tmp_path / "w.h5", weights)
