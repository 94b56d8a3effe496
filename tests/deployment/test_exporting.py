"""Whole models, run by onnxruntime and by OpenCV's Caffe reader."""

import json
import re

import numpy as np
import pytest
from PIL import Image, ImageOps

import grouphead
from grouphead.formats.net_files import load_net
from tests.deployment.models import (
    CLASSIFIER,
    declared,
    free_axes,
    npz_source,
    pixels,
    run_onnx,
    run_opencv,
    softmax,
    write_net,
    write_run,
)
from tests.formats.reference import REFERENCE, needs_reference, reference_files
from tests.recorded import arrays, assert_agrees
from tests.spec.refusals import refusal

_MEAN = pixels(3, 10, 10) / 2
TRANSFORMS = {
    "none": ({}, lambda x: x),
    "scale": ({"scale": 0.01}, lambda x: x / 100),
    "by channel": (
        {"mean_value": [90, 100, 110], "scale": [0.01, 0.02, 0.03]},
        lambda x: (x - np.c_[[90, 100, 110]][..., None]) * np.c_[[0.01, 0.02, 0.03]][..., None],
    ),
    "mean image": (
        {"mean_file": "mean.npy", "crop_size": 8, "scale": 0.01},
        lambda x: (x - _MEAN[:, 1:9, 1:9]) / 100,
    ),
}


