"""`save_output_param`. The net finds the same box in each image, and reads the first one twice."""

import json

import pytest

import grouphead
from grouphead import pycaffe
from tests.commands import run_grouphead

_NET = """
layer { type: "DummyData" name: "in" top: ["image", "loc", "conf"] dummy_data_param {
  shape { dim: [1, 1, 1, 1] } shape { dim: [1, 4] } shape { dim: [1, 2] }
  data_filler { value: 0 } data_filler { value: 0 } data_filler { value: 0.75 } } }
layer { type: "InnerProduct" name: "ip" bottom: "loc" top: "ip" loss_weight: 1
        include { phase: TRAIN } inner_product_param { num_output: 1 } }
layer { type: "PriorBox" name: "priors" bottom: ["image", "image"] top: "priors"
        prior_box_param { min_size: 4 img_h: 8 img_w: 16 } }
layer { type: "DetectionOutput" name: "out" bottom: ["loc", "conf", "priors"] top: "out"
  include { phase: TEST }
  detection_output_param { num_classes: 2 save_output_param {
    output_directory: "found" output_name_prefix: "det_" output_format: "%s"
    label_map_file: "map.prototxt" name_size_file: "sizes.txt" } } }
"""
_SOLVER = """net: "net.prototxt" base_lr: 0 max_iter: 1 test_iter: 3 test_interval: 1
test_initialization: false snapshot_after_train: false"""
_COCO = [
    {"image_id": 7, "category_id": "dog", "bbox": [7.5, 2.5, 5, 5], "score": 0.75},
    {"image_id": "b", "category_id": "dog", "bbox": [30, 10, 20, 20], "score": 0.75},
]
_FILES = {
    "VOC": ("det_dog.txt", "7 0.75 7 2 12 7\nb 0.75 30 10 50 30\n"),
    "ILSVRC": ("det_.txt", "7 1 0.75 7 2 12 7\nb 1 0.75 30 10 50 30\n"),
    "COCO": ("det_.json", _COCO),
}


@pytest.fixture(params=_FILES)
def kind(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.prototxt").write_text(_NET % request.param)
    (tmp_path / "solver.prototxt").write_text(_SOLVER)
    (tmp_path / "map.prototxt").write_text('item { name: "dog" label: 1 }')
    (tmp_path / "sizes.txt").write_text("7 10 20\nb 40 80\n")
    return request.param


def saved(folder):
    (file,) = (folder / "found").iterdir()
    return file.name, json.loads(file.read_text()) if file.suffix == ".json" else file.read_text()


def test_each_image_is_saved_once(kind, tmp_path):
    pycaffe.get_solver("solver.prototxt").solve()
    assert saved(tmp_path) == _FILES[kind]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["VOC"], indirect=True)
def test_on_several_workers(kind, tmp_path):
    done = run_grouphead("run", "solver.prototxt", "--workers", 3, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert saved(tmp_path) == _FILES[kind]


@pytest.mark.parametrize("kind", ["VOC"], indirect=True)
def test_a_net_alone_says_that_it_saves_nothing(kind, tmp_path, caplog):
    net = grouphead.Net("net.prototxt", device="reference", phase="test")
    assert [net.forward()["out"].shape for _ in range(2)] == [(1, 1, 1, 7)] * 2
    assert caplog.text.count("writes no files") == 1
    assert not (tmp_path / "found").exists()


@pytest.mark.parametrize("kind", ["VOC"], indirect=True)
@pytest.mark.parametrize("name", ["tv/monitor", "/../../dog"])
def test_a_class_cannot_choose_the_folder(kind, name, tmp_path):
    (tmp_path / "map.prototxt").write_text(f'item {{ name: "{name}" label: 1 }}')
    with pytest.raises(grouphead.InputError, match="cannot be part of a file's name"):
        pycaffe.get_solver("solver.prototxt").solve()
    assert not (tmp_path / "found").exists()
