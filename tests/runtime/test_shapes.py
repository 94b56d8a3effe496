"""Nets whose shapes change: the values are a fresh net's, and little is done again."""

import cProfile
import json
import math
import pstats
import random as python_random
from unittest import mock

import numpy as np
import pytest

import grouphead
from grouphead.backends.base import Numerics
from grouphead.backends.cpu import loops
from grouphead.backends.cuda.cudnn import tuning
from grouphead.backends.selection import open_backend
from grouphead.compiler.graph import build_graph
from grouphead.formats.net_files import load_net
from grouphead.runtime import segment
from grouphead.runtime.executor import BuildOptions, Executor
from grouphead.spec.net import Phase
from tests.backends.bound import bound_ops
from tests.compiler.random_nets import any_size, random_net
from tests.nets import assert_close, inputs, layer, python, random


@pytest.fixture
def compilations():
    with mock.patch.object(segment, "compile_template", wraps=segment.compile_template) as spy:
        yield spy


def built(layers, backend, keep=(), phase=Phase.TRAIN):
    return Executor(build_graph(load_net(layers), phase), backend, BuildOptions(keep))


def one_pass(executor, shape):
    """The outputs and the weights' gradients. Running statistics would remember earlier passes."""
    (data,) = executor.graph.inputs
    executor.slots[data].set_data(random(*shape, seed=sum(shape)))
    weights = executor.parameters.slots.values()
    start = [slot.get_data() for slot in weights]
    for slot in weights:
        slot.diff.fill(0)
    executor.forward()
    executor.seed_losses()
    executor.backward()
    found = [executor.slots[value].get_data() for value in executor.graph.outputs]
    found += [slot.diff.read() for slot in weights]
    for slot, values in zip(weights, start, strict=True):
        slot.set_data(values)
    return found


def assert_as_if_fresh(layers, backend, shapes, **options):
    with backend.activate():
        executor = built(layers, backend, **options)
        for shape in shapes:
            want = one_pass(built(layers, backend, **options), shape)
            for ours, theirs in zip(one_pass(executor, shape), want, strict=True):
                np.testing.assert_array_equal(ours, theirs, str(shape), strict=True)


def random_shapes(seed, channels, lengths, count):
    rng = python_random.Random(seed)
    shapes = [(rng.choice([1, 2, 17]), channels, *rng.choices(lengths, k=2)) for _ in range(count)]
    return shapes + rng.sample(shapes, 2)


