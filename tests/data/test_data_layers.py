"""Caffe's data layers in a net of their own, and in a job."""

import json

import cv2
import h5py
import numpy as np
import pytest
from PIL import Image

import grouphead
from grouphead.compiler.graph import build_graph
from grouphead.compiler.shapes import infer_graph
from grouphead.formats.job_files import dump_job
from grouphead.formats.net_files import load_net
from grouphead.runtime.net import entered
from grouphead.training.preparation import preflight
from tests.data.files import datum, encoded, lmdb_layer, pixels, write_hdf5, write_lmdb
from tests.nets import layer
from tests.spec.refusals import refusal
from tests.training.jobs import CLASSIFIER, assert_same_weights, train, weights_of

IMAGES = pixels(10, 3, 6, 7)


def net_of(*layers, device="reference", **settings):
    return grouphead.Net(list(layers), device=device, **settings)


def net_from_caffe(source):
    spec = load_net([source]).model_copy(update={"default_filler": "constant"})
    return grouphead.Net(spec, device="reference")


def batch_at(net, *turn):
    with entered(net) as executor:
        executor.begin_pass(*turn)
        executor.forward()
    return {name: blob.data.copy() for name, blob in net.blobs.items()}


def test_a_batch_follows_from_the_turn_whatever_came_before(tmp_path, device):
    source = lmdb_layer(tmp_path, crop_size=4, mirror=True)
    first, second = (net_of(source, device=device, phase="train") for _ in range(2))
    for _ in range(3):
        first.forward()
    np.testing.assert_equal(batch_at(first, 2, 1, 3), batch_at(second, 2, 1, 3))
    assert batch_at(first, 2, 1, 3)["label"].tolist() == [8, 9, 0, 1]


def test_as_in_caffe_the_test_phase_crops_the_centre_but_still_mirrors(tmp_path):
    got = net_of(lmdb_layer(tmp_path, crop_size=4, mirror=True, batch_size=10)).forward()["data"]
    centres = IMAGES[:, :, 1:5, 1:5]
    plain, mirrored = ((got == each).all(axis=(1, 2, 3)) for each in (centres, centres[..., ::-1]))
    assert (plain | mirrored).all()
    assert 0 < plain.sum() < 10


def test_batches_of_one_may_differ_in_size(tmp_path, device):
    images = [pixels(2, side, side + 1) for side in (3, 30, 5, 90, 2, 40)]
    relu = layer("relu", "ReLU")
    net = net_of(lmdb_layer(tmp_path, images, batch_size=1), relu, device=device)
    for image in images * 2:
        np.testing.assert_array_equal(net.forward()["relu"], image[None].astype("f4"), strict=True)


def test_image_data_resizes_as_opencv_does_and_shuffles_and_skips_by_the_seed(tmp_path):
    for index, image in enumerate(IMAGES):
        (tmp_path / f"im{index}.png").write_bytes(encoded(image.transpose(1, 2, 0)))
    (tmp_path / "list").write_text("".join(f"{index}.png {index}\n" for index in range(10)))
    source = layer("images", "ImageData", top=["data", "label"], source=str(tmp_path / "list"))
    source |= {"root_folder": f"{tmp_path}/im", "batch_size": 10, "new_height": 4, "new_width": 9}
    want = cv2.resize(cv2.imread(tmp_path / "im3.png"), (9, 4)).transpose(2, 0, 1)
    np.testing.assert_array_equal(net_of(source).forward()["data"][3], want)

    def labels(seed, **options):
        return net_of(source | options, seed=seed).forward()["label"].tolist()

    assert labels(0, shuffle=True) == labels(0, shuffle=True) != labels(1, shuffle=True)
    assert sorted(labels(0, shuffle=True)) == labels(0)
    assert {labels(seed, rand_skip=3)[0] for seed in range(12)} == {0, 1, 2}


def test_memory_data_steps_through_its_arrays_and_sees_writes_to_them(device):
    size = {"batch_size": 2, "channels": 3, "height": 6, "width": 7}
    net = net_of(layer("memory", "MemoryData", top=["data", "label"], **size), device=device)
    with entered(net) as executor:
        (part,) = executor.data_layers.values()
    assert "call set_input_arrays" in refusal(net.forward)
    assert "not a multiple of batch_size 2" in refusal(part.set_arrays, IMAGES[:3], [0, 1, 2], 0)
    assert "give it N x 3 x 6 x 7" in refusal(part.set_arrays, IMAGES[:2, 0], [0, 1], 0)
    assert "give one for each of 2" in refusal(part.set_arrays, IMAGES[:2], [0], 0)
    for next_turn in (1, 4):
        labels = np.arange(4.0)
        part.set_arrays(IMAGES[:4], labels, next_turn)
        assert net.forward()["label"].tolist() == [[[[0]]], [[[1]]]]
        np.testing.assert_array_equal(net.forward()["data"], IMAGES[2:4])
        labels[0] = 7
        assert net.forward()["label"].ravel().tolist() == [7, 1]


