"""The number of workers does not change the result. These run the real command."""

import numpy as np
import pytest

import grouphead
from tests.commands import run_grouphead
from tests.compiler.random_nets import random_net
from tests.nets import layer, random
from tests.training.jobs import (
    CLASSIFIER,
    assert_same_weights,
    metrics,
    samples,
    train,
    user_layer,
    weights_of,
    write_job,
)

SMOOTH_NET = [
    layer("conv", "Convolution", num_output=4, kernel_size=3, bias_term=False),
    layer("norm", "BatchNorm", moving_average_fraction=0.9),
    layer("scale", "Scale", bias_term=True),
    layer("tanh", "TanH"),
    user_layer("gain", "Gain"),
    layer("pool", "Pooling", pool="AVE", kernel_size=2, stride=2),
    layer("drop", "Dropout", dropout_ratio=0.25),
    layer("scores", "InnerProduct", num_output=3),
    layer("loss", "SoftmaxWithLoss", bottom=["scores", "label"], ignore_label=255),
    layer("accuracy", "Accuracy", bottom=["scores", "label"], ignore_label=255, phase="test"),
]

_FOUR = pytest.param(4, marks=pytest.mark.slow)


@pytest.fixture
def smooth_job(tmp_path):
    arrays = samples(37, (2, 6, 6))
    arrays["label"][::4] = 255
    solver = {"base_lr": 0.05, "weight_decay": 0.01}
    return write_job(tmp_path, SMOOTH_NET, arrays, test=arrays, solver=solver, seed=3)


def on_the_reference(job):
    solver = grouphead.Solver(job, device="reference")
    start = weights_of(solver.net)
    solver.solve()
    end = weights_of(solver.net)
    assert all(np.abs(end[key] - start[key]).max() > 1e-2 for key in end)
    return end, solver.evaluate()


@pytest.mark.parametrize("workers", [1, 2, _FOUR])
def test_cpu_workers_agree(smooth_job, workers):
    weights, results = on_the_reference(smooth_job)
    assert_same_weights(train(smooth_job, "out", "--workers", workers), weights)
    (row,) = metrics(smooth_job.parent / "out", "test")
    assert {key: row[key] for key in results} == pytest.approx(results, abs=1e-4)


def test_workers_share_an_evaluation(tmp_path):
    noted = user_layer("noted", "NotesItsShards", phase="test", param_str=str(tmp_path))
    layers = [noted | {"top": "data"}, CLASSIFIER[0] | {"bottom": "data"}, *CLASSIFIER[1:]]
    train(
        write_job(tmp_path, layers, test=samples(8), solver={"max_iter": 1}), "out", "--workers", 2
    )
    shards = sorted(path.read_text().split() for path in tmp_path.glob("*.shards"))
    assert shards == [["0", "1"], ["2", "3"]]


def test_two_gpus_agree_and_each_worker_keeps_to_its_own(smooth_job, two_gpus):
    weights = train(smooth_job, "out", "--gpus", two_gpus.gpus, env=two_gpus.env)
    assert_same_weights(weights, on_the_reference(smooth_job)[0])
    if two_gpus.emulated:
        assert sorted(map(sorted, two_gpus.touched().values())) == [[0], [1]]


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "workers"), [(0, 2), (1, 3), (2, 2)])
def test_random_nets_agree(seed, workers, tmp_path):
    (source, *layers), _ = random_net(seed, smooth=True)
    arrays, solver = {"data": random(31, *source["shape"][1:])}, {"base_lr": 1e-4, "max_iter": 3}
    job = write_job(tmp_path, layers, arrays, solver=solver, batch_size=24, shard_size=4)
    alone = grouphead.Solver(job, device="reference")
    start = weights_of(alone.net)
    alone.solve()
    ends = train(job, "out", "--workers", workers), weights_of(alone.net)
    # The steps are small beside the weights, so it is their sum that is compared.
    got, want = ({key: (end[key] - start[key]) * 100 for key in end} for end in ends)
    assert max(np.abs(change).max() for change in want.values()) > 0.1
    assert_same_weights(got, want)


