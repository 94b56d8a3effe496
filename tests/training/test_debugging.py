"""A NaN or an infinity stops training before the update, and the error names its layer."""

import logging
from pathlib import Path
from typing import ClassVar

import h5py
import numpy as np
import pytest

from grouphead import InputError, Solver, TrainingError
from tests.commands import run_grouphead
from tests.nets import layer
from tests.training.jobs import CLASSIFIER, samples, user_layer, weights_of, write_job


def with_layer(inserted):
    return [CLASSIFIER[0], layer("norm", "BatchNorm"), inserted, *CLASSIFIER[1:]]


@pytest.mark.parametrize("hook", ["forward", "backward"])
def test_the_layer_is_named_and_nothing_is_updated(hook, device, tmp_path):
    job = write_job(tmp_path, with_layer(user_layer("odd", "Poisons", param_str=hook)))
    solver = Solver(job, device=device, keep=())
    solver.step(2)
    before = weights_of(solver.net)
    with pytest.raises(TrainingError, match=f'"odd": .* step 3, .* its {hook} pass on shard 3'):
        solver.step()
    assert solver.iter == 2
    np.testing.assert_equal(weights_of(solver.net), before)


def test_a_built_in_layer_inside_a_segment_is_named(device, tmp_path):
    huge = [layer(name, "Scale", filler={"value": 1e30}) for name in ("large", "too large")]
    solver = Solver(write_job(tmp_path, [*huge, *CLASSIFIER[2:]]), device=device, keep=())
    with pytest.raises(TrainingError, match=r'"too large": .* its forward pass on shard 0'):
        solver.step()


def test_a_layer_that_does_not_fail_twice_is_named_too(tmp_path):
    job = write_job(tmp_path, with_layer(user_layer("odd", "PoisonsOnce")))
    with pytest.raises(TrainingError, match=r'"odd": .* its forward pass'):
        Solver(job, device="cpu", keep=()).step()


@pytest.mark.parametrize(
    ("blob", "value", "cause"),
    [("data", np.inf, '"feed": .* shard 1 of its data'), ("label", 3, '"loss": .* every label')],
)
def test_a_data_layers_bad_sample_is_found_again(blob, value, cause, tmp_path):
    arrays = samples()
    arrays[blob][10] = value
    source = {"bottom": [], "top": ["data", "label"], "param_str": str(tmp_path / "train.npz")}
    job = write_job(
        tmp_path, [user_layer("feed", "Cursor", **source), *CLASSIFIER], arrays, data={}
    )
    with pytest.raises(TrainingError, match=cause):
        Solver(job, device="cpu", keep=()).step(2)


@pytest.mark.slow
def test_on_two_gpus_the_last_good_checkpoint_stays(two_gpus, tmp_path):
    layers = with_layer(user_layer("odd", "Poisons", param_str="forward"))
    job, out = write_job(tmp_path, layers, solver={"snapshot": 2}), tmp_path / "out"
    done = run_grouphead("run", job, "--gpus", two_gpus.gpus, "--out", out, env=two_gpus.env)
    assert done.returncode == 1
    assert 'layer "odd": training stopped at step 3' in done.stderr
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-000002.safetensors"]


def test_debug_info_logs_each_layers_mean_magnitudes(tmp_path, caplog):
    solver = Solver(write_job(tmp_path, solver={"debug_info": True}), device="cpu", keep=())
    weights = solver.net.params["scores"][0].data.copy()
    with caplog.at_level(logging.INFO, "grouphead"):
        solver.step()
    gradient = (weights - solver.net.params["scores"][0].data) / 0.1
    (line,) = (each for each in caplog.messages if '"scores", param 0' in each)
    data, diff = (float(part.split()[-1]) for part in line.split(": ")[1].split(", "))
    assert (data, diff) == pytest.approx((np.abs(weights).mean(), np.abs(gradient).mean()), 1e-3)
    assert any('layer "tanh", top "tanh"' in each for each in caplog.messages)


def test_a_built_in_layer_without_bottoms_is_replayed(tmp_path):
    scale = layer("scale", "Parameter", bottom=[], shape=[5])
    scaled = layer("scaled", "Scale", bottom=["hidden", "scale"])
    odd = user_layer("odd", "Poisons", param_str="forward")
    job = write_job(tmp_path, [CLASSIFIER[0], scale, scaled, odd, *CLASSIFIER[1:]])
    with pytest.raises(TrainingError, match=r'"odd": .* its forward pass on shard 3'):
        Solver(job, device="cpu", keep=()).step(3)


