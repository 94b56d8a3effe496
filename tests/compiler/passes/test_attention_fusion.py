"""Attention that is spelt in other layers gets the fused ops, and gives what it does without."""

import math

import pytest

import grouphead
from grouphead.backends.selection import open_backend
from grouphead.compiler.pipeline import Passes
from grouphead.compiler.program import all_ops
from grouphead.ir import ops
from grouphead.spec.net import Phase
from tests.compiler.harness import ALL, compiled, results
from tests.compiler.test_pipeline import assert_same
from tests.compiler.test_templates import ON_A_CPU, count_compilations
from tests.nets import assert_close, inputs, layer, random

N, HEADS, T, S, WIDTH = 2, 3, 5, 7, 4
SCALING = layer("scaled", "Power", scale=0.4)
DROPOUT = layer("dropped", "Dropout", dropout_ratio=0.3)


def heads(name, bottom, order=(0, 2, 1, 3), count=HEADS, **options):
    return [
        layer(f"{name} flat", "InnerProduct", bottom=bottom, num_output=count * WIDTH, axis=2)
        | options,
        layer(f"{name} split", "Reshape", shape=[0, 0, count, WIDTH]),
        layer(name, "Permute", order=list(order)),
    ]


def learned(name, *shape):
    return layer(name, "Constant", bottom=[], shape=list(shape), learn=True, filler="gaussian")


def net(before=(), after=(), sources=None, turned=True, axis=-1, softmax=None, others=(), keys=S):
    """`before` and `after` come on either side of the softmax."""
    sources = sources or [*heads("q", "x"), *heads("k", "memory"), *heads("v", "memory")]
    middle = [*before, *(softmax or [layer("weights", "Softmax", axis=axis)]), *after]
    return [
        inputs(x=(N, T, 6), memory=(N, keys, 6), padding=(N, 1, 1, keys)),
        *sources,
        layer("scores", "MatrixProduct", bottom=["q", "k"], transpose_b=turned),
        *middle,
        layer("attended", "MatrixProduct", bottom=[middle[-1]["name"], "v"]),
        layer("y", "InnerProduct", num_output=3),
        layer("loss", "Reduction", operation="SUMSQ", loss_weight=1),
        *others,
    ]


def added(name, first, second):
    return layer(name, "Arithmetic", operation="ADD", bottom=[first, second])


def projected(name, bottom):
    return layer(name, "InnerProduct", bottom=bottom, num_output=WIDTH, axis=2)


FROZEN = {"param": [{"lr_mult": 0}] * 2}

ATTENTION = {
    "plain": net(),
    "scaled": net([SCALING]),
    "scaled in place": net(
        [SCALING | {"top": "scores"}], softmax=[layer("weights", "Softmax", axis=3)]
    ),
    "square": net([SCALING], keys=T),
    "dropout": net([SCALING], [DROPOUT]),
    "key padding": net([SCALING, added("masked", "scaled", "padding")]),
    "scaled after the mask": net([added("masked", "scores", "padding"), SCALING]),
    "learned bias": net([SCALING, layer("biased", "Bias", axis=1, num_axes=3)], [DROPOUT]),
    "learned bottom": net(
        [learned("table", N, HEADS, T, S), layer("sum", "Eltwise", bottom=["table", "scores"])]
    ),
    "keys by columns": net(
        sources=[*heads("q", "x"), *heads("k", "memory", (0, 2, 3, 1)), *heads("v", "memory")],
        turned=False,
    ),
    "one head": net(sources=[projected("q", "x"), *(projected(x, "memory") for x in "kv")]),
    "one blob for all three": [
        inputs(x=(N, T, 6)),
        projected("e", "x"),
        layer("scores", "MatrixProduct", bottom=["e", "e"], transpose_b=True),
        layer("weights", "Softmax", axis=2),
        layer("attended", "MatrixProduct", bottom=["weights", "e"], loss_weight=1),
    ],
    "frozen values": net(
        sources=[*heads("q", "x"), *heads("k", "memory"), *heads("v", "memory", **FROZEN)]
    ),
    "only values learn": net(
        sources=[*heads("q", "x", **FROZEN), *heads("k", "memory", **FROZEN), *heads("v", "memory")]
    ),
    "sliced": net(
        sources=[
            *heads("qkv", "x", count=3 * HEADS),
            layer("parts", "Slice", axis=1, top=["q", "k", "v"]),
        ]
    ),
}

