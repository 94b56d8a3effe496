"""Which values become bfloat16, and that nets still give their results."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import grouphead
from grouphead.backends import base
from grouphead.backends.base import Numerics
from grouphead.backends.selection import open_backend
from grouphead.compiler.pipeline import Passes
from grouphead.compiler.program import all_ops
from grouphead.errors import InputError
from grouphead.ir import ops
from tests.compiler.harness import ALL, compiled, results
from tests.compiler.random_nets import random_net
from tests.compiler.test_pipeline import assert_same
from tests.nets import inputs, layer

WIDE = Passes(fuse=True, channels_last=True, reuse="full")
NARROW = replace(WIDE, bfloat16=True)
DIGITS = Path(__file__).parents[3] / "configs" / "digits" / "job.yaml"


def convolution(name, outputs=8, **options):
    return layer(name, "Convolution", num_output=outputs, kernel_size=3, pad=1, **options)


def classifier(samples=4, hidden=16):
    return [
        inputs(data=(samples, 3, 12, 12), label=(samples,)),
        convolution("conv1", bottom="data"),
        layer("norm", "BatchNorm"),
        layer("relu1", "ReLU"),
        convolution("conv2"),
        layer("pool", "Pooling", pool="AVE", kernel_size=2, stride=2),
        layer("hidden", "InnerProduct", num_output=hidden),
        layer("tanh", "TanH"),
        layer("scores", "InnerProduct", num_output=hidden),
        layer("loss", "SoftmaxWithLoss", bottom=["scores", "label"]),
    ]


def narrowed_names(net):
    program, _ = compiled(net, NARROW)
    return {each.name.partition(",")[0] for each in program.own_storages() if each.is_bfloat16}


def test_what_lies_between_products_is_narrowed_and_nothing_else():
    activations = {f"{name} data" for name in ("data", "conv1", "relu1", "conv2")}
    gradients = {f"{name} diff" for name in ("conv1", "relu1", "conv2", "pool")}
    parameters = {f"conv{n}/{index} data" for n in (1, 2) for index in (0, 1)}
    # The pooled values are narrowed only on their way to the layout that the product wants.
    assert narrowed_names(classifier()) == activations | gradients | parameters | {"pool data"}


def test_only_large_matrix_products_are_narrowed():
    added = narrowed_names(classifier(256, 256)) - narrowed_names(classifier(256, 255))
    assert {"hidden/0 data", "scores/0 data", "hidden diff"} <= added
    assert "probabilities" not in added


def test_a_target_keeps_its_precision_though_a_convolution_reads_it_too():
    net = [
        inputs(data=(2, 8, 4, 4)),
        layer("target", "Exp"),
        convolution("conv"),
        layer("loss", "EuclideanLoss", bottom=["conv", "target"]),
    ]
    program, _ = compiled(net, NARROW)
    read = {
        tensor.storage.name.partition(",")[0]: tensor.storage.is_bfloat16
        for op in all_ops(program.forward)
        if not isinstance(op, ops.ConvForward)
        for tensor in op.reads()
    }
    assert [name for name, is_narrow in read.items() if is_narrow] == ["conv data"]


def test_weights_are_narrowed_once_for_forward_and_backward():
    program, _ = compiled(classifier(), NARROW)
    every = list(all_ops(program.forward + program.backward))
    [backward] = [op for op in every if isinstance(op, ops.ConvBackwardData)]
    assert sum(op.weights == backward.weights for op in every if isinstance(op, ops.ConvForward))
    assert sum(backward.weights in op.writes() for op in every) == 1


def test_narrowed_values_take_half_the_arena():
    net = [
        inputs(data=(16, 8, 32, 32)),
        *(convolution(f"conv{n}") for n in range(6)),
        layer("loss", "Reduction", loss_weight=1),
    ]
    assert 0.5 <= compiled(net, NARROW)[1].size / compiled(net, WIDE)[1].size < 0.65


@pytest.mark.parametrize("seed", range(40))
def test_each_op_gets_only_the_types_that_it_takes(seed):
    program, _ = compiled(random_net(seed)[0], replace(NARROW, recompute=seed % 2))
    assert not any(storage.is_bfloat16 for storage in program.blob_refs)
    for whole in all_ops(program.forward + program.backward):
        for op in getattr(whole, "members", [whole]):
            narrow = {name for name, tensor in op.operands() if tensor.storage.is_bfloat16}
            if type(op).__name__.startswith("Conv"):
                assert narrow == dict(op.operands()).keys() - {"dweights", "dbias"}
            elif isinstance(op, ops.Reduce):
                assert "out" not in narrow
            elif not isinstance(op, ops.Map | ops.PoolForward | ops.PoolBackward):
                assert not narrow


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3, 4))])
def test_random_nets_agree_to_a_few_roundings(cuda_device, seed):
    net, keep = random_net(seed, smooth=True, size=4, common=True)
    backend = open_backend(cuda_device, Numerics("bfloat16"))
    got = results(net, replace(ALL, bfloat16=True, epilogues=True), backend, keep=keep)
    assert_same(got, results(net, Passes(), keep=keep), 8 * 2**-8)


@pytest.mark.parametrize("keep", ["all", ()])
@pytest.mark.parametrize(("precision", "bits"), [("tf32", 10), ("bfloat16", 8)])
def test_a_net_takes_a_precision_and_shows_only_float32(emulator, precision, bits, keep):
    net = classifier()[:-1]
    data = np.random.default_rng(0).normal(size=(4, 3, 12, 12))
    options = {"phase": "train", "keep": keep}
    want = grouphead.Net(net, device="reference", **options).forward(data=data)["scores"]
    on_cpu = grouphead.Net(net, device="reference", precision=precision, **options)
    got = on_cpu.to("cuda").forward(data=data)["scores"]
    assert got.dtype == np.float32
    assert 2**-16 < abs(got - want).max() / abs(want).max() < 8 * 2**-bits


def test_a_cpu_computes_in_float32_and_says_so_once(caplog):
    base._note_full_precision.cache_clear()
    data = np.random.default_rng(0).normal(size=(4, 3, 12, 12))
    with caplog.at_level(logging.WARNING):
        first, *others = (
            grouphead.Net(classifier()[:-1], device="cpu", precision=precision).forward(data=data)
            for precision in ("float32", "bfloat16", "bfloat16")
        )
    assert all(np.array_equal(first["scores"], each["scores"]) for each in others)
    assert caplog.messages == [
        'precision bfloat16 needs a GPU, so device "cpu" computes in float32'
    ]


def test_an_unknown_precision_is_refused():
    with pytest.raises(InputError, match='unknown precision "fp16"; use "float32", "tf32" or'):
        grouphead.Net(classifier(), precision="fp16")


@pytest.mark.slow
def test_digits_in_bfloat16_ends_within_a_point_of_float32(cuda_device):
    def trained(device, precision):
        job = grouphead.load_job(DIGITS).model_copy(update={"precision": precision})
        solver = grouphead.Solver(job, device=device, keep=())
        solver.solve()
        return solver.evaluate()

    narrow, wide = trained(cuda_device, "bfloat16"), trained("cpu", "float32")
    assert wide["accuracy"] > 0.95
    assert abs(narrow["accuracy"] - wide["accuracy"]) <= 0.01