def test_a_layer_is_not_blamed_for_a_diff_that_another_wrote(tmp_path):
    odd = user_layer("odd", "Poisons", param_str="backward")
    both = layer("sum", "Eltwise", bottom=["odd", "hidden"], propagate_down=[True, False])
    job = write_job(tmp_path, [CLASSIFIER[0], odd, both, *CLASSIFIER[1:]])
    with pytest.raises(TrainingError, match=r'"odd": .* its backward pass on shard 3'):
        Solver(job, device="cpu", keep=()).step(3)


@pytest.mark.slow
def test_two_workers_name_the_layer_that_one_does(tmp_path):
    """Shard 0 fails in backward, and shard 3 in forward."""
    layers = [
        CLASSIFIER[0],
        user_layer("late", "Poisons", param_str="forward"),
        user_layer("early", "PoisonsShardZero", param_str="backward"),
        *CLASSIFIER[1:],
    ]
    done = run_grouphead("run", write_job(tmp_path, layers), "--workers", 2, cwd=tmp_path)
    assert 'layer "early": training stopped at step 3' in done.stderr


def test_debug_info_gives_a_gradient_only_where_there_is_one(device, tmp_path, caplog):
    layers = [layer("norm", "BatchNorm"), *CLASSIFIER]
    solver = Solver(write_job(tmp_path, layers, solver={"debug_info": True}), device=device)
    with caplog.at_level(logging.INFO, "grouphead"):
        solver.step()
    lines = dict(each.removeprefix("step 1, layer ").split(": ") for each in caplog.messages)
    blob = solver.net.blobs["tanh"]
    data, diff = (float(part.split()[-1]) for part in lines['"tanh", top "tanh"'].split(", "))
    assert (data, diff) == pytest.approx((np.abs(blob.data).mean(), np.abs(blob.diff).mean()), 1e-4)
    assert "diff" not in lines['"(data)", top "label"'] + lines['"norm", param 0']


class TestNanThatMarksAMissingTarget:
    ARRAYS: ClassVar = {"data": np.ones((4, 4)), "target": np.c_[[np.nan, 1, np.nan, 3]]}
    SOURCES: ClassVar = {
        "npz": {"format": "npz", "path": "train.npz"},
        "hdf5": {"format": "hdf5", "path": "train.h5"},
        "python": {
            "format": "python",
            "module": "user_layers",
            "source": "Gaps",
            "python_path": [str(Path(__file__).parent)],
        },
    }

    SOURCES["loaders"] = SOURCES["python"] | {"loaders": 1}

    def solver(self, folder, last, source="npz"):
        with h5py.File(folder / "train.h5", "w") as file:
            file.update(self.ARRAYS)
        layers = [
            layer("fc", "InnerProduct", num_output=1, weight_filler="constant"),
            layer("flat", "Flatten", bottom="target"),
            *last,
        ]
        data = {"train": self.SOURCES[source]}
        job = write_job(folder, layers, self.ARRAYS, data=data, batch_size=4, shard_size=4)
        return Solver(job, device="reference", keep=())

    MASKED = user_layer("loss", "MaskedLoss", bottom=["fc", "flat"], loss_weight=1)
    PLAIN = layer("plain", "EuclideanLoss", bottom=["fc", "flat"])

    @pytest.mark.parametrize(
        "source", ["npz", "hdf5", "python", pytest.param("loaders", marks=pytest.mark.slow)]
    )
    def test_it_reaches_a_python_loss(self, source, tmp_path):
        solver = self.solver(tmp_path, [self.MASKED], source)
        assert solver.step()["loss"] == 5
        assert solver.net.params["fc"][1].data == pytest.approx(0.4)

    def test_with_no_python_layer_the_sample_is_named(self, tmp_path):
        with pytest.raises(InputError, match="sample at index 0"):
            self.solver(tmp_path, [self.PLAIN])

    def test_where_a_layer_does_not_mask_it_the_data_is_named(self, tmp_path):
        with pytest.raises(TrainingError, match="shard 0 of its data"):
            self.solver(tmp_path, [self.MASKED, self.PLAIN]).step()

    @np.errstate(over="ignore")
    def test_a_python_layer_that_fails_beside_it_is_named(self, tmp_path):
        solver = self.solver(tmp_path, [self.MASKED])
        solver.net.params["fc"][1].data[...] = 3e38
        with pytest.raises(TrainingError, match=r'"loss": .* to which the data gives'):
            solver.step()
