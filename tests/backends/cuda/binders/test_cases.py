from dataclasses import replace

import numpy as np
import pytest

from grouphead.backends.base import Numerics
from grouphead.backends.selection import open_backend
from grouphead.ir import ops
from tests.backends.cases import CASES
from tests.backends.cases_dense import special, tensor
from tests.backends.cuda.cases import GPU_CASES, fused_pooling, narrowed, whole_numbers
from tests.backends.harness import Case, Trial, fixed


@pytest.mark.parametrize("case", GPU_CASES, ids=lambda case: case.name)
@pytest.mark.slow
def test_op_matches_its_oracle(cuda_device, case):
    trial = Trial(open_backend(cuda_device), case)
    trial.check(seed=0)
    trial.check(seed=1)


@pytest.mark.parametrize(
    "case",
    [
        case
        for case in (*CASES, *GPU_CASES)
        if case.name.startswith(("FusedLoop", "LoopWithEpilogue", "Pooled", "RowLoop-norm"))
    ],
    ids=lambda case: case.name,
)
@pytest.mark.slow
def test_loops_are_right_where_each_thread_goes_many_rounds(cuda_device, case):
    """On a whole card, only tensors too large to emulate take more than one."""
    backend = open_backend(cuda_device)
    backend._gpu.processors = 1
    Trial(backend, case).check(seed=0)


def results(backend, case):
    """What is left in each storage, by its name."""
    trial = Trial(backend, case)
    after = trial.run(trial.inputs(seed=0))
    return {storage.name: Trial.unguarded(values) for storage, values in after.items()}


@pytest.mark.parametrize("narrow", ["", "x a y dy da dx"], ids=["float32", "bfloat16"])
def test_a_fused_pooling_treats_nans_and_infinities_as_the_separate_ops_do(cuda_device, narrow):
    def with_empty_planes(rng, shape):
        values = special(rng, shape).astype(float)
        values[0, :2] = [[[np.nan]], [[-np.inf]]]
        return values

    fused = narrowed(fused_pooling("padded", with_empty_planes), narrow)
    forward, sums, last = fused.ops
    separate = replace(fused, ops=(*forward.members, sums.pool, sums.loop, last.pool, last.loop))
    got, want = (results(open_backend(cuda_device), each) for each in (fused, separate))
    assert np.isnan(want["a"]).any()
    for name in ("y", "choices", "total", "mean", "dx"):
        np.testing.assert_array_equal(got[name], want[name], name)


@pytest.mark.parametrize("count", [8, 7], ids=["in pairs", "singly"])
def test_bfloat16_rounds_to_the_nearest_and_ties_to_even(cuda_device, count):
    given = [257, 259, 257.01, -257, 3.4e38, np.nan, 1 + 2**-8, -0.75][:count]
    wanted = [256, 260, 258, -256, np.inf, np.nan, 1, -0.75][:count]
    x, y = tensor("x", count), tensor("y", count)
    case = narrowed(Case("rounding", (ops.Map(y, x),), {x: fixed(given)}), "y")
    np.testing.assert_array_equal(results(open_backend(cuda_device), case)["y"], wanted)


@pytest.mark.parametrize("name", ["same-nhwc", "stem-nchw", "4d-nhwc"])
def test_a_weights_gradient_is_rounded_once_and_then_added_in_float32(cuda_device, name):
    [case] = [case for case in CASES if case.name == f"ConvBackwardWeights-{name}"]
    [op] = case.ops
    # The sums are exact in bfloat16, but what they are added to is not.
    given = {op.x: whole_numbers, op.dy: whole_numbers, op.dweights: fixed(1000.001)}
    Trial(open_backend(cuda_device), narrowed(Case(name, (op,), given), "x y")).check(seed=0)


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
@pytest.mark.parametrize("kind", ["convolution", "product"])
def test_only_float32_keeps_every_bit_of_a_products_operands(emulator, precision, kind):
    x, weights, y = (tensor(name, 1, 1, 1, 1) for name in ("x", "weights", "y"))
    op = ops.ConvForward(ops.ConvGeometry((1, 1), (0, 0), (1, 1), 1), x, weights, None, y)
    if kind == "product":
        op = ops.MatMul(*(each.reshape(1, 1) for each in (y, x, weights)))
    inputs = {
        each: fixed(1 + 2**-9 + 2**-20 if each.storage is x.storage else 1) for each in op.reads()
    }
    backend = open_backend("cuda", Numerics(precision))
    [result] = results(backend, Case(kind, (op,), inputs))["y"]
    assert result == 1 + 2**-9 + (2**-20 if precision == "float32" else 0)
