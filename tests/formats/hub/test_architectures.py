"""Each architecture against what timm or transformers computed."""

import json

import numpy as np
import pytest

import grouphead
from grouphead.data.sources.opening import open_source
from grouphead.formats.hub.reading import read_hub
from grouphead.formats.net_files import net_document
from grouphead.formats.weights import write_weights
from grouphead.spec.base import Origin
from grouphead.spec.data import NpzSource
from grouphead.spec.net import LayerSpec
from tests.data.files import take
from tests.deployment.models import run_onnx
from tests.formats.hub import models

NAMES = models.recorded_names()
QUICK = ("timm-resnet18", "vit", "gpt2")
MOSTLY_SLOW = [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in NAMES]


def read(folder, name):
    return read_hub(str(models.write_model(folder, name))), models.recorded(name)


def trainable(model, labels):
    """With a loss, and with no dropout."""
    layers = [
        layer.model_copy(update={"options": layer.options | {"dropout_ratio": 0}})
        if "dropout_ratio" in layer.options
        else layer
        for layer in model.net.layers
    ]
    label = LayerSpec(name="label", type="Input", top="label", options={"shape": labels})
    loss = LayerSpec(
        name="loss",
        type="SoftmaxWithLoss",
        bottom=("scores", "label"),
        top="loss",
        options={"axis": -1},
    )
    return model.net.model_copy(update={"layers": (label, *layers, loss)})


def check_scores(folder, name, device):
    model, case = read(folder, name)
    net = grouphead.Net(model.net, model.weights, device=device, keep=[])
    data, _ = models.batch_for(case["sample"], case["classes"], 0)
    assert not net.weight_report.fresh
    np.testing.assert_allclose(net.forward(data=data)["scores"], case["scores"], atol=1e-4, rtol=0)


def check_training(folder, name, device):
    model, case = read(folder, name)
    spec = trainable(model, model.net.layers[0].options["shape"][: 2 if "gpt2" in name else 1])
    net = grouphead.Net(spec, model.weights, device=device, phase="train", keep=[])
    blobs = {
        param.name: blob
        for layer in model.net.layers
        for param, blob in zip(layer.param, net.params.get(layer.name, ()), strict=True)
    }
    for step, expected in enumerate(case["losses"]):
        data, label = models.batch_for(case["sample"], case["classes"], step)
        assert net.forward(data=data, label=label)["loss"] == pytest.approx(expected, abs=1e-4)
        net.clear_param_diffs()
        net.backward()
        for key, blob in blobs.items():
            if ".running_" not in key:
                blob.data[...] -= models.RATE * blob.diff
    assert blobs.keys() == case["movements"].keys()
    for key, expected in case["movements"].items():
        # Each weight is rounded to float32 at each step.
        tolerance = 2e-3 * expected[0] + 2e-7 * float(np.linalg.norm(blobs[key].data))
        assert models.movement(key, blobs[key].data) == pytest.approx(expected, abs=tolerance), key


@pytest.mark.parametrize("name", MOSTLY_SLOW)
def test_scores_are_the_librarys(tmp_path, name):
    check_scores(tmp_path, name, "reference")


@pytest.mark.parametrize("name", MOSTLY_SLOW)
def test_three_steps_move_weights_and_statistics_as_in_pytorch(tmp_path, name):
    check_training(tmp_path, name, "reference")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["basic-resnet", "gpt2"])
def test_training_on_each_device(tmp_path, name, device):
    check_training(tmp_path, name, device)


@pytest.mark.parametrize("name", NAMES)
def test_dropout_and_preprocessing_are_the_librarys(tmp_path, name):
    model, case = read(tmp_path, name)
    rates = [rate for layer in model.net.layers if (rate := layer.options.get("dropout_ratio"))]
    assert rates == pytest.approx(case["dropout"])
    if model.task == "language":
        assert model.preprocessing is None
        return
    assert list(model.net.layers[0].options["shape"][1:]) == case["sample"]
    np.savez(tmp_path / "picture.npz", data=models.picture().transpose(2, 0, 1)[None])
    spec = NpzSource(
        format="npz", path=str(tmp_path / "picture.npz"), transform=model.preprocessing
    )
    (image,) = take(open_source(spec, Origin()))["data"]
    np.testing.assert_allclose(image.diagonal(0, 1, 2)[:, ::3], case["diagonal"], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*QUICK, "convnext", "timm-tf_efficientnet_b0"])
def test_an_onnx_export_gives_the_librarys_scores(tmp_path, name):
    model, case = read(tmp_path, name)
    (tmp_path / "net.yaml").write_text(json.dumps(net_document(model.net).value))
    write_weights(weights := tmp_path / "w.safetensors", model.weights)
    files = tmp_path / "net.yaml", tmp_path / "m.onnx"
    grouphead.export(*files, to="onnx", weights=weights, shape=case["sample"])
    data, _ = models.batch_for(case["sample"], case["classes"], 0)
    scores = run_onnx(tmp_path / "m.onnx", {"data": data})["scores"]
    np.testing.assert_allclose(scores, case["scores"], atol=1e-4, rtol=0)