def test_dummy_data_fills_constants_once_and_the_rest_at_each_pass(device):
    fillers = [{"value": 3}, {"type": "gaussian", "mean": 5}]
    dummy = layer("dummy", "DummyData", top=["a", "b"], shape=[[2], [900]], data_filler=fillers)
    net = net_of(dummy, device=device)
    first = net.forward()
    net.blobs["a"].data[0] = 1
    second = net.forward()
    assert (first["a"].tolist(), second["a"].tolist()) == ([3, 3], [1, 3])
    assert (first["b"].mean(), first["b"].std()) == pytest.approx((5, 1), abs=0.15)
    assert (first["b"] != second["b"]).all()
    np.testing.assert_array_equal(batch_at(net, 0)["b"], first["b"])


def test_dummy_data_takes_caffes_four_lengths():
    dummy = layer("dummy", "DummyData", top=["a", "b"], num=2, channels=[3, 1], height=4, width=5)
    assert [each.shape for each in net_of(dummy).forward().values()] == [(2, 3, 4, 5), (2, 1, 4, 5)]
    assert "give either shape or all of" in refusal(net_of, dummy | {"shape": [1]})


def test_hdf5_output_keeps_every_pass_and_hdf5_data_reads_it(tmp_path, device):
    path = write_hdf5(tmp_path / "out.h5", old=[1])
    output = layer("out", "HDF5Output", bottom=["data", "label"], file_name=str(path))
    net = net_of(lmdb_layer(tmp_path), output, device=device, keep=())
    with h5py.File(path) as file:
        assert list(file) == ["old"]
    net.forward()
    net.forward()
    reader = layer("in", "HDF5Data", top=["data", "label"], source=str(path), batch_size=8)
    want = {"data": IMAGES[:8], "label": np.arange(8).reshape(8, 1, 1, 1)}
    np.testing.assert_equal(net_of(reader).forward(), want)


def test_a_net_is_wired_without_its_data():
    source = layer("input", "Data", top=["data", "label"], source="absent", batch_size=4)
    graph = build_graph(load_net([source, *CLASSIFIER]), grouphead.Phase.TRAIN)
    assert [value.name for value in graph.outputs] == ["loss"]
    assert not infer_graph(graph).shapes
    assert 'folder "absent" does not exist' in refusal(net_of, source)


def test_a_prototxts_paths_start_at_the_current_folder_or_else_at_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets/net.prototxt").write_text(
        'layer { name: "d" type: "Data" top: "d" top: "l"\n'
        'data_param { source: "db" batch_size: 1 }}'
    )
    for label, folder in enumerate(["nets/db", "db"]):
        write_lmdb(tmp_path / folder, [datum(IMAGES[0], label)])
        assert grouphead.Net("nets/net.prototxt", device="reference").forward()["l"] == [label]


