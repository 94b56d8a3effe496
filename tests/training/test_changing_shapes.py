"""Jobs in which each worker meets its own shapes, in its own order."""

import numpy as np
import pytest

from grouphead import Solver
from tests.compiler.harness import passes_off
from tests.nets import layer
from tests.training.jobs import assert_same_weights, samples, train, weights_of, write_job

CROP = """
import grouphead

class Crop(grouphead.Layer):
    def forward(self, bottom, top):
        images = bottom[0].data
        height, width = 3 + (abs(images[0, 0, 0, :2]) * 1000).astype(int) % 6
        top[0].reshape(*images.shape[:2], height, width)
        top[0].data[...] = images[:, :, :height, :width]

    reshape = forward
"""


def cropping_job(folder, **fields):
    (folder / "cropping.py").write_text(CROP)
    layers = [
        layer("crop", "Python", module="cropping", layer="Crop"),
        layer("conv", "Convolution", num_output=8, kernel_size=2),
        layer("norm", "BatchNorm"),
        layer("relu", "ReLU"),
        layer("mean", "Pooling", pool="AVE", global_pooling=True),
        layer("scores", "InnerProduct", num_output=3),
        layer("loss", "SoftmaxWithLoss", bottom=["scores", "label"]),
    ]
    net = {"layers": layers, "python_path": [str(folder)]}
    return write_job(folder, arrays=samples(shape=(2, 8, 8)), net=net, **fields)


def assert_resumes_exactly(job, *flags, env=None):
    """After the resume, other shapes are the first and the second that each worker compiles."""
    whole = train(job, "whole", *flags, env=env)
    train(job, "parts", "--set", "solver.max_iter=5", *flags, env=env)
    np.testing.assert_equal(train(job, "parts", "--resume", *flags, env=env), whole)
    with passes_off():
        alone = Solver(job, device="reference")
        alone.solve()
    assert_same_weights(whole, weights_of(alone.net))


@pytest.mark.slow
def test_two_workers_resume_to_the_same_bits(tmp_path):
    assert_resumes_exactly(cropping_job(tmp_path), "--workers", 2)


@pytest.mark.slow
def test_two_gpus_resume_to_the_same_bits(tmp_path, two_gpus):
    job = cropping_job(tmp_path, deterministic=True, precision="float32")
    assert_resumes_exactly(job, "--gpus", two_gpus.gpus, env=two_gpus.env)
