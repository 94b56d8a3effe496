"""What holds for every solver, and what Caffe has no record of."""

import numpy as np
import pytest

from grouphead import InputError, Solver, load_job
from grouphead.runs.plan import plan_run
from tests.nets import assert_close, layer
from tests.training.jobs import (
    CLASSIFIER,
    assert_same_weights,
    metrics,
    samples,
    train,
    weights_of,
    write_job,
)
from tests.training.runs import final_weights, run, without_times

SOLVERS = {
    "SGD": {},
    "Nesterov": {},
    "AdaGrad": {"momentum": 0},
    "RMSProp": {"momentum": 0, "base_lr": 0.01},
    "AdaDelta": {"base_lr": 1, "delta": 1e-4},
    "Adam": {"base_lr": 0.02},
    "AdamW": {"base_lr": 0.02, "lr_policy": "cosine", "warmup_iter": 3},
}


def job_for(kind, folder, **settings):
    solver = {"type": kind, "weight_decay": 0.01, "max_iter": 6} | SOLVERS[kind] | settings
    return write_job(folder, [layer("drop", "Dropout"), *CLASSIFIER], solver=solver)


@pytest.mark.parametrize("kind", SOLVERS)
@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_bits_and_rows(kind, device, tmp_path):
    job, whole, parts = job_for(kind, tmp_path, average_loss=3), tmp_path / "a", tmp_path / "b"
    run(job, whole, device)
    assert not run(job, parts, device, stop_after=2)[1]
    run(job, parts, device, resume=True)
    np.testing.assert_equal(final_weights(parts), final_weights(whole))
    assert without_times(metrics(parts, "train")) == without_times(metrics(whole, "train"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", SOLVERS)
def test_two_workers_agree_with_one(kind, tmp_path):
    job = job_for(kind, tmp_path, clip_gradients=0.3)
    solver = Solver(job, device="reference")
    solver.solve()
    assert_same_weights(train(job, "out", "--workers", 2), weights_of(solver.net))


def test_adamw_with_warm_up_and_cosine_is_its_authors_algorithm(device, tmp_path):
    layers = [
        layer("y", "InnerProduct", num_output=1, bias_term=False, weight_filler={"value": 0.5}),
        layer("loss", "EuclideanLoss", bottom=["y", "label"]),
    ]
    settings = {"type": "adamw", "base_lr": 0.1, "weight_decay": 0.3, "delta": 0.01, "max_iter": 6}
    settings |= {"lr_policy": "cosine", "warmup_iter": 2, "min_lr": 0.02}
    job = write_job(tmp_path, layers, samples(8))
    solver = Solver(load_job(job, [f"solver={settings}"]), device=device)

    (x, y), weights, mean, squares = samples(8).values(), np.full(4, 0.5), 0, 0
    rates = [0.05, 0.1, 0.1, 0.06 + 0.04 * 0.5**0.5, 0.06, 0.06 - 0.04 * 0.5**0.5]
    for t, rate in enumerate(rates, 1):
        gradient = (x @ weights - y) @ x / 8
        mean, squares = 0.9 * mean + 0.1 * gradient, 0.999 * squares + 0.001 * gradient**2
        move = mean / (1 - 0.9**t) / (np.sqrt(squares / (1 - 0.999**t)) + 0.01)
        weights = weights - rate * (move + 0.3 * weights)
        assert solver.step()["lr"] == pytest.approx(rate)
        assert_close(solver.net.params["y"][0].data[0], weights)


def test_average_loss_is_the_mean_of_the_last_steps(tmp_path):
    losses = {}
    for window in 1, 3:
        run(job_for("SGD", tmp_path, average_loss=window), tmp_path / str(window))
        losses[window] = [row["loss"] for row in metrics(tmp_path / str(window), "train")]
    assert losses[3] == pytest.approx([np.mean(losses[1][max(n - 2, 0) : n + 1]) for n in range(6)])


def test_a_history_is_not_resumed_by_a_solver_that_would_misread_it(tmp_path):
    run(job_for("SGD", tmp_path), tmp_path / "out")
    assert plan_run(load_job(job_for("Nesterov", tmp_path)), tmp_path / "out", True).step == 6
    with pytest.raises(InputError, match="history of SGD, which RMSProp cannot use"):
        plan_run(load_job(job_for("RMSProp", tmp_path)), tmp_path / "out", True)