@pytest.mark.parametrize("loaders", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_an_encoded_record_keeps_its_alpha(loaders, tmp_path):
    rgba = pixels(4, 5, 4)
    layer = lmdb_layer(tmp_path, [encoded(rgba)], batch_size=1, loaders=loaders)
    got = net_from_caffe(layer).forward()["data"][0]
    np.testing.assert_array_equal(got, rgba.transpose(2, 0, 1)[[2, 1, 0, 3]])


@pytest.mark.parametrize(("force_gray", "shape"), [(False, (1, 8, 16)), (True, (1, 16, 8))])
def test_as_in_caffe_only_a_forced_record_is_turned_upright(force_gray, shape, tmp_path):
    tags = Image.Exif()
    tags[274] = 6
    layer = lmdb_layer(tmp_path, [encoded(pixels(8, 16), "JPEG", exif=tags)], force_gray=force_gray)
    assert net_from_caffe(layer).forward()["data"].shape[1:] == shape


def test_a_net_of_our_own_drops_alpha_and_keeps_fractions(tmp_path, caplog):
    rgba = pixels(4, 5, 4)
    got = net_of(lmdb_layer(tmp_path, [encoded(rgba)], batch_size=1)).forward()["data"][0]
    np.testing.assert_array_equal(got, rgba.transpose(2, 0, 1)[[2, 1, 0]])
    (tmp_path / "a.png").write_bytes(encoded(rgba))
    (listing := tmp_path / "list.txt").write_text("a.png 1.75")
    source = layer("d", "ImageData", top=["data", "label"], source=str(listing))
    assert net_of(source).forward()["label"].tolist() == [1.75]
    assert not caplog.text
    listing.write_text("a.png")
    assert "has no labels; add them, or drop a top" in refusal(net_of, source)


@pytest.mark.parametrize(
    ("kind", "channels", "turn", "force_color", "note"),
    [
        ("PNG", 3, 6, True, "is turned upright"),
        ("PNG", 3, 6, False, ""),
        ("PNG", 3, 1, True, ""),
        ("TIFF", 4, 1, True, "is a TIFF with alpha"),
        ("TIFF", 3, 1, True, ""),
        ("BMP", 4, 1, False, "is a 32-bit BMP"),
        ("BMP", 4, 1, True, ""),
        ("BMP", 3, 1, False, ""),
    ],
)
def test_images_that_caffe_reads_otherwise_are_noted(
    kind, channels, turn, force_color, note, tmp_path, caplog
):
    tags = Image.Exif()
    tags[274] = turn
    image = encoded(pixels(4, 5, channels), kind, exif=tags)
    net_from_caffe(lmdb_layer(tmp_path, [image], force_color=force_color)).forward()
    assert note in caplog.text
    assert len(caplog.messages) == bool(note)


@pytest.mark.parametrize(
    ("line", "tops", "note"),
    [
        ("a.png 1.75", ["data", "label"], "list.txt:1: as in Caffe, the label 1.75 is cut to 1"),
        ("a.png", ["data", "label"], "has no labels, so as in Caffe each is 0"),
        ("a.png 1.2e+01", ["data", "label"], "is read as 12, though Caffe would ignore"),
        ("a.png 3.0e+00", ["data", "label"], ""),
        ("a.png", ["data"], ""),
        ("a.png 1.0", ["data", "label"], ""),
    ],
)
def test_labels_that_caffe_changes_are_noted(line, tops, note, tmp_path, caplog):
    (tmp_path / "a.png").write_bytes(encoded(pixels(2, 2, 3)))
    (tmp_path / "list.txt").write_text(line)
    net_from_caffe(layer("d", "ImageData", top=tops, source=str(tmp_path / "list.txt")))
    assert note in caplog.text
    assert bool(caplog.text) == bool(note)


def write_job(folder, labels=(0, 1, 2, 1) * 5):
    write_lmdb(folder / "db", map(datum, pixels(len(labels), 3, 6, 7), labels))
    source = layer("input", "Data", top=["data", "label"], source="db", batch_size=3, shuffle=True)
    source |= {"crop_size": 4, "mirror": True, "mean_value": 128, "scale": 0.01}
    solver = {"base_lr": 0.1, "momentum": 0.9, "max_iter": 6}
    job = {"net": [source, *CLASSIFIER], "batch_size": 12, "solver": solver}
    (folder / "job.yaml").write_text(json.dumps(job, indent=1))
    return folder / "job.yaml"


def test_a_bad_label_is_found_before_any_worker_starts(tmp_path):
    path = write_job(tmp_path, [0, 1, 3])
    message = "index 2 (key '00000002') has label 3, but the net has 3 classes"
    assert message in refusal(preflight, grouphead.load_job(path))
    assert message in refusal(grouphead.Solver, path, device="reference")


def test_a_resumed_job_is_exact_from_any_folder_and_counts_its_waits(tmp_path, device):
    job = grouphead.load_job(write_job(tmp_path))
    whole = grouphead.Solver(job, device=device)
    whole.step(3)
    whole.snapshot(tmp_path / "checkpoint")
    whole.solve()
    (tmp_path / "out").mkdir()
    (tmp_path / "out/job.yaml").write_text(dump_job(job))
    resumed = grouphead.Solver(tmp_path / "out/job.yaml", device=device)
    resumed.restore(tmp_path / "checkpoint")
    assert resumed._replica.feed.seconds_waited == 0
    resumed.solve()
    assert resumed._replica.feed.seconds_waited > 0
    np.testing.assert_equal(weights_of(resumed.net), weights_of(whole.net))


@pytest.mark.slow
def test_two_workers_train_on_the_samples_that_one_does(tmp_path):
    solver = grouphead.Solver(write_job(tmp_path), device="reference")
    solver.solve()
    weights = train(tmp_path / "job.yaml", "out", "--workers", 2, "--device", "cpu")
    assert_same_weights(weights, weights_of(solver.net))