class TestPythonLayersAgainstNumPy:
    """A learned layer, one that drops rows (all of them, in some shards) and a weighted loss."""

    @pytest.fixture
    def job(self, tmp_path):
        layers = [
            user_layer("gain", "Gain"),
            user_layer("kept", "KeepMarked", bottom=["gain", "mark"]),
            layer(
                "fc", "InnerProduct", num_output=2, bias_term=False, weight_filler={"value": 0.3}
            ),
            user_layer("loss", "CoshLoss", loss_weight=0.25),
        ]
        data = {"train": {"format": "npz", "path": "train.npz", "shuffle": False}}
        return write_job(tmp_path, layers, self.arrays(), data=data)

    def arrays(self):
        return {"data": random(21, 4), "mark": np.arange(21) % 7 < 3}

    def twin(self):
        x, mark = self.arrays().values()
        values = {"gain/0": np.array([1.5]), "fc/0": np.full((2, 4), 0.3)}
        history = dict.fromkeys(values, 0)
        for step in range(12):
            rows = (8 * step + np.arange(8)) % 21
            kept, (gain, weights) = x[rows][mark[rows]], values.values()
            dy = 0.25 * np.tanh(gain * kept @ weights.T) / 4
            gradient = {"gain/0": (dy @ weights * kept).sum(), "fc/0": dy.T @ (gain * kept)}
            history = {key: 0.9 * history[key] + 0.1 * gradient[key] for key in values}
            values = {key: values[key] - history[key] for key in values}
        return values

    @pytest.mark.parametrize("workers", [1, 2, _FOUR])
    def test_on_cpus(self, job, workers):
        assert_same_weights(train(job, "out", "--workers", workers), self.twin())

    @pytest.mark.parametrize("workers", [1, _FOUR])
    def test_on_emulated_gpus(self, job, workers, emulated_gpus):
        machine = emulated_gpus(workers)
        assert_same_weights(train(job, "out", "--gpus", machine.gpus, env=machine.env), self.twin())

    def test_on_two_gpus(self, job, two_gpus):
        weights = train(job, "out", "--gpus", two_gpus.gpus, env=two_gpus.env)
        assert_same_weights(weights, self.twin())


def data_layer_job(folder, class_name, **settings):
    source = {"bottom": [], "top": ["data", "label"], "param_str": str(folder / "train.npz")}
    return write_job(
        folder, [user_layer("feed", class_name, **source, **settings), *CLASSIFIER], data={}
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("class_name", "workers"), [("Cursor", 1), ("Cursor", 4), ("ShardedCursor", 4)]
)
def test_a_data_layer_gives_what_its_file_gives_in_order(class_name, workers, tmp_path):
    in_order = {"train": {"format": "npz", "path": "train.npz", "shuffle": False}}
    solver = grouphead.Solver(write_job(tmp_path, data=in_order), device="reference")
    solver.solve()
    weights = train(data_layer_job(tmp_path, class_name), "out", "--workers", workers)
    assert_same_weights(weights, weights_of(solver.net))


def test_a_cursor_that_is_wrongly_marked_sharded_stops_the_job(tmp_path):
    job = data_layer_job(tmp_path, "Cursor", sharded=True)
    done = run_grouphead("run", job, "--workers", 2, cwd=tmp_path)
    assert done.returncode == 2
    assert '"feed": it is marked sharded, but gave workers 0 and 1 the same samples' in done.stderr


@pytest.mark.slow
def test_a_layer_that_learns_in_an_attribute_is_named(tmp_path):
    job = write_job(tmp_path, [user_layer("own", "LearnsInAnAttribute"), *CLASSIFIER])
    done = run_grouphead("run", job, "--workers", 2, "--out", tmp_path / "out")
    assert done.returncode == 0
    assert (done.stdout + done.stderr).count('"own" seems to learn in self.shift') == 1


def test_replicas_that_drift_apart_fail_and_name_the_parameter(tmp_path):
    job = write_job(tmp_path, [user_layer("drifts", "Drifts"), *CLASSIFIER])
    done = run_grouphead("run", job, "--workers", 2, "--out", tmp_path / "out")
    assert done.returncode == 1
    assert '"drifts": parameter 0 differs between workers 0 and 1' in done.stderr
    assert not (tmp_path / "out" / "weights.safetensors").exists()


def test_a_metric_over_a_whole_test_sees_every_batch_on_two_workers(tmp_path):
    median = user_layer("median", "WholeTestMedian", bottom="data", phase="test")
    test, solver = samples(8), {"max_iter": 2, "test_interval": 1}
    train(
        write_job(tmp_path, [*CLASSIFIER, median], test=test, solver=solver), "out", "--workers", 2
    )
    found = [row["median"] for row in metrics(tmp_path / "out", "test")]
    assert found == pytest.approx([np.median(test["data"])] * 2)


@pytest.mark.parametrize(("scope", "moves"), [("batch", 1), ("shard", 4)])
def test_pytorch_s_batch_norm_moves_at_its_momentum_for_each_batch(tmp_path, scope, moves):
    layers = [layer("norm", "BatchNormalization", momentum=0.25), *CLASSIFIER]
    arrays = samples(8) | {"data": np.full((8, 4), 2, np.float32)}
    solver = grouphead.Solver(
        grouphead.load_job(write_job(tmp_path, layers, arrays, normalize_over=scope))
    )
    solver.step(2)
    kept = 0.75 ** (2 * moves)
    _, _, mean, variance = (blob.data for blob in solver.net.params["norm"])
    np.testing.assert_allclose([mean, variance], [[2 * (1 - kept)] * 4, [kept] * 4], rtol=1e-5)
