"""What `predict` makes of scores: labels, CSV files, masks and text."""

import csv
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import grouphead
from tests.commands import run_grouphead
from tests.deployment.scorers import CLASSIFIER, COLOURS, SEGMENTER, paint, photos, run_of, save
from tests.formats.hub.models import write_model
from tests.spec.refusals import refusal
from tests.training.totals import user_metrics

_SURE = math.exp(2) / (math.exp(2) + 2)


def predict(model, inputs, **options):
    return grouphead.predict(model, inputs, **{"device": "reference"} | options)


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def test_each_image_gets_its_class_and_probability(tmp_path):
    run = run_of(tmp_path, CLASSIFIER, {"train": photos(tmp_path)})
    new = paint(tmp_path / "new", {"a.png": "red", "b.png": "blue", "c.png": (0, 100, 0)})
    got = predict(run, new, out=tmp_path / "labels.CSV", batch_size=2)
    assert got["label"].tolist() == [2, 0, 1]
    rows = rows_of(tmp_path / "labels.CSV")
    assert [(row["file"], row["class"]) for row in rows] == [
        (str(new / "a.png"), "red"),
        (str(new / "b.png"), "blue"),
        (str(new / "c.png"), "green"),
    ]
    want = [_SURE, _SURE, math.e / (math.e + 2)]
    assert [float(row["probability"]) for row in rows] == pytest.approx(want, abs=1e-5)


def test_names_stay_text_in_a_spreadsheet(tmp_path, monkeypatch):
    run = run_of(tmp_path, CLASSIFIER, {"train": photos(tmp_path, ["+1", "=SUM(1)", 'é, "z"'])})
    monkeypatch.chdir(paint(tmp_path, {"@a.png": "blue", "-b.png": "green", "c\n.png": "red"}))
    predict(run, ["@a.png", "-b.png", "c\n.png"], out="out.csv")
    assert [(row["file"], row["class"]) for row in rows_of(tmp_path / "out.csv")] == [
        ("'@a.png", "'+1"),
        ("'-b.png", "'=SUM(1)"),
        ("c\n.png", 'é, "z"'),
    ]


def test_an_exported_model_keeps_its_colours_and_names(tmp_path):
    run = run_of(tmp_path, CLASSIFIER, {"train": photos(tmp_path)})
    grouphead.export(run, tmp_path / "model.onnx", to="onnx")
    got = predict(tmp_path / "model.onnx", tmp_path / "photos/red", labels=True)
    assert got["class"].tolist() == ["red", "red"]
    assert got["probability"] == pytest.approx(_SURE)


def test_metrics_are_no_predictions(tmp_path):
    shutil.copy(Path(user_metrics.__file__), tmp_path)
    census = {"name": "n", "type": "Python", "module": "user_metrics", "layer": "Census"}
    confusion = {"name": "c", "type": "Confusion", "bottom": ["scores", "label"]}
    layers = [*CLASSIFIER, census | {"bottom": "scores"}, confusion]
    run = run_of(tmp_path, layers, {"train": photos(tmp_path)})
    assert list(predict(run, tmp_path / "photos")) == ["scores", "prob", "files", "classes"]


def plain_run(folder, loss, outputs=1):
    np.savez(folder / "set.npz", data=np.zeros((2, 1), "f"), label=[0, 0])
    layers = [
        {"name": "y", "type": "InnerProduct", "num_output": outputs, "bias_term": False},
        {"name": "loss", "type": loss, "bottom": ["y", "label"]},
    ]
    weights = {"y": [np.arange(1, outputs + 1, dtype="f")[:, None]]}
    return run_of(folder, layers, {"train": {"format": "npz", "path": "set.npz"}}, weights)


def test_one_logit_stands_for_two_classes(tmp_path):
    run, out = plain_run(tmp_path, "SigmoidCrossEntropyLoss"), tmp_path / "out.csv"
    predict(run, np.log([[3], [1 / 9]]), out=out)
    assert out.read_text().split() == ["file,class,probability", "0,1,0.75", "1,0,0.9"]


def test_a_regression_has_no_classes(tmp_path):
    run = plain_run(tmp_path, "EuclideanLoss")
    assert "holds class scores" in refusal(predict, run, np.ones((2, 1)), labels=True)


def test_scores_that_are_nan_give_no_class(tmp_path, caplog):
    run = plain_run(tmp_path, "SoftmaxWithLoss", 2)
    grouphead.formats.weights.write_weights(run / "w.safetensors", {"y": [np.full((2, 1), np.nan)]})
    got = predict(run, np.ones((1, 1)), labels=True, weights=run / "w.safetensors")
    assert (got["label"].tolist(), got["class"].tolist()) == ([-1], [""])
    assert "NaN or infinite for 1 of 1 samples" in caplog.text


def test_a_pretrained_model_brings_its_preprocessing(tmp_path):
    write_model(tmp_path / "vit", "vit")
    image = np.random.default_rng(0).integers(256, size=(32, 32, 3))
    got = predict(tmp_path / "vit", save(tmp_path / "a.png", image), device="cpu")
    net = grouphead.Net(tmp_path / "vit", phase="test", device="cpu")
    want = net.forward(data=image.transpose(2, 0, 1)[None] / 127.5 - 1)["scores"]
    np.testing.assert_allclose(got["scores"], want, atol=1e-4)


