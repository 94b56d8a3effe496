"""Jobs and nets that start from a pretrained model."""

import json
import os
import shutil
from contextlib import closing

import numpy as np
import pytest
import yaml
from PIL import Image

import grouphead
from grouphead import InputError
from grouphead.backends.selection import open_backend
from grouphead.formats.job_files import dump_job
from grouphead.formats.weights import read_weights
from grouphead.runs.plan import plan_run
from grouphead.training.data_review import review_data
from grouphead.training.replica import Replica
from tests.commands import run_grouphead
from tests.deployment.scorers import CLASSIFIER, photos, run_of
from tests.formats.hub import models
from tests.service.cluster import Cluster

CLASSES = ("blue", "green", "red")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUPHEAD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/pretrained-v1"


@pytest.fixture
def folder(tmp_path):
    """A ResNet with five classes, and photos of three."""
    own = {"input_size": [3, 64, 64], "crop_pct": 0.8, "mean": [0.5, 0.4, 0.2], "std": [0.25] * 3}
    case = models.recorded("timm-resnet18")["files"]["config.json"]
    models.write_model(
        tmp_path / "model", "timm-resnet18", pretrained_cfg=case["pretrained_cfg"] | own
    )
    for colour in CLASSES:
        (tmp_path / "photos" / colour).mkdir(parents=True)
        for number in range(4):
            Image.new("RGB", (70 + number, 90), colour).save(
                tmp_path / f"photos/{colour}/{number}.png"
            )
    return tmp_path


def write_job(folder, net=None, train=None, **changes):
    job = {
        "net": {"pretrained": "model"} | net if isinstance(net, dict) else net or "model",
        "data": {"train": {"format": "image_folder", "path": "photos"} | (train or {})},
        "batch_size": 4,
        "solver": {"base_lr": 0.01, "max_iter": 2},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job | changes))
    return folder / "job.yaml"


def layers_of(job):
    return {layer.name: layer for layer in job.net.layers}


def test_the_head_has_the_data_s_classes_and_the_rest_keeps_its_weights(folder):
    job = grouphead.load_job(write_job(folder))
    layers, weights = layers_of(job), read_weights(job.weight_files[0])
    assert layers["fc"].options["num_output"] == 3
    assert [layers[name].type for name in ("loss", "accuracy")] == ["SoftmaxWithLoss", "Accuracy"]
    assert "fc" not in weights
    (filters,) = weights["conv1"]
    np.testing.assert_array_equal(filters, models.tensor_for("conv1.weight", filters.shape))
    plan_run(job, folder / "out")


def test_a_head_of_the_right_size_is_kept(folder):
    job = grouphead.load_job(write_job(folder), ["net.classes=5"])
    matrix, _ = read_weights(job.weight_files[0])["fc"]
    np.testing.assert_array_equal(matrix, models.tensor_for("fc.weight", matrix.shape))


def test_the_model_s_preprocessing_is_the_default(folder):
    train = grouphead.load_job(write_job(folder)).data.train
    assert (train.channel_order, train.transform.resize, train.transform.crop_size) == (
        "rgb",
        (80,),
        64,
    )
    assert train.transform.mean_value == pytest.approx([127.5, 102, 51])
    assert train.transform.scale == pytest.approx([1 / 63.75] * 3)


@pytest.mark.parametrize(
    ("given", "resize", "crop"),
    [
        ({"crop_size": 32}, (40,), 32),
        ({"resize": 40}, (40,), 32),
        ({"resize": [40, 60]}, (40, 60), 0),
        ({"resize": [32, 32]}, (32, 32), 32),
        ({"resize": 50, "crop_size": 48}, (50,), 48),
        ({"resize": []}, (), 64),
        ({"mirror": True}, (80,), 64),
    ],
)
def test_one_size_changes_the_other_in_proportion_for_test_data_too(folder, given, resize, crop):
    path = write_job(folder, train={"transform": given})
    job = grouphead.load_job(path, ["data.test={format: image_folder, path: photos}"])
    for source in (job.data.train, job.data.test):
        assert (source.transform.resize, source.transform.crop_size) == (resize, crop)
        assert source.transform.mean_value


def test_preprocessing_can_be_turned_off(folder):
    train = grouphead.load_job(write_job(folder, {"preprocess": False})).data.train
    assert (train.transform.mean_value, train.transform.resize) == ((), ())
    assert train.channel_order == "rgb"


def test_added_layers_replace_the_loss_and_unused_ones_are_left_out(folder):
    pooled = layers_of(grouphead.load_job(write_job(folder)))["fc"].bottom[0]
    added = [
        {"name": "mine", "type": "InnerProduct", "bottom": pooled, "num_output": 3},
        {"name": "loss", "type": "HingeLoss", "bottom": ["mine", "label"]},
    ]
    job = grouphead.load_job(write_job(folder, {"layers": added}), ["net.layers.loss.norm=L2"])
    assert list(layers_of(job))[-2:] == ["mine", "loss"]
    assert {"fc", "accuracy"}.isdisjoint(layers_of(job))
    assert layers_of(job)["loss"].options == {"norm": "L2"}


