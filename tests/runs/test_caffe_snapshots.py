"""Caffe's pair of files: their names, their times, and resuming from them."""

import numpy as np
import pytest

from grouphead import InputError, Solver, load_job
from grouphead.formats.weights import read_weights, write_weights
from grouphead.runs.plan import plan_run
from tests.formats.reference import REFERENCE, needs_reference
from tests.training.caffe_files import NET, write_project
from tests.training.jobs import CLASSIFIER, user_layer, weights_of, write_job
from tests.training.runs import run


def snapshots(folder):
    return sorted(path.name for path in folder.glob("*_iter_*"))


@pytest.mark.parametrize(
    ("fields", "steps", "suffix"),
    [
        ({"snapshot": 4}, [4, 6], ""),
        ({"snapshot": 4, "snapshot_after_train": "false"}, [4], ""),
        ({"snapshot": 3, "snapshot_after_train": "false"}, [3, 6], ""),
        ({"snapshot_format": "HDF5"}, [6], ".h5"),
    ],
)
def test_they_are_written_when_caffe_writes_them(fields, steps, suffix, tmp_path):
    want = [f"s_iter_{n}.{kind}{suffix}" for n in steps for kind in ("caffemodel", "solverstate")]
    prefix = f'"{tmp_path}/new/s"'
    Solver(write_project(tmp_path, snapshot_prefix=prefix, **fields), device="cpu").solve()
    assert snapshots(tmp_path / "new") == want

    solver = {"snapshot_prefix": "in/s", "max_iter": 6} | fields
    run(write_job(tmp_path, solver=solver), tmp_path / "out")
    assert snapshots(tmp_path / "out" / "in") == want


def test_a_run_that_writes_them_keeps_only_its_two_newest_checkpoints(tmp_path):
    solver = {"snapshot_prefix": "checkpoints/s", "snapshot": 3}
    run(write_job(tmp_path, solver=solver), tmp_path / "out")
    folder = tmp_path / "out" / "checkpoints"
    assert len(snapshots(folder)) == 8
    assert sorted(path.stem for path in folder.glob("step-*")) == ["step-000009", "step-000012"]


@pytest.mark.parametrize("name", ["a.solverstate", "a.solverstate.h5"])
def test_a_moved_pair_resumes_to_the_same_bits(name, tmp_path):
    path = write_project(tmp_path, type='"Adam"', iter_size=2, snapshot_after_train="false")
    whole, resumed = (Solver(path, device="cpu") for _ in range(2))
    whole.step(2)
    whole.snapshot(tmp_path / "here" / name)
    whole.solve()
    resumed.restore((tmp_path / "here").rename(tmp_path / "there") / name)
    resumed.solve()
    np.testing.assert_equal(weights_of(resumed.net), weights_of(whole.net))


def test_a_renamed_state_finds_the_caffemodel_that_it_names(tmp_path):
    first, second = (Solver(write_project(tmp_path), device="cpu") for _ in range(2))
    first.step(3)
    second.restore(first.snapshot().rename(tmp_path / "best"))
    assert second.iter == 3
    np.testing.assert_equal(weights_of(second.net), weights_of(first.net))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": '"Adam"'}, "it has 4 history blobs, but Adam keeps 8"),
        ({"net": NET.replace("num_output: 5", "num_output: 6")}, '"hidden/0" is 5 x 4 in this'),
        ({"net": NET.replace('name: "scores"', 'name: "new"')}, "for the 2 parameters"),
    ],
)
def test_a_state_of_another_solver_or_net_is_refused(changes, message, tmp_path):
    state = Solver(write_project(tmp_path), device="cpu").snapshot()
    with pytest.raises(InputError, match=message):
        Solver(write_project(tmp_path, **changes), device="cpu").restore(state)


def test_a_python_data_layers_lost_cursor_is_told(tmp_path, caplog):
    source = {"bottom": [], "top": ["data", "label"], "param_str": str(tmp_path / "train.npz")}
    job = write_job(tmp_path, [user_layer("feed", "SavedCursor", **source), *CLASSIFIER], data={})
    solver = Solver(job, device="cpu")
    solver.restore(solver.snapshot(tmp_path / "a.solverstate"))
    assert "which a solverstate cannot" in caplog.text


def test_a_prefix_that_cannot_be_written_to_is_refused_before_training(tmp_path):
    job = write_job(tmp_path, solver={"snapshot_prefix": str(tmp_path / "train.npz" / "s")})
    plan = plan_run(load_job(job), tmp_path / "out")
    with pytest.raises(InputError, match=r"cannot write snapshots to .*train\.npz"), plan.open():
        pass


def test_of_several_weights_the_later_file_wins(tmp_path):
    def layer(value, *shape):
        return [np.full(shape, value), np.zeros(shape[0])]

    write_weights(tmp_path / "a.caffemodel", {"hidden": layer(1, 5, 4), "scores": layer(1, 3, 5)})
    write_weights(tmp_path / "b.h5", {"scores": layer(2, 3, 5)})
    prototxt = write_project(tmp_path, weights='"a.caffemodel, b.h5"')
    for path in prototxt, write_job(tmp_path, weights=["a.caffemodel", "b.h5"]):
        params = Solver(path, device="cpu").net.params
        assert (params["hidden"][0].data.mean(), params["scores"][0].data.mean()) == (1, 2)


@needs_reference
def test_a_snapshot_from_2014_restores_into_its_net(tmp_path):
    case, model = REFERENCE / "snapshots" / "cifar10_full_v1", "forward/cifar10_full_v1"
    (tmp_path / "old.solverstate").symlink_to(case / "state.solverstate")
    (tmp_path / "old.caffemodel").symlink_to(REFERENCE / model / "weights.caffemodel")
    arrays = {"data": np.zeros((2, 3, 32, 32)), "label": np.zeros(2)}
    job = write_job(tmp_path, arrays=arrays, net=str(case / "net.prototxt"))
    solver = Solver(job, device="cpu")
    solver.restore(tmp_path / "old.solverstate")
    assert solver.iter == 70_000
    stored = read_weights(tmp_path / "old.caffemodel")["ip1"][0]
    np.testing.assert_equal(solver.net.params["ip1"][0].data, stored[0, 0])


@pytest.mark.parametrize(("stepvalue", "is_noted"), [(1, False), (5, True)])
def test_a_resume_that_takes_back_a_drop_of_the_rate_is_noted(
    stepvalue, is_noted, tmp_path, caplog
):
    first, second = (
        Solver(
            write_project(tmp_path, lr_policy='"multistep"', gamma=0.5, stepvalue=each),
            device="reference",
        )
        for each in (1, stepvalue)
    )
    first.step(3)
    second.restore(first.snapshot())
    assert ("had dropped 1 time(s)" in caplog.text) == is_noted
