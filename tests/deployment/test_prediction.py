import json
import shutil

import numpy as np
import pytest
from PIL import Image

import grouphead
from grouphead.formats.weights import write_weights
from tests.commands import run_grouphead
from tests.data.files import binaryproto, datum, write_lmdb
from tests.deployment.models import (
    CLASSIFIER,
    declared,
    npz_source,
    pixels,
    softmax,
    write_net,
    write_run,
)
from tests.formats.caffe2.cases import fill, op
from tests.formats.caffe2.files import write_pair
from tests.formats.reference import REFERENCE, needs_reference
from tests.recorded import arrays, assert_agrees
from tests.spec.refusals import assert_survives_mutation, refusal


def predict(model, inputs, **options):
    return grouphead.predict(model, inputs, **{"device": "cpu"} | options)


def save_image(path, planes):
    path.parent.mkdir(exist_ok=True, parents=True)
    Image.fromarray(np.moveaxis(planes, 0, -1).squeeze()).save(path)
    return path


def test_an_output_folder_applies_its_test_transform(tmp_path, device):
    settings = {"crop_size": 8, "mirror": True, "mean_value": [1, 2, 3], "scale": 0.01}
    test = npz_source(tmp_path, (3, 10, 12), **settings)
    run, net = write_run(tmp_path, {"train": test | {"transform": {"scale": 9}}, "test": test})
    images, steps = pixels(5, 3, 10, 12), []
    got = predict(run, images, device=device, batch_size=2, progress=lambda *n: steps.append(n))
    scores = net.forward(data=(images[:, :, 1:9, 2:10] - np.c_[[1, 2, 3]][..., None]) / 100)["fc"]
    assert list(got) == ["fc", "prob"]
    assert_agrees(got, {"fc": scores, "prob": softmax(scores)})
    assert steps == [(2, 5), (4, 5), (5, 5)]


def test_arrays_with_the_channels_last_are_named(tmp_path, caplog):
    layers = [
        {"name": "fc", "type": "InnerProduct", "bottom": "data", "num_output": 3},
        *CLASSIFIER[-2:],
    ]
    run, _ = write_run(tmp_path, {"train": npz_source(tmp_path)}, layers=layers)
    predict(run, pixels(2, 3, 8, 8))
    assert not caplog.messages
    predict(run, pixels(2, 8, 8, 3))
    (notice,) = caplog.messages
    assert "samples of 8 x 8 x 3, but the model's are 3 x 8 x 8; put the channels first" in notice


def test_a_folder_works_away_from_its_data(tmp_path):
    run, net = write_run(tmp_path, {"train": npz_source(tmp_path, scale=0.5)})
    (tmp_path / "set.npz").unlink()
    moved, images = shutil.move(run, tmp_path / "moved"), pixels(2, 3, 8, 8)
    assert_agrees(predict(moved, images), net.forward(data=images / 2))
    assert_agrees(predict(moved, images, transform={}), net.forward(data=images))


@pytest.mark.parametrize("shape", [(1, 1, 8, 8), (1, 8, 8), (8, 8), (1, 8, 8, 1), (1, 64), (64,)])
def test_axes_that_people_leave_out_are_added(tmp_path, shape):
    run, net = write_run(tmp_path, {"train": npz_source(tmp_path, (1, 8, 8))}, (1, 8, 8))
    image = pixels(1, 1, 8, 8)
    assert_agrees(predict(run, image.reshape(shape)), net.forward(data=image))


def test_arrays_are_read_from_npz_and_npy_and_written_as_npz(tmp_path):
    files, _ = write_net(tmp_path, declared([{"name": "file", "type": "TanH"}], data=(1, 3)))
    values = np.asfortranarray(pixels(4, 3) / 99).astype(">f8")
    np.save(tmp_path / "a.npy", values)
    np.savez(tmp_path / "b.npz", values, label=[1])
    np.savez_compressed(tmp_path / "c.npz", other=[1], data=values)
    for name in ("a.npy", "b.npz", "c.npz"):
        predict(inputs=tmp_path / name, out=tmp_path / "new/out", **files)
        assert_agrees(arrays(tmp_path / "new/out"), {"file": np.tanh(values)})


