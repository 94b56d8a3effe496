"""Derived backward passes, against float64 differences and against the hand-written ones."""

import cProfile
import pstats
import random
from dataclasses import replace

import numpy as np
import pytest

import grouphead
from grouphead.backends.reference.backend import ReferenceBackend
from grouphead.ir import ops
from grouphead.ir.derivatives import Destination, derive
from grouphead.ir.expressions import (
    Function,
    absolute,
    exp,
    log,
    maximum,
    minimum,
    nodes,
    sigmoid,
    softplus,
    sqrt,
    tanh,
    where,
)
from grouphead.ir.tensors import Tensor
from grouphead.ir.views import permuted
from grouphead.layers.base import LayerType
from grouphead.layers.registry import layer_types
from tests.layers.gradient_cases import all_cases


def run(program, values):
    """Whatever is not given starts as NaN. Gives every storage's values."""
    backend = ReferenceBackend(np.float64)
    memory = {
        x.storage: np.full(x.storage.size, np.nan) for op in program for _, x in op.operands()
    }
    memory |= {x.storage: np.array(each, float).ravel() for x, each in values.items()}
    for op in program:
        backend.bind(op, memory)()
    return memory


def backward_of(forward, inputs, y, kept=()):
    dy, diffs = Tensor.new("dy", y.shape), [Tensor.new("dx", x.shape) for x in inputs]
    wanted = {x.storage: Destination(dx.storage) for x, dx in zip(inputs, diffs, strict=True)}
    kept = {each.storage for each in (y, *kept)}
    return derive(forward, {y.storage: dy.storage}, wanted, kept), dy, diffs


def slopes(function, *points):
    inputs = [Tensor.new("x", (len(each),)) for each in points]
    y = Tensor.new("y", inputs[0].shape)
    forward = [ops.Map(y, function(*inputs))]
    backward, dy, diffs = backward_of(forward, inputs, y)
    memory = run(forward + backward, dict(zip(inputs, points, strict=True)) | {dy: [1] * y.size})
    return [memory[each.storage].tolist() for each in diffs]


@pytest.mark.parametrize(
    ("function", "points", "want"),
    [
        (maximum, ([1, 2, 3], [2, 2, 2]), [[0, 0.5, 1], [1, 0.5, 0]]),
        (minimum, ([1, 2, 3], [2, 2, 2]), [[1, 0.5, 0], [0, 0.5, 1]]),
        (absolute, ([-1, 0, 1],), [[-1, 0, 1]]),
        (Function.POWER, ([0, 0, 0], [0, 1, 2]), [[0, 1, 0], [0, 0, 0]]),
        (lambda x: Function.POWER(x, 0), ([0, 3],), [[0, 0]]),
        (softplus, ([-1e4, 0, 1e4],), [[0, 0.5, 1]]),
        (sigmoid, ([-1e4, 0, 1e4],), [[0, 0.25, 0]]),
        (lambda x: x / (exp(-x) + 1), ([-1e4, 0, 1e4],), [[0, 0.5, 1]]),
        (Function.FLOOR, ([0.5, 1],), [[0, 0]]),
    ],
)
def test_kinks_and_extremes_follow_pytorch(function, points, want):
    assert slopes(function, *points) == want


@pytest.mark.parametrize(
    ("function", "want"),
    [
        (lambda x: where(x > 0, sqrt(x), 0), [0, 0, 0.25]),
        (lambda x: where(x <= 0, x, 4 * log(x)), [1, 1, 1]),
        (lambda x: where(x > 0, sqrt(x), 0) + where(x > 1, sqrt(x), 0), [0, 0, 0.5]),
        (lambda x: maximum(log(x * x), -1), [-2, 0, 0.5]),
    ],
)
def test_a_branch_that_is_not_taken_gives_no_nan(function, want):
    assert slopes(function, [-1, 0, 4]) == [want]


def test_nor_does_one_that_an_earlier_op_computed():
    x, squares, norm = Tensor.new("x", (2, 2)), Tensor.new("s", (2, 1)), Tensor.new("n", (2, 1))
    y = Tensor.new("y", (2, 2))
    forward = [
        ops.Reduce(squares, x * x),
        ops.Map(norm, sqrt(squares)),
        ops.Map(y, where(norm > 0, x / norm, 0)),
    ]
    backward, dy, (dx,) = backward_of(forward, [x], y, [squares, norm])
    memory = run(forward + backward, {x: [0, 0, 3, 4], dy: [1, 1, 1, 0]})
    np.testing.assert_allclose(memory[dx.storage], [0, 0, 16 / 125, -12 / 125])


@pytest.mark.parametrize("function", [tanh, exp, sqrt, sigmoid])
def test_a_slope_that_follows_from_the_result_reads_only_that(function):
    x, y = Tensor.new("x", (4,)), Tensor.new("y", (4,))
    (op,), dy, _ = backward_of([ops.Map(y, function(x))], [x], y)
    assert set(op.reads()) == {y, dy}


def test_shared_parts_do_not_multiply():
    x, y = Tensor.new("x", (4,)), Tensor.new("y", (4,))
    value = x
    for _ in range(30):
        value = tanh(value) * value
    (op,), _, _ = backward_of([ops.Map(y, value)], [x], y)
    assert len(nodes(op.expression)) < 30 * 12


def test_an_input_that_forward_destroys_is_refused():
    x, y, state = (Tensor.new(name, (4,)) for name in ("x", "y", "state"))
    with pytest.raises(ValueError, match='needs what "state" held before'):
        backward_of([ops.Map(y, x * state), ops.Map(state, x)], [x], y, [state])