SOMETHING_ELSE = {
    "softmax over the queries": net(axis=2, keys=T),
    "no softmax": net(softmax=[layer("weights", "Sigmoid")]),
    "capped scores": net([layer("capped", "Clip", min=-50, max=50)]),
    "squared weights": net(after=[layer("squared", "Power", power=2)]),
    "doubled weights": net(after=[layer("doubled", "Power", scale=2)]),
    "dropout before the softmax": net([DROPOUT]),
    "two dropouts": net(after=[DROPOUT, DROPOUT | {"name": "again"}]),
    "learned temperature": net([layer("heated", "Scale", num_axes=0)]),
    "weights with a loss": net(
        others=[layer("more", "Power", bottom="weights", power=2, loss_weight=1)]
    ),
    "a gradient stopped within": net(
        [SCALING | {"propagate_down": [False]}, layer("b", "Bias", axis=3)]
    ),
}


def kinds(layers, phase=Phase.TRAIN):
    program, _ = compiled(layers, ALL, phase)
    found = all_ops(program.forward + program.backward)
    return [type(op) for op in found if isinstance(op, ops.AttentionOp)], program


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_is_fused_both_ways_and_gives_the_same(name):
    layers = ATTENTION[name]
    assert kinds(layers)[0] == [ops.AttentionForward, ops.AttentionBackward]
    assert_same(results(layers, ALL), results(layers, Passes()), 1e-12)


@pytest.mark.parametrize("name", SOMETHING_ELSE)
def test_what_only_resembles_attention_gives_the_same(name):
    layers = SOMETHING_ELSE[name]
    assert_same(results(layers, ALL), results(layers, Passes()), 1e-12)


def test_nothing_of_the_scores_size_is_stored():
    _, program = kinds(ATTENTION["dropout"])
    assert N * HEADS * T * S not in {storage.size for storage in program.own_storages()}


def test_the_heads_are_not_copied():
    _, program = kinds(ATTENTION["scaled"])
    maps = (op for op in all_ops(program.forward + program.backward) if isinstance(op, ops.Map))
    assert not [op for op in maps if op.out.storage.name.startswith(("q data", "k data", "v data"))]


def test_a_test_net_has_no_dropout_in_its_attention():
    layers = [each for each in ATTENTION["dropout"] if each["name"] != "loss"]
    _, program = kinds(layers, Phase.TEST)
    (op,) = (op for op in all_ops(program.forward) if isinstance(op, ops.AttentionOp))
    assert op.random_key is None
    assert math.isclose(op.scale, 0.4)


@pytest.mark.parametrize("kept", ["scores", "weights", "dropped", "attended", "q"])
def test_a_blob_that_is_kept_is_whole(kept):
    layers = ATTENTION["dropout"]
    assert_same(results(layers, ALL, keep=[kept]), results(layers, Passes(), keep=[kept]), 1e-12)


def test_each_device_drops_the_weights_that_the_dropout_layer_would(device):
    layers = net([SCALING], [DROPOUT], keys=150)
    backend = open_backend(device)
    fused = results(layers, Passes(fuse=True, reuse="full", poison=True), backend)
    assert_same(fused, results(layers, Passes()), 1e-4)


def test_other_lengths_need_no_new_compilation():
    layers = ATTENTION["key padding"]
    layers = [each | {"axis": 3} if each["name"] == "y" else each for each in layers]
    sizes = [(N, T, S), (4, 9, 11), (5, 13, 17), (6, 10, 23)]
    shapes = [[(n, t, 6), (n, s, 6), (n, 1, 1, s)] for n, t, s in sizes]
    assert count_compilations(layers, ON_A_CPU, shapes) == (1, 4)


def test_in_bfloat16_cudnn_takes_it_and_a_captured_step_draws_anew(cuda_device):
    """From the third pass on, the launches are a CUDA graph."""
    sources = [
        layer("flat", "InnerProduct", bottom="x", num_output=48, axis=2),
        layer("split", "Reshape", shape=[0, 0, 6, 8]),
        layer("qkv", "Permute", order=[0, 2, 1, 3]),
        layer("parts", "Slice", axis=1, top=["q", "k", "v"]),
    ]
    layers = net([SCALING, added("masked", "scaled", "padding")], [DROPOUT], sources, keys=T)
    given = {"x": random(N, T, 6), "memory": random(N, T, 6), "padding": random(N, 1, 1, T)}
    narrow = grouphead.Net(layers, device=cuda_device, phase="train", keep=(), precision="bfloat16")
    exact = grouphead.Net(layers, device="reference", phase="train")
    for _ in range(4):
        for each in (narrow, exact):
            each.forward(given)
            each.backward()
        got, want = (each.params["flat"][0].diff for each in (narrow, exact))
        assert_close(got, want, 0.03)
    # A card that has no plan for forward is not asked about backward.
    plans = narrow._executor.backend._gpu.cudnn.attention_plans
    assert len(plans) == 1 + all(plans.values())
