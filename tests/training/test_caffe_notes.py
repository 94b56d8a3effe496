"""A job from a Caffe solver file says where it trains otherwise than Caffe."""

import pytest

from grouphead.formats.caffe.solver_jobs import load_caffe_solver
from grouphead.training.preparation import preflight

NET = """%s
layer { name: "data" type: "DummyData" top: "x" top: "y"
        dummy_data_param { shape { dim: 2 dim: 3 } } }
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "fc" param { lr_mult: 0 }
        inner_product_param { num_output: 3 } }
layer { name: "first" type: "BatchNorm" bottom: "fc" top: "a" param { name: "mean" } %s }
layer { name: "second" type: "BatchNorm" bottom: "a" top: "b" param { name: "mean" } %s }
layer { name: "loss" type: "EuclideanLoss" bottom: "b" bottom: "y" top: "loss" }
"""
STATISTICS = "batch_norm_param { use_global_stats: %s }"


@pytest.mark.parametrize(
    ("parts", "notes"),
    [
        (("", "", ""), []),
        (("", STATISTICS % "false", STATISTICS % "false"), ['"first": in tests it normalises']),
        (("", "", STATISTICS % "true"), ['"second": it shares running statistics']),
        (("force_backward: true", "", ""), ['"fc": its parameter with lr_mult: 0']),
    ],
)
def test_each_difference_is_noted_once(parts, notes, tmp_path, caplog):
    (tmp_path / "net.prototxt").write_text(NET % parts)
    (tmp_path / "solver.prototxt").write_text(
        'net: "net.prototxt" base_lr: 1 max_iter: 1 test_iter: 1 test_interval: 1 clip_gradients: 1'
    )
    preflight(load_caffe_solver(tmp_path / "solver.prototxt").job)
    assert len(caplog.messages) == len(notes)
    assert all(note in caplog.text for note in notes)