@pytest.mark.parametrize("order", ["bgr", "rgb"])
def test_images_are_read_as_the_job_read_them(tmp_path, order):
    for name in ("cat", "dog", "fox"):
        save_image(tmp_path / "set" / name / "1.png", pixels(3, 9, 9))
    transform = {"resize": 10, "crop_size": 8, "scale": 0.01}
    source = {"format": "image_folder", "path": "set", "channel_order": order}
    run, net = write_run(tmp_path, {"train": source | {"transform": transform}})
    wide, tall = pixels(3, 20, 24), pixels(3, 14, 10)
    paths = [save_image(tmp_path / "new/a.png", wide), save_image(tmp_path / "new/b/c.bmp", tall)]
    (tmp_path / "new/notes.txt").write_text("not an image")
    got = predict(run, tmp_path / "new")
    small = np.moveaxis(np.array(Image.open(paths[0]).resize((12, 10), Image.BILINEAR)), -1, 0)
    crops = np.stack([small[:, 1:9, 2:10], tall[:, 3:11, 1:9]])[:, :: -1 if order == "bgr" else 1]
    assert_agrees(got, net.forward(data=crops / 100))
    assert got["files"].tolist() == list(map(str, paths))
    assert got["classes"].tolist() == ["cat", "dog", "fox"]


def test_images_take_the_channels_and_size_of_the_samples(tmp_path, caplog):
    run, net = write_run(tmp_path, {"train": npz_source(tmp_path, (1, 8, 8))}, (1, 8, 8))
    path = save_image(tmp_path / "photo.png", pixels(3, 20, 30))
    grey = np.array(Image.open(path).convert("L").resize((8, 8), Image.BILINEAR))
    assert_agrees(predict(run, [path]), net.forward(data=grey[None, None]))
    assert "images are resized to the model's 8 x 8" in caplog.text


def test_a_data_layer_gives_its_transform(tmp_path):
    mean, images = pixels(3, 10, 10) / 2, pixels(2, 3, 10, 10)
    write_lmdb(tmp_path / "db", [datum(images[0])])
    (tmp_path / "mean.binaryproto").write_bytes(binaryproto(np.float32(mean)))
    files, net = write_net(tmp_path, declared(CLASSIFIER[:-2], data=(1, 3, 8, 8)))
    data = {"name": "feed", "type": "Data", "top": ["data", "label"], "source": "db"}
    data |= {"batch_size": 1, "crop_size": 8, "mean_file": "mean.binaryproto"}
    files["model"].write_text(str({"layers": [data, *CLASSIFIER]}))
    want = net.forward(data=(images - mean)[:, :, 1:9, 1:9])
    assert_agrees(predict(inputs=images, **files), want)
    paths = [save_image(tmp_path / f"{n}.png", image[::-1]) for n, image in enumerate(images)]
    assert_agrees(predict(inputs=paths, **files), want)


def test_a_caffe2_pair_takes_images_at_their_own_size(tmp_path):
    weights = [fill("w", np.full((1, 1, 1, 1), 2, np.float32))]
    init, net = write_pair(
        tmp_path, weights, [op("Conv", "x w"), op("ReduceBackMax", "y", "z", num_reduce_dim=3)]
    )
    images = [pixels(1, 3, 2), pixels(1, 2, 5)]
    paths = [save_image(tmp_path / f"{index}.png", image) for index, image in enumerate(images)]
    assert predict(net, paths, weights=init)["z"].tolist() == [2 * int(i.max()) for i in images]
    assert "bring images to one size" in refusal(predict, net, paths, weights=init, blobs=["y"])
    assert predict(net, paths, weights=init, blobs="y", shape=(1, 4, 4))["y"].shape == (2, 1, 4, 4)
    assert "give its init net as --weights" in refusal(predict, net, paths)


@needs_reference
@pytest.mark.parametrize(
    ("case", "model", "weights"),
    [
        ("caffe2/fashion_lenet", "predict_net.pb", "init_net.pb"),
        ("caffe2/operators", "predict_net.pb", "init_net.pb"),
        ("forward/mtcnn_pnet", "net.prototxt", "weights.caffemodel"),
    ],
)
def test_real_models_give_what_their_own_programs_did(case, model, weights):
    folder = REFERENCE / case
    want = arrays(folder / "expected.npz")
    got = predict(folder / model, folder / "input.npz", weights=folder / weights, blobs=[*want])
    assert_agrees(got, want)


def test_a_net_with_a_built_in_batch_size_runs_at_that(tmp_path):
    layers = [{"name": "y", "type": "Reshape", "shape": [1, 2, 3]}]
    files, _ = write_net(tmp_path, declared(layers, data=(1, 6)))
    assert_agrees(predict(inputs=pixels(3, 6), **files), {"y": pixels(3, 6).reshape(3, 2, 3)})


def test_inputs_of_different_lengths_are_one_batch(tmp_path):
    layers = [{"name": "y", "type": "BatchReindex", "bottom": ["data", "at"]}]
    files, _ = write_net(tmp_path, declared(layers, data=(1,), at=(1,)))
    got = predict(inputs={"data": [5, 6, 7], "at": [2, 0]}, batch_size=1, **files)
    assert got["y"].tolist() == [7, 5]
    assert 'has no array "at"' in refusal(predict, inputs={"data": [5]}, **files)


