"""Generated loops over random views, against NumPy. Small whole numbers make every sum exact."""

import math

import numpy as np
import pytest

from grouphead.backends.base import view
from grouphead.backends.cpu import codegen, jit, loops, tiling
from grouphead.ir.expressions import Position
from grouphead.ir.ops import Map, Reduce
from grouphead.ir.tensors import Storage, Tensor


class ThreeThreads(jit.OpenMpPool):
    """Each takes its turn after the other, so the first claims every part."""

    def __init__(self):
        super().__init__(None)
        self.count, self._parallel = 3, self._in_turn

    def _in_turn(self, kernel, arguments, *_):
        for _ in range(self.count):
            kernel(arguments)


def random_view(rng, shape, order, broadcast=0.0):
    """Usually its axes lie in `order`. It may have gaps, and run backwards."""
    shape = tuple(1 if rng.random() < broadcast else n for n in shape)
    strides, size, offset = [0] * len(shape), 1 + (rng.random() < 0.05), 16
    for axis in order if rng.random() < 0.85 else rng.permutation(order):
        strides[axis] = size
        if rng.random() < 0.03:
            strides[axis], offset = -size, offset + size * (shape[axis] - 1)
        size *= shape[axis] + 3 * (rng.random() < 0.2)
    return Tensor(shape, Storage("view", (size + 32,)), tuple(strides), offset)


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(n, marks=pytest.mark.slow) for n in range(24, 200))]
)
def test_any_views_give_what_numpy_does_and_nothing_else_changes(monkeypatch, seed):
    monkeypatch.setattr(loops, "_WORK_PER_THREAD", 64)
    rng = np.random.default_rng(seed)
    if seed % 2:
        for module in (codegen, tiling):
            monkeypatch.setattr(module, "MOST_TERMS", 2)
        monkeypatch.setattr(loops, "_kernel", loops._kernel.__wrapped__)
    shape = tuple(map(int, rng.choice([1, 2, 5, 16, 19, 35], rng.integers(1, 5))))
    order = rng.permutation(len(shape))
    x, y = (random_view(rng, shape, order) for _ in range(2))
    gate, position, *sums = (random_view(rng, shape, order, 0.5) for _ in range(2 + seed % 3))
    members = [Map(y, x * (gate - 1) + y), Map(x, y - Position(position.shape) * 2)]
    members += [Reduce(out, y * gate, accumulate=bool(k)) for k, out in enumerate(sums)]
    tensors = (x, y, gate, *sums)
    memory = {t.storage: rng.integers(-2, 3, t.storage.size).astype(np.float32) for t in tensors}
    expected = {storage: values.copy() for storage, values in memory.items()}
    launch = loops.bind_loop(ThreeThreads(), members, memory, fewest=1)

    xs, ys, gates, *totals = (view(tensor, expected) for tensor in tensors)
    for _ in range(2):
        ys += xs * (gates - 1)
        xs[...] = ys - np.arange(position.size).reshape(position.shape) * 2
        for k, total in enumerate(totals):
            axes = tuple(np.flatnonzero(np.equal(total.shape, 1)))
            total[...] = k * total + (ys * gates).sum(axes, np.float64, keepdims=True)
        launch()
        for storage, values in memory.items():
            np.testing.assert_array_equal(values, expected[storage])
        xs[...] = view(x, memory)[...] = 1


def test_an_expression_that_shares_its_parts_gives_code_of_its_own_size():
    x, y = Tensor.new("x", (5,)), Tensor.new("y", (5,))
    value = x
    for _ in range(100):
        value = value + value
    memory = {x.storage: np.arange(5, dtype=np.float32), y.storage: np.zeros(5, np.float32)}
    loops.bind_loop(jit.OpenMpPool(None), [Map(y, value)], memory, fewest=1)()
    assert memory[y.storage].tolist() == [math.ldexp(n, 100) for n in range(5)]


def test_new_lengths_and_constants_need_no_new_kernel():
    def compiled_after(batch, channels, pixels, factor):
        x, y = (Tensor.new(name, (batch, pixels, channels)) for name in "xy")
        gate = Tensor.new("gate", (batch, 1, channels))
        loops.prepare_loop(jit.OpenMpPool(None), [Map(y, x * gate * factor)], fewest=1)
        return jit.compile_kernel.cache_info().misses

    assert compiled_after(2, 24, 49, 0.5) == compiled_after(7, 130, 300, -3)
