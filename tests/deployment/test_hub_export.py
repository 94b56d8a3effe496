"""`export --to hub`. The reader, which is tested against the libraries, reads the result back."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import grouphead
from grouphead.errors import InputError
from grouphead.formats.hub.reading import read_hub
from grouphead.formats.job_files import dump_job
from tests.commands import run_grouphead
from tests.deployment.models import npz_source, pixels, write_run
from tests.formats.hub import models

RESNET, CLASSES = "timm-resnet18", ("café", "dog", "no")


def write_job(folder, name, net=None, **source):
    models.write_model(folder / "model", name)
    if name.endswith("gpt2"):
        np.savez(folder / "ids.npz", data=pixels(4, 6) % 40, label=pixels(4, 6) % 39)
        source = {"format": "npz", "path": "ids.npz"}
    else:
        source |= {"format": "image_folder", "path": "photos"}
        for index, label in enumerate(CLASSES * 2):
            (folder / "photos" / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels(40, 50 + index, 3)).save(folder / f"photos/{label}/{index}.png")
    job = {"net": {"pretrained": "model", **(net or {})}, "data": {"train": source}}
    job |= {"batch_size": 4, "solver": {"base_lr": 0.01, "max_iter": 1}}
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def trained(folder, name, net=None, **source):
    """An output folder after one step, and the net that took it."""
    job = grouphead.load_job(write_job(folder, name, net, **source))
    solver = grouphead.Solver(job, device="reference")
    solver.step(1)
    (folder / "run").mkdir()
    (folder / "run/job.yaml").write_text(dump_job(job))
    solver.net.save(folder / "run/weights.safetensors")
    return folder / "run", solver.net


def exported(run):
    grouphead.export(run, run.parent / "out", to="hub")
    return {path.name: json.loads(path.read_text()) for path in run.parent.glob("out/*.json")}


@pytest.mark.parametrize(
    "name",
    [RESNET, "gpt2", *(pytest.param(n, marks=pytest.mark.slow) for n in ("deit", "untied-gpt2"))],
)
def test_the_original_keys_hold_the_trained_weights(tmp_path, name, caplog):
    run, net = trained(tmp_path, name, augment=["random_resized_crop", "mirror"])
    caplog.clear()
    files, case = exported(run), models.recorded(name)
    assert not caplog.messages
    assert files.keys() == case["files"].keys()
    assert load_file(tmp_path / "out/model.safetensors").keys() == case["shapes"].keys()
    original, model = (read_hub(str(tmp_path / each)) for each in ("model", "out"))
    assert model.class_names == (() if name.endswith("gpt2") else CLASSES)
    assert (model.preprocessing, list(model.weights)) == (
        original.preprocessing,
        list(original.weights),
    )
    for layer, blobs in model.weights.items():
        for blob, ours in zip(blobs, net.params[layer], strict=True):
            np.testing.assert_array_equal(blob, ours.data, strict=True)


@pytest.mark.slow
def test_timms_config_gets_the_runs_classes_and_transform(tmp_path):
    transform = {"resize": 49, "crop_size": 32, "mean_value": 51, "scale": 1 / 102}
    config = exported(trained(tmp_path, RESNET, transform=transform)[0])["config.json"]
    images = config["pretrained_cfg"]
    assert (config["num_classes"], images["num_classes"]) == (3, 3)
    assert (images["input_size"], int(32 / images["crop_pct"])) == ([3, 32, 32], 49)
    assert (images["mean"], images["std"]) == ([0.2] * 3, [0.4] * 3)


@pytest.mark.slow
@pytest.mark.parametrize("resize", [[30], [30, 36], [24, 24]], ids=str)
def test_a_processor_is_chosen_that_resizes_as_the_run_did(tmp_path, resize):
    files = exported(trained(tmp_path, "resnet", transform={"resize": resize, "crop_size": 24})[0])
    assert files["config.json"]["label2id"] == {"café": 0, "dog": 1, "no": 2}
    spec = read_hub(str(tmp_path / "out")).preprocessing
    assert (list(spec.resize), spec.crop_size) == (resize, 24)


@pytest.mark.slow
def test_what_the_librarys_preprocessing_cannot_do_is_noted(tmp_path, caplog):
    exported(trained(tmp_path, "vit", transform={"antialias": False}, channel_order="bgr")[0])
    assert "in the order BGR" in caplog.text
    assert '"antialias": false' in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("bottom", ["scores", "vit.pool"])
def test_weights_that_a_job_added_are_not_silently_lost(tmp_path, bottom):
    layers = [
        {"name": "mine", "type": "InnerProduct", "bottom": bottom, "num_output": 3},
        {"name": "loss", "type": "SoftmaxWithLoss", "bottom": ["mine", "label"]},
    ]
    with pytest.raises(InputError, match="no place for the weights of mine, which"):
        exported(trained(tmp_path, "vit", {"layers": layers})[0])
    assert not (tmp_path / "out").exists()


def test_the_original_is_not_overwritten(tmp_path):
    with pytest.raises(InputError, match="holds the model that the run started from"):
        grouphead.export(trained(tmp_path, "gpt2")[0], tmp_path / "model", to="hub")


def test_another_net_is_sent_to_onnx(tmp_path):
    with pytest.raises(InputError, match=r"was a hub model .* use --to onnx"):
        exported(write_run(tmp_path, {"train": npz_source(tmp_path)})[0])


@pytest.mark.slow
def test_a_run_is_exported_after_its_model_and_data_have_gone(tmp_path):
    job = write_job(tmp_path, "vit")
    done = run_grouphead("run", job, "--device", "cpu", "--workers", "2", "--out", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    for name in ("model", "photos"):
        (tmp_path / name).rename(tmp_path / f"moved-{name}")
    done = run_grouphead("export", "run", "--to", "hub", "--out", "out", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert read_hub(str(tmp_path / "out")).class_names == CLASSES