def test_untrained_layers_are_named(tmp_path, caplog):
    files, _ = write_net(tmp_path, declared(CLASSIFIER[:1], data=(1, 1, 3, 3)))
    predict(files["model"], pixels(1, 1, 3, 3))
    assert "no weights for conv, so they are untrained; give --weights" in caplog.text


def test_faults_name_the_thing_and_lose_nothing(tmp_path):
    run, _ = write_run(tmp_path, {"train": npz_source(tmp_path)})
    images, data = pixels(2, 3, 8, 8), tmp_path / "set.npz"
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    before = {path: path.read_bytes() for path in (data, *run.iterdir())}
    faults = {
        "is no output folder": (tmp_path, images, {}),
        "is not a net file": (run / "weights.safetensors", images, {}),
        "there is no image in": (run, tmp_path / "empty", {}),
        'broken.jpg" is': (run, tmp_path / "broken.jpg", {}),
        "does not exist": (run, tmp_path / "absent.npz", {}),
        "must be the only input": (run, [data, data], {}),
        "of 8 x 8 x 3, and the model's own are 3 x 8 x 8": (run, pixels(2, 8, 8, 3), {}),
        "the sample at index 1 holds NaN": (run, images * np.c_[[1, np.nan]][..., None, None], {}),
        "must hold numbers": (run, np.array(["a"]), {}),
        'set.npz" is one of the files being read': (run, data, {"out": data}),
        'job.yaml" is one of the files being read': (run, data, {"out": run / "job.yaml"}),
        "is a folder": (run, images, {"out": tmp_path}),
        "cannot write": (run, images, {"out": data / "out.npz"}),
        'did you mean "scale"?': (run, images, {"transform": {"scal": 1}}),
        "past the limit of": (run, images, {"shape": (1, 99999, 99999)}),
        'no input "dat"': (run, images, {"shape": {"dat": [1]}}),
    }
    for cause, (model, inputs, options) in faults.items():
        assert cause in refusal(predict, model, inputs, **options)
    assert before == {path: path.read_bytes() for path in before}
    for path in [run / "weights.safetensors", *run.glob("checkpoints/*")]:
        path.unlink()
    assert "its run has not finished" in refusal(predict, run, images)


def test_mutated_npy_files_are_read_or_refused(tmp_path):
    files, _ = write_net(tmp_path, declared([{"name": "y", "type": "ReLU"}], data=(1, 3)))
    np.save(path := tmp_path / "in.npy", np.ones((2, 3), np.float32))
    assert_survives_mutation(lambda p: predict(inputs=p, **files), path, path.read_bytes(), 100)


def test_results_that_are_not_finite_are_reported(tmp_path, caplog):
    files, _ = write_net(tmp_path, declared([{"name": "log", "type": "Log"}], data=(1, 2)))
    predict(inputs=np.float32([[1, 2], [3, 4]]), **files)
    assert not caplog.messages
    predict(inputs=np.float32([[1, 2], [3, -4], [5, 6], [0, 0]]), **files)
    assert "for 2 of 4 samples, of which the first is number 1" in caplog.text


def test_weights_of_nan_are_reported_although_the_results_hide_them(tmp_path, caplog):
    layers = [
        {"name": "fc", "type": "InnerProduct", "num_output": 2},
        {"name": "top", "type": "ArgMax"},
    ]
    files, net = write_net(tmp_path, declared(layers, data=(1, 3)))
    net.params["fc"][0].data[1, 2] = np.nan
    net.save(files["weights"])
    assert np.isfinite(predict(inputs=pixels(2, 3), **files)["top"]).all()
    assert caplog.messages == ['the weights of layer "fc" hold NaNs, so the results mean nothing']


def train(folder, source):
    layers = [CLASSIFIER[0], *CLASSIFIER[-3:-1]]
    job = {"net": layers, "data": {"train": source, "test": source}, "batch_size": 2}
    job |= {"solver": {"base_lr": 0, "max_iter": 1}, "resources": {"device": "cpu"}}
    (folder / "job.yaml").write_text(json.dumps(job))
    done = run_grouphead("run", folder / "job.yaml", "--out", folder / "run")
    assert done.returncode == 0, done.stderr
    return folder / "run"