@pytest.mark.parametrize(("transform", "function"), TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_run_is_exported_with_its_mean_and_scale(tmp_path, transform, function):
    np.save(tmp_path / "mean.npy", _MEAN)
    stored = (3, 10, 10) if "crop_size" in transform else (3, 8, 8)
    run, net = write_run(tmp_path, {"train": npz_source(tmp_path, stored, **transform)})
    inputs = {"data": pixels(5, 3, 8, 8)}
    scores = net.forward(data=function(inputs["data"]))["fc"]
    want = {"fc": scores, "prob": softmax(scores)}
    (path,) = grouphead.export(run, tmp_path / "net.onnx", to="onnx").files
    assert_agrees(run_onnx(path, inputs), want)
    done = grouphead.export(run, tmp_path / "caffe", to="caffe")
    assert [path.name for path in done.files] == ["deploy.prototxt", "weights.caffemodel"]
    assert (done.inputs, done.outputs) == ({"data": (2, 3, 8, 8)}, {"fc": (2, 3), "prob": (2, 3)})
    assert_agrees({name: run_opencv(done.files, inputs, name) for name in want}, want)


def test_resizing_and_cropping_are_left_to_the_user_who_is_told(tmp_path, caplog):
    run, _ = write_run(
        tmp_path, {"train": npz_source(tmp_path, (3, 20, 30), resize=10, crop_size=8)}
    )
    prototxt, caffemodel = grouphead.export(run, tmp_path / "net.prototxt", to="caffe").files
    note = 'fed to "data", resize its shorter side to 10, then take its central 8 x 8'
    assert note in caplog.text
    assert "colours" not in caplog.text
    assert note in prototxt.read_text().splitlines()[0]
    assert caffemodel == tmp_path / "net.caffemodel"


def follow(note, image):
    """Does to an image what a note says, word for word."""
    for step in note.partition(", ")[2].split(", then "):
        numbers, (width, height) = list(map(int, re.findall(r"\d+", step))), image.size
        if "shorter side" in step:
            size = [side * numbers[0] // min(image.size) for side in image.size]
            image = image.resize(size, Image.BILINEAR)
        elif "resize" in step:
            image = image.resize(numbers[::-1], Image.BILINEAR)
        elif "pad" in step:
            image = ImageOps.expand(image, numbers[0])
        else:
            top, left = (height - numbers[0]) // 2, (width - numbers[1]) // 2
            image = image.crop((left, top, left + numbers[1], top + numbers[0]))
    return np.moveaxis(np.array(image), -1, 0)[np.newaxis]


@pytest.mark.parametrize(
    ("transform", "sample", "photo"),
    [
        ({"crop_size": 8}, (8, 8), (25, 17)),
        ({"crop_size": 8, "pad": 2}, (8, 8), (25, 17)),
        ({"resize": 6, "crop_size": 8, "pad": 2}, (8, 8), (25, 17)),
        # At other ratios, resizing a window may round one level away from resizing the whole.
        ({"resize": [9, 12], "crop_size": 8}, (8, 8), (18, 24)),
        ({"resize": [8, 9], "pad": 2}, (8, 9), (25, 17)),
        ({"resize": 8}, (8, 12), (20, 30)),
    ],
)
def test_following_the_note_gives_what_predict_does(tmp_path, caplog, transform, sample, photo):
    source = npz_source(tmp_path, (3, 10, 15), scale=0.01, **transform)
    run, _ = write_run(tmp_path, {"train": source}, (3, *sample))
    (path,) = grouphead.export(run, tmp_path, to="onnx").files
    (note,) = caplog.messages
    image = Image.fromarray(pixels(*photo, 3))
    image.save(tmp_path / "photo.png")
    want = grouphead.predict(run, tmp_path / "photo.png", device="cpu")
    assert_agrees(run_onnx(path, {"data": follow(note, image)}), {"prob": want["prob"]})
    assert follow(note, Image.new("RGB", (19, 40))).shape == (1, 3, *sample)


@pytest.mark.parametrize(("keys", "order"), [({}, "BGR"), ({"channel_order": "rgb"}, "RGB")])
def test_the_user_is_told_the_order_of_colours(tmp_path, caplog, keys, order):
    (tmp_path / "images/cat").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(tmp_path / "images/cat/0.png")
    run, _ = write_run(tmp_path, {"train": {"format": "image_folder", "path": "images", **keys}})
    (path,) = grouphead.export(run, tmp_path / "net.onnx", to="onnx").files
    note = f'"data" takes colours in the order {order}'
    assert note in caplog.text
    assert note.encode() in path.read_bytes()


def test_onnx_holds_the_names_of_the_classes(tmp_path):
    names = ['a "b", c', "cat", "zèbre"]
    for name in names:
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / "images" / name / "0.png")
    run, _ = write_run(tmp_path, {"train": {"format": "image_folder", "path": "images"}})
    (path,) = grouphead.export(run, tmp_path / "net.onnx", to="onnx").files
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == names


def test_without_the_data_it_takes_a_shape(tmp_path):
    run, _ = write_run(tmp_path, {"train": npz_source(tmp_path)})
    (tmp_path / "set.npz").unlink()
    assert "--shape data=" in refusal(grouphead.export, run, tmp_path, to="onnx")
    assert grouphead.export(run, tmp_path, to="onnx", shape=(3, 8, 8)).files[0].name == "model.onnx"


@pytest.mark.parametrize("to", ["caffe", "onnx"])
def test_python_layers_are_refused_by_name_unless_they_are_not_needed(tmp_path, to):
    python = {"type": "Python", "module": "absent", "layer": "Absent"}
    layers = [{"name": "relu", "type": "ReLU"}, {"name": "a", **python}, {"name": "b", **python}]
    (net := tmp_path / "net.yaml").write_text(json.dumps(declared(layers, data=(1, 2))))
    hint = ", whose class is no TracedLayer or cannot be imported" * (to == "onnx")
    assert refusal(grouphead.export, net, tmp_path / "out", to=to).splitlines()[1:] == [
        f'  layer "a": it is a Python layer{hint}',
        f'  layer "b": it is a Python layer{hint}',
    ]
    assert not (tmp_path / "out").exists()
    assert grouphead.export(net, tmp_path / "out", to=to, blobs=["relu"]).outputs == {
        "relu": (1, 2)
    }


def test_only_what_caffe_can_do_in_place_is_written_so(tmp_path):
    names = {"bottom": "x", "top": "x"}
    layers = [CLASSIFIER[0] | {"top": "x"}, CLASSIFIER[4] | names, CLASSIFIER[3] | names]
    layers += [CLASSIFIER[0] | names | {"name": "relu", "kernel_size": 1}]
    files, net = write_net(tmp_path, declared(layers, data=(1, 3, 9, 9)))
    written = grouphead.export(out=tmp_path, to="caffe", **files).files
    exported = load_net(written[0]).layers
    assert [each.type for each in exported if each.top == each.bottom] == ["ReLU"]
    assert len({each.name for each in exported}) == len(exported)
    inputs = {"data": pixels(2, 3, 9, 9)}
    assert_agrees({"x": run_opencv(written, inputs)}, net.forward(inputs))
    assert "being read" in refusal(grouphead.export, written[0], tmp_path, to="caffe")


def test_the_batch_is_free_unless_the_net_fixes_it(tmp_path, caplog):
    for first, free in ((-1, [0]), (2, [])):
        layers = [{"name": "y", "type": "Reshape", "shape": [first, 3, 2]}]
        files, _ = write_net(tmp_path, declared(layers, data=(2, 6)))
        assert free_axes(*grouphead.export(out=tmp_path, to="onnx", **files).files) == {
            "data": free
        }
        assert ("one batch size only" in caplog.text) == (not free)


def test_a_recurrent_net_takes_any_number_of_steps_and_streams(tmp_path):
    layers = [
        {"name": "cont", "type": "Threshold", "bottom": "words"},
        {"name": "vectors", "type": "Embed", "bottom": "words", "input_dim": 4, "num_output": 3},
        {"name": "lstm", "type": "LSTM", "bottom": ["vectors", "cont"], "num_output": 5},
        {"name": "scores", "type": "InnerProduct", "num_output": 4, "axis": 2},
    ]
    files, net = write_net(tmp_path, declared(layers, words=(1, 1)))
    (path,), inputs = (
        grouphead.export(out=tmp_path, to="onnx", **files).files,
        {"words": pixels(7, 3) % 4},
    )
    assert_agrees(run_onnx(path, inputs), net.forward(inputs))


def axis_names(path):
    graph = pytest.importorskip("onnx").load(path).graph
    values = (*graph.input, *graph.output)
    return {each.name: each.type.tensor_type.shape.dim[0].dim_param for each in values}


def test_one_image_may_have_seven_regions(tmp_path):
    pooling = {"type": "ROIPooling", "pooled_h": 4, "pooled_w": 4, "bottom": ["relu", "rois"]}
    layers = [
        CLASSIFIER[0] | {"bottom": "data"},
        {"name": "relu", "type": "TanH"},
        {"name": "pool", **pooling},
        {"name": "act", "type": "Sigmoid"},
        {"name": "fc", "type": "InnerProduct", "num_output": 3},
    ]
    files, net = write_net(tmp_path, declared(layers, data=(1, 3, 6, 6), rois=(1, 5)))
    (path,) = grouphead.export(out=tmp_path, to="onnx", **files).files
    inputs = {"data": pixels(1, 3, 6, 6) / 99, "rois": [[0, 0, n % 2, n % 4, 3] for n in range(7)]}
    assert_agrees(run_onnx(path, inputs), net.forward(inputs))
    assert axis_names(path) == {"data": "batch", "rois": "rois_batch", "fc": "rois_batch"}


def test_axes_share_a_name_only_where_the_net_ties_them(tmp_path):
    layers = [
        {"name": "ab", "type": "Arithmetic", "operation": "ADD", "bottom": ["a", "b"]},
        {"name": "cd", "type": "Eltwise", "bottom": ["c", "d"]},
        {"name": "all", "type": "Concat", "axis": 0, "bottom": ["ab", "cd"]},
        {"name": "y", "type": "Scale", "bottom": ["all", "gains"]},
    ]
    shapes = dict.fromkeys("abcd", (1, 3))
    files, net = write_net(tmp_path, declared(layers, **shapes, gains=(3,)))
    (path,) = grouphead.export(out=tmp_path, to="onnx", **files).files
    names = {"a": "batch", "b": "batch", "c": "c_batch", "d": "c_batch", "gains": ""}
    assert axis_names(path) == names | {"y": "length2"}
    inputs = {name: pixels(2 if name in "ab" else 5, 3) for name in shapes} | {"gains": [1, 2, 3]}
    assert_agrees(run_onnx(path, inputs), net.forward(inputs))


def test_constants_are_exported_and_random_layers_refused(tmp_path):
    def export(filler, **dropout):
        ones = {"name": "d", "type": "DummyData", "shape": [1, 2], "data_filler": filler}
        add = {"name": "y", "type": "Arithmetic", "operation": "ADD", "bottom": ["data", "d"]}
        layers = [ones, add, {"name": "z", "type": "Dropout", **dropout}]
        files, _ = write_net(tmp_path, declared(layers, data=(1, 2)))
        return grouphead.export(out=tmp_path, to="onnx", **files).files[0]

    assert run_onnx(export({"value": 3}), {"data": [[1, 2]]})["z"].tolist() == [[4, 5]]
    assert refusal(export, "gaussian", run_phase="train").splitlines()[1:] == [
        '  layer "d": its values are not constant',
        '  layer "z": it drops values at random even in the test phase',
    ]


def export_recorded(folder, model, weights, out, to):
    inputs, want = arrays(folder / "input.npz"), arrays(folder / "expected.npz")
    shapes = {name: values.shape[1:] for name, values in inputs.items()}
    options = {"to": to, "weights": weights, "blobs": [*want], "shape": shapes}
    return grouphead.export(folder / model, out, **options).files, inputs, want


@pytest.mark.slow
@reference_files("forward/*/weights.caffemodel")
def test_real_caffe_models_give_what_caffe_did(path, tmp_path):
    (model,), inputs, want = export_recorded(path.parent, "net.prototxt", path, tmp_path, "onnx")
    assert_agrees(run_onnx(model, inputs), want)
    files, _, _ = export_recorded(path.parent, "net.prototxt", path, tmp_path, "caffe")
    last = load_net(files[0]).layers[-1].top[0]
    assert_agrees({last: run_opencv(files, inputs).ravel()}, {last: want[last].ravel()})


@needs_reference
@pytest.mark.parametrize("case", ["fashion_resnet", "operators", "style_crayon_core"])
def test_real_caffe2_models_give_what_caffe2_did(case, tmp_path):
    folder = REFERENCE / "caffe2" / case
    exported = export_recorded(folder, "predict_net.pb", folder / "init_net.pb", tmp_path, "onnx")
    (model,), inputs, want = exported
    assert_agrees(run_onnx(model, inputs), want)