@pytest.mark.parametrize("name", ["reference", "cpu"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_random_nets_give_a_fresh_nets_bits(name, seed):
    layers = any_size(random_net(seed, common=True)[0])
    shapes = random_shapes(seed, layers[0]["shape"][1], [1, 3, 4, 9, 24], 5)
    keep, phase = ("all" if seed % 2 else ()), Phase.TEST if seed == 2 else Phase.TRAIN
    assert_as_if_fresh(layers, open_backend(name), shapes, keep=keep, phase=phase)


def block(channels=8, stages=1):
    layers = [inputs(data=(2, 3, 8, 8))]
    for n in range(stages):
        layers += [
            layer(f"conv{n}", "Convolution", num_output=channels, kernel_size=3, pad=1),
            layer(f"norm{n}", "BatchNorm"),
            layer(f"relu{n}", "ReLU"),
        ]
    return [*layers, layer("last", "Convolution", num_output=2, kernel_size=1, loss_weight=1)]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_gpu_gives_a_fresh_nets_bits(cuda_device, precision):
    """Planes of 16 pixels and of 15 differ in whether a mask fills whole bytes."""
    backend = open_backend(cuda_device, Numerics(precision, deterministic=True))
    sides = [(4, 4), (4, 8), (3, 5), (8, 4), (1, 1), (9, 9), (4, 4), (3, 5), (4, 4), (4, 4)]
    assert_as_if_fresh(block(), backend, [(2, 3, *each) for each in sides])


def meet(executor, *shape):
    """Does all the host's work for a shape, and gives the number of calls that it took."""
    for value in executor.graph.inputs:
        executor.slots[value].reshape(shape)
    with cProfile.Profile() as profile:
        executor.reshape()
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("keep", [(), "all"])
def test_a_new_shape_compiles_nothing(keep, compilations):
    executor = built(block(stages=4), open_backend("cpu"), keep)
    full = meet(executor, 2, 3, 64, 64)
    meet(executor, 2, 3, 63, 61)
    compilations.reset_mock()
    with mock.patch.object(loops, "compile_kernel") as compile_kernel:
        calls = [meet(executor, batch, 3, side, side + 3) for batch, side in ((3, 37), (2, 48))]
    assert (compilations.call_count, compile_kernel.call_count) == (0, 0)
    assert max(calls) < full / 4


def test_a_hundred_shapes_in_rotation_are_bound_once_after_the_last_growth(compilations):
    backend = open_backend("reference")
    executor, sides = built(block(), backend), range(3, 103)
    with bound_ops(backend) as bound, mock.patch.object(backend, "prepare", wraps=backend.prepare):
        for side in sides:
            meet(executor, 2, 3, 5, side)
        compilations.reset_mock()
        backend.prepare.reset_mock()
        for side in sides:
            meet(executor, 2, 3, 5, side)
        assert (compilations.call_count, backend.prepare.call_count) == (0, 0)
        bound.clear()
        assert max(meet(executor, 2, 3, 5, side) for side in sides) < 100
    assert not bound


def test_the_cache_is_bounded_by_bytes():
    backend = open_backend("reference")
    executor = built(block(), backend)
    for side in (40, 39, 38):
        meet(executor, 2, 3, 5, side)
    cache = executor.shape_cache
    cache.limit = 2 * cache.nbytes
    for side in range(37, 3, -1):
        meet(executor, 2, 3, 5, side)
        assert cache.nbytes <= cache.limit
    assert 3 <= len(executor.segments[0]._bindings) <= 8
    assert meet(executor, 2, 3, 5, 5) < 100 < meet(executor, 2, 3, 5, 37)
    cache.limit = 0
    want = one_pass(built(block(), backend), (2, 3, 4, 6))
    for ours, theirs in zip(one_pass(executor, (2, 3, 4, 6)), want, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert len(executor.segments[0]._bindings) == 1


def test_a_shape_that_a_layer_refuses_is_refused_after_others_too():
    layers = [inputs(x=(1, 1, 6, 6)), layer("conv", "Convolution", num_output=1, kernel_size=3)]
    net = grouphead.Net(layers, device="cpu")
    for side in (6, 7, 8):
        net.forward(x=random(1, 1, side, side + 1))
    with pytest.raises(grouphead.InputError, match=r'"conv".* 2 x 9'):
        net.forward(x=random(1, 1, 2, 9))
    assert net.forward(x=random(1, 1, 9, 4))["conv"].shape == (1, 1, 7, 2)


class Positive(grouphead.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(max(1, (bottom[0].data[:, 0] > 0).sum()), 3)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data[bottom[0].data[:, 0] > 0]


def test_a_mean_follows_the_rows_that_a_python_layer_leaves(device, compilations):
    layers = [inputs(x=(40, 3)), python("rows", Positive)]
    net = grouphead.Net([*layers, layer("mean", "Reduction", operation="MEAN")], device=device)
    for rows in (20, 7, 31, 2, 40, 7):
        x = random(40, 3, seed=rows)
        x[:, 0] = np.where(np.arange(40) < rows, 1, -1)
        assert_close(net.forward(x=x)["mean"], x[:rows].mean())
    assert compilations.call_count == 2


def test_a_transformer_takes_any_length(compilations):
    layers = [inputs(data=(2, 12)), layer("words", "Embed", input_dim=9, num_output=16)]
    layers += [
        layer("norm", "LayerNorm"),
        layer("qkv", "InnerProduct", num_output=48, axis=2),
        layer("mixed", "Attention", num_heads=2, causal=True),
        layer("gelu", "GELU"),
        layer("out", "InnerProduct", num_output=5, axis=2, loss_weight=1),
    ]
    net, words = grouphead.Net(layers, device="cpu", keep=()), np.arange(80).reshape(2, 40) % 9
    whole = net.forward(data=words)["out"]
    net.forward(data=words[:, :39])
    compilations.reset_mock()
    for length in (23, 7, 30):
        # A causal net's outputs do not depend on what follows.
        assert_close(net.forward(data=words[:, :length])["out"], whole[:, :length])
        net.backward()
    assert compilations.call_count == 0


@pytest.mark.slow
def test_a_gpu_times_and_captures_only_for_shapes_that_repeat(emulator, tmp_path, monkeypatch):
    monkeypatch.setenv("GROUPHEAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(segment, "_RUNS_BEFORE_TIMING", 4)
    import cudnn

    monkeypatch.setattr(
        cudnn, "_ENGINES", (cudnn._Engine("favourite", 2), cudnn._Engine("quick", 1))
    )
    backend = open_backend("cuda")

    def engines(shape):
        plans = backend.convolution_plans().items()
        return {plan.name for problem, plan in plans if problem.shapes[0][2:] == shape[2:]}

    with backend.activate(), mock.patch.object(tuning, "compare", wraps=tuning.compare) as timings:
        executor = built(block(), backend)
        one_pass(executor, (2, 3, 16, 16))
        first, kernels = timings.call_count, set(backend._gpu._kernels)
        emulator.calls.clear()
        for side in (4, 8, 12, 8):
            one_pass(executor, (2, 3, side, 12))
        assert timings.call_count == first > 0
        assert set(backend._gpu._kernels) == kernels
        assert not emulator.calls["graph"]
        assert engines((2, 3, 16, 16)) == {"quick"}
        assert engines((2, 3, 8, 12)) == {"favourite"}
        for _ in range(2):
            one_pass(executor, (2, 3, 8, 12))
        assert (timings.call_count, bool(emulator.calls["graph"])) == (first, True)
        for _ in range(6):
            one_pass(executor, (2, 3, 8, 12))
        assert timings.call_count == 2 * first
        assert engines((2, 3, 8, 12)) == {"quick"}


class Waves(grouphead.TracedLayer):
    """NumPy takes the length out of the compiler's sight."""

    def forward(self, x):
        length = x.shape[1]
        return x * self.xp.asarray(np.sin(np.arange(length) / length)) / math.sqrt(length)


class Fussy(grouphead.TracedLayer):
    def forward(self, x):
        return x * json.loads(json.dumps(x.shape))[1]


class Looping(grouphead.TracedLayer):
    def forward(self, x):
        return self.xp.stack([x[:, step] * step for step in range(x.shape[1])], axis=1)


@pytest.mark.parametrize(
    ("layer_class", "factors", "count"),
    [
        (Waves, lambda n: np.sin(np.arange(n) / n) / np.sqrt(n), 3),
        (Fussy, lambda n: np.full(n, n), 2),
        (Looping, np.arange, 8),
    ],
)
def test_code_that_needs_the_length_itself_is_traced_again(
    layer_class, factors, count, compilations
):
    layers = [inputs(x=(3, 4)), layer("twice", "Power", scale=2), python("it", layer_class)]
    layers.append(layer("y", "Power", shift=1))
    net = grouphead.Net(layers, device="cpu", keep=(), force_backward=True)
    for length in (4, 5, 9, 7, 12, 6, 11, 8, 5):
        x = random(3, length)
        assert_close(net.forward(x=x)["y"], 2 * x * factors(length) + 1)
        assert_close(net.backward(y=x)["x"], 2 * x * factors(length))
    assert compilations.call_count == count
