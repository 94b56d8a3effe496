"""Six steps of each recipe, beside what record.py took from PyTorch and timm."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from grouphead import Solver, load_job
from grouphead.spec.schedule import learning_rate
from grouphead.spec.solver import SolverSpec
from grouphead.training.control.standing import Standing
from tests.nets import layer
from tests.recorded import arrays
from tests.training.jobs import CLASSIFIER, assert_same_weights, write_job

RECORDED = arrays(Path(__file__).with_name("recorded.npz"))
NORM = layer("norm", "BatchNormalization")
LAYERS = [*CLASSIFIER[:2], NORM, *CLASSIFIER[2:]]

EXEMPT = {"decay_biases_and_norms": False}
RECIPES = {
    "lamb": {"type": "LAMB", "base_lr": 0.02, **EXEMPT},
    "lamb_all": {"type": "lamb", "base_lr": 0.02, "weight_decay": 0, "clip_gradients": 0.2},
    "lars": {"type": "LARS", "base_lr": 0.5, "trust_coefficient": 0.02, **EXEMPT},
    "patterns": {
        "type": "AdamW",
        "base_lr": 0.02,
        "weight_decay": 0.5,
        "lr_mult": {"*": 0.1, "scores": 2},
        "decay_mult": {"no*": 0},
    },
    "frozen": {},
    "ema": {"ema": 0.3},
}


def weights(case):
    found = (key.partition("/") for key in RECORDED)
    return {name: RECORDED[f"{case}/{name}"] for first, _, name in found if first == case}


def job_for(case, folder, **solver):
    safetensors.numpy.save_file(weights("start"), folder / "start.safetensors")
    data = {key: RECORDED[key] for key in ("data", "label")}
    solver = {"max_iter": 6, "weight_decay": 0.1} | RECIPES[case] | solver
    fields = {"weights": "start.safetensors", "batch_size": 12, "shard_size": None}
    path = write_job(folder, LAYERS, data, test=data, solver=solver, **fields)
    return load_job(path, ["net.freeze=norm"] * (case == "frozen"))


def check(case, device, folder):
    solver = Solver(job_for(case, folder), device=device)
    solver.solve()
    solver.save(folder / "end.safetensors")
    assert_same_weights(
        safetensors.numpy.load_file(folder / "end.safetensors"), weights(case), 2e-5
    )
    return solver


@pytest.mark.parametrize("case", RECIPES)
def test_the_weights_are_pytorchs(case, tmp_path):
    check(case, "cpu", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["lamb", "lars", "ema"])
def test_they_are_on_every_device(case, device, tmp_path):
    check(case, device, tmp_path)


def test_an_evaluation_is_of_the_average_and_leaves_the_trained_weights(tmp_path):
    solver = check("ema", "cpu", tmp_path)
    trained = solver.net.params["scores"][0].data.copy()
    assert solver.evaluate()["loss"] == pytest.approx(RECORDED["ema_loss"], rel=1e-5)
    np.testing.assert_array_equal(solver.net.params["scores"][0].data, trained)
    assert np.abs(trained - weights("ema")["scores/0"]).max() > 1e-3


def test_the_plateau_schedule_is_pytorchs():
    solver = SolverSpec(base_lr=0.1, max_iter=99, lr_policy="plateau", gamma=0.5, min_lr=0.005)
    standing, rates = Standing(), []
    for step, loss in enumerate(RECORDED["losses"].tolist()):
        standing = standing.after(loss, step, solver)
        rates.append(learning_rate(solver, step, standing.drops))
    assert rates == pytest.approx(RECORDED["rates"].tolist())
    assert rates[-1] == 0.005
