"""Slice, Reshape, Permute and Concat copy nothing around products, and change no result."""

from dataclasses import replace

import numpy as np
import pytest

import grouphead
from grouphead.backends.base import Numerics
from grouphead.backends.selection import open_backend
from grouphead.compiler.passes import precision
from grouphead.compiler.pipeline import Passes
from grouphead.compiler.program import all_ops
from grouphead.ir.ops import Map, MatMul
from grouphead.ir.tensors import Tensor
from tests.compiler.harness import ALL, ALL_ON_A_GPU, Unfusing, compiled, results
from tests.compiler.test_pipeline import assert_same
from tests.compiler.test_templates import ON_A_CPU, count_compilations
from tests.nets import inputs, layer


def block(weighting, samples=2, heads=3, packed=True):
    """Attention spelt out, with the projections that lead in and out."""
    options = {"num_output": 4 * heads, "axis": 2, "bias_term": False}
    net = [inputs(data=(samples, 5, 8)), layer("x", "InnerProduct", **options)]
    if packed:
        net.append(layer("qkv", "InnerProduct", **options | {"num_output": 12 * heads}))
        net.append(layer("cut", "Slice", axis=2, top=[*"qkv"]))
    else:
        net += [layer(name, "InnerProduct", bottom="x", **options) for name in "qkv"]
    for name in "qkv":
        net.append(layer(f"{name} split", "Reshape", bottom=name, shape=[0, 0, heads, -1]))
        net.append(layer(f"{name} heads", "Permute", order=[0, 2, 1, 3]))
    return [
        *net,
        layer("scores", "MatrixProduct", bottom=["q heads", "k heads"], transpose_b=True),
        layer("weights", **weighting),
        layer("mixed", "MatrixProduct", bottom=["weights", "v heads"]),
        layer("back", "Permute", order=[0, 2, 1, 3]),
        layer("joined", "Reshape", shape=[0, 0, -1]),
        layer("out", "InnerProduct", loss_weight=1, **options),
    ]


def ops_of(net):
    program, _ = compiled(net, Passes(fuse=True))
    return list(all_ops(program.forward + program.backward))


def copies(net):
    return sum(isinstance(op, Map) and isinstance(op.expression, Tensor) for op in ops_of(net))


@pytest.mark.parametrize("packed", [False, True])
def test_the_heads_of_a_block_are_views_in_both_directions(packed, backend):
    net = block({"type": "TanH"}, packed=packed)
    assert copies(net) == 0
    assert_same(results(net, ALL, backend), results(net, Passes()), 1e-5)


def test_a_block_is_compiled_once_for_any_batch_and_length():
    shapes = [[(2, 5, 8)], [(7, 33, 8)], [(3, 2, 8)]]
    assert count_compilations(block({"type": "TanH"}), ON_A_CPU, shapes) == (1, 3)


@pytest.mark.slow
def test_views_of_heads_run_in_bfloat16(cuda_device, monkeypatch):
    """The weighting is linear, so that it does not magnify roundings. A path has 16 at most."""
    monkeypatch.setattr(precision, "LEAST_MATRIX_SIDE", 1)
    net, passes = block({"type": "Power", "scale": 0.5}), Passes(fuse=True, bfloat16=True)
    program, _ = compiled(net, passes)
    products = [op for op in all_ops(program.backward) if isinstance(op, MatMul)]
    assert all(op.a.storage.is_bfloat16 for op in products)
    backend = open_backend(cuda_device, Numerics("bfloat16"))
    assert_same(results(net, passes, backend), results(net, Passes()), 16 * 2**-9)


@pytest.mark.parametrize(("samples", "heads"), [(1, 1), (48, 8)])
def test_an_attention_block_calls_cublas_eighteen_times(emulator, samples, heads):
    source, _, *others = block({"type": "Softmax", "axis": 3}, samples, heads, packed=False)
    emulator.dry = True
    layers = [source, layer("x", "Split"), *others]
    net = grouphead.Net({"layers": layers, "force_backward": True}, phase="train", device="cuda")
    emulator.launches.clear()
    net.forward()
    net.backward()
    # Four projections and two batched products, each once in forward and twice in backward.
    assert [name for name, _ in emulator.launches].count("cuBLAS") == 18


def rearranged(rng):
    """Products with random rearrangements between them, of which only some can be views."""
    shape = [2, 4, 2, 6]
    net = [inputs(data=tuple(shape)), layer("0", "InnerProduct", num_output=6, axis=3)]
    for index in range(1, 9):
        name, last, axis = str(index), str(index - 1), int(rng.integers(4))
        kind = str(rng.choice(["Permute", "Reshape", "Slice", "Concat", "MatrixProduct", "Dense"]))
        if kind == "Permute":
            order = rng.permutation(4).tolist()
            shape = [shape[each] for each in order]
            net.append(layer(name, kind, bottom=last, order=order))
        elif kind == "Reshape":
            shape = rng.permutation(shape).tolist()
            net.append(layer(name, kind, bottom=last, shape=list(shape)))
        elif kind == "Slice" and shape[axis] % 2 == 0:
            shape[axis] //= 2
            net.append(layer(f"cut {name}", kind, bottom=last, axis=axis, top=[f"a{name}", name]))
            options = {"bottom": [name, f"a{name}"], "transpose_a": True, "loss_weight": 1}
            net.append(layer(f"side {name}", "MatrixProduct", **options))
        elif kind == "Concat":
            options = {"num_output": shape[3], "axis": 3, "bias_term": False}
            net += [layer(x + name, "InnerProduct", bottom=last, **options) for x in "ab"]
            shape[axis] *= 2
            net.append(layer(name, kind, bottom=[f"a{name}", f"b{name}"], axis=axis))
        elif kind == "MatrixProduct":
            shape[3] = shape[2]
            net.append(layer(name, kind, bottom=[last, last], transpose_b=True))
        else:
            shape[3] = 4
            options = {"num_output": 4, "axis": 3, "bias_term": bool(axis % 2)}
            net.append(layer(name, "InnerProduct", bottom=last, **options))
    return [*net, layer("loss", "Reduction", bottom="8", operation="SUMSQ", loss_weight=1)]


@pytest.mark.parametrize("seed", range(16))
def test_random_rearrangements_around_products_change_no_result(seed):
    net = rearranged(np.random.default_rng(seed))
    want = results(net, Passes())
    assert_same(results(net, replace(ALL, reuse="repeatable")), want, 1e-9)
    assert_same(results(net, ALL_ON_A_GPU, Unfusing()), want, 1e-9)