def stripes(height, width):
    """A mask with three upright bands and a corner, and an RGB image whose colours give it."""
    mask = np.broadcast_to(np.arange(width) * 3 // width, (height, width)).copy()
    mask[: height // 2, : width // 3] = 2
    return mask, np.array(list(COLOURS.values()))[mask]


def segmenter(folder, **transform):
    for number, size in enumerate([(12, 12), (12, 18)]):
        mask, image = stripes(*size)
        save(folder / f"images/{number}.png", image)
        save(folder / f"masks/{number}.png", mask)
    source = {"format": "image_mask", "path": "images", "masks": "masks", "transform": transform}
    return run_of(folder, SEGMENTER, {"train": source})


@pytest.mark.parametrize(
    ("transform", "size"),
    [
        ({"resize": [12, 12]}, (24, 36)),
        ({"crop_size": 8}, (14, 39)),
        ({"crop_size": 8}, (8, 9)),
        ({"resize": 12, "crop_size": 8, "mean_value": 50}, (24, 72)),
    ],
)
def test_a_mask_covers_its_whole_image(transform, size, tmp_path):
    mask, image = stripes(*size)
    run, file = segmenter(tmp_path, **transform), save(tmp_path / "new/a.bmp", image)
    assert predict(run, file, out=tmp_path / "out")["masks"].tolist() == [f"{tmp_path}/out/a.png"]
    assert np.array(Image.open(tmp_path / "out/a.png")).tolist() == mask.tolist()


def test_masks_replace_only_masks_and_never_each_other(tmp_path):
    run = segmenter(tmp_path, crop_size=8)
    for name in ("x/a.png", "x/a.bmp", "y/a.png"):
        save(tmp_path / "new" / name, stripes(8, 9)[1])
    for _ in range(2):
        got = predict(run, [tmp_path / "new/x", tmp_path / "new/y"], out=tmp_path / "out")
    assert got["masks"].tolist() == [
        f"{tmp_path}/out/{name}.png" for name in ("x/a.bmp", "x/a.png", "y/a")
    ]
    for out in ("masks", "images"):
        message = refusal(predict, run, tmp_path / "images", out=tmp_path / out)
        assert "is not a mask that predict wrote" in message
    assert "can hold one mask" in refusal(predict, run, tmp_path / "images", out=tmp_path / "a.png")
    assert "a folder for its masks" in refusal(predict, run, tmp_path / "new/y", labels=True)


def test_a_bare_name_is_a_folder_only_for_a_model_of_mask_files(tmp_path):
    mask, image = stripes(8, 9)
    np.savez(tmp_path / "set.npz", data=image.transpose(2, 0, 1)[None], label=mask[None])
    run = run_of(tmp_path, SEGMENTER, {"train": {"format": "npz", "path": "set.npz"}})
    predict(run, tmp_path / "set.npz", out=tmp_path / "bare")
    assert np.load(tmp_path / "bare")["scores"].shape == (1, 3, 8, 9)
    predict(run, tmp_path / "set.npz", out=f"{tmp_path}/new/")
    assert np.array(Image.open(tmp_path / "new/0.png")).shape == mask.shape


def alphabet_run(folder):
    """It has learnt that each byte is followed by the next."""
    (folder / "a.txt").write_text("abcdefghij")
    layers = [
        {"name": "next", "type": "Embed", "input_dim": 256, "num_output": 256, "bias_term": False},
        {"name": "loss", "type": "SoftmaxWithLoss", "bottom": ["next", "label"], "axis": 2},
    ]
    source = {"format": "text", "path": "a.txt", "length": 4}
    return run_of(folder, layers, {"train": source}, {"next": [9 * np.eye(256, k=1, dtype="f")]})


def test_a_language_model_goes_on_past_its_window(tmp_path):
    run = alphabet_run(tmp_path)
    assert grouphead.generate(run, "zyx a", tokens=7, device="reference") == "bcdefgh"
    drawn = [
        grouphead.generate(run, "a", temperature=9, seed=n, device="reference") for n in (1, 1, 2)
    ]
    assert drawn[0] == drawn[1] != drawn[2]
    assert "the prompt is empty" in refusal(grouphead.generate, run, "")


@pytest.mark.slow
def test_the_command_prints_labels_and_text(tmp_path):
    run = run_of(tmp_path, CLASSIFIER, {"train": photos(tmp_path)})
    done = run_grouphead("predict", run, "--input", "photos/red", cwd=tmp_path)
    assert done.stdout.split()[3:] == [
        word for n in (0, 1) for word in (f"photos/red/{n}.png", "red", f"{_SURE:.4f}")
    ]
    (tmp_path / "text").mkdir()
    done = run_grouphead(
        "predict", alphabet_run(tmp_path / "text"), "--prompt=k", "--tokens=3", "--json"
    )
    assert json.loads(done.stdout)["texts"] == [{"prompt": "k", "text": "lmn"}]