def test_an_op_with_no_rule_is_refused():
    x, y, places = (Tensor.new(name, (1, n, 1)) for name, n in (("x", 4), ("y", 2), ("at", 2)))
    with pytest.raises(NotImplementedError, match="TopK has no derivative"):
        backward_of([ops.TopK(x, y, places)], [x], y)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_work_grows_only_as_the_number_of_slices(axis):
    def calls(count):
        shape = tuple(count if each == axis else 3 for each in range(3))
        x, y = Tensor.new("x", shape), Tensor.new("y", shape)
        parts = [(y.narrow(axis, n, 1), x.narrow(axis, count - 1 - n, 1)) for n in range(count)]
        with cProfile.Profile() as profile:
            backward, _, _ = backward_of([ops.Map(out, tanh(part)) for out, part in parts], [x], y)
        assert len(backward) == count
        return pstats.Stats(profile).total_calls

    assert calls(120) < 4.3 * calls(30)


SIDE = 4


def random_view(rng, tensor, shape):
    """A box of a square, perhaps turned, stepped, repeated, or in windows that overlap."""
    tensor = permuted(tensor, rng.sample([0, 1], 2))
    kind = rng.choice(["box", "box", "box", "row", "repeated", "windows"])
    if kind == "windows":
        return replace(tensor, shape=shape, strides=(1, 2))
    for axis, length in enumerate(shape):
        tensor = tensor.narrow(axis, rng.randint(0, SIDE - length), length)
    if kind == "row":
        return tensor.narrow(rng.randrange(2), 0, 1)
    return replace(tensor, strides=(0, tensor.strides[1])) if kind == "repeated" else tensor


def random_program(rng, inputs, y):
    """It overwrites storages, whole and in part, and adds to them."""
    scratch = [Tensor.new(f"t{index}", (SIDE, SIDE)) for index in range(3)]
    program = [ops.Map(each, tanh(rng.choice(inputs))) for each in (*scratch, y)]
    for _ in range(rng.randint(2, 7)):
        target = rng.choice([*scratch, y, y])
        sources = [each for each in (*inputs, *scratch, y) if each is not target]
        shape = rng.choice([(SIDE, SIDE), (rng.randint(2, SIDE), rng.randint(2, SIDE))])
        out = target.narrow(0, SIDE - shape[0], shape[0]).narrow(1, 0, shape[1])
        a, b = (random_view(rng, rng.choice(sources), shape) for _ in range(2))
        match rng.choice(["map", "update", "reduce", "product"]):
            case "map":
                program.append(ops.Map(out, rng.choice([a, a * b, tanh(a) - b, a / (2 + b * b)])))
            case "update":
                program.append(ops.Map(out, rng.choice([out + a, tanh(out * a), out * out])))
            case "reduce":
                whole = rng.choice(sources).narrow(0, 0, shape[0]).narrow(1, 0, shape[1])
                out = out.narrow(rng.randrange(2), 0, 1)
                program.append(ops.Reduce(out, tanh(whole) * a + b, rng.random() < 0.5))
            case "product":
                a, b = rng.choice(sources), rng.choice(sources).transpose()
                program.append(ops.MatMul(target, a, b, rng.random() < 0.5))
    return program, rng.sample(scratch, rng.randint(0, 3))


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_over_views(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    inputs, y = [Tensor.new(name, (SIDE, SIDE)) for name in "ab"], Tensor.new("y", (SIDE, SIDE))
    forward, kept = random_program(rng, inputs, y)
    backward, dy, diffs = backward_of(forward, inputs, y, kept)
    point = {each: numbers.normal(0, 0.5, each.size) for each in (*inputs, dy)}
    after = run(forward, point)
    # What is not kept is gone by then.
    left = point | {each: after[each.storage] for each in (y, *kept)}
    memory = run(backward, left)
    for each in left:
        assert np.array_equal(memory[each.storage], left[each])
    for x, dx in zip(inputs, diffs, strict=True):
        step = numbers.normal(0, 1e-6, x.size)
        high, low = (run(forward, point | {x: point[x] + s})[y.storage] for s in (step, -step))
        want = (high - low) @ point[dy] / 2
        assert memory[dx.storage] @ step == pytest.approx(want, rel=1e-6, abs=1e-13)


BY_HAND = {"ArgMax", "Filter", "LSTM", "RNN"}
"""Their forward passes have ops with no rule, or are no ops at all."""


def one_case_of_each_type():
    cases = {each.type: each for each in all_cases()[::-1] if each.type not in BY_HAND}
    quick = list(cases.values())
    rest = (
        each for each in all_cases() if each.type in cases and str(each) != str(cases[each.type])
    )
    return [*quick, *(pytest.param(each, marks=pytest.mark.slow) for each in rest)]


@pytest.mark.parametrize("case", one_case_of_each_type(), ids=str)
def test_built_in_layers_could_do_without_their_backward(case, monkeypatch):
    monkeypatch.setattr(layer_types()[case.type], "backward", LayerType.backward)
    options = {"tolerance": 1e-6, "samples": 4, **case.options}
    grouphead.check_gradients({"type": case.type}, case.arrays(), **options)


def test_a_blob_that_is_both_bottoms_gets_only_the_wanted_gradient(monkeypatch):
    monkeypatch.setattr(layer_types()["Arithmetic"], "backward", LayerType.backward)
    divide = {"type": "Arithmetic", "operation": "DIVIDE", "propagate_down": [False, True]}
    net = grouphead.Net(
        [
            {"name": "x", "type": "Input", "shape": [[2]]},
            {"name": "y", "bottom": ["x", "x"], "loss_weight": 1, **divide},
        ],
        device="reference",
    )
    net.forward(x=np.float32([2, 4]))
    net.backward()
    assert net.blobs["x"].diff.tolist() == [-0.5, -0.25]
