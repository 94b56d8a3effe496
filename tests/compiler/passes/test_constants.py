"""A test net's pass holds no work on weights alone, and gives the same results."""

from dataclasses import replace

import pytest

from grouphead.compiler.passes.constants import hoist_constants
from grouphead.compiler.pipeline import Passes
from grouphead.compiler.program import RANDOM_KEY, BlobRef, LayerOps, Program, all_ops
from grouphead.ir import ops
from grouphead.ir.expressions import Constant, Function, functions
from grouphead.ir.tensors import Tensor
from grouphead.spec.net import Phase
from tests.compiler.harness import ALL, compiled, results
from tests.compiler.random_nets import random_net, random_residual_net
from tests.compiler.test_pipeline import assert_same
from tests.nets import inputs, layer

ONCE = replace(ALL, recompute=False, poison=False, constants=True, post_ops=True)
NORMALIZED = [layer("norm", "BatchNorm"), layer("scale", "Scale", bias_term=True)]


def forward_ops(*layers, passes=ONCE, shape=(1, 16, 2, 2)):
    program, _ = compiled([inputs(data=shape), *layers], passes, Phase.TEST)
    return list(all_ops(program.forward))


@pytest.mark.parametrize("seed", range(24))
def test_random_nets_agree(seed):
    net, keep = (random_residual_net if seed % 3 == 2 else random_net)(seed)
    if seed % 2:
        net = [{key: value for key, value in each.items() if key != "loss_weight"} for each in net]
    want = results(net, Passes(), phase=Phase.TEST, keep=keep)
    got = results(net, replace(ONCE, poison=True), phase=Phase.TEST, keep=keep)
    assert_same(got, want, 1e-9)


def test_normalization_is_folded_even_into_weights_that_outnumber_the_results():
    convolution = layer("conv", "Convolution", num_output=16, kernel_size=2)
    found = forward_ops(convolution, *NORMALIZED, passes=replace(ONCE, channels_last=False))
    assert [type(op) for op in found] == [ops.ConvForward]


def test_weights_are_narrowed_and_padded_once():
    convolution = layer("conv", "Convolution", num_output=8, kernel_size=3)
    passes = replace(ONCE, bfloat16=True, pad=True)
    found = forward_ops(convolution, *NORMALIZED, passes=passes, shape=(1, 3, 8, 8))
    # The other op makes the result an ordinary blob.
    assert [type(op) for op in found] == [ops.ConvForward, ops.Map]
    assert found[0].weights.storage.is_bfloat16


def test_a_normalization_by_itself_takes_no_roots():
    (op,) = forward_ops(*NORMALIZED)
    assert Function.SQRT not in set(functions(op.expression))


def test_a_factor_that_depends_on_the_input_is_not_folded():
    gate = layer("gate", "Pooling", bottom="data", pool="AVE", global_pooling=True)
    convolution = layer("conv", "Convolution", bottom="data", num_output=16, kernel_size=1)
    product = layer("product", "Scale", bottom=["conv", "flat"], axis=0)
    net = [inputs(data=(1, 16, 8, 8)), gate, layer("flat", "Flatten"), convolution, product]
    program, _ = compiled(net, ONCE, Phase.TEST)
    (op,) = (op for op in all_ops(program.forward) if isinstance(op, ops.ConvForward))
    assert program.constants[op.weights.storage].ops == ()


@pytest.mark.parametrize("options", [{}, {"transpose": True}, {"bias_term": False}])
def test_normalization_is_folded_into_a_product(options):
    layers = [layer("product", "InnerProduct", num_output=5, **options), *NORMALIZED]
    net = [inputs(data=(3, 5)), *layers, layer("relu", "ReLU")]
    _, product, relu = forward_ops(*net[1:], shape=(3, 5))
    assert relu.expression == Function.MAXIMUM(product.out, 0)
    assert_same(
        results(net, ONCE, phase=Phase.TEST), results(net, Passes(), phase=Phase.TEST), 1e-9
    )


def conv(name, bottom):
    return layer(name, "Convolution", bottom=bottom, num_output=4, kernel_size=3, pad=1)


def total(name, *bottoms):
    return layer(name, "Eltwise", bottom=list(bottoms))


def capped(name, bottom):
    return layer(name, "Clip", bottom=bottom, min=0, max=0.5)


START = [inputs(data=(2, 4, 3, 3)), conv("a", "data"), conv("b", "a"), conv("c", "b")]
# Each net's other layers, and how many of its sums may overwrite a term.
SUMS = {
    "a chain": (
        [
            total("s", "a", "c"),
            capped("r", "s"),
            conv("d", "r"),
            conv("e", "d"),
            total("t", "e", "r"),
        ],
        2,
    ),
    "two branches": ([conv("d", "a"), total("s", "c", "d")], 1),
    "the convolution's own input": ([total("s", "b", "c")], 0),
    "the net's input": ([total("s", "data", "c")], 0),
    "a term that is read later": ([total("s", "a", "c"), conv("d", "s"), conv("e", "a")], 0),
    "a reader that would move past the sum": (
        [conv("d", "a"), total("s", "a", "c"), conv("e", "s"), capped("r", "d"), conv("f", "r")],
        1,
    ),
    "a reader that has moved past the sum": (
        [conv("b2", "a"), conv("d", "c"), total("s", "a", "d"), conv("e", "s"), capped("r", "b2")],
        0,
    ),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_overwrites_only_a_term_that_is_no_longer_needed(name):
    layers, count = SUMS[name]
    net = [*START, *layers, layer("last", "Convolution", num_output=2, kernel_size=1)]
    program, _ = compiled(net, ONCE, Phase.TEST)
    assert sum(op.adds_to_outputs for op in all_ops(program.forward)) == count
    got = results(net, replace(ONCE, poison=True), phase=Phase.TEST)
    assert_same(got, results(net, Passes(), phase=Phase.TEST), 1e-9)


A, B, OUT = (Tensor.new(name, (4,)) for name in ("a", "b", "out"))
ZERO, SHOW = ops.Map(A, Constant(0)), ops.Map(OUT, A)


@pytest.mark.parametrize(
    ("given", "hoisted"),
    [
        ([ZERO, SHOW], 1),
        ([ZERO, ops.Map(A, A + 1), ops.Map(B, A), ops.Map(OUT, B)], 3),
        ([ZERO, SHOW, ops.Map(A, A + 1), SHOW], 0),
        ([ZERO, ops.Map(A, A + OUT), ops.Map(B, A), ops.Map(OUT, B)], 0),
        ([ops.Uniform(A, RANDOM_KEY, 0), SHOW], 0),
    ],
)
def test_a_storage_is_constant_only_if_it_has_one_value(given, hoisted):
    visible = {OUT.storage: BlobRef(None, "data")}
    program = hoist_constants(Program((LayerOps(0, tuple(given)),), (), visible, {}))
    assert list(all_ops(program.forward)) == given[hoisted:]
