"""Products and reshapes of tensors with any strides, against NumPy."""

import math

import numpy as np
import pytest

from grouphead.backends.base import view
from grouphead.backends.reference.backend import ReferenceBackend
from grouphead.ir.ops import MatMul
from grouphead.ir.products import for_blas, product
from grouphead.ir.tensors import Tensor
from grouphead.ir.views import is_matrix, permuted, reshaped, seen_through, transposed


def scattered(rng, shape):
    """A tensor of this shape, whose axes lie in any order and may have gaps."""
    order = rng.permutation(len(shape)) if rng.random() < 0.6 else np.arange(len(shape))
    tensor = Tensor.new("x", tuple(shape[axis] + 2 * (rng.random() < 0.2) for axis in order))
    tensor = permuted(tensor, np.argsort(order).tolist())
    for axis, length in enumerate(shape):
        tensor = tensor.narrow(axis, (tensor.shape[axis] - length) // 2, length)
    return tensor


@pytest.mark.parametrize("accumulate", [False, True])
def test_a_product_takes_any_strides_and_sums_what_its_output_lacks(accumulate):
    rng, backend = np.random.default_rng(0), ReferenceBackend()
    for _ in range(300):
        *batch, rows, inner, columns = rng.integers(1, 4, rng.integers(3, 7)).tolist()
        out, a, b = (
            scattered(rng, (*[n if rng.random() < 0.6 else 1 for n in batch][skip:], *matrix))
            for matrix in ((rows, columns), (rows, inner), (inner, columns))
            for skip in [rng.integers(2)]
        )
        ops = list(product(out, a, b, accumulate))
        storages = dict.fromkeys(x.storage for op in ops for _, x in op.operands())
        memory = {each: rng.integers(-4, 5, each.size).astype(np.float32) for each in storages}
        expected = view(a, memory) @ view(b, memory)
        expected = np.broadcast_to(expected, np.broadcast_shapes(expected.shape, out.shape))
        lengths = (1,) * (expected.ndim - len(out.shape)) + out.shape
        expected = expected.sum(tuple(i for i, n in enumerate(lengths) if n == 1), keepdims=True)
        expected = expected.reshape(out.shape) + accumulate * view(out, memory)
        for op in ops:
            backend.bind(op, memory)()
        np.testing.assert_array_equal(view(out, memory), expected)

        [op] = (op for op in ops if isinstance(op, MatMul))
        assert all(is_matrix(tensor) for _, tensor in op.operands())
        z, x, y = (view(each, memory) for each in for_blas(op))
        if not op.accumulate:
            np.testing.assert_array_equal(z, x @ y)


def test_a_stack_times_one_matrix_is_one_plain_product_in_each_direction():
    x, w, y = Tensor.new("x", (2, 3, 5, 7)), Tensor.new("w", (7, 4)), Tensor.new("y", (2, 3, 5, 4))
    for operands in [(y, x, w), (x, y, transposed(w)), (w, transposed(x), y)]:
        [op] = product(*operands)
        assert all(len(each.shape) == 2 for each in for_blas(op))


def test_a_reshape_is_a_view_exactly_where_numpy_makes_one():
    rng = np.random.default_rng(0)
    for _ in range(500):
        tensor = scattered(rng, rng.choice([1, 2, 3, 4, 6], rng.integers(1, 5)).tolist())
        shape = []
        for _ in range(3):
            left = tensor.size // math.prod(shape)
            shape.append(int(rng.choice([n for n in range(1, left + 1) if left % n == 0])))
        shape.append(tensor.size // math.prod(shape))
        memory = {tensor.storage: np.arange(tensor.storage.size)}
        expected, found = view(tensor, memory).reshape(shape), reshaped(tensor, tuple(shape))
        assert (found is not None) == np.shares_memory(expected, memory[tensor.storage])
        if found:
            np.testing.assert_array_equal(view(found, memory), expected)


def test_a_part_of_a_copy_is_found_in_its_source():
    rng, found = np.random.default_rng(0), 0
    for _ in range(1000):
        source = scattered(rng, rng.choice([1, 2, 4, 6], 3).tolist())
        order = rng.permutation(3).tolist()
        copy = Tensor.new("copy", tuple(source.shape[axis] for axis in order))
        flat, copy = copy.reshape(copy.size), permuted(copy, np.argsort(order).tolist())
        memory = {each.storage: np.arange(each.storage.size) for each in (source, copy)}
        view(copy, memory)[...] = view(source, memory)
        rows = int(rng.choice([n for n in range(1, 9) if copy.size % n == 0]))
        width = copy.size // rows
        # Some parts start within a row of the storage, and so run over its end.
        skipped = int(rng.integers(width)) if rows > 1 and rng.random() < 0.3 else 0
        rows -= bool(skipped)
        part = flat.narrow(0, skipped, rows * width).reshape(rows, width)
        start = int(rng.integers(width))
        part = part.narrow(1, start, int(rng.integers(width - start)) + 1)
        part = transposed(part) if rng.random() < 0.5 else part
        if seen := seen_through(part, copy, source):
            np.testing.assert_array_equal(view(seen, memory), view(part, memory))
            found += 1
    assert found > 300