def photos(folder, sizes):
    """A source that only crops them, and their centres."""
    images = [pixels(3, *size) for size in sizes]
    for index, image in enumerate(images):
        save_image(folder / f"photos/{index}/a.png", image)
    source = {"format": "image_folder", "path": "photos", "channel_order": "rgb"}
    corners = [((height - 8) // 2, (width - 8) // 2) for height, width in sizes]
    centres = [each[:, y : y + 8, x : x + 8] for each, (y, x) in zip(images, corners, strict=True)]
    return source | {"transform": {"crop_size": 8, "scale": 0.01}}, np.stack(centres)


@pytest.mark.parametrize("first", [(8, 8), (10, 12)])
def test_images_of_several_sizes_are_only_cropped_as_in_evaluation(tmp_path, caplog, first):
    source, centres = photos(tmp_path, [first, (20, 9), (14, 30)])
    run, net = write_run(tmp_path, {"train": source})
    assert_agrees(predict(run, tmp_path / "photos"), net.forward(data=centres / 100))
    assert not caplog.messages
    grouphead.export(run, tmp_path / "caffe", to="caffe")
    assert caplog.messages[0] == 'before an image is fed to "data", take its central 8 x 8'
    predict(run, save_image(tmp_path / "small.png", pixels(3, 4, 20)))
    predict(run, tmp_path / "photos", shape=(3, 9, 9))
    assert [each.rpartition("'s ")[2] for each in caplog.messages[2:]] == [
        f"{first[0]} x {first[1]}",
        "9 x 9",
    ]


def test_images_are_resized_to_the_one_size_that_the_data_had(tmp_path, caplog):
    run, _ = write_run(tmp_path, {"train": photos(tmp_path, [(10, 12)] * 3)[0]})
    predict(run, save_image(tmp_path / "large.png", pixels(3, 40, 40)))
    assert caplog.messages == ["images are resized to the model's 10 x 12"]


@pytest.mark.slow
def test_a_run_records_its_sizes_and_range_for_predict(tmp_path, caplog):
    source, centres = photos(tmp_path, [(10, 12), (20, 9), (14, 30)])
    run, moved = train(tmp_path, source), (tmp_path / "photos").rename(tmp_path / "moved")
    assert_agrees(predict(run, moved), {"fc": predict(run, centres, blobs=["fc"])["fc"]})
    predict(run, centres / 255, transform={"scale": 2.55})
    predict(run, centres * 0.0)
    assert not caplog.messages
    predict(run, centres / 255)
    assert "values 0 to 1, but the model's data was stored as 0 to 255" in caplog.text


@pytest.mark.slow
def test_images_for_a_model_of_unit_arrays_are_noted(tmp_path, caplog):
    np.savez(tmp_path / "set.npz", data=pixels(4, 3, 8, 8) / 255, label=[0, 1, 2, 0])
    run = train(tmp_path, {"format": "npz", "path": "set.npz"})
    predict(run, save_image(tmp_path / "a.png", pixels(3, 8, 8)))
    assert "but the model's data was stored as 0 to 1;" in caplog.text


def test_arrays_that_the_transform_cannot_take_are_blamed(tmp_path):
    run, _ = write_run(tmp_path, {"train": npz_source(tmp_path, crop_size=8)})
    first = refusal(predict, run, pixels(2, 8, 8, 3)).splitlines()[0]
    assert first.startswith("the input has samples of 8 x 8 x 3")
    assert first.endswith("transpose(0, 3, 1, 2)")
    assert refusal(predict, run, pixels(2, 3, 4, 4)).startswith("the input has samples of 3 x 4 x")


def test_export_names_weights_that_are_nan(tmp_path, caplog):
    files, _ = write_net(tmp_path, declared([CLASSIFIER[6]], data=(1, 2)))
    write_weights(files["weights"], {"fc": [np.full((3, 2), np.nan, "f"), np.zeros(3, "f")]})
    grouphead.export(out=tmp_path / "caffe", to="caffe", **files)
    assert 'the weights of layer "fc" hold NaNs' in caplog.text


def test_a_stage_and_a_level_choose_the_layers(tmp_path, caplog):
    (net := tmp_path / "net.prototxt").write_text(
        """
        layer { name: "data" type: "Input" top: "data" input_param { shape { dim: 1 dim: 2 } } }
        layer { name: "a" type: "Power" bottom: "data" top: "y" power_param { scale: 2 } }
        layer { name: "b" type: "Power" bottom: "y" top: "y" power_param { shift: 1 }
                include { stage: "deploy" } }
        layer { name: "c" type: "Power" bottom: "y" top: "y" power_param { shift: 10 }
                include { min_level: 2 } }
        """
    )
    x = np.float32([[1, 2]])
    for state, shift in [
        ({}, 0),
        ({"stage": "deploy"}, 1),
        ({"stage": ["deploy"], "level": 2}, 11),
    ]:
        np.testing.assert_equal(grouphead.predict(net, x, **state)["y"], 2 * x + shift)
        written = grouphead.export(net, tmp_path / "out", to="caffe", **state).files
        np.testing.assert_equal(grouphead.Net(written[0]).forward(data=x)["y"], 2 * x + shift)
    assert "stage" not in caplog.text
    grouphead.predict(net, x, stage="depoly")
    assert 'no layer names the stage "depoly"; did you mean "deploy"?' in caplog.text