def test_the_job_s_own_weights_come_after_the_model_s(folder):
    (folder / "mine.safetensors").touch()
    job = grouphead.load_job(write_job(folder, weights="mine.safetensors"))
    assert job.weight_files[1:] == (str(folder / "mine.safetensors"),)


def test_the_resolved_job_needs_no_model(folder):
    job = grouphead.load_job(write_job(folder, {"freeze": ["conv1"]}))
    (folder / "resolved.yaml").write_text(dump_job(job))
    shutil.rmtree(folder / "model")
    again = grouphead.load_job(folder / "resolved.yaml")
    assert (again.net, again.data, again.weight_files) == (job.net, job.data, job.weight_files)
    assert again.net.freeze == ("conv1",)


@pytest.mark.parametrize("order", ["bgr", "rgb"])
def test_our_own_export_is_tuned_in_the_colour_order_that_it_learnt(order, tmp_path):
    run = run_of(tmp_path, CLASSIFIER, {"train": photos(tmp_path) | {"channel_order": order}})
    grouphead.export(run, tmp_path / "model.onnx", to="onnx")
    job = grouphead.load_job(write_job(tmp_path, "model.onnx"))
    assert job.data.train.channel_order == order


def test_our_own_export_gets_a_new_head_and_keeps_its_mean_and_scale(folder, caplog):
    layers = [
        {"name": "scores", "type": "InnerProduct", "num_output": 3},
        {"name": "loss", "type": "SoftmaxWithLoss", "bottom": ["scores", "label"]},
    ]
    (old := folder / "old").mkdir()
    train = photos(old) | {"transform": {"mean_value": [1, 2, 3], "scale": [0.1, 0.2, 0.3]}}
    run = run_of(old, layers, {"train": train}, {"scores": [np.ones((3, 48)), np.ones(3)]})
    grouphead.export(run, folder / "model.onnx", to="onnx")
    job = write_job(folder, {"pretrained": "model.onnx", "classes": 7}, {"path": "old/photos"})
    solver = grouphead.Solver(job, device="reference")

    def values():
        return [blob.data.copy() for blobs in solver.net.params.values() for blob in blobs]

    before = values()
    solver.step()
    changed = [new.shape for old, new in zip(before, values(), strict=True) if (old != new).any()]
    assert changed == [(7, 48), (7,)]
    assert "normalised twice" not in caplog.text
    grouphead.load_job(write_job(folder, "model.onnx", {"transform": train["transform"]}))
    assert "normalised twice" in caplog.text


def notices_for(folder, caplog, data, labels=(0, 1, 2, 3, 4), net=None):
    np.savez(folder / "set.npz", data=np.resize(data, (len(labels), *data.shape)), label=labels)
    train = {"format": "npz", "path": "set.npz", "transform": {"crop_size": 32}}
    job, backend = grouphead.load_job(write_job(folder, net, train)), open_backend("reference")
    caplog.clear()
    with backend.activate():
        review_data(Replica(job, backend))
    return caplog.text


def test_arrays_that_do_not_suit_the_model_are_told_the_fix(folder, caplog):
    pixels = np.random.default_rng(0).integers(256, size=(3, 32, 32)).astype("f")
    assert not notices_for(folder, caplog, pixels)
    assert "only up to 1; set net.classes" in notices_for(folder, caplog, pixels, [0, 1])
    assert "set net.preprocess to false" in notices_for(folder, caplog, pixels / 255)
    assert not notices_for(
        folder, caplog, pixels / 255, [0, 1], {"classes": 2, "preprocess": False}
    )
    with pytest.raises(InputError, match=r"store array.repeat\(3, axis=1\)"):
        notices_for(folder, caplog, pixels[:1])
    job = write_job(folder, {"preprocess": False}, {"format": "npz", "path": "set.npz"})
    with pytest.raises(InputError, match="conv1"):
        plan_run(grouphead.load_job(job), folder / "out")
    assert "is grey, but the model takes three colours; store array.repeat(3" in caplog.text


def test_weights_are_stored_once_and_old_ones_are_removed(folder, cache):
    cache.mkdir(parents=True)
    for name, age in (("old", 31), ("recent", 29)):
        (cache / name).touch()
        then = (cache / name).stat().st_mtime - age * 86400
        os.utime(cache / name, (then, then))
    paths = {grouphead.load_job(write_job(folder, {"classes": n})).weight_files for n in (3, 4)}
    assert len(paths) == 1
    assert {str(path) for path in cache.iterdir()} == {*paths.pop(), str(cache / "recent")}


