"""What a job or a prediction makes of small models."""

import json

import numpy as np
import onnx
import pytest

import grouphead
from grouphead.formats.onnx.reading import read_onnx
from tests.formats.onnx.test_reading import model_of, normal, theirs
from tests.spec.refusals import refusal

_ROWS = "(float[N, 3] x) => (float[N, M] y) {{ s = MatMul(x, w)  y = {} }}"


def job_of(model, **net):
    np.savez(model.with_name("samples.npz"), data=normal(4, 3), label=np.zeros(4))
    job = {
        "net": {"pretrained": model.name, **net},
        "data": {"train": {"format": "npz", "path": "samples.npz"}},
        "batch_size": 4,
        "solver": {"base_lr": 0.1, "max_iter": 1},
    }
    model.with_name("job.yaml").write_text(json.dumps(job))
    return grouphead.load_job(model.with_name("job.yaml"))


@pytest.mark.parametrize("is_given", [False, True])
def test_a_softmax_loss_replaces_the_models_softmax(is_given, write):
    path = write(_ROWS.format("Softmax(s)"), w=normal(3, 2))
    loss = {"name": "loss", "type": "SoftmaxWithLoss", "bottom": ["scores", "label"]}
    solver = grouphead.Solver(
        job_of(path, **{"layers": [loss]} if is_given else {}), device="reference"
    )
    wanted = -np.log(theirs(path, normal(4, 3))[:, 0]).mean()
    assert solver.step(1)["loss"] == pytest.approx(wanted, 1e-5)
    assert "scores" in solver.net.blobs


@pytest.mark.parametrize(
    ("last", "width", "cause"),
    [("Sigmoid(s)", 2, 'EntropyLoss on the blob "s"'), ("Identity(s)", 1, "gives a single score")],
)
def test_a_model_that_no_softmax_loss_suits_asks_for_another(last, width, cause, write):
    assert cause in refusal(job_of, write(_ROWS.format(last), w=normal(3, width)))


def test_scalars_that_do_not_train_are_named(write, caplog):
    graph = _ROWS.replace("MatMul(x, w)", "MatMul(x, w)  b = Mul(s, val_1)").format("Mul(b, gate)")
    job_of(write(graph, w=normal(3, 2), gate=normal(1), val_1=normal(1)))
    assert 'do not train ("gate");' in caplog.text


def test_a_segmentation_net_takes_other_classes(write):
    graph = "(float[N, 2, H, W] x) => (float[N, 4, H, W] y) { y = Conv(x, w) }"
    net = {"pretrained": str(write(graph, w=normal(4, 2, 1, 1))), "classes": 3}
    scores = grouphead.Net(net, device="reference").forward(data=normal(1, 2, 5, 5))["scores"]
    assert scores.shape == (1, 3, 5, 5)


def test_short_sequences_are_not_joined_into_one_of_the_declared_length(write):
    graph = "(int64[N, T] ids) => (float[N, T, 3] y) { y = Gather(words, ids) }"
    ids = np.arange(16).reshape(2, 8)
    got = grouphead.predict(write(graph, words=normal(16, 3)), ids, device="reference")
    assert np.array_equal(got["scores"], normal(16, 3)[ids])


def test_a_batch_norm_that_was_held_in_evaluation_mode_stays_so(write):
    graph = """(float[N, 2] x) => (float[N, 2] y) {
        n, m, v = BatchNormalization <training_mode = 1> (x, one, zero, zero, one)
        y = BatchNormalization <epsilon = 0.0> (n, one, zero, one, one) }"""
    path = write(graph, one=np.ones(2, np.float32), zero=np.zeros(2, np.float32))
    net = grouphead.Net(path, device="reference", phase="train")
    assert net.forward(data=normal(5, 2))["scores"].mean(0) == pytest.approx([-1, -1], abs=1e-5)


def shared_names(model, folder):
    onnx.save(model, folder / "model.onnx")
    layers = read_onnx(folder / "model.onnx").net.layers
    return [each.name for layer in layers for each in layer.param]


@pytest.mark.parametrize(("module", "names"), [("fc_1", ["val_1"] * 2), ("other", [])])
def test_a_folded_weight_stays_shared_where_its_module_runs_again(module, names, tmp_path):
    graph = """(float[N, 2] x) => (float[N, 2] y) {
        val_2 = Identity(val_1)  a = MatMul(x, val_1)  y = MatMul(a, val_2) }"""
    model = model_of(graph, val_1=normal(2, 2))
    model.graph.node[1].name, model.graph.node[2].name = "/fc/MatMul", f"/{module}/MatMul"
    assert shared_names(model, tmp_path) == names


def test_a_weight_that_the_newer_exporter_also_stored_transposed_stays_shared(tmp_path):
    graph = "(float[N, 2] x) => (float[N, 2] y) { a = MatMul(x, w)  y = MatMul(a, t) }"
    model = model_of(graph, w=normal(2, 3), t=normal(2, 3).T)
    signature = "pkg.torch.export.ExportedProgram.graph_signature"
    model.graph.metadata_props.add(key=signature, value="p_w: PARAMETER target='w'")
    for node in model.graph.node:
        node.metadata_props.add(key="pkg.torch.onnx.fx_node", value="(args = (%x, %p_w))")
    folded = model.graph.value_info.add(name="t").metadata_props
    folded.add(key="pkg.onnxscript.optimizer.folded_from", value="['w']")
    assert shared_names(model, tmp_path) == ["w", "w"]
