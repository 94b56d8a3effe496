import platform
import subprocess
import sys

import numpy as np
import pytest
from llvmlite import binding

from grouphead.backends.cpu import jit, loops
from grouphead.ir.expressions import maximum
from grouphead.ir.ops import Map, Reduce
from grouphead.ir.tensors import Tensor

DROPPED_IN_A_CYCLE = """
import gc, weakref
from grouphead.backends.cpu.jit import compile_kernel

net = [compile_kernel("define void @fused_loop(ptr %arguments) { ret void }")]
net.append(net)
compile_kernel.cache_clear()
gc.collect()
net[0](None)
kernel = weakref.ref(net[0])
del net
gc.collect()
assert kernel() is None
"""


def test_a_kernel_that_left_the_cache_lives_and_dies_with_its_net():
    subprocess.run([sys.executable, "-c", DROPPED_IN_A_CYCLE], check=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these processors are x86-64")
@pytest.mark.parametrize(("processor", "needed"), [("x86-64", "sse2"), ("x86-64-v3", "avx2")])
@pytest.mark.parametrize("shape", [(7, 21, 1), (3, 5, 37)])
def test_older_processors_give_the_same_and_keep_within_bounds(
    monkeypatch, processor, needed, shape
):
    if not binding.get_host_cpu_features()[needed]:
        pytest.skip(f"this processor has no {needed}")
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: processor)
    monkeypatch.setattr(binding, "get_host_cpu_features", binding.FeatureMap)
    monkeypatch.setattr(loops, "compile_kernel", jit.compile_kernel.__wrapped__)
    monkeypatch.setattr(loops, "_kernel", loops._kernel.__wrapped__)
    x, y = Tensor.new("x", shape), Tensor.new("y", shape)
    bias, total = (Tensor.new(name, (1, shape[1], 1)) for name in ("bias", "total"))
    rng, tensors = np.random.default_rng(0), (x, y, bias, total)
    padded = {each: rng.integers(-9, 9, each.size + 16).astype(np.float32) for each in tensors}
    expected = {each: values.copy() for each, values in padded.items()}
    result = np.maximum(padded[x][:-16].reshape(shape) + padded[bias][:-16, np.newaxis], 0)
    expected[y][:-16], expected[total][:-16] = result.ravel(), result.sum((0, 2))

    members = [Map(y, maximum(x + bias, 0)), Reduce(total, y)]
    memory = {each.storage: values[:-16] for each, values in padded.items()}
    loops.bind_loop(jit.OpenMpPool(None), members, memory, fewest=1)()

    for each in tensors:
        np.testing.assert_array_equal(padded[each], expected[each])
