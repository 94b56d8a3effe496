"""Models as both of PyTorch's exporters write them, against what PyTorch gave. See record.py."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import grouphead
from grouphead.formats.job_files import dump_job
from grouphead.formats.onnx.reading import read_onnx
from tests.deployment.models import run_onnx
from tests.recorded import arrays, assert_agrees
from tests.spec.refusals import refusal

_FOLDER = Path(__file__).parent / "recorded"
_MODELS = ("convolutional", "vision", "language")
_VARIANTS = ("script-dynamic", "script-fixed", "dynamo-dynamic", "dynamo-fixed")
each_model = pytest.mark.parametrize("name", _MODELS)
each_variant = pytest.mark.parametrize("variant", _VARIANTS)


def recorded(name):
    found = arrays(_FOLDER / "results.npz").items()
    return {key.partition("/")[2]: each for key, each in found if key.startswith(name)}


def write_job(folder, name, variant, **net):
    want = recorded(name)
    shutil.copy(_FOLDER / f"{name}-{variant}.onnx", folder / "model.onnx")
    np.savez(folder / "samples.npz", data=want["data"], label=want["label"])
    if (name, variant[:6]) == ("convolutional", "script"):
        # The older exporter's files do not tell a buffer from a parameter.
        net = {"freeze": ["mean"]} | net
    source = {"format": "npz", "path": "samples.npz"}
    job = {
        "net": {"pretrained": "model.onnx", **net},
        "data": {"train": source, "test": source},
        "batch_size": len(want["data"]),
        "solver": {"base_lr": 0.1, "weight_decay": 0.01, "momentum": 0, "max_iter": 3},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def assert_trains_as_pytorch_does(folder, name, variant, device):
    want, job = recorded(name), grouphead.load_job(write_job(folder, name, variant))
    (folder / "model.onnx").unlink()
    (folder / "resolved.yaml").write_text(dump_job(job))
    solver = grouphead.Solver(folder / "resolved.yaml", device=device)
    losses = [solver.step(1)["loss"] for _ in range(3)]
    solver.save(folder / "trained.safetensors")
    model = _FOLDER / f"{name}-{variant}.onnx"
    net = grouphead.Net(model, folder / "trained.safetensors", device="reference")
    got = {"losses": losses, "trained scores": net.forward(data=want["data"])["scores"]}
    assert_agrees(got, {key: want[key] for key in got})


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        pytest.param(name, variant, marks=[] if row == column % 3 else pytest.mark.slow)
        for row, name in enumerate(_MODELS)
        for column, variant in enumerate(_VARIANTS)
    ],
)
def test_three_steps_equal_pytorchs_with_no_onnx_file_left(name, variant, tmp_path):
    assert_trains_as_pytorch_does(tmp_path, name, variant, "reference")


@pytest.mark.slow
def test_three_steps_equal_pytorchs_on_each_device(device, tmp_path):
    assert_trains_as_pytorch_does(tmp_path, "language", "dynamo-dynamic", device)


@pytest.mark.slow
@each_model
@each_variant
def test_free_axes_take_any_length_and_fixed_ones_say_so(name, variant):
    want, net = (
        recorded(name),
        grouphead.Net(_FOLDER / f"{name}-{variant}.onnx", device="reference"),
    )
    assert_agrees(net.forward(data=want["data"][:1]), {"scores": want["scores"][:1]})
    if (name, variant) == ("vision", "script-dynamic"):
        # This exporter writes the number of patches into MultiheadAttention's reshapes.
        assert "do not fill the shape" in refusal(net.forward, data=want["other"])
    elif "dynamic" in variant:
        assert_agrees(net.forward(data=want["other"]), {"scores": want["other scores"]})
    else:
        assert "export it with dynamic axes" in refusal(net.forward, data=want["other"])


@each_variant
@pytest.mark.parametrize(
    ("name", "task", "head", "fused", "named"),
    [
        ("convolutional", "classify", "fc", {"GroupNorm": 2}, {"stem.0", "stem.2", "down.2"}),
        (
            "vision",
            "classify",
            "head",
            {"Attention": 2, "LayerNorm": 4, "GELU": 2},
            {"patches", "blocks.0.norm1", "blocks.1.norm2", "blocks.1.linear1"},
        ),
        (
            "language",
            "language",
            None,
            {"Attention": 1, "RMSNorm": 2, "GELU": 1},
            {"words", "first", "second", "qkv", "head"},
        ),
    ],
)
def test_pieces_become_whole_layers_named_after_their_modules(
    name, task, head, fused, named, variant
):
    model = read_onnx(_FOLDER / f"{name}-{variant}.onnx")
    types = Counter(layer.type for layer in model.net.layers)
    assert (model.task, model.head) == (task, head)
    assert {key: types[key] for key in fused} == fused
    assert not types["Softmax"]
    assert named <= model.weights.keys()


def test_a_job_freezes_by_module_and_makes_a_new_head(tmp_path):
    path = write_job(tmp_path, "convolutional", "dynamo-fixed", classes=7, freeze=["stem.*"])
    solver = grouphead.Solver(path, device="reference")
    before = {name: blobs[0].data.copy() for name, blobs in solver.net.params.items()}
    solver.step(1)
    moved = {name for name, was in before.items() if (solver.net.params[name][0].data != was).any()}
    assert moved == {"down.1", "down.2", "up.0", "up.1", "gate", "fc"}
    assert before["fc"].shape == (7, 8)


@each_model
@pytest.mark.slow
def test_a_trained_model_exports_again_for_any_batch(name, tmp_path, caplog):
    variant = "script-fixed" if name == "vision" else "dynamo-dynamic"
    want, job = recorded(name), write_job(tmp_path, name, variant)
    solver = grouphead.Solver(job, device="reference")
    solver.step(3)
    (tmp_path / "run").mkdir()
    solver.save(tmp_path / "run/weights.safetensors")
    (tmp_path / "run/job.yaml").write_text(dump_job(grouphead.load_job(job)))
    options = {"out": tmp_path / "again.onnx", "to": "onnx", "blobs": ["scores"]}
    (path,) = grouphead.export(tmp_path / "run", **options).files
    got = run_onnx(path, {"data": want["data"][:3]})
    assert_agrees(got, {"scores": want["trained scores"][:3]})
    assert_agrees(grouphead.Net(path, device="reference").forward(data=want["data"][:3]), got)
    assert "one batch size" not in caplog.text


@pytest.mark.slow
def test_a_published_sentence_encoder_agrees_with_onnxruntime_on_a_padded_batch():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    mask = np.arange(9) < np.array([[9], [4], [1]])
    ids = np.random.default_rng(0).integers(1000, 30_000, mask.shape) * mask
    inputs = {"input_ids": ids, "attention_mask": mask.astype(int), "token_type_ids": ids % 2}
    (want,) = onnxruntime.InferenceSession(path).run(None, inputs)
    net = grouphead.Net(path, device="cpu", keep=[])
    assert_agrees(net.forward(inputs), {"scores": want})
    types = Counter(layer.type for layer in net.layers)
    assert [types[each] for each in ("Attention", "LayerNorm", "GELU")] == [6, 13, 6]