@pytest.mark.parametrize(
    ("net", "message"),
    [
        ({"pretrained": "timm/resnet18.a1_in1k"}, 'write "hf://timm/resnet18.a1_in1k"'),
        ({"pretrained": "https://huggingface.co/a/b"}, 'write "hf://a/b"'),
        ({"pretrained": "gone.onnx"}, "does not exist; check the path"),
        ({"pretrained": "model/model.safetensors"}, "give the folder that has config.json"),
        ({"clases": 3}, 'did you mean "classes"'),
        ({"layers": [{"name": "fc", "type": "ReLU"}]}, "the model has a layer of this name"),
        ({"layers": [{"name": "a", "type": "ReLU", "bottom": "score"}]}, 'mean "scores"'),
    ],
)
def test_mistakes(folder, net, message):
    with pytest.raises(InputError, match=rf"job\.yaml:[0-9]+: .*{message}"):
        grouphead.load_job(write_job(folder, net))


def test_a_net_takes_a_model_with_other_classes_and_weights_of_its_own(folder):
    batch = np.ones((2, 3, 32, 32), np.float32)
    head = {"fc": [np.zeros((2, 1), np.float32), np.float32([3, 4])]}
    spec = {"pretrained": folder / "model", "classes": 2}
    plain = grouphead.Net(spec, device="reference")
    assert plain.weight_report.fresh == ("fc",)
    head["fc"][0] = np.zeros_like(plain.params["fc"][0].data)
    net = grouphead.Net(spec, head, device="reference")
    assert net.forward(data=batch)["scores"].tolist() == [[3, 4], [3, 4]]
    with pytest.raises(InputError, match="are they for another net"):
        grouphead.Net(spec, {"other": head["fc"]}, device="reference")


def write_language_job(folder):
    models.write_model(folder / "model", "gpt2")
    vocabulary = {word: number for number, word in enumerate(["?", "to", "be", "or", "not"])}
    settings = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    (folder / "model/tokenizer.json").write_text(json.dumps(settings))
    (folder / "text.txt").write_text("to be or not " * 40)
    data = {"train": {"format": "text", "path": "text.txt", "length": 6}, "test": {"split": 0.2}}
    return write_job(folder, data=data)


def test_a_language_model_brings_its_tokenizer_and_a_loss_over_tokens(tmp_path):
    job = grouphead.load_job(write_language_job(tmp_path))
    assert job.data.train.tokenizer == str(tmp_path / "model/tokenizer.json")
    assert layers_of(job)["loss"].options == {"axis": 2}
    plan_run(job, tmp_path / "out")
    with pytest.raises(InputError, match="ends in a layer of class scores"):
        grouphead.load_job(tmp_path / "job.yaml", ["net.classes=3"])
    (tmp_path / "model/tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        grouphead.load_job(tmp_path / "job.yaml")


@pytest.mark.slow
def test_a_submitted_job_and_its_results_need_none_of_the_model_s_files(tmp_path, cache):
    job = write_language_job(tmp_path)
    tokenizer = (tmp_path / "model/tokenizer.json").read_bytes()
    local = run_grouphead("run", job, "--out", tmp_path / "local")
    assert local.returncode == 0, local.stderr
    with closing(Cluster(tmp_path / "cluster")) as cluster:
        job_id = cluster.serve("--no-agent").client.submit(job).id
        shutil.rmtree(tmp_path / "model")
        shutil.rmtree(cache)
        cluster.add_agent("host", "--cpu-workers", "1")
        assert cluster.weights(job_id) == (tmp_path / "local/weights.safetensors").read_bytes()
    exported = run_grouphead(
        "export", cluster.folder / job_id, "--to", "hub", "--out", tmp_path / "hub"
    )
    assert exported.returncode == 0, exported.stderr
    assert (tmp_path / "hub/tokenizer.json").read_bytes() == tokenizer


def test_grey_pictures_for_a_colour_model_are_explained(folder):
    with pytest.raises(InputError, match="the model takes colour pictures; remove is_color"):
        grouphead.load_job(write_job(folder, train={"is_color": False}))


def test_a_head_for_classes_in_another_order_is_noted(folder, caplog):
    names = list(grouphead.load_job(write_job(folder)).data.train.classes)
    model = models.write_model(folder / "own", "timm-resnet18", label_names=[*names, "y", "z"])
    for others, is_moved in (("y, z", False), ("z, y", True)):
        classes = f"data.train.classes=[{', '.join(names)}, {others}]"
        grouphead.load_job(write_job(folder), [f"net.pretrained={model}", classes])
        assert ('class 3 was "y", and is "z"' in caplog.text) == is_moved
