"""Products and convolutions on the tensor cores, against float64.

TF32 keeps ten bits of an operand's fraction. Whether the rest is rounded or cut off, the operand
is wrong by less than 2**-10 of itself. The products are exact, and are summed in float32.
"""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import grouphead
from grouphead.backends.base import Numerics
from grouphead.backends.selection import open_backend
from grouphead.ir import ops
from tests.backends.cases import CASES
from tests.backends.cuda.cases import whole_numbers
from tests.backends.harness import TOLERANCES, Trial, _addresses
from tests.backends.oracles import ORACLES
from tests.nets import layer, random
from tests.training.jobs import weights_of, write_job

TERM_ERROR = (1 + 2**-10) ** 2 - 1

_KINDS = ops.MatMul | ops.ConvForward | ops.ConvBackwardData | ops.ConvBackwardWeights
_QUICK = ("lenet-nhwc", "stem-nhwc")


def _products():
    """In this precision the engine keeps images channels-last."""
    for case in CASES:
        if isinstance(case.ops[0], _KINDS) and not case.name.endswith("nchw"):
            is_quick = case.name.endswith(_QUICK) or case.name.startswith("MatMul")
            yield pytest.param(case, id=case.name, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("case", list(_products()))
def test_a_product_loses_only_the_rounding_of_its_operands(cuda_device, case):
    [op] = case.ops
    # Nine bits are more than bfloat16 holds. TF32 holds them, so these must come out as in float32.
    first, *others = op.reads()
    given = dict.fromkeys(others, whole_numbers)
    given[first] = lambda rng, shape: rng.integers(-511, 512, shape)
    trial = Trial(open_backend(cuda_device, Numerics("tf32")), replace(case, given=given))
    trial.check(seed=0)

    before = trial.inputs(seed=0)
    for seed, tensor in enumerate(given):
        before[tensor.storage][_addresses(tensor)] = random(*tensor.shape, seed=seed)
    after = trial.run(before)

    def read(tensor):
        return before[tensor.storage][_addresses(tensor)].astype(np.float64)

    # A ceiling caps the result, and not the terms whose rounding is in it.
    uncapped = replace(op, ceiling=None) if isinstance(op, ops.ConvForward) else op
    sums_of_sizes = ORACLES[type(op)](uncapped, lambda tensor: abs(read(tensor)))
    for tensor, expected in ORACLES[type(op)](op, read).items():
        error = abs(after[tensor.storage][_addresses(tensor)] - expected)
        assert (error <= (TERM_ERROR + TOLERANCES[type(op)]) * sums_of_sizes[tensor]).all()


def train_in_float64(weights, images, labels, rate, steps):
    filters, shifts, matrix, biases = (each.astype(np.float64) for each in weights.values())
    windows = sliding_window_view(images.astype(np.float64), (3, 3), axis=(2, 3))
    for _ in range(steps):
        hidden = np.tanh(np.einsum("nchwij,kcij->nkhw", windows, filters) + shifts[:, None, None])
        flat = hidden.reshape(len(images), -1)
        powers = np.exp(flat @ matrix.T + biases)
        d_scores = (powers / powers.sum(1, keepdims=True) - np.eye(8)[labels]) / len(images)
        d_hidden = (d_scores @ matrix).reshape(hidden.shape) * (1 - hidden**2)
        filters -= rate * np.einsum("nchwij,nkhw->kcij", windows, d_hidden)
        shifts -= rate * d_hidden.sum((0, 2, 3))
        matrix -= rate * d_scores.T @ flat
        biases -= rate * d_scores.sum(0)
    return filters, shifts, matrix, biases


def test_a_net_trains_as_in_float64(cuda_device, tmp_path, request):
    layers = [
        layer("conv", "Convolution", num_output=16, kernel_size=3),
        layer("tanh", "TanH"),
        layer("scores", "InnerProduct", num_output=8),
        layer("loss", "SoftmaxWithLoss", bottom=["scores", "label"]),
    ]
    images, labels, rate, steps = random(16, 8, 6, 6), np.arange(16) % 5, 0.05, 5
    job = write_job(
        tmp_path,
        layers,
        {"data": images, "label": labels},
        solver={"base_lr": rate, "momentum": 0, "lr_policy": "fixed"},
        batch_size=16,
        shard_size=16,
        precision="tf32",
    )
    solver = grouphead.Solver(grouphead.load_job(job), device=cuda_device)
    start = weights_of(solver.net)
    solver.step(steps)
    wanted = train_in_float64(start, images, labels, rate, steps)
    errors = [
        abs(got - want).max() / abs(want - start[name]).max()
        for (name, got), want in zip(weights_of(solver.net).items(), wanted, strict=True)
    ]
    # Four products lie between the images and the filters' gradient.
    assert max(errors) < 4 * TERM_ERROR
    # Float32 would be closer. A card is free to use it for products this small.
    assert "emulator" not in request.fixturenames or max(errors) > 2**-16
