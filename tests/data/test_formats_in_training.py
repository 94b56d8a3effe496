"""Masks, text and shards, each with a split, from the job file to the weights."""

import numpy as np
import pytest

import grouphead
from tests.data.files import encoded, job_with, pixels, write_tar

LOSS = {"name": "loss", "type": "SoftmaxWithLoss", "bottom": ["scores", "label"]}
SCORES = {"name": "scores", "bottom": "data"}
CENTRED = {"crop_size": 6, "mean_value": 128, "scale": 0.02, "mirror": True}


def masks(folder):
    for part in ("images", "masks"):
        (folder / part).mkdir(exist_ok=True)
    for index in range(10):
        mask = pixels(8 + index % 2, 7, seed=index) // 128 * 255
        for part in ("images", "masks"):
            (folder / part / f"{index}.png").write_bytes(encoded(mask))
    source = {"format": "image_mask", "path": "images", "masks": "masks", "transform": CENTRED}
    return source, [SCORES | {"type": "Convolution", "num_output": 2, "kernel_size": 1}, LOSS]


def text(folder):
    (folder / "a.txt").write_text("abcde" * 20)
    scores = SCORES | {"type": "Embed", "input_dim": 128, "num_output": 128}
    return {"format": "text", "path": "a.txt", "length": 4}, [scores, LOSS | {"axis": 2}]


def shards(folder):
    images = {f"{i}.png": encoded(pixels(7, 7, seed=i) // 4 + i % 2 * 190) for i in range(10)}
    write_tar(folder / "0.tar", images | {f"{i}.txt": "ab"[i % 2] for i in range(10)})
    source = {"format": "tar", "path": "*.tar", "transform": CENTRED}
    return source, [SCORES | {"type": "InnerProduct", "num_output": 2}, LOSS]


def trained(folder, source, net, device):
    solver = {"type": "Adam", "base_lr": 0.5, "max_iter": 12}
    job = job_with(folder, source, {"split": 0.2}, net=net, solver=solver)
    run = grouphead.Solver(job, device=device)
    run.step(12)
    return run.evaluate()["loss"], run.net.params["scores"][0].data.copy()


@pytest.mark.slow
@pytest.mark.parametrize("written", [masks, text, shards])
def test_a_net_learns_what_was_held_out(written, tmp_path, device):
    assert trained(tmp_path, *written(tmp_path), device)[0] < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("written", [masks, text, shards])
def test_loaders_give_what_threads_do(written, tmp_path):
    source, net = written(tmp_path)
    ways = ({"threads": 2}, {"loaders": 1})
    assert np.array_equal(*(trained(tmp_path, source | way, net, "cpu")[1] for way in ways))
