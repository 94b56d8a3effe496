"""The small forks' layers, against PyTorch (see small_cases.py), OpenCV and onnxruntime."""

import json
from pathlib import Path

import numpy as np
import pytest

import grouphead
from grouphead.errors import InputError
from tests.deployment.models import declared, run_onnx, run_opencv, write_net
from tests.layers.single import forward, net_of, run
from tests.layers.test_forks import by_opencv, prototxt
from tests.nets import assert_close, layer, random

CASES = json.loads(Path(__file__).with_name("small_cases.json").read_text())


def name_of(case):
    return case["type"] + case["options"].get("margin", "")


def check(case, device):
    bottoms = [np.float32(each) for each in case["bottoms"]]
    net = net_of(case["type"], *map(np.shape, bottoms), device=device, **case["options"])
    for blob, values in zip(net.params.get("it", ()), case["params"], strict=True):
        blob.data[...] = values
    top, dy = map(np.float32, case["top"])
    assert_close(run(net, *bottoms), top)
    net.backward(y0=dy)
    blobs = [net.blobs[f"x{index}"] for index in range(len(bottoms))] + [*net.params.get("it", ())]
    for blob, gradient in zip(blobs, case["gradients"], strict=True):
        if gradient is not None:
            assert_close(blob.diff, np.float32(gradient))


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_both_passes_are_pytorchs(case):
    check(case, "reference")


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [c for c in CASES if c["options"].get("margin", "QUADRUPLE") == "QUADRUPLE"],
    ids=name_of,
)
def test_both_passes_on_each_device(case, device):
    check(case, device)


@pytest.mark.parametrize(
    "text",
    [
        'type: "ShuffleChannel" shuffle_channel_param { group: 3 }',
        'type: "ReLU6"',
        'type: "Dropout" dropout_param { dropout_ratio: 0.3 scale_train: false }',
    ],
)
def test_agrees_with_opencv(text, tmp_path):
    bottoms = {"x": random(2, 6, 3, 4) * 5}
    (tmp_path / "net.prototxt").write_text(text := prototxt(text, bottoms))
    got = grouphead.Net(tmp_path / "net.prototxt", device="reference").forward(bottoms)["it"]
    assert_close(got, by_opencv(text, bottoms, {}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [c for c in CASES[:-4] + CASES[-1:] if c["type"] != "CenterLoss"], ids=name_of
)
def test_exports_give_our_outputs(case, tmp_path):
    inputs = {f"x{index}": np.float32(each) for index, each in enumerate(case["bottoms"])}
    layers = [layer("y", case["type"], bottom=[*inputs], **case["options"])]
    files, net = write_net(tmp_path, declared(layers, **{k: v.shape for k, v in inputs.items()}))
    want = net.forward(inputs)["y"]
    (path,) = grouphead.export(out=tmp_path / "net.onnx", to="onnx", **files).files
    assert_close(run_onnx(path, inputs)["y"], want)
    written = grouphead.export(out=tmp_path, to="caffe", **files).files
    assert_close(grouphead.Net(*written, device="reference").forward(inputs)["y"], want)
    if case["type"] not in ("MarginInnerProduct", "PSROIPooling"):
        assert_close(run_opencv(written, inputs, "y").reshape(want.shape), want)


def test_without_scale_train_what_is_kept_is_unchanged():
    y = forward(
        "Dropout", np.full((50, 40), 3), phase="train", dropout_ratio=0.25, scale_train=False
    )
    assert set(y.flat) == {0, 3}
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.03)


def test_a_region_of_no_image_is_nan_and_no_regions_give_no_rows():
    options = {"spatial_scale": 1, "output_dim": 1, "group_size": 1}
    y = forward(
        "PSROIPooling", np.ones((1, 1, 3, 3)), [[0, 0, 0, 1, 1], [1, 0, 0, 1, 1]], **options
    )
    np.testing.assert_array_equal(y.ravel(), [1, np.nan])
    assert forward("PSROIPooling", np.ones((1, 1, 3, 3)), np.ones((0, 5)), **options).size == 0


@pytest.mark.parametrize(
    ("kind", "shapes", "options", "message"),
    [
        ("ShuffleChannel", [(1, 5, 2, 2)], {"group": 2}, "group 2 must divide"),
        ("Axpy", [(1, 3, 2, 2)] * 3, {}, "must be 1 x 3, with a number"),
        ("CenterLoss", [(4, 3), (4, 2)], {"num_output": 2}, "need 4 label"),
        (
            "PSROIPooling",
            [(1, 9, 2, 2), (1, 5)],
            {"spatial_scale": 1, "output_dim": 2, "group_size": 2},
            "need 8 channels",
        ),
    ],
)
def test_shapes_that_do_not_fit_are_refused(kind, shapes, options, message):
    with pytest.raises(InputError, match=message):
        net_of(kind, *shapes, **options)


_SPHERE = """
layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
        inner_product_param { num_output: 4 weight_filler { type: "xavier" } } }
layer { name: "a" type: "MarginInnerProduct" bottom: "fc" bottom: "label" top: "a" top: "lambda"
        margin_inner_product_param { num_output: 3 type: QUADRUPLE base: 20 gamma: 1 lambda_min: 4.5
                                     weight_filler { type: "gaussian" std: 3 } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "a" bottom: "label" top: "loss" }
"""


def sphere_solver(folder, device="reference", **settings):
    np.savez(folder / "d.npz", data=random(8, 5), label=np.arange(8) % 3)
    (folder / "net.prototxt").write_text(_SPHERE)
    job = {
        "net": "net.prototxt",
        "data": {"train": {"format": "npz", "path": "d.npz"}},
        "batch_size": 8,
        "solver": {"base_lr": 0.1, "max_iter": 9},
    }
    (folder / "job.yaml").write_text(json.dumps(job | settings))
    return grouphead.Solver(folder / "job.yaml", device=device)


def test_lambda_follows_the_step_whatever_the_shards(tmp_path):
    solvers = [sphere_solver(tmp_path, shard_size=size) for size in (8, 2)]
    for want in (10, 20 / 3, 5, 4.5):
        for solver in solvers:
            solver.step(1)
            assert solver.net.blobs["lambda"].data == pytest.approx(want)
    assert_close(*(solver.net.params["a"][0].data for solver in solvers))


@pytest.mark.slow
def test_a_gpu_anneals_and_scales_as_the_reference_does(tmp_path, cuda_device):
    solvers = [sphere_solver(tmp_path, device) for device in (cuda_device, "reference")]
    for solver in solvers:
        solver.step(3)
        assert solver.net.blobs["lambda"].data == pytest.approx(5)
    assert_close(*(solver.net.params["a"][0].data for solver in solvers), 1e-3)


def test_the_prediction_is_the_features(tmp_path):
    (tmp_path / "net.prototxt").write_text(_SPHERE)
    got = grouphead.predict(tmp_path / "net.prototxt", random(2, 5), device="reference")
    assert {name: each.shape for name, each in got.items()} == {"fc": (2, 4)}


def test_an_update_starts_from_rows_of_unit_length(tmp_path):
    solver = sphere_solver(tmp_path)
    (weights,) = solver.net.params["a"]
    unit = weights.data / np.linalg.norm(weights.data, axis=1, keepdims=True)
    solver.step(1)
    assert np.abs(weights.diff).max() > 0.01
    assert_close(weights.data, unit - 0.1 * weights.diff)
